"""The events, responses and log lines of the handler, the relay and the replay function."""

import json

import pytest

from resilient_stream_runtime import PoisonRecord, RetryLater, batch_handler, record_handler
from resilient_stream_tools.testing import stream_event

from . import runtime_access
from .normalization import HANDLER_MESSAGE
from .recording_consumer import RecordingConsumer
from .snapshot_files import assert_matches_snapshot


def replace_stream_records(event, stream_records):
    """Replace each record that is identical to one of `stream_records` with its index there."""
    records = [
        f"<stream record {stream_records.index(record)}>" if record in stream_records else record
        for record in event["Records"]
    ]
    return event | {"Records": records}


def write_changes(consumer):
    """Write an item with a failing change and a later one, a valid item, and a failing item that then expires."""

    def build_keys(partition_key, sort_key="1"):
        return {"id": partition_key} if len(consumer.table.keys) == 1 else {"pk": partition_key, "sk": sort_key}

    return [
        consumer.put_item(**build_keys("a"), price="free"),
        consumer.put_item(**build_keys("a", "2"), price="gratis"),
        consumer.put_item(**build_keys("b"), price=1),
        consumer.put_item(**build_keys("b"), price=2),
        consumer.put_item(**build_keys("c"), price="free"),
        consumer.expire_item(**build_keys("c")),
    ]


def test_the_handler_events_match_their_snapshot(template):
    snapshot = {}
    for name in ("EveryChange", "ByPartitionKey", "ByItem", "LatestState", "NoRelay"):
        consumer = RecordingConsumer(template, name)
        stream_records = write_changes(consumer)
        consumer.run()
        # The later live invocations are retries, whose number is not a contract.
        first_invocation = consumer.handler_invocations[0]
        consumer.handler_invocations.clear()
        consumer.is_fixed = True
        for item_id in sorted(consumer.parked):
            consumer.replay(item_id)
        snapshot[name] = consumer.normalize(
            {
                "live event": replace_stream_records(first_invocation["event"], stream_records),
                "relay responses": [invocation["response"] for invocation in consumer.relay_invocations],
                "replay events": [
                    replace_stream_records(invocation["event"], stream_records)
                    for invocation in consumer.handler_invocations
                ],
            }
        )
    assert_matches_snapshot("handler_events", snapshot)


def test_the_resync_events_match_their_snapshot(template):
    consumer = RecordingConsumer(template, "LatestState")
    consumer.put_item(id="a", price=1)
    consumer.run()
    consumer.handler_invocations.clear()
    consumer.resync("a", "absent")
    snapshot = {"handler": consumer.handler_invocations, "replay function": consumer.replay_invocations}
    assert_matches_snapshot("resync_events", consumer.normalize(snapshot))


def test_the_decorator_responses_match_their_snapshot(template):
    consumer = RecordingConsumer(template, "EveryChange")
    event = stream_event(*(consumer.put_item(id=item_id, price=index) for index, item_id in enumerate("abbc")))

    def create_record_handler(error_type):
        def apply_change(change):
            if change.id == "b":
                raise error_type(HANDLER_MESSAGE)

        return record_handler(apply_change)

    handlers = {
        f"record_handler, {error_type.__name__}": create_record_handler(error_type)
        for error_type in (PoisonRecord, RetryLater, ValueError)
    }
    handlers["record_handler, success"] = record_handler(lambda change: None)
    handlers["batch_handler, PoisonRecord"] = batch_handler(
        lambda changes: {change: PoisonRecord(HANDLER_MESSAGE) for change in changes if change.id == "b"}
    )
    responses = {name: handler(event, None) for name, handler in handlers.items()}
    assert_matches_snapshot("decorator_responses", consumer.normalize(responses))


def test_the_relay_responds_with_a_checkpoint_while_the_function_cannot_run(template):
    consumer = RecordingConsumer(template, "EveryChange")
    records = [consumer.put_item(id=f"p{index}", price=1) for index in range(50)]
    consumer.function.throttled = True
    response = consumer.relay_function(stream_event(*records)).payload
    checkpoint_record = records[len(consumer.parked)]
    assert response == {"batchItemFailures": [{"itemIdentifier": checkpoint_record["dynamodb"]["SequenceNumber"]}]}


@pytest.fixture
def operated_consumer(template):
    """A consumer whose replay function has received each request other than those of a resync."""
    consumer = RecordingConsumer(template, "ByPartitionKey")
    consumer.put_item(pk="abandoned", sk="1", price=1)
    consumer.abandon_pending_records()
    for partition_key in "aabc":
        consumer.put_item(pk=partition_key, sk=str(len(consumer.table.items())), price="free")
    consumer.put_item(pk="valid", sk="1", price=1)
    consumer.run()
    for command_line in (
        "status",
        "pause",
        "resume",
        "replay --key a --rate 10",
        "replay --key abandoned --overtaken",
        "discard --key 'a|1' --yes",
        "discard --key b --while-failing --yes",
        "discard --key c --erase --force --yes",
    ):
        runtime_access.run_command(consumer, command_line)
    consumer.is_fixed = True
    consumer.replay_function({"action": "scheduled"})
    return consumer


def test_the_replay_function_requests_match_their_snapshot(operated_consumer):
    intake, *invocations = operated_consumer.replay_invocations
    record = operated_consumer.put_item(pk="rescued", sk="1", price=1)
    event = {"action": "rescued", "records": [["RecordAgeExceeded", record]], "finished_batches": ["b"], "by": "caller"}
    assert isinstance(operated_consumer.replay_function(event).payload, PermissionError)
    response = runtime_access.invoke_with_supply_qualifier(operated_consumer, event)

    invocations += [{"event": event, "response": response}, intake | {"event": "<SQS event>"}]
    assert_matches_snapshot("replay_requests", operated_consumer.normalize(invocations))


def test_the_log_lines_and_metrics_match_their_snapshot(operated_consumer, template):
    latest_state = RecordingConsumer(template, "LatestState")
    write_changes(latest_state)
    latest_state.run()
    latest_state.resync()
    latest_state.is_sink_down = True
    for index in range(30):
        latest_state.put_item(id=f"p{index}", price=1)
    latest_state.run(seconds=30)

    snapshot = {}
    for function_name in ("function", "relay_function", "replay_function"):
        log_lines, metrics = {}, {}
        for consumer in (operated_consumer, latest_state):
            for line in map(json.loads, getattr(consumer, function_name).logs):
                if "_aws" in line:
                    metrics |= describe_metrics(line)
                else:
                    log_lines.setdefault(line["message"], consumer.normalize(line))
        snapshot[function_name] = {"first line of each message": list(log_lines.values()), "metrics": metrics}
    assert_matches_snapshot("logs_and_metrics", snapshot)


def describe_metrics(line):
    """Return the namespace, dimensions and unit of each metric in a `line` of the embedded metric format."""
    (directive,) = line["_aws"]["CloudWatchMetrics"]
    metric_names = [metric["Name"] for metric in directive["Metrics"]]
    assert line.keys() == {"_aws", "Consumer", *metric_names}
    assert isinstance(line["_aws"]["Timestamp"], int)
    return {
        metric["Name"]: [directive["Namespace"], directive["Dimensions"], metric["Unit"]]
        for metric in directive["Metrics"]
    }
