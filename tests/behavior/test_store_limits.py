"""The store stays within DynamoDB's partition limits, and replay within bounded memory."""

import random
import tracemalloc

import pytest

from resilient_stream_runtime import PoisonRecord, record_handler
from resilient_stream_runtime.store.backend import WriteConflictError
from tests.support.workloads import MINUTE, assert_delivered_in_order, schedule_writes


@pytest.mark.slow
@pytest.mark.parametrize(("change_count", "item_bytes"), [(20, 100_000), (2000, 1000)])
def test_many_held_changes_to_one_item_stay_within_the_capacity_of_its_key(
    create_consumer, stream_sink, change_count, item_bytes
):
    consumer, rng = create_consumer(record_handler(stream_sink.apply)), random.Random(0)
    stream_sink.poison("p")
    for n in range(change_count):
        consumer.table.put({"id": "p", "n": n, "blob": rng.randbytes(item_bytes)})
    consumer.run(30)
    assert consumer.parked["p"].letters == change_count
    stream_sink.restore()
    consumer.run(2 * MINUTE)
    assert_delivered_in_order(consumer, stream_sink)
    logs = "".join(consumer.relay_function.logs + consumer.replay_function.logs)
    assert WriteConflictError.__name__ not in logs


@pytest.mark.slow
def test_many_shards_can_park_records_concurrently(create_consumer, stream_sink):
    consumer = create_consumer(record_handler(stream_sink.apply), shards=20)
    stream_sink.outage(error=PoisonRecord)
    schedule_writes(consumer, 10_000, item_count=10_000)
    consumer.run(3)
    assert len(consumer.parked) == 10_000


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Every", "Latest"])
def test_replay_memory_does_not_grow_with_the_size_of_the_backlog(create_consumer, name):
    """Tracing starts after the table is filled, so the peak includes only the records and events of replay."""

    def measure_peak_bytes(item_count):
        consumer = create_consumer(lambda event, context: 1 / 0, name=name)
        for n in range(item_count):
            consumer.table.put({"id": f"p{n}", "text": "x" * 140_000})
        consumer.faults.schedule_stopped = consumer.faults.intake_stalled = True
        consumer.run(20)
        consumer.handler = lambda event, context: None
        tracemalloc.start()
        try:
            assert set(consumer.replay().values()) == {"healed"}
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    # Replay reads 3 MB at a time, which the smaller backlog also fills.
    assert measure_peak_bytes(100) < 1.5 * measure_peak_bytes(25)
