"""Our consumer and its peers, each draining one shard's backlog under the poller model. Times are virtual."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cache
from random import Random
from typing import Any, NamedTuple

from aws_lambda_powertools.utilities.batch import BatchProcessor, EventType, process_partial_response

from resilient_stream_runtime import Change, Delivery, record_handler
from resilient_stream_runtime.settings import RELAY_MEMORY_MB
from resilient_stream_tools.testing import (
    Assumptions,
    Costs,
    Driver,
    MappingSettings,
    ModelConsumer,
    ModelFunction,
    ModelSink,
    ModelStream,
    ModelTable,
    Poller,
    VirtualClock,
)
from resilient_stream_tools.testing.function import Handler

from . import inputs, synth_app
from .harness import require
from .incidents.simulation import BISECTING_MAPPING
from .inputs import Event, Item, Shape
from .pricing import compute_consumer_cost, compute_function_cost
from .relay_cpu import CpuTime, measure_relay_cpu
from .synth_app import Template

HANDLER_SECONDS = 0.001
COSTS = Costs()
PLAIN_MAPPING = MappingSettings()
PARALLEL_MAPPING = replace(BISECTING_MAPPING, parallelization_factor=10)

HandlerFactory = Callable[[ModelSink], Handler]


class Workload(NamedTuple):
    items: list[Item]
    shape: Shape
    poison: frozenset[str] = frozenset()
    handler_seconds: float = HANDLER_SECONDS

    @staticmethod
    def generate(shape: Shape, rng: Random, ids: Iterable[str], **options: Any) -> Workload:
        return Workload(inputs.generate_items(shape, rng, ids), shape, **options)


class Result(NamedTuple):
    rate: float
    invocations: int
    redelivered: int
    unapplied: int
    lost: int
    p99: float
    usd: float

    def __str__(self) -> str:
        p99 = "never" if math.isinf(self.p99) else f"{self.p99:,.1f} s"
        return (
            f"{self.rate:,.4g} healthy/s, p99 {p99}, {self.invocations:,} invocations, "
            f"{self.redelivered:,} healthy redelivered, {self.unapplied:,} healthy never applied, {self.lost:,} lost"
        )


class TimedSink(ModelSink):
    def __init__(self, clock: VirtualClock, workload: Workload) -> None:
        super().__init__(clock, latency=workload.handler_seconds)
        self.clock = clock
        self.first_applied_at: dict[int, float] = {}
        for item_id in workload.poison:
            self.poison(item_id)

    def _write_item(self, item_id: str, value: Any, version: int | None) -> None:
        super()._write_item(item_id, value, version)
        self.first_applied_at.setdefault(int(value["n"]), self.clock.now())


class CountingHandler:
    """Wraps a handler and counts the deliveries of each change."""

    def __init__(self, handler: Handler) -> None:
        self._handler = handler
        self.delivery_counts: Counter[int] = Counter()

    def __call__(self, event: Event, context: object) -> Any:
        self.delivery_counts.update(int(record["dynamodb"]["NewImage"]["n"]["N"]) for record in event["Records"])
        return self._handler(event, context)


def require_order(writes: Iterable[tuple[str, int]]) -> None:
    """Fail the benchmark if `writes`, which are (item id, `n`) pairs, are out of order for any item."""
    indexes_by_item = defaultdict(list)
    for item_id, index in dict.fromkeys(writes):
        indexes_by_item[item_id].append(index)
    require(all(indexes == sorted(indexes) for indexes in indexes_by_item.values()), "an item's changes were reordered")


def measure_drain(
    workload: Workload,
    table: ModelTable,
    poller: Poller,
    sink: TimedSink,
    handler: CountingHandler,
    run: Callable[[], object],
    get_cost: Callable[[], float],
) -> Result:
    start = sink.clock.now()
    for item in workload.items:
        table.put(item)
    run()
    require_order((item_id, item["n"]) for item_id, item in sink.applied)
    healthy_indexes = [item["n"] for item in workload.items if item["id"] not in workload.poison]
    delays = sorted(sink.first_applied_at.get(index, math.inf) - start for index in healthy_indexes)
    dropped_indexes = [index for index, record in enumerate(poller.history) if record.fate in ("dropped", "trimmed")]
    end = max(record.settled_at for record in poller.history if record.settled_at is not None)
    return Result(
        rate=len(sink.first_applied_at) / (end - start),
        invocations=int(poller.metrics.total("Invocations")),
        redelivered=sum(handler.delivery_counts[index] > 1 for index in healthy_indexes),
        unapplied=len(healthy_indexes) - len(sink.first_applied_at),
        lost=sum(index not in sink.first_applied_at for index in dropped_indexes),
        p99=delays[math.ceil(0.99 * len(delays)) - 1],
        usd=get_cost(),
    )


@cache
def synthesize_our_template(delivery: Delivery, fan_out: int = 1) -> Template:
    return synth_app.synthesize_template(synth_app.import_our_construct(), delivery=delivery, fan_out=fan_out)


def disable_automatic_replay(consumer: ModelConsumer) -> None:
    """Stop the schedule, and the queue through which the relay starts replay."""
    consumer.faults.schedule_stopped = consumer.faults.intake_stalled = True


def run_ours(
    workload: Workload, create_handler: HandlerFactory, delivery: Delivery = Delivery.EVERY_CHANGE, *, fan_out: int = 1
) -> Result:
    clock = VirtualClock()
    sink = TimedSink(clock, workload)
    handler = CountingHandler(create_handler(sink))
    consumer = ModelConsumer(handler, synthesize_our_template(delivery, fan_out), clock=clock, costs=COSTS)
    disable_automatic_replay(consumer)  # Replay runs independently of the stream, and the peers have none.
    cpu = measure_relay_cpu(workload.shape, fan_out).scale_to_memory(RELAY_MEMORY_MB)
    add_relay_cpu_time(consumer, cpu, 10 if fan_out == 1 else math.inf)
    result = measure_drain(
        workload, consumer.table, consumer.poller, sink, handler, consumer.run, lambda: compute_consumer_cost(consumer)
    )
    require(consumer.parked.keys() == workload.poison and not result.unapplied, "the wrong records were parked")
    return result


def add_relay_cpu_time(consumer: ModelConsumer, cpu: CpuTime, measured_call_count: float) -> None:
    """Add `cpu` to each relay invocation. Calls beyond `measured_call_count`, from bisection, each add `one_record`."""
    assert consumer.relay_function
    relay_handler, function = consumer.relay_function.handler, consumer.function

    def handle_with_cpu_time(event: Event, context: object) -> Any:
        previous_invocations = function.invocations
        consumer.clock.sleep(cpu.one_record + cpu.per_record * (len(event["Records"]) - 1))
        response = relay_handler(event, context)
        consumer.clock.sleep(cpu.one_record * max(0, function.invocations - previous_invocations - measured_call_count))
        return response

    consumer.relay_function.handler = handle_with_cpu_time


def run_peer(
    workload: Workload,
    create_handler: HandlerFactory,
    settings: MappingSettings,
    assumptions: Assumptions | None = None,
) -> Result:
    clock = VirtualClock()
    stream, sink = ModelStream(clock), TimedSink(clock, workload)
    poller = Poller(stream, settings, assumptions=assumptions)
    handler = CountingHandler(create_handler(sink))
    function = ModelFunction(handler, clock, costs=COSTS, metrics=poller.metrics)
    run = Driver(poller, function, clock).run
    return measure_drain(
        workload, ModelTable(stream), poller, sink, handler, run, lambda: compute_function_cost(function, 512)
    )


def create_decorated_handler(sink: ModelSink) -> Handler:
    return record_handler(sink.apply)


def create_plain_handler(sink: ModelSink) -> Handler:
    def handler(event: Event, _context: object) -> None:
        for record in event["Records"]:
            sink.apply(Change(record))

    return handler


def create_powertools_handler(sink: ModelSink) -> Handler:
    def write_record(record: Any) -> None:
        sink.upsert(record.dynamodb.keys["id"], record.dynamodb.new_image)

    # The processor is stateful, and on Lambda each concurrent batch runs in a separate process.
    return lambda event, context: process_partial_response(
        event, write_record, BatchProcessor(EventType.DynamoDBStreams), context
    )
