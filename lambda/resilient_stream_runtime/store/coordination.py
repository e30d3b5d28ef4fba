"""The rows through which relays and replay runs share what they know. None affects order or completeness."""

from dataclasses import dataclass
from typing import NamedTuple

from ..model.errors import Cause
from .backend import StorageBackend
from .documents import PAUSED, read_documents, write_document
from .serialization import OUTAGE, SCHEDULER, deserialize_fields, serialize_fields

_OUTAGE, _SCHEDULER = "recovery", "recalls"
_RATE_LIMIT_KEY = "rate", "limit"
_MICROSECONDS = 10**6

# This bounds the cost of an outage. Further records wait in the stream.
_MAX_PARKED_PER_OUTAGE = 100_000


class Outage(NamedTuple):
    """A period in which a relay's circuit breaker was open, and nothing succeeded. It is falsy once that has ended."""

    started_at: float = 0
    cause_type: str = ""
    cause_kind: str = ""
    parked_count: int = 0
    probed_until: float = 0
    """A relay that still receives records reports again before this time."""
    recovered_at: float = 0
    """When a record last succeeded after failures."""
    retry_at: float = 0
    """The relay's `CircuitBreaker.retry_at`."""

    def __bool__(self) -> bool:
        return self.started_at > 0

    @property
    def is_at_parking_limit(self) -> bool:
        return self.parked_count >= _MAX_PARKED_PER_OUTAGE


class SchedulerState(NamedTuple):
    holder: str = ""
    """The run that selects sequences. There is one at a time, so that replay's limits hold."""
    held_until: float = 0
    deployment: str = ""
    """Changes whenever the function or the consumer's settings do."""
    deployed_at: float = 0
    """Sequences last attempted before this time are retried. Zero once all of them have been."""
    recovered_at: float = 0
    """The last recovery that a run has finished acting on."""
    retry_at: float = 0
    """The `CircuitBreaker.retry_at` of the last run that had one."""


class Coordination(NamedTuple):
    is_paused: bool
    outage: Outage
    scheduler: SchedulerState


@dataclass
class CoordinationRepository:
    _backend: StorageBackend

    def read(self) -> Coordination:
        documents = read_documents(self._backend, PAUSED, _OUTAGE, _SCHEDULER)
        return Coordination(
            PAUSED in documents,
            Outage(**deserialize_fields(documents.get(_OUTAGE, {}), OUTAGE)),
            SchedulerState(**deserialize_fields(documents.get(_SCHEDULER, {}), SCHEDULER)),
        )

    def read_outage(self) -> Outage:
        return Outage(**deserialize_fields(read_documents(self._backend, _OUTAGE).get(_OUTAGE, {}), OUTAGE))

    def extend_outage(self, outage: Outage, cause: Cause, parked_count: int, probed_until: float) -> Outage:
        """The write is unconditional. Concurrent relays can lose a count, which only has to be approximate."""
        outage = outage._replace(
            cause_type=cause.type,
            cause_kind=cause.kind,
            parked_count=outage.parked_count + parked_count,
            probed_until=probed_until,
        )
        write_document(self._backend, _OUTAGE, serialize_fields(outage, OUTAGE))
        return outage

    def record_recovery(self, now: float) -> None:
        write_document(self._backend, _OUTAGE, serialize_fields(Outage(recovered_at=now), OUTAGE))

    def reserve_time_slot(self, now: float, seconds: float) -> float:
        """Return the start of a period of `seconds` that no other caller has."""
        increment = round(seconds * _MICROSECONDS)
        end = self._backend.advance_counter(_RATE_LIMIT_KEY, int(now * _MICROSECONDS), increment)
        return (end - increment) / _MICROSECONDS

    def save_scheduler(self, scheduler: SchedulerState) -> None:
        write_document(self._backend, _SCHEDULER, serialize_fields(scheduler, SCHEDULER))
