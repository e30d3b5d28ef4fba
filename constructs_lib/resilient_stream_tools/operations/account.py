"""The boto3 clients of the caller."""

from __future__ import annotations

import threading
import time
from functools import cached_property
from typing import TYPE_CHECKING, Any

import boto3
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

from resilient_stream_runtime.aws.clients import enable_keep_alive

if TYPE_CHECKING:
    from mypy_boto3_cloudformation import CloudFormationClient
    from mypy_boto3_cloudwatch import CloudWatchClient
    from mypy_boto3_dynamodb import DynamoDBClient
    from mypy_boto3_dynamodbstreams import DynamoDBStreamsClient
    from mypy_boto3_lambda import LambdaClient
    from mypy_boto3_s3 import S3Client
    from mypy_boto3_sqs import SQSClient
    from mypy_boto3_stepfunctions import SFNClient

_MAX_INVOCATION_SECONDS = 1800

MAX_ATTEMPTS_UNDER_THROTTLING = 10  # The SDK backs off for up to 20 seconds between attempts.

# By service, a rate below the account's quota, and the operations that share it. The quotas are 15, 9 and 20 a second.
_RATE_LIMITS = {
    "lambda": (12, ("ListEventSourceMappings", "ListFunctions", "GetFunctionConfiguration", "ListTags")),
    "cloudwatch": (8, ("DescribeAlarms",)),
    "kinesis": (16, ("DescribeStreamSummary",)),
}


class _RateLimiter:
    def __init__(self, requests_per_second: int) -> None:
        self._interval_seconds = 1 / requests_per_second
        self._next_request_at = 0.0
        self._lock = threading.Lock()

    def wait_for_slot(self, **_event: Any) -> None:
        with self._lock:
            time.sleep(max(0, self._next_request_at - time.monotonic()))
            self._next_request_at = time.monotonic() + self._interval_seconds


def _build_client_property(service: str) -> cached_property[Any]:
    return cached_property(lambda account: account._create_client(service))


class Account:
    """Creates each client on first use."""

    cloudformation: cached_property[CloudFormationClient] = _build_client_property("cloudformation")
    cloudwatch: cached_property[CloudWatchClient] = _build_client_property("cloudwatch")
    dynamodb: cached_property[DynamoDBClient] = _build_client_property("dynamodb")
    kinesis: cached_property[Any] = _build_client_property("kinesis")
    lambda_: cached_property[LambdaClient] = _build_client_property("lambda")
    s3: cached_property[S3Client] = _build_client_property("s3")
    sqs: cached_property[SQSClient] = _build_client_property("sqs")
    stepfunctions: cached_property[SFNClient] = _build_client_property("stepfunctions")
    streams: cached_property[DynamoDBStreamsClient] = _build_client_property("dynamodbstreams")

    def __init__(self, session: boto3.Session | None, endpoint_url: str | None, max_attempts: int = 3) -> None:
        self._max_attempts = max_attempts
        self._session = session or boto3.Session()
        self._endpoint_url = endpoint_url
        self._lock = threading.Lock()

    @cached_property
    def invoke_client(self) -> LambdaClient:
        """Never retries a request to the replay function, because the first invocation may still be running."""
        client: LambdaClient = self._create_client("lambda", _MAX_INVOCATION_SECONDS + 20, max_attempts=1)
        return enable_keep_alive(client)

    @cached_property
    def caller_arn(self) -> str:
        """GetCallerIdentity needs no permission, but a private network may have no route to STS."""
        try:
            return str(self._create_client("sts", max_attempts=1).get_caller_identity()["Arn"])
        except BotoCoreError:
            return "unknown, because STS could not be reached"

    def read_concurrency_limit(self) -> int:
        """Return the account's unreserved concurrency, or zero if the caller may not read it."""
        try:
            return self.lambda_.get_account_settings()["AccountLimit"].get("UnreservedConcurrentExecutions", 0)
        except ClientError:
            return 0

    def count_queue_messages(self, queue_url: str) -> int:
        """Return the approximate number of messages at `queue_url`, including those in flight."""
        response = self.sqs.get_queue_attributes(
            QueueUrl=queue_url, AttributeNames=["ApproximateNumberOfMessages", "ApproximateNumberOfMessagesNotVisible"]
        )
        return sum(map(int, response["Attributes"].values()))

    def _create_client(self, service: Any, read_timeout: int = 30, max_attempts: int | None = None) -> Any:
        retries: Any = {"mode": "standard", "total_max_attempts": max_attempts or self._max_attempts}
        config = Config(connect_timeout=10, read_timeout=read_timeout, retries=retries)
        with self._lock:  # A session is not thread-safe.
            client = self._session.client(service, endpoint_url=self._endpoint_url, config=config)
        if service in _RATE_LIMITS:
            requests_per_second, operations = _RATE_LIMITS[service]
            limiter = _RateLimiter(requests_per_second)
            for operation in operations:
                client.meta.events.register(f"before-parameter-build.{service}.{operation}", limiter.wait_for_slot)
        return client
