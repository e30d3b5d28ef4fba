"""Factories and a test harness for the reference app's integration tests."""

import copy
import json
import time
import uuid
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock
from urllib.parse import urlencode

import boto3
from opensearchpy import OpenSearch

from local import reference
from resilient_stream_runtime import Change
from resilient_stream_tools.testing import stream_record
from search_sync import api, clients, generations, sweep
from search_sync.product import parse_product
from search_sync.sync import sync_changes

NOW = int(time.time())


def make_product(**fields):
    return {"name": "Red kettle", "price": 25} | fields


def make_record(product_id, new=None, *, timestamp=NOW, **options):
    """Return the stream record of a write, or of a delete if `new` is None. `timestamp` is in epoch seconds."""
    result = stream_record({"id": product_id}, new=new, **options)
    result["dynamodb"]["ApproximateCreationDateTime"] = float(timestamp)
    return result


def make_request(path, query, method="GET"):
    """Return a function URL event."""
    context = {"http": {"method": method}, "stage": "$default"}
    return {"version": "2.0", "rawPath": path, "rawQueryString": query, "headers": {}, "requestContext": context}


def call_api(path, method="GET", **query):
    response = api.handler(make_request(path, urlencode(query), method), None)
    return response["statusCode"], json.loads(response["body"])


def search_ids(**query):
    status, body = call_api("/search", **query)
    assert status == 200
    return [hit["id"] for hit in body["products"]]


def get_error_types(failures):
    return {product_id: type(error) for product_id, error in failures.items()}


def sum_metric(capsys, metric):
    """Return the sum of `metric` over the lines that were printed since `capsys` was last read."""
    return sum(sum(json.loads(line).get(metric, ())) for line in capsys.readouterr().out.splitlines())


def create_table(name, monkeypatch):
    """Create the table `name` on the emulator, and configure the in-process handlers to use it."""
    monkeypatch.setenv("TABLE_NAME", name)
    client = boto3.Session().client("dynamodb")
    monkeypatch.setattr(clients, "get_dynamodb_client", lambda: client)
    client.create_table(
        TableName=name,
        KeySchema=[{"AttributeName": "id", "KeyType": "HASH"}],
        AttributeDefinitions=[{"AttributeName": "id", "AttributeType": "S"}],
        BillingMode="PAY_PER_REQUEST",
    )
    return boto3.Session().resource("dynamodb").Table(name)


@contextmanager
def override_field_types(**types):
    """Patch the index mapping with `types`, as if `FIELDS` in product.py had been edited."""
    mapping = copy.deepcopy(generations.MAPPING)
    mapping["properties"] |= {field: {"type": field_type} for field, field_type in types.items()}
    with mock.patch.object(generations, "MAPPING", mapping):
        yield


class SinksHarness:
    """The sink clients of one execution environment. `name` and `table_arn` default to unique values."""

    def __init__(self, search_server, cache_server, name=None, table_arn=None, **settings):
        self.servers = search_server, cache_server
        self.name = name or f"test-{uuid.uuid4().hex}"
        self.table_arn = table_arn or f"arn:aws:dynamodb:us-east-1:000000000000:table/{uuid.uuid4().hex}"
        self.index, self.cache = reference.create_sinks(
            search_server, cache_server, self.name, self.table_arn, **settings
        )
        self.generations = self.index.generations
        self.search = OpenSearch(search_server.url)
        self.indices = self.search.indices
        self.resync_requests = []

    def clone(self, name=None, **settings):
        """Return the clients of a new execution environment for the same table."""
        return SinksHarness(*self.servers, name or self.name, self.table_arn, **settings)

    def patch_clients(self, monkeypatch):
        """Configure the in-process handlers to use these clients."""
        monkeypatch.setattr(clients, "get_sinks", lambda: (self.index, self.cache))
        return self

    def sync_records(self, *records):
        """Sync `records` to both sinks, and return the failures by id."""
        changes = list(map(Change, records))
        for change in changes:
            change.item = change.new and parse_product(change.new)
        failures = sync_changes(changes, self.index, self.cache)
        return {change.id: error for change, error in failures.items()}

    def run_sweep(self, event=None, *, time_check_count=1000):
        """Run the sweep, whose time runs out after `time_check_count` checks. Return the ids that it passed to resync.

        A full resync appears as None. `resync_requests` has the same list, even if the sweep raises.
        """
        self.resync_requests.clear()
        remaining_millis = iter([900_000] * time_check_count)
        self.refresh_indexes()
        with (
            mock.patch.object(clients, "get_sinks", return_value=(self.index, self.cache)),
            mock.patch.object(sweep, "request_resync", lambda _arn, ids=(None,): self.resync_requests.extend(ids)),
            mock.patch.dict("os.environ", RESYNC_ARN="arn"),
        ):
            sweep.handler(event or {}, SimpleNamespace(get_remaining_time_in_millis=lambda: next(remaining_millis, 0)))
        return list(self.resync_requests)

    def refresh_indexes(self):
        self.indices.refresh(index=f"{self.generations.search_alias}*")

    def list_owned_indexes(self):
        return list(self.indices.get_alias(index=f"{self.generations.search_alias}*"))

    def read_index(self):
        return reference.read_indexed_documents(self.index)

    def read_cache(self):
        return reference.read_cached_documents(self.cache)

    def read_documents(self):
        """Assert that both sinks have the same documents, and return them."""
        indexed = self.read_index()
        assert self.read_cache() == indexed
        return indexed

    def read_prices(self):
        return {key: document["price"] for key, document in self.read_documents().items()}

    def expire_delete_versions(self):
        """Make OpenSearch discard the versions of deleted documents, as it does after `gc_deletes`."""
        self.indices.put_settings(index=self.name, body={"gc_deletes": "0s"})
        time.sleep(0.5)  # OpenSearch updates its cached clock every 200 ms.
        self.indices.refresh(index=self.name)

    def delete_owned_indexes(self):
        for index in self.list_owned_indexes():
            self.indices.delete(index=index)
