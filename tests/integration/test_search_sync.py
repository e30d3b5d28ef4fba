"""The sync handler, against a real OpenSearch and a real cache in cluster mode."""

import hashlib
import random
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import pytest
import valkey
from opensearchpy import RequestError

from local.server import wait_until
from local.sinks import CacheServer
from resilient_stream_runtime import PoisonRecord, RetryLater
from resilient_stream_tools.testing import stream_event
from search_sync.generations import MAPPING
from search_sync.sync import handler
from tests.integration.search_sync_support import (
    NOW,
    SinksHarness,
    get_error_types,
    make_product,
    make_record,
    override_field_types,
    sum_metric,
)

pytestmark = pytest.mark.xdist_group("reference_app")

SUCCESS = {"batchItemFailures": []}


def test_field_types_are_not_inferred_from_the_first_document(sinks):
    assert sinks.sync_records(make_record("p1", make_product(name="2027-01-04", category="12"))) == {}
    assert sinks.sync_records(make_record("p2", make_product(name="Free text", category="kitchen"))) == {}

    assert sinks.read_documents().keys() == {"p1", "p2"}
    assert sinks.indices.get_mapping(index=sinks.name) == {sinks.generations.current_index: {"mappings": MAPPING}}


def test_only_the_fields_of_the_model_are_synced(sinks):
    other_attributes = {"_ttl": 5, "_id": "x", "_version": 2, "deleted_at": NOW, "cost": 3, "photo": b"\xff"}

    assert (
        sinks.sync_records(make_record("p1", make_product(tags={"b", "a"}, description=None, **other_attributes))) == {}
    )

    assert sinks.read_documents() == {"p1": {"id": "p1", "name": "Red kettle", "price": 25, "tags": ["a", "b"]}}


def test_whole_numbers_stay_integers(sinks):
    change = make_record("p1", make_product(price=Decimal("19.90")))
    change["dynamodb"]["NewImage"]["stock"] = {"N": "1.70206220242E+12"}

    sinks.sync_records(change)

    stock = sinks.read_index()["p1"]["stock"]
    assert (stock, type(stock)) == (1702062202420, int)
    assert sinks.cache.get_documents(["p1"])["p1"].endswith('"price":19.9,"stock":1702062202420}')


@pytest.mark.parametrize("ttl", [False, True])
def test_a_delete_overwrites_a_write_of_the_same_second(sinks, ttl):
    assert handler(stream_event(make_record("p1", make_product(version=7))), None) == SUCCESS
    assert handler(stream_event(make_record("p1", ttl=ttl), make_record("never-seen", ttl=ttl)), None) == SUCCESS

    assert sinks.read_documents() == {}


def test_the_last_change_in_a_batch_wins_in_either_order(sinks):
    event = stream_event(
        make_record("gone", make_product()),
        make_record("back", make_product(price=1)),
        make_record("back"),
        make_record("gone"),
        make_record("back", make_product(price=2)),
    )

    assert handler(event, None) == SUCCESS

    assert sinks.read_prices() == {"back": 2}


def test_a_stale_write_is_a_success_and_is_counted(sinks, capsys):
    sinks.sync_records(make_record("p1", make_product(price=2)))

    assert sinks.sync_records(make_record("p1", make_product(price=1), timestamp=NOW - 1)) == {}
    assert sinks.sync_records(make_record("p1", timestamp=NOW - 1)) == {}

    assert sinks.read_prices() == {"p1": 2}
    assert sum_metric(capsys, "StaleWrites") == 2


def test_after_gc_deletes_only_a_newer_write_recreates_a_deleted_product(sinks):
    update = make_record("p1", make_product(price=1), timestamp=NOW - 20 * 3600)
    sinks.sync_records(update)
    sinks.sync_records(make_record("p1", timestamp=NOW - 19 * 3600))
    control = {"index": sinks.name, "id": "really-deleted", "version_type": "external_gte"}
    sinks.index.client.delete(**control, version=2, ignore=404)
    sinks.expire_delete_versions()

    assert sinks.sync_records(update) == {}
    assert sinks.read_documents() == {}

    sinks.sync_records(make_record("p1", make_product(price=2)))
    assert sinks.read_prices() == {"p1": 2}
    assert sinks.index.client.index(**control, version=1, body={})["result"] == "created"


