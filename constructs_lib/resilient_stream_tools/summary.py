"""The public view of one sequence in the dead-letter store."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from resilient_stream_runtime.model.errors import Cause
from resilient_stream_runtime.model.values import Image
from resilient_stream_runtime.store import SequenceState, is_collection_id


class DeadLetterSummary(NamedTuple):
    """The dead letters of one item, collection or notice. Timestamps are in seconds since the epoch."""

    sequence_id: str
    etag: str  # Changes with the failing dead letter, so that `discard` drops only the one that was inspected.
    item_id: str  # For a collection, the value of its partition key.
    keys: Image  # For a collection, only the partition key. Empty for a notice.
    is_collection: bool
    letters: int  # `held` plus `kept`, plus 1 if the item is marked dirty.
    held: int  # The number of ordered entries.
    kept: int  # The number of abandoned entries.
    cause: Cause
    setback: Cause | None  # The error of the last attempt, if that failed before it could reproduce `cause`.
    is_unverified: bool  # The record may be healthy: it was not tried alone, or an outage explains its failure.
    since: float  # When the sequence was created.
    attempts: int
    next_attempt: float | None  # None if automatic replay skips the sequence.
    is_leased: bool
    running_until: float | None  # The expiry of the lease for an invocation that was left running, if there is one.
    selected_item_ids: Sequence[str]  # Restricts `discard` to these items of a collection, unless it is empty.


def summarize_sequence(state: SequenceState, selected_item_ids: Sequence[str] = ()) -> DeadLetterSummary:
    return DeadLetterSummary(
        sequence_id=state.sequence_id,
        etag=state.etag,
        item_id=state.item_id,
        keys=state.keys,
        is_collection=is_collection_id(state.sequence_id),
        letters=state.dead_letter_count,
        held=state.ordered.entry_count,
        kept=state.abandoned.entry_count,
        cause=state.cause,
        setback=state.last_attempt_error,
        is_unverified=state.is_unverified,
        since=state.created_at,
        attempts=state.retry.attempt_count,
        next_attempt=state.due_at if state.is_active else None,
        is_leased=state.lease is not None,
        running_until=get_running_until(state),
        selected_item_ids=selected_item_ids,
    )


def get_running_until(state: SequenceState) -> float | None:
    return state.lease.expires_at if state.lease and state.may_be_running else None
