"""Runs the relay in this process, in front of a handler, with an in-memory store."""

from __future__ import annotations

import json
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from resilient_stream_runtime import Delivery
from resilient_stream_runtime.clock import Clock
from resilient_stream_runtime.ports import InvokeResponse
from resilient_stream_runtime.relay.processor import RelayProcessor
from resilient_stream_runtime.settings import RelaySettings
from resilient_stream_runtime.store import DeadLetterStore
from resilient_stream_runtime.wiring import build_dependencies
from resilient_stream_tools.testing import Costs, Faults
from resilient_stream_tools.testing.function import Handler
from resilient_stream_tools.testing.memory_adapters import MemoryBackend
from resilient_stream_tools.testing.metering import Meter, MeteredBackend

from .inputs import Event
from .off_heap_adapters import GeneratedTable

# The relay invokes from a new thread each time. Lambda calls a handler on one thread, which owns its event loop.
HANDLER_THREAD = ThreadPoolExecutor(1)


class InProcessRelay:
    """A Lambda handler that runs the relay. Each invocation and store request sleeps for its latency in `costs`."""

    def __init__(self, handler: Handler, delivery: Delivery, batch_size: int, costs: Costs) -> None:
        self._handler = handler
        self._costs = costs
        clock, backend = Clock(), MemoryBackend()
        DeadLetterStore(backend, clock).blocked_keys.refresh("Relay", now=0)
        dependencies = build_dependencies(
            "bench",
            clock=clock,
            backend=MeteredBackend(backend, Meter(clock, costs), Faults()),
            table=GeneratedTable(0, {}),
            function=self,
        )
        settings = RelaySettings("bench", delivery, "", "", 60, batch_size, max_record_age=10**10)
        self._relay = RelayProcessor(settings, dependencies, trigger=lambda: None, relay_name="Relay")

    def __call__(self, event: Event, _context: object) -> dict[str, Any]:
        time.sleep(self._costs.invoke)
        return self._relay.process_batch(event, remaining_seconds=360)

    def read_timeout_seconds(self) -> int:
        return 60

    def invoke(self, event: bytes, wait_seconds: int) -> InvokeResponse:
        time.sleep(self._costs.invoke)
        return InvokeResponse(HANDLER_THREAD.submit(self._handler, json.loads(event), None).result())
