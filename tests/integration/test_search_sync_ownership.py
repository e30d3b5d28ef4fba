"""The reference app on shared servers, and across index rebuilds."""

import fnmatch
import json
import socket
import time
from types import SimpleNamespace

import pytest
from valkey import ValkeyCluster

from cdk.function import SEARCH_REQUESTS
from cdk.managed_sinks import list_adoptable_indexes
from resilient_stream_runtime import RetryLater
from search_sync import deploy, index
from search_sync.generations import NOT_DELETED, IndexNameConflict
from search_sync.product import Entry
from search_sync.sweep import TooManyDeletes
from tests.integration.search_sync_support import (
    NOW,
    SinksHarness,
    call_api,
    get_error_types,
    make_product,
    make_record,
    override_field_types,
    search_ids,
    sum_metric,
)

pytestmark = pytest.mark.xdist_group("reference_app")

FOREIGN_DOCUMENTS = {
    f"doc-{number}": {"id": f"doc-{number}", "name": "Kettle of another team"} for number in range(200)
}


@pytest.fixture
def run_deploy(monkeypatch):
    """Runs the deploy handler with `sinks`, and returns whether it started a resync."""

    def run_handler(sinks):
        started = []
        sinks.patch_clients(monkeypatch)
        monkeypatch.setenv("RESYNC_ARN", "arn")
        monkeypatch.setattr(deploy, "request_resync", started.append)
        deploy.handler({}, None)
        return bool(started)

    return run_handler


def run_post_resync_sweep(sinks, *, started=None):
    return sinks.run_sweep({"resync_started": int(1000 * (started or time.time()))})


def create_index(sinks, index_name, documents, **aliases):
    sinks.indices.create(index=index_name, body={"aliases": aliases})
    lines = []
    for key, document in documents.items():
        lines += [{"index": {"_id": key, "version": 10, "version_type": "external"}}, document]
    sinks.search.bulk(index=index_name, body=lines, refresh=True)


def read_sources(sinks, index_name):
    sinks.indices.refresh(index=index_name)
    hits = sinks.search.search(index=index_name, body={"size": 1000})["hits"]["hits"]
    return {hit["_id"]: hit["_source"] for hit in hits}


@pytest.mark.parametrize("adopt_pattern", ["", "*"])
@pytest.mark.parametrize("behind_alias", [False, True])
def test_a_foreign_index_with_the_same_name_is_never_modified(sinks, table, run_deploy, behind_alias, adopt_pattern):
    foreign_index = f"{sinks.name}-v1" if behind_alias else sinks.name
    create_index(sinks, foreign_index, FOREIGN_DOCUMENTS, **({sinks.name: {}} if behind_alias else {}))
    before = sinks.indices.get(index=foreign_index)
    app = sinks.clone(ADOPT_INDEX=adopt_pattern)

    with pytest.raises(IndexNameConflict, match=f"resolves to the index {foreign_index}.* another index_name.$"):
        run_deploy(app)
    failures = app.sync_records(make_record("doc-1", make_product()), make_record("doc-2"))
    assert get_error_types(failures) == {"doc-1": RetryLater, "doc-2": RetryLater}
    with pytest.raises(IndexNameConflict):
        app.run_sweep({"force": True})

    assert app.resync_requests == app.list_owned_indexes() == []
    assert call_api("/search", q="kettle")[0] == 503
    assert (read_sources(sinks, foreign_index), sinks.indices.get(index=foreign_index)) == (FOREIGN_DOCUMENTS, before)


def test_a_warm_function_does_not_write_to_a_foreign_index_that_acquires_the_alias(sinks):
    sinks.sync_records(make_record("p1", make_product()))
    sinks.delete_owned_indexes()
    create_index(sinks, f"{sinks.name}-foreign", FOREIGN_DOCUMENTS, **{sinks.name: {}})

    assert get_error_types(sinks.sync_records(make_record("doc-1"))) == {"doc-1": RetryLater}
    assert read_sources(sinks, sinks.name) == FOREIGN_DOCUMENTS