def test_a_cache_tombstone_expires_later_than_the_streams_retention(sinks):
    sinks.sync_records(make_record("p1"))

    with sinks.cache.acquire_client() as client:
        assert client.ttl(sinks.cache.build_key("p1")) > 24 * 3600


@pytest.mark.parametrize("seed", range(3))
def test_reordered_and_duplicated_records_converge_to_the_newest_state(sinks, seed):
    rng = random.Random(seed)
    history = [(f"p{rng.randrange(8)}", rng.choice([None, "bad", second, second])) for second in range(60)]
    records = [
        make_record(key, None if price is None else make_product(price=price), timestamp=NOW + second)
        for second, (key, price) in enumerate(history)
    ]
    deliveries = records + rng.choices(records, k=30)
    rng.shuffle(deliveries)

    for delivery in deliveries:
        sinks.sync_records(delivery)

    assert sinks.read_prices() == {key: price for key, price in dict(history).items() if isinstance(price, int)}


def test_every_valid_key_maps_to_a_distinct_document(sinks):
    long_id = "k" * 2048
    ids = [
        *("k" * 512, "k" * 513, long_id, "k" * 2047 + "j", "é" * 257, "😀" * 512),
        "sha256:" + hashlib.sha256(long_id.encode()).hexdigest(),
        *('a"},"_index":"other\\\n', "{tag}", "*", " ", "\0", "\u2028", "007", "7", "..", "_search"),
    ]

    assert sinks.sync_records(*(make_record(key, make_product(price=index)) for index, key in enumerate(ids))) == {}
    assert sinks.read_prices() == {key: index for index, key in enumerate(ids)}

    assert sinks.sync_records(*map(make_record, ids[::2])) == {}
    assert sinks.read_documents().keys() == set(ids[1::2])


def test_a_large_batch_is_split_below_the_smallest_domains_limit(sinks, monkeypatch):
    sizes, bulk = [], sinks.index.client.bulk
    monkeypatch.setattr(
        sinks.index.client, "bulk", lambda body, **options: sizes.append(len(body)) or bulk(body=body, **options)
    )
    expands_when_escaped = "\x01" * 390_000

    assert (
        sinks.sync_records(
            *(make_record(f"p{number}", make_product(description=expands_when_escaped)) for number in range(5))
        )
        == {}
    )

    assert max(sizes) < 10 * 2**20 < sum(sizes)
    assert len(sinks.read_documents()) == 5


def test_an_invalid_product_is_removed_from_the_sinks_until_it_is_corrected(sinks):
    sinks.sync_records(make_record("p1", make_product(), timestamp=NOW - 1))

    failures = sinks.sync_records(make_record("p1", make_product(price="free")), make_record("p2", make_product()))

    assert get_error_types(failures) == {"p1": PoisonRecord}
    assert sinks.read_documents().keys() == {"p2"}
    sinks.sync_records(make_record("p1", make_product(price=0)))
    assert sinks.read_prices() == {"p1": 0, "p2": 25}


def test_a_rejected_document_is_poison_with_opensearchs_reason(sinks):
    with override_field_types(category="integer"):
        sinks.generations.prepare_index()
    sinks.sync_records(make_record("p1", make_product(category="1"), timestamp=NOW - 1))

    failures = sinks.sync_records(
        make_record("p1", make_product(category="kitchen")), make_record("p2", make_product(category="2"))
    )

    assert get_error_types(failures) == {"p1": PoisonRecord}
    assert "mapper_parsing_exception: failed to parse field [category] of type [integer]" in str(failures["p1"])
    assert sinks.read_index().keys() == {"p2"}


@pytest.mark.parametrize("next_change", [make_record("p2", make_product()), make_record("p1")], ids=["write", "delete"])
def test_a_warm_function_recreates_a_deleted_index_with_its_mapping(sinks, capsys, next_change):
    sinks.sync_records(make_record("p1", make_product()))
    sinks.delete_owned_indexes()
    capsys.readouterr()

    assert sinks.sync_records(next_change) == {}

    assert sinks.indices.get_mapping(index=sinks.name) == {sinks.generations.current_index: {"mappings": MAPPING}}
    assert sum_metric(capsys, "IndexCreated") == 1


