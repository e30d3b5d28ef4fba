"""The function's real timeout is above the one in the template, as for an imported function or after a manual edit."""

import json

import pytest

from resilient_stream_runtime import Change
from tests.support.workloads import HOUR, MINUTE, get_applied_values


def build_slow_handler(sink, clock, delays):
    """Each call that writes the value 1 first sleeps for the next of `delays`."""

    def handle_event(event, context):
        for change in map(Change, event["Records"]):
            if change.new["n"] == 1 and delays:
                clock.sleep(delays.pop(0))
            sink.apply(change)

    return handle_event


def write_two_changes(consumer):
    for value in (1, 2):
        consumer.table.put({"id": "slow", "n": value})
        consumer.run(10)


def find_timeout_warnings(consumer):
    lines = map(json.loads, consumer.relay_function.logs)
    return [line for line in lines if "timeout=" in line.get("message", "")]


@pytest.mark.parametrize("is_raised_later", [False, True])
@pytest.mark.parametrize(("timeout", "duration"), [(200, 150), (900, 800), (1800, 1700)])
@pytest.mark.parametrize("name", ["Every", "Latest"])
def test_a_long_invocation_does_not_overwrite_a_newer_change(
    create_consumer, stream_sink, stream_clock, name, timeout, duration, is_raised_later
):
    consumer = create_consumer(build_slow_handler(stream_sink, stream_clock, [duration]), name=name)
    if is_raised_later:
        consumer.table.put({"id": "earlier", "n": 0})
        consumer.run()
    consumer.function.timeout = timeout
    write_two_changes(consumer)
    consumer.table.put({"id": "other", "n": 0})

    consumer.run(8 * MINUTE)
    assert "other" in stream_sink.items
    consumer.run(HOUR)

    assert (stream_sink.items, consumer.parked) == (consumer.table.items(), {})
    if name == "Every":
        assert get_applied_values(stream_sink, "slow") in ([1, 2], [1, 1, 2])
    assert bool(find_timeout_warnings(consumer)) == (timeout > 200)


def test_an_invocation_that_ends_before_the_relay_deadline_is_not_repeated(create_consumer, stream_sink, stream_clock):
    consumer = create_consumer(build_slow_handler(stream_sink, stream_clock, [150]))
    consumer.function.timeout = 200
    write_two_changes(consumer)
    consumer.run()

    assert (get_applied_values(stream_sink, "slow"), consumer.metrics.total("Parked")) == ([1, 2], 0)


def test_an_invocation_that_runs_past_the_replay_timeout_blocks_operator_commands_on_its_key(
    create_consumer, stream_sink, stream_clock
):
    consumer = create_consumer(build_slow_handler(stream_sink, stream_clock, [0, 0, 1500]))
    consumer.faults.schedule_stopped = consumer.faults.intake_stalled = True
    consumer.function.timeout = 1800
    stream_sink.poison("slow", ValueError)
    write_two_changes(consumer)
    stream_sink.restore()

    assert consumer.replay() == {"slow": "failing"}
    assert "timeout=" in consumer.parked["slow"].setback.message
    consumer.run(10 * MINUTE)
    assert consumer.replay() == consumer.discard("slow") == {"slow": "busy"}
    consumer.run(HOUR)
    assert (consumer.replay(), get_applied_values(stream_sink, "slow")) == ({"slow": "healed"}, [1, 1, 2])


def test_an_item_is_repaired_if_its_invocation_runs_past_a_resync(create_consumer, stream_sink, stream_clock):
    consumer = create_consumer(build_slow_handler(stream_sink, stream_clock, [0, 1500]), name="Latest")
    consumer.function.timeout = 1800
    consumer.table.put({"id": "slow", "n": 1})
    consumer.run()

    consumer.resync()
    consumer.table.put({"id": "slow", "n": 2})
    consumer.run(HOUR)

    assert (stream_sink.items, consumer.parked) == (consumer.table.items(), {})
