"""Converts the `filters` prop to the mapping's patterns and, under LATEST_STATE, to an item filter."""

import json
from typing import Any, NamedTuple

from aws_cdk import Token
from constructs import Construct

from resilient_stream_runtime import Delivery
from resilient_stream_runtime.model.filters import compile_filters, list_pattern_fields
from resilient_stream_runtime.model.item_filter import ITEM_FILTER_VARIABLE

from ..validation.errors import add_warning, build_validation_error
from ..validation.filter_patterns import (
    TableSchema,
    UnmatchablePatternError,
    UnmatchableValueError,
    find_matching_events,
)
from ..validation.props import Props
from .start_time import add_start_condition

_MAX_FILTERS = 10
# The item filter is an environment variable of the relay and of replay, and Lambda allows 4 KB in total.
_MAX_ITEM_FILTER_BYTES = 1500


class FilterPlan(NamedTuple):
    mapping_patterns: list[str]
    item_filter: str = ""
    """A JSON list of the patterns that select the sink's items. Empty if they test only key attributes."""

    @property
    def environment(self) -> dict[str, str]:
        return {ITEM_FILTER_VARIABLE: self.item_filter} if self.item_filter else {}


def plan_filters(scope: Construct, props: Props, schema: TableSchema) -> FilterPlan:
    plan = _plan_user_filters(scope, props, schema)
    if props.start_time is None:
        return plan
    if not all(map(_has_known_structure, plan.mapping_patterns)):
        raise build_validation_error(
            scope, "start_time is added to each of filters, so none may be a token. Put tokens only in their values."
        )
    return plan._replace(mapping_patterns=add_start_condition(scope, plan.mapping_patterns, props.start_time))


def _plan_user_filters(scope: Construct, props: Props, schema: TableSchema) -> FilterPlan:
    patterns = [entry["pattern"] for entry in props.filters or ()]
    if len(patterns) > _MAX_FILTERS:
        raise build_validation_error(
            scope,
            f"filters has {len(patterns)} patterns, but Lambda allows 5, or {_MAX_FILTERS} with a raised quota. "
            "Merge patterns that test the same field.",
        )
    known_patterns = {index: pattern for index, pattern in enumerate(patterns) if _has_known_structure(pattern)}
    events = frozenset().union(
        *(_parse_pattern_events(scope, index, pattern, schema) for index, pattern in known_patterns.items())
    )
    if props.delivery is Delivery.EVERY_CHANGE:
        if known_patterns and len(known_patterns) == len(patterns) and "REMOVE" not in events:
            add_warning(
                scope,
                "filtersHideDeletes",
                "No filter matches a delete, so the handler never receives one. If it should, add a "
                "pattern on dynamodb.OldImage or dynamodb.Keys. For a mirror, use Delivery.LATEST_STATE.",
            )
        return FilterPlan(patterns)
    sections = {
        section for index, pattern in known_patterns.items() for section in _list_tested_sections(scope, index, pattern)
    }
    if "NewImage" not in sections:
        return FilterPlan(patterns)
    _validate_item_filter(scope, schema, has_relay=props.relay, are_all_known=len(known_patterns) == len(patterns))
    item_filter = json.dumps([json.loads(pattern) for pattern in patterns], separators=(",", ":"))
    if len(item_filter) > _MAX_ITEM_FILTER_BYTES:
        raise build_validation_error(
            scope,
            f"filters has {len(item_filter)} characters, but under LATEST_STATE patterns on attributes may have "
            f"{_MAX_ITEM_FILTER_BYTES} in total. Filter more coarsely, and have the handler delete the other items.",
        )
    return FilterPlan([_extend_to_old_image(json.loads(pattern), schema) for pattern in patterns], item_filter)


def _has_known_structure(pattern: str) -> bool:
    """A token hides the structure of `pattern` only if it is the entire pattern."""
    return not Token.is_unresolved(pattern) or pattern.lstrip().startswith("{")


def _parse_pattern_events(scope: Construct, index: int, pattern: str, schema: TableSchema) -> frozenset[str]:
    try:
        compile_filters([pattern])
        return find_matching_events(pattern, schema)
    except UnmatchablePatternError as error:
        if Token.is_unresolved(pattern) and isinstance(error, UnmatchableValueError):
            return frozenset({"REMOVE"})
        raise build_validation_error(
            scope, f"filters[{index}] is {pattern}, which no stream record can match: {error}."
        ) from None
    except ValueError as error:
        raise build_validation_error(scope, f"filters[{index}] cannot be used. {error}") from None


def _list_tested_sections(scope: Construct, index: int, pattern: str) -> set[str]:
    fields = list_pattern_fields(pattern)
    if any(field[:2] not in (("dynamodb", "Keys"), ("dynamodb", "NewImage")) for field in fields):
        raise build_validation_error(
            scope,
            f"filters[{index}] is {pattern}, but under LATEST_STATE a pattern selects the sink's items. Test "
            "only dynamodb.Keys and dynamodb.NewImage. An item that stops matching is delivered as a delete.",
        )
    return {field[1] for field in fields}


def _validate_item_filter(scope: Construct, schema: TableSchema, *, has_relay: bool, are_all_known: bool) -> None:
    problem = "filters tests dynamodb.NewImage under LATEST_STATE"
    if not has_relay:
        raise build_validation_error(
            scope, f"{problem}, which needs the relay to delete an item that stops matching. Omit relay."
        )
    if schema.view_type == "NEW_IMAGE":
        raise build_validation_error(
            scope,
            f"{problem}, but the stream has no old images to show that an item has stopped matching. Filter on "
            "dynamodb.Keys, or give the table the view type NEW_AND_OLD_IMAGES.",
        )
    if not are_all_known:
        raise build_validation_error(
            scope, f"{problem}, so every pattern must be known at synthesis. Put tokens only in their values."
        )


def _extend_to_old_image(pattern: dict[str, Any], schema: TableSchema) -> str:
    """The relay must also receive the change after which an item no longer matches `pattern`."""
    branches = [pattern, _to_old_image_rules(pattern)]
    if branches[0] == branches[1]:
        return json.dumps(pattern, separators=(",", ":"))
    if schema.view_type is None:  # If the stream has no old images, that can be any change.
        branches.append({"dynamodb": {"StreamViewType": ["NEW_IMAGE"]}})
    return json.dumps({"$or": branches}, separators=(",", ":"))


def _to_old_image_rules(rules: dict[str, Any], path: tuple[str, ...] = ()) -> dict[str, Any]:
    renamed: dict[str, Any] = {}
    for key, rule in rules.items():
        if key == "$or":
            renamed[key] = [_to_old_image_rules(branch, path) for branch in rule]
            continue
        field = (*path, *key.split("."))
        names = ["OldImage" if (depth, name) == (1, "NewImage") else name for depth, name in enumerate(field)]
        renamed[".".join(names[len(path) :])] = _to_old_image_rules(rule, field) if isinstance(rule, dict) else rule
    return renamed
