"""What the gate allows one batch to do."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeVar

from ..clock import Backoff, Clock
from ..store import DeadLetterStore, Gate
from .deadlines import Deadlines

T = TypeVar("T")

_POLL_BACKOFF = Backoff(1, 5)


@dataclass
class BatchGate:
    """During a pause the batch waits in the stream, and can be parked. During a redelivery it can only wait."""

    _store: DeadLetterStore
    _clock: Clock
    _deadlines: Deadlines
    _oldest_created_at: int
    _initial: Gate = field(default_factory=Gate)
    """The gate as it was both before and after the blocked keys were read."""
    _reported_id: str = ""

    def read_when_open(self, read_blocked_keys: Callable[[], T]) -> T:
        """Call `read_blocked_keys` once the gate is open, or the batch has waited as long as it may."""
        self._store.gate.expire_last_read()
        while True:
            self._wait_until_open()
            self._initial = self._store.gate.last_read
            result = read_blocked_keys()
            if self._store.gate.read_if_outdated() == self._initial:
                return result

    def is_open(self) -> bool:
        return self.may_park() and not self._store.gate.last_read.paused_at

    def may_park(self) -> bool:
        self._store.gate.read_if_outdated()
        self._report_position()
        return not self.is_redelivering

    @property
    def is_redelivering(self) -> bool:
        """As of the last read. After a redelivery, the blocked keys that this batch has read are obsolete."""
        gate, initial = self._store.gate.last_read, self._initial
        return (
            bool(gate.redelivering_since or initial.redelivering_since) or gate.redelivery_id != initial.redelivery_id
        )

    def _report_position(self) -> None:
        """A redelivery must begin no later than this batch, or it would overtake the batch's records."""
        gate = self._store.gate.last_read
        if gate.redelivering_since and gate.redelivery_id != self._reported_id:
            self._store.redeliveries.report_live_position(gate.redelivery_id, self._oldest_created_at)
            self._reported_id = gate.redelivery_id

    def _wait_until_open(self) -> None:
        gate, deadlines, started_at = self._store.gate.last_read, self._deadlines, self._clock.now()
        while gate.closed_at:
            self._report_position()
            now = self._clock.now()
            # Each return without progress uses one of Lambda's retries, so a batch that cannot be parked waits longest.
            deadline = deadlines.wait if gate.redelivering_since else min(deadlines.retry, deadlines.invoke)
            if now >= deadline:
                return
            self._clock.sleep(min(_POLL_BACKOFF.compute_delay(now - started_at), deadline - now))
            gate = self._store.gate.read()
