"""Collect the health report of a consumer."""

from __future__ import annotations

import time
from collections.abc import Collection, Mapping
from enum import StrEnum
from itertools import islice
from typing import Any, NamedTuple

from botocore.exceptions import BotoCoreError, ClientError

from resilient_stream_rules.alarm_advice import ALARM_ADVICE
from resilient_stream_runtime.aws.clients import get_error_code
from resilient_stream_runtime.clock import CLOCK_SKEW_SECONDS
from resilient_stream_runtime.model.errors import CauseKind
from resilient_stream_runtime.replay import requests
from resilient_stream_runtime.settings import METRIC_DIMENSION, METRIC_NAMESPACE, Metric, parse_function_name
from resilient_stream_runtime.store import MAX_LIVE_COUNT, Backlog, Segment, build_cause_group, sum_segments

from ..summary import get_running_until
from .consumer import Consumer
from .errors import OperationError
from .metric_series import FUNCTION_METRICS, Metrics, Query, Series, find_last_nonzero, read_metrics
from .outage import OutageReport, summarize_outage
from .store_state import LivePause, RedeliveryProgress, StoreState, read_store_state

MISSING_MAPPING_STATE = "Deleted or hidden"

# Lambda timestamps a metric with the start of its invocation, and a relay invocation can take minutes.
RECENT_MINUTES = 10
_CURRENT_SECONDS = 180
_RECENT_DEPLOY_SECONDS = 3600

_ABANDONED_METRIC = "OnFailureDestinationDeliveredEventCount"
_MAPPING_METRICS = ("PolledEventCount", "InvokedEventCount", "FailedInvokeEventCount", _ABANDONED_METRIC)
_CONSUMER_METRICS = (Metric.FAILED, Metric.APPLIED, Metric.PARKED, Metric.REPLAYED, Metric.RESYNCED)


class SinkState(StrEnum):
    UP = "up"  # It accepted a record within the last minutes, and no later failure is reported yet.
    DOWN = "down"
    UNKNOWN = "unknown"


class Bypass(NamedTuple):
    """The mapping was pointed at another function than the consumer deployed it with."""

    mapped_function: str
    expected_function: str


class Activity(NamedTuple):
    """The metrics of one function over the last `RECENT_MINUTES`."""

    name: str
    errors: int
    throttles: int
    is_failing: bool  # Some of its latest invocations failed.
    is_throttled: bool  # It was throttled within `_CURRENT_SECONDS`.
    log_group: str  # Empty if unknown.


class Health(NamedTuple):
    consumer: str
    delivery: str
    mapping_id: str
    mapping_state: str
    last_result: str
    bypass: Bypass | None
    polling: bool | None  # None if CloudWatch has no data for the mapping yet.
    iterator_age_seconds: list[float]  # The maximum of each recent minute that had records, oldest first.
    function: Activity
    relay: Activity | None
    replay: Activity
    failed_records: int  # The failed attempts that the relay counted in the last `RECENT_MINUTES`.
    is_stalled: bool  # Live records are failing and wait in the stream: none is delivered or parked.
    outage: OutageReport | None
    has_unresolved_failure: bool  # No success is known to follow the last failure, so an outage may have begun.
    recovered_at: float | None  # When a record last succeeded after failures.
    success_minutes: list[float]  # The timestamp of each recent minute in which the sink accepted a record.
    alarms_firing: dict[str, str]  # The advice of each alarm, by its name in the runbook.
    queued_batches: int  # The messages in the queue, unless they can only be the relay's replay triggers.
    paused: bool
    live_pause: LivePause | None
    redelivery: RedeliveryProgress | None
    backlog: Backlog
    running_until: dict[str, float]  # By the id of a group, the last expiry of its leases for detached invocations.
    has_resync: bool
    resyncs: dict[str, dict[str, int]]
    checked_at: float
    function_updated_at: float | None = None  # None if it is unknown, was never updated, or the backlog is empty.

    @property
    def has_mapping_problem(self) -> bool:
        """Lambda updates `last_result` sooner than it publishes metrics."""
        return self.last_result.startswith("PROBLEM")

    @property
    def sink_state(self) -> SinkState:
        if self.outage or self.is_stalled:
            return SinkState.DOWN
        is_current = self.checked_at - max(self.success_minutes, default=0) < _CURRENT_SECONDS + 60
        is_uncertain = self.has_unresolved_failure or self.has_mapping_problem or self.bypass
        return SinkState.UP if is_current and not is_uncertain else SinkState.UNKNOWN

    @property
    def needs_attention(self) -> bool:
        is_failing = self.sink_state is SinkState.DOWN or self.has_mapping_problem or (self.relay and self.relay.errors)
        is_suspended = self.polling is False or self.paused or self.live_pause or self.redelivery
        return bool(is_failing or is_suspended or self.bypass or self.alarms_firing or self.backlog.dead_letter_count)

    def is_after_deploy(self, failing_since: float) -> bool:
        """Return True if `failing_since` is soon after the function's last update, or nothing succeeded after that."""
        updated_at = self.function_updated_at
        if updated_at is None or failing_since < updated_at - CLOCK_SKEW_SECONDS:
            return False
        has_succeeded = any(minute >= updated_at for minute in self.success_minutes)
        return failing_since - updated_at < _RECENT_DEPLOY_SECONDS or not has_succeeded

    def has_success_since(self, timestamp: float) -> bool:
        """A success in the minute of `timestamp` may have preceded it."""
        return max([self.recovered_at or 0, *self.success_minutes]) >= timestamp


