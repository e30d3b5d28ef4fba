"""Ordered entries from before a time at which no relay blocked their keys are sent only on request."""

import pytest

from resilient_stream_runtime import PoisonRecord
from resilient_stream_runtime.store import EntryType, Owner
from tests.support.scenarios import (
    await_statuses,
    clear_failure,
    crash_after_steps,
    get_received_values,
    ingest_abandoned,
    inject_failure,
    park_ordered,
    run_scheduled_replays,
)
from tests.support.simulator import COMPOSITE_KEY_NAMES, MAX_DELAY_SECONDS, Simulator


def create_simulator(*item_ids, **options):
    """The relay has parked a change of each of `item_ids`, with `n` from 1, and the schedule has run since."""
    simulator = Simulator("EVERY_CHANGE", **options)
    inject_failure(simulator, PoisonRecord)
    simulator.start_batch(*(simulator.put_item(item_id, n) for n, item_id in enumerate(item_ids, 1))).finish()
    run_scheduled_replays(simulator, 2)
    clear_failure(simulator)
    return simulator


def deliver_directly(simulator, item_id, n):
    simulator.start_function({"Records": [simulator.put_item(item_id, n)]}).finish()
    simulator.time += 10


def deploy_new_relay(simulator, *, seconds_ago=0, name="Test", mapping_id=""):
    simulator.deployment.relay_updated_at = simulator.time - seconds_ago
    simulator.deployment.deleted_mapping_ids = {simulator.settings.mapping_id} - {mapping_id}
    simulator.deploy(name=name, is_store_external=True)
    simulator.deploy_replay(relay="NewRelay", mapping_id=mapping_id)
    simulator.time += 10


def bypass_relay(simulator, *, run_count=1):
    simulator.deployment.is_bypassed = lambda: True
    run_scheduled_replays(simulator, run_count)
    simulator.deployment.is_bypassed = lambda: False


def count_entries(simulator, item_id="p"):
    state = simulator.read_states()[item_id]
    return state.ordered.entry_count, state.abandoned.entry_count


@pytest.mark.parametrize("name", ["Test", "Renamed"])
@pytest.mark.parametrize("mapping_id", ["", "new"])
def test_a_consumer_that_is_added_again_does_not_send_the_earlier_entries(name, mapping_id):
    simulator = create_simulator("p", "p")
    deliver_directly(simulator, "p", 3)
    deploy_new_relay(simulator, name=name, mapping_id=mapping_id)
    simulator.expire_leases_and_replay()

    assert (get_received_values(simulator), count_entries(simulator)) == ([3], (0, 2))
    assert await_statuses(simulator.start_replay("p")) == ["overtaken"]
    assert await_statuses(simulator.start_replay("p", overtaken=True)) == ["rewound"]
    assert get_received_values(simulator) == [3, 1, 2]


def test_an_abandoned_entry_keeps_its_cause_and_counts_as_never_replayed():
    simulator = create_simulator("p", "p")
    deploy_new_relay(simulator)
    run_scheduled_replays(simulator)

    state = simulator.read_states()["p"]
    causes = [entry.cause.type for entry in simulator.store.entries.iter_all(state.sequence_id)]
    assert (causes, state.cause.kind, state.retry.last_attempt_at) == (
        ["PoisonRecord", "RelayBypassed"],
        "abandoned",
        0,
    )


def test_an_operators_replay_sends_the_entries_that_nothing_has_overtaken():
    simulator = create_simulator("p", "p")
    deploy_new_relay(simulator)

    assert (await_statuses(simulator.start_replay("p")), get_received_values(simulator)) == (["healed"], [1, 2])


@pytest.mark.parametrize("is_paused", [False, True])
def test_the_schedule_records_a_bypass_even_if_no_entry_is_due(is_paused):
    simulator = create_simulator("p")
    inject_failure(simulator, PoisonRecord, lambda change: change.new["n"] == 1)
    simulator.expire_leases_and_replay(1)
    clear_failure(simulator)
    simulator.store.backlog.set_paused(is_paused)
    deliver_directly(simulator, "p", 2)
    bypass_relay(simulator)
    simulator.store.backlog.set_paused(False)
    simulator.expire_leases_and_replay()

    assert (get_received_values(simulator), count_entries(simulator)) == ([2], (0, 1))


