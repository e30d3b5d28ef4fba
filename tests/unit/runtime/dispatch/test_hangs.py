"""Invocations that run much longer than usual: when they are detected, and what continues beside them."""

from itertools import pairwise

import pytest

from resilient_stream_runtime.dispatch import dispatch_loop
from resilient_stream_runtime.dispatch.hang_detector import HangDetector
from resilient_stream_runtime.dispatch.task import StopReason
from tests.support.scenarios import generate_item_ids

from ..fake_function import STYLES
from .harness import FAILURE_CONCURRENCY, DispatcherHarness, build_tasks, get_failures, list_pending_keys

STILL_RUNNING = ("timeout", "StillRunning")
TIMED_OUT = ("timeout", "HandlerTimeout")


def create_warm_harness(style="record", **options):
    harness = DispatcherHarness(style, **options)
    harness.learn_usual_duration()
    return harness


def create_isolating_harness(style="record", **options):
    """The invocation of "x" has hung since 100 seconds, and the clock is at 110."""
    harness = create_warm_harness(style, **options)
    harness.function.inject_hang("x")
    harness.dispatch_live("x")
    harness.function.calls.clear()
    return harness


@pytest.mark.parametrize(
    ("max_blocking_seconds", "usual_seconds", "threshold_seconds"),
    [(10, 0.01, 10), (3, 0.01, 3), (10, 2, 10), (10, 5, 20)],
)
def test_a_hang_has_run_for_the_blocking_time_and_for_four_times_the_usual_duration(
    max_blocking_seconds, usual_seconds, threshold_seconds
):
    harness = DispatcherHarness(max_blocking_seconds=max_blocking_seconds)
    harness.function.inject_fault(["warm-up"], seconds=usual_seconds - 0.01)
    harness.learn_usual_duration()
    harness.function.inject_hang()
    batch = harness.dispatch_live("a")
    assert (harness.clock.elapsed_seconds, get_failures(batch)) == (100 + threshold_seconds, {"a": STILL_RUNNING})


@pytest.mark.parametrize("style", STYLES)
def test_other_keys_continue_beside_a_hang_and_its_own_key_waits_for_its_timeout(style):
    harness = create_warm_harness(style, batch_size=1)
    harness.function.inject_hang("a")
    batch = harness.dispatch_live("abac")

    assert harness.function.build_timeline() == [(100, "a"), (110, "b"), (110, "c")]
    assert (get_failures(batch), list_pending_keys(batch)) == ({"a": STILL_RUNNING}, ["a", "a"])
    assert (batch.stop_reason, harness.clock.elapsed_seconds) == (StopReason.FINISHED, 110.01)
    assert harness.get_running_until() == {"a": 100 + 60 + 20}
    assert harness.log.list_metric_values("Failed") == [1]


def test_the_hang_of_an_event_with_several_records_is_attributed_to_none():
    harness = create_warm_harness(batch_size=2)
    harness.function.inject_hang("b")
    batch = harness.dispatch_live("abc")
    assert get_failures(batch) == dict.fromkeys("ab", ("unexplained", "StillRunning"))
    assert batch.results[0].cause.message == "the invocation ran much longer than usual"
    assert (harness.get_running_until(), harness.log.list_metric_values("Failed")) == ({"a": 180, "b": 180}, [2])


def test_a_hang_that_ends_before_the_remainder_of_the_batch_counts_and_its_key_continues():
    harness = create_warm_harness(batch_size=1)
    harness.function.inject_fault("a", seconds=10.49, count=1)
    harness.function.inject_fault("b", seconds=0.89)
    batch = harness.dispatch_live("aab")
    assert harness.function.build_timeline() == [(100, "a"), (110, "b"), (110.5, "a")]
    assert (list_pending_keys(batch), harness.get_running_until()) == ([], {})


@pytest.mark.parametrize("style", STYLES)
def test_a_bad_record_beside_a_hang_does_not_make_the_batch_wait_for_the_timeout(style):
    harness = create_warm_harness(style)
    harness.function.inject_hang("a")
    harness.function.inject_fault("b", error=KeyError)
    batch = harness.dispatch_live("ab", concurrency=2)
    assert (list(get_failures(batch)), list(harness.get_running_until())) == (["a", "b"], ["a"])
    assert harness.clock.elapsed_seconds < 113


