"""The delivery guarantees for every handler style."""

import sys
from pathlib import Path

import pytest
from aws_cdk import Duration

from resilient_stream_runtime import Change, PoisonRecord, record_handler
from resilient_stream_runtime.store import coordination
from resilient_stream_tools.testing import Assumptions, ModelStream, ModelTable, default_template
from tests.support.handler_styles import create_raising_handler
from tests.support.workloads import HOUR, MINUTE, assert_delivered_in_order, get_applied_values, schedule_writes


@pytest.mark.slow
@pytest.mark.parametrize("error", [ConnectionError, None], ids=["refusing", "hanging"])
def test_changes_are_delivered_in_order_after_a_ten_minute_outage(create_consumer, stream_sink, create_handler, error):
    consumer = create_consumer(create_handler(stream_sink.apply))
    stream_sink.outage(10 * MINUTE, error)
    schedule_writes(consumer, 300, item_count=100, seconds=10 * MINUTE)
    consumer.run(30 * MINUTE)
    assert_delivered_in_order(consumer, stream_sink)


@pytest.mark.slow
def test_with_a_long_max_blocking_time_most_records_wait_in_the_stream_during_an_outage(stream_consumer, stream_sink):
    template = default_template(max_blocking_time=Duration.hours(1))
    consumer = stream_consumer(create_raising_handler(stream_sink.apply), template)
    stream_sink.outage(30 * MINUTE)
    schedule_writes(consumer, 600, item_count=600, seconds=30 * MINUTE)
    consumer.run(30 * MINUTE + 30)
    assert consumer.metrics.total("Parked") < 15
    assert consumer.iterator_age > 20 * MINUTE
    assert stream_sink.items == consumer.table.items()


@pytest.mark.parametrize("error", [ConnectionError, None], ids=["refusing", "hanging"])
@pytest.mark.parametrize("name", ["Every", "Latest"])
def test_each_delivery_mode_recovers_from_an_outage_of_an_hour(create_consumer, stream_sink, name, error):
    consumer = create_consumer(record_handler(stream_sink.apply), name=name, shards=2)
    stream_sink.outage(HOUR, error)
    schedule_writes(consumer, 40, item_count=40)
    consumer.run(HOUR - 300)
    assert (len(consumer.parked), stream_sink.items) == (40, {})
    assert {record.fate for record in consumer.poller.history} == {"acknowledged"}

    consumer.run(300 + HOUR / 5 + 5 * MINUTE)
    assert (stream_sink.items, consumer.parked) == (consumer.table.items(), {})


def test_a_malformed_item_is_parked_with_its_error_in_under_a_second(create_consumer, stream_sink):
    consumer = create_consumer(
        create_raising_handler(lambda change: stream_sink.upsert(change.id, {"n": int(change.new["n"])}))
    )
    for n in range(100):
        consumer.table.put({"id": f"p{n}", "n": "free" if n == 61 else n})
    consumer.run(1)

    cause = consumer.parked["p61"].cause
    assert cause.type == "ValueError"
    assert "'free'" in cause.message
    assert Path(__file__).name in cause.traceback
    assert len(stream_sink.items) == 99

    consumer.table.put({"id": "p61", "n": 100})
    consumer.run()
    assert "p61" not in stream_sink.items
    assert consumer.parked["p61"].letters == 2


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["fails_to_import", "throttled"])
@pytest.mark.parametrize("seconds", [10, 2 * HOUR])
def test_no_record_is_skipped_while_the_function_cannot_run(
    create_consumer, stream_sink, create_handler, fault, seconds
):
    consumer = create_consumer(create_handler(stream_sink.apply))
    setattr(consumer.function, fault, True)
    schedule_writes(consumer, 40, item_count=5, seconds=20)
    consumer.run(seconds)
    assert seconds > 10 or not consumer.parked
    setattr(consumer.function, fault, False)
    consumer.run(5 * MINUTE)
    assert_delivered_in_order(consumer, stream_sink)


def test_a_record_that_exits_the_process_is_parked_and_blocks_its_item(create_consumer, stream_sink, create_handler):
    consumer = create_consumer(
        create_handler(lambda change: sys.exit(1) if change.new["n"] == 12 else stream_sink.apply(change))
    )
    schedule_writes(consumer, 30, item_count=10)
    consumer.run(5)
    assert {item_id: (summary.cause.type, summary.letters) for item_id, summary in consumer.parked.items()} == {
        "p2": ("Runtime.ExitError", 2)
    }
    assert set(get_applied_values(stream_sink, "p2")) == {2}

    consumer.handler = create_handler(stream_sink.apply)
    consumer.run(5 * MINUTE)
    assert_delivered_in_order(consumer, stream_sink)


