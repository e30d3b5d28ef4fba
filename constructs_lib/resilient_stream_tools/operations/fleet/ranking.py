"""Reduce a consumer's health to a state and one line of findings."""

from __future__ import annotations

from collections.abc import Iterator
from enum import StrEnum
from typing import NamedTuple

from ...terminal_text import format_count, format_duration
from ..health_checks import Health

_BACKLOG_ALARMS = {"Backlog", "BacklogAge"}


class ConsumerState(StrEnum):
    """In descending order of severity. Those in which nothing is delivered or held come first."""

    STOPPED = "stopped"
    PAUSED = "paused"
    BYPASSED = "bypassed"
    DOWN = "down"
    FAILING = "failing"
    REPLAY_PAUSED = "replay paused"
    UNKNOWN = "unknown"
    REDELIVERING = "redelivering"
    BACKLOG = "backlog"
    HEALTHY = "healthy"


class ConsumerStatus(NamedTuple):
    consumer: str
    stack: str  # Empty if unknown.
    state: ConsumerState  # That of the first finding.
    findings: list[str]  # Worst first. They include `errors`.
    errors: list[str]  # What could not be read.
    health: Health | None  # None if unreadable. It has no `running_until`, `resyncs` or `function_updated_at`.

    @property
    def needs_attention(self) -> bool:
        return bool(self.health and self.health.needs_attention)


def build_status(name: str, stack: str, health: Health | None, errors: list[str]) -> ConsumerStatus:
    findings = [(ConsumerState.UNKNOWN, error) for error in errors]
    if health:
        findings += [*_iter_delivery_findings(health), *_iter_failure_findings(health), *_iter_other_findings(health)]
    findings.sort(key=lambda finding: list(ConsumerState).index(finding[0]))
    state = findings[0][0] if findings else ConsumerState.HEALTHY
    return ConsumerStatus(name, stack, state, [text for _, text in findings], errors, health)


def compute_sort_key(status: ConsumerStatus) -> tuple[int, float, int, str]:
    """Within a state, the longest pause and then the largest backlog come first."""
    health = status.health
    paused_at = health.live_pause.paused_at if health and health.live_pause else float("inf")
    dead_letter_count = health.backlog.dead_letter_count if health else 0
    return list(ConsumerState).index(status.state), paused_at, -dead_letter_count, status.consumer


def _iter_delivery_findings(health: Health) -> Iterator[tuple[ConsumerState, str]]:
    if health.polling is False:
        yield ConsumerState.STOPPED, f"the mapping is not polling ({health.mapping_state})"
    if health.live_pause:
        yield ConsumerState.PAUSED, f"all delivery is paused {health.live_pause.format_summary(health.checked_at)}"
    elif health.paused:
        yield ConsumerState.REPLAY_PAUSED, "automatic replay is paused"
    if health.bypass:
        yield ConsumerState.BYPASSED, f"the mapping invokes {health.bypass.mapped_function}"
    if health.redelivery:
        yield ConsumerState.REDELIVERING, f"redelivery {health.redelivery.format_summary(health.checked_at)}"


def _iter_failure_findings(health: Health) -> Iterator[tuple[ConsumerState, str]]:
    if outage := health.outage:
        duration = format_duration(health.checked_at - outage.started_at)
        yield ConsumerState.DOWN, f"every record has failed for {duration}, with {outage.cause_type}"
    elif health.is_stalled:
        yield ConsumerState.DOWN, "every live record is failing"
    if health.has_mapping_problem:
        yield ConsumerState.FAILING, health.last_result
    if health.relay and health.relay.errors:
        yield ConsumerState.FAILING, format_count(health.relay.errors, "relay error")
    if names := list(health.alarms_firing):
        state = ConsumerState.BACKLOG if _BACKLOG_ALARMS.issuperset(names) else ConsumerState.FAILING
        yield state, f"in alarm: {', '.join(names)}"


def _iter_other_findings(health: Health) -> Iterator[tuple[ConsumerState, str]]:
    backlog = health.backlog
    if backlog.dead_letter_count:
        size = ("" if backlog.is_complete else "more than ") + format_count(backlog.dead_letter_count, "dead letter")
        yield ConsumerState.BACKLOG, f"{size}, the oldest for {format_duration(backlog.compute_age(health.checked_at))}"
    if health.needs_attention:
        return
    if health.polling is None:
        yield ConsumerState.UNKNOWN, "no recent polls are reported"
    if health.has_unresolved_failure:
        yield ConsumerState.UNKNOWN, "records have failed, and no later success is reported"
    if health.queued_batches:
        yield ConsumerState.UNKNOWN, f"{format_count(health.queued_batches, 'message')} in the intake queue"
