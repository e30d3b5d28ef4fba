"""An operator replaces the failing record of a sequence with an edited one."""

from copy import deepcopy

import pytest

from resilient_stream_runtime import PoisonRecord
from resilient_stream_runtime.model.item_ids import compute_key_digest
from resilient_stream_runtime.model.record import StreamRecord
from resilient_stream_runtime.replay import requests
from resilient_stream_runtime.store import DeadLetter, Lease
from tests.support.scenarios import (
    POISON_CAUSE,
    await_statuses,
    crash_after_steps,
    create_simulator_with_dead_letter,
    get_log_lines,
    get_received_values,
    ingest_abandoned,
    inject_failure,
    load_ordered_records,
    park_ordered,
    run_scheduled_replays,
)
from tests.support.simulator import COMPOSITE_KEY_NAMES, MAX_DELAY_SECONDS, Simulator

BAD_VALUE, EDITED_VALUE = -1, 777_777


def create_simulator(**options):
    simulator = Simulator("EVERY_CHANGE", **options)
    inject_failure(simulator, PoisonRecord, lambda change: change.new["n"] < 0)
    return simulator


def park_changes(simulator, *values):
    records = [simulator.put_item("p", n) for n in values]
    simulator.start_batch(*records).finish()
    return records


def edit_record(record, n=EDITED_VALUE):
    edited = deepcopy(record)
    edited["dynamodb"]["NewImage"]["n"] = {"N": str(n)}
    return edited


def start_replacement(simulator, record, item_id="p", *, may_supply_records=True, **fields):
    state = simulator.read_states()[item_id]
    request = requests.ReplaceRecord(state.sequence_id, state.etag, record, caller="Ops")._replace(**fields)
    return simulator.start_replay_function(requests.to_event(request), may_supply_records=may_supply_records)


def test_the_edit_is_delivered_before_the_changes_behind_it():
    simulator = create_simulator()
    failing, *later = park_changes(simulator, BAD_VALUE, 2, 3)

    assert await_statuses(start_replacement(simulator, edit_record(failing))) == ["healed"]

    assert [change.raw for change, _ in simulator.sink.log] == [edit_record(failing), *later]
    assert simulator.read_states() == {}


def test_an_edit_that_fails_stays_first_and_can_be_replaced_again():
    simulator = create_simulator()
    failing, later = park_changes(simulator, BAD_VALUE, 2)

    assert await_statuses(start_replacement(simulator, edit_record(failing, -2))) == ["failing"]
    assert load_ordered_records(simulator, "p") == [edit_record(failing, -2), later]
    assert await_statuses(start_replacement(simulator, edit_record(failing))) == ["healed"]


def test_the_caller_is_logged_before_the_first_write_and_without_item_data():
    simulator = create_simulator()
    (failing,) = park_changes(simulator, BAD_VALUE)
    process = start_replacement(simulator, edit_record(failing))
    while not get_log_lines(simulator, "replacing a record"):
        process.step()

    assert load_ordered_records(simulator, "p") == [failing]
    process.finish()
    (line,) = get_log_lines(simulator, "replacing a record")
    assert (line["level"], line["by"], line["key_digest"]) == ("WARNING", "Ops", compute_key_digest("p"))
    assert line["sequence_number"] == failing["dynamodb"]["SequenceNumber"]
    assert str(EDITED_VALUE) not in "".join(simulator.log_lines)


def test_a_replacement_needs_the_supply_qualifier():
    simulator = create_simulator()
    (failing,) = park_changes(simulator, BAD_VALUE)

    error = start_replacement(simulator, edit_record(failing), may_supply_records=False).finish().result

    assert isinstance(error, PermissionError)
    assert [(line["by"], line["records"]) for line in get_log_lines(simulator, "refused supplied records")] == [
        ("Ops", 1)
    ]
    assert load_ordered_records(simulator, "p") == [failing]


