"""Throughput of a handler that is bound by sink latency. Every side preserves per-item order."""

from __future__ import annotations

import contextlib
import json
import time
import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from random import Random
from typing import Any

import aiohttp
import urllib3
from aws_lambda_powertools.utilities.batch import BatchProcessor, EventType, process_partial_response

from resilient_stream_runtime import Change, Delivery, record_handler
from resilient_stream_runtime.model.chunks import chunk_by_count
from resilient_stream_runtime.model.values import JsonObject
from resilient_stream_tools.testing import ModelStream, ModelTable, VirtualClock, stream_event, stream_record

from . import inputs
from .harness import Options, Row, measure_medians, measure_seconds, require
from .http_server import SINK_LATENCY_SECONDS, start_http_server
from .in_process_relay import HANDLER_THREAD, InProcessRelay
from .incidents.simulation import BISECTING_MAPPING
from .inputs import Item
from .runtime_cost import SUCCESS_RESPONSE
from .simulated_sides import (
    COSTS,
    PARALLEL_MAPPING,
    HandlerFactory,
    Workload,
    create_plain_handler,
    create_powertools_handler,
    require_order,
    run_ours,
    run_peer,
)

CONCURRENCY, FAN_OUT = 100, 32

Deliver = Callable[[list[JsonObject]], None]

HANDLER_FACTORIES: dict[str, HandlerFactory] = {
    "def": lambda sink: record_handler(concurrency=CONCURRENCY)(sink.apply),
    "async def": lambda sink: record_handler(concurrency=CONCURRENCY)(sink.apply_async),
}


def run_group(options: Options) -> Iterator[Row]:
    rng = inputs.create_rng(options)
    yield Row("settings", f"concurrency={CONCURRENCY}, or fan_out={FAN_OUT}; events of 100")
    for size in (options.scale_size(1000), options.scale_size(10_000)):
        for name, ids in (
            ("uniform", inputs.generate_uniform_ids(rng, size)),
            ("Zipf", inputs.generate_zipf_ids(rng, size)),
        ):
            workload = Workload.generate(inputs.generate_product, rng, ids, handler_seconds=SINK_LATENCY_SECONDS)
            yield from run_simulated(f"{name}, {size:,}", workload, is_uniform=name == "uniform")
    yield from run_on_real_clock(options, rng)


def build_rate_row(label: str, our_rate: float, peer_rate: float, target: float | None = None) -> Row:
    return Row(label, f"{our_rate:,.0f} / {peer_rate:,.0f} records/s", our_rate / peer_rate, target)


def compare_with_peers(
    label: str, our_rate: float, peer_rates: Sequence[float], items: list[Item], *, is_uniform: bool
) -> Iterator[Row]:
    """`peer_rates` are the rates of Powertools with a parallelization factor of 1 and of 10."""
    yield build_rate_row(f"{label} / Powertools in order", our_rate, peer_rates[0], 20 if is_uniform else None)
    yield build_rate_row(f"{label} / the same in 10 lanes", our_rate, peer_rates[1], 2.5 if is_uniform else None)
    if not is_uniform:
        hottest_key_count = max(Counter(item["id"] for item in items).values())
        max_rate = len(items) / (hottest_key_count * SINK_LATENCY_SECONDS)
        yield build_rate_row(f"{label} / the hottest key's limit", our_rate, max_rate, 0.8)


def run_simulated(label: str, workload: Workload, *, is_uniform: bool) -> Iterator[Row]:
    peer_rates = [
        run_peer(workload, create_powertools_handler, settings).rate
        for settings in (BISECTING_MAPPING, PARALLEL_MAPPING)
    ]
    for name, create_handler in HANDLER_FACTORIES.items():
        our_rate = run_ours(workload, create_handler).rate
        yield from compare_with_peers(f"{label}: {name}", our_rate, peer_rates, workload.items, is_uniform=is_uniform)
    our_rate = run_ours(workload, create_plain_handler, fan_out=FAN_OUT).rate
    peer_rate = run_peer(workload, create_plain_handler, PARALLEL_MAPPING).rate
    yield build_rate_row(f"{label}: plain, fan_out / 10 lanes", our_rate, peer_rate, 2 if is_uniform else None)


