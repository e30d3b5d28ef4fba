"""The order of the items that share a partition key. The table's keys are `order` and `line`."""

import pytest

from resilient_stream_runtime import batch_handler, record_handler
from tests.support.handler_styles import create_raising_handler
from tests.support.workloads import MINUTE, get_applied_lines, put_order_lines


@pytest.mark.parametrize("error", [ConnectionError, KeyError])
@pytest.mark.parametrize("seconds", [1, 10 * MINUTE])
def test_an_outbox_keeps_its_order_through_an_outage(create_consumer, stream_sink, create_handler, error, seconds):
    consumer = create_consumer(create_handler(stream_sink.apply), name="Outbox", shards=4)
    stream_sink.outage(seconds, error)
    for line in range(1, 13):
        put_order_lines(consumer, "order#1", [line])
        consumer.run(0.11)
    consumer.run(2 * seconds + 2 * MINUTE)
    assert (get_applied_lines(stream_sink, "order#1"), consumer.parked) == (list(range(1, 13)), {})


def test_a_bad_item_blocks_only_its_partition_key(create_consumer, stream_sink, create_handler):
    consumer = create_consumer(create_handler(stream_sink.apply), name="Outbox")
    stream_sink.poison("2|a")
    for lines in ([1, 2, 3], [4]):
        for line in lines:
            put_order_lines(consumer, "a", [line])
            put_order_lines(consumer, "b", [line])
        consumer.run(1)
    assert (get_applied_lines(stream_sink, "a"), get_applied_lines(stream_sink, "b")) == ([1], [1, 2, 3, 4])
    assert {order: summary.letters for order, summary in consumer.parked.items()} == {"a": 3}

    assert consumer.discard("a") == {"a": "discarded"}
    consumer.run(MINUTE)
    assert get_applied_lines(stream_sink, "a") == [1, 3, 4]


def test_replay_stops_at_the_first_failing_item_of_a_partition_key(create_consumer, stream_sink, create_handler):
    consumer = create_consumer(create_handler(stream_sink.apply), name="Outbox")
    stream_sink.poison("1|a")
    put_order_lines(consumer, "a", [1, 2, 3, 4])
    consumer.run(1)
    stream_sink.restore()
    stream_sink.poison("3|a")
    assert (consumer.replay(), get_applied_lines(stream_sink, "a")) == ({"a": "failing"}, [1, 2])


def test_a_bad_item_blocks_only_itself_when_ordered_by_item(create_consumer, stream_sink):
    consumer = create_consumer(record_handler(stream_sink.apply), name="ByItem")
    stream_sink.poison("2|a")
    put_order_lines(consumer, "a", [1, 2, 3])
    consumer.run(1)
    assert (get_applied_lines(stream_sink, "a"), list(consumer.parked), consumer.function.invocations) == (
        [1, 3],
        ["2|a"],
        1,
    )


@pytest.mark.parametrize(("name", "expected_sizes"), [("Outbox", [2, 2, 2]), ("ByItem", [6])])
def test_a_batch_handler_receives_one_change_per_ordering_key_in_each_call(create_consumer, name, expected_sizes):
    batches = []
    consumer = create_consumer(batch_handler(batches.append), name=name)
    put_order_lines(consumer, "a", [1, 2, 3])
    put_order_lines(consumer, "b", [1, 2, 3])
    consumer.run()
    assert [len(changes) for changes in batches] == expected_sizes


def test_an_entry_point_that_rebuilds_the_event_keeps_the_order(create_consumer, stream_sink):
    decorated = record_handler(stream_sink.apply)
    consumer = create_consumer(lambda event, context: decorated({"Records": event["Records"]}, context), name="Outbox")
    stream_sink.poison("2|a")
    put_order_lines(consumer, "a", [1, 2, 3])
    put_order_lines(consumer, "b", [2, 3, 4])
    consumer.run(1)
    assert (get_applied_lines(stream_sink, "a"), get_applied_lines(stream_sink, "b")) == ([1], [2, 3, 4])


@pytest.mark.parametrize(("old_name", "new_name"), [("Outbox", "ByItem"), ("ByItem", "Outbox")])
def test_order_by_can_change_while_dead_letters_are_stored(create_consumer, stream_sink, template, old_name, new_name):
    consumer = create_consumer(create_raising_handler(stream_sink.apply), name=old_name)
    stream_sink.poison("1|a")
    consumer.table.put({"order": "a", "line": 1, "n": 1})
    consumer.run(1)
    consumer.deploy(template, name=new_name)
    consumer.table.put({"order": "a", "line": 1, "n": 2})
    consumer.run(3 * MINUTE)
    assert [summary.letters for summary in consumer.parked.values()] == [2]

    stream_sink.restore()
    consumer.run(5 * MINUTE)
    assert ([item["n"] for _, item in stream_sink.applied], consumer.parked) == ([1, 2], {})


@pytest.mark.slow
def test_abandoned_records_of_a_partition_key_are_replayed_in_order(create_consumer, stream_sink):
    consumer = create_consumer(create_raising_handler(stream_sink.apply), name="Outbox")
    consumer.relay_function.throttled = True
    put_order_lines(consumer, "a", range(1, 13))
    consumer.run()
    assert (consumer.replay(), get_applied_lines(stream_sink, "a")) == ({"a": "healed"}, list(range(1, 13)))
