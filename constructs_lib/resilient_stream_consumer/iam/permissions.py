"""Writes least-privilege statements into policies that the construct owns."""

from collections.abc import Mapping, Sequence
from typing import Any

from aws_cdk import Aws, Stack
from aws_cdk import aws_iam as iam
from aws_cdk import aws_kms as kms
from constructs import Construct

from ..cdk_support.escape_hatch import run_at_synthesis
from ..cdk_support.nag_acknowledgements import acknowledge_wildcard
from ..validation.errors import add_warning
from .actions import ENCRYPT_AND_DECRYPT

_OwnPolicy = iam.Policy | iam.ManagedPolicy

NO_RESOURCE_LEVEL_REASON = "These actions support no resource-level permissions."


def allow_actions(
    policy: _OwnPolicy,
    actions: Sequence[str],
    *resources: str,
    conditions: Mapping[str, Any] | None = None,
    wildcard_reason: str | None = None,
) -> iam.Grant:
    if wildcard_reason:
        for resource in resources:
            acknowledge_wildcard(policy, resource, wildcard_reason)
    return iam.Grant.add_to_principal(
        grantee=policy, actions=list(actions), resource_arns=list(resources), conditions=conditions
    )


def is_precreated(role: iam.IRole) -> bool:
    """Return whether `Role.customize_roles` omits `role` from the template."""
    is_customized = role.node.try_get_context("@aws-cdk/iam:customizeRoles") is not None
    return is_customized and role.node.default_child is None


def attach_policy(policy: iam.Policy, role: iam.IRole) -> None:
    """Under `Role.customize_roles`, attaching copies the statements into the report, so it is deferred."""
    if is_precreated(role):
        # The policy of the user's function has two call sites.
        if not policy.node.try_find_child("Attached"):
            run_at_synthesis(Construct(policy, "Attached"), lambda: role.attach_inline_policy(policy))
    else:
        role.attach_inline_policy(policy)


def allow_on_all_resources(policy: _OwnPolicy, actions: Sequence[str]) -> iam.Grant:
    return allow_actions(policy, actions, "*", wildcard_reason=NO_RESOURCE_LEVEL_REASON)


def allow_key_use(policy: _OwnPolicy, actions: Sequence[str], key: kms.IKey | None) -> None:
    if key:
        allow_actions(policy, actions, key.key_arn)


def allow_service_key_use(
    scope: Construct,
    key: kms.IKey | None,
    service: str,
    actions: Sequence[str] = ENCRYPT_AND_DECRYPT,
    conditions: Mapping[str, Any] | None = None,
) -> None:
    """Allow `service` to use `key` for this account. Naming a resource of the consumer would create a cycle."""
    if not key:
        return
    statement = iam.PolicyStatement(
        principals=[iam.ServicePrincipal(service)],
        actions=list(actions),
        resources=["*"],
        conditions=conditions or {"StringEqualsIfExists": {"aws:SourceAccount": Stack.of(scope).account}},
    )
    if not key.add_to_resource_policy(statement).statement_added:
        add_warning(
            scope,
            f"importedKey.{service.split('.')[0]}",
            f"The encryption key is imported, so its policy cannot be changed here. Make sure that it allows the "
            f"service {_format_service_name(service)} to call {', '.join(actions)}.",
        )


def _format_service_name(service: str) -> str:
    return service.replace(Aws.REGION, "<region>").replace(Aws.URL_SUFFIX, "amazonaws.com")
