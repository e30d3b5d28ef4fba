"""Checks when invocations of the function start: against a pause, `max_records_per_second` and `retry_after_seconds`.

Times are compared on the clock of the invocation's caller wherever the runtime can know no other.
"""

import json
import math
from bisect import bisect_left
from collections import defaultdict
from typing import NamedTuple

from resilient_stream_runtime import Change
from tests.support.process import WAITING_LABEL, assert_in_scheduler

from .operator_invariants import get_partition_key

PAUSE = "invocation during a pause"
RATE = "records per second"
RETRY_AFTER = "attempt before retry_after_seconds"
BREAKER = "probe while the circuit breaker holds"

_MAX_PAUSE_DELAY_SECONDS = 5
_BREAKER_KEY_COUNT = 3
_COMMAND_ACTIONS = ("replay", "replace_record", "discard", "discard_while_failing")


def is_operator_command(sandbox):
    return sandbox.name == "replay" and sandbox.event.get("action") in _COMMAND_ACTIONS


class PauseChecker:
    def __init__(self, simulator):
        self._simulator = simulator
        self._paused_at = math.inf

    def on_pause_acknowledged(self):
        self._paused_at = self._simulator.time

    def on_resume_requested(self):
        self._paused_at = math.inf

    def on_invoke(self, sandbox):
        delay_seconds = self._simulator.time - self._paused_at
        if delay_seconds > _MAX_PAUSE_DELAY_SECONDS and not is_operator_command(sandbox):
            caller = sandbox.event.get("action", sandbox.name)
            assert_in_scheduler(False, f"{PAUSE}: {caller} started one {delay_seconds:.1f} s after the pause")


class _Invocation(NamedTuple):
    started_at: float
    delay_seconds: float  # The simulated latency of its caller's steps, from the request that reserved its slot.
    record_count: int


class RateChecker:
    def __init__(self, max_rate):
        self._max_rate = max_rate
        self._invocations = []
        self._step_seconds = {}  # By process, from its last reservation.
        self._delays_by_thread = {}

    def on_step(self, process, label, seconds):
        if label == "before store advance_counter":
            self._step_seconds[process] = 0
        if process in self._step_seconds:
            self._step_seconds[process] += seconds

    def on_thread_started(self, parent, thread):
        self._delays_by_thread[thread] = self._step_seconds.get(parent, 0)

    def on_invoke(self, thread, record_count):
        self._invocations.append(_Invocation(thread.now(), self._delays_by_thread.pop(thread), record_count))

    def check_run(self):
        """An invocation counts in a second if it would also have started in it without its delay."""
        invocations = sorted(self._invocations)
        for window_start in {invocation.started_at - invocation.delay_seconds for invocation in invocations}:
            first, last = (bisect_left(invocations, (window_start + offset,)) for offset in (0, 1))
            record_count = sum(
                invocation.record_count
                for invocation in invocations[first:last]
                if invocation.started_at - invocation.delay_seconds >= window_start
            )
            assert record_count <= self._max_rate, (
                f"{RATE}: {record_count} from {window_start:.3f}, but max_records_per_second is {self._max_rate}"
            )


class _RetryAfter(NamedTuple):
    not_before: float
    receiver: object  # The sandbox that received the response.


class RetryAfterChecker:
    """A response binds its receiver at once, and every other process once the receiver has stored it."""

    def __init__(self, simulator):
        self._simulator = simulator
        self._retry_afters = {}  # By item id.

    def on_response(self, thread, event, response):
        if not _is_awaited(thread):
            return
        for change, seconds in _iter_failures(event, response):
            if seconds:
                self._retry_afters[change.id] = _RetryAfter(thread.now() + seconds, thread.sandbox)
                self._simulator.event_counts["response with retry_after_seconds"] += 1

    def on_commit(self, sandbox, writes):
        """A discard deletes the time with the dead letter."""
        if sandbox.event.get("action") == "discard":
            written_ids = {write.key[0] for write in writes}
            for item_id in list(self._retry_afters):
                if written_ids.intersection(self._simulator.build_sequence_ids(item_id, get_partition_key(item_id))):
                    del self._retry_afters[item_id]

    def on_invoke(self, thread, event):
        """An operator can send a key earlier. After any attempt, only its response binds."""
        if not self._retry_afters:
            return
        now, sandbox = thread.now(), thread.sandbox
        for item_id in (Change(record).id for record in json.loads(event)["Records"]):
            not_before, receiver = self._retry_afters.pop(item_id, (0, None))
            if now < not_before and _is_bound(sandbox, receiver) and not is_operator_command(sandbox):
                caller = sandbox.event.get("action", sandbox.name)
                assert_in_scheduler(False, f"{RETRY_AFTER}: {caller} sent {item_id} {not_before - now:.1f} s early")


class BreakerChecker:
    """Once three keys in a row have asked one process to wait, it must not invoke the function for any key."""

    def __init__(self, simulator, get_ordering_key):
        self._simulator = simulator
        self._get_ordering_key = get_ordering_key
        self._failed_keys = defaultdict(set)  # By process.
        self._held_until = {}

    def on_response(self, thread, event, response):
        process, failures = _get_process(thread), list(_iter_failures(event, response))
        if not failures or not all(seconds for _, seconds in failures):
            self._failed_keys.pop(process, None)
            self._held_until.pop(process, None)
            return
        self._failed_keys[process].update(self._get_ordering_key(change.id) for change, _ in failures)
        if len(self._failed_keys[process]) >= _BREAKER_KEY_COUNT:
            self._held_until[process] = thread.now() + failures[-1][1]
            self._simulator.event_counts["circuit breaker held by retry_after_seconds"] += 1

    def on_invoke(self, thread):
        early_seconds = self._held_until.get(_get_process(thread), 0) - thread.now()
        assert_in_scheduler(
            early_seconds <= 0, f"{BREAKER}: {thread.sandbox.name} sent one {early_seconds:.1f} s early"
        )


def _get_process(thread):
    """A relay's process outlives its invocations."""
    return getattr(thread.sandbox, "instance", thread.sandbox)


def _is_awaited(thread):
    """The response of a detached invocation is never read."""
    return thread.caller is not None and thread.caller.at == WAITING_LABEL and thread in thread.caller.awaited


def _is_bound(sandbox, receiver):
    """A resync is an operator's request, and reads no dead letter."""
    is_stored = receiver.outcome == "returned" and receiver.end_tick < sandbox.start_tick
    return sandbox is receiver or (is_stored and sandbox.event.get("action") != "resync_step")


def _iter_failures(event, response):
    """Yield the change and the `retryAfterSeconds` of each failure in a response with per-record results."""
    results = response.payload.get("resilientStream", {}) if isinstance(response.payload, dict) else {}
    if failures := results.get("failed"):
        records = {record["eventID"]: record for record in json.loads(event)["Records"]}
        for failure in failures:
            yield Change(records[failure["eventID"]]), failure.get("retryAfterSeconds", 0)
