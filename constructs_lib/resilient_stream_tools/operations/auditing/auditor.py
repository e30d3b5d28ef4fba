"""Read the mappings, alarms, metrics and failure queues of an account, and rank the mappings by urgency."""

from __future__ import annotations

import math
import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple, TypeVar
from urllib.parse import urlsplit

import boto3
from botocore.exceptions import BotoCoreError, ClientError

from resilient_stream_rules import alarm_selectors
from resilient_stream_rules.mapping_rules import Rule, check_mapping, to_lowercase_keys
from resilient_stream_runtime.settings import (
    METRIC_NAMESPACE,
    RELAY_VARIABLE,
    STREAM_RETENTION_SECONDS,
    parse_function_name,
    parse_table_name,
)

from ..account import MAX_ATTEMPTS_UNDER_THROTTLING, Account
from ..fleet.ranking import ConsumerStatus
from ..fleet.status import FleetReader
from ..metric_series import FUNCTION_METRICS, Query, read_metrics
from .lag import Flow, Progress, classify_progress
from .template_arguments import build_template_arguments

T = TypeVar("T")

_READ_CONCURRENCY = 8
_LOGICAL_ID_TAG = "aws:cloudformation:logical-id"
_STREAM_SERVICES = ("dynamodb", "kinesis")  # The sources that report an IteratorAge.


class AuditedMapping(NamedTuple):
    uuid: str
    source: str  # "dynamodb" or "kinesis".
    table: str  # For Kinesis, the name of the stream.
    retention_hours: float | None  # None if it could not be read.
    function: str
    consumer: ConsumerStatus | None  # If the mapping belongs to a consumer of this library.
    flow: Flow
    last_result: str
    is_throttled: bool
    is_failing: bool
    shares_metrics: bool  # Its function also reads other streams, and Lambda reports one IteratorAge for all.
    lag_seconds: float | None
    hours_left: float | None  # Until its oldest pending record expires, if it makes no progress. None unless it lags.
    starts_at_latest: bool
    missing: list[Rule]
    alarms: list[str] | None  # The alarms on its function's IteratorAge. None if they could not be read.
    alarm_notifies: bool
    destination: str
    destination_is_gone: bool
    queue_url: str
    queued_messages: int | None  # None if the destination is not a queue, or could not be read.
    template_arguments: list[str]  # For `resilient-stream template`. Empty if that command is not the fix.

    @property
    def has_findings(self) -> bool:
        if self.consumer and self.consumer.needs_attention:
            return True
        return bool(self.flow.is_unhealthy or self.missing or self.queued_messages or self.destination_is_gone)


class Audit(NamedTuple):
    region: str
    mappings: list[AuditedMapping]  # Most urgent first.
    unchecked: dict[str, str]  # The error for each resource that could not be read.


class _Alarm(NamedTuple):
    name: str
    has_action: bool
    selectors: list[alarm_selectors.Selector]


class _Queue(NamedTuple):
    url: str = ""
    message_count: int | None = None
    is_deleted: bool = False


def audit(*, session: boto3.Session | None = None, endpoint_url: str | None = None) -> Audit:
    """Check every DynamoDB and Kinesis mapping. Raises only if listing fails: other errors are in `unchecked`."""
    auditor = _Auditor(Account(session, endpoint_url, MAX_ATTEMPTS_UNDER_THROTTLING))
    return auditor.add_consumers(auditor.run())