def test_a_foreign_index_added_to_the_alias_is_neither_searched_nor_swept(sinks, table):
    table.put_item(Item=make_product(id="p1"))
    sinks.sync_records(make_record("p1", make_product()))
    create_index(sinks, f"{sinks.name}-foreign", FOREIGN_DOCUMENTS, **{sinks.name: {}})

    assert sinks.run_sweep() == []
    assert search_ids(q="kettle") == ["p1"]


def test_another_tables_app_cannot_reuse_the_index_name_or_the_cache_keys(sinks, run_deploy):
    sinks.sync_records(make_record("p1", make_product(price=1)))
    other_app = SinksHarness(*sinks.servers, sinks.name)

    with pytest.raises(IndexNameConflict, match=f"adopt_index={sinks.generations.current_index}"):
        run_deploy(other_app)
    other_app.sync_records(make_record("p1", make_product(price=2), timestamp=NOW + 1))

    assert sinks.read_prices() == {"p1": 1}


def test_foreign_cache_keys_with_the_same_prefix_are_not_served_changed_or_swept(sinks, table):
    foreign_values = {
        f"{sinks.name}:p1": "9999999999" + json.dumps(make_product(id="p1", price=666)),
        f"{sinks.name}:other": "x",
    }
    with sinks.cache.acquire_client() as client:
        for key, value in foreign_values.items():
            client.set(key, value)

    assert call_api("/product", id="p1")[0] == 404
    table.put_item(Item=make_product(id="p1"))
    sinks.sync_records(make_record("p1", make_product(), timestamp=time.time()))
    assert call_api("/product", id="p1") == (200, make_product(id="p1"))
    assert sinks.run_sweep() == []

    with sinks.cache.acquire_client() as client:
        assert {key: client.get(key) for key in foreign_values} == foreign_values


@pytest.mark.parametrize("deleted_alias", ["index_name", "search_alias", "write_alias", "all"])
def test_a_deleted_alias_is_restored(sinks, capsys, monkeypatch, deleted_alias):
    monkeypatch.setattr(index, "PREPARE_INTERVAL_SECONDS", 0)
    sinks.sync_records(make_record("p1", make_product()))
    sinks.refresh_indexes()
    aliases = sinks.indices.get_alias(index=sinks.generations.current_index)
    sinks.indices.delete_alias(
        index=sinks.generations.current_index, name=getattr(sinks.generations, deleted_alias, "*")
    )
    capsys.readouterr()

    assert search_ids(q="kettle") == ["p1"]
    assert sinks.sync_records(make_record("p2", make_product())) == {}

    assert sinks.indices.get_alias(index=sinks.generations.current_index) == aliases
    assert sinks.read_documents().keys() == {"p1", "p2"}
    assert sum_metric(capsys, "IndexCreated") == 0


def test_a_deploy_creates_the_index_and_starts_a_resync_with_no_alarm(sinks, run_deploy, capsys):
    assert run_deploy(sinks)

    assert search_ids(q="kettle") == []
    assert sum_metric(capsys, "IndexCreated") == 0


def test_a_deploy_succeeds_while_search_is_down(sinks, run_deploy, monkeypatch):
    monkeypatch.setattr(deploy, "RETRY_TIMEOUT_SECONDS", 0)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))

        assert run_deploy(sinks.clone(SEARCH_URL=f"http://127.0.0.1:{closed.getsockname()[1]}"))


@pytest.mark.parametrize("rebuild_ended", [True, False])
def test_restoring_an_index_name_serves_none_of_its_stale_cache_keys(sinks, table, run_deploy, rebuild_ended):
    sinks.sync_records(make_record("changed", make_product(price=1)), make_record("deleted", make_product()))
    renamed = sinks.clone(name=f"{sinks.name}-new")
    run_deploy(renamed)
    table.put_item(Item=make_product(id="changed", price=2))
    renamed.sync_records(
        make_record("changed", make_product(price=2), timestamp=NOW + 1), make_record("deleted", timestamp=NOW + 1)
    )
    if rebuild_ended:
        run_post_resync_sweep(renamed)

    run_deploy(sinks.clone())

    assert call_api("/product", id="changed") == (200, make_product(id="changed", price=2))
    assert call_api("/product", id="deleted")[0] == 404


