"""The outage that a relay has reported, as it concerns an operator."""

from __future__ import annotations

from typing import NamedTuple

from resilient_stream_runtime.model.errors import CauseKind
from resilient_stream_runtime.store import Backlog, CauseGroup, Outage

# Fewer failures than this are too few to suggest an outage rather than a run of bad records.
_MIN_CONCLUSIVE_COUNT = 100


class OutageReport(NamedTuple):
    """Every record has failed since `started_at`, in seconds since the epoch."""

    started_at: float
    cause_type: str
    cause_kind: str
    parked_count: int  # Approximate. It omits the records that were parked before the circuit breaker opened.
    is_at_parking_limit: bool  # Further records wait in the stream.
    is_ambiguous: bool  # Few records have failed, or no more arrive, so they may all be bad while the sink is up.
    group: CauseGroup | None  # The largest group of its dead letters, and if possible one with the handler's error.


def summarize_outage(outage: Outage, backlog: Backlog, now: float, *, is_stalled: bool) -> OutageReport | None:
    """Return None if there is none. Only a success ends `outage`, so it can outlast all its dead letters."""
    groups = [group for group in backlog.groups if group.is_unverified]
    is_exact_count = backlog.is_complete and backlog.counted_at == now
    # The metrics behind `is_stalled` arrive minutes after the relay's own report.
    is_stalled |= now < outage.probed_until and (not outage.parked_count or outage.is_at_parking_limit)
    if not outage or (is_exact_count and not groups and not is_stalled):
        return None
    is_quiet = outage.parked_count < _MIN_CONCLUSIVE_COUNT or now >= outage.probed_until
    return OutageReport(
        outage.started_at,
        outage.cause_type,
        outage.cause_kind,
        outage.parked_count,
        is_at_parking_limit=outage.is_at_parking_limit,
        is_ambiguous=is_quiet and not is_stalled,
        group=max(groups, key=lambda group: (group.kind != CauseKind.UNTRIED, group.item_count), default=None),
    )
