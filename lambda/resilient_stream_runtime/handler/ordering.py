"""The ordering keys of the changes in an event."""

from collections.abc import Hashable, Mapping
from typing import Any

from ..model.protocol import DELIVERY_KEY, ORDER_KEY
from .change import Change


class ChangeOrdering:
    def __init__(self, event: Mapping[str, Any]) -> None:
        attributes = event.get(ORDER_KEY) or []
        self._partition_key = attributes[0] if len(attributes) == 1 else None
        self._is_specified = ORDER_KEY in event or DELIVERY_KEY in event

    def split_into_rounds(self, changes: list[Change]) -> list[list[Change]]:
        """Return the first change of each ordering key, then the second of each, and so on."""
        rounds: list[list[Change]] = []
        last_round_index: dict[Hashable, int] = {}
        for change in changes:
            key = _get_key_attribute(change, self._partition_key) if self._partition_key else change._record.item_id
            index = last_round_index[key] = last_round_index.get(key, -1) + 1
            if index == len(rounds):
                rounds.append([])
            rounds[index].append(change)
        return rounds

    def group_by_ordering_key(self, changes: list[Change]) -> list[list[Change]]:
        """Return the groups of `changes` that must run serially, the longest first, since it bounds the duration."""
        parents: dict[Hashable, Hashable] = {}

        def find_root(key: Hashable) -> Hashable:
            while key in parents:
                parents[key] = parents.get(parents[key], parents[key])  # Path compression.
                key = parents[key]
            return key

        keys = [self.get_ordering_keys(change) for change in changes]
        for first, *others in keys:
            for other in others:
                if find_root(other) != find_root(first):
                    parents[find_root(first)] = find_root(other)
        groups: dict[Hashable, list[Change]] = {}
        for change, (first, *_) in zip(changes, keys, strict=True):
            groups.setdefault(find_root(first), []).append(change)
        return sorted(groups.values(), key=len, reverse=True)

    def get_ordering_keys(self, change: Change) -> list[Hashable]:
        """Return the ordering keys that a failure of `change` blocks.

        If the event lacks them, as when an entry point has rebuilt it, either attribute may be the partition key.
        """
        if self._partition_key:
            return [_get_key_attribute(change, self._partition_key)]
        return [change.id] if self._is_specified else [_get_key_attribute(change, name) for name in change._record.keys]


def _get_key_attribute(change: Change, name: str) -> Hashable:
    return name, *change._record.keys.get(name, {}).values()
