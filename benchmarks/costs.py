"""The cost of healthy records, from the test kit's metered requests, capacity units, durations and logs."""

from __future__ import annotations

from collections.abc import Iterator

from resilient_stream_runtime import Delivery, record_handler
from resilient_stream_tools.testing import ModelConsumer, ModelSink, VirtualClock

from . import inputs
from .concurrency import HANDLER_FACTORIES
from .harness import Options, Row, require
from .http_server import SINK_LATENCY_SECONDS
from .incidents.simulation import BISECTING_MAPPING
from .simulated_sides import (
    PLAIN_MAPPING,
    Result,
    Workload,
    create_plain_handler,
    create_powertools_handler,
    disable_automatic_replay,
    run_ours,
    run_peer,
    synthesize_our_template,
)


def run_group(options: Options) -> Iterator[Row]:
    rng = inputs.create_rng(options)
    for delivery in Delivery:
        for parked_count, target in ((0, 2), (1000, 10)):
            units = max(measure_read_units(delivery, parked_count, batch_size) for batch_size in (1, 10, 1000))
            yield Row(
                f"{delivery}, {parked_count:,} other keys parked: reads", "units an invocation", units, at_most=target
            )
    for shape in (inputs.generate_counter, inputs.generate_product, inputs.generate_order):
        fast_workload = Workload.generate(shape, rng, inputs.generate_distinct_ids(options.scale_size(5000)))
        ours, peer = (
            run_ours(fast_workload, create_plain_handler),
            run_peer(fast_workload, create_plain_handler, PLAIN_MAPPING),
        )
        yield build_cost_row(
            f"{inputs.get_shape_name(shape)}, 1 ms: ours / a plain mapping", fast_workload, ours, peer, 2.5
        )
        slow_workload = fast_workload._replace(handler_seconds=SINK_LATENCY_SECONDS)
        ours, peer = (
            run_ours(slow_workload, HANDLER_FACTORIES["def"]),
            run_peer(slow_workload, create_powertools_handler, BISECTING_MAPPING),
        )
        yield build_cost_row(
            f"{inputs.get_shape_name(shape)}, 20 ms: concurrency / Powertools", slow_workload, ours, peer, 0.333
        )
    single_record = fast_workload._replace(items=fast_workload.items[:1])
    ours, peer = (
        run_ours(single_record, create_plain_handler),
        run_peer(single_record, create_plain_handler, PLAIN_MAPPING),
    )
    yield build_cost_row("one record a batch, 1 ms: ours / a plain mapping", single_record, ours, peer, None)


def build_cost_row(label: str, workload: Workload, ours: Result, peer: Result, target: float | None) -> Row:
    figures = " / ".join(f"{side.usd * 10**6 / len(workload.items):.3f}" for side in (ours, peer))
    return Row(label, f"{figures} USD a million records", ours.usd / peer.usd, at_most=target)


def measure_read_units(delivery: Delivery, parked_count: int, batch_size: int) -> float:
    """Return the maximum read units of five invocations, in the minute after `parked_count` other keys were parked."""
    sink = ModelSink(clock := VirtualClock())
    consumer = ModelConsumer(record_handler(sink.apply), synthesize_our_template(delivery), clock=clock)
    disable_automatic_replay(consumer)  # Only the relay's reads are measured.
    for index in range(parked_count):
        sink.poison(f"bad{index}")
        consumer.table.put({"id": f"bad{index}"})
    consumer.run(30)
    require(len(consumer.parked) == parked_count, "the wrong records were parked")
    units = []
    for invocation in range(5):
        previous_units = consumer.units["read"]
        for index in range(batch_size):
            consumer.table.put({"id": f"{invocation}/{index}"})
        consumer.run(40 if invocation % 2 else 1)
        units.append(consumer.units["read"] - previous_units)
    return max(units)
