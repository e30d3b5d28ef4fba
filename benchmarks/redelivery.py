"""Measures `redeliver` from its preview to the last delivery, with the command's client and the replay function."""

from __future__ import annotations

import json
import multiprocessing
import tracemalloc
from collections.abc import Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import Any, NamedTuple

from resilient_stream_runtime import Delivery
from resilient_stream_runtime.model.record import StreamRecord
from resilient_stream_runtime.model.values import Image, encode_image
from resilient_stream_runtime.ports import StreamPage
from resilient_stream_runtime.replay import requests
from resilient_stream_runtime.settings import ReplaySettings
from resilient_stream_tools.key_selection import KeySelection
from resilient_stream_tools.redelivery.client import RedeliveryClient
from resilient_stream_tools.redelivery.estimates import MappingBudget
from resilient_stream_tools.redelivery.report import RedeliveryPhase
from resilient_stream_tools.testing import ModelStream, VirtualClock
from resilient_stream_tools.testing.consumer_config import ConsumerConfig
from resilient_stream_tools.testing.memory_adapters import MemoryFailureSource
from resilient_stream_tools.testing.records import build_record

from . import inputs
from .harness import Options, Row, require
from .off_heap_adapters import GeneratedTable
from .replay import Job
from .simulated_sides import synthesize_our_template

GET_RECORDS_SECONDS = 0.05
SCHEDULE_SECONDS = 60
_POLL_SECONDS = 0.1
_FIRST_SEQUENCE_NUMBER = 10**20


class Result(NamedTuple):
    """Times are virtual."""

    seconds: float
    enqueue_seconds: float
    peak_bytes: int


class GeneratedStream(MemoryFailureSource):
    """One shard with an insert for each item of `table`. A page is created when it is read, and is not retained."""

    def __init__(self, clock: VirtualClock, table: GeneratedTable, record_count: int) -> None:
        super().__init__(ModelStream(clock))
        self._clock, self._table, self._record_count, self._created_at = clock, table, record_count, clock.now()

    def list_shards(self, stream_arn: str) -> Mapping[str, str]:
        return {"shard": ""}

    def read_page(self, stream_arn: str, shard_id: str, after: str, since: int) -> StreamPage:
        self._clock.sleep(GET_RECORDS_SECONDS)
        first_index = int(after) - _FIRST_SEQUENCE_NUMBER + 1 if after else 0
        indexes = range(first_index, self._record_count)[: self.page_size]
        return StreamPage([self._build_record(stream_arn, index) for index in indexes], is_last=not indexes)

    def _build_record(self, arn: str, index: int) -> StreamRecord:
        # As in a parsed response, the records share no values.
        image, number = json.loads(json.dumps(self._table.build_image(index))), str(_FIRST_SEQUENCE_NUMBER + index)
        keys = {"id": image["id"]}
        return StreamRecord(
            build_record(keys, image, None, arn=arn, sequence_number=number, created_at=self._created_at)
        )


class RedeliveryJob(Job):
    """Invocations run one at a time. In Lambda each has its own process, but here they would share the traced heap."""

    is_running = False

    def create_failure_source(self) -> GeneratedStream:
        self.stream = GeneratedStream(self.clock, self.table, self.count)
        return self.stream

    def request(self, request: requests.Action) -> dict[str, Any]:
        while self.is_running:
            self.clock.sleep(_POLL_SECONDS)
        self.is_running = True
        try:
            return self.send_request(**requests.to_event(request))
        finally:
            self.is_running = False

    def start_scheduled_run(self) -> None:
        self.clock.start(partial(self.request, requests.Scheduled()))


def measure_redelivery(settings: ReplaySettings, count: int, image: Image, page_size: int = 1000) -> Result:
    """`page_size` defaults to the maximum of GetRecords."""
    job = RedeliveryJob(settings, count, image)
    job.stream.page_size, clock, started_at = page_size, job.clock, job.clock.now()
    reported_at: dict[RedeliveryPhase, float] = {}
    client = RedeliveryClient(
        job.request,
        job.start_scheduled_run,
        lambda: MappingBudget(None, None, 0),
        job.store,
        clock,
        KeySelection([], None),
        new_event_ids=False,
        on_progress=lambda report: reported_at.update({report.phase: clock.now()}),
    )
    tracemalloc.start()
    future = clock.run_in_background(lambda: client.execute(client.plan(started_at, may_attach=True)))
    while not future.done():
        job.start_scheduled_run()
        clock.wait_for_any([future], SCHEDULE_SECONDS)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    require(future.result().is_complete and job.function.applied_count == count, "a record was skipped or repeated")
    redelivery = job.store.redeliveries.load()
    assert redelivery is not None
    enqueue_seconds = reported_at[RedeliveryPhase.ENQUEUING] - max(redelivery.ready_at, redelivery.started_at)
    return Result(clock.now() - started_at, enqueue_seconds, peak_bytes)


def run_group(options: Options) -> Iterator[Row]:
    image = encode_image(inputs.generate_product(inputs.create_rng(options)))
    small, large = sizes = options.scale_size(10_000), options.scale_size(100_000)
    settings = ConsumerConfig(synthesize_our_template(Delivery.EVERY_CHANGE), "", None).replay
    # No result is wall time, and tracing memory is slow, so the sizes run in parallel.
    with ProcessPoolExecutor(2, mp_context=multiprocessing.get_context("spawn")) as pool:
        results = dict(zip(sizes, pool.map(partial(measure_redelivery, settings, image=image), sizes), strict=True))
    for count, result in results.items():
        figures = f"{result.seconds:,.0f} s in all; enqueues {count / result.enqueue_seconds:,.0f} records a second"
        yield Row(f"redeliver, {count:,}", figures)
    large_mb, small_mb = (results[count].peak_bytes / 1e6 for count in (large, small))
    figures = f"{large_mb:.1f} / {small_mb:.1f} MB"
    yield Row(f"  peak memory: {large:,} / {small:,}", figures, large_mb / small_mb, at_most=1.5)
