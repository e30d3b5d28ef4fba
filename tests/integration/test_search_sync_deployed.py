"""The reference stack, deployed to the emulator with IAM enforced, against the real sinks.

The tests share one table, and each ends with table, index and cache equal and the store empty.
"""

import itertools
import json
import random
import shlex
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import pytest

from local.consumer import DeployedConsumer
from local.reference import INDEX_NAME, STACK_NAME, ReferenceApp
from local.server import wait_until
from resilient_stream_tools.testing import stream_event
from search_sync.product import Entry
from tests.integration.app_copy import copy_reference_app
from tests.integration.search_sync_support import SinksHarness, make_product, make_record, make_request

pytestmark = pytest.mark.xdist_group("reference_app")


@pytest.fixture(scope="module")
def app(emulator, search_server, cache_server):
    return ReferenceApp(emulator, search_server, cache_server, shards=2)


@pytest.fixture
def sinks(app, search_server, cache_server):
    return SinksHarness(search_server, cache_server, INDEX_NAME, app.table_arn)


@pytest.fixture
def invoke(app, emulator):
    """Invokes one of the app's functions by module name."""
    functions = emulator.get_client("lambda").get_paginator("list_functions").paginate().search("Functions")
    names = {
        function["Handler"]: function["FunctionName"]
        for function in functions
        if function["FunctionName"].startswith(STACK_NAME)
    }

    def invoke_function(module, event):
        outcome = app.consumer.invoke(names[f"search_sync.{module}.handler"], event)
        assert outcome.kind == "returned", outcome.payload
        return outcome.payload

    return invoke_function


def make_products(ids, **fields):
    return [make_product(id=product_id, **fields) for product_id in ids]


def list_parked_ids(app):
    return [summary.item_id for summary in app.consumer.list_summaries()]


def assert_converged(app):
    """Assert that the table and both sinks are equal and that nothing is parked. Return the products."""
    comparison = app.compare_sinks()
    assert comparison.differences == []
    assert list_parked_ids(app) == []
    return comparison.table


def test_the_output_commands_add_read_and_park_products(app, emulator, sinks, invoke):
    for output in ("Try1AddProduct", "Try4AddBadProduct"):
        words = shlex.split(app.outputs[output])
        options = dict(zip(words[3::2], words[4::2], strict=True))
        emulator.get_client("dynamodb").put_item(TableName=options["--table-name"], Item=json.loads(options["--item"]))
    app.consumer.poll()
    sinks.indices.refresh(index=INDEX_NAME)

    def call_output_url(output):
        url = urlsplit(shlex.split(app.outputs[output])[-1])
        return json.loads(invoke("api", make_request("/" + url.path.rpartition("/")[2], url.query))["body"])

    assert call_output_url("Try2Search") == {"products": [make_product(id="p1")]}
    with sinks.cache.acquire_client() as client:
        client.delete(sinks.cache.build_key("p1"))
    assert call_output_url("Try3Get") == make_product(id="p1")
    assert list_parked_ids(app) == ["p2"]
    command = subprocess.run(
        shlex.split(app.outputs["Try5SeeItParked"]), env=emulator.build_environment(), capture_output=True, text=True
    )

    app.put_products(make_products(["p2"]))
    app.consumer.poll()
    app.consumer.wait_for_replay()
    assert assert_converged(app).keys() == {"p1", "p2"}
    assert "price must be a number" in command.stdout, command.stderr


def test_a_deploy_alone_resolves_a_mapping_conflict(app, tmp_path):
    app.put_products([make_product(id="numeric", category="12")])
    app.consumer.poll()
    misconfigured_app = copy_reference_app(tmp_path)
    source = misconfigured_app / "lambda/search_sync/product.py"
    source.write_text(source.read_text().replace('"category": {"type": "keyword"}', '"category": {"type": "integer"}'))
    app.deploy(misconfigured_app)
    app.put_products([make_product(id="textual", category="kitchen")])
    app.consumer.poll()

    (summary,) = app.consumer.replay_all()
    assert summary.item_id == "textual"
    assert "failed to parse field [category] of type [integer]" in summary.cause.message
    assert app.compare_sinks().differences == ["textual"]

    app.deploy()

    assert app.compare_sinks().search["textual"]["category"] == "kitchen"
    assert list(app.index.client.indices.get(index=f"{app.index.generations.search_alias}*")) == [
        app.index.generations.current_index
    ]
    app.consumer.replay_all()
    assert_converged(app)


