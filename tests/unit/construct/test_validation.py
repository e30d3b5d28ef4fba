"""An invalid prop raises an error that names its value, the allowed values and the fix."""

import inspect

import pytest
from aws_cdk import CfnParameter, Duration, RemovalPolicy
from aws_cdk import aws_cloudwatch_actions as actions
from aws_cdk import aws_dynamodb as dynamodb
from aws_cdk import aws_ec2 as ec2
from aws_cdk import aws_iam as iam
from aws_cdk import aws_kinesis as kinesis
from aws_cdk import aws_lambda as lambda_
from aws_cdk import aws_s3 as s3
from aws_cdk import aws_sns as sns

from resilient_stream_consumer import Delivery, FailureDestination, ResilientStreamConsumer
from tests.support import apps
from tests.support.configurations import create_isolated_vpc, create_sibling_stack

LATEST_STATE = {"delivery": Delivery.LATEST_STATE}
ADOPT = {"adopt_existing_mapping": True, "starting_position": lambda_.StartingPosition.TRIM_HORIZON}
INSERTS = lambda_.FilterCriteria.filter({"eventName": ["INSERT"]})
KINESIS_ARN = "arn:aws:kinesis:us-east-1:111122223333:stream/clicks"
KEYS_ONLY = dynamodb.StreamViewType.KEYS_ONLY


def create_seconds_parameter(stack):
    return Duration.seconds(CfnParameter(stack, "Seconds", type="Number").value_as_number)