def health(consumer: Consumer) -> Health:
    now, mapping = time.time(), _describe_mapping(consumer)
    metrics = read_metrics(consumer.account, list_metric_queries(consumer, mapping), now)
    store_state = read_store_state(consumer.store, now)
    report = build_health(consumer, mapping, metrics, _read_firing_alarms(consumer), store_state, now)
    return report._replace(
        queued_batches=count_queued_batches(consumer, metrics, report.alarms_firing),
        running_until=_read_running_until(consumer, report.backlog, now),
        resyncs=_read_resync_totals(consumer),
        function_updated_at=_read_function_update_time(consumer) if report.backlog.dead_letter_count else None,
    )


def list_metric_queries(consumer: Consumer, mapping: Mapping[str, Any]) -> list[Query]:
    settings = consumer.settings
    function = parse_function_name(settings.function_arn)
    names = (function, settings.relay, consumer.replay_function, _get_mapped_function(consumer, mapping))
    return [
        *(Query(metric, name) for name in names if name for metric in FUNCTION_METRICS),
        *(Query(metric, settings.mapping_id, "EventSourceMappingUUID") for metric in _MAPPING_METRICS),
        *(Query(metric, settings.name, METRIC_DIMENSION, METRIC_NAMESPACE) for metric in _CONSUMER_METRICS),
    ]


def build_health(
    consumer: Consumer,
    mapping: Mapping[str, Any],
    metrics: Mapping[str, Metrics],
    firing_alarms: list[str],
    store_state: StoreState,
    now: float,
) -> Health:
    """Make no request, and so leave out `queued_batches`, `running_until`, `resyncs` and `function_updated_at`."""
    settings, outage, backlog = consumer.settings, store_state.outage, store_state.backlog
    function, relay, replay = parse_function_name(settings.function_arn), settings.relay, consumer.replay_function
    mapped_function = _get_mapped_function(consumer, mapping)
    is_bypassed = mapped_function != (relay or function)
    mapping_metrics, consumer_metrics = metrics[settings.mapping_id], metrics[settings.name]
    # A mapping that waits for an invocation may report no polls. The alarm allows for the function's timeout.
    is_active = bool(mapping_metrics["PolledEventCount"] or mapping_metrics["InvokedEventCount"])
    is_disabled = mapping["State"] in ("Disabled", "Disabling", "Deleting", MISSING_MAPPING_STATE)
    is_stalled = _is_stalled(consumer_metrics, now)
    success_minutes = _list_success_minutes(consumer_metrics, None if relay else mapping_metrics)
    failure_metrics = consumer_metrics[Metric.FAILED], mapping_metrics["FailedInvokeEventCount"]
    failed_at = max(find_last_nonzero(*failure_metrics), _find_last_stored_failure(store_state))
    return Health(
        consumer=consumer.name,
        delivery=settings.delivery,
        mapping_id=settings.mapping_id,
        mapping_state=mapping["State"],
        last_result=mapping.get("LastProcessingResult", ""),
        bypass=Bypass(mapped_function, relay or settings.function_arn) if is_bypassed else None,
        polling=False if is_disabled or "PollingStopped" in firing_alarms else is_active or None,
        iterator_age_seconds=[age_ms / 1000 for age_ms in metrics[mapped_function]["IteratorAge"].values()],
        function=_build_activity(function, settings.function_log_group, metrics[function], now),
        relay=_build_activity(relay, settings.relay_log_group, metrics[relay], now) if relay else None,
        replay=_build_activity(replay, consumer.replay_log_group, metrics[replay], now),
        failed_records=_sum_recent(consumer_metrics[Metric.FAILED], now),
        is_stalled=is_stalled,
        outage=summarize_outage(outage, backlog, now, is_stalled=is_stalled),
        has_unresolved_failure=failed_at > max([outage.recovered_at, *success_minutes]),
        recovered_at=outage.recovered_at or None,
        success_minutes=success_minutes,
        alarms_firing={name: ALARM_ADVICE.get(name, "") for name in firing_alarms},
        queued_batches=0,
        paused=store_state.is_paused,
        live_pause=store_state.live_pause,
        redelivery=store_state.redelivery,
        backlog=backlog,
        running_until={},
        has_resync=settings.resync is not None,
        resyncs={},
        checked_at=now,
    )


