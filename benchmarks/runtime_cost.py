"""The runtime's overhead: per record, at import, and on the first invocation."""

from __future__ import annotations

import json
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from aws_lambda_powertools.utilities.batch import BatchProcessor, EventType, process_partial_response

import resilient_stream_runtime
from resilient_stream_runtime import Change, Delivery, record_handler
from resilient_stream_runtime.model.protocol import build_event_fields
from resilient_stream_tools.testing.function import Handler

from . import inputs
from .harness import Options, Row, measure_medians, measure_seconds, require, run_python
from .inputs import Event

SUCCESS_RESPONSE: dict[str, list[object]] = {"batchItemFailures": []}

OUR_IMPORT = "from resilient_stream_runtime import record_handler"
PEER_IMPORT = "from aws_lambda_powertools.utilities.batch import BatchProcessor, EventType, process_partial_response"
OUR_CALL = "response = record_handler(lambda change: change.keys and change.new and None)(event, None)"
PEER_CALL = (
    "response = process_partial_response(event, lambda record: record.dynamodb.keys and record.dynamodb.new_image, "
    "BatchProcessor(EventType.DynamoDBStreams), None)"
)


def run_group(options: Options) -> Iterator[Row]:
    yield from compare_per_record_cost(options)
    with tempfile.TemporaryDirectory() as layer_directory:
        # Our layer has no bytecode, and Lambda cannot cache any. The peer keeps the bytecode that pip compiled.
        source = Path(resilient_stream_runtime.__file__).parent
        shutil.copytree(source, Path(layer_directory, source.name), ignore=shutil.ignore_patterns("__pycache__"))
        yield from compare_cold_start(options, layer_directory)


def add_relay_fields(event: Event, delivery: Delivery) -> Event:
    return event | build_event_fields(delivery, is_replay=False)


@record_handler
def handle_change(change: Change) -> None:
    change.keys, change.new  # noqa: B018


def read_powertools_record(record: Any) -> None:
    record.dynamodb.keys, record.dynamodb.new_image  # noqa: B018


def measure_microseconds(handler: Handler, event: Event, _round: int) -> float:
    """Return the CPU time per record, in microseconds."""

    def invoke_handler() -> None:
        require(handler(event, None) == SUCCESS_RESPONSE, "a handler failed")

    return measure_seconds(invoke_handler, timer=time.process_time) * 1e6 / len(event["Records"])


def compare_per_record_cost(options: Options) -> Iterator[Row]:
    processor = BatchProcessor(event_type=EventType.DynamoDBStreams)

    def handle_with_powertools(event: Event, context: Any) -> object:
        return process_partial_response(
            event=event, record_handler=read_powertools_record, processor=processor, context=context
        )

    for shape in inputs.SHAPES:
        for size in (100, 1000):
            [event] = inputs.generate_events(
                shape, inputs.create_rng(options), inputs.generate_distinct_ids(size), size
            )
            sides: dict[str, Callable[[int], float]] = {
                delivery: partial(measure_microseconds, handle_change, add_relay_fields(event, delivery))
                for delivery in Delivery
            }
            sides["peer"] = partial(measure_microseconds, handle_with_powertools, event)
            cost = measure_medians(sides, range(max(5, options.scale_size(40_000 // size))))
            label = f"{inputs.get_shape_name(shape)}, batches of {size}"
            for delivery in Delivery:
                figures = f"{cost['peer']:.1f} / {cost[delivery]:.1f} µs"
                yield Row(f"{label}: Powertools / {delivery}", figures, cost["peer"] / cost[delivery], 2.5)


def compare_cold_start(options: Options, layer_directory: str) -> Iterator[Row]:
    def measure_milliseconds(code: str, event: Event, _round: int) -> float:
        # Modules that Lambda's Python runtime preloads are imported before the timer starts.
        script = (
            "import decimal, json, logging, sys, time\n"
            f"sys.path.insert(0, {layer_directory!r}); sys.dont_write_bytecode = True\n"
            f"event = json.load(sys.stdin); response = {SUCCESS_RESPONSE}; started = time.perf_counter()\n{code}\n"
            f"print((time.perf_counter() - started) * 1000); assert response == {SUCCESS_RESPONSE}"
        )
        return float(run_python("-c", script, stdin=json.dumps(event)))

    sides = {
        "our import": partial(measure_milliseconds, OUR_IMPORT, {}),
        "peer import": partial(measure_milliseconds, PEER_IMPORT, {}),
    }
    [event] = inputs.generate_events(
        inputs.generate_product, inputs.create_rng(options), inputs.generate_distinct_ids(100), 100
    )
    for delivery in Delivery:
        sides[delivery] = partial(measure_milliseconds, f"{OUR_IMPORT}\n{OUR_CALL}", add_relay_fields(event, delivery))
    sides["peer"] = partial(measure_milliseconds, f"{PEER_IMPORT}\n{PEER_CALL}", event)
    cost = measure_medians(sides, range(3 if options.quick else 15))

    ours, peer = cost["our import"], cost["peer import"]
    yield Row("import: ours / Powertools", f"{ours:.0f} / {peer:.0f} ms", ours / peer, at_most=0.4)
    for delivery in Delivery:
        ours, peer = cost[delivery], cost["peer"]
        label = f"import and first batch: {delivery} / Powertools"
        yield Row(label, f"{ours:.0f} / {peer:.0f} ms", ours / peer, at_most=0.4)
