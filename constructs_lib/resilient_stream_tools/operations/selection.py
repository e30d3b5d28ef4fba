"""Find the sequences of the dead-letter store that match an operator's criteria."""

from __future__ import annotations

import json
import re
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from decimal import Decimal
from typing import NamedTuple

from resilient_stream_runtime.model.errors import Cause
from resilient_stream_runtime.model.item_ids import compute_digest, format_item_id, split_item_id
from resilient_stream_runtime.ports import SourceTable
from resilient_stream_runtime.store import (
    DeadLetterStore,
    SequenceState,
    build_cause_group,
    build_collection_sequence_id,
    build_item_sequence_id,
    build_notice_sequence_id,
    is_collection_id,
    list_sequence_ids_for_digest,
)

from ..key_selection import KEY_DIGEST_PATTERN, to_image
from ..summary import DeadLetterSummary, summarize_sequence
from ..terminal_text import escape_to_ascii
from .errors import BadRequest
from .spool import Spool


class Selection(NamedTuple):
    """Criteria for items. An item must meet every one that is not None. Ages are in seconds."""

    cause: str | None = None  # A case-insensitive substring of the cause's kind, type, message or group.
    item_ids: Sequence[str] | None = None  # Ids, partition keys, JSON keys or key digests. [] selects nothing.
    older_than: float | None = None
    newer_than: float | None = None
    group: str | None = None  # The id of one of the cause groups that `health` reports.

    def check(self) -> None:
        if self.cause is not None and not self.cause.strip():
            raise BadRequest(f"cause ({self.cause!r}) is empty. Omit it to select every item.")
        if isinstance(self.item_ids, str):
            raise BadRequest(f"item_ids ({self.item_ids!r}) is a string. Pass a list of ids.")
        if self.older_than is not None and self.newer_than is not None and self.older_than > self.newer_than:
            raise BadRequest(f"older_than ({self.older_than} s) must not exceed newer_than ({self.newer_than} s).")


class Choice(NamedTuple):
    items: Spool[DeadLetterSummary]
    unmatched: list[str]  # The elements of the selection's `item_ids` that have no dead letters.


class SequenceQuery:
    def __init__(self, store: DeadLetterStore, table: SourceTable, selection: Selection) -> None:
        selection.check()
        self._store = store
        self._selection = selection
        self._now = time.time()
        self._resolver = _KeyResolver(store, table, selection.item_ids or ())

    def iter_summaries(self, on_progress: Callable[[int], object] = lambda _count: None) -> Iterator[DeadLetterSummary]:
        states = self._store.backlog.scan_states() if self._selection.item_ids is None else self._resolver.iter_states()
        for read_count, state in enumerate(states, 1):
            if self._matches(state):
                yield summarize_sequence(state, self._resolver.selected_item_ids.get(state.sequence_id, ()))
            on_progress(read_count)

    def select_oldest(self, limit: int | None, on_progress: Callable[[int], object]) -> Choice:
        oldest: Spool[DeadLetterSummary] = Spool()
        for summary in self._read_saved_oldest(limit) or self.iter_summaries(on_progress):
            oldest.add(summary, sort_key=f"{summary.since:020.6f}{summary.item_id!a}")
        if limit:
            oldest.truncate(limit)
        return Choice(oldest, list(self._resolver.unmatched_keys))

    def _read_saved_oldest(self, limit: int | None) -> list[DeadLetterSummary]:
        """Return the oldest matches that the schedule saved for a large backlog, if there are at least `limit`."""
        if not limit or self._selection.item_ids is not None:
            return []
        sequence_ids, counted_at = self._store.backlog.read_oldest()
        # Any sequence that was created after `counted_at` is newer than the saved ones.
        states = (state for state in self._store.read_states(sequence_ids).values() if state.created_at <= counted_at)
        summaries = [summarize_sequence(state) for state in states if state.dead_letter_count and self._matches(state)]
        return summaries if len(summaries) >= limit else []

    def _matches(self, state: SequenceState) -> bool:
        selection, age = self._selection, self._now - state.created_at
        return (
            (selection.cause is None or _contains_text(state.cause, selection.cause))
            and (selection.group is None or build_cause_group(state, self._now).id == selection.group)
            and (selection.older_than is None or age >= selection.older_than)
            and (selection.newer_than is None or age <= selection.newer_than)
        )


def _contains_text(cause: Cause, part: str) -> bool:
    texts = (cause.kind, f"{cause.type}: {cause.message}", cause.label)
    return any(part.casefold() in text.casefold() or escape_to_ascii(part) in escape_to_ascii(text) for text in texts)


