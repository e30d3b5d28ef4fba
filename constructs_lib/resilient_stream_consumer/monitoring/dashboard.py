"""The dashboard and the saved Logs Insights query."""

from collections.abc import Sequence

from aws_cdk import aws_cloudwatch as cloudwatch
from aws_cdk import aws_logs as logs
from constructs import Construct

from resilient_stream_runtime.settings import Metric

from .alarms import AlarmTargets
from .metrics import ConsumerMetrics

_MAX_QUERY_NAME_LENGTH = 255


def create_failure_query(scope: Construct, targets: AlarmTargets) -> logs.CfnQueryDefinition:
    """One sequence number with most of the failures is a poison record; an even distribution is an outage."""
    name, functions = targets.name, filter(None, (targets.relay, targets.replay))
    return logs.CfnQueryDefinition(
        scope,
        "FailureQuery",
        name=f"{name}/Failures by record"[-_MAX_QUERY_NAME_LENGTH:],
        log_group_names=[function.log_group.log_group_name for function in functions],
        query_string="\n| ".join(
            [
                f'filter message in ["record failed", "waiting out an outage"] and consumer = "{name}"',
                "stats count(*) as failures, latest(cause) as last_cause, latest(outcome) as last_outcome"
                " by sequence_number, key_digest",
                "sort failures desc",
                "limit 50",
            ]
        ),
    )


def create_dashboard(
    scope: Construct, targets: AlarmTargets, alarms: Sequence[cloudwatch.IAlarm]
) -> cloudwatch.Dashboard:
    def build_graph(
        title: str, *left: cloudwatch.IMetric, right: cloudwatch.IMetric | None = None
    ) -> cloudwatch.IWidget:
        return cloudwatch.GraphWidget(title=title, left=list(left), right=[right] if right else None, width=8)

    metrics, relay = targets.metrics, targets.relay
    errors, throttles = metrics.metric_function_errors(), metrics.metric_function_throttles()
    function_graphs = [build_graph("Function", errors, throttles, right=metrics._metric_function_duration())]
    lag_graph = build_graph("Iterator age (ms)", metrics.metric_iterator_age())
    if relay:
        lag_graph = build_graph(
            "Iterator age (ms) and outage age (s)", metrics.metric_iterator_age(), right=metrics.metric_outage_age()
        )
        duration = relay.metric_duration(statistic="p99")
        function_graphs.append(build_graph("Relay", relay.metric_errors(), relay.metric_throttles(), right=duration))
    outcomes = (Metric.APPLIED, Metric.FOLDED, Metric.PARKED, Metric.HELD)
    return cloudwatch.Dashboard(
        scope,
        "Dashboard",
        widgets=[
            [cloudwatch.AlarmStatusWidget(title=targets.name, alarms=list(alarms), width=24)],
            [
                lag_graph,
                build_graph(
                    "Records polled, failed and dropped",
                    metrics.metric_polled_records(),
                    metrics.metric_failed_records(),
                    metrics.metric_dropped_records(),
                ),
                build_graph("Changes at the handler", *map(metrics.metric, outcomes)),
            ],
            [
                build_graph(
                    "Dead letters and their age (s)", metrics.metric_backlog(), right=metrics.metric_backlog_age()
                ),
                build_graph("Replay", metrics.metric_replayed(), right=targets.replay.metric_errors()),
                *function_graphs,
            ],
        ],
    )


def build_resync_widgets(metrics: ConsumerMetrics, alarm: cloudwatch.IAlarm) -> list[cloudwatch.IWidget]:
    return [
        cloudwatch.GraphWidget(title="Items resynced", left=[metrics.metric(Metric.RESYNCED)], width=16),
        cloudwatch.AlarmStatusWidget(title="Resync", alarms=[alarm], width=8),
    ]
