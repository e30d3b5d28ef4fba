"""Estimate the cost of a redelivery, and check that Lambda would abandon no live record during it."""

import math
from typing import NamedTuple

from resilient_stream_runtime.relay.deadlines import MAX_WAIT_SECONDS
from resilient_stream_runtime.store import StreamScan

from ..terminal_text import format_duration

LAG_WINDOW_MINUTES = 10

_READ_RECORDS_PER_SECOND = 500
_PARKING_AGE_RATIO = 0.9  # During a pause, the relay parks the records that reach this part of `max_record_age`.

# List prices in us-east-1. The replay function has 1 GB.
_USD_PER_READ_UNIT = 0.125e-6
_USD_PER_WRITE_UNIT = 0.625e-6
_USD_PER_REPLAY_SECOND = 0.0000133334


class _Usage(NamedTuple):
    """As the test kit meters a record that is the only one of its key. A key's further records share rows."""

    read_units: float
    write_units: float
    write_units_per_kilobyte: float
    replay_seconds: float


_ORDERED_USAGE = _Usage(read_units=8, write_units=15, write_units_per_kilobyte=3, replay_seconds=0.006)
_DIRTY_USAGE = _Usage(read_units=6, write_units=10, write_units_per_kilobyte=0, replay_seconds=0.003)


class MappingBudget(NamedTuple):
    """What Lambda allows before it abandons a batch. None is no limit."""

    retry_attempts: int | None
    max_record_age: float | None
    lag_seconds: float


def estimate_cost(scan: StreamScan, *, is_ordered: bool) -> float:
    """Return USD for the store and the replay function. The handler's own duration is unknown."""
    usage = _ORDERED_USAGE if is_ordered else _DIRTY_USAGE
    count, kilobytes = scan.selected_count, scan.selected_bytes / 1024
    return (
        count * usage.read_units * _USD_PER_READ_UNIT
        + (count * usage.write_units + kilobytes * usage.write_units_per_kilobyte) * _USD_PER_WRITE_UNIT
        + count * usage.replay_seconds * _USD_PER_REPLAY_SECOND
    )


def estimate_blocking_seconds(scan: StreamScan, wait_seconds: float, preview_seconds: float) -> float:
    """With many idle shards, `preview_seconds` is longer than the number of records suggests."""
    return math.ceil(wait_seconds + max(scan.scanned_count / _READ_RECORDS_PER_SECOND, preview_seconds))


def find_budget_violation(budget: MappingBudget, blocking_seconds: float, paused_seconds: float) -> str | None:
    """Return the cause and the fix, if Lambda could abandon live records while they wait for `blocking_seconds`."""
    situation = f"Live delivery would wait for about {format_duration(blocking_seconds)}"
    required_attempts = math.ceil(blocking_seconds / MAX_WAIT_SECONDS)
    if budget.retry_attempts is not None and required_attempts > budget.retry_attempts:
        return (
            f"{situation}, and uses one retry every {MAX_WAIT_SECONDS // 60} minutes. Lambda would abandon records, "
            f"because retry_attempts is {budget.retry_attempts}. Deploy retry_attempts={required_attempts} or more"
            f"{', or choose a later time' if budget.retry_attempts else ''}."
        )
    max_age = budget.max_record_age or math.inf
    # IteratorAge is published minutes late while the relay waits.
    lag_seconds = max(budget.lag_seconds, min(paused_seconds, _PARKING_AGE_RATIO * max_age))
    if lag_seconds + blocking_seconds >= max_age:
        return (
            f"{situation}, and is up to {format_duration(lag_seconds)} behind. Lambda could abandon records, because "
            f"max_record_age is {format_duration(max_age)}. Choose a later time, let the consumer catch up first, or "
            "deploy a higher max_record_age."
        )
    return None