@pytest.mark.parametrize("hanging_index", [0, 37, 99])
def test_a_hanging_record_is_parked_as_a_timeout_within_three_function_timeouts(
    create_consumer, stream_sink, stream_clock, create_handler, hanging_index
):
    def apply_change(change):
        if change.new["n"] == hanging_index:
            stream_clock.sleep(HOUR)
        stream_sink.apply(change)

    consumer = create_consumer(create_handler(apply_change))
    schedule_writes(consumer, 100, item_count=100)

    consumer.run(MINUTE + 5)
    assert len(stream_sink.items) == 99
    consumer.run(MINUTE)
    cause_kinds = {item_id: summary.cause.kind for item_id, summary in consumer.parked.items()}
    assert cause_kinds == {f"p{hanging_index}": "timeout"}
    assert {record.fate for record in consumer.poller.history} == {"acknowledged"}


def test_an_item_stays_blocked_when_the_decorator_is_removed(create_consumer, stream_sink):
    consumer = create_consumer(record_handler(stream_sink.apply))
    stream_sink.poison("p")
    consumer.table.put({"id": "p", "n": 1})
    consumer.run()

    consumer.handler = create_raising_handler(stream_sink.apply)
    stream_sink.restore()
    consumer.table.put({"id": "p", "n": 2})
    consumer.run(2 * MINUTE)
    assert get_applied_values(stream_sink, "p") == [1, 2]


@pytest.mark.parametrize("seconds", [6 * MINUTE, HOUR])
def test_the_shard_waits_for_the_store_even_if_lambda_has_no_backoff(
    create_consumer, stream_sink, create_handler, seconds
):
    consumer = create_consumer(create_handler(stream_sink.apply), assumptions=Assumptions(first_backoff=0))
    consumer.faults.store_down = True
    schedule_writes(consumer, 60, item_count=5, seconds=6 * MINUTE)
    consumer.run(seconds)
    assert not stream_sink.applied
    consumer.faults.store_down = False
    consumer.run(10)
    assert_delivered_in_order(consumer, stream_sink)


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["throttled", "parking limit"])
def test_nothing_is_abandoned_if_records_wait_in_the_stream_for_longer_than_max_record_age(
    create_consumer, stream_sink, monkeypatch, fault
):
    monkeypatch.setattr(coordination, "_MAX_PARKED_PER_OUTAGE", 20)
    consumer = create_consumer(create_raising_handler(stream_sink.apply), name="ShortMaxAge")
    consumer.function.throttled = fault == "throttled"
    stream_sink.outage(1.5 * HOUR)
    schedule_writes(consumer, 1000, item_count=1000, seconds=1.5 * HOUR)
    consumer.run(1.5 * HOUR)
    consumer.function.throttled = False
    consumer.run(0.4 * HOUR)
    assert 0.7 * HOUR < consumer.iterator_age < HOUR
    assert_delivered_in_order(consumer, stream_sink)


@pytest.mark.slow
def test_nothing_is_abandoned_in_an_outage_of_hangs_longer_than_max_record_age(create_consumer, stream_sink):
    consumer = create_consumer(create_raising_handler(stream_sink.apply), name="ShortMaxAge")
    stream_sink.outage(1.5 * HOUR, None)
    schedule_writes(consumer, 500, item_count=100, seconds=1.5 * HOUR)
    consumer.run(1.9 * HOUR)
    assert_delivered_in_order(consumer, stream_sink)


@pytest.mark.slow
def test_nothing_is_abandoned_when_the_function_stays_slower_than_the_stream(create_consumer, stream_sink):
    consumer = create_consumer(record_handler(stream_sink.apply), name="ShortMaxAge")
    stream_sink.latency = 5
    schedule_writes(consumer, 5000, item_count=500, seconds=1.5 * HOUR)
    consumer.run(1.5 * HOUR)
    stream_sink.latency = 0
    consumer.run(10 * MINUTE)
    assert consumer.metrics.total("Parked") > 0
    assert_delivered_in_order(consumer, stream_sink)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Every", "Latest", "DirectSQS"])
