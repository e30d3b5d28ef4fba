"""Delivers a batch of tasks, in order for each key, and returns a result for each task."""

from collections.abc import Iterator, Sequence, Set
from contextlib import contextmanager
from dataclasses import dataclass

from ..clock import Clock
from ..model.errors import NOT_RECEIVED
from ..telemetry import Telemetry
from .dispatch_loop import DispatchLoop
from .invoker import Invoker
from .policy import DispatchPolicy
from .task import (
    BatchResult,
    DeliveryResult,
    DeliveryStatus,
    DeliveryTask,
    KeyResults,
    StopReason,
    get_first_pending_by_key,
)


@dataclass
class BatchDispatcher:
    invoker: Invoker
    _policy: DispatchPolicy
    _clock: Clock
    _telemetry: Telemetry

    def dispatch(self, tasks: Sequence[DeliveryTask], blocked_keys: Set[str] = frozenset()) -> BatchResult:
        """Deliver each key that is not in `blocked_keys`, up to its first failure."""
        results = list(map(DeliveryResult, tasks, range(len(tasks))))
        self.invoker.state.count_hangs(self._clock.now())
        with _expand_follow_ups([result for result in results if result.task.key not in blocked_keys]) as expanded:
            batch = DispatchLoop(expanded, self._policy, self.invoker, self._clock, self._telemetry).run()
        return batch._replace(results=results)


def summarize_by_key(batch: BatchResult) -> KeyResults:
    """The suspects of an unfinished bisection count as failed, so that they are retried one by one."""
    first_pending = get_first_pending_by_key(batch.results)
    not_received = (
        batch.rejection._replace(at=NOT_RECEIVED)
        if batch.rejection and batch.stop_reason is StopReason.OUTAGE
        else None
    )
    failed = {key: cause for key, result in first_pending.items() if (cause := result.cause or not_received)}
    return KeyResults({result.task.key for result in batch.results} - first_pending.keys(), failed)


@contextmanager
def _expand_follow_ups(results: list[DeliveryResult]) -> Iterator[list[DeliveryResult]]:
    """Yield `results` with one more for each follow-up. Afterwards a task is applied only if its follow-up is too."""
    follow_ups = {
        result: DeliveryResult(DeliveryTask(result.task.key, record), result.index)
        for result in results
        if (record := result.task.follow_up)
    }
    if not follow_ups:
        yield results
        return
    yield [member for result in results for member in (result, follow_ups.get(result)) if member]
    for result, follow_up in follow_ups.items():
        if result.status is DeliveryStatus.APPLIED:
            result.status, result.cause = follow_up.status, follow_up.cause
            result.failure_count, result.has_timed_out = follow_up.failure_count, follow_up.has_timed_out
