"""Publishes the metrics that AWS records and the emulator does not: poller metrics and embedded metrics."""

from __future__ import annotations

import time as real_time
from collections.abc import Mapping

from local.emulator import Emulator
from resilient_stream_tools.testing import Metrics


class PublishedMetrics(Metrics):
    """Also publishes each value to the emulator's CloudWatch, for the alarms and `resilient-stream status`."""

    def __init__(self, emulator: Emulator) -> None:
        super().__init__()
        self._cloudwatch = emulator.get_client("cloudwatch")

    def put(
        self,
        namespace: str,
        name: str,
        dimensions: Mapping[str, str],
        time: float,
        value: float,
        published_at: float = 0,
    ) -> None:
        super().put(namespace, name, dimensions, time, value, published_at)
        datum = {
            "MetricName": name,
            "Dimensions": [{"Name": key, "Value": dimensions[key]} for key in dimensions],
            "Timestamp": min(time, real_time.time()),  # The virtual clock can be ahead of real time.
            "Value": value,
        }
        self._cloudwatch.put_metric_data(Namespace=namespace, MetricData=[datum])
