"""The records that replay builds from the table for dirty items."""

from resilient_stream_runtime.replay.redelivery.synthetic_records import DirtyItem, SyntheticRecordFactory
from tests.support.scenarios import ingest_abandoned, park_items, run_scheduled_replays
from tests.support.simulator import Simulator


def test_replay_sends_the_current_item_or_its_delete():
    simulator = Simulator("LATEST_STATE")
    park_items(simulator, ["changed", "deleted"])
    simulator.put_item("changed", 2)
    simulator.delete_item("deleted")

    run_scheduled_replays(simulator)

    ((changed, _),), ((deleted, _),) = simulator.sink.received["changed"], simulator.sink.received["deleted"]
    assert (changed.is_replay, changed.new["n"], deleted.kind) == (True, 2, "REMOVE")
    assert deleted.raw["dynamodb"]["OldImage"] == {"id": {"S": "deleted"}}


def test_the_dirty_marker_of_an_item_that_changes_continuously_is_cleared():
    """The stream delivers the later changes."""
    simulator = Simulator("LATEST_STATE")
    park_items(simulator, ["hot"])
    replay = simulator.start_scheduled_run()
    while not replay.dead:
        simulator.put_item("hot", -simulator.tick())
        replay.step()
    assert not simulator.read_states()


def test_synthetic_sequence_numbers_ascend_and_exceed_the_parked_ones():
    simulator = Simulator("LATEST_STATE", style="plain")
    records = [simulator.put_item(item_id, n) for n, item_id in enumerate("baba")]
    for record in reversed(records):
        ingest_abandoned(simulator, record)
    simulator.start_replay("a", "b").finish()
    synthetic = [int(change.sequence_number) for change, _ in simulator.sink.log]
    parked = [int(record["dynamodb"]["SequenceNumber"]) for record in records]
    assert parked[2] < synthetic[0] < synthetic[1] < parked[3] < synthetic[2] < synthetic[3] < parked[3] + 10**16


def test_the_delete_of_an_item_removed_during_its_replay_has_the_image_that_was_sent():
    simulator = Simulator("LATEST_STATE")
    park_items(simulator, ["p"])
    replay = simulator.start_replay("p").run_to("before invoke")
    simulator.delete_item("p")
    replay.finish()
    assert simulator.sink.log[-1][0].raw["dynamodb"]["OldImage"]["n"] == {"N": "1"}


def test_synthetic_sequence_numbers_follow_the_parked_one_and_leave_a_gap_for_a_follow_up(monkeypatch):
    monkeypatch.setattr("secrets.randbelow", lambda _limit: 0)
    factory = SyntheticRecordFactory("arn:aws:dynamodb:us-east-1:123456789012:table/Table/stream/2027")
    item = DirtyItem({"id": {"S": "p"}}, version=1, sequence_number=100)
    assert [factory.create_record(item, None).sequence_number for _ in range(2)] == ["103", "105"]
