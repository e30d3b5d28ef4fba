"""A Python handler, run as Lambda would run it."""

import io
import json
import math
import sys
import uuid
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any

from resilient_stream_runtime.handler.scheduler import scheduler

from .clock import VirtualClock, is_interrupt
from .lanes import Outcome
from .metrics import Metrics
from .scheduler import VirtualScheduler
from .template import build_function_arn, parse_function_name

Handler = Callable[[Any, Any], Any]

# Values of `Reason` in Lambda's TooManyRequestsException.
ACCOUNT_THROTTLE = "ConcurrentInvocationLimitExceeded"
RATE_THROTTLE = "FunctionInvocationRateLimitExceeded"

_REQUESTS_PER_SECOND_PER_UNIT = 10


@dataclass(frozen=True)
class Costs:
    """Latencies in virtual seconds, in addition to the time that the handler sleeps."""

    invoke: float = 0.02
    per_record: float = 0
    """Charged for each record of the event, before the handler runs."""
    read: float = 0.005
    """One DynamoDB read request by the relay or by replay."""
    write: float = 0.015
    """One transaction on the dead-letter store."""


@dataclass
class Concurrency:
    """An account's concurrency limit, which its functions share."""

    limit: float = math.inf
    running_count: int = 0
    _start_times: deque[float] = field(default_factory=deque, init=False, repr=False)

    def acquire(self, now: float) -> str | None:
        """Acquire one unit for an invocation that starts at `now`, or return the reason for throttling it."""
        while self._start_times and self._start_times[0] <= now - 1:
            self._start_times.popleft()
        if self.running_count >= self.limit:
            return ACCOUNT_THROTTLE
        if len(self._start_times) >= _REQUESTS_PER_SECOND_PER_UNIT * self.limit:
            return RATE_THROTTLE
        self._start_times.append(now)
        self.running_count += 1
        return None

    def release(self) -> None:
        self.running_count -= 1


class HandlerMistake(AssertionError):
    """The entry point would lose records. This aborts the run, whereas any other error fails a record."""


class InitError(Exception):
    """The function's code could not be loaded."""


class ReportedError(Exception):
    """An error of another runtime, with the payload in which Lambda reports it."""

    def __init__(self, payload: dict[str, Any]) -> None:
        super().__init__(f"{payload['errorType']}: {payload['errorMessage']}")
        self.payload = payload


@dataclass
class LambdaContext:
    clock: VirtualClock
    deadline: float
    function_name: str
    invoked_function_arn: str
    aws_request_id: str
    function_version: str = "$LATEST"
    memory_limit_in_mb: int = 1024
    log_group_name: str = "model"
    log_stream_name: str = "model"

    def get_remaining_time_in_millis(self) -> int:
        return max(0, int((self.deadline - self.clock.now()) * 1000))


class ModelFunction:
    """Call it with an event to get the outcome. The handler's output goes to `logs` and `metrics`."""

    def __init__(
        self,
        handler: Handler,
        clock: VirtualClock,
        *,
        timeout: float = 60,
        costs: Costs | None = None,
        arn: str = build_function_arn("Function"),
        metrics: Metrics | None = None,
        echo: bool = False,
        concurrency: Concurrency | None = None,
    ) -> None:
        self.handler = handler
        self.clock = clock
        self.timeout = timeout
        self.costs = costs or Costs()
        self.arn = arn
        self.metrics = metrics or Metrics()
        self.echo = echo
        self.throttled = False
        """If True, Lambda throttles every invocation."""
        self.fails_to_import = False
        """If True, simulates a deployment whose code cannot be loaded."""
        self.concurrency = concurrency or Concurrency()
        self.logs: list[str] = []
        self.invocations = 0
        self._scheduler = VirtualScheduler(clock)

    def __call__(self, event: Any) -> Outcome:
        called_at = self.clock.now()
        self.clock.sleep(self.costs.invoke)
        throttle_reason = None if self.throttled else self.concurrency.acquire(self.clock.now())
        if self.throttled or throttle_reason:
            self.metrics.put_function_metric("Throttles", self.arn, called_at, 1)
            return Outcome("throttled", throttle_reason)
        self.invocations += 1
        deadline, request_id = self.clock.now() + self.timeout, str(uuid.UUID(int=self.invocations))
        context = LambdaContext(self.clock, deadline, parse_function_name(self.arn), self.arn, request_id)
        log = _LogStream(self)
        task = self.clock.start(lambda: self._invoke(event, context, log, called_at), timeout=self.timeout, output=log)
        self.clock.wait(task)
        return Outcome("timeout") if task.is_timed_out else task.result

    def _invoke(self, event: Any, context: LambdaContext, log: "_LogStream", called_at: float) -> Outcome:
        started_at, outcome = self.clock.now(), Outcome("timeout")
        try:
            outcome = self._call_handler(event, context)
        finally:
            self.concurrency.release()
            log.flush_partial_line()
            has_failed = outcome.kind != "returned" or self.clock.now() >= context.deadline
            duration_ms = (self.clock.now() - started_at) * 1000
            for name, value in (("Invocations", 1), ("Errors", int(has_failed)), ("Duration", duration_ms)):
                self.metrics.put_function_metric(name, self.arn, called_at, value, published_at=self.clock.now())
        return outcome

    def _call_handler(self, event: Any, context: LambdaContext) -> Outcome:
        scheduler.set(self._scheduler)
        try:
            if self.fails_to_import:
                raise InitError("Unable to import module 'handler'")
            self.clock.sleep(self.costs.per_record * len(event.get("Records", ())))
            return Outcome("returned", json.loads(json.dumps(self.handler(event, context), default=_encode_decimal)))
        except BaseException as error:
            if isinstance(error, HandlerMistake) or is_interrupt(error):
                raise
            print("[ERROR]", error if isinstance(error, ReportedError) else f"{type(error).__name__}: {error}")
            if isinstance(error, Exception | SystemExit):
                return Outcome("error", error)
            process_exit = SystemExit(1)  # Lambda's Python runtime catches only `Exception`, so its process exits.
            process_exit.__cause__ = error
            return Outcome("error", process_exit)


class _LogStream(io.StringIO):
    """One invocation's output. It is line-buffered, because a run can stop during an invocation."""

    def __init__(self, function: ModelFunction) -> None:
        super().__init__()
        self._function = function
        self._partial_line = ""

    def write(self, text: str) -> int:
        *lines, self._partial_line = (self._partial_line + text).split("\n")
        for line in lines:
            self._function.logs.append(line)
            self._function.metrics.put_embedded(line)
        if self._function.echo:
            sys.stderr.write(text)
        return len(text)

    def flush_partial_line(self) -> None:
        if self._partial_line:
            self.write("\n")


def _encode_decimal(value: object) -> float:
    """Lambda's Python runtime serializes a Decimal in a response, and fails on other types."""
    if not isinstance(value, Decimal):
        raise TypeError(f"Unable to marshal response: {type(value).__name__} is not JSON serializable")
    return float(value)
