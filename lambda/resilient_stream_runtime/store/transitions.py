"""The state transitions of one sequence, as pure functions. Each returns the new state and the other rows to write."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from ..clock import Backoff
from ..model.errors import BLOCKED_CAUSE, Cause, CauseKind
from .backend import Write, create_token
from .entries import DeadLetter, EntryType
from .pages import NewPage, Page, build_image_deletes
from .state import (
    OPENING_HOLDER,
    RUNNING_HOLDER,
    AbandonedEntries,
    Lease,
    RetrySchedule,
    SequenceState,
    compute_lease_expiry,
)

Transition = tuple[SequenceState, list[Write]]

_OPENING_SECONDS = 60  # If no entry follows in this time, replay unblocks the key.

# A record that has just failed live would fail again, even in an outage of a few seconds.
_FIRST_RETRY_SECONDS = 5
# The relay reports an outage after parking. Replay must know first whether its calls hang, or it would lease too much.
_OUTAGE_REPORT_SECONDS = 3
# An attempt during which its outage ends is repeated at once. Behind a bad import, outages end all the time.
_MAX_REPEATED_ATTEMPTS = 2
_RETRY_BACKOFF = Backoff(60, 86_400)

_ONLY_ABANDONED = Cause(CauseKind.ABANDONED, "Abandoned", "newer changes may have overtaken a change to this item")


class LeaseResult(NamedTuple):
    """What the holder of a lease reports when it releases a sequence."""

    failure: Cause | None = None
    reconciled_token: str | None = None  # The `park_token` from before the sink was made equal to the table.
    version_floor: int = 0
    running_until: float = 0  # As for `DeadLetter.running_until`.
    failed_in_outage: bool = False
    outage_started_at: float = math.inf
    has_recovered: bool = False  # The outage that explained the sequence ended during this attempt.


class PageRemoval(NamedTuple):
    page: Page
    entry_count: int
    deletes_page: bool
    writes: list[Write]


def must_open_first(state: SequenceState | None, dead_letter: DeadLetter) -> bool:
    """The network can delay a write past a redelivery and later changes. One that only blocks a key is then harmless.

    One that appends is conditional on the revision of the blocked sequence, which the redelivery has changed.
    """
    return dead_letter.entry_type is EntryType.ORDERED and not (state and state.is_active)


def open_sequence(state: SequenceState, now: float) -> Transition:
    return state._replace(lease=Lease(OPENING_HOLDER, now + _OPENING_SECONDS)), []


def append_pages(state: SequenceState, pages: Sequence[NewPage], now: float) -> Transition:
    if state.is_leased_to(OPENING_HOLDER) and pages[0].first.entry_type is EntryType.ORDERED:
        state = state._replace(lease=None)
    state, writes = _update_marker(state, [page for page in pages if page.first.entry_type is EntryType.DIRTY])
    for page in pages:
        if page.first.entry_type is not EntryType.DIRTY:
            # Never skipped as a duplicate: after a redelivery, only the repeated run ends on the newest change.
            writes += page.build_writes(state.ordered.next_offset)
        state = _count_page(state, page, now)
    return state, writes


def _count_page(state: SequenceState, page: NewPage, now: float) -> SequenceState:
    first, ordered, abandoned, retry = page.first, state.ordered, state.abandoned, state.retry
    if _should_replace_cause(state, first, now):
        state = state._replace(cause=first.cause, last_attempt_error=None, failed_in_outage=first.failed_in_outage)
    is_ordered = first.entry_type is EntryType.ORDERED
    if not state.lease and (not state.is_active or (is_ordered and not ordered)):
        retry = retry._replace(
            attempt_count=0,
            next_attempt_at=now + _get_first_delay(first),
            progressed_at=now if state.dead_letter_count else 0,
        )
    if is_ordered:
        if state.dead_letter_count and not ordered:
            state = state._replace(guarded_since=now)
        entry_count = ordered.entry_count + len(page.dead_letters)
        ordered = ordered._replace(entry_count=entry_count, next_offset=ordered.next_offset + 1)
    elif first.entry_type is EntryType.ABANDONED:
        abandoned = abandoned._replace(entry_count=abandoned.entry_count + 1)
    dirty = state.dirty._replace(
        is_set=state.dirty.is_set or first.entry_type is EntryType.DIRTY,
        version_floor=_raise_floor_on_park(state.dirty.version_floor, page.dead_letters[-1]),
    )
    state = state._replace(
        ordered=ordered,
        abandoned=abandoned,
        dirty=dirty,
        retry=_apply_retry_after(retry, first.cause, now),
        park_token=state.park_token if is_ordered else _create_park_token(first),
    )
    return _lease_to_running_invocation(state, first.running_until)


def _apply_retry_after(retry: RetrySchedule, cause: Cause | None, now: float) -> RetrySchedule:
    if cause is None or not cause.retry_after_seconds:
        return retry
    return retry._replace(not_before=max(retry.not_before, now + cause.retry_after_seconds))


def _get_first_delay(dead_letter: DeadLetter) -> float:
    if dead_letter.cause.kind != CauseKind.BLOCKED and not dead_letter.cause.is_unverified:
        return _FIRST_RETRY_SECONDS
    return _OUTAGE_REPORT_SECONDS if dead_letter.failed_in_outage else 0


def update_dirty_item(state: SequenceState, changes: Sequence[NewPage], now: float) -> Transition:
    if not state.dirty:
        return state, []
    return _update_marker(state._replace(retry=state.retry._replace(attempt_count=0, next_attempt_at=now)), changes)


def _update_marker(state: SequenceState, entries: Sequence[NewPage]) -> Transition:
    """Record the item's state from the newest of `entries`. Intake can store older ones late."""
    image_entry = None
    marker, keys = state.dirty, state.keys
    for entry in entries:
        dead_letter = entry.first
        keys = dead_letter.keys  # A new table can have the same id under another attribute name.
        is_newest = int(dead_letter.sequence_number or 0) >= int(marker.sequence_number or 0)
        if dead_letter.sequence_number and (is_newest or dead_letter.version > marker.version_floor):
            marker = marker._replace(sequence_number=dead_letter.sequence_number, item_bytes=dead_letter.item_bytes)
            image_entry = entry if entry.part_writes else image_entry
        marker = marker._replace(version_floor=_raise_floor_on_park(marker.version_floor, dead_letter))
    writes = []
    if image_entry:
        marker = marker._replace(image_name=image_entry.name, image_part_count=len(image_entry.part_writes))
        writes = [*build_image_deletes(state.dirty), *image_entry.part_writes]
    return state._replace(dirty=marker, keys=keys), writes