@pytest.mark.parametrize("style", STYLES)
def test_a_process_with_no_success_waits_for_the_timeout(style):
    harness = DispatcherHarness(style, batch_size=1)
    harness.function.inject_hang("a")
    batch = harness.dispatch_live("ab")
    assert harness.function.build_timeline() == [(0, "a"), (60.01, "b")]
    assert (get_failures(batch), harness.get_running_until()) == ({"a": TIMED_OUT}, {})


def test_after_the_timeout_of_a_first_event_its_records_are_sent_individually_and_the_hang_is_detached():
    harness = DispatcherHarness("raising")
    harness.function.inject_hang("b")
    batch = harness.dispatch_live("abcd")
    assert harness.function.build_timeline() == [(0, "abcd"), *((60.01, item_id) for item_id in "abcd")]
    assert (get_failures(batch), harness.clock.elapsed_seconds) == ({"b": STILL_RUNNING}, 70.01)


@pytest.mark.parametrize(
    ("item_ids", "cause_type", "ended_at"), [("aa", "HandlerTimeout", 160.01), ("ab", "StillRunning", 110)]
)
def test_replay_waits_for_a_hang_only_if_the_batch_has_no_other_key(item_ids, cause_type, ended_at):
    harness = create_warm_harness()
    harness.function.inject_hang("a")
    batch = harness.dispatch_replay(item_ids, deadline_seconds=30)
    assert batch.results[0].cause[:2] == ("unexplained", cause_type)
    assert harness.clock.elapsed_seconds == ended_at


def test_every_running_invocation_is_detached_at_the_callers_limit_even_with_no_usual_duration():
    harness = DispatcherHarness()
    harness.function.inject_hang()
    dispatcher = harness.create_dispatcher()
    dispatcher.invoker.detach_at = harness.clock.now() + 42
    batch = dispatcher.dispatch(build_tasks("a"))
    assert (get_failures(batch), harness.clock.elapsed_seconds) == ({"a": STILL_RUNNING}, 42)


def test_three_hangs_in_a_row_open_the_breaker():
    harness = create_isolating_harness()
    harness.function.inject_hang()
    for item_id, is_open in (("a", False), ("b", True)):
        harness.dispatch_live(item_id)
        assert harness.state.breaker.is_open == is_open
    assert harness.state.breaker.last_cause[:2] == STILL_RUNNING


def test_after_a_hang_records_are_sent_individually_and_concurrently():
    harness = create_isolating_harness()
    assert list_pending_keys(harness.dispatch_live("abcde")) == []
    assert sorted(harness.function.list_events()) == list("abcde")
    assert harness.function.compute_peak_concurrency() == FAILURE_CONCURRENCY


@pytest.mark.parametrize(("age_seconds", "detached_at"), [(0, 120), (6, 114), (60, 111.01)])
def test_in_isolation_other_keys_wait_a_tenth_of_the_blocking_time_and_the_hang_gets_what_remains(
    age_seconds, detached_at
):
    harness = create_isolating_harness()
    harness.function.inject_hang("a")
    batch = harness.dispatch_live("ab", age_seconds=age_seconds, failure_concurrency=1)
    assert harness.function.build_timeline() == [(110, "a"), (111, "b")]
    assert (get_failures(batch), harness.clock.elapsed_seconds) == ({"a": STILL_RUNNING}, detached_at)


def test_in_isolation_a_cold_start_is_not_detached():
    harness = create_isolating_harness()
    harness.function.inject_fault("a", seconds=4)
    assert (list_pending_keys(harness.dispatch_live("ab")), harness.get_running_until()) == ([], {})


def test_records_that_another_process_has_seen_hang_need_no_usual_duration():
    harness = DispatcherHarness(batch_size=1)
    harness.state.hangs.expects_hangs = True
    harness.function.inject_hang("a")
    assert get_failures(harness.dispatch_replay("ab")) == {"a": STILL_RUNNING}
    assert harness.function.build_timeline() == [(0, "a"), (10, "b")]


@pytest.mark.parametrize(("idle_seconds", "expected_events"), [(299, ["a", "b"]), (300, ["ab"])])
def test_isolation_ends_five_minutes_after_the_last_slow_failure(idle_seconds, expected_events):
    harness = create_isolating_harness()
    harness.clock.advance(idle_seconds)
    harness.dispatch_live("ab")
    assert harness.function.list_events() == expected_events


