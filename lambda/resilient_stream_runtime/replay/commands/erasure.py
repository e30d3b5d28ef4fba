"""Erases an item's dead letters. Its delete is still delivered, with keys only, or the sink would keep the item."""

from dataclasses import dataclass, replace

from ...model.errors import BLOCKED_CAUSE, Cause, CauseKind
from ...model.item_filter import ItemFilter
from ...model.item_ids import format_item_id, get_key_types
from ...model.values import Image
from ...ports import SourceTable
from ...store import DeadLetterStore, Entry, LeaseResult
from ..outcomes import Outcome, Status
from ..redelivery.config_migration import DeploymentState
from ..redelivery.replayer import SequenceReplayer
from .discarder import Discarder

_ERASED = Cause(CauseKind.UNTRIED, "Erased", "the item was erased, and only its delete is left")


@dataclass
class Eraser:
    _replayer: SequenceReplayer
    _deployment: DeploymentState
    _store: DeadLetterStore
    _table: SourceTable
    _item_filter: ItemFilter | None

    def erase(self, discarder: Discarder) -> tuple[Outcome, LeaseResult]:
        """Return the outcome for the sequence of `discarder`, and how to release it if it is still leased."""
        state = discarder.claimed
        deletes = self._find_last_deletes(discarder)
        discarder.drop_all(retained=deletes)
        for delete in deletes:
            self._store.replace_entry(discarder.lease, delete)

        is_dirty_delete = bool(state.dirty) and not self._should_remain(state.keys)
        if state.dirty and not is_dirty_delete:
            discarder.log_dirty_item(state.cause)
        result = LeaseResult(reconciled_token=None if is_dirty_delete else state.park_token)
        if not deletes and not is_dirty_delete:
            return discarder.build_outcome(), result
        outcome = self._send_deletes(discarder, deletes, is_dirty_delete=is_dirty_delete)
        return outcome._replace(discarded=discarder.discarded_count), result

    def _find_last_deletes(self, discarder: Discarder) -> list[Entry]:
        """Return each erased item's last delete, without attributes. An abandoned one counts if the item is gone."""
        state = discarder.claimed
        if not state.keys or not (state.ordered or state.abandoned):
            return []
        matches_schema = self._deployment.build_schema_predicate()
        deletes: dict[tuple[str, bool], Entry] = {}
        for entry in self._store.entries.iter_claimed(state):
            record = entry.record
            is_selected = not discarder.only_items or record.item_id in discarder.only_items
            if record.event_name == "REMOVE" and is_selected and matches_schema(record.keys):
                keys_only = record if record.old_image is None else record.with_old_image(record.keys)
                deletes[record.item_id, entry.is_ordered] = replace(entry, cause=_ERASED, payload=keys_only.raw)
        return [entry for entry in deletes.values() if entry.is_ordered or not self._should_remain(entry.record.keys)]

    def _should_remain(self, keys: Image) -> bool:
        """Return False if the sink must delete the item: the table lacks it, or the item filter excludes it."""
        if get_key_types(keys) != self._table.get_key_types():
            return True  # It belongs to an earlier table, so no delete can be sent.
        image = self._table.read([keys]).get(format_item_id(keys))
        return image is not None and (self._item_filter is None or self._item_filter.matches(keys, image))

    def _send_deletes(self, discarder: Discarder, deletes: list[Entry], *, is_dirty_delete: bool) -> Outcome:
        """Send them now, unless another item's change precedes them. Automatic replay then sends them in order."""
        sequence_id = discarder.claimed.sequence_id
        state = self._store.read_states([sequence_id])[sequence_id]
        if not state.ordered or self._store.entries.read_first([state])[0].key in {entry.key for entry in deletes}:
            self._store.erase_item_data(discarder.lease, sequence_id, BLOCKED_CAUSE if state.ordered else _ERASED)
        if discarder.only_items and state.ordered.entry_count + state.abandoned.entry_count > len(deletes):
            return Outcome(Status.DELETE_PENDING)

        marker = state.dirty._replace(is_set=is_dirty_delete, image_part_count=0)
        with self._replayer.open_batch(discarder.lease, [state._replace(dirty=marker)]) as batch:
            if discarder.claimed.dirty and not is_dirty_delete:
                batch.reconciled_ids.add(sequence_id)
            batch.send_ordered_entries()
            batch.send_dirty_items()
            batch.send_abandoned_entries(overtaken=True)
        outcome = batch.outcomes[sequence_id]
        if outcome.status in (Status.HEALED, Status.REWOUND):
            return Outcome(Status.DISCARDED)
        return outcome if outcome.status is Status.FAILING else Outcome(Status.DELETE_PENDING)
