"""Keeps the replay function's environment variables within Lambda's limit."""

import json
import re
from collections.abc import Mapping
from typing import Any

from aws_cdk import Stack
from aws_cdk import aws_lambda as lambda_
from constructs import Construct

from resilient_stream_runtime.settings import REPLAY_VARIABLE, ReplaySettings, serialize_settings, shorten_alarm_ids

from ..cdk_support.escape_hatch import get_cfn_resource, resolve_property
from ..iam.policy_size import estimate_arn_length
from ..validation.errors import build_validation_error

_MAX_BYTES = 4096  # The size of all variables, serialized as one JSON object.
_TOKEN = re.compile(r"\$\{Token\[[^]]*]}")

# For each setting that can be a token: an action whose resource has an ARN at least as long as that token's value.
_ACTIONS = {
    "table": "dynamodb:",
    "store": "dynamodb:",
    "stream_arn": "dynamodb:",
    "bucket": "s3:",
    "queue_url": "sqs:",
    "mapping_id": "lambda:GetEventSourceMapping",
    "consumer_arn": "lambda:",
    "relay": "lambda:",
    "relay_log_group": "logs:",
    "function_log_group": "logs:",
}


def enforce_environment_limit(consumer: Construct, function: lambda_.Function, settings: ReplaySettings) -> None:
    """Serialize `settings` in a shorter form if required. Call it at synthesis, when logical ids are final."""
    logical_ids = Stack.of(consumer).resolve({"alarms": settings.alarms, "resync": settings.resync})
    values = serialize_settings(settings) | logical_ids
    variables = resolve_property(get_cfn_resource(function), "environment")["variables"]
    token_lengths = {action: estimate_arn_length(consumer, action) for action in set(_ACTIONS.values())}
    placeholders = {
        name: "x" * token_lengths[action] for name, action in _ACTIONS.items() if _TOKEN.search(values[name])
    }
    if _count_bytes(variables, json.dumps(values | placeholders)) <= _MAX_BYTES:
        return
    values = shorten_alarm_ids(values)
    if (size := _count_bytes(variables, _to_compact_json(values | placeholders))) > _MAX_BYTES:
        raise build_validation_error(
            consumer,
            f"the replay function's environment variables would have about {size:,} bytes, but Lambda allows "
            f"{_MAX_BYTES:,}. Shorten the construct's path or filters.",
        )
    function.add_environment(REPLAY_VARIABLE, _to_compact_json(values))


def _count_bytes(variables: Mapping[str, Any], settings_json: str) -> int:
    return len(_to_compact_json({**variables, REPLAY_VARIABLE: settings_json}))


def _to_compact_json(values: Mapping[str, Any]) -> str:
    return json.dumps(values, separators=(",", ":"))
