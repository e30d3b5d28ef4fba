"""Tells replay and operators what the relay has seen: an outage, its end, and dead letters that are due."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ..clock import Clock
from ..dispatch.circuit_breaker import CircuitBreaker
from ..model.errors import Cause
from ..ports import REPLAY_TRIGGER_SECONDS, ReplayTrigger
from ..settings import Metric
from ..store import DeadLetter, DeadLetterStore, Outage
from ..telemetry import Telemetry

_REPORT_MARGIN_SECONDS = 60
_RETRY_AFTER_ERROR_SECONDS = 60


@dataclass
class OutageReporter:
    """A failure here delays replay until its schedule, and so never fails the batch."""

    _breaker: CircuitBreaker
    _store: DeadLetterStore
    _trigger: ReplayTrigger
    _clock: Clock
    _telemetry: Telemetry

    def __post_init__(self) -> None:
        self._outage = Outage()
        self._failed_ids: set[str] = set()  # Parked since the last success, before the circuit breaker opened.
        self._has_read_outage = False  # The process that reported an outage may have ended before it.
        self._next_trigger_at = -math.inf

    @property
    def may_park_outage(self) -> bool:
        return not self._outage.is_at_parking_limit

    def report(self, started_at: float, parked: Sequence[DeadLetter], *, has_due_sequences: bool) -> None:
        """Call this after each batch. `started_at` is the start of the batch."""
        has_recovered = self._try_call("recording an outage", lambda: self._update_outage(started_at, parked))
        now = self._clock.now()
        if (has_recovered or has_due_sequences) and now >= self._next_trigger_at:
            self._next_trigger_at = now + _RETRY_AFTER_ERROR_SECONDS
            self._try_call("starting replay", lambda: self._start_replay(now))

    def _start_replay(self, now: float) -> bool:
        self._trigger()
        self._next_trigger_at = now + REPLAY_TRIGGER_SECONDS / 2
        return True

    def _update_outage(self, started_at: float, parked: Sequence[DeadLetter]) -> bool:
        """Return True if this batch ended a run of failures."""
        breaker = self._breaker
        has_recovered = breaker.last_success_at >= started_at and self._end_outage(has_parked=bool(parked))
        if breaker.last_cause and breaker.is_open:
            self._extend_outage(breaker.last_cause, started_at, len(parked))
        elif breaker.last_cause:
            self._failed_ids.update(letter.sequence_id for letter in parked if letter.cause.may_be_outage)
        return has_recovered

    def _end_outage(self, *, has_parked: bool) -> bool:
        repository = self._store.coordination
        has_failures = bool(self._outage or self._failed_ids)
        has_recovered = has_failures or ((has_parked or not self._has_read_outage) and bool(repository.read_outage()))
        self._failed_ids.clear()
        if has_recovered:
            repository.record_recovery(self._breaker.last_success_at)
        self._outage, self._has_read_outage = Outage(), True
        return has_recovered

    def _extend_outage(self, cause: Cause, batch_started_at: float, parked_count: int) -> None:
        repository, now = self._store.coordination, self._clock.now()
        outage = repository.read_outage()
        if outage.recovered_at > self._breaker.last_failure_at:  # Replay or another relay has succeeded since.
            self._breaker.record_success(outage.recovered_at, has_failed_before=True)
            self._outage = Outage()
            return
        if outage.started_at <= max(0, self._breaker.last_success_at):  # There is none, or nobody has recorded its end.
            started_at = max(self._breaker.failing_since, outage.recovered_at)
            outage = Outage(started_at, recovered_at=outage.recovered_at)
        self._telemetry.emit_metrics({Metric.OUTAGE_AGE: int(now - outage.started_at)})
        probed_until = now + 2 * (now - batch_started_at) + _REPORT_MARGIN_SECONDS
        outage = outage._replace(retry_at=max(outage.retry_at, self._breaker.retry_at))
        self._outage = repository.extend_outage(outage, cause, parked_count, probed_until)
        self._store.mark_failed_in_outage(sorted(self._failed_ids))
        self._failed_ids.clear()

    def _try_call(self, operation: str, call: Callable[[], bool]) -> bool:
        try:
            return call()
        except Exception as error:
            self._telemetry.log_error(operation, error)
            return False
