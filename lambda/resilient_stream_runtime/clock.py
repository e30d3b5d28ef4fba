"""Time, backoff and concurrency. The test kit substitutes a virtual clock."""

import random
import threading
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from typing import Any, NamedTuple, TypeVar

T = TypeVar("T")
R = TypeVar("R")

# The maximum difference between a function's clock and DynamoDB's, in either direction.
CLOCK_SKEW_SECONDS = 5


class Backoff(NamedTuple):
    """The one retry policy: wait a fifth of the time for which an operation has been failing, within limits.

    The delays grow exponentially, and a recovery is noticed within a fifth of the failure's duration.
    """

    min_seconds: float
    max_seconds: float

    def compute_delay(self, failing_seconds: float) -> float:
        return min(max(failing_seconds / 5, self.min_seconds), self.max_seconds)


class Clock:
    """The real clock."""

    def now(self) -> float:
        """Epoch seconds."""
        return time.time()

    def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    def apply_jitter(self, seconds: float) -> float:
        """Return a random delay between `seconds / 2` and `seconds`, to desynchronize concurrent retries."""
        return random.uniform(seconds / 2, seconds)

    def iter_attempts(self, backoff: Backoff, timeout_seconds: float) -> Iterator[None]:
        """Yield immediately, and then after each delay of `backoff` that ends within `timeout_seconds`."""
        started_at = self.now()
        while True:
            yield
            elapsed_seconds = self.now() - started_at
            delay_seconds = self.apply_jitter(backoff.compute_delay(elapsed_seconds))
            if elapsed_seconds + delay_seconds >= timeout_seconds:
                return
            self.sleep(delay_seconds)

    def map_concurrently(self, function: Callable[[T], R], items: Sequence[T], max_workers: int) -> list[R]:
        """Return `function` of each of `items`. Neither return nor raise while a call is running."""
        if min(len(items), max_workers) <= 1:
            return [function(item) for item in items]
        with ThreadPoolExecutor(max_workers) as pool:
            return list(pool.map(function, items))

    def run_in_background(self, function: Callable[[], R]) -> Future[R]:
        """Call `function` in a new thread, which can outlive the caller's invocation."""
        future: Future[R] = Future()
        threading.Thread(target=resolve_future, args=(future, function), daemon=True).start()
        return future

    def wait_for_any(self, futures: Collection[Future[Any]], timeout_seconds: float) -> None:
        """Return when one of `futures` is done, or after `timeout_seconds`."""
        if futures:
            wait(futures, timeout_seconds, FIRST_COMPLETED)
        else:
            self.sleep(timeout_seconds)


def resolve_future(future: Future[R], function: Callable[[], R]) -> None:
    try:
        future.set_result(function())
    except Exception as error:
        future.set_exception(error)
