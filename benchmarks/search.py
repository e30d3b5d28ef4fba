"""The reference app's handler behind the relay, writing to a real OpenSearch and a real cache."""

from __future__ import annotations

import gc
import json
import time
import uuid
from collections.abc import Callable, Iterator
from decimal import Decimal
from functools import partial
from typing import Any

from valkey import Valkey

from local import reference
from local.sinks import CacheServer, SearchServer
from resilient_stream_runtime import Delivery, batch_handler
from resilient_stream_runtime.model.chunks import chunk_by_count
from resilient_stream_tools.testing.function import Handler
from search_sync.product import parse_product
from search_sync.sync import sync_changes

from . import inputs
from .harness import Options, Row, measure_seconds, require, run_interleaved
from .in_process_relay import InProcessRelay
from .inputs import Event, Shape
from .relay_cpu import FULL_BATCH_SIZE
from .runtime_cost import SUCCESS_RESPONSE
from .search_peers import PeerFactory, create_bulk_handler, create_powertools_handler
from .simulated_sides import COSTS

Servers = tuple[SearchServer, CacheServer]


class Candidate:
    """The reference app's handler, or that of `peer`, with its own index and cache prefix.

    All candidates use the same client settings.
    """

    def __init__(self, servers: Servers, batch_size: int, peer: PeerFactory | None = None) -> None:
        search, cache = servers
        name = f"bench-{uuid.uuid4().hex}"
        self.index, self.cache = reference.create_sinks(search, cache, name, table_arn=name)
        self.index.generations.prepare_index(is_deployment=True)
        self.build_key = (lambda product_id: f"{name}:{product_id}") if peer else self.cache.build_key
        self.cache_client: Any = Valkey.from_url(cache.url)
        self.handler: Callable[[Event], object]
        if peer:
            self.handler = partial(invoke_in_batches, peer(self.index.client, self.cache_client, name), batch_size)
        else:
            handler = batch_handler(model=parse_product)(partial(sync_changes, index=self.index, cache=self.cache))
            relay = InProcessRelay(handler, Delivery.LATEST_STATE, batch_size, COSTS)
            self.handler = lambda event: relay(json.loads(json.dumps(event)), None)

    def __call__(self, event: Event) -> float:
        return measure_seconds(lambda: require(self.handler(event) == SUCCESS_RESPONSE, "a handler failed"))

    def pop_documents(self) -> reference.Documents:
        """Return the indexed documents, and delete the index and the cache keys."""
        indexed = reference.read_indexed_documents(self.index)
        keys = [self.build_key(product_id) for product_id in indexed]
        cached = [json.loads(value[10:], parse_float=Decimal) for value in self.cache_client.mget(keys)]
        require(list(indexed.values()) == cached, "index and cache differ")
        self.index.client.indices.delete(index=self.index.generations.current_index)
        self.cache_client.delete(*keys)
        return indexed


def invoke_in_batches(handler: Handler, batch_size: int, event: Event) -> object:
    """Invoke `handler` on the records of `event` in batches of `batch_size`, as a plain event source mapping would."""
    for records in chunk_by_count(event["Records"], batch_size):
        time.sleep(COSTS.invoke)
        require(handler(json.loads(json.dumps({"Records": records})), None) == SUCCESS_RESPONSE, "a peer failed")
    return SUCCESS_RESPONSE


def measure_throughput(
    servers: Servers, peer: PeerFactory, events: list[Event], batch_size: int
) -> tuple[float, float]:
    """Return the throughput of the reference app and of `peer`, in records per second."""
    candidates = {"ours": Candidate(servers, batch_size), "peer": Candidate(servers, batch_size, peer)}
    # In Lambda the heap holds one event at a time, so exclude `events` from garbage collection.
    gc.freeze()
    seconds = run_interleaved(candidates, events)
    gc.unfreeze()
    our_documents, peer_documents = (candidate.pop_documents() for candidate in candidates.values())
    require(our_documents == peer_documents, "the two handlers wrote different documents")
    record_count = sum(len(event["Records"]) for event in events)
    return record_count / sum(seconds["ours"]), record_count / sum(seconds["peer"])


def run_group(options: Options) -> Iterator[Row]:
    rng = inputs.create_rng(options)
    bulk_count, single_count = (4000, 1000) if options.quick else (15_000, 2000)
    bulk_ids, single_ids = inputs.generate_distinct_ids(bulk_count), inputs.generate_distinct_ids(single_count)

    def measure_row(
        label: str, peer: PeerFactory, shape: Shape, ids: list[str], batch_size: int, target: float | None
    ) -> Row:
        events = inputs.generate_events(shape, rng, ids, FULL_BATCH_SIZE)
        our_rate, peer_rate = measure_throughput(servers, peer, events, batch_size)
        label = f"{inputs.get_shape_name(shape)}, batches of {batch_size}: ours / {label}"
        return Row(label, f"{our_rate:,.0f} / {peer_rate:,.0f} records/s", our_rate / peer_rate, target)

    with SearchServer(for_benchmarks=True) as search, CacheServer() as cache:
        servers = search, cache
        # Warm-up: the JVM compiles the bulk and single-document paths before the measured runs.
        measure_row("", create_powertools_handler, inputs.generate_product, single_ids, 100, None)
        measure_row("", create_bulk_handler, inputs.generate_product, bulk_ids, 100, None)
        # With long documents the server is the bottleneck, so only the comparison with the bulk handler has a target.
        targets: dict[Shape, float | None] = {inputs.generate_product: 10, inputs.generate_long_product: None}
        for shape, target in targets.items():
            for batch_size in (100, 1000):
                yield measure_row("Powertools", create_powertools_handler, shape, single_ids, batch_size, target)
                yield measure_row("helpers.bulk", create_bulk_handler, shape, bulk_ids, batch_size, 0.9)
            yield measure_row(
                "helpers.bulk, Zipf", create_bulk_handler, shape, inputs.generate_zipf_ids(rng, bulk_count), 1000, 2
            )
