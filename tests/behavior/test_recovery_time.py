"""Bad records do not delay other keys, a fix is detected soon, and retries until then are few."""

import pytest

from resilient_stream_runtime import PoisonRecord, batch_handler, record_handler
from tests.support.handler_styles import create_batch_handler, create_raising_handler
from tests.support.workloads import HOUR, MINUTE, assert_delivered_in_order, schedule_writes

for_each_delivery = pytest.mark.parametrize("name", ["Every", "Latest"])


@pytest.mark.slow
def test_records_that_always_time_out_delay_the_others_by_seconds(create_consumer, stream_sink, create_handler):
    consumer = create_consumer(create_handler(stream_sink.apply))
    for n in range(37, 2000, 100):
        stream_sink.poison(f"p{n}", TimeoutError)
    schedule_writes(consumer, 2000, item_count=2000)
    consumer.run(10)
    assert (len(stream_sink.items), len(consumer.parked)) == (1980, 20)


@pytest.mark.slow
def test_an_unavailable_sink_receives_each_record_once_and_then_only_probes(
    create_consumer, stream_sink, create_handler
):
    calls = []
    consumer = create_consumer(create_handler(lambda change: calls.append(change) or stream_sink.apply(change)))
    stream_sink.outage()
    schedule_writes(consumer, 300, item_count=300)
    consumer.run(30)
    assert len({change.id for change in calls}) == 300
    calls.clear()
    for index in range(10):  # Each makes the relay report the outage again.
        consumer.table.put({"id": f"later{index}", "n": 0})
        consumer.run(30)
    assert len([change for change in calls if change.id.startswith("p")]) <= 5 * 8


def test_the_batch_size_adapts_after_one_timeout_of_a_slow_batch_handler(create_consumer, stream_sink):
    consumer = create_consumer(create_batch_handler(stream_sink.apply), name="LargeBatch")
    stream_sink.latency = 0.1
    schedule_writes(consumer, 5000, item_count=5000)
    consumer.run(12 * MINUTE)
    assert (consumer.metrics.total("Errors"), consumer.metrics.total("Parked")) == (1, 0)
    assert_delivered_in_order(consumer, stream_sink)


@for_each_delivery
@pytest.mark.parametrize("failure_mode", ["raises", "returns", "hangs"])
def test_replay_isolates_the_record_that_makes_a_bulk_call_time_out(
    create_consumer, stream_sink, stream_clock, name, failure_mode
):
    def write_in_bulk(changes):
        if any(change.id == "p41" for change in changes):
            stream_clock.sleep(HOUR if failure_mode == "hangs" else 1)
            if failure_mode == "raises":
                raise TimeoutError
            return dict.fromkeys(changes, TimeoutError())
        for change in changes:
            stream_sink.apply(change)
        return {}

    consumer = create_consumer(batch_handler(lambda changes: dict.fromkeys(changes, PoisonRecord())), name=name)
    schedule_writes(consumer, 100, item_count=100)
    consumer.run(1)
    consumer.handler = batch_handler(write_in_bulk)
    consumer.replay()
    assert list(consumer.parked) == ["p41"]


@pytest.mark.slow
def test_frequently_written_keys_return_to_live_delivery_within_two_minutes_with_exact_metrics(
    create_consumer, stream_sink
):
    replay_flags = []
    consumer = create_consumer(
        record_handler(lambda change: stream_sink.apply(change) or replay_flags.append(change.is_replay))
    )
    stream_sink.latency = 0.001
    stream_sink.outage(22)
    schedule_writes(consumer, 15 * 150, item_count=5, seconds=150)
    consumer.run(22 + 2 * MINUTE)
    assert consumer.parked == {}
    consumer.run(10)
    stored_count = consumer.metrics.total("Parked") + consumer.metrics.total("Held")
    assert consumer.metrics.total("Replayed") == sum(replay_flags) == stored_count
    assert_delivered_in_order(consumer, stream_sink)


