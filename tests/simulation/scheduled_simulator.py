"""A simulator whose processes run concurrently, in the order of their wake times, and are started by a poller."""

import heapq
import io
import math
import warnings
import zlib
from contextlib import redirect_stdout
from functools import partial

from greenlet import getcurrent

from resilient_stream_runtime import PoisonRecord, RetryLater
from resilient_stream_runtime.ports import REPLAY_TRIGGER_MESSAGE, REPLAY_TRIGGER_SECONDS
from tests.support.process import WAITING_LABEL
from tests.support.simulator import InjectedFault, Simulator

from .invocation_limits import PauseChecker, RateChecker, RetryAfterChecker

_MAX_SCHEDULED_ACTIONS = 400_000


class ScheduledSimulator(Simulator):
    """A subclass sets `poller` and `invariants`, and implements the methods that raise NotImplementedError."""

    def __init__(self, **options):
        super().__init__(**options)
        self.trace_checksum = 0
        self._running_count = 0
        self._scheduled_actions = []  # A heap of (timestamp, tick, action).
        self._exit_callbacks = {}
        self._next_poll_at = math.inf
        self.pauses = PauseChecker(self)
        self.retry_afters = RetryAfterChecker(self)
        self.rates = None

    def limit_rate(self, max_rate):
        self.deploy(max_rate=max_rate)
        self.rates = RateChecker(max_rate)

    def run(self):
        """Raise AssertionError if a guarantee is violated."""
        # Decorated handlers log, and one whose process is killed leaves coroutines that never started.
        with redirect_stdout(io.StringIO()), warnings.catch_warnings(action="ignore", category=RuntimeWarning):
            self._run_scenario()
        return self

    def _run_scenario(self):
        raise NotImplementedError

    def _start_batch(self, batch):
        raise NotImplementedError

    def _sample_latency(self, label):
        raise NotImplementedError

    def _should_crash(self, process):
        return False

    def _is_expected_error(self, error):
        """Return True if the relay or replay may end with `error`."""
        return False

    def sample_clock_skew(self):
        return 0.0

    # The scheduler.

    def schedule(self, timestamp, action):
        heapq.heappush(self._scheduled_actions, (timestamp, self.tick(), action))

    @property
    def has_scheduled_actions(self):
        return bool(self._scheduled_actions)

    def call_on_exit(self, process, callback):
        self._exit_callbacks[process] = callback

    def _run_scheduled_actions(self):
        for _ in range(_MAX_SCHEDULED_ACTIONS):
            if not self._scheduled_actions:
                return
            timestamp, _, action = heapq.heappop(self._scheduled_actions)
            self.time = max(self.time, timestamp)
            action()
        raise AssertionError(f"the run is not idle after {_MAX_SCHEDULED_ACTIONS} scheduled actions")

    def register_process(self, process):
        self._running_count += process.name != "thread"
        if self.rates and process.name == "thread":
            self.rates.on_thread_started(getcurrent(), process)
        start_at = self.time if process.name == "thread" else self.time + self._sample_latency("start")
        self.schedule(start_at, partial(self._resume_process, process))
        return process

    def _resume_process(self, process, should_crash=False):
        if process.dead:
            return
        self.trace_checksum = zlib.crc32(f"{self.time} {process.name} {process.at}".encode(), self.trace_checksum)
        # A detached thread outlives its sandbox's invocation, which can then no longer crash.
        if not process.sandbox.dead and (should_crash or self._should_crash(process)):
            process = process.sandbox
            process.crash()
        else:
            process.resume()
        if process.dead:
            self._on_process_ended(process)
        else:
            self.schedule(process.wake_at, partial(self._wake_process, process, process.wake_at))

    def _wake_process(self, process, timestamp):
        if process.wake_at == timestamp:
            self._resume_process(process)

    def _on_process_ended(self, process):
        process.end_tick = self.tick()
        self._running_count -= process.name != "thread"
        self.event_counts["function timeout"] += process.name == "function" and process.outcome == "timeout"
        error = process.result if process.outcome == "error" else None
        if process.sandbox.name != "function" and error and not self._is_expected_error(error):
            raise AssertionError(f"the {process.sandbox.name} function failed with {error!r}") from error
        if process.caller is not None and process.caller.at == WAITING_LABEL and process in process.caller.awaited:
            self._resume_process(process.caller)
        if callback := self._exit_callbacks.pop(process, None):
            callback(process)

    # Hooks of `Simulator`.

    def step(self, label):
        process, seconds = getcurrent(), self._sample_latency(label)
        if self.rates:
            self.rates.on_step(process, label, seconds)
        process.pause(label, seconds)

    def start_replay_function(self, event, *arguments, **options):
        process = super().start_replay_function(event, *arguments, **options)
        process.event = event
        return process

    def invoke(self, event, wait_seconds):
        thread = getcurrent()
        self.pauses.on_invoke(thread.sandbox)
        self.retry_afters.on_invoke(thread, event)
        if self.rates:
            self.rates.on_invoke(thread, event.count(b'"SequenceNumber"'))
        response = super().invoke(event, wait_seconds)
        self.retry_afters.on_response(thread, event, response)
        return response

    def on_commit(self, process, writes):
        self.invariants.on_commit(process, writes)
        self.retry_afters.on_commit(process, writes)

    def on_replay_triggered(self):
        self.step("before replay trigger")
        if not self.should_inject_fault("lost notification"):
            self.event_counts["replay started by the relay"] += 1
            start_replay = partial(self.start_intake, REPLAY_TRIGGER_MESSAGE, skew=self.sample_clock_skew())
            self.schedule(self.time + REPLAY_TRIGGER_SECONDS, start_replay)

    # The poller.

    def _poll(self):
        for lane in self.poller.ready_lanes():
            if batch := self.poller.take(lane):
                self._start_batch(batch)
        ready_at = self.poller.get_next_ready_time()
        if ready_at is not None and not self.time < self._next_poll_at <= ready_at:
            self._next_poll_at = ready_at
            self.schedule(ready_at, self._poll)

    def _report_outcome(self, batch, poll_tick, outcome):
        records = batch.records
        self.poller.report(batch, outcome)
        self.invariants.check_acknowledged(records, poll_tick)
        self._poll()


def simulate_failure(failure_mode, retry_after_seconds=0):
    """Fail the current call of the handler."""
    if failure_mode == "hang":
        getcurrent().sleep(3600)
    if failure_mode == "exit":
        getcurrent().exit()
    if failure_mode == "retry after":
        raise RetryLater(retry_after_seconds=retry_after_seconds)
    raise {"poison": PoisonRecord, "error": KeyError, "connection error": InjectedFault}[failure_mode]
