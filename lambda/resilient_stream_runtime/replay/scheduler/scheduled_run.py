"""The run that the schedule starts every minute: replay, housekeeping and the backlog metrics."""

from dataclasses import dataclass
from typing import Any

from ...clock import Clock
from ...settings import Metric, ReplaySettings
from ...store import Backlog, DeadLetterStore
from ...telemetry import Telemetry
from ..intake.ingester import Ingester
from ..invoker import ReplayInvoker
from ..redelivery.replayer import SequenceReplayer
from ..resync import park_stopped_pages
from ..stream_redelivery.runner import RedeliveryRunner
from .automatic_replay import AutomaticReplay

_SWEEP_SECONDS = 15
_REDELIVERY_SECONDS = 40
# Counting reads the whole index, so a large backlog that has not changed is not counted every minute.
_SAMPLE_LIMIT = 30
_MIN_COUNT_SECONDS = 20
_ITEMS_COUNTED_PER_SECOND = 5
_MAX_COUNT_AGE_SECONDS = 3600


@dataclass
class ScheduledRun:
    _settings: ReplaySettings
    _invoker: ReplayInvoker
    _replayer: SequenceReplayer
    _ingester: Ingester
    _redelivery: RedeliveryRunner
    _replay: AutomaticReplay
    _store: DeadLetterStore
    _clock: Clock
    _telemetry: Telemetry

    def run(self) -> dict[str, Any]:
        store, clock, replay = self._store, self._clock, self._replay
        is_paused, saved, is_outdated = store.backlog.read_status()
        try:
            self._continue_redelivery()
            replay.run()
            self._ingester.ingest_orphaned_objects(clock.now() + _SWEEP_SECONDS)
            park_stopped_pages(store, self._invoker.started_at)
        finally:
            backlog = self._update_backlog(saved, has_changed=is_outdated or replay.has_changed_backlog)
            replay.has_changed_backlog = False
            now = clock.now()
            age_seconds = int(backlog.compute_age(now))
            self._telemetry.emit_metrics({Metric.BACKLOG: backlog.dead_letter_count, Metric.BACKLOG_AGE: age_seconds})
        if closed_at := store.gate.read().closed_at:
            self._telemetry.emit_metrics({Metric.PAUSE_AGE: int(now - closed_at)})
        store.blocked_keys.refresh(
            self._settings.relay, now, backlog.item_count, lambda: clock.now() < now + _SWEEP_SECONDS
        )
        # A write that the network delayed can block a key for which no entry follows.
        if empty_ids := store.blocked_keys.empty_sequence_ids:
            self._replayer.replay(empty_ids)
        return {"paused": is_paused, "backlog": backlog.dead_letter_count}

    def _continue_redelivery(self) -> None:
        """The command that started it may have been interrupted."""
        try:
            self._redelivery.run_step(_REDELIVERY_SECONDS)
        except Exception as error:  # While it fails, the gate stays closed, and that has an alarm.
            self._telemetry.log_error("continuing the redelivery", error)

    def _update_backlog(self, saved: Backlog | None, *, has_changed: bool) -> Backlog:
        repository, now = self._store.backlog, self._clock.now()
        if saved and not has_changed and _is_recent(saved, now):
            backlog = repository.count(now, lambda count: count < _SAMPLE_LIMIT)
            if not backlog.is_complete:
                return saved
        else:
            backlog = repository.count(
                now, lambda _: self._clock.now() < max(self._invoker.deadline, now + _MIN_COUNT_SECONDS)
            )
        if backlog.item_count or (saved and saved.item_count):
            repository.save(backlog)
        return backlog


def _is_recent(backlog: Backlog, now: float) -> bool:
    return now - backlog.counted_at < min(backlog.item_count / _ITEMS_COUNTED_PER_SECOND, _MAX_COUNT_AGE_SECONDS)
