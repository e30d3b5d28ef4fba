"""Invoke requests that fail: a rejection, after which the handler has not run, and a lost response."""

import math
from itertools import pairwise

import pytest

from resilient_stream_runtime.dispatch.task import StopReason
from resilient_stream_runtime.model.errors import Cause
from resilient_stream_runtime.ports import AccountConcurrencyExceeded, FunctionThrottled, InvocationRejected

from ..fake_function import raise_on_invoke
from .harness import DispatcherHarness, get_failures, list_pending_keys


def create_rejecting_harness(error_type, *, until=math.inf, **options):
    harness = DispatcherHarness(**options)
    harness.function.invoke_hook = raise_on_invoke(error_type("its reason"), lambda call: call.started_at < until)
    return harness


@pytest.mark.parametrize("error_type", [FunctionThrottled, InvocationRejected])
def test_a_live_batch_waits_until_the_retry_deadline_for_a_function_that_cannot_run(error_type):
    harness = create_rejecting_harness(error_type)
    batch = harness.dispatch_live("abc", age_seconds=3600)

    assert (batch.stop_reason, batch.rejection) == (
        StopReason.OUTAGE,
        Cause("transient", "FunctionNotInvoked", "its reason"),
    )
    assert [(result.cause, result.failure_count) for result in batch.results] == [(None, 0)] * 3
    assert not harness.state.breaker.is_open
    start_times = harness.function.list_start_times()
    assert start_times[-1] < 240 <= harness.clock.elapsed_seconds < 250
    delays = [later - earlier for earlier, later in pairwise(start_times)]
    assert delays == pytest.approx([min(max(time / 5, 0.05), 10) for time in start_times[:-1]], abs=0.002)


def test_a_rejection_is_logged_once_and_each_one_is_counted():
    harness = create_rejecting_harness(FunctionThrottled, until=0.12)
    batch = harness.dispatch_live("abc")
    assert (list_pending_keys(batch), batch.rejection, harness.function.list_events()) == ([], None, ["abc"] * 4)
    assert harness.log.find_lines("waiting out an outage") == [
        {"level": "WARNING", "cause": "FunctionNotInvoked", "cause_kind": "transient", "detail": "its reason"}
    ]
    assert harness.log.list_metric_values("Failed") == [1, 1, 1]


def test_an_initialization_error_fails_no_record_and_its_message_is_not_logged():
    harness = DispatcherHarness()
    harness.function.model.fails_to_import = True
    batch = harness.dispatch_live("abc", deadline_seconds=20)
    assert (batch.stop_reason, batch.rejection.type) == (StopReason.OUTAGE, "Runtime.ImportModuleError")
    assert (get_failures(batch), harness.clock.elapsed_seconds) == ({}, 20)
    assert harness.log.find_lines("waiting out an outage") == [
        {"level": "WARNING", "cause": "Runtime.ImportModuleError", "cause_kind": "transient"}
    ]


def test_replay_waits_three_seconds_for_a_function_that_cannot_run():
    harness = create_rejecting_harness(FunctionThrottled)
    assert harness.dispatch_replay("abc").stop_reason is StopReason.OUTAGE
    assert harness.function.list_start_times()[-1] < 3 <= harness.clock.elapsed_seconds < 3.6
    assert (harness.invoker.has_time, harness.invoker.hit_concurrency_limit) == (True, False)


@pytest.mark.parametrize("is_live", [True, False])
def test_at_the_account_concurrency_limit_retries_are_frequent_and_the_invoker_stops_after_three_seconds(is_live):
    harness = create_rejecting_harness(AccountConcurrencyExceeded)
    batch = harness.dispatch_live("ab") if is_live else harness.dispatch_replay("ab")
    assert batch.stop_reason is StopReason.ACCOUNT_CONCURRENCY_EXCEEDED
    assert harness.function.list_start_times()[:60] == [index / 20 for index in range(60)]
    assert harness.clock.elapsed_seconds in (3, 3.05)
    assert (harness.invoker.has_time, harness.invoker.hit_concurrency_limit) == (False, True)
    assert harness.log.list_metric_values("Failed") == []


def test_the_three_seconds_have_jitter_so_that_relays_do_not_release_their_units_together():
    harness = create_rejecting_harness(AccountConcurrencyExceeded)
    harness.clock.jitter_factor = 0.5
    harness.dispatch_live("ab")
    assert harness.clock.elapsed_seconds in (1.5, 1.525)


def test_the_three_seconds_restart_with_a_success_of_another_dispatcher():
    harness = create_rejecting_harness(AccountConcurrencyExceeded)
    harness.state.breaker.record_success(harness.clock.now() + 2, has_failed_before=False)
    harness.dispatch_replay("ab")
    assert harness.clock.elapsed_seconds in (5, 5.05)


def test_a_throttle_beside_the_batchs_own_invocations_lowers_the_concurrency_and_is_no_outage():
    harness = DispatcherHarness()
    harness.function.reserved_concurrency = 2
    assert list_pending_keys(harness.dispatch_live("abcd", concurrency=4)) == []
    assert harness.function.build_timeline() == [*((0, item_id) for item_id in "abcd"), (0.01, "c"), (0.01, "d")]
    assert (harness.log.find_lines("waiting out an outage"), harness.log.list_metric_values("Failed")) == ([], [])


@pytest.mark.parametrize(("batch_size", "lost_ids", "kind"), [(1, "a", "timeout"), (2, "ab", "unexplained")])
def test_after_a_lost_response_its_keys_wait_for_the_timeout_and_the_others_continue(batch_size, lost_ids, kind):
    harness = DispatcherHarness(batch_size=batch_size)
    harness.function.invoke_hook = raise_on_invoke(ConnectionResetError("by peer"), lambda call: "a" in call.item_ids)
    batch = harness.dispatch_live("abac")

    assert get_failures(batch) == dict.fromkeys(lost_ids, (kind, "AnswerLost"))
    assert batch.results[0].cause.message == "ConnectionResetError"
    assert harness.get_running_until() == dict.fromkeys(lost_ids, 60 + 20)
    assert harness.function.applied_ids == [item_id for item_id in "bc" if item_id not in lost_ids]
    assert harness.clock.elapsed_seconds < 0.1
    assert harness.log.find_lines("invoking the function failed") == [
        {"level": "ERROR", "cause": "ConnectionResetError", "detail": "by peer"}
    ]


def test_a_response_that_cannot_be_parsed_counts_as_lost():
    harness = DispatcherHarness()
    harness.function.invoke = lambda event, wait_seconds: None
    assert get_failures(harness.dispatch_live("a")) == {"a": ("timeout", "AnswerLost")}


def test_events_shrink_after_a_lost_response():
    harness = DispatcherHarness(batch_size=8)
    harness.function.invoke_hook = raise_on_invoke(TimeoutError(), lambda call: len(call.item_ids) > 6)
    assert list_pending_keys(harness.dispatch_live("abcdefghijklmnopq")) == list("abcdefgh")
    assert harness.function.list_event_sizes() == [8, 4, 5]


def test_three_lost_responses_in_a_row_open_the_breaker():
    harness = DispatcherHarness(batch_size=1)
    harness.function.invoke_hook = raise_on_invoke(TimeoutError())
    harness.dispatch_live("abcde")
    assert harness.function.build_timeline() == [(0, "a"), (0, "b"), (0, "c"), (0.05, "e"), (0.1, "d")]
    assert harness.state.breaker.last_cause[:2] == ("timeout", "AnswerLost")
