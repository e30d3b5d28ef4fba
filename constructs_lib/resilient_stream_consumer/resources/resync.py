"""The state machine that sends the whole table, or a list of items, through replay."""

import json
from typing import Any, cast

from aws_cdk import Aws, Fn
from aws_cdk import aws_events as events
from aws_cdk import aws_events_targets as targets
from aws_cdk import aws_iam as iam
from aws_cdk import aws_logs as logs
from aws_cdk import aws_stepfunctions as sfn
from constructs import Construct

from resilient_stream_runtime.settings import MAX_RESYNC_SEGMENTS

from ..cdk_support.escape_hatch import format_arn, get_cfn_resource
from ..cdk_support.nag_acknowledgements import acknowledge_rules, acknowledge_wildcard
from ..iam.actions import ENCRYPT_AND_DECRYPT
from ..iam.operator_grants import Permissions
from ..iam.permissions import (
    NO_RESOURCE_LEVEL_REASON,
    allow_actions,
    allow_key_use,
    allow_service_key_use,
    attach_policy,
)
from ..validation.props import Props
from ..validation.values import validate_integer, validate_positive
from .factories import create_log_group

# The first interval is over twice the runtime's margin for clock skew. The attempts span about 6 hours.
_RETRIERS = [
    {"ErrorEquals": ["InvalidResync"], "MaxAttempts": 0},
    {"ErrorEquals": ["States.ALL"], "IntervalSeconds": 30, "BackoffRate": 2, "MaxDelaySeconds": 900, "MaxAttempts": 28},
]


class Resync(Construct):
    """Created by `ResilientStreamConsumer.add_resync`.

    An execution's input is `{}` for the whole table, `{"ids": [...]}` for those items, or `{"run": name}` to resume
    the run of a failed execution.
    """

    state_machine: sfn.StateMachine
    """Its executions are the resyncs."""

    role: iam.Role
    """The state machine's execution role."""

    log_group: logs.LogGroup
    """The state machine's log group. It contains no item data."""

    rule: events.Rule | None
    """The schedule, if there is one. A `rate` first fires when it is deployed, which is the backfill."""

    def __init__(self, scope: Construct, id: str, props: Props, *, replay_function_arn: str) -> None:
        """`props` has the arguments of both the consumer and `add_resync`."""
        validate_integer(scope, "segments", props.segments, 1, MAX_RESYNC_SEGMENTS, "A segment can be of any size.")
        concurrency_fix = "It is the number of segments that run at once."
        validate_integer(scope, "concurrency", props.concurrency, 1, MAX_RESYNC_SEGMENTS, concurrency_fix)
        validate_positive(scope, "items_per_second", props.items_per_second)
        super().__init__(scope, id)
        self.role = role = iam.Role(self, "Role", assumed_by=iam.ServicePrincipal("states.amazonaws.com"))
        policy = iam.Policy(self, "Policy")
        attach_policy(policy, role)
        self.log_group = create_log_group(self, props, _build_log_group_name(self))
        allow_actions(policy, ["lambda:InvokeFunction"], replay_function_arn)
        self.state_machine = sfn.StateMachine(
            self,
            "StateMachine",
            role=role,
            definition_body=sfn.DefinitionBody.from_string(json.dumps(_build_definition(replay_function_arn, props))),
            logs=sfn.LogOptions(destination=self.log_group, level=sfn.LogLevel.ALL, include_execution_data=False),
            tracing_enabled=props.tracing,
        )
        resource = cast(sfn.CfnStateMachine, self.state_machine.node.default_child)
        resource.node.add_dependency(policy)
        self._execution_arn_prefix = format_arn(self, "states", "execution", resource.attr_name)
        acknowledge_wildcard(role, "*", NO_RESOURCE_LEVEL_REASON)  # For log delivery and tracing.
        if not props.tracing:
            acknowledge_rules(resource, "AwsSolutions-SF2", "Serverless-StepFunctionStateMachineXray")
        if key := props.encryption_key:
            # CDK's own grant for this prop only works for a state machine with a fixed name.
            resource.encryption_configuration = sfn.CfnStateMachine.EncryptionConfigurationProperty(
                type="CUSTOMER_MANAGED_KMS_KEY", kms_key_id=key.key_arn
            )
            allow_key_use(policy, ENCRYPT_AND_DECRYPT, key)
            allow_service_key_use(self, key, "delivery.logs.amazonaws.com", ["kms:Decrypt"])

        # Each segment is an execution of the same machine. This policy references it, so it is created later.
        segment_policy = iam.Policy(self, "SegmentPolicy")
        attach_policy(segment_policy, role)
        self.grant_start(segment_policy)
        allow_actions(
            segment_policy,
            ["states:DescribeExecution", "states:StopExecution"],
            *(self._execution_arn_prefix + suffix for suffix in (":*", "/*")),
            wildcard_reason="Executions of the resync state machine are named when they start.",
        )

        self.rule = None
        if props.schedule:
            target = targets.SfnStateMachine(self.state_machine, input=events.RuleTargetInput.from_object({}))
            self.rule = events.Rule(self, "Schedule", schedule=props.schedule, targets=[target])
            acknowledge_rules(self.rule, "Serverless-EventBusDLQ")
            # A rate fires as soon as the rule exists.
            get_cfn_resource(self.rule).node.add_dependency(segment_policy, *self._list_rule_policies())

    def grant_start(self, grantee: iam.IGrantable) -> iam.Grant:
        """Allow starting a resync, which is all that `request_resync` needs."""
        return self.state_machine.grant_start_execution(grantee)

    def _list_rule_policies(self) -> list[iam.Policy]:
        """The CDK creates the rule's role under the state machine."""
        return [child for child in self.state_machine.node.find_all() if isinstance(child, iam.Policy)]

    @property
    def _operator_permissions(self) -> Permissions:
        machine_arn = self.state_machine.state_machine_arn
        return {("states:DescribeExecution", "states:StartExecution"): [machine_arn, f"{self._execution_arn_prefix}:*"]}


