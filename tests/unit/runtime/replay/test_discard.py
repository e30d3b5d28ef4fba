"""Discarding dead letters, and erasing the stored data of an item."""

import zlib

import pytest

from resilient_stream_runtime import Delivery, PoisonRecord
from resilient_stream_runtime.model.errors import Cause, CauseKind
from resilient_stream_runtime.store import build_collection_sequence_id
from tests.support.scenarios import (
    ERROR_CAUSE,
    await_statuses,
    clear_failure,
    get_received_values,
    ingest_abandoned,
    inject_failure,
    invoke_relay,
    load_ordered_records,
    park_dirty,
    park_items,
    park_ordered,
    run_scheduled_replays,
)
from tests.support.simulator import COMPOSITE_KEY_NAMES, TOO_SHORT_TO_INVOKE_SECONDS, Simulator

from .concurrent_simulator import ConcurrentSimulator


def create_simulator_with_blocked_collection():
    simulator = Simulator("EVERY_CHANGE", keys=COMPOSITE_KEY_NAMES)
    inject_failure(simulator, PoisonRecord)
    records = [simulator.put_item(item_id, n) for n, item_id in enumerate(["a|1", "a|2", "a|1", "a|3"])]
    simulator.start_batch(*records).finish()
    clear_failure(simulator)
    return simulator


def test_discard_unblocks_later_changes_and_erasure_deletes_every_row():
    simulator = Simulator("EVERY_CHANGE")
    park_items(simulator, ["unblocked", "erased"])
    blob = simulator.random.randbytes(390_000)
    simulator.start_batch(simulator.put_item("unblocked", 2), simulator.put_item("erased", 2, blob=blob)).finish()

    assert await_statuses(simulator.start_discard("unblocked")) == ["discarded"]
    assert await_statuses(simulator.start_discard("erased", everything=True)) == ["discarded"]
    assert await_statuses(simulator.start_discard("unblocked")) == ["not failing"]
    simulator.expire_leases_and_replay()

    assert {item_id: item["n"] for item_id, item in simulator.sink.items.items()} == {"unblocked": 2}
    assert simulator.backend.partitions.keys() <= {"state", "holds"}


def test_an_interrupted_discard_can_be_repeated():
    simulator = Simulator("EVERY_CHANGE")
    inject_failure(simulator, PoisonRecord)
    simulator.start_batch(*[simulator.put_item("p", 1)] * 150).finish()  # More copies than one page has.
    discard = simulator.start_discard("p")
    while simulator.read_states()["p"].ordered.entry_count == 150:
        discard.run_to("after store commit")
    discard.crash()
    simulator.time += 3700

    assert simulator.read_states()["p"].cause.type == "PoisonRecord"
    assert await_statuses(simulator.start_discard("p")) == ["discarded"]
    assert not simulator.read_states()


def test_later_entries_are_delivered_after_a_discard_creates_a_gap_in_the_offsets():
    simulator = Simulator("EVERY_CHANGE")
    first, bad, third, fourth = (simulator.put_item("p", n) for n in (1, 2, 3, 4))
    for page in ([first, bad], [bad], [third, bad, fourth]):
        park_ordered(simulator, page)
    inject_failure(simulator, PoisonRecord, lambda change: change.new["n"] == 2)
    simulator.start_replay("p").finish()
    simulator.start_discard("p").finish()
    assert load_ordered_records(simulator, "p") == [third, fourth]
    clear_failure(simulator)
    run_scheduled_replays(simulator)
    assert (get_received_values(simulator), simulator.read_states()) == ([1, 3, 4], {})


def test_an_outdated_etag_does_not_discard_the_next_failing_entry():
    simulator = Simulator("EVERY_CHANGE")
    park_items(simulator, ["p"])
    simulator.start_batch(simulator.put_item("p", 2)).finish()
    outdated_discard = simulator.start_discard("p")
    inject_failure(simulator, PoisonRecord, lambda change: change.new["n"] == 2)
    simulator.start_replay("p").finish()
    assert await_statuses(outdated_discard) == ["changed"]
    assert simulator.read_states()["p"].ordered.entry_count == 1


def test_an_outdated_etag_does_not_discard_an_entry_after_a_gap_in_the_offsets():
    simulator = Simulator("EVERY_CHANGE")
    inject_failure(simulator, PoisonRecord)
    first = simulator.put_item("p", 1)
    simulator.start_batch(first, first, simulator.put_item("p", 2), simulator.put_item("p", 3)).finish()
    simulator.start_discard("p").finish()
    simulator.start_replay("p").finish()
    outdated_discard = simulator.start_discard("p")
    simulator.start_discard("p").finish()
    simulator.start_replay("p").finish()
    assert await_statuses(outdated_discard) == ["changed"]
    assert simulator.read_states()["p"].ordered.entry_count == 1


