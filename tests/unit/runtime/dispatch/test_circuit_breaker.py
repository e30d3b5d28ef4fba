"""When the circuit breaker opens and closes, and what is sent while it is open."""

import math
from itertools import pairwise

import pytest

from resilient_stream_runtime import PoisonRecord, RetryLater
from resilient_stream_runtime.dispatch.circuit_breaker import CircuitBreaker
from resilient_stream_runtime.dispatch.task import StopReason
from tests.support.scenarios import ERROR_CAUSE

from ..fake_function import INVOKE_SECONDS, STYLES
from .harness import FAILURE_CONCURRENCY, DispatcherHarness, get_failures, list_pending_keys

TWENTY_IDS = "abcdefghijklmnopqrst"


def create_harness_with_open_breaker(style="record", **options):
    """Every write fails, and has done so for longer than `max_blocking_seconds`. The clock is at 100 seconds."""
    harness = DispatcherHarness(style, **options)
    harness.function.inject_fault(error=KeyError)
    harness.dispatch_live("xyz")
    harness.clock.advance(100 - harness.clock.elapsed_seconds)
    harness.function.calls.clear()
    return harness


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize(
    ("batches", "is_open"),
    [
        (["a", "b"], False),
        (["a", "b", "c"], True),
        (["ab", "c"], True),
        (["abc"], True),
        (["a", "a", "a", "b"], False),
        (["a", "b", "H", "c"], False),
        (["abcH"], False),
        (["a", "b", "c", "H"], False),
    ],
)
def test_the_breaker_is_open_after_three_keys_in_a_row_have_failed_in_any_batches(style, batches, is_open):
    harness = DispatcherHarness(style)
    harness.function.inject_fault("abc", error=KeyError)
    for item_ids in batches:
        harness.dispatch_replay(item_ids, failure_concurrency=1)
    assert harness.state.breaker.is_open == is_open


def test_poison_records_do_not_open_the_breaker():
    harness = DispatcherHarness()
    harness.function.inject_fault(error=PoisonRecord)
    for item_ids in ("abcd", "efgh"):
        assert list(get_failures(harness.dispatch_live(item_ids))) == list(item_ids)
    assert harness.function.list_events() == ["abcd", "efgh"]


def test_second_attempts_do_not_open_the_breaker():
    harness = DispatcherHarness()
    harness.function.inject_fault("abc", error=KeyError)
    batch = harness.dispatch_live("aXbYcZ")
    assert (list(get_failures(batch)), harness.function.list_events()[:2]) == (["a", "b", "c"], ["aXbYcZ", "abc"])
    assert not harness.state.breaker.is_open


@pytest.mark.parametrize("style", STYLES)
def test_in_an_outage_of_single_record_batches_only_two_records_fail_before_the_third_waits(style):
    harness = DispatcherHarness(style)
    harness.function.inject_fault(error=KeyError, until=3)
    batches = [harness.dispatch_live(item_id) for item_id in "abc"]
    assert [list_pending_keys(batch) for batch in batches] == [["a"], ["b"], []]
    assert 3 < harness.clock.elapsed_seconds < 3 * 1.2 + 2 * INVOKE_SECONDS


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("error", [KeyError, RetryLater])
def test_an_outage_is_probed_until_the_blocking_time_has_passed_and_fails_no_record(style, error):
    harness = DispatcherHarness(style)
    harness.function.inject_fault(error=error)
    batch = harness.dispatch_live(TWENTY_IDS)

    assert (batch.stop_reason, batch.rejection, get_failures(batch)) == (StopReason.BLOCKED_TOO_LONG, None, {})
    first_failure_at = {"raising": 0.04, "reporting": 0.01, "record": 0}[style]
    assert harness.function.list_start_times()[-1] == first_failure_at + 10
    assert set(harness.function.list_event_sizes()[5:]) == {1}
    assert harness.function.compute_peak_concurrency() == 1


def test_probes_start_at_the_newest_record_and_cover_every_untried_key_before_one_is_repeated():
    harness = DispatcherHarness()
    harness.function.inject_fault(error=KeyError)
    harness.dispatch_live(TWENTY_IDS)
    probes = harness.function.list_events()[1:]
    # The decorator tried a to e. Each probe is far from the previous ones.
    assert (probes[:4], sorted(probes[:15])) == (["t", "k", "p", "g"], list(TWENTY_IDS[5:]))


