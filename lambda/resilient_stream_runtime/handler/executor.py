"""Calls the decorated function for the changes of one event, and records the result of each."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Awaitable, Callable, Hashable, Iterator, Mapping
from types import AsyncGeneratorType, GeneratorType
from typing import Any, NamedTuple

from ..model.errors import Cause, CauseKind, ErrorTypes, PoisonRecord, build_cause, classify_error, find_retry_after
from .change import Change
from .ordering import ChangeOrdering
from .scheduler import scheduler

# This many consecutive failures suggest an outage, during which the relay probes with fewer calls.
_MAX_CONSECUTIVE_FAILURES = 5
_RESERVED_TIME_FRACTION = 0.1


class Handler(NamedTuple):
    """The decorated function, with its decorator's options."""

    function: Callable[[Any], Any]
    takes_batches: bool
    is_async: bool
    concurrency: int
    poison: ErrorTypes
    transient: ErrorTypes
    model: Callable[[dict[str, Any]], Any] | None

    def classify(self, error: BaseException) -> CauseKind:
        return classify_error(error, self.poison, self.transient)


class HandlerExecutor:
    """Never interrupts a call, or returns while one is running. If one hangs, Lambda's timeout ends the process."""

    def __init__(self, handler: Handler, ordering: ChangeOrdering, get_remaining_millis: Callable[[], float]) -> None:
        self.applied: set[Change] = set()
        self.failed: dict[Change, Cause] = {}
        self._handler = handler
        self._ordering = ordering
        self._get_remaining_millis = get_remaining_millis
        remaining_millis = get_remaining_millis()
        self._reserved_millis = 0 if math.isinf(remaining_millis) else remaining_millis * _RESERVED_TIME_FRACTION
        self._slowest_millis = 0.0
        self._consecutive_failures = 0
        self._is_stopped = False
        self._blocked_keys: set[Hashable] = set()

    def execute(self, changes: list[Change]) -> None:
        """A failure blocks the later changes to its ordering key, and no others. The relay retries it."""
        if self._handler.takes_batches:
            for batch in self._ordering.split_into_rounds(changes):
                self._execute_batch(batch)
        else:
            self._execute_individually(changes)

    def _execute_individually(self, changes: list[Change]) -> None:
        concurrency = self._handler.concurrency
        groups = deque(self._ordering.group_by_ordering_key(changes) if concurrency > 1 else [changes])
        worker_count = min(concurrency, len(groups))
        if self._handler.is_async:
            scheduler.get().run_async(self._run_async_workers(groups, worker_count))
        elif concurrency > 1:
            scheduler.get().run_in_threads(lambda: self._run_worker(groups), worker_count)
        else:
            self._run_worker(groups)

    def _run_worker(self, groups: deque[list[Change]]) -> None:
        function = self._handler.function
        for change in self._iter_runnable_changes(groups):
            try:
                if (result := function(change)) is not None:
                    self._await_result(result)
            except Exception as error:
                self._record_failure(change, error)
            except BaseException:
                self._is_stopped = True
                raise
            else:
                self.applied.add(change)
                change._drop_images()

    async def _run_async_workers(self, groups: deque[list[Change]], worker_count: int) -> None:
        import asyncio

        from .task_tracking import await_with_started_work

        async def run_worker() -> None:
            for change in self._iter_runnable_changes(groups):
                try:
                    await await_with_started_work(self._handler.function(change), self._get_remaining_millis)
                except Exception as error:
                    self._record_failure(change, error)
                except BaseException:
                    self._is_stopped = True
                    raise
                else:
                    self.applied.add(change)

        async with asyncio.TaskGroup() as group:
            for _ in range(worker_count):
                group.create_task(run_worker())

    def _iter_runnable_changes(self, groups: deque[list[Change]]) -> Iterator[Change]:
        """Yield the changes for one worker, which must record each result before it requests the next change."""
        has_model, blocked_keys, failed = self._handler.model is not None, self._blocked_keys, self.failed
        remaining_millis = self._get_remaining_millis()
        while group := _pop_group(groups):
            for change in group:
                if self._is_stopped:
                    return
                if blocked_keys and self._is_blocked(change):
                    continue
                is_ready = not has_model and change._record.new_image is not None
                if is_ready or self._try_prepare(change):
                    yield change
                if failed and change in self.applied:
                    self._consecutive_failures = 0
                remaining_millis = self._check_stop_conditions(remaining_millis)

    def _execute_batch(self, changes: list[Change]) -> None:
        if self._is_stopped:
            return
        remaining_millis = self._get_remaining_millis()
        ready = [change for change in changes if not self._is_blocked(change) and self._try_prepare(change)]
        if not ready:
            return
        failures: Mapping[Change, BaseException] | None
        try:
            failures = _validate_failures(self._await_result(self._handler.function(ready.copy())), ready)
        except Exception as error:
            failures = dict.fromkeys(ready, error) if len(ready) == 1 or find_retry_after(error) else None
        if failures is not None:
            self._record_results(ready, failures)
        self._check_stop_conditions(remaining_millis)
        if failures is None:
            self._bisect(ready)

    def _bisect(self, changes: list[Change]) -> None:
        for change in changes:
            change._reset()
        middle = len(changes) // 2
        self._execute_batch(changes[:middle])
        self._execute_batch(changes[middle:])

    def _record_results(self, batch: list[Change], failures: Mapping[Change, BaseException]) -> None:
        for change, error in failures.items():
            self._record_failure(change, error)
        accepted = [change for change in batch if change not in failures] if failures else batch
        self.applied.update(accepted)
        if self.failed and accepted:
            self._consecutive_failures = 0

    def _await_result(self, result: object) -> object:
        """Run `result` if it is awaitable, as from an `async def` batch handler or a wrapper around a coroutine."""
        if isinstance(result, GeneratorType | AsyncGeneratorType):
            raise TypeError("The handler returned a generator, which nothing will run.")
        if not isinstance(result, Awaitable):
            return result
        if self._handler.concurrency > 1:
            raise TypeError("The handler returned a coroutine from a thread. Declare it with async def.")
        from .task_tracking import await_with_started_work

        return scheduler.get().run_async(
            await_with_started_work(
                result, self._get_remaining_millis, has_failed=lambda failures: self._handler.takes_batches and failures
            )
        )

    def _check_stop_conditions(self, previous_millis: float) -> float:
        """Stop unless twice the slowest call fits in the remaining time. Return the remaining milliseconds."""
        remaining_millis = self._get_remaining_millis()
        if previous_millis - remaining_millis > self._slowest_millis:
            self._slowest_millis = previous_millis - remaining_millis
        if (
            remaining_millis < self._reserved_millis + 2 * self._slowest_millis
            or self._consecutive_failures >= _MAX_CONSECUTIVE_FAILURES
        ):
            self._is_stopped = True
        return remaining_millis

    def _is_blocked(self, change: Change) -> bool:
        if not self._blocked_keys or self._blocked_keys.isdisjoint(keys := self._ordering.get_ordering_keys(change)):
            return False
        self._blocked_keys.update(keys)
        return True

    def _try_prepare(self, change: Change) -> bool:
        try:
            self._prepare(change)
        except Exception as error:
            self._record_failure(change, error)
            return False
        return True

    def _prepare(self, change: Change) -> None:
        if change._record.new_image is None:
            if change.kind != "REMOVE":  # The handler would treat it as a delete.
                raise PoisonRecord("The record has no new image. Use the view type NEW_IMAGE or NEW_AND_OLD_IMAGES.")
        elif self._handler.model is not None:
            try:
                change.item = self._handler.model(change.new or {})
            except Exception as error:
                if self._handler.classify(error) == CauseKind.TRANSIENT:
                    raise
                raise PoisonRecord(f"{type(error).__name__}: {error}") from error

    def _record_failure(self, change: Change, error: BaseException) -> None:
        kind = self._handler.classify(error)
        self._consecutive_failures += kind != CauseKind.POISON
        self.failed[change] = cause = build_cause(error, kind)
        if cause.retry_after_seconds:  # The relay decides whether the other keys must wait too.
            self._is_stopped = True
        self._blocked_keys.update(self._ordering.get_ordering_keys(change))
        change._reset()


def _pop_group(groups: deque[list[Change]]) -> list[Change] | None:
    try:
        return groups.popleft()
    except IndexError:  # Another thread can take the last one just after any check.
        return None


def _validate_failures(result: object, batch: list[Change]) -> Mapping[Change, BaseException]:
    if result is None:
        return {}
    if isinstance(result, Mapping) and (
        not result or (set(result) <= set(batch) and all(isinstance(error, Exception) for error in result.values()))
    ):
        return result
    raise TypeError("A batch handler returns {change: exception} for the changes that failed, or {} if none did.")
