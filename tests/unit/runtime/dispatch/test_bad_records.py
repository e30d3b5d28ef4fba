"""How a bad record is isolated, and how often it is tried, while the circuit breaker is closed."""

import pytest

from resilient_stream_runtime import PoisonRecord, RetryLater
from resilient_stream_runtime.dispatch.task import StopReason
from tests.support.scenarios import generate_item_ids

from ..fake_function import STYLES
from .harness import DispatcherHarness, get_failures, list_pending_keys

ERRORS_THAT_READ_LIKE_OUTAGES = [
    KeyError("UNAVAILABLE"),
    ConnectionRefusedError("connect ECONNREFUSED 10.0.0.1:5432"),
    TimeoutError("503 Service Unavailable: throttled, try again"),
    type("ProductUnavailable", (Exception,), {})(),
]


@pytest.mark.parametrize(
    ("style", "error", "bad_ids", "expected_events", "failure_count"),
    [
        ("raising", KeyError, "a", ["abcdefgh", "abcd", "ab", "a", "bcdefgh", "a"], 2),
        ("raising", KeyError, "f", ["abcdefgh", "abcd", "ef", "e", "f", "gh", "f"], 2),
        ("raising", KeyError, "h", ["abcdefgh", "abcd", "ef", "g", "h", "h"], 2),
        ("raising", PoisonRecord, "c", ["abcdefgh", "abcd", "ab", "c", "defgh"], 1),
        ("raising", RetryLater, "c", ["abcdefgh", "abcd", "ab", "c", "defgh", "c", "c", "c"], 4),
        ("reporting", KeyError, "c", ["abcdefgh", "c", "defgh", "c"], 2),
        ("record", KeyError, "c", ["abcdefgh", "c"], 2),
        ("record", KeyError, "cf", ["abcdefgh", "cf"], 4),
        ("record", RetryLater, "c", ["abcdefgh", "c", "c", "c"], 4),
        ("record", PoisonRecord, "abcdef", ["abcdefgh"], 6),
    ],
)
def test_bad_records_are_isolated_and_each_failed_attempt_is_counted(
    style, error, bad_ids, expected_events, failure_count
):
    harness = DispatcherHarness(style)
    harness.function.inject_fault(bad_ids, error=error)
    batch = harness.dispatch_live("abcdefgh")

    assert harness.function.list_events() == expected_events
    assert list(get_failures(batch)) == list_pending_keys(batch) == list(bad_ids)
    assert (batch.stop_reason, harness.function.compute_peak_concurrency()) == (StopReason.FINISHED, 1)
    assert sum(harness.log.list_metric_values("Failed")) == failure_count


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("bad_ids", ["c", "abcdef", "abcdefgh"], ids=["one record", "a run", "every record"])
def test_the_type_and_text_of_an_error_change_nothing(style, bad_ids):
    def run_dispatch(error):
        harness = DispatcherHarness(style, max_blocking_seconds=1)
        harness.function.inject_fault(bad_ids, error=error)
        batch = harness.dispatch_live("abcdefgh")
        results = [(result.status, result.cause and result.cause.kind) for result in batch.results]
        return harness.function.build_timeline(), results, batch.stop_reason

    expected = run_dispatch(ValueError("no price"))
    for error in ERRORS_THAT_READ_LIKE_OUTAGES:
        assert run_dispatch(error) == expected


@pytest.mark.parametrize("style", STYLES)
def test_a_failure_blocks_the_later_changes_of_its_key_only(style):
    harness = DispatcherHarness(style)
    harness.function.inject_fault("b", error=KeyError)
    batch = harness.dispatch_live("ababca")
    assert list_pending_keys(batch) == ["b", "b"]
    assert [result.failure_count for result in batch.results] == [0, 2, 0, 0, 0, 0]


@pytest.mark.parametrize("style", ["reporting", "record"])
def test_a_reported_record_is_retried_without_its_successors(style):
    """A handler that continues after a failure would otherwise apply them first."""
    harness = DispatcherHarness(style)
    harness.function.inject_fault("a", error=KeyError, count=1)
    assert list_pending_keys(harness.dispatch_live("aaa")) == []
    assert harness.function.list_events() == ["aaa", "a", "aa"]


