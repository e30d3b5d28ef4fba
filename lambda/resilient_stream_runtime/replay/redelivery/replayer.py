"""Claims sequences, replays their dead letters, and releases them."""

from collections.abc import Sequence
from dataclasses import dataclass

from ...model.protocol import Delivery
from ...ports import SourceTable
from ...settings import ReplaySettings
from ...store import DeadLetterStore, Lease, SequenceState
from ...telemetry import Telemetry
from ..invoker import ReplayInvoker
from ..outcomes import Outcome, Status
from .config_migration import DeploymentState
from .leased_batch import LeasedBatch
from .reconciler import ItemReconciler


@dataclass
class SequenceReplayer:
    _settings: ReplaySettings
    _invoker: ReplayInvoker
    _reconciler: ItemReconciler
    _deployment: DeploymentState
    _store: DeadLetterStore
    _table: SourceTable
    _telemetry: Telemetry

    def replay(
        self,
        sequence_ids: Sequence[str],
        *,
        on_request: bool = False,
        overtaken: bool = False,
        retry_before: float = 0,
    ) -> dict[str, Outcome]:
        """Return the outcome of each sequence that could be leased."""
        self._invoker.throttle(len(sequence_ids))
        if not self._invoker.has_time:
            return dict.fromkeys(sequence_ids, Outcome(Status.UNFINISHED))
        lease = self._invoker.create_lease()
        states = self._store.claim(sequence_ids, lease, only_due=not on_request, retry_before=retry_before)
        with self.open_batch(lease, states) as batch:
            self.send_dead_letters(batch, on_request=on_request, overtaken=overtaken)
        return batch.outcomes

    @property
    def is_latest_state(self) -> bool:
        return self._settings.delivery == Delivery.LATEST_STATE

    def send_dead_letters(self, batch: LeasedBatch, *, on_request: bool, overtaken: bool) -> None:
        # After a deployment a sequence can have both. The table is newer than every stored change, so it is last.
        batch.send_ordered_entries()
        batch.send_dirty_items()
        if self.is_latest_state:
            batch.convert_entries_to_dirty(has_relay=bool(self._settings.relay))
        elif on_request:
            batch.send_abandoned_entries(overtaken=overtaken)

    def open_batch(self, lease: Lease, claimed: Sequence[SequenceState]) -> LeasedBatch:
        return LeasedBatch(
            lease, claimed, self._invoker, self._reconciler, self._deployment, self._store, self._table, self._telemetry
        )
