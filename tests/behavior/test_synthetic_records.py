"""Under LATEST_STATE, replay and resync send synthetic records, which must work with handlers for real ones."""

import re
from operator import attrgetter

import pytest

from resilient_stream_runtime import Change, PoisonRecord, record_handler
from tests.support.handler_styles import create_raising_handler
from tests.support.workloads import MINUTE


def deduplicate_changes(sink, get_id):
    seen_ids = set()

    def apply_change(change):
        if get_id(change) not in seen_ids:
            sink.apply(change)
            seen_ids.add(get_id(change))

    return apply_change


@pytest.mark.slow
@pytest.mark.parametrize("id_attribute", ["event_id", "sequence_number"])
def test_a_deduplicating_handler_applies_every_replay_and_resync(create_consumer, stream_sink, id_attribute):
    consumer = create_consumer(
        create_raising_handler(deduplicate_changes(stream_sink, attrgetter(id_attribute))), name="Latest"
    )
    stream_sink.outage(30, KeyError)
    for n in range(300):
        consumer.table.put({"id": f"p{n}"})
    consumer.run(3 * MINUTE)
    assert (consumer.metrics.total("Replayed"), stream_sink.items) == (300, consumer.table.items())

    for _ in range(2):
        stream_sink.items.clear()
        consumer.resync()
        assert stream_sink.items == consumer.table.items()


def test_a_handler_that_skips_lower_sequence_numbers_applies_a_replay_and_later_changes(create_consumer, stream_sink):
    max_sequence_numbers = {}

    def apply_change(change):
        if int(change.sequence_number) > max_sequence_numbers.get(change.id, 0):
            stream_sink.apply(change)
            max_sequence_numbers[change.id] = int(change.sequence_number)

    consumer = create_consumer(create_raising_handler(apply_change), name="Latest")
    for n, is_down in enumerate([False, True, False]):
        stream_sink.outage(10 * is_down, PoisonRecord)
        consumer.table.put({"id": "p", "n": n})
        consumer.run(3 * MINUTE)
    assert [item["n"] for _, item in stream_sink.applied] == [0, 1, 1, 2]


def test_a_replayed_stream_record_keeps_its_event_id(create_consumer, stream_sink):
    event_ids = []
    consumer = create_consumer(
        record_handler(lambda change: event_ids.append(change.event_id) or stream_sink.apply(change))
    )
    stream_sink.poison("p")
    first, second = (consumer.table.put({"id": "p", "n": n}).record["eventID"] for n in (1, 2))
    consumer.run(1)
    stream_sink.restore()
    consumer.replay()
    assert event_ids == [first, first, second]


def test_a_synthetic_record_has_the_fields_of_a_stream_record(create_consumer, stream_sink):
    events = []
    consumer = create_consumer(lambda event, context: events.append(event["Records"]), name="Latest")
    for n in range(20):
        consumer.table.put({"id": f"p{n}"})
    consumer.run()
    consumer.resync()

    (real_record, *_), synthetic_records = events
    sequence_numbers = [int(record["dynamodb"]["SequenceNumber"]) for record in synthetic_records]
    assert sequence_numbers == sorted(set(sequence_numbers))
    assert [record["eventName"] for record in synthetic_records] == ["INSERT", "MODIFY"] * 20
    constant_fields = real_record.keys() - {"eventID", "eventName", "dynamodb"}
    for record in synthetic_records:
        old_image = {"OldImage"} if record["eventName"] == "MODIFY" else set()
        assert record.keys() == real_record.keys()
        assert record["dynamodb"].keys() == real_record["dynamodb"].keys() | old_image
        assert all(record[name] == real_record[name] for name in constant_fields)
        assert record["dynamodb"]["StreamViewType"] == real_record["dynamodb"]["StreamViewType"]
        assert re.fullmatch(r"[0-9a-f]{32} \d{21,40}", f"{record['eventID']} {record['dynamodb']['SequenceNumber']}")
        assert record["dynamodb"]["SizeBytes"] > 0


def create_old_image_handler(sink, ttl_flags):
    """Return a handler that keys the sink by the attribute `kind`, so a delete needs the old image."""

    def handler(event, context):
        for record in event["Records"]:
            change = Change(record)
            if record["eventName"] == "REMOVE":
                sink.delete(record["dynamodb"]["OldImage"]["kind"]["S"])
                ttl_flags.append(change.is_ttl_expiry)
            else:
                sink.upsert(change.new["kind"], change.new)

    return handler


@pytest.mark.parametrize("name", ["Latest", "DirectS3"])
@pytest.mark.parametrize("padding_bytes", [0, 300_000])
def test_a_delete_parked_in_an_outage_keeps_its_old_image(create_consumer, stream_sink, name, padding_bytes):
    consumer = create_consumer(create_old_image_handler(stream_sink, ttl_flags := []), name=name)
    consumer.table.put({"id": "p", "kind": "book", "text": "x" * padding_bytes})
    consumer.run()
    stream_sink.outage(30)
    consumer.table.expire({"id": "p"})
    consumer.run(3 * MINUTE)
    assert (stream_sink.items, consumer.parked, ttl_flags) == ({}, {}, [True])


@pytest.mark.parametrize("name", ["Latest", "DirectS3"])
def test_a_parked_item_that_is_then_deleted_is_replayed_as_a_delete(create_consumer, stream_sink, name):
    consumer = create_consumer(create_old_image_handler(stream_sink, []), name=name)
    stream_sink.outage(20, PoisonRecord)
    consumer.table.put({"id": "p", "kind": "book"})
    consumer.run(30)
    assert list(consumer.parked) == ["p"]
    consumer.table.delete({"id": "p"})
    consumer.run(MINUTE)
    assert (stream_sink.items, consumer.parked) == ({}, {})


def test_a_handler_that_mutates_a_record_does_not_change_its_dead_letter(create_consumer, stream_sink, create_handler):
    def apply_payment(change):
        amount = change.raw["dynamodb"]["NewImage"].pop("amount", {"N": "0"})
        stream_sink.upsert(change.id, int(amount["N"]))

    consumer = create_consumer(create_handler(apply_payment))
    stream_sink.outage(30)
    consumer.table.put({"id": "payment", "amount": 250})
    consumer.run(3 * MINUTE)
    assert (consumer.metrics.total("Replayed"), stream_sink.applied) == (1, [("payment", 250)])


def test_a_live_write_during_a_long_replay_has_the_higher_version(create_consumer, stream_sink):
    handler = record_handler(lambda change: stream_sink.upsert(change.id, change.new, version=change.version))
    consumer = create_consumer(handler, name="Latest")
    stream_sink.poison("a")
    consumer.table.put({"id": "a", "n": 1})
    consumer.run()
    stream_sink.restore()
    stream_sink.latency = 30
    consumer.run(61)
    stream_sink.latency = 0
    consumer.table.put({"id": "a", "n": 2})
    consumer.run(60)
    assert ({value["n"] for _, value in stream_sink.applied}, consumer.parked) == ({2}, {})

    stream_sink.upsert("a", "older", version=0)
    assert stream_sink.items["a"]["n"] == 2
