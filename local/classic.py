"""The demo's first parts on the emulator: an undecorated Node.js handler under three configurations."""

from __future__ import annotations

import shlex
import shutil
import sys
import tempfile
import time
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from opensearchpy import OpenSearch
from opensearchpy.helpers import scan

from local import install
from local.consumer import DeployedConsumer
from local.emulator import Emulator
from local.mapping import DeployedMapping
from local.server import wait_until
from local.sinks import SearchServer
from resilient_stream_runtime.model.values import JsonObject, encode_image

_STACK = "Classic"
SHARDS = {"A": ("p1", "p2", "BAD", "p4", "p5"), "B": ("p6", "p7", "p8")}
WRITE_INTERVAL_SECONDS = 0.5


class Configuration(NamedTuple):
    table: str
    index_name: str
    mapping: DeployedMapping


class ClassicCase:
    def __init__(self, emulator: Emulator, search: SearchServer) -> None:
        code_directory = Path(tempfile.mkdtemp(dir=emulator.directory))
        shutil.copy(Path(__file__).with_name("classic_handler.js"), code_directory / "index.js")
        shutil.copytree(install.install_unmarshall(), code_directory / "node_modules")
        app_command = shlex.join([sys.executable, "-m", "local.classic_app", str(code_directory), search.url])
        outputs = emulator.deploy(app_command)[_STACK]
        self._dynamodb, self._search = emulator.get_client("dynamodb"), OpenSearch(search.url)
        self.consumer = DeployedConsumer(emulator, _STACK, shards=len(SHARDS), select_shard=_get_shard_index)

        def build_configuration(name: str, mapping: DeployedMapping | None = None) -> Configuration:
            mapping = mapping or DeployedMapping(
                emulator, outputs[f"{name}Mapping"], shards=len(SHARDS), select_shard=_get_shard_index
            )
            return Configuration(outputs[f"{name}Table"], f"classic-{name.lower()}", mapping)

        self.configurations = {
            "Lambda's defaults": build_configuration("Defaults"),
            "Textbook settings": build_configuration("Textbook"),
            "This construct": build_configuration("Construct", self.consumer),
        }

    def run(self, configuration: Configuration, products: Iterable[Mapping[str, Any]], seconds: float) -> None:
        """Write `products` to the table of `configuration`, then poll for `seconds` of virtual time."""
        self.put_products(configuration, products)
        configuration.mapping.poll(seconds)

    def put_products(self, configuration: Configuration, products: Iterable[Mapping[str, Any]]) -> None:
        for product in products:
            self._dynamodb.put_item(TableName=configuration.table, Item=encode_image(product))

    def measure_delays(self, configuration: Configuration, products: Sequence[Mapping[str, Any]]) -> list[float]:
        """Write one of `products` every `WRITE_INTERVAL_SECONDS`, while the stream is polled in real time.

        Return the seconds from each product's write until the index had it.
        """
        written_at: dict[str, float] = {}
        delays: dict[str, float] = {}
        started_at = time.monotonic()

        def write_and_check_index() -> bool:
            due_count = 1 + int((time.monotonic() - started_at) / WRITE_INTERVAL_SECONDS)
            for product in products[len(written_at) : due_count]:
                written_at[product["id"]] = time.monotonic()
                self.put_products(configuration, [product])
            # Unlike a search, a read by id needs no refresh.
            response = self._search.mget(index=configuration.index_name, body={"ids": list(written_at)})
            for product_id in (document["_id"] for document in response["docs"] if document.get("found")):
                delays.setdefault(product_id, time.monotonic() - written_at[product_id])
            return len(delays) == len(products)

        with ThreadPoolExecutor(1) as executor:
            measurement = executor.submit(wait_until, write_and_check_index, "the products to be indexed")
            while not measurement.done():
                configuration.mapping.poll()
                time.sleep(0.1)
            measurement.result()
        return list(delays.values())

    def list_indexed_ids(self, configuration: Configuration) -> set[str]:
        self._search.indices.refresh(index=configuration.index_name)
        return {hit["_id"] for hit in scan(self._search, index=configuration.index_name)}


def _get_shard_index(record: JsonObject) -> int:
    """A product that `SHARDS` does not list is in the first shard."""
    product_id = record["dynamodb"]["Keys"]["id"]["S"]
    return next((index for index, ids in enumerate(SHARDS.values()) if product_id in ids), 0)
