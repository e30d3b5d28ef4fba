"""Erasing the dead letters of an item whose delete the sink still needs."""

import json

import pytest

from resilient_stream_runtime import Delivery, PoisonRecord
from resilient_stream_runtime.model.errors import Cause, CauseKind
from resilient_stream_runtime.model.item_filter import ItemFilter
from resilient_stream_runtime.model.record import StreamRecord
from resilient_stream_runtime.store import DeadLetter, build_collection_sequence_id
from resilient_stream_tools.testing import stream_record
from tests.support.scenarios import (
    ABANDONED_CAUSE,
    ERROR_CAUSE,
    clear_failure,
    ingest_abandoned,
    inject_failure,
    park_dirty,
    park_ordered,
    run_scheduled_replays,
)
from tests.support.simulator import COMPOSITE_KEY_NAMES, TOO_SHORT_TO_INVOKE_SECONDS, Simulator

CAUSE_WITH_ITEM_DATA = Cause(CauseKind.ERROR, "KeyError", "an attribute value")
KEYS_ONLY_DELETE = ("REMOVE", {"id": {"S": "p"}})


def erase_sequence(simulator, item_id, **options):
    """Return the status, and the number of discarded dead letters."""
    (outcome,) = simulator.start_discard(item_id, everything=True, **options).finish().result["outcomes"].values()
    return outcome["status"], outcome["discarded"]


def list_received_changes(simulator):
    return [(change.kind, change.raw["dynamodb"].get("OldImage")) for change, _ in simulator.sink.log]


def create_simulator_with_parked_delete(delivery):
    simulator = Simulator(delivery)
    park = park_dirty if delivery is Delivery.LATEST_STATE else park_ordered
    park(simulator, [simulator.put_item("p", 1), simulator.delete_item("p")], CAUSE_WITH_ITEM_DATA)
    return simulator


@pytest.mark.parametrize(("delivery", "discarded_count"), [(Delivery.EVERY_CHANGE, 1), (Delivery.LATEST_STATE, 0)])
def test_the_delete_is_sent_with_keys_only(delivery, discarded_count):
    simulator = create_simulator_with_parked_delete(delivery)
    assert erase_sequence(simulator, "p") == ("discarded", discarded_count)
    assert (list_received_changes(simulator), simulator.read_states()) == ([KEYS_ONLY_DELETE], {})


@pytest.mark.parametrize("delivery", Delivery)
def test_a_delete_that_the_sink_rejects_stays_parked_with_keys_only(delivery):
    simulator = create_simulator_with_parked_delete(delivery)
    inject_failure(simulator, PoisonRecord)
    assert erase_sequence(simulator, "p")[0] == "failing"

    clear_failure(simulator)
    simulator.start_replay("p").finish()

    assert list_received_changes(simulator) == [KEYS_ONLY_DELETE]


@pytest.mark.parametrize(
    ("delivery", "expected_cause"),
    [(Delivery.EVERY_CHANGE, (CauseKind.BLOCKED, "Held")), (Delivery.LATEST_STATE, (CauseKind.UNTRIED, "Erased"))],
)
def test_without_time_to_invoke_the_cause_is_replaced_and_replay_sends_the_delete(delivery, expected_cause):
    simulator = create_simulator_with_parked_delete(delivery)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(simulator, "get_replay_timeout", lambda: TOO_SHORT_TO_INVOKE_SECONDS)
        assert erase_sequence(simulator, "p")[0] == "delete pending"
    assert (simulator.read_states()["p"].cause[:2], simulator.sink.log) == (expected_cause, [])

    run_scheduled_replays(simulator)

    assert list_received_changes(simulator) == [KEYS_ONLY_DELETE]


def test_the_stored_delete_does_not_keep_its_cause():
    simulator = create_simulator_with_parked_delete(Delivery.EVERY_CHANGE)
    inject_failure(simulator, PoisonRecord)
    erase_sequence(simulator, "p")
    (entry,) = simulator.store.entries.iter_all(*simulator.build_sequence_ids("p"))
    assert entry.cause[:2] == (CauseKind.UNTRIED, "Erased")


