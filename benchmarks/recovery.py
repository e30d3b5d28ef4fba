"""With default settings and no operator: recovery time after a fix, and the cost of permanently failing records."""

from __future__ import annotations

import multiprocessing
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor

from resilient_stream_runtime import Delivery, RetryLater, record_handler
from resilient_stream_tools.testing import ModelConsumer, ModelSink, VirtualClock

from . import inputs
from .harness import Options, Row, require
from .inputs import Item
from .pricing import USD_PER_UNIT, compute_consumer_cost
from .simulated_sides import HANDLER_SECONDS, synthesize_our_template
from .synth_app import Template

HOUR, DAY = 3600, 86_400
# The retry interval is a fifth of a dead letter's age, at most a day. So the seventh day has exactly one retry.
SIMULATED_DAYS = 7


def create_failing_consumer(
    template: Template, error: type[Exception], items: list[Item]
) -> tuple[ModelConsumer, ModelSink]:
    sink = ModelSink(clock := VirtualClock(), latency=HANDLER_SECONDS)
    consumer = ModelConsumer(record_handler(sink.apply), template, clock=clock)
    sink.outage(error=error)
    for item in items:
        consumer.table.put(item)
    return consumer, sink


def estimate_monthly_cost(template: Template, error: type[Exception], items: list[Item]) -> float:
    """By the last simulated day each dead letter is retried daily, so that day is extrapolated to the full month."""
    consumer, _ = create_failing_consumer(template, error, items)
    consumer.run((SIMULATED_DAYS - 1) * DAY)
    initial_cost = compute_consumer_cost(consumer)
    consumer.run(DAY)
    require(len(consumer.parked) == len(items), "some dead letters are not in the store")
    return initial_cost + (30 - SIMULATED_DAYS + 1) * (compute_consumer_cost(consumer) - initial_cost)


def measure_recovery_seconds(template: Template, items: list[Item]) -> float:
    consumer, sink = create_failing_consumer(template, KeyError, items)
    consumer.run(2 * HOUR + 1)  # The schedule has just run.
    sink.restore()
    consumer.handler = record_handler(sink.apply)
    fixed_at = consumer.clock.now()
    while len(sink.items) < len(items):
        require(consumer.clock.now() - fixed_at < DAY, "the dead letters were not replayed within a day")
        consumer.run(1)
    return consumer.clock.now() - fixed_at


def estimate_monthly_read_cost(template: Template) -> float:
    """Return the monthly cost of store reads at 1,000 records per second, polled four times per second."""
    consumer = ModelConsumer(lambda event, context: None, template)
    for poll in range(4 * 50):
        for index in range(250):
            consumer.table.put({"id": f"{poll}/{index}"})
        consumer.run(0.25)
    return consumer.units["read"] * USD_PER_UNIT["read"] * 30 * DAY / 50


def run_group(options: Options) -> Iterator[Row]:
    rng, shape = inputs.create_rng(options), inputs.generate_product
    items = [shape(rng) | {"id": f"p{index}"} for index in range(options.scale_size(10_000))]
    failing_items = items[: len(items) // 2]
    every_change, latest_state = (
        synthesize_our_template(delivery) for delivery in (Delivery.EVERY_CHANGE, Delivery.LATEST_STATE)
    )
    with ProcessPoolExecutor(2, mp_context=multiprocessing.get_context("spawn")) as pool:
        costs = {
            "KeyError, EVERY_CHANGE": pool.submit(estimate_monthly_cost, every_change, KeyError, failing_items),
            "RetryLater, LATEST_STATE": pool.submit(estimate_monthly_cost, latest_state, RetryLater, failing_items),
        }
        recovery_seconds = pool.submit(measure_recovery_seconds, every_change, items)
        read_cost = pool.submit(estimate_monthly_read_cost, every_change)
        for name, cost in costs.items():
            label = f"{len(failing_items):,} dead letters that keep failing, {name}"
            yield Row(label, "USD a month", cost.result(), at_most=2.5)
        label = f"{len(items):,} dead letters of a 2-hour bad deploy are replayed"
        yield Row(label, "seconds after the fix", recovery_seconds.result(), at_most=120)
        yield Row("blocked-key reads at 1,000 healthy records a second", "USD a month", read_cost.result())
