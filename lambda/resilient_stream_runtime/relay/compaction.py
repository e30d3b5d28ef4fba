"""Under LATEST_STATE, reduces the changes of each item in a batch to its last state."""

from collections import defaultdict
from collections.abc import Sequence, Set

from ..dispatch.task import DeliveryTask
from ..model.record import StreamRecord


def compact_by_key(tasks: Sequence[DeliveryTask], blocked_keys: Set[str]) -> list[DeliveryTask]:
    """Return one task per item, in stream order. The tasks of `blocked_keys` are all retained."""
    indexes_by_key: dict[str, list[int]] = defaultdict(list)
    for index, task in enumerate(tasks):
        indexes_by_key[task.key].append(index)
    retained = dict(enumerate(tasks))
    for key, indexes in indexes_by_key.items():
        if len(indexes) > 1 and key not in blocked_keys:
            position, merged = _merge_changes(key, [retained.pop(index).record for index in indexes])
            retained[indexes[position]] = merged
    return [retained[index] for index in sorted(retained)]


def _merge_changes(key: str, records: Sequence[StreamRecord]) -> tuple[int, DeliveryTask]:
    """Return a task with the item's last state, after the index in `records` at which it must be delivered."""
    last = _assign_new_event_id(records[-1])
    if last.event_name == "REMOVE":
        return -1, DeliveryTask(key, last)
    old_image = records[0].old_image or last.old_image
    for index, record in enumerate(records):
        if record.event_name != "MODIFY":
            # The sink may or may not have the item. A checkpoint after this record would leave no sign of that.
            insert = last.to_insert()
            return index, DeliveryTask(key, insert, insert.build_follow_up(old_image), record.sequence_number)
    return -1, DeliveryTask(key, last.with_old_image(old_image))


def _assign_new_event_id(record: StreamRecord) -> StreamRecord:
    """If the relay fails, Lambda can split the batch, and send an earlier change and then `record` by itself.

    A handler that deduplicates would apply the first and skip the second, if it had already seen that id.
    """
    return record.with_new_event_id()
