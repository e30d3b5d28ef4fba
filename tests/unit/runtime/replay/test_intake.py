"""Storing the batches that Lambda has abandoned, from queue messages and failure objects."""

import json
from datetime import UTC, datetime

import pytest

from resilient_stream_runtime.store import EntryType
from tests.support.scenarios import NO_FAILURES, get_log_lines, get_metric_values, inject_store_failure
from tests.support.simulator import TOO_SHORT_TO_INVOKE_SECONDS, Simulator

MESSAGE_FAILED = {"batchItemFailures": [{"itemIdentifier": "m"}]}


@pytest.fixture
def simulator():
    return Simulator("LATEST_STATE", filters=['{"dynamodb": {"Keys": {"id": {"S": [{"prefix": "p"}]}}}}'])


def read_cause_kinds(simulator):
    return sorted(state.cause.kind for state in simulator.read_states().values())


def load_notice_payloads(simulator, notice):
    return simulator.load_records(notice.sequence_id, EntryType.ABANDONED)


def ingest_redelivered_message(simulator, body, timeout=None):
    """Return the response of intake to the third receive of a message."""
    message = {"eventSource": "aws:sqs", "messageId": "m", "body": body, "attributes": {"ApproximateReceiveCount": "3"}}
    return simulator.start_replay_function({"Records": [message]}, timeout=timeout).finish().result


def test_an_object_is_stored_and_deleted_and_duplicate_or_test_notifications_are_ignored(simulator):
    message = simulator.abandon_records(simulator.put_item("p1", 1), simulator.put_item("p2", 1))
    assert simulator.start_intake(message, message, '{"Event": "s3:TestEvent"}').finish().result == NO_FAILURES
    assert (set(simulator.read_states()), simulator.failures.objects) == ({"p1", "p2"}, {})


def test_an_encoded_key_a_decoded_payload_and_an_unknown_condition_are_accepted(simulator):
    document = json.loads(simulator.abandon_records(record := simulator.put_item("p", 1), pointer=True))
    document |= {"payload": {"Records": [record]}, "requestContext": {"condition": "SomethingNew"}}
    message = simulator.put_failure_object("aws/lambda/a b:c", document).replace("a b:c", "a+b%3Ac")
    simulator.start_intake(message).finish()
    assert simulator.read_states()["p"].cause.type == "SomethingNew"


@pytest.mark.parametrize("wrap_body", [str, lambda body: json.dumps({"Type": "Notification", "Message": body})])
def test_the_range_in_a_message_is_read_from_the_stream_and_filtered(simulator, wrap_body):
    records = [simulator.put_item(item_id, 1) for item_id in ("p0", "p1", "skipped", "p2", "p3")]
    simulator.start_intake(wrap_body(simulator.abandon_records(*records[1:4], pointer=True))).finish()
    assert set(simulator.read_states()) == {"p1", "p2"}


def test_a_trimmed_range_stores_its_remaining_records_and_a_notice(simulator):
    first = simulator.put_item("p1", 1)
    simulator.time += 3600
    message = simulator.abandon_records(first, simulator.put_item("p2", 1), pointer=True)
    simulator.time += 23.5 * 3600
    simulator.start_intake(message, message).finish()
    assert read_cause_kinds(simulator) == ["abandoned", "unrecoverable"]
    (notice,) = [state for state in simulator.read_states().values() if not state.keys]
    assert notice.cause.type == "StreamTrimmed"
    assert "no longer has" in notice.cause.message
    assert simulator.stream.shards[0].id in notice.item_id
    assert load_notice_payloads(simulator, notice) == [json.loads(message)]
    assert [line["outcome"] for line in get_log_lines(simulator, "record failed")] == ["kept"]


@pytest.mark.parametrize(
    ("batch_info", "reason"),
    [
        ({"streamArn": "arn:aws:dynamodb:us-east-1:1:table/Other/stream/2027"}, "about another table"),
        ({"endSequenceNumber": "1"}, "backwards"),
        ({"startSequenceNumber": None}, "not a failure record"),
    ],
)
@pytest.mark.parametrize("is_object", [False, True])
def test_the_notice_for_an_unreadable_failure_record_has_the_reason(simulator, batch_info, reason, is_object):
    document = json.loads(simulator.abandon_records(simulator.put_item("p", 1), pointer=True))
    document["DDBStreamBatchInfo"] |= batch_info
    message = simulator.put_failure_object("aws/lambda/x", document) if is_object else json.dumps(document)
    simulator.start_intake(message).finish()
    (notice,) = simulator.read_states().values()
    assert (notice.cause.kind, notice.cause.type) == ("unreadable", "UnreadableFailure")
    assert reason in notice.cause.message


