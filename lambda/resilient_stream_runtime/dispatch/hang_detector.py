"""Decides when an invocation counts as a hang, and how small events must be while hangs recur."""

import math
import threading

_SLOWDOWN_FACTOR = 4
_DURATION_DECAY = 0.9
_ISOLATION_SECONDS = 300
# The records in an event with a hang wait for its timeout. This growth keeps them under one in 200 of all records.
_SUCCESSES_PER_EVENT_SLOT = 200


class HangDetector:
    """After a slow failure it isolates records for a while: events are small, and a hang is detected sooner."""

    def __init__(self, max_blocking_seconds: float) -> None:
        self.expects_hangs = False
        """Set if another process has seen these records hang. No usual duration is then needed."""
        self._max_blocking_seconds = max_blocking_seconds
        self._seconds_per_record: dict[int, float] = {}  # By event size, rounded down to a power of two.
        self._isolated_at = -math.inf
        self._success_count = 0
        self._lock = threading.Lock()

    def estimate_seconds(self, record_count: int) -> float | None:
        """Return the usual duration of an event of `record_count` records, or None if none has succeeded yet."""
        with self._lock:
            if not self._seconds_per_record:
                return None
            size = min(self._seconds_per_record, key=lambda size: abs(size.bit_length() - record_count.bit_length()))
            return self._seconds_per_record[size] * max(size, record_count)

    def compute_threshold(self, record_count: int, now: float) -> float:
        """Return after how many seconds an invocation is a hang. Without a usual duration, none is."""
        usual_seconds = self.estimate_seconds(record_count)
        min_seconds = self._max_blocking_seconds / (10 if self.is_isolating(now) else 1)
        if usual_seconds is None:
            return min_seconds if self.expects_hangs else math.inf
        return max(min_seconds, _SLOWDOWN_FACTOR * usual_seconds)

    def is_slow(self, record_count: int, seconds: float) -> bool:
        usual_seconds = self.estimate_seconds(record_count) or 0
        return seconds > max(self._max_blocking_seconds / 10, _SLOWDOWN_FACTOR * usual_seconds)

    def is_isolating(self, now: float) -> bool:
        return now - self._isolated_at < _ISOLATION_SECONDS

    def compute_isolation_size(self, records_per_slot: float) -> int:
        """Events stay large enough for one concurrent slot to send `records_per_slot` in half the blocking time."""
        round_count = max(1, self._max_blocking_seconds / 2 / (self.estimate_seconds(1) or 1e-3))
        return max(1 + self._success_count // _SUCCESSES_PER_EVENT_SLOT, math.ceil(records_per_slot / round_count))

    def isolate(self, now: float) -> None:
        with self._lock:
            self._isolated_at, self._success_count = now, 0

    def record_success(self, record_count: int, seconds: float) -> None:
        size = 1 << record_count.bit_length() - 1
        with self._lock:
            self._success_count += record_count
            decayed = _DURATION_DECAY * self._seconds_per_record.get(size, 0)
            self._seconds_per_record[size] = max(decayed, seconds / record_count)
