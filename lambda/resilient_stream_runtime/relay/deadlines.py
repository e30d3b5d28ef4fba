"""The deadlines of one invocation of the relay."""

from collections.abc import Sequence
from typing import NamedTuple

from ..dispatch.invoker import compute_invoke_deadline
from ..model.record import StreamRecord

_PARKING_SECONDS = 20
_RESPONSE_SECONDS = 10
# Lambda reports IteratorAge only when an invocation ends, so one invocation waits no longer than this.
MAX_WAIT_SECONDS = 240
_MIN_DELIVERY_SECONDS = 10


class Deadlines(NamedTuple):
    """Epoch seconds, except for `wait_seconds`."""

    invoke: float
    retry: float
    wait: float
    """Until when the batch may wait, if it cannot be parked either."""
    store: float
    relay_timeout: float
    overdue_at: float
    """From this time, Lambda might abandon a redelivered record for its age."""
    wait_seconds: int
    """How long one invocation of the function is awaited."""


def compute_deadlines(
    records: Sequence[StreamRecord], now: float, remaining_seconds: float, *, max_record_age: int, wait_seconds: int
) -> Deadlines:
    relay_timeout = now + remaining_seconds
    oldest, newest = records[0].created_at, records[-1].created_at
    overdue_at = oldest + _compute_safe_age(max_record_age, remaining_seconds)
    # An overdue batch may take as long as it took to write, so that the lag does not grow.
    lag_deadline = max(overdue_at, now + max(newest - oldest, _MIN_DELIVERY_SECONDS))
    return Deadlines(
        invoke=min(compute_invoke_deadline(relay_timeout - _PARKING_SECONDS, wait_seconds), lag_deadline),
        retry=min(now + MAX_WAIT_SECONDS, overdue_at),
        wait=min(now + MAX_WAIT_SECONDS, relay_timeout - _PARKING_SECONDS),
        store=relay_timeout - _RESPONSE_SECONDS,
        relay_timeout=relay_timeout,
        overdue_at=overdue_at,
        wait_seconds=wait_seconds,
    )


def _compute_safe_age(max_record_age: float, relay_seconds: float) -> float:
    """The margin is a tenth of `max_record_age`, or two invocations if that is more, and at most half of it."""
    return max_record_age - min(max_record_age / 2, max(max_record_age / 10, 2 * relay_seconds))
