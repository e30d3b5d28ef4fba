"""A record that fails and then succeeds shows congestion. The dispatcher then reduces its load, and raises it again."""

from collections import Counter

import pytest

from resilient_stream_runtime import PoisonRecord
from resilient_stream_runtime.dispatch.congestion import CongestionControl
from tests.support.scenarios import generate_item_ids

from ..fake_function import STYLES
from .harness import DispatcherHarness, get_failures, list_pending_keys


def create_congested_harness(style, **options):
    """A record has just succeeded on its second attempt. The clock is at 1 second."""
    harness = DispatcherHarness(style, **options)
    harness.function.inject_fault("x", error=KeyError, count=1)
    harness.dispatch_live("x")
    harness.clock.advance(1 - harness.clock.elapsed_seconds)
    harness.function.calls.clear()
    return harness


def limit_sink_rate(harness, writes_per_second):
    write_counts = Counter()

    def check_quota(change):
        write_counts[second := int(harness.clock.elapsed_seconds)] += 1
        if write_counts[second] > writes_per_second:
            raise KeyError

    harness.function.add_write_hook(check_quota)


def test_under_congestion_a_failed_event_is_followed_by_a_pause_and_by_smaller_events_that_grow_by_one():
    harness = create_congested_harness("raising", batch_size=8)
    harness.function.inject_fault("g", error=KeyError, count=1)
    assert list_pending_keys(harness.dispatch_live("abcdefghijklmno")) == []
    assert harness.function.build_timeline() == [(1, "abcdefgh"), (1.51, "abcd"), (1.52, "efghi"), (1.53, "jklmno")]


@pytest.mark.parametrize(("idle_seconds", "expected_pause"), [(29, 0.5), (29.1, 0)])
def test_congestion_ends_30_seconds_after_its_last_sign(idle_seconds, expected_pause):
    harness = create_congested_harness("raising")
    harness.clock.advance(idle_seconds)
    harness.function.inject_fault("a", error=KeyError, count=1)
    harness.dispatch_live("ab")
    first, second, *_ = harness.function.calls
    assert round(second.started_at - first.ended_at, 3) == expected_pause


@pytest.mark.parametrize(("style", "is_congested"), [("raising", True), ("reporting", False), ("record", True)])
def test_a_failure_that_does_not_recur_shows_congestion_unless_a_checkpoint_only_named_the_record(style, is_congested):
    harness = DispatcherHarness(style)
    harness.function.inject_fault("c", error=KeyError, count=1)
    assert list_pending_keys(harness.dispatch_live("abcd")) == []
    assert harness.state.congestion.is_congested(harness.clock.now()) == is_congested


def test_a_checkpoint_after_accepted_records_neither_pauses_nor_shrinks_events():
    harness = create_congested_harness("reporting", batch_size=4)
    harness.function.inject_fault("c", error=KeyError, count=1)
    harness.dispatch_live("abcdefg")
    assert harness.function.build_timeline() == [(1, "abcd"), (1.01, "c"), (1.02, "defg")]


def test_under_congestion_every_key_waits_for_the_retry_of_a_failed_record():
    harness = create_congested_harness("record", batch_size=2)
    harness.function.inject_fault("b", error=KeyError, count=3)
    assert list_pending_keys(harness.dispatch_live("abcd")) == []
    assert harness.function.build_timeline() == [(1, "ab"), (1.06, "b"), (1.12, "b"), (1.18, "b"), (1.19, "cd")]


@pytest.mark.parametrize("style", STYLES)
def test_under_congestion_a_record_fails_after_two_seconds_with_no_success_which_ends_the_congestion(style):
    harness = create_congested_harness(style)
    harness.function.inject_fault("a", error=KeyError)
    assert list(get_failures(harness.dispatch_live("a"))) == ["a"]
    previous_call, last_call = harness.function.calls[-2:]
    assert previous_call.ended_at <= 1.01 + 2 < last_call.ended_at
    assert not harness.state.congestion.is_congested(harness.clock.now())


@pytest.mark.parametrize("style", STYLES)
def test_under_congestion_a_bad_record_delays_the_keys_behind_it_by_less_than_the_blocking_time(style):
    harness = create_congested_harness(style, batch_size=1)
    harness.function.inject_fault("a", error=KeyError)
    batch = harness.dispatch_live("abc", deadline_seconds=10)
    assert list(get_failures(batch)) == list_pending_keys(batch) == ["a"]


def test_under_congestion_a_record_fails_after_ten_seconds_even_while_others_succeed():
    harness = create_congested_harness("record", batch_size=1)
    harness.function.inject_fault("a", error=KeyError)
    harness.function.inject_fault("b", seconds=0.49)
    assert list(get_failures(harness.dispatch_live("a" + "b" * 60, concurrency=4))) == ["a"]
    previous_call, last_call = [call for call in harness.function.calls if call.item_ids == ["a"]][-2:]
    assert previous_call.ended_at <= 1.01 + 10 < last_call.ended_at


def test_under_congestion_a_failed_record_in_a_full_event_halves_the_event_size():
    harness = create_congested_harness("record", batch_size=4)
    harness.function.inject_fault("d", error=KeyError, count=1)
    harness.dispatch_live("abcdefghi")
    assert harness.function.list_events() == ["abcd", "d", "ef", "ghi"]