def test_a_probe_is_the_first_pending_change_of_its_key():
    harness = create_harness_with_open_breaker()
    batch = harness.dispatch_live("abab", age_seconds=10)
    assert [result.failure_count for result in batch.results] == [0, 1, 0, 0]


@pytest.mark.parametrize("jitter_factor", [1, 0.5])
def test_the_delay_between_probes_is_a_fifth_of_the_outage_from_50_ms_to_10_seconds(jitter_factor):
    harness = DispatcherHarness(max_blocking_seconds=3600)
    harness.clock.jitter_factor = jitter_factor
    harness.function.inject_fault(error=KeyError)
    harness.dispatch_live("abc")

    calls = harness.function.calls
    delays = [later.started_at - earlier.ended_at for earlier, later in pairwise(calls)]
    expected_delays = [jitter_factor * min(max(call.ended_at / 5, 0.05), 10) for call in calls[:-1]]
    assert delays == pytest.approx(expected_delays, abs=0.002)
    assert (delays[0], delays[-1]) == pytest.approx((jitter_factor * 0.05, jitter_factor * 10), abs=0.002)


@pytest.mark.parametrize("style", STYLES)
def test_after_the_deadline_each_batch_gets_one_probe_with_its_newest_record(style):
    harness = create_harness_with_open_breaker(style)
    for item_ids in ("abc", "def"):
        batch = harness.dispatch_live(item_ids, age_seconds=10)
        assert (batch.stop_reason, list_pending_keys(batch)) == (StopReason.BLOCKED_TOO_LONG, list(item_ids))
    assert harness.function.build_timeline() == [(100, "c"), (100.01, "f")]


def test_a_new_record_waits_for_the_blocking_time_even_in_a_long_outage():
    harness = create_harness_with_open_breaker()
    assert harness.dispatch_live("a", age_seconds=4).stop_reason is StopReason.BLOCKED_TOO_LONG
    assert harness.function.list_start_times() == [100, 106]


def test_a_lagging_batch_waits_for_the_blocking_time_from_the_start_of_the_incident():
    harness = DispatcherHarness()
    harness.function.inject_fault(error=KeyError)
    harness.dispatch_live("a", age_seconds=3600)
    harness.clock.advance(4)
    harness.dispatch_live("bc", age_seconds=3600)
    assert harness.function.list_start_times()[-1] == 10


@pytest.mark.parametrize(
    ("idle_seconds", "has_retry_succeeded", "is_new_incident"),
    [(59, False, False), (60, False, True), (20, True, True)],
)
def test_an_incident_ends_with_a_successful_retry_or_a_minute_without_failure(
    idle_seconds, has_retry_succeeded, is_new_incident
):
    harness = DispatcherHarness()
    harness.function.inject_fault("a", error=KeyError, count=1 if has_retry_succeeded else 2)
    harness.dispatch_live("aH")
    harness.clock.advance(idle_seconds)
    harness.function.inject_fault(error=KeyError)
    started_at = harness.clock.elapsed_seconds

    harness.dispatch_live("bcd", age_seconds=3600)

    assert round(harness.clock.elapsed_seconds - started_at) == (10 if is_new_incident else 0)


@pytest.mark.parametrize(("max_blocking_seconds", "options"), [(3600, {}), (10, {"blocking_origin": math.inf})])
def test_an_outage_that_may_be_waited_out_is_probed_until_the_retry_deadline(max_blocking_seconds, options):
    harness = DispatcherHarness(max_blocking_seconds=max_blocking_seconds)
    harness.function.inject_fault(error=KeyError)
    batch = harness.dispatch_live("abc", **options)
    assert (batch.stop_reason, get_failures(batch)) == (StopReason.OUTAGE, {})
    assert harness.function.list_start_times()[-1] < 240 <= harness.clock.elapsed_seconds < 250


def test_a_batch_gets_one_probe_even_after_the_retry_deadline():
    harness = create_harness_with_open_breaker()
    batch = harness.dispatch_live("abc", retry_deadline=0)
    assert (batch.stop_reason, harness.function.build_timeline()) == (StopReason.OUTAGE, [(100, "c")])


