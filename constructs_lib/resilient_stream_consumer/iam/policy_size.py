"""Estimates policy sizes in characters, for IAM's quotas. Resource names are generated only at deploy time."""

import json
from typing import Any, cast

from aws_cdk import CfnResource, Stack, Token
from aws_cdk import aws_iam as iam
from constructs import Construct, IConstruct

from ..cdk_support.escape_hatch import list_enclosing_stacks
from ..cdk_support.shared_state import get_shared_state
from ..validation.errors import build_validation_error

_MAX_INLINE_POLICIES_SIZE = 10_240
MAX_MANAGED_POLICY_SIZE = 6_144

# By service: the maximum length of an ARN's prefix, and the length to which CloudFormation truncates the name.
_ARN_LENGTHS = {
    "cloudformation": (95, 128),
    "cloudwatch": (55, 0),
    "dynamodb": (55, 255),
    "kms": (45, 36),
    "lambda": (55, 64),
    "lambda:GetEventSourceMapping": (65, 36),
    "s3": (15, 63),
    "sqs": (40, 80),
    "states": (60, 80),
}
_DEFAULT_ARN_LENGTHS = (60, 255)
_RANDOM_SUFFIX_LENGTH = 15
_LOGICAL_ID_SUFFIX_LENGTH = 15


def estimate_resource_size(consumer: IConstruct, action: str, resource: str) -> int:
    """Return the size of `resource` in a policy, including its quotes and comma."""
    if not Token.is_unresolved(resource):
        return len(resource) + 3
    return estimate_arn_length(consumer, action) + 3


def validate_inline_policy_size(consumer: Construct, role: iam.IRole, policy: iam.Policy) -> None:
    sizes = get_shared_state(role, "policy sizes")
    sizes.append(_estimate_policy_size(consumer, policy))
    if sum(sizes) > _MAX_INLINE_POLICIES_SIZE:
        raise build_validation_error(
            consumer,
            f"with relay=False, {role.node.path} must read each table's stream, and its inline policies would exceed "
            f"the {_MAX_INLINE_POLICIES_SIZE:,} characters that IAM allows. Omit relay: the role then needs none.",
        )


def _estimate_policy_size(consumer: IConstruct, policy: iam.Policy) -> int:
    document = Stack.of(consumer).resolve(policy.document)
    for statement in document["Statement"]:
        placeholder = "x" * estimate_arn_length(consumer, _to_list(statement["Action"])[0])
        statement["Resource"] = [
            arn if isinstance(arn, str) else placeholder for arn in _to_list(statement["Resource"])
        ]
    return len(json.dumps(document, separators=(",", ":")))


def estimate_arn_length(consumer: IConstruct, action: str) -> int:
    """A generated name joins the stack name, the logical id and a random suffix. So does a nested stack's name."""
    *nested_stacks, top_stack = list_enclosing_stacks(consumer)
    name_length = len(top_stack.stack_name)
    for stack in nested_stacks:
        resource = cast(CfnResource, stack.nested_stack_resource)
        name_length += len(resource.stack.resolve(resource.logical_id)) + _RANDOM_SUFFIX_LENGTH
    service = action.partition(":")[0]
    if service != "cloudformation":
        relative_path = consumer.node.path.removeprefix(Stack.of(consumer).node.path)
        name_length += len(relative_path) + _LOGICAL_ID_SUFFIX_LENGTH + _RANDOM_SUFFIX_LENGTH
    prefix_length, max_name_length = _ARN_LENGTHS.get(action) or _ARN_LENGTHS.get(service, _DEFAULT_ARN_LENGTHS)
    return prefix_length + min(name_length, max_name_length)


def _to_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
