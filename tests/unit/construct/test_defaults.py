"""What a consumer with the fewest props deploys."""

import json
from pathlib import Path

import pytest

from resilient_stream_consumer import FailureDestination
from resilient_stream_runtime.settings import RelaySettings, ReplaySettings, parse_settings, serialize_settings
from tests.support import apps
from tests.support.configurations import create_consumer_with_resync

PINNED_IDS = json.loads(Path(__file__).with_name("logical_ids.json").read_text())


@pytest.fixture(scope="module")
def consumer():
    return apps.create_consumer(apps.create_stack())


@pytest.fixture(scope="module")
def synthesized(consumer):
    return apps.SynthesizedStack(consumer.node.scope)


def test_the_mapping_bounds_retries_and_has_a_failure_destination(consumer, synthesized):
    assert synthesized[consumer.event_source_mapping] == {
        "EventSourceArn": {"Fn::GetAtt": [synthesized.get_logical_id(consumer.table), "StreamArn"]},
        "FunctionName": {"Ref": synthesized.get_logical_id(consumer.relay_function)},
        "Enabled": True,
        "StartingPosition": "TRIM_HORIZON",
        "BatchSize": 1000,
        "ParallelizationFactor": 1,
        "BisectBatchOnFunctionError": True,
        "FunctionResponseTypes": ["ReportBatchItemFailures"],
        "MaximumRetryAttempts": 100,
        "MaximumRecordAgeInSeconds": 20 * 3600,
        "DestinationConfig": {
            "OnFailure": {
                "Destination": {"Fn::GetAtt": [synthesized.get_logical_id(consumer.dead_letter_bucket), "Arn"]}
            }
        },
        "MetricsConfig": {"Metrics": ["EventCount"]},
    }


def test_the_relay_can_write_failures_but_not_read_or_delete_them(consumer, synthesized):
    stream, bucket = (
        {synthesized.resolve_text(consumer.stream_arn)},
        synthesized.resolve_text(consumer.dead_letter_bucket.bucket_arn),
    )
    store, logs = (
        {synthesized.resolve_text(consumer.dead_letter_table.table_arn)},
        {synthesized.resolve_text(consumer.relay_function.log_group.log_group_arn)},
    )
    assert synthesized.get_permissions(consumer.relay_function.role) == {
        "dynamodb:DescribeStream": stream,
        "dynamodb:GetRecords": stream,
        "dynamodb:GetShardIterator": stream,
        "dynamodb:ListStreams": {"*"},
        "dynamodb:BatchGetItem": store,
        "dynamodb:Query": store,
        "dynamodb:PutItem": store,
        "dynamodb:DeleteItem": store,
        "lambda:GetFunctionConfiguration": {synthesized.resolve_text(consumer.function.function_arn)},
        "lambda:InvokeFunction": {synthesized.resolve_text(consumer.function.function_arn)},
        "s3:ListBucket": {bucket},
        "s3:PutObject": {f"{bucket}/*"},
        "sqs:SendMessage": {synthesized.resolve_text(consumer.dead_letter_queue.queue_arn)},
        "logs:CreateLogStream": logs,
        "logs:PutLogEvents": logs,
    }
    [policy] = synthesized.find_policies(consumer.relay_function.role).values()
    statements = policy["PolicyDocument"]["Statement"]
    conditions = [statement["Condition"] for statement in statements if str(statement["Action"]).startswith("s3:")]
    assert conditions == 2 * [{"StringEquals": {"s3:ResourceAccount": {"Ref": "AWS::AccountId"}}}]


def test_the_users_function_gets_no_settings_and_may_only_log(consumer, synthesized):
    assert "Environment" not in synthesized[consumer.function]
    assert synthesized.get_permissions(consumer.function.role).keys() == {"logs:CreateLogStream", "logs:PutLogEvents"}


def test_intake_has_a_concurrency_limit(synthesized):
    [intake] = [
        mapping
        for mapping in synthesized.find_by_type("Lambda::EventSourceMapping").values()
        if "StartingPosition" not in mapping
    ]
    assert intake["ScalingConfig"] == {"MaximumConcurrency": 2}


def test_replay_can_neither_write_nor_scan_the_source_table(consumer, synthesized):
    table = synthesized.resolve_text(consumer.table.table_arn)
    permissions = synthesized.get_permissions(consumer.replay_function.role)
    assert {action for action in permissions if table in permissions[action]} == {
        "dynamodb:BatchGetItem",
        "dynamodb:DescribeTable",
    }
    assert not [action for action in permissions if "*" in permissions[action]]


def test_replay_can_read_only_its_own_stream(consumer, synthesized):
    stream = synthesized.resolve_text(consumer.stream_arn)
    permissions = synthesized.get_permissions(consumer.replay_function.role)
    assert {action: arns for action, arns in permissions.items() if stream in arns} == {
        "dynamodb:DescribeStream": {stream},
        "dynamodb:GetRecords": {stream},
        "dynamodb:GetShardIterator": {stream},
    }


def test_a_rate_limit_reaches_both_functions_and_adds_update_item_on_the_store(consumer, synthesized):
    assert "dynamodb:UpdateItem" not in synthesized.get_permissions(consumer.replay_function.role)
    limited = apps.create_consumer(apps.create_stack(), max_records_per_second=0.1)
    synthesized = apps.SynthesizedStack(limited.node.scope)
    store = synthesized.resolve_text(limited.dead_letter_table.table_arn)
    for function in limited.relay_function, limited.replay_function:
        assert [settings["max_rate"] for settings in synthesized.read_settings(function)] == [0.1]
        assert synthesized.get_permissions(function.role)["dynamodb:UpdateItem"] == {store}