def test_the_wait_for_a_probe_ends_at_the_invoke_deadline():
    harness = create_harness_with_open_breaker()
    batch = harness.dispatch_live("abc", deadline_seconds=3)
    assert (batch.stop_reason, harness.clock.elapsed_seconds) == (StopReason.OUT_OF_TIME, 103)


@pytest.mark.parametrize("style", STYLES)
def test_an_outage_of_one_second_fails_no_record(style):
    harness = DispatcherHarness(style)
    harness.function.inject_fault(error=KeyError, until=1)
    assert list_pending_keys(harness.dispatch_live(TWENTY_IDS)) == []
    assert sorted(harness.function.applied_ids) == list(TWENTY_IDS)
    assert harness.clock.elapsed_seconds < 2.5


@pytest.mark.parametrize("style", STYLES)
def test_healthy_records_behind_a_run_of_bad_ones_are_applied_within_two_seconds(style):
    harness = DispatcherHarness(style)
    harness.function.inject_fault(TWENTY_IDS[:16], error=KeyError)
    batch = harness.dispatch_live(TWENTY_IDS, deadline_seconds=2)
    assert list_pending_keys(batch) == list(TWENTY_IDS[:16])


def test_after_a_successful_probe_the_nearest_keys_go_first_each_in_its_order():
    harness = create_harness_with_open_breaker()
    harness.function.clear_faults()
    assert list_pending_keys(harness.dispatch_live("abacdd", age_seconds=10, failure_concurrency=1)) == []
    assert harness.function.list_events() == ["d", "cdbaa"]


@pytest.mark.parametrize(("outage_seconds", "pause_seconds"), [(0.05, 0.08), (5, 1)])
def test_a_successful_probe_before_the_deadline_is_followed_by_a_pause_of_up_to_a_second(outage_seconds, pause_seconds):
    """If a quota caused the failures, the remainder of the batch would fail at once."""
    harness = DispatcherHarness()
    harness.dispatch_live("H")
    harness.function.inject_fault(error=KeyError, until=outage_seconds)
    harness.dispatch_live([f"p{index}" for index in range(40)])

    probe, resumed = next(pair for pair in pairwise(harness.function.calls[1:]) if pair[0].ended_at > outage_seconds)
    assert resumed.started_at - probe.ended_at == pytest.approx(min(probe.ended_at - 0.01, pause_seconds), abs=0.002)


def test_keys_run_concurrently_once_failures_have_delayed_a_batch_for_the_blocking_time():
    harness = DispatcherHarness(batch_size=1)
    harness.function.inject_fault("a", error=KeyError)
    harness.function.inject_fault(TWENTY_IDS[1:], seconds=0.99)
    harness.dispatch_live(TWENTY_IDS)
    start_times = harness.function.list_start_times()
    assert start_times[11:17] == [9.02, *[10.02] * FAILURE_CONCURRENCY, 11.02]


def test_replay_attempts_every_key_once_individually_and_concurrently_while_the_breaker_is_open():
    harness = create_harness_with_open_breaker("raising")
    batch = harness.dispatch_replay("abcdef")
    assert (list(get_failures(batch)), batch.stop_reason) == (list("abcdef"), StopReason.FINISHED)
    assert sorted(harness.function.list_events()) == list("abcdef")
    assert harness.function.list_start_times() == [100] * FAILURE_CONCURRENCY + [100.01] * 2


def test_an_outage_is_logged_once_for_each_batch_and_its_failures_are_reported_while_it_lasts():
    harness = DispatcherHarness()
    harness.function.inject_fault(error=KeyError("secret"))
    harness.dispatch_live("abc")
    assert harness.log.find_lines("waiting out an outage") == [
        {"level": "WARNING", "cause": "KeyError", "cause_kind": "error"}
    ]
    assert harness.log.list_metric_values("Failed") == harness.function.list_event_sizes()


def test_an_incident_lasts_from_its_first_failure_until_a_minute_after_its_last():
    breaker = CircuitBreaker()
    assert (breaker.last_cause, breaker.get_incident_start(0)) == (None, math.inf)
    breaker.record_failure("a", ERROR_CAUSE, started_at=5, now=10)
    assert [breaker.get_incident_start(now) for now in (69, 70)] == [5, math.inf]
