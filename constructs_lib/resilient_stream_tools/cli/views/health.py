"""Print the health reports of `status`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from resilient_stream_runtime.store import Backlog, CauseGroup

from ...operations import Activity, Health
from ...operations.health_checks import RECENT_MINUTES, SinkState
from ...operations.metric_series import TREND_MINUTES
from ...operations.outage import OutageReport
from ...operations.store_state import LivePause, RedeliveryProgress
from ...terminal_text import format_count, format_duration, format_timestamp
from ..advice import choose_next_step
from ..console import print_field, print_json, print_line, print_table
from ..options import Target
from ..step import Step

_SPARKLINE_BARS = "▁▂▃▄▅▆▇█"
_MAX_GROUPS_SHOWN = 10


def print_health_reports(target: Target, reports: Sequence[Health]) -> None:
    steps = [choose_next_step(report, target._replace(consumer=report.consumer)) for report in reports]
    if target.as_json:
        print_json(list(map(_serialize_health, reports, steps)))
        return
    for index, (report, step) in enumerate(zip(reports, steps, strict=True)):
        if index:
            print_line()
        _print_health(report, step)


def _serialize_health(health: Health, step: Step) -> dict[str, Any]:
    return health._asdict() | {
        "bypass": health.bypass and health.bypass._asdict(),
        "live_pause": serialize_live_pause(health.live_pause),
        "redelivery": serialize_redelivery(health.redelivery),
        "function": health.function._asdict(),
        "relay": health.relay and health.relay._asdict(),
        "replay": health.replay._asdict(),
        "backlog": {
            "letters": health.backlog.dead_letter_count,
            "items": health.backlog.item_count,
            "complete": health.backlog.is_complete,
            "counted_at": format_timestamp(health.backlog.counted_at),
            "causes": list(map(_serialize_group, health.backlog.groups)),
        },
        "outage": health.outage and _serialize_outage(health.outage),
        "recovered_at": format_timestamp(health.recovered_at),
        "running_until": {key: format_timestamp(expires_at) for key, expires_at in health.running_until.items()},
        "success_minutes": list(map(format_timestamp, health.success_minutes)),
        "function_updated_at": health.function_updated_at and format_timestamp(health.function_updated_at),
        "checked_at": format_timestamp(health.checked_at),
        "sink_state": health.sink_state,
        "sink_is_down": health.sink_state is SinkState.DOWN,
        "needs_attention": health.needs_attention,
        "next_step": " ".join(step.lines),
        "next_action": step.action,
        "next_commands": list(step.commands.values()),
    }


def serialize_live_pause(pause: LivePause | None) -> dict[str, Any] | None:
    return pause._asdict() | {"paused_at": format_timestamp(pause.paused_at)} if pause else None


def serialize_redelivery(progress: RedeliveryProgress | None) -> dict[str, Any] | None:
    if progress is None:
        return None
    timestamps = {"since": format_timestamp(progress.since), "started_at": format_timestamp(progress.started_at)}
    return progress._asdict() | timestamps


def _serialize_outage(outage: OutageReport) -> dict[str, Any]:
    return outage._asdict() | {
        "started_at": format_timestamp(outage.started_at),
        "group": outage.group and outage.group.id,
    }


def _serialize_group(group: CauseGroup) -> dict[str, Any]:
    return {
        "id": group.id,
        "label": group.label,
        "kind": group.kind,
        "items": group.item_count,
        "letters": group.dead_letter_count,
        "oldest": format_timestamp(group.oldest),
        "newest": format_timestamp(group.newest),
        "setback_label": group.last_error_label,
        "setback_kind": group.last_error_kind,
        "failed_at": format_timestamp(group.failed_at),
        "fewest_attempts": group.min_attempt_count,
        "never_replayed": group.never_replayed_count,
        "leased": group.leased_count,
        "is_unverified": group.is_unverified,
    }


def _print_health(health: Health, step: Step) -> None:
    print_line(f"{health.consumer} ({health.delivery})", "bold")
    _print_delivery_state(health)
    print_field("IteratorAge", _format_trend(health.iterator_age_seconds))
    if health.relay and health.bypass:
        print_field("Relay", f"BYPASSED: {health.relay.name} receives no records", "red")
    elif health.relay:
        _print_activity("Relay", health.relay)
    _print_activity("Function", health.function, health.failed_records)
    _print_sink_state(health)
    print_field("Alarms", ", ".join(health.alarms_firing) or "none firing", "red" if health.alarms_firing else "")
    print_field("Replay", "PAUSED" if health.paused else "automatic", "yellow" if health.paused else "")
    _print_log_group(health.replay)
    if health.queued_batches:
        print_field("Intake", f"{format_count(health.queued_batches, 'message')} in the queue")
    for run, totals in health.resyncs.items():
        segments = f"{totals['segments_done']} of {totals['segments']} segments"
        print_field("Resync", f"{run}: {totals['synced']:,} synced, {segments}")
    _print_backlog(health.backlog, health.checked_at)
    print_line()
    print_line(f"Next: {step.situation}", "bold")
    for line in step.lines[1:]:
        print_line(f"  {line}")


def _print_delivery_state(health: Health) -> None:
    polling = {True: "polling", False: "NOT POLLING", None: "no polls reported yet"}[health.polling]
    bypass = f"; INVOKES {health.bypass.mapped_function}" if health.bypass else ""
    result = f"; last result: {health.last_result}" if health.last_result else ""
    is_faulty = health.polling is False or health.bypass or health.has_mapping_problem
    print_field("Mapping", f"{health.mapping_state}, {polling}{bypass}{result}", "red" if is_faulty else "")
    if health.live_pause:
        print_field("Delivery", f"PAUSED {health.live_pause.format_summary(health.checked_at)}", "red")
    if health.redelivery:
        print_field("Redelivery", health.redelivery.format_summary(health.checked_at), "yellow")


def _print_sink_state(health: Health) -> None:
    if outage := health.outage:
        state = "DOWN, or these records are bad" if outage.is_ambiguous else "DOWN, or the handler is broken"
        duration = format_duration(health.checked_at - outage.started_at)
        print_field("Sink", f"{state}: every record has failed for {duration}, with {outage.cause_type}", "red")
    elif health.is_stalled:
        print_field("Sink", "DOWN, or the handler is broken: every live record is failing", "red")
    elif health.has_unresolved_failure or health.has_mapping_problem:
        print_field("Sink", "unknown: records have failed, and no later success is reported yet", "yellow")
    elif health.bypass:
        print_field("Sink", "unknown: the consumer does not see live delivery", "yellow")
    elif minutes := health.success_minutes:
        age = format_duration(health.checked_at - minutes[-1])
        if health.sink_state is SinkState.UP:
            print_field("Sink", f"was up at most {age} ago; the metrics since then may not have arrived")
        else:
            print_field("Sink", f"unknown: it last accepted a record about {age} ago")
    else:
        print_field("Sink", f"unknown: it has accepted no record in {TREND_MINUTES} minutes")


def _print_backlog(backlog: Backlog, now: float) -> None:
    size = f"{'' if backlog.is_complete else 'more than '}{format_count(backlog.dead_letter_count, 'letter')}"
    age = f", counted {format_duration(now - backlog.counted_at)} ago" if now - backlog.counted_at > 10 else ""
    print_field(
        "Backlog",
        f"{size} for {format_count(backlog.item_count, 'item')}{age}" if backlog.dead_letter_count else "empty",
    )
    if backlog.groups:
        print_line()
    rows = (
        (
            group.dead_letter_count,
            format_duration(now - group.oldest),
            format_duration(now - group.newest),
            _format_cause(group),
        )
        for group in backlog.groups[:_MAX_GROUPS_SHOWN]
    )
    print_table(("Letters", "Oldest", "Newest", "Cause"), rows)
    if omitted_groups := backlog.groups[_MAX_GROUPS_SHOWN:]:
        print_line(f"  and {format_count(len(omitted_groups), 'more cause')}, which --json lists")


def _format_cause(group: CauseGroup) -> str:
    label = f"{group.label} (last attempt: {group.last_error_label})" if group.last_error_label else group.label
    return f"{label} [unverified]" if group.is_unverified else label


def _print_activity(label: str, activity: Activity, failed_record_count: int = 0) -> None:
    counts = {"error": activity.errors, "throttle": activity.throttles, "failed record": failed_record_count}
    failures = ", ".join(format_count(count, noun) for noun, count in counts.items() if count)
    summary = f"{activity.name}: {failures or 'no errors or throttles'} in {RECENT_MINUTES} minutes"
    print_field(label, summary, "yellow" if failures else "")
    _print_log_group(activity)


def _print_log_group(activity: Activity) -> None:
    if activity.log_group:
        print_field("", f"log group {activity.log_group}", "dim")


def _format_trend(ages: Sequence[float]) -> str:
    if not ages:
        return f"no records in the last {TREND_MINUTES} minutes"
    change, scale = ages[-1] - ages[max(0, len(ages) - 6)], max(60, *ages)
    direction = "steady" if abs(change) < max(5, ages[-1] / 100) else "rising" if change > 0 else "falling"
    sparkline = "".join(_SPARKLINE_BARS[round(7 * max(0, age) / scale)] for age in ages)
    return f"{format_duration(ages[-1])}, {direction}  {sparkline}"
