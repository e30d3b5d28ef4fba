"""The search endpoint and the sweep, against the real sinks and an emulated table."""

import json
import time
from decimal import Decimal

import pytest

from local.server import wait_until
from resilient_stream_runtime import RetryLater
from search_sync import api, clients
from search_sync.product import RETENTION_SECONDS, Entry
from search_sync.sweep import TooManyDeletes
from tests.integration.search_sync_support import (
    NOW,
    call_api,
    make_product,
    make_record,
    make_request,
    search_ids,
    sum_metric,
)

pytestmark = pytest.mark.xdist_group("reference_app")


def evict_key(sinks, product_id):
    with sinks.cache.acquire_client() as client:
        assert client.delete(sinks.cache.build_key(product_id))


class TestSearch:
    @pytest.fixture
    def catalogue(self, sinks):
        sinks.sync_records(
            make_record("kettle", make_product(name="Red kettle", category="kitchen")),
            make_record("descaler", make_product(name="Descaler", description="For any kettle", category="cleaning")),
            make_record("headphones", make_product(name="Quiet 45", tags=["wireless", "noise-cancelling"])),
            make_record("deleted"),
        )
        sinks.indices.refresh(index=sinks.name)

    def test_search_ranks_filters_and_limits_results(self, catalogue):
        assert search_ids(q="KETTLE") == ["kettle", "descaler"]
        assert search_ids(q="kettle", category="cleaning") == ["descaler"]
        assert search_ids(q="kettle", limit=1) == ["kettle"]
        assert sorted(search_ids()) == ["descaler", "headphones", "kettle"]

    @pytest.mark.parametrize("text", ["wireless", "Wireless", "wireless headphones", "noise cancelling"])
    def test_search_matches_the_words_of_a_tag(self, catalogue, text):
        assert search_ids(q=text) == ["headphones"]

    @pytest.mark.parametrize(
        ("text", "expected_count"), [("漢" * 110_000, 8), ("\x01" * 330_000, 2)], ids=["han", "escapes"]
    )
    def test_the_search_response_is_within_lambdas_size_limit(self, sinks, text, expected_count):
        sinks.sync_records(*(make_record(f"p{number}", make_product(description=text)) for number in range(8)))
        sinks.refresh_indexes()

        response = api.handler(make_request("/search", "q=kettle"), None)

        assert len(json.dumps(response)) < 6 * 2**20
        body = json.loads(response["body"])
        assert [hit["description"] for hit in body["products"]] == [text] * expected_count
        assert body.get("truncated", False) == (expected_count < 8)

    def test_query_syntax_is_treated_as_literal_text(self, catalogue):
        for text in ("*", "name:*", "ket*", "/.*/", '"}},{"match_all":{}}', "(", "\\", "\0", "漢" * 200):
            assert search_ids(q=text) == search_ids(category=text) == []
        assert search_ids(q="red AND NOT red") == ["kettle"]

    def test_a_missing_index_returns_503(self, sinks):
        assert call_api("/search", q="kettle")[0] == 503

    def test_a_closed_index_returns_503(self, sinks, catalogue):
        sinks.indices.close(index=sinks.name)

        assert call_api("/search", q="kettle")[0] == 503


@pytest.mark.parametrize(
    ("path", "query", "expected_status", "expected_message"),
    [
        ("/search", {"q": "k" * 201}, 400, "at most 200"),
        ("/search", {"limit": "101"}, 400, "1 to 100"),
        ("/search", {"limit": "²"}, 400, "1 to 100"),
        ("/product", {}, 400, "id must be given"),
        ("/product", {"id": "é" * 1025}, 400, "2048 bytes"),
        ("/search", {"method": "POST"}, 404, "GET /search"),
        ("/", {}, 404, "GET /search"),
    ],
)
def test_an_invalid_request_returns_a_descriptive_error(path, query, expected_status, expected_message):
    actual_status, body = call_api(path, **query)

    assert actual_status == expected_status
    assert expected_message in body["error"]


class TestGet:
    def test_a_cache_hit_does_not_read_the_table(self, sinks):
        sinks.sync_records(make_record("a&b=c, /?+", make_product()), make_record("deleted"))

        assert call_api("/product", id="a&b=c, /?+") == (200, make_product(id="a&b=c, /?+"))
        assert call_api("/product", id="deleted")[0] == 404

    def test_a_cache_miss_is_filled_from_the_table_and_overwritten_by_a_newer_write(self, sinks, table):
        table.put_item(Item=make_product(id="p1", cost=3))
        table.put_item(Item=make_product(id="bad", price="free"))

        assert call_api("/product", id="p1") == (200, make_product(id="p1"))
        assert call_api("/product", id="bad")[0] == call_api("/product", id="absent")[0] == 404
        assert sinks.read_cache() == {"p1": make_product(id="p1")}

        sinks.sync_records(make_record("p1", make_product(price=1), timestamp=NOW - 3600))
        assert sinks.read_cache()["p1"]["price"] == 25
        sinks.sync_records(make_record("p1", make_product(price=2), timestamp=int(time.time()) - 60))
        assert call_api("/product", id="p1")[1]["price"] == 2

    @pytest.mark.parametrize("evicted", [False, True])
    @pytest.mark.parametrize("newer", [None, make_product(price=2)], ids=["delete", "update"])
    def test_a_cache_fill_never_overwrites_a_concurrent_write(self, sinks, newer, evicted):
        def load_during_write():
            sinks.sync_records(make_record("p1", newer))
            if evicted:
                evict_key(sinks, "p1")
            return json.dumps(make_product(id="p1", price=1))

        sinks.cache.get_or_load("p1", load_during_write)

        assert sinks.read_cache() == ({"p1": make_product(id="p1", price=2)} if newer and not evicted else {})

    def test_an_attribute_that_boto3_cannot_decode_is_ignored(self, sinks, table, default_emulator):
        item = {"id": {"S": "p1"}, "name": {"S": "Red kettle"}, "price": {"N": "25"}, "photo": {"B": b"\xff"}}
        default_emulator.get_client("dynamodb").put_item(
            TableName=table.name, Item=item | {"atoms": {"N": "1" + "0" * 40}}
        )

        assert call_api("/product", id="p1") == (200, make_product(id="p1"))

    def test_a_concurrent_reader_treats_a_lease_as_a_miss(self, sinks):
        assert sinks.cache.get_or_load("p1", lambda: sinks.cache.get_or_load("p1", lambda: "{}")) == "{}"

    def test_reads_fall_back_to_the_table_while_the_cache_is_down(self, sinks, table, cache_server):
        table.put_item(Item=make_product(id="p1"))
        cache_server.kill()

        assert call_api("/product", id="p1") == (200, make_product(id="p1"))


