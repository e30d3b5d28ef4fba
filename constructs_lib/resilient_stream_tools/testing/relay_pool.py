"""The relay's processes. As in Lambda, each has one invocation at a time, and the last one to finish is reused."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from resilient_stream_runtime.relay.processor import RelayProcessor

from .function import LambdaContext


@dataclass
class RelayPool:
    _create_processor: Callable[[], RelayProcessor]
    _idle_processors: list[RelayProcessor] = field(default_factory=list)

    def __call__(self, event: Any, context: LambdaContext) -> Any:
        processor = self._idle_processors.pop() if self._idle_processors else self._create_processor()
        try:
            return processor.process_batch(event, context.get_remaining_time_in_millis() / 1000)
        finally:
            if context.clock.now() < context.deadline:  # Lambda terminates a process that times out.
                self._idle_processors.append(processor)
