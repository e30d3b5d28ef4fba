"""Delivers stored entries in order. Replay does this, and so does the relay for a hot key."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from ..model.errors import Cause
from ..settings import Metric
from ..store import DeadLetterStore, Entry, Lease, SequenceState
from ..telemetry import Telemetry
from .dispatcher import BatchDispatcher, summarize_by_key
from .task import DeliveryStatus, DeliveryTask

# Maximum number of dead letters that the relay drains inline before it processes the batch.
MAX_INLINE_DRAIN_COUNT = 1000
_MAX_DRAIN_ROUNDS = 3


@dataclass
class EntrySender:
    """Sends the entries of sequences that `lease` covers. It removes those applied, and unblocks emptied keys."""

    dispatcher: BatchDispatcher
    store: DeadLetterStore
    telemetry: Telemetry
    lease: Lease
    failures: dict[str, Cause]
    """By sequence id. Updated before any write to the store, which may raise."""

    def send(self, entries: list[Entry]) -> tuple[dict[str, SequenceState], bool]:
        """Return the new states of the sequences that have lost entries, by id, and whether all were applied."""
        batch = self.dispatcher.dispatch([DeliveryTask(entry.sequence_id, entry.record) for entry in entries])
        self.failures.update(summarize_by_key(batch).failed)
        pairs = zip(entries, batch.results, strict=True)
        applied = [entry for entry, result in pairs if result.status is DeliveryStatus.APPLIED]
        states = self.store.remove(self.lease, applied, release_if_empty=True)
        self.telemetry.emit_counts({Metric.REPLAYED: len(applied)})
        return states, len(applied) == len(entries)

    def drain(
        self,
        states: Sequence[SequenceState],
        *,
        round_size: int,
        admit: Callable[[list[Entry]], list[Entry]] = lambda entries: entries,
    ) -> None:
        """Send ordered entries until each of `states` has none or fails.

        `admit` receives each round's entries, and returns those to send: a prefix for each sequence.
        """
        claimed = {state.sequence_id: state for state in states}
        pending = dict(claimed)
        drain_rounds: Counter[str] = Counter()
        while True:
            pending = {
                key: state
                for key, state in pending.items()
                if state.ordered and state.is_leased_to(self.lease.holder) and not state.may_be_running
                if key not in self.failures and drain_rounds[key] < _MAX_DRAIN_ROUNDS
            }
            if not pending or not self.dispatcher.invoker.has_time:
                return
            loaded = list(_take_until_rewind(self._read_next_entries(list(pending.values()), round_size)))
            if not loaded:  # Another holder has removed them.
                return
            admitted = admit(loaded)
            keys = {entry.sequence_id for entry in loaded}
            drain_rounds.update(key for key in keys if _has_only_entries_added_after_claim(pending[key], claimed[key]))
            for key in keys - {entry.sequence_id for entry in admitted}:
                del pending[key]
            self._mark_overtaken_sequences(admitted, pending)
            pending.update(self.send(admitted)[0])

    def _mark_overtaken_sequences(self, entries: list[Entry], states: Mapping[str, SequenceState]) -> None:
        """A handler that deduplicates will skip an abandoned copy of one of `entries`, and end on an older change."""
        overtaken_ids = {
            entry.sequence_id
            for entry in entries
            if states[entry.sequence_id].abandoned.entry_count > 1
            and self.store.entries.has_abandoned_copy(entry.sequence_id, entry.record)
        }
        for sequence_id in sorted(overtaken_ids):
            self.store.mark_rewound(sequence_id)

    def _read_next_entries(self, states: list[SequenceState], limit: int) -> list[Entry]:
        """An entry that has failed is sent without its successors, which a handler could otherwise apply first."""
        if failing := [state for state in states if state.is_first_entry_failing]:
            return self.store.entries.read_first(failing)
        return self.store.entries.read_prefixes(states, limit)


def _has_only_entries_added_after_claim(state: SequenceState, claimed: SequenceState) -> bool:
    """A hot key gains entries as fast as replay removes them. The relay, which appends them, drains the last few."""
    ordered = state.ordered
    return ordered.first_offset >= claimed.ordered.next_offset and ordered.entry_count <= MAX_INLINE_DRAIN_COUNT


def _take_until_rewind(entries: Iterable[Entry]) -> Iterator[Entry]:
    """A redelivery can store changes as 3, 1, 2, 3. If 3 and 1 shared an event, a retry would jump from 1 to 3."""
    highest_numbers: dict[str, float] = {}
    for entry in entries:
        is_ascending = entry.sequence_number > highest_numbers.get(entry.sequence_id, -1)
        highest_numbers[entry.sequence_id] = entry.sequence_number if is_ascending else math.inf
        if is_ascending:
            yield entry
