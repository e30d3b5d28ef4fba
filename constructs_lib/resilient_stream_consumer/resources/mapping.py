"""The event source mapping, whose failure handling cannot be disabled."""

from typing import cast

from aws_cdk import aws_iam as iam
from aws_cdk import aws_lambda as lambda_
from constructs import Construct

from resilient_stream_runtime.settings import STREAM_RETENTION_SECONDS

from .. import defaults
from ..iam.actions import DECRYPT, READ_STREAM
from ..iam.permissions import allow_actions, allow_key_use, allow_on_all_resources, allow_service_key_use
from ..iam.policy_size import validate_inline_policy_size
from ..validation.direct_mappings import claim_direct_mapping, register_own_mapping
from ..validation.errors import add_warning, build_validation_error
from ..validation.props import Props
from ..validation.values import is_token, to_known_seconds, validate_integer
from .adoption import AdoptedMappingSettings, inherit_props
from .context import ConsumerContext
from .failure_destination import FailureDestinationResources
from .user_function import find_function_definition

_MAX_READ_AHEAD_RECORDS = 1000


def resolve_mapping_props(scope: Construct, props: Props, adopted: AdoptedMappingSettings | None) -> Props:
    """Return `props` with validated mapping settings. An omitted one comes from `adopted`, or else from `defaults`."""
    if adopted:
        props = inherit_props(scope, props, adopted)
    default_attempts = defaults.RELAY_RETRY_ATTEMPTS if props.relay else defaults.FUNCTION_RETRY_ATTEMPTS
    props = props.with_defaults(
        retry_attempts=default_attempts,
        max_record_age=defaults.MAX_RECORD_AGE,
        starting_position=defaults.STARTING_POSITION,
        batch_size=defaults.BATCH_SIZE,
        parallelization_factor=1,
        enabled=True,
    )
    retry_fix = f"Unlimited retries can block a shard for a day. Omit it to use {default_attempts}."
    validate_integer(scope, "retry_attempts", props.retry_attempts, 0, 10_000, retry_fix)
    validate_integer(scope, "batch_size", props.batch_size, 1, 10_000, f"Omit it to use {defaults.BATCH_SIZE}.")
    validate_integer(scope, "parallelization_factor", props.parallelization_factor, 1, 10, "Omit it to use 1.")
    if props.max_batching_window and (window_seconds := to_known_seconds(props.max_batching_window)):
        validate_integer(scope, "max_batching_window in seconds", window_seconds, 0, 300, "Omit it for no window.")
    age_seconds = to_known_seconds(props.max_record_age)
    if age_seconds is not None and not 60 <= age_seconds < STREAM_RETENTION_SECONDS:
        raise build_validation_error(
            scope,
            f"max_record_age is {props.max_record_age.to_human_string()}, but must be at least 1 minute and under 24 "
            "hours, when the stream drops a record without sending it to the destination. Omit it to use 20 hours.",
        )
    if props.starting_position is lambda_.StartingPosition.AT_TIMESTAMP:
        raise build_validation_error(
            scope,
            "starting_position is AT_TIMESTAMP, but a DynamoDB stream allows TRIM_HORIZON or LATEST. "
            "Omit it to use TRIM_HORIZON.",
        )
    if props.starting_position is lambda_.StartingPosition.LATEST and not adopted:
        add_warning(
            scope,
            "startsAtLatest",
            "With starting_position LATEST, Lambda can miss changes while the mapping is created or updated, and "
            "the position cannot be changed later. Omit it to use TRIM_HORIZON.",
        )
    return props


def create_mapping(
    scope: Construct,
    context: ConsumerContext,
    target: lambda_.IFunction,
    policy: iam.Policy,
    destination: FailureDestinationResources,
) -> lambda_.EventSourceMapping:
    """Map the stream to `target`, which is the relay or else the user's function, and whose role has `policy`."""
    props, source, adopted = context.props, context.source, context.adopted
    if props.relay:
        _warn_if_record_age_is_too_low(scope, context)
    else:
        claim_direct_mapping(scope, target, source.table)
    allow_actions(policy, READ_STREAM, source.stream_arn)
    allow_on_all_resources(policy, ["dynamodb:ListStreams"])
    allow_key_use(policy, DECRYPT, source.encryption_key)
    mapping = lambda_.EventSourceMapping(
        adopted.scope if adopted else scope,
        adopted.construct_id if adopted else "Mapping",
        target=target,
        event_source_arn=source.stream_arn,
        starting_position=props.starting_position,
        batch_size=_compute_relay_batch_size(props.batch_size) if props.relay else props.batch_size,
        parallelization_factor=props.parallelization_factor,
        filters=[{"pattern": pattern} for pattern in context.filters.mapping_patterns] or None,
        enabled=props.enabled,
        bisect_batch_on_error=True,
        report_batch_item_failures=True,
        retry_attempts=props.retry_attempts,
        metrics_config=lambda_.MetricsConfig(metrics=[lambda_.MetricType.EVENT_COUNT]),
    )
    resource = cast(lambda_.CfnEventSourceMapping, mapping.node.default_child)
    register_own_mapping(resource)
    on_failure = resource.OnFailureProperty(destination=destination.allow_write(policy))
    resource.destination_config = resource.DestinationConfigProperty(on_failure=on_failure)
    if adopted and adopted.logical_id:
        resource.override_logical_id(adopted.logical_id)
    # The range checks of the CDK's own props reject tokens.
    resource.maximum_record_age_in_seconds = props.max_record_age.to_seconds()
    if props.max_batching_window:
        resource.maximum_batching_window_in_seconds = props.max_batching_window.to_seconds()
    if not find_function_definition(target):
        # The name of an imported function omits the qualifier that its ARN has.
        resource.function_name = target.function_arn
    if context.filters.mapping_patterns and (filter_key := (adopted and adopted.filter_key) or props.encryption_key):
        resource.kms_key_arn = filter_key.key_arn
        allow_service_key_use(scope, filter_key, "lambda.amazonaws.com", DECRYPT)
    # Lambda checks the role when it creates the mapping, and the first batch can fail immediately.
    mapping.node.add_dependency(policy, destination)
    if not props.relay and (role := target.role):
        validate_inline_policy_size(scope, role, policy)
    return mapping


def _compute_relay_batch_size(batch_size: int) -> int:
    """The relay reads more than `batch_size` records at once, which amortizes the extra hop during a backlog."""
    return batch_size if is_token(batch_size) else max(batch_size, min(10 * batch_size, _MAX_READ_AHEAD_RECORDS))


def _warn_if_record_age_is_too_low(scope: Construct, context: ConsumerContext) -> None:
    max_record_age, required_seconds = context.props.max_record_age, 4 * context.function_timeout_seconds + 60
    if (seconds := to_known_seconds(max_record_age)) is not None and seconds < required_seconds:
        add_warning(
            scope,
            "recordAgeTooLow",
            f"max_record_age is {max_record_age.to_human_string()}, so Lambda can abandon records while the relay "
            f"waits for a function that hangs. Raise it to {required_seconds} seconds or more, or lower the timeout.",
        )
