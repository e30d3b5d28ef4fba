"""The relay's deadlines, and its behavior with a slow function or overdue records."""

import pytest
from greenlet import getcurrent

from resilient_stream_runtime.relay.deadlines import Deadlines, compute_deadlines
from tests.support.scenarios import (
    NO_FAILURES,
    build_record,
    clear_failure,
    create_recording_simulator,
    deliver_batch,
    generate_item_ids,
    inject_hang,
    invoke_relay,
)
from tests.support.simulator import Simulator


@pytest.mark.parametrize(
    ("max_record_age", "oldest", "newest", "invoke", "retry", "overdue_at"),
    [
        # Times are in seconds from now.
        (72_000, 0, 0, 260, 240, 64_800),
        (3600, -2700, -2700, 180, 180, 180),
        (1000, -400, 0, 260, 100, 100),
        (1000, -600, -550, 50, -100, -100),
        (1000, -600, -600, 10, -100, -100),
    ],
)
def test_deadlines_depend_on_the_remaining_time_and_the_record_age(
    max_record_age, oldest, newest, invoke, retry, overdue_at
):
    now, records = 10_000, [build_record() for _ in range(3)]
    for record, offset in zip(records, (oldest, oldest, newest), strict=True):
        record.raw["dynamodb"]["ApproximateCreationDateTime"] = now + offset

    deadlines = compute_deadlines(records, now, remaining_seconds=360, max_record_age=max_record_age, wait_seconds=60)

    assert deadlines == Deadlines(
        now + invoke, now + retry, now + 240, now + 350, now + 360, now + overdue_at, wait_seconds=60
    )


def test_overdue_records_are_parked_without_an_attempt_for_a_period_after_a_failed_delivery():
    simulator, events = create_recording_simulator("record")
    inject_hang(simulator)
    simulator.max_record_age = 1000
    relay = simulator.create_relay()
    records = [simulator.put_item(item_id, 1) for item_id in "abcde"]
    simulator.time += 600
    for batch, idle_seconds in ((records[:2], 39), (records[2:3], 2), (records[3:4], 0)):
        assert invoke_relay(simulator, relay, batch) == NO_FAILURES
        clear_failure(simulator)
        simulator.time += idle_seconds
    assert (events, simulator.read_states().keys()) == (["ab", "d"], set("abc"))


@pytest.mark.parametrize(("style", "timeout_count"), [("record", 0), ("batch", 1), ("plain", 1)])
def test_a_function_that_is_too_slow_for_its_batch_size_times_out_at_most_once(style, timeout_count):
    simulator, processes = Simulator("EVERY_CHANGE", style=style), []
    simulator.register_process = lambda process: processes.append(process) or process
    simulator.sink.fault_hook = lambda change: getcurrent().sleep(0.2)
    assert deliver_batch(simulator, *generate_item_ids("p", 600)) is None
    assert (simulator.sink.items, simulator.read_states()) == (simulator.table.items(), {})
    assert [process.outcome for process in processes].count("timeout") == timeout_count


def test_the_relay_returns_a_checkpoint_before_its_timeout_if_the_function_is_slow():
    simulator = Simulator("EVERY_CHANGE")
    simulator.sink.fault_hook = lambda change: getcurrent().sleep(1)
    assert 200 < deliver_batch(simulator, *generate_item_ids("p", 1000)) == len(simulator.sink.items)
    assert not simulator.read_states()
