"""Threads and an event loop that persist between invocations. The test kit substitutes virtual ones.

Their modules are imported on first use, since most handlers need neither.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from contextvars import ContextVar, copy_context
from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    from concurrent.futures import ThreadPoolExecutor

T = TypeVar("T")

MAX_CONCURRENCY = 500  # Lambda allows 1,024 threads, and as many open files.


class Scheduler:
    _pool: ThreadPoolExecutor | None = None

    def run_in_threads(self, work: Callable[[], None], count: int) -> None:
        """Call `work` on `count` threads. Neither return nor raise while a call is running."""
        from concurrent.futures import ThreadPoolExecutor, wait

        # It starts a thread only when none is idle.
        self._pool = self._pool or ThreadPoolExecutor(MAX_CONCURRENCY, "resilient-stream")
        futures = [self._pool.submit(copy_context().run, work) for _ in range(count)]
        wait(futures)
        for future in futures:
            future.result()

    def run_async(self, work: Awaitable[T]) -> T:
        from .event_loop import get_persistent_loop, run_on_loop

        return run_on_loop(get_persistent_loop(), work)


_DEFAULT_SCHEDULER = Scheduler()
scheduler: ContextVar[Scheduler] = ContextVar("scheduler", default=_DEFAULT_SCHEDULER)