@pytest.mark.parametrize(("failure_seconds", "is_slow"), [(0.98, False), (1, True)])
def test_a_slow_failure_is_not_retried_and_starts_isolation(failure_seconds, is_slow):
    harness = create_warm_harness()
    harness.function.inject_fault("a", error=KeyError, seconds=failure_seconds)
    assert get_failures(harness.dispatch_live("a")) == {"a": ("error", "KeyError")}
    harness.dispatch_live("bc")
    assert harness.function.list_events() == (["a", "b", "c"] if is_slow else ["a", "a", "bc"])


def test_an_event_that_fails_slowly_is_not_bisected():
    harness = create_warm_harness("raising")
    harness.function.inject_fault("c", error=KeyError, seconds=2)
    assert list_pending_keys(harness.dispatch_live("abcd")) == ["c"]
    assert harness.function.build_timeline() == [(100, "abcd"), *((102.01, item_id) for item_id in "abcd")]


@pytest.mark.parametrize(("is_live", "expected_size"), [(True, 3), (False, 1)])
def test_live_events_in_isolation_are_large_enough_to_send_the_batch_in_half_the_blocking_time(is_live, expected_size):
    harness = DispatcherHarness()
    harness.function.inject_fault(seconds=0.99)
    harness.learn_usual_duration()
    harness.state.hangs.isolate(harness.clock.now())
    # Each of the slots has 15 records, and time for five invocations of a second.
    dispatch = harness.dispatch_live if is_live else harness.dispatch_replay
    dispatch(generate_item_ids("p", 15 * FAILURE_CONCURRENCY), deadline_seconds=0.5)
    assert harness.function.list_event_sizes() == [expected_size] * FAILURE_CONCURRENCY


def test_events_in_isolation_grow_by_one_record_for_every_200_successes_since_the_last_slow_failure():
    hangs, sizes = HangDetector(10), []
    for record_count in (199, 1, 199, 1):
        hangs.record_success(record_count, 0.001)
        sizes.append(hangs.compute_isolation_size(0))
    hangs.isolate(now=0)
    hangs.record_success(199, 0.001)
    assert (sizes, hangs.compute_isolation_size(0)) == ([1, 2, 2, 3], 1)


@pytest.mark.parametrize(("record_count", "expected_seconds"), [(1, 3), (2, 6), (16, 32), (63, 63), (64, 64)])
def test_the_usual_duration_is_scaled_from_the_nearest_event_size(record_count, expected_seconds):
    hangs = HangDetector(10)
    hangs.record_success(1, 3)
    hangs.record_success(40, 40)
    assert hangs.estimate_seconds(record_count) == expected_seconds


def test_the_usual_duration_rises_at_once_and_falls_by_a_tenth_with_each_success():
    hangs, estimates = HangDetector(10), []
    for seconds in (1, 10, 1, 1):
        hangs.record_success(1, seconds)
        estimates.append(hangs.estimate_seconds(1))
    assert estimates == pytest.approx([1, 10, 9, 8.1])


@pytest.mark.parametrize(("late_error", "expected_threshold"), [(None, 40), (KeyError, 10)])
def test_a_late_response_changes_no_result_but_a_late_success_raises_the_usual_duration(late_error, expected_threshold):
    harness = create_warm_harness()
    harness.function.inject_fault("a", seconds=15, error=late_error)
    first_batch = harness.dispatch_live("a")
    harness.clock.advance(90)
    harness.function.inject_hang("b")

    harness.dispatch_live("b")

    assert get_failures(first_batch) == {"a": STILL_RUNNING}
    assert harness.state.breaker.last_success_at < harness.clock.now() - 200
    # The process may have been frozen, so only the 10 seconds until the invocation was detached count.
    assert harness.clock.elapsed_seconds == 200 + expected_threshold


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize(("duration_seconds", "max_detached_count"), [(15, 10), (50, 50)])
def test_a_sink_that_suddenly_becomes_slow_is_awaited_again_after_its_first_responses(
    style, duration_seconds, max_detached_count
):
    harness = create_warm_harness(style)
    harness.function.inject_fault(seconds=duration_seconds)
    item_ids = generate_item_ids("p", max_detached_count + 15)
    detached_ids = [item_id for item_id in item_ids if get_failures(harness.dispatch_live([item_id]))]
    assert 0 < len(detached_ids) <= max_detached_count
    assert not set(detached_ids) & set(item_ids[-10:])
    assert sorted(harness.function.applied_ids) == sorted(item_ids)


