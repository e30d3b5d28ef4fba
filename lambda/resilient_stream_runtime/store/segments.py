"""The saved progress of each Scan segment of a resync."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ..model.values import Image
from .backend import ABSENT, Key, Row, StorageBackend, Write, create_token, read_row
from .serialization import SEGMENT, deserialize_fields, dump_data, serialize_fields

_PARTITION = "resync"


class Segment(NamedTuple):
    run: str
    number: int
    total_segments: int
    updated_at: float
    # Saved before they are delivered. A retried Scan would miss an item that was deleted after its stale delivery.
    pending: Sequence[Image] = ()
    version_floor: int = 0
    cursor: Image | None = None
    is_scan_complete: bool = False
    leased_until: float = 0
    failed_page_attempts: int = 0
    scanned: int = 0
    synced: int = 0
    parked: int = 0
    absent: int = 0  # Listed keys with no item. Many of them suggest a wrong list.
    revision: str = ABSENT

    @property
    def is_done(self) -> bool:
        return self.is_scan_complete and not self.pending


class SegmentConflictError(Exception):
    """Another invocation has modified the segment."""


@dataclass
class SegmentRepository:
    _backend: StorageBackend

    def load(self, run: str, number: int) -> Segment | None:
        row = read_row(self._backend, _build_key(run, number))
        return _deserialize_segment(row) if row else None

    def load_all(self, run: str | None = None) -> Iterator[Segment]:
        rows = self._backend.query(_PARTITION, "run#" if run is None else f"run#{run}#")
        return (segment for segment in map(_deserialize_segment, rows) if run in (None, segment.run))

    def save(self, segment: Segment) -> Segment:
        key = _build_key(segment.run, segment.number)
        row = Row(key, dump_data(serialize_fields(segment, SEGMENT)), revision=create_token())
        # The SDK's retry of a write that succeeded fails its condition.
        if not self._backend.commit([Write(key, row, segment.revision)]) and read_row(self._backend, key) != row:
            raise SegmentConflictError(f"Segment {segment.number} of run {segment.run} was modified concurrently.")
        return segment._replace(revision=row.revision)

    def delete(self, segment: Segment) -> None:
        self._backend.commit([Write(_build_key(segment.run, segment.number), None, segment.revision)])


def sum_segments(segments: Sequence[Segment]) -> dict[str, int]:
    return {
        "segments": max((segment.total_segments for segment in segments), default=0),
        "segments_done": sum(segment.is_done for segment in segments),
        "scanned": sum(segment.scanned for segment in segments),
        "synced": sum(segment.synced for segment in segments),
        "parked": sum(segment.parked for segment in segments),
        "absent": sum(segment.absent for segment in segments),
    }


def _build_key(run: str, number: int) -> Key:
    return _PARTITION, f"run#{run}#{number:04}"


def _deserialize_segment(row: Row) -> Segment:
    return Segment(**deserialize_fields(json.loads(row.data), SEGMENT), revision=row.revision)