@pytest.mark.parametrize(
    ("error", "is_live", "has_seen_bad_record", "last_attempt_at"),
    [
        (KeyError, True, False, 2.01),
        (KeyError, True, True, 1.06),
        (KeyError, False, False, 1.06),
        (PoisonRecord, True, False, 1),
    ],
)
def test_three_live_records_that_fail_together_get_an_attempt_a_second_later_when_a_quota_would_have_refilled(
    error, is_live, has_seen_bad_record, last_attempt_at
):
    harness = DispatcherHarness()
    harness.function.inject_fault("xabc", error=error)
    harness.dispatch_live("xH" if has_seen_bad_record else "H")
    harness.clock.advance(1 - harness.clock.elapsed_seconds)
    dispatch = harness.dispatch_live if is_live else harness.dispatch_replay
    assert list(get_failures(dispatch("aXbYcZ"))) == ["a", "b", "c"]
    assert max(harness.function.list_start_times()) == pytest.approx(last_attempt_at, abs=0.021)


@pytest.mark.parametrize(("is_congested", "is_expected"), [(False, True), (True, False)])
def test_bad_records_are_expected_for_30_seconds_after_one_that_congestion_does_not_explain(is_congested, is_expected):
    congestion = CongestionControl(100)
    if is_congested:
        congestion.record_congestion(now=99)
    congestion.record_bad_record(now=100)
    assert [congestion.expects_bad_records(now) for now in (129, 130)] == [is_expected, False]
    congestion.record_congestion(now=101)
    assert not congestion.expects_bad_records(now=102)


def test_under_congestion_a_poison_record_fails_at_once():
    harness = create_congested_harness("record")
    harness.function.inject_fault("a", error=PoisonRecord)
    harness.dispatch_live("ab")
    assert harness.function.list_events() == ["ab"]


def test_under_congestion_the_breaker_leaves_the_quota_to_the_failed_records_for_two_seconds():
    harness = create_congested_harness("record", batch_size=4)
    harness.function.inject_fault("bcdefgh", error=KeyError)
    harness.dispatch_live("abcdefgh")
    first_probe_at = next(started_at for started_at, event in harness.function.build_timeline() if event == "h")
    assert {event for started_at, event in harness.function.build_timeline()[1:] if started_at < 3.01} <= set("bcd")
    assert 3.01 <= first_probe_at < 3.6


def test_a_failure_under_congestion_halves_the_concurrency():
    harness = create_congested_harness("record", batch_size=1)
    harness.function.inject_fault("a", error=KeyError, count=1)
    harness.function.inject_fault("bcdefgh", seconds=0.01)
    harness.dispatch_live([*"abcdefgh", *generate_item_ids("p", 40)], concurrency=8)
    # The seven successes during the pause have raised the limit of four by one.
    assert harness.function.list_start_times()[:14] == [*[1] * 8, *[1.06] * 5, 1.07]


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("concurrency", [1, 4])
def test_a_rate_limited_sink_gets_every_record_near_its_rate_and_never_more_than_fan_out_at_once(style, concurrency):
    harness = DispatcherHarness(style)
    limit_sink_rate(harness, 40)
    batch = harness.dispatch_live(generate_item_ids("p", 400), concurrency=concurrency)

    assert list_pending_keys(batch) == []
    assert harness.function.compute_peak_concurrency() == concurrency
    # Only an event that fails as a whole sends accepted records again.
    max_duplicate_count = 130 if style == "raising" else 0
    assert len(harness.function.applied_ids) - 400 <= max_duplicate_count
    assert harness.clock.elapsed_seconds < (400 + max_duplicate_count) / 40 + 0.5


def test_events_return_to_the_batch_size_after_congestion():
    harness = create_congested_harness("raising", batch_size=32)
    harness.function.inject_fault(["p0"], error=KeyError, count=1)
    harness.dispatch_live(generate_item_ids("p", 32))
    harness.clock.advance(30)
    harness.dispatch_live(generate_item_ids("q", 156))
    assert harness.function.list_event_sizes() == [32, 16, 16, 17, 20, 23, 26, 30, 32, 8]


def test_the_concurrency_limit_grows_by_one_for_each_round_of_successes_and_expires_after_30_seconds():
    congestion, limits = CongestionControl(100), []
    congestion.limit_concurrency(2, now=100)
    for _ in range(6):
        congestion.record_success(1, now=100)
        limits.append(congestion.get_concurrency(8, now=129))
    assert limits == [2, 2, 3, 3, 3, 4]
    assert (congestion.get_concurrency(3, now=129), congestion.get_concurrency(8, now=130)) == (3, 8)


def test_neither_the_concurrency_nor_the_event_size_falls_below_one():
    congestion = CongestionControl(100)
    congestion.limit_concurrency(0.5, now=0)
    congestion.shrink_events(1)
    assert (congestion.get_concurrency(8, now=0), congestion.event_size) == (1, 1)


def test_a_second_timeout_shrinks_events_of_a_size_that_has_succeeded():
    congestion, event_sizes = CongestionControl(100), []
    congestion.record_success(40, now=0)
    for _ in range(2):
        congestion.record_timeout(40)
        event_sizes.append(congestion.event_size)
    congestion.record_timeout(1)
    assert [*event_sizes, congestion.event_size] == [100, 20, 1]
