"""Behavior that the LocalStack contributors recorded from real Lambda mappings (localstack/localstack, 8b9a79f)."""

import json
import re

import pytest

from resilient_stream_tools.testing import MappingSettings, Poller
from tests.support.poller_harness import (
    BUCKET_ARN,
    QUEUE_ARN,
    TOPIC_ARN,
    PollerHarness,
    raise_on_bad_record,
    report_bad_records,
)


def test_a_record_has_lambdas_fields_with_binary_as_base64():
    harness = PollerHarness(batch_size=1, batching_window=1)
    harness.table.view_type = "NEW_IMAGE"
    harness.table.put({"id": "a", "blob": b"hi"})
    harness.run()

    [[record]] = harness.events
    change = record.pop("dynamodb")
    assert record.keys() == {"eventID", "eventName", "eventVersion", "eventSource", "awsRegion", "eventSourceARN"}
    assert (record["eventName"], record["eventVersion"], record["eventSource"]) == ("INSERT", "1.1", "aws:dynamodb")
    assert change.pop("SizeBytes") > 0
    assert re.fullmatch(r"\d{21,40}", change.pop("SequenceNumber"))
    assert change == {
        "ApproximateCreationDateTime": harness.started_at,
        "Keys": {"id": {"S": "a"}},
        "NewImage": {"id": {"S": "a"}, "blob": {"B": "aGk="}},
        "StreamViewType": "NEW_IMAGE",
    }


def test_a_disabled_mapping_delivers_nothing():
    harness = PollerHarness().put_items("a")
    harness.run()
    harness.poller.enabled = False
    harness.put_items("b").run(600)
    assert harness.batches == ["a"]


def build_color_pattern(rule):
    return {"dynamodb": {"NewImage": {"color": rule}}}


RED_ITEM = {"id": "a", "color": "red"}


@pytest.mark.parametrize(
    ("pattern", "second_write", "expected_batches"),
    [
        ({"eventName": ["INSERT"]}, RED_ITEM, ["a"]),
        ({"eventName": ["INSERT", "MODIFY"]}, {"id": "a", "color": "blue"}, ["a", "a"]),
        ({"eventName": ["INSERT"], "eventSource": ["aws:dynamodb"]}, {"id": "a", "color": "blue"}, ["a"]),
        (build_color_pattern({"S": ["red"]}), {"id": "b", "color": "blue"}, ["a"]),
        (build_color_pattern({"S": [{"exists": True}]}), {"id": "b"}, ["a"]),
        (build_color_pattern([{"exists": False}]), {"id": "b"}, ["a", "b"]),
        (build_color_pattern({"S": [{"prefix": "re"}]}), {"id": "b", "color": "green"}, ["a"]),
        (build_color_pattern({"N": [{"numeric": [">", 5]}, {"anything-but": "9"}]}), {"id": "b", "color": 9}, []),
        (build_color_pattern({"N": [{"numeric": [">", 5]}, {"anything-but": "9"}]}), {"id": "b", "color": 2}, ["b"]),
        ({"dynamodb": {"ApproximateCreationDateTime": [{"exists": True}]}}, {"id": "b"}, ["a", "b"]),
    ],
)
def test_a_mapping_delivers_only_records_that_match_its_filter(pattern, second_write, expected_batches):
    harness = PollerHarness(batch_size=1, batching_window=1, filters=[json.dumps(pattern)])
    harness.table.put(RED_ITEM)
    harness.table.put(second_write)
    harness.run()
    assert harness.batches == expected_batches
    assert harness.metrics.total("FilteredOutEventCount") == len(harness.get_item_ids("filtered"))


@pytest.mark.parametrize("pattern", ["plain text", '[{"eventName": ["MODIFY"=1}]'])
def test_a_mapping_with_an_invalid_filter_is_rejected(pattern):
    with pytest.raises(ValueError, match="not JSON"):
        Poller(PollerHarness().stream, MappingSettings(filters=[pattern]))


