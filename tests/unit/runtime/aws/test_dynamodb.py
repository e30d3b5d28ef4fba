"""The exact requests to DynamoDB, and the responses that no emulator returns."""

from types import SimpleNamespace

import boto3
import pytest
from botocore.exceptions import ClientError
from botocore.stub import Stubber

from resilient_stream_runtime.aws.dynamodb import DynamoDbBackend, DynamoDbTable
from resilient_stream_runtime.model.item_ids import format_item_id
from resilient_stream_runtime.store.backend import ABSENT, Row, UnknownFormat, Write, WriteThrottledError
from resilient_stream_tools.testing import VirtualClock

DYNAMODB = boto3.client("dynamodb")
KEY = {"pk": {"S": "a"}, "sk": {"S": "b"}}
MINIMAL_ITEM, MINIMAL_ROW = {**KEY, "format": {"N": "1"}, "data": {"S": "{}"}}, Row(("a", "b"), "{}")
ITEM = MINIMAL_ITEM | {"body": {"B": b"x"}, "revision": {"S": "r2"}, "lane": {"S": "new#0"}, "due": {"N": "7"}}
ITEM["format"] = {"N": "2"}
ROW = Row(("a", "b"), "{}", b"x", "r2", "new#0", 7, format=2)
# boto3 represents a binary value as bytes, and Lambda's events as base64.
BOTO3_KEYS, EVENT_KEYS = {"id": {"B": b"hi"}}, {"id": {"B": "aGk="}}
ATTRIBUTES = {"n": {"N": "1"}}


@pytest.fixture
def stub():
    with Stubber(DYNAMODB) as stubber:
        yield stubber
        stubber.assert_no_pending_responses()


@pytest.fixture
def backend(stream_clock):
    return DynamoDbBackend(DYNAMODB, "store", stream_clock)


def build_request_items(*keys):
    return {"store": {"Keys": list(keys), "ConsistentRead": True}}


def test_unprocessed_keys_are_read_again(stub, backend, stream_clock):
    keys = [{"pk": {"S": "a"}, "sk": {"S": str(number)}} for number in range(101)]
    for read_count in range(12):
        response = {"Responses": {}, "UnprocessedKeys": build_request_items(*keys[read_count + 1 : 100])}
        stub.add_response("batch_get_item", response, {"RequestItems": build_request_items(*keys[read_count:100])})
    stub.add_response(
        "batch_get_item", {"Responses": {"store": [ITEM]}}, {"RequestItems": build_request_items(*keys[12:100])}
    )
    stub.add_response("batch_get_item", {"Responses": {}}, {"RequestItems": build_request_items(keys[100])})
    assert backend.read([("a", str(number)) for number in range(101)]) == {ROW.key: ROW}
    assert 0.15 <= stream_clock.now() - VirtualClock().now() <= 0.3


def test_read_without_progress_times_out(stream_clock):
    response = {"Responses": {}, "UnprocessedKeys": build_request_items(KEY)}
    backend = DynamoDbBackend(SimpleNamespace(batch_get_item=lambda **_: response), "store", stream_clock)
    with pytest.raises(TimeoutError, match="throttled the reads of table store for 8 seconds"):
        backend.read([("a", "b")])
    assert 7 <= stream_clock.now() - VirtualClock().now() < 8


@pytest.mark.parametrize(
    ("read", "action", "expected"),
    [
        (
            lambda backend: backend.query("a", "held#"),
            "query",
            {
                "KeyConditionExpression": "#pk = :partition AND begins_with(#sk, :prefix)",
                "ExpressionAttributeNames": {"#pk": "pk", "#sk": "sk"},
                "ExpressionAttributeValues": {":partition": {"S": "a"}, ":prefix": {"S": "held#"}},
                "ConsistentRead": True,
            },
        ),
        (
            lambda backend: backend.query_due("new#0", 9, latest_first=True),
            "query",
            {
                "IndexName": "due",
                "KeyConditionExpression": "#lane = :lane AND #due <= :until",
                "ExpressionAttributeNames": {"#lane": "lane", "#due": "due"},
                "ExpressionAttributeValues": {":lane": {"S": "new#0"}, ":until": {"N": "9"}},
                "ScanIndexForward": False,
            },
        ),
        (DynamoDbBackend.scan_index, "scan", {"IndexName": "due"}),
        (
            DynamoDbBackend.scan_table,
            "scan",
            {
                "ProjectionExpression": "#pk, #sk, #format, #data",
                "ExpressionAttributeNames": {"#pk": "pk", "#sk": "sk", "#format": "format", "#data": "data"},
                "ConsistentRead": True,
            },
        ),
    ],
)
def test_page_size_grows_and_an_empty_page_does_not_end_pagination(stub, backend, read, action, expected):
    expected = expected | {"TableName": "store"}
    stub.add_response(action, {"Items": [], "LastEvaluatedKey": KEY}, expected | {"Limit": 32})
    stub.add_response(action, {"Items": [MINIMAL_ITEM]}, expected | {"Limit": 128, "ExclusiveStartKey": KEY})
    assert list(read(backend)) == [MINIMAL_ROW]