def test_an_outdated_etag_does_not_discard_an_abandoned_entry_that_replaced_another():
    simulator = Simulator("EVERY_CHANGE", style="plain")
    ingest_abandoned(simulator, simulator.put_item("p", 1))
    outdated_discard = simulator.start_discard("p")
    replay = simulator.start_replay("p").run_to("after invoke")
    ingest_abandoned(simulator, simulator.put_item("p", 2))
    replay.finish()
    assert await_statuses(outdated_discard) == ["changed"]
    assert simulator.read_states()["p"].abandoned.entry_count == 1


@pytest.mark.parametrize(
    ("item_id", "should_erase", "status", "remaining_values"),
    [
        ("a|1", False, "discarded", [1, 2, 3]),
        ("a|2", False, "not failing", [0, 1, 2, 3]),
        ("a|1", True, "discarded", [1, 3]),
        ("a|2", True, "discarded", [0, 2, 3]),
        ("a|9", True, "gone", [0, 1, 2, 3]),
    ],
)
def test_discarding_one_item_of_a_collection_keeps_the_entries_of_other_items(
    item_id, should_erase, status, remaining_values
):
    simulator = create_simulator_with_blocked_collection()
    only_items = {build_collection_sequence_id("a"): [item_id]}
    assert await_statuses(simulator.start_discard("a", everything=should_erase, only_items=only_items)) == [status]
    assert (simulator.read_states()["a"].cause.kind == CauseKind.BLOCKED) == (0 not in remaining_values)
    run_scheduled_replays(simulator)
    assert (get_received_values(simulator), simulator.read_states()) == (remaining_values, {})


def test_erasure_deletes_ordered_and_abandoned_entries():
    simulator = Simulator("EVERY_CHANGE")
    ingest_abandoned(simulator, simulator.put_item("p", 1))
    park_ordered(simulator, [simulator.put_item("p", 2)], ERROR_CAUSE)
    assert (await_statuses(simulator.start_discard("p", everything=True)), simulator.read_states()) == (
        ["discarded"],
        {},
    )


def test_erasure_keeps_an_entry_that_was_appended_after_its_claim():
    simulator = create_simulator_with_blocked_collection()
    erasure = simulator.start_discard("a", everything=True).run_to("after store commit")
    simulator.start_batch(simulator.put_item("a|1", 4)).finish()
    erasure.finish()
    run_scheduled_replays(simulator)
    assert get_received_values(simulator) == [4]


@pytest.mark.parametrize(("command", "delivered_values"), [("discard", []), ("replay", [{"N": "1"}])])
def test_the_last_image_of_a_deleted_item_is_removed_with_its_dead_letter(command, delivered_values):
    simulator = Simulator("LATEST_STATE")
    inject_failure(simulator, PoisonRecord)
    for n in range(2):
        simulator.put_item("p", n, blob=simulator.random.randbytes(200_000))
        simulator.start_batch(simulator.delete_item("p")).finish()
    assert len(simulator.backend.partitions.keys() - {"state", "holds"}) == 3
    clear_failure(simulator)
    process = simulator.start_replay("p") if command == "replay" else simulator.start_discard("p")
    process.finish()
    assert simulator.backend.partitions.keys() <= {"state", "holds"}
    assert [change.raw["dynamodb"]["OldImage"]["n"] for change, _ in simulator.sink.log] == delivered_values


@pytest.mark.parametrize("commit_count", range(1, 7))
def test_discard_while_failing_loses_no_good_change_if_it_stops_after_any_commit(commit_count):
    simulator, bad_values = Simulator("EVERY_CHANGE"), {"1", "3", "5"}
    handler = simulator.handler

    def reject_bad_events(event, context):
        if any(record["dynamodb"]["NewImage"]["n"]["N"] in bad_values for record in event["Records"]):
            raise PoisonRecord("bad value")
        return handler(event, context)

    simulator.handler = reject_bad_events
    simulator.start_batch(*(simulator.put_item("p", n) for n in (1, 2, 3, 5, 6))).finish()
    discard = simulator.start_discard_while_failing("p")
    for _ in range(commit_count):
        discard.run_to("after store commit")
    simulator.start_batch(simulator.put_item("p", 8)).finish()
    simulator.expire_leases_and_replay()
    simulator.start_discard_while_failing("p").finish()
    assert (list(dict.fromkeys(get_received_values(simulator))), simulator.read_states()) == ([2, 6, 8], {})


