"""Reducing the changes of each item in a batch to its last state."""

import pytest

from resilient_stream_runtime.dispatch.task import DeliveryTask
from resilient_stream_runtime.model.record import StreamRecord
from resilient_stream_runtime.relay.compaction import compact_by_key
from resilient_stream_tools.testing import stream_record


def build_task(item_id, old_value, new_value):
    """The values are those of the attribute `n`. None omits that image."""
    images = {name: {"n": value} for name, value in (("old", old_value), ("new", new_value)) if value is not None}
    return DeliveryTask(item_id, StreamRecord(stream_record({"id": item_id}, **images)))


def describe_record(record):
    old_value, new_value = (image and int(image["n"]["N"]) for image in (record.old_image, record.new_image))
    return record.item_id, record.event_name, old_value, new_value


@pytest.mark.parametrize(
    ("last_value", "expected_record"), [(4, ("a", "MODIFY", 1, 4)), (None, ("a", "REMOVE", 3, None))]
)
def test_updates_are_merged_at_the_index_of_the_last_change(last_value, expected_record):
    tasks = [build_task("a", 1, 2), build_task("a", 2, 3), build_task("b", 7, 8), build_task("a", 3, last_value)]

    other, merged = compact_by_key(tasks, set())

    assert other is tasks[2]
    assert (describe_record(merged.record), merged.follow_up) == (expected_record, None)


@pytest.mark.parametrize(
    ("value_pairs", "expected_index", "expected_old_value"),
    [([(None, 1), (1, 2), (2, 9)], 0, 2), ([(1, 2), (2, None), (None, 9)], 1, 1)],
    ids=["inserted", "removed and inserted"],
)
def test_an_upsert_has_the_checkpoint_of_the_first_insert_or_remove(value_pairs, expected_index, expected_old_value):
    tasks = [build_task("a", *pair) for pair in value_pairs]

    ((_, record, follow_up, checkpoint),) = compact_by_key(tasks, set())

    assert describe_record(record) == ("a", "INSERT", None, 9)
    assert describe_record(follow_up) == ("a", "MODIFY", expected_old_value, 9)
    assert checkpoint == tasks[expected_index].record.sequence_number
