"""Enforces `max_records_per_second` over all relays and replay runs, which reserve consecutive time slots."""

from dataclasses import dataclass

from ..clock import Clock
from ..store import DeadLetterStore
from ..telemetry import Telemetry

# A sink can receive one event's records at once. With these, any second has fewer records than the limit.
_EVENTS_PER_SECOND = 16
_UTILIZATION = 0.93
# A slot that is used later than this, as after a backoff, would add its records to those of other slots.
_MAX_LATENESS_SECONDS = 0.03
_RETRY_AFTER_ERROR_SECONDS = 1


@dataclass
class RateLimiter:
    """For one batch, which has at most one reservation at a time."""

    _records_per_second: float
    _store: DeadLetterStore
    _clock: Clock
    _telemetry: Telemetry
    ready_at: float = 0
    """When `acquire` can next succeed."""
    _reserved_count: int = 0
    _expires_at: float = 0
    _expired_count: int = 0
    """Since the last grant. Each lengthens the next slot, so that a caller that is always late can use one."""

    def acquire(self, record_count: int) -> int:
        """Return how many of `record_count` records may be sent now. After zero, call again at `ready_at`."""
        if self._clock.now() < self.ready_at:
            return 0
        if not self._has_reservation:
            self._reserve(min(record_count, max(1, int(self._records_per_second / _EVENTS_PER_SECOND))))
            return 0  # During that request the gate may have closed, or the caller's deadline passed.
        granted_count = min(record_count, self._reserved_count)
        self._reserved_count -= granted_count
        self._expired_count = 0
        return granted_count

    @property
    def _has_reservation(self) -> bool:
        return self._reserved_count > 0 and self._clock.now() <= self._expires_at

    def _reserve(self, record_count: int) -> None:
        expired_count = self._expired_count + (self._reserved_count > 0)
        lateness_seconds = _MAX_LATENESS_SECONDS * 2**expired_count
        slot_seconds = record_count / (self._records_per_second * _UTILIZATION)
        slot_seconds += lateness_seconds - _MAX_LATENESS_SECONDS
        try:
            self.ready_at = self._store.coordination.reserve_time_slot(self._clock.now(), slot_seconds)
        except Exception as error:  # The caller may have invocations running, so it must continue.
            self._telemetry.log_error("reserving a share of max_records_per_second", error)
            self.ready_at = self._clock.now() + _RETRY_AFTER_ERROR_SECONDS
        else:
            self._reserved_count, self._expired_count = record_count, expired_count
            self._expires_at = max(self.ready_at, self._clock.now()) + lateness_seconds