@pytest.mark.parametrize(("is_overtaken", "expected_status"), [(False, "unverified"), (True, "discarded")])
def test_an_abandoned_entry_needs_force_only_if_replay_could_deliver_it(is_overtaken, expected_status):
    simulator = Simulator("EVERY_CHANGE")
    ingest_abandoned(simulator, simulator.put_item("p", 1))
    if is_overtaken:
        simulator.put_item("p", 2)
    assert await_statuses(simulator.start_discard("p")) == [expected_status]


def test_discard_while_failing_stops_at_a_failing_entry_of_another_item():
    simulator = create_simulator_with_blocked_collection()
    inject_failure(simulator, PoisonRecord)
    discard = simulator.start_discard_while_failing("a", only_items={build_collection_sequence_id("a"): ["a|1"]})
    (outcome,) = discard.finish().result["outcomes"].values()
    assert (outcome["status"], outcome["discarded"], simulator.read_states()["a"].dead_letter_count) == (
        "failing",
        1,
        3,
    )


def test_discard_while_failing_skips_a_sequence_that_is_leased_or_for_which_no_time_remains():
    simulator = Simulator("EVERY_CHANGE")
    park_items(simulator, ["p"])
    simulator.start_replay("p").run_to("before invoke")
    assert await_statuses(simulator.start_discard_while_failing("p")) == ["busy"]
    simulator.get_replay_timeout = lambda: TOO_SHORT_TO_INVOKE_SECONDS
    assert await_statuses(simulator.start_discard_while_failing("p")) == ["unfinished"]


def read_stored_bytes(simulator):
    """Return the decompressed content of every row. No test here has a page with more than one part."""
    rows = [row for name, rows in simulator.backend.partitions.items() if name != "holds" for row in rows.values()]
    return b"".join(row.data.encode() + (row.body and zlib.decompress(row.body)) for row in rows)


@pytest.mark.parametrize("padding_bytes", [0, 3000], ids=["inline", "in a part"])
@pytest.mark.parametrize("erased_id", ["a|1", "a|2"])
def test_erasure_leaves_no_data_of_an_item_in_the_pages_that_it_shares_with_others(erased_id, padding_bytes):
    def reject_change(change):
        raise PoisonRecord(change.new["text"])

    simulator = Simulator("EVERY_CHANGE", keys=COMPOSITE_KEY_NAMES)
    simulator.sink.fault_hook = reject_change
    for _ in range(2):
        records = [
            simulator.put_item(
                key, simulator.tick(), text=f"text of {key}", blob=simulator.random.randbytes(padding_bytes)
            )
            for key in ("a|1", "a|2", "a|3")
        ]
        simulator.start_batch(*records).finish()
    simulator.start_batch(simulator.delete_item(erased_id), simulator.put_item("a|4", -1)).finish()
    assert f"text of {erased_id}".encode() in read_stored_bytes(simulator)

    only_items = {build_collection_sequence_id("a"): [erased_id]}
    assert await_statuses(simulator.start_discard("a", everything=True, only_items=only_items)) == ["delete pending"]
    assert f"text of {erased_id}".encode() not in read_stored_bytes(simulator)

    clear_failure(simulator)
    run_scheduled_replays(simulator)
    other_ids = [item_id for item_id in ("a|1", "a|2", "a|3") if item_id != erased_id]
    assert [change.id for change, _ in simulator.sink.log] == [*other_ids * 2, erased_id, "a|4"]
    assert simulator.backend.partitions.keys() == {"state", "holds"}


# Failures that an outage explains.


def create_simulator_in_outage(delivery="EVERY_CHANGE"):
    """The item "bad" was parked before the outage. The others were written in it, a minute apart."""
    simulator = ConcurrentSimulator(delivery)
    relay = simulator.create_relay()
    inject_failure(simulator, KeyError, lambda change: change.id == "bad")
    invoke_relay(simulator, relay, [simulator.put_item("bad", 1)])
    simulator.run_schedule(1)
    invoke_relay(simulator, relay, [simulator.put_item("good", 1)])
    inject_failure(simulator, ConnectionError)
    for item_id in "abcd":
        simulator.run_schedule(1)
        invoke_relay(simulator, relay, [simulator.put_item(item_id, 1)])
    simulator.run_schedule(2)
    return simulator


