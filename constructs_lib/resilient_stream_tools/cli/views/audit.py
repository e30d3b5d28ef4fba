"""Print the report of an audit, with the fix for each finding."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

from resilient_stream_rules.mapping_rules import ALARM, DESTINATION

from ...operations import Audit, AuditedMapping, Flow
from ...operations.auditing.template_arguments import FILTERS_PLACEHOLDER, TIMEOUT_PLACEHOLDER
from ...terminal_text import format_count, format_duration
from ..console import print_field, print_json, print_line
from ..options import Target
from .fleet import format_consumer_command, serialize_status

_CREATE_ALARM_COMMAND = (
    "cloudwatch put-metric-alarm --alarm-name {function}-IteratorAge --namespace AWS/Lambda --metric-name IteratorAge "
    "--statistic Maximum --dimensions Name=FunctionName,Value={function} --period 300 --evaluation-periods 1 "
    "--comparison-operator GreaterThanThreshold --threshold 600000 --treat-missing-data notBreaching "
    "--alarm-actions TOPIC"
)


class _Fix(NamedTuple):
    advice: str
    command: str = ""


def print_audit(target: Target, report: Audit) -> None:
    if target.as_json:
        mappings = [_serialize_mapping(target, mapping) for mapping in report.mappings]
        print_json({"region": report.region, "unchecked": report.unchecked, "mappings": mappings})
        return
    with_findings = [mapping for mapping in report.mappings if mapping.has_findings]
    for mapping in with_findings:
        _print_mapping(target, mapping)
        print_line()
    unhealthy_count = sum(mapping.flow.is_unhealthy for mapping in report.mappings)
    counts = f"{unhealthy_count:,} blocked or behind, {len(with_findings):,} with findings"
    counts += " in what could be read" if report.unchecked else ""
    print_line(f"{format_count(len(report.mappings), 'stream mapping')} in {report.region}: {counts}.", "bold")
    for subject, reason in report.unchecked.items():
        print_line(f"Could not read {subject}: {reason}", "yellow")


def _serialize_mapping(target: Target, mapping: AuditedMapping) -> dict[str, Any]:
    return mapping._asdict() | {
        "consumer": mapping.consumer and serialize_status(target, mapping.consumer),
        "missing": [rule.name for rule in mapping.missing],
        "has_findings": mapping.has_findings,
        "fixes": [fix._asdict() for fix in _iter_fixes(target, mapping)],
    }


def _print_mapping(target: Target, mapping: AuditedMapping) -> None:
    print_line(f"{mapping.table} -> {mapping.function} ({mapping.uuid})", "bold")
    print_field("State", _describe_flow(mapping), "red" if mapping.flow.is_unhealthy else "")
    if mapping.source == "kinesis":
        retention = f"{mapping.retention_hours:g} h" if mapping.retention_hours else "unknown"
        print_field("Source", f"Kinesis, retention {retention}")
    if mapping.consumer:
        findings = "; ".join(mapping.consumer.findings) or mapping.consumer.state
        print_field("Consumer", f"{mapping.consumer.consumer}: {findings}", "yellow")
    if mapping.hours_left is not None:
        consequence = "go to the destination" if _is_saved_at_expiry(mapping) else "are lost"
        print_field("Expiry", f"at most {mapping.hours_left} h until its oldest records {consequence}")
    print_field("Alarms", _describe_alarms(mapping))
    print_field("Destination", _describe_destination(mapping), "yellow" if mapping.queued_messages else "")
    if mapping.missing:
        print_field("Missing", ", ".join(rule.name for rule in mapping.missing), "yellow")
    for fix in _iter_fixes(target, mapping):
        print_field("Fix", fix.advice)
        if fix.command:
            print_field("", fix.command)


def _is_saved_at_expiry(mapping: AuditedMapping) -> bool:
    lacks_setting = any(rule.name in ("Destination", "AgeBound") for rule in mapping.missing)
    return not (lacks_setting or mapping.destination_is_gone or mapping.flow is Flow.STOPPED)


def _describe_flow(mapping: AuditedMapping) -> str:
    parts = [mapping.flow.upper() if mapping.flow.is_unhealthy else mapping.flow]
    if mapping.lag_seconds is not None:
        parts.append(f"{format_duration(mapping.lag_seconds)} behind")
    if mapping.last_result.startswith("PROBLEM"):
        parts.append(mapping.last_result)
    if mapping.shares_metrics and mapping.flow.is_unhealthy:
        parts.append("though that may be another stream of the same function")
    return ", ".join(parts)


def _describe_alarms(mapping: AuditedMapping) -> str:
    if not mapping.alarms:
        return "unknown" if mapping.alarms is None else "none on its IteratorAge"
    return ", ".join(mapping.alarms) + ("" if mapping.alarm_notifies else " (no action, so nobody is notified)")


def _describe_destination(mapping: AuditedMapping) -> str:
    if mapping.destination_is_gone:
        return f"{mapping.destination}, which does not exist"
    if mapping.queued_messages is not None:
        return f"{mapping.destination}, with {format_count(mapping.queued_messages, 'message')}"
    return mapping.destination or "none"


def _build_queue_fix(target: Target, mapping: AuditedMapping) -> _Fix:
    if mapping.source == "kinesis":  # `rescue` reads only DynamoDB streams.
        return _Fix(
            "Its messages only point into the stream. Read the range in each KinesisBatchInfo before it expires."
        )
    command = target.format_command("rescue", mapping.queue_url, "--output", f"{mapping.table}.jsonl")
    return _Fix("Its messages only point into the stream, which keeps a record for 24 hours. Save them.", command)


def _iter_fixes(target: Target, mapping: AuditedMapping) -> Iterator[_Fix]:
    update_command = target.format_aws_command("lambda", "update-event-source-mapping", "--uuid", mapping.uuid)
    if mapping.flow.is_unhealthy:
        yield _build_flow_fix(mapping, update_command)
    if mapping.consumer and mapping.consumer.needs_attention:
        yield _Fix("Its status has the next step.", format_consumer_command(target, mapping.consumer, "status"))
    if mapping.queued_messages:
        yield _build_queue_fix(target, mapping)
    # All settings are in one update, because a retry limit with no destination would lose records.
    rules = [*mapping.missing, *([DESTINATION] if mapping.destination_is_gone else [])]
    if options := [rule.cli_fix for rule in rules if rule.cli_fix]:
        advice = "Set what is missing, here and in the code that deploys it."
        if DESTINATION in rules:
            advice += " ARN is that of a bucket or a queue that the function's role may write to."
        if mapping.starts_at_latest:
            advice += " It starts at LATEST, so Lambda may miss records during an update: choose a quiet time."
        yield _Fix(advice, f"{update_command} {' '.join(options)}")
    if ALARM in mapping.missing:
        command = target.format_aws_command(*_CREATE_ALARM_COMMAND.format(function=mapping.function).split())
        yield _Fix("Add an alarm. TOPIC is the ARN of a topic that reaches somebody.", command)
    if mapping.template_arguments:
        yield _build_template_fix(mapping.template_arguments)


def _build_template_fix(arguments: list[str]) -> _Fix:
    advice = "Or deploy this template, which adds those settings, dead letters, replay and alarms."
    if "--adopt-mapping" in arguments:
        advice += " It replaces the mapping's definition in its stack. TOPIC is the ARN of a topic for the alarms."
    else:
        advice += " It creates a new mapping: disable this one first, and add --start-time as the migration guide says."
    if TIMEOUT_PLACEHOLDER in arguments:
        advice += f" {TIMEOUT_PLACEHOLDER} is the function's timeout."
    if FILTERS_PLACEHOLDER in arguments:
        advice += f" {FILTERS_PLACEHOLDER} is the encrypted FilterCriteria, which get-event-source-mapping returns."
    # The command makes no request, so it takes no profile or Region.
    return _Fix(advice, Target().format_command("template", *arguments))


def _build_flow_fix(mapping: AuditedMapping, update_command: str) -> _Fix:
    if mapping.flow is Flow.STOPPED:
        return _Fix("It is disabled. Enable it, or delete it if it is not needed.", f"{update_command} --enabled")
    if mapping.is_throttled:
        return _Fix("Its function is throttled. Raise that function's reserved concurrency, or the account's limit.")
    if mapping.is_failing:
        return _Fix(f"Its batches fail. The last result or the log of {mapping.function} says why.")
    return _Fix(
        "Its function is slow, waits for its sink, or reports failures. Read its log; if slow, add parallelism."
    )
