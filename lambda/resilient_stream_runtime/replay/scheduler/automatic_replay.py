"""One run of automatic replay, which the schedule or a relay has started."""

import hashlib
import math
import secrets
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Self

from ...clock import Clock
from ...model.chunks import chunk_by_count
from ...ports import Deployment
from ...settings import ReplaySettings
from ...store import Coordination, DeadLetterStore, Outage, SchedulerState, SequenceState
from ...telemetry import Telemetry
from ..invoker import ReplayInvoker
from ..outcomes import Outcome, Status
from ..redelivery.replayer import SequenceReplayer
from .selector import SequenceSelector

_SCHEDULE_SECONDS = 60
_POLL_SECONDS = 1
_MAX_TRIGGERED_SECONDS = 240
_MAX_HANGING_BATCHES = 8


class _Batch(NamedTuple):
    states: Sequence[SequenceState]
    started_at: float
    is_hanging: bool


@dataclass
class AutomaticReplay:
    """One run selects sequences at a time. A scheduled run takes over; a triggered one defers to the holder."""

    _settings: ReplaySettings
    _invoker: ReplayInvoker
    _replayer: SequenceReplayer
    _deployment: Deployment
    _store: DeadLetterStore
    _clock: Clock
    _telemetry: Telemetry
    is_scheduled: bool

    def __post_init__(self) -> None:
        self.has_changed_backlog = False
        self._window_end = self._invoker.started_at + _SCHEDULE_SECONDS + _POLL_SECONDS
        self._selector = SequenceSelector(self._store, self.is_scheduled, self._window_end)
        self._running: dict[Future[dict[str, Outcome]], _Batch] = {}
        self._run_id = secrets.token_hex(8)
        self._coordination = Coordination(False, Outage(), SchedulerState())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        """Wait for the batches that are still running, which hold leases."""
        while pending := [future for future in self._running if not future.done()]:
            self._clock.wait_for_any(pending, _POLL_SECONDS)
            if self._invoker.has_time and self._count_running(is_hanging=False):
                with suppress(Exception):  # An error must not end the invocation while its batches run.
                    self._poll()
        self._collect_results()
        if self.has_changed_backlog:
            self._store.backlog.mark_outdated(self._clock.now())

    def run(self) -> None:
        self._coordination = self._store.coordination.read()
        if not self._may_select() or not self._store.has_sequences():
            return
        self._selector.waits_for_leases = self._coordination.scheduler.held_until > self._clock.now()
        self._detect_deployment()
        if not self.is_scheduled:  # It keeps its message in the queue, and uses a slot that intake needs too.
            wait_until = self._invoker.started_at + _MAX_TRIGGERED_SECONDS
            self._invoker.limit_duration(start_until=self._window_end, wait_until=wait_until)
        while self._may_select() and self._invoker.has_time:
            self._selector.refresh(self._coordination, self._clock.now())
            if not self._replay_until(self._clock.now() + _POLL_SECONDS):
                was_holder = self._is_holder
                self._finish()
                # A triggered run may have deferred to the holder, which therefore reads the index once more.
                if not was_holder:
                    return
            self._poll()

    def _poll(self) -> None:
        self._coordination = self._store.coordination.read()
        outage = self._coordination.outage
        if not self._may_select():  # Its batches stop too, and are released to the new holder.
            self._invoker.limit_duration(start_until=self._clock.now())
        if outage and (success_at := self._invoker.state.breaker.last_success_at) > outage.started_at:
            self._store.coordination.record_recovery(success_at)  # A hot key's batch may not end for minutes.

    def run_and_log_errors(self) -> None:
        """For a triggered run. The schedule retries sooner than the queue would."""
        try:
            with self:
                self.run()
        except Exception as error:
            self._telemetry.log_error("triggered replay", error)

    @property
    def _is_holder(self) -> bool:
        return self._coordination.scheduler.holder == self._run_id

    def _may_select(self) -> bool:
        held_until = self._coordination.scheduler.held_until
        is_newer_than_holder = held_until < self._window_end - _POLL_SECONDS / 2
        may_take_over = held_until <= self._clock.now() or (self.is_scheduled and is_newer_than_holder)
        return not self._coordination.is_paused and (self._is_holder or may_take_over)

    def _replay_until(self, poll_at: float) -> bool:
        """Return False as soon as there is nothing to do or to wait for."""
        while True:
            self._collect_results()
            is_held = self._clock.now() < self._update_retry_time()
            batches = [] if is_held else self._take_batches()
            is_waiting = self._clock.now() < self._window_end and (
                is_held or self._selector.has_upcoming or self._selector.hanging
            )
            if not (batches or is_waiting or self._count_running(is_hanging=False)):
                return False
            if not self._is_holder:
                self._save(self._coordination.scheduler._replace(holder=self._run_id, held_until=self._window_end))
            for batch, retry_before in batches:
                replay = partial(
                    self._replayer.replay, [state.sequence_id for state in batch.states], retry_before=retry_before
                )
                self._running[self._clock.run_in_background(replay)] = batch
            if (remaining_seconds := poll_at - self._clock.now()) <= 0 or not self._invoker.has_time:
                return True
            self._clock.wait_for_any(self._running, remaining_seconds)

    def _update_retry_time(self) -> float:
        """Return until when the handler has asked a relay or any run to wait. Save this run's, for the next."""
        scheduler, retry_at = self._coordination.scheduler, self._invoker.state.breaker.retry_at
        if retry_at > scheduler.retry_at and self._is_holder:
            self._save(scheduler._replace(retry_at=retry_at))
        return max(retry_at, scheduler.retry_at, self._coordination.outage.retry_at)

    def _take_batches(self) -> list[tuple[_Batch, float]]:
        """A sequence that has hung gets a batch of its own, so that no other stays leased until its timeout."""
        selector, now = self._selector, self._clock.now()
        batches = []
        free_count = self._settings.concurrency - self._count_running(is_hanging=False)
        while free_count > 0:
            states, retry_before = selector.take(free_count * self._invoker.batch_size)
            if not states:
                break
            for chunk in chunk_by_count(states, math.ceil(len(states) / free_count)):
                batches.append((_Batch(chunk, now, is_hanging=False), retry_before))
                free_count -= 1
        for _ in range(min(len(selector.hanging), _MAX_HANGING_BATCHES - self._count_running(is_hanging=True))):
            state, retry_before = selector.hanging.popleft()
            batches.append((_Batch([state], now, is_hanging=True), retry_before))
        return batches

    def _count_running(self, *, is_hanging: bool) -> int:
        return sum(batch.is_hanging == is_hanging for batch in self._running.values())

    def _collect_results(self) -> None:
        for future in [future for future in self._running if future.done()]:
            batch, outcomes = self._running.pop(future), future.result()
            for state in batch.states:
                if (outcome := outcomes.get(state.sequence_id)) is None:
                    self._selector.record_unclaimed(state)
                    continue
                if outcome.status in (Status.HEALED, Status.DRAINING):
                    self._selector.record_success(state, self._clock.now())
                is_same_failure = outcome.cause and outcome.cause.label == state.last_failure.label
                self.has_changed_backlog |= not (state.retry.attempt_count and is_same_failure)
            if any(outcome.cause for outcome in outcomes.values()):
                self._selector.record_failure(batch.started_at)

    def _finish(self) -> None:
        """Record what this run has completed, and stop being the holder."""
        scheduler = self._coordination.scheduler
        if self._selector.has_finished_recovery:
            scheduler = scheduler._replace(recovered_at=self._coordination.outage.recovered_at)
        if self._selector.has_finished_deployment:
            scheduler = scheduler._replace(deployed_at=0)
        self._save(scheduler._replace(holder="", held_until=0))

    def _detect_deployment(self) -> None:
        try:
            revision = self._deployment.read_function_revision()
        except Exception as error:
            self._telemetry.log_error("reading the function's configuration", error)
            return
        digest = hashlib.sha256(repr((revision, self._settings)).encode()).hexdigest()[:32]
        if digest != self._coordination.scheduler.deployment:
            self._save(self._coordination.scheduler._replace(deployment=digest, deployed_at=self._clock.now()))

    def _save(self, scheduler: SchedulerState) -> None:
        if scheduler != self._coordination.scheduler:
            self._store.coordination.save_scheduler(scheduler)
            self._coordination = self._coordination._replace(scheduler=scheduler)
