"""The roles that OpenSearch and ElastiCache need before they can join a VPC."""

from __future__ import annotations

from aws_cdk import Aws, Duration
from aws_cdk import aws_iam as iam
from aws_cdk import aws_lambda as lambda_
from aws_cdk import custom_resources as cr
from constructs import Construct

from cdk.function import ARCHITECTURE, RUNTIME, create_log_group
from cdk.nag import acknowledge_rules

_ROLE_NAMES_BY_SERVICE = {
    "opensearchservice.amazonaws.com": "AWSServiceRoleForAmazonOpenSearchService",
    "es.amazonaws.com": "AWSServiceRoleForAmazonElasticsearchService",  # Required by CDK's documentation.
    "elasticache.amazonaws.com": "AWSServiceRoleForElastiCache",
}
_WAIT_SECONDS = 60


class ServiceLinkedRoles(Construct):
    """Creates the roles if they are missing. AWS::IAM::ServiceLinkedRole fails if its role already exists."""

    def __init__(self, scope: Construct, id: str) -> None:
        super().__init__(scope, id)
        self._log_group = create_log_group(self, "Logs")
        wait_function = self._create_wait_function()
        self._provider_role = self._create_provider_role(wait_function)
        create_role_calls = [
            self._call_on_create(
                name,
                service="IAM",
                action="CreateServiceLinkedRole",
                parameters={"AWSServiceName": service},
                ignored_error="InvalidInput",  # The role already exists.
            )
            for service, name in _ROLE_NAMES_BY_SERVICE.items()
        ]
        # Not a Trigger: a stack's triggers share one role, which depends on functions that depend on this construct.
        wait_call = self._call_on_create(
            "Waiting", service="Lambda", action="Invoke", parameters={"FunctionName": wait_function.function_name}
        )
        wait_call.node.add_dependency(*create_role_calls)

    def _create_wait_function(self) -> lambda_.Function:
        """IAM is eventually consistent, and no API reports when a new role is visible to another service."""
        role = iam.Role(self, "WaitRole", assumed_by=iam.ServicePrincipal("lambda.amazonaws.com"))
        self._log_group.grant_write(role)
        wait_function = lambda_.Function(
            self,
            "Wait",
            runtime=RUNTIME,
            architecture=ARCHITECTURE,
            code=lambda_.Code.from_inline(f"import time\ndef handler(event, context): time.sleep({_WAIT_SECONDS})"),
            handler="index.handler",
            timeout=Duration.seconds(_WAIT_SECONDS + 30),
            role=role,
            log_group=self._log_group,
        )
        acknowledge_rules(wait_function, L1="It only sleeps.")
        return wait_function

    def _create_provider_role(self, wait_function: lambda_.Function) -> iam.Role:
        """Create the role with all permissions inline, so that they exist from its creation.

        By default each call attaches a policy just before it runs. IAM may not have propagated that policy yet, and
        CDK's provider does not retry a denied call.
        """
        role_arns = [
            f"arn:{Aws.PARTITION}:iam::{Aws.ACCOUNT_ID}:role/aws-service-role/{service}/{name}"
            for service, name in _ROLE_NAMES_BY_SERVICE.items()
        ]
        statements = [
            iam.PolicyStatement(actions=["iam:CreateServiceLinkedRole"], resources=role_arns),
            iam.PolicyStatement(actions=["lambda:InvokeFunction"], resources=[wait_function.function_arn]),
            iam.PolicyStatement(
                actions=["logs:CreateLogStream", "logs:PutLogEvents"], resources=[self._log_group.log_group_arn]
            ),
        ]
        return iam.Role(
            self,
            "ProviderRole",
            assumed_by=iam.ServicePrincipal("lambda.amazonaws.com"),
            inline_policies={"Calls": iam.PolicyDocument(statements=statements)},
        )

    def _call_on_create(
        self, id: str, *, service: str, action: str, parameters: dict[str, str], ignored_error: str | None = None
    ) -> cr.AwsCustomResource:
        return cr.AwsCustomResource(
            self,
            id,
            on_create=cr.AwsSdkCall(
                service=service,
                action=action,
                parameters=parameters,
                physical_resource_id=cr.PhysicalResourceId.of(id),
                ignore_error_codes_matching=ignored_error,
            ),
            role=self._provider_role,
            install_latest_aws_sdk=False,
            log_group=self._log_group,
        )
