"""Selects the sequences that one run replays: untried ones, due ones, and after a sign of a fix, all others."""

import math
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain, islice, zip_longest

from ...model.errors import CauseKind
from ...store import Coordination, DeadLetterStore, SequenceState

# Each retry uses a token, and each that succeeds returns this many. So retries continue for as long as they succeed.
_TOKENS_PER_SUCCESS = 4
_DUE_TOKENS = 2000
_PROBE_TOKENS = 8
_HANGING_PROBE_TOKENS = 2  # Each uses a slot until its timeout, and the recovery needs the others.
_MAX_QUEUED_HANGS = 64
_MAX_TIMESTAMP = 10**11


@dataclass
class _Source:
    states: Iterator[SequenceState] | None = None
    """None once it is exhausted."""
    token_limit: float = 0
    used_tokens: int = 0
    retry_before: float = 0
    has_skipped: bool = False
    """Whether it has left a sequence for a later run."""


@dataclass
class SequenceSelector:
    """The index is only a hint: the claim decides. Only a scheduled run takes sequences that may hang."""

    _store: DeadLetterStore
    _is_scheduled: bool
    _wait_until: float
    """An untried sequence that becomes due before this time is waited for."""
    hanging: deque[tuple[SequenceState, float]] = field(default_factory=deque)
    """Selected sequences that have hung in replay, or probes of an outage that hangs, each with its `retry_before`."""
    has_upcoming: bool = False
    waits_for_leases: bool = False
    """Set if this run takes over from another, which then releases the sequences that it was draining."""

    def __post_init__(self) -> None:
        self._untried, self._due = _Source(), _Source()
        self._deployed, self._recovered = _Source(token_limit=math.inf), _Source(token_limit=_PROBE_TOKENS)
        self._sources = deque([self._untried, self._due, self._deployed, self._recovered])
        self._selected: set[int] = set()
        self._unclaimed: set[int] = set()
        self._success_count = 0
        self._first_success_at = 0.0
        self._is_hanging_outage = False
        self._now = 0.0

    @property
    def has_finished_deployment(self) -> bool:
        return self._deployed.states is None and not self._deployed.has_skipped and not self.hanging

    @property
    def has_finished_recovery(self) -> bool:
        return not self._recovered.has_skipped and not self.hanging

    def refresh(self, coordination: Coordination, now: float) -> None:
        _, outage, scheduler = coordination
        self._now = now
        # While a relay probes an outage, retries would only add cost. So would first attempts, if they hang.
        is_outage = now < outage.probed_until
        self._is_hanging_outage = is_outage and outage.cause_kind == CauseKind.TIMEOUT
        probe_tokens = _HANGING_PROBE_TOKENS if self._is_hanging_outage else _PROBE_TOKENS
        probe_tokens = probe_tokens if self._is_scheduled else 0
        self._due.token_limit = probe_tokens if is_outage else _DUE_TOKENS
        # Only a scheduled run can replay the keys that hung, so it waits for the recovery.
        self.has_upcoming = self._is_hanging_outage and self._is_scheduled
        self._untried.token_limit = probe_tokens if self._is_hanging_outage else math.inf
        self._untried.states = self._query(int(max(now, self._wait_until)), is_retried=False)
        self._due.states = self._due.states or self._query(int(now), is_retried=True)

        recovered_at = outage.recovered_at if outage.recovered_at > scheduler.recovered_at else 0
        self._retry_early(self._deployed, scheduler.deployed_at)
        self._retry_early(self._recovered, max(recovered_at, self._first_success_at))

    def _retry_early(self, source: _Source, retry_before: float) -> None:
        if retry_before > source.retry_before:
            source.retry_before, source.used_tokens = retry_before, 0
            source.states = self._query(_MAX_TIMESTAMP, is_retried=True)

    def take(self, limit: int) -> tuple[list[SequenceState], float]:
        """Return up to `limit` sequences of one source, and their `retry_before`. The sources alternate."""
        for _ in range(len(self._sources)):
            self._sources.rotate(-1)
            if states := list(islice(self._iter_eligible(source := self._sources[-1]), limit)):
                return states, source.retry_before
        return [], 0

    def record_success(self, state: SequenceState, now: float) -> None:
        """A dead letter that succeeds after it has failed suggests that the others will too."""
        self._selected.discard(_compute_version(state))  # Keeps memory flat.
        if state.retry.attempt_count:
            self._success_count += 1
            self._first_success_at = self._first_success_at or now

    def record_unclaimed(self, state: SequenceState) -> None:
        """Another run may have claimed it first, and release it unchanged. A stale index must not cause a loop."""
        if (version := _compute_version(state)) not in self._unclaimed:
            self._unclaimed.add(version)
            self._selected.discard(version)

    def record_failure(self, started_at: float) -> None:
        for source in self._sources:
            if started_at < source.retry_before:  # That source may have passed the sequence while it was leased.
                source.states = self._query(_MAX_TIMESTAMP, is_retried=True)

    def _iter_eligible(self, source: _Source) -> Iterator[SequenceState]:
        while source.states and source.used_tokens < source.token_limit + _TOKENS_PER_SUCCESS * self._success_count:
            if (state := next(source.states, None)) is None:
                source.states = None
            elif self._try_select(state, source):
                source.used_tokens += 1
                if self._is_hanging_outage or (state.may_hang and state.retry.attempt_count):
                    self.hanging.append((state, source.retry_before))
                else:
                    yield state

    def _try_select(self, state: SequenceState, source: _Source) -> bool:
        if source.retry_before and state.retry.last_attempt_at >= source.retry_before:
            return False
        may_hang = state.may_hang or self._is_hanging_outage
        is_deferred = may_hang and not (self._is_scheduled and len(self.hanging) < _MAX_QUEUED_HANGS)
        if is_deferred or (state.is_leased(self._now) if source.retry_before else state.due_at > self._now):
            source.has_skipped = True
            may_be_released = state.is_claimed and (self.waits_for_leases or state.failed_in_outage)
            is_upcoming = state.due_at < self._wait_until or may_be_released
            self.has_upcoming |= source is self._untried and is_upcoming and not is_deferred
            return False
        # A sequence that replay left as it was, or that the index still shows so, is not selected again.
        version = _compute_version(state)
        is_new = version not in self._selected
        self._selected.add(version)
        return is_new

    def _query(self, until: int, *, is_retried: bool) -> Iterator[SequenceState]:
        """Read the index shards round-robin. A new sequence does not queue behind the untried ones of an import."""
        shards = self._store.query_due(until, is_retried=is_retried, latest_first=not is_retried)
        yield from filter(None, chain.from_iterable(zip_longest(*shards)))


def _compute_version(state: SequenceState) -> int:
    return hash((state.sequence_id, state.etag, state.last_failure.kind, state.retry.attempt_count))
