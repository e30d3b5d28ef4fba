"""Log lines and embedded metrics."""

import json
import sys
from collections.abc import Callable, Mapping

from .clock import Clock
from .model.errors import Cause
from .model.log_fields import build_failure_fields, build_log_fields
from .settings import METRIC_DIMENSION, METRIC_NAMESPACE, Metric


def print_line(line: str) -> None:
    # Not `logging`: Lambda's formatter would wrap the line, and CloudWatch would then extract no metrics from it.
    sys.stdout.write(line + "\n")
    sys.stdout.flush()


class Telemetry:
    def __init__(self, consumer_name: str, clock: Clock, write_line: Callable[[str], object] = print_line) -> None:
        self._consumer_name = consumer_name
        self._clock = clock
        self._write_line = write_line

    def log(self, level: str, message: str, **fields: object) -> None:
        line = build_log_fields(level, message, self._clock.now())
        self._write_line(json.dumps(line | {"consumer": self._consumer_name, **fields}))

    def log_record_failure(self, item_id: str, sequence_number: str | None, outcome: str, cause: Cause) -> None:
        line = build_failure_fields(item_id, sequence_number, outcome, cause, self._clock.now())
        self._write_line(json.dumps(line | {"consumer": self._consumer_name}))

    def log_error(self, operation: str, error: BaseException) -> None:
        """Only for the library's own AWS calls: their `error` names a permission or a resource, and no item data."""
        self.log("ERROR", f"{operation} failed", cause=type(error).__name__, detail=str(error)[:500])

    def emit_metrics(self, values: Mapping[Metric, float]) -> None:
        directive = {
            "Namespace": METRIC_NAMESPACE,
            "Dimensions": [[METRIC_DIMENSION]],
            "Metrics": [
                {"Name": name, "Unit": "Seconds" if name in (Metric.BACKLOG_AGE, Metric.OUTAGE_AGE) else "Count"}
                for name in values
            ],
        }
        metadata = {"Timestamp": int(self._clock.now() * 1000), "CloudWatchMetrics": [directive]}
        self._write_line(json.dumps({"_aws": metadata, METRIC_DIMENSION: self._consumer_name, **values}))

    def emit_counts(self, counts: Mapping[Metric, int]) -> None:
        """Omit zeros: CloudWatch bills a metric only for the hours in which it receives values."""
        if nonzero_counts := {name: count for name, count in counts.items() if count}:
            self.emit_metrics(nonzero_counts)
