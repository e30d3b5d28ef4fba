"""The deadline, the rate limit and the concurrency under which one invocation of replay calls the handler function."""

import math
import threading
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import TypeVar

from ..clock import Clock
from ..dispatch.dispatcher import BatchDispatcher
from ..dispatch.function_timeout import FunctionTimeout
from ..dispatch.invoker import FunctionState, Invoker, compute_invoke_deadline
from ..dispatch.policy import DispatchPolicy
from ..dispatch.rate_limiter import RateLimiter
from ..model.protocol import Delivery, build_event_fields
from ..ports import Function
from ..settings import DEFAULT_MAX_BLOCKING_SECONDS, MAX_FAN_OUT, ReplaySettings
from ..store import DeadLetterStore, Lease, create_lease
from ..telemetry import Telemetry
from .live_concurrency import LiveConcurrency

T = TypeVar("T")
R = TypeVar("R")

MAX_BATCH_SIZE = 100
_MAX_ROUND_SIZE = 1000
_FAILURE_CONCURRENCY = 4  # For each batch.
_RELEASE_SECONDS = 10
# Batches run in rounds. Without this burst allowance, the wait for a round's last batch would cost a third of the rate.
_BURST_SECONDS = 0.25


class ReplayInvoker:
    def __init__(
        self,
        settings: ReplaySettings,
        function: Function,
        live_concurrency: LiveConcurrency,
        store: DeadLetterStore,
        clock: Clock,
        telemetry: Telemetry,
        remaining_seconds: float,
        records_per_second: float | None = None,
        *,
        ignores_pause: bool = False,
    ) -> None:
        self._ignores_pause = ignores_pause
        self._settings = settings
        self._function = function
        self._live_concurrency = live_concurrency
        self._store = store
        self._concurrency = 1
        self._clock = clock
        self._telemetry = telemetry
        self._timeout = FunctionTimeout(function, settings.function_timeout, telemetry)
        self._rate = min(records_per_second or settings.records_per_second, settings.max_rate or math.inf)
        self._rate_lock = threading.Lock()
        self.started_at = self._next_slot_at = clock.now()
        self._timeout_at = self.started_at + remaining_seconds
        self.batch_size = max(1, min(MAX_BATCH_SIZE, int(self._rate)))
        """The number of sequences to replay together."""
        self.round_size = max(1, min(_MAX_ROUND_SIZE, int(self._rate)))
        """The number of entries to send between two writes to the store."""
        self.state = FunctionState(self._timeout, settings.batch_size, DEFAULT_MAX_BLOCKING_SECONDS)

    @cached_property
    def _wait_seconds(self) -> int:
        return self._timeout.compute_wait_seconds(self._timeout_at - self.started_at)

    @cached_property
    def _invoker(self) -> Invoker:
        """Created on first use, so that an idle scheduled run does not read the function's timeout."""
        live_concurrency = min(MAX_FAN_OUT, self._live_concurrency.get_batch_count() * self._settings.fan_out)
        self._concurrency = math.ceil(live_concurrency / self._settings.concurrency)  # Concurrent batches share it.
        return Invoker(
            self._function,
            self.state,
            self._clock,
            wait_seconds=self._wait_seconds,
            deadline=compute_invoke_deadline(self._timeout_at - _RELEASE_SECONDS, self._wait_seconds),
        )

    @property
    def running_until(self) -> dict[str, float]:
        """By sequence id, or for dirty items by item id."""
        return self._invoker.running_until

    @property
    def has_time(self) -> bool:
        return self._invoker.has_time

    @property
    def hit_concurrency_limit(self) -> bool:
        return self._invoker.hit_concurrency_limit

    @property
    def deadline(self) -> float:
        return self._invoker.deadline

    def map_concurrently(self, function: Callable[[T], R], items: Sequence[T]) -> list[R]:
        _ = self._invoker  # The threads share it, so it must exist before them.
        return self._clock.map_concurrently(function, items, self._settings.concurrency)

    def find_concurrency_shortage(self, concurrency_limit: int) -> str:
        """Return why the gate must not be closed, if the relays that wait there could leave no unit to open it."""
        if not concurrency_limit or concurrency_limit > (batch_count := self._live_concurrency.read_batch_count()):
            return ""
        return (
            f"Up to {batch_count} relays would wait, and the account has {concurrency_limit} units of unreserved "
            "concurrency. None might be left for the replay function, which ends the wait. Raise the account's limit."
        )

    def read_function_timeout(self) -> int:
        return self._timeout.read_upper_bound()

    def create_lease(self) -> Lease:
        """If the replay function is terminated, the lease outlasts any invocation that it has started."""
        return create_lease(self._timeout_at + max(0, self._timeout.get_seconds() - self._wait_seconds))

    def create_dispatcher(
        self, delivery: Delivery, order_by: Sequence[str] = (), *, expects_failures: bool = False
    ) -> BatchDispatcher:
        """`delivery` is that of the dead letters, which can differ from the current setting."""
        invoker, fields = self._invoker, build_event_fields(delivery, is_replay=True, order_by=order_by)
        policy = DispatchPolicy(
            fields,
            self._concurrency,
            _FAILURE_CONCURRENCY,
            expects_failures=expects_failures,
            is_gate_open=self._is_gate_open,
        )
        if max_rate := self._settings.max_rate:
            policy = policy._replace(rate_limiter=RateLimiter(max_rate, self._store, self._clock, self._telemetry))
        return BatchDispatcher(invoker, policy, self._clock, self._telemetry)

    def _is_gate_open(self) -> bool:
        """A live pause also stops the batches that are under way. A redelivery does not stop replay."""
        try:
            return self._ignores_pause or not self._store.gate.read_if_outdated().paused_at
        except Exception as error:  # The caller may have invocations running, so it must continue.
            self._telemetry.log_error("reading the gate", error)
            return False

    def limit_duration(self, *, start_until: float, wait_until: float = math.inf) -> None:
        self._invoker.deadline = min(self._invoker.deadline, start_until)
        self._invoker.detach_at = min(self._invoker.detach_at, wait_until)

    def isolate_records(self, *, expects_hangs: bool) -> None:
        self.state.hangs.expects_hangs |= expects_hangs
        self.state.hangs.isolate(self._clock.now())

    def throttle(self, record_count: int) -> None:
        """Wait until the rate limit allows `record_count` more records, or until the deadline."""
        deadline = self.deadline
        with self._rate_lock:
            now = self._clock.now()
            slot_at = max(self._next_slot_at, now - _BURST_SECONDS)
            self._next_slot_at = slot_at + record_count / self._rate
        if (wait_seconds := min(slot_at, deadline) - now) > 0:
            self._clock.sleep(wait_seconds)
