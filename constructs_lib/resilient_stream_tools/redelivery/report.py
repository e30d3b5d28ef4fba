"""The state of a redelivery, as its caller sees it."""

from enum import StrEnum
from typing import NamedTuple


class RedeliveryPhase(StrEnum):
    COUNTING = "counting"
    PLANNED = "planned"  # Nothing has been written.
    WAITING = "waiting"  # For the relay's running invocations to end.
    ENQUEUING = "enqueuing"
    DELIVERING = "delivering"
    ENDED = "ended"  # The caller has stopped following it. `pending_count` may still be positive.


class RedeliveryReport(NamedTuple):
    phase: RedeliveryPhase
    since: int
    record_count: int = 0
    """The selected records when the stream was counted."""
    estimated_cost_usd: float = 0
    blocking_seconds: float = 0
    """An estimate of how long live delivery of all keys waits in the stream."""
    is_attached: bool = False
    """An earlier call started it. The estimates are then zero."""
    enqueued_count: int = 0
    pending_count: int = 0
    """The dead letters of the selected keys that replay has yet to try."""
    failing_count: int = 0
    """Those that have failed, or wait behind one that has."""
    is_paused: bool = False
    is_trimmed: bool = False
    """Some records expired before they were read."""

    @property
    def is_complete(self) -> bool:
        has_remainder = self.pending_count or self.failing_count or self.is_trimmed
        return self.phase is RedeliveryPhase.ENDED and not has_remainder
