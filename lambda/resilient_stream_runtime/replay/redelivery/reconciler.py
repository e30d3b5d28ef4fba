"""Makes the sink equal to the table for a set of items: read, deliver, and read again."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from ...clock import CLOCK_SKEW_SECONDS, Clock
from ...dispatch.dispatcher import summarize_by_key
from ...dispatch.task import DeliveryTask, KeyResults
from ...model.chunks import MAX_CHUNK_BYTES, chunk_by_size
from ...model.item_filter import ItemFilter
from ...model.protocol import Delivery
from ...model.values import Image, are_images_equal, encode_json
from ...ports import SourceTable
from ..invoker import ReplayInvoker
from .synthetic_records import DirtyItem, SyntheticRecordFactory

DirtyItems = Mapping[str, DirtyItem]  # By item id.

_MAX_ROUNDS = 5
_HOT_ITEM_DELAY_SECONDS = 0.2
_UNKNOWN_ITEM_BYTES = 250_000


class Snapshot(NamedTuple):
    images: Mapping[str, Image]
    """By item id. A missing id had no item."""
    version: int


@dataclass
class ItemReconciler:
    _invoker: ReplayInvoker
    _table: SourceTable
    _item_filter: ItemFilter | None
    _clock: Clock
    _stream_arn: str

    def reconcile_items(self, items: DirtyItems, first_snapshot: Snapshot | None = None) -> KeyResults:
        """An item is applied when the sink has the table's state, or will receive it from the stream.

        Each item's `version` is raised to the one sent, so that a later attempt on a slower clock can overwrite it.
        """
        results = KeyResults()
        for item_ids, snapshot in [(list(items), first_snapshot)] if first_snapshot else self.read_in_chunks(items):
            results.update(self._reconcile_chunk(items, item_ids, snapshot))
            if not self._invoker.has_time:
                break
        return results

    def compute_read_version(self) -> int:
        """Return a version that no later write can be below."""
        return int(self._clock.now()) - CLOCK_SKEW_SECONDS

    def read_in_chunks(self, items: DirtyItems) -> Iterator[tuple[list[str], Snapshot]]:
        """Items of unknown size are read a few at a time, until they fill a chunk."""
        item_ids: list[str] = []
        images: dict[str, Image] = {}
        size, version = 0, self.compute_read_version()
        for chunk in chunk_by_size(items, lambda item_id: items[item_id].size or _UNKNOWN_ITEM_BYTES):
            item_ids += chunk
            images |= self._read_snapshot(items, chunk).images
            size += sum(items[item_id].size or len(encode_json(images.get(item_id))) for item_id in chunk)
            if size > MAX_CHUNK_BYTES / 2:
                yield item_ids, Snapshot(images, version)
                item_ids, images, size, version = [], {}, 0, self.compute_read_version()
        if item_ids:
            yield item_ids, Snapshot(images, version)

    def _reconcile_chunk(self, items: DirtyItems, item_ids: list[str], snapshot: Snapshot) -> KeyResults:
        results, dispatcher = KeyResults(), self._invoker.create_dispatcher(Delivery.LATEST_STATE)
        item_ids = sorted(item_ids, key=lambda item_id: items[item_id].sequence_number)
        for _ in range(_MAX_ROUNDS):
            round_results = summarize_by_key(dispatcher.dispatch(self._build_tasks(items, item_ids, snapshot)))
            results.failed.update(round_results.failed)
            applied_ids = [item_id for item_id in item_ids if item_id in round_results.applied]

            # Live delivery may have applied a newer change just before this delivery overwrote it.
            delivered, snapshot = snapshot, self._read_snapshot(items, applied_ids)
            results.applied.update(find_unchanged_items(applied_ids, delivered, snapshot))
            item_ids = [item_id for item_id in applied_ids if item_id not in results.applied]
            if not item_ids:
                return results
            for item_id in set(item_ids) - snapshot.images.keys():
                items[item_id].last_image = {"image": delivered.images[item_id]}

        # If the item was inserted or removed meanwhile, the sink could ignore the event name of its next write.
        existing_ids = [item_id for item_id in item_ids if item_id in delivered.images and item_id in snapshot.images]
        results.applied.update(self._find_items_changed_since(items, existing_ids, snapshot))
        return results

    def _build_tasks(self, items: DirtyItems, item_ids: list[str], snapshot: Snapshot) -> list[DeliveryTask]:
        factory, tasks = SyntheticRecordFactory(self._stream_arn), []
        for item_id in item_ids:
            item, image = items[item_id], snapshot.images.get(item_id)
            item.version = max(item.version, snapshot.version)
            record = factory.create_record(item, image)
            tasks.append(DeliveryTask(item_id, record, None if image is None else record.build_follow_up()))
        return tasks

    def _find_items_changed_since(self, items: DirtyItems, item_ids: list[str], snapshot: Snapshot) -> set[str]:
        """A hot item may never stop changing. But the stream delivers a write that follows the last delivery."""
        self._clock.sleep(_HOT_ITEM_DELAY_SECONDS)
        return set(item_ids) - find_unchanged_items(item_ids, snapshot, self._read_snapshot(items, item_ids))

    def _read_snapshot(self, items: DirtyItems, item_ids: list[str]) -> Snapshot:
        """An item that does not match the item filter is treated as deleted."""
        version = self.compute_read_version()
        images = self._table.read([items[item_id].keys for item_id in item_ids]) if item_ids else {}
        if item_filter := self._item_filter:
            images = {key: image for key, image in images.items() if item_filter.matches(items[key].keys, image)}
        return Snapshot(images, version)


def find_unchanged_items(item_ids: list[str], before: Snapshot, after: Snapshot) -> set[str]:
    return {key for key in item_ids if are_images_equal(before.images.get(key), after.images.get(key))}
