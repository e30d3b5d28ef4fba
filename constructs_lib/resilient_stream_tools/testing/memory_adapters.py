"""The AWS services behind the store and the replay function, in memory."""

import zlib
from bisect import bisect_right
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from resilient_stream_runtime.model.item_ids import format_item_id
from resilient_stream_runtime.model.record import StreamRecord
from resilient_stream_runtime.model.values import Image
from resilient_stream_runtime.ports import ShardRange, StreamPage
from resilient_stream_runtime.settings import RelaySettings
from resilient_stream_runtime.store.backend import ABSENT, Key, Row, Write

from .stream import ModelStream
from .table import ModelTable

_MAX_ROW_BYTES = 400 * 1024
_MAX_TRANSACTION_ROWS = 100
_MAX_TRANSACTION_BYTES = 4 * 1024 * 1024


class MemoryBackend:
    """The dead-letter table. It enforces DynamoDB's request limits."""

    def __init__(self) -> None:
        self.partitions: dict[str, dict[str, Row]] = {}
        self._index: dict[str, dict[Key, Row]] = {}

    def read(self, keys: Sequence[Key]) -> dict[Key, Row]:
        if len(set(keys)) < len(keys):
            raise ValueError(f"A read must not have duplicate keys: {keys}.")
        return {key: row for key in keys if (row := self._get_row(key))}

    def query(self, partition: str, prefix: str) -> Iterator[Row]:
        keys = sorted(key for key in self.partitions.get(partition, ()) if key.startswith(prefix))
        return (row for key in keys if (row := self._get_row((partition, key))))

    def query_due(self, index_partition: str, until: int, latest_first: bool) -> Iterator[Row]:
        rows = [row for row in self._index.get(index_partition, {}).values() if row.due_at <= until]
        return map(to_index_row, sorted(rows, key=lambda row: (row.due_at, row.key), reverse=latest_first))

    def scan_index(self) -> Iterator[Row]:
        return map(to_index_row, [row for rows in self._index.values() for row in rows.values()])

    def scan_table(self) -> Iterator[Row]:
        keys = [(partition, key) for partition, rows in self.partitions.items() for key in rows]
        return (Row(key, row.data, format=row.format) for key in keys if (row := self._get_row(key)))

    def commit(self, writes: Sequence[Write]) -> bool:
        self._check_limits(writes)
        for write in writes:
            row = self._get_row(write.key)
            if write.expected_revision not in (None, row.revision if row else ABSENT):
                return False
        for write in writes:
            self._replace_row(write.key, write.row)
        return True

    def advance_counter(self, key: Key, minimum: int, increment: int) -> int:
        row = self._get_row(key) or Row(key, "{}")
        value = max(row.due_at, minimum) + increment
        self._replace_row(key, row._replace(due_at=value))
        return value

    def _check_limits(self, writes: Sequence[Write]) -> None:
        sizes = [row.size for write in writes if (row := write.row or self._get_row(write.key))]
        if not len({write.key for write in writes}) == len(writes) <= _MAX_TRANSACTION_ROWS:
            raise ValueError(
                f"A transaction has {len(writes)} writes. It allows {_MAX_TRANSACTION_ROWS} distinct keys."
            )
        if max(sizes, default=0) > _MAX_ROW_BYTES or sum(sizes) > _MAX_TRANSACTION_BYTES:
            raise ValueError(f"A row ({max(sizes)} bytes) or its transaction ({sum(sizes)} bytes) is too large.")

    def _replace_row(self, key: Key, row: Row | None) -> None:
        partition, sort_key = key
        rows = self.partitions.setdefault(partition, {})
        if (old_row := rows.pop(sort_key, None)) and old_row.index_partition:
            del self._index[old_row.index_partition][old_row.key]
        if row:
            rows[sort_key] = row
            if row.index_partition:
                self._index.setdefault(row.index_partition, {})[row.key] = row
        elif not rows:
            del self.partitions[partition]

    def _get_row(self, key: Key) -> Row | None:
        return self.partitions.get(key[0], {}).get(key[1])


def to_index_row(row: Row) -> Row:
    return row._replace(body=b"", revision="")


