"""CloudWatch metrics as time series."""

import json
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

_Dimensions = Mapping[str, str]


class Point(NamedTuple):
    time: float
    value: float


class Sample(NamedTuple):
    time: float
    value: float
    published_at: float
    """Lambda timestamps a value with the start of its invocation, but publishes it to alarms at the end."""


class Metrics:
    """As in CloudWatch, a series is identified by its namespace, its name and its exact set of dimensions."""

    def __init__(self) -> None:
        self._series: dict[tuple[str, str], dict[frozenset[tuple[str, str]], list[Sample]]] = defaultdict(dict)

    def put(
        self, namespace: str, name: str, dimensions: _Dimensions, time: float, value: float, published_at: float = 0
    ) -> None:
        samples = self._series[namespace, name].setdefault(frozenset(dimensions.items()), [])
        samples.append(Sample(time, value, published_at))

    def put_function_metric(self, name: str, arn: str, time: float, value: float, published_at: float = 0) -> None:
        """Lambda publishes each value twice: by function name, and by function name and alias."""
        resource = arn.split(":", 6)[6]
        dimensions = {"FunctionName": resource.partition(":")[0]}
        self.put("AWS/Lambda", name, dimensions, time, value, published_at)
        self.put("AWS/Lambda", name, {**dimensions, "Resource": resource}, time, value, published_at)

    def put_embedded(self, line: str) -> None:
        """Record the metrics in `line` if it is in the embedded metric format."""
        if '"_aws"' not in line:
            return
        try:
            event = json.loads(line)
            time = event["_aws"]["Timestamp"] / 1000
            points = [
                (directive["Namespace"], metric["Name"], {name: event[name] for name in names}, time, value)
                for directive in event["_aws"]["CloudWatchMetrics"]
                for names in directive["Dimensions"]
                for metric in directive["Metrics"]
                for values in [event[metric["Name"]]]
                for value in (values if isinstance(values, list) else [values])
            ]
        except (ValueError, KeyError, TypeError):
            return  # CloudWatch also ignores a malformed event.
        for point in points:
            self.put(*point)

    def get_samples(self, namespace: str, name: str, dimensions: _Dimensions) -> list[Sample]:
        """Return the series with exactly `dimensions`, as an alarm reads it, in time order."""
        return sorted(self._series.get((namespace, name), {}).get(frozenset(dimensions.items()), ()))

    def series(self, name: str, **dimensions: str) -> list[Point]:
        """Return the points of every series with `name` and at least `dimensions`, in time order."""
        return sorted(
            Point(sample.time, sample.value)
            for (_, metric_name), by_dimensions in self._series.items()
            if metric_name == name
            for series, samples in by_dimensions.items()
            # A function's values would otherwise count twice.
            if series >= dimensions.items() and ("Resource" in dimensions or "Resource" not in dict(series))
            for sample in samples
        )

    def total(self, name: str, **dimensions: str) -> float:
        return sum(point.value for point in self.series(name, **dimensions))

    def maximum(self, name: str, **dimensions: str) -> float | None:
        return max((point.value for point in self.series(name, **dimensions)), default=None)