@pytest.mark.parametrize("delivery", Delivery)
def test_discard_refuses_every_dead_letter_of_an_outage_unless_forced(delivery):
    simulator = create_simulator_in_outage(delivery)
    assert await_statuses(simulator.start_discard(*"abcd")) == ["unverified"] * 4
    assert await_statuses(simulator.start_discard("bad")) == ["discarded"]
    assert await_statuses(simulator.start_discard("a", force=True)) == ["discarded"]
    assert sorted(simulator.read_states()) == list("bcd")


@pytest.mark.parametrize("delivery", Delivery)
def test_discard_while_failing_drops_nothing_in_an_outage_unless_forced(delivery):
    simulator = create_simulator_in_outage(delivery)
    assert await_statuses(simulator.start_discard_while_failing(*"ad")) == ["unverified"] * 2
    assert await_statuses(simulator.start_discard_while_failing("a", force=True)) == ["discarded"]
    assert sorted(simulator.read_states()) == ["b", "bad", "c", "d"]


def test_a_dead_letter_of_an_outage_can_be_discarded_once_it_has_failed_after_the_recovery():
    simulator = create_simulator_in_outage()
    inject_failure(simulator, KeyError, lambda change: change.id == "d")
    assert await_statuses(simulator.start_replay("a")) == ["healed"]
    assert await_statuses(simulator.start_discard("d")) == ["unverified"]
    assert await_statuses(simulator.start_replay("d")) == ["failing"]
    assert await_statuses(simulator.start_discard("d")) == ["discarded"]


def test_a_failure_from_before_a_concurrent_recovery_verifies_nothing():
    simulator = create_simulator_in_outage()
    replay = simulator.start_replay("d").run_to("after invoke")
    simulator.store.coordination.record_recovery(simulator.time)
    assert await_statuses(replay) == ["failing"]
    assert await_statuses(simulator.start_discard("d")) == ["unverified"]


def test_an_outage_does_not_explain_a_poison_record():
    simulator = create_simulator_in_outage()
    inject_failure(simulator, PoisonRecord)
    simulator.start_replay("c", "d").finish()
    assert await_statuses(simulator.start_discard("c")) == ["discarded"]
    assert await_statuses(simulator.start_discard_while_failing("d")) == ["discarded"]


@pytest.mark.parametrize("park", [park_ordered, park_dirty])
@pytest.mark.parametrize("has_abandoned_entry", [False, True])
def test_a_dead_letter_that_was_never_attempted_needs_force(park, has_abandoned_entry):
    simulator = Simulator("EVERY_CHANGE")
    if has_abandoned_entry:
        ingest_abandoned(simulator, simulator.put_item("p", 1))
    park(simulator, [simulator.put_item("p", 2)], Cause(CauseKind.UNTRIED, "NotReached"))
    assert await_statuses(simulator.start_discard("p")) == ["unverified"]


@pytest.mark.parametrize("delivery", Delivery)
@pytest.mark.parametrize(("error", "expected_status"), [(None, "healed"), (KeyError, "failing")])
def test_discard_while_failing_drops_nothing_if_the_cause_does_not_recur(delivery, error, expected_status):
    simulator = Simulator(delivery)
    park_items(simulator, ["p"])
    if error:
        inject_failure(simulator, error)
    (outcome,) = simulator.start_discard_while_failing("p").finish().result["outcomes"].values()
    assert (outcome["status"], outcome["discarded"]) == (expected_status, 0)


def test_discard_while_failing_sends_one_entry_at_a_time():
    simulator = Simulator("EVERY_CHANGE")
    park_ordered(simulator, [simulator.put_item("p", n) for n in range(4)], ERROR_CAUSE)
    simulator.start_discard_while_failing("p").finish()
    assert simulator.event_record_counts == [1] * 4


def test_discard_while_failing_keeps_an_entry_that_was_appended_after_its_claim():
    simulator = Simulator("EVERY_CHANGE")
    park_items(simulator, ["p"])
    inject_failure(simulator, PoisonRecord)
    discard = simulator.start_discard_while_failing("p").run_to("before invoke")
    park_ordered(simulator, [appended := simulator.put_item("p", 2)])
    assert await_statuses(discard) == ["failing"]
    assert load_ordered_records(simulator, "p") == [appended]


def test_discard_while_failing_drops_a_dirty_item_that_fails_again():
    simulator = Simulator("LATEST_STATE")
    park_items(simulator, ["p"])
    inject_failure(simulator, PoisonRecord)
    (outcome,) = simulator.start_discard_while_failing("p").finish().result["outcomes"].values()
    assert (outcome["status"], outcome["discarded"], simulator.read_states()) == ("discarded", 1, {})
