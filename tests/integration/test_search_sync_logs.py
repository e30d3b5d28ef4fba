"""The reference app's logs have no item's key or data, even when a server's error quotes them."""

from types import SimpleNamespace

import pytest
from botocore.exceptions import ClientError
from opensearchpy import RequestError
from valkey import ValkeyCluster
from valkey.exceptions import NoPermissionError, ResponseError, ValkeyClusterException

from resilient_stream_runtime import RetryLater
from search_sync import clients, deploy
from tests.integration.search_sync_support import call_api, get_error_types, make_product, make_record

pytestmark = pytest.mark.xdist_group("reference_app")

KEY = "alice@example.com"


def make_raiser(error):
    def raise_error(*_arguments, **_options):
        raise error

    return raise_error


@pytest.mark.parametrize("error_type", [NoPermissionError, ResponseError, ValkeyClusterException])
def test_a_cache_error_that_quotes_a_key_is_logged_by_its_type(sinks, table, monkeypatch, caplog, error_type):
    sinks.sync_records(make_record(KEY, make_product()))
    error = error_type(f"no permissions to access the '{sinks.cache.build_key(KEY)}' key")
    for command in ("get", "eval"):
        monkeypatch.setattr(ValkeyCluster, command, make_raiser(error))
    monkeypatch.setattr(deploy, "RETRY_TIMEOUT_SECONDS", 0)
    sinks.clone(name=f"{sinks.name}-new").generations.prepare_index()

    assert get_error_types(sinks.sync_records(make_record(KEY, make_product()))) == {KEY: RetryLater}
    assert call_api("/product", id=KEY)[0] == 404
    # Lambda logs the message of an exception that a handler raises.
    with pytest.raises(RetryLater, match=error_type.__name__) as raised:
        deploy.handler({}, None)

    logged = str([vars(line) for line in caplog.records]) + caplog.text + str(raised.value)
    assert f"Cache: {error_type.__name__}" in [getattr(line, "reason", None) for line in caplog.records]
    assert KEY not in logged


def test_the_sweep_raises_a_search_error_without_its_message(sinks, monkeypatch):
    details = {"error": {"root_cause": [{"reason": f'For input string: "{KEY}"'}]}}
    monkeypatch.setattr(
        sinks.index.client, "search", make_raiser(RequestError(400, "number_format_exception", details))
    )

    with pytest.raises(Exception, match=r"^RequestError \(HTTP 400\)$") as raised:
        sinks.run_sweep()

    assert "_scan_index" in [entry.name for entry in raised.traceback]


def test_the_endpoint_raises_a_table_error_without_its_message(sinks, monkeypatch):
    error = ClientError({"Error": {"Code": "ValidationException", "Message": f"Value '{KEY}' is invalid"}}, "GetItem")
    monkeypatch.setenv("TABLE_NAME", "products")
    monkeypatch.setattr(clients, "get_dynamodb_client", lambda: SimpleNamespace(get_item=make_raiser(error)))

    with pytest.raises(Exception, match=r"^ClientError \(ValidationException in GetItem\)$"):
        call_api("/product", id=KEY)
