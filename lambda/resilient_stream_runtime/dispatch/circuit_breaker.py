"""Tracks whether records are failing in a row. It reads results only: from one batch, no error text can tell more."""

import math
import threading

from ..model.errors import Cause

_FAILURE_THRESHOLD = 3
# A failure after this long without one starts a new incident, which may again block for `max_blocking_time`.
_INCIDENT_GAP_SECONDS = 60
# A longer `retry_after_seconds` holds only its own key. One tenant's daily quota must not stop all others for a day.
_MAX_SHARED_RETRY_AFTER_SECONDS = 900


class CircuitBreaker:
    """Opens when three keys in a row fail, also across batches. Any success closes it. Thread-safe."""

    def __init__(self) -> None:
        self.last_cause: Cause | None = None
        """That of the last failure, if nothing has succeeded since."""
        self.failing_since = math.inf
        """The first failure since the last success."""
        self.last_success_at = -math.inf
        self._failed_keys: set[str] = set()
        self.last_failure_at = -math.inf
        self._incident_started_at = math.inf
        self.retry_at = 0.0
        """No key is attempted before this time. It is set if the failures that keep the breaker open ask to wait."""
        self._retry_after_count = 0
        self._lock = threading.Lock()

    @property
    def is_open(self) -> bool:
        return len(self._failed_keys) >= _FAILURE_THRESHOLD

    def get_incident_start(self, now: float) -> float:
        """Return since when failures have been costing time with no retry succeeding, or infinity."""
        is_current = self.is_open or now - self.last_failure_at < _INCIDENT_GAP_SECONDS
        return self._incident_started_at if is_current else math.inf

    def record_success(self, now: float, *, has_failed_before: bool) -> None:
        with self._lock:
            self.last_success_at, self.last_cause, self.failing_since = now, None, math.inf
            self._failed_keys.clear()
            self.retry_at, self._retry_after_count = 0, 0
            if has_failed_before:
                self._incident_started_at = math.inf

    def record_failure(self, key: str, cause: Cause, started_at: float, now: float) -> None:
        """`started_at` is the start of the invocation that failed."""
        with self._lock:
            self._incident_started_at = min(self.get_incident_start(now), started_at)
            self.failing_since = min(self.failing_since, started_at)
            self.last_failure_at, self.last_cause = now, cause
            if not self.is_open:
                self._failed_keys.add(key)
            is_shared = 0 < cause.retry_after_seconds <= _MAX_SHARED_RETRY_AFTER_SECONDS
            self._retry_after_count = self._retry_after_count + 1 if is_shared else 0
            if self.is_open and self._retry_after_count >= _FAILURE_THRESHOLD:
                self.retry_at = max(self.retry_at, now + cause.retry_after_seconds)
