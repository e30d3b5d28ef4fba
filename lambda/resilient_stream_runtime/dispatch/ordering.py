"""Resolves each record's ordering key: the sequence of its item, or that of the items with its partition key.

A deployment can change `order_by` or `delivery` while entries are stored. A blocked sequence stays in use until it is
empty. So both candidates are looked up under any settings, and an item never has ordered entries in both.
"""

from collections.abc import Iterable, Mapping, Sequence

from ..model.errors import CauseKind
from ..model.protocol import Delivery, OrderBy
from ..model.record import StreamRecord
from ..store import SequenceState, build_item_sequence_id, derive_collection_id, is_collection_id
from .entry_sender import MAX_INLINE_DRAIN_COUNT
from .task import DeliveryTask

States = Mapping[str, SequenceState]


class OrderingKeyResolver:
    def __init__(
        self, records: Sequence[StreamRecord], partition_key: str, delivery: Delivery, order_by: OrderBy, now: float
    ) -> None:
        self._now = now
        self._records = records
        self._partition_key = partition_key
        self._delivery = delivery
        self._orders_by_collection = delivery is Delivery.EVERY_CHANGE and order_by is OrderBy.PARTITION_KEY
        self._key_names = list(records[0].keys)
        self._item_keys = [build_item_sequence_id(record.item_id) for record in records]
        self._collection_keys: dict[str, str] = {}  # By item key. Empty if the table has no sort key.
        if len(self._key_names) > 1 and partition_key in self._key_names:
            for item_key, record in zip(self._item_keys, records, strict=True):
                self._collection_keys[item_key] = derive_collection_id(record.keys, partition_key)
        self.candidate_ids = {*self._item_keys, *self._collection_keys.values()}

    def list_live_attributes(self) -> list[str]:
        """Return the ordering attributes for a live event. None are needed without a sort key or an order to keep."""
        if not self._collection_keys or self._delivery is Delivery.LATEST_STATE:
            return []
        return [self._partition_key] if self._orders_by_collection else self._key_names

    def list_replay_attributes(self, sequence_ids: Iterable[str]) -> list[str]:
        return [self._partition_key] if any(map(is_collection_id, sequence_ids)) else self._key_names

    def find_records_bypassing_sequence(self, states: States) -> list[StreamRecord]:
        """Return the last record of each item whose own sequence is active, but does not block it."""
        pairs = zip(self._item_keys, self._records, strict=True)
        active = {key: record for key, record in pairs if key in states and states[key].is_active}
        return [record for key, record in active.items() if self._find_blocking_sequence(key, states) != key]

    def build_tasks(self, states: States) -> tuple[list[DeliveryTask], set[str]]:
        """Return a task for each record, and the ordering keys that are blocked."""
        keys = self._collection_keys if self._orders_by_collection else {}
        blocking_ids = {
            item_key: sequence_id
            for item_key in (self._item_keys if states else ())
            if (sequence_id := self._find_blocking_sequence(item_key, states))
        }
        keys = keys | blocking_ids
        pairs = zip(self._item_keys, self._records, strict=True)
        return [DeliveryTask(keys.get(key, key), record) for key, record in pairs], set(blocking_ids.values())

    def _find_blocking_sequence(self, item_key: str, states: States) -> str | None:
        item, collection = states.get(item_key), states.get(self._collection_keys.get(item_key, ""))
        if item and item.ordered:
            return item.sequence_id
        if collection and collection.is_active:
            return collection.sequence_id
        if item and (item.is_active if self._delivery is Delivery.EVERY_CHANGE else item.requires_ordering(self._now)):
            return item.sequence_id
        return None


def select_drainable_sequences(states: Iterable[SequenceState]) -> list[str]:
    """Return ids of sequences whose entries have not failed, with at most `MAX_INLINE_DRAIN_COUNT` entries in total."""
    sequence_ids, entry_count = [], 0
    for state in states:
        is_only_blocked = state.cause.kind == CauseKind.BLOCKED and not state.dirty and not state.lease
        if is_only_blocked and entry_count + state.ordered.entry_count <= MAX_INLINE_DRAIN_COUNT:
            sequence_ids.append(state.sequence_id)
            entry_count += state.ordered.entry_count
    return sequence_ids


def select_probe_sequence(states: Iterable[SequenceState]) -> list[str]:
    """Return the id of the sequence that has waited longest among those that an outage may explain, if any."""
    candidates = [state for state in states if state.ordered and state.failed_in_outage and not state.lease]
    return [state.sequence_id for state in sorted(candidates, key=lambda state: state.retry.last_attempt_at)[:1]]