def test_an_outdated_etag_changes_nothing():
    simulator = create_simulator()
    (failing,) = park_changes(simulator, BAD_VALUE)

    assert await_statuses(start_replacement(simulator, edit_record(failing), etag="outdated")) == ["changed"]
    assert (load_ordered_records(simulator, "p"), simulator.read_states()["p"].lease) == ([failing], None)


def test_an_invalid_edit_is_reported_without_a_write_or_a_log_line():
    simulator = create_simulator()
    failing, later = park_changes(simulator, BAD_VALUE, 2)

    response = start_replacement(simulator, edit_record(later)).finish().result

    assert "SequenceNumber" in response["invalid_edit"]
    assert (load_ordered_records(simulator, "p"), simulator.read_states()["p"].lease) == ([failing, later], None)
    assert get_log_lines(simulator, "replacing a record") == []


def test_the_lease_of_a_running_invocation_is_respected():
    simulator = create_simulator()
    failing = simulator.put_item("p", BAD_VALUE)
    dead_letter = DeadLetter.create_ordered(StreamRecord(failing), POISON_CAUSE)
    simulator.store.park([dead_letter._replace(running_until=simulator.time + 100)])

    assert await_statuses(start_replacement(simulator, edit_record(failing))) == ["busy"]
    assert (load_ordered_records(simulator, "p"), simulator.sink.log) == ([failing], [])
    simulator.time += 200
    assert await_statuses(start_replacement(simulator, edit_record(failing))) == ["healed"]


def test_a_change_that_arrives_during_the_replacement_follows_the_edit():
    simulator = create_simulator()
    (failing,) = park_changes(simulator, BAD_VALUE)
    process = start_replacement(simulator, edit_record(failing)).run_to("after store commit")
    park_changes(simulator, 2)
    process.finish()
    run_scheduled_replays(simulator)

    assert get_received_values(simulator) == [EDITED_VALUE, 2]


def park_redelivered_changes():
    """Each of three pages has the bad record and one later change."""
    simulator = create_simulator()
    records = park_changes(simulator, BAD_VALUE, 2)
    for _ in range(2):
        simulator.start_batch(*records).finish()
    return simulator, records[0]


def test_every_stored_copy_is_replaced():
    simulator, failing = park_redelivered_changes()

    assert await_statuses(start_replacement(simulator, edit_record(failing))) == ["healed"]
    assert get_received_values(simulator) == [EDITED_VALUE, 2] * 3


def test_a_copy_keeps_its_own_event_id():
    simulator = create_simulator()
    (failing,) = park_changes(simulator, BAD_VALUE)
    park_ordered(simulator, [failing | {"eventID": "redelivered"}])

    assert await_statuses(start_replacement(simulator, edit_record(failing))) == ["healed"]
    assert [change.event_id for change, _ in simulator.sink.log] == [failing["eventID"], "redelivered"]


def test_after_a_crash_at_any_step_the_request_can_be_repeated():
    for step_count in range(1, 1000):
        simulator, failing = park_redelivered_changes()
        process = start_replacement(simulator, edit_record(failing))
        if not crash_after_steps(process, step_count):
            assert step_count > 20
            return
        simulator.time += MAX_DELAY_SECONDS
        if load_ordered_records(simulator, "p")[:1] == [failing]:
            assert simulator.sink.log == []
            start_replacement(simulator, edit_record(failing)).finish()
        simulator.expire_leases_and_replay(1)

        values = get_received_values(simulator)
        assert (values[0], values[-1], simulator.read_states()) == (EDITED_VALUE, 2, {})
    pytest.fail("The request did not end.")


def test_the_failing_record_of_a_collection_is_replaced():
    simulator = create_simulator(keys=COMPOSITE_KEY_NAMES)
    failing, later = simulator.put_item("a|1", BAD_VALUE), simulator.put_item("a|2", 2)
    simulator.start_batch(failing, later).finish()

    assert "item a|1" in start_replacement(simulator, edit_record(later), "a").finish().result["invalid_edit"]
    assert await_statuses(start_replacement(simulator, edit_record(failing), "a")) == ["healed"]
    assert get_received_values(simulator) == [EDITED_VALUE, 2]


