"""The event loop of `async def` handlers."""

import asyncio
import threading
import warnings
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

from .task_tracking import track_work

T = TypeVar("T")

_thread_state = threading.local()


def get_persistent_loop() -> asyncio.AbstractEventLoop:
    """Prefer a loop that the handler's module set at import, since its clients are bound to that loop."""
    loop: asyncio.AbstractEventLoop | None = getattr(_thread_state, "loop", None)
    if loop is None or loop.is_closed():
        loop = _thread_state.loop = install_task_tracking(_find_open_loop() or asyncio.new_event_loop())
        asyncio.set_event_loop(loop)
    return loop


def _find_open_loop() -> asyncio.AbstractEventLoop | None:
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        try:
            loop = asyncio.get_event_loop()
        except RuntimeError:
            return None
    return None if loop.is_closed() else loop


def install_task_tracking(loop: asyncio.AbstractEventLoop) -> asyncio.AbstractEventLoop:
    """Make `loop` track the tasks and executor jobs that each call starts, and return it."""
    create_task: Any = loop.get_task_factory() or (
        lambda loop, work, **options: asyncio.Task(work, loop=loop, **options)
    )
    loop.set_task_factory(lambda loop, work, **options: track_work(create_task(loop, work, **options)))
    loop.set_default_executor(_TrackingExecutor())
    return loop


class _TrackingExecutor(ThreadPoolExecutor):
    def submit(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        job: Future[T] = track_work(super().submit(fn, *args, **kwargs))
        return job


def run_on_loop(loop: asyncio.AbstractEventLoop, work: Awaitable[T]) -> T:
    try:
        return loop.run_until_complete(work)
    except (SystemExit, KeyboardInterrupt):  # These stop the loop at once. Its pending tasks must never resume.
        loop.close()
        raise
