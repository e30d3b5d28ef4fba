"""Applies transitions to sequences. Every change is a transaction that is conditional on the states that it read."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import groupby

from ..clock import Backoff, Clock
from ..model.chunks import chunk_by_size
from ..model.errors import Cause
from . import transitions
from .backend import ABSENT, MAX_WRITE_BYTES, MAX_WRITES, StorageBackend, Write, WriteConflictError, WriteThrottledError
from .backlog import BacklogRepository
from .blocked_keys import BlockedKeyIndex, build_delta_write
from .coordination import CoordinationRepository
from .deduplication_keys import DeduplicationKeys
from .entries import DeadLetter
from .entry_reader import EntryReader
from .gate import GateRepository
from .ownership import Ownership
from .pages import Entry, NewPage, Page, paginate
from .redeliveries import RedeliveryRepository
from .segments import SegmentRepository
from .serialization import (
    INDEX_SHARD_COUNT,
    NEW_INDEX,
    RETRIED_INDEX,
    build_state_key,
    deserialize_state,
    serialize_state,
)
from .state import Lease, SequenceState
from .transactions import split_into_transactions
from .transitions import LeaseResult, PageRemoval, Transition

States = dict[str, SequenceState]  # By sequence id.
# Receives a sequence id and its state, if it exists. None leaves the sequence unchanged.
_Update = Callable[[str, SequenceState | None], Transition | None]

_WRITE_BACKOFF = Backoff(0.02, 1)
_WRITE_TIMEOUT_SECONDS = 8


class DeadLetterStore:
    def __init__(self, backend: StorageBackend, clock: Clock) -> None:
        self._backend = backend
        self._clock = clock
        self.backlog = BacklogRepository(backend)
        self.gate = GateRepository(backend, clock)
        self.blocked_keys = BlockedKeyIndex(backend, self.read_states, self.gate)
        self.coordination = CoordinationRepository(backend)
        self.entries = EntryReader(backend)
        self.ownership = Ownership(backend)
        self.redeliveries = RedeliveryRepository(backend)
        self.rescued_batches = DeduplicationKeys(backend)
        self.segments = SegmentRepository(backend)

    def read_states(self, sequence_ids: Iterable[str]) -> States:
        rows = self._backend.read(list(map(build_state_key, dict.fromkeys(sequence_ids))))
        return {key[0]: deserialize_state(row) for key, row in rows.items()}

    def has_sequences(self) -> bool:
        return any(self._backend.scan_index())

    def query_due(self, until: int, *, is_retried: bool, latest_first: bool) -> list[Iterator[SequenceState]]:
        """Return an iterator for each index shard. The index is eventually consistent, and has no tracebacks."""
        index = RETRIED_INDEX if is_retried else NEW_INDEX
        shards = [
            self._backend.query_due(f"{index}#{shard}", until, latest_first) for shard in range(INDEX_SHARD_COUNT)
        ]
        return [map(deserialize_state, rows) for rows in shards]

    def park(self, dead_letters: Iterable[DeadLetter]) -> None:
        for _ in self.park_incrementally(dead_letters):
            pass

    def park_incrementally(self, dead_letters: Iterable[DeadLetter]) -> Iterator[list[DeadLetter]]:
        """Store `dead_letters`, in order for each sequence. After each transaction, yield those that it stored."""
        for pages_by_id in _serialize_in_transactions(dead_letters):
            self._append(pages_by_id)
            yield [member for pages in pages_by_id.values() for page in pages for member in page.dead_letters]

    def _append(self, pending: dict[str, list[NewPage]]) -> None:
        opened_ids: set[str] = set()

        def open_or_append(sequence_id: str, state: SequenceState | None) -> Transition:
            now, first = self._clock.now(), pending[sequence_id][0].first
            must_open = transitions.must_open_first(state, first)
            state = state or SequenceState(sequence_id, first.item_id, first.keys, created_at=now)
            if must_open:
                opened_ids.add(sequence_id)
                return transitions.open_sequence(state, now)
            opened_ids.discard(sequence_id)
            return transitions.append_pages(state, pending[sequence_id], now)

        while pending:
            self._update(list(pending), open_or_append)
            pending = {sequence_id: pages for sequence_id, pages in pending.items() if sequence_id in opened_ids}

    def update_dirty_items(self, changes: Iterable[DeadLetter]) -> States:
        """Record `changes` that are about to be delivered live although their items' sequences are active.

        A change may correct what made its item fail. And the write invalidates any append that the network has delayed.
        """
        now = self._clock.now()

        def update(pages: dict[str, list[NewPage]], key: str, state: SequenceState | None) -> Transition | None:
            return transitions.update_dirty_item(state, pages[key], now) if state else None

        states: States = {}
        for pages in _serialize_in_transactions(changes):
            states |= self._update(list(pages), partial(update, pages))
        return states

    def mark_rewound(self, sequence_id: str) -> None:
        def mark(_sequence_id: str, state: SequenceState | None) -> Transition | None:
            return (state._replace(abandoned=state.abandoned._replace(is_rewound=True)), []) if state else None

        self._update([sequence_id], mark)

    def mark_guarded(self, lease: Lease, sequence_id: str, since: float) -> SequenceState:
        states = self._update_leased(lease, [sequence_id], partial(transitions.mark_guarded, since=since))
        return states[sequence_id]

    def mark_failed_in_outage(self, sequence_ids: Sequence[str]) -> None:
        def mark(_sequence_id: str, state: SequenceState | None) -> Transition | None:
            return (state._replace(failed_in_outage=True), []) if state else None

        self._update(sequence_ids, mark)

    def claim(
        self, sequence_ids: Sequence[str], lease: Lease, *, only_due: bool, retry_before: float = 0
    ) -> list[SequenceState]:
        """Lease the sequences that are not leased. One last attempted before `retry_before` counts as due."""
        now = self._clock.now()

        def acquire(_sequence_id: str, state: SequenceState | None) -> Transition | None:
            if state is None or state.is_leased(now):
                return None
            is_due = state.is_active and (state.due_at <= now or state.retry.last_attempt_at < retry_before)
            return (
                transitions.acquire_lease(state, lease, now)
                if (is_due and not state.must_wait(now)) or not only_due
                else None
            )

        states = self._update(list(dict.fromkeys(sequence_ids)), acquire)
        return [state for state in states.values() if state.is_leased_to(lease.holder)]

    def release(self, lease: Lease, results: Mapping[str, LeaseResult]) -> States:
        """End `lease`. A sequence without dead letters is deleted, which unblocks its key."""
        now = self._clock.now()
        return self._update_leased(
            lease, results, lambda state: transitions.release_lease(state, results[state.sequence_id], now)
        )

    def remove(
        self, lease: Lease, entries: Iterable[Entry], *, from_front: bool = True, release_if_empty: bool = False
    ) -> States:
        """Delete `entries`. The ordered ones are a prefix of their sequence if `from_front`, else exclude its first."""

        def remove_from_pages(removals: dict[str, list[PageRemoval]], state: SequenceState) -> Transition:
            state, writes = transitions.remove_entries(
                state, removals[state.sequence_id], self._clock.now(), from_front=from_front
            )
            return state._replace(lease=None) if release_if_empty and not state.dead_letter_count else state, writes

        states: States = {}
        for removals in split_into_transactions(
            self._plan_removals(entries), lambda removal: (removal.page.sequence_id, removal.writes)
        ):
            states |= self._update_leased(lease, removals, partial(remove_from_pages, removals))
        return states

    def _plan_removals(self, entries: Iterable[Entry]) -> Iterator[PageRemoval]:
        groups = ((page, {entry.number for entry in group}) for page, group in groupby(entries, lambda e: e.page))
        for chunk in chunk_by_size(groups, lambda group: group[0].size):
            # An earlier removal may have rewritten a page since it was loaded.
            rows = self._backend.read([page.row.key for page, _ in chunk])
            for loaded, numbers in chunk:
                if rows.get(loaded.row.key) == loaded.row and len(numbers) == loaded.entry_count:
                    yield PageRemoval(loaded, len(numbers), True, loaded.build_rewrite([]))
                elif row := rows.get(loaded.row.key):
                    (current,) = self.entries.load_pages([page := Page(row)])
                    retained = [entry for entry in current if entry.number not in numbers]
                    yield PageRemoval(page, len(current) - len(retained), not retained, page.build_rewrite(retained))

    def replace_entry(self, lease: Lease, replacement: Entry) -> None:
        """Store `replacement` instead of the entry with the same key."""
        key = replacement.page.row.key
        (current,) = self.entries.load_pages([page := Page(self._backend.read([key])[key])])
        writes = page.build_rewrite([replacement if entry.key == replacement.key else entry for entry in current])
        self._update_leased(lease, [page.sequence_id], lambda state: (state, writes))

    def erase_item_data(self, lease: Lease, sequence_id: str, cause: Cause) -> None:
        """Delete the sequence's last image. Replace its causes, which may quote attributes, with `cause`."""
        self._update_leased(
            lease,
            [sequence_id],
            lambda state: transitions.delete_image(state._replace(cause=cause, last_attempt_error=None)),
        )

    def _update_leased(
        self, lease: Lease, sequence_ids: Iterable[str], update: Callable[[SequenceState], Transition]
    ) -> States:
        return self._update(
            list(sequence_ids), lambda _, state: update(state) if state and state.is_leased_to(lease.holder) else None
        )

    def _update(self, sequence_ids: Sequence[str], update: _Update) -> States:
        """Apply `update` to each sequence atomically, and return the resulting states, deleted ones included."""
        for _ in self._clock.iter_attempts(_WRITE_BACKOFF, _WRITE_TIMEOUT_SECONDS):
            states, writes = self._plan_update(sequence_ids, update)
            is_within_limits = len(writes) <= MAX_WRITES and sum(write.size for write in writes) <= MAX_WRITE_BYTES
            try:
                if not writes or ((is_within_limits or len(sequence_ids) == 1) and self._backend.commit(writes)):
                    return states
            except WriteThrottledError:  # Smaller transactions would only add requests.
                continue
            if len(sequence_ids) > 1:  # Bisection keeps one hot key from failing the transaction of a hundred.
                middle = len(sequence_ids) // 2
                return self._update(sequence_ids[:middle], update) | self._update(sequence_ids[middle:], update)
        raise WriteConflictError(f"sequence {sequence_ids[0]}")

    def _plan_update(self, sequence_ids: Sequence[str], update: _Update) -> tuple[States, list[Write]]:
        rows = self._backend.read(list(map(build_state_key, sequence_ids)))
        states, writes, newly_blocked_ids = {}, [], []
        for sequence_id in sequence_ids:
            key = build_state_key(sequence_id)
            row = rows.get(key)
            state = deserialize_state(row) if row else None
            if transition := update(sequence_id, state):
                was_active = state is not None and state.is_active
                state, other_writes = transition
                if state.is_active and not was_active:
                    newly_blocked_ids.append(sequence_id)
                new_row = serialize_state(state) if state.dead_letter_count or state.lease else None
                revision, old_size = (row.revision, row.size) if row else (ABSENT, 0)
                writes += [Write(key, new_row, revision, old_size), *other_writes]
            if state:
                states[sequence_id] = state
        if newly_blocked_ids:
            writes.append(build_delta_write(newly_blocked_ids))
        return states, writes


def _serialize_in_transactions(dead_letters: Iterable[DeadLetter]) -> Iterator[dict[str, list[NewPage]]]:
    return split_into_transactions(paginate(dead_letters), lambda page: (page.first.sequence_id, page.build_writes(0)))
