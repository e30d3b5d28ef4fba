"""The relay: reads the stream, invokes the user's function, and parks the records that fail."""

import json

from aws_cdk import Duration
from aws_cdk import aws_iam as iam
from aws_cdk import aws_sqs as sqs
from constructs import Construct

from resilient_stream_runtime.settings import RELAY_MEMORY_MB, RELAY_VARIABLE, RelaySettings, serialize_settings

from ..iam.actions import DECRYPT, ENCRYPT_AND_DECRYPT, INVOKE, RESERVE_RATE, WRITE_STORE
from ..iam.permissions import allow_actions, allow_key_use
from .context import ConsumerContext
from .factories import create_runtime_function


class Relay(Construct):
    def __init__(self, scope: Construct, id: str, context: ConsumerContext, queue: sqs.IQueue) -> None:
        super().__init__(scope, id)
        props, source, store = context.props, context.source, context.store
        settings = RelaySettings(
            name=context.name,
            delivery=props.delivery,
            store=store.table_name,
            function_arn=context.function.function_arn,
            function_timeout=context.function_timeout_seconds,
            batch_size=props.batch_size,
            max_record_age=props.max_record_age.to_seconds(),
            table=source.name_or_arn,
            order_by=props.order_by,
            partition_key=next(iter(source.schema.key_types), ""),
            fan_out=props.fan_out,
            is_store_external=props.dead_letter_table is not None,
            max_blocking_time=props.max_blocking_time.to_seconds(integral=False),
            queue_url=queue.queue_url,
            max_rate=props.max_records_per_second or 0,
        )
        self.policy = iam.Policy(self, "Policy")
        self.function = create_runtime_function(
            self,
            props,
            self.policy,
            description="Delivers a DynamoDB stream to its consumer's function, and parks the records that fail",
            handler="resilient_stream_runtime.relay.entry.handler",
            timeout=Duration.seconds(context.relay_timeout_seconds),
            memory_size=RELAY_MEMORY_MB,
            environment={RELAY_VARIABLE: json.dumps(serialize_settings(settings))} | context.filters.environment,
        )
        allow_actions(self.policy, INVOKE, settings.function_arn)
        allow_actions(self.policy, ["dynamodb:BatchGetItem", "dynamodb:Query", *WRITE_STORE], store.table_arn)
        if settings.max_rate:
            allow_actions(self.policy, RESERVE_RATE, store.table_arn)
        if not settings.partition_key:
            allow_actions(self.policy, ["dynamodb:DescribeTable"], source.arn)
        allow_key_use(self.policy, DECRYPT, store.encryption_key or props.encryption_key)
        # A message in the queue starts replay.
        allow_actions(self.policy, ["sqs:SendMessage"], queue.queue_arn)
        allow_key_use(self.policy, ENCRYPT_AND_DECRYPT, queue.encryption_master_key)
