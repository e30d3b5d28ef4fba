"""Read what the dead-letter store records about a consumer's health. Unlike the metrics, it is current."""

from __future__ import annotations

from typing import NamedTuple

from resilient_stream_runtime.store import MAX_LIVE_COUNT, Backlog, DeadLetterStore, Outage

from ..terminal_text import format_count, format_duration, format_timestamp

_SAMPLE_LIMIT = 100


class LivePause(NamedTuple):
    paused_at: float
    paused_by: str

    def format_summary(self, now: float) -> str:
        since = f"{format_timestamp(self.paused_at)} ({format_duration(now - self.paused_at)} ago)"
        return f"since {since}, by {self.paused_by or 'an unknown caller'}"


class RedeliveryProgress(NamedTuple):
    since: float  # The start of the stream's range.
    started_at: float
    started_by: str
    enqueued_count: int
    expected_count: int  # Zero if unknown.
    blocks_live_delivery: bool

    def format_summary(self, now: float) -> str:
        records = format_count(self.expected_count or self.enqueued_count, "record")
        progress = f"{self.enqueued_count:,} of about {records}" if self.expected_count else records
        start = f"started {format_duration(now - self.started_at)} ago by {self.started_by or 'an unknown caller'}"
        return f"from {format_timestamp(self.since)}: {progress} enqueued, {start}"


class StoreState(NamedTuple):
    is_paused: bool
    live_pause: LivePause | None
    redelivery: RedeliveryProgress | None
    outage: Outage
    backlog: Backlog


def read_store_state(store: DeadLetterStore, now: float, *, should_read_gate: bool = True) -> StoreState:
    """A live pause also pauses replay, so without `should_read_gate` only a paused consumer's gate is read."""
    is_paused, saved, is_outdated = store.backlog.read_status()
    gate = store.gate.read() if is_paused or should_read_gate else None
    return StoreState(
        is_paused,
        LivePause(gate.paused_at, gate.paused_by) if gate and gate.paused_at else None,
        _read_redelivery(store),
        store.coordination.read_outage(),
        _count_backlog(store, None if is_outdated else saved, now),
    )


def _read_redelivery(store: DeadLetterStore) -> RedeliveryProgress | None:
    job = store.redeliveries.load()
    if job is None or job.scan.is_done:
        return None
    return RedeliveryProgress(
        job.scan.since, job.started_at, job.caller, job.scan.selected_count, job.expected_count, job.is_ordered
    )


def _count_backlog(store: DeadLetterStore, saved: Backlog | None, now: float) -> Backlog:
    """Report a large backlog from the count that the schedule `saved`, unless a sample shows that it has drained."""
    limit = _SAMPLE_LIMIT if saved and saved.item_count > MAX_LIVE_COUNT else MAX_LIVE_COUNT
    backlog = store.backlog.count(now, lambda item_count: item_count < limit)
    return saved if not backlog.is_complete and saved and saved.item_count > backlog.item_count else backlog
