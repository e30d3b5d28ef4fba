"""The input of a simulation: table writes, the sink's faults and the account. Times are seconds from its start."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

HOUR = 3600


class Write(NamedTuple):
    time: float
    key: str
    """The partition key, which is also the ordering key."""
    fails_until: float = -math.inf
    """The sink rejects this record before that time."""


class RateLimit(NamedTuple):
    records_per_second: int
    algorithm: Literal["token bucket", "fixed window"]


class Outage(NamedTuple):
    start: float
    end: float


class ErrorSpec(NamedTuple):
    type: type[Exception]
    message: str


class Configuration(NamedTuple):
    """What an incident needs in the consumer's template. Every other prop has its default."""

    timeout: int = 60
    has_sort_key: bool = False
    max_record_age: int | None = None


@dataclass(frozen=True, kw_only=True)
class Incident:
    seed: int
    writes: Sequence[Write]
    """In time order. The first is a healthy warm-up write, at a negative time."""
    error: ErrorSpec
    """What the sink raises for a failing record, in an outage and above its rate limit."""
    failure_seconds: float = 0
    """How long the sink takes to raise `error`. Infinity is a hang."""
    outage: Outage | None = None
    rate_limit: RateLimit | None = None
    record_seconds: float = 0.001
    invocation_seconds: float = 0
    """The handler's time for each invocation, before its first record."""
    payload_bytes: int = 100
    shard_count: int = 1
    concurrency_limit: int | None = None
    configuration: Configuration = Configuration()  # noqa: RUF009 (immutable)
    manual_replay_times: Sequence[float] = ()
    fixed_at: float = math.inf
    """To save CPU time, the remaining writes are dropped once a side has recovered under load after this time."""
    max_seconds: float = 2 * HOUR
    """The simulation ends then, or as soon as every record that the sink can accept is applied."""

    def find_healthy_indexes(self) -> list[int]:
        """Return the indexes of the writes whose key has no failing record, except for the warm-up write."""
        failing_keys = {write.key for write in self.writes if write.fails_until > write.time}
        return [index for index, write in enumerate(self.writes) if index and write.key not in failing_keys]