def test_the_functions_get_the_settings_that_the_runtime_reads(consumer, synthesized):
    [relay] = [RelaySettings(**variable) for variable in synthesized.read_settings(consumer.relay_function)]
    [replay_values] = synthesized.read_settings(consumer.replay_function)
    replay = parse_settings(ReplaySettings, json.dumps(replay_values))
    assert serialize_settings(replay) == replay_values
    tables = (
        synthesized.resolve_text(consumer.table.table_name),
        synthesized.resolve_text(consumer.dead_letter_table.table_name),
    )
    assert relay[:4] == (
        "Shop/Sync",
        "EVERY_CHANGE",
        tables[1],
        synthesized.resolve_text(consumer.function.function_arn),
    )
    queue_url = synthesized.resolve_text(consumer.dead_letter_queue.queue_url)
    assert relay[4:] == (60, 100, 20 * 3600, tables[0], "PARTITION_KEY", "id", 1, False, 10, queue_url, 0)
    assert replay[:4] == ("Shop/Sync", "EVERY_CHANGE", *tables)
    assert (replay.relay, replay.history_seconds) == (
        synthesized.resolve_text(consumer.relay_function.function_name),
        20 * 3600,
    )
    assert (replay.function_timeout, replay.replay_timeout) == (60, synthesized[consumer.replay_function]["Timeout"])
    assert replay.alarms == {name: synthesized.get_logical_id(alarm) for name, alarm in consumer.alarms.items()}
    assert set(replay.alarms.values()) == set(synthesized.find_by_type("CloudWatch::Alarm"))
    assert replay.resync is None


def test_the_command_line_can_find_the_consumer(consumer, synthesized):
    assert list(synthesized.template["Outputs"].values()) == [
        {
            "Description": '{"resilientStreamConsumer": "Shop/Sync"}',
            "Value": {"Ref": synthesized.get_logical_id(consumer.replay_function)},
        }
    ]


def test_dead_letters_never_expire_and_are_retained_on_stack_deletion(consumer, synthesized):
    for stateful_construct in (
        consumer.dead_letter_table,
        consumer.dead_letter_bucket,
        consumer.dead_letter_queue,
        consumer.table,
    ):
        resource = synthesized.resources[synthesized.get_logical_id(stateful_construct)]
        assert (resource["DeletionPolicy"], resource["UpdateReplacePolicy"]) == ("RetainExceptOnCreate", "Retain")
    assert "TimeToLiveSpecification" not in synthesized[consumer.dead_letter_table]
    assert not {"LifecycleConfiguration", "VersioningConfiguration"} & synthesized[consumer.dead_letter_bucket].keys()
    assert synthesized[consumer.dead_letter_queue]["MessageRetentionPeriod"] == 14 * 24 * 3600


def test_the_bucket_notifies_the_queue_and_depends_on_the_queue_policy(consumer, synthesized):
    [notification] = synthesized[consumer.dead_letter_bucket]["NotificationConfiguration"]["QueueConfigurations"]
    assert apps.to_text(notification["Queue"]) == synthesized.resolve_text(consumer.dead_letter_queue.queue_arn)
    [(policy_id, policy)] = synthesized.find_by_type("SQS::QueuePolicy").items()
    [allowed] = [statement for statement in policy["PolicyDocument"]["Statement"] if statement["Effect"] == "Allow"]
    assert allowed["Principal"] == {"Service": "s3.amazonaws.com"}
    assert allowed["Condition"] == {"StringEquals": {"aws:SourceAccount": {"Ref": "AWS::AccountId"}}}
    assert policy_id in synthesized.list_dependencies(consumer.dead_letter_bucket)


def test_replay_runs_every_minute_with_no_retries(consumer, synthesized):
    rule = synthesized[consumer.replay_rule]
    assert (rule["ScheduleExpression"], rule["Targets"][0]["Input"]) == ("rate(1 minute)", '{"action":"scheduled"}')
    [invoke] = synthesized.find_by_type("Lambda::EventInvokeConfig").values()
    assert invoke["MaximumRetryAttempts"] == 0


def test_the_saved_query_reads_the_logs_of_the_relay_and_replay(consumer, synthesized):
    query = synthesized[consumer.failure_query]
    assert query["LogGroupNames"] == [
        synthesized[function]["LoggingConfig"]["LogGroup"]
        for function in (consumer.relay_function, consumer.replay_function)
    ]
    assert 'consumer = "Shop/Sync"' in query["QueryString"]
    assert "by sequence_number" in query["QueryString"]


def test_the_default_logical_ids_are_stable(synthesized):
    """A new id replaces its resource, and with it the dead letters or the mapping's stream position."""
    assert sorted(synthesized.resources) == PINNED_IDS["default"]


@pytest.mark.parametrize("destination", FailureDestination)
def test_the_logical_ids_of_resync_operators_and_destinations_are_stable(destination):
    stack = apps.create_stack()
    create_consumer_with_resync(stack, failure_destination=destination, dashboard=True)
    assert sorted(apps.SynthesizedStack(stack).resources) == PINNED_IDS[destination]


@pytest.mark.parametrize(
    ("props", "order_by"),
    [({}, "PARTITION_KEY"), ({"parallelization_factor": 2}, "ITEM"), ({"delivery": "LATEST_STATE"}, "ITEM")],
)
def test_order_by_defaults_to_the_strictest_order_that_other_props_allow(props, order_by):
    assert apps.create_consumer(apps.create_stack(), **props).order_by == order_by
