"""Parsing the document that Lambda or a pipe sends to an on-failure destination."""

import json

import pytest

from resilient_stream_runtime.model.json_depth import MAX_JSON_DEPTH
from resilient_stream_runtime.ports import ShardRange
from resilient_stream_runtime.replay.intake.failure_records import AbandonedBatch, UnreadableFailureError, parse_failure

BATCH_INFO = {"streamArn": "stream", "shardId": "shard", "startSequenceNumber": "9", "endSequenceNumber": "10"}
SHARD_RANGE = ShardRange("stream", "shard", "9", "10")
PIPE_DOCUMENT = {"context": {"condition": "RetryAttemptsExhausted"}, "DDBStreamBatchInfo": BATCH_INFO}


def build_document(event_name="INSERT", **change_fields):
    change = {"Keys": {"id": {"S": "p"}}, "SequenceNumber": "9", "ApproximateCreationDateTime": 1} | change_fields
    return PIPE_DOCUMENT | {"payload": json.dumps({"Records": [{"eventName": event_name, "dynamodb": change}]})}


def test_every_field_of_a_lambda_failure_record_is_parsed():
    optional_info = {
        "batchSize": 2,
        "approximateArrivalOfFirstRecord": "1970-01-01T00:01:00Z",
        "approximateArrivalOfLastRecord": "1970-01-01T00:02:00.500Z",
    }
    document = {
        "requestContext": {"condition": "RecordAgeExceeded", "functionArn": "function"},
        "DDBStreamBatchInfo": BATCH_INFO | optional_info,
    }
    expected = AbandonedBatch(SHARD_RANGE, "RecordAgeExceeded", "function", 2, 60, 120.5, [], document)
    assert parse_failure(document) == expected


def test_the_optional_fields_have_defaults():
    expected = AbandonedBatch(SHARD_RANGE, "RetryAttemptsExhausted", "", 0, None, None, [], PIPE_DOCUMENT)
    assert parse_failure(PIPE_DOCUMENT) == expected


@pytest.mark.parametrize(
    "fields", [{"event_name": ""}, {"SequenceNumber": "-1"}, {"ApproximateCreationDateTime": -1}], ids=str
)
def test_a_record_with_an_invalid_field_is_unreadable(fields):
    with pytest.raises(UnreadableFailureError, match="not a failure record"):
        parse_failure(build_document(**fields))


def test_zero_is_a_valid_sequence_number():
    (record,) = parse_failure(build_document(SequenceNumber="0")).records
    assert record.sequence_number == "0"


@pytest.mark.parametrize("location", ["document", "payload"])
def test_json_past_the_depth_limit_is_unreadable(location):
    nested = json.loads("[" * (MAX_JSON_DEPTH + 1) + "]" * (MAX_JSON_DEPTH + 1))
    document = build_document(NewImage=nested) if location == "payload" else PIPE_DOCUMENT | {"extra": nested}
    with pytest.raises(UnreadableFailureError, match=f"more than {MAX_JSON_DEPTH} levels"):
        parse_failure(document)
