"""Models the latency, capacity units and throttling of the DynamoDB requests of the relay and replay."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice

from resilient_stream_runtime.clock import Clock
from resilient_stream_runtime.model.values import Image, encode_json
from resilient_stream_runtime.ports import SourceTable
from resilient_stream_runtime.store.backend import (
    MAX_DUE_PAGE_SIZE,
    Key,
    Row,
    StorageBackend,
    Write,
    WriteThrottledError,
    iter_page_sizes,
)

from .faults import Faults
from .function import Costs
from .memory_adapters import to_index_row

_KEYS_PER_READ = 100
_WRITE_ACTIONS = ("TransactWriteItems", "UpdateItem")
_BYTES_PER_UNIT = {"read": 4096, "write": 1024}
_UNITS_PER_SECOND = {"read": 3000, "write": 1000}
_ATTRIBUTE_NAME_BYTES = 50


class Meter:
    """Each partition key has the capacity of a whole partition, which is DynamoDB's maximum for one key."""

    def __init__(self, clock: Clock, costs: Costs) -> None:
        self.requests: Counter[str] = Counter()
        self.units = {"read": 0.0, "write": 0.0}
        self._clock = clock
        self._costs = costs
        self._second = 0
        self._used_units: Counter[tuple[str, str]] = Counter()

    def record_requests(self, action: str, count: int = 1) -> None:
        for _ in range(count):
            self.requests[action] += 1
            self._clock.sleep(self._costs.write if action in _WRITE_ACTIONS else self._costs.read)

    def check_capacity(self, kind: str, units: Mapping[str, int]) -> bool:
        """`units` is by partition key. A result of False counts as a throttled request."""
        if (second := int(self._clock.now())) != self._second:
            self._second, self._used_units = second, Counter()
        if all(self._used_units[kind, key] + count <= _UNITS_PER_SECOND[kind] for key, count in units.items()):
            return True
        self.requests["Throttled"] += 1
        return False

    def consume_units(self, kind: str, units: Mapping[str, int], *, factor: float = 1) -> None:
        """Sleep if `units` exceeds a partition's capacity, as the SDK's retries would."""
        if not self.check_capacity(kind, units):
            self._clock.sleep(math.ceil(max(units.values()) / _UNITS_PER_SECOND[kind]))
        self._used_units.update({(kind, key): count for key, count in units.items()})
        self.units[kind] += factor * sum(units.values())


def _count_units(kind: str, size: int) -> int:
    return max(1, math.ceil(size / _BYTES_PER_UNIT[kind]))


def _compute_size(row: Row | None) -> int:
    return row.size + len("".join([*row.key, row.revision])) + _ATTRIBUTE_NAME_BYTES if row else 0


@dataclass
class MeteredBackend:
    backend: StorageBackend
    meter: Meter
    faults: Faults

    def read(self, keys: Sequence[Key]) -> dict[Key, Row]:
        self.meter.record_requests("BatchGetItem", math.ceil(len(keys) / _KEYS_PER_READ))
        rows = self._get_backend().read(keys)
        units: Counter[str] = Counter()
        for key in keys:
            units[key[0]] += _count_units("read", _compute_size(rows.get(key)))
        self.meter.consume_units("read", units)
        return rows

    def query(self, partition: str, prefix: str) -> Iterator[Row]:
        return self._paginate("Query", partition, self._get_backend().query(partition, prefix))

    def query_due(self, index_partition: str, until: int, latest_first: bool) -> Iterator[Row]:
        rows = self._get_backend().query_due(index_partition, until, latest_first)
        return self._paginate("Query", index_partition, rows, 0.5, iter_page_sizes(max_size=MAX_DUE_PAGE_SIZE))

    def scan_index(self) -> Iterator[Row]:
        return self._paginate("Scan", "the index", self._get_backend().scan_index(), 0.5)

    def scan_table(self) -> Iterator[Row]:
        return self._paginate("Scan", "the table", self._get_backend().scan_table())

    def commit(self, writes: Sequence[Write]) -> bool:
        self.meter.record_requests("TransactWriteItems")
        units = _count_write_units(writes, self._get_backend().read([write.key for write in writes]))
        if len(writes) > 1 and not self.meter.check_capacity("write", units):
            raise WriteThrottledError  # The SDK does not retry a cancelled transaction.
        self.meter.consume_units("write", units)
        return self.backend.commit(writes)

    def advance_counter(self, key: Key, minimum: int, increment: int) -> int:
        self.meter.record_requests("UpdateItem")
        self.meter.consume_units("write", {key[0]: 1})
        return self._get_backend().advance_counter(key, minimum, increment)

    def _paginate(
        self, action: str, partition: str, rows: Iterator[Row], factor: float = 1, limits: Iterator[int] | None = None
    ) -> Iterator[Row]:
        """`factor` is 0.5 for an eventually consistent read, which consumes half the units."""
        for limit in limits or iter_page_sizes():
            self.meter.record_requests(action)
            page = list(islice(rows, limit))
            page_units = _count_units("read", sum(map(_compute_size, page)))
            self.meter.consume_units("read", {partition: page_units}, factor=factor)
            yield from page
            if len(page) < limit:
                return

    def _get_backend(self) -> StorageBackend:
        if self.faults.store_down:
            raise ConnectionError("the dead-letter store is down")
        return self.backend


def _count_write_units(writes: Sequence[Write], old_rows: Mapping[Key, Row]) -> Counter[str]:
    """A transaction consumes double. A row whose index key changes costs a delete and a put in the index."""
    units: Counter[str] = Counter()
    for write in writes:
        old, new = old_rows.get(write.key), write.row
        units[write.key[0]] += min(len(writes), 2) * _count_units("write", max(_compute_size(old), _compute_size(new)))
        indexed = {(row.index_partition, row.due_at): row for row in (old, new) if row and row.index_partition}
        for row in indexed.values():
            units[str(row.index_partition)] += _count_units("write", _compute_size(to_index_row(row)))
    return units


@dataclass
class MeteredTable:
    """An item's size is estimated as that of its JSON, which is more than DynamoDB counts."""

    table: SourceTable
    meter: Meter

    def get_key_types(self) -> Mapping[str, str]:
        return self.table.get_key_types()

    def read(self, keys: Sequence[Image]) -> dict[str, Image]:
        self.meter.record_requests("BatchGetItem", math.ceil(len(keys) / _KEYS_PER_READ))
        images = self.table.read(keys)
        sizes = [len(encode_json(image)) for image in images.values()] + [0] * (len(keys) - len(images))
        self.meter.units["read"] += sum(_count_units("read", size) for size in sizes)  # A missing item costs one unit.
        return images

    def scan(self, segment: int, segments: int, after: Image | None, limit: int) -> tuple[list[Image], Image | None]:
        self.meter.record_requests("Scan")
        images, cursor = self.table.scan(segment, segments, after, limit)
        self.meter.units["read"] += _count_units("read", sum(len(encode_json(image)) for image in images))
        return images, cursor
