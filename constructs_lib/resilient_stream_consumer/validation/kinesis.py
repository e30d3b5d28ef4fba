"""Rejects a Kinesis data stream as the source, which the other checks would report as a malformed table."""

import json

from aws_cdk import CfnResource, Stack, Token
from constructs import Construct

from ..cdk_support.references import find_references
from .errors import build_validation_error


def reject_kinesis_source(scope: Construct, table: object) -> None:
    """`table` is the unchecked prop: a table, a Kinesis stream or stream consumer, or an ARN."""
    attributes = ("table_stream_arn", "table_arn", "stream_consumer_arn", "stream_arn")
    for arn in (table, *(getattr(table, name, None) for name in attributes)):
        if isinstance(arn, str) and (source := _find_kinesis_source(scope, arn)):
            raise build_validation_error(
                scope,
                f"table refers to the Kinesis data stream {source}, but only DynamoDB Streams is supported. Pass the "
                "DynamoDB table, whose own stream can be enabled beside a Kinesis one. For a Kinesis mapping, "
                "`resilient-stream audit` and StreamResilienceChecks check the failure settings.",
            )


def _find_kinesis_source(scope: Construct, arn: str) -> str | None:
    """Return the construct path or the ARN of the stream, or None if `arn` is not known to be that of one."""
    if not Token.is_unresolved(arn):
        return arn if ":kinesis:" in arn else None
    for reference in find_references(scope, arn):
        target = reference.target
        if isinstance(target, CfnResource) and target.cfn_resource_type.startswith("AWS::Kinesis::"):
            return target.node.path.removesuffix("/Resource")
    text = json.dumps(Stack.of(scope).resolve(arn))
    return text if ":kinesis:" in text else None
