"""A silent bug is stopped with a live pause and undone with a redelivery, and nothing is lost or reordered."""

from collections import defaultdict
from functools import partial
from itertools import pairwise

import pytest

from resilient_stream_runtime import record_handler

MINUTE, HOUR = 60, 3600


def write_revisions(consumer, revisions, key_count=6, interval_seconds=MINUTE):
    for revision in revisions:
        for index in range(key_count):
            consumer.table.put({"id": f"p{index}", "revision": revision})
        consumer.run(interval_seconds)


def schedule_writes(consumer, revisions, interval_seconds):
    for step, revision in enumerate(revisions):
        for item_id in "p0", "p1":
            write = partial(consumer.table.put, {"id": item_id, "revision": revision})
            consumer.driver.at(consumer.clock.now() + step * interval_seconds, write)


def group_revisions(sink):
    revisions = defaultdict(list)
    for item_id, item in sink.applied:
        revisions[item_id].append(item and int(item["revision"]))
    return revisions


def is_gapless(revisions):
    """A key may rewind, since delivery is at least once. It must never skip forward."""
    return all(later <= earlier + 1 for earlier, later in pairwise(revisions))


def test_a_silent_bug_is_paused_fixed_redelivered_and_resumed(create_consumer, create_handler, stream_sink):
    consumer = create_consumer(create_handler(stream_sink.apply), shards=3)
    write_revisions(consumer, range(3))
    bug_deployed_at, consumer.handler = consumer.clock.now(), create_handler(lambda change: None)
    write_revisions(consumer, range(3, 6))
    consumer.stream.split()
    consumer.table.delete({"id": "p5"})
    write_revisions(consumer, range(6, 9), key_count=5)

    consumer.pause(live=True)
    consumer.run(5)
    invocation_count = consumer.function.invocations
    write_revisions(consumer, range(9, 12), key_count=5)
    consumer.handler = create_handler(stream_sink.apply)
    stream_sink.applied.clear()
    report = consumer.redeliver(since=bug_deployed_at)
    assert (report.record_count, report.enqueued_count, report.is_paused) == (49, 49, True)
    assert report.pending_count >= 49
    assert consumer.function.invocations == invocation_count

    consumer.resume()
    consumer.run(2 * MINUTE)
    revisions = group_revisions(stream_sink)
    assert revisions.pop("p5") == [3, 4, 5, None]
    assert [(values[:9], values[-1], is_gapless(values)) for values in revisions.values()] == 5 * [
        (list(range(3, 12)), 11, True)
    ]
    assert (stream_sink.items, consumer.parked) == (consumer.table.items(), {})


def test_a_redelivery_during_writes_ends_on_the_newest_change(create_consumer, create_handler, stream_sink):
    consumer = create_consumer(create_handler(stream_sink.apply), shards=2)
    since = consumer.clock.now()
    write_revisions(consumer, range(5))
    stream_sink.applied.clear()
    schedule_writes(consumer, range(5, 65), interval_seconds=2)

    assert consumer.redeliver(since=since).is_complete
    consumer.run(2 * MINUTE)

    revisions = group_revisions(stream_sink)
    assert all(map(is_gapless, revisions.values()))
    assert [set(revisions[item_id]) for item_id in ("p0", "p2")] == [set(range(65)), set(range(5))]
    assert (stream_sink.items, consumer.poller.failures) == (consumer.table.items(), [])


def test_a_pause_of_over_24_hours_loses_nothing(create_consumer, create_handler, stream_sink):
    consumer = create_consumer(create_handler(stream_sink.apply), shards=2)
    consumer.pause(live=True)
    consumer.faults.schedule_stopped = True  # It would only make 26 hours slow to run.
    write_revisions(consumer, range(52), key_count=10, interval_seconds=HOUR / 2)
    assert (consumer.function.invocations, consumer.poller.failures) == (0, [])
    assert consumer.iterator_age < 20 * HOUR

    consumer.faults.schedule_stopped = False
    consumer.resume()
    consumer.run(5 * MINUTE)
    assert list(group_revisions(stream_sink).values()) == 10 * [list(range(52))]
    assert not consumer.parked


@pytest.mark.parametrize(("new_event_ids", "expected_count"), [(False, 6), (True, 12)])
def test_a_handler_that_deduplicates_needs_new_event_ids(create_consumer, new_event_ids, expected_count):
    event_ids = set()
    consumer = create_consumer(record_handler(lambda change: event_ids.add(change.event_id)))
    since = consumer.clock.now()
    write_revisions(consumer, [1])

    assert consumer.redeliver(since=since, new_event_ids=new_event_ids).enqueued_count == 6
    assert len(event_ids) == expected_count


