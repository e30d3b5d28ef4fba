"""Probing: one invocation at a time, with backoff, while the function cannot run or the circuit breaker is open."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from ..clock import Clock
from .invoker import FunctionState
from .lanes import Lane
from .policy import DispatchPolicy
from .response_parser import Rejection
from .result_recorder import QUOTA_REFILL_SECONDS, RETRY_BACKOFF
from .task import DeliveryResult, StopReason, get_first_pending_by_key

# Replay, and a relay that uses up the account's concurrency, wait no longer for a function that cannot run.
_REJECTION_TIMEOUT_SECONDS = 3
_GOLDEN_RATIO = 0.618  # Any number of its multiples is evenly distributed, modulo 1.


@dataclass
class Prober:
    """Decides, for one batch, when to probe, with which record, and when to stop waiting."""

    _policy: DispatchPolicy
    _state: FunctionState
    _clock: Clock
    _max_hang_count: int
    rejection: Rejection | None = None
    """Set while the function cannot run."""
    _rejected_since: float = 0
    _rejection_timeout_seconds: float = 0
    _resume_at: float = 0
    _probe_count: int = 0
    _has_probed_past_deadline: bool = False

    def is_probing(self, now: float) -> bool:
        breaker = self._state.breaker
        # A probe with another record would take the quota that the failed ones are waiting for.
        awaits_quota = self._state.congestion.is_congested(now) and now - breaker.last_success_at < QUOTA_REFILL_SECONDS
        is_open = now < breaker.retry_at or (breaker.is_open and not awaits_quota)
        return bool(self.rejection) or (self._policy.is_live and is_open)

    def get_blocking_deadline(self, now: float) -> float:
        """One incident has one budget however many batches it spans, but no record is parked before it is that old."""
        if self.rejection:  # No record could succeed, so none is blocked by another.
            return math.inf
        origin = max(self._policy.blocking_origin, self._state.breaker.get_incident_start(now))
        return origin + self._state.max_blocking_seconds

    def get_next_probe_time(self, now: float) -> float:
        return min(max(self._resume_at, self._get_earliest_probe_time(now)), self.get_blocking_deadline(now))

    def _get_earliest_probe_time(self, now: float) -> float:
        return max(self._state.breaker.retry_at, self._get_hang_budget_time(now))

    def _get_hang_budget_time(self, now: float) -> float:
        """Probes that hang must not reach the limit, or none could be sent until one times out."""
        if self.rejection or self._state.count_hangs(now) < self._max_hang_count / 2:
            return -math.inf
        return self._state.breaker.last_failure_at + 2 * self._state.timeout.get_seconds() / self._max_hang_count

    def find_stop_reason(self, now: float) -> StopReason | None:
        rejected_seconds = now - max(self._rejected_since, self._state.breaker.last_success_at)
        if self.rejection and rejected_seconds >= self._rejection_timeout_seconds:
            if self.rejection.is_account_limit:
                return StopReason.ACCOUNT_CONCURRENCY_EXCEEDED
            if not self._policy.is_live:
                return StopReason.OUTAGE
        if now >= self.get_blocking_deadline(now):
            may_probe = not self._has_probed_past_deadline and now >= self._get_earliest_probe_time(now)
            return None if may_probe else StopReason.BLOCKED_TOO_LONG
        return StopReason.OUTAGE if self._probe_count and now >= self._policy.retry_deadline else None

    def extract_probe(self, lanes: Sequence[Lane], now: float) -> Lane:
        """Return a lane for one of the least failed keys. The newest is first: it is likeliest to follow a bad run."""
        candidates = [(result, lane) for lane in lanes for result in get_first_pending_by_key(lane.queue).values()]
        min_failure_count = min(result.failure_count for result, _ in candidates)
        candidates = [candidate for candidate in candidates if candidate[0].failure_count == min_failure_count]
        candidates.sort(key=lambda candidate: candidate[0].index)
        probe, lane = candidates[-1 - int(self._probe_count * _GOLDEN_RATIO % 1 * len(candidates))]
        self._probe_count += 1
        self._has_probed_past_deadline = now >= self.get_blocking_deadline(now)
        return Lane(lane.extract({probe.task.key}), is_retry=lane.is_retry)

    def record_rejection(self, rejection: Rejection, now: float) -> None:
        if not self.rejection:
            self._rejected_since = now
            # Otherwise relays that hold all units would give way together.
            self._rejection_timeout_seconds = self._clock.apply_jitter(_REJECTION_TIMEOUT_SECONDS)
        self.rejection = rejection
        self._probe_count += 1

    def back_off(self, now: float) -> None:
        failing_since = self._rejected_since if self.rejection else self._state.breaker.get_incident_start(now)
        # A unit of the account's concurrency is free only briefly, so those retries stay frequent.
        is_account_limit = self.rejection and self.rejection.is_account_limit
        delay_seconds = RETRY_BACKOFF.compute_delay(0 if is_account_limit else now - failing_since)
        self._resume_at = now + self._clock.apply_jitter(delay_seconds)


def merge_around_probe(lanes: Sequence[Lane], probe: DeliveryResult) -> Lane:
    """Bad records come in runs, so the keys nearest to the `probe` that succeeded go first."""
    results = [result for lane in lanes for result in lane.queue]
    distances = {key: abs(first.index - probe.index) for key, first in get_first_pending_by_key(results).items()}
    return Lane(sorted(results, key=lambda result: distances[result.task.key]))