def test_a_deploy_of_code_alone_keeps_the_cache(sinks, run_deploy):
    sinks.sync_records(make_record("p1", make_product()))

    run_deploy(sinks.clone())

    assert sinks.read_cache().keys() == {"p1"}


def test_a_rebuild_fails_the_deploy_while_the_cache_is_down_and_the_next_deploy_empties_it(
    sinks, run_deploy, monkeypatch
):
    monkeypatch.setattr(deploy, "RETRY_TIMEOUT_SECONDS", 0)
    sinks.sync_records(make_record("p1", make_product()))
    run_deploy(sinks.clone(name=f"{sinks.name}-new"))
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        cache_url = f"valkey://127.0.0.1:{closed.getsockname()[1]}"

        with pytest.raises(RetryLater, match="Cache"):
            run_deploy(sinks.clone(CACHE_URL=cache_url))
    assert sinks.read_cache().keys() == {"p1"}

    assert run_deploy(sinks.clone())
    assert sinks.read_cache() == {}


def test_a_deploy_retries_a_cache_that_is_not_ready(sinks, run_deploy, cache_server, monkeypatch):
    sinks.sync_records(make_record("p1", make_product()))
    run_deploy(sinks.clone(name=f"{sinks.name}-new"))
    cache_server.stop()
    monkeypatch.setattr(deploy, "time", SimpleNamespace(monotonic=time.monotonic, sleep=lambda _: cache_server.start()))

    assert run_deploy(sinks.clone())
    assert sinks.clone().read_cache() == {}


def test_no_cache_command_exceeds_the_argument_limit_of_elasticache_serverless(sinks, run_deploy, monkeypatch):
    """SCAN on a cluster can return many keys of one slot in a row. These ids all share a slot."""
    ids = [key for key in map(str, range(80_000)) if "{0}" in sinks.cache.build_key(key)]
    argument_counts, execute_command = [], ValkeyCluster.execute_command

    def count_arguments(client, *arguments, **options):
        argument_counts.append(len(arguments))
        return execute_command(client, *arguments, **options)

    monkeypatch.setattr(ValkeyCluster, "execute_command", count_arguments)
    assert sinks.cache.write_entries([Entry(key, NOW, "{}") for key in ids]) == {}
    assert len(set(sinks.cache.iter_ids())) == len(ids) > 3999
    run_deploy(sinks.clone(name=f"{sinks.name}-new"))

    run_deploy(sinks.clone())

    assert sinks.read_cache() == {}
    assert max(argument_counts) <= 3999


@pytest.mark.parametrize("previous_index", ["{name}-v1", "search-sync-{name}"])
def test_the_stacks_own_domain_adopts_an_index_with_no_table_hash_or_of_a_replaced_table(sinks, previous_index):
    previous_index = previous_index.format(name=sinks.name)
    sinks.indices.create(index=previous_index, body={"aliases": {sinks.name: {"filter": NOT_DELETED}}})
    app = sinks.clone(ADOPT_INDEX=",".join(list_adoptable_indexes(sinks.name)))

    app.generations.prepare_index()
    app.generations.replace_previous()

    assert list(sinks.indices.get_alias(index=sinks.name)) == [app.generations.current_index]


