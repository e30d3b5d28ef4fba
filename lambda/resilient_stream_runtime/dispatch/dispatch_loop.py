"""Runs the invocations of one batch. One thread makes every decision; the others only wait for responses."""

import math
from collections.abc import Sequence

from ..clock import Clock
from ..model.errors import STILL_RUNNING_CAUSE, Cause, CauseKind
from ..settings import Metric
from ..telemetry import Telemetry
from .invoker import Invocation, Invoker
from .lanes import Lane
from .policy import DispatchPolicy
from .probes import Prober, merge_around_probe
from .response_parser import Rejection, ResponseLost
from .result_recorder import QUOTA_REFILL_SECONDS, ResultRecorder
from .task import BatchResult, DeliveryResult, StopReason

# After this many consecutive events have failed as a whole, single records cost less than further bisection.
_MAX_BISECTION_FAILURES = 4
# Each hang uses a unit of the account's concurrency until its timeout. With this many, the next one is awaited.
_MAX_HANGING_INVOCATIONS = 64
_MAX_WAIT_SECONDS = 5


class DispatchLoop:
    def __init__(
        self,
        results: list[DeliveryResult],
        policy: DispatchPolicy,
        invoker: Invoker,
        clock: Clock,
        telemetry: Telemetry,
    ) -> None:
        self._results = results
        self._policy = policy
        self._invoker = invoker
        self._state = invoker.state
        self._clock = clock
        self._telemetry = telemetry
        self._recorder = ResultRecorder(invoker.state, clock, policy.is_live)
        # The hangs of several replay runs can overlap.
        self._max_hang_count = _MAX_HANGING_INVOCATIONS if policy.always_detaches else _MAX_HANGING_INVOCATIONS // 2
        self._prober = Prober(policy, invoker.state, clock, self._max_hang_count)
        self._lanes = [Lane(results)]
        self._stop_reason: StopReason | None = None
        self._has_logged_outage = False

    def run(self) -> BatchResult:
        while True:
            for lane in list(self._lanes):
                if lane.invocation:
                    self._check_invocation(lane, lane.invocation)
            self._lanes = [lane for lane in self._lanes if lane.queue or lane.invocation]
            checked_at = self._clock.now()
            wake_at = math.inf if self._stop_reason else self._start_invocations()
            running = [lane.invocation for lane in self._lanes if lane.invocation]
            is_otherwise_done = self._stop_reason or not self._list_idle_lanes()
            detach_at = self._compute_detach_time(running) if is_otherwise_done else math.inf
            if self._clock.now() >= detach_at:
                self._detach_all()
                rejection = self._prober.rejection
                return BatchResult(
                    self._results, rejection and rejection.cause, self._stop_reason or StopReason.FINISHED
                )
            hang_times = (self._get_hang_time(invocation) for invocation in running if not invocation.is_hanging)
            retry_times = (lane.not_before for lane in self._lanes if lane.not_before > checked_at)
            wake_at = min([wake_at, detach_at, *hang_times, *retry_times])
            timeout_seconds = min(max(0, wake_at - self._clock.now()), _MAX_WAIT_SECONDS)
            self._clock.wait_for_any([invocation.future for invocation in running], timeout_seconds)

    def _list_idle_lanes(self) -> list[Lane]:
        return [lane for lane in self._lanes if lane.queue and not lane.invocation]

    def _count_running(self, *, is_hanging: bool = False) -> int:
        return sum(1 for lane in self._lanes if lane.invocation and lane.invocation.is_hanging == is_hanging)

    def _get_hang_time(self, invocation: Invocation) -> float:
        threshold_seconds = self._state.hangs.compute_threshold(invocation.record_count, self._clock.now())
        return min(invocation.started_at + threshold_seconds, self._invoker.detach_at)

    def _start_invocations(self) -> float:
        """Start what may start now. Return when more may start without any response."""
        if not self._list_idle_lanes():
            return math.inf
        if not self._policy.is_gate_open():
            return self._stop(StopReason.GATE_CLOSED)
        now, state = self._clock.now(), self._state
        if not self._invoker.has_time:
            return self._stop(StopReason.OUTAGE if self._prober.rejection else StopReason.OUT_OF_TIME)
        if self._count_running(is_hanging=True) and state.count_hangs(now) >= self._max_hang_count:
            return math.inf
        if not (idle_lanes := [lane for lane in self._list_idle_lanes() if lane.not_before <= now]):
            return math.inf
        if self._prober.is_probing(now):
            return math.inf if self._count_running() else self._start_probe(idle_lanes, now)
        if now < (resume_at := max(state.congestion.paused_until, state.breaker.retry_at)):
            return resume_at

        free_count = max(0, self._get_concurrency(now) - self._count_running())
        ready_lanes = self._split_lanes([lane for lane in idle_lanes if lane.ready_at <= now], free_count)
        for lane in sorted(ready_lanes, key=lambda lane: not lane.is_retry)[:free_count]:
            if not (size := self._acquire_quota(lane, self._choose_event_size(lane, now))):
                return self._get_quota_time()
            self._start_event(lane, size)
        return min((lane.ready_at for lane in idle_lanes if lane.ready_at > now), default=math.inf)

    def _start_probe(self, idle_lanes: list[Lane], now: float) -> float:
        if stop_reason := self._prober.find_stop_reason(now):
            return self._stop(stop_reason)
        if now < (probe_at := self._prober.get_next_probe_time(now)):
            return min(probe_at, self._invoker.deadline)
        size = self._choose_event_size(idle_lanes[0], now) if self._prober.rejection else 1
        if not (size := self._acquire_quota(idle_lanes[0], size)):
            return self._get_quota_time()
        if self._prober.rejection:
            self._start_event(idle_lanes[0], size)
        else:
            self._log_outage(self._state.breaker.last_cause)
            self._lanes.append(lane := self._prober.extract_probe(idle_lanes, now))
            self._start_event(lane, 1)
        return math.inf

    def _acquire_quota(self, lane: Lane, size: int) -> int:
        """Return the size of the event that `lane` may send now, up to `size`."""
        limiter = self._policy.rate_limiter
        return limiter.acquire(min(size, len(lane.queue), lane.max_event_size)) if limiter else size

    def _get_quota_time(self) -> float:
        limiter = self._policy.rate_limiter
        return limiter.ready_at if limiter else math.inf

    def _stop(self, reason: StopReason) -> float:
        self._stop_reason = reason
        if reason is StopReason.ACCOUNT_CONCURRENCY_EXCEEDED:  # The caller holds a unit that the function needs.
            self._invoker.hit_concurrency_limit = True
        if reason in (StopReason.ACCOUNT_CONCURRENCY_EXCEEDED, StopReason.GATE_CLOSED):
            self._invoker.stop()
        return math.inf

    def _get_concurrency(self, now: float) -> int:
        policy, state = self._policy, self._state
        is_overdue = now >= self._prober.get_blocking_deadline(now)
        is_delayed = is_overdue or state.hangs.is_isolating(now) or (state.breaker.is_open and not policy.is_live)
        ceiling = max(policy.concurrency, policy.failure_concurrency) if is_delayed else policy.concurrency
        return state.congestion.get_concurrency(ceiling, now)

    def _split_lanes(self, lanes: list[Lane], count: int) -> list[Lane]:
        """Return `lanes`, with the longest split by key if there are fewer than `count`."""
        candidates = [lane for lane in lanes if not lane.has_one_key and not lane.suspect_count]
        if len(lanes) >= count or not candidates:
            return lanes
        longest = max(candidates, key=lambda lane: len(lane.queue))
        parts = longest.split(count - len(lanes) + 1)
        self._lanes = [lane for lane in self._lanes if lane is not longest] + parts
        return [lane for lane in lanes if lane is not longest] + parts

    def _choose_event_size(self, lane: Lane, now: float) -> int:
        policy, state = self._policy, self._state
        is_failure_likely = state.breaker.is_open or (policy.expects_failures and state.breaker.last_success_at < 0)
        if is_failure_likely or self._recorder.consecutive_failed_events >= _MAX_BISECTION_FAILURES:
            return 1
        size = state.congestion.event_size
        if state.hangs.is_isolating(now):
            records_per_slot = len(self._results) / policy.failure_concurrency if policy.is_live else 0
            size = min(size, state.hangs.compute_isolation_size(records_per_slot))
        # If the first half of the suspects succeeds, the failure is in the second, which need not be sent to prove it.
        # Under congestion, bisection would resend accepted records, and spend the sink's quota on them.
        if lane.suspect_count == 1 or (lane.suspect_count and not state.congestion.is_congested(now)):
            return min(size, max(1, lane.suspect_count // 2))
        return size

    def _start_event(self, lane: Lane, size: int) -> None:
        event = lane.take_event(size)
        lane.invocation = self._invoker.start([result.task.record for result in event], self._policy.event_fields)
        lane.event = event[: lane.invocation.record_count]
        lane.requeue(event[lane.invocation.record_count :])

    def _check_invocation(self, lane: Lane, invocation: Invocation) -> None:
        now, breaker = self._clock.now(), self._state.breaker
        was_open, previous_success_at = breaker.is_open, breaker.last_success_at
        if invocation.future.done():
            lane.invocation = None
            self._handle_response(lane, invocation)
        elif not invocation.is_hanging and now >= self._get_hang_time(invocation):
            invocation.is_hanging = True
            self._state.add_hang(invocation)
            self._recorder.record_hang(lane.event, invocation, STILL_RUNNING_CAUSE)
            self._lanes.append(lane.split_off_other_keys())
        else:
            return
        self._report_failures()
        if self._prober.rejection or breaker.is_open:
            self._prober.back_off(now)
        elif was_open and self._policy.is_live and not lane.is_retry:
            self._resume_after_probe(lane.event[0], now - previous_success_at)

    def _resume_after_probe(self, probe: DeliveryResult, failing_seconds: float) -> None:
        now = self._clock.now()
        if now < self._prober.get_blocking_deadline(now):
            # If a quota caused the failures, the probe has used what it gained since the previous success.
            self._state.congestion.pause(now + min(failing_seconds, QUOTA_REFILL_SECONDS / 2))
        merged = [lane for lane in self._list_idle_lanes() if not lane.is_retry]
        self._lanes = [lane for lane in self._lanes if lane not in merged] + [merge_around_probe(merged, probe)]

    def _handle_response(self, lane: Lane, invocation: Invocation) -> None:
        now, congestion, response = self._clock.now(), self._state.congestion, invocation.future.result()
        if isinstance(response, Rejection):
            lane.requeue(lane.event)
            self._handle_rejection(response, now)
            return
        self._prober.rejection = None
        if isinstance(response, ResponseLost):
            self._telemetry.log(
                "ERROR", "invoking the function failed", cause=response.error_type, detail=response.detail
            )
            cause = Cause(CauseKind.TIMEOUT, "AnswerLost", response.error_type)
            congestion.shrink_events(len(lane.event))  # The duration of the invocation may be the cause.
            self._state.breaker.record_failure(lane.event[0].task.key, cause, invocation.started_at, now)
            self._detach(lane, invocation, cause)
            return
        paused_until = congestion.paused_until
        self._recorder.has_untried_keys = any(other.is_untried for other in self._lanes if other is not lane)
        if retry_lane := self._recorder.record(lane, invocation, response):
            self._lanes.append(retry_lane)
        if reopened_lane := self._recorder.reopen_failures():
            self._lanes.append(reopened_lane)
        if congestion.paused_until > paused_until:
            congestion.limit_concurrency((self._count_running() + 1) / 2, now)

    def _handle_rejection(self, rejection: Rejection, now: float) -> None:
        if rejection.is_throttle and self._count_running():  # This batch's own invocations have caused it.
            self._state.congestion.limit_concurrency(self._count_running(), now)
            return
        self._log_outage(rejection.cause, rejection.detail)
        self._prober.record_rejection(rejection, now)
        self._recorder.failure_count += not rejection.is_account_limit

    def _log_outage(self, cause: Cause | None, detail: str = "") -> None:
        if cause and not self._has_logged_outage:
            self._has_logged_outage = True
            fields = {"cause": cause.type, "cause_kind": cause.kind} | ({"detail": detail} if detail else {})
            self._telemetry.log("WARNING", "waiting out an outage", **fields)

    def _compute_detach_time(self, running: Sequence[Invocation]) -> float:
        """A cold start looks like a hang while records are isolated, so it gets whatever blocking time remains."""
        if not running:
            return -math.inf
        now, state = self._clock.now(), self._state
        if not all(hang.is_hanging for hang in running) or state.count_hangs(now) > self._max_hang_count:
            return math.inf
        if not self._policy.always_detaches and len({result.task.key for result in self._results}) == 1:
            return self._invoker.detach_at
        waited_at = max(invocation.started_at for invocation in running) + state.max_blocking_seconds
        return min(waited_at, self._prober.get_blocking_deadline(now), self._invoker.detach_at)

    def _detach_all(self) -> None:
        for lane in self._lanes:
            if lane.invocation:
                self._detach(lane, lane.invocation, STILL_RUNNING_CAUSE)
        self._report_failures()

    def _detach(self, lane: Lane, invocation: Invocation, cause: Cause) -> None:
        advice = self._invoker.detach(invocation, [result.task.key for result in lane.event])
        self._recorder.record_unknown(lane, cause._replace(message=advice or cause.message))

    def _report_failures(self) -> None:
        """Immediately, so that an outage shows in the metrics while the relay waits."""
        if self._policy.is_live and self._recorder.failure_count:
            self._telemetry.emit_counts({Metric.FAILED: self._recorder.failure_count})
        self._recorder.failure_count = 0