def test_concurrent_cold_starts_share_one_index(sinks):
    environments = {f"p{number}": sinks.clone() for number in range(6)}

    with ThreadPoolExecutor(len(environments)) as executor:
        failures = list(
            executor.map(lambda key: environments[key].sync_records(make_record(key, make_product())), environments)
        )

    assert failures == [{}] * len(environments)
    assert sinks.read_documents().keys() == environments.keys()


def block_writes(sinks):
    sinks.indices.put_settings(index=sinks.name, body={"blocks.write": True})


def fill_disk(sinks):
    sinks.indices.put_settings(index=sinks.name, body={"blocks.read_only_allow_delete": True})


def close_index(sinks):
    sinks.indices.close(index=sinks.name)


def make_alias_ambiguous(sinks):
    sinks.indices.create(index=f"{sinks.name}-copy", body={"aliases": {sinks.generations.write_alias: {}}})


@pytest.mark.parametrize("inject_fault", [block_writes, fill_disk, close_index, make_alias_ambiguous])
def test_an_unwritable_index_is_an_outage_and_the_cache_is_still_written(sinks, inject_fault):
    sinks.sync_records(make_record("p0"))
    inject_fault(sinks)

    failures = sinks.sync_records(
        make_record("p1", make_product()), make_record("p2"), make_record("bad", make_product(price="free"))
    )

    assert get_error_types(failures) == dict.fromkeys(["p1", "p2", "bad"], RetryLater)
    assert sinks.read_cache().keys() == {"p1"}


def test_the_index_is_written_during_a_cache_outage_and_the_client_recovers(sinks, cache_server):
    sinks.sync_records(make_record("p1", make_product(price=1), timestamp=NOW - 1))
    update = make_record("p1", make_product(price=2))
    cache_server.kill()

    assert (
        get_error_types(sinks.sync_records(update)) == get_error_types(sinks.sync_records(update)) == {"p1": RetryLater}
    )
    assert sinks.read_index()["p1"]["price"] == 2

    cache_server.start()
    assert sinks.sync_records(update) == {}
    assert sinks.read_prices() == {"p1": 2}


def test_a_full_cache_is_an_outage(search_server):
    with CacheServer() as standalone:
        sinks = SinksHarness(search_server, standalone)
        admin_client = valkey.Valkey.from_url(standalone.url)
        admin_client.config_set("maxmemory", 1)

        failures = sinks.sync_records(make_record("p1", make_product()))
        assert get_error_types(failures) == {"p1": RetryLater}
        assert "maxmemory" in str(failures["p1"])

        admin_client.config_set("maxmemory", 0)
        assert sinks.sync_records(make_record("p1", make_product())) == {}
        assert sinks.read_prices() == {"p1": 25}


@pytest.mark.parametrize("zones", ["a,b", "a,b,c"])
def test_the_index_is_created_when_replicas_must_be_balanced_across_zones(sinks, zones):
    """A domain with standby enforces this rule."""
    prefix = "cluster.routing.allocation.awareness"
    balanced = {f"{prefix}.attributes": "zone", f"{prefix}.force.zone.values": zones, f"{prefix}.balance": True}
    sinks.search.cluster.put_settings(body={"transient": balanced})
    try:
        with pytest.raises(RequestError, match="awareness"):
            sinks.indices.create(index=f"{sinks.name}-plain", body={"settings": {"number_of_replicas": 0}})
        # This node is in no zone, so shards are allocated only after the rule is removed.
        with ThreadPoolExecutor(1) as executor:
            preparation = executor.submit(sinks.generations.prepare_index)
            wait_until(lambda: preparation.done() or sinks.list_owned_indexes(), "the index")
            sinks.search.cluster.put_settings(body={"transient": dict.fromkeys(balanced)})
            preparation.result()
    finally:
        sinks.search.cluster.put_settings(body={"transient": dict.fromkeys(balanced)})

    assert sinks.sync_records(make_record("p1", make_product())) == {}
