"""A sink with the faults of an incident, and the three kinds of handler that write to it."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from resilient_stream_runtime import Change, record_handler
from resilient_stream_runtime.model.protocol import REPLAY_KEY
from resilient_stream_tools.testing import VirtualClock
from resilient_stream_tools.testing.function import Handler

from ..inputs import Event
from .incident import Incident, RateLimit

ApplyChange = Callable[[Change], None]


def create_throwing_handler(apply_change: ApplyChange) -> Handler:
    def handler(event: Event, _context: object) -> None:
        for record in event["Records"]:
            apply_change(Change(record))

    return handler


def create_reporting_handler(apply_change: ApplyChange) -> Handler:
    def handler(event: Event, _context: object) -> dict[str, Any]:
        for record in event["Records"]:
            try:
                apply_change(Change(record))
            except Exception:
                return {"batchItemFailures": [{"itemIdentifier": record["dynamodb"]["SequenceNumber"]}]}
        return {"batchItemFailures": []}

    return handler


HANDLER_FACTORIES: dict[str, Callable[[ApplyChange], Handler]] = {
    "throwing": create_throwing_handler,
    "batchItemFailures": create_reporting_handler,
    "decorated": record_handler,
}


class RateLimiter:
    """Both algorithms allow a burst of one second's quota. A rejected request consumes none."""

    def __init__(self, limit: RateLimit) -> None:
        self._limit = limit
        self._tokens = 0.0
        self._refilled_at = -math.inf

    def try_acquire(self, now: float) -> bool:
        rate, algorithm = self._limit
        refill_time = math.floor(now) if algorithm == "fixed window" else now
        self._tokens = min(rate, self._tokens + (refill_time - self._refilled_at) * rate)
        self._refilled_at = refill_time
        if self._tokens < 1:
            return False
        self._tokens -= 1
        return True


class Invocation(NamedTuple):
    record_count: int
    has_failure: bool


class FaultySink:
    """Identifies a record by its attribute `n`, which is the index of its write in `incident.writes`."""

    def __init__(self, incident: Incident, clock: VirtualClock) -> None:
        self.start_time = clock.now() - incident.writes[0].time
        self.applied_indexes: list[int] = []
        self.first_applied_at: dict[int, float] = {}
        self.invocations: list[Invocation] = []
        """In the order in which they ended."""
        self.failed_replay_indexes: set[int] = set()
        """The records that replay sent, in an invocation that left them unapplied."""
        self._incident = incident
        self._clock = clock
        self._rate_limiter = RateLimiter(incident.rate_limit) if incident.rate_limit else None

    def get_elapsed_seconds(self) -> float:
        return self._clock.now() - self.start_time

    def create_handler(self, handler_kind: str) -> Handler:
        handler = HANDLER_FACTORIES[handler_kind](self._apply_change)

        def handle_and_record(event: Event, context: object) -> Any:
            indexes = [parse_index(record) for record in event["Records"]]
            try:
                self._clock.sleep(self._incident.invocation_seconds)
                return handler(event, context)
            finally:
                unapplied_indexes = [index for index in indexes if index not in self.first_applied_at]
                self.invocations.append(Invocation(len(indexes), bool(unapplied_indexes)))
                if REPLAY_KEY in event:
                    self.failed_replay_indexes.update(unapplied_indexes)

        return handle_and_record

    def _apply_change(self, change: Change) -> None:
        incident, index = self._incident, parse_index(change.raw)
        if not self._try_accept(index):
            self._clock.sleep(incident.failure_seconds)
            raise incident.error.type(incident.error.message)
        self._clock.sleep(incident.record_seconds)
        self.applied_indexes.append(index)
        self.first_applied_at.setdefault(index, self.get_elapsed_seconds())

    def _try_accept(self, index: int) -> bool:
        now, outage = self.get_elapsed_seconds(), self._incident.outage
        if now < self._incident.writes[index].fails_until or (outage and outage.start <= now < outage.end):
            return False
        return self._rate_limiter is None or self._rate_limiter.try_acquire(self._clock.now())


def parse_index(record: Event) -> int:
    return int(record["dynamodb"]["NewImage"]["n"]["N"])
