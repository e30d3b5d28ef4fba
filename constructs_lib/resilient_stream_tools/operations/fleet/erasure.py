"""Erase the dead letters of selected keys from every consumer. A plan lists them first, and only those are erased."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Sequence
from enum import StrEnum
from typing import NamedTuple

import boto3

from resilient_stream_runtime.clock import Clock
from resilient_stream_runtime.model.chunks import chunk_by_count
from resilient_stream_runtime.model.item_ids import get_key_types
from resilient_stream_runtime.model.values import Image
from resilient_stream_runtime.replay.outcomes import Status
from resilient_stream_runtime.settings import parse_table_name

from ...summary import DeadLetterSummary
from ..account import Account
from ..consumer import Consumer
from ..errors import EXPECTED_ERRORS, BadRequest
from ..selection import Selection
from .listing import CONCURRENCY, MAX_ATTEMPTS, ListedConsumer, list_consumers

_KEYS_PER_READ = 100
_ERASED_STATUSES = (Status.DISCARDED, Status.GONE, Status.HEALED)


class ErasureState(StrEnum):
    """In descending order of severity."""

    UNCHECKED = "unchecked"
    INCOMPLETE = "incomplete"
    PLANNED = "planned"
    ERASED = "erased"
    NO_MATCH = "no match"


class Erasure(NamedTuple):
    """The plan for one consumer, or its result."""

    name: str
    table: str  # Empty if unknown.
    consumer: Consumer | None
    items: Sequence[DeadLetterSummary] = ()  # To erase.
    existing_items: Sequence[DeadLetterSummary] = ()  # They match, but the table still has them, so they are skipped.
    outcomes: Sequence[Status] = ()  # For each of `items`, after `execute_erasure`.
    error: str = ""

    @property
    def state(self) -> ErasureState:
        if self.error:
            return ErasureState.UNCHECKED
        if self.items and not self.outcomes:
            return ErasureState.PLANNED
        if self.existing_items or any(status not in _ERASED_STATUSES for status in self.outcomes):
            return ErasureState.INCOMPLETE
        return ErasureState.ERASED if self.items else ErasureState.NO_MATCH


def plan_erasure(
    keys: Sequence[str],
    *,
    tables: Collection[str] = (),
    session: boto3.Session | None = None,
    endpoint_url: str | None = None,
) -> list[Erasure]:
    """Find the dead letters of `keys` in every consumer, or only in the consumers of `tables`. It changes nothing.

    A JSON key applies only to a table with those key attributes. Without `tables`, an item that its table still has is
    skipped: an erased item was deleted first, so that one is probably unrelated.
    """
    selection = Selection(item_ids=keys)
    selection.check()
    if not keys or isinstance(tables, str):
        raise BadRequest("keys must be a non-empty list of keys, and tables a list of table names.")
    account = Account(session, endpoint_url, MAX_ATTEMPTS)
    fleet, table_names = list_consumers(account), set(map(parse_table_name, tables))
    if not fleet:
        raise BadRequest(f"There is no consumer in {account.lambda_.meta.region_name}. Check --region and --profile.")
    if table_names:
        # A consumer whose table is unknown may be one of them.
        fleet = [entry for entry in fleet if _get_table_name(entry) in {*table_names, ""}]
        known_names = set(map(_get_table_name, fleet))
        if (missing_names := table_names - known_names) and "" not in known_names:
            raise BadRequest(f"No consumer reads the table {min(missing_names)!r}. Check --table.")
    return Clock().map_concurrently(
        lambda entry: _plan_consumer(entry, selection, skip_existing=not table_names), fleet, CONCURRENCY
    )


def execute_erasure(plan: Iterable[Erasure]) -> Iterator[Erasure]:
    """Erase the `items` of each element of `plan`, and yield its result. One consumer's error does not stop it."""
    for erasure in plan:
        if not (erasure.consumer and erasure.items):
            yield erasure
            continue
        try:
            results = erasure.consumer.discard(erasure.items, everything=True)
        except EXPECTED_ERRORS as error:
            yield erasure._replace(error=str(error))
        else:
            yield erasure._replace(outcomes=[outcome.status for _, outcome in results])


def _get_table_name(entry: ListedConsumer) -> str:
    return parse_table_name(entry.consumer.settings.table) if entry.consumer else ""


def _plan_consumer(entry: ListedConsumer, selection: Selection, *, skip_existing: bool) -> Erasure:
    erasure, consumer = Erasure(entry.name, _get_table_name(entry), entry.consumer, error=entry.error), entry.consumer
    if consumer is None or entry.error:
        return erasure
    try:
        matches = list(consumer.items(selection))
        existing_items = [item for item in matches if skip_existing and _is_in_table(consumer, item)]
    except EXPECTED_ERRORS as error:
        return erasure._replace(error=str(error))
    items = [item for item in matches if item not in existing_items]
    return erasure._replace(items=items, existing_items=existing_items)


def _is_in_table(consumer: Consumer, item: DeadLetterSummary) -> bool:
    """For a collection, return True if the table has any of the items whose dead letters would be erased."""
    keys_by_id: dict[str, Image] = {item.item_id: item.keys}
    if item.is_collection:
        records = (entry.record for entry in consumer.store.entries.iter_all(item.sequence_id))
        keys_by_id = {record.item_id: record.keys for record in records}
    # A notice has no keys, and DynamoDB would reject those of an earlier table.
    all_keys = (
        keys
        for item_id, keys in keys_by_id.items()
        if item_id in (item.selected_item_ids or keys_by_id) and get_key_types(keys) == consumer.table.get_key_types()
    )
    return any(map(consumer.table.read, chunk_by_count(all_keys, _KEYS_PER_READ)))