# A callable value is called with the stack.
INVALID_PROPS = [
    ({"retry_attempts": -1}, "retry_attempts is -1.*from 0 to 10000.*Omit it"),
    ({"retry_attempts": 2.5}, "retry_attempts is 2.5.*an integer"),
    ({"batch_size": 0}, "batch_size is 0.*from 1 to 10000.*Omit it"),
    ({"parallelization_factor": 11}, "parallelization_factor is 11.*from 1 to 10"),
    ({"max_record_age": Duration.days(1)}, "max_record_age is 1 day.*under 24 hours.*Omit it"),
    ({"max_record_age": Duration.seconds(59)}, "max_record_age is 59 seconds.*at least 1 minute"),
    ({"max_record_age": -1}, r"max_record_age is -1.*Duration\.minutes"),
    ({"max_records_per_second": 0}, "max_records_per_second is 0, .* at least 0.1. Omit it for no limit"),
    ({"max_records_per_second": 0.09}, "max_records_per_second is 0.09, .* at least 0.1"),
    ({"max_records_per_second": float("inf")}, "max_records_per_second is inf, but must be a finite number"),
    ({"max_records_per_second": float("nan")}, "max_records_per_second is nan, but must be a finite number"),
    ({"max_records_per_second": 5, "relay": False, **LATEST_STATE}, "is 5, which needs the relay. Omit relay"),
    ({"max_blocking_time": Duration.millis(999)}, "max_blocking_time is 999 millis.*from 1 second.*omit it"),
    ({"max_blocking_time": Duration.seconds(0)}, "max_blocking_time is 0 .*from 1 second"),
    (
        {"max_blocking_time": Duration.seconds(55), "max_record_age": Duration.minutes(1)},
        r"max_blocking_time is 55 seconds.*nine tenths of max_record_age \(54 seconds\).*omit it to use 10 seconds",
    ),
    (
        {"max_blocking_time": Duration.hours(22), "max_record_age": create_seconds_parameter},
        r"max_blocking_time is 22 hours.*\(77760 seconds\)",
    ),
    (
        {"max_blocking_time": Duration.seconds(10), "relay": False, **LATEST_STATE},
        "max_blocking_time is 10 seconds, which needs the relay. Omit relay",
    ),
    (
        {"max_blocking_time": create_seconds_parameter, "relay": False, **LATEST_STATE},
        "max_blocking_time is .*, which needs the relay",
    ),
    ({"timeout": 30}, r"timeout is 30.*Duration\.minutes"),
    ({"timeout": Duration.minutes(16)}, "timeout is 16 minutes.*at most 15 minutes.*Lower"),
    ({"starting_position": lambda_.StartingPosition.AT_TIMESTAMP}, "AT_TIMESTAMP.*TRIM_HORIZON or LATEST"),
    ({"delivery": "latest"}, "delivery is 'latest'.*Delivery.EVERY_CHANGE or Delivery.LATEST_STATE"),
    ({"fan_out": 101}, "fan_out is 101.*from 1 to 100"),
    ({"fan_out": 2, "relay": False, **LATEST_STATE}, "fan_out is 2.*Omit relay"),
    ({"order_by": "pk"}, "order_by is 'pk'.*OrderBy.PARTITION_KEY or OrderBy.ITEM"),
    ({"order_by": "PARTITION_KEY", "parallelization_factor": 2}, "parallelization_factor of 2.*order_by=OrderBy.ITEM"),
    ({"order_by": "PARTITION_KEY", **LATEST_STATE}, "LATEST_STATE keeps no order.*Omit order_by"),
    ({"failure_destination": "queue"}, "failure_destination is 'queue'.*FailureDestination.S3 or"),
    ({"iterator_age_critical": Duration.hours(20)}, r"critical is 20 hours.*below max_record_age \(20 hours\)"),
    (
        {"iterator_age_warning": Duration.hours(2), "iterator_age_critical": Duration.hours(1)},
        r"iterator_age_warning is 2 hours.*below iterator_age_critical \(1 hour\).*Change",
    ),
    ({"queue_age_threshold": Duration.days(14)}, "queue_age_threshold is 14 days.*below"),
    ({"backlog_age_threshold": Duration.seconds(0)}, "backlog_age_threshold is 0.*above zero"),
    ({"backlog_threshold": 0}, "backlog_threshold is 0.*from 1"),
    ({"replay_records_per_second": float("inf")}, "replay_records_per_second is inf.*above zero"),
    (
        {"table": lambda stack: apps.create_table(stack, stream=KEYS_ONLY)},
        "KEYS_ONLY.*or NEW_IMAGE.*Change it on the table",
    ),
    (
        {"table": lambda stack: dynamodb.TableV2(stack, "T", partition_key=apps.KEY, dynamo_stream=KEYS_ONLY)},
        "Shop/T has the view type KEYS_ONLY",
    ),
    (
        {"table": lambda stack: dynamodb.Table.from_table_name(stack, "T", "orders")},
        r"Shop/T is imported.*from_table_attributes\(\.\.\., table_stream_arn=",
    ),
    (
        {"table": lambda stack: apps.import_table(stack, table_stream_arn=apps.TABLE_ARN)},
        "imported without the ARN of its stream",
    ),
    ({"partition_key": None}, "Pass table, or partition_key"),
    ({"table": apps.create_table, "sort_key": apps.KEY}, "sort_key cannot be used with table"),
    ({"handler": None}, "Pass both code and handler, or your own function"),
    ({"runtime": lambda_.Runtime.NODEJS_24_X}, "runtime is nodejs24.x.*Python 3.11 or later.*pass it as function"),
    ({"runtime": lambda_.Runtime.PYTHON_3_10}, "runtime is python3.10"),
    (
        {"function": apps.create_function, "handler": "a.b", "memory_size": 256},
        "handler, memory_size cannot be used with",
    ),
    (
        {"function": apps.create_function, "timeout": Duration.seconds(5)},
        "timeout cannot be used.*Set it on the function",
    ),
    ({"relay": False}, "relay is False, but EVERY_CHANGE needs the relay.*Omit relay"),
    ({"relay": "no"}, "relay is 'no', but must be True or False"),
    ({"vpc_subnets": ec2.SubnetSelection()}, "vpc_subnets cannot be used without vpc"),
    (
        {"failure_destination": FailureDestination.SQS, "access_logs_bucket": lambda stack: s3.Bucket(stack, "B")},
        "access_logs_bucket cannot be used with the SQS destination",
    ),
    (
        {"filters": [INSERTS], **LATEST_STATE},
        r"filters\[0\] is .*INSERT.*only dynamodb.Keys and dynamodb.NewImage",
    ),
    ({"filters": [INSERTS, {"pattern": '{"a": [{"sounds-like": "b"}]}'}]}, r"filters\[1\].*sounds-like"),
    ({"filters": [{"eventName": ["INSERT"]}]}, "filters is .*FilterCriteria.filter"),
    ({"filters": INSERTS}, "filters is .*must be a list"),
    ({"filters": [INSERTS] * 11}, "filters has 11 patterns.*Merge"),
    ({"tracing": lambda_.Tracing.DISABLED}, "tracing is .*DISABLED.*must be True or False"),
    ({"batch_size": "100"}, "batch_size is '100', but must be a number"),
    ({"memory_size": 0}, "memory_size is 0.*from 128 to 10240"),
    ({"timeout": Duration.seconds(0)}, "timeout in seconds is 0"),
    ({"max_batching_window": Duration.minutes(6)}, "max_batching_window in seconds is 360"),
    ({"removal_policy": RemovalPolicy.SNAPSHOT}, "removal_policy is SNAPSHOT"),
    ({"environment": {"TOKEN": 12345}}, "environment is of the type dict, but must be a dict whose"),
    ({"table": lambda stack: sns.Topic(stack, "T")}, "table is of the type Topic, but must be a DynamoDB table"),
    ({"table": lambda stack: kinesis.Stream(stack, "S")}, "the Kinesis data stream Shop/S, but only DynamoDB Streams"),
    ({"table": KINESIS_ARN}, f"the Kinesis data stream {KINESIS_ARN}, but"),
    ({"table": lambda stack: dynamodb.Table.from_table_arn(stack, "T", KINESIS_ARN)}, "Kinesis data stream arn:"),
    ({"table": lambda stack: apps.import_table(stack, table_stream_arn=KINESIS_ARN)}, "Kinesis data stream arn:"),
    (
        {"table": lambda stack: apps.import_table(stack, table_stream_arn=kinesis.Stream(stack, "S").stream_arn)},
        "Kinesis data stream Shop/S,",
    ),
    ({"table": lambda stack: stack.format_arn(service="kinesis", resource="stream/clicks")}, "Kinesis data.*clicks"),
    ({"alarm_actions": lambda stack: [sns.Topic(stack, "T")]}, r"alarm_actions is .*SnsAction\(topic\)"),
    (
        {"function": lambda stack: apps.create_function(stack, tenancy_config=lambda_.TenancyConfig.PER_TENANT)},
        "Shop/Theirs is tenant-isolated.*a standard function",
    ),
    (
        {"table": lambda stack: apps.import_table(stack, table_stream_arn=apps.STREAM_ARN.replace("orders", "other"))},
        "cannot be the stream of Shop/Orders",
    ),
    (
        {"table": lambda stack: apps.import_table(stack, table_stream_arn=apps.STREAM_ARN.replace("1111", "9999"))},
        "cannot be the stream of Shop/Orders",
    ),
    (ADOPT, "needs the function that has the mapping"),
    ({"adopt_existing_mapping": True, "function": apps.create_function}, "needs starting_position.*Pass the one"),
    (
        {**ADOPT, "function": lambda stack: apps.create_function(create_sibling_stack(stack, "Compute"))},
        "is in Compute.*in that stack",
    ),
]