def test_changing_and_restoring_index_name_backfills_an_idle_table(app):
    app.put_products(make_products(["changed", "deleted"], price=1))
    app.consumer.poll()
    before = assert_converged(app)

    app.deploy(index_name="renamed")
    assert assert_converged(app) == before

    app.put_products(make_products(["changed"], price=2))
    app.delete_products(["deleted"])
    app.consumer.poll()
    app.deploy()

    assert app.compare_sinks().search == app.compare_sinks().table != before
    wait_until(lambda: not app.compare_sinks().differences, "the sweep's resync of a stale key")


def test_a_replay_after_gc_deletes_does_not_recreate_a_deleted_product(app, emulator, sinks, invoke):
    lagging_consumer = DeployedConsumer(emulator, STACK_NAME)
    lagging_consumer.skip_stream()
    redelivery = stream_event(make_record("discontinued", make_product(), timestamp=int(time.time()) - 1))
    app.put_products(make_products(["discontinued"]))
    lagging_consumer.poll(0)
    # Past the maximum record age, so Lambda sends the write to the on-failure destination.
    lagging_consumer.clock.sleep(21 * 3600)
    lagging_consumer.poll()
    assert list_parked_ids(app) == ["discontinued"]
    app.delete_products(["discontinued"])
    app.consumer.poll()
    sinks.expire_delete_versions()

    app.consumer.replay_all()
    assert invoke("sync", redelivery) == {"batchItemFailures": []}

    assert "discontinued" not in assert_converged(app)


@pytest.mark.parametrize("failing_sink", ["search", "cache"])
def test_the_sinks_converge_after_a_server_is_killed_and_restarted(
    app, sinks, search_server, cache_server, failing_sink
):
    server = {"search": search_server, "cache": cache_server}[failing_sink]
    ids = [f"{failing_sink}-{number}" for number in range(1500)]
    with sinks.cache.acquire_client() as client:
        # Only a resync repairs writes that the cache loses after acknowledging them.
        client.config_set("appendfsync", "always")

    def has_update_in_other_sink():
        documents = sinks.read_cache() if failing_sink == "search" else sinks.read_index()
        return any(documents.get(product_id, {}).get("price") == 2 for product_id in ids)

    app.put_products(make_products(ids[:1000], price=1))
    app.consumer.poll()
    app.put_products(make_products(ids[500:], price=2))
    app.delete_products(ids[::7])
    server.kill()
    # An outage that outlasts max_blocking_time is parked. Automatic replay would then slow the server's start.
    app.consumer.operations.pause()
    with ThreadPoolExecutor(1) as executor:
        delivery = executor.submit(app.consumer.poll)
        try:
            wait_until(has_update_in_other_sink, "the sync to reach the outage")
            assert not delivery.done() or list_parked_ids(app)
        finally:
            server.start()
            app.consumer.operations.resume()
        delivery.result()
    app.consumer.replay_all()

    assert assert_converged(app).keys() & set(ids) == set(ids) - set(ids[::7])


def test_the_sweep_removes_an_orphan_from_each_sink_through_resync(app, sinks, invoke):
    for name, sink in (("index-orphan", sinks.index), ("cache-orphan", sinks.cache)):
        sink.write_entries([Entry(name, int(time.time()) - 3600, json.dumps({"id": name}))])
    assert app.compare_sinks().differences == ["cache-orphan", "index-orphan"]

    assert invoke("sweep", {}) == {"orphans": 2}

    wait_until(lambda: not app.compare_sinks().differences, "the resync")
    assert_converged(app)


def test_20000_items_are_backfilled_during_live_writes(app):
    ids = [f"old-{number}" for number in range(20_000)]
    app.put_products(make_products(ids, price=0))
    app.consumer.skip_stream()  # They predate the consumer.
    rng, deleted, rounds = random.Random(5), set(), itertools.count(1)

    with ThreadPoolExecutor(1) as executor:
        backfill = executor.submit(app.consumer.resync)
        while not backfill.done():
            sampled_ids = rng.sample(ids, 100)
            app.put_products(make_products(sampled_ids[:70], price=next(rounds)))
            app.delete_products(sampled_ids[70:])
            deleted = (deleted - set(sampled_ids)) | set(sampled_ids[70:])
            app.consumer.poll()
            time.sleep(0.2)

    assert backfill.result()["parked"] == 0
    assert next(rounds) > 2
    assert assert_converged(app).keys() & set(ids) == set(ids) - deleted
