"""Print one line per consumer, for `status --all-stacks` and for an erasure over all stacks."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from ...operations import ConsumerState, ConsumerStatus, DeadLetterSummary, Erasure, ErasureState
from ...terminal_text import format_count, format_duration, format_timestamp
from ..console import print_json, print_line
from ..options import Target
from .health import serialize_live_pause, serialize_redelivery

_MAX_ITEMS_SHOWN = 10
_STYLES = {ConsumerState.HEALTHY: "", ConsumerState.BACKLOG: "yellow", ConsumerState.REDELIVERING: "yellow"}


def print_fleet_status(target: Target, statuses: Sequence[ConsumerStatus]) -> None:
    if target.as_json:
        print_json([serialize_status(target, status) for status in statuses])
        return
    name_width = max(len(status.consumer) for status in statuses)
    state_width = max(len(status.state) for status in statuses)
    for status in statuses:
        findings = [finding.removesuffix(".") for finding in status.findings] or [_format_lag(status)]
        if _is_paused(status):
            findings.append(f"to resume, run: {format_consumer_command(target, status, 'resume')}")
        line = f"{status.state:<{state_width}}  {status.consumer:<{name_width}}  {'; '.join(findings)}"
        print_line(line, _STYLES.get(status.state, "red"))
    print_line()
    print_line(_format_totals(status.state for status in statuses), "bold")
    if statuses[0].state is not ConsumerState.HEALTHY and statuses[0].stack:
        print_line(f"For the next step, run: {format_consumer_command(target, statuses[0], 'status')}")


def format_consumer_command(target: Target, status: ConsumerStatus, command: str) -> str:
    return target._replace(stack=status.stack, consumer=status.consumer).format_command(command)


def _is_paused(status: ConsumerStatus) -> bool:
    return bool(status.health and (status.health.paused or status.health.live_pause))


def _format_lag(status: ConsumerStatus) -> str:
    ages = status.health.iterator_age_seconds if status.health else []
    return f"{format_duration(ages[-1])} behind" if ages else "idle"


def _format_totals(states: Iterable[str]) -> str:
    counts = Counter(states)
    totals = ", ".join(f"{count:,} {state}" for state, count in counts.items())
    return f"{format_count(counts.total(), 'consumer')}: {totals}."


def serialize_status(target: Target, status: ConsumerStatus) -> dict[str, Any]:
    """The fields that come from `status.health` are null if it could not be read."""
    health = status.health
    commands = ["status"] if status.state is not ConsumerState.HEALTHY and status.stack else []
    commands += ["resume"] if _is_paused(status) else []
    return {
        "consumer": status.consumer,
        "stack": status.stack or None,
        "state": status.state,
        "findings": status.findings,
        "errors": status.errors,
        "needs_attention": status.needs_attention,
        "sink_state": health and health.sink_state,
        "letters": health and health.backlog.dead_letter_count,
        "iterator_age_seconds": health and next(reversed(health.iterator_age_seconds), None),
        "alarms_firing": health and list(health.alarms_firing),
        "paused": health and health.paused,
        "live_pause": health and serialize_live_pause(health.live_pause),
        "redelivery": health and serialize_redelivery(health.redelivery),
        "next_commands": [format_consumer_command(target, status, command) for command in commands],
    }


def print_erasures(target: Target, erasures: Sequence[Erasure]) -> None:
    """Print a plan or its results. In text, the consumers with no match are only counted."""
    erasures = sorted(erasures, key=lambda erasure: list(ErasureState).index(erasure.state))
    if target.as_json:
        print_json(list(map(_serialize_erasure, erasures)))
        return
    for erasure in erasures:
        if erasure.state is ErasureState.NO_MATCH:
            continue
        reason = f": {erasure.error}" if erasure.error else ""
        print_line(f"{erasure.state}  {erasure.name} (table {erasure.table or 'unknown'}){reason}")
        items = _list_items(erasure)
        for item, status in items[:_MAX_ITEMS_SHOWN]:
            scope = ", ".join(item.selected_item_ids) or f"{item.item_id} ({format_count(item.letters, 'dead letter')})"
            print_line(f"  {scope}: {status}")
        if len(items) > _MAX_ITEMS_SHOWN:
            print_line(f"  and {len(items) - _MAX_ITEMS_SHOWN:,} more, which --json lists")
    print_line(_format_totals(erasure.state for erasure in erasures), "bold")
    if any(erasure.existing_items for erasure in erasures):
        print_line("An item that is still in its table may be unrelated. Delete it, or name your tables with --table.")


def _list_items(erasure: Erasure) -> list[tuple[DeadLetterSummary, str]]:
    outcomes: Sequence[str] = erasure.outcomes or ["not_erased" if erasure.error else "planned"] * len(erasure.items)
    return [*zip(erasure.items, outcomes, strict=True), *((item, "still_in_table") for item in erasure.existing_items)]


def _serialize_erasure(erasure: Erasure) -> dict[str, Any]:
    items = [
        {
            "item_id": item.item_id,
            "selected_item_ids": item.selected_item_ids,
            "letters": item.letters,
            "since": format_timestamp(item.since),
            "status": status,
        }
        for item, status in _list_items(erasure)
    ]
    fields = {"consumer": erasure.name, "table": erasure.table or None, "state": erasure.state}
    return fields | {"error": erasure.error or None, "items": items}