class MemoryTable:
    def __init__(self, table: ModelTable, key_types: Mapping[str, str] | None = None) -> None:
        self._table = table
        self._key_types = key_types
        self._scan_orders: dict[tuple[int, int], list[str]] = {}

    def get_key_types(self) -> Mapping[str, str]:
        return self._key_types or self._table.key_types

    def read(self, keys: Sequence[Image]) -> dict[str, Image]:
        if any(set(item_keys) != set(self._table.keys) for item_keys in keys):
            raise ValueError("The provided key element does not match the schema.")
        images = self._table.images
        return {item_id: images[item_id] for item_id in map(format_item_id, keys) if item_id in images}

    def scan(self, segment: int, segments: int, after: Image | None, limit: int) -> tuple[list[Image], Image | None]:
        # A Scan may miss items created after it began, so the order is fixed at its first page.
        images = self._table.images
        if after is None or (segment, segments) not in self._scan_orders:
            segment_ids = (item_id for item_id in images if zlib.crc32(item_id.encode()) % segments == segment)
            self._scan_orders[segment, segments] = sorted(segment_ids)
        order = self._scan_orders[segment, segments]
        page = []
        for index in range(bisect_right(order, format_item_id(after)) if after else 0, len(order)):
            if image := images.get(order[index]):
                page.append(image)
                if len(page) == limit:
                    return page, {name: image[name] for name in self._table.keys}
        return page, None


class MemoryFailureSource:
    def __init__(self, stream: ModelStream) -> None:
        self.objects: dict[str, tuple[float, bytes]] = {}
        self.page_size = 1000
        self._stream = stream

    def put_object(self, key: str, content: bytes) -> None:
        self.objects[key] = self._stream.clock.now(), content

    def read_object(self, key: str) -> bytes | None:
        return self.objects[key][1] if key in self.objects else None

    def delete_object(self, key: str) -> None:
        self.objects.pop(key, None)

    def list_objects(self, modified_before: float) -> Iterator[str]:
        return iter([key for key, (modified_at, _) in self.objects.items() if modified_at < modified_before])

    def read_range(self, shard_range: ShardRange) -> tuple[list[StreamRecord], bool]:
        _, shard_id, first, last = shard_range
        records = list(map(StreamRecord, self._stream.read(shard_id, first, last)))
        return records, bool(records) and int(records[0].sequence_number) == int(first)

    def list_shards(self, stream_arn: str) -> Mapping[str, str]:
        return {shard.id: shard.parent.id if shard.parent else "" for shard in self._stream.shards}

    def read_page(self, stream_arn: str, shard_id: str, after: str, since: int) -> StreamPage:
        records = list(map(StreamRecord, self._stream.read(shard_id, after or "0", "9" * 40, self.page_size + 1)))
        has_position = bool(records) and records[0].sequence_number == after
        records = records[has_position:][: self.page_size]
        return StreamPage(records, is_last=not records, is_trimmed=bool(after) and not has_position)


@dataclass
class MemoryDeployment:
    created_at: float
    filter_patterns: Sequence[str] = ()
    stream: ModelStream | None = None
    parallelization_factor: int = 1
    relay: RelaySettings | None = None
    revision: int = 0
    function_updated_at: float | None = None
    deleted_mapping_ids: set[str] = field(default_factory=set)
    relay_updated_at: float | None = None
    is_bypassed: Callable[[], bool] = lambda: False

    def count_concurrent_batches(self) -> int:
        return len(self.stream.open_shards) * self.parallelization_factor if self.stream else 1

    def read_filter_patterns(self) -> Sequence[str]:
        return self.filter_patterns

    def read_creation_time(self) -> float:
        return self.created_at

    def read_function_update_time(self) -> float | None:
        return self.function_updated_at

    def has_mapping(self, mapping_id: str) -> bool:
        return mapping_id not in self.deleted_mapping_ids

    def read_function_revision(self) -> str:
        return str(self.revision)

    def is_relayed(self) -> bool:
        return self.relay is not None and not self.is_bypassed()

    def read_relay_update_time(self) -> float:
        return self.relay_updated_at or self.created_at

    def read_relay_settings(self) -> RelaySettings:
        if self.relay is None:
            raise LookupError("Function not found.")
        return self.relay