def test_at_the_cap_on_detached_invocations_a_hang_is_awaited_until_one_of_them_ends(monkeypatch):
    monkeypatch.setattr(dispatch_loop, "_MAX_HANGING_INVOCATIONS", 2)
    harness = create_isolating_harness()
    harness.function.inject_hang("ab")
    harness.dispatch_live("a")
    assert list_pending_keys(harness.dispatch_live("H")) == []
    assert harness.clock.elapsed_seconds == 120.01

    batch = harness.dispatch_live("b")

    assert get_failures(batch) == {"b": STILL_RUNNING}
    assert 160.01 <= harness.clock.elapsed_seconds <= 165.01


@pytest.mark.parametrize(("is_live", "cap", "is_at_cap"), [(True, 2, True), (True, 3, False), (False, 4, True)])
def test_at_the_cap_which_is_half_as_high_in_replay_nothing_starts_beside_a_hang(monkeypatch, is_live, cap, is_at_cap):
    monkeypatch.setattr(dispatch_loop, "_MAX_HANGING_INVOCATIONS", cap)
    harness = create_isolating_harness()
    harness.function.inject_hang("a")
    dispatch = harness.dispatch_live if is_live else harness.dispatch_replay
    dispatch("ab", failure_concurrency=1)
    assert harness.function.list_events() == ["a", "b"]
    # The end of the first hang, at 160.01 seconds, is noticed within five.
    assert harness.function.list_start_times()[1] == pytest.approx(162.5 if is_at_cap else 111, abs=2.5)


def test_a_detached_invocation_that_never_responds_counts_until_its_timeout_and_a_cold_start():
    harness = create_warm_harness()
    harness.function.invoke_hook = lambda call: harness.clock.sleep(3600)
    harness.dispatch_live("a")
    now = harness.clock.now()
    assert [harness.state.count_hangs(now + seconds) for seconds in (69.9, 70)] == [1, 0]


def test_with_a_reserved_concurrency_of_one_other_keys_wait_for_the_hang_and_none_fails():
    harness = create_warm_harness(batch_size=1)
    harness.function.reserved_concurrency = 1
    harness.function.inject_hang("a")
    batch = harness.dispatch_live("abc")
    assert (get_failures(batch), sorted(harness.function.applied_ids)) == ({"a": TIMED_OUT}, ["b", "c"])
    assert (batch.stop_reason, harness.clock.elapsed_seconds) == (StopReason.FINISHED, 160.03)
    assert len(harness.function.calls) < 50


def test_probes_that_hang_are_spaced_out_so_that_the_cap_never_stops_them(monkeypatch):
    monkeypatch.setattr(dispatch_loop, "_MAX_HANGING_INVOCATIONS", 8)
    harness = create_isolating_harness()
    item_ids = [f"item{index}" for index in range(200)]
    harness.function.inject_hang(item_ids)
    batch_seconds = []
    for item_id in item_ids:
        started_at = harness.clock.now()
        harness.dispatch_live([item_id], age_seconds=10)
        batch_seconds.append(harness.clock.now() - started_at)
        assert harness.state.count_hangs(harness.clock.now()) < 8
        harness.clock.sleep(1)

    assert max(batch_seconds) <= 10
    start_times = harness.function.list_start_times()
    assert (
        max(later - earlier for earlier, later in pairwise(start_times)) <= harness.state.timeout.get_seconds() / 4 + 2
    )


@pytest.mark.parametrize(("usual_seconds", "expected_size"), [(None, 1), (1, 4), (60, 20)])
def test_the_isolation_size_is_between_one_record_and_all_records_of_a_slot(usual_seconds, expected_size):
    detector = HangDetector(max_blocking_seconds=10)
    if usual_seconds:
        detector.record_success(1, usual_seconds)
    assert detector.compute_isolation_size(records_per_slot=20) == expected_size
