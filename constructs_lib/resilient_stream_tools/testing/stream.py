"""A DynamoDB stream: shards, splits and trimming."""

from __future__ import annotations

import hashlib
import json
from bisect import bisect_right
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, NamedTuple

from resilient_stream_runtime.clock import Clock
from resilient_stream_runtime.model.values import JsonObject

from .records import build_stream_arn

RETENTION_SECONDS = 24 * 3600


class Entry(NamedTuple):
    """A record in a shard. It is stored as JSON text, so that no handler can mutate it."""

    sequence_number: str
    arrived_at: float
    key_hash: int
    text: str

    @property
    def record(self) -> JsonObject:
        return dict(json.loads(self.text))


@dataclass(eq=False)
class Shard:
    id: str
    parent: Shard | None = field(default=None, repr=False)
    generation: int = 0
    children: list[Shard] = field(default_factory=list, repr=False)
    entries: list[Entry] = field(default_factory=list, repr=False)
    trimmed_count: int = 0


class ModelStream:
    """Starts with `shards` shards. An item stays in one of them, and in its descendants after a split.

    So do all items with one partition key, which is the first of a record's keys. With `split_collections` they are
    distributed, as DynamoDB may do with a large or busy collection.

    With `falling_sequence_numbers` an item's numbers decrease across a split, which AWS does not rule out.
    """

    def __init__(
        self,
        clock: Clock,
        *,
        shards: int = 1,
        arn: str = build_stream_arn("Table"),
        falling_sequence_numbers: bool = False,
        split_collections: bool = False,
    ) -> None:
        if shards < 1:
            raise ValueError(f"shards is {shards}, but must be 1 or more.")
        self.clock = clock
        self.arn = arn
        self.shards: list[Shard] = []
        """Every shard so far, parents before their children."""
        self._roots = [self._add_shard(None) for _ in range(shards)]
        self._has_falling_numbers = falling_sequence_numbers
        self._splits_collections = split_collections
        self._root_indexes: dict[int, int] = {}
        self._sequence_number_count = 0

    @property
    def open_shards(self) -> list[Shard]:
        return [shard for shard in self.shards if not shard.children]

    def append(self, record: JsonObject, *, shard: int | None = None) -> Entry:
        """Append `record` unchanged. `shard` is the index of a root shard. By default, the keys' hash selects one."""
        change = record["dynamodb"]
        text = json.dumps(record, separators=(",", ":"))
        entry = Entry(change["SequenceNumber"], self.clock.now(), _compute_hash(change["Keys"]), text)
        self._assign_shard(change["Keys"], shard).entries.append(entry)
        return entry

    def allocate_sequence_number(self, keys: Mapping[str, Any], *, shard: int | None = None) -> str:
        """Like real sequence numbers, the results have gaps and exceed 64 bits."""
        self._sequence_number_count += 1
        generation = self._assign_shard(keys, shard).generation if self._has_falling_numbers else 0
        return str((900_000 - generation) * 10**30 + self._sequence_number_count * 10**20)

    def split(self, shard: Shard | None = None, *, children: int = 2) -> list[Shard]:
        """Close `shard` (by default the oldest open one) and return its children. One child is a rollover."""
        parent = shard or self.open_shards[0]
        if parent.children or children < 1:
            raise ValueError(f"Cannot split {parent.id} into {children}. Pass one of `open_shards`, and children >= 1.")
        parent.children = [self._add_shard(parent) for _ in range(children)]
        return parent.children

    def read(self, shard_id: str, first: str, last: str, limit: int | None = None) -> list[JsonObject]:
        """Trim the shard, and return its records with sequence numbers from `first` to `last`, inclusive."""
        shard = next(shard for shard in self.shards if shard.id == shard_id)
        trim_horizon = self.clock.now() - RETENTION_SECONDS
        expired_count = bisect_right(shard.entries, trim_horizon, key=lambda entry: entry.arrived_at)
        del shard.entries[:expired_count]
        shard.trimmed_count += expired_count
        start, end = (
            bisect_right(shard.entries, number, key=lambda entry: int(entry.sequence_number))
            for number in (int(first) - 1, int(last))
        )
        return [entry.record for entry in shard.entries[start:end][:limit]]

    def _add_shard(self, parent: Shard | None) -> Shard:
        shard_id = f"shardId-{int(self.clock.now() * 1000):020d}-{len(self.shards):08x}"
        self.shards.append(Shard(shard_id, parent, parent.generation + 1 if parent else 0))
        return self.shards[-1]

    def _assign_shard(self, keys: Mapping[str, Any], requested: int | None) -> Shard:
        """Return the open shard of the item `keys`. `requested` is the index of a root shard."""
        count = len(self._roots)
        if requested is not None and not 0 <= requested < count:
            raise ValueError(f"There is no shard {requested}. Pass 0 to {count - 1}, or increase `shards`.")
        item_hash = group_hash = _compute_hash(keys)
        if len(keys) > 1 and not self._splits_collections:
            group_hash = _compute_hash(dict(islice(keys.items(), 1)))
        bits, hashed_root = divmod(group_hash >> 32, count)  # The low bits select the poller's lane.
        group_root = self._root_indexes.setdefault(group_hash, hashed_root if requested is None else requested)
        root = self._root_indexes.setdefault(item_hash, group_root if requested is None else requested)
        if requested not in (None, root):
            raise ValueError(f"This item is in shard {root}, and moving it to {requested} would reorder its changes.")
        shard = self._roots[root]
        while shard.children:
            bits, child = divmod(bits, len(shard.children))
            shard = shard.children[child]
        return shard


def _compute_hash(keys: Mapping[str, Any]) -> int:
    return int.from_bytes(hashlib.blake2b(repr(sorted(keys.items())).encode(), digest_size=32).digest())
