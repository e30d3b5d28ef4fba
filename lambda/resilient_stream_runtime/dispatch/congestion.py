"""Adapts the load on the sink: additive increase, multiplicative decrease."""

import math
import threading

_CONGESTION_SECONDS = 30


class CongestionControl:
    """A record that fails and then succeeds shows congestion. For a while, each failure then reduces the load."""

    def __init__(self, max_event_size: int) -> None:
        self.event_size = max_event_size
        self.paused_until = -math.inf
        self._max_event_size = max_event_size
        self._largest_success = 0
        self._concurrency = math.inf
        self._congested_until = -math.inf
        self._bad_record_at = -math.inf
        self._limited_at = -math.inf
        self._lock = threading.Lock()

    def is_congested(self, now: float) -> bool:
        return now < self._congested_until

    def get_concurrency(self, ceiling: int, now: float) -> int:
        return int(min(ceiling, self._concurrency)) if now - self._limited_at < _CONGESTION_SECONDS else ceiling

    def record_congestion(self, now: float) -> None:
        self._congested_until, self._bad_record_at = now + _CONGESTION_SECONDS, -math.inf

    def expects_bad_records(self, now: float) -> bool:
        return now - self._bad_record_at < _CONGESTION_SECONDS

    def record_bad_record(self, now: float) -> None:
        """It explains the failures, and bisection finds the next one sooner than pauses do."""
        if not self.is_congested(now):  # Otherwise it may only have lost the quota to other shards.
            self._bad_record_at = now
        self._congested_until = -math.inf

    def record_success(self, record_count: int, now: float) -> None:
        with self._lock:
            self._concurrency += 1 / self._concurrency
            self._largest_success = max(self._largest_success, record_count)
            if record_count >= self.event_size:
                increase = 1 if self.is_congested(now) else 1 + self.event_size // 8
                self.event_size = min(self._max_event_size, self.event_size + increase)

    def record_timeout(self, record_count: int) -> None:
        """One timeout of an event whose size has succeeded before is no reason to shrink events."""
        with self._lock:
            has_succeeded, self._largest_success = record_count <= self._largest_success, 0
        if not has_succeeded:
            self.shrink_events(record_count)

    def shrink_events(self, failed_record_count: int) -> None:
        with self._lock:
            self.event_size = min(self.event_size, max(1, failed_record_count // 2))

    def limit_concurrency(self, limit: float, now: float) -> None:
        with self._lock:
            self._concurrency, self._limited_at = max(1, limit), now

    def pause(self, until: float) -> None:
        with self._lock:
            self.paused_until = max(self.paused_until, until)
