"""Compares replay and resync with a loop that invokes the handler function once per record."""

from __future__ import annotations

import inspect
import json
import multiprocessing
import time
import tracemalloc
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from typing import Any, NamedTuple

from resilient_stream_consumer import ResilientStreamConsumer
from resilient_stream_runtime import Change, Delivery, record_handler
from resilient_stream_runtime.model.chunks import chunk_by_count
from resilient_stream_runtime.model.errors import Cause, CauseKind
from resilient_stream_runtime.model.record import StreamRecord
from resilient_stream_runtime.model.values import Image, JsonObject, encode_image
from resilient_stream_runtime.ports import InvokeResponse
from resilient_stream_runtime.replay.router import RequestRouter
from resilient_stream_runtime.settings import RelaySettings, ReplaySettings
from resilient_stream_runtime.store import DeadLetter, SchedulerState, build_item_sequence_id
from resilient_stream_runtime.store.backend import Write
from resilient_stream_runtime.store.serialization import serialize_state
from resilient_stream_runtime.wiring import build_dependencies
from resilient_stream_tools.testing import Faults, ModelStream, VirtualClock
from resilient_stream_tools.testing.consumer_config import ConsumerConfig
from resilient_stream_tools.testing.memory_adapters import MemoryDeployment, MemoryFailureSource
from resilient_stream_tools.testing.metering import Meter, MeteredBackend, MeteredTable
from resilient_stream_tools.testing.records import build_record

from . import inputs
from .harness import Options, Row, measure_seconds, require
from .off_heap_adapters import GeneratedTable, SqliteBackend
from .simulated_sides import COSTS, synthesize_our_template

HANDLER_SECONDS = 0.0001
BAD_DEPLOY_CAUSE = Cause(CauseKind.ERROR, "KeyError", "'price'")
UNLIMITED_RATE = 10**9


class Result(NamedTuple):
    seconds: float  # virtual
    cpu_seconds: float
    peak_bytes: int


class HandlerFunction:
    """The handler function. Unlike `ModelFunction`, it keeps no logs or metrics, which would count as memory use."""

    def __init__(self, clock: VirtualClock) -> None:
        self.clock, self.applied_count = clock, 0
        self._handler = record_handler(self._apply_change)

    def _apply_change(self, change: Change) -> None:
        self.applied_count += bool(change.new)
        self.clock.sleep(HANDLER_SECONDS)

    def read_timeout_seconds(self) -> int:
        return 60

    def invoke(self, event: bytes, wait_seconds: int) -> InvokeResponse:
        self.clock.sleep(COSTS.invoke)
        return InvokeResponse(self._handler(json.loads(event), None))


class Job:
    def __init__(self, settings: ReplaySettings, count: int, image: Image) -> None:
        self.count, self.clock, self.table = count, VirtualClock(), GeneratedTable(count, image)
        self.settings, self.function, self._backend = settings, HandlerFunction(self.clock), SqliteBackend()
        meter = Meter(self.clock, COSTS)
        dependencies = build_dependencies(
            "bench",
            clock=self.clock,
            backend=MeteredBackend(self._backend, meter, Faults()),
            table=MeteredTable(self.table, meter),
            function=self.function,
            write_line=len,
        )
        relay = RelaySettings("bench", settings.delivery, "", "", 0, 0, 0, settings.table)
        self.store, self.deployment = dependencies.store, MemoryDeployment(self.clock.now(), relay=relay)
        self._router = RequestRouter(settings, dependencies, self.create_failure_source(), self.deployment)

    def create_failure_source(self) -> MemoryFailureSource:
        return MemoryFailureSource(ModelStream(self.clock))

    def generate_records(self) -> Iterator[JsonObject]:
        for index in range(self.count):
            image, arn = self.table.build_image(index), self.settings.stream_arn
            sequence_number = str(10**20 + index)
            yield build_record({"id": image["id"]}, image, None, arn=arn, sequence_number=sequence_number, created_at=0)

    def park_records(self) -> None:
        create_dead_letter = (
            DeadLetter.create_dirty if self.settings.delivery == Delivery.LATEST_STATE else DeadLetter.create_ordered
        )
        store = self.store
        store.park(create_dead_letter(StreamRecord(record), BAD_DEPLOY_CAUSE) for record in self.generate_records())
        # Simulate dead letters that have failed replay and are not due for four hours.
        for sequence_ids in chunk_by_count(map(build_item_sequence_id, map(str, range(self.count))), 99):
            states = (
                state._replace(retry=state.retry._replace(attempt_count=9, next_attempt_at=state.due_at + 4 * 3600))
                for state in store.read_states(sequence_ids).values()
            )
            self._backend.commit([Write(row.key, row) for row in map(serialize_state, states)])
        store.coordination.save_scheduler(SchedulerState(deployment="bad-deployment"))

    def send_request(self, **event: Any) -> dict[str, Any]:
        return self._router.handle(event, self.settings.replay_timeout)

    def replay(self) -> None:
        """The fix is deployed just after a scheduled run. The measured time includes the waits between runs."""
        start = self.clock.now()
        self.clock.sleep(60)
        while self.send_request(action="scheduled")["backlog"]:
            require(self.clock.now() - start < 24 * 3600, "replay did not finish within 24 hours")
            self.clock.sleep(60 - (self.clock.now() - start) % 60)

    def resync(self) -> None:
        sizing = {"segments": 1, "concurrency": 1, "items_per_second": self.settings.records_per_second}
        [task] = self.send_request(action="plan_resync", execution="bench", input={}, **sizing)["tasks"]
        while not task["done"]:
            task = self.send_request(**task)

    def invoke_per_record(self) -> None:
        """The baseline. Only its invocations take time: reading and deleting dead letters is not simulated."""
        for record in self.generate_records():
            self.function.invoke(json.dumps({"Records": [record]}).encode(), wait_seconds=60)