@pytest.mark.parametrize("name", ["Latest", "DirectS3"])
def test_under_latest_state_the_changed_items_are_resynced_with_no_wait(create_consumer, stream_sink, name):
    consumer = create_consumer(record_handler(stream_sink.apply), name=name)
    write_revisions(consumer, [1])
    since, consumer.handler = consumer.clock.now(), record_handler(lambda change: None)
    consumer.table.delete({"id": "p5"})
    write_revisions(consumer, [2, 3], key_count=2)
    consumer.handler, started_at = record_handler(stream_sink.apply), consumer.clock.now()
    stream_sink.applied.clear()

    report = consumer.redeliver(since=since)

    assert (report.is_complete, report.blocking_seconds) == (True, 0)
    assert consumer.clock.now() - started_at < 10
    assert group_revisions(stream_sink) == {"p0": [3], "p1": [3], "p5": [None]}


@pytest.mark.parametrize(
    ("name", "key", "expected_ids"),
    [
        ("ByItem", "a", ["1|a", "2|a"]),
        ("ByItem", '{"order": "a"}', ["1|a", "2|a"]),
        ("ByItem", "2|a", ["2|a"]),
        ("ByItem", {"order": "a", "line": 2}, ["2|a"]),
        ("ByItem", "1|b", ["1|1\\|b", "2|1\\|b", "1|b"]),
        ("Outbox", "a", ["1|a", "2|a"]),
        ("Outbox", {"order": "a", "line": 2}, ["1|a", "2|a"]),
        ("Outbox", "1|b", ["1|1\\|b", "2|1\\|b", "1|b", "2|b"]),
    ],
)
def test_a_key_selects_an_item_or_a_partition_key(create_consumer, stream_sink, name, key, expected_ids):
    consumer = create_consumer(record_handler(stream_sink.apply), name=name)
    since = consumer.clock.now()
    for order in "a", "1|b", "b":
        for line in 1, 2:
            consumer.table.put({"order": order, "line": line})
    consumer.run()
    stream_sink.applied.clear()

    assert consumer.redeliver(key, since=since).is_complete
    assert sorted(item_id for item_id, _ in stream_sink.applied) == sorted(expected_ids)


def test_a_redelivery_respects_the_filters(create_consumer, stream_sink):
    consumer = create_consumer(record_handler(stream_sink.apply), name="Customized")
    since = consumer.clock.now()
    for revision in 1, 2:
        consumer.table.put({"id": "p", "line": 1, "revision": revision})
    consumer.run()

    assert consumer.redeliver(since=since).enqueued_count == 1
    assert group_revisions(stream_sink) == {"p|1": [1, 1]}


def test_a_record_that_fails_again_is_reported_and_kept(create_consumer, stream_sink):
    consumer = create_consumer(record_handler(stream_sink.apply))
    since = consumer.clock.now()
    write_revisions(consumer, range(3))
    stream_sink.poison("p1")

    report = consumer.redeliver(since=since)

    assert (report.is_complete, report.pending_count, report.failing_count) == (False, 0, 3)
    assert consumer.redeliver("p2", since=since).is_complete
    assert list(consumer.parked) == ["p1"]


@pytest.mark.parametrize(
    ("age_seconds", "message"),
    [(25 * HOUR, "keeps records for 24 hours"), (-MINUTE, "in the future"), (-(10**12), "seconds since the epoch")],
)
def test_a_time_outside_the_stream_is_refused(create_consumer, age_seconds, message):
    consumer = create_consumer(record_handler(print))
    with pytest.raises(ValueError, match=message):
        consumer.redeliver(since=consumer.clock.now() - age_seconds)


def test_a_consumer_without_a_relay_refuses_a_live_pause(create_consumer):
    with pytest.raises(ValueError, match="Only a relay can pause"):
        create_consumer(record_handler(print), name="DirectS3").pause(live=True)


def test_a_redelivery_ends_although_new_shards_use_all_of_the_accounts_concurrency(create_consumer, stream_sink):
    consumer = create_consumer(record_handler(stream_sink.apply), concurrency_limit=2)
    since = consumer.clock.now()
    write_revisions(consumer, range(2))
    start = consumer.clock.now()
    consumer.driver.at(start + 20, consumer.stream.split)
    for index in range(6):
        consumer.driver.at(start + 30, partial(consumer.table.put, {"id": f"p{index}", "revision": 2}))

    with pytest.raises(RuntimeError, match="throttled"):
        consumer.redeliver(since=since)
    consumer.run(2 * HOUR)

    assert {record.fate for record in consumer.poller.history} == {"acknowledged"}
    assert stream_sink.items == consumer.table.items()