@pytest.mark.usefixtures("table")
class TestSweep:
    def populate_index(self, sinks, table, product_count, orphan_count):
        """Index `product_count` products, and write all but `orphan_count` evenly spaced ones to `table`.

        Returns the ids of the orphans.
        """
        ids = [f"p{number:03}" for number in range(product_count)]
        sinks.index.write_entries([Entry(key, NOW, json.dumps({"id": key})) for key in ids])
        orphans = [ids[number * product_count // orphan_count] for number in range(orphan_count)]
        with table.batch_writer() as batch:
            for key in set(ids) - set(orphans):
                batch.put_item(Item={"id": key})
        return orphans

    def test_the_sweep_resyncs_exactly_the_orphans_of_both_sinks(self, sinks, table):
        long_id = "k" * 2048
        table.put_item(Item=make_product(id="kept"))
        sinks.sync_records(
            make_record("deleted"), *(make_record(key, make_product()) for key in ("kept", "in-index", long_id))
        )
        evict_key(sinks, "in-index")
        evict_key(sinks, long_id)
        sinks.cache.get_or_load("in-cache", lambda: "{}")

        assert sorted(sinks.run_sweep()) == ["in-cache", "in-index", long_id]

    def test_the_sweep_resumes_from_its_cursor_and_then_wraps_around(self, sinks, table):
        orphans = self.populate_index(sinks, table, 250, orphan_count=25)

        assert sinks.run_sweep(time_check_count=2) == orphans[:20]
        assert sinks.clone().run_sweep() == orphans[20:]
        assert sinks.run_sweep() == orphans

    def test_the_index_is_swept_while_the_cache_is_down(self, sinks, table, cache_server):
        orphans = self.populate_index(sinks, table, 10, orphan_count=2)
        cache_server.kill()

        with pytest.raises(RetryLater, match="Cache"):
            sinks.run_sweep()

        assert sinks.resync_requests == orphans

    def test_the_sweep_requires_force_to_delete_most_of_the_index(self, sinks, table):
        orphans = self.populate_index(sinks, table, 200, orphan_count=101)
        sinks.cache.write_entries([Entry(key, NOW, "{}") for key in orphans])

        with pytest.raises(TooManyDeletes, match=r'101 of 200 .* \{"force": true\}'):
            sinks.run_sweep()

        assert sinks.resync_requests == []
        assert sinks.run_sweep({"force": True}) == orphans

    def test_unprocessed_keys_are_not_treated_as_orphans(self, sinks, table, monkeypatch):
        self.populate_index(sinks, table, 30, orphan_count=1)

        def read_nothing(**parameters):
            return {"Responses": {}, "UnprocessedKeys": parameters["RequestItems"]}

        monkeypatch.setattr(clients.get_dynamodb_client(), "batch_get_item", read_nothing)

        assert sinks.run_sweep() == []

    def test_the_sweep_purges_only_expired_tombstones(self, sinks, table):
        expired_timestamp = NOW - RETENTION_SECONDS - 60
        table.put_item(Item=make_product(id="kept"))
        sinks.sync_records(
            make_record("old", timestamp=expired_timestamp),
            make_record("recent", timestamp=NOW - 25 * 3600),
            make_record("kept", make_product(), timestamp=expired_timestamp),
        )

        def is_indexed(key):
            return sinks.index.client.exists(index=sinks.name, id=key)

        sinks.run_sweep()

        wait_until(lambda: not is_indexed("old"), "the purge", timeout=30)
        assert is_indexed("recent")
        assert is_indexed("kept")
        assert sinks.sync_records(make_record("old", make_product())) == {}
        assert sinks.read_index().keys() == {"kept", "old"}

    def test_the_sweep_creates_a_missing_index(self, sinks, capsys):
        assert sinks.run_sweep() == []
        assert sinks.read_index() == {}
        assert sum_metric(capsys, "IndexCreated") == 1


@pytest.mark.parametrize(("path", "query"), [("/search", "q=kettle"), ("/product", "id=p1")])
def test_a_price_keeps_every_digit(sinks, table, path, query):
    price = "123456789012345.12345678901234567890123"
    sinks.sync_records(make_record("p1", make_product(price=Decimal(price))))
    sinks.refresh_indexes()

    assert f'"price":{price}}}' in api.handler(make_request(path, query), None)["body"]
