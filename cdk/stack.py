"""The reference stack."""

from __future__ import annotations

from functools import partial
from typing import cast

from aws_cdk import Duration, Stack, triggers
from aws_cdk import aws_cloudwatch as cloudwatch
from aws_cdk import aws_dynamodb as dynamodb
from aws_cdk import aws_events as events
from aws_cdk import aws_events_targets as targets
from aws_cdk import aws_lambda as lambda_
from constructs import Construct

from cdk.alerts import Alerts
from cdk.function import ARCHITECTURE, RUNTIME, SOURCE_DIRECTORY, SinkFunction
from cdk.managed_sinks import ManagedSinks
from cdk.outputs import add_outputs
from cdk.settings import DEFAULT_INDEX_NAME, Settings
from cdk.sinks import Sinks
from resilient_stream_consumer import Delivery, ResilientStreamConsumer, requirements_layer, runtime_layer


class SearchSyncStack(Stack):
    """A table of products, its sync to OpenSearch and Valkey, and an endpoint that reads them."""

    def __init__(self, scope: Construct, id: str, *, settings: Settings) -> None:
        super().__init__(scope, id, description="Keeps OpenSearch and a Valkey cache in sync with a DynamoDB table")
        self.alerts = Alerts(self, "Alerts")
        self.table = dynamodb.Table(
            self,
            "Products",
            partition_key=dynamodb.Attribute(name="id", type=dynamodb.AttributeType.STRING),
            billing_mode=dynamodb.BillingMode.PAY_PER_REQUEST,
            stream=dynamodb.StreamViewType.NEW_IMAGE,
            time_to_live_attribute="expires_at",
            point_in_time_recovery_specification={"point_in_time_recovery_enabled": True},
        )
        self._servers: list[Construct] = []
        if settings.search_url:
            self.sinks = Sinks.from_settings(settings)
        else:
            index_name, zones = settings.index_name or DEFAULT_INDEX_NAME, int(settings.zones or 2)
            managed = ManagedSinks(self, "Sinks", index_name=index_name, zones=zones)
            self.sinks, self._servers = managed.sinks, [managed]
        self.libraries = requirements_layer(
            self,
            "Libraries",
            requirements=SOURCE_DIRECTORY / "requirements.txt",
            runtime=RUNTIME,
            architecture=ARCHITECTURE,
        )
        layers = [self.libraries, runtime_layer(self)]
        self._create_function = partial(SinkFunction, self, table=self.table, sinks=self.sinks, layers=layers)

        self.consumer = ResilientStreamConsumer(
            self,
            "Consumer",
            table=self.table,
            function=self._create_function("Sync", module="sync", timeout=Duration.minutes(1)),
            delivery=Delivery.LATEST_STATE,
            batch_size=1000,
            max_batching_window=Duration.seconds(1),
            alarm_actions=[self.alerts.action],
            dashboard=True,
        )
        self.resync = self.consumer.add_resync(schedule=events.Schedule.cron(week_day="SUN", hour="3", minute="0"))
        self._add_missing_index_backfill()
        self.sweep = self._add_sweep()
        self._post_resync_rule = self._add_post_resync_rule()
        self.api = self._create_function("Api", module="api", timeout=Duration.seconds(30))
        self.table.grant(self.api, "dynamodb:GetItem")
        self.endpoint = self.api.add_function_url(auth_type=lambda_.FunctionUrlAuthType.AWS_IAM)
        self._add_deployment_trigger()
        add_outputs(
            self, table_name=self.table.table_name, topic_arn=self.alerts.topic.topic_arn, url=self.endpoint.url
        )

    def _add_deployment_trigger(self) -> None:
        # Three retry timeouts of 2 minutes, plus 7 minutes to clear the cache. A timeout fails the deployment.
        deploy = self._create_function("Deploy", module="deploy", timeout=Duration.minutes(13))
        self._grant_start_resync(deploy)
        triggers.Trigger(
            self,
            "OnDeploy",
            handler=deploy,
            timeout=Duration.minutes(14),
            execute_after=[*self._servers, self.consumer, self.consumer.function, self.sweep, self._post_resync_rule],
            # Update the endpoint's code and settings only after their index exists.
            execute_before=[cast(Construct, self.api.node.default_child)],
        )

    def _grant_start_resync(self, function: lambda_.Function) -> None:
        function.add_environment("RESYNC_ARN", self.resync.state_machine.state_machine_arn)
        self.resync.grant_start(function)

    def _add_missing_index_backfill(self) -> None:
        """The sync function cannot start the resync itself: resync invokes it, so the template would have a cycle."""
        metric = cloudwatch.Metric(
            namespace="SearchSync",
            metric_name="IndexCreated",
            dimensions_map={"Index": self.sinks.index_name},
            statistic="Sum",
            period=Duration.minutes(1),
        )
        alarm = self.alerts.add_alarm(
            "IndexCreated",
            metric,
            "The search index was missing and has been created; a resync is filling it. Find out who deleted it.",
        )
        events.Rule(
            self,
            "Backfill",
            event_pattern=events.EventPattern(
                source=["aws.cloudwatch"],
                detail_type=["CloudWatch Alarm State Change"],
                resources=[alarm.alarm_arn],
                detail={"state": {"value": ["ALARM"]}},
            ),
            targets=[targets.SfnStateMachine(self.resync.state_machine, input=events.RuleTargetInput.from_object({}))],
        )

    def _add_sweep(self) -> lambda_.Function:
        sweep = self._create_function("Sweep", module="sweep", timeout=Duration.minutes(15))
        self.table.grant(sweep, "dynamodb:BatchGetItem")
        self._grant_start_resync(sweep)
        daily = events.Schedule.cron(hour="5", minute="0")
        events.Rule(self, "SweepSchedule", schedule=daily, targets=[targets.LambdaFunction(sweep)])
        self.alerts.add_alarm("SweepFailed", sweep.metric_errors(), "The sweep failed or stopped itself. Read its log.")
        return sweep

    def _add_post_resync_rule(self) -> events.Rule:
        """After a full resync, the sweep replaces the previous index with the rebuilt one."""
        event = {"resync_started": events.EventField.from_path("$.detail.startDate")}
        return events.Rule(
            self,
            "SweepAfterResync",
            event_pattern=events.EventPattern(
                source=["aws.states"],
                detail_type=["Step Functions Execution Status Change"],
                detail={
                    "stateMachineArn": [self.resync.state_machine.state_machine_arn],
                    "status": ["SUCCEEDED"],
                    "input": ["{}"],  # A full resync.
                },
            ),
            targets=[targets.LambdaFunction(self.sweep, event=events.RuleTargetInput.from_object(event))],
        )