@pytest.mark.parametrize(
    ("jitter_factor", "expected_times"), [(1, [0, 0.06, 0.12, 0.18]), (0.5, [0, 0.035, 0.07, 0.105])]
)
def test_retries_have_a_delay_with_jitter(jitter_factor, expected_times):
    harness = DispatcherHarness()
    harness.clock.jitter_factor = jitter_factor
    harness.function.inject_fault(error=RetryLater)
    assert get_failures(harness.dispatch_live("a")) == {"a": ("transient", "RetryLater")}
    assert harness.function.list_start_times() == expected_times


def test_the_retry_delay_is_a_fifth_of_the_time_since_the_first_failure():
    harness = DispatcherHarness()
    harness.function.inject_fault(error=RetryLater, seconds=0.44)
    harness.dispatch_live("a")
    assert harness.function.list_start_times() == [0, 0.5, 1.05, 1.71]


def test_a_retry_that_is_due_goes_before_untried_keys():
    harness = DispatcherHarness(batch_size=1)
    harness.function.inject_fault("a", error=KeyError)
    harness.function.inject_fault("b", seconds=0.1)
    harness.dispatch_live("abc")
    assert harness.function.list_events() == ["a", "b", "a", "c"]


@pytest.mark.slow
def test_bisection_isolates_one_bad_record_of_100_in_about_eleven_invocations():
    item_ids, invocation_count = generate_item_ids("p", 100), 0
    for bad_id in item_ids:
        harness = DispatcherHarness("raising")
        harness.function.inject_fault([bad_id], error=KeyError)
        batch = harness.dispatch_live(item_ids)
        assert (get_failures(batch), list_pending_keys(batch)) == ({bad_id: ("error", "KeyError")}, [bad_id])
        invocation_count += len(harness.function.calls)
    assert invocation_count / 100 < 12


def test_bisection_switches_to_single_records_after_four_failed_events_until_one_succeeds():
    harness = DispatcherHarness("raising")
    harness.function.inject_fault(["p0"], error=KeyError)
    harness.dispatch_live(generate_item_ids("p", 64))
    assert harness.function.list_event_sizes() == [64, 32, 16, 8, 1, 1, 62, 1]


def test_the_records_of_a_failed_event_are_not_spread_over_free_slots():
    harness = DispatcherHarness("raising")
    harness.function.inject_fault("g", error=PoisonRecord)
    harness.dispatch_live("abcdefgh", concurrency=2)
    assert harness.function.list_events() == ["aceg", "bdfh", "ac", "e", "g"]


def test_replay_attempts_a_record_once_if_nothing_has_succeeded_lately():
    harness = DispatcherHarness()
    harness.function.inject_fault("b", error=RetryLater)
    for item_ids, idle_seconds in (("b", 0), ("ab", 2), ("b", 0)):
        assert get_failures(harness.dispatch_replay(item_ids)) == {"b": ("transient", "RetryLater")}
        harness.clock.advance(idle_seconds)
    assert harness.function.list_events() == ["b", "ab", "b", "b", "b", "b"]
    assert harness.log.list_metric_values("Failed") == []


def test_records_that_are_expected_to_fail_are_sent_individually_until_one_succeeds():
    harness = DispatcherHarness()
    harness.function.inject_fault("a", error=KeyError)
    harness.dispatch_replay("abcde", expects_failures=True)
    assert harness.function.list_events() == ["a", "b", "cde"]


@pytest.mark.parametrize(("is_live", "expected_events"), [(True, ["ab", "ab", "a", "b"]), (False, ["ab", "a", "b"])])
def test_records_that_fail_together_with_no_success_are_then_tried_individually(is_live, expected_events):
    """A handler can report every record of a bulk request that one of them has failed."""
    harness = DispatcherHarness()
    harness.function.inject_fault(error=KeyError)
    batch = harness.dispatch_live("ab") if is_live else harness.dispatch_replay("ab")
    assert harness.function.list_events() == expected_events
    assert get_failures(batch) == dict.fromkeys("ab", ("error", "KeyError"))
