"""Read the records of dead letters, for `show` and `export`."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any, NamedTuple

from resilient_stream_runtime.model.chunks import chunk_by_count, chunk_by_size
from resilient_stream_runtime.model.errors import Cause, CauseKind
from resilient_stream_runtime.model.item_ids import format_item_id, get_key_types
from resilient_stream_runtime.model.record import StreamRecord
from resilient_stream_runtime.model.values import Image, JsonObject
from resilient_stream_runtime.replay.redelivery.staleness import check_staleness
from resilient_stream_runtime.replay.redelivery.synthetic_records import DirtyItem, SyntheticRecordFactory
from resilient_stream_runtime.store import DeadLetterStore, EntryType, SequenceState

from ..exports import build_export_line
from ..summary import DeadLetterSummary, summarize_sequence
from .consumer import Consumer

_ITEMS_PER_READ = 100


class LetterDetail(NamedTuple):
    cause: Cause
    record: JsonObject
    overtaken: bool | None = None  # For an abandoned entry: whether a newer change may have been delivered.


class Detail(NamedTuple):
    summary: DeadLetterSummary
    held: list[LetterDetail]  # The ordered entries, starting with the failing one.
    kept: list[LetterDetail]  # The abandoned entries.
    item: Image | None  # The current item in the table. For a collection, the item of the first entry.
    is_item_known: bool = True  # False if the source table of a retained store cannot be read.


def show(consumer: Consumer, item: DeadLetterSummary, limit: int = 10) -> Detail:
    """Return the first `limit` ordered entries and the first `limit` abandoned entries of `item`."""
    store, overtaken = consumer.store, None
    if state := store.read_states([item.sequence_id]).get(item.sequence_id):  # The index has no tracebacks.
        item = summarize_sequence(state)
        can_check = state.abandoned and state.keys and consumer.has_source_table
        if can_check and (staleness := check_staleness(store, consumer.table, state.sequence_id)):
            overtaken = not staleness.is_current
    ordered = list(_iter_entries(store, item.sequence_id, EntryType.ORDERED, limit))
    abandoned = [
        entry._replace(overtaken=overtaken)
        for entry in _iter_entries(store, item.sequence_id, EntryType.ABANDONED, limit)
    ]
    if not consumer.has_source_table:
        return Detail(item, ordered, abandoned, None, is_item_known=False)
    entries = ordered + abandoned
    keys = StreamRecord(entries[0].record).keys if item.is_collection and entries else item.keys
    return Detail(
        item, ordered, abandoned, _read_current_items(consumer, [keys]).get(format_item_id(keys)) if keys else None
    )


def _iter_entries(
    store: DeadLetterStore, sequence_id: str, entry_type: EntryType, limit: int
) -> Iterator[LetterDetail]:
    entries = islice(store.entries.iter_all(sequence_id, entry_type), limit)
    return (LetterDetail(entry.cause, entry.payload) for entry in entries)


def _read_current_items(consumer: Consumer, all_keys: list[Image]) -> dict[str, Image]:
    """Skip keys that have the key schema of an earlier table, which DynamoDB would reject."""
    return consumer.table.read([keys for keys in all_keys if get_key_types(keys) == consumer.table.get_key_types()])


def has_records(item: DeadLetterSummary) -> bool:
    return bool(item.keys) or item.cause.kind == CauseKind.KEY_SCHEMA_MISMATCH


def export(consumer: Consumer, items: Iterable[DeadLetterSummary]) -> Iterator[dict[str, Any]]:
    """Yield one object per dead letter of `items`, with the record that replay would send. Skip notices with none."""
    for chunk in chunk_by_count(filter(has_records, items), _ITEMS_PER_READ):
        current_states = consumer.store.read_states(item.sequence_id for item in chunk).values()
        for states in chunk_by_size(current_states, lambda state: state.dirty.item_bytes):
            if consumer.has_source_table:
                yield from _export_dirty_items(consumer, [state for state in states if state.dirty])
            for state in states:
                yield from _export_entries(consumer.store, state)


def _export_dirty_items(consumer: Consumer, states: list[SequenceState]) -> Iterator[dict[str, Any]]:
    images = _read_current_items(consumer, [state.keys for state in states])
    last_images = consumer.store.entries.read_last_images(states)
    record_factory = SyntheticRecordFactory(consumer.stream_arn)
    for state in states:
        image = images.get(state.item_id)
        if image and consumer.item_filter and not consumer.item_filter.matches(state.keys, image):
            image = None
        record = record_factory.create_record(DirtyItem.from_state(state, last_images.get(state.item_id)), image)
        yield build_export_line(state.cause, record)


def _export_entries(store: DeadLetterStore, state: SequenceState) -> Iterator[dict[str, Any]]:
    for entry_type, part in ((EntryType.ABANDONED, state.abandoned), (EntryType.ORDERED, state.ordered)):
        entries = store.entries.iter_all(state.sequence_id, entry_type) if part else ()
        yield from (build_export_line(entry.cause, entry.record) for entry in entries if entry.sequence_number)
