"""Logs and custom CloudWatch metrics. Both are written to standard output, which needs no route out of the VPC."""

from collections.abc import Iterator
from contextlib import contextmanager

from aws_lambda_powertools import Logger, single_metric
from aws_lambda_powertools.metrics import MetricUnit
from botocore.exceptions import ClientError
from opensearchpy import TransportError

# Never log an item's key or data: a key can be an email address.
logger = Logger(service="search-sync")

STALE_WRITES = "StaleWrites"
INDEX_CREATED = "IndexCreated"  # The stack has an alarm on it.


class RequestFailed(Exception):
    """A server error with its message redacted."""


@contextmanager
def redact_server_errors() -> Iterator[None]:
    """Lambda logs the message of an unhandled exception, and a server's message can quote the request."""
    try:
        yield
    except (ClientError, TransportError) as error:
        if isinstance(error, ClientError):
            code = f"{error.response.get('Error', {}).get('Code')} in {error.operation_name}"
        else:
            code = f"HTTP {error.status_code}"
        raise RequestFailed(f"{type(error).__name__} ({code})").with_traceback(error.__traceback__) from None


def emit_count(metric_name: str, value: int, index_name: str) -> None:
    """A `value` of 0 is not emitted: CloudWatch bills a metric only for the hours in which it receives data."""
    if value:
        with single_metric(name=metric_name, unit=MetricUnit.Count, value=value, namespace="SearchSync") as metric:
            metric.add_dimension(name="Index", value=index_name)
