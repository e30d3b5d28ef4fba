"""`concurrency` and `fan_out`, in virtual time."""

import pytest

from resilient_stream_runtime import batch_handler, record_handler
from tests.support.handler_styles import create_raising_handler
from tests.support.workloads import (
    MINUTE,
    assert_delivered_in_order,
    get_applied_lines,
    put_order_lines,
    schedule_writes,
)

CONFIGURATIONS = {
    "threads": ("Every", lambda sink: record_handler(concurrency=20)(sink.apply)),
    "coroutines": ("Every", lambda sink: record_handler(concurrency=20)(sink.apply_async)),
    "fan_out": ("FanOut", lambda sink: create_raising_handler(sink.apply)),
    "both": ("FanOut", lambda sink: record_handler(concurrency=20)(sink.apply_async)),
}


@pytest.fixture(params=CONFIGURATIONS)
def consumer(request, create_consumer, stream_sink):
    name, create_handler = CONFIGURATIONS[request.param]
    stream_sink.latency = 0.02
    return create_consumer(create_handler(stream_sink), name=name, shards=2)


def test_keys_run_concurrently_and_each_key_stays_in_order(consumer, stream_sink):
    schedule_writes(consumer, 400, item_count=100)
    consumer.run(0.5)  # Sequentially, each shard would take four seconds.
    assert_delivered_in_order(consumer, stream_sink)


def test_a_bad_record_blocks_only_its_key(consumer, stream_sink):
    stream_sink.poison("p7", KeyError)
    schedule_writes(consumer, 200, item_count=50)
    consumer.run(2)
    assert len(stream_sink.items) == 49
    assert {item_id: summary.letters for item_id, summary in consumer.parked.items()} == {"p7": 4}


@pytest.mark.parametrize("error", [ConnectionError, None], ids=["refusing", "hanging"])
def test_changes_are_delivered_in_order_after_an_outage(consumer, stream_sink, error):
    stream_sink.outage(2 * MINUTE, error)
    schedule_writes(consumer, 60, item_count=20, seconds=10)
    consumer.run(7 * MINUTE)
    assert_delivered_in_order(consumer, stream_sink)


def test_an_async_batch_handler_runs_in_virtual_time(create_consumer, stream_sink):
    @batch_handler
    async def handler(changes):
        for change in changes:
            await stream_sink.apply_async(change)

    consumer = create_consumer(handler)
    stream_sink.latency = 10
    schedule_writes(consumer, 3, item_count=3)
    consumer.run(25)
    assert len(stream_sink.items) == 2


def test_fan_out_sends_each_partition_key_in_one_invocation(create_consumer, stream_sink):
    consumer = create_consumer(create_raising_handler(stream_sink.apply), name="FanOutOutbox")
    stream_sink.latency = 0.01
    for order in "abcdef":
        put_order_lines(consumer, order, range(10))
    consumer.run()
    assert [get_applied_lines(stream_sink, order) for order in "abcdef"] == [[*range(10)]] * 6
    assert consumer.function.invocations == 4


@pytest.mark.parametrize("latency", [0.01, 2])
def test_fan_out_above_the_concurrency_limit_waits_for_its_own_invocations(create_consumer, stream_sink, latency):
    consumer = create_consumer(create_raising_handler(stream_sink.apply), name="FanOut", concurrency_limit=5)
    stream_sink.latency = latency
    schedule_writes(consumer, 100, item_count=100)
    consumer.run(3 + 35 * latency)
    assert (len(stream_sink.applied), consumer.relay_function.invocations) == (100, 1)


def test_replay_uses_fan_out(create_consumer, stream_sink):
    consumer = create_consumer(create_raising_handler(stream_sink.apply), name="FanOut")
    stream_sink.outage(20, KeyError)
    schedule_writes(consumer, 400, item_count=400)
    consumer.run(30)
    stream_sink.latency, started_at = 0.1, consumer.clock.now()
    assert set(consumer.replay().values()) == {"healed"}
    assert 2 < consumer.clock.now() - started_at < 3