Action = Callable[[Job], None]


def run_job(action: Action, settings: ReplaySettings, count: int, image: Image, *, is_traced: bool = False) -> Result:
    job = Job(settings, count, image)
    if action is Job.replay:
        job.park_records()
    start = job.clock.now()
    if is_traced:
        tracemalloc.start()
    cpu_seconds = measure_seconds(action, job, timer=time.process_time)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    require(job.function.applied_count == count, "a record was skipped or repeated")
    return Result(job.clock.now() - start, cpu_seconds, peak_bytes)


def run_group(options: Options) -> Iterator[Row]:
    image = encode_image(inputs.generate_product(inputs.create_rng(options)))
    sizes = options.scale_size(10_000), options.scale_size(100_000)
    traced_sizes = sizes[0], sizes[1] // 2
    settings = {delivery: ConsumerConfig(synthesize_our_template(delivery), "", None).replay for delivery in Delivery}
    resync_rate = inspect.signature(ResilientStreamConsumer.add_resync).parameters["items_per_second"].default
    jobs: list[tuple[Action, ReplaySettings]] = [(Job.replay, default) for default in settings.values()]
    jobs.append((Job.resync, settings[Delivery.LATEST_STATE]._replace(records_per_second=resync_rate)))
    yield Row("costs in seconds", f"handler {HANDLER_SECONDS} per record, {COSTS}")
    # No result is wall time, and tracing memory is slow, so two jobs run in parallel.
    with ProcessPoolExecutor(2, mp_context=multiprocessing.get_context("spawn")) as pool:

        def submit_jobs(
            action: Action, settings: ReplaySettings, sizes: Sequence[int] = sizes, *, is_traced: bool = False
        ) -> dict[int, Future[Result]]:
            return {count: pool.submit(run_job, action, settings, count, image, is_traced=is_traced) for count in sizes}

        peer = submit_jobs(Job.invoke_per_record, settings[Delivery.LATEST_STATE])
        cases = {
            f"{action.__name__}, {default.delivery}": (
                peer,
                submit_jobs(action, default),
                submit_jobs(action, default._replace(records_per_second=UNLIMITED_RATE), traced_sizes, is_traced=True),
            )
            for action, default in jobs
        }
        for label, sides in cases.items():
            yield from compare_results(label, *({size: job.result() for size, job in side.items()} for side in sides))


def compare_results(
    label: str, peer: dict[int, Result], limited: dict[int, Result], unlimited: dict[int, Result]
) -> Iterator[Row]:
    small, large = peer
    for count in (small, large):
        figures = f"one by one {peer[count].seconds:,.0f} s / ours {limited[count].seconds:,.1f} s"
        # With a small backlog, the wait for the schedule dominates the time.
        target = 15 if count == large or label.startswith("resync") else None
        yield Row(f"{label}, {count:,}", figures, peer[count].seconds / limited[count].seconds, target)
    sizes = f"{large:,} / {small:,}"
    large_us, small_us = (limited[count].cpu_seconds / count * 1e6 for count in (large, small))
    figures = f"{large_us:.0f} / {small_us:.0f} µs"
    yield Row(f"  CPU time per record: {sizes}", figures, large_us / small_us, at_most=1.5)
    small, large = unlimited
    large_mb, small_mb = (unlimited[count].peak_bytes / 1e6 for count in (large, small))
    figures = f"{large_mb:.1f} / {small_mb:.1f} MB"
    yield Row(f"  peak memory: {large:,} / {small:,}", figures, large_mb / small_mb, at_most=1.5)
