"""Replay of the changes that Lambda abandoned under EVERY_CHANGE.

An item's abandoned changes are sent together or not at all. The status `healed` means that the sink equals the table.
"""

import pytest

from resilient_stream_runtime import PoisonRecord
from tests.support.scenarios import (
    await_statuses,
    clear_failure,
    create_simulator_with_dead_letter,
    get_received_values,
    ingest_abandoned,
    inject_failure,
)
from tests.support.simulator import COMPOSITE_KEY_NAMES, Simulator


def write_item(simulator, n):
    return simulator.delete_item("p") if n is None else simulator.put_item("p", n)


def test_abandoned_entries_block_nothing_and_are_replayed_only_on_request():
    simulator = Simulator("EVERY_CHANGE")
    records = [simulator.put_item("current", 1), simulator.put_item("current", 2), simulator.put_item("overtaken", 1)]
    simulator.start_intake(simulator.abandon_records(*records), simulator.abandon_records(*records)).finish()
    simulator.start_batch(simulator.put_item("overtaken", 2)).finish()
    simulator.expire_leases_and_replay()
    assert list(simulator.sink.items) == ["overtaken"]

    assert await_statuses(simulator.start_replay("current", "overtaken")) == ["healed", "overtaken"]
    assert simulator.sink.items == simulator.table.items()
    assert await_statuses(simulator.start_replay("overtaken", overtaken=True)) == ["rewound"]
    assert simulator.sink.items["overtaken"]["n"] == 1


@pytest.mark.parametrize(
    ("history", "status", "forced_status"),
    [
        # A change in a list was abandoned, and the others were delivered. None is a delete.
        ([[1], [None], [3]], "healed", None),
        ([0, [1], [2]], "healed", None),
        ([[1], [None]], "overtaken", "healed"),
        ([[1], 2, [3]], "overtaken", "healed"),
        ([[1], 2, [3], [4]], "overtaken", "healed"),
        ([[1], [None], 3], "overtaken", "rewound"),
        ([[1], None], "overtaken", "rewound"),
    ],
    ids=str,
)
def test_the_abandoned_changes_of_an_item_are_sent_together_or_not_at_all(history, status, forced_status):
    simulator = Simulator("EVERY_CHANGE")
    duplicated_values = []
    for step in history:
        if isinstance(step, list):
            message = simulator.abandon_records(write_item(simulator, step[0]), pointer=True)
            simulator.start_intake(message, message).finish()
            duplicated_values += step * 2
        else:
            simulator.start_batch(write_item(simulator, step)).finish()
    live_values = get_received_values(simulator)

    assert await_statuses(simulator.start_replay("p")) == [status]
    if forced_status:
        assert get_received_values(simulator) == live_values
        assert await_statuses(simulator.start_replay("p", overtaken=True)) == [forced_status]
    assert (get_received_values(simulator), simulator.read_states()) == (live_values + duplicated_values, {})
    assert (simulator.sink.items == simulator.table.items()) == (forced_status != "rewound")


def test_the_status_is_rewound_if_a_copy_of_the_last_abandoned_change_was_delivered_first():
    simulator = Simulator("EVERY_CHANGE", deduplicates=True)
    first, second = simulator.put_item("p", 1), simulator.put_item("p", 2)
    inject_failure(simulator, PoisonRecord)
    simulator.start_batch(second).finish()  # Lambda never receives this response, and abandons the record later.
    simulator.start_intake(simulator.abandon_records(first), simulator.abandon_records(second)).finish()
    clear_failure(simulator)

    assert await_statuses(simulator.start_replay("p")) == ["rewound"]
    assert simulator.sink.items["p"]["n"] == 1


def test_the_staleness_check_ignores_attribute_order():
    simulator = Simulator("EVERY_CHANGE")
    ingest_abandoned(simulator, simulator.put_item("p", 1))
    simulator.table.images["p"] = dict(reversed(simulator.table.images["p"].items()))
    assert await_statuses(simulator.start_replay("p")) == ["healed"]


def test_without_old_images_several_abandoned_changes_count_as_overtaken():
    simulator = Simulator("EVERY_CHANGE")
    simulator.table.view_type = "NEW_IMAGE"
    simulator.start_batch(simulator.put_item("p", 0)).finish()
    delete = simulator.delete_item("p")
    simulator.start_batch(simulator.put_item("p", 1)).finish()
    simulator.start_intake(
        simulator.abandon_records(delete), simulator.abandon_records(simulator.put_item("p", 2))
    ).finish()
    assert await_statuses(simulator.start_replay("p")) == ["overtaken"]


