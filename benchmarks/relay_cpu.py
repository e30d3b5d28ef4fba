"""The CPU time of the deployed relay, including boto3 and event parsing. The simulated benchmarks add it."""

from __future__ import annotations

import json
import os
import random
import statistics
import sys
import time
from collections.abc import Iterator
from functools import cache
from types import SimpleNamespace
from typing import NamedTuple

from resilient_stream_runtime.relay import entry
from resilient_stream_runtime.settings import RELAY_MEMORY_MB, RELAY_VARIABLE, RelaySettings

from . import inputs
from .harness import Options, Row, measure_seconds, require, run_python
from .http_server import start_http_server
from .inputs import Shape

MB_PER_CORE = 1769
FULL_BATCH_SIZE = 1000
_CONTEXT = SimpleNamespace(function_name="Relay", get_remaining_time_in_millis=lambda: 360_000)


class CpuTime(NamedTuple):
    """CPU seconds per invocation."""

    one_record: float
    full_batch: float

    def scale_to_memory(self, memory_mb: int) -> CpuTime:
        """Scale to the CPU share of `memory_mb`, assumed constant. On Lambda a short burst can run faster."""
        return CpuTime(*(seconds * max(1, MB_PER_CORE / memory_mb) for seconds in self))

    @property
    def per_record(self) -> float:
        return (self.full_batch - self.one_record) / (FULL_BATCH_SIZE - 1)


@cache
def measure_relay_cpu(shape: Shape, fan_out: int = 1) -> CpuTime:
    """Measure in a separate process, as on Lambda."""
    with start_http_server() as url:
        return CpuTime(*json.loads(run_python("-m", __name__, url, shape.__name__, str(fan_out))))


def _measure_batch_sizes(url: str, generator_name: str, fan_out: str) -> list[float]:
    settings = RelaySettings("bench", "EVERY_CHANGE", "store", "function", 60, 100, 10**10, fan_out=int(fan_out))
    os.environ.update({"AWS_ENDPOINT_URL": url, RELAY_VARIABLE: json.dumps(settings._asdict())})
    return [_measure_median_seconds(getattr(inputs, generator_name), size) for size in (1, FULL_BATCH_SIZE)]


def _measure_median_seconds(shape: Shape, size: int) -> float:
    [event] = inputs.generate_events(shape, random.Random(0), inputs.generate_distinct_ids(size), size)
    payload = json.dumps(event)
    del event

    def invoke_relay() -> None:
        require(entry.handler(json.loads(payload), _CONTEXT) == {"batchItemFailures": []}, "the relay failed")

    return statistics.median(measure_seconds(invoke_relay, timer=time.process_time) for _ in range(15))


def run_group(_options: Options) -> Iterator[Row]:
    shapes: list[Shape] = [inputs.generate_counter, inputs.generate_product, inputs.generate_order]
    for shape, fan_out in [*((shape, 1) for shape in shapes), (inputs.generate_product, 32)]:
        cpu = measure_relay_cpu(shape, fan_out)
        memory_sizes = sorted({512, RELAY_MEMORY_MB, 1024})
        scaled = ", ".join(f"{cpu.scale_to_memory(size).full_batch * 1000:.0f} at {size} MB" for size in memory_sizes)
        figures = f"{cpu.one_record * 1000:.1f} ms for one record; {cpu.full_batch * 1000:.0f} ms for 1,000: {scaled}"
        yield Row(f"{inputs.get_shape_name(shape)}, fan_out={fan_out}", figures)


if __name__ == "__main__":
    print(json.dumps(_measure_batch_sizes(*sys.argv[1:])))
