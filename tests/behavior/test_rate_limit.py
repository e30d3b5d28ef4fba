"""`max_records_per_second` keeps all shards within a sink's quota, and `retry_after_seconds` is honored."""

from collections import deque
from functools import cache

import pytest

from resilient_stream_runtime import Change, RetryLater, record_handler
from resilient_stream_tools.testing import default_template
from tests.support.handler_styles import create_batch_handler

QUOTA, LOCKOUT_SECONDS = 50, 30


class QuotaSink:
    """Rejects a request past `QUOTA` in any second, and then every request for `LOCKOUT_SECONDS`."""

    def __init__(self, clock):
        self.accepted_times, self.rejected_times, self.item_ids = [], [], set()
        self.locked_until = 0
        self._clock, self._window = clock, deque(maxlen=QUOTA)

    def apply(self, change):
        now = self._clock.now()
        if now >= self.locked_until and len(self._window) == QUOTA and self._window[0] > now - 1:
            self.locked_until = now + LOCKOUT_SECONDS
        if now < self.locked_until:
            self.rejected_times.append(now)
            raise RetryLater("429", retry_after_seconds=self.locked_until - now)
        self._window.append(now)
        self.accepted_times.append(now)
        self.item_ids.add(change.id)

    def compute_rate(self):
        return len(self.accepted_times) / (self.accepted_times[-1] - self.accepted_times[0])


def create_per_record_handler(apply_change):
    """A plain handler that builds the per-record response itself, as one in another language would."""

    def handler(event, context):
        failed = []
        for record in event["Records"]:
            try:
                apply_change(Change(record))
            except RetryLater as error:
                failure = {"kind": "transient", "retryAfterSeconds": error.retry_after_seconds}
                failed.append({"eventID": record["eventID"], **failure})
        return {"resilientStream": {"failed": failed}}

    return handler


with_retry_after_handlers = pytest.mark.parametrize(
    "create_handler",
    [record_handler, create_batch_handler, create_per_record_handler],
    ids=["record", "batch", "plain"],
)


@cache
def synthesize_template(**props):
    return default_template(max_records_per_second=QUOTA, **props)


def write_items(consumer, count, prefix="p"):
    for index in range(count):
        consumer.table.put({"id": f"{prefix}{index}"})


def test_eight_shards_use_the_quota_without_exceeding_it(stream_consumer, stream_clock, create_handler):
    sink = QuotaSink(stream_clock)
    consumer = stream_consumer(create_handler(sink.apply), synthesize_template(), shards=8)
    write_items(consumer, 6000)
    consumer.run()

    assert (len(sink.item_ids), sink.rejected_times, consumer.metrics.total("Parked")) == (6000, [], 0)
    assert sink.compute_rate() >= 45


def test_live_delivery_a_redelivery_and_a_resync_share_one_limit(stream_consumer, stream_clock):
    sink = QuotaSink(stream_clock)
    consumer = stream_consumer(record_handler(sink.apply), synthesize_template(delivery="LATEST_STATE"), shards=4)
    since = stream_clock.now()
    write_items(consumer, 400)
    consumer.run()
    consumer.pause()
    consumer.redeliver(since=since)
    sink.accepted_times.clear()

    consumer.resume()
    write_items(consumer, 400, prefix="new")
    consumer.run(1)
    consumer.resync()
    consumer.run(60)

    assert len(sink.accepted_times) >= 400 + 400 + 800
    assert (sink.rejected_times, consumer.parked) == ([], {})


def test_no_limit_costs_no_write(create_consumer, stream_sink):
    consumer = create_consumer(record_handler(stream_sink.apply))
    write_items(consumer, 100)
    consumer.run()
    assert (len(stream_sink.items), consumer.requests["UpdateItem"]) == (100, 0)


@with_retry_after_handlers
def test_a_key_is_not_called_inside_its_retry_after(create_consumer, stream_clock, create_handler):
    attempt_times, applied_ids = [], []

    def apply_change(change):
        if change.id == "limited":
            attempt_times.append(stream_clock.now())
            if len(attempt_times) == 1:
                raise RetryLater(retry_after_seconds=600)
        applied_ids.append(change.id)

    consumer = create_consumer(create_handler(apply_change))
    consumer.table.put({"id": "limited"})
    consumer.run(30)
    consumer.table.put({"id": "limited", "revision": 2})
    consumer.table.put({"id": "other"})
    consumer.run(30)
    assert applied_ids == ["other"]

    consumer.run(660)
    assert applied_ids == ["other", "limited", "limited"]
    assert 600 <= attempt_times[1] - attempt_times[0] <= 660


@with_retry_after_handlers
def test_calls_stop_within_two_seconds_of_a_lockout_of_all_keys(stream_consumer, stream_clock, create_handler):
    """Another client has exhausted the quota. A shard learns that only from its own first three rejections."""
    sink = QuotaSink(stream_clock)
    consumer = stream_consumer(create_handler(sink.apply), synthesize_template(), shards=8)
    write_items(consumer, 600)
    consumer.run(5)
    locked_at, sink.locked_until = stream_clock.now(), stream_clock.now() + LOCKOUT_SECONDS
    consumer.run(70)

    assert (len(sink.item_ids), consumer.parked) == (600, {})
    assert 0 < len(sink.rejected_times) <= 8 * 3
    assert max(sink.rejected_times) - locked_at < 2
