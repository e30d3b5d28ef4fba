"""Runs an operator's replay or discard request."""

from dataclasses import dataclass
from functools import partial
from typing import Any

from ...model.chunks import chunk_by_count
from ...model.errors import CauseKind
from ...model.record_edit import InvalidEdit
from ...ports import FailureSource, SourceTable
from ...store import DeadLetterStore, Lease, LeaseResult, SequenceState
from ...telemetry import Telemetry
from ..invoker import MAX_BATCH_SIZE, ReplayInvoker
from ..outcomes import Outcome, Status
from ..redelivery.leased_batch import LeasedBatch
from ..redelivery.replayer import SequenceReplayer
from ..redelivery.staleness import check_staleness
from ..requests import Command, Discard, DiscardWhileFailing, ReplaceRecord, ReplayNow
from .discarder import Discarder
from .erasure import Eraser
from .record_replacer import RecordReplacer

_Outcomes = dict[str, Outcome]  # By sequence id.


@dataclass
class CommandRunner:
    _invoker: ReplayInvoker
    _replayer: SequenceReplayer
    _eraser: Eraser
    _failures: FailureSource
    _store: DeadLetterStore
    _table: SourceTable
    _telemetry: Telemetry

    def run(self, request: Command) -> dict[str, Any]:
        if isinstance(request, ReplayNow):
            sequence_ids = list(dict.fromkeys(request.sequence_ids))
            replay = partial(self._replayer.replay, on_request=True, overtaken=request.overtaken)
            results = self._invoker.map_concurrently(
                replay, list(chunk_by_count(sequence_ids, self._invoker.batch_size))
            )
        elif isinstance(request, ReplaceRecord):
            sequence_ids = [request.sequence_id]
            replacer = RecordReplacer(request, self._invoker, self._replayer, self._store, self._table, self._telemetry)
            try:
                results = [replacer.run()]
            except InvalidEdit as error:  # As a function error, it would be logged and would count towards an alarm.
                return {"invalid_edit": str(error)}
        elif isinstance(request, Discard):
            sequence_ids = list(request.etags)
            results = [self._discard(request, chunk) for chunk in chunk_by_count(sequence_ids, MAX_BATCH_SIZE)]
        else:
            sequence_ids = list(request.causes)
            results = self._invoker.map_concurrently(partial(self._discard_while_failing, request), sequence_ids)
        outcomes = {key: outcome for result in results for key, outcome in result.items()}
        unclaimed_ids = [key for key in sequence_ids if key not in outcomes]
        existing = self._store.read_states(unclaimed_ids)
        outcomes |= {key: Outcome(Status.BUSY if key in existing else Status.GONE) for key in unclaimed_ids}
        return {"outcomes": {key: _serialize_outcome(outcome) for key, outcome in outcomes.items()}}

    def _discard(self, request: Discard, sequence_ids: list[str]) -> _Outcomes:
        # Without the lease, a replay that has already loaded the dead letter would deliver it afterwards.
        lease = self._invoker.create_lease()
        states = self._store.claim(sequence_ids, lease, only_due=False)
        outcomes, results = {}, {state.sequence_id: LeaseResult() for state in states}
        try:
            for state in states:
                key, discarder = state.sequence_id, self._create_discarder(request, lease, state)
                if request.erase:
                    outcomes[key], results[key] = self._eraser.erase(discarder)
                elif refusal := self._find_refusal(request, state):
                    outcomes[key] = Outcome(refusal)
                else:
                    outcomes[key], results[key] = _drop_failing(discarder)
        finally:
            # After an error in an erasure, an invocation with its delete may still be running.
            running_until = max(self._invoker.running_until.values(), default=0)
            unfinished = {key: LeaseResult(running_until=running_until) for key in results.keys() - outcomes.keys()}
            self._store.release(lease, results | unfinished)
        return outcomes

    def _find_refusal(self, request: Discard, state: SequenceState) -> Status | None:
        if state.etag != request.etags[state.sequence_id]:
            return Status.CHANGED
        if state.cause.kind == CauseKind.BLOCKED:
            return Status.NOT_FAILING
        if request.force or not state.is_unverified:
            return None
        if state.abandoned and not state.ordered and not state.dirty:
            # Replay does not send abandoned changes that may have been overtaken, so it can never verify them.
            check = check_staleness(self._store, self._table, state.sequence_id)
            return Status.UNVERIFIED if check and check.is_current else None
        return Status.UNVERIFIED

    def _discard_while_failing(self, request: DiscardWhileFailing, sequence_id: str) -> _Outcomes:
        if not self._invoker.has_time:
            return {sequence_id: Outcome(Status.UNFINISHED)}
        lease = self._invoker.create_lease()
        claimed = self._store.claim([sequence_id], lease, only_due=False)
        if not claimed:
            return {}
        discarder = self._create_discarder(request, lease, claimed[0])
        with self._replayer.open_batch(lease, claimed) as batch:
            is_refused = not _drop_while_failing(batch, discarder, self._store, request)
        outcome = batch.outcomes[sequence_id]
        if outcome.status is Status.HEALED:
            return {sequence_id: discarder.build_outcome(Status.HEALED)}
        status = Status.UNVERIFIED if is_refused else outcome.status
        return {sequence_id: outcome._replace(status=status, discarded=discarder.discarded_count)}

    def _create_discarder(
        self, request: Discard | DiscardWhileFailing, lease: Lease, state: SequenceState
    ) -> Discarder:
        only_items = request.only_items.get(state.sequence_id, ())
        return Discarder(lease, state, only_items, request.caller, self._store, self._failures, self._telemetry)


def _drop_while_failing(
    batch: LeasedBatch, discarder: Discarder, store: DeadLetterStore, request: DiscardWhileFailing
) -> bool:
    """Replay in order, and drop each dead letter that the handler has just rejected with the requested cause.

    Return False if one was retained because an outage explains its failure.
    """
    sequence_id, is_ordered = discarder.claimed.sequence_id, bool(discarder.claimed.ordered)
    while True:
        if is_ordered:
            batch.send_ordered_entries(round_size=1)
        else:
            batch.send_dirty_items()
        failure = batch.failures.get(sequence_id)
        if not (failure and failure.is_record_error and failure.label == request.causes[sequence_id]):
            return True
        if not request.force and batch.is_explained_by_outage(failure):
            return False
        if not is_ordered:
            discarder.log_dirty_item(failure)
            del batch.failures[sequence_id]
            batch.reconciled_ids.add(sequence_id)
            return True
        if (state := discarder.drop_first(store.read_states([sequence_id])[sequence_id], failure)) is None:
            return True
        del batch.failures[sequence_id]
        batch.states = [state]


def _drop_failing(discarder: Discarder) -> tuple[Outcome, LeaseResult]:
    state = discarder.claimed
    if state.ordered:
        discarder.drop_failing()
        return discarder.build_outcome(Status.NOT_FAILING), LeaseResult()
    discarder.drop_all()
    if state.dirty:
        discarder.log_dirty_item(state.cause)
    return discarder.build_outcome(), LeaseResult(reconciled_token=state.park_token)


def _serialize_outcome(outcome: Outcome) -> dict[str, Any]:
    cause = outcome.cause._replace(traceback="")._asdict() if outcome.cause else None
    if cause:
        del cause["retry_after_seconds"]  # The command line of an earlier release rejects a field that it lacks.
    return {"status": outcome.status, "cause": cause, "discarded": outcome.discarded}
