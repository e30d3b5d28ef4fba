"""Authentication to both servers, and the handling of error responses."""

import json
import socket
import ssl
import subprocess
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace
from urllib.parse import parse_qsl

import boto3
import pytest
from botocore.credentials import Credentials

from resilient_stream_runtime import RetryLater
from search_sync.clients import CacheTokenProvider, create_sinks
from search_sync.product import Entry

SERVERLESS_ARN = "arn:aws:elasticache:eu-west-1:123456789012:serverlesscache:shop"
BASE_SETTINGS = {"INDEX_NAME": "p", "TABLE_ARN": "arn"}


def parse_token(token):
    host, _, query = token.partition("/?")
    return {"host": host, **dict(parse_qsl(query))}


@pytest.mark.parametrize("resource_type", ["serverlesscache", "replicationgroup"])
def test_cache_token_matches_the_botocore_presigner(resource_type):
    session = boto3.Session("AKID", "secret", "session")
    suffix = "&ResourceType=ServerlessCache" if resource_type == "serverlesscache" else ""
    request = {"method": "GET", "url": f"https://shop/?Action=connect&User=app{suffix}", "body": {}, "headers": {}}
    client = session.client("elasticache", "eu-west-1")

    def presign_token():
        url = client._request_signer.generate_presigned_url(request | {"context": {}}, "connect", 900)
        return url.removeprefix("https://")

    before = presign_token()
    user, token = CacheTokenProvider(
        session, SERVERLESS_ARN.replace("serverlesscache", resource_type), "app"
    ).get_credentials()

    assert user == "app"
    assert token in (before, presign_token())  # The timestamp may have advanced by a second.


def test_each_connection_gets_a_token_from_the_current_credentials():
    keys = iter(["FIRST", "SECOND"])
    provider = CacheTokenProvider(
        SimpleNamespace(get_credentials=lambda: Credentials(next(keys), "s")), SERVERLESS_ARN, "app"
    )

    tokens = [parse_token(provider.get_credentials()[1]) for _ in range(2)]

    assert [token["X-Amz-Credential"].split("/")[0] for token in tokens] == ["FIRST", "SECOND"]


@pytest.fixture
def domain():
    """A stub server, for responses that a local OpenSearch cannot produce."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["content-length"]))
            server.authorization = self.headers["authorization"]
            status, body = server.response
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        address = f"127.0.0.1:{server.server_port}"
        server.index, _ = create_sinks(BASE_SETTINGS | {"SEARCH_URL": f"http://{address}", "CACHE_URL": "unused"})
        server.index.generations.prepare_index = list
        yield server
        server.shutdown()


@pytest.mark.parametrize("status", [401, 403, 413, 429, 500, 502, 503])
def test_a_signed_request_that_gets_an_http_error_is_retried_later(domain, status):
    domain.response = status, {"message": "refused"}

    failures = domain.index.write_entries([Entry("p1", 1, "{}")])

    assert isinstance(failures["p1"], RetryLater)
    assert str(status) in str(failures["p1"])
    assert "/us-east-1/es/aws4_request" in domain.authorization


def test_only_the_bulk_items_that_an_overloaded_shard_rejected_are_retried(domain):
    errors = [{"status": status, "error": {"type": "busy"}} for status in (429, 503)]
    domain.response = 200, {"items": [{"index": item} for item in ({"status": 201}, *errors)]}

    failures = domain.index.write_entries([Entry(key, 1, "{}") for key in "abc"])

    assert {key: type(error) for key, error in failures.items()} == {"b": RetryLater, "c": RetryLater}


@pytest.mark.parametrize("cluster", ["true", "false"])
def test_a_trusted_certificate_for_another_host_is_rejected(tmp_path, monkeypatch, cluster):
    pem = tmp_path / "other.pem"
    request = ["req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=other", "-keyout", pem, "-out", pem]
    subprocess.run(["openssl", *request], check=True, capture_output=True)
    monkeypatch.setenv("SSL_CERT_FILE", str(pem))
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(pem)

    with context.wrap_socket(socket.create_server(("127.0.0.1", 0)), server_side=True) as listener:

        def accept_connection():
            with suppress(OSError):
                listener.accept()

        threading.Thread(target=accept_connection, daemon=True).start()
        url = f"valkeys://127.0.0.1:{listener.getsockname()[1]}"
        _, cache = create_sinks(BASE_SETTINGS | {"SEARCH_URL": "unused", "CACHE_URL": url, "CACHE_CLUSTER": cluster})

        assert "IP address mismatch" in str(cache.write_entries([Entry("p1", 1, "{}")])["p1"])