def test_an_operators_replay_records_a_bypass():
    simulator = create_simulator("p")
    deliver_directly(simulator, "p", 2)
    simulator.deployment.is_bypassed = lambda: True
    assert await_statuses(simulator.start_replay("p")) == ["unfinished"]
    simulator.deployment.is_bypassed = lambda: False

    assert (await_statuses(simulator.start_replay("p")), get_received_values(simulator)) == (["overtaken"], [2])


@pytest.mark.parametrize("has_new_relay", [False, True])
def test_the_relay_drains_no_earlier_entry_and_later_changes_are_still_delivered(has_new_relay):
    simulator = Simulator("EVERY_CHANGE")
    run_scheduled_replays(simulator)
    park_ordered(simulator, [simulator.put_item("p", 1)])
    deliver_directly(simulator, "p", 2)
    if has_new_relay:
        deploy_new_relay(simulator)
    else:
        simulator.store.ownership.record_bypass(simulator.time - 5)

    simulator.start_batch(simulator.put_item("p", 3)).finish()
    assert get_received_values(simulator) == [2]
    run_scheduled_replays(simulator)
    simulator.start_batch(simulator.put_item("p", 4)).finish()

    assert (get_received_values(simulator), count_entries(simulator)) == ([2, 3, 4], (0, 1))


def test_a_new_relay_drains_its_own_entries_once_replay_has_claimed_the_store():
    simulator = create_simulator("old")
    deploy_new_relay(simulator)
    run_scheduled_replays(simulator)
    park_ordered(simulator, [simulator.put_item("p", 1)])

    simulator.start_batch(simulator.put_item("p", 2)).finish()

    assert get_received_values(simulator) == [1, 2]


@pytest.mark.parametrize("has_earlier_entry", ["abandoned", "ordered", None])
def test_a_record_from_before_the_gap_that_is_parked_after_it_stays_ordered(has_earlier_entry):
    simulator = create_simulator("p" if has_earlier_entry == "ordered" else "other")
    if has_earlier_entry == "abandoned":
        ingest_abandoned(simulator, simulator.put_item("p", 1))
    lagging_record = simulator.put_item("p", 2)
    simulator.time += 10
    deploy_new_relay(simulator)
    run_scheduled_replays(simulator)
    inject_failure(simulator, PoisonRecord)
    simulator.start_batch(lagging_record).finish()
    clear_failure(simulator)
    run_scheduled_replays(simulator, 2)

    assert get_received_values(simulator) == [2]


def test_a_later_entry_that_fails_keeps_blocking_its_key():
    simulator = create_simulator("p")
    deploy_new_relay(simulator)
    simulator.start_batch(simulator.put_item("p", 2)).finish()
    inject_failure(simulator, PoisonRecord)
    run_scheduled_replays(simulator, 3)

    assert count_entries(simulator) == (1, 1)
    clear_failure(simulator)
    bypass_relay(simulator)
    simulator.expire_leases_and_replay()
    assert (get_received_values(simulator), count_entries(simulator)) == ([], (0, 2))


def test_the_entries_of_a_collection_stay_in_its_sequence():
    simulator = create_simulator("a|1", "a|2", keys=COMPOSITE_KEY_NAMES)
    deliver_directly(simulator, "a|3", 3)
    deploy_new_relay(simulator)
    simulator.expire_leases_and_replay()

    assert (list(simulator.read_states()), count_entries(simulator, "a")) == (["a"], (0, 2))
    assert get_received_values(simulator) == [3]


