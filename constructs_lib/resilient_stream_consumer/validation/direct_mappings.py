"""Finds the app's mappings that deliver a consumer's stream directly to its function."""

from aws_cdk import aws_dynamodb as dynamodb
from aws_cdk import aws_lambda as lambda_
from constructs import Construct

from ..cdk_support.escape_hatch import run_at_synthesis
from ..cdk_support.references import identify_function, identify_value, list_final_resources, list_resources
from ..cdk_support.shared_state import get_shared_state
from .errors import build_validation_error


def register_own_mapping(resource: lambda_.CfnEventSourceMapping) -> None:
    get_shared_state(resource.node.root, "own mappings").append(resource.node.path)


def claim_direct_mapping(scope: Construct, function: lambda_.IFunction, table: dynamodb.ITable) -> None:
    mapped_tables = get_shared_state(function, "tables")
    if table.node.path in mapped_tables:
        raise build_validation_error(
            scope,
            f"{function.node.path} is already mapped to {table.node.path}, and Lambda rejects a second mapping. "
            "Omit relay, or give this consumer its own function.",
        )
    mapped_tables.append(table.node.path)


def find_direct_mappings(
    scope: Construct, function: lambda_.IFunction, stream_arn: str
) -> list[lambda_.CfnEventSourceMapping]:
    """Return the mappings from `stream_arn` to `function` that the app has defined so far."""
    candidates = _exclude_own(scope, list_resources(scope, lambda_.CfnEventSourceMapping))
    return [mapping for mapping in candidates if _is_mapping_between(scope, mapping, function, stream_arn)]


def reject_direct_mappings(scope: Construct, function: lambda_.IFunction, stream_arn: str) -> None:
    """The check runs at synthesis, because the app can add a mapping after the consumer."""

    def validate_mappings() -> None:
        # Each call into the CDK is slow, so the consumers of an app share the list.
        cache = get_shared_state(scope.node.root, "other mappings")
        if not cache:
            cache.append(_exclude_own(scope, list_final_resources(scope, lambda_.CfnEventSourceMapping)))
        for mapping in cache[0]:
            if mapping.enabled is not False and _is_mapping_between(scope, mapping, function, stream_arn):
                raise build_validation_error(
                    scope,
                    f"{mapping.node.path} also maps this stream to {function.node.path}, which would get every record "
                    "twice and out of order. Define the consumer after that mapping, with adopt_existing_mapping=True, "
                    "which keeps its position in the stream. If it was never deployed, remove it.",
                )

    run_at_synthesis(scope, validate_mappings)


def _exclude_own(
    scope: Construct, mappings: list[lambda_.CfnEventSourceMapping]
) -> list[lambda_.CfnEventSourceMapping]:
    """Exclude the consumers' own mappings, and those with no starting position, which read no stream."""
    own_paths = get_shared_state(scope.node.root, "own mappings")
    return [mapping for mapping in mappings if mapping.starting_position and mapping.node.path not in own_paths]


def _is_mapping_between(
    scope: Construct, mapping: lambda_.CfnEventSourceMapping, function: lambda_.IFunction, stream_arn: str
) -> bool:
    if identify_value(mapping, mapping.event_source_arn or "") != identify_value(scope, stream_arn):
        return False
    return bool(identify_function(mapping, mapping.function_name) & identify_function(scope, function.function_arn))
