"""A lane is a queue of tasks with at most one invocation at a time. All pending tasks of a key are in one lane."""

from __future__ import annotations

import heapq
from collections import Counter, deque
from collections.abc import Collection, Iterable, Sequence

from .invoker import Invocation
from .task import DeliveryResult, DeliveryStatus


class Lane:
    def __init__(self, results: Iterable[DeliveryResult], *, is_retry: bool = False, ready_at: float = 0) -> None:
        self.queue = deque(results)
        self.is_retry = is_retry
        """Its keys have failed. It goes first, once `ready_at` has come."""
        self.ready_at = ready_at
        self.not_before = 0.0
        """The handler has asked for no attempt before this time, so it is not probed either."""
        self.suspect_count = 0
        """This many at the front of the queue were in an event that failed as a whole."""
        self.max_event_size = len(self.queue)
        self.event: list[DeliveryResult] = []
        self.invocation: Invocation | None = None
        self.has_one_key = False

    @property
    def is_untried(self) -> bool:
        """True if a first result for one of its keys can be expected soon."""
        return not self.is_retry and (not self.invocation.is_hanging if self.invocation else bool(self.queue))

    def take_event(self, size: int) -> list[DeliveryResult]:
        """Remove and return up to `size` tasks from the front of the queue."""
        event: list[DeliveryResult] = []
        retried: dict[str, DeliveryResult] = {}
        queue, size = self.queue, min(size, self.max_event_size)
        while queue and len(event) < size:
            result = queue[0]
            if retried and result.task.key in retried and _must_wait_for(retried[result.task.key], result):
                break
            event.append(queue.popleft())
            if result.is_known_to_fail or result.status is DeliveryStatus.UNKNOWN:
                retried[result.task.key] = result
        return event

    def requeue(self, results: Sequence[DeliveryResult]) -> None:
        self.queue.extendleft(reversed(results))

    def extract(self, keys: Collection[str]) -> list[DeliveryResult]:
        """Remove and return the queued tasks of `keys`."""
        extracted = [result for result in self.queue if result.task.key in keys]
        if extracted:
            self.queue = deque(result for result in self.queue if result.task.key not in keys)
        return extracted

    def split_off_other_keys(self) -> Lane:
        """Return a lane with the queued tasks whose keys are not in the running event."""
        successors = self.extract({result.task.key for result in self.event})
        others, self.queue = self.queue, deque(successors)
        return Lane(others)

    def split(self, max_count: int) -> list[Lane]:
        """Return up to `max_count` balanced lanes that replace this one."""
        loads = [(0, index) for index in range(max_count)]
        index_by_key = {}
        for key, count in Counter(result.task.key for result in self.queue).most_common():
            load, index_by_key[key] = loads[0]
            heapq.heapreplace(loads, (load + count, index_by_key[key]))
        self.has_one_key = len(index_by_key) == 1
        if self.has_one_key:
            return [self]
        partitions: dict[int, list[DeliveryResult]] = {}
        for result in self.queue:
            partitions.setdefault(index_by_key[result.task.key], []).append(result)
        lanes = [Lane(partition, is_retry=self.is_retry) for partition in partitions.values()]
        for lane in lanes:
            lane.max_event_size = self.max_event_size
        return lanes


def _must_wait_for(retried: DeliveryResult, successor: DeliveryResult) -> bool:
    """Return True if `successor` may not share an event with `retried`, an earlier change of its key.

    A handler that continues after a failure would apply `successor` first. If it also deduplicates, it then skips the
    redelivery of `successor`, and ends on the older change. Members of one failed event have already shared one.
    """
    return retried.is_known_to_fail or successor.status is not DeliveryStatus.UNKNOWN
