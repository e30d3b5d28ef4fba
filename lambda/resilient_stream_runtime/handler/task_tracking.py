"""Tracks the tasks and executor jobs that one call of an `async def` handler starts, so that none writes after it."""

from __future__ import annotations

import asyncio
import dis
import sys
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from contextvars import ContextVar
from types import FrameType
from typing import Any, NamedTuple, TypeVar

T = TypeVar("T")
_Work = asyncio.Task[Any] | Future[Any]

# After a call returns, the first timeout applies to all its work, and the second to all but clients' background tasks.
_WAIT_FOR_ALL_SECONDS, _WAIT_FOR_OWN_SECONDS = 1.0, 4.0
_MAX_WAIT_FRACTION = 0.25
_MAX_FRAMES_SEARCHED = 8
_IDLE_COROUTINES = (asyncio.sleep.__code__, asyncio.Event.wait.__code__, asyncio.Queue.get.__code__)


class _Origin(NamedTuple):
    parent: asyncio.Task[Any] | None
    starter: object
    """The object whose method started the work, if any."""


_current_call: ContextVar[_StartedWork | None] = ContextVar("current_call", default=None)


def track_work(work: Any) -> Any:
    """Attribute a new task or executor job to the call that is running, and return it."""
    if (started := _current_call.get()) and started.is_tracking:
        started.origins[work] = _Origin(_get_current_task(), _find_starter(sys._getframe(2)))
    return work


async def await_with_started_work(
    call: Awaitable[T],
    get_remaining_millis: Callable[[], float],
    *,
    has_failed: Callable[[T], object] = lambda _result: False,
) -> T:
    """Return the result of `call` once the work that it started has succeeded. On a failure, stop that work first."""
    started = _StartedWork()
    token = _current_call.set(started)
    try:
        result = await call
        if has_failed(result):
            await started.cancel()
        elif started.origins:
            await started.finish(get_remaining_millis() / 1000 * _MAX_WAIT_FRACTION)
        return result
    except (Exception, asyncio.CancelledError) as error:
        await started.cancel()
        # The library never cancels a call, so this is the handler's failure.
        if isinstance(error, asyncio.CancelledError):
            raise RuntimeError("The handler was cancelled.") from error
        raise
    finally:
        started.is_tracking = False
        started.origins.clear()
        if sys.exc_info()[0] is not GeneratorExit:  # A coroutine that is garbage is closed in another context.
            _current_call.reset(token)


class _StartedWork:
    def __init__(self) -> None:
        self.origins: dict[_Work, _Origin] = {}
        self.is_tracking = True

    async def finish(self, max_wait_seconds: float) -> None:
        """Raise the error of any work that fails from now on, or if some of the handler's own does not end in time."""
        await self._wait(_is_idle_or_endless, min(_WAIT_FOR_ALL_SECONDS, max_wait_seconds))
        if await self._wait(self._is_background, min(_WAIT_FOR_OWN_SECONDS, max_wait_seconds)):
            raise RuntimeError(
                "The handler returned while a task that it started was still running. Await it. If it is the "
                "background task of a client, open that client at import."
            )

    async def cancel(self) -> None:
        """Needed because `asyncio.gather`, for example, leaves its other tasks running when one fails."""
        while pending := self._list_pending(lambda _work: False):
            for work in pending:
                work.cancel()  # A job that a thread has begun cannot be cancelled, and is waited for.
            await asyncio.gather(*map(_as_future, pending), return_exceptions=True)

    async def _wait(self, is_exempt: Callable[[_Work], bool], seconds: float) -> bool:
        """Return True if work is still pending after `seconds`."""
        loop = asyncio.get_running_loop()
        deadline = loop.time() + seconds
        while pending := self._list_pending(is_exempt):
            futures = [_as_future(work) for work in pending]
            timeout = deadline - loop.time()
            done, unfinished = await asyncio.wait(futures, timeout=timeout, return_when=asyncio.FIRST_EXCEPTION)
            for future in done:
                if not future.cancelled():
                    future.result()
            if unfinished and loop.time() >= deadline - 0.001:
                return True
        return False

    def _list_pending(self, is_exempt: Callable[[_Work], bool]) -> list[_Work]:
        """Work is also exempt if the task that started it is."""

        def has_exempt_ancestor(work: _Work | None) -> bool:
            while work is not None and work in self.origins:
                if is_exempt(work):
                    return True
                work = self.origins[work].parent
            return False

        return [work for work in list(self.origins) if not work.done() and not has_exempt_ancestor(work)]

    def _is_background(self, work: _Work) -> bool:
        """A client stores the handle of its long-lived task, or a list of them, in order to cancel it on close."""
        attributes = getattr(self.origins[work].starter, "__dict__", {}).values()
        return _is_idle_or_endless(work) or any(
            value is work or (isinstance(value, list) and any(member is work for member in value))
            for value in attributes
        )


def _is_idle_or_endless(work: _Work) -> bool:
    """Return True if `work` only idles, or loops endlessly. The compiler emits no return instruction for the latter."""
    code = getattr(work.get_coro(), "cr_code", None) if isinstance(work, asyncio.Task) else None
    if code is None:
        return False
    if code in _IDLE_COROUTINES:
        return True
    return not any(instruction.opname in ("RETURN_VALUE", "RETURN_CONST") for instruction in dis.get_instructions(code))


def _find_starter(frame: FrameType | None) -> object:
    for _ in range(_MAX_FRAMES_SEARCHED):
        if frame is None or frame.f_code is await_with_started_work.__code__:
            break
        is_loop_code = str(frame.f_globals.get("__name__")).startswith(("asyncio.", __package__ or __name__))
        if not is_loop_code and frame.f_code.co_varnames[:1] == ("self",):
            return frame.f_locals.get("self")
        frame = frame.f_back
    return None


def _get_current_task() -> asyncio.Task[Any] | None:
    try:
        return asyncio.current_task()
    except RuntimeError:  # A thread that the call started has no loop.
        return None


def _as_future(work: _Work) -> asyncio.Future[Any]:
    return work if isinstance(work, asyncio.Task) else asyncio.wrap_future(work)
