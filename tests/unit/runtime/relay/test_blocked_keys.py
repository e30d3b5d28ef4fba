"""How the relay finds the blocked keys of a batch, and drains short sequences inline."""

import pytest

from resilient_stream_runtime import Delivery, PoisonRecord
from resilient_stream_runtime.store import blocked_keys
from resilient_stream_runtime.store.serialization import STATE_SORT_KEY
from tests.support.scenarios import (
    POISON_CAUSE,
    clear_failure,
    create_simulator_with_dead_letter,
    deliver_batch,
    generate_item_ids,
    get_log_lines,
    get_received_values,
    inject_failure,
    park_dirty,
    park_items,
    park_ordered,
    record_event_fields,
    run_scheduled_replays,
)
from tests.support.simulator import COMPOSITE_KEY_NAMES, Simulator


@pytest.mark.parametrize(
    ("order_by", "partition_key", "key_id", "attributes"),
    [("PARTITION_KEY", "pk", "a", ["pk"]), ("ITEM", None, "a|1", ["pk", "sk"])],
)
def test_an_inline_drain_sends_a_replay_event_and_stores_its_failure(order_by, partition_key, key_id, attributes):
    simulator = Simulator("EVERY_CHANGE", keys=COMPOSITE_KEY_NAMES, order_by=order_by)
    event_fields = record_event_fields(simulator)
    park_ordered(simulator, [simulator.put_item("a|1", 1)], partition_key=partition_key)
    inject_failure(simulator, PoisonRecord)

    simulator.start_batch(simulator.put_item("a|1", 2), simulator.put_item("b|1", 1)).finish()

    live_fields = {"resilientStreamOrderBy": attributes}
    assert event_fields == [live_fields | {"resilientStreamReplay": {"delivery": "EVERY_CHANGE"}}, live_fields]
    state = simulator.read_states()[key_id]
    assert (state.ordered.entry_count, state.cause.type) == (2, "PoisonRecord")


def test_a_key_stays_blocked_if_the_inline_drain_cannot_claim_it():
    simulator = Simulator("EVERY_CHANGE")
    park_ordered(simulator, [simulator.put_item("p", 1)])
    commit_failures = iter([True])
    simulator.should_delay_commit = lambda commit: next(commit_failures, False)
    assert deliver_batch(simulator, "p") is None
    assert (simulator.read_states()["p"].ordered.entry_count, simulator.event_record_counts) == (2, [])
    assert get_log_lines(simulator, "draining a sequence failed")[0]["cause"] == "InjectedFault"


def test_a_key_stays_blocked_while_the_relay_drains_another():
    simulator = Simulator("EVERY_CHANGE")
    park_ordered(simulator, [simulator.put_item("failing", 1)], POISON_CAUSE)
    park_ordered(simulator, [simulator.put_item("drainable", 2)])
    simulator.start_batch(simulator.put_item("failing", 3), simulator.put_item("drainable", 4)).finish()
    assert (get_received_values(simulator), simulator.read_states()["failing"].ordered.entry_count) == ([2, 4], 2)


def test_a_key_stays_blocked_while_a_change_bypasses_the_dirty_marker_of_another():
    simulator = create_simulator_with_dead_letter("EVERY_CHANGE", "blocked")
    simulator.deploy_relay(delivery=Delivery.LATEST_STATE)
    park_dirty(simulator, [simulator.put_item("dirty", 2)], POISON_CAUSE)
    simulator.start_batch(simulator.put_item("blocked", 3), simulator.put_item("dirty", 4)).finish()
    assert (get_received_values(simulator), simulator.read_states()["blocked"].ordered.entry_count) == ([4], 2)


def count_state_reads(simulator, item_ids):
    """Deliver a batch of `item_ids`, and return how many states the relay read."""
    read, all_keys = simulator.backend.read, []
    simulator.backend.read = lambda keys: all_keys.extend(keys) or read(keys)
    assert deliver_batch(simulator, *item_ids) is None
    del simulator.backend.read
    return sum(sort_key == STATE_SORT_KEY for _, sort_key in all_keys)


@pytest.mark.slow
def test_finding_blocked_keys_costs_one_small_query_with_1000_other_keys_blocked():
    simulator = Simulator("EVERY_CHANGE")
    assert count_state_reads(simulator, generate_item_ids("p", 1000)) == 0

    park_items(simulator, generate_item_ids("bad", 1000))
    inject_failure(simulator, PoisonRecord, lambda change: change.id.startswith("bad"))
    run_scheduled_replays(simulator)
    # One read shows that the key is blocked, and one precedes the append.
    assert count_state_reads(simulator, [*generate_item_ids("p", 999), "bad7"]) == 2
    assert sum(row.size + len(row.key[1]) for row in simulator.backend.partitions["holds"].values()) < 2 * 4096

    clear_failure(simulator)
    simulator.expire_leases_and_replay()
    assert simulator.store.blocked_keys.read_fingerprints("Relay") == set()
    assert len(simulator.backend.partitions["holds"]) == 1


def test_the_relay_reads_states_only_while_the_index_is_over_capacity(monkeypatch):
    monkeypatch.setattr(blocked_keys, "MAX_FINGERPRINTS", 100)
    simulator = Simulator("EVERY_CHANGE")
    park_items(simulator, generate_item_ids("bad", 101))
    simulator.store.blocked_keys.refresh("Relay", simulator.time, item_count=101)
    assert count_state_reads(simulator, generate_item_ids("p", 50)) == 50

    simulator.expire_leases_and_replay(2)
    assert count_state_reads(simulator, generate_item_ids("p", 50)) == 0
