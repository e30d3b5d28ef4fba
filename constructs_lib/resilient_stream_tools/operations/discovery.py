"""Find the consumers of a stack."""

from __future__ import annotations

import json
from collections.abc import Iterator

import boto3
from botocore.exceptions import ClientError

from resilient_stream_runtime.aws.clients import get_error_code
from resilient_stream_runtime.settings import DISCOVERY_KEY, matches_consumer_name

from .account import Account
from .consumer import Consumer
from .errors import BadRequest


def find_consumers(
    stack: str, name: str | None = None, *, session: boto3.Session | None = None, endpoint_url: str | None = None
) -> list[Consumer]:
    """Return the consumers of `stack` and its nested stacks.

    `name` is a construct id, a construct path suffix, or the logical id of a nested stack.
    """
    account = Account(session, endpoint_url)
    try:
        locations = dict(sorted(_iter_consumers(account, stack), key=lambda entry: entry[0].name))
    except ClientError as error:
        if get_error_code(error) != "ValidationError":
            raise
        region = account.cloudformation.meta.region_name
        raise BadRequest(f"There is no stack {stack!r} in {region}. Check --stack, --region and --profile.") from None
    consumers = list(locations)
    if not consumers:
        raise BadRequest(
            f"The stack {stack!r} has no ResilientStreamConsumer. Pass the stack that defines it, "
            "and deploy that stack with this release."
        )
    matches = [consumer for consumer in consumers if name is None or matches_consumer_name(consumer.name, name)]
    matches = matches or [consumer for consumer, nested_stack_ids in locations.items() if name in nested_stack_ids]
    if not matches:
        raise BadRequest(f"The stack {stack!r} has no consumer {name!r}. It has: {_join_names(consumers)}.")
    return matches


def find_consumer(
    stack: str, name: str | None = None, *, session: boto3.Session | None = None, endpoint_url: str | None = None
) -> Consumer:
    """Return the only result of `find_consumers`. Raises `BadRequest` if there are several."""
    consumers = find_consumers(stack, name, session=session, endpoint_url=endpoint_url)
    if len(consumers) > 1:
        raise BadRequest(
            f"The stack {stack!r} has several consumers. Set --consumer to one of: {_join_names(consumers)}."
        )
    return consumers[0]


def _join_names(consumers: list[Consumer]) -> str:
    return ", ".join(consumer.name for consumer in consumers)


def _parse_consumer_name(description: str) -> str | None:
    """A generated template does not know its stack's name, so there the name starts with the slash after that."""
    try:
        return str(json.loads(description)[DISCOVERY_KEY])
    except (ValueError, LookupError, TypeError):  # Another output.
        return None


def _iter_consumers(
    account: Account, stack: str, nested_stack_ids: tuple[str, ...] = ()
) -> Iterator[tuple[Consumer, tuple[str, ...]]]:
    """Yield each consumer with the logical ids of the nested stacks that contain it."""
    cloudformation = account.cloudformation
    (description,) = cloudformation.describe_stacks(StackName=stack)["Stacks"]
    pages = cloudformation.get_paginator("list_stack_resources").paginate(StackName=stack)
    resources = [resource for resource in pages.search("StackResourceSummaries") if resource.get("PhysicalResourceId")]
    physical_ids = {resource["LogicalResourceId"]: resource["PhysicalResourceId"] for resource in resources}
    for output in description.get("Outputs", []):
        if name := _parse_consumer_name(output.get("Description", "")):
            full_name = description["StackName"] + name if name.startswith("/") else name
            yield Consumer(account, full_name, output["OutputValue"], physical_ids), nested_stack_ids
    for resource in resources:
        if resource["ResourceType"] == "AWS::CloudFormation::Stack":
            path = (*nested_stack_ids, resource["LogicalResourceId"])
            try:
                yield from _iter_consumers(account, resource["PhysicalResourceId"], path)
            except ClientError as error:
                # `grant_operate` covers only the stacks above its consumer.
                if get_error_code(error) != "AccessDenied":
                    raise
