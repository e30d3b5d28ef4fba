"""The alarms. Each description includes the remediation."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

from aws_cdk import Duration
from aws_cdk import aws_cloudwatch as cloudwatch
from aws_cdk import aws_lambda as lambda_
from aws_cdk import aws_sqs as sqs
from aws_cdk import aws_stepfunctions as sfn
from constructs import Construct

from resilient_stream_rules.alarm_advice import format_alarm_description
from resilient_stream_runtime.settings import SILENCE_MINUTES, Metric

from .. import defaults
from ..cdk_support.escape_hatch import get_cfn_resource, list_enclosing_stacks, resolve_property, run_at_synthesis
from ..resources.context import ConsumerContext
from ..validation.errors import add_warning, build_validation_error
from ..validation.props import Props
from ..validation.values import to_known_seconds, validate_duration_below, validate_integer
from .metrics import ConsumerMetrics

_WINDOW_MINUTES = 5
_RETRY_MARGIN_MINUTES = 5  # For the backoff between two invocations, and the delay of their metrics.
_MAX_COUNT = 10**9
_MINUTE = Duration.minutes(1)
_Actions = Sequence[cloudwatch.IAlarmAction] | None


class AlarmTargets(NamedTuple):
    name: str
    metrics: ConsumerMetrics
    mapping_id: str
    queue: sqs.IQueue
    relay: lambda_.Function | None
    replay: lambda_.Function


class Alarms(Construct):
    def __init__(self, scope: Construct, id: str, context: ConsumerContext, targets: AlarmTargets) -> None:
        super().__init__(scope, id)
        self.by_name: dict[str, cloudwatch.Alarm] = {}
        self._context, self._targets, self._metrics = context, targets, targets.metrics
        self._props = props = _resolve_alarm_props(scope, context.props)
        self._stack_name = list_enclosing_stacks(scope)[-1].stack_name
        # The timeout of the function that the mapping invokes.
        self._mapped_timeout_seconds = (
            context.relay_timeout_seconds if props.relay else context.function_timeout_seconds
        )
        warning_age, critical_age = _resolve_iterator_ages(scope, props)
        self._add_lag_alarms(warning_age, critical_age)
        self._add_function_alarms()
        if targets.relay:
            self._add_outage_alarm(critical_age)
            self._add_relay_alarms(targets.relay)
        self._add_dead_letter_alarms()
        self._add_heartbeat_alarms()
        if not props.alarm_actions:
            run_at_synthesis(self, lambda: self._warn_if_no_actions(scope))

    def add_resync_alarm(self, state_machine: sfn.StateMachine) -> cloudwatch.Alarm:
        return self._add_alarm("ResyncFailed", state_machine.metric_failed(period=_MINUTE))

    def get_logical_ids(self) -> dict[str, str]:
        return {name: get_cfn_resource(alarm).logical_id for name, alarm in self.by_name.items()}

    def _add_lag_alarms(self, warning_age: Duration, critical_age: Duration) -> None:
        iterator_age = self._metrics.metric_iterator_age(period=_MINUTE)
        self._add_alarm(
            "IteratorAgeWarning",
            iterator_age,
            threshold=warning_age.to_milliseconds(),
            delay_seconds=self._mapped_timeout_seconds,
            is_warning=True,
        )
        self._add_alarm(
            "IteratorAgeCritical",
            iterator_age,
            threshold=critical_age.to_milliseconds(),
            delay_seconds=self._mapped_timeout_seconds,
        )

    def _add_outage_alarm(self, critical_age: Duration) -> None:
        """The relay parks the records of an outage, so they cause no lag, and `critical_age` has to apply here too."""
        self._add_alarm(
            "Outage",
            self._metrics.metric_outage_age(period=_MINUTE),
            threshold=min(defaults.OUTAGE_AGE_SECONDS, to_known_seconds(critical_age) or math.inf),
            # The relay publishes once per invocation, and the alarm must not clear between two of them.
            delay_seconds=self._context.relay_timeout_seconds,
        )

    def _add_function_alarms(self) -> None:
        timeout_seconds = self._context.function_timeout_seconds
        self._add_alarm(
            "FailedRecords",
            self._metrics.metric_failed_records(period=_MINUTE),
            threshold=self._props.failed_records_threshold,
            breaching_minutes=3,
            delay_seconds=3 * (timeout_seconds - 60),  # A function that hangs fails only once per timeout.
            is_warning=True,
        )
        self._add_alarm(
            "FunctionErrors",
            self._metrics.metric_function_errors(period=_MINUTE),
            delay_seconds=timeout_seconds,
            is_warning=True,
        )
        # Lambda does not guarantee an IteratorAge while every invocation is throttled.
        self._add_alarm(
            "Throttled",
            self._metrics.metric_function_throttles(period=_MINUTE),
            breaching_minutes=5,
        )

    def _add_dead_letter_alarms(self) -> None:
        self._add_alarm(
            "Backlog",
            self._metrics.metric_backlog(period=_MINUTE),
            threshold=self._props.backlog_threshold,
            is_warning=True,
        )
        self._add_alarm(
            "BacklogAge",
            self._metrics.metric_backlog_age(period=_MINUTE),
            threshold=self._props.backlog_age_threshold.to_seconds(integral=False),
        )
        self._add_alarm(
            "QueueAge",
            self._targets.queue.metric_approximate_age_of_oldest_message(period=_MINUTE),
            threshold=self._props.queue_age_threshold.to_seconds(integral=False),
        )
        self._add_alarm("DroppedRecords", self._metrics.metric_dropped_records(period=_MINUTE))
        self._add_alarm(
            "DestinationFailures",
            self._metrics.metric_destination_delivery_failures(period=_MINUTE),
            delay_seconds=self._mapped_timeout_seconds,
        )
        self._add_alarm(
            "ReplayFailing",
            self._targets.replay.metric_errors(period=_MINUTE),
            breaching_minutes=3,
            delay_seconds=self._context.replay_timeout_seconds,
        )

    def _add_heartbeat_alarms(self) -> None:
        # A mapping may report no poll while it waits for a batch, so its invocations count too. An invocation is
        # timestamped at its start and published at its end, so the newest datapoint can be two timeouts old.
        longest_gap_minutes = math.ceil(2 * self._mapped_timeout_seconds / 60) + _RETRY_MARGIN_MINUTES
        polling_alarm = self._add_heartbeat_alarm(
            "PollingStopped",
            self._metrics._metric_mapping_activity(_MINUTE),
            breaching_minutes=max(SILENCE_MINUTES, longest_gap_minutes),
        )
        # Only a new alarm has a warm-up period. This name replaces it together with the mapping, which has no data yet.
        name = f"{self._targets.name[-200:]}/PollingStopped/{self._targets.mapping_id}"
        cast(cloudwatch.CfnAlarm, polling_alarm.node.default_child).alarm_name = name
        self._add_heartbeat_alarm(
            "ReplayStopped",
            self._metrics.metric_backlog(period=_MINUTE, statistic="SampleCount"),
            breaching_minutes=SILENCE_MINUTES,
        )

    def _warn_if_no_actions(self, scope: Construct) -> None:
        if not resolve_property(get_cfn_resource(self.by_name["BacklogAge"]), "alarmActions"):
            add_warning(
                scope,
                "noAlarmActions",
                "The alarms have no actions, so a dead letter can go unnoticed. Pass alarm_actions=[SnsAction(topic)].",
            )

    def _add_alarm(
        self,
        name: str,
        metric: cloudwatch.Metric,
        *,
        threshold: float = 1,
        breaching_minutes: int = 1,
        delay_seconds: int = 0,
        is_warning: bool = False,
    ) -> cloudwatch.Alarm:
        """Alarm when `metric` reaches `threshold` in `breaching_minutes` of the last five. Missing data is OK.

        Lambda timestamps a datapoint with the start of its invocation, so the window is `delay_seconds` longer.
        """
        return self._create_alarm(
            name,
            metric,
            self._props.warning_actions if is_warning else self._props.alarm_actions,
            threshold=threshold,
            comparison_operator=cloudwatch.ComparisonOperator.GREATER_THAN_OR_EQUAL_TO_THRESHOLD,
            evaluation_periods=_WINDOW_MINUTES + max(0, math.ceil(delay_seconds / 60)),
            datapoints_to_alarm=breaching_minutes,
            treat_missing_data=cloudwatch.TreatMissingData.NOT_BREACHING,
        )

    def _add_relay_alarms(self, relay: lambda_.IFunction) -> None:
        self._add_alarm(
            "RelayFailing",
            relay.metric_errors(period=_MINUTE),
            delay_seconds=self._context.relay_timeout_seconds,
            is_warning=True,
        )
        self._add_alarm(
            "RelayThrottled",
            relay.metric_throttles(period=_MINUTE),
            breaching_minutes=5,
        )
        self._add_alarm(
            "PauseAge",
            self._metrics.metric(Metric.PAUSE_AGE, period=_MINUTE, statistic="Maximum"),
            threshold=defaults.PAUSE_AGE_SECONDS,
        )

    def _add_heartbeat_alarm(
        self, name: str, sample_count: cloudwatch.IMetric, *, breaching_minutes: int
    ) -> cloudwatch.Alarm:
        """Alarm when `sample_count` has no data for `breaching_minutes`. Even an idle consumer publishes it."""
        alarm = self._create_alarm(
            name,
            sample_count,
            self._props.alarm_actions,
            threshold=1,
            comparison_operator=cloudwatch.ComparisonOperator.LESS_THAN_THRESHOLD,
            evaluation_periods=breaching_minutes,
            treat_missing_data=cloudwatch.TreatMissingData.BREACHING,
        )
        # Otherwise the time before the first deployment counts as missing data, and the alarm fires.
        get_cfn_resource(alarm).add_property_override(
            "WarmUpConfiguration.WarmUpPeriodDurationInMinutes", SILENCE_MINUTES
        )
        return alarm

    def _create_alarm(
        self, name: str, metric: cloudwatch.IMetric, actions: _Actions, **options: Any
    ) -> cloudwatch.Alarm:
        description = format_alarm_description(name, self._targets.name, self._stack_name)
        alarm = cloudwatch.Alarm(self, name, metric=metric, alarm_description=description, **options)
        if actions:
            alarm.add_alarm_action(*actions)
        self.by_name[name] = alarm
        return alarm


def _resolve_alarm_props(scope: Construct, props: Props) -> Props:
    props = props.with_defaults(
        backlog_age_threshold=defaults.BACKLOG_AGE_THRESHOLD,
        queue_age_threshold=defaults.QUEUE_AGE_THRESHOLD,
        warning_actions=props.alarm_actions,
    )
    for name in "failed_records_threshold", "backlog_threshold":
        validate_integer(scope, name, getattr(props, name), 1, _MAX_COUNT, "Omit it to use 1.")
    if to_known_seconds(props.backlog_age_threshold) == 0:
        raise build_validation_error(
            scope, "backlog_age_threshold is 0, but must be above zero. Omit it to use 1 hour."
        )
    retention = Duration.days(14)
    validate_duration_below(scope, "queue_age_threshold", props.queue_age_threshold, "the queue's retention", retention)
    return props


def _resolve_iterator_ages(scope: Construct, props: Props) -> tuple[Duration, Duration]:
    """Return the warning and critical thresholds. An omitted one is adjusted to the other and to `max_record_age`."""
    limit = to_known_seconds(props.max_record_age) or math.inf
    warning, critical = props.iterator_age_warning, props.iterator_age_critical
    for name, threshold in ("iterator_age_warning", warning), ("iterator_age_critical", critical):
        if threshold:
            validate_duration_below(scope, name, threshold, "max_record_age", props.max_record_age)
    if warning and critical:
        validate_duration_below(scope, "iterator_age_warning", warning, "iterator_age_critical", critical)
    if not critical:
        floor = (warning and to_known_seconds(warning)) or 0
        critical = Duration.millis(
            int(1000 * min(max(defaults.ITERATOR_AGE_CRITICAL_SECONDS, 2 * floor), (floor + limit) / 2))
        )
    if not warning:
        ceiling = to_known_seconds(critical) or defaults.ITERATOR_AGE_CRITICAL_SECONDS
        warning = Duration.millis(int(1000 * min(defaults.ITERATOR_AGE_WARNING_SECONDS, ceiling / 2)))
    return warning, critical
