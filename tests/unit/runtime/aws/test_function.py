"""The adapter for Lambda's Invoke API."""

import io
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, HTTPServer
from unittest.mock import Mock

import boto3
import pytest
from botocore import exceptions
from botocore.config import Config
from botocore.stub import Stubber

from resilient_stream_runtime.aws import function
from resilient_stream_runtime.aws.clients import get_client
from resilient_stream_runtime.aws.function import InvokeClient, LambdaFunction
from resilient_stream_runtime.ports import (
    AccountConcurrencyExceeded,
    FunctionThrottled,
    InvocationRejected,
    InvokeResponse,
)
from tests.unit.runtime.loopback_servers import HOST, build_url, run_server


@pytest.mark.parametrize(
    ("error", "may_have_run"),
    [
        (exceptions.EndpointConnectionError(endpoint_url=""), False),
        (exceptions.ConnectTimeoutError(endpoint_url=""), False),
        (exceptions.ProxyConnectionError(proxy_url=""), False),
        (exceptions.SSLError(endpoint_url="", error="decryption failed or bad record mac"), True),
        (exceptions.ConnectionClosedError(endpoint_url=""), True),
        (exceptions.ReadTimeoutError(endpoint_url=""), True),
    ],
    ids=lambda value: type(value).__name__,
)
def test_only_a_failure_to_connect_raises_invocation_rejected(error, may_have_run):
    lambda_client = Mock(invoke=Mock(side_effect=error))

    with pytest.raises(type(error) if may_have_run else InvocationRejected):
        InvokeClient(lambda_client, "function").invoke(b"{}")


@pytest.mark.parametrize(
    ("code", "status", "fields", "expected_type"),
    [
        ("TooManyRequestsException", 429, {"Reason": "ConcurrentInvocationLimitExceeded"}, AccountConcurrencyExceeded),
        (
            "TooManyRequestsException",
            429,
            {"Reason": "ReservedFunctionConcurrentInvocationLimitExceeded"},
            FunctionThrottled,
        ),
        ("KMSDisabledException", 502, {}, InvocationRejected),
        ("ServiceException", 500, {}, get_client("lambda").exceptions.ServiceException),
    ],
)
def test_only_a_rejection_by_lambda_raises_invocation_rejected(code, status, fields, expected_type):
    with Stubber(get_client("lambda")) as stub:
        stub.add_client_error("invoke", code, http_status_code=status, modeled_fields=fields)
        with pytest.raises(Exception, match=code) as error:
            InvokeClient(get_client("lambda"), "consumer").invoke(b"{}")
    assert error.type is expected_type


def test_payload_that_is_not_json_becomes_none():
    with Stubber(get_client("lambda")) as stub:
        stub.add_response("invoke", {"Payload": io.BytesIO(b"done")})
        assert InvokeClient(get_client("lambda"), "consumer").invoke(b"{}") == InvokeResponse(None)


def test_event_and_function_error_are_passed_through_unchanged():
    with Stubber(get_client("lambda")) as stub:
        response = {"Payload": io.BytesIO(b'{"errorType": "E"}'), "FunctionError": "Unhandled"}
        stub.add_response("invoke", response, {"FunctionName": "consumer", "Payload": b"[1]"})
        assert InvokeClient(get_client("lambda"), "consumer").invoke(b"[1]") == InvokeResponse({"errorType": "E"}, True)


def test_idle_connection_is_closed_before_the_next_invocation(monkeypatch):
    lambda_client, now = Mock(), [1000]
    lambda_client.invoke.side_effect = exceptions.EndpointConnectionError(endpoint_url="nowhere")
    monkeypatch.setattr("time.time", lambda: now[0])
    function, close_counts = InvokeClient(lambda_client, "consumer"), []
    for idle_seconds in (30, 30, 31):
        now[0] += idle_seconds
        with pytest.raises(InvocationRejected, match="nowhere"):
            function.invoke(b"{}")
        close_counts.append(lambda_client.close.call_count)
    assert close_counts == [0, 0, 1]


def test_sdk_does_not_retry_an_invocation(request):
    requests = []

    def raise_read_timeout(**_):
        requests.append(1)
        raise exceptions.ReadTimeoutError(endpoint_url="")

    function = LambdaFunction("consumer")
    events = get_client("lambda", read_timeout=37, attempts=1).meta.events
    events.register("before-send", raise_read_timeout)
    request.addfinalizer(lambda: events.unregister("before-send", raise_read_timeout))
    with pytest.raises(exceptions.ReadTimeoutError):
        function.invoke(b"{}", 17)
    assert requests == [1]


@pytest.mark.parametrize(("frozen_seconds", "expected_bodies"), [(9, [b'{"Records":[]}']), (11, [])])
def test_a_thread_that_is_frozen_before_it_sends_its_event_does_not_send_it_late(
    monkeypatch, frozen_seconds, expected_bodies
):
    bodies = []

    class RequestHandler(BaseHTTPRequestHandler):
        def do_POST(self):
            if body := self.rfile.read(int(self.headers["Content-Length"])):
                bodies.append(body)
                self.send_response(200)
                self.end_headers()

    def freeze(**_):
        monkeypatch.setattr(function, "time", Mock(time=Mock(return_value=time.time() + frozen_seconds)))

    with run_server(HTTPServer((HOST, 0), RequestHandler)) as port:
        client = boto3.client("lambda", endpoint_url=build_url(port), config=Config(retries={"total_max_attempts": 1}))
        client.meta.events.register("before-send", freeze)
        monkeypatch.setattr(function, "get_client", lambda *_, **__: client)
        with suppress(exceptions.BotoCoreError):
            LambdaFunction("consumer").invoke(b'{"Records":[]}', 60)

    assert bodies == expected_bodies


def test_busy_connections_are_closed_at_the_end_of_each_lifetime(monkeypatch):
    lambda_client, now = Mock(), [0]
    lambda_client.invoke.side_effect = lambda **_: {"Payload": io.BytesIO(b"{}")}
    monkeypatch.setattr(function, "time", Mock(time=lambda: now[0]))
    client, close_times = InvokeClient(lambda_client, "consumer"), []
    lambda_client.close = lambda: close_times.append(now[0])
    for _ in range(35):
        now[0] += 20
        client.invoke(b"{}")
    assert close_times == [320, 640]


def test_a_502_without_an_error_code_is_not_a_rejection():
    error = exceptions.ClientError({"Error": {}, "ResponseMetadata": {"HTTPStatusCode": 502}}, "Invoke")
    with pytest.raises(exceptions.ClientError):
        InvokeClient(Mock(invoke=Mock(side_effect=error)), "consumer").invoke(b"{}")


def test_the_timeout_is_read_from_the_function_configuration():
    with Stubber(get_client("lambda")) as stub:
        stub.add_response("get_function_configuration", {"Timeout": 17}, {"FunctionName": "consumer"})
        assert LambdaFunction("consumer").read_timeout_seconds() == 17