@pytest.mark.parametrize(
    ("history_seconds", "condition", "has_arrival_time", "skipped_count"),
    [
        (72_000, "RecordAgeExceeded", False, 2),
        (72_000, "RecordAgeExceeded", True, 2),
        (1000, "RecordAgeExceeded", False, 2),
        (72_000, "RetryAttemptsExhausted", False, 0),
        (0, "RecordAgeExceeded", False, 0),
    ],
)
def test_only_records_that_were_too_old_at_the_first_deployment_are_skipped(
    simulator, history_seconds, condition, has_arrival_time, skipped_count
):
    simulator.deploy_replay(history_seconds=history_seconds)
    deployed_at = simulator.time
    cutoff = deployed_at - history_seconds + min(1200, history_seconds / 10)
    for batch_index, offsets in enumerate([[-2], [-1, 0]]):
        records = []
        for offset in offsets:
            simulator.time = cutoff + offset
            records.append(simulator.put_item(f"p{offset}", batch_index))
        document = json.loads(simulator.abandon_records(*records, pointer=True))
        document["requestContext"]["condition"] = condition
        if has_arrival_time:
            arrived_at = datetime.fromtimestamp(simulator.time, UTC).isoformat()
            document["DDBStreamBatchInfo"] |= {"approximateArrivalOfLastRecord": arrived_at, "batchSize": len(records)}
        simulator.time = deployed_at
        if has_arrival_time and batch_index == 0:
            simulator.stream.shards[0].entries.clear()  # Intake must neither read this range nor report it as trimmed.
        simulator.start_intake(json.dumps(document)).finish()
    assert sorted(simulator.read_states()) == sorted(["p-2", "p-1", "p0"][skipped_count:])
    assert sum(get_metric_values(simulator, "BeforeStart")) == skipped_count
    assert sum(get_metric_values(simulator, "Parked")) == 3 - skipped_count


def test_a_message_returns_to_the_queue_after_the_deadline_or_a_store_failure(simulator):
    body = simulator.abandon_records(simulator.put_item("p", 1))
    inject_store_failure(simulator)
    for timeout in (TOO_SHORT_TO_INVOKE_SECONDS, None):
        assert ingest_redelivered_message(simulator, body, timeout) == MESSAGE_FAILED
    assert [line["cause"] for line in get_log_lines(simulator, "intake failed")] == ["TimeoutError", "InjectedFault"]


@pytest.mark.parametrize(
    "body",
    [
        "not json",
        "[]",
        "[" * 100_000,
        '{"Records": []}',
        '{"DDBStreamBatchInfo": null}',
        '{"Records": [{"s3": {"bucket": {"name": "other"}, "object": {"key": "aws/lambda/x"}}}]}',
    ],
    ids=range(6),
)
def test_an_unreadable_message_is_stored_verbatim_and_blocks_no_other(simulator, body):
    assert (
        simulator.start_intake(body, simulator.abandon_records(simulator.put_item("p", 1))).finish().result
        == NO_FAILURES
    )
    simulator.expire_leases_and_replay()

    (notice,) = simulator.read_states().values()
    assert load_notice_payloads(simulator, notice) == [{"message": body}]
    assert notice.cause.message.startswith(("it is neither", "it announces", "it is not"))
    assert simulator.start_scheduled_run().finish().result["backlog"] == 1
    assert "p" in simulator.sink.items


def test_an_unreadable_object_stays_until_its_notice_is_discarded(simulator):
    simulator.start_intake(simulator.put_failure_object("aws/lambda/unreadable", {"version": "9"})).finish()
    simulator.expire_leases_and_replay()
    (notice,) = simulator.read_states().values()
    assert (notice.dead_letter_count, list(simulator.failures.objects)) == (1, ["aws/lambda/unreadable"])

    simulator.start_replay_function({"action": "discard", "marks": {notice.sequence_id: notice.etag}}).finish()
    assert (simulator.read_states(), simulator.failures.objects) == ({}, {})


def test_a_message_that_fails_repeatedly_returns_to_the_queue_and_gets_a_notice(simulator):
    simulator.failures.read_range = lambda shard_range: 1 / 0
    body = simulator.abandon_records(simulator.put_item("p", 1), pointer=True)
    assert ingest_redelivered_message(simulator, body) == MESSAGE_FAILED
    assert read_cause_kinds(simulator) == ["unreadable"]
    assert simulator.read_states()["message m"].cause.type == "ZeroDivisionError"


def test_the_schedule_ingests_an_object_that_has_no_notification(simulator):
    simulator.abandon_records(simulator.put_item("p", 1))
    simulator.expire_leases_and_replay()
    assert "p" in simulator.sink.items
