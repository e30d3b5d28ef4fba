"""Races of `redeliver`, `pause --live`, `replay --record` and the limits on invocations. See test_races.py."""

from contextlib import suppress

import pytest
from greenlet import getcurrent

from resilient_stream_runtime import PoisonRecord, RetryLater
from resilient_stream_runtime.replay import requests
from tests.support.scenarios import (
    NO_FAILURES,
    await_statuses,
    clear_failure,
    generate_item_ids,
    get_received_values,
    inject_failure,
    inject_store_failure,
    park_ordered,
    record_events,
    run_scheduled_replays,
    send_request,
)
from tests.support.simulator import REPLAY_TIMEOUT, Simulator

from .mutations import OPERATOR_MUTATIONS
from .operator_invariants import build_edited_record, is_edited
from .race_registry import RaceRegistry, check_race

RACES = RaceRegistry()
requires_rules = RACES.requires_rules

CONTINUE_EVENT = requests.to_event(requests.ContinueRedelivery())
RESYNC_EVENT = requests.to_event(requests.ResyncStep("r", 0, 1))
LEASE_SECONDS = REPLAY_TIMEOUT + 20
SLOW_CALL_SECONDS = 6  # Longer than a pause takes to have effect.


def create_simulator_with_history(change_count, *, page_size=1):
    """The sink has received changes 1 to `change_count` of "p"."""
    simulator = Simulator("EVERY_CHANGE")
    simulator.deploy_replay(batch_size=1)
    simulator.failures.page_size = page_size
    for value in range(1, change_count + 1):
        simulator.start_batch(simulator.put_item("p", value)).finish()
        simulator.time += 1
    return simulator


def start_redelivery(simulator, first_value=1):
    """Return the process that enqueues from the change `first_value`, once it no longer has to wait."""
    since = simulator.sink.log[first_value - 1][0].version
    simulator.time = max(simulator.time, send_request(simulator, requests.StartRedelivery(since))["ready_at"])
    return simulator.start_replay_function(CONTINUE_EVENT)


def run_until(process, predicate):
    while not predicate():
        process.step()
    return process


def run_to_first_saved_page(simulator, redelivery):
    return run_until(redelivery, lambda: simulator.store.redeliveries.load().scan.selected_count)


def run_schedule_after_leases(simulator):
    """The stream must still have its records, so this advances the clock less than `expire_leases_and_replay`."""
    simulator.time += LEASE_SECONDS
    run_scheduled_replays(simulator, 2)


def retry_unacknowledged(simulator, relay, record):
    if relay.finish().result != NO_FAILURES:
        simulator.start_batch(record).finish()
    run_schedule_after_leases(simulator)


def assert_never_skips(simulator, newest_value):
    values = [change.new["n"] for change, _ in simulator.sink.received["p"]]
    assert all(value <= previous + 1 for previous, value in zip([0, *values], values, strict=False)), values
    assert values[-1] == newest_value
    assert not simulator.read_states()


@requires_rules("redelivery_closes_gate")
def crash_redelivery_before_a_live_change():
    simulator = create_simulator_with_history(6, page_size=4)
    run_to_first_saved_page(simulator, start_redelivery(simulator, first_value=2)).crash()
    seven = simulator.put_item("p", 7)
    relay = simulator.start_batch(seven).finish()
    run_schedule_after_leases(simulator)
    retry_unacknowledged(simulator, relay, seven)
    assert_never_skips(simulator, 7)


@requires_rules("schedule_continues_redelivery")
def crash_redelivery_of_a_key_that_never_changes_again():
    simulator = create_simulator_with_history(6, page_size=4)
    run_to_first_saved_page(simulator, start_redelivery(simulator, first_value=2)).crash()
    run_schedule_after_leases(simulator)
    assert get_received_values(simulator)[6:] == [2, 3, 4, 5, 6]


@requires_rules("redelivery_waits_for_relays")
def start_redelivery_while_a_live_invocation_runs():
    simulator = create_simulator_with_history(2)
    three = simulator.put_item("p", 3)
    relay = simulator.start_batch(three).run_to("before sink write")
    send_request(simulator, requests.StartRedelivery(simulator.sink.log[0][0].version))
    replay = simulator.start_scheduled_run()
    with suppress(RuntimeError):  # With the rule, nothing has been enqueued yet.
        replay.run_to("after sink write")
    relay.last_child.finish()
    replay.finish()
    run_schedule_after_leases(simulator)
    assert_never_skips(simulator, 3)


