"""The plan, the progress and the result of a redelivery."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack

from ...operations import RedeliveryPhase, RedeliveryReport
from ...terminal_text import format_count, format_duration, format_timestamp
from .. import console
from ..options import Target
from ..times import format_instant

_ANNOUNCEMENTS = {
    RedeliveryPhase.WAITING: "Waiting for the function's running invocations to end.",
    RedeliveryPhase.ENQUEUING: "Enqueuing the records in the dead-letter store.",
    RedeliveryPhase.DELIVERING: "Delivering them through replay.",
}


class ProgressDisplay:
    """A line for each phase, and on a terminal a bar."""

    def __init__(self) -> None:
        self.has_started = False
        self._phase: RedeliveryPhase | None = None
        self._bar = ExitStack()
        self._set_count: Callable[[int], None] = lambda _count: None

    def update(self, report: RedeliveryReport) -> None:
        completed_count, total = _get_progress(report)
        if report.phase is not self._phase:
            self.close()
            self._phase = report.phase
            if report.phase in _ANNOUNCEMENTS:
                self.has_started = True
                console.print_error(_ANNOUNCEMENTS[report.phase])
            self._set_count = self._bar.enter_context(console.show_progress(report.phase.capitalize(), total))
        self._set_count(completed_count)

    def close(self) -> None:
        self._bar.close()


def _get_progress(report: RedeliveryReport) -> tuple[int, int | None]:
    if report.phase is RedeliveryPhase.COUNTING:
        return report.record_count, None
    if report.phase is RedeliveryPhase.DELIVERING:
        return max(0, report.enqueued_count - report.pending_count), report.enqueued_count
    return min(report.enqueued_count, report.record_count), report.record_count


def print_plan(plan: RedeliveryReport, print_line: Callable[[str], None]) -> None:
    if plan.is_attached:
        print_line(f"Attaching to the unfinished redelivery since {format_instant(plan.since)}. No other is started.")
        return
    if not plan.record_count:
        print_line("No record of the stream matches, so there is nothing to deliver.")
        return
    cost = f"up to about {plan.estimated_cost_usd:,.2f}" if plan.estimated_cost_usd >= 0.01 else "under 0.01"
    print_line(f"{format_count(plan.record_count, 'record')} to deliver again.")
    print_line(f"Estimated cost: {cost} USD at us-east-1 list prices, plus your function's own.")
    if plan.blocking_seconds:
        duration = format_duration(plan.blocking_seconds)
        print_line(f"Live delivery of all keys waits in the stream meanwhile, for about {duration}.")
    else:
        print_line("The function gets the current state of each changed item. Live delivery does not wait.")


def print_result(target: Target, report: RedeliveryReport) -> None:
    if target.as_json:
        console.print_json(report._asdict() | {"since": format_timestamp(report.since)})
        return
    if report.phase is RedeliveryPhase.PLANNED:
        print_plan(report, console.print_line)
    else:
        _print_totals(target, report)
    if report.is_trimmed:
        console.print_line("Some records expired from the stream before they were read, and are missing.", "bold")


def _print_totals(target: Target, report: RedeliveryReport) -> None:
    suffix = "" if report.pending_count or report.failing_count else ", and all delivered"
    console.print_line(f"{format_count(report.enqueued_count, 'record')} enqueued{suffix}.", "bold")
    if report.pending_count and report.is_paused:
        console.print_line(
            f"  Held by the pause: {report.pending_count:,}. To deliver them, run: {target.format_command('resume')}"
        )
    elif report.pending_count:
        console.print_line(
            f"  Not yet delivered: {report.pending_count:,}. Replay makes no progress now, and continues by itself. "
            f"For the cause, run: {target.format_command('status')}"
        )
    if report.failing_count:
        console.print_line(
            f"  Failing, or behind a record that fails: {report.failing_count:,}. They are kept as dead letters. "
            f"For the causes, run: {target.format_command('status')}"
        )
