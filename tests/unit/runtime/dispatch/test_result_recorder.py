"""Applying the result of one invocation to its records and its lane."""

from concurrent.futures import Future

import pytest

from resilient_stream_runtime.dispatch.invoker import Invocation
from resilient_stream_runtime.dispatch.lanes import Lane
from resilient_stream_runtime.dispatch.response_parser import ALL_APPLIED, BatchFailure, RecordResults
from resilient_stream_runtime.dispatch.result_recorder import RETRY_BACKOFF, ResultRecorder
from resilient_stream_runtime.dispatch.task import DeliveryResult, DeliveryStatus
from resilient_stream_runtime.model.errors import Cause, CauseKind
from tests.support.scenarios import ERROR_CAUSE, POISON_CAUSE

from .harness import DispatcherHarness, build_tasks

TIMEOUT_CAUSE = Cause(CauseKind.TIMEOUT, "HandlerTimeout")
TRANSIENT_CAUSE = Cause(CauseKind.TRANSIENT, "RetryLater")


class RecorderHarness(DispatcherHarness):
    """One lane, with a task for each of `keys`."""

    def __init__(self, keys, *, is_live=True):
        super().__init__()
        self.recorder = ResultRecorder(self.state, self.clock, is_live)
        self.results = list(map(DeliveryResult, build_tasks(keys)))
        self.lane = Lane(self.results)

    def record_response(self, response, *, seconds=0, size=100):
        """Take an event from the lane, and record `response` for it. A retry lane replaces the lane."""
        self.lane.event = self.lane.take_event(size)
        invocation = Invocation(Future(), len(self.lane.event), self.clock.now() - seconds)
        self.lane = self.recorder.record(self.lane, invocation, response) or self.lane

    def list_statuses(self):
        return [result.status.name for result in self.results]


def build_record_results(failed=None, untried=()):
    return RecordResults(failed or {}, frozenset(untried))


def test_the_failures_of_detached_events_accumulate():
    harness = RecorderHarness("abc")
    for size in (2, 1):
        harness.lane.event = harness.lane.take_event(size)
        harness.recorder.record_unknown(harness.lane, TIMEOUT_CAUSE)
    assert harness.recorder.failure_count == 3
    assert [result.cause.kind for result in harness.results] == ["unexplained", "unexplained", "timeout"]


@pytest.mark.parametrize(
    ("cause", "seconds", "has_usual_duration", "expected_size", "expected_suspect_count"),
    [
        (TIMEOUT_CAUSE, 60, False, 3, 0),
        (TIMEOUT_CAUSE, 60, True, 5, 0),
        (TIMEOUT_CAUSE, 0, True, 3, 0),
        (ERROR_CAUSE, 0, True, 5, 5),
        (ERROR_CAUSE, 60, False, 5, 0),
    ],
)
def test_an_event_is_halved_if_its_size_may_explain_a_timeout_and_bisected_after_a_fast_error(
    cause, seconds, has_usual_duration, expected_size, expected_suspect_count
):
    harness = RecorderHarness("abcde")
    if has_usual_duration:
        harness.state.hangs.record_success(1, 0.01)
    harness.record_response(BatchFailure(0, 5, cause), seconds=seconds)
    assert (harness.lane.max_event_size, harness.lane.suspect_count) == (expected_size, expected_suspect_count)


@pytest.mark.parametrize(("timed_out_index", "expected_status"), [(0, "FAILED"), (1, "UNKNOWN")])
def test_a_timeout_is_final_if_the_first_record_has_timed_out_before(timed_out_index, expected_status):
    harness = RecorderHarness("ab")
    harness.results[timed_out_index].has_timed_out = True
    harness.record_response(BatchFailure(0, 2, TIMEOUT_CAUSE))
    assert harness.list_statuses() == [expected_status] * 2


