"""Reading the range of an abandoned batch from a stubbed DynamoDB Streams client."""

from datetime import UTC, datetime
from unittest.mock import Mock

import pytest
from botocore.stub import Stubber

from resilient_stream_runtime import Change
from resilient_stream_runtime.aws.clients import get_client
from resilient_stream_runtime.aws.failure_source import AwsFailureSource
from resilient_stream_runtime.aws.streams import read_range
from resilient_stream_runtime.ports import ShardRange

STREAM_ARN = "arn:aws:dynamodb:us-east-1:123456789012:table/Table/stream/2027"
CREATED_AT = 1_800_000_000
# FIRST has one digit fewer, so a comparison of strings would sort it last.
FIRST, MIDDLE, LAST, PAST_END = 9 * 10**20, 10**21, 10**21 + 5, 10**21 + 9
ITERATOR = {"ShardIterator": "i"}
SHARD_RANGE = ShardRange(STREAM_ARN, "shard", str(FIRST), str(LAST))
TRIMMED = "TrimmedDataAccessException"


def build_page(*sequence_numbers, has_next=True):
    records = [
        {
            "eventName": "REMOVE",
            "userIdentity": {"Type": "Service", "PrincipalId": "dynamodb.amazonaws.com"},
            "dynamodb": {
                "Keys": {"id": {"B": b"hi"}},
                "SequenceNumber": str(number),
                "ApproximateCreationDateTime": datetime.fromtimestamp(CREATED_AT, UTC),
            },
        }
        for number in sequence_numbers
    ]
    return {"Records": records} | ({"NextShardIterator": "next"} if has_next else {})


@pytest.mark.parametrize(
    ("responses", "expected_numbers", "is_complete"),
    [
        (
            [ITERATOR, build_page(), build_page(FIRST), build_page(), build_page(MIDDLE, LAST, PAST_END)],
            [FIRST, MIDDLE, LAST],
            True,
        ),
        ([ITERATOR, build_page(FIRST, MIDDLE, LAST)], [FIRST, MIDDLE, LAST], True),
        ([ITERATOR, build_page(FIRST, has_next=False)], [FIRST], False),
        ([TRIMMED, ITERATOR, ITERATOR, build_page(MIDDLE, LAST)], [MIDDLE, LAST], False),
        ([TRIMMED, ITERATOR, ITERATOR, build_page(PAST_END)], [], False),
        ([TRIMMED, TRIMMED], [], False),
        (["ResourceNotFoundException"] * 2, [], False),
    ],
)
def test_read_range_returns_the_available_records_and_their_completeness(responses, expected_numbers, is_complete):
    with Stubber(get_client("dynamodbstreams")) as stub:
        for response in responses:
            if isinstance(response, str):
                stub.add_client_error("get_shard_iterator", response)
            else:
                stub.add_response("get_shard_iterator" if response is ITERATOR else "get_records", response)
        shard_range = ShardRange(STREAM_ARN, "shard", str(FIRST), str(LAST))
        records, actual_is_complete = AwsFailureSource("bucket").read_range(shard_range)
        stub.assert_no_pending_responses()

    changes = [Change(record.raw) for record in records]
    assert ([int(change.sequence_number) for change in changes], actual_is_complete) == (expected_numbers, is_complete)
    for change in changes:
        assert (change.keys, change.version, change.is_ttl_expiry) == ({"id": b"hi"}, CREATED_AT, True)


def build_iterator_request(iterator_type, **position):
    return {"StreamArn": STREAM_ARN, "ShardId": "shard", "ShardIteratorType": iterator_type, **position}


def test_a_range_that_expires_during_the_read_resumes_from_the_trim_horizon_without_duplicates():
    client = get_client("dynamodbstreams")
    at_first = build_iterator_request("AT_SEQUENCE_NUMBER", SequenceNumber=str(FIRST))
    at_last = build_iterator_request("AT_SEQUENCE_NUMBER", SequenceNumber=str(LAST))
    with Stubber(client) as stub:
        stub.add_response("get_shard_iterator", {"ShardIterator": "first"}, at_first)
        stub.add_response("get_records", build_page(FIRST, MIDDLE), {"ShardIterator": "first"})
        stub.add_client_error("get_records", TRIMMED, expected_params={"ShardIterator": "next"})
        stub.add_response("get_shard_iterator", {"ShardIterator": "last"}, at_last)
        stub.add_response("get_shard_iterator", {"ShardIterator": "horizon"}, build_iterator_request("TRIM_HORIZON"))
        stub.add_response("get_records", build_page(MIDDLE, LAST), {"ShardIterator": "horizon"})
        records, is_complete = read_range(client, SHARD_RANGE)
        stub.assert_no_pending_responses()

    assert ([int(record.sequence_number) for record in records], is_complete) == ([FIRST, MIDDLE, LAST], False)
    assert {record.raw["eventSourceARN"] for record in records} == {STREAM_ARN}


@pytest.mark.parametrize(
    ("empty_page_counts", "expected_numbers"),
    [((2, 2), [FIRST, LAST]), ((3, 0), []), ((0, 3), [FIRST])],
)
def test_a_read_ends_at_the_limit_of_consecutive_empty_pages(monkeypatch, empty_page_counts, expected_numbers):
    monkeypatch.setattr("resilient_stream_runtime.aws.streams._MAX_EMPTY_PAGES", 3)
    pages = []
    for empty_page_count, number in zip(empty_page_counts, (FIRST, LAST), strict=True):
        pages += [build_page()] * empty_page_count + [build_page(number)]
    client = Mock(get_shard_iterator=Mock(return_value=ITERATOR), get_records=Mock(side_effect=pages))

    records, _ = read_range(client, SHARD_RANGE)

    assert [int(record.sequence_number) for record in records] == expected_numbers
