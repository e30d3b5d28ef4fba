"""A Lambda function of the app, with its own role and access to both sinks."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import cast

from aws_cdk import ArnFormat, Duration, IgnoreMode, RemovalPolicy, Stack
from aws_cdk import aws_dynamodb as dynamodb
from aws_cdk import aws_iam as iam
from aws_cdk import aws_lambda as lambda_
from aws_cdk import aws_logs as logs
from constructs import Construct

from cdk.nag import acknowledge_managed_policy, acknowledge_rules, acknowledge_wildcard
from cdk.sinks import Sinks

SOURCE_DIRECTORY = Path(__file__).parents[1] / "lambda"
RUNTIME = lambda_.Runtime.PYTHON_3_14
ARCHITECTURE = lambda_.Architecture.ARM_64

_ASSET_EXCLUDES = ["/*", "!/search_sync", "__pycache__"]

OWN_INDEX_PATTERN = "search-sync-*"

# The (HTTP method, path) pairs granted to each function. Only the app's own and adopted indexes can be modified.
_PREPARE_REQUESTS = (
    ("Get", "{name}/_alias"),
    ("Get", f"{OWN_INDEX_PATTERN}/_alias"),
    ("Put", OWN_INDEX_PATTERN),
    ("Put", "{adopted}/_alias/*"),
)
SEARCH_REQUESTS = {
    "sync": (*_PREPARE_REQUESTS, ("Post", f"{OWN_INDEX_PATTERN}/_bulk")),
    "api": (("Post", f"{OWN_INDEX_PATTERN}/_search"),),
    "deploy": _PREPARE_REQUESTS,
    "sweep": (
        *_PREPARE_REQUESTS,
        ("Get", OWN_INDEX_PATTERN),
        ("Post", OWN_INDEX_PATTERN),
        ("Delete", OWN_INDEX_PATTERN),
        ("Delete", "{adopted}"),
    ),
}


class SinkFunction(lambda_.Function):
    """Runs `search_sync.<module>.handler`."""

    def __init__(
        self,
        scope: Construct,
        id: str,
        *,
        module: str,
        table: dynamodb.ITable,
        sinks: Sinks,
        layers: Sequence[lambda_.ILayerVersion],
        timeout: Duration,
    ) -> None:
        role = iam.Role(scope, f"{id}Role", assumed_by=iam.ServicePrincipal("lambda.amazonaws.com"))
        log_group = create_log_group(scope, f"{id}Logs")
        super().__init__(
            scope,
            id,
            runtime=RUNTIME,
            architecture=ARCHITECTURE,
            code=lambda_.Code.from_asset(str(SOURCE_DIRECTORY), exclude=_ASSET_EXCLUDES, ignore_mode=IgnoreMode.GIT),
            handler=f"search_sync.{module}.handler",
            layers=layers,
            environment={"TABLE_NAME": table.table_name, "TABLE_ARN": table.table_arn, **sinks.environment},
            timeout=timeout,
            memory_size=1024,
            role=role,
            log_group=log_group,
        )
        log_group.grant_write(role)
        acknowledge_rules(self, L1="The libraries are bundled and tested for this Python version.")
        if sinks.subnet_ids:
            self._attach_to_vpc(role, sinks)
        if sinks.search_arn:
            self._grant_search_requests(role, sinks, SEARCH_REQUESTS[module])
        if sinks.cache_arn:
            self._grant_cache_connect(role, sinks)

    def _attach_to_vpc(self, role: iam.Role, sinks: Sinks) -> None:
        # Set by id, so that an existing VPC needs no context lookup at synthesis.
        cast(lambda_.CfnFunction, self.node.default_child).vpc_config = lambda_.CfnFunction.VpcConfigProperty(
            subnet_ids=sinks.subnet_ids, security_group_ids=sinks.security_group_ids
        )
        policy = "service-role/AWSLambdaVPCAccessExecutionRole"
        role.add_managed_policy(iam.ManagedPolicy.from_aws_managed_policy_name(policy))
        acknowledge_managed_policy(role, policy, "Lambda needs it to manage the function's network interfaces.")

    def _grant_search_requests(self, role: iam.Role, sinks: Sinks, requests: Sequence[tuple[str, str]]) -> None:
        for method, path in requests:
            for adopted in sinks.adoptable_indexes if "{adopted}" in path else [""]:
                resource = f"{sinks.search_arn}/{path.format(name=sinks.index_name, adopted=adopted)}"
                role.add_to_policy(iam.PolicyStatement(actions=[f"es:ESHttp{method}"], resources=[resource]))
                if "*" in resource:
                    acknowledge_wildcard(role, resource, "The functions work out the names of the app's own indexes.")

    def _grant_cache_connect(self, role: iam.Role, sinks: Sinks) -> None:
        user_arn = Stack.of(self).format_arn(
            service="elasticache",
            resource="user",
            resource_name=sinks.cache_user,
            arn_format=ArnFormat.COLON_RESOURCE_NAME,
        )
        role.add_to_policy(iam.PolicyStatement(actions=["elasticache:Connect"], resources=[sinks.cache_arn, user_arn]))


def create_log_group(scope: Construct, id: str) -> logs.LogGroup:
    return logs.LogGroup(scope, id, retention=logs.RetentionDays.ONE_MONTH, removal_policy=RemovalPolicy.DESTROY)
