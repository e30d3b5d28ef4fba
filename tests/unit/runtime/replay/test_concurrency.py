"""Replay runs as many invocations at once as live delivery can."""

import pytest
from greenlet import getcurrent

from resilient_stream_runtime.replay.live_concurrency import LiveConcurrency
from resilient_stream_runtime.settings import MAX_FAN_OUT
from resilient_stream_runtime.telemetry import Telemetry
from tests.support.scenarios import generate_item_ids, get_log_lines, park_ordered

from .concurrent_simulator import ConcurrentSimulator


def measure_concurrency(simulator):
    """Park many keys, and return the number of invocations that a scheduled run starts before any ends."""
    park_ordered(simulator, [simulator.put_item(item_id, 1) for item_id in generate_item_ids("p", 400)])
    simulator.sink.fault_hook = lambda change: getcurrent().sleep(5)
    simulator.start_scheduled_run()
    simulator.run_for(0.9)
    return len(simulator.event_record_counts)


@pytest.mark.parametrize(
    ("shard_count", "parallelization_factor", "fan_out", "batch_count", "expected_concurrency"),
    [
        (1, 1, 1, 1, 1),
        (1, 1, 1, 4, 4),
        (12, 1, 1, 4, 12),
        (13, 1, 1, 4, 16),
        (2, 3, 4, 4, 24),
        (2, 1, MAX_FAN_OUT, 4, MAX_FAN_OUT),
    ],
)
def test_the_concurrency_is_that_of_all_shards_rounded_up_to_a_multiple_of_the_batch_count(
    shard_count, parallelization_factor, fan_out, batch_count, expected_concurrency
):
    simulator = ConcurrentSimulator(shard_count=shard_count, fan_out=fan_out, concurrency=batch_count)
    simulator.deployment.parallelization_factor = parallelization_factor
    assert measure_concurrency(simulator) == expected_concurrency


def test_replay_runs_when_the_stream_has_no_open_shard(simulator):
    simulator.deployment.count_concurrent_batches = lambda: 0
    assert measure_concurrency(simulator) == 1


def test_replay_assumes_one_shard_if_it_cannot_count_them():
    simulator = ConcurrentSimulator(shard_count=8)
    simulator.deployment.count_concurrent_batches = lambda: 1 / 0
    assert measure_concurrency(simulator) == 1
    assert len(get_log_lines(simulator, "counting the stream's shards failed")) == 1


def test_the_shard_count_is_cached_for_ten_minutes_and_an_error_does_not_reset_it(simulator):
    simulator.deployment.count_concurrent_batches = iter([3, 5]).__next__
    live_concurrency = LiveConcurrency(simulator.deployment, simulator, Telemetry("Test", simulator, [].append))
    counts = []
    for elapsed_seconds in (0, 599, 1, 600):
        simulator.time += elapsed_seconds
        counts.append(live_concurrency.get_batch_count())
    assert counts == [3, 3, 5, 5]
