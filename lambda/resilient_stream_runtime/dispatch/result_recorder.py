"""Applies the result of one invocation: to its records, to its lane, and to what is known of the function."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from ..clock import Backoff, Clock
from ..model.errors import Cause, CauseKind
from .invoker import FunctionState, Invocation
from .lanes import Lane
from .response_parser import BatchFailure, RecordResults
from .task import DeliveryResult, DeliveryStatus, list_pending

RETRY_BACKOFF = Backoff(0.05, 10)

_MAX_ATTEMPTS = 2
_MAX_TRANSIENT_ATTEMPTS = 4
# Under congestion a failure is final only after this long with no success. Most quotas refill every second.
QUOTA_REFILL_SECONDS = 2
_QUOTA_WINDOW_SECONDS = 1
_BURST_FAILURE_COUNT = 3
# The records that an event had written before it failed as a whole are sent again, so such failures must be rare.
_EVENT_FAILURE_PAUSE_SECONDS = 0.5

_NO_PROGRESS = Cause(CauseKind.TIMEOUT, "HandlerTimeout", "the function had no time for any record")


@dataclass
class ResultRecorder:
    """For one batch. In replay, failures are expected, so an open circuit breaker does not excuse them."""

    _state: FunctionState
    _clock: Clock
    _is_live: bool
    failure_count: int = 0
    """The failed attempts that the caller has not yet reported."""
    consecutive_failed_events: int = 0
    has_untried_keys: bool = False
    _failed_record_count: int = 0
    _presumed_bad: list[DeliveryResult] = field(default_factory=list)
    """The records whose failure was final with no sign of congestion, and the later changes of their keys."""

    def record(self, lane: Lane, invocation: Invocation, response: RecordResults | BatchFailure) -> Lane | None:
        """Requeue the pending records of the event. Return a lane for the keys that failed and may be retried."""
        event, now = lane.event, self._clock.now()
        if isinstance(response, RecordResults) and _has_no_progress(event, response):
            response = BatchFailure(0, len(event), _NO_PROGRESS)
        if isinstance(response, RecordResults) and not response.failed:
            applied = self._record_each(event, response, invocation) if response.untried else self._apply(event, now)
            self._state.hangs.record_success(len(applied), now - invocation.started_at)
            self._state.congestion.record_success(len(event), now)
            # A handler can name any record when its bulk request fails, so that record's success proves nothing.
            if 0 < lane.suspect_count <= len(applied) and not event[0].is_known_to_fail:
                self._state.congestion.record_congestion(now)
            lane.suspect_count = max(0, lane.suspect_count - len(applied))
            lane.requeue(list_pending(event) if response.untried else ())
            return None

        is_slow = self._state.hangs.is_slow(len(event), now - invocation.started_at)
        if is_slow:
            self._state.hangs.isolate(now)
        lane.suspect_count = 0
        if isinstance(response, BatchFailure) and len(event) > 1:
            lane.requeue(event[response.start_index :])
            self._record_event_failure(lane, invocation, response, is_slow=is_slow)
            return None
        if isinstance(response, BatchFailure):
            response = RecordResults({0: response.cause}, frozenset())
        has_applied = bool(self._record_each(event, response, invocation))
        lane.requeue(list_pending(event))
        failed = [event[index] for index in response.failed if event[index].cause is response.failed[index]]
        return self._settle_failures(lane, failed, is_attributable=has_applied or len(event) == 1, is_slow=is_slow)

    def reopen_failures(self) -> Lane | None:
        """Return a lane for the records that were taken for bad ones, once congestion could explain their failures."""
        if not self._presumed_bad or not self._state.congestion.is_congested(self._clock.now()):
            return None
        results, self._presumed_bad = self._presumed_bad, []
        for result in results:
            if result.status is DeliveryStatus.FAILED:
                result.status, result.is_reopened = DeliveryStatus.UNTRIED, True
        return Lane(results, is_retry=True)

    def record_hang(self, event: Sequence[DeliveryResult], invocation: Invocation, cause: Cause) -> None:
        self._state.hangs.isolate(self._clock.now())
        self._state.breaker.record_failure(event[0].task.key, cause, invocation.started_at, self._clock.now())

    def record_unknown(self, lane: Lane, cause: Cause) -> None:
        """The invocation of `lane` may still be running, so its keys are finished for this batch."""
        self.failure_count += len(lane.event)
        for result in lane.event:
            result.status = DeliveryStatus.FAILED
            result.cause = cause if len(lane.event) == 1 else cause._replace(kind=CauseKind.UNEXPLAINED)
        lane.extract({result.task.key for result in lane.event})

    def _apply(self, results: Sequence[DeliveryResult], now: float) -> Sequence[DeliveryResult]:
        applied, has_failed_before = DeliveryStatus.APPLIED, False
        for result in results:
            has_failed_before = has_failed_before or result.failure_count > 0
            result.status, result.cause = applied, None
        if results:
            self.consecutive_failed_events = 0
            self._state.breaker.record_success(now, has_failed_before=has_failed_before)
        if has_failed_before:
            self._state.congestion.record_congestion(now)
        return results

    def _record_each(
        self, event: Sequence[DeliveryResult], response: RecordResults, invocation: Invocation
    ) -> list[DeliveryResult]:
        """Return the records that were applied."""
        now, breaker = self._clock.now(), self._state.breaker
        applied: list[DeliveryResult] = []
        blocked_keys: set[str] = set()
        for index, result in enumerate(event):
            # A handler may have continued past a failure. The later changes of that key must be redelivered.
            if result.task.key in blocked_keys or index in response.untried:
                result.status, result.cause = DeliveryStatus.UNTRIED, None
                blocked_keys.add(result.task.key)
            elif cause := response.failed.get(index):
                # A second failure says nothing new about the sink.
                if cause.kind != CauseKind.POISON and (not result.failure_count or breaker.is_open):
                    breaker.record_failure(result.task.key, cause, invocation.started_at, now)
                result.status, result.cause, result.is_known_to_fail = DeliveryStatus.UNTRIED, cause, True
                self._failed_record_count += not result.failure_count and cause.may_be_outage
                result.first_failed_at = result.first_failed_at or now
                result.retry_at = now + cause.retry_after_seconds if cause.retry_after_seconds else 0
                result.failure_count += 1
                self.failure_count += 1
                blocked_keys.add(result.task.key)
            else:
                applied += self._apply([result], now)
        return applied

    def _record_event_failure(
        self, lane: Lane, invocation: Invocation, failure: BatchFailure, *, is_slow: bool
    ) -> None:
        now, congestion = self._clock.now(), self._state.congestion
        self._apply(lane.event[: failure.start_index], now)
        self.consecutive_failed_events += 1
        pending = lane.event[failure.start_index :]
        suspects = pending[: failure.suspect_count]
        is_timeout = failure.cause.kind == CauseKind.TIMEOUT
        has_timed_out_before = is_timeout and suspects[0].has_timed_out
        for result in pending:
            result.status = DeliveryStatus.UNKNOWN
        for result in suspects:
            result.cause = failure.cause._replace(kind=CauseKind.UNEXPLAINED)
            result.has_timed_out = is_timeout
        for index in failure.reported_indexes:
            lane.event[index].is_known_to_fail = True
        lane.suspect_count = 0 if is_slow or is_timeout else len(suspects)

        if is_timeout and (not is_slow or self._state.hangs.estimate_seconds(1) is None):  # Its size may be the cause.
            congestion.record_timeout(len(lane.event))
            lane.max_event_size = math.ceil(len(lane.event) / 2)
        if has_timed_out_before:  # Each further step of a bisection would cost another timeout.
            self.record_unknown(lane, failure.cause)
        elif congestion.is_congested(now) and not failure.start_index:
            congestion.shrink_events(len(lane.event))
            congestion.pause(now + self._clock.apply_jitter(_EVENT_FAILURE_PAUSE_SECONDS))

    def _settle_failures(
        self, lane: Lane, failed: Sequence[DeliveryResult], *, is_attributable: bool, is_slow: bool
    ) -> Lane | None:
        """A handler can report a whole bulk request as failed. That is not attributable to any one of its records."""
        now, congestion = self._clock.now(), self._state.congestion
        retried, presumed_bad_keys = [], set()
        for result in failed:
            result.is_attributed |= is_attributable
            if self._is_final(result, now, is_slow=is_slow):
                result.status = DeliveryStatus.FAILED
                if _may_be_reopened(result) and not (is_slow or congestion.is_congested(now)):
                    presumed_bad_keys.add(result.task.key)
                congestion.record_bad_record(now)
            else:
                retried.append(result)
        retried_keys = {result.task.key for result in retried}
        extracted = lane.extract({result.task.key for result in failed})
        self._presumed_bad += [result for result in extracted if result.task.key in presumed_bad_keys]
        if not retried:
            return None
        # Shards compete for a quota. With a growing delay, the one that has waited longest would keep losing.
        failing_seconds = 0 if congestion.is_congested(now) else now - retried[0].first_failed_at
        delay_seconds = self._clock.apply_jitter(RETRY_BACKOFF.compute_delay(failing_seconds))
        if congestion.is_congested(now):
            congestion.pause(now + delay_seconds)
            if len(lane.event) >= congestion.event_size:
                congestion.shrink_events(len(lane.event))
        elif retried[0].failure_count > 1 and self._may_be_quota(retried[0], now):
            delay_seconds = max(delay_seconds, retried[0].first_failed_at + _QUOTA_WINDOW_SECONDS - now)
        pending = [result for result in extracted if result.task.key in retried_keys]
        retry_lane = Lane(pending, is_retry=True, ready_at=now + delay_seconds)
        retry_lane.not_before = max(result.retry_at for result in retried)
        if not is_attributable and (retried[0].failure_count > 1 or not self._is_live):
            retry_lane.max_event_size = 1
        return retry_lane

    def _is_final(self, result: DeliveryResult, now: float, *, is_slow: bool) -> bool:
        state, kind = self._state, result.cause and result.cause.kind
        blocking_deadline = state.breaker.get_incident_start(now) + state.max_blocking_seconds
        if result.retry_at > min(blocking_deadline, now + RETRY_BACKOFF.max_seconds):
            return True
        if kind == CauseKind.POISON or not result.is_attributed:
            return kind == CauseKind.POISON
        if is_slow or kind == CauseKind.TIMEOUT:
            return True
        idle_seconds = now - state.breaker.last_success_at
        if self._is_live and state.breaker.is_open:
            return False
        if not self._is_live and idle_seconds > QUOTA_REFILL_SECONDS:
            return True  # A second attempt serves to detect congestion, which needs some success.
        if state.congestion.is_congested(now):
            failing_seconds = now - result.first_failed_at
            return (
                min(idle_seconds, failing_seconds) > QUOTA_REFILL_SECONDS or failing_seconds > 5 * QUOTA_REFILL_SECONDS
            )
        if self._is_live and self.has_untried_keys and state.breaker.last_success_at < result.first_failed_at:
            return False  # The other keys will show whether the sink is up.
        max_attempts = _MAX_TRANSIENT_ATTEMPTS if kind == CauseKind.TRANSIENT else _MAX_ATTEMPTS
        return result.failure_count >= max_attempts and not self._may_be_quota(result, now)

    def _may_be_quota(self, result: DeliveryResult, now: float) -> bool:
        """When several live records fail together, none is parked until a quota would have refilled."""
        is_burst = self._is_live and self._failed_record_count >= _BURST_FAILURE_COUNT
        is_recent = now - result.first_failed_at < _QUOTA_WINDOW_SECONDS
        return is_burst and is_recent and not self._state.congestion.expects_bad_records(now)


def _may_be_reopened(result: DeliveryResult) -> bool:
    may_be_rejection = result.cause is not None and result.cause.kind in (CauseKind.ERROR, CauseKind.TRANSIENT)
    return may_be_rejection and not (result.is_reopened or result.retry_at)


def _has_no_progress(event: Sequence[DeliveryResult], response: RecordResults) -> bool:
    """Return True if the first record of every key is untried. Resending the same event would loop forever."""
    if 0 not in response.untried:
        return False
    first_indexes = {result.task.key: index for index, result in reversed(list(enumerate(event)))}
    return all(index in response.untried for index in first_indexes.values())