@pytest.mark.parametrize("destination", [QUEUE_ARN, TOPIC_ARN, BUCKET_ARN])
def test_an_exception_produces_the_recorded_failure_document(destination):
    harness = PollerHarness(raise_on_bad_record, batch_size=1, retry_attempts=1, destination=destination).put_items("A")
    harness.run()

    [(arn, document, key)] = harness.poller.failures
    [record] = harness.events[0]
    shard_id, sequence_number = harness.stream.shards[0].id, record["dynamodb"]["SequenceNumber"]
    assert arn == destination
    if destination == BUCKET_ARN:
        assert json.loads(document.pop("payload")) == {"Records": [record]}
        assert re.fullmatch(rf"aws/lambda/Mapping/{shard_id}/2027/01/15/2027-01-15T08\.00\.00-[0-9a-f-]{{36}}", key)
    assert re.fullmatch(r"2027-01-15T08:00:00\.\d{3}Z", document.pop("timestamp"))
    assert len(document["requestContext"].pop("requestId")) == 36
    assert document == {
        "version": "1.0",
        "requestContext": {
            "functionArn": harness.poller.settings.function_arn,
            "condition": "RetryAttemptsExhausted",
            "approximateInvokeCount": 2,
        },
        "responseContext": {"statusCode": 200, "executedVersion": "$LATEST", "functionError": "Unhandled"},
        "DDBStreamBatchInfo": {
            "shardId": shard_id,
            "startSequenceNumber": sequence_number,
            "endSequenceNumber": sequence_number,
            "approximateArrivalOfFirstRecord": "2027-01-15T08:00:00Z",
            "approximateArrivalOfLastRecord": "2027-01-15T08:00:00Z",
            "batchSize": 1,
            "streamArn": harness.stream.arn,
        },
    }


def test_the_last_record_of_a_batch_is_invoked_once_more_than_its_failure_document_reports():
    harness = PollerHarness(
        report_bad_records, batch_size=3, retry_attempts=3, partial_responses=True, destination=QUEUE_ARN
    ).put_items("abcdeF")
    harness.run()

    assert harness.batches == ["abc", "deF", "F", "F", "F", "F"]
    [document] = harness.failure_documents
    assert document["requestContext"]["approximateInvokeCount"] == 4
    assert document["responseContext"]["functionError"] is None
    assert document["DDBStreamBatchInfo"]["batchSize"] == 1


@pytest.mark.parametrize(
    "failure", [{"itemIdentifier": ""}, {"itemIdentifier": None}, {"itemIdentifier": 7}, {"id": "1"}, {"id": None}]
)
def test_a_malformed_failure_fails_the_batch_without_a_function_error(failure):
    response = {"batchItemFailures": [failure]}
    harness = PollerHarness(
        lambda *_: response, retry_attempts=3, partial_responses=True, destination=QUEUE_ARN
    ).put_items("a")
    harness.run()

    assert harness.batches == ["a"] * 4
    [document] = harness.failure_documents
    assert document["requestContext"]["approximateInvokeCount"] == 4
    assert document["responseContext"]["functionError"] is None
    assert harness.metrics.total("Errors") == 0


def test_an_exception_fails_the_batch_despite_partial_responses():
    harness = PollerHarness(
        raise_on_bad_record, retry_attempts=3, partial_responses=True, destination=QUEUE_ARN
    ).put_items("A")
    harness.run()
    assert harness.batches == ["A"] * 4
    assert harness.failure_documents[0]["responseContext"]["functionError"] == "Unhandled"


@pytest.mark.parametrize("response", [None, [], {}, {"batchItemFailures": []}, {"batchItemFailures": None}])
def test_an_empty_response_is_a_success(response):
    harness = PollerHarness(lambda *_: response, retry_attempts=3, partial_responses=True).put_items("a")
    harness.run()
    assert (harness.batches, harness.get_item_ids("acknowledged")) == (["a"], "a")


# The next two tests were recorded with Kinesis, which uses the same poller.
def test_a_failing_function_gets_eight_attempts_in_a_minute():
    harness = PollerHarness(raise_on_bad_record, max_record_age=60, destination=QUEUE_ARN).put_items("A")
    harness.run()
    assert len(harness.batches) == 8
    assert harness.failure_documents[0]["requestContext"]["condition"] == "RecordAgeExceeded"


def test_max_record_age_applies_to_each_record():
    harness = PollerHarness(max_record_age=60, destination=QUEUE_ARN).put_items("a")
    harness.clock.sleep(61)
    harness.put_items("bcdef").run()

    assert harness.batches == ["bcdef"]
    [document] = harness.failure_documents
    assert document["DDBStreamBatchInfo"]["batchSize"] == 1
    assert document["requestContext"]["approximateInvokeCount"] == 1
    assert "responseContext" not in document