class _Auditor:
    def __init__(self, account: Account) -> None:
        self._account = account
        self._unchecked: dict[str, str] = {}
        self._tags_by_function: dict[str, dict[str, str] | None] = {}
        self._retention_by_stream: dict[str, float] = {}
        self._has_consumers = False

    def run(self) -> Audit:
        paginator = self._account.lambda_.get_paginator("list_event_source_mappings")
        all_mappings = paginator.paginate(PaginationConfig={"PageSize": 100}).search("EventSourceMappings")
        mappings = [
            mapping | {"RetentionSeconds": self._read_retention_seconds(mapping)}
            for mapping in all_mappings
            if _get_source_service(mapping) in _STREAM_SERVICES
        ]
        region, now = self._account.lambda_.meta.region_name, time.time()
        stream_counts = Counter(map(_get_function_name, mappings))
        queries = (Query(metric, _get_function_name(mapping)) for mapping in mappings for metric in FUNCTION_METRICS)
        alarms = self._try_read("alarms", self._list_alarms)
        metrics = self._try_read("metrics", partial(read_metrics, self._account, queries, now)) or {}
        queues = self._try_read("failure queues", partial(self._read_queues, mappings)) or {}
        with ThreadPoolExecutor(_READ_CONCURRENCY) as pool:
            template_arguments = list(pool.map(self._read_template_arguments, mappings))
        audited_mappings = [
            _audit_mapping(
                mapping,
                classify_progress(mapping, metrics.get(_get_function_name(mapping)), now),
                None if alarms is None else self._select_alarms(alarms, mapping["FunctionArn"]),
                queues.get(_get_destination(mapping), _Queue()),
                shares_metrics=stream_counts[_get_function_name(mapping)] > 1,
                template_arguments=arguments,
            )
            for mapping, arguments in zip(mappings, template_arguments, strict=True)
        ]
        return Audit(region, sorted(audited_mappings, key=_compute_sort_key), self._unchecked)

    def add_consumers(self, report: Audit) -> Audit:
        """An account without this library's alarms needs neither these requests nor their permissions."""
        if not self._has_consumers:
            return report
        statuses = self._try_read("the consumers' backlogs", FleetReader(self._account).read_statuses) or []
        uuids, statuses_by_uuid = {mapping.uuid for mapping in report.mappings}, {}
        for status in statuses:
            if status.health:
                statuses_by_uuid[status.health.mapping_id] = status
            if status.errors or not status.health or status.health.mapping_id not in uuids:
                self._unchecked[f"the consumer {status.consumer}"] = "; ".join(status.findings)
        mappings = (mapping._replace(consumer=statuses_by_uuid.get(mapping.uuid)) for mapping in report.mappings)
        return Audit(report.region, sorted(mappings, key=_compute_sort_key), self._unchecked)

    def _read_retention_seconds(self, mapping: Mapping[str, Any]) -> float:
        """Return infinity if it cannot be read."""
        if _get_source_service(mapping) == "dynamodb":
            return STREAM_RETENTION_SECONDS
        # The ARN of an enhanced fan-out consumer is that of its stream, followed by /consumer/ and a name.
        arn = "/".join(mapping["EventSourceArn"].split("/")[:2])
        if arn not in self._retention_by_stream:
            describe = partial(self._account.kinesis.describe_stream_summary, StreamARN=arn)
            response = self._try_read(f"the retention of {parse_table_name(arn)}", describe)
            hours = response["StreamDescriptionSummary"]["RetentionPeriodHours"] if response else math.inf
            self._retention_by_stream[arn] = 3600 * hours
        return self._retention_by_stream[arn]

    def _try_read(self, subject: str, read: Callable[[], T]) -> T | None:
        try:
            return read()
        except (BotoCoreError, ClientError) as error:
            self._unchecked[subject] = str(error)
            return None

    def _read_template_arguments(self, mapping: Mapping[str, Any]) -> list[str]:
        """Return [] if `mapping` has every failure setting, has a tumbling window or a relay, or reads Kinesis."""
        is_protected = all(check_mapping(to_lowercase_keys(mapping), has_alarm=True).values())
        if is_protected or mapping.get("TumblingWindowInSeconds") or _get_source_service(mapping) == "kinesis":
            return []
        client = self._account.lambda_
        function = self._try_read(
            "function timeouts", lambda: client.get_function_configuration(FunctionName=mapping["FunctionArn"])
        )
        if function and RELAY_VARIABLE in function.get("Environment", {}).get("Variables", {}):
            return []
        arn = mapping.get("EventSourceMappingArn")
        tags = self._try_read("mapping tags", lambda: client.list_tags(Resource=arn).get("Tags")) if arn else None
        timeout_seconds = function["Timeout"] if function else None
        return build_template_arguments(mapping, timeout_seconds, (tags or {}).get(_LOGICAL_ID_TAG))

    def _list_alarms(self) -> list[_Alarm]:
        """Return the alarms on any function's IteratorAge."""
        pages = self._account.cloudwatch.get_paginator("describe_alarms").paginate(PaginationConfig={"PageSize": 100})
        alarms = list(pages.search("MetricAlarms"))
        self._has_consumers = any(alarm.get("Namespace") == METRIC_NAMESPACE for alarm in alarms)
        return [
            _Alarm(alarm["AlarmName"], bool(alarm.get("ActionsEnabled") and alarm.get("AlarmActions")), selectors)
            for alarm in alarms
            if (selectors := alarm_selectors.list_selectors(to_lowercase_keys(alarm)))
        ]

    def _select_alarms(self, alarms: list[_Alarm], function_arn: str) -> list[_Alarm] | None:
        """Return the `alarms` that select `function_arn`, or None if that depends on tags that cannot be read."""
        compare_label = partial(self._compare_label, function_arn.split(":")[:7])
        selected_alarms = []
        has_unknown_result = False
        for alarm in alarms:
            results = [alarm_selectors.evaluate_selector(selector, compare_label) for selector in alarm.selectors]
            has_unknown_result |= None in results
            if any(results):
                selected_alarms.append(alarm)
        return None if has_unknown_result and not selected_alarms else selected_alarms

    def _compare_label(self, arn_parts: list[str], condition: alarm_selectors.Condition) -> bool | None:
        """`arn_parts` are those of a function's unqualified ARN. Returns None if its tags cannot be read."""
        account_id, function_name, label = arn_parts[4], arn_parts[6], condition.label
        if label == alarm_selectors.ACCOUNT_LABEL:
            return condition.value in (None, account_id)
        if not label.startswith(alarm_selectors.TAG_LABEL_PREFIX):
            return (label, condition.value) == (alarm_selectors.FUNCTION_LABEL, function_name)
        if function_name not in self._tags_by_function:
            self._tags_by_function[function_name] = self._try_read(
                f"the tags of {function_name}",
                lambda: self._account.lambda_.list_tags(Resource=":".join(arn_parts)).get("Tags", {}),
            )
        tags = self._tags_by_function[function_name]
        tag_key = label.removeprefix(alarm_selectors.TAG_LABEL_PREFIX)
        return None if tags is None else tags.get(tag_key) == condition.value

    def _read_queues(self, mappings: Iterable[Mapping[str, Any]]) -> dict[str, _Queue]:
        """Return the failure queues of `mappings` by ARN. SQS needs one request to count each queue."""
        function_accounts = {_get_destination(mapping): mapping["FunctionArn"].split(":")[4] for mapping in mappings}
        arns = [arn for arn in function_accounts if arn and arn.split(":")[2] == "sqs"]
        if not arns:
            return {}
        pages = self._account.sqs.get_paginator("list_queues").paginate(PaginationConfig={"PageSize": 1000})
        urls = {tuple(urlsplit(url).path.split("/")[-2:]): url for url in pages.search("QueueUrls[]") if url}

        def read_queue(arn: str) -> _Queue:
            *_, account_id, name = arn.split(":")
            if url := urls.get((account_id, name)):
                return _Queue(
                    url, self._try_read(f"the queue {name}", partial(self._account.count_queue_messages, url))
                )
            if account_id != function_accounts[arn]:
                self._unchecked[f"the queue {name}"] = f"It is in the account {account_id}."
            return _Queue(is_deleted=account_id == function_accounts[arn])

        with ThreadPoolExecutor(_READ_CONCURRENCY) as pool:
            return dict(zip(arns, pool.map(read_queue, arns), strict=True))