def test_under_latest_state_the_item_is_read_from_the_table_instead():
    simulator = create_simulator("p")
    deliver_directly(simulator, "p", 2)
    deploy_new_relay(simulator)
    simulator.deploy(delivery="LATEST_STATE")
    run_scheduled_replays(simulator, 2)

    assert (get_received_values(simulator), simulator.read_states()) == ([2, 2], {})


def test_a_crash_at_any_step_of_the_conversion_loses_nothing_and_sends_nothing():
    for step_count in range(1, 1000):
        simulator = create_simulator("p", "p")
        records = simulator.load_records(*simulator.build_sequence_ids("p"))
        deliver_directly(simulator, "p", 3)
        deploy_new_relay(simulator)
        process = simulator.start_replay("p")
        if not crash_after_steps(process, step_count):
            assert step_count > 20
            return
        simulator.time += MAX_DELAY_SECONDS
        run_scheduled_replays(simulator)

        abandoned = simulator.load_records(*simulator.build_sequence_ids("p"), EntryType.ABANDONED)
        assert {record["eventID"] for record in abandoned} == {record["eventID"] for record in records}
        assert (get_received_values(simulator), count_entries(simulator)[0]) == ([3], 0)
    pytest.fail("The request did not end.")


def test_a_conversion_that_reaches_the_deadline_sends_nothing():
    simulator = create_simulator("p")
    deliver_directly(simulator, "p", 2)
    deploy_new_relay(simulator)
    process = simulator.start_replay("p").run_to("after deployment is_relayed")
    simulator.time += 270

    assert (await_statuses(process), count_entries(simulator)) == (["unfinished"], (1, 0))
    assert (await_statuses(simulator.start_replay("p")), get_received_values(simulator)) == (["overtaken"], [2])


@pytest.mark.parametrize("mapping_id", ["", "new"])
def test_a_renamed_consumer_whose_relay_overlapped_the_old_one_replays_automatically(mapping_id):
    simulator = create_simulator("p", "p")
    deploy_new_relay(simulator, seconds_ago=90, name="Renamed", mapping_id=mapping_id)
    run_scheduled_replays(simulator)

    assert (get_received_values(simulator), simulator.read_states()) == ([1, 2], {})


def test_a_rename_does_not_hide_an_earlier_bypass():
    simulator = create_simulator("p")
    simulator.store.backlog.set_paused(True)
    bypass_relay(simulator)
    run_scheduled_replays(simulator, 2)
    simulator.store.backlog.set_paused(False)
    deploy_new_relay(simulator, seconds_ago=90, name="Renamed")
    simulator.expire_leases_and_replay()

    assert (get_received_values(simulator), count_entries(simulator)) == ([], (0, 1))


@pytest.mark.parametrize("is_store_external", [False, True])
@pytest.mark.parametrize(("relay", "expected_values"), [("Relay", [1]), ("NewRelay", [])])
def test_a_store_of_an_earlier_release_is_guarded_if_its_index_names_this_relay(
    is_store_external, relay, expected_values
):
    simulator = Simulator("EVERY_CHANGE")
    simulator.store.ownership.claim(Owner("Test", ""), lambda _owner: True, simulator.now)
    park_ordered(simulator, [simulator.put_item("p", 1)])
    simulator.time += 10
    simulator.deployment.relay_updated_at = simulator.time
    simulator.deploy_replay(relay=relay, is_store_external=is_store_external)
    run_scheduled_replays(simulator)

    assert get_received_values(simulator) == expected_values


def test_a_failure_to_read_the_mapping_records_neither_a_guard_nor_a_bypass():
    simulator = create_simulator("p")
    owner = simulator.store.ownership.read()
    simulator.should_inject_fault = lambda fault: fault == "deployment error"
    simulator.store.backlog.set_paused(True)

    assert simulator.start_scheduled_run().finish().outcome == "returned"
    assert simulator.store.ownership.read() == owner


def test_an_empty_store_records_no_guard():
    simulator = Simulator("EVERY_CHANGE")
    run_scheduled_replays(simulator, 2)

    assert simulator.store.ownership.read() == Owner("Test", "", "Relay", simulator.stream.arn)
