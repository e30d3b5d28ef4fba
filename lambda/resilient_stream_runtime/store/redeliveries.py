"""The saved progress of the current or last redelivery. A store has one at a time."""

import json
import math
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ..model.chunks import chunk_by_count
from .backend import ABSENT, MAX_WRITES, Row, StorageBackend, Write, WriteConflictError, create_token, read_row
from .gate import build_redelivery_write
from .serialization import REDELIVERY, STREAM_SCAN, deserialize_fields, dump_data, serialize_fields

_PARTITION = "redelivery"
_KEY = _PARTITION, "job"
_POSITION_PREFIX = "position#"


class StreamScan(NamedTuple):
    """A pass over the stream's records from `since` to `until`. All of it is JSON, so that a request can carry it."""

    stream_arn: str
    since: int
    until: int = 0
    sequence_ids: Sequence[str] = ()
    """Those of the selected items and collections. If there are none, every key is selected."""
    positions: Mapping[str, str] = {}
    """By shard id, the sequence number of the last record that was read."""
    started_shard_ids: Sequence[str] = ()
    """The shards that have had a record from `since` or later."""
    finished_shard_ids: Sequence[str] = ()
    scanned_count: int = 0
    selected_count: int = 0
    selected_bytes: int = 0
    is_trimmed: bool = False
    """Whether records expired before they were read."""
    is_done: bool = False
    extra_seconds: int = 0
    """The period begins this long before `since`, if a relay still has such old records waiting."""

    @property
    def starts_at(self) -> int:
        return self.since - self.extra_seconds


class Redelivery(NamedTuple):
    id: str
    scan: StreamScan
    started_at: float
    caller: str = ""
    is_ordered: bool = True
    """It enqueues records while the gate is closed. Otherwise it marks their items as dirty."""
    has_new_event_ids: bool = False
    expected_count: int = 0
    """From the dry run, for progress reports."""
    ready_at: float = 0
    """When every invocation that a relay started before the gate closed has ended."""
    leased_until: float = 0
    lease_holder: str = ""
    revision: str = ABSENT


@dataclass
class RedeliveryRepository:
    _backend: StorageBackend

    def load(self) -> Redelivery | None:
        if (row := read_row(self._backend, _KEY)) is None:
            return None
        scan = StreamScan(**deserialize_fields(json.loads(zlib.decompress(row.body)), STREAM_SCAN))
        return Redelivery(**deserialize_fields(json.loads(row.data), REDELIVERY), scan=scan, revision=row.revision)

    def report_live_position(self, redelivery_id: str, created_at: int) -> None:
        key = _PARTITION, f"{_POSITION_PREFIX}{redelivery_id}#{created_at:012}"
        self._backend.commit([Write(key, Row(key, "{}"))])

    def read_live_position(self, redelivery_id: str) -> float:
        """Return the earliest position that has been reported, or infinity."""
        row = next(self._backend.query(_PARTITION, f"{_POSITION_PREFIX}{redelivery_id}#"), None)
        return int(row.key[1].rpartition("#")[2]) if row else math.inf

    def delete_live_positions(self) -> None:
        for rows in chunk_by_count(list(self._backend.query(_PARTITION, _POSITION_PREFIX)), MAX_WRITES):
            self._backend.commit([Write(row.key, None) for row in rows])

    def save(self, redelivery: Redelivery) -> Redelivery:
        """The gate closes in the transaction that creates an ordered redelivery, and opens in the one that ends it."""
        scan = redelivery.scan
        body = zlib.compress(dump_data(serialize_fields(scan, STREAM_SCAN)).encode())
        row = Row(_KEY, dump_data(serialize_fields(redelivery, REDELIVERY)), body, create_token())
        writes = [Write(_KEY, row, redelivery.revision)]
        if redelivery.is_ordered and (scan.is_done or not scan.until):
            writes.append(build_redelivery_write(redelivery.id, 0 if scan.is_done else redelivery.started_at))
        # The SDK's retry of a write that succeeded fails its condition.
        if not self._backend.commit(writes) and read_row(self._backend, _KEY) != row:
            raise WriteConflictError("the redelivery's progress")
        return redelivery._replace(revision=row.revision)
