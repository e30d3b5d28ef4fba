"""Warns when the relay and replay are in subnets from which they cannot reach AWS."""

import json
from typing import Any

from aws_cdk import aws_ec2 as ec2
from constructs import Construct

from ..cdk_support.escape_hatch import run_at_synthesis
from ..cdk_support.references import list_final_resources
from .errors import add_warning
from .props import Props

# By the service of an optional endpoint: what happens without it.
_SLOWDOWNS = {
    "sqs": "replay starts within a minute instead of seconds, and the relay loses about 2 seconds a minute while it "
    "parks records",
    "dynamodb-streams": "replay cannot count the stream's shards, and catches up at the concurrency of one; and "
    "`redeliver` fails",
}


def check_vpc_endpoints(scope: Construct, props: Props, *, has_bucket: bool) -> None:
    """A missing endpoint is only a warning, because endpoints or a transit gateway can exist outside the app."""
    vpc = props.vpc
    if vpc is None or not props.replay_in_vpc:
        return
    selection: ec2.SubnetSelection | dict[str, Any] = props.vpc_subnets or {}
    subnet_ids = vpc.select_subnets(**(selection if isinstance(selection, dict) else selection._values)).subnet_ids
    if not set(subnet_ids) & {subnet.subnet_id for subnet in vpc.isolated_subnets}:
        return
    required = ["dynamodb", "lambda", "s3" if has_bucket else "dynamodb-streams"]
    optional = (["sqs"] if props.relay else []) + (["dynamodb-streams"] if has_bucket else [])
    run_at_synthesis(scope, lambda: _warn_of_missing_endpoints(scope, vpc, required, optional))


def _warn_of_missing_endpoints(scope: Construct, vpc: ec2.IVpc, required: list[str], optional: list[str]) -> None:
    """The warnings have separate ids, so that acknowledging a slower recovery does not hide a required endpoint."""
    endpoints = [item for item in list_final_resources(scope, ec2.CfnVPCEndpoint) if item.vpc_id == vpc.vpc_id]
    service_names = json.dumps([endpoint.stack.resolve(endpoint.service_name) for endpoint in endpoints])

    def list_missing(services: list[str]) -> list[str]:
        return [service for service in services if f'.{service}"' not in service_names]

    if missing := list_missing(required):
        add_warning(
            scope,
            "isolatedSubnets",
            f"The relay and the replay function are in isolated subnets, and deliver nothing without VPC endpoints "
            f"for {', '.join(missing)}. Add those, or pass replay_in_vpc=False.",
        )
    if missing := list_missing(optional):
        slowdowns = " ".join(f"Without {service}, {_SLOWDOWNS[service]}." for service in missing)
        add_warning(
            scope,
            "slowRecoveryInIsolatedSubnets",
            f"In isolated subnets, recovery is slower without VPC endpoints for {', '.join(missing)}. {slowdowns} "
            "No record is lost. Add those, pass replay_in_vpc=False, or acknowledge this warning.",
        )
