"""Acknowledges cdk-nag's findings on the construct's resources, without depending on cdk-nag."""

import json
from collections.abc import Callable
from typing import Any

import jsii
from aws_cdk import Acknowledgment, Stack, Validations
from constructs import IConstruct, IValidation

_SYNCHRONOUS = (
    "A function's own dead-letter queue serves asynchronous calls only. The stream's mapping has a destination."
)
_NO_REDRIVE = "This is the dead-letter queue. A message that cannot be stored stays in it and raises an alarm."
_TRACING = "Tracing is billed, so it is opt-in: pass tracing=True."
_RUNTIME = "The library chooses the newest Python runtime that it is tested on."

REASONS = {
    "AwsSolutions-IAM5": "The rule cannot read a policy with no statements, which is not deployed.",
    "AwsSolutions-L1": _RUNTIME,
    "AwsSolutions-S1": "Access logs need a bucket of the user's choice: pass access_logs_bucket.",
    "AwsSolutions-SF2": _TRACING,
    "AwsSolutions-SQS3": _NO_REDRIVE,
    "CloudFormation-Validate::E3717": "Lambda allows 1,800 seconds, and this function must outlast the one it invokes.",
    "Serverless-EventBusDLQ": "A schedule's event holds no data, and the next one does the same work.",
    "Serverless-LambdaAsyncFailureDestination": "A scheduled run holds no data, and failures raise an alarm.",
    "Serverless-LambdaDLQ": _SYNCHRONOUS,
    "Serverless-LambdaEventSourceMappingDestination": "Lambda supports no destination on a queue's mapping.",
    "Serverless-LambdaLatestVersion": _RUNTIME,
    "Serverless-LambdaTracing": _TRACING,
    "Serverless-SNSRedrivePolicy": "The subscriber is the dead-letter queue.",
    "Serverless-SQSRedrivePolicy": _NO_REDRIVE,
    "Serverless-StepFunctionStateMachineXray": _TRACING,
}


def acknowledge_rules(construct: IConstruct, *rule_ids: str) -> None:
    """An acknowledgement covers every descendant, so `construct` must be one that users add nothing to."""
    Validations.of(construct).acknowledge(*(Acknowledgment(id=rule, reason=REASONS[rule]) for rule in rule_ids))


def acknowledge_wildcard(policy: IConstruct, resource: str, reason: str) -> None:
    """Acknowledge the IAM5 finding for the wildcard ARN `resource` in `policy`."""
    acknowledged: set[str] = set()

    def acknowledge_finding() -> None:
        finding = f"AwsSolutions-IAM5[Resource::{_format_like_nag(Stack.of(policy).resolve(resource))}]"
        if finding not in acknowledged:
            acknowledged.add(finding)
            Validations.of(policy).acknowledge(Acknowledgment(id=finding, reason=reason))

    acknowledge_finding()
    if resource != "*":
        # The finding quotes logical ids and references to other stacks, which are final only at synthesis.
        policy.node.add_validation(_ValidationHook(acknowledge_finding))


@jsii.implements(IValidation)
class _ValidationHook:
    def __init__(self, action: Callable[[], None]) -> None:
        self._action = action

    def validate(self) -> list[str]:
        self._action()
        return []


def _format_like_nag(value: Any) -> str:
    match value:
        case str():
            return value.replace("${", "<").replace("}", ">")
        case {"Fn::Join": [separator, parts]}:
            return str(separator).join(map(_format_like_nag, parts))
        case {"Fn::Sub": inner} | {"Fn::ImportValue": inner}:
            return _format_like_nag(inner)
        case {"Fn::GetAtt": [resource, attribute]}:
            return f"<{_format_like_nag(resource)}.{_format_like_nag(attribute)}>"
        case {"Ref": name}:
            return f"<{_format_like_nag(name)}>"
    return json.dumps(value, separators=(",", ":"), ensure_ascii=False)
