"""Invokes the handler function through Lambda's API."""

from __future__ import annotations

import io
import json
import threading
import time
from typing import TYPE_CHECKING, Any

from botocore.exceptions import ClientError, ConnectTimeoutError, EndpointConnectionError, ProxyConnectionError

from ..ports import (
    INVOKE_MARGIN_SECONDS,
    AccountConcurrencyExceeded,
    FunctionThrottled,
    InvocationRejected,
    InvokeResponse,
)
from .clients import get_client

if TYPE_CHECKING:
    from mypy_boto3_lambda import LambdaClient

# An idle connection can be reset. A call on it would count as a lost response, which costs a function timeout.
_IDLE_SECONDS = 30
# With several connections, some can be idle while others are not. A NAT gateway drops them after 350 seconds.
_LIFETIME_SECONDS = 300
_SEND_SECONDS = INVOKE_MARGIN_SECONDS // 2
# Their base class, ConnectionError, also covers a TLS error while the response is read.
_CONNECT_ERRORS = (ConnectTimeoutError, EndpointConnectionError, ProxyConnectionError)


class _ExpiringBody(io.BytesIO):
    """Lambda can freeze a detached thread before it has sent its request. Sent later, that would undo newer changes."""

    def __init__(self, content: bytes) -> None:
        super().__init__(content)
        self._expires_at = time.time() + _SEND_SECONDS

    def read(self, size: int | None = -1) -> bytes:
        chunk = super().read(size)
        if chunk and time.time() > self._expires_at:
            raise TimeoutError(f"The event was not sent within {_SEND_SECONDS} seconds.")
        return chunk


class InvokeClient:
    def __init__(self, client: LambdaClient, arn: str) -> None:
        self._client = client
        self._arn = arn
        self._last_used = self._last_closed = time.time()

    def invoke(self, event: bytes | io.BytesIO) -> InvokeResponse:
        now = time.time()
        if now - self._last_used > _IDLE_SECONDS or now - self._last_closed > _LIFETIME_SECONDS:
            self._last_closed = now
            self._client.close()  # It closes only idle connections, and connects again by itself.
        self._last_used = now
        try:
            response = self._client.invoke(FunctionName=self._arn, Payload=event)
        except _CONNECT_ERRORS as error:
            raise InvocationRejected(str(error)) from error
        except ClientError as error:
            if error.response.get("Reason") == "ConcurrentInvocationLimitExceeded":
                raise AccountConcurrencyExceeded(str(error)) from error
            if error.response["Error"].get("Code") == "TooManyRequestsException":
                raise FunctionThrottled(str(error)) from error
            if _is_rejection(error.response):
                raise InvocationRejected(str(error)) from error
            raise
        return InvokeResponse(_parse_payload(response["Payload"].read()), is_function_error="FunctionError" in response)


class LambdaFunction:
    """botocore fixes a client's read timeout when it creates the client, so there is one for each `wait_seconds`."""

    def __init__(self, arn: str) -> None:
        self._arn = arn
        self._clients: dict[int, InvokeClient] = {}
        self._lock = threading.Lock()  # boto3's default session is not thread-safe.

    def invoke(self, event: bytes, wait_seconds: int) -> InvokeResponse:
        body = _ExpiringBody(event)
        with self._lock:
            if wait_seconds not in self._clients:
                # With a retry by the SDK, the first invocation could still be running, and write last.
                client = get_client("lambda", read_timeout=wait_seconds + INVOKE_MARGIN_SECONDS, attempts=1)
                self._clients[wait_seconds] = InvokeClient(client, self._arn)
        return self._clients[wait_seconds].invoke(body)

    def read_timeout_seconds(self) -> int:
        with self._lock:
            return get_client("lambda").get_function_configuration(FunctionName=self._arn)["Timeout"]


def _is_rejection(response: Any) -> bool:
    """Besides the 4xx statuses, Lambda returns 502 with an error code when it cannot start the function."""
    status = response["ResponseMetadata"]["HTTPStatusCode"]
    return bool(status < 500 or (status == 502 and response["Error"].get("Code", "").endswith("Exception")))


def _parse_payload(body: bytes) -> Any:
    """Some runtimes let a function return arbitrary bytes, which report no failure."""
    try:
        return json.loads(body)
    except (ValueError, RecursionError):
        return None
