"""Handlers that use Powertools' BatchProcessor, which continues after a failure, and deduplicate by event id."""

import pytest
from aws_lambda_powertools.utilities.batch import BatchProcessor, EventType, process_partial_response

from tests.support.workloads import HOUR, MINUTE


class DeduplicatingSink:
    def __init__(self, clock):
        self.applied = []
        self.rejected_until = {}
        self._clock = clock
        self._seen_ids = set()
        self._processor = BatchProcessor(event_type=EventType.DynamoDBStreams)

    def apply_record(self, record):
        if record.event_id in self._seen_ids:
            return
        item = record.dynamodb.new_image
        if self._clock.now() < self.rejected_until.get((item["id"], item["n"]), 0):
            raise ValueError("unknown currency")
        self.applied.append((item["id"], int(item["n"])))
        self._seen_ids.add(record.event_id)

    def handle_event(self, event, context):
        return process_partial_response(event, self.apply_record, self._processor, context)

    def handle_event_and_raise(self, event, context):
        if self.handle_event(event, context)["batchItemFailures"]:
            raise RuntimeError("some records failed")

    def get_values(self, item_id):
        return [value for applied_id, value in self.applied if applied_id == item_id]


@pytest.fixture
def sink(stream_clock):
    return DeduplicatingSink(stream_clock)


@pytest.mark.parametrize("entry_point", ["handle_event", "handle_event_and_raise"])
def test_a_failing_dead_letter_is_replayed_without_its_successors(create_consumer, sink, stream_clock, entry_point):
    sink.rejected_until["account", 1] = stream_clock.now() + HOUR
    consumer = create_consumer(getattr(sink, entry_point))
    for value in (1, 2, 3):
        consumer.table.put({"id": "account", "n": value})
        consumer.run(5 * MINUTE)
    assert sink.applied == []

    consumer.run(2 * HOUR)

    assert (sink.get_values("account"), consumer.parked) == ([1, 2, 3], {})


def test_each_key_of_a_replay_is_stopped_at_its_own_failing_dead_letter(create_consumer, sink, stream_clock):
    item_ids = ["a", "b", "c"]
    consumer = create_consumer(sink.handle_event)
    for index, item_id in enumerate(item_ids, 1):
        sink.rejected_until[item_id, 1] = stream_clock.now() + index * 10 * MINUTE
    for value in (1, 2, 3):
        for item_id in item_ids:
            consumer.table.put({"id": item_id, "n": value})
        consumer.run(MINUTE)

    consumer.run(HOUR)

    assert [sink.get_values(item_id) for item_id in item_ids] == [[1, 2, 3]] * 3


@pytest.mark.parametrize("entry_point", ["handle_event", "handle_event_and_raise"])
def test_a_retried_record_is_not_sent_with_its_successor_from_the_next_event(
    create_consumer, sink, stream_clock, entry_point
):
    sink.rejected_until = {("first", 1): stream_clock.now() + MINUTE, ("second", 1): stream_clock.now() + MINUTE}
    consumer = create_consumer(getattr(sink, entry_point))
    for item_id in ["first", *(f"healthy-{index}" for index in range(98)), "second"]:
        consumer.table.put({"id": item_id, "n": 1})
    consumer.table.put({"id": "second", "n": 2})

    consumer.run(10 * MINUTE)

    assert (sink.get_values("second"), consumer.parked) == ([1, 2], {})


def test_a_failing_abandoned_record_is_replayed_without_its_successors(create_consumer, sink, stream_clock):
    consumer = create_consumer(sink.handle_event, name="ShortMaxAge")
    consumer.relay_function.throttled = True
    for value in (1, 2, 3):
        consumer.table.put({"id": "account", "n": value})
    consumer.run(HOUR + 10 * MINUTE)
    sink.rejected_until["account", 1] = stream_clock.now() + MINUTE
    assert consumer.replay() == {"account": "failing"}

    consumer.run(2 * MINUTE)

    assert (consumer.replay(), sink.get_values("account")) == ({"account": "healed"}, [1, 2, 3])
