"""Runs a poller against a function, on a virtual clock."""

import heapq
import itertools
import math
from collections.abc import Callable
from functools import partial
from typing import Any

from .clock import VirtualClock
from .lanes import Batch, Outcome
from .poller import Poller

_MIN_INVOCATION_SECONDS = 0.001  # Unlimited retries with no backoff must still advance the clock.


class Driver:
    """`invoke` is a `ModelFunction`, or any callable that takes an event and returns an `Outcome`.

    Lanes run concurrently in virtual time, so a slow one delays no other. They interleave wherever their code sleeps.
    """

    def __init__(self, poller: Poller, invoke: Callable[[dict[str, Any]], Outcome], clock: VirtualClock) -> None:
        self.poller = poller
        self.invoke = invoke
        self.clock = clock
        self._timers: list[tuple[float, int, Callable[[], object]]] = []
        self._timer_ids = itertools.count()
        self._in_flight_count = 0

    def at(self, moment: float, action: Callable[[], object]) -> None:
        """Schedule `action`, such as a write or a shard split. `run` calls it when the clock reaches `moment`."""
        heapq.heappush(self._timers, (moment, next(self._timer_ids), action))

    def run(self, seconds: float | None = None) -> None:
        """Run for `seconds`. By default, until no record is pending, which for a blocked shard takes 24 hours."""
        end = math.inf if seconds is None else self.clock.now() + seconds
        while True:
            ready_at = self.poller.get_next_ready_time()
            if seconds is None and ready_at is None and not self._in_flight_count:
                return
            timer_at, wakeup_at = self._timers[0][0] if self._timers else math.inf, self.clock.get_next_wakeup_time()
            next_event_at = min(timer_at, wakeup_at, math.inf if ready_at is None else ready_at)
            self.clock.advance_to(min(next_event_at, end))
            if next_event_at > end:
                self.poller.poll()
                return
            if timer_at <= next_event_at:
                heapq.heappop(self._timers)[2]()
            elif wakeup_at <= next_event_at:
                self.clock.run_next_task()
            else:
                for batch in filter(None, map(self.poller.take, self.poller.ready_lanes())):
                    self._in_flight_count += 1
                    self.clock.start(partial(self._deliver_batch, batch))

    def _deliver_batch(self, batch: Batch) -> None:
        outcome = self.invoke(batch.event)
        self.clock.sleep(max(0, batch.started_at + _MIN_INVOCATION_SECONDS - self.clock.now()))
        self._in_flight_count -= 1
        self.poller.report(batch, outcome)
