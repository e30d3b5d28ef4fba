"""The reference app on the emulator, and the comparison of its table with its sinks."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping
from decimal import Decimal
from pathlib import Path
from typing import Any, NamedTuple

from opensearchpy.helpers import scan

from local.consumer import DeployedConsumer
from local.emulator import Emulator
from local.install import PROJECT_ROOT
from local.server import wait_until
from local.sinks import CacheServer, SearchServer
from resilient_stream_runtime import decode_item
from resilient_stream_runtime.model.values import encode_image
from search_sync import clients
from search_sync.cache import ProductCache
from search_sync.index import SearchIndex
from search_sync.product import Product, parse_product

STACK_NAME = "SearchSync"
INDEX_NAME = "products"

Documents = dict[str, dict[str, Any]]

_WRITES_PER_REQUEST = 25


def create_sinks(
    search: SearchServer, cache: CacheServer, index_name: str, table_arn: str, **overrides: str
) -> tuple[SearchIndex, ProductCache]:
    """Create the app's clients for `search` and `cache`. `overrides` are further environment variables."""
    servers = {"SEARCH_URL": search.url, "CACHE_URL": cache.url, "CACHE_CLUSTER": json.dumps(cache.cluster)}
    return clients.create_sinks({"INDEX_NAME": index_name, "TABLE_ARN": table_arn, **servers, **overrides})


def _build_context(search: SearchServer, cache: CacheServer) -> dict[str, str]:
    return {"search_url": search.url, "cache_url": cache.url, "cache_cluster": json.dumps(cache.cluster)}


def read_indexed_documents(index: SearchIndex) -> Documents:
    """Return the documents that are visible through the `index_name` alias."""
    alias = index.generations.index_name
    index.client.indices.refresh(index=alias)
    return {hit["_source"]["id"]: hit["_source"] for hit in scan(index.client, index=alias)}


def read_cached_documents(cache: ProductCache) -> Documents:
    documents = cache.get_documents(list(set(cache.iter_ids())))
    return {key: json.loads(text, parse_float=Decimal) for key, text in documents.items()}


class Comparison(NamedTuple):
    table: Documents
    """The valid products. The app omits invalid products from both sinks."""
    search: Documents
    cache: Documents

    @property
    def differences(self) -> list[str]:
        """The ids whose documents differ between the table, the index and the cache."""
        ids = self.table.keys() | self.search.keys() | self.cache.keys()
        return sorted(
            product_id
            for product_id in ids
            if not self.table.get(product_id) == self.search.get(product_id) == self.cache.get(product_id)
        )


class ReferenceApp:
    """Deploys app.py with the CDK CLI, using `search` and `cache`. `options` are passed to `DeployedMapping`."""

    def __init__(self, emulator: Emulator, search: SearchServer, cache: CacheServer, **options: Any) -> None:
        self._emulator, self._search, self._cache = emulator, search, cache
        self._dynamodb = emulator.get_client("dynamodb")
        self.deploy()
        self.consumer = DeployedConsumer(emulator, STACK_NAME, **options)

    def deploy(self, project: Path = PROJECT_ROOT, **context: str) -> None:
        """Deploy the app in the directory `project`, and wait for the backfill and the sweep that follow.

        The code or `context` must differ from the last deployment. Otherwise no backfill starts and the wait times out.
        """
        context = {"index_name": INDEX_NAME, **_build_context(self._search, self._cache), **context}
        sweep_count = self._count_finished_sweeps()
        self.outputs = self._emulator.deploy(context=context, cwd=project)[STACK_NAME]
        self.table_name = self.outputs["TableName"]
        self.table_arn = self._dynamodb.describe_table(TableName=self.table_name)["Table"]["TableArn"]
        self.index, self.cache = create_sinks(self._search, self._cache, context["index_name"], self.table_arn)
        wait_until(lambda: self._count_finished_sweeps() > sweep_count, "the backfill")

    def _count_finished_sweeps(self) -> int:
        logs = self._emulator.get_client("logs")
        groups = logs.get_paginator("describe_log_groups").paginate().search("logGroups[].logGroupName")
        return sum(
            self._emulator.count_log_matches(group, "The sweep has ended") for group in groups if "Sweep" in group
        )

    def put_products(self, products: Iterable[Mapping[str, Any]]) -> None:
        """Write `products`, whose ids must be distinct."""
        self._batch_write([{"PutRequest": {"Item": encode_image(product)}} for product in products])

    def delete_products(self, ids: Iterable[str]) -> None:
        self._batch_write([{"DeleteRequest": {"Key": {"id": {"S": product_id}}}} for product_id in ids])

    def compare_sinks(self) -> Comparison:
        table = {}
        pages = self._dynamodb.get_paginator("scan").paginate(TableName=self.table_name, ConsistentRead=True)
        for item in pages.search("Items"):
            if isinstance(product := parse_product(decode_item(item)), Product):
                table[product.id] = json.loads(product.to_document(), parse_float=Decimal)
        return Comparison(table, read_indexed_documents(self.index), read_cached_documents(self.cache))

    def _batch_write(self, requests: list[dict[str, Any]]) -> None:
        # The emulator never throttles, so `UnprocessedItems` is always empty.
        for start in range(0, len(requests), _WRITES_PER_REQUEST):
            chunk = requests[start : start + _WRITES_PER_REQUEST]
            self._dynamodb.batch_write_item(RequestItems={self.table_name: chunk})
