"""When to probe, with which record, and when to stop waiting."""

import math
from concurrent.futures import Future

import pytest

from resilient_stream_runtime.dispatch.invoker import Invocation
from resilient_stream_runtime.dispatch.lanes import Lane
from resilient_stream_runtime.dispatch.policy import DispatchPolicy
from resilient_stream_runtime.dispatch.probes import Prober, merge_around_probe
from resilient_stream_runtime.dispatch.response_parser import Rejection
from resilient_stream_runtime.dispatch.result_recorder import QUOTA_REFILL_SECONDS, RETRY_BACKOFF
from resilient_stream_runtime.dispatch.task import DeliveryResult, StopReason
from tests.support.scenarios import ERROR_CAUSE

from ..fake_function import FUNCTION_TIMEOUT
from .harness import DispatcherHarness, build_tasks

MAX_HANG_COUNT = 6
FAILED_AT, MAX_BLOCKING_SECONDS = 1000, 30
BLOCKING_DEADLINE = FAILED_AT + MAX_BLOCKING_SECONDS


@pytest.fixture
def harness():
    return DispatcherHarness(max_blocking_seconds=MAX_BLOCKING_SECONDS)


def create_prober(harness, **policy_fields):
    policy = DispatchPolicy({}, **{"is_live": True, "blocking_origin": 0} | policy_fields)
    return Prober(policy, harness.state, harness.clock, MAX_HANG_COUNT)


def open_breaker(harness):
    for key in "xyz":
        harness.state.breaker.record_failure(key, ERROR_CAUSE, FAILED_AT, FAILED_AT)


def add_hangs(harness, count):
    for _ in range(count):
        harness.state.add_hang(Invocation(Future(), 1, FAILED_AT))


def build_results(keys):
    return [DeliveryResult(task, index) for index, task in enumerate(build_tasks(keys))]


def join_keys(lane):
    return "".join(result.task.key for result in lane.queue)


def test_probes_start_with_the_newest_key_and_are_spread_over_the_batch(harness):
    prober = create_prober(harness)
    probes = [prober.extract_probe([Lane(build_results("abcdefghij"))], FAILED_AT) for _ in range(4)]
    assert list(map(join_keys, probes)) == ["j", "d", "h", "b"]


@pytest.mark.parametrize("is_retry", [False, True])
def test_a_probe_takes_every_task_of_a_least_failed_key_and_the_priority_of_its_lane(harness, is_retry):
    lane = Lane(results := build_results("abac"), is_retry=is_retry)
    results[1].failure_count = results[3].failure_count = 1
    probe = create_prober(harness).extract_probe([lane], FAILED_AT)
    assert (join_keys(probe), probe.is_retry, join_keys(lane)) == ("aa", is_retry, "bc")


def test_after_a_successful_probe_the_nearest_keys_go_first():
    results = build_results("abcdeb")
    probe = results.pop(3)
    assert join_keys(merge_around_probe([Lane(results)], probe)) == "cebba"


@pytest.mark.parametrize(
    ("hang_count", "expected_time"),
    [(MAX_HANG_COUNT // 2 - 1, 0), (MAX_HANG_COUNT // 2, FAILED_AT + 2 * FUNCTION_TIMEOUT / MAX_HANG_COUNT)],
)
def test_probes_are_delayed_from_half_the_limit_of_hangs(harness, hang_count, expected_time):
    open_breaker(harness)
    add_hangs(harness, hang_count)
    assert create_prober(harness).get_next_probe_time(FAILED_AT) == expected_time


def test_one_probe_is_allowed_from_the_blocking_deadline(harness):
    open_breaker(harness)
    prober, lanes = create_prober(harness), [Lane(build_results("ab"))]
    prober.extract_probe(lanes, BLOCKING_DEADLINE - 1)
    assert prober.find_stop_reason(BLOCKING_DEADLINE) is None
    prober.extract_probe(lanes, BLOCKING_DEADLINE)
    assert prober.find_stop_reason(BLOCKING_DEADLINE) is StopReason.BLOCKED_TOO_LONG


@pytest.mark.parametrize(("offset_seconds", "expected_reason"), [(-1, StopReason.BLOCKED_TOO_LONG), (0, None)])
def test_a_probe_past_the_blocking_deadline_must_not_be_delayed_by_hangs(harness, offset_seconds, expected_reason):
    harness.state.max_blocking_seconds = 1
    open_breaker(harness)
    add_hangs(harness, MAX_HANG_COUNT)
    probe_at = FAILED_AT + 2 * FUNCTION_TIMEOUT / MAX_HANG_COUNT
    assert create_prober(harness).find_stop_reason(probe_at + offset_seconds) is expected_reason


@pytest.mark.parametrize(
    ("is_live", "is_account_limit", "expected_reason"),
    [(True, True, StopReason.ACCOUNT_CONCURRENCY_EXCEEDED), (False, False, StopReason.OUTAGE), (True, False, None)],
)
def test_the_rejection_timeout_starts_with_the_first_rejection(harness, is_live, is_account_limit, expected_reason):
    prober = create_prober(harness, is_live=is_live)
    for now in (FAILED_AT, FAILED_AT + 1):
        prober.record_rejection(Rejection(ERROR_CAUSE, is_account_limit=is_account_limit), now)
    assert [prober.find_stop_reason(FAILED_AT + seconds) for seconds in (2.9, 3)] == [None, expected_reason]


def test_the_retry_deadline_stops_a_batch_only_after_an_attempt(harness):
    prober = create_prober(harness, retry_deadline=FAILED_AT, blocking_origin=math.inf)
    assert prober.find_stop_reason(FAILED_AT) is None
    prober.record_rejection(Rejection(ERROR_CAUSE), FAILED_AT - 1)
    assert [prober.find_stop_reason(now) for now in (FAILED_AT - 1, FAILED_AT)] == [None, StopReason.OUTAGE]


@pytest.mark.parametrize(("is_account_limit", "failing_seconds"), [(False, 20), (True, 0)])
def test_the_delay_after_a_rejection_grows_unless_it_is_for_the_account_limit(
    harness, is_account_limit, failing_seconds
):
    prober, now = create_prober(harness), FAILED_AT + 20
    prober.record_rejection(Rejection(ERROR_CAUSE, is_account_limit=is_account_limit), FAILED_AT)
    prober.back_off(now)
    assert prober.get_next_probe_time(now) == now + RETRY_BACKOFF.compute_delay(failing_seconds)


def test_under_congestion_probing_starts_once_a_quota_would_have_refilled(harness):
    harness.state.breaker.record_success(FAILED_AT, has_failed_before=True)
    harness.state.congestion.record_congestion(FAILED_AT)
    open_breaker(harness)
    prober, refilled_at = create_prober(harness), FAILED_AT + QUOTA_REFILL_SECONDS
    assert [prober.is_probing(now) for now in (refilled_at - 0.1, refilled_at)] == [False, True]


def test_each_rejection_counts_as_a_probe_in_the_choice_of_the_next_key(harness):
    prober = create_prober(harness)
    for _ in range(2):
        prober.record_rejection(Rejection(ERROR_CAUSE), FAILED_AT)
    assert join_keys(prober.extract_probe([Lane(build_results("abcdefghij"))], FAILED_AT)) == "h"


def test_the_next_probe_is_no_later_than_the_blocking_deadline(harness):
    harness.state.breaker.record_failure("x", ERROR_CAUSE, FAILED_AT, FAILED_AT)
    prober, now = create_prober(harness), BLOCKING_DEADLINE - 1
    prober.back_off(now)
    assert prober.get_next_probe_time(now) == BLOCKING_DEADLINE
