"""An `async def` handler returns while a task that it started is pending."""

import asyncio

import pytest

from resilient_stream_runtime import batch_handler, record_handler


class Client:
    """Starts its background tasks on first use, as connection pools and producers do."""

    def __init__(self):
        self.is_closed = False
        self.heartbeat_count = 0
        self._heartbeat = None
        self._workers = []

    async def connect(self):
        if self._heartbeat is None:
            self._heartbeat = asyncio.create_task(self._send_heartbeats())
            self._workers.append(asyncio.create_task(self._wait_for_work()))

    async def _send_heartbeats(self):
        while not self.is_closed:
            await asyncio.sleep(0.3)
            self.heartbeat_count += 1

    async def _wait_for_work(self):
        while not self.is_closed:
            await asyncio.gather(asyncio.sleep(3600))


def deliver_items(stream_consumer, handler, *item_ids):
    consumer = stream_consumer(handler)
    for item_id in item_ids:
        consumer.table.put({"id": item_id})
    consumer.run()
    return consumer


@pytest.fixture
def start_write(stream_sink):
    """A function that starts a write of `seconds`, and keeps a reference to it as asyncio's documentation advises."""
    pending = set()

    async def write(change, seconds):
        await asyncio.sleep(seconds)
        await stream_sink.apply_async(change)

    def start_task(change, seconds):
        pending.add(task := asyncio.create_task(write(change, seconds)))
        task.add_done_callback(pending.discard)

    return start_task


@pytest.mark.parametrize("seconds", [0.01, 3])
@pytest.mark.parametrize("takes_batches", [False, True])
def test_pending_write_is_awaited_and_its_failure_fails_the_record(
    stream_consumer, stream_sink, start_write, takes_batches, seconds
):
    async def handle_change(change):
        start_write(change, seconds)

    async def handle_changes(changes):
        for change in changes:
            start_write(change, seconds)

    stream_sink.poison("bad")
    handler = batch_handler(handle_changes) if takes_batches else record_handler(handle_change)
    consumer = deliver_items(stream_consumer, handler, "good", "bad")

    assert list(stream_sink.items) == ["good"]
    assert {item_id: summary.cause.type for item_id, summary in consumer.parked.items()} == {"bad": "PoisonRecord"}


def test_task_started_by_a_pending_task_is_awaited(stream_consumer, stream_sink, start_write):
    async def start_later(change):
        await asyncio.sleep(0.1)
        start_write(change, 0.1)

    async def handle_change(change):
        asyncio.create_task(start_later(change))  # noqa: RUF006

    deliver_items(stream_consumer, record_handler(handle_change), "item")

    assert list(stream_sink.items) == ["item"]


def test_write_that_exceeds_the_wait_is_cancelled_and_fails_its_record(stream_consumer, stream_sink, start_write):
    async def handle_change(change):
        if change.id == "slow":
            start_write(change, 30)
        else:
            await asyncio.sleep(40)

    consumer = deliver_items(stream_consumer, record_handler(handle_change), "slow")
    consumer.table.put({"id": "other"})
    consumer.run()

    assert "Await it" in consumer.parked["slow"].cause.message
    assert stream_sink.items == {}


def test_client_keeps_its_background_tasks_and_delays_only_the_first_call(stream_consumer, stream_sink, stream_clock):
    client, started_at = Client(), stream_clock.now()

    async def handle_change(change):
        await client.connect()
        await stream_sink.apply_async(change)

    consumer = deliver_items(stream_consumer, record_handler(handle_change), *"abcdefgh")

    assert (len(stream_sink.applied), consumer.parked) == (8, {})
    assert stream_clock.now() - started_at < 2
    assert client.heartbeat_count > 0
    assert not any(task.done() for task in (client._heartbeat, *client._workers))


def test_endless_task_keeps_running(stream_consumer, stream_sink, stream_clock):
    tasks, started_at = [], stream_clock.now()

    async def refresh_token():
        while True:
            await asyncio.sleep(60)

    async def handle_change(change):
        if not tasks:
            tasks.append(asyncio.create_task(refresh_token()))
        await stream_sink.apply_async(change)

    consumer = deliver_items(stream_consumer, record_handler(handle_change), "a", "b")

    assert (len(stream_sink.applied), consumer.parked, tasks[0].done()) == (2, {}, False)
    assert stream_clock.now() - started_at < 2
