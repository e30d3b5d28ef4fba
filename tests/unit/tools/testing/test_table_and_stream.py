from decimal import Decimal

import pytest

from resilient_stream_runtime import Change
from resilient_stream_tools.testing import ModelStream, ModelTable, VirtualClock, stream_event, stream_record
from tests.support.poller_harness import PollerHarness, get_item_id


def test_writes_become_the_records_that_dynamodb_would_emit():
    table = ModelTable(ModelStream(VirtualClock()), keys=("pk", "sk"))
    keys = {"pk": "a", "sk": 1}
    entries = [
        table.put({**keys, "price": 1.5, "comment": "x"}),
        table.put({"pk": "a", "sk": Decimal("1.0"), "price": Decimal("1.50"), "comment": "x"}),
        table.update({**keys, "price": 2}, remove=["comment"]),
    ]
    assert table.items() == {"a|1": {**keys, "price": 2}}
    entries += [table.expire(keys), table.delete(keys)]

    changes = [entry and Change(entry.record) for entry in entries]
    assert [change and change.kind for change in changes] == ["INSERT", None, "MODIFY", "REMOVE", None]
    assert (changes[2].old["comment"], changes[2].new) == ("x", {**keys, "price": 2})
    assert changes[3].is_ttl_expiry
    assert table.get(keys) is None


@pytest.mark.parametrize("item", [{}, {"id": ""}, {"id": True}, {"id": ["a"]}])
def test_an_item_needs_its_key(item):
    with pytest.raises(ValueError, match="needs its key 'id'"):
        PollerHarness().table.put(item)


def test_an_item_cannot_move_to_another_shard():
    harness = PollerHarness(shards=2).put_items("a", shard=0)
    with pytest.raises(ValueError, match="would reorder"):
        harness.table.put({"id": "a", "n": 1}, shard=1)
    with pytest.raises(ValueError, match="no shard 2"):
        harness.put_items("b", shard=2)


def test_hashing_spreads_items_over_shards_children_and_lanes():
    harness = PollerHarness(shards=2, parallelization_factor=2)
    for shard in harness.stream.open_shards:
        harness.stream.split(shard)
    for number in range(800):
        harness.table.put({"id": f"item-{number}"})
    lane_sizes = [len(lane.queued_records) for lane in harness.poller.ready_lanes()]
    assert len(lane_sizes) == 8
    assert min(lane_sizes) > 60


@pytest.mark.parametrize("falling_sequence_numbers", [False, True])
def test_sequence_numbers_can_decrease_across_a_shard_split(falling_sequence_numbers):
    harness = PollerHarness(falling_sequence_numbers=falling_sequence_numbers)
    before = harness.table.put({"id": "a", "n": 1})
    harness.stream.split()
    after = harness.table.put({"id": "a", "n": 2})
    assert (int(after.sequence_number) < int(before.sequence_number)) is falling_sequence_numbers


def test_a_range_can_be_read_back_until_it_is_trimmed():
    harness = PollerHarness().put_items("ab")
    harness.clock.sleep(3600)
    harness.put_items("cd")
    [shard] = harness.stream.shards
    sequence_range = shard.id, shard.entries[1].sequence_number, shard.entries[2].sequence_number
    assert list(map(get_item_id, harness.stream.read(*sequence_range))) == ["b", "c"]

    harness.clock.sleep(23 * 3600)
    assert list(map(get_item_id, harness.stream.read(*sequence_range))) == ["c"]
    harness.run()
    assert harness.batches == ["cd"]


def test_appended_records_are_delivered_unchanged():
    records = [stream_record({"id": "a"}, new={"n": 1}), stream_record({"id": "a"}, old={"n": 1}, ttl=True)]
    harness = PollerHarness(shards=3)
    for record in records:
        harness.stream.append(record)
    harness.run()
    assert harness.events == [stream_event(*records)["Records"]]
    assert [(Change(record).kind, Change(record).new) for record in records] == [
        ("INSERT", {"id": "a", "n": 1}),
        ("REMOVE", None),
    ]
