"""Classify the progress of a stream mapping from Lambda's metrics."""

from __future__ import annotations

from collections.abc import Mapping
from enum import StrEnum
from itertools import pairwise
from typing import Any, NamedTuple

from ..metric_series import Metrics, Series, find_last_nonzero

_NORMAL_LAG_SECONDS = 60
_CURRENT_SECONDS = 300
# The age of a batch that is being retried has a slope of 1. The margin of 0.2 allows for the metric's resolution.
_BLOCKED_SLOPE, _STEADY_SLOPE = 0.8, 0.05


class Flow(StrEnum):
    """In descending order of severity."""

    BLOCKED = "blocked"
    STOPPED = "stopped"
    FALLING_BEHIND = "falling behind"
    BEHIND = "behind"
    CATCHING_UP = "catching up"
    UNKNOWN = "unknown"
    FLOWING = "flowing"
    IDLE = "idle"

    @property
    def is_unhealthy(self) -> bool:
        return self in (Flow.BLOCKED, Flow.STOPPED, Flow.FALLING_BEHIND, Flow.BEHIND)


class Progress(NamedTuple):
    flow: Flow
    lag_seconds: float | None = None  # The age of the oldest pending record.
    is_throttled: bool = False
    is_failing: bool = False


def classify_progress(mapping: Mapping[str, Any], metrics: Metrics | None, now: float) -> Progress:
    """`mapping` is in the format of Lambda's API. `metrics` are those of its function, or None if unreadable."""
    if mapping["State"] in ("Disabled", "Disabling"):
        return Progress(Flow.STOPPED, now - mapping["LastModified"].timestamp())
    has_problem = mapping.get("LastProcessingResult", "").startswith("PROBLEM")
    if metrics is None:
        return Progress(Flow.BLOCKED if has_problem else Flow.UNKNOWN, is_failing=has_problem)

    ages = {minute: milliseconds / 1000 for minute, milliseconds in metrics["IteratorAge"].items()}
    # A function that runs for minutes reports metrics only once per invocation, and late.
    timeout = max([_CURRENT_SECONDS, *(2.5 * (later - earlier) for earlier, later in pairwise(list(ages)[-2:]))])
    is_throttled = now - find_last_nonzero(metrics["Throttles"]) < _CURRENT_SECONDS
    is_failing = has_problem or now - find_last_nonzero(metrics["Errors"]) < timeout
    if not ages or now - max(ages) > timeout:
        # Lambda reports no age while it cannot invoke the function, or read the stream.
        is_fully_throttled = is_throttled and now - find_last_nonzero(metrics["Invocations"]) > _CURRENT_SECONDS
        if not (has_problem or is_fully_throttled):
            return Progress(Flow.IDLE)
        return Progress(Flow.BLOCKED, ages[max(ages)] + now - max(ages) if ages else None, is_throttled, is_failing)

    flow, lag = _classify_trend(ages, mapping.get("MaximumBatchingWindowInSeconds", 0), is_failing or is_throttled)
    return Progress(flow, lag + (max(0, now - max(ages) - 60) if flow is Flow.BLOCKED else 0), is_throttled, is_failing)


def _classify_trend(ages: Series, batching_window: float, has_failures: bool) -> tuple[Flow, float]:
    *earlier, (last_minute, lag) = ages.items()
    if lag <= _NORMAL_LAG_SECONDS + batching_window:
        return Flow.FLOWING, lag
    if not earlier:
        return Flow.BLOCKED if has_failures else Flow.BEHIND, lag
    # The newest minute is incomplete, so its maximum may be too low. The preceding interval is unaffected.
    slopes = [_compute_slope(*pair) for pair in pairwise(list(ages.items())[-3:])]
    if slopes[-1] >= 0 and max(slopes) >= _BLOCKED_SLOPE:
        return Flow.BLOCKED, lag
    slope = _compute_slope(earlier[-5:][0], (last_minute, lag))
    if slope < -_STEADY_SLOPE or slopes[-1] < -_BLOCKED_SLOPE:
        return Flow.CATCHING_UP, lag
    return Flow.FALLING_BEHIND if slope > _STEADY_SLOPE else Flow.BEHIND, lag


def _compute_slope(earlier: tuple[float, float], later: tuple[float, float]) -> float:
    return (later[1] - earlier[1]) / (later[0] - earlier[0])