def acquire_lease(state: SequenceState, lease: Lease, now: float) -> Transition:
    retry = state.retry._replace(
        attempt_count=state.retry.attempt_count + 1,
        next_attempt_at=min(state.retry.next_attempt_at, now),
        last_attempt_at=now,
    )
    return state._replace(lease=lease, retry=retry, running_until=0), []


def release_lease(state: SequenceState, result: LeaseResult, now: float) -> Transition:
    dirty = state.dirty._replace(version_floor=_raise_floor_on_release(state.dirty.version_floor, result))
    retry = _apply_retry_after(state.retry, result.failure, now)
    # An attempt does not count if the event failed as a whole, since another of its records may be the cause.
    if result.failure and result.failure.kind != CauseKind.UNEXPLAINED:
        age_seconds = now - max(state.created_at, retry.progressed_at)
        is_repeated = result.has_recovered and retry.attempt_count <= _MAX_REPEATED_ATTEMPTS
        retry = retry._replace(next_attempt_at=now if is_repeated else now + _RETRY_BACKOFF.compute_delay(age_seconds))
    else:
        retry = retry._replace(attempt_count=max(0, retry.attempt_count - 1), next_attempt_at=now)
    running_until = max(state.running_until, result.running_until)
    state = _record_failure(state._replace(lease=None, dirty=dirty, retry=retry, running_until=0), result)
    state = _lease_to_running_invocation(state, running_until)
    if result.reconciled_token != state.park_token:
        return state, []
    return delete_image(state._replace(dirty=dirty._replace(is_set=False)))


def mark_guarded(state: SequenceState, since: float) -> Transition:
    """For a sequence whose ordered entries from before `since` were abandoned. None of those has been replayed yet."""
    retry = state.retry if state.ordered or state.dirty else state.retry._replace(last_attempt_at=0)
    return state._replace(guarded_since=since, retry=retry), []


