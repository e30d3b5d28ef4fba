"""Migrates dead letters stored under another `delivery`, for another key schema, or before a gap in the guard.

A deployment updates the relay, the mapping and replay one after another. So replay acts on the type of an entry, not on
its own settings, and drops a stored change only after it has seen that the live path has the same settings.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import takewhile
from typing import NamedTuple

from ...clock import Clock
from ...model.errors import Cause, CauseKind
from ...model.item_ids import get_key_types
from ...model.values import Image
from ...ports import Deployment, SourceTable
from ...settings import ReplaySettings
from ...store import DeadLetter, DeadLetterStore, Entry, EntryType, Lease, SequenceState
from ...telemetry import Telemetry

KeyPredicate = Callable[[Image], bool]

_CACHE_SECONDS = 5  # Updating a mapping takes longer, and Lambda allows few such requests.
_DELIVERY_CHANGED = Cause(CauseKind.UNTRIED, "DeliveryChanged", "it was held when the delivery became LATEST_STATE")
_UNGUARDED = Cause(CauseKind.ABANDONED, "RelayBypassed", "it was held while changes could bypass the relay")


class Guard(NamedTuple):
    is_relayed: bool
    """Without a relay, later changes overtake ordered entries, which must then not be sent."""
    unguarded_until: float
    """As for `Owner`."""


@dataclass
class DeploymentState:
    """For one invocation. If a request fails, each method returns the value with which no dead letter is dropped."""

    _settings: ReplaySettings
    _deployment: Deployment
    _store: DeadLetterStore
    _table: SourceTable
    _clock: Clock
    _telemetry: Telemetry

    def __post_init__(self) -> None:
        self._checked_at = -math.inf
        self._guard = Guard(bool(self._settings.relay), 0)

    def is_relayed(self) -> bool:
        return self.read_guard().is_relayed

    def read_guard(self) -> Guard:
        """Also record a bypass of the relay, if the mapping shows one."""
        if self._clock.now() - self._checked_at >= _CACHE_SECONDS:
            is_relayed = self._call_or_default(self._deployment.is_relayed, self._guard.is_relayed)
            if not is_relayed:
                self._store.ownership.record_bypass(self._clock.now())
            self._guard = Guard(is_relayed, self._store.ownership.read().unguarded_until)
            self._checked_at = self._clock.now()
        return self._guard

    def record_guard(self) -> None:
        """Record whether the mapping invokes a relay. The schedule calls this while the store has dead letters."""
        ownership, now = self._store.ownership, self._clock.now()
        try:
            (ownership.record_guarded if self._deployment.is_relayed() else ownership.record_bypass)(now)
        except Exception as error:  # The next run checks again.
            self._telemetry.log_error("checking the mapping", error)

    def is_settled(self) -> bool:
        """Return True if the live path has the same settings as replay. Call this after the claim."""

        def matches_live_path() -> bool:
            if not self._settings.relay:
                return not self._deployment.is_relayed()
            relay = self._deployment.read_relay_settings()
            return (relay.delivery, relay.table) == (self._settings.delivery, self._settings.table)

        return self._call_or_default(matches_live_path, False)

    def build_schema_predicate(self) -> KeyPredicate:
        """Return a predicate that is True for keys that match the key schema of the current table."""
        try:
            key_types = self._table.get_key_types()
        except Exception as error:  # Stored changes can be sent without the table.
            self._telemetry.log_error("describing the table", error)
            return lambda _keys: True
        return lambda keys: get_key_types(keys) == key_types

    def _call_or_default(self, call: Callable[[], bool], default: bool) -> bool:
        try:
            return call()
        except Exception as error:
            self._telemetry.log_error("reading the deployment", error)
            return default


def quarantine_mismatched_entries(
    store: DeadLetterStore, lease: Lease, sequence_id: str, entry_type: EntryType, matches_schema: KeyPredicate
) -> None:
    """Convert entries whose keys fail `matches_schema` to notices. Of ordered entries, convert only a prefix."""
    select = takewhile if entry_type is EntryType.ORDERED else filter
    for entries in store.entries.iter_batches(sequence_id, entry_type):
        mismatched: list[Entry] = list(select(lambda entry: not matches_schema(entry.record.keys), entries))
        store.park(DeadLetter.create_quarantined(entry.record) for entry in mismatched)
        store.remove(lease, mismatched)
        if entry_type is EntryType.ORDERED and len(mismatched) < len(entries):
            return


def abandon_entries(
    store: DeadLetterStore,
    lease: Lease,
    state: SequenceState,
    unguarded_until: float,
    should_continue: Callable[[], bool],
) -> SequenceState:
    """Convert the ordered entries from before `unguarded_until` to abandoned ones, and return the new state.

    The sequence is marked as guarded last, so that an interrupted conversion is repeated before anything is sent.
    """
    for entries in store.entries.iter_batches(state.sequence_id, EntryType.ORDERED):
        if not should_continue():
            return store.read_states([state.sequence_id])[state.sequence_id]
        earlier = list(takewhile(lambda entry: entry.record.created_at <= unguarded_until, entries))
        store.park(_convert_to_abandoned(entry, state) for entry in earlier)
        store.remove(lease, earlier)
        if len(earlier) < len(entries):
            break
    return store.mark_guarded(lease, state.sequence_id, unguarded_until)


def _convert_to_abandoned(entry: Entry, state: SequenceState) -> DeadLetter:
    cause = _UNGUARDED if entry.cause.kind == CauseKind.BLOCKED else entry.cause
    dead_letter = DeadLetter.create_abandoned(entry.record, cause)
    return dead_letter._replace(sequence_id=state.sequence_id, item_id=state.item_id, keys=state.keys)


def convert_to_dirty(entry: Entry, cause: Cause, *, may_miss_delete: bool) -> DeadLetter:
    cause = _DELIVERY_CHANGED if cause.kind == CauseKind.BLOCKED else cause
    return DeadLetter.create_dirty(entry.record, cause, may_miss_delete=may_miss_delete)
