"""Events that run until the function's timeout without counting as hangs, so their size may be the cause."""

import pytest

from resilient_stream_runtime.dispatch.task import DeliveryTask
from tests.support.scenarios import build_record, generate_item_ids

from .harness import DispatcherHarness, get_failures, list_pending_keys


def create_slow_harness():
    """Each record takes a second, so an event of ten exceeds the timeout. No invocation counts as slow."""
    harness = DispatcherHarness("raising", batch_size=16, timeout=10, max_blocking_seconds=3600)
    harness.function.inject_fault(seconds=1)
    return harness


def test_an_event_that_times_out_is_halved_and_the_size_then_grows_again():
    harness = create_slow_harness()
    assert list_pending_keys(harness.dispatch_live(generate_item_ids("p", 16))) == []
    harness.function.clear_faults()
    harness.dispatch_live(generate_item_ids("q", 52))
    assert harness.function.list_event_sizes() == [16, 8, 8, 10, 12, 14, 16]


@pytest.mark.parametrize(("timeout_count", "expected_size"), [(1, 8), (2, 5)])
def test_only_a_second_timeout_of_a_size_that_has_succeeded_shrinks_later_events(timeout_count, expected_size):
    harness = DispatcherHarness("raising", batch_size=8, timeout=10, max_blocking_seconds=3600)
    harness.dispatch_live("abcdefgh")
    for _ in range(timeout_count):
        harness.function.inject_hang(count=1)
        assert list_pending_keys(harness.dispatch_live("abcdefgh")) == []
    harness.function.calls.clear()
    harness.dispatch_live("abcdefgh")
    assert harness.function.list_event_sizes()[0] == expected_size


def test_records_that_time_out_twice_fail_together_because_each_step_of_a_bisection_costs_a_timeout():
    harness = DispatcherHarness("raising", timeout=10, max_blocking_seconds=3600)
    harness.function.inject_hang("b")
    batch = harness.dispatch_live("abcde")
    assert harness.function.list_events() == ["abcde", "ab", "c", "d", "e"]
    assert get_failures(batch) == dict.fromkeys("ab", ("unexplained", "HandlerTimeout"))
    assert harness.get_running_until() == {}


def test_a_single_record_that_times_out_is_not_retried():
    harness = DispatcherHarness(timeout=10, max_blocking_seconds=3600)
    harness.function.inject_hang()
    assert get_failures(harness.dispatch_live("a")) == {"a": ("timeout", "HandlerTimeout")}
    assert harness.function.list_events() == ["a"]


def test_a_task_has_timed_out_if_its_follow_up_has():
    harness = DispatcherHarness("raising", batch_size=2, timeout=10, max_blocking_seconds=3600)
    harness.function.inject_hang("c")
    tasks = [
        DeliveryTask("a", build_record("a")),
        DeliveryTask("b", build_record("b"), follow_up=build_record("c")),
        DeliveryTask("d", build_record("d")),
    ]
    batch = harness.create_dispatcher(deadline_seconds=5).dispatch(tasks)
    assert [result.has_timed_out for result in batch.results] == [False, True, True]


def test_a_decorated_handler_that_stops_before_its_timeout_gets_the_remainder_in_the_next_event():
    harness = DispatcherHarness("record", timeout=10)
    harness.function.inject_fault(seconds=1)
    assert list_pending_keys(harness.dispatch_live("abcdefghijkl")) == []
    assert harness.function.list_events() == ["abcdefghijkl", "ijkl"]
