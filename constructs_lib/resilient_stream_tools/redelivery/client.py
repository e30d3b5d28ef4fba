"""Previews a redelivery, starts it or attaches to it, and follows it until its records are delivered."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from resilient_stream_runtime.clock import Clock
from resilient_stream_runtime.model.errors import CauseKind
from resilient_stream_runtime.replay import requests
from resilient_stream_runtime.replay.stream_redelivery.scanner import InvalidRedelivery
from resilient_stream_runtime.store import DeadLetterStore, Redelivery, SequenceState, StreamScan

from ..key_selection import KeySelection
from ..terminal_text import format_count, format_timestamp
from .estimates import MappingBudget, estimate_blocking_seconds, estimate_cost, find_budget_violation
from .report import RedeliveryPhase, RedeliveryReport

ReportCallback = Callable[[RedeliveryReport], object]

_MAX_EPOCH_SECONDS = 10**11
# A relative time is evaluated before the preview and the prompt, and so this long before `started_at` at most.
_MAX_PLANNING_SECONDS = 900
_MAX_FAILED_REQUESTS = 3
_MIN_POLL_SECONDS, _MAX_WAIT_POLL_SECONDS, _MAX_BACKLOG_POLL_SECONDS = 1, 5, 60
_SEQUENCES_SCANNED_PER_SECOND = 1000
_STALL_SECONDS = 300


@dataclass
class RedeliveryClient:
    """For one redelivery. Every method can raise `InvalidRedelivery`, and then nothing has been written."""

    request: Callable[[requests.Action], Any]
    start_replay: Callable[[], object]
    read_budget: Callable[[], MappingBudget]
    store: DeadLetterStore
    clock: Clock
    selection: KeySelection
    new_event_ids: bool
    on_progress: ReportCallback = lambda _report: None

    def plan(self, since: float, *, may_attach: bool) -> RedeliveryReport:
        """Write nothing. With `may_attach`, return an earlier redelivery of the same request that has not ended."""
        if isinstance(since, bool) or not isinstance(since, int | float) or not 0 <= since < _MAX_EPOCH_SECONDS:
            raise InvalidRedelivery(f"since ({since!r}) must be seconds since the epoch, such as time.time() - 7200.")
        self._previous = previous = self.store.redeliveries.load()
        if may_attach and previous and self._is_same_request(previous, since) and self._is_in_progress(previous):
            return RedeliveryReport(
                RedeliveryPhase.PLANNED, previous.scan.since, previous.expected_count, is_attached=True
            )
        if may_attach and previous and not previous.scan.is_done:
            raise InvalidRedelivery(
                f"A redelivery since {format_timestamp(previous.scan.since)}, with another time or other options, is "
                "in progress. Wait until `status` no longer shows it."
            )
        return self._preview(int(since))

    def _is_same_request(self, previous: Redelivery, since: float) -> bool:
        """A relative time has advanced by as much as the clock. `previous` covers it, because it begins earlier."""
        max_drift_seconds = self.clock.now() - previous.started_at + _MAX_PLANNING_SECONDS
        return (
            0 <= since - previous.scan.since <= max_drift_seconds
            and list(previous.scan.sequence_ids) == self.selection.sequence_ids
            and previous.has_new_event_ids == self.new_event_ids
        )

    def _is_in_progress(self, previous: Redelivery) -> bool:
        if not previous.scan.is_done:
            return True
        states = filter(self._is_selected, self.store.backlog.scan_states())
        if not any(state.cause.kind == CauseKind.BLOCKED for state in states):
            return False
        # After a deployment, the records that were already delivered need the new code too.
        return bool((self.request(requests.DescribeFunction())["updated_at"] or 0) <= previous.started_at)

    def _preview(self, since: int) -> RedeliveryReport:
        scan, started_at = None, self.clock.now()
        while not (scan and scan.is_done):
            request = requests.PreviewRedelivery(since, self.selection.sequence_ids, scan._asdict() if scan else None)
            response = self.request(request)
            scan = StreamScan(**response["scan"])
            self.on_progress(RedeliveryReport(RedeliveryPhase.COUNTING, since, scan.selected_count))
        wait_seconds = response["wait_seconds"]  # Zero under LATEST_STATE, which does not close the gate.
        blocking_seconds = wait_seconds and estimate_blocking_seconds(scan, wait_seconds, self.clock.now() - started_at)
        if blocking_seconds and scan.selected_count:
            paused_at = self.store.gate.read().paused_at
            paused_seconds = paused_at and self.clock.now() - paused_at
            if violation := find_budget_violation(self.read_budget(), blocking_seconds, paused_seconds):
                raise InvalidRedelivery(
                    f"The request selects {format_count(scan.selected_count, 'record')}. {violation}"
                )
        cost = round(estimate_cost(scan, is_ordered=bool(wait_seconds)), 6)
        return RedeliveryReport(
            RedeliveryPhase.PLANNED, since, scan.selected_count, cost, blocking_seconds, is_trimmed=scan.is_trimmed
        )

    def execute(self, plan: RedeliveryReport, caller: str = "", concurrency_limit: int = 0) -> RedeliveryReport:
        """`plan` is from the last call of `plan`. After the start, the schedule continues if this call does not."""
        if not plan.is_attached:
            self._start(plan, caller, concurrency_limit)
        report = self._enqueue_records(plan)
        self.start_replay()
        return self._follow_backlog(report._replace(phase=RedeliveryPhase.DELIVERING))

    def _start(self, plan: RedeliveryReport, caller: str, concurrency_limit: int) -> None:
        """The request is never repeated, because the first may have finished, and a second would start another."""
        sequence_ids = self.selection.sequence_ids
        self.on_progress(
            plan._replace(phase=RedeliveryPhase.WAITING if plan.blocking_seconds else RedeliveryPhase.ENQUEUING)
        )
        try:
            self.request(
                requests.StartRedelivery(
                    plan.since, sequence_ids, self.new_event_ids, plan.record_count, caller, concurrency_limit
                )
            )
        except Exception:
            current = self.store.redeliveries.load()
            is_new = current and (self._previous is None or current.id != self._previous.id)
            if not (current and is_new and self._is_same_request(current, plan.since)):
                raise

    def _enqueue_records(self, report: RedeliveryReport) -> RedeliveryReport:
        while True:
            progress = self._request_progress()
            wait_seconds = progress["ready_at"] - self.clock.now()
            report = report._replace(
                phase=RedeliveryPhase.WAITING if wait_seconds > 0 else RedeliveryPhase.ENQUEUING,
                enqueued_count=progress["enqueued_count"],
                is_trimmed=report.is_trimmed or progress["is_trimmed"],
            )
            self.on_progress(report)
            if progress["is_done"]:
                return report
            # Without a record, this clock may be ahead of the function's, which is then still waiting.
            if wait_seconds > 0 or progress["is_busy"] or not report.enqueued_count:
                self.clock.sleep(min(max(wait_seconds, _MIN_POLL_SECONDS), _MAX_WAIT_POLL_SECONDS))

    def _request_progress(self) -> Any:
        """A request fails if the schedule saves its progress at the same time. Repeating this one is safe."""
        for _ in range(_MAX_FAILED_REQUESTS - 1):
            try:
                return self.request(requests.ContinueRedelivery())
            except Exception:
                self.clock.sleep(_MIN_POLL_SECONDS)
        return self.request(requests.ContinueRedelivery())

    def _follow_backlog(self, report: RedeliveryReport) -> RedeliveryReport:
        """Return when replay has tried every entry, is paused, or has made no progress for `_STALL_SECONDS`."""
        progressed_at = self.clock.now()
        min_pending_count, was_final = math.inf, False
        while True:
            report, sequence_count = self._count_backlog(report)
            if report.pending_count < min_pending_count:
                min_pending_count, progressed_at = report.pending_count, self.clock.now()
            is_final = report.is_paused or not report.pending_count
            # The index is eventually consistent, so one scan can miss entries.
            if (is_final and was_final) or self.clock.now() - progressed_at >= _STALL_SECONDS:
                return report._replace(phase=RedeliveryPhase.ENDED)
            self.on_progress(report)
            was_final = is_final
            delay_seconds = 0 if is_final else sequence_count / _SEQUENCES_SCANNED_PER_SECOND
            self.clock.sleep(min(max(delay_seconds, _MIN_POLL_SECONDS), _MAX_BACKLOG_POLL_SECONDS))

    def _count_backlog(self, report: RedeliveryReport) -> tuple[RedeliveryReport, int]:
        """Return `report` with the current counts, and the number of sequences that were scanned."""
        pending_count = failing_count = sequence_count = 0
        for state in self.store.backlog.scan_states():
            sequence_count += 1
            if self._is_selected(state):
                count = state.ordered.entry_count + state.dirty.is_set
                if _is_failing(state, self.clock.now()):
                    failing_count += count
                else:
                    pending_count += count
        is_paused = self.store.backlog.is_paused()
        return report._replace(
            pending_count=pending_count, failing_count=failing_count, is_paused=is_paused
        ), sequence_count

    def _is_selected(self, state: SequenceState) -> bool:
        return self.selection.storing_ids is None or state.sequence_id in self.selection.storing_ids


def _is_failing(state: SequenceState, now: float) -> bool:
    """A sequence that is due or claimed is about to get another attempt."""
    has_failed = state.last_failure.kind not in (CauseKind.BLOCKED, CauseKind.UNTRIED)
    return has_failed and state.due_at > now and not state.is_claimed
