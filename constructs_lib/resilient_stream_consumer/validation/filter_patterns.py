"""Determines which stream events a filter pattern can match. Lambda silently accepts one that matches nothing."""

import difflib
import json
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from resilient_stream_runtime import ChangeKind
from resilient_stream_runtime.model.filters import compile_filters

_Path = tuple[str, ...]

_EVENTS = frozenset(kind.value for kind in ChangeKind)
_VALUE_TYPES = ("S", "N", "B", "BOOL", "NULL", "SS", "NS", "BS")
_IMAGES = {"Keys": _EVENTS, "NewImage": _EVENTS - {"REMOVE"}, "OldImage": _EVENTS - {"INSERT"}}
SUPPORTED_VIEW_TYPES = ("NEW_AND_OLD_IMAGES", "NEW_IMAGE")

# Each field maps to its type, or to a tuple of its possible values.
_RECORD: dict[str, Any] = {
    "eventID": str,
    "eventName": tuple(sorted(_EVENTS)),
    "eventVersion": str,
    "eventSource": ("aws:dynamodb",),
    "eventSourceARN": str,
    "awsRegion": str,
    "userIdentity": {"type": ("Service",), "principalId": ("dynamodb.amazonaws.com",)},
    "dynamodb": {
        "ApproximateCreationDateTime": float,
        "SequenceNumber": str,
        "SizeBytes": float,
        "StreamViewType": SUPPORTED_VIEW_TYPES,
        **dict.fromkeys(_IMAGES),
    },
}


class TableSchema(NamedTuple):
    """What is known at synthesis. The first entry of `key_types` is the partition key."""

    key_types: Mapping[str, str]
    view_type: str | None


class UnmatchablePatternError(ValueError):
    """The message names the invalid part of the pattern, and the fix."""


class UnmatchableValueError(UnmatchablePatternError):
    """A field with a fixed set of values is compared with a value outside that set."""


def find_matching_events(pattern: str, schema: TableSchema) -> frozenset[str]:
    """Return the event names that `pattern` can match. Raise `UnmatchablePatternError` if any part matches none."""
    return _match_object(json.loads(pattern), (), schema)


def _match_object(rules: Mapping[str, Any], path: _Path, schema: TableSchema) -> frozenset[str]:
    events = _EVENTS
    for key, rule in rules.items():
        field = (*path, *key.split("."))
        if key == "$or":
            events &= frozenset().union(*(_match_object(branch, path, schema) for branch in rule))
        elif isinstance(rule, dict):
            events &= _match_object(rule, field, schema)
        else:
            events &= _match_field(field, rule, schema)
    if not events:
        raise UnmatchablePatternError(
            "no change meets all of its conditions. A REMOVE has no NewImage, an INSERT has no OldImage, and only "
            "a REMOVE has a userIdentity"
        )
    return events


def _match_field(path: _Path, rules: list[Any], schema: TableSchema) -> frozenset[str]:
    may_be_absent = {"exists": False} in rules
    is_in_image = len(path) > 1 and path[0] == "dynamodb" and path[1] in _IMAGES
    field_type = _get_attribute_type(path, schema) if is_in_image else _get_field_type(path)
    if isinstance(field_type, tuple):
        return _match_choices(path, rules, field_type)
    for rule in rules:
        _validate_rule_type(path, rule, field_type)
    if may_be_absent or not is_in_image:
        return _EVENTS
    if path[1] == "OldImage" and schema.view_type == "NEW_IMAGE":
        raise UnmatchablePatternError("the table's stream has the view type NEW_IMAGE, so no record has an OldImage")
    return _IMAGES[path[1]]


def _get_field_type(path: _Path) -> Any:
    field_type: Any = _RECORD
    for depth, name in enumerate(path):
        if not isinstance(field_type, dict):
            raise UnmatchablePatternError(f"{'.'.join(path[:depth])} has no nested fields. Pass a list of values")
        if name not in field_type:
            raise UnmatchablePatternError(
                f"a stream record has no field {'.'.join(path[: depth + 1])}. {_suggest_field(name, field_type)}"
            )
        field_type = field_type[name]
    if isinstance(field_type, dict):
        raise UnmatchablePatternError(
            f"{'.'.join(path)} is an object, which no value matches. Name one of: {', '.join(field_type)}"
        )
    return field_type


def _suggest_field(name: str, field_names: Collection[str]) -> str:
    by_lowercase_name = {field.lower(): field for field in field_names}
    if suggestions := difflib.get_close_matches(name.lower().replace("_", ""), by_lowercase_name, n=1, cutoff=0.8):
        return f"Write {by_lowercase_name[suggestions[0]]}"
    return (
        f"Its fields are: {', '.join(field_names)}. "
        "Attributes are under dynamodb.Keys, dynamodb.NewImage and dynamodb.OldImage"
    )


def _get_attribute_type(path: _Path, schema: TableSchema) -> type:
    """An attribute name can contain dots, so only the last element of `path`, the type name, is unambiguous."""
    name, type_name = ".".join(path[2:-1]), path[-1]
    if len(path) < 4 or type_name not in _VALUE_TYPES:
        attribute = path[2] if len(path) > 2 else "name"
        raise UnmatchablePatternError(
            f'{".".join(path)} does not end in the type of a value. Write {{"{attribute}": {{"S": [...]}}}}, '
            "or with N, BOOL or another type instead of S"
        )
    if path[1] == "Keys" and schema.key_types and name not in schema.key_types:
        raise UnmatchablePatternError(f"the table has no key attribute {name}. It has: {', '.join(schema.key_types)}")
    if schema.key_types.get(name, type_name) != type_name:
        raise UnmatchablePatternError(
            f"the key attribute {name} has the type {schema.key_types[name]}, not {type_name}"
        )
    return bool if type_name in ("BOOL", "NULL") else str


def _validate_rule_type(path: _Path, rule: Any, field_type: type) -> None:
    if isinstance(rule, dict):
        rule_type = {"numeric": float, "exists": field_type, "anything-but": field_type}.get(next(iter(rule)), str)
    else:
        rule_type = float if type(rule) is int else type(rule)
    if rule_type is not field_type:
        is_number = path[-1] in ("N", "NS")
        expected = {str: 'text, such as "5"' if is_number else "text", bool: "true or false", float: "a number"}[
            field_type
        ]
        raise UnmatchablePatternError(
            f"{'.'.join(path)} is {expected} in a record, which {json.dumps(rule)} does not match"
        )


def _match_choices(path: _Path, rules: list[Any], choices: tuple[str, ...]) -> frozenset[str]:
    matched: set[str] = set()
    for rule in rules:
        matches = compile_filters([json.dumps({"field": [rule]})])
        matching_choices = {choice for choice in choices if matches({"field": choice})}
        if not matching_choices and not (rule == {"exists": False} and path[0] == "userIdentity"):
            raise UnmatchableValueError(
                f"{'.'.join(path)} is never {json.dumps(rule)}. It is one of: {', '.join(choices)}"
            )
        matched |= matching_choices
    if path[0] == "userIdentity" and {"exists": False} not in rules:
        return frozenset({"REMOVE"})
    return frozenset(matched) if path == ("eventName",) else _EVENTS
