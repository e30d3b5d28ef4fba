"""Prices the test kit's metered requests, capacity units, durations and logs, at us-east-1 list prices."""

from __future__ import annotations

from resilient_stream_runtime.settings import RELAY_MEMORY_MB
from resilient_stream_tools.testing import ModelConsumer, ModelFunction
from resilient_stream_tools.testing.template import parse_function_name

USD_PER_UNIT = {"read": 0.125e-6, "write": 0.625e-6}
USD_PER_INVOCATION = 0.20e-6
USD_PER_GB_SECOND = 0.0000133334
USD_PER_LOG_BYTE = 0.50e-9
# Lambda's own START, END and REPORT lines.
LOG_BYTES_PER_INVOCATION = 300
HANDLER_MEMORY_MB = 512
REPLAY_MEMORY_MB = 1024


def compute_function_cost(function: ModelFunction, memory_mb: int) -> float:
    seconds = function.metrics.total("Duration", FunctionName=parse_function_name(function.arn)) / 1000
    log_bytes = sum(map(len, function.logs)) + LOG_BYTES_PER_INVOCATION * function.invocations
    return (
        function.invocations * USD_PER_INVOCATION
        + seconds * memory_mb / 1024 * USD_PER_GB_SECOND
        + log_bytes * USD_PER_LOG_BYTE
    )


def compute_consumer_cost(consumer: ModelConsumer) -> float:
    """Return the cost so far in USD. Alarms, metrics and storage are excluded: they do not depend on the workload."""
    functions = [
        (consumer.function, HANDLER_MEMORY_MB),
        (consumer.relay_function, RELAY_MEMORY_MB),
        (consumer.replay_function, REPLAY_MEMORY_MB),
    ]
    store_cost = sum(units * USD_PER_UNIT[kind] for kind, units in consumer.units.items())
    return store_cost + sum(compute_function_cost(function, memory_mb) for function, memory_mb in functions if function)
