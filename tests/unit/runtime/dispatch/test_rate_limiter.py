"""`max_records_per_second` is one limit for every dispatcher that shares a store."""

from functools import partial

import pytest

from resilient_stream_runtime.dispatch.rate_limiter import RateLimiter
from resilient_stream_runtime.store import DeadLetterStore
from resilient_stream_runtime.telemetry import Telemetry
from resilient_stream_tools.testing.memory_adapters import MemoryBackend
from tests.support.scenarios import generate_item_ids, park_items, record_events
from tests.support.simulator import Simulator

from .harness import DispatcherHarness, list_pending_keys


def create_limiter_factory(harness, rate, backend=None):
    store = DeadLetterStore(backend or MemoryBackend(), harness.clock)
    return partial(RateLimiter, rate, store, harness.clock, Telemetry("Test", harness.clock, harness.log.write_line))


def count_peak_per_second(calls):
    return max(
        sum(len(other.item_ids) for other in calls if call.started_at <= other.started_at < call.started_at + 1)
        for call in calls
    )


@pytest.mark.parametrize("rate", [1, 5, 50, 400])
@pytest.mark.parametrize("concurrency", [1, 4])
def test_concurrent_batches_stay_just_under_the_limit(rate, concurrency):
    harness, batch_count, record_count = DispatcherHarness(), 3, 4 * rate
    create_limiter = create_limiter_factory(harness, rate)

    def dispatch(prefix):
        item_ids = generate_item_ids(prefix, record_count)
        return list_pending_keys(
            harness.dispatch_live(item_ids, rate_limiter=create_limiter(), concurrency=concurrency)
        )

    assert harness.clock.map_concurrently(dispatch, "abc", batch_count) == [[]] * batch_count
    assert count_peak_per_second(harness.function.calls) <= rate
    assert batch_count * record_count / harness.clock.elapsed_seconds > 0.92 * rate


def test_idle_time_is_not_saved_up_for_a_burst():
    harness = DispatcherHarness()
    create_limiter = create_limiter_factory(harness, 32)
    harness.dispatch_live("a", rate_limiter=create_limiter())
    harness.clock.advance(100 - harness.clock.elapsed_seconds)
    harness.dispatch_live("bcdef", rate_limiter=create_limiter())
    assert harness.function.build_timeline() == [(0, "a"), (100, "bc"), (100.067, "de"), (100.134, "f")]


@pytest.mark.parametrize(("lateness_seconds", "reservation_count"), [(0.02, 1), (0.05, 2), (0.2, 4)])
def test_a_late_reservation_expires_but_a_caller_that_is_always_late_progresses(lateness_seconds, reservation_count):
    harness = DispatcherHarness()
    limiter = create_limiter_factory(harness, 50)()
    for _ in range(2):
        for _ in range(reservation_count):
            assert limiter.acquire(3) == 0
            harness.clock.advance(max(0, limiter.ready_at - harness.clock.now()) + lateness_seconds)
        assert limiter.acquire(3) == 3


def test_the_slot_after_an_expired_reservation_includes_the_added_lateness():
    harness = DispatcherHarness()
    create_limiter = create_limiter_factory(harness, 50)
    late, other = create_limiter(), create_limiter()
    late.acquire(3)
    harness.clock.advance(1)
    late.acquire(3)
    other.acquire(3)
    assert other.ready_at - late.ready_at == pytest.approx(0.0945, abs=0.001)


def test_probes_count_against_the_limit():
    harness = DispatcherHarness()
    harness.function.inject_fault(error=KeyError())
    harness.dispatch_live("abcdef", rate_limiter=create_limiter_factory(harness, 2)())
    assert (count_peak_per_second(harness.function.calls), len(harness.function.calls) > 6) == (2, True)


def test_nothing_is_sent_while_no_slot_can_be_reserved():
    harness, backend = DispatcherHarness(), MemoryBackend()
    advance_counter = backend.advance_counter
    backend.advance_counter = lambda *arguments: (
        advance_counter(*arguments) if harness.clock.elapsed_seconds > 1.5 else 1 / 0
    )
    assert (
        list_pending_keys(harness.dispatch_live("a", rate_limiter=create_limiter_factory(harness, 50, backend)())) == []
    )
    assert harness.function.build_timeline() == [(2, "a")]


def test_the_relay_and_replay_share_the_limit():
    simulator = Simulator("EVERY_CHANGE")
    simulator.deploy(max_rate=0.1)
    park_items(simulator, "a")
    start_times = record_events(simulator, lambda event: simulator.time)
    simulator.start_batch(simulator.put_item("b", 1)).finish()
    simulator.start_replay("a").finish()
    assert start_times[1] - start_times[0] == pytest.approx(10.75, abs=0.01)