@pytest.mark.parametrize("write_count", [4, 100], ids=["idle table", "every key blocked"])
def test_without_a_live_success_the_end_of_an_outage_is_detected_within_a_fifth_of_its_duration(
    create_consumer, stream_sink, write_count
):
    consumer = create_consumer(create_raising_handler(stream_sink.apply))
    stream_sink.outage(HOUR)
    schedule_writes(consumer, write_count, item_count=4, seconds=write_count * 36)
    consumer.run(1.2 * HOUR + MINUTE)
    assert_delivered_in_order(consumer, stream_sink)


def raise_key_error(change):
    raise KeyError("price")


@pytest.mark.slow
@for_each_delivery
def test_the_fix_of_a_bad_deployment_is_detected_within_two_minutes(create_consumer, stream_sink, name):
    consumer = create_consumer(record_handler(raise_key_error), name=name)
    schedule_writes(consumer, 40, item_count=40)
    consumer.run(HOUR)
    consumer.handler = record_handler(stream_sink.apply)
    consumer.run(2 * MINUTE)
    assert_delivered_in_order(consumer, stream_sink)


@pytest.mark.slow
def test_a_deployment_that_fixes_one_of_many_dead_letters_triggers_its_replay(create_consumer, stream_sink):
    consumer = create_consumer(record_handler(raise_key_error))
    schedule_writes(consumer, 40, item_count=40)
    consumer.run(HOUR)
    consumer.handler = record_handler(lambda change: None if change.id == "p30" else raise_key_error(change))
    consumer.run(2 * MINUTE)
    assert len(consumer.parked) == 39
    assert "p30" not in consumer.parked


@pytest.mark.slow
@for_each_delivery
@pytest.mark.parametrize("error", [KeyError, None], ids=["unknown", "hanging"])
def test_a_successful_live_record_triggers_replay_after_an_outage(create_consumer, stream_sink, name, error):
    consumer = create_consumer(record_handler(stream_sink.apply), name=name)
    stream_sink.outage(error=error)
    schedule_writes(consumer, 8, item_count=8)
    consumer.run(3 * HOUR)
    stream_sink.restore()
    consumer.table.put({"id": "fresh", "n": 8})
    consumer.run(2 * MINUTE)
    assert_delivered_in_order(consumer, stream_sink)


@pytest.mark.slow
def test_the_end_of_an_outage_is_detected_when_only_some_records_use_the_sink(create_consumer, stream_sink):
    consumer = create_consumer(record_handler(lambda change: change.new["n"] % 2 and stream_sink.apply(change)))
    stream_sink.outage(HOUR, KeyError)
    schedule_writes(consumer, 100, item_count=100, seconds=HOUR)
    consumer.run(HOUR + 2 * MINUTE)
    assert (len(stream_sink.items), consumer.parked) == (50, {})


@pytest.mark.slow
def test_a_corrected_item_clears_its_dead_letter_within_a_minute(create_consumer):
    consumer = create_consumer(record_handler(lambda change: int(change.new["price"])), name="Latest")
    consumer.table.put({"id": "p", "price": "free"})
    consumer.run(2 * HOUR)
    consumer.table.put({"id": "p", "price": 5})
    consumer.run(MINUTE + 1)
    assert consumer.parked == {}


@pytest.mark.parametrize("error", [PoisonRecord, KeyError])
def test_live_successes_do_not_add_to_the_retries_of_a_bad_record(create_consumer, stream_sink, error):
    consumer = create_consumer(record_handler(stream_sink.apply))
    stream_sink.poison("bad", error)
    consumer.table.put({"id": "bad", "n": 0})
    schedule_writes(consumer, 100, item_count=10, seconds=3 * HOUR)
    consumer.run(HOUR)
    first_hour_attempts = consumer.parked["bad"].attempts
    consumer.run(2 * HOUR)
    assert first_hour_attempts <= 18
    assert consumer.parked["bad"].attempts - first_hour_attempts in (5, 6)  # 1.2 ** 6 is about 3.
