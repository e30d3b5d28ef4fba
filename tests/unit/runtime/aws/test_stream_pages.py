"""Listing shards and reading pages from a stubbed DynamoDB Streams client."""

import pytest
from botocore.stub import Stubber

from resilient_stream_runtime.aws.clients import get_client
from resilient_stream_runtime.aws.failure_source import AwsFailureSource

from .test_streams import CREATED_AT, FIRST, ITERATOR, LAST, STREAM_ARN, TRIMMED, build_page

SHARD = {"StreamArn": STREAM_ARN, "ShardId": "shard"}
AFTER_FIRST = SHARD | {"ShardIteratorType": "AFTER_SEQUENCE_NUMBER", "SequenceNumber": str(FIRST)}
TRIM_HORIZON = SHARD | {"ShardIteratorType": "TRIM_HORIZON"}


@pytest.fixture
def stub():
    with Stubber(get_client("dynamodbstreams")) as stubber:
        yield stubber
        stubber.assert_no_pending_responses()


def read_page(after):
    page = AwsFailureSource("").read_page(STREAM_ARN, "shard", after, CREATED_AT)
    return [int(record.sequence_number) for record in page.records], page.is_last, page.is_trimmed


@pytest.mark.parametrize(
    ("pages", "expected"),
    [
        ([build_page(), build_page(LAST)], ([LAST], False, False)),
        ([build_page(LAST, has_next=False)], ([LAST], True, False)),
        ([build_page(has_next=False)], ([], True, False)),
        ([build_page()] * 1000, ([], True, False)),
    ],
)
def test_a_shard_ends_when_it_is_closed_or_stays_empty(stub, pages, expected):
    stub.add_response("get_shard_iterator", ITERATOR, AFTER_FIRST)
    for page in pages:
        stub.add_response("get_records", page)
    assert read_page(str(FIRST)) == expected


@pytest.mark.parametrize("knows_timestamps", [True, False])
def test_the_first_page_starts_just_before_the_time_if_the_sdk_can_ask_for_that(stub, monkeypatch, knows_timestamps):
    request = SHARD | {"ShardIteratorType": "AT_TIMESTAMP", "Timestamp": CREATED_AT - 10}
    if not knows_timestamps:
        monkeypatch.setattr(stub.client.meta.service_model, "shape_for", lambda name: object())
    stub.add_response("get_shard_iterator", ITERATOR, request if knows_timestamps else TRIM_HORIZON)
    stub.add_response("get_records", build_page(FIRST))
    assert read_page("") == ([FIRST], False, False)


def test_an_expired_position_continues_at_the_oldest_record(stub):
    stub.add_client_error("get_shard_iterator", TRIMMED)
    stub.add_response("get_shard_iterator", ITERATOR, TRIM_HORIZON)
    stub.add_response("get_records", build_page(LAST))
    assert read_page(str(FIRST)) == ([LAST], False, True)


def test_an_expired_shard_ends_and_any_other_error_is_raised(stub):
    stub.add_client_error("get_shard_iterator", "ResourceNotFoundException")
    stub.add_client_error("get_shard_iterator", "AccessDeniedException")
    assert read_page(str(FIRST)) == ([], True, True)
    with pytest.raises(stub.client.exceptions.ClientError, match="AccessDenied"):
        read_page(str(FIRST))


def test_every_page_of_shards_is_listed(stub):
    parent, child = "shardId-" + "1" * 29, "shardId-" + "2" * 29
    first_page = {"Shards": [{"ShardId": parent}], "LastEvaluatedShardId": parent}
    second_page = {"Shards": [{"ShardId": child, "ParentShardId": parent}]}
    request = {"StreamArn": STREAM_ARN}
    stub.add_response("describe_stream", {"StreamDescription": first_page}, request)
    stub.add_response(
        "describe_stream", {"StreamDescription": second_page}, request | {"ExclusiveStartShardId": parent}
    )
    assert AwsFailureSource("").list_shards(STREAM_ARN) == {parent: "", child: parent}
