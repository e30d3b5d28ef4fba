"""The default stack's connection to its cache: cluster mode, TLS, a token and the stack's access string."""

import socket
import struct
import threading
import time
from contextlib import closing, suppress
from types import SimpleNamespace

import pytest

from cdk.managed_sinks import cache_access
from local.sinks import CacheServer
from resilient_stream_runtime import RetryLater
from search_sync.cache import ProductCache
from search_sync.clients import CACHE_TIMEOUT_SECONDS
from search_sync.product import Entry
from tests.integration.search_sync_support import (
    NOW,
    SinksHarness,
    call_api,
    get_error_types,
    make_product,
    make_record,
    search_ids,
)

pytestmark = pytest.mark.xdist_group("reference_app")

CACHE_ARN = "arn:aws:elasticache:us-east-1:000000000000:serverlesscache:shop"


@pytest.fixture(scope="module")
def tls_cache():
    with CacheServer(cluster=True, tls=True) as server:
        yield server


@pytest.fixture
def sinks(search_server, tls_cache, monkeypatch):
    """The server cannot validate an IAM token, so the user accepts any password."""
    monkeypatch.setenv("SSL_CERT_FILE", str(tls_cache.certificate))
    sinks = SinksHarness(search_server, tls_cache, CACHE_ARN=CACHE_ARN, CACHE_USER="app").patch_clients(monkeypatch)
    administrator = tls_cache.create_admin_client()
    administrator.execute_command("ACL", "SETUSER", "app", "reset", "nopass", *cache_access(sinks.name).split())
    administrator.acl_log_reset()
    yield sinks
    administrator.client_unpause()
    sinks.delete_owned_indexes()


def test_the_access_string_allows_every_command_of_the_app(sinks, table, tls_cache):
    table.put_item(Item=make_product(id="missed"))

    assert sinks.sync_records(*(make_record(f"p{number}", make_product()) for number in range(5))) == {}
    assert call_api("/product", id="missed") == (200, make_product(id="missed"))
    assert sinks.run_sweep() == [f"p{number}" for number in range(5)]

    assert len(sinks.read_cache()) == 6
    sinks.cache.evict_products(["p0", "missed"])
    assert len(sinks.read_cache()) == 4
    administrator = tls_cache.create_admin_client()
    assert "app" in {client["user"] for client in administrator.client_list()}
    assert administrator.execute_command("ACL", "LOG") == []


def test_the_access_string_denies_keys_with_another_prefix(sinks):
    with sinks.cache.acquire_client() as client:
        other_cache = ProductCache(lambda: client, "other", "table-hash")

        assert get_error_types(other_cache.write_entries([Entry("p1", NOW, "{}")])) == {"p1": RetryLater}


def test_an_authentication_failure_is_logged_without_the_token_and_reads_use_the_table(sinks, table, tls_cache, caplog):
    table.put_item(Item=make_product(id="p1"))
    tls_cache.create_admin_client().execute_command("ACL", "SETUSER", "app", "resetpass", ">another")

    assert call_api("/product", id="p1") == (200, make_product(id="p1"))

    (line,) = (entry for entry in caplog.records if entry.message == "The cache failed")
    assert "invalid username-password pair" in line.reason
    assert "X-Amz" not in line.reason


def test_a_batch_fails_after_one_timeout_if_the_primary_is_unresponsive(sinks, tls_cache):
    sinks.sync_records(make_record("p1"))
    administrator = tls_cache.create_admin_client()
    administrator.client_pause(int(1000 * 3.5 * CACHE_TIMEOUT_SECONDS), all=False)

    # A client that waited for each command, or retried, would succeed after the pause.
    failures = sinks.cache.write_entries([Entry(f"p{number}", NOW, "{}") for number in range(100)])

    assert len(failures) == 100
    assert "Timeout" in str(failures["p1"])


def test_readers_temporarily_bypass_the_cache_after_a_timeout(sinks, table, tls_cache, monkeypatch):
    table.put_item(Item=make_product(id="p1", price=2))
    sinks.sync_records(make_record("p1", make_product(price=1)))
    tls_cache.create_admin_client().client_pause(int(1000 * 3 * CACHE_TIMEOUT_SECONDS), all=False)

    assert call_api("/product", id="missed")[0] == 404
    assert call_api("/product", id="p1")[1]["price"] == 2

    later = time.time() + 11
    monkeypatch.setattr("search_sync.cache.time", SimpleNamespace(time=lambda: later))
    assert call_api("/product", id="p1")[1]["price"] == 1


class ResettingProxy:
    """Simulates a NAT device that silently drops idle connections, and resets each on its next use."""

    def __init__(self, server):
        self._target = server.host, server.port
        self._listener = socket.create_server((server.host, 0))
        self.port = self._listener.getsockname()[1]
        self._tracked_connections = set()
        self.reset_count = 0
        threading.Thread(target=self._accept_connections, daemon=True).start()

    def drop_connections(self):
        self._tracked_connections.clear()

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept_connections(self):
        with suppress(OSError):
            while True:
                client, upstream = self._listener.accept()[0], socket.create_connection(self._target)
                self._tracked_connections.add(client)
                threading.Thread(target=self._forward_requests, args=(client, upstream), daemon=True).start()
                threading.Thread(target=self._forward_responses, args=(upstream, client), daemon=True).start()

    def _forward_requests(self, client, upstream):
        with client, upstream, suppress(OSError):
            while data := client.recv(65536):
                if client not in self._tracked_connections:
                    self.reset_count += 1
                    client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
                    return
                upstream.sendall(data)

    def _forward_responses(self, upstream, client):
        with suppress(OSError):
            while data := upstream.recv(65536):
                client.sendall(data)


def test_a_search_request_is_retried_after_a_connection_reset(search_server, cache_server, monkeypatch):
    with closing(ResettingProxy(search_server)) as proxy:
        sinks = SinksHarness(search_server, cache_server, SEARCH_URL=f"http://127.0.0.1:{proxy.port}").patch_clients(
            monkeypatch
        )
        sinks.sync_records(make_record("p1", make_product()))
        sinks.refresh_indexes()
        proxy.drop_connections()

        assert (search_ids(q="kettle"), proxy.reset_count) == (["p1"], 1)


@pytest.mark.parametrize("cluster", [False, True])
def test_a_cache_command_is_retried_after_a_connection_reset(search_server, cluster):
    with CacheServer(cluster=cluster) as server, closing(ResettingProxy(server)) as proxy:
        if cluster:
            server.create_admin_client().config_set("cluster-announce-port", proxy.port)
        cache = SinksHarness(search_server, server, CACHE_URL=f"valkey://127.0.0.1:{proxy.port}").cache
        cache.write_entries([Entry("p1", NOW, "{}")])
        proxy.drop_connections()

        assert cache.get_or_load("p1", load=lambda: None) == "{}"
        assert proxy.reset_count >= 1