def _build_log_group_name(scope: Construct) -> str:
    """Without this prefix, each state machine adds an entry to a size-limited resource policy of the Region.

    The stack's id keeps a retained group from blocking a new stack of the same name.
    """
    stack_id = Fn.select(2, Fn.split("/", Aws.STACK_ID))
    return f"/aws/vendedlogs/states/resync-{scope.node.addr[-8:]}-{stack_id}"


def _build_definition(function_arn: str, props: Props) -> dict[str, Any]:
    def build_task(**fields: Any) -> dict[str, Any]:
        return {"Type": "Task", "Resource": function_arn, "Retry": _RETRIERS, **fields}

    segment = {
        # Distributed, so that each segment has its own execution history limit.
        "ProcessorConfig": {"Mode": "DISTRIBUTED", "ExecutionType": "STANDARD"},
        "StartAt": "Step",
        "States": {
            "Step": build_task(Next="IsDone"),
            "IsDone": {
                "Type": "Choice",
                "Choices": [
                    {"Variable": "$.done", "BooleanEquals": True, "Next": "Done"},
                    {"Variable": "$.wait_seconds", "NumericGreaterThan": 0, "Next": "Wait"},
                ],
                "Default": "Step",
            },
            "Wait": {"Type": "Wait", "SecondsPath": "$.wait_seconds", "Next": "Step"},
            # The map collects these outputs, within one payload limit, before it drops them.
            "Done": {"Type": "Pass", "Result": {}, "End": True},
        },
    }
    plan = {"segments": props.segments, "concurrency": props.concurrency, "items_per_second": props.items_per_second}
    request = {"action": "plan_resync", "execution.$": "$$.Execution.Name", "input.$": "$", **plan}
    return {
        "StartAt": "Plan",
        "States": {
            "Plan": build_task(Parameters=request, Next="Segments"),
            "Segments": {
                "Type": "Map",
                "ItemsPath": "$.tasks",
                "MaxConcurrency": props.concurrency,
                "ItemProcessor": segment,
                "ResultPath": None,
                "Next": "Finish",
            },
            "Finish": build_task(Parameters={"action": "finish_resync", "run.$": "$.run"}, End=True),
        },
    }
