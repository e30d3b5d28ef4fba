"""Deployments that change the delivery or remove the relay while dead letters are stored."""

import pytest

from resilient_stream_runtime import Delivery, PoisonRecord, RetryLater
from tests.support.scenarios import (
    await_statuses,
    clear_failure,
    create_simulator_with_dead_letter,
    get_received_values,
    ingest_abandoned,
    inject_failure,
    run_scheduled_replays,
)
from tests.support.simulator import COMPOSITE_KEY_NAMES, Simulator

EVERY_CHANGE, LATEST_STATE = Delivery.EVERY_CHANGE, Delivery.LATEST_STATE


def create_simulator_with_dirty_blocked_item(*values):
    """Item "p" is dirty from LATEST_STATE, and has an ordered entry for each of `values` from EVERY_CHANGE."""
    simulator = create_simulator_with_dead_letter(LATEST_STATE)
    simulator.deploy(delivery=EVERY_CHANGE)
    simulator.start_batch(*(simulator.put_item("p", n) for n in values)).finish()
    return simulator


@pytest.mark.parametrize("next_step", ["replay is updated", "replay is not updated", "rollback"])
def test_no_stored_change_is_sent_after_a_newer_one(next_step):
    simulator = create_simulator_with_dead_letter(EVERY_CHANGE)
    simulator.deploy_relay(delivery=LATEST_STATE)
    simulator.start_batch(simulator.put_item("p", 2)).finish()
    if next_step == "replay is updated":
        simulator.deploy_replay(delivery=LATEST_STATE)
    if next_step == "rollback":
        simulator.deploy_relay(delivery=EVERY_CHANGE)
    run_scheduled_replays(simulator)
    assert (get_received_values(simulator), simulator.read_states()) == ([1, 2], {})


@pytest.mark.parametrize("can_read_relay", [True, False])
def test_ordered_entries_are_not_migrated_while_the_relay_may_use_every_change(can_read_relay):
    simulator = create_simulator_with_dead_letter(EVERY_CHANGE)
    simulator.start_batch(simulator.put_item("p", 2)).finish()
    simulator.deploy_replay(delivery=LATEST_STATE)
    simulator.should_inject_fault = lambda fault: fault == "deployment error" and not can_read_relay
    inject_failure(simulator, PoisonRecord)
    run_scheduled_replays(simulator)
    clear_failure(simulator)
    simulator.expire_leases_and_replay()
    assert get_received_values(simulator) == [1, 2]


@pytest.mark.parametrize(("keys", "item_ids"), [(("id",), ["p", "p"]), (COMPOSITE_KEY_NAMES, ["a|1", "a|2"])])
def test_a_switch_to_latest_state_unblocks_the_changes_behind_a_bad_record(keys, item_ids):
    simulator = create_simulator_with_dead_letter(EVERY_CHANGE, item_ids[0], keys=keys)
    simulator.start_batch(simulator.put_item(item_ids[1], 2), simulator.put_item(item_ids[0], 3)).finish()
    inject_failure(simulator, PoisonRecord, lambda change: change.new["n"] == 1)
    run_scheduled_replays(simulator, 30)
    simulator.deploy(delivery=LATEST_STATE)
    run_scheduled_replays(simulator, 2)
    assert (simulator.sink.items, simulator.read_states()) == (simulator.table.items(), {})
    assert simulator.backend.partitions.keys() <= {"state", "holds"}


@pytest.mark.parametrize("has_relay", [True, False])
def test_a_migrated_entry_keeps_its_cause_and_without_a_relay_its_image(has_relay):
    simulator = create_simulator_with_dead_letter(EVERY_CHANGE, "a|1", keys=COMPOSITE_KEY_NAMES)
    simulator.start_batch(*(simulator.put_item(f"a|{n}", n, text="x" * 300_000) for n in range(2, 7))).finish()
    if has_relay:
        simulator.deploy(delivery=LATEST_STATE)
    else:
        simulator.remove_relay()
    inject_failure(simulator, PoisonRecord)
    assert await_statuses(simulator.start_replay("a")) == ["unfinished"]
    states = [state for _, state in sorted(simulator.read_states().items())]
    assert [state.cause.type for state in states] == ["PoisonRecord", *["DeliveryChanged"] * 5]
    assert {bool(state.dirty.image_part_count) for state in states} == {not has_relay}


