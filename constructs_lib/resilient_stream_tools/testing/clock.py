"""A virtual clock, with a cooperative scheduler for the tasks that sleep on it."""

import asyncio
import heapq
import itertools
import math
import random
import sys
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Future
from contextlib import redirect_stdout
from contextvars import copy_context
from functools import partial
from typing import IO, Any

from greenlet import GreenletExit, getcurrent, greenlet

from resilient_stream_runtime.clock import Clock, R, T, resolve_future

START_TIME = 1_800_000_000.0


class TimedOut(BaseException):
    """Lambda has terminated the process. If the task catches this, its next sleep raises it again."""


def is_interrupt(error: BaseException) -> bool:
    """Return True if `error` comes from the clock, Ctrl-C or pytest, and so is no failure of the code that it stops."""
    pytest = sys.modules.get("pytest")
    test_outcomes = (pytest.fail.Exception, pytest.skip.Exception) if pytest else ()
    if isinstance(error, BaseExceptionGroup):  # An asyncio.TaskGroup wraps what its tasks raise.
        return error.subgroup(test_outcomes) is not None
    return isinstance(error, (TimedOut, GreenletExit, KeyboardInterrupt, *test_outcomes))


class Task:
    """A coroutine that is suspended when it sleeps, and resumed when the clock reaches the end of that sleep."""

    def __init__(self, function: Callable[[], Any], deadline: float, output: IO[str] | None) -> None:
        self.deadline = deadline
        self.output = output
        self.result: Any = None
        self.is_timed_out = False
        self.is_finished = False
        self.wakeup_id = 0  # Identifies the wakeup that resumes it. Its earlier wakeups are stale.
        self.waiter: Task | None = None
        self.awaited_futures: Collection[Future[Any]] = ()
        self.watched_futures: set[Future[Any]] = set()  # Those that have a callback for this task.
        self.coroutine = greenlet(function)
        self.coroutine.gr_context = copy_context()


class VirtualClock(Clock):
    """Time passes only in `sleep`. A handler that sleeps on this clock simulates one that is slow, or hangs."""

    def __init__(self, start: float = START_TIME, *, seed: int = 0) -> None:
        self._now = start
        self._random = random.Random(seed)
        self._wakeups: list[tuple[float, int, Task]] = []
        self._wakeup_ids = itertools.count(1)
        self._running_task: Task | None = None

    def now(self) -> float:
        return self._now

    def sleep(self, seconds: float) -> None:
        if not seconds >= 0:
            raise ValueError(f"Cannot sleep: seconds is {seconds}, but must be 0 or more.")
        task = self._get_current_task()
        if task is None:
            self._now += seconds
        elif seconds or task.is_timed_out:
            self._suspend_task(task, self._now + seconds)

    def apply_jitter(self, seconds: float) -> float:
        return self._random.uniform(seconds / 2, seconds)

    def map_concurrently(self, function: Callable[[T], R], items: Sequence[T], max_workers: int) -> list[R]:
        results: dict[int, R] = {}
        errors: list[BaseException] = []
        remaining = enumerate(items)

        def consume() -> None:
            for index, item in remaining:
                try:
                    results[index] = function(item)
                except BaseException as error:
                    if is_interrupt(error):
                        raise
                    errors.append(error)

        for task in [self._start_thread(consume) for _ in range(min(len(items), max_workers))]:
            self.wait(task)
            if task.is_timed_out:
                raise TimedOut
        if errors:
            raise errors[0]
        return [results[index] for index in range(len(items))]

    def run_in_background(self, function: Callable[[], R]) -> Future[R]:
        future: Future[R] = Future()
        self._start_thread(lambda: resolve_future(future, function))
        return future

    def wait_for_any(self, futures: Collection[Future[Any]], timeout_seconds: float) -> None:
        until, waiter = self._now + timeout_seconds, self._get_current_task()
        if waiter is None:
            while not any(future.done() for future in futures) and self.get_next_wakeup_time() <= until:
                self.run_next_task()
            if not any(future.done() for future in futures):
                self.advance_to(until)
        elif not any(future.done() for future in futures):
            for future in futures:
                if future not in waiter.watched_futures:
                    waiter.watched_futures.add(future)
                    future.add_done_callback(partial(self._wake_watcher, waiter))
            waiter.awaited_futures = futures
            try:
                self._suspend_task(waiter, until)
            finally:
                waiter.awaited_futures = ()

    def _start_thread(self, function: Callable[[], Any]) -> Task:
        caller = self._get_current_task()
        timeout, output = (caller.deadline - self._now, caller.output) if caller else (math.inf, None)
        return self.start(function, timeout=timeout, output=output)

    def _wake_watcher(self, watcher: Task, future: Future[Any]) -> None:
        watcher.watched_futures.remove(future)
        if future in watcher.awaited_futures:
            self._schedule_wakeup(watcher, self._now)

    def advance_to(self, timestamp: float) -> None:
        self._now = max(self._now, timestamp)

    def start(self, function: Callable[[], Any], *, timeout: float = math.inf, output: IO[str] | None = None) -> Task:
        """Schedule `function` as a concurrent task, with its standard output redirected to `output`."""

        def run_task() -> None:
            try:
                task.result = function()
            except TimedOut:
                task.is_timed_out = True
            finally:
                task.is_finished = True
                if task.waiter:
                    self._schedule_wakeup(task.waiter, self._now)

        task = Task(run_task, self._now + timeout, output)
        self._schedule_wakeup(task, self._now)
        return task

    def wait(self, task: Task) -> None:
        """Block until `task` has finished. If the caller times out first, `task` continues."""
        if (waiter := self._get_current_task()) is None:
            while not task.is_finished:
                self.run_next_task()
        elif not task.is_finished:
            task.waiter = waiter
            try:
                self._suspend_task(waiter, math.inf)
            finally:
                task.waiter = None

    def get_next_wakeup_time(self) -> float:
        while self._wakeups and self._wakeups[0][1] != self._wakeups[0][2].wakeup_id:
            heapq.heappop(self._wakeups)
        return self._wakeups[0][0] if self._wakeups else math.inf

    def run_next_task(self) -> None:
        """Advance to the next wakeup, and run its task until it sleeps or finishes."""
        self.advance_to(self.get_next_wakeup_time())
        task = self._running_task = heapq.heappop(self._wakeups)[2]
        task.coroutine.parent = getcurrent()
        try:
            with redirect_stdout(task.output or sys.stdout):
                task.coroutine.switch()
        finally:
            self._running_task = None

    def _get_current_task(self) -> Task | None:
        """Return None in a thread that a handler started. Its sleeps only advance the clock."""
        return self._running_task if self._running_task and self._running_task.coroutine is getcurrent() else None

    def _schedule_wakeup(self, task: Task, timestamp: float) -> None:
        task.wakeup_id = next(self._wakeup_ids)
        if timestamp < math.inf:
            heapq.heappush(self._wakeups, (timestamp, task.wakeup_id, task))

    def _suspend_task(self, task: Task, until: float) -> None:
        if not task.is_timed_out:
            self._schedule_wakeup(task, min(until, task.deadline))
            assert task.coroutine.parent is not None
            switch_to(task.coroutine.parent)
            task.is_timed_out = self._now >= task.deadline
        if task.is_timed_out:
            raise TimedOut


def switch_to(target: greenlet) -> None:
    """Unset the running event loop while `target` runs: asyncio allows one per thread, and each task has its own."""
    loop = asyncio._get_running_loop()
    asyncio._set_running_loop(None)
    target.switch()
    asyncio._set_running_loop(loop)
