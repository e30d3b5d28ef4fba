"""Evaluates a template's CloudWatch alarms against recorded metrics."""

import operator
import statistics
from bisect import bisect_left
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from .metrics import Metrics
from .template import TemplateLike, get_resources

_Transitions = list[tuple[float, str]]

_STATISTICS: dict[str, Callable[[Sequence[float]], float]] = {
    "Sum": sum,
    "Maximum": max,
    "Minimum": min,
    "Average": statistics.fmean,
    "SampleCount": len,
}
_COMPARISONS = {
    "GreaterThanThreshold": operator.gt,
    "GreaterThanOrEqualToThreshold": operator.ge,
    "LessThanThreshold": operator.lt,
    "LessThanOrEqualToThreshold": operator.le,
}
# CloudWatch reads extra periods before it treats a datapoint as missing. Its only documented example reads 5 for 3.
_EXTRA_PERIODS = 2


def fired_alarms(
    template: TemplateLike, metrics: Metrics, *, start: float, end: float, only: Collection[str] | None = None
) -> dict[str, float]:
    """Return the time at which each alarm first entered ALARM between `start` and `end`, if it did, by logical id."""
    transitions = alarm_states(template, metrics, start=start, end=end, only=only)
    times = {name: [time for time, state in states if state == "ALARM"] for name, states in transitions.items()}
    return {name: alarm_times[0] for name, alarm_times in times.items() if alarm_times}


def alarm_states(
    template: TemplateLike, metrics: Metrics, *, start: float, end: float, only: Collection[str] | None = None
) -> dict[str, _Transitions]:
    """Return the state transitions of each alarm, or of those in `only`, by logical id. Evaluation runs every minute.

    An alarm that treats missing data as breaching is first evaluated when its evaluation periods have elapsed since
    `start`, so that the time before the run does not trigger it.
    """
    return {
        logical_id: _evaluate_alarm(logical_id, alarm, metrics, start, end)
        for logical_id, alarm in get_resources(template, "AWS::CloudWatch::Alarm").items()
        if only is None or logical_id in only
    }


def _evaluate_alarm(name: str, alarm: Mapping[str, Any], metrics: Metrics, start: float, end: float) -> _Transitions:
    operands = [_MetricStatSeries(metric_stat, metrics) for metric_stat in _parse_operands(name, alarm)]
    period = operands[0].period  # CloudWatch requires one period for all.
    period_count = alarm["EvaluationPeriods"]
    missing_policy = alarm.get("TreatMissingData", "missing")

    def is_breaching(until: float, now: float) -> bool | None:
        # In a sum, CloudWatch counts a missing datapoint as 0 if another term has one.
        values = [value for operand in operands if (value := operand.compute_datapoint(until, now)) is not None]
        return bool(_COMPARISONS[alarm["ComparisonOperator"]](sum(values), alarm["Threshold"])) if values else None

    states = [(start, "INSUFFICIENT_DATA")]
    now = start + (period_count * period if missing_policy == "breaching" else 60)
    while now <= end:
        newest_first = [is_breaching(now - age * period, now) for age in range(period_count + _EXTRA_PERIODS)]
        state = _compute_state(newest_first, period_count, alarm.get("DatapointsToAlarm", period_count), missing_policy)
        if state and state != states[-1][1]:
            states.append((now, state))
        now += 60
    return states


class _MetricStatSeries:
    def __init__(self, metric_stat: Mapping[str, Any], metrics: Metrics) -> None:
        metric = metric_stat["Metric"]
        dimensions = {dimension["Name"]: dimension["Value"] for dimension in metric.get("Dimensions", ())}
        self.period: int = metric_stat["Period"]
        self._statistic = _STATISTICS[metric_stat["Stat"]]
        self._samples = metrics.get_samples(metric["Namespace"], metric["MetricName"], dimensions)
        self._times = [sample.time for sample in self._samples]

    def compute_datapoint(self, until: float, now: float) -> float | None:
        """Return the statistic of the period that ends at `until`, as seen at `now`, or None if it has no data."""
        in_period = self._samples[bisect_left(self._times, until - self.period) : bisect_left(self._times, until)]
        values = [sample.value for sample in in_period if sample.published_at <= now]
        return self._statistic(values) if values else None


def _parse_operands(name: str, alarm: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """Return the `MetricStat` of the alarm's metric, or of each term if it watches a sum such as `m1 + m2`."""
    if "Metrics" in alarm:  # The CDK also writes a single metric this way if it has a label.
        metric_stats = {query["Id"]: query.get("MetricStat", {}) for query in alarm["Metrics"]}
        result = next(query for query in alarm["Metrics"] if query.get("ReturnData", True))
        operands = [metric_stats.get(term.strip(), {}) for term in result.get("Expression", result["Id"]).split("+")]
    else:
        operands = [{"Metric": alarm, "Stat": alarm.get("Statistic"), "Period": alarm.get("Period")}]
    has_known_statistics = all(operand.get("Stat") in _STATISTICS for operand in operands)
    if not has_known_statistics or alarm["ComparisonOperator"] not in _COMPARISONS:
        raise ValueError(
            f"Cannot evaluate the alarm {name}: the model has no percentiles, no anomaly detection, and no metric "
            "math except a sum of metrics. Pass the other alarms as `only`."
        )
    return operands


def _compute_state(
    newest_first: Sequence[bool | None], period_count: int, datapoints_to_alarm: int, missing_policy: str
) -> str | None:
    """Return the new state, or None if it is unchanged. In `newest_first`, True is a breach and None is missing."""
    present = [is_breach for is_breach in newest_first if is_breach is not None][:period_count]
    if sum(present) + (period_count - len(present) if missing_policy == "breaching" else 0) >= datapoints_to_alarm:
        return "ALARM"
    if len(present) == period_count or missing_policy in ("breaching", "notBreaching") or not all(present):
        return "OK"
    if not present:
        return None if missing_policy == "ignore" else "INSUFFICIENT_DATA"
    # Every datapoint is a breach or missing. It alarms once the oldest breach is `datapoints_to_alarm` periods old.
    return "ALARM" if missing_policy == "missing" and any(newest_first[datapoints_to_alarm - 1 :]) else None
