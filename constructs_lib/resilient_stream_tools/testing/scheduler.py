"""A decorated handler's threads and event loop, in virtual time."""

import asyncio
import math
import selectors
from collections.abc import Awaitable, Callable
from typing import Any

from resilient_stream_runtime.clock import Clock
from resilient_stream_runtime.handler.event_loop import install_task_tracking, run_on_loop
from resilient_stream_runtime.handler.scheduler import Scheduler, T

_REAL_WAIT_SECONDS = 0.001


class VirtualScheduler(Scheduler):
    """Each concurrent invocation has its own event loop, as each of Lambda's processes would."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._idle_loops: list[asyncio.AbstractEventLoop] = []

    def run_in_threads(self, work: Callable[[], None], count: int) -> None:
        self._clock.map_concurrently(lambda _worker: work(), range(count), count)

    def run_async(self, work: Awaitable[T]) -> T:
        loop = self._idle_loops.pop() if self._idle_loops else install_task_tracking(_VirtualLoop(self._clock))
        try:
            return run_on_loop(loop, work)
        except BaseException as error:
            if not isinstance(error, Exception):  # The process has ended, so its tasks must not continue.
                loop.set_exception_handler(lambda _loop, _context: None)
                loop.close()
            raise
        finally:
            if not loop.is_closed():
                self._idle_loops.append(loop)


class _VirtualLoop(asyncio.SelectorEventLoop):
    def __init__(self, clock: Clock) -> None:
        self._virtual_clock = clock
        super().__init__(_VirtualSelector(clock))
        self._clock_resolution = 1e-6  # Epoch seconds as floats have no nanosecond precision.

    def time(self) -> float:
        return self._virtual_clock.now()

    def __del__(self, *_: Any) -> None:
        """A `ModelFunction` has no shutdown hook that could close the loop."""
        if not self.is_running():
            self.close()


class _VirtualSelector(selectors.SelectSelector):
    """Waiting for a timer takes virtual time. Waiting for a socket or a thread takes real time."""

    def __init__(self, clock: Clock) -> None:
        super().__init__()
        self._clock = clock

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        is_real_wait = timeout is None or len(self.get_map()) > 1  # One socket is the loop's own.
        seconds = min(math.inf if timeout is None else timeout, _REAL_WAIT_SECONDS if is_real_wait else math.inf)
        ready = super().select(seconds if is_real_wait else 0)
        self._clock.sleep(0 if ready else seconds)
        return ready
