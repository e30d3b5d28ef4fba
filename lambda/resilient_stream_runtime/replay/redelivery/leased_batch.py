"""The replay steps for a batch of sequences under one lease, which is released on every exit."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import Self

from ...dispatch.entry_sender import EntrySender
from ...model.chunks import chunk_by_size
from ...model.errors import STILL_RUNNING_CAUSE, Cause
from ...model.protocol import Delivery
from ...ports import SourceTable
from ...settings import Metric
from ...store import (
    DeadLetter,
    DeadLetterStore,
    Entry,
    EntryType,
    Lease,
    LeaseResult,
    Outage,
    SequenceState,
    list_collection_ids,
)
from ...telemetry import Telemetry
from ..invoker import ReplayInvoker
from ..outcomes import Outcome, Status
from .config_migration import DeploymentState, abandon_entries, convert_to_dirty, quarantine_mismatched_entries
from .reconciler import ItemReconciler
from .staleness import StalenessCheck, check_staleness
from .synthetic_records import DirtyItem


@dataclass
class LeasedBatch:
    _lease: Lease
    _claimed: Sequence[SequenceState]
    _invoker: ReplayInvoker
    _reconciler: ItemReconciler
    _deployment: DeploymentState
    _store: DeadLetterStore
    _table: SourceTable
    _telemetry: Telemetry

    def __post_init__(self) -> None:
        self.states = [state for state in self._claimed if state.keys]  # The others are notices.
        self.failures: dict[str, Cause] = {}
        self.reconciled_ids: set[str] = set()
        """The sequences whose dirty markers the release clears."""
        self.outcomes: dict[str, Outcome] = {}
        """Set by the release."""
        self._matches_schema = self._deployment.build_schema_predicate()
        self._dirty_items: dict[str, DirtyItem] = {}  # By item id.
        self._statuses: dict[str, Status] = {}
        self._prepaid_count = len(self._claimed)  # The caller has throttled for one record of each sequence.

    def __enter__(self) -> Self:
        if any(state.may_hang for state in self._claimed):
            expects_hangs = any(state.last_failure.type == STILL_RUNNING_CAUSE.type for state in self._claimed)
            self._invoker.isolate_records(expects_hangs=expects_hangs)
        return self

    def __exit__(self, *_: object) -> None:
        self._release()

    def abandon_unguarded_entries(self) -> list[SequenceState]:
        """Convert the ordered entries that may have been overtaken. Return the states whose entries can be sent."""
        if not any(state.ordered for state in self.states):
            return []
        is_relayed, unguarded_until = self._deployment.read_guard()
        if not is_relayed:
            return []
        for index, claimed in enumerate(self.states):
            if claimed.may_be_overtaken(unguarded_until):
                state = abandon_entries(
                    self._store, self._lease, claimed, unguarded_until, lambda: self._invoker.has_time
                )
                self.states[index] = state._replace(dirty=claimed.dirty)
        return [state for state in self.states if state.ordered and not state.may_be_overtaken(unguarded_until)]

    def send_ordered_entries(self, *, round_size: int | None = None) -> None:
        if not (states := self.abandon_unguarded_entries()):
            return
        mismatched_ids: set[str] = set()

        def admit(entries: list[Entry]) -> list[Entry]:
            admitted = []
            for entry in entries:
                if entry.sequence_id in mismatched_ids or not self._matches_schema(entry.record.keys):
                    mismatched_ids.add(entry.sequence_id)
                else:
                    admitted.append(entry)
            if len(admitted) > self._prepaid_count:
                self._invoker.throttle(len(admitted) - self._prepaid_count)
            self._prepaid_count = 0
            return admitted

        # A collection has fewer key attributes than an item, and ordering by them covers both.
        sender = self._create_sender(min((list(state.keys) for state in states), key=len))
        sender.drain(states, round_size=round_size or self._invoker.round_size, admit=admit)
        self._quarantine([state for state in states if state.sequence_id in mismatched_ids], EntryType.ORDERED)

    def send_dirty_items(self) -> None:
        states = self._select_drained(
            [state for state in self.states if state.dirty and not self._get_running_until(state)]
        )
        states = self._exclude_items_of_blocked_collections(states)
        mismatched = [state for state in states if not self._matches_schema(state.keys)]
        if mismatched and self._deployment.is_settled():
            self._store.park(map(DeadLetter.create_quarantined_from_state, mismatched))
            for state in mismatched:
                self.reconciled_ids.add(state.sequence_id)
                self._statuses[state.sequence_id] = Status.NOT_REPLAYABLE
        matching = (state for state in states if self._matches_schema(state.keys))
        for chunk in chunk_by_size(matching, lambda state: state.dirty.item_bytes):
            if self._invoker.has_time:
                self._reconcile(chunk)

    def _select_drained(self, claimed: list[SequenceState]) -> list[SequenceState]:
        """Return those of `claimed` that no longer have any of the ordered entries that they were claimed with."""
        current = self._store.read_states(state.sequence_id for state in claimed if state.ordered)

        def is_drained(state: SequenceState) -> bool:
            remaining = current[state.sequence_id].ordered
            return not remaining or remaining.first_offset >= state.ordered.next_offset

        return [state for state in claimed if not state.ordered or is_drained(state)]

    def _exclude_items_of_blocked_collections(self, states: list[SequenceState]) -> list[SequenceState]:
        """After a change of `delivery`, a collection's entries can predate the abandoned change that made one dirty."""
        candidate_ids = {state.sequence_id: list_collection_ids(state.keys) for state in states if len(state.keys) > 1}
        collections = self._store.read_states(chain.from_iterable(candidate_ids.values()))
        blocked_ids = {sequence_id for sequence_id, collection in collections.items() if collection.ordered}
        return [state for state in states if blocked_ids.isdisjoint(candidate_ids.get(state.sequence_id, ()))]

    def _reconcile(self, states: list[SequenceState]) -> None:
        last_images = self._store.entries.read_last_images(states)
        items = {state.item_id: DirtyItem.from_state(state, last_images.get(state.item_id)) for state in states}
        self._dirty_items |= items
        results = self._reconciler.reconcile_items(items)
        self._telemetry.emit_counts({Metric.REPLAYED: len(results.applied)})
        for state in states:
            if state.item_id in results.applied:
                self.reconciled_ids.add(state.sequence_id)
            elif state.item_id in results.failed:
                self.failures[state.sequence_id] = results.failed[state.item_id]

    def convert_entries_to_dirty(self, *, has_relay: bool) -> None:
        """Under LATEST_STATE no change may stay blocked behind one that fails, or wait for an operator."""
        states = [
            state
            for state in self.states
            if state.abandoned or (state.ordered and (state.sequence_id in self.failures or not has_relay))
        ]
        if not states or not self._deployment.is_settled():
            return
        for state in states:
            failure = self.failures.get(state.sequence_id)
            # The items of a collection become sequences of their own, and each must keep the wait.
            wait_cause = failure if _requests_wait(failure) else None
            for entries in self._store.entries.iter_claimed_batches(state):
                self._store.park(
                    convert_to_dirty(entry, wait_cause or entry.cause, may_miss_delete=not has_relay)
                    for entry in entries
                )
                self._store.remove(self._lease, entries)
                if not self._invoker.has_time:
                    break
            if not wait_cause:  # Otherwise the release stores the wait.
                self.failures.pop(state.sequence_id, None)
            self._statuses[state.sequence_id] = Status.UNFINISHED

    def send_abandoned_entries(self, *, overtaken: bool) -> None:
        """Send all of a sequence's entries or none. With `overtaken`, send them even if newer changes may exist."""
        sequence_ids = [state.sequence_id for state in self.states if state.abandoned and not state.dirty]
        for state in self._store.read_states(sequence_ids).values():
            if state.ordered or not self._invoker.has_time:
                continue
            check = check_staleness(self._store, self._table, state.sequence_id)
            if check is None:
                self._quarantine([state], EntryType.ABANDONED)
            elif check.is_current or overtaken:
                self.send_checked_entries(state, check)
            else:
                self._statuses[state.sequence_id] = Status.OVERTAKEN

    def send_checked_entries(self, state: SequenceState, check: StalenessCheck) -> None:
        """The lease blocks any later change."""
        store = self._store
        if not check.ends_on_table_state:
            store.mark_rewound(state.sequence_id)  # If this is interrupted, the remaining entries could look current.
        sender = self._create_sender(list(state.keys))
        # Intake may add older entries meanwhile.
        batches = (
            [entry for entry in entries if entry.key in check.entry_keys]
            for entries in store.entries.iter_batches(state.sequence_id, EntryType.ABANDONED)
        )
        checked = filter(None, batches)
        first_batch = next(checked, [])
        # The first one has failed, or Lambda abandoned it, so it is sent without its successors.
        for entries in filter(None, chain([first_batch[:1], first_batch[1:]], checked)):
            self._invoker.throttle(len(entries))
            if not sender.send(entries)[1]:
                return
        if state.abandoned.is_rewound or not check.ends_on_table_state:
            self._statuses[state.sequence_id] = Status.REWOUND

    def _create_sender(self, order_by: list[str]) -> EntrySender:
        dispatcher = self._invoker.create_dispatcher(
            Delivery.EVERY_CHANGE,
            order_by,
            expects_failures=any(state.retry.attempt_count > 1 for state in self._claimed),
        )
        return EntrySender(dispatcher, self._store, self._telemetry, self._lease, self.failures)

    def _quarantine(self, states: list[SequenceState], entry_type: EntryType) -> None:
        if states and self._deployment.is_settled():
            for state in states:
                quarantine_mismatched_entries(
                    self._store, self._lease, state.sequence_id, entry_type, self._matches_schema
                )
                self._statuses[state.sequence_id] = Status.NOT_REPLAYABLE

    def _get_running_until(self, state: SequenceState) -> float:
        running_until = self._invoker.running_until
        return max(running_until.get(state.sequence_id, 0), running_until.get(state.item_id, 0))

    def is_explained_by_outage(self, failure: Cause | None) -> bool:
        if failure is None or not failure.may_be_outage:
            return False
        claimed_at = self._claimed[0].retry.last_attempt_at
        return bool(self._outage) or self._outage.recovered_at > claimed_at

    @cached_property
    def _outage(self) -> Outage:
        """Read after the first attempts. One that has succeeded ends it."""
        outage = Outage(started_at=self._claimed[0].retry.last_attempt_at)  # If it cannot be read, assume one.
        try:
            outage, success_at = self._store.coordination.read_outage(), self._invoker.state.breaker.last_success_at
            if outage and success_at > outage.started_at:
                self._store.coordination.record_recovery(success_at)
        except Exception as error:  # The lease must still be released.
            self._telemetry.log_error("updating the outage", error)
        return outage

    def _release(self) -> None:
        if not self._claimed:
            return
        _ = self._outage
        results = {
            state.sequence_id: LeaseResult(
                failure=self.failures.get(state.sequence_id),
                reconciled_token=state.park_token if state.sequence_id in self.reconciled_ids else None,
                version_floor=item.version if (item := self._dirty_items.get(state.item_id)) else 0,
                running_until=self._get_running_until(state),
                failed_in_outage=self.is_explained_by_outage(self.failures.get(state.sequence_id)),
                has_recovered=state.failed_in_outage and self._outage.recovered_at > state.retry.last_attempt_at,
                outage_started_at=self._outage.started_at or math.inf,
            )
            for state in self._claimed
        }
        released = self._store.release(self._lease, results)
        for state in self._claimed:
            self._invoker.running_until.pop(state.sequence_id, None)
            self._invoker.running_until.pop(state.item_id, None)
        self.outcomes = {
            state.sequence_id: self._build_outcome(state, released.get(state.sequence_id)) for state in self._claimed
        }

    def _build_outcome(self, claimed: SequenceState, released: SequenceState | None) -> Outcome:
        if claimed.sequence_id in self.failures:
            return Outcome(Status.FAILING, self.failures[claimed.sequence_id])
        status = self._statuses.get(claimed.sequence_id)
        if released is None or not released.dead_letter_count:
            return Outcome(status or Status.HEALED)
        if not released.keys:
            return Outcome(Status.NOT_REPLAYABLE)
        if status is None and released.ordered and released.ordered.dequeued_count > claimed.ordered.dequeued_count:
            return Outcome(Status.DRAINING)
        return Outcome(status if status and not released.is_active else Status.UNFINISHED)


def _requests_wait(failure: Cause | None) -> bool:
    return failure is not None and failure.retry_after_seconds > 0