def test_a_rewind_is_reported_even_if_the_remaining_entries_of_the_collection_are_current():
    simulator = Simulator("EVERY_CHANGE", keys=COMPOSITE_KEY_NAMES)
    ingest_abandoned(simulator, simulator.put_item("a|1", 1), simulator.put_item("a|2", 2))
    simulator.start_batch(simulator.put_item("a|1", 3)).finish()
    inject_failure(simulator, PoisonRecord, lambda change: change.id == "a|2")
    assert await_statuses(simulator.start_replay("a", overtaken=True)) == ["failing"]
    clear_failure(simulator)
    assert await_statuses(simulator.start_replay("a")) == ["rewound"]


def test_an_older_change_that_intake_stores_during_the_replay_is_not_sent():
    simulator = Simulator("EVERY_CHANGE")
    older_message = simulator.abandon_records(simulator.put_item("p", 1))
    ingest_abandoned(simulator, simulator.put_item("p", 2))
    replay = simulator.start_replay("p").run_to("after table read")
    simulator.start_intake(older_message).finish()
    assert (await_statuses(replay), get_received_values(simulator)) == (["unfinished"], [2])
    assert simulator.read_states()["p"].abandoned.entry_count == 1


def test_abandoned_entries_wait_for_the_ordered_entries_of_their_sequence():
    simulator = Simulator("EVERY_CHANGE")
    inject_failure(simulator, PoisonRecord, lambda change: change.new["n"] == 1)
    simulator.start_batch(simulator.put_item("p", 1)).finish()
    ingest_abandoned(simulator, simulator.put_item("p", 2))
    assert (await_statuses(simulator.start_replay("p", overtaken=True)), get_received_values(simulator)) == (
        ["failing"],
        [],
    )
    clear_failure(simulator)
    assert (await_statuses(simulator.start_replay("p")), get_received_values(simulator)) == (["healed"], [1, 2])


@pytest.mark.parametrize(
    ("old_order_by", "new_order_by", "key_id"), [("ITEM", "PARTITION_KEY", "a"), ("PARTITION_KEY", "ITEM", "a|1")]
)
def test_abandoned_entries_wait_for_ordered_entries_from_another_order_by(old_order_by, new_order_by, key_id):
    simulator = create_simulator_with_dead_letter(
        "EVERY_CHANGE", "a|1", keys=COMPOSITE_KEY_NAMES, order_by=old_order_by
    )
    simulator.deploy(order_by=new_order_by)
    ingest_abandoned(simulator, simulator.put_item("a|1", 2))
    assert await_statuses(simulator.start_replay(key_id)) == ["overtaken"]


@pytest.mark.parametrize(
    ("old_order_by", "new_order_by", "old_key_id", "new_key_id"),
    [("ITEM", "PARTITION_KEY", "a|1", "a"), ("PARTITION_KEY", "ITEM", "a", "a|1")],
)
def test_abandoned_entries_wait_for_older_abandoned_entries_from_another_order_by(
    old_order_by, new_order_by, old_key_id, new_key_id
):
    simulator = Simulator("EVERY_CHANGE", keys=COMPOSITE_KEY_NAMES, order_by=old_order_by)
    ingest_abandoned(simulator, simulator.put_item("a|1", 1))
    simulator.deploy(order_by=new_order_by)
    ingest_abandoned(simulator, simulator.put_item("a|1", 2))

    assert (await_statuses(simulator.start_replay(new_key_id)), simulator.sink.log) == (["overtaken"], [])
    assert await_statuses(simulator.start_replay(old_key_id, overtaken=True)) == ["rewound"]
    assert await_statuses(simulator.start_replay(new_key_id)) == ["healed"]
    assert simulator.sink.items == simulator.table.items()


def test_entries_that_exceed_one_memory_batch_are_all_checked_and_sent():
    simulator = Simulator("EVERY_CHANGE")
    for n in range(12):
        ingest_abandoned(simulator, simulator.put_item("p", n, text="x" * 150_000))
    assert (await_statuses(simulator.start_replay("p")), get_received_values(simulator)) == (
        ["healed"],
        list(range(12)),
    )
    assert max(simulator.event_record_counts) < 5
