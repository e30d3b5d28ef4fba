"""Write to the table of a `ModelConsumer`, and check what reached its `ModelSink`."""

from collections import defaultdict
from functools import partial

from resilient_stream_runtime import Change

MINUTE, HOUR, DAY = 60, 3600, 86_400


def schedule_writes(consumer, write_count, *, item_count, seconds=0):
    """Spread the writes evenly over `seconds`, and round-robin over the items. Each has its index as `n`."""
    started_at = consumer.clock.now()
    for index in range(write_count):
        item = {"id": f"p{index % item_count}", "n": index}
        consumer.driver.at(started_at + index * seconds / write_count, partial(consumer.table.put, item))


def assert_delivered_in_order(consumer, sink):
    """Assert that each item's changes reached `sink` without a gap, up to the newest. Redelivery is allowed."""
    indexes_by_id, last_indexes = defaultdict(dict), {}
    for record in consumer.poller.history:
        change = Change(record.entry.record)
        indexes = indexes_by_id[change.id]
        indexes[change.new["n"]] = len(indexes)
    for item_id, item in sink.applied:
        index = indexes_by_id[item_id][item["n"]]
        assert index <= last_indexes.get(item_id, -1) + 1, f"{item_id} skipped to n={item['n']}"
        last_indexes[item_id] = index
    assert sink.items == consumer.table.items()
    assert (consumer.parked, consumer.poller.failures) == ({}, [])


def get_applied_values(sink, item_id):
    return [item["n"] for applied_id, item in sink.applied if applied_id == item_id]


def put_order_lines(consumer, order, lines):
    """Write to a table whose partition key is `order` and whose sort key is `line`."""
    for line in lines:
        consumer.table.put({"order": order, "line": line})


def get_applied_lines(sink, order):
    """Return the lines of `order`, sorted by their first delivery."""
    return list(dict.fromkeys(item["line"] for _, item in sink.applied if item["order"] == order))