def _get_source_service(mapping: Mapping[str, Any]) -> str:
    """A mapping of self-managed Kafka has no source ARN."""
    return str(mapping.get("EventSourceArn") or "::").split(":")[2]


def _get_function_name(mapping: Mapping[str, Any]) -> str:
    return parse_function_name(mapping["FunctionArn"])


def _get_destination(mapping: Mapping[str, Any]) -> str:
    return str(mapping.get("DestinationConfig", {}).get("OnFailure", {}).get("Destination", ""))


def _audit_mapping(
    mapping: Mapping[str, Any],
    progress: Progress,
    alarms: list[_Alarm] | None,
    queue: _Queue,
    *,
    shares_metrics: bool,
    template_arguments: list[str],
) -> AuditedMapping:
    retention_seconds = mapping["RetentionSeconds"]
    rule_results = check_mapping(
        to_lowercase_keys(mapping), has_alarm=alarms != [], retention_seconds=retention_seconds
    )
    return AuditedMapping(
        **progress._asdict(),
        uuid=mapping["UUID"],
        source=_get_source_service(mapping),
        retention_hours=retention_seconds / 3600 if retention_seconds < math.inf else None,
        consumer=None,
        table=parse_table_name(mapping["EventSourceArn"]),
        function=_get_function_name(mapping),
        last_result=mapping.get("LastProcessingResult", ""),
        shares_metrics=shares_metrics,
        hours_left=_compute_hours_to_expiry(mapping, progress),
        starts_at_latest=mapping.get("StartingPosition") == "LATEST",
        missing=[rule for rule, is_satisfied in rule_results.items() if not is_satisfied],
        alarms=None if alarms is None else [alarm.name for alarm in alarms],
        alarm_notifies=any(alarm.has_action for alarm in alarms or ()),
        destination=_get_destination(mapping),
        destination_is_gone=queue.is_deleted,
        queue_url=queue.url,
        queued_messages=queue.message_count,
        template_arguments=template_arguments,
    )


def _compute_hours_to_expiry(mapping: Mapping[str, Any], progress: Progress) -> float | None:
    if progress.lag_seconds is None or progress.flow is Flow.FLOWING:
        return None
    max_record_age = mapping.get("MaximumRecordAgeInSeconds", -1)
    expiry_age: float = min(max_record_age if max_record_age > 0 else math.inf, mapping["RetentionSeconds"])
    return round(max(0.0, expiry_age - progress.lag_seconds) / 3600, 1) if expiry_age < math.inf else None


def _compute_sort_key(mapping: AuditedMapping) -> tuple[object, ...]:
    """Sort by imminent record loss, then by failed messages and dead letters, then by the risk of loss on failure."""
    is_progressing = mapping.flow not in (Flow.BLOCKED, Flow.STOPPED)
    # A blocked mapping that reports no IteratorAge may be losing records already.
    hours_to_expiry = (mapping.hours_left or 0) if mapping.flow.is_unhealthy else math.inf
    has_destination = bool(mapping.destination) and not mapping.destination_is_gone
    health = mapping.consumer.health if mapping.consumer else None
    message_count = (mapping.queued_messages or 0) + (health.backlog.dead_letter_count if health else 0)
    return is_progressing, hours_to_expiry, -message_count, has_destination, -len(mapping.missing), mapping.function
