"""Deletes dead letters of one leased sequence, and logs each."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass

from ...model.errors import Cause
from ...model.item_ids import compute_key_digest
from ...ports import FailureSource
from ...store import DeadLetterStore, Entry, EntryType, Lease, SequenceState
from ...telemetry import Telemetry
from ..outcomes import Outcome, Status


@dataclass
class Discarder:
    lease: Lease
    claimed: SequenceState
    only_items: Collection[str]
    """If not empty, the ids of the items of a collection whose entries may be dropped."""
    _caller: str
    _store: DeadLetterStore
    _failures: FailureSource
    _telemetry: Telemetry
    discarded_count: int = 0

    def drop_first(self, current: SequenceState, cause: Cause) -> SequenceState | None:
        """Drop the first ordered entry of `current`, and return the new state. Return None if that entry must stay."""
        (first,) = self._store.entries.read_first([current])
        was_claimed = current.ordered.first_offset < self.claimed.ordered.next_offset
        if not was_claimed or not self._is_selected(first):
            return None
        return self._store.remove(self.lease, self._log_each([first], cause))[current.sequence_id]

    def drop_failing(self) -> None:
        """Drop the first ordered entry, with all its copies."""
        (failing,) = self._store.entries.read_first([self.claimed])
        if self._is_selected(failing):
            entries = self._store.entries.iter_all(self.claimed.sequence_id)
            copies = (entry for entry in entries if entry.identity == failing.identity and entry.key != failing.key)
            self._remove_entries([failing], copies)

    def drop_all(self, retained: Collection[Entry] = ()) -> None:
        """Drop every claimed entry that is not in `retained`."""
        state = self.claimed
        if not state.keys:
            self._delete_objects()
        entries = self._store.entries.iter_claimed(state) if state.ordered or state.abandoned else iter(())
        if not self.only_items and not retained:
            self._store.remove(self.lease, self._log_each(entries))
            return
        retained_keys = {entry.key for entry in retained}
        first = self._store.entries.read_first([state]) if state.ordered else []
        first = [entry for entry in first if self._is_selected(entry) and entry.key not in retained_keys]
        excluded_keys = retained_keys | {entry.key for entry in first}
        self._remove_entries(
            first, (entry for entry in entries if self._is_selected(entry) and entry.key not in excluded_keys)
        )

    def log_dirty_item(self, cause: Cause) -> None:
        """A dirty item has no row to remove. The release of the lease clears its marker."""
        self._log_discard(self.claimed.dirty.sequence_number, cause)

    def build_outcome(self, status_if_none: Status = Status.GONE) -> Outcome:
        return Outcome(Status.DISCARDED if self.discarded_count else status_if_none, discarded=self.discarded_count)

    def _remove_entries(self, first: list[Entry], later: Iterable[Entry]) -> None:
        self._store.remove(self.lease, self._log_each(later), from_front=False)
        # `first` is removed last, so that an interrupted discard leaves it failing, and can be repeated.
        self._store.remove(self.lease, self._log_each(first, self.claimed.cause))

    def _delete_objects(self) -> None:
        for entry in self._store.entries.iter_all(self.claimed.sequence_id, EntryType.ABANDONED):
            if "object" in entry.payload:
                self._failures.delete_object(entry.payload["object"])

    def _is_selected(self, entry: Entry) -> bool:
        return not self.only_items or entry.record.item_id in self.only_items

    def _log_each(self, entries: Iterable[Entry], cause: Cause | None = None) -> Iterator[Entry]:
        """Each line is written before the removal, so that no crash can leave a discard unlogged."""
        for entry in entries:
            self._log_discard(str(entry.sequence_number or ""), cause or entry.cause)
            yield entry

    def _log_discard(self, sequence_number: str, cause: Cause) -> None:
        self.discarded_count += 1
        self._telemetry.log(
            "WARNING",
            "discarding a letter",
            by=self._caller,
            key_digest=compute_key_digest(self.claimed.item_id),
            sequence_number=sequence_number or None,
            cause=cause.type,
            cause_kind=cause.kind,
        )
