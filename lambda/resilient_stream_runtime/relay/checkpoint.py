"""Decides, after delivery, which records of a batch are parked and which Lambda redelivers."""

from collections.abc import Set
from typing import NamedTuple

from ..dispatch.task import BatchResult, DeliveryResult, DeliveryStatus, StopReason, list_pending
from ..model.errors import BLOCKED_CAUSE, NOT_RECEIVED, Cause, CauseKind

_NOT_REACHED = Cause(CauseKind.UNTRIED, "NotReached", "the relay had no time for this record")
_PAUSED = Cause(CauseKind.UNTRIED, "Paused", "live delivery was paused")


class CheckpointPlan(NamedTuple):
    """Both lists are in stream order, and all of `to_park` precedes `to_redeliver`."""

    to_park: list[tuple[DeliveryResult, Cause]]
    to_redeliver: list[DeliveryResult]


def plan_checkpoint(
    batch: BatchResult, blocked_keys: Set[str], outage: Cause | None, *, park_all: bool, must_advance: bool
) -> CheckpointPlan:
    """Park failed records and their successors, up to the first record that can wait in the stream.

    With `must_advance`, something is parked if the checkpoint would otherwise not move. Lambda counts that as a retry,
    and would eventually abandon the batch.
    """
    pending = list_pending(batch.results)
    must_park_first = must_advance and bool(pending) and pending[0] is batch.results[0]
    to_park = []
    blocked_keys = set(blocked_keys)
    for result in pending:
        # Lambda would redeliver the suspects of a timeout together, and they would time out again.
        has_failed = result.status is DeliveryStatus.FAILED or result.has_timed_out
        if result.task.key in blocked_keys:
            to_park.append((result, BLOCKED_CAUSE))
        elif has_failed or park_all or (must_park_first and not to_park):
            to_park.append((result, _select_cause(result, outage, batch.stop_reason)))
            blocked_keys.add(result.task.key)
        else:
            break
    return CheckpointPlan(to_park, pending[len(to_park) :])


def _select_cause(result: DeliveryResult, outage: Cause | None, stop_reason: StopReason) -> Cause:
    is_own_cause = result.failure_count or result.has_timed_out or result.status is DeliveryStatus.FAILED
    if result.cause and (is_own_cause or outage is None):
        return result.cause
    if stop_reason is StopReason.GATE_CLOSED:
        return _PAUSED
    if outage is None:
        return _NOT_REACHED
    # The message of `outage` may quote another item.
    return Cause(CauseKind.UNTRIED, outage.type, "not tried, because other records were failing", NOT_RECEIVED)