def test_a_checkpoint_applies_the_earlier_records_and_suspects_only_its_own():
    harness = RecorderHarness("abcd")
    harness.record_response(BatchFailure(1, 1, ERROR_CAUSE, reported_indexes={1, 3}))
    assert harness.list_statuses() == ["APPLIED", "UNKNOWN", "UNKNOWN", "UNKNOWN"]
    assert [result.cause and result.cause.kind for result in harness.results] == [None, "unexplained", None, None]
    assert [result.is_known_to_fail for result in harness.results] == [False, True, False, True]
    assert (list(harness.lane.queue), harness.lane.suspect_count) == (harness.results[1:], 1)


def test_a_success_reduces_the_suspects_and_resets_the_count_of_failed_events():
    harness = RecorderHarness("abcd")
    for _ in range(2):
        harness.record_response(BatchFailure(0, 4, ERROR_CAUSE))
    assert harness.recorder.consecutive_failed_events == 2

    harness.record_response(ALL_APPLIED, size=3)
    assert (harness.recorder.consecutive_failed_events, harness.lane.suspect_count) == (0, 1)
    assert not harness.state.congestion.is_congested(harness.clock.now())

    harness.record_response(ALL_APPLIED)
    assert harness.lane.suspect_count == 0
    assert harness.state.congestion.is_congested(harness.clock.now())


@pytest.mark.parametrize(
    ("keys", "untried", "expected_statuses"),
    [
        ("aab", {0, 2}, ["UNKNOWN"] * 3),
        ("aab", {0}, ["UNTRIED", "UNTRIED", "APPLIED"]),
        ("aab", {1, 2}, ["APPLIED", "UNTRIED", "UNTRIED"]),
    ],
)
def test_an_event_counts_as_a_timeout_only_if_no_key_has_made_progress(keys, untried, expected_statuses):
    harness = RecorderHarness(keys)
    harness.record_response(build_record_results(untried=untried))
    assert harness.list_statuses() == expected_statuses


@pytest.mark.parametrize(
    ("cause", "expected_count"), [(POISON_CAUSE, 1), (TIMEOUT_CAUSE, 1), (ERROR_CAUSE, 2), (TRANSIENT_CAUSE, 4)]
)
def test_the_kind_of_a_cause_determines_the_number_of_attempts(cause, expected_count):
    harness = RecorderHarness("a")
    while harness.lane.queue and harness.recorder.failure_count < 10:
        harness.record_response(build_record_results({0: cause}))
    assert (harness.list_statuses(), harness.recorder.failure_count) == (["FAILED"], expected_count)


def test_the_retry_delay_grows_with_the_time_since_the_first_failure():
    harness = RecorderHarness("a")
    for failing_seconds in (0, 20):
        harness.clock.advance(failing_seconds)
        harness.record_response(build_record_results({0: TRANSIENT_CAUSE}))
        assert harness.lane.is_retry
        assert harness.lane.ready_at == harness.clock.now() + RETRY_BACKOFF.compute_delay(failing_seconds)


@pytest.mark.parametrize(("is_live", "attempt_count", "expected_size"), [(True, 1, 2), (True, 2, 1), (False, 1, 1)])
def test_records_that_only_fail_together_are_retried_one_by_one(is_live, attempt_count, expected_size):
    harness = RecorderHarness("ab", is_live=is_live)
    for _ in range(attempt_count):
        harness.record_response(build_record_results({0: ERROR_CAUSE, 1: ERROR_CAUSE}))
    assert harness.lane.max_event_size == expected_size
    assert [result.status for result in harness.lane.queue] == [DeliveryStatus.UNTRIED] * 2


@pytest.mark.parametrize(("elapsed_seconds", "expected_status"), [(0.5, "UNTRIED"), (1, "FAILED")])
def test_the_records_of_a_burst_are_retried_until_a_quota_would_have_refilled(elapsed_seconds, expected_status):
    harness = RecorderHarness("abcd")
    failures = build_record_results(dict.fromkeys(range(3), ERROR_CAUSE))
    harness.record_response(failures)
    harness.clock.advance(elapsed_seconds)
    harness.record_response(failures, size=3)
    assert harness.list_statuses()[0] == expected_status