@pytest.mark.parametrize(("props", "message"), INVALID_PROPS, ids=["+".join(props) for props, _ in INVALID_PROPS])
def test_an_invalid_prop_is_rejected_with_its_value_and_the_fix(props, message):
    stack = apps.create_stack()
    with pytest.raises(ValueError, match=f"^Shop/Sync: .*{message}"):
        apps.create_consumer(
            stack, **{name: value(stack) if callable(value) else value for name, value in props.items()}
        )


@pytest.mark.parametrize("name", inspect.getfullargspec(ResilientStreamConsumer.__init__).kwonlyargs)
def test_a_value_of_the_wrong_type_is_rejected_with_the_prop_name(name):
    with pytest.raises(ValueError, match=f"^Shop/Sync: {name} is (b'what'|of the type bytes)"):
        apps.create_consumer(apps.create_stack(), **{name: b"what"})


@pytest.mark.parametrize(
    ("props", "expected_seconds"),
    [
        ({"max_record_age": Duration.minutes(1)}, 10),
        ({"max_blocking_time": Duration.seconds(1)}, 1),
        ({"max_blocking_time": Duration.millis(1500)}, 1.5),
        ({"max_blocking_time": Duration.hours(18)}, 18 * 3600),
        ({"max_blocking_time": Duration.seconds(54), "max_record_age": Duration.minutes(1)}, 54),
    ],
)
def test_a_valid_max_blocking_time_reaches_the_relay_in_seconds(props, expected_seconds):
    stack = apps.create_stack()
    consumer = apps.create_consumer(stack, **props)
    [settings] = apps.SynthesizedStack(stack).read_settings(consumer.relay_function)
    assert settings["max_blocking_time"] == expected_seconds


