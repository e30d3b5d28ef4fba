"""Read the status rows of many dead-letter stores with a few BatchGetItem requests."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, cast

from botocore.exceptions import BotoCoreError, ClientError

from resilient_stream_runtime.aws.dynamodb import DynamoDbBackend
from resilient_stream_runtime.clock import Clock
from resilient_stream_runtime.model.chunks import chunk_by_count
from resilient_stream_runtime.settings import STORE_PARTITION_KEY, STORE_SORT_KEY
from resilient_stream_runtime.store import DeadLetterStore
from resilient_stream_runtime.store.backend import Key, Row, StorageBackend

from ..store_state import read_store_state
from .listing import CONCURRENCY

if TYPE_CHECKING:
    from mypy_boto3_dynamodb import DynamoDBClient

_MAX_KEYS_PER_REQUEST = 100
_FIRST_PAGE_SIZE = 128

_Items = dict[Key, Any]  # The value is None for a key that has no item.


def open_stores(dynamodb: DynamoDBClient, tables: Iterable[str]) -> dict[str, DeadLetterStore]:
    """Return a store for each of `tables`, in which the rows that `read_store_state` always reads are cached."""
    recorder = _KeyRecorder()
    read_store_state(DeadLetterStore(cast(StorageBackend, recorder), Clock()), 0, should_read_gate=False)
    chunks = list(chunk_by_count(dict.fromkeys(tables), _MAX_KEYS_PER_REQUEST // len(recorder.keys)))
    stores = {}
    for items_by_table in Clock().map_concurrently(partial(_read_items, dynamodb, recorder.keys), chunks, CONCURRENCY):
        for table, items in items_by_table.items():
            client = cast("DynamoDBClient", _CachingClient(dynamodb, items))
            backend = DynamoDbBackend(client, table, Clock(), first_page_size=_FIRST_PAGE_SIZE)
            stores[table] = DeadLetterStore(backend, Clock())
    return stores


def _read_items(dynamodb: DynamoDBClient, keys: Sequence[Key], tables: list[str]) -> dict[str, _Items]:
    """One unreadable table fails the request. A table with no cached items is then read by itself."""
    items_by_table: dict[str, _Items] = {table: {} for table in tables}
    encoded_keys = [{STORE_PARTITION_KEY: {"S": key[0]}, STORE_SORT_KEY: {"S": key[1]}} for key in keys]
    request: Any = {"Keys": encoded_keys, "ConsistentRead": True}
    try:
        response = dynamodb.batch_get_item(RequestItems=dict.fromkeys(tables, request))
    except (BotoCoreError, ClientError):
        return items_by_table
    for table, items in response["Responses"].items():
        if table not in response.get("UnprocessedKeys", {}):
            items_by_table[table] = dict.fromkeys(keys) | {_parse_key(item): item for item in items}
    return items_by_table


def _parse_key(item: Mapping[str, Any]) -> Key:
    return item[STORE_PARTITION_KEY]["S"], item[STORE_SORT_KEY]["S"]


class _KeyRecorder:
    """The backend of an empty store. The names of the rows are private to the store, so they are recorded."""

    def __init__(self) -> None:
        self.keys: list[Key] = []

    def read(self, keys: Sequence[Key]) -> dict[Key, Row]:
        self.keys += [key for key in keys if key not in self.keys]
        return {}

    def scan_index(self) -> Iterator[Row]:
        return iter(())


class _CachingClient:
    """A DynamoDB client for one table, which serves a BatchGetItem from `items` if they cover it."""

    def __init__(self, dynamodb: DynamoDBClient, items: _Items) -> None:
        self._dynamodb = dynamodb
        self._items = items

    def __getattr__(self, name: str) -> Any:
        return getattr(self._dynamodb, name)

    def batch_get_item(self, **request: Any) -> Any:
        ((table, table_request),) = request["RequestItems"].items()
        keys = list(map(_parse_key, table_request["Keys"]))
        if all(key in self._items for key in keys):
            return {"Responses": {table: [self._items[key] for key in keys if self._items[key]]}}
        return self._dynamodb.batch_get_item(**request)
