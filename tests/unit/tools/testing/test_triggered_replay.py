"""The kit's queue of replay triggers, its relay processes, and how `ModelConsumer` waits for automatic replay."""

from concurrent.futures import Future
from types import SimpleNamespace

import pytest

from resilient_stream_runtime import record_handler
from resilient_stream_runtime.ports import REPLAY_TRIGGER_SECONDS
from resilient_stream_tools.testing import ModelFunction
from resilient_stream_tools.testing.dead_letter_queue import ModelQueue
from resilient_stream_tools.testing.relay_pool import RelayPool


@pytest.fixture
def consumer(create_consumer, stream_sink):
    return create_consumer(record_handler(stream_sink.apply))


def park_item(consumer, sink, seconds=1):
    sink.poison("a")
    consumer.table.put({"id": "a"})
    consumer.run(seconds)


def test_a_trigger_is_invisible_until_its_delay_has_passed(stream_clock):
    queue = ModelQueue(stream_clock, visibility_timeout=60)
    queue.enqueue_replay_trigger()
    stream_clock.sleep(REPLAY_TRIGGER_SECONDS - 0.5)
    assert (queue.has_delayed_messages, queue.has_visible_messages) == (True, False)
    stream_clock.sleep(0.5)
    assert (queue.has_delayed_messages, queue.has_visible_messages) == (False, True)


def test_the_relay_starts_replay_after_the_delay(consumer, stream_sink):
    park_item(consumer, stream_sink, REPLAY_TRIGGER_SECONDS)
    assert consumer.replay_function.invocations == 0
    consumer.run(1)
    assert consumer.replay_function.invocations == 1


def test_the_queue_invokes_the_replay_function_twice_at_a_time(consumer, stream_sink, stream_clock):
    message_counts = []

    def handle_slowly(event, context):
        message_counts.append(len(event["Records"]))
        stream_clock.sleep(20)
        return {"batchItemFailures": []}

    consumer.replay_function.handler = handle_slowly
    for item_id in "abcd":
        stream_sink.poison(item_id)
        consumer.table.put({"id": item_id})
        consumer.run(3)
    assert message_counts == [1, 1]
    consumer.run()
    assert message_counts == [1, 1, 2]


@pytest.mark.parametrize("start_seconds", [0, 56, 59, 61])
def test_run_waits_for_the_first_automatic_attempt_even_if_the_schedule_makes_it(consumer, stream_sink, start_seconds):
    consumer.run(start_seconds)
    park_item(consumer, stream_sink)
    stream_sink.restore()

    consumer.run()

    assert (consumer.parked, list(stream_sink.items)) == ({}, ["a"])


def test_run_delivers_what_is_written_while_it_waits_for_replay(consumer, stream_sink, stream_clock):
    park_item(consumer, stream_sink)

    def write_slow_item():
        stream_sink.latency = 4
        consumer.table.put({"id": "b"})

    consumer.driver.at(stream_clock.now() + 4, write_slow_item)
    consumer.driver.at(stream_clock.now() + 5.5, lambda: consumer.table.put({"id": "c"}))
    consumer.run()

    assert list(stream_sink.items) == ["b", "c"]


def test_run_takes_no_time_on_an_idle_consumer(consumer, stream_clock):
    started_at = stream_clock.now()
    consumer.run()
    assert stream_clock.now() == started_at


def test_a_trigger_waits_while_intake_is_stalled(consumer, stream_sink):
    consumer.faults.intake_stalled = True
    park_item(consumer, stream_sink, seconds=None)
    stream_sink.restore()
    consumer.run(20)
    assert list(consumer.parked) == ["a"]

    consumer.faults.intake_stalled = False
    consumer.run()
    assert consumer.parked == {}


@pytest.mark.parametrize(
    ("method", "is_fixed", "expected_status"),
    [("replay", False, "failing"), ("replay", True, "healed"), ("discard", False, "discarded")],
)
def test_replay_and_discard_wait_for_an_automatic_attempt(consumer, stream_sink, method, is_fixed, expected_status):
    park_item(consumer, stream_sink)
    stream_sink.latency = 5
    consumer.run(7)
    assert consumer.parked["a"].is_leased
    if is_fixed:
        stream_sink.restore()

    assert getattr(consumer, method)("a") == {"a": expected_status}


def test_replay_does_not_wait_for_an_invocation_that_was_left_running(consumer, stream_sink, stream_clock):
    consumer.table.put({"id": "healthy"})
    consumer.run()
    stream_sink.outage(1, error=None)
    consumer.table.put({"id": "a"})
    consumer.run(15)
    started_at = stream_clock.now()

    assert consumer.replay() == {"a": "busy"}
    assert stream_clock.now() - started_at < 1


@pytest.mark.parametrize(
    ("seconds", "kind", "process_count"), [(1, "returned", 1), (-1, "error", 1), (99, "timeout", 2)]
)
def test_a_relay_process_is_reused_unless_it_timed_out(stream_clock, seconds, kind, process_count):
    processors = []

    def create_processor():
        processors.append(SimpleNamespace(process_batch=lambda event, _: stream_clock.sleep(event["seconds"])))
        return processors[-1]

    relay = ModelFunction(RelayPool(create_processor), stream_clock, timeout=10)

    assert relay({"seconds": seconds}).kind == kind
    assert relay({"seconds": 0}).kind == "returned"
    assert len(processors) == process_count


@pytest.mark.parametrize("is_in_task", [False, True])
def test_wait_for_any_returns_at_the_first_result_or_at_its_timeout(stream_clock, is_in_task):
    started_at, elapsed_seconds = stream_clock.now(), []

    def wait_repeatedly():
        slow, fast = (stream_clock.run_in_background(lambda n=n: stream_clock.sleep(n)) for n in (8, 3))
        # The last wait must not end at 8 s, when a future of the earlier waits is resolved.
        for futures, timeout_seconds in (([slow, fast], 1), ([slow, fast], 30), ([fast], 30), ([Future()], 7)):
            stream_clock.wait_for_any(futures, timeout_seconds)
            elapsed_seconds.append(stream_clock.now() - started_at)

    if is_in_task:
        stream_clock.wait(stream_clock.start(wait_repeatedly))
    else:
        wait_repeatedly()

    assert elapsed_seconds == [1, 3, 3, 10]