def test_a_function_added_to_a_capacity_provider_later_is_rejected():
    stack = apps.create_stack()
    function, vpc = apps.create_function(stack, memory_size=2048), create_isolated_vpc(stack)
    apps.create_consumer(stack, function=function)
    groups = [ec2.SecurityGroup(stack, "Group", vpc=vpc)]
    lambda_.CapacityProvider(stack, "Fleet", subnets=vpc.isolated_subnets, security_groups=groups).add_function(
        function
    )
    with pytest.raises(Exception, match="Managed Instances, where a timeout does not stop the code"):
        stack.node.root.synth()


def test_alarms_without_actions_cause_a_warning():
    without_actions, with_actions, with_later_actions = (apps.create_stack() for _ in range(3))
    apps.create_consumer(without_actions)
    apps.create_consumer(with_actions, alarm_actions=[actions.SnsAction(sns.Topic(with_actions, "Pager"))])
    pager = actions.SnsAction(sns.Topic(with_later_actions, "Pager"))
    for alarm in apps.create_consumer(with_later_actions).alarms.values():
        alarm.add_alarm_action(pager)
    assert [len(apps.list_all_warnings(stack)) for stack in (without_actions, with_actions, with_later_actions)] == [
        1,
        0,
        0,
    ]


@pytest.mark.parametrize(("props", "count"), [({}, 1), (LATEST_STATE, 0)])
def test_every_change_without_old_images_gets_a_warning(props, count):
    stack = apps.create_stack()
    apps.create_consumer(stack, table=apps.create_table(stack, stream=dynamodb.StreamViewType.NEW_IMAGE), **props)
    assert sum("change.old is always None" in warning for warning in apps.list_warnings(stack)) == count


def test_invalid_method_calls_and_a_second_direct_mapping_are_rejected():
    stack = apps.create_stack()
    ledger, mirror = (
        apps.create_consumer(stack, "Ledger", filters=[INSERTS]),
        apps.create_consumer(stack, **LATEST_STATE),
    )
    with pytest.raises(ValueError, match=r"delivery is EVERY_CHANGE.*Pass delivery=Delivery\.LATEST_STATE"):
        ledger.add_resync()
    for prop, value in ("segments", 1001), ("concurrency", 0), ("items_per_second", -1):
        with pytest.raises(ValueError, match=f"{prop} is {value}, but must be"):
            mirror.add_resync(**{prop: value})
    mirror.add_resync()
    with pytest.raises(ValueError, match="called twice"):
        mirror.add_resync()
    with pytest.raises(ValueError, match="AccountRootPrincipal, but needs a role, user or group"):
        mirror.grant_operate(iam.AccountRootPrincipal())
    direct = apps.create_consumer(stack, "Direct", relay=False, **LATEST_STATE)
    with pytest.raises(ValueError, match=r"Shop/Direct/Function is already mapped to Shop/Direct/Table.*own function"):
        apps.create_consumer(stack, "Again", table=direct.table, function=direct.function, relay=False, **LATEST_STATE)


def test_a_max_record_age_that_a_hanging_function_can_reach_gets_a_warning():
    stack = apps.create_stack()
    apps.create_consumer(stack, max_record_age=Duration.minutes(2))
    [warning] = apps.list_warnings(stack)
    assert "Raise it to 300 seconds" in warning


def test_starting_at_latest_gets_a_warning():
    stack = apps.create_stack()
    apps.create_consumer(stack, starting_position=lambda_.StartingPosition.LATEST)
    [warning] = apps.list_warnings(stack)
    assert "can miss changes" in warning