def test_an_abandoned_record_is_checked_for_staleness_as_it_was_before_the_edit():
    simulator = create_simulator()
    records = [simulator.put_item("p", n) for n in (BAD_VALUE, 2)]
    ingest_abandoned(simulator, *records)

    assert await_statuses(start_replacement(simulator, edit_record(records[0]))) == ["healed"]
    assert get_received_values(simulator) == [EDITED_VALUE, 2]


def test_an_overtaken_record_is_replaced_only_with_overtaken():
    simulator = create_simulator()
    ingest_abandoned(simulator, failing := simulator.put_item("p", BAD_VALUE))
    park_changes(simulator, 2)

    assert await_statuses(start_replacement(simulator, edit_record(failing))) == ["overtaken"]
    assert simulator.load_records(*simulator.build_sequence_ids("p")) == [failing]
    assert await_statuses(start_replacement(simulator, edit_record(failing), overtaken=True)) == ["rewound"]
    assert get_received_values(simulator) == [2, EDITED_VALUE]


@pytest.mark.parametrize(("overtaken", "expected_values"), [(False, [EDITED_VALUE]), (True, [EDITED_VALUE, 1])])
def test_abandoned_records_follow_an_edited_ordered_one_only_with_overtaken(overtaken, expected_values):
    simulator = create_simulator()
    ingest_abandoned(simulator, simulator.put_item("p", 1))
    (failing,) = park_changes(simulator, BAD_VALUE)

    start_replacement(simulator, edit_record(failing), overtaken=overtaken).finish()

    assert get_received_values(simulator) == expected_values


def test_a_record_from_before_a_bypass_is_replaced_as_an_abandoned_one():
    simulator = create_simulator()
    (failing,) = park_changes(simulator, BAD_VALUE)
    simulator.start_function({"Records": [simulator.put_item("p", 2)]}).finish()
    simulator.store.ownership.record_bypass(simulator.time)

    assert await_statuses(start_replacement(simulator, edit_record(failing))) == ["overtaken"]
    assert get_received_values(simulator) == [2]


@pytest.mark.parametrize("is_dirty", [True, False])
def test_an_item_that_is_read_from_the_table_has_no_record_to_replace(is_dirty):
    if is_dirty:
        simulator = create_simulator_with_dead_letter("LATEST_STATE")
        simulator.deploy(delivery="EVERY_CHANGE")
    else:
        simulator = create_simulator()
        ingest_abandoned(simulator, simulator.put_item("p", 1))
        simulator.deploy(delivery="LATEST_STATE")

    response = start_replacement(simulator, simulator.put_item("p", 2)).finish().result

    assert "Correct the item" in response["invalid_edit"]


def test_a_notice_or_a_record_of_an_earlier_table_is_not_replayable():
    simulator = create_simulator()
    record = Simulator("EVERY_CHANGE", keys=("other",)).put_item("p", 1)
    simulator.store.park([DeadLetter.create_notice("notice", {}, POISON_CAUSE)])
    simulator.store.park([DeadLetter.create_abandoned(StreamRecord(record), POISON_CAUSE)])

    for item_id in ("notice", "p"):
        assert await_statuses(start_replacement(simulator, record, item_id)) == ["not replayable"]


def test_a_sequence_without_dead_letters_is_gone():
    simulator = create_simulator()
    park_ordered(simulator, [record := simulator.put_item("p", 1)])
    sequence_ids, lease = simulator.build_sequence_ids("p"), Lease("crashed", simulator.time)
    simulator.store.claim(sequence_ids, lease, only_due=False)
    (state,) = simulator.store.remove(lease, simulator.store.entries.iter_all(*sequence_ids)).values()
    event = requests.to_event(requests.ReplaceRecord(state.sequence_id, state.etag, record))

    assert await_statuses(simulator.start_replay_function(event, may_supply_records=True)) == ["gone"]
