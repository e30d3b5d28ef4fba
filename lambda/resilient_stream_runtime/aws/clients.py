"""Shared boto3 clients. The decorators do not import this module."""

from __future__ import annotations

import socket
import sys
from functools import cache
from typing import TYPE_CHECKING, Any, Literal, TypeVar, cast, overload

import boto3
from botocore.config import Config

if TYPE_CHECKING:
    from mypy_boto3_dynamodb import DynamoDBClient
    from mypy_boto3_dynamodbstreams import DynamoDBStreamsClient
    from mypy_boto3_lambda import LambdaClient
    from mypy_boto3_s3 import S3Client
    from mypy_boto3_sqs import SQSClient
    from mypy_boto3_stepfunctions import SFNClient

ClientT = TypeVar("ClientT")

_KEEP_ALIVE_SECONDS = 60


@overload
def get_client(service: Literal["dynamodb"]) -> DynamoDBClient: ...
@overload
def get_client(service: Literal["dynamodbstreams"], *, attempts: int = ...) -> DynamoDBStreamsClient: ...
@overload
def get_client(service: Literal["lambda"], *, read_timeout: int = ..., attempts: int = ...) -> LambdaClient: ...
@overload
def get_client(service: Literal["s3"]) -> S3Client: ...
@overload
def get_client(service: Literal["sqs"], *, read_timeout: int = ..., attempts: int = ...) -> SQSClient: ...
@overload
def get_client(service: Literal["stepfunctions"]) -> SFNClient: ...
def get_client(service: str, *, read_timeout: int = 5, attempts: int = 4) -> Any:
    """Return the client for `service` and these settings, which is created on first use."""
    return _create_client(service, read_timeout, attempts)


@cache
def _create_client(service: Any, read_timeout: int, attempts: int) -> Any:
    # The defaults, 60 s to connect and 60 s to read, would let one lost packet use up an invocation.
    config = Config(
        connect_timeout=2,
        read_timeout=read_timeout,
        retries={"mode": "standard", "total_max_attempts": attempts},
        max_pool_connections=128,
        parameter_validation=False,
    )
    return enable_keep_alive(boto3.client(service, config=config))


def enable_keep_alive(new_client: ClientT) -> ClientT:
    """A NAT gateway drops a connection that is idle for 350 seconds, and Linux first probes after two hours.

    Lambda's botocore can predate `tcp_keepalive_idle`. Every version passes this list to each new connection.
    """
    if sys.platform == "darwin":
        idle_option = socket.TCP_KEEPALIVE
    else:
        idle_option = socket.TCP_KEEPIDLE
    socket_options = cast(Any, new_client)._endpoint.http_session._socket_options
    socket_options.append((socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1))
    socket_options.append((socket.IPPROTO_TCP, idle_option, _KEEP_ALIVE_SECONDS))
    return new_client


def get_error_code(error: Exception) -> str:
    return str((getattr(error, "response", None) or {}).get("Error", {}).get("Code", ""))