@requires_rules("no_parking_during_redelivery")
def park_between_two_pages_of_a_redelivery():
    simulator = create_simulator_with_history(2)
    three = simulator.put_item("p", 3)
    inject_failure(simulator, PoisonRecord)
    relay = simulator.start_batch(three).run_to("after invoke")
    clear_failure(simulator)
    redelivery = run_to_first_saved_page(simulator, start_redelivery(simulator))
    relay.finish()
    redelivery.finish()
    retry_unacknowledged(simulator, relay, three)
    assert_never_skips(simulator, 3)


@requires_rules("gate_keeps_redelivery_id", label=["after store query", "after invoke"])
def suspend_relay_for_a_whole_redelivery(label):
    simulator = create_simulator_with_history(2)
    three = simulator.put_item("p", 3)
    relay = simulator.start_batch(simulator.put_item("q", 1), three).run_to(label)
    start_redelivery(simulator).finish()
    replay = simulator.start_replay("p").run_to("after invoke")
    relay.finish()
    replay.finish()
    retry_unacknowledged(simulator, relay, three)
    assert_never_skips(simulator, 3)


@requires_rules("start_at_live_position")
def redeliver_from_a_time_that_live_delivery_has_not_reached():
    simulator = create_simulator_with_history(1)
    two = simulator.put_item("p", 2)
    simulator.time += 10
    three = simulator.put_item("p", 3)
    ready_at = send_request(simulator, requests.StartRedelivery(simulator.time))["ready_at"]
    relay = simulator.start_batch(two, three)
    run_until(relay, lambda: simulator.time >= ready_at)
    send_request(simulator, requests.ContinueRedelivery())
    simulator.start_replay("p").finish()
    relay.finish()
    run_schedule_after_leases(simulator)
    assert_never_skips(simulator, 3)


@requires_rules("save_cursor_after_entries")
def crash_redelivery_after_it_saves_its_cursor():
    simulator = create_simulator_with_history(3)
    run_to_first_saved_page(simulator, start_redelivery(simulator)).crash()
    run_schedule_after_leases(simulator)
    assert get_received_values(simulator) == [1, 2, 3, 1, 2, 3]


@requires_rules("read_parent_shard_first")
def redeliver_across_a_shard_split():
    simulator = create_simulator_with_history(2)
    simulator.stream.split()
    simulator.start_batch(simulator.put_item("p", 3)).finish()
    start_redelivery(simulator).finish()
    run_schedule_after_leases(simulator)
    assert_never_skips(simulator, 3)


@requires_rules("edit_replaces_every_copy", "edit_failing_copy_last")
def crash_edit_between_two_copies_of_its_record():
    simulator, attempts = Simulator("EVERY_CHANGE"), []
    record = simulator.put_item("p", 1)
    for _ in range(2):
        park_ordered(simulator, [record])

    def reject_original(change):
        attempts.append(is_edited(change))
        if not is_edited(change):
            raise PoisonRecord

    simulator.sink.fault_hook = reject_original
    state, edited = simulator.read_states()["p"], build_edited_record(record)
    event = requests.to_event(requests.ReplaceRecord(state.sequence_id, state.etag, edited))
    edit = simulator.start_replay_function(event, may_supply_records=True)
    run_until(edit, lambda: edited in simulator.load_records(state.sequence_id)).crash()
    run_schedule_after_leases(simulator)
    simulator.start_replay_function(event, may_supply_records=True).finish()
    assert attempts == sorted(attempts)
    assert not simulator.read_states()


def pause_during_slow_call(simulator, process, label):
    """Return the number of invocations that `process` starts afterwards."""
    process.run_to(label)
    send_request(simulator, requests.Pause(live=True))
    simulator.time += SLOW_CALL_SECONDS
    invocation_count = len(simulator.event_record_counts)
    process.finish()
    return len(simulator.event_record_counts) - invocation_count


@requires_rules("pause_stops_replay_batch")
def pause_during_a_resync_page():
    simulator = Simulator("LATEST_STATE")
    for item_id in "pq":
        simulator.put_item(item_id, 1)
    assert pause_during_slow_call(simulator, simulator.start_replay_function(RESYNC_EVENT), "after table scan") == 0
    send_request(simulator, requests.Resume())
    assert simulator.start_replay_function(RESYNC_EVENT).finish().result["done"]
    assert simulator.sink.items == simulator.table.items()