def test_single_write_uses_no_transaction_and_keeps_its_condition(stub, backend):
    put = {"TableName": "store", "Item": ITEM, "ConditionExpression": "attribute_not_exists(pk)"}
    delete = {"TableName": "store", "Key": KEY, "ConditionExpression": "revision = :revision"}
    delete["ExpressionAttributeValues"] = {":revision": {"S": "r1"}}
    stub.add_response("put_item", {}, put)
    stub.add_response("delete_item", {}, delete)
    stub.add_response("put_item", {}, {"TableName": "store", "Item": MINIMAL_ITEM})
    stub.add_response("transact_write_items", {}, {"TransactItems": [{"Put": put}, {"Delete": delete}]})
    writes = [Write(ROW.key, ROW, ABSENT), Write(ROW.key, None, "r1")]
    assert all(map(backend.commit, [writes[:1], writes[1:], [Write(ROW.key, MINIMAL_ROW)], writes]))


def add_write_error(stub, code, reasons):
    """Return writes whose commit receives the error: those of a transaction if there are `reasons`."""
    fields = {"CancellationReasons": [{"Code": reason} for reason in reasons]} if reasons else None
    stub.add_client_error("transact_write_items" if reasons else "put_item", code, modeled_fields=fields)
    return [Write(ROW.key, ROW)] * (len(reasons) or 1)


@pytest.mark.parametrize(
    ("code", "reasons"),
    [
        ("ConditionalCheckFailedException", []),
        ("TransactionConflictException", []),
        ("TransactionCanceledException", ["None", "TransactionConflict", "ConditionalCheckFailed"]),
    ],
)
def test_commit_returns_false_for_a_conflict(stub, backend, code, reasons):
    assert backend.commit(add_write_error(stub, code, reasons)) is False


@pytest.mark.parametrize(
    ("code", "reasons", "error_type"),
    [
        ("ThrottlingException", [], WriteThrottledError),
        ("ProvisionedThroughputExceededException", [], WriteThrottledError),
        ("RequestLimitExceeded", [], WriteThrottledError),
        ("TransactionCanceledException", ["None", "ThrottlingError"], WriteThrottledError),
        (
            "TransactionCanceledException",
            ["ConditionalCheckFailed", "ProvisionedThroughputExceeded"],
            WriteThrottledError,
        ),
        ("TransactionCanceledException", ["ThrottlingError", "ValidationError"], ClientError),
        ("AccessDeniedException", [], ClientError),
    ],
)
def test_commit_distinguishes_throttling_from_other_errors(stub, backend, code, reasons, error_type):
    with pytest.raises(error_type, match=code if error_type is ClientError else "table store"):
        backend.commit(add_write_error(stub, code, reasons))


@pytest.mark.parametrize(("item", "version"), [(KEY, "None"), (MINIMAL_ITEM | {"format": {"N": "3"}}, "3")])
def test_row_of_an_unknown_format_raises_an_error_with_its_version(stub, backend, item, version):
    stub.add_response("scan", {"Items": [item]})
    with pytest.raises(UnknownFormat, match=f"of format {version}, and this release reads formats 1 to 2. Upgrade"):
        list(backend.scan_index())


def test_key_types_list_the_partition_key_first(stub, stream_clock):
    types = [{"AttributeName": name, "AttributeType": kind} for name, kind in ("aN", "zS", "iB")]
    schema = [{"AttributeName": "a", "KeyType": "RANGE"}, {"AttributeName": "z", "KeyType": "HASH"}]
    response = {"Table": {"AttributeDefinitions": types, "KeySchema": schema}}
    stub.add_response("describe_table", response, {"TableName": "orders"})
    assert list(DynamoDbTable(DYNAMODB, "orders", stream_clock).get_key_types().items()) == [("z", "S"), ("a", "N")]


@pytest.fixture
def table(stream_clock):
    return DynamoDbTable(DYNAMODB, "products", stream_clock)


def test_read_is_strongly_consistent_and_returns_images_by_item_id(stub, table):
    stub.add_response(
        "batch_get_item",
        {"Responses": {"products": [BOTO3_KEYS | ATTRIBUTES]}},
        {"RequestItems": {"products": {"Keys": [BOTO3_KEYS], "ConsistentRead": True}}},
    )
    assert table.read([EVENT_KEYS]) == {format_item_id(EVENT_KEYS): EVENT_KEYS | ATTRIBUTES}


def test_scan_is_strongly_consistent_and_resumes_after_the_last_evaluated_key(stub, table):
    request = {"TableName": "products", "Segment": 2, "TotalSegments": 5, "Limit": 30, "ConsistentRead": True}
    stub.add_response("scan", {"Items": [BOTO3_KEYS | ATTRIBUTES], "LastEvaluatedKey": BOTO3_KEYS}, request)
    stub.add_response("scan", {"Items": []}, request | {"ExclusiveStartKey": BOTO3_KEYS})

    assert table.scan(2, 5, None, 30) == ([EVENT_KEYS | ATTRIBUTES], EVENT_KEYS)
    assert table.scan(2, 5, EVENT_KEYS, 30) == ([], None)
