"""Invokes the handler function. An invocation starts only if its timeout ends before the caller's deadline."""

import math
import threading
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial

from ..clock import Clock
from ..model.errors import MAX_MESSAGE_LENGTH, Cause, CauseKind
from ..model.record import StreamRecord
from ..model.values import JsonObject, encode_json
from ..ports import INVOKE_MARGIN_SECONDS, AccountConcurrencyExceeded, Function, FunctionThrottled, InvocationRejected
from .circuit_breaker import CircuitBreaker
from .congestion import CongestionControl
from .function_timeout import FunctionTimeout, describe_excess
from .hang_detector import HangDetector
from .response_parser import ALL_APPLIED, InvocationResult, Rejection, ResponseLost, parse_response

_MAX_EVENT_BYTES = 6_000_000  # Lambda accepts 6 MiB.


def compute_invoke_deadline(caller_deadline: float, timeout_seconds: float) -> float:
    """An invocation cannot be cancelled. One that ran past `caller_deadline` could overwrite newer changes."""
    return caller_deadline - timeout_seconds - INVOKE_MARGIN_SECONDS


@dataclass(eq=False, slots=True)
class Invocation:
    future: Future[InvocationResult]
    record_count: int
    started_at: float
    is_hanging: bool = False


class FunctionState:
    """What a process has learned about the handler function. It outlives a batch, and correctness never needs it."""

    def __init__(self, timeout: FunctionTimeout, batch_size: int, max_blocking_seconds: float) -> None:
        self.timeout = timeout
        self.max_blocking_seconds = max_blocking_seconds
        self.breaker = CircuitBreaker()
        self.congestion = CongestionControl(batch_size)
        self.hangs = HangDetector(max_blocking_seconds)
        self._detached: dict[Invocation, tuple[float, float]] = {}  # When it was detached, and when it must end.
        self._awaited_hangs: set[Invocation] = set()
        self._lock = threading.Lock()

    def add_hang(self, invocation: Invocation) -> None:
        with self._lock:
            self._awaited_hangs.add(invocation)

    def add_detached(self, invocation: Invocation, now: float, ends_at: float) -> None:
        with self._lock:
            self._awaited_hangs.discard(invocation)
            self._detached[invocation] = now, ends_at

    def count_hangs(self, now: float) -> int:
        """Return how many are still running. A late success shows only that the usual duration is now longer."""
        with self._lock:
            for invocation, (detached_at, ends_at) in list(self._detached.items()):
                if invocation.future.done() and invocation.future.result() is ALL_APPLIED:
                    # Lambda freezes a process between invocations, so the time of the response means nothing.
                    self.hangs.record_success(invocation.record_count, detached_at - invocation.started_at)
                if invocation.future.done() or now >= ends_at:
                    del self._detached[invocation]
            self._awaited_hangs = {hang for hang in self._awaited_hangs if not hang.future.done()}
            return len(self._detached) + len(self._awaited_hangs)


class Invoker:
    """For one invocation of the relay or replay. Nothing starts after `deadline`, or is read after `wait_seconds`."""

    def __init__(
        self,
        function: Function,
        state: FunctionState,
        clock: Clock,
        *,
        wait_seconds: int,
        deadline: float,
    ) -> None:
        self.state = state
        self.deadline = deadline
        self.detach_at = math.inf
        """From this time every running invocation counts as a hang."""
        self.hit_concurrency_limit = False
        self.running_until: dict[str, float] = {}
        """By ordering key, until when a detached invocation may run. The caller must block the key for that long."""
        self._function = function
        self._wait_seconds = wait_seconds
        self._clock = clock

    @property
    def has_time(self) -> bool:
        return self._clock.now() < self.deadline

    def stop(self) -> None:
        self.deadline = min(self.deadline, self._clock.now())

    def start(self, records: Sequence[StreamRecord], fields: JsonObject) -> Invocation:
        """Send one event with `fields` and as many of `records` as fit."""
        while True:
            event = encode_json({"Records": [record.raw for record in records], **fields})
            if len(event) <= _MAX_EVENT_BYTES or len(records) <= 1:
                break
            records = records[: max(1, len(records) * _MAX_EVENT_BYTES // len(event))]
        future = self._clock.run_in_background(partial(self._call_function, event, records))
        return Invocation(future, len(records), self._clock.now())

    def detach(self, invocation: Invocation, keys: Sequence[str]) -> str:
        """Stop waiting for `invocation`, which may write `keys` until its timeout. Return advice on that timeout."""
        timeout_seconds = self.state.timeout.read_upper_bound()
        ends_at = invocation.started_at + timeout_seconds + INVOKE_MARGIN_SECONDS
        self.running_until.update(dict.fromkeys(keys, ends_at))
        self.state.add_detached(invocation, self._clock.now(), ends_at)
        return describe_excess(timeout_seconds, self._wait_seconds) if timeout_seconds > self._wait_seconds else ""

    def _call_function(self, event: bytes, records: Sequence[StreamRecord]) -> InvocationResult:
        """Runs in a background thread, possibly during a later invocation, so it has no side effects."""
        try:
            return parse_response(self._function.invoke(event, self._wait_seconds), records)
        except InvocationRejected as error:
            message = str(error)[:MAX_MESSAGE_LENGTH]
            return Rejection(
                Cause(CauseKind.TRANSIENT, "FunctionNotInvoked", message),
                detail=message,
                is_throttle=isinstance(error, FunctionThrottled),
                is_account_limit=isinstance(error, AccountConcurrencyExceeded),
            )
        except Exception as error:
            return ResponseLost(type(error).__name__, str(error)[:MAX_MESSAGE_LENGTH])