@requires_rules("pause_stops_inline_drain")
def pause_while_the_relay_drains_a_sequence():
    simulator = create_simulator_with_history(0)
    park_ordered(simulator, [simulator.put_item("p", value) for value in (1, 2)])
    three = simulator.put_item("p", 3)
    relay = simulator.start_batch(three)
    assert pause_during_slow_call(simulator, relay, "after invoke") == 0
    send_request(simulator, requests.Resume())
    retry_unacknowledged(simulator, relay, three)
    assert_never_skips(simulator, 3)


@requires_rules("pause_closes_gate", "check_gate_after_reservation")
def pause_while_the_relay_reserves_a_slot():
    simulator = Simulator("EVERY_CHANGE")
    simulator.deploy(max_rate=10)
    relay = simulator.start_batch(simulator.put_item("p", 1))
    assert pause_during_slow_call(simulator, relay, "after store advance_counter") == 0


@requires_rules("read_gate_per_batch")
def pause_before_the_clock_of_an_idle_relay_is_set_back():
    simulator = Simulator("EVERY_CHANGE")
    relay = simulator.create_relay()
    simulator.start_relay({"Records": [simulator.put_item("p", 1)]}, 5, relay).finish()
    send_request(simulator, requests.Pause(live=True))
    simulator.time += 12
    store_errors = iter([True])  # The relay does without the blocked-key index, with which it would read the gate.
    inject_store_failure(simulator, lambda: next(store_errors, False))
    simulator.start_relay({"Records": [simulator.put_item("p", 2)]}, -5, relay).finish()
    assert get_received_values(simulator) == [1]


@requires_rules("reservation_expires")
def resume_relays_together_after_their_slots():
    simulator = Simulator("EVERY_CHANGE")
    simulator.deploy(max_rate=1)
    start_times = record_events(simulator, lambda event: simulator.time)
    relays = [simulator.start_batch(simulator.put_item(item_id, 1)) for item_id in generate_item_ids("p", 3)]
    for relay in relays:
        relay.run_to("after store advance_counter").step()
    relays[0].finish()
    simulator.time += 3
    for relay in relays[1:]:
        relay.finish()
    assert start_times[2] - start_times[1] >= 1


@requires_rules("dirty_item_keeps_retry_after")
def convert_entries_of_a_key_that_must_wait():
    simulator, attempt_times = Simulator("LATEST_STATE"), []
    park_ordered(simulator, [simulator.put_item("p", 1)])

    def request_wait(change):
        attempt_times.append(getcurrent().now())
        raise RetryLater(retry_after_seconds=1000)

    simulator.sink.fault_hook = request_wait
    run_scheduled_replays(simulator, 3)
    assert len(attempt_times) == 1
    clear_failure(simulator)
    simulator.expire_leases_and_replay()
    assert simulator.sink.items == simulator.table.items()


@requires_rules("resync_page_waits_for_retry_after")
def retry_resync_page_whose_probe_must_wait():
    simulator = Simulator("LATEST_STATE")
    for item_id in "pqr":
        simulator.put_item(item_id, 1)
    start_times = record_events(simulator, lambda event: simulator.time)
    inject_failure(simulator, KeyError())
    resync = simulator.start_replay_function(RESYNC_EVENT).run_to("sleep")
    while resync.at != "sleep" or resync.wake_at < simulator.time + 1:
        resync.step()
    inject_failure(simulator, RetryLater(retry_after_seconds=100))
    start_times.clear()
    run_until(resync, lambda: len(start_times) == 2)
    assert start_times[1] - start_times[0] >= 100


def test_an_operator_can_replay_during_a_live_pause():
    simulator = Simulator("EVERY_CHANGE")
    park_ordered(simulator, [simulator.put_item("p", 1)])
    send_request(simulator, requests.Pause(live=True))
    assert await_statuses(simulator.start_replay("p")) == ["healed"]


def test_a_resync_step_that_cannot_read_the_gate_sends_nothing():
    simulator = Simulator("LATEST_STATE")
    simulator.put_item("p", 1)
    resync = simulator.start_replay_function(RESYNC_EVENT).run_to("after table scan")
    simulator.time += SLOW_CALL_SECONDS
    store_errors = iter([True])
    inject_store_failure(simulator, lambda: getcurrent().at == "before store query" and next(store_errors, False))
    assert (resync.finish().result["done"], simulator.sink.items) == (False, {})


@pytest.mark.parametrize(("race", "rule"), RACES.cases)
def test_race_passes_with_its_rule_and_fails_without_it(race, rule):
    check_race(race, rule)


def test_every_rule_has_a_race():
    assert RACES.list_rules() == OPERATOR_MUTATIONS.keys()