def count_queued_batches(consumer: Consumer, metrics: Mapping[str, Metrics], firing_alarms: Collection[str]) -> int:
    """SQS cannot count messages by their content, and the relay's replay triggers share the queue."""
    settings = consumer.settings
    has_abandoned_batches = find_last_nonzero(metrics[settings.mapping_id][_ABANDONED_METRIC])
    may_have_batches = not settings.relay or has_abandoned_batches or "QueueAge" in firing_alarms
    return consumer.account.count_queue_messages(settings.queue_url) if may_have_batches else 0


def _get_mapped_function(consumer: Consumer, mapping: Mapping[str, Any]) -> str:
    """For a `mapping` that could not be read, return the function that it was deployed with."""
    if "FunctionArn" in mapping:
        return parse_function_name(mapping["FunctionArn"])
    return consumer.settings.relay or parse_function_name(consumer.settings.function_arn)


def _find_last_stored_failure(state: StoreState) -> float:
    """Return the time of the last failure that an outage could explain, or 0."""
    other_kinds = CauseKind.POISON, CauseKind.BLOCKED, CauseKind.UNTRIED
    groups = (group for group in state.backlog.groups if group.last_kind not in other_kinds)
    return max([state.outage.started_at, *(group.failed_at for group in groups)])


def _read_function_update_time(consumer: Consumer) -> float | None:
    """Return None on failure, because the report is needed most when the replay function is broken."""
    try:
        updated_at: float | None = consumer.request(requests.DescribeFunction())["updated_at"]
    except (BotoCoreError, ClientError, OperationError):
        return None
    return updated_at


def _sum_recent(series: Series, now: float) -> int:
    return int(sum(value for minute, value in series.items() if now - minute <= 60 * RECENT_MINUTES))


def _build_activity(name: str, log_group: str, metrics: Metrics, now: float) -> Activity:
    errors, throttles, invoked_at = metrics["Errors"], metrics["Throttles"], find_last_nonzero(metrics["Invocations"])
    is_failing = _sum_recent(errors, now) > 0 and find_last_nonzero(errors) >= invoked_at - 60
    is_throttled = now - find_last_nonzero(throttles) < _CURRENT_SECONDS
    return Activity(name, _sum_recent(errors, now), _sum_recent(throttles, now), is_failing, is_throttled, log_group)


def _is_stalled(consumer_metrics: Metrics, now: float) -> bool:
    failed_at = find_last_nonzero(consumer_metrics[Metric.FAILED])
    progressed_at = find_last_nonzero(consumer_metrics[Metric.APPLIED], consumer_metrics[Metric.PARKED])
    return now - failed_at < _CURRENT_SECONDS and progressed_at < failed_at


def _list_success_minutes(consumer_metrics: Metrics, direct_mapping_metrics: Metrics | None) -> list[float]:
    all_series = [consumer_metrics[metric] for metric in (Metric.APPLIED, Metric.REPLAYED, Metric.RESYNCED)]
    if direct_mapping_metrics:
        invoked, failed = direct_mapping_metrics["InvokedEventCount"], direct_mapping_metrics["FailedInvokeEventCount"]
        all_series.append({minute: count - failed.get(minute, 0) for minute, count in invoked.items()})
    return sorted({minute for series in all_series for minute, value in series.items() if value > 0})


def _read_running_until(consumer: Consumer, backlog: Backlog, now: float) -> dict[str, float]:
    """Of a large backlog, only a sample is read."""
    expiries: dict[str, float] = {}
    if any(group.leased_count for group in backlog.groups):
        for state in islice(consumer.store.backlog.scan_states(), MAX_LIVE_COUNT):
            if (expires_at := get_running_until(state) or 0) > now:
                group_id = build_cause_group(state, now).id
                expiries[group_id] = max(expires_at, expiries.get(group_id, 0))
    return expiries


def _read_resync_totals(consumer: Consumer) -> dict[str, dict[str, int]]:
    segments_by_run: dict[str, list[Segment]] = {}
    for segment in consumer.store.segments.load_all() if consumer.settings.resync else ():
        segments_by_run.setdefault(segment.run, []).append(segment)
    return {run: sum_segments(run_segments) for run, run_segments in segments_by_run.items()}


def _describe_mapping(consumer: Consumer) -> Mapping[str, Any]:
    """For a deleted mapping, Lambda responds with AccessDenied, because the ARN in the grant no longer exists."""
    try:
        return consumer.account.lambda_.get_event_source_mapping(UUID=consumer.settings.mapping_id)
    except ClientError as error:
        if get_error_code(error) not in ("AccessDeniedException", "ResourceNotFoundException"):
            raise
    return {"State": MISSING_MAPPING_STATE}


def _read_firing_alarms(consumer: Consumer) -> list[str]:
    physical_ids, logical_ids = consumer.physical_ids, consumer.settings.alarms
    names = {physical_ids[logical_id]: name for name, logical_id in logical_ids.items() if logical_id in physical_ids}
    if not names:  # With no names, CloudWatch would list every alarm of the account.
        return []
    alarms = consumer.account.cloudwatch.describe_alarms(AlarmNames=list(names))["MetricAlarms"]
    return [names[alarm["AlarmName"]] for alarm in alarms if alarm["StateValue"] == "ALARM"]
