"""The input and the output of the dispatcher."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from ..model.errors import Cause
from ..model.record import StreamRecord


class DeliveryTask(NamedTuple):
    key: str
    """The ordering key. Tasks with one key are delivered in order, and a failure blocks the later ones."""
    record: StreamRecord
    follow_up: StreamRecord | None = None
    """A record to deliver after `record`. The task is applied only if both are."""
    checkpoint: str = ""
    """The sequence number from which Lambda must redeliver the task, if it differs from that of `record`."""


class DeliveryStatus(Enum):
    UNTRIED = auto()
    """The handler has not processed the record, or an outage or congestion may explain its failure."""

    APPLIED = auto()

    FAILED = auto()
    """It gets no further attempt in this batch."""

    UNKNOWN = auto()
    """Its event failed as a whole. The record may have been applied."""


@dataclass(eq=False, slots=True)
class DeliveryResult:
    """The dispatcher creates one for each task, and updates it after each attempt."""

    task: DeliveryTask
    index: int = 0
    """That of `task` in its batch."""
    status: DeliveryStatus = DeliveryStatus.UNTRIED
    cause: Cause | None = None
    """The cause of the last failure that included this record."""
    failure_count: int = 0
    first_failed_at: float = 0
    retry_at: float = 0
    """From the `retry_after_seconds` of its last failure."""
    is_known_to_fail: bool = False
    """Whether the handler has reported this record as failed."""
    is_attributed: bool = False
    """Whether it has failed alone, or beside records that succeeded."""
    is_reopened: bool = False
    """Whether its failure was final, and it got further attempts because congestion appeared."""
    has_timed_out: bool = False
    """Whether it was in an event with other records that timed out."""


class StopReason(Enum):
    FINISHED = auto()
    """Every task was applied, has failed, or is blocked by one that has."""

    OUT_OF_TIME = auto()

    OUTAGE = auto()
    """The function could not run, or every record failed, until the retry deadline."""

    BLOCKED_TOO_LONG = auto()
    """The circuit breaker is open, and `max_blocking_time` has passed."""

    ACCOUNT_CONCURRENCY_EXCEEDED = auto()

    GATE_CLOSED = auto()


class BatchResult(NamedTuple):
    results: list[DeliveryResult]
    """In the order of the tasks."""
    rejection: Cause | None = None
    """Why the function cannot run, if its last invocation showed that."""
    stop_reason: StopReason = StopReason.FINISHED


@dataclass
class KeyResults:
    """Results by ordering key. A key in neither member needs another attempt."""

    applied: set[str] = field(default_factory=set)
    failed: dict[str, Cause] = field(default_factory=dict)

    def update(self, other: "KeyResults") -> None:
        self.applied.update(other.applied)
        self.failed.update(other.failed)


def list_pending(results: Iterable[DeliveryResult]) -> list[DeliveryResult]:
    applied = DeliveryStatus.APPLIED
    return [result for result in results if result.status is not applied]


def get_first_pending_by_key(results: Iterable[DeliveryResult]) -> dict[str, DeliveryResult]:
    first_pending: dict[str, DeliveryResult] = {}
    for result in list_pending(results):
        first_pending.setdefault(result.task.key, result)
    return first_pending