class _KeyResolver:
    """Resolves the `keys` that an operator typed. `iter_states` updates the two public attributes as it proceeds."""

    def __init__(self, store: DeadLetterStore, table: SourceTable, keys: Sequence[str]) -> None:
        self._store = store
        self._table = table
        self._keys_by_id = {item_id: key for key in keys for item_id in (key, self._parse_json_key(key)) if item_id}
        self.unmatched_keys = dict.fromkeys(keys)
        self.selected_item_ids: dict[str, list[str]] = {}  # By the sequence id of their collection.

    def iter_states(self) -> Iterator[SequenceState]:
        self._resolve_digests()
        id_builders = (build_item_sequence_id, build_collection_sequence_id, build_notice_sequence_id)
        sequence_ids = (build_id(item_id) for item_id in self._keys_by_id for build_id in id_builders)
        states = {
            state.sequence_id: state
            for state in self._store.read_states(sequence_ids).values()
            if state.dead_letter_count
        }
        self._set_matched(*(state.item_id for state in states.values()))
        for collection, item_ids in self._iter_containing_collections():
            if collection.sequence_id not in states:  # Otherwise a key selects the whole collection.
                states[collection.sequence_id], self.selected_item_ids[collection.sequence_id] = collection, item_ids
        yield from states.values()
        yield from (state for state in self._scan_for_unmatched_keys() if state.sequence_id not in states)

    def _resolve_digests(self) -> None:
        """Map each key that is a `key_digest` from a log to the item id that it was computed from."""
        keys_by_digest = {key[-40:]: key for key in self.unmatched_keys if re.fullmatch(KEY_DIGEST_PATTERN, key)}
        for item_id in self._iter_candidate_ids(list(keys_by_digest)) if keys_by_digest else ():
            if key := keys_by_digest.pop(compute_digest(item_id), None):
                self._keys_by_id[item_id] = key
            if not keys_by_digest:
                return

    def _iter_candidate_ids(self, digests: list[str]) -> Iterator[str]:
        states = self._store.read_states(
            sequence_id for digest in digests for sequence_id in list_sequence_ids_for_digest(digest)
        )
        yield from (state.item_id for state in states.values())
        # The sequence id of a collection cannot be derived from the digest of one of its items.
        for state in self._store.backlog.scan_states() if len(self._table.get_key_types()) > 1 else ():
            if is_collection_id(state.sequence_id):
                yield from self._iter_entry_item_ids(state.sequence_id)

    def _iter_entry_item_ids(self, sequence_id: str) -> Iterator[str]:
        return (entry.record.item_id for entry in self._store.entries.iter_all(sequence_id))

    def _parse_json_key(self, key: str) -> str | None:
        with suppress(ValueError, ArithmeticError, AttributeError, LookupError, RecursionError, TypeError):
            image = to_image(json.loads(key, parse_float=Decimal))
            key_names = list(self._table.get_key_types())
            if image.keys() in (set(key_names), set(key_names[:1])):
                return format_item_id(image)
        return None

    def _set_matched(self, *item_ids: str) -> None:
        for item_id in item_ids:
            self.unmatched_keys.pop(item_id, None)
            self.unmatched_keys.pop(self._keys_by_id[item_id], None)

    def _iter_containing_collections(self) -> Iterator[tuple[SequenceState, list[str]]]:
        """Yield each collection that has entries of the requested items, with the ids of those items."""
        requested_ids: dict[str, set[str]] = defaultdict(set)
        for item_id in self._keys_by_id:
            if len(parts := split_item_id(item_id)) == 2:
                for part in parts:
                    requested_ids[build_collection_sequence_id(part)].add(item_id)
        for sequence_id, state in self._store.read_states(sorted(requested_ids)).items():
            remaining_ids = set(requested_ids[sequence_id])
            for item_id in self._iter_entry_item_ids(sequence_id):
                remaining_ids.discard(item_id)
                if not remaining_ids:
                    break
            if matched_ids := sorted(requested_ids[sequence_id] - remaining_ids):
                self._set_matched(*matched_ids)
                yield state, matched_ids

    def _scan_for_unmatched_keys(self) -> Iterator[SequenceState]:
        """Find what a lookup by hash cannot: items by partition key alone, and ids that were pasted with escapes."""
        unmatched_ids = [item_id for item_id, key in self._keys_by_id.items() if key in self.unmatched_keys]
        if not unmatched_ids:
            return
        ids_by_escaped_id = {escape_to_ascii(item_id): item_id for item_id in unmatched_ids}
        partition_key, *sort_key = self._table.get_key_types()
        if not sort_key and not any("\\" in item_id for item_id in ids_by_escaped_id.values()):
            return
        for state in self._store.backlog.scan_states():
            partition_id = (
                format_item_id({partition_key: state.keys[partition_key]}) if partition_key in state.keys else ""
            )
            if matches := ids_by_escaped_id.keys() & {escape_to_ascii(state.item_id), escape_to_ascii(partition_id)}:
                self._set_matched(*(ids_by_escaped_id[escaped_id] for escaped_id in matches))
                yield state
