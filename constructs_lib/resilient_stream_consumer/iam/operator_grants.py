"""The permissions that the `resilient-stream` command needs.

They are in dedicated policies, so that their cdk-nag acknowledgements hide none of the grantee's findings. A role can
have ten managed policies, so consumers share them.
"""

import json
from collections.abc import Mapping, Sequence
from typing import cast

from aws_cdk import Aws, Stack
from aws_cdk import aws_iam as iam
from constructs import Construct

from ..cdk_support.escape_hatch import is_in_same_stack, list_enclosing_stacks, resolve_property, run_at_synthesis
from ..cdk_support.nag_acknowledgements import acknowledge_wildcard
from ..cdk_support.references import find_references, list_final_resources
from ..cdk_support.shared_state import get_shared_state
from ..validation.errors import build_validation_error
from .actions import DECRYPT
from .permissions import allow_on_all_resources
from .policy_size import MAX_MANAGED_POLICY_SIZE, estimate_resource_size

Permissions = Mapping[tuple[str, ...], Sequence[str]]
"""Maps a tuple of actions to the resource ARNs on which they are allowed."""

_FIXED_POLICY_SIZE = 1180  # The actions and JSON syntax of all statements.
_MAX_MANAGED_POLICIES = 10
# For the tables, the replay function's variables and a resync's executions. It excludes the key's other uses.
_VIA_SERVICE_CONDITION = {
    "StringLike": {"kms:ViaService": [f"{service}.*.amazonaws.com" for service in ("dynamodb", "lambda", "states")]}
}


class OperatorPolicy:
    """One statement for each set of actions, whatever the number of consumers."""

    def __init__(self, scope: Construct, id: str, identity: iam.IIdentity) -> None:
        self.policy = iam.ManagedPolicy(scope, id)
        self.consumer_paths: list[str] = []
        self.arn_sizes: dict[tuple[str, str], int] = {}
        self._statements: dict[tuple[str, ...], iam.PolicyStatement] = {}
        identity.add_managed_policy(self.policy)
        self.grant = allow_on_all_resources(self.policy, ["cloudwatch:GetMetricData", "lambda:GetAccountSettings"])

    def has_capacity_for(self, arn_sizes: Mapping[tuple[str, str], int]) -> bool:
        return _FIXED_POLICY_SIZE + sum({**self.arn_sizes, **arn_sizes}.values()) <= MAX_MANAGED_POLICY_SIZE

    def add_permissions(self, permissions: Permissions) -> None:
        for actions, resources in permissions.items():
            if resources and actions not in self._statements:
                conditions = _VIA_SERVICE_CONDITION if actions == DECRYPT else None
                self._statements[actions] = iam.PolicyStatement(actions=list(actions), conditions=conditions)
                self.policy.add_statements(self._statements[actions])
            for resource in resources:
                self._statements[actions].add_resources(resource)
                if resource.endswith("*"):
                    acknowledge_wildcard(self.policy, resource, "AWS names executions and alarms, and this only reads.")


def get_operator_policy(consumer: Construct, grantee: iam.IGrantable, max_permissions: Permissions) -> OperatorPolicy:
    """Return the policy of `grantee` that covers `consumer`, or else one with capacity for `max_permissions`."""
    identity = cast(iam.IIdentity, getattr(grantee, "grant_principal", None))
    if not hasattr(identity, "add_managed_policy"):
        raise build_validation_error(
            consumer, f"grant_operate received {type(grantee).__name__}, but needs a role, user or group."
        )
    policies: list[OperatorPolicy] = get_shared_state(identity, "operator policies")
    for policy in policies:
        if consumer.node.path in policy.consumer_paths:
            return policy
    arn_sizes = {
        (actions[0], resource): estimate_resource_size(consumer, actions[0], resource)
        for actions, resources in max_permissions.items()
        for resource in resources
    }
    if max_permissions.get(DECRYPT):
        arn_sizes[DECRYPT[0], "Condition"] = len(json.dumps({"Condition": _VIA_SERVICE_CONDITION}))
    if not policies or not policies[-1].has_capacity_for(arn_sizes):
        if len(policies) == _MAX_MANAGED_POLICIES:
            raise build_validation_error(
                consumer,
                f"{identity.node.path} operates {sum(len(policy.consumer_paths) for policy in policies)} consumers, "
                f"which fills its quota of {_MAX_MANAGED_POLICIES} managed policies. Grant the others to another role.",
            )
        if not policies:
            run_at_synthesis(consumer, lambda: _validate_policy_count(consumer, identity))
        # As with CDK's own grants, the grantee's stack references the consumer's, not the reverse.
        scope = consumer if is_in_same_stack(identity, consumer) else Stack.of(identity)
        policies.append(OperatorPolicy(scope, f"Operate{consumer.node.addr[-8:]}By{identity.node.addr[-8:]}", identity))
    policies[-1].consumer_paths.append(consumer.node.path)
    policies[-1].arn_sizes |= arn_sizes
    return policies[-1]


def _validate_policy_count(consumer: Construct, identity: iam.IIdentity) -> None:
    """The app's own managed policies count too. Those that an imported identity already has are unknown."""
    resource = identity.node.default_child
    if not isinstance(resource, iam.CfnRole | iam.CfnUser | iam.CfnGroup):
        return
    policy_count = len(resolve_property(resource, "managedPolicyArns") or ())
    for policy in list_final_resources(consumer, iam.CfnManagedPolicy):
        references = find_references(policy, [policy.roles, policy.users, policy.groups])
        policy_count += any(reference.target.node.path == resource.node.path for reference in references)
    if policy_count > _MAX_MANAGED_POLICIES:
        raise build_validation_error(
            consumer,
            f"with grant_operate, {identity.node.path} would have {policy_count} managed policies, but IAM allows it "
            f"{_MAX_MANAGED_POLICIES}. Grant some of its consumers to another role.",
        )


def list_stack_ids(consumer: Construct) -> list[str]:
    """Return the same tokens for all consumers of a stack, so that a policy lists each stack once."""
    for stack in (stacks := list_enclosing_stacks(consumer)):
        if not get_shared_state(stack, "id"):
            get_shared_state(stack, "id").append(stack.stack_id)
    return [get_shared_state(stack, "id")[0] for stack in stacks]


def build_resync_placeholder(consumer: Construct) -> Permissions:
    """Reserve policy capacity for the state machine and its executions, which `add_resync` can add later."""
    return {("states:StartExecution",): [f"{Aws.STACK_ID}{consumer.node.addr}{number}" for number in range(2)]}
