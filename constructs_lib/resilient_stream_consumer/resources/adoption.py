"""Adopts a function's existing event source mapping, so that it keeps its position in the stream."""

from collections.abc import Mapping
from typing import Any, NamedTuple, cast

from aws_cdk import Duration, Names, Stack
from aws_cdk import aws_kms as kms
from aws_cdk import aws_lambda as lambda_
from constructs import Construct

from ..cdk_support.escape_hatch import is_in_same_stack, resolve_property
from ..validation.direct_mappings import find_direct_mappings
from ..validation.errors import add_warning, build_validation_error
from ..validation.props import Props
from .source_table import SourceTable


class AdoptedMappingSettings(NamedTuple):
    """The new mapping reuses the old one's `scope` and `construct_id`, and therefore its logical id."""

    scope: Construct
    construct_id: str
    prop_defaults: Mapping[str, Any]
    logical_id: str | None = None
    filter_key: kms.IKey | None = None


def adopt_mapping(scope: Construct, function: lambda_.IFunction | None, source: SourceTable) -> AdoptedMappingSettings:
    """Remove the mapping from `source` to `function` from the app, if it is still defined, and return its settings."""
    if function is None:
        raise build_validation_error(
            scope,
            "adopt_existing_mapping needs the function that has the mapping. Pass it as function, instead of "
            "code and handler.",
        )
    resources = find_direct_mappings(scope, function, source.stream_arn)
    if not resources:
        add_warning(
            scope,
            "adoptsUnseenMapping",
            "The function no longer has its DynamoEventSource in this app, so any setting of it that is not repeated "
            "here is dropped: filters, their key, a tumbling window. Keep the add_event_source line above the "
            "consumer, so that its settings are inherited or rejected.",
        )
        # The id that `DynamoEventSource` uses for its mapping.
        construct_id = f"DynamoDBEventSource:{Names.node_unique_id(source.table.node)}"
        return AdoptedMappingSettings(cast(Construct, function), construct_id, prop_defaults={})
    resource = next((candidate for candidate in resources if candidate.enabled is not False), resources[0])
    if resolve_property(resource, "tumblingWindowInSeconds"):
        raise build_validation_error(
            scope,
            f"the mapping of {function.node.path} has a tumbling window, whose state no dead letter could be replayed "
            "into. Keep the aggregate in a table and remove the window, or do not adopt this mapping.",
        )
    parent = cast(Construct, resource.node.scope)
    mapping = parent if isinstance(parent, lambda_.EventSourceMapping) else resource
    properties = resource._cfn_properties
    window_seconds, key_arn = properties.get("maximumBatchingWindowInSeconds"), properties.get("kmsKeyArn")
    adopted = AdoptedMappingSettings(
        cast(Construct, mapping.node.scope),
        mapping.node.id,
        prop_defaults={
            "starting_position": lambda_.StartingPosition[properties["startingPosition"]],
            "batch_size": properties.get("batchSize"),
            "max_batching_window": Duration.seconds(window_seconds) if window_seconds else None,
            "parallelization_factor": properties.get("parallelizationFactor"),
            "enabled": properties.get("enabled"),
            "filters": _read_filters(properties.get("filterCriteria")),
        },
        logical_id=resource.stack.resolve(resource.logical_id),
        filter_key=kms.Key.from_key_arn(scope, "FilterKey", key_arn) if key_arn else None,
    )
    adopted.scope.node.try_remove_child(adopted.construct_id)
    return adopted


def inherit_props(scope: Construct, props: Props, adopted: AdoptedMappingSettings) -> Props:
    """Return `props` with the settings of `adopted` as defaults. Raise if a deployment would replace the mapping."""
    props = props.with_defaults(**adopted.prop_defaults)
    if not props.starting_position:
        raise build_validation_error(
            scope,
            "adopt_existing_mapping needs starting_position, since a different one replaces the mapping. "
            "Pass the one that the DynamoEventSource had.",
        )
    if adopted.prop_defaults.get("starting_position") not in (None, props.starting_position):
        raise build_validation_error(
            scope,
            f"starting_position is {props.starting_position.name}, which differs from that of the adopted mapping and "
            "would replace it. Omit it.",
        )
    if not is_in_same_stack(adopted.scope, scope):
        raise build_validation_error(
            scope,
            f"the mapping to adopt is in {Stack.of(adopted.scope).node.path}, and cannot change "
            "stacks. Define the consumer in that stack.",
        )
    return props


def _read_filters(criteria: Any) -> list[dict[str, Any]] | None:
    """jsii returns `criteria` as a struct or a dict, depending on how the app wrote the property."""

    def get_field(struct: Any, name: str) -> Any:
        return struct.get(name) if isinstance(struct, Mapping) else getattr(struct, name, None)

    filters = get_field(criteria, "filters")
    return [{"pattern": get_field(entry, "pattern")} for entry in filters] if filters else None