def test_a_first_deployment_counts_expired_records_and_does_not_park_them(
    create_consumer, stream_sink, stream_clock, name
):
    table = ModelTable(ModelStream(stream_clock))
    for n in range(2400):
        table.put({"id": f"p{n}", "n": n})
        stream_clock.sleep(35.9)
    consumer = create_consumer(create_raising_handler(stream_sink.apply), name=name, table=table)
    consumer.poller.enabled = False
    consumer.run(5 * MINUTE)  # A new mapping takes minutes to start.
    consumer.poller.enabled = True
    consumer.run(5 * MINUTE)

    expired_count = sum(record.fate == "abandoned" for record in consumer.poller.history)
    assert 380 < expired_count == consumer.metrics.total("BeforeStart")
    assert (len(stream_sink.items), consumer.metrics.total("Parked")) == (2400 - expired_count - 2, 0)


def test_a_record_that_expires_after_the_first_deployment_is_parked(create_consumer, stream_sink):
    consumer = create_consumer(create_raising_handler(stream_sink.apply))
    consumer.relay_function.throttled = True
    consumer.table.put({"id": "p", "n": 1})
    consumer.run()
    assert consumer.parked["p"].cause.type == "RecordAgeExceeded"


def test_an_entry_point_may_filter_records_before_the_decorated_function(create_consumer, stream_sink):
    decorated = record_handler(stream_sink.apply)

    def handle_event(event, context):
        return decorated({"Records": [record for record in event["Records"] if Change(record).id != "p0"]}, context)

    consumer = create_consumer(decorated)
    stream_sink.outage(error=PoisonRecord)
    schedule_writes(consumer, 3, item_count=3)
    consumer.run(1)
    consumer.handler = handle_event
    stream_sink.restore()
    stream_sink.poison("p1")
    assert consumer.replay() == {"p0": "healed", "p1": "failing", "p2": "healed"}


def test_an_entry_point_may_return_its_event(create_consumer, stream_sink):
    consumer = create_consumer(
        lambda event, context: create_raising_handler(stream_sink.apply)(event, context) or event
    )
    stream_sink.poison("p1")
    schedule_writes(consumer, 3, item_count=3)
    consumer.run(1)
    stream_sink.restore()
    consumer.run(2 * MINUTE)
    assert_delivered_in_order(consumer, stream_sink)


@pytest.mark.slow
@pytest.mark.parametrize("record_count", [20, 5000])
@pytest.mark.parametrize("limit", [10, 2])
def test_twenty_shards_drain_under_a_low_concurrency_limit(create_consumer, stream_sink, limit, record_count):
    consumer = create_consumer(create_raising_handler(stream_sink.apply), shards=20, concurrency_limit=limit)
    stream_sink.latency = 0.001
    for n in range(record_count):
        consumer.table.put({"id": f"p{n % 2000}", "n": n}, shard=n % 20)
    consumer.run(10 * MINUTE)
    assert consumer.metrics.total("Throttles") > 0
    assert_delivered_in_order(consumer, stream_sink)


def test_the_stream_does_not_wait_for_replay(create_consumer, stream_sink, stream_clock):
    consumer = create_consumer(
        record_handler(lambda change: stream_clock.sleep(40 * change.is_replay) or stream_sink.apply(change))
    )
    stream_sink.poison("bad")
    consumer.table.put({"id": "bad", "n": 0})
    schedule_writes(consumer, 120, item_count=120, seconds=2 * MINUTE)
    consumer.run(2 * MINUTE)
    assert consumer.metrics.maximum("Duration", FunctionName=consumer.function.arn.split(":")[6]) >= 40_000
    assert consumer.iterator_age < 1


@pytest.mark.slow
def test_a_frequently_written_item_returns_to_live_delivery(create_consumer, stream_sink):
    consumer = create_consumer(create_raising_handler(stream_sink.apply))
    stream_sink.latency = 0.002
    stream_sink.outage(30, KeyError)
    schedule_writes(consumer, 6000, item_count=4, seconds=150)
    consumer.run(140)
    held_count = consumer.metrics.total("Held")
    consumer.run(11)
    assert 1000 < held_count == consumer.metrics.total("Held")
    assert_delivered_in_order(consumer, stream_sink)
