"""One run of automatic replay selects sequences at a time. No trigger is lost, and the rate limit holds."""

from collections import Counter

import pytest

from resilient_stream_runtime.ports import REPLAY_TRIGGER_MESSAGE
from resilient_stream_runtime.store import SchedulerState
from tests.support.scenarios import (
    NO_FAILURES,
    generate_item_ids,
    get_log_lines,
    inject_hang,
    inject_store_failure,
    park_ordered,
)

from .concurrent_simulator import ConcurrentSimulator


def park_untried(simulator, item_ids, entry_count=1):
    park_ordered(simulator, [simulator.put_item(item_id, n) for item_id in item_ids for n in range(entry_count)])


def record_senders(simulator):
    """Return a list that receives the process of the replay function for each invocation of the handler."""
    senders = []
    simulator.on_invocation_started = lambda caller: senders.append(caller.sandbox)
    return senders


def test_a_trigger_starts_replay_after_the_failure_messages_of_its_event_are_stored():
    simulator = ConcurrentSimulator("LATEST_STATE")
    message = simulator.abandon_records(simulator.put_item("p", 1))
    simulator.start_intake(message).finish()
    assert simulator.sink.items == {}
    message = simulator.abandon_records(simulator.put_item("q", 1))
    assert simulator.start_intake(REPLAY_TRIGGER_MESSAGE, message).finish().result == NO_FAILURES
    assert sorted(simulator.sink.items) == ["p", "q"]


def test_a_triggered_run_that_fails_logs_the_error_and_acknowledges_its_message(simulator):
    park_untried(simulator, ["p"])
    inject_store_failure(simulator, iter([True, *[False] * 9]).__next__)
    assert simulator.start_triggered_run().finish().result == NO_FAILURES
    assert [line["cause"] for line in get_log_lines(simulator, "triggered replay failed")] == ["InjectedFault"]


@pytest.mark.parametrize(
    "start_first_run", [ConcurrentSimulator.start_scheduled_run, ConcurrentSimulator.start_triggered_run]
)
def test_a_triggered_run_leaves_its_work_to_the_run_that_is_selecting(start_first_run):
    simulator = ConcurrentSimulator(records_per_second=1)
    park_untried(simulator, generate_item_ids("p", 10))
    senders, first_run = record_senders(simulator), start_first_run(simulator)
    simulator.run_for(3)
    park_untried(simulator, ["late"])
    second_run = simulator.start_triggered_run()
    simulator.run_for(0.1)
    assert second_run.outcome == "returned"
    simulator.run_for(8)
    assert (senders, first_run.outcome, simulator.read_states()) == ([first_run] * 11, "returned", {})
    assert simulator.read_scheduler()[:2] == ("", 0)


def test_a_scheduled_run_takes_over_from_an_earlier_run():
    simulator = ConcurrentSimulator(records_per_second=1)
    park_untried(simulator, generate_item_ids("p", 20))
    senders, first_run = record_senders(simulator), simulator.start_triggered_run()
    simulator.run_for(4.5)
    second_run = simulator.start_scheduled_run()
    simulator.run_for(2)
    assert first_run.outcome == "returned"
    senders.clear()
    simulator.run_for(20)
    assert (set(senders), len(simulator.sink.log), simulator.read_states()) == ({second_run}, 20, {})


@pytest.mark.parametrize(
    ("held_seconds", "is_scheduled", "takes_over"),
    [(1, False, False), (0, False, True), (60, True, True), (61, True, False)],
)
def test_a_run_takes_over_from_an_expired_holder_or_if_scheduled_from_an_older_one(
    simulator, held_seconds, is_scheduled, takes_over
):
    park_untried(simulator, ["p"])
    scheduler = SchedulerState("other", simulator.time + held_seconds, simulator.read_scheduler().deployment)
    simulator.store.coordination.save_scheduler(scheduler)
    (simulator.start_scheduled_run if is_scheduled else simulator.start_triggered_run)().finish()
    assert (len(simulator.sink.log), simulator.read_scheduler().holder) == ((1, "") if takes_over else (0, "other"))


def test_no_trigger_is_lost_whichever_step_the_selecting_run_has_reached():
    step_count, has_ended = 0, False
    while not has_ended:
        simulator = ConcurrentSimulator()
        park_untried(simulator, ["earlier"])
        first_run = simulator.start_triggered_run()
        for _ in range(step_count):
            first_run.step()
        step_count, has_ended = step_count + 1, first_run.dead
        park_untried(simulator, ["later"])
        simulator.start_triggered_run().finish()
        simulator.run_for(2)
        assert [change.id for change, _ in simulator.sink.log if change.id == "later"] == ["later"], step_count
        assert simulator.read_states() == {}


def test_a_triggered_run_starts_nothing_after_a_minute():
    simulator = ConcurrentSimulator(records_per_second=1)
    park_untried(simulator, ["p"], entry_count=100)
    started_at = simulator.time
    simulator.start_triggered_run().finish()
    state = simulator.read_states()["p"]
    assert (int(simulator.time - started_at), state.lease) == (61, None)
    assert 100 - state.dead_letter_count == len(simulator.sink.log) == 61


def test_a_triggered_run_leaves_a_hang_running_after_four_minutes(simulator):
    simulator.function_timeout = 400
    simulator.deploy_replay(function_timeout=400)
    simulator.get_replay_timeout = lambda: 900
    park_untried(simulator, ["p"])
    inject_hang(simulator)
    started_at = simulator.time
    simulator.start_triggered_run().finish()
    holder, expires_at = simulator.read_states()["p"].lease
    assert (int(simulator.time - started_at), holder, int(expires_at - started_at)) == (240, "running", 430)


@pytest.mark.parametrize(("key_count", "entry_count"), [(400, 1), (8, 100)], ids=["many keys", "long sequences"])
def test_the_rate_limit_holds_across_overlapping_runs(key_count, entry_count):
    simulator = ConcurrentSimulator(records_per_second=2)
    park_untried(simulator, generate_item_ids("p", key_count), entry_count)
    started_at, attempts = simulator.time, simulator.record_attempts(should_fail=lambda item_id: False)
    for _ in range(3):
        simulator.start_scheduled_run()
        for _ in range(6):
            simulator.run_for(10)
            simulator.start_triggered_run()
    records_per_minute = Counter(int(at - started_at) // 60 for _, at in attempts)
    assert [records_per_minute[minute] for minute in range(3)] == [pytest.approx(120, abs=6)] * 3


def test_a_long_sequence_is_drained_without_a_pause_when_the_next_run_takes_over():
    simulator = ConcurrentSimulator(records_per_second=2)
    park_untried(simulator, ["p"], entry_count=220)
    simulator.run_schedule(2)
    assert ([change.new["n"] for change, _ in simulator.sink.log], simulator.read_states()) == (list(range(220)), {})
