"""Limits that synthesis checks, because a deployment would fail on them or ignore them."""

import json
import re

import pytest
from aws_cdk import CfnParameter, Duration
from aws_cdk import aws_ec2 as ec2
from aws_cdk import aws_iam as iam
from aws_cdk import aws_kms as kms
from aws_cdk import aws_lambda as lambda_
from constructs import Construct

from resilient_stream_consumer import Delivery, FailureDestination
from resilient_stream_runtime.settings import (
    RELAY_VARIABLE,
    REPLAY_VARIABLE,
    RelaySettings,
    ReplaySettings,
    parse_settings,
    serialize_settings,
    shorten_alarm_ids,
)
from tests.support import apps
from tests.support.configurations import create_isolated_vpc

DURATION_PROPS = [
    "max_record_age",
    "max_blocking_time",
    "max_batching_window",
    "timeout",
    "iterator_age_warning",
    "iterator_age_critical",
    "backlog_age_threshold",
    "queue_age_threshold",
]


def build_long_consumer(path_length, filter_length):
    stack = apps.create_stack()
    pattern = {"dynamodb": {"NewImage": {"a": {"S": [str(n % 10) for n in range(filter_length // 4)]}}}}
    filters = [lambda_.FilterCriteria.filter(pattern)]
    consumer = apps.create_consumer(
        Construct(stack, "P" * path_length), delivery=Delivery.LATEST_STATE, filters=filters
    )
    consumer.add_resync()
    return stack, consumer


@pytest.mark.parametrize(("path_length", "filter_length"), [(92, 244), (150, 400)])
def test_the_replay_environment_fits_4_kb_with_a_long_path(path_length, filter_length):
    stack, consumer = build_long_consumer(path_length, filter_length)
    synthesized = apps.SynthesizedStack(stack)
    variables = {
        name: apps.to_text(value)
        for name, value in synthesized[consumer.replay_function]["Environment"]["Variables"].items()
    }

    # CloudFormation names a resource after its stack and its logical id, and adds a suffix.
    deployed = re.sub(r"<([\w.]+)>", lambda match: f"Shop-{match[1]}-1ABCDEFGHIJKL", json.dumps(variables))
    assert len(deployed) <= 4096
    settings = parse_settings(ReplaySettings, variables[REPLAY_VARIABLE])
    assert settings.alarms == {name: synthesized.get_logical_id(alarm) for name, alarm in consumer.alarms.items()}


# The CDK truncates a logical id to 240 characters before it appends a hash.
@pytest.mark.parametrize(
    ("path_length", "expected_truncations"),
    [(150, {False}), (220, {False, True}), (240, {True})],
    ids=["no name truncated", "long names truncated", "all names truncated"],
)
def test_shortened_alarm_ids_are_restored_by_the_runtime(path_length, expected_truncations):
    stack, consumer = build_long_consumer(path_length, filter_length=4)
    logical_ids = {name: stack.resolve(alarm.node.default_child.logical_id) for name, alarm in consumer.alarms.items()}
    assert {name not in logical_id for name, logical_id in logical_ids.items()} == expected_truncations
    settings = ReplaySettings(**dict.fromkeys(ReplaySettings._fields, "") | {"alarms": logical_ids})

    shortened = json.dumps(shorten_alarm_ids(serialize_settings(settings)))

    assert shortened.count("P" * path_length) == 1
    assert parse_settings(ReplaySettings, shortened) == settings


def test_an_environment_that_cannot_fit_is_rejected():
    stack, _ = build_long_consumer(230, 1400)

    with pytest.raises(RuntimeError, match="Shorten the construct's path or filters"):
        apps.SynthesizedStack(stack)


def test_latest_version_is_resolved_to_its_function():
    stack = apps.create_stack()
    function = apps.create_function(stack)
    consumer = apps.create_consumer(stack, function=function.latest_version)
    synthesized = apps.SynthesizedStack(stack)

    assert len(synthesized[function]["Layers"]) == 1
    assert synthesized.read_settings(consumer.relay_function)[0]["function_timeout"] == 30


@pytest.mark.parametrize("name", DURATION_PROPS)
def test_a_duration_from_a_parameter_works_in_seconds_or_is_rejected_by_name(name):
    def build(to_duration):
        stack = apps.create_stack()
        apps.create_consumer(stack, **{name: to_duration(CfnParameter(stack, "Value", type="Number").value_as_number)})
        return apps.SynthesizedStack(stack)

    is_in_millis = name.startswith("iterator_age")
    assert '{"Ref": "Value"}' in json.dumps(build(Duration.millis if is_in_millis else Duration.seconds).resources)
    with pytest.raises(ValueError, match=f"{name} is a token in minutes"):
        build(Duration.minutes)


def test_a_max_blocking_time_from_a_parameter_deploys_as_a_json_number():
    stack = apps.create_stack()
    seconds = CfnParameter(stack, "Seconds", type="Number").value_as_number
    consumer = apps.create_consumer(stack, max_blocking_time=Duration.seconds(seconds))
    variable = apps.SynthesizedStack(stack)[consumer.relay_function]["Environment"]["Variables"][RELAY_VARIABLE]

    deployed = apps.to_text(variable).replace("<Seconds>", "2.5")

    assert parse_settings(RelaySettings, deployed).max_blocking_time == 2.5


SQS_DESTINATION = {"failure_destination": FailureDestination.SQS}


@pytest.mark.parametrize(
    ("props", "services", "expected"),
    [
        ({}, ["s3"], {"deliver nothing": "dynamodb, lambda", "recovery is slower": "sqs, dynamodb-streams"}),
        ({}, ["s3", "dynamodb", "lambda", "sqs"], {"recovery is slower": "dynamodb-streams"}),
        ({}, ["s3", "dynamodb", "lambda", "sqs", "dynamodb-streams"], {}),
        (SQS_DESTINATION, ["dynamodb", "lambda"], {"deliver nothing": "dynamodb-streams", "recovery is slower": "sqs"}),
        ({"relay": False, "delivery": Delivery.LATEST_STATE}, ["s3", "dynamodb", "lambda", "dynamodb-streams"], {}),
        ({"replay_in_vpc": False}, [], {}),
    ],
)
def test_isolated_subnets_get_warnings_that_tell_required_endpoints_from_optional_ones(props, services, expected):
    stack = apps.create_stack()
    vpc = create_isolated_vpc(stack)
    apps.create_consumer(stack, vpc=vpc, **props)
    for service in services:
        vpc.add_interface_endpoint(service, service=ec2.InterfaceVpcEndpointAwsService(service))

    pattern = r"(deliver nothing|recovery is slower) without VPC endpoints for ([^.]+)\."
    assert dict(re.search(pattern, text).groups() for text in apps.list_warnings(stack)) == expected


def test_subnets_with_a_route_to_aws_get_no_warning():
    stack = apps.create_stack()
    apps.create_consumer(stack, vpc=ec2.Vpc(stack, "Vpc"))
    assert apps.list_warnings(stack) == []


@pytest.mark.parametrize("is_attached_by_policy", [False, True])
def test_an_operators_own_managed_policies_count_towards_the_quota(is_attached_by_policy):
    def build(policy_count):
        stack = apps.create_stack()
        operator = apps.create_role(stack, "OnCall", "ec2")
        apps.create_consumer(stack).grant_operate(operator)
        for index in range(policy_count):
            statements = [iam.PolicyStatement(actions=["s3:GetObject"], resources=["*"])]
            policy = iam.ManagedPolicy(stack, f"Own{index}", statements=statements)
            policy.attach_to_role(operator) if is_attached_by_policy else operator.add_managed_policy(policy)
        return apps.SynthesizedStack(stack)

    build(9)
    with pytest.raises(RuntimeError, match="would have 11 managed policies"):
        build(10)


def test_an_operator_can_neither_supply_records_nor_decrypt_directly():
    stack = apps.create_stack()
    operator, supplier = apps.create_role(stack, "OnCall", "ec2"), apps.create_role(stack, "Supplier", "ec2")
    consumer = apps.create_consumer(stack, encryption_key=kms.Key(stack, "Key"))
    consumer.grant_operate(operator)
    consumer.grant_supply_records(supplier)
    synthesized = apps.SynthesizedStack(stack)

    arn = synthesized.resolve_text(consumer.replay_function.function_arn)
    assert synthesized.get_permissions(operator)["lambda:InvokeFunction"] == {arn}
    assert synthesized.get_permissions(supplier) == {"lambda:InvokeFunction": {f"{arn}:$LATEST"}}
    (policy,) = synthesized.find_policies(operator).values()
    (decrypt,) = (
        statement for statement in policy["PolicyDocument"]["Statement"] if statement["Action"] == "kms:Decrypt"
    )
    assert "dynamodb.*.amazonaws.com" in decrypt["Condition"]["StringLike"]["kms:ViaService"]
