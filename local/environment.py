"""The environment variables that restrict the AWS SDKs and the CDK CLI to a local endpoint."""

from __future__ import annotations

import functools
import os
import socket
from collections.abc import Mapping

LOOPBACK = "127.0.0.1"
ACCOUNT = "000000000000"
REGION = "us-east-1"
ROOT_CREDENTIALS = {"AWS_ACCESS_KEY_ID": "test", "AWS_SECRET_ACCESS_KEY": "test"}


def build_local_variables(endpoint: str, credentials: Mapping[str, str] = ROOT_CREDENTIALS) -> dict[str, str]:
    """Return the variables that send every AWS call to `endpoint`, signed with `credentials`."""
    return {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_REGION": REGION,
        "AWS_DEFAULT_REGION": REGION,
        **credentials,
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "AWS_EC2_METADATA_DISABLED": "true",
        "CDK_DISABLE_CLI_TELEMETRY": "true",
        "CDK_DISABLE_VERSION_CHECK": "true",
    }


def get_inherited_variables() -> dict[str, str]:
    """Return `os.environ` without the AWS_* and CDK_* variables, which could select a real account or endpoint."""
    return {name: value for name, value in os.environ.items() if not name.startswith(("AWS_", "CDK_"))}


def replace_environment(variables: Mapping[str, str]) -> None:
    """Make `variables` the only AWS settings of this process and its children."""
    for name in os.environ.keys() - get_inherited_variables().keys():
        del os.environ[name]
    os.environ.update(variables)


def isolate_from_aws() -> None:
    """Direct AWS calls to a closed loopback port by default, so that none reaches the user's account."""
    replace_environment(build_local_variables(f"http://{LOOPBACK}:{_reserve_closed_port().getsockname()[1]}"))


@functools.cache
def _reserve_closed_port() -> socket.socket:
    # Bound but not listening: connections are refused, and no other process can bind the port.
    bound_socket = socket.socket()
    bound_socket.bind((LOOPBACK, 0))
    return bound_socket
