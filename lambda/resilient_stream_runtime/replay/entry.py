"""The replay function's Lambda entry point."""

import os
from functools import cache
from typing import Any

from ..aws.deployment import AwsDeployment
from ..aws.failure_source import AwsFailureSource
from ..settings import REPLAY_VARIABLE, SUPPLY_QUALIFIER, ReplaySettings, parse_settings
from ..wiring import build_aws_dependencies
from .router import RequestRouter


def handler(event: Any, context: Any) -> dict[str, Any]:
    remaining_seconds = context.get_remaining_time_in_millis() / 1000
    qualifier = context.invoked_function_arn.split(":")[7:]
    return _get_router().handle(event, remaining_seconds, may_supply_records=qualifier == [SUPPLY_QUALIFIER])


@cache
def _get_router() -> RequestRouter:
    settings = parse_settings(ReplaySettings, os.environ[REPLAY_VARIABLE])
    dependencies = build_aws_dependencies(settings)
    return RequestRouter(settings, dependencies, AwsFailureSource(settings.bucket), AwsDeployment(settings))