def run_on_real_clock(options: Options, rng: Random) -> Iterator[Row]:
    """Invocations and store reads sleep in real time. Everything except the sink runs in this process."""
    with start_http_server() as url, contextlib.closing(HttpSink(url)) as sink:
        sides: dict[str, Deliver] = {
            "in order": partial(deliver_with_powertools, sink),
            "10 lanes": partial(deliver_with_parallel_powertools, sink),
            "def": create_relay_delivery(lambda change: sink.write(change.new)),
            "async def": create_relay_delivery(sink.write_async),
        }
        for name, generate_ids in (("uniform", inputs.generate_uniform_ids), ("Zipf", inputs.generate_zipf_ids)):
            items = inputs.generate_items(inputs.generate_product, rng, generate_ids(rng, options.scale_size(2000)))
            table = ModelTable(ModelStream(VirtualClock()))
            records = [entry.record for entry in map(table.put, items) if entry]
            measurements = {side: partial(measure_rate, deliver, records, sink) for side, deliver in sides.items()}
            # With sequential processing the rate is independent of the record count.
            measurements["in order"] = partial(measure_rate, sides["in order"], records[:100], sink)
            rates = measure_medians(measurements, range(3))
            peer_rates = rates["in order"], rates["10 lanes"]
            for side in HANDLER_FACTORIES:
                label = f"real clock, {name}: {side}"
                yield from compare_with_peers(label, rates[side], peer_rates, items, is_uniform=name == "uniform")


class HttpSink:
    def __init__(self, url: str) -> None:
        self._url = url
        self._pool = urllib3.PoolManager(maxsize=CONCURRENCY)
        self._session: aiohttp.ClientSession | None = None

    def write(self, item: Any) -> None:
        self._pool.request("PUT", f"{self._url}/items/{item['id']}", body=str(item["n"]))

    async def write_async(self, change: Change) -> None:
        assert change.new
        self._session = self._session or aiohttp.ClientSession()
        async with self._session.put(f"{self._url}/items/{change.id}", data=str(change.new["n"])):
            pass

    def pop_writes(self) -> list[tuple[str, int]]:
        return [(item_id, index) for item_id, index in self._pool.request("DELETE", f"{self._url}/items").json()]

    def close(self) -> None:
        """Close the session from inside a handler, because it belongs to the decorators' event loop."""

        async def close_session(_change: Change) -> None:
            if self._session:
                await self._session.close()

        event = stream_event(stream_record({"id": "last"}, new={}))
        HANDLER_THREAD.submit(record_handler(close_session), event, None).result()


def measure_rate(deliver: Deliver, records: list[JsonObject], sink: HttpSink, _round: int) -> float:
    seconds = measure_seconds(deliver, records)
    writes = sink.pop_writes()
    require(len(writes) == len(records), "a record was skipped or repeated")
    require_order(writes)
    return len(records) / seconds


def deliver_with_powertools(sink: HttpSink, records: list[JsonObject]) -> None:
    processor = BatchProcessor(EventType.DynamoDBStreams)
    for batch in chunk_by_count(records, 100):
        time.sleep(COSTS.invoke)
        event = json.loads(json.dumps(stream_event(*batch)))
        process_partial_response(event, lambda record: sink.write(record.dynamodb.new_image), processor, None)


def deliver_with_parallel_powertools(sink: HttpSink, records: list[JsonObject]) -> None:
    partitions: list[list[JsonObject]] = [[] for _ in range(10)]
    for record in records:
        partitions[zlib.crc32(record["dynamodb"]["Keys"]["id"]["S"].encode()) % 10].append(record)
    with ThreadPoolExecutor(10) as pool:
        list(pool.map(partial(deliver_with_powertools, sink), partitions))


def create_relay_delivery(function: Callable[[Change], Any]) -> Deliver:
    relay = InProcessRelay(record_handler(concurrency=CONCURRENCY)(function), Delivery.EVERY_CHANGE, 100, COSTS)

    def deliver(records: list[JsonObject]) -> None:
        for batch in chunk_by_count(records, 1000):
            require(relay(json.loads(json.dumps(stream_event(*batch))), None) == SUCCESS_RESPONSE, "a handler failed")

    return deliver
