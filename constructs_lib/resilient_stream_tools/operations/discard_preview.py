"""Predict which dead letters a discard without `force` would skip as unverified. The replay function decides."""

from __future__ import annotations

from collections.abc import Iterable

from resilient_stream_runtime.model.errors import CauseKind
from resilient_stream_runtime.replay.redelivery.staleness import check_staleness

from ..summary import DeadLetterSummary
from .consumer import Consumer
from .spool import Spool


def exclude_unverified(
    consumer: Consumer, items: Iterable[DeadLetterSummary], *, while_failing: bool
) -> Spool[DeadLetterSummary]:
    """Return the other `items`. `while_failing` replays each one first, so only a current outage prevents it."""
    if while_failing:
        outage = consumer.store.coordination.read_outage()
        return Spool(item for item in items if not outage or item.cause.kind == CauseKind.POISON)
    return Spool(item for item in items if not (item.is_unverified and _can_replay_verify(consumer, item)))


def _can_replay_verify(consumer: Consumer, item: DeadLetterSummary) -> bool:
    """Replay sends neither a notice nor an abandoned change that may have been overtaken."""
    if item.letters > item.kept:
        return item.cause.kind != CauseKind.BLOCKED
    staleness = check_staleness(consumer.store, consumer.table, item.sequence_id) if item.keys else None
    return bool(staleness and staleness.is_current)