def delete_image(state: SequenceState) -> Transition:
    marker = state.dirty._replace(image_name="", image_part_count=0)
    return state._replace(dirty=marker), build_image_deletes(state.dirty)


def remove_entries(
    state: SequenceState, removals: Sequence[PageRemoval], now: float, *, from_front: bool
) -> Transition:
    ordered_removals = [removal for removal in removals if removal.page.offset is not None]
    ordered_count = sum(removal.entry_count for removal in ordered_removals)
    ordered = state.ordered._replace(entry_count=state.ordered.entry_count - ordered_count)
    if ordered_count and from_front:
        last = ordered_removals[-1]
        ordered = ordered._replace(
            first_offset=(last.page.offset or 0) + last.deletes_page if ordered else ordered.next_offset,
            dequeued_count=ordered.dequeued_count + ordered_count,
        )
        if ordered or not state.dirty:
            cause = BLOCKED_CAUSE if ordered else _ONLY_ABANDONED
            state = state._replace(cause=cause, last_attempt_error=None, failed_in_outage=False)
    abandoned_count = state.abandoned.entry_count - (len(removals) - len(ordered_removals))
    abandoned = AbandonedEntries(abandoned_count, state.abandoned.is_rewound and abandoned_count > 0)
    retry = state.retry._replace(attempt_count=1, progressed_at=now, not_before=0)
    writes = [write for removal in removals for write in removal.writes]
    return state._replace(ordered=ordered, abandoned=abandoned, retry=retry), writes


def _record_failure(state: SequenceState, result: LeaseResult) -> SequenceState:
    """An outage does not replace the cause of a record that is known to be bad."""
    if (failure := result.failure) is None:
        return state
    is_known_bad = state.cause.is_record_error and not state.failed_in_outage
    # Another relay than the one that parked it may have seen that the outage had already begun.
    is_older_than_outage = state.cause.kind == CauseKind.POISON or state.created_at < result.outage_started_at
    if is_known_bad and (is_older_than_outage if result.failed_in_outage else not failure.is_record_error):
        return state._replace(last_attempt_error=None if failure.label == state.cause.label else failure)
    return state._replace(cause=failure, last_attempt_error=None, failed_in_outage=result.failed_in_outage)


def _lease_to_running_invocation(state: SequenceState, running_until: float) -> SequenceState:
    """Keep replay, the relay and operators from sending anything that the invocation could still overwrite."""
    if not running_until:
        return state
    expires_at = max(state.lease.expires_at if state.lease else 0, compute_lease_expiry(running_until))
    if state.lease and state.is_claimed:  # Its holder would otherwise be unable to release it.
        lease = state.lease._replace(expires_at=expires_at)
        return state._replace(lease=lease, running_until=max(state.running_until, running_until))
    retry = state.retry._replace(next_attempt_at=max(state.retry.next_attempt_at, expires_at))
    return state._replace(lease=Lease(RUNNING_HOLDER, expires_at), retry=retry)


def _should_replace_cause(state: SequenceState, dead_letter: DeadLetter, now: float) -> bool:
    """The cause of a sequence is that of its first ordered entry, or else the latest that the handler reported."""
    if dead_letter.entry_type is EntryType.ABANDONED or dead_letter.cause.kind == CauseKind.ABANDONED:
        return not state.dead_letter_count
    if dead_letter.cause.kind != CauseKind.BLOCKED:
        return not state.ordered
    is_still_dirty = dead_letter.entry_type is EntryType.DIRTY and state.dirty
    return not (state.ordered or state.may_be_running or state.must_wait(now) or is_still_dirty)


def _create_park_token(_dead_letter: DeadLetter) -> str:
    """It is random, because a redelivery can rewind the sink and then park an identical dead letter."""
    return create_token()


def _raise_floor_on_park(version_floor: int, dead_letter: DeadLetter) -> int:
    """The floor never decreases, because intake can store an old record late."""
    return max(version_floor, dead_letter.version)


def _raise_floor_on_release(version_floor: int, result: LeaseResult) -> int:
    """The next replay must reach the version that was sent, even if its clock is slower."""
    return max(version_floor, result.version_floor)
