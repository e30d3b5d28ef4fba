"""A lane is a FIFO queue of batches. A shard has `parallelization_factor` lanes."""

from __future__ import annotations

import json
import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from .stream import Entry, Shard

_MAX_PAYLOAD_BYTES = 6 * 1024 * 1024

RecordStatus = Literal["pending", "acknowledged", "filtered", "abandoned", "dropped", "trimmed"]


@dataclass(eq=False, slots=True)
class RecordHistory:
    """An abandoned record reached the on-failure destination. A dropped or trimmed record is lost."""

    entry: Entry
    deliveries: list[float] = field(default_factory=list)
    """The start time of each invocation that included the record."""
    fate: RecordStatus = "pending"
    settled_at: float | None = None


class Outcome(NamedTuple):
    """The result of an invocation. "lost" means that the poller received no response, and resends the batch."""

    kind: Literal["returned", "error", "timeout", "throttled", "lost"]
    payload: Any = None
    """The function's response. For an error, the exception if there is one; for a throttle, the reason if known."""


@dataclass(eq=False)
class Batch:
    lane: Lane = field(repr=False)
    records: list[RecordHistory]
    failure_count: int = 0  # Only the attempts that count against the retry limit.
    backoff_count: int = 0
    checkpointed_records: list[RecordHistory] = field(default_factory=list, repr=False)
    started_at: float = 0

    @property
    def event(self) -> dict[str, Any]:
        """A new copy of the event for the function."""
        return dict(json.loads(serialize_event(self.records)))


class AbandonedBatch(NamedTuple):
    records: list[RecordHistory]
    payload_records: list[RecordHistory]
    invocation_count: int
    last_outcome: Outcome | None  # None if the records exceeded the maximum age.


@dataclass(eq=False)
class Lane:
    shard: Shard
    number: int
    queued_records: deque[RecordHistory] = field(default_factory=deque, repr=False)
    retry_batches: deque[Batch] = field(default_factory=deque, repr=False)  # The remainder of the current batch.
    in_flight_batch: Batch | None = field(default=None, repr=False)
    backoff_until: float = -math.inf
    abandoned_batches: list[AbandonedBatch] = field(default_factory=list, repr=False)

    @property
    def is_blocked(self) -> bool:
        return bool(self.in_flight_batch or self.retry_batches)

    def pop_batch(self, batch_size: int) -> Batch:
        if self.retry_batches:
            return self.retry_batches.popleft()
        records = [self.queued_records.popleft()]
        payload_bytes = len(serialize_event(records))
        while self.queued_records and len(records) < batch_size:
            payload_bytes += len(self.queued_records[0].entry.text) + 1
            if payload_bytes > _MAX_PAYLOAD_BYTES:
                break
            records.append(self.queued_records.popleft())
        return Batch(self, records)


def serialize_event(records: Sequence[RecordHistory]) -> str:
    return '{"Records":[' + ",".join(record.entry.text for record in records) + "]}"
