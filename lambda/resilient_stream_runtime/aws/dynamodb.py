"""DynamoDB adapters: the source table, and the backend of the dead-letter store."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from ..clock import Backoff, Clock
from ..model.chunks import chunk_by_count
from ..model.item_ids import format_item_id
from ..model.values import Image, from_boto3, to_boto3_keys
from ..settings import STORE_INDEX
from ..settings import STORE_INDEX_PARTITION_KEY as INDEX_PK
from ..settings import STORE_INDEX_SORT_KEY as INDEX_SK
from ..settings import STORE_PARTITION_KEY as PK
from ..settings import STORE_SORT_KEY as SK
from ..store.backend import (
    ABSENT,
    FIRST_PAGE_SIZE,
    FORMAT,
    MAX_DUE_PAGE_SIZE,
    Key,
    Row,
    UnknownFormat,
    Write,
    WriteThrottledError,
    iter_page_sizes,
)
from .clients import get_error_code

if TYPE_CHECKING:
    from mypy_boto3_dynamodb import DynamoDBClient

_MAX_KEYS_PER_READ = 100
_READ_BACKOFF = Backoff(0.025, 1)
_READ_TIMEOUT_SECONDS = 8
_CONFLICT_CODES = {"ConditionalCheckFailed", "TransactionConflict"}
# The SDK does not retry a transaction that was cancelled, even for throttling.
_THROTTLING_CODES = {"ThrottlingError", "Throttling", "ProvisionedThroughputExceeded", "RequestLimitExceeded"}


def read_items(
    dynamodb: DynamoDBClient, table: str, keys: Sequence[dict[str, Any]], clock: Clock
) -> Iterator[dict[str, Any]]:
    """Read all of `keys`, which must be distinct, with strong consistency. Unprocessed keys are retried."""
    for unread in chunk_by_count(keys, _MAX_KEYS_PER_READ):
        for _ in clock.iter_attempts(_READ_BACKOFF, _READ_TIMEOUT_SECONDS):
            response = dynamodb.batch_get_item(RequestItems={table: {"Keys": unread, "ConsistentRead": True}})
            # A table that was named by its ARN may come back under either that or its name.
            yield from next(iter(response["Responses"].values()), [])
            unprocessed = next(iter(response.get("UnprocessedKeys", {}).values()), None)
            if not (unread := unprocessed["Keys"] if unprocessed else []):
                break
        else:
            raise TimeoutError(f"DynamoDB throttled the reads of table {table} for {_READ_TIMEOUT_SECONDS} seconds.")


class DynamoDbTable:
    def __init__(self, dynamodb: DynamoDBClient, name: str, clock: Clock) -> None:
        self._dynamodb = dynamodb
        self._name = name
        self._clock = clock
        self._key_types: dict[str, str] = {}

    def get_key_types(self) -> Mapping[str, str]:
        if not self._key_types:
            table = self._dynamodb.describe_table(TableName=self._name)["Table"]
            types = {field["AttributeName"]: field["AttributeType"] for field in table["AttributeDefinitions"]}
            keys = sorted(table["KeySchema"], key=lambda key: key["KeyType"] != "HASH")
            self._key_types = {key["AttributeName"]: types[key["AttributeName"]] for key in keys}
        return self._key_types

    def read(self, keys: Sequence[Image]) -> dict[str, Image]:
        items = read_items(self._dynamodb, self._name, list(map(to_boto3_keys, keys)), self._clock)
        return {format_item_id({name: image[name] for name in keys[0]}): image for image in from_boto3(list(items))}

    def scan(self, segment: int, segments: int, after: Image | None, limit: int) -> tuple[list[Image], Image | None]:
        start: dict[str, Any] = {"ExclusiveStartKey": to_boto3_keys(after)} if after else {}
        page = self._dynamodb.scan(
            TableName=self._name, Segment=segment, TotalSegments=segments, Limit=limit, ConsistentRead=True, **start
        )
        return from_boto3(page["Items"]), from_boto3(page.get("LastEvaluatedKey"))


class DynamoDbBackend:
    def __init__(
        self, dynamodb: DynamoDBClient, table: str, clock: Clock, *, first_page_size: int = FIRST_PAGE_SIZE
    ) -> None:
        """`first_page_size` applies to `scan_index`."""
        self._first_page_size = first_page_size
        self._last_counter_value = 0
        self._dynamodb = dynamodb
        self._table = table
        self._clock = clock

    def read(self, keys: Sequence[Key]) -> dict[Key, Row]:
        items = read_items(self._dynamodb, self._table, [_encode_key(key) for key in keys], self._clock)
        return {row.key: row for row in map(_decode_row, items)}

    def query(self, partition: str, prefix: str) -> Iterator[Row]:
        return self._paginate(
            self._dynamodb.query,
            iter_page_sizes(),
            KeyConditionExpression="#pk = :partition AND begins_with(#sk, :prefix)",
            ExpressionAttributeNames={"#pk": PK, "#sk": SK},
            ExpressionAttributeValues={":partition": {"S": partition}, ":prefix": {"S": prefix}},
            ConsistentRead=True,
        )

    def query_due(self, index_partition: str, until: int, latest_first: bool) -> Iterator[Row]:
        return self._paginate(
            self._dynamodb.query,
            iter_page_sizes(max_size=MAX_DUE_PAGE_SIZE),
            IndexName=STORE_INDEX,
            KeyConditionExpression="#lane = :lane AND #due <= :until",
            ExpressionAttributeNames={"#lane": INDEX_PK, "#due": INDEX_SK},
            ExpressionAttributeValues={":lane": {"S": index_partition}, ":until": {"N": str(until)}},
            ScanIndexForward=not latest_first,
        )

    def scan_index(self) -> Iterator[Row]:
        return self._paginate(self._dynamodb.scan, iter_page_sizes(self._first_page_size), IndexName=STORE_INDEX)

    def scan_table(self) -> Iterator[Row]:
        names = {f"#{name}": name for name in (PK, SK, "format", "data")}
        return self._paginate(
            self._dynamodb.scan,
            iter_page_sizes(),
            ProjectionExpression=", ".join(names),
            ExpressionAttributeNames=names,
            ConsistentRead=True,
        )

    def _paginate(self, call: Callable[..., Any], limits: Iterator[int], **request: Any) -> Iterator[Row]:
        for limit in limits:
            page = call(TableName=self._table, Limit=limit, **request)
            yield from map(_decode_row, page["Items"])
            if "LastEvaluatedKey" not in page:
                return
            request["ExclusiveStartKey"] = page["LastEvaluatedKey"]

    def commit(self, writes: Sequence[Write]) -> bool:
        try:
            if len(writes) == 1:  # Half the price of a transaction.
                call = self._dynamodb.put_item if writes[0].row else self._dynamodb.delete_item
                call(**self._build_request(writes[0]))
            else:  # boto3 adds an idempotency token, so its own retries cannot apply this twice.
                actions: Any = [{"Put" if write.row else "Delete": self._build_request(write)} for write in writes]
                self._dynamodb.transact_write_items(TransactItems=actions)
        except self._dynamodb.exceptions.ClientError as error:
            reasons = {reason["Code"] for reason in error.response.get("CancellationReasons", [])} - {"None"}
            codes = reasons or {get_error_code(error).removesuffix("Exception")}
            if codes <= _CONFLICT_CODES:
                return False
            if codes <= _CONFLICT_CODES | _THROTTLING_CODES:
                raise WriteThrottledError(f"DynamoDB throttled a write to table {self._table}.") from error
            raise
        return True

    def advance_counter(self, key: Key, minimum: int, increment: int) -> int:
        """An update has no maximum function, so each case has its own condition. The likelier one is tried first."""
        if self._last_counter_value >= minimum and (value := self._try_increment(key, minimum, increment)):
            return value
        return self._try_reset(key, minimum, increment) or self._try_increment(key, 0, increment)

    def _try_increment(self, key: Key, minimum: int, increment: int) -> int:
        values = {":minimum": {"N": str(minimum)}, ":increment": {"N": str(increment)}}
        return self._try_update_counter(key, "SET #due = #due + :increment", "#due >= :minimum", values)

    def _try_reset(self, key: Key, minimum: int, increment: int) -> int:
        values = {":minimum": {"N": str(minimum)}, ":value": {"N": str(minimum + increment)}}
        condition = "attribute_not_exists(#due) OR #due < :minimum"
        return self._try_update_counter(key, "SET #due = :value", condition, values)

    def _try_update_counter(self, key: Key, update: str, condition: str, values: dict[str, Any]) -> int:
        """Return the new value, or zero if `condition` is false."""
        try:
            response = self._dynamodb.update_item(
                TableName=self._table,
                Key=_encode_key(key),
                UpdateExpression=f"{update}, #format = :format, #data = :data",
                ConditionExpression=condition,
                ExpressionAttributeNames={"#due": INDEX_SK, "#format": "format", "#data": "data"},
                ExpressionAttributeValues={**values, ":format": {"N": "1"}, ":data": {"S": "{}"}},
                ReturnValues="ALL_NEW",
            )
        except self._dynamodb.exceptions.ConditionalCheckFailedException:
            return 0
        self._last_counter_value = int(response["Attributes"][INDEX_SK]["N"])
        return self._last_counter_value

    def _build_request(self, write: Write) -> dict[str, Any]:
        request: dict[str, Any] = {"TableName": self._table}
        request.update({"Item": _encode_row(write.row)} if write.row else {"Key": _encode_key(write.key)})
        if write.expected_revision == ABSENT:
            request["ConditionExpression"] = f"attribute_not_exists({PK})"
        elif write.expected_revision is not None:
            request["ConditionExpression"] = "revision = :revision"
            request["ExpressionAttributeValues"] = {":revision": {"S": write.expected_revision}}
        return request


def _encode_key(key: Key) -> dict[str, Any]:
    return {PK: {"S": key[0]}, SK: {"S": key[1]}}


def _encode_row(row: Row) -> dict[str, Any]:
    item = {**_encode_key(row.key), "format": {"N": str(row.format)}, "data": {"S": row.data}}
    if row.body:
        item["body"] = {"B": row.body}
    if row.revision:
        item["revision"] = {"S": row.revision}
    if row.index_partition is not None:
        item.update({INDEX_PK: {"S": row.index_partition}, INDEX_SK: {"N": str(row.due_at)}})
    return item


def _decode_row(item: dict[str, Any]) -> Row:
    if (version := item.get("format", {}).get("N")) not in map(str, range(1, FORMAT + 1)):
        raise UnknownFormat(version)
    return Row(
        key=(item[PK]["S"], item[SK]["S"]),
        data=item["data"]["S"],
        body=item.get("body", {}).get("B", b""),
        revision=item.get("revision", {}).get("S", ""),
        index_partition=item.get(INDEX_PK, {}).get("S"),
        due_at=int(item.get(INDEX_SK, {}).get("N", 0)),
        format=int(version),
    )