def test_the_items_of_a_migrated_collection_keep_its_retry_after():
    simulator = create_simulator_with_dead_letter(EVERY_CHANGE, "a|1", keys=COMPOSITE_KEY_NAMES)
    simulator.start_batch(simulator.put_item("a|2", 2)).finish()
    simulator.deploy(delivery=LATEST_STATE)
    inject_failure(simulator, RetryLater(retry_after_seconds=3600))
    assert await_statuses(simulator.start_replay("a")) == ["failing"]
    clear_failure(simulator)

    run_scheduled_replays(simulator, 5)
    assert simulator.sink.items == {}
    simulator.time += 3600
    run_scheduled_replays(simulator)
    assert simulator.sink.items == simulator.table.items()


def test_a_change_that_is_parked_during_the_migration_is_not_lost():
    simulator = create_simulator_with_dead_letter(EVERY_CHANGE)
    simulator.deploy(delivery=LATEST_STATE)
    inject_failure(simulator, PoisonRecord, lambda change: change.new["n"] == 1)
    replay = simulator.start_replay("p").run_to("after deployment read_relay_settings")
    simulator.deploy(delivery=EVERY_CHANGE)
    simulator.start_batch(record := simulator.put_item("p", 2)).finish()
    replay.finish()
    simulator.expire_leases_and_replay()
    assert record in [change.raw for change, _ in simulator.sink.log]


def test_a_dirty_item_is_reconciled_after_its_ordered_entries():
    simulator = create_simulator_with_dirty_blocked_item(2, 3)
    assert get_received_values(simulator) == []
    run_scheduled_replays(simulator)
    assert (get_received_values(simulator), simulator.read_states()) == ([2, 3, 3], {})


def test_a_dirty_item_is_reconciled_even_if_ordered_entries_keep_arriving():
    simulator = create_simulator_with_dirty_blocked_item(2)
    replay = simulator.start_replay("p")
    while not replay.dead:
        if replay.step().at == "after invoke" and len(simulator.event_record_counts) < 6:
            simulator.start_batch(simulator.put_item("p", simulator.tick() + 2)).finish()
    assert not simulator.read_states()["p"].dirty


def test_a_dirty_item_is_not_reconciled_while_an_ordered_entry_fails():
    simulator = create_simulator_with_dirty_blocked_item(2, 3)
    inject_failure(simulator, PoisonRecord, lambda change: change.new["n"] == 2)
    assert (await_statuses(simulator.start_replay("p")), get_received_values(simulator)) == (["failing"], [])


def test_discarding_an_ordered_entry_keeps_the_dirty_marker():
    simulator = create_simulator_with_dirty_blocked_item(2)
    inject_failure(simulator, PoisonRecord)
    assert await_statuses(simulator.start_replay("p")) == ["failing"]
    assert await_statuses(simulator.start_discard("p")) == ["discarded"]
    state = simulator.read_states()["p"]
    assert (state.ordered.entry_count, state.dirty.is_set) == (0, True)


def test_without_a_relay_the_item_is_read_from_the_table_instead_of_its_ordered_entries():
    simulator = create_simulator_with_dead_letter(EVERY_CHANGE)
    simulator.deployment.relay = None
    simulator.start_function({"Records": [simulator.put_item("p", 2)]}).finish()
    run_scheduled_replays(simulator, 2)
    assert (get_received_values(simulator), simulator.read_states()["p"].ordered.entry_count) == ([2], 1)

    simulator.remove_relay()
    run_scheduled_replays(simulator, 2)
    assert (get_received_values(simulator), simulator.read_states()) == ([2, 2], {})


def test_ordered_entries_are_not_migrated_while_a_relay_is_being_added():
    simulator = create_simulator_with_dead_letter(EVERY_CHANGE)
    simulator.deploy_replay(delivery=LATEST_STATE, relay="")
    inject_failure(simulator, PoisonRecord)
    run_scheduled_replays(simulator)
    state = simulator.read_states()["p"]
    assert (state.ordered.entry_count, state.dirty.is_set) == (1, False)


def test_under_latest_state_the_item_is_read_from_the_table_instead_of_its_abandoned_entries():
    simulator = Simulator(EVERY_CHANGE)
    ingest_abandoned(simulator, simulator.put_item("p", 1))
    simulator.start_batch(simulator.put_item("p", 2)).finish()
    simulator.deploy(delivery=LATEST_STATE)
    simulator.start_replay("p").finish()
    run_scheduled_replays(simulator)
    assert (get_received_values(simulator), simulator.read_states()) == ([2, 2], {})
