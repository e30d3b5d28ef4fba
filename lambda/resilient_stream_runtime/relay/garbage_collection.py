"""Collects reference cycles once per invocation, instead of the automatic collector.

A parsed event is up to a million small objects with no cycles, which the automatic collector would keep traversing. But
an exception, also one inside the SDK, can form a cycle with its frames, and those retain the whole event.
"""

import gc
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_INVOCATIONS_PER_FULL_COLLECTION = 1000
_THREAD_EXIT_SECONDS = 0.001


class GarbageCollector:
    def __init__(self) -> None:
        self._invocations_until_full = _INVOCATIONS_PER_FULL_COLLECTION
        self._detached_threads: set[threading.Thread] = set()

    @contextmanager
    def collect_afterwards(self) -> Iterator[None]:
        """Traverse only the objects that the block creates, and periodically all objects."""
        if self._invocations_until_full:
            self._invocations_until_full -= 1
            gc.freeze()
        else:
            self._invocations_until_full = _INVOCATIONS_PER_FULL_COLLECTION
        try:
            yield
        except Exception:
            self._invocations_until_full = 0  # This exception becomes garbage only after the invocation.
            raise
        finally:
            if self._has_detached_thread_ended():  # Its garbage is from an earlier invocation.
                gc.unfreeze()
            gc.collect()
            gc.unfreeze()

    def _has_detached_thread_ended(self) -> bool:
        previous_threads = self._detached_threads
        for thread in set(threading.enumerate()) - previous_threads - {threading.current_thread()}:
            thread.join(_THREAD_EXIT_SECONDS)  # One that has delivered its response may not have exited yet.
        self._detached_threads = set(threading.enumerate())
        return not previous_threads <= self._detached_threads