class TestRebuild:
    """`sinks` is the app before a deploy, and `rebuilt` after one that changes the type of `category`."""

    IDS = tuple(f"p{number:02}" for number in range(30))

    @pytest.fixture
    def rebuilt(self, sinks, table, run_deploy):
        for key in self.IDS:
            table.put_item(Item=make_product(id=key))
        self.run_backfill(sinks)
        sinks.indices.put_alias(index=sinks.generations.current_index, name=f"{sinks.name}-reports")
        with override_field_types(category="text"):
            rebuilt = sinks.clone()
            run_deploy(rebuilt)
        return rebuilt

    def run_backfill(self, sinks):
        assert sinks.sync_records(*(make_record(key, make_product(), timestamp=NOW - 1) for key in self.IDS)) == {}

    def test_search_stays_complete_and_current_until_the_old_index_is_deleted(self, sinks, rebuilt):
        rebuilt.sync_records(make_record("p00"), make_record("p01", make_product(name="Teapot")))
        rebuilt.refresh_indexes()
        assert (len(search_ids(q="kettle", limit=100)), search_ids(q="teapot")) == (28, ["p01"])

        self.run_backfill(rebuilt)
        run_post_resync_sweep(rebuilt)

        assert (len(search_ids(q="kettle", limit=100)), search_ids(q="teapot")) == (28, ["p01"])
        for name in (sinks.name, f"{sinks.name}-reports"):
            ((_, description),) = sinks.indices.get_mapping(index=name).items()
            assert description["mappings"]["properties"]["category"] == {"type": "text"}
        assert rebuilt.list_owned_indexes() == [rebuilt.generations.current_index]
        assert rebuilt.sync_records(make_record("p02")) == {}
        assert len(rebuilt.read_documents()) == 28

    def test_a_resync_that_predates_the_new_index_does_not_finish_the_rebuild(self, rebuilt):
        self.run_backfill(rebuilt)

        run_post_resync_sweep(rebuilt, started=time.time() - 60)

        assert len(rebuilt.list_owned_indexes()) == 2

    def test_a_backfill_that_omits_most_products_keeps_the_old_index(self, rebuilt):
        with pytest.raises(TooManyDeletes, match="30 of 30"):
            run_post_resync_sweep(rebuilt)

        assert len(rebuilt.read_index()) == 30

    def test_the_daily_sweep_restarts_an_unfinished_backfill(self, rebuilt):
        assert rebuilt.run_sweep() == [None]

    def test_a_rollback_loses_no_change(self, sinks, rebuilt, run_deploy):
        rebuilt.sync_records(make_record("p00"))

        rolled_back = sinks.clone()
        run_deploy(rolled_back)
        run_post_resync_sweep(rolled_back)

        assert rolled_back.list_owned_indexes() == [sinks.generations.current_index]
        assert rolled_back.read_index().keys() == set(self.IDS[1:])
        assert rolled_back.read_cache() == {}  # The real resync fills it again.


def test_each_functions_search_grants_match_the_requests_that_it_sends(sinks, table, run_deploy, monkeypatch):
    sent = {module: set() for module in SEARCH_REQUESTS}

    def create_adopting_app(module):
        """Return the clients of a new table, whose `index_name` resolves to an adoptable index."""
        app = SinksHarness(*sinks.servers, ADOPT_INDEX="*").patch_clients(monkeypatch)
        sinks.indices.create(index=f"{app.name}-v1", body={"aliases": {app.name: {"filter": NOT_DELETED}}})
        send = app.index.client.transport.perform_request

        def record_request(method, url, *arguments, **options):
            sent[module].add(f"{method.title()} {url[1:]}".replace(app.name, "shop"))
            return send(method, url, *arguments, **options)

        monkeypatch.setattr(app.index.client.transport, "perform_request", record_request)
        return app

    create_adopting_app("sync").sync_records(make_record("p1"))
    run_deploy(create_adopting_app("deploy"))
    create_adopting_app("api")
    call_api("/search")
    run_post_resync_sweep(create_adopting_app("sweep"), started=time.time() + 60)
    with override_field_types(category="text"):
        app = create_adopting_app("sweep")
        app.clone("previous-" + app.name).generations.prepare_index()
        app.indices.delete(index=f"{app.name}-v1")
        run_post_resync_sweep(app, started=time.time() + 60)

    for module, requests in sent.items():
        grants = {f"{method} {path}".format(name="shop", adopted="shop-v1") for method, path in SEARCH_REQUESTS[module]}
        assert {request for grant in grants for request in fnmatch.filter(requests, grant)} == requests
        assert {grant for grant in grants if fnmatch.filter(requests, grant)} == grants
