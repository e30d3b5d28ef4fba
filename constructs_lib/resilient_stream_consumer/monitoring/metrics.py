"""The consumer's metrics."""

from collections.abc import Mapping
from typing import TypedDict, Unpack

from aws_cdk import Duration, Fn, Token
from aws_cdk import aws_cloudwatch as cloudwatch
from aws_cdk import aws_lambda as lambda_

from resilient_stream_runtime.settings import METRIC_DIMENSION, METRIC_NAMESPACE, Metric, parse_function_name

from ..resources.user_function import find_function_definition

_LAMBDA_NAMESPACE = "AWS/Lambda"


class MetricOptions(TypedDict, total=False):
    """The options of each `metric` method, as in `Metric.with_`. The default period is 5 minutes."""

    period: Duration
    statistic: str
    label: str
    color: str
    unit: cloudwatch.Unit
    dimensions_map: Mapping[str, str]
    account: str
    region: str
    id: str
    visible: bool


class ConsumerMetrics:
    """The `metric` methods of a consumer. Each uses the dimensions under which its metric is published."""

    def __init__(
        self, name: str, *, function: lambda_.IFunction, relay: lambda_.IFunction | None, mapping_id: str
    ) -> None:
        self._consumer_dimensions = {METRIC_DIMENSION: name}
        self._function_dimensions = _build_function_dimensions(function)
        self._has_relay = relay is not None
        self._target_dimensions = _build_function_dimensions(relay) if relay else self._function_dimensions
        self._mapping_dimensions = {"EventSourceMappingUUID": mapping_id}

    def metric(self, metric_name: str, **options: Unpack[MetricOptions]) -> cloudwatch.Metric:
        """A metric that the relay or replay publishes. Default: the sum."""
        return _build_metric(METRIC_NAMESPACE, str(metric_name), self._consumer_dimensions, "Sum", options)

    def metric_applied(self, **options: Unpack[MetricOptions]) -> cloudwatch.Metric:
        """Changes that the relay delivered and the function applied. Default: the sum."""
        return self.metric(Metric.APPLIED, **options)

    def metric_parked(self, **options: Unpack[MetricOptions]) -> cloudwatch.Metric:
        """Changes that were put in the dead-letter store. Default: the sum."""
        return self.metric(Metric.PARKED, **options)

    def metric_replayed(self, **options: Unpack[MetricOptions]) -> cloudwatch.Metric:
        """Dead letters that were replayed successfully. Default: the sum."""
        return self.metric(Metric.REPLAYED, **options)

    def metric_backlog(self, **options: Unpack[MetricOptions]) -> cloudwatch.Metric:
        """The dead letters in the store. Default: the maximum."""
        return _build_metric(METRIC_NAMESPACE, Metric.BACKLOG, self._consumer_dimensions, "Maximum", options)

    def metric_backlog_age(self, **options: Unpack[MetricOptions]) -> cloudwatch.Metric:
        """The age of the oldest dead letter, in seconds. Default: the maximum."""
        return _build_metric(METRIC_NAMESPACE, Metric.BACKLOG_AGE, self._consumer_dimensions, "Maximum", options)

    def metric_outage_age(self, **options: Unpack[MetricOptions]) -> cloudwatch.Metric:
        """How long every record has been failing, in seconds. No data outside an outage. Default: the maximum."""
        return _build_metric(METRIC_NAMESPACE, Metric.OUTAGE_AGE, self._consumer_dimensions, "Maximum", options)

    def metric_iterator_age(self, **options: Unpack[MetricOptions]) -> cloudwatch.Metric:
        """How far the consumer is behind the stream, in milliseconds. Default: the maximum."""
        return _build_metric(_LAMBDA_NAMESPACE, "IteratorAge", self._target_dimensions, "Maximum", options)

    def metric_destination_delivery_failures(self, **options: Unpack[MetricOptions]) -> cloudwatch.Metric:
        """Batches that Lambda could not write to the failure destination. Default: the sum."""
        return _build_metric(_LAMBDA_NAMESPACE, "DestinationDeliveryFailures", self._target_dimensions, "Sum", options)

    def metric_polled_records(self, **options: Unpack[MetricOptions]) -> cloudwatch.Metric:
        """Records that the mapping read. An empty poll counts as zero, and no poll as no data. Default: the sum."""
        return _build_metric(_LAMBDA_NAMESPACE, "PolledEventCount", self._mapping_dimensions, "Sum", options)

    def metric_failed_records(self, **options: Unpack[MetricOptions]) -> cloudwatch.Metric:
        """Records that the function failed on, counted per attempt, even if it did not throw. Default: the sum."""
        if self._has_relay:
            return self.metric(Metric.FAILED, **options)
        return _build_metric(_LAMBDA_NAMESPACE, "FailedInvokeEventCount", self._mapping_dimensions, "Sum", options)

    def metric_dropped_records(self, **options: Unpack[MetricOptions]) -> cloudwatch.Metric:
        """Records that Lambda abandoned and did not deliver to the failure destination. Default: the sum."""
        return _build_metric(_LAMBDA_NAMESPACE, "DroppedEventCount", self._mapping_dimensions, "Sum", options)

    def metric_function_errors(self, **options: Unpack[MetricOptions]) -> cloudwatch.Metric:
        """Invocations of your function that threw, crashed or timed out. Default: the sum."""
        return _build_metric(_LAMBDA_NAMESPACE, "Errors", self._function_dimensions, "Sum", options)

    def metric_function_throttles(self, **options: Unpack[MetricOptions]) -> cloudwatch.Metric:
        """Invocations of your function that Lambda rejected for lack of concurrency. Default: the sum."""
        return _build_metric(_LAMBDA_NAMESPACE, "Throttles", self._function_dimensions, "Sum", options)

    def _metric_mapping_activity(self, period: Duration) -> cloudwatch.MathExpression:
        """The mapping's polls plus its invocations, which include retries and throttled attempts."""
        invocations = _build_metric(_LAMBDA_NAMESPACE, "InvokedEventCount", self._mapping_dimensions, "SampleCount", {})
        return cloudwatch.MathExpression(
            expression="polls + invocations",
            using_metrics={"polls": self.metric_polled_records(statistic="SampleCount"), "invocations": invocations},
            label="Polls and invocations",
            period=period,
        )

    def _metric_function_duration(self) -> cloudwatch.Metric:
        return _build_metric(_LAMBDA_NAMESPACE, "Duration", self._function_dimensions, "p99", {})


def _build_function_dimensions(function: lambda_.IFunction) -> dict[str, str]:
    """Lambda never publishes a FunctionName with a qualifier, which is what the CDK's metrics of a version use."""
    if definition := find_function_definition(function):
        name = definition.function_name
    elif Token.is_unresolved(function.function_arn):
        name = Fn.select(6, Fn.split(":", function.function_arn))
    else:
        name = parse_function_name(function.function_arn)
    if isinstance(function, lambda_.Alias):
        return {"FunctionName": name, "Resource": f"{name}:{function.alias_name}"}
    return {"FunctionName": name}


def _build_metric(
    namespace: str, name: str, dimensions: Mapping[str, str], statistic: str, options: MetricOptions
) -> cloudwatch.Metric:
    arguments: MetricOptions = {"statistic": statistic, "dimensions_map": dimensions, **options}
    return cloudwatch.Metric(namespace=namespace, metric_name=str(name), **arguments)
