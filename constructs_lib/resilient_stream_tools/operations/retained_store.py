"""Read-only access to a dead-letter table whose consumer has been removed."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, NoReturn

import boto3
from botocore.exceptions import ClientError

from resilient_stream_runtime.aws.clients import get_error_code
from resilient_stream_runtime.aws.dynamodb import DynamoDbBackend, DynamoDbTable
from resilient_stream_runtime.clock import Clock
from resilient_stream_runtime.model.item_ids import get_key_types
from resilient_stream_runtime.model.values import Image
from resilient_stream_runtime.ports import SourceTable
from resilient_stream_runtime.store import DeadLetterStore

from .account import Account
from .consumer import Consumer
from .errors import BadRequest

_NO_CONSUMER_MESSAGE = (
    "A dead-letter table without a consumer can only be listed, shown and exported, because a consumer's replay "
    "function makes every write. Pass the table to a consumer as dead_letter_table=, and use that consumer."
)


def open_dead_letter_table(
    name: str, *, session: boto3.Session | None = None, endpoint_url: str | None = None
) -> Consumer:
    """Return a `Consumer` for the store `name` that supports only `items`, `oldest`, `show` and `export`."""
    account = Account(session, endpoint_url)
    store = DeadLetterStore(DynamoDbBackend(account.dynamodb, name, Clock()), Clock())
    try:
        store.has_sequences()
    except ClientError as error:
        if get_error_code(error) not in ("ResourceNotFoundException", "ValidationException"):
            raise
        region = account.dynamodb.meta.region_name
        raise BadRequest(
            f"There is no dead-letter table {name!r} in {region}. Pass the name of the consumer's dead_letter_table, "
            "and check --region and --profile."
        ) from None
    return RetainedStore(account, store)


class RetainedStore(Consumer):
    def __init__(self, account: Account, store: DeadLetterStore) -> None:
        self._owner = store.ownership.read()
        super().__init__(account, self._owner.consumer, "", {})
        self.store, self.item_filter = store, None

    @property
    def _configuration(self) -> Mapping[str, Any]:
        raise BadRequest(_NO_CONSUMER_MESSAGE)

    def request(self, request: object) -> NoReturn:
        raise BadRequest(_NO_CONSUMER_MESSAGE)

    @property
    def stream_arn(self) -> str:
        return self._owner.stream_arn

    @property
    def has_source_table(self) -> bool:
        return not isinstance(self.table, _UnavailableTable)

    @cached_property
    def table(self) -> SourceTable:
        if not self.stream_arn:
            return _UnavailableTable(self.store)
        table = DynamoDbTable(self.account.dynamodb, self.stream_arn.partition("/stream/")[0], Clock())
        try:
            table.get_key_types()
        except ClientError as error:
            if get_error_code(error) not in ("ResourceNotFoundException", "AccessDeniedException"):
                raise
            return _UnavailableTable(self.store)
        return table


class _UnavailableTable:
    """Replaces a source table that is unknown, deleted or inaccessible. Its key schema is that of a dead letter."""

    def __init__(self, store: DeadLetterStore) -> None:
        self._store = store

    def get_key_types(self) -> Mapping[str, str]:
        for state in self._store.backlog.scan_states():
            if state.keys:  # Those of a collection lack the sort key.
                entry = next(self._store.entries.iter_all(state.sequence_id), None)
                return get_key_types(state.keys | (entry.record.keys if entry else {}))
        return {"": "S"}

    def read(self, keys: Sequence[Image]) -> NoReturn:
        raise BadRequest("The source table is unknown, deleted or inaccessible.")

    def scan(self, segment: int, segments: int, after: Image | None, limit: int) -> NoReturn:
        self.read([])