@pytest.mark.parametrize(
    ("included_value", "discarded_count", "expected_changes"),
    [(None, 1, []), ("visible", 1, []), ("other", 0, [KEYS_ONLY_DELETE])],
    ids=["no filter", "included", "excluded"],
)
def test_an_existing_dirty_item_is_deleted_only_if_the_item_filter_excludes_it(
    included_value, discarded_count, expected_changes
):
    simulator = Simulator("LATEST_STATE")
    if included_value:
        pattern = {"dynamodb": {"Keys": {"id": {"S": ["p"]}}, "NewImage": {"n": {"S": [included_value]}}}}
        simulator.item_filter = ItemFilter(json.dumps([pattern]))
    park_dirty(simulator, [simulator.put_item("p", "visible")], ERROR_CAUSE)

    assert erase_sequence(simulator, "p") == ("discarded", discarded_count)
    assert (list_received_changes(simulator), simulator.read_states()) == (expected_changes, {})


def test_no_delete_is_sent_for_a_dirty_item_with_the_key_types_of_an_earlier_table():
    simulator = Simulator("LATEST_STATE")
    simulator.put_item("current", 1)
    park_dirty(simulator, [stream_record({"earlier_id": "p"}, old={})], ERROR_CAUSE)
    assert erase_sequence(simulator, "p") == ("discarded", 1)
    assert (simulator.sink.log, simulator.read_states()) == ([], {})


@pytest.mark.parametrize(("is_recreated", "expected_changes"), [(False, [KEYS_ONLY_DELETE]), (True, [])])
def test_an_abandoned_delete_is_sent_only_if_the_table_lacks_the_item(is_recreated, expected_changes):
    simulator = Simulator("EVERY_CHANGE")
    ingest_abandoned(simulator, simulator.put_item("p", 1), simulator.delete_item("p"))
    if is_recreated:
        simulator.put_item("p", 2)
    assert erase_sequence(simulator, "p") == ("discarded", 2 - len(expected_changes))
    assert (list_received_changes(simulator), simulator.read_states()) == (expected_changes, {})


def test_an_ordered_delete_is_sent_and_a_dirty_marker_is_dropped_if_the_item_was_recreated():
    simulator = create_simulator_with_parked_delete(Delivery.EVERY_CHANGE)
    park_dirty(simulator, [simulator.put_item("p", 2)], ERROR_CAUSE)
    assert erase_sequence(simulator, "p") == ("discarded", 2)
    assert (list_received_changes(simulator), simulator.read_states()) == ([KEYS_ONLY_DELETE], {})


@pytest.mark.parametrize(
    ("other_entry", "expected_status", "expected_ids"),
    [(None, "discarded", ["a|1"]), ("ordered", "delete pending", []), ("abandoned", "delete pending", [])],
)
def test_the_delete_of_an_item_in_a_collection_is_sent_now_only_if_no_other_item_has_entries(
    other_entry, expected_status, expected_ids
):
    simulator = Simulator("EVERY_CHANGE", keys=COMPOSITE_KEY_NAMES)
    other_record = simulator.put_item("a|2", 1)
    if other_entry == "ordered":
        park_ordered(simulator, [other_record], ERROR_CAUSE, "pk")
    elif other_entry == "abandoned":
        simulator.store.park([DeadLetter.create_abandoned(StreamRecord(other_record), ABANDONED_CAUSE, "pk")])
    park_ordered(simulator, [simulator.put_item("a|1", 1), simulator.delete_item("a|1")], ERROR_CAUSE, "pk")

    outcome = erase_sequence(simulator, "a", only_items={build_collection_sequence_id("a"): ["a|1"]})

    assert outcome == (expected_status, 1)
    assert [change.id for change, _ in simulator.sink.log] == expected_ids
    if other_entry == "ordered":
        assert simulator.read_states()["a"].cause == ERROR_CAUSE
