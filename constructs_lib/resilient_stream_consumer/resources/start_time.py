"""Converts the `start_time` prop to a filter condition, since a DynamoDB stream has no `AT_TIMESTAMP` position."""

import json
import time
from collections.abc import Sequence
from datetime import datetime

from aws_cdk import aws_lambda as lambda_
from constructs import Construct

from resilient_stream_runtime.model.filters import compile_filters, list_pattern_fields
from resilient_stream_runtime.model.record import CREATION_TIME_FIELD
from resilient_stream_runtime.settings import STREAM_RETENTION_SECONDS

from ..validation.errors import add_warning, build_validation_error
from ..validation.props import Props


def validate_start_time(scope: Construct, props: Props) -> None:
    """Reject a `props.start_time` that could skip records which no mapping has delivered."""
    start_time: datetime | None = props.start_time
    if start_time is None:
        return
    if problem := _find_problem(start_time, props):
        raise build_validation_error(scope, f"start_time is {start_time.isoformat()}, {problem}")
    # Synthesis cannot know whether the mapping exists. An older `start_time` precedes every record of the stream.
    if start_time.timestamp() > time.time() - STREAM_RETENTION_SECONDS:
        add_warning(
            scope,
            "startTimeSkipsRecords",
            f"Records written before start_time ({start_time.isoformat()}) are skipped, and are not dead letters. "
            "If this consumer is already deployed, adding start_time or moving it later also skips its unread records.",
        )


def _find_problem(start_time: datetime, props: Props) -> str | None:
    if start_time.utcoffset() is None:
        return "which has no time zone. Add one: tzinfo=UTC, or a final Z in ISO 8601."
    if start_time.microsecond:
        return (
            "which has a fraction of a second, as datetime.now() does. Pass a constant in whole seconds: a value that "
            "advances at each deployment skips unread records."
        )
    if start_time.timestamp() > time.time():
        return (
            "which is in the future, so every change until then would be skipped. Pass a time that the old mapping "
            "has already passed, and check the time zone."
        )
    if props.adopt_existing_mapping:
        return "but an adopted mapping keeps its position, so it could only skip unread records. Omit start_time."
    if props.starting_position is lambda_.StartingPosition.LATEST:
        return "but starting_position LATEST skips every record before the deployment. Omit starting_position."
    return None


def to_epoch_seconds(start_time: datetime) -> int:
    """Round down to the minute, so that no record from `start_time` on is skipped, even if its time is rounded too."""
    return int(start_time.timestamp()) // 60 * 60


def add_start_condition(scope: Construct, patterns: Sequence[str], start_time: datetime) -> list[str]:
    """Add the condition to each of `patterns`, since Lambda delivers a record that matches any one."""
    # The field is optional in a record. Replay also relies on that rule, to apply the filters without `start_time`.
    rules = [{"numeric": [">=", to_epoch_seconds(start_time)]}, {"exists": False}]
    combined_patterns = []
    for index, pattern in enumerate(patterns or ["{}"]):
        if patterns and ("dynamodb", CREATION_TIME_FIELD) in list_pattern_fields(pattern):
            raise build_validation_error(
                scope,
                f"filters[{index}] tests dynamodb.{CREATION_TIME_FIELD}, as start_time does, and Lambda applies only "
                "one condition to a field. Remove that condition, or omit start_time.",
            )
        fields = json.loads(pattern)
        fields["dynamodb"] = fields.get("dynamodb", {}) | {CREATION_TIME_FIELD: rules}
        combined_patterns.append(json.dumps(fields, separators=(",", ":"), ensure_ascii=False))
        try:
            compile_filters(combined_patterns[-1:])
        except ValueError as error:
            raise build_validation_error(scope, f"filters[{index}] cannot be used with start_time. {error}") from None
    return combined_patterns
