"""Creates functions, tables and log groups with the consumer's encryption, retention, tracing and VPC props."""

from typing import Any

from aws_cdk import RemovalPolicy, Stack
from aws_cdk import aws_dynamodb as dynamodb
from aws_cdk import aws_iam as iam
from aws_cdk import aws_lambda as lambda_
from aws_cdk import aws_logs as logs
from constructs import Construct

from .. import defaults
from ..cdk_support.escape_hatch import format_arn, get_cfn_resource
from ..cdk_support.nag_acknowledgements import acknowledge_rules
from ..iam.actions import ENCRYPT_LOGS, TRACE, VPC_ACCESS, WRITE_ENCRYPTED_LOGS
from ..iam.permissions import allow_actions, allow_on_all_resources, allow_service_key_use, attach_policy
from ..packaging.runtime_asset import build_runtime_code
from ..validation.errors import build_validation_error
from ..validation.props import Props
from ..validation.values import reject_props, to_known_seconds

MAX_TIMEOUT_SECONDS = 900


def validate_shared_props(scope: Construct, props: Props) -> None:
    if not props.vpc:
        reject_props(scope, props, "vpc_subnets", "security_groups", reason="without vpc. Pass vpc too.")
    if props.removal_policy is RemovalPolicy.SNAPSHOT:
        raise build_validation_error(scope, "removal_policy is SNAPSHOT, which tables and buckets lack. Omit it.")


def create_table(scope: Construct, id: str, props: Props, **options: Any) -> dynamodb.Table:
    return dynamodb.Table(
        scope,
        id,
        billing_mode=dynamodb.BillingMode.PAY_PER_REQUEST,
        point_in_time_recovery_specification=dynamodb.PointInTimeRecoverySpecification(
            point_in_time_recovery_enabled=True
        ),
        encryption_key=props.encryption_key,
        removal_policy=props.removal_policy,
        **options,
    )


def create_log_group(scope: Construct, props: Props, name: str | None = None) -> logs.LogGroup:
    if props.encryption_key:
        conditions = {"ArnLike": {"kms:EncryptionContext:aws:logs:arn": format_arn(scope, "logs", "log-group", "*")}}
        allow_service_key_use(scope, props.encryption_key, _format_logs_service(scope), ENCRYPT_LOGS, conditions)
    return logs.LogGroup(
        scope,
        "Logs",
        log_group_name=name,
        retention=props.log_retention,
        encryption_key=props.encryption_key,
        removal_policy=props.removal_policy,
    )


def create_function(
    scope: Construct,
    props: Props,
    policy: iam.Policy,
    *,
    role: iam.IRole | None = None,
    runtime: lambda_.Runtime | None = None,
    architecture: lambda_.Architecture | None = None,
    **options: Any,
) -> lambda_.Function:
    """Create a function whose permissions are in `policy`, because AWS managed policies have wildcard resources."""
    role = role or iam.Role(scope, "Role", assumed_by=iam.ServicePrincipal("lambda.amazonaws.com"))
    attach_policy(policy, role)
    log_group = create_log_group(scope, props)
    allow_actions(policy, ["logs:CreateLogStream", "logs:PutLogEvents"], log_group.log_group_arn)
    if props.encryption_key:
        via_logs = {"StringEquals": {"kms:ViaService": _format_logs_service(scope)}}
        allow_actions(policy, WRITE_ENCRYPTED_LOGS, props.encryption_key.key_arn, conditions=via_logs)
    function = lambda_.Function(
        scope,
        "Function",
        role=role,
        runtime=runtime or defaults.RUNTIME,
        architecture=architecture or defaults.ARCHITECTURE,
        log_group=log_group,
        environment_encryption=props.encryption_key,
        vpc=props.vpc,
        vpc_subnets=props.vpc_subnets,
        security_groups=props.security_groups and list(props.security_groups),
        **options,
    )
    resource = get_cfn_resource(function)
    resource.node.add_dependency(policy)
    rule_ids = ["Serverless-LambdaDLQ"]
    if not runtime:
        rule_ids += ["AwsSolutions-L1", "Serverless-LambdaLatestVersion"]
    if (to_known_seconds(options["timeout"]) or 0) > MAX_TIMEOUT_SECONDS:
        rule_ids.append("CloudFormation-Validate::E3717")
    if props.tracing:
        # The CDK's `tracing` prop would add a wildcard to the role's default policy, which belongs to the user.
        resource.tracing_config = lambda_.CfnFunction.TracingConfigProperty(mode="Active")  # type: ignore[attr-defined]
        allow_on_all_resources(policy, TRACE)
    else:
        rule_ids.append("Serverless-LambdaTracing")
    if props.vpc:
        allow_on_all_resources(policy, VPC_ACCESS)
    acknowledge_rules(resource, *rule_ids)
    return function


def create_runtime_function(scope: Construct, props: Props, policy: iam.Policy, **options: Any) -> lambda_.Function:
    """Create the relay or the replay function."""
    if not props.replay_in_vpc:
        props = props.with_values(vpc=None, vpc_subnets=None, security_groups=None)
    return create_function(scope, props, policy, code=build_runtime_code(scope), **options)


def _format_logs_service(scope: Construct) -> str:
    stack = Stack.of(scope)
    return f"logs.{stack.region}.{stack.url_suffix}"
