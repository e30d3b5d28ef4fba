"""The construct: parses its props, creates the resources and connects them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from datetime import datetime
from os import PathLike
from typing import Any, Generic, cast

from aws_cdk import Duration, RemovalPolicy
from aws_cdk import aws_cloudwatch as cloudwatch
from aws_cdk import aws_dynamodb as dynamodb
from aws_cdk import aws_ec2 as ec2
from aws_cdk import aws_events as events
from aws_cdk import aws_iam as iam
from aws_cdk import aws_kms as kms
from aws_cdk import aws_lambda as lambda_
from aws_cdk import aws_logs as logs
from aws_cdk import aws_s3 as s3
from aws_cdk import aws_sns as sns
from aws_cdk import aws_sqs as sqs
from constructs import Construct
from typing_extensions import TypeVar

from resilient_stream_runtime import Delivery, OrderBy
from resilient_stream_runtime.settings import SUPPLY_QUALIFIER

from . import defaults
from .cdk_support.escape_hatch import format_arn, get_cfn_resource
from .iam import operator_grants
from .iam.actions import DECRYPT, INVOKE, READ_STACK, READ_STORE
from .iam.permissions import allow_actions
from .monitoring.alarms import Alarms, AlarmTargets
from .monitoring.dashboard import build_resync_widgets, create_dashboard, create_failure_query
from .monitoring.metrics import ConsumerMetrics
from .resources.adoption import adopt_mapping
from .resources.context import ConsumerContext, build_consumer_name
from .resources.factories import validate_shared_props
from .resources.failure_destination import FailureDestination, FailureDestinationResources
from .resources.filters import plan_filters
from .resources.mapping import create_mapping, resolve_mapping_props
from .resources.relay import Relay
from .resources.replay import Replay
from .resources.resync import Resync
from .resources.source_table import resolve_source_table
from .resources.start_time import validate_start_time
from .resources.store_table import list_store_arns, resolve_store
from .resources.user_function import attach_function_policy, resolve_timeout_seconds, resolve_user_function
from .validation.delivery import resolve_max_blocking_time, resolve_order_by, validate_delivery_props
from .validation.direct_mappings import reject_direct_mappings
from .validation.errors import build_validation_error
from .validation.kinesis import reject_kinesis_source
from .validation.props import Props, parse_props
from .validation.vpc_endpoints import check_vpc_endpoints

FunctionT = TypeVar("FunctionT", bound=lambda_.IFunction, default=lambda_.Function, covariant=True)


class ResilientStreamConsumer(Construct, ConsumerMetrics, Generic[FunctionT]):
    """Connects a DynamoDB table's stream to a Lambda function, with a relay, dead letters, replay and alarms."""

    name: str
    """`<stack name>/<construct path>`: the consumer's name in metrics, logs and the command line."""
    delivery: Delivery
    """The delivery guarantee."""
    order_by: OrderBy
    """The ordering key, as passed or by default."""
    table: dynamodb.ITable
    """The table whose changes are delivered."""
    stream_arn: str
    """The ARN of its stream."""
    function: FunctionT
    """Yours, or the `Function` that was created from `code`, which has its `role` and its `log_group`."""
    function_policy: iam.Policy
    """The permissions that the construct grants to the function's role. With a relay, your own function needs none."""
    relay_function: lambda_.Function | None
    """The relay, with its `role` and its `log_group`. None with `relay=False`."""
    event_source_mapping: lambda_.EventSourceMapping
    """From the stream to the relay, or with `relay=False` to the function."""
    dead_letter_table: dynamodb.ITable
    """The dead-letter store."""
    dead_letter_queue: sqs.Queue
    """The queue of batches that Lambda abandoned and that are not yet stored."""
    dead_letter_bucket: s3.Bucket | None
    """The failure destination, if that is `S3`."""
    dead_letter_topic: sns.Topic | None
    """The failure destination, if that is `SNS`."""
    replay_function: lambda_.Function
    """The function that stores and replays dead letters, with its `role` and its `log_group`."""
    replay_rule: events.Rule
    """The schedule that runs replay every minute."""
    alarms: Mapping[str, cloudwatch.Alarm]
    """The alarms, by their names in the runbook, such as "BacklogAge"."""
    failure_query: logs.CfnQueryDefinition
    """A saved Logs Insights query that counts failures by record."""
    dashboard: cloudwatch.Dashboard | None
    """None unless `dashboard=True`."""
    resync: Resync | None
    """None until `add_resync` is called."""

    def __init__(
        self,
        scope: Construct,
        id: str,
        *,
        table: dynamodb.ITable | None = None,
        partition_key: dynamodb.Attribute | None = None,
        sort_key: dynamodb.Attribute | None = None,
        function: FunctionT | None = None,
        code: lambda_.Code | None = None,
        handler: str | None = None,
        requirements: str | PathLike[str] | None = None,
        runtime: lambda_.Runtime | None = None,
        architecture: lambda_.Architecture | None = None,
        timeout: Duration | None = None,
        memory_size: int | None = None,
        environment: Mapping[str, str] | None = None,
        layers: Sequence[lambda_.ILayerVersion] | None = None,
        role: iam.IRole | None = None,
        delivery: Delivery = Delivery.EVERY_CHANGE,
        order_by: OrderBy | None = None,
        relay: bool = True,
        failure_destination: FailureDestination = FailureDestination.S3,
        retry_attempts: int | None = None,
        max_record_age: Duration | None = None,
        max_blocking_time: Duration | None = None,
        starting_position: lambda_.StartingPosition | None = None,
        start_time: datetime | None = None,
        batch_size: int | None = None,
        max_batching_window: Duration | None = None,
        parallelization_factor: int | None = None,
        fan_out: int = 1,
        max_records_per_second: float | None = None,
        filters: Sequence[Mapping[str, Any]] | None = None,
        enabled: bool | None = None,
        adopt_existing_mapping: bool = False,
        dead_letter_table: dynamodb.ITable | None = None,
        replay_records_per_second: float = defaults.REPLAY_RECORDS_PER_SECOND,
        vpc: ec2.IVpc | None = None,
        vpc_subnets: ec2.SubnetSelection | None = None,
        security_groups: Sequence[ec2.ISecurityGroup] | None = None,
        replay_in_vpc: bool = True,
        encryption_key: kms.IKey | None = None,
        access_logs_bucket: s3.IBucket | None = None,
        log_retention: logs.RetentionDays = defaults.LOG_RETENTION,
        removal_policy: RemovalPolicy = defaults.REMOVAL_POLICY,
        tracing: bool = False,
        alarm_actions: Sequence[cloudwatch.IAlarmAction] | None = None,
        warning_actions: Sequence[cloudwatch.IAlarmAction] | None = None,
        iterator_age_warning: Duration | None = None,
        iterator_age_critical: Duration | None = None,
        failed_records_threshold: int = defaults.FAILED_RECORDS_THRESHOLD,
        backlog_threshold: int = defaults.BACKLOG_THRESHOLD,
        backlog_age_threshold: Duration | None = None,
        queue_age_threshold: Duration | None = None,
        dashboard: bool = False,
    ) -> None:
        """Pass `table` or `partition_key`; and `function`, or `code` and `handler`. Invalid props raise `ValueError`.

        :param table: the source table, defined in this app or imported with its stream ARN. Its stream is enabled if
            it has none. Default: a new table with `partition_key`.
        :param partition_key: creates an on-demand table with point-in-time recovery. Default: use `table`.
        :param sort_key: the sort key of the new table. Default: none.
        :param function: your own function, in any language, defined or imported. Default: created from `code`.
        :param code: creates a Python function that can import the decorators. Default: use `function`.
        :param handler: the entry point in `code`, such as "sync.handler". Default: none; `code` requires it.
        :param requirements: the path of a requirements file, which is installed for the new function's runtime and
            architecture, without Docker. Default: none.
        :param runtime: the new function's runtime, Python 3.11 or later. Default: Python 3.14.
        :param architecture: the new function's architecture. Default: arm64.
        :param timeout: the timeout of the new function or of an imported one; at most 15 minutes. Default: 60 seconds,
            and 15 minutes are assumed for an imported function.
        :param memory_size: the new function's memory, in MB. Default: 512.
        :param environment: the new function's environment variables. Default: none.
        :param layers: the new function's layers, besides the runtime layer and that of `requirements`. Default: none.
        :param role: the new function's execution role. Default: a new role.
        :param delivery: `LATEST_STATE` for an index, a cache or a mirror. Default: `EVERY_CHANGE`.
        :param order_by: which changes keep their order under `EVERY_CHANGE`. Default: `PARTITION_KEY`, or `ITEM` with a
            `parallelization_factor` above 1.
        :param relay: False, for `LATEST_STATE` only, maps the stream directly to the function. Default: True.
        :param failure_destination: where Lambda sends a batch that it abandons. Default: `S3`.
        :param retry_attempts: `MaximumRetryAttempts` of the event source mapping. With a relay it counts failures of
            the relay itself, and a failing record uses none. Default: 100, or 5 with no relay.
        :param max_record_age: the lag at which Lambda abandons records; under 24 hours. Default: 20 hours.
        :param max_blocking_time: how long a failure may delay other ordering keys before its records are parked; from 1
            second to nine tenths of `max_record_age`. It needs the relay. Default: 10 seconds.
        :param starting_position: immutable after the first deployment. Default: `TRIM_HORIZON`.
        :param start_time: a new mapping skips the records written before this minute. It must be a constant in the
            past, with a time zone. Default: it starts at `starting_position`.
        :param batch_size: the maximum number of records in one event of your function. Default: 100.
        :param max_batching_window: how long Lambda waits to fill a batch. Default: no wait.
        :param parallelization_factor: the number of concurrent batches per shard. Default: 1.
        :param fan_out: the relay's concurrent invocations, split by ordering key; up to 100. Default: 1.
        :param max_records_per_second: one rate limit for all shards, replay and resync together; at least 0.1. Records
            wait for it in the stream. It needs the relay. Default: no limit.
        :param filters: results of `FilterCriteria.filter`. Under `LATEST_STATE` they select the sink's items, by
            `dynamodb.Keys` and `dynamodb.NewImage`. Default: every record is delivered.
        :param enabled: whether the mapping polls. Default: True.
        :param adopt_existing_mapping: reuse the mapping that the app defines for this function and stream, with its
            stream position and its settings. Default: False.
        :param dead_letter_table: the store of an earlier consumer of the same table. Ownership transfers once that
            consumer's mapping is deleted. Default: a new table.
        :param replay_records_per_second: the rate limit of one replay run. Default: 2000.
        :param vpc: the VPC of the functions that the construct creates. Default: none.
        :param vpc_subnets: their subnets in `vpc`. Default: its private subnets.
        :param security_groups: their security groups in `vpc`. Default: a new one for each function.
        :param replay_in_vpc: False keeps the relay and replay out of `vpc`. Default: True.
        :param encryption_key: encrypts every created resource that stores data. Default: AWS owned keys.
        :param access_logs_bucket: receives the failure bucket's access logs. Default: no access logs.
        :param log_retention: the retention of every log group. Default: 3 months.
        :param removal_policy: applies to the tables, queue, bucket and log groups. Default: they are retained, unless
            the deployment that created them is rolled back.
        :param tracing: enables X-Ray for the functions that the construct creates, and for resync. Default: False.
        :param alarm_actions: the actions of every alarm. Default: none, and synthesis warns of that.
        :param warning_actions: replaces `alarm_actions` for the warning alarms. Default: `alarm_actions`.
        :param iterator_age_warning: the lag at which a warning fires. Default: 10 minutes.
        :param iterator_age_critical: the lag at which a critical alarm fires; below `max_record_age`. An outage fires
            one after this long, or after 10 minutes if that is less. Default: 1 hour.
        :param failed_records_threshold: the failed records per minute at which a warning fires. Default: 1.
        :param backlog_threshold: the number of dead letters at which a warning fires. Default: 1.
        :param backlog_age_threshold: the age of a dead letter at which a critical alarm fires. Default: 1 hour.
        :param queue_age_threshold: how long an abandoned batch may wait to be stored. Keep it above 5 minutes, since
            the relay's requests to start replay stay in the same queue for up to 4. Default: 15 minutes.
        :param dashboard: adds a CloudWatch dashboard. Default: False.
        """
        Construct.__init__(self, scope, id)
        reject_kinesis_source(self, table)
        self._context = context = self._resolve_inputs(parse_props(self, ResilientStreamConsumer.__init__, locals()))
        self._operator_policies: list[operator_grants.OperatorPolicy] = []
        self.name, self.delivery, self.order_by = context.name, context.props.delivery, context.props.order_by
        self.table, self.stream_arn = context.source.table, context.source.stream_arn
        self.function, self.dead_letter_table = cast(FunctionT, context.function), context.store
        self.resync = None
        self._create_pipeline(context)
        self._create_monitoring(context)

    def add_resync(
        self,
        *,
        schedule: events.Schedule | None = None,
        segments: int = defaults.RESYNC_SEGMENTS,
        concurrency: int = defaults.RESYNC_CONCURRENCY,
        items_per_second: float = defaults.RESYNC_ITEMS_PER_SECOND,
    ) -> Resync:
        """Add the state machine that backfills the sink and repairs its drift. `LATEST_STATE` only.

        :param schedule: when it runs. A `rate` also fires when it is first deployed. Default: on request only.
        :param segments: the number of parallel Scan segments, up to 1,000. Default: 8.
        :param concurrency: the number of segments that run at once. Default: 4.
        :param items_per_second: the rate limit of all segments together. Default: 1000.
        """
        resync_props = parse_props(self, ResilientStreamConsumer.add_resync, locals())
        if self.delivery is not Delivery.LATEST_STATE:
            raise build_validation_error(
                self,
                f"delivery is {self.delivery}, but add_resync needs LATEST_STATE, since a table holds no past changes. "
                "Pass delivery=Delivery.LATEST_STATE if the sink mirrors the table.",
            )
        if self.resync:
            raise build_validation_error(self, "add_resync was called twice. Use the consumer's `resync` attribute.")
        allow_actions(self._replay.policy, ["dynamodb:Scan"], self._context.source.arn)
        props = self._context.props.with_values(**vars(resync_props))
        self.resync = Resync(self, "Resync", props, replay_function_arn=self.replay_function.function_arn)
        alarm = self._alarms.add_resync_alarm(self.resync.state_machine)
        state_machine_id = get_cfn_resource(self.resync.state_machine).logical_id
        self._replay.update_settings(alarms=self._alarms.get_logical_ids(), resync=state_machine_id)
        if self.dashboard:
            self.dashboard.add_widgets(*build_resync_widgets(self, alarm))
        for policy in self._operator_policies:
            policy.add_permissions(self.resync._operator_permissions)
        return self.resync

    def grant_operate(self, grantee: iam.IGrantable) -> iam.Grant:
        """Allow a role, user or group to run the `resilient-stream` commands, except `audit` and `rescue`.

        That includes reading the table's items and the dead letters, and discarding dead letters. About four
        consumers share one of the grantee's managed policies.
        """
        permissions = self._build_operator_permissions()
        reserved = operator_grants.build_resync_placeholder(self) if self.delivery is Delivery.LATEST_STATE else {}
        policy = operator_grants.get_operator_policy(self, grantee, {**permissions, **reserved})
        if policy not in self._operator_policies:
            self._operator_policies.append(policy)
            policy.add_permissions(permissions)
            if self.resync:
                policy.add_permissions(self.resync._operator_permissions)
        return policy.grant

    def grant_supply_records(self, grantee: iam.IGrantable) -> iam.Grant:
        """Allow storing records of the caller's choice as dead letters, as `rescue --stack` and `replay --record` do.

        Replay delivers them to the function, so this is write access to the sink. The replay function logs each one.
        """
        qualified_arn = f"{self.replay_function.function_arn}:{SUPPLY_QUALIFIER}"
        return iam.Grant.add_to_principal(
            grantee=grantee, actions=["lambda:InvokeFunction"], resource_arns=[qualified_arn]
        )

    def _resolve_inputs(self, props: Props) -> ConsumerContext:
        """Validate `props`, and create the source table, the function and the store unless they were passed."""
        validate_delivery_props(self, props)
        validate_shared_props(self, props)
        validate_start_time(self, props)
        source = resolve_source_table(self, props)
        adopted = adopt_mapping(self, props.function, source) if props.adopt_existing_mapping else None
        props = resolve_mapping_props(self, props, adopted)
        props = props.with_values(
            order_by=resolve_order_by(self, props), max_blocking_time=resolve_max_blocking_time(self, props)
        )
        filters = plan_filters(self, props, source.schema)
        self.function_policy = iam.Policy(self, "Policy", policy_name=f"ResilientStreamConsumer{self.node.addr[-8:]}")
        function = resolve_user_function(self, props, self.function_policy)
        reject_direct_mappings(self, function, source.stream_arn)
        return ConsumerContext(
            name=build_consumer_name(self),
            props=props,
            source=source,
            adopted=adopted,
            filters=filters,
            function=function,
            function_timeout_seconds=resolve_timeout_seconds(self, function, props.timeout),
            store=resolve_store(self, props),
        )

    def _create_pipeline(self, context: ConsumerContext) -> None:
        destination = FailureDestinationResources(self, "DeadLetters", context)
        self.dead_letter_queue = destination.queue
        self.dead_letter_bucket, self.dead_letter_topic = destination.bucket, destination.topic
        check_vpc_endpoints(self, context.props, has_bucket=destination.bucket is not None)
        relay = Relay(self, "Relay", context, destination.queue) if context.props.relay else None
        self.relay_function = relay.function if relay else None
        target, policy = (relay.function, relay.policy) if relay else (context.function, self.function_policy)
        self.event_source_mapping = create_mapping(self, context, cast(lambda_.IFunction, target), policy, destination)
        attach_function_policy(self, context.function, self.function_policy)
        self._replay = Replay(
            self,
            "Replay",
            context,
            relay=self.relay_function,
            mapping=self.event_source_mapping,
            destination=destination,
        )
        self.replay_function, self.replay_rule = self._replay.function, self._replay.rule

    def _create_monitoring(self, context: ConsumerContext) -> None:
        mapping_id, relay = self.event_source_mapping.event_source_mapping_id, self.relay_function
        ConsumerMetrics.__init__(self, self.name, function=context.function, relay=relay, mapping_id=mapping_id)
        targets = AlarmTargets(self.name, self, mapping_id, self.dead_letter_queue, relay, self.replay_function)
        self.failure_query = create_failure_query(self, targets)
        self._alarms = Alarms(self, "Alarms", context, targets)
        self.alarms = self._alarms.by_name
        self._replay.update_settings(alarms=self._alarms.get_logical_ids())
        self.dashboard = (
            create_dashboard(self, targets, list(self.alarms.values())) if context.props.dashboard else None
        )

    def _build_operator_permissions(self) -> operator_grants.Permissions:
        """An operator only reads, and invokes the replay function, which performs every write."""
        keys = (self.dead_letter_table.encryption_key, self._context.source.encryption_key)
        return {
            READ_STACK: operator_grants.list_stack_ids(self),
            # Listing a consumer's alarms by name would use a third of a policy's size limit.
            ("cloudwatch:DescribeAlarms",): [format_arn(self, "cloudwatch", "alarm", "*")],
            ("lambda:GetEventSourceMapping",): [self.event_source_mapping.event_source_mapping_arn],
            INVOKE: [self.replay_function.function_arn],
            READ_STORE: list_store_arns(self.dead_letter_table),
            ("dynamodb:BatchGetItem", "dynamodb:DescribeTable"): [self._context.source.arn],
            ("sqs:GetQueueAttributes",): [self.dead_letter_queue.queue_arn],
            DECRYPT: [key.key_arn for key in keys if key],
        }
