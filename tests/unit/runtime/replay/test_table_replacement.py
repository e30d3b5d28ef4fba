"""Dead letters whose table has been deleted, or replaced by one with another key schema."""

import pytest

from resilient_stream_runtime import Delivery, PoisonRecord
from resilient_stream_runtime.model.errors import CauseKind
from resilient_stream_runtime.model.record import StreamRecord
from resilient_stream_runtime.replay.redelivery.config_migration import quarantine_mismatched_entries
from resilient_stream_runtime.store import DeadLetter, EntryType, create_lease
from resilient_stream_tools.testing import ModelTable, stream_record
from resilient_stream_tools.testing.memory_adapters import MemoryTable
from tests.support.scenarios import (
    ERROR_CAUSE,
    await_statuses,
    clear_failure,
    create_simulator_with_dead_letter,
    get_log_lines,
    get_received_values,
    ingest_abandoned,
    inject_failure,
    park_ordered,
    run_scheduled_replays,
)
from tests.support.simulator import Simulator


def replace_table(simulator, *, update_replay=True):
    """The key attribute of the new table is "sku" instead of "id"."""
    simulator.table = ModelTable(simulator.stream, keys=["sku"])
    simulator.source_table = MemoryTable(simulator.table)
    simulator.deploy_relay(table="New")
    if update_replay:
        simulator.deploy_replay(table="New")


@pytest.mark.parametrize("delivery", Delivery)
def test_a_dead_letter_with_another_key_schema_is_quarantined_and_blocks_nothing(delivery):
    simulator = create_simulator_with_dead_letter(delivery)
    replace_table(simulator)
    inject_failure(simulator, PoisonRecord)
    simulator.start_batch(simulator.put_item("q", 2)).finish()
    clear_failure(simulator)
    run_scheduled_replays(simulator, 2)
    simulator.start_batch(simulator.put_item("p", 3)).finish()

    assert simulator.sink.items == simulator.table.items()
    (notice,) = simulator.read_states().values()
    assert (notice.item_id, notice.cause.kind, notice.dead_letter_count) == ("p", CauseKind.KEY_SCHEMA_MISMATCH, 1)
    (payload,) = simulator.load_records(notice.sequence_id)
    assert (payload.get("keys") or payload["dynamodb"]["Keys"]) == {"id": {"S": "p"}}


def test_the_changes_behind_a_quarantined_entry_are_delivered():
    simulator = create_simulator_with_dead_letter("EVERY_CHANGE")
    replace_table(simulator)
    simulator.start_batch(simulator.put_item("p", 2), simulator.put_item("p", 3)).finish()
    run_scheduled_replays(simulator, 2)
    assert get_received_values(simulator) == [2, 3]
    assert [state.dead_letter_count for state in simulator.read_states().values()] == [1]


def test_no_entry_is_skipped_if_the_key_schemas_alternate():
    simulator = Simulator("EVERY_CHANGE")
    old_records = [stream_record({"id": "p"}, new={"n": n}) for n in (1, 3)]
    replace_table(simulator)
    park_ordered(simulator, [old_records[0], simulator.put_item("p", 2), old_records[1], simulator.put_item("p", 4)])
    run_scheduled_replays(simulator, 5)
    (notice,) = simulator.read_states().values()
    assert get_received_values(simulator) == [2, 4]
    assert (notice.cause.kind, notice.dead_letter_count) == (CauseKind.KEY_SCHEMA_MISMATCH, 2)


def test_only_mismatched_entries_are_quarantined_from_a_sequence_of_large_records():
    simulator, text = Simulator("EVERY_CHANGE"), "x" * 200_000
    old_records = [simulator.put_item("p", n, text=text) for n in (1, 2, 3, 5, 6, 7)]
    replace_table(simulator)
    park_ordered(simulator, [*old_records[:3], simulator.put_item("p", 4, text=text), *old_records[3:]])
    simulator.start_replay("p").finish()
    assert sorted(state.dead_letter_count for state in simulator.store.backlog.scan_states()) == [3, 4]
    run_scheduled_replays(simulator)
    (notice,) = simulator.store.backlog.scan_states()
    assert (get_received_values(simulator), notice.dead_letter_count, notice.keys) == ([4], 6, {})


def test_an_abandoned_entry_with_another_key_schema_is_quarantined():
    simulator = Simulator("EVERY_CHANGE")
    ingest_abandoned(simulator, simulator.put_item("p", 1))
    replace_table(simulator)
    assert await_statuses(simulator.start_replay("p", overtaken=True)) == ["not replayable"]
    assert get_received_values(simulator) == []
    assert simulator.read_states()["p"].cause.kind == CauseKind.KEY_SCHEMA_MISMATCH


@pytest.mark.parametrize("delivery", Delivery)
def test_dead_letters_of_the_new_table_wait_until_the_replay_function_is_updated(delivery):
    simulator = Simulator(delivery)
    old_table = simulator.source_table
    replace_table(simulator, update_replay=False)
    inject_failure(simulator, PoisonRecord)
    simulator.start_batch(simulator.put_item("p", 1)).finish()
    clear_failure(simulator)
    new_table, simulator.source_table = simulator.source_table, old_table
    run_scheduled_replays(simulator, 2)

    simulator.source_table = new_table
    simulator.deploy_replay(table="New")
    run_scheduled_replays(simulator)
    assert (get_received_values(simulator), simulator.read_states()) == ([1], {})


def test_ordered_entries_are_replayed_even_if_the_table_is_unavailable():
    simulator = create_simulator_with_dead_letter("EVERY_CHANGE")
    simulator.should_inject_fault = lambda fault: fault == "table error"
    run_scheduled_replays(simulator)
    assert get_received_values(simulator) == [1]
    assert get_log_lines(simulator, "describing the table failed")[0]["cause"] == "InjectedFault"


@pytest.mark.parametrize(
    ("entry_type", "expected_ordered", "expected_abandoned"),
    [
        (EntryType.ORDERED, ["sku", "id"], ["id", "sku", "id"]),
        (EntryType.ABANDONED, ["id", "sku", "id"], ["sku"]),
    ],
)
def test_quarantine_takes_a_prefix_of_ordered_entries_and_any_abandoned_entry(
    entry_type, expected_ordered, expected_abandoned
):
    simulator = Simulator("EVERY_CHANGE")
    store, lease = simulator.store, create_lease(simulator.time + 60)
    for create in (DeadLetter.create_ordered, DeadLetter.create_abandoned):
        records = [StreamRecord(stream_record({name: "p"}, new={})) for name in ("id", "sku", "id")]
        store.park([create(record, ERROR_CAUSE) for record in records])
    (state,) = store.claim(simulator.build_sequence_ids("p"), lease, only_due=False)

    quarantine_mismatched_entries(store, lease, state.sequence_id, entry_type, lambda keys: "sku" in keys)

    for remaining_type, expected in ((EntryType.ORDERED, expected_ordered), (EntryType.ABANDONED, expected_abandoned)):
        entries = store.entries.iter_all(state.sequence_id, remaining_type)
        assert [name for entry in entries for name in entry.record.keys] == expected
