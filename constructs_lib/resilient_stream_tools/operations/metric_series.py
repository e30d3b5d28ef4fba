"""Read recent CloudWatch metrics at a resolution of one minute."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from datetime import UTC, datetime
from typing import TYPE_CHECKING, NamedTuple

from botocore.exceptions import ClientError

from resilient_stream_runtime.clock import Clock
from resilient_stream_runtime.model.chunks import chunk_by_count

from .account import Account

if TYPE_CHECKING:
    from mypy_boto3_cloudwatch.type_defs import MetricDataQueryTypeDef, MetricTypeDef

FUNCTION_METRICS = ("Errors", "Throttles", "Invocations", "IteratorAge")
TREND_MINUTES = 30
_QUERIES_PER_REQUEST = 500
_CONCURRENCY = 5  # CloudWatch allows 180,000 datapoints a second, and a response has up to 15,500.

Series = dict[float, float]  # Values by the timestamp of their minute, oldest first.
Metrics = dict[str, Series]  # By metric name.


class Query(NamedTuple):
    metric: str
    resource: str  # The value of `dimension`.
    dimension: str = "FunctionName"
    namespace: str = "AWS/Lambda"


def read_metrics(
    account: Account, queries: Iterable[Query], now: float, minutes: int = TREND_MINUTES
) -> dict[str, Metrics]:
    """Return the metrics of each resource in `queries`. The statistic is Maximum for IteratorAge, and otherwise Sum."""
    series_by_query: dict[Query, Series] = {query: {} for query in queries}
    paginator = account.cloudwatch.get_paginator("get_metric_data")

    def read_chunk(chunk: list[Query]) -> None:
        queries_by_id = {f"q{index}": query for index, query in enumerate(chunk)}
        pages = paginator.paginate(
            MetricDataQueries=[_build_data_query(query_id, query) for query_id, query in queries_by_id.items()],
            StartTime=datetime.fromtimestamp(now - 60 * minutes, UTC),
            EndTime=datetime.fromtimestamp(now + 60, UTC),
        )
        for result in pages.search("MetricDataResults"):
            if (code := result.get("StatusCode")) in ("InternalError", "Forbidden"):  # It would appear as no traffic.
                raise ClientError({"Error": {"Code": code, "Message": "A metric could not be read."}}, "GetMetricData")
            timestamps = map(datetime.timestamp, result["Timestamps"])
            series_by_query[queries_by_id[result["Id"]]].update(zip(timestamps, result["Values"], strict=True))

    Clock().map_concurrently(read_chunk, list(chunk_by_count(series_by_query, _QUERIES_PER_REQUEST)), _CONCURRENCY)
    metrics: dict[str, Metrics] = defaultdict(dict)
    for query, series in series_by_query.items():
        metrics[query.resource][query.metric] = dict(sorted(series.items()))
    return metrics


def find_last_nonzero(*all_series: Series) -> float:
    """Return the timestamp of the latest minute with a positive value in any of `all_series`, or 0."""
    return max((minute for series in all_series for minute, value in series.items() if value > 0), default=0)


def _build_data_query(query_id: str, query: Query) -> MetricDataQueryTypeDef:
    metric: MetricTypeDef = {
        "Namespace": query.namespace,
        "MetricName": query.metric,
        "Dimensions": [{"Name": query.dimension, "Value": query.resource}],
    }
    statistic = "Maximum" if query.metric == "IteratorAge" else "Sum"
    return {"Id": query_id, "MetricStat": {"Metric": metric, "Period": 60, "Stat": statistic}}
