"""Replaces the failing record of a sequence with an operator's edit, and replays the sequence under the same lease."""

from dataclasses import dataclass, replace

from ...model.item_ids import compute_key_digest
from ...model.record_edit import InvalidEdit, apply_edit
from ...ports import SourceTable
from ...store import DeadLetterStore, Lease
from ...telemetry import Telemetry
from ..invoker import ReplayInvoker
from ..outcomes import Outcome, Status
from ..redelivery.leased_batch import LeasedBatch
from ..redelivery.replayer import SequenceReplayer
from ..redelivery.staleness import check_staleness
from ..requests import ReplaceRecord

NO_RECORD_MESSAGE = (
    "Under LATEST_STATE, replay sends the item as the table has it, so there is no record to replace. "
    "Correct the item in the table."
)


@dataclass
class RecordReplacer:
    _request: ReplaceRecord
    _invoker: ReplayInvoker
    _replayer: SequenceReplayer
    _store: DeadLetterStore
    _table: SourceTable
    _telemetry: Telemetry

    def run(self) -> dict[str, Outcome]:
        """Return no outcome if the sequence cannot be leased. After `InvalidEdit`, no record has been changed."""
        sequence_id, lease = self._request.sequence_id, self._invoker.create_lease()
        claimed = self._store.claim([sequence_id], lease, only_due=False)
        if not claimed:
            return {}
        with self._replayer.open_batch(lease, claimed) as batch:
            refusal = self._replace_and_send(batch, lease) if claimed[0].etag == self._request.etag else Status.CHANGED
        return {sequence_id: Outcome(refusal)} if refusal else batch.outcomes

    def _replace_and_send(self, batch: LeasedBatch, lease: Lease) -> Status | None:
        if not batch.states:
            return Status.NOT_REPLAYABLE
        batch.abandon_unguarded_entries()
        (state,) = batch.states
        if state.ordered:
            self._replace_copies(lease)
            self._replayer.send_dead_letters(batch, on_request=True, overtaken=self._request.overtaken)
            return None
        if not state.dead_letter_count:
            return Status.GONE
        if state.dirty or self._replayer.is_latest_state:
            raise InvalidEdit(NO_RECORD_MESSAGE)
        # The check compares images with the table, so only the original record can pass it.
        check = check_staleness(self._store, self._table, state.sequence_id)
        if check is None:
            return Status.NOT_REPLAYABLE
        if not (check.is_current or self._request.overtaken):
            return Status.OVERTAKEN
        self._replace_copies(lease)
        batch.send_checked_entries(state, check)
        return None

    def _replace_copies(self, lease: Lease) -> None:
        entries = self._store.entries.iter_all(self._request.sequence_id)
        failing = next(entries)
        edited = apply_edit(failing.record, self._request.record)
        copies = [entry for entry in entries if entry.identity == failing.identity]
        # Before the first write, so that no crash can leave a replacement unlogged.
        self._telemetry.log(
            "WARNING",
            "replacing a record",
            by=self._request.caller,
            key_digest=compute_key_digest(edited.item_id),
            sequence_number=edited.sequence_number,
        )
        # `failing` is last, so that an interrupted request leaves it failing, and can be repeated.
        for entry in [*copies, failing]:
            # A redelivered copy can have its own event id, without which a handler that deduplicates would skip it.
            payload = entry.record.raw | {"dynamodb": edited.raw["dynamodb"]}
            self._store.replace_entry(lease, replace(entry, payload=payload))
