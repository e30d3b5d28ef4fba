"""The replay function: stores the batches that reach the queue, and replays dead letters on a schedule."""

import json
from typing import Any, cast

from aws_cdk import CfnOutput, Duration
from aws_cdk import aws_events as events
from aws_cdk import aws_events_targets as targets
from aws_cdk import aws_iam as iam
from aws_cdk import aws_lambda as lambda_
from constructs import Construct

from resilient_stream_runtime.settings import (
    DISCOVERY_KEY,
    FAILURE_OBJECT_PREFIX,
    REPLAY_VARIABLE,
    ReplaySettings,
    serialize_settings,
)

from ..cdk_support.escape_hatch import run_at_synthesis
from ..cdk_support.nag_acknowledgements import acknowledge_rules
from ..iam.actions import DECRYPT, INVOKE, READ_STORE, READ_STREAM, RESERVE_RATE, WRITE_STORE
from ..iam.permissions import allow_actions, allow_key_use
from .context import ConsumerContext
from .environment_size import enforce_environment_limit
from .factories import create_runtime_function
from .failure_destination import FailureDestinationResources
from .source_table import SourceTable
from .start_time import to_epoch_seconds
from .store_table import list_store_arns
from .user_function import find_log_group_name


class Replay(Construct):
    def __init__(
        self,
        scope: Construct,
        id: str,
        context: ConsumerContext,
        *,
        relay: lambda_.Function | None,
        mapping: lambda_.IEventSourceMapping,
        destination: FailureDestinationResources,
    ) -> None:
        super().__init__(scope, id)
        props, source, store = context.props, context.source, context.store
        self._settings = settings = ReplaySettings(
            name=context.name,
            delivery=props.delivery,
            table=source.name_or_arn,
            store=store.table_name,
            stream_arn=source.stream_arn,
            bucket=destination.bucket.bucket_name if destination.bucket else "",
            queue_url=destination.queue.queue_url,
            mapping_id=mapping.event_source_mapping_id,
            function_arn=context.function.function_arn,
            function_timeout=context.function_timeout_seconds,
            replay_timeout=context.replay_timeout_seconds,
            records_per_second=props.replay_records_per_second,
            relay=relay.function_name if relay else "",
            batch_size=props.batch_size,
            history_seconds=0 if context.adopted else props.max_record_age.to_seconds(),
            start_time=to_epoch_seconds(props.start_time) if props.start_time else 0,
            order_by=props.order_by,
            fan_out=props.fan_out,
            relay_log_group=relay.log_group.log_group_name if relay else "",
            function_log_group=find_log_group_name(scope, context.function),
            is_store_external=props.dead_letter_table is not None,
            max_rate=props.max_records_per_second or 0,
        )
        self.policy = iam.Policy(self, "Policy")
        self.function = create_runtime_function(
            self,
            props,
            self.policy,
            description="Stores and replays the dead letters of a DynamoDB stream consumer",
            handler="resilient_stream_runtime.replay.entry.handler",
            timeout=Duration.seconds(context.replay_timeout_seconds),
            memory_size=1024,
            environment=context.filters.environment,
            # The next scheduled run is the retry.
            retry_attempts=0,
            max_event_age=Duration.minutes(1),
        )
        acknowledge_rules(
            self.function.node.find_child("EventInvokeConfig"), "Serverless-LambdaAsyncFailureDestination"
        )

        allow_actions(self.policy, [*READ_STORE, *WRITE_STORE], *list_store_arns(store))
        allow_actions(
            self.policy, ["dynamodb:DescribeTable", *(RESERVE_RATE if settings.max_rate else ())], store.table_arn
        )
        allow_actions(self.policy, ["dynamodb:BatchGetItem", "dynamodb:DescribeTable"], source.arn)
        # For `redeliver`. Replay's concurrency also follows the number of open shards.
        allow_actions(self.policy, READ_STREAM, source.stream_arn)
        allow_actions(self.policy, INVOKE, context.function.function_arn)
        if relay:
            allow_actions(self.policy, ["lambda:GetFunctionConfiguration"], relay.function_arn)
        if settings.is_store_external:
            reason = "It checks that the mapping of the store's earlier owner is deleted. That one has no ARN any more."
            allow_actions(self.policy, ["lambda:GetEventSourceMapping"], "*", wildcard_reason=reason)
        else:
            allow_actions(self.policy, ["lambda:GetEventSourceMapping"], mapping.event_source_mapping_arn)
        for key in props.encryption_key, store.encryption_key, source.encryption_key:
            allow_key_use(self.policy, DECRYPT, key)
        self._connect_intake(destination, source)
        if context.adopted:
            allow_key_use(self.policy, DECRYPT, context.adopted.filter_key)

        self.rule = events.Rule(
            self,
            "Schedule",
            description="Replays the dead letters that are due",
            schedule=events.Schedule.rate(Duration.minutes(1)),
            targets=[
                targets.LambdaFunction(self.function, event=events.RuleTargetInput.from_object({"action": "scheduled"}))
            ],
        )
        acknowledge_rules(self.rule, "Serverless-EventBusDLQ")
        CfnOutput(
            self,
            "FunctionName",
            value=self.function.function_name,
            description=json.dumps({DISCOVERY_KEY: settings.name}),
        )
        run_at_synthesis(self, lambda: enforce_environment_limit(scope, self.function, self._settings))

    def update_settings(self, **changes: Any) -> None:
        """Apply `changes` to the settings, and write all settings to the function's environment."""
        self._settings = self._settings._replace(**changes)
        self.function.add_environment(REPLAY_VARIABLE, json.dumps(serialize_settings(self._settings)))

    def _connect_intake(self, destination: FailureDestinationResources, source: SourceTable) -> None:
        queue_arn = destination.queue.queue_arn
        allow_actions(self.policy, ["sqs:DeleteMessage", "sqs:GetQueueAttributes", "sqs:ReceiveMessage"], queue_arn)
        if destination.bucket:
            bucket_arn = destination.bucket.bucket_arn
            allow_actions(self.policy, ["s3:ListBucket"], bucket_arn)
            allow_actions(
                self.policy,
                ["s3:DeleteObject", "s3:GetObject"],
                f"{bucket_arn}/{FAILURE_OBJECT_PREFIX}*",
                wildcard_reason="Lambda names the failure objects.",
            )
        else:
            allow_actions(
                self.policy,
                READ_STREAM,
                f"{source.arn}/stream/*",
                wildcard_reason="A pointer can name an earlier stream of the same table.",
            )
        intake = lambda_.EventSourceMapping(
            self,
            "Intake",
            target=cast(lambda_.IFunction, self.function),
            event_source_arn=queue_arn,
            batch_size=10,
            # Otherwise a flood of abandoned batches would scale intake until it throttled the whole account.
            max_concurrency=2,
            report_batch_item_failures=True,
        )
        acknowledge_rules(intake, "Serverless-LambdaEventSourceMappingDestination")
