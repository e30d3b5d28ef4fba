"""Acknowledgements of cdk-nag's AwsSolutions findings."""

from __future__ import annotations

from typing import Any

from aws_cdk import Acknowledgment, Stack, Validations
from constructs import IConstruct


def acknowledge_rules(construct: IConstruct, **reasons: str) -> None:
    """Acknowledge findings on `construct`. `reasons` maps each rule id, without its pack prefix, to a justification."""
    for rule, reason in reasons.items():
        Validations.of(construct).acknowledge(Acknowledgment(id=f"AwsSolutions-{rule}", reason=reason))


def acknowledge_managed_policy(construct: IConstruct, name: str, reason: str) -> None:
    acknowledge_rules(construct, **{f"IAM4[Policy::arn:<AWS::Partition>:iam::aws:policy/{name}]": reason})


def acknowledge_wildcard(construct: IConstruct, resource: str, reason: str) -> None:
    formatted_resource = _format_resource(Stack.of(construct).resolve(resource))
    acknowledge_rules(construct, **{f"IAM5[Resource::{formatted_resource}]": reason})


def _format_resource(value: Any) -> str:
    """Format the resolved CloudFormation expression `value` as cdk-nag does in a finding's id."""
    match value:
        case {"Fn::Join": [separator, parts]}:
            return str(separator.join(map(_format_resource, parts)))
        case {"Fn::GetAtt": [resource, attribute]}:
            return f"<{resource}.{attribute}>"
    return str(value)
