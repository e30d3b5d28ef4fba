"""Lambda's event filter patterns, for records that are read back from the stream or the table."""

import json
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

Matcher = Callable[[Mapping[str, Any]], bool]
_Path = tuple[str, ...]
_Predicate = Callable[[Any], bool]

_MAX_PATTERN_LENGTH = 4096
_MAX_DEPTH = 100  # DynamoDB nests 32 levels, and each takes two in a record.
_COMPARISONS = {"=": operator.eq, "<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_STRING_OPERATORS: dict[str, Callable[[str, str], bool]] = {
    "prefix": str.startswith,
    "suffix": str.endswith,
    "equals-ignore-case": lambda value, expected: value.lower() == expected.lower(),
}
_OPERATORS = ", ".join(sorted([*_STRING_OPERATORS, "anything-but", "exists", "numeric"]))


def compile_filters(patterns: Sequence[str]) -> Matcher:
    """Return a predicate that is True if Lambda would deliver a raw record. Empty `patterns` match every record.

    Raises `ValueError` for a pattern that is invalid or uses an operator outside Lambda's documented list.
    """
    matchers = [_compile_pattern(pattern)[0] for pattern in patterns]
    return lambda record: not matchers or any(matches(record) for matches in matchers)


def list_pattern_fields(pattern: str) -> list[_Path]:
    """Return the fields that `pattern` tests, such as ("dynamodb", "Keys", "id", "S")."""
    return _compile_pattern(pattern)[1]


def _compile_pattern(pattern: str) -> tuple[Matcher, list[_Path]]:
    if len(pattern) > _MAX_PATTERN_LENGTH:
        raise ValueError(f"A filter pattern has {len(pattern)} characters. Shorten it to {_MAX_PATTERN_LENGTH}.")
    fields: list[_Path] = []
    try:
        return _compile_object(json.loads(pattern), (), fields), fields
    except (json.JSONDecodeError, RecursionError) as error:
        problem = f'it is not JSON ({error}). Write an object such as {{"eventName": ["INSERT"]}}'
    except ValueError as error:
        problem = str(error)
    raise ValueError(f"Cannot use the filter pattern {pattern!r}: {problem}.")


def _compile_object(rules: Any, path: _Path, fields: list[_Path]) -> Matcher:
    if not isinstance(rules, dict) or not rules:
        raise ValueError(
            f'{_format_path(path)} must be an object that names a field, such as {{"eventName": ["INSERT"]}}'
        )
    if len(path) > _MAX_DEPTH:
        raise ValueError("it is nested deeper than any record. Follow the shape of the item")
    parts = []
    for key, rule in rules.items():
        field = (*path, *key.split("."))  # To Lambda's matcher {"a.b": x} and {"a": {"b": x}} are the same.
        if key == "$or":
            parts.append(_compile_or(rule, path, fields))
        elif isinstance(rule, dict):
            parts.append(_compile_object(rule, field, fields))
        else:
            fields.append(field)
            parts.append(_compile_field(rule, field))
    return lambda record: all(matches(record) for matches in parts)


def _compile_or(branches: Any, path: _Path, fields: list[_Path]) -> Matcher:
    if not isinstance(branches, list) or len(branches) < 2:
        raise ValueError('"$or" takes a list of two or more objects')
    parts = [_compile_object(branch, path, fields) for branch in branches]
    return lambda record: any(matches(record) for matches in parts)


def _compile_field(rules: Any, path: _Path) -> Matcher:
    if not isinstance(rules, list) or not rules:
        raise ValueError(f'{_format_path(path)} must have a list of one or more values, such as ["text"] or [null]')
    tests = [_compile_value_rule(rule, path) for rule in rules]
    matches_absence = {"exists": False} in rules

    def matches(record: Mapping[str, Any]) -> bool:
        values = list(_iter_scalars(record, path))
        return any(test(value) for test in tests for value in values) if values else matches_absence

    return matches


def _iter_scalars(node: Any, path: _Path) -> Iterator[Any]:
    """Yield the scalars at `path`. `exists` therefore matches an attribute's S or N member, not the attribute."""
    if isinstance(node, list):
        for element in node:
            yield from _iter_scalars(element, path)
    elif isinstance(node, Mapping):
        for length in range(1, len(path) + 1):
            if (key := ".".join(path[:length])) in node:
                yield from _iter_scalars(node[key], path[length:])
    elif not path:
        yield node


def _compile_value_rule(rule: Any, path: _Path) -> _Predicate:
    if not isinstance(rule, dict | list):
        return lambda value: value == rule and isinstance(value, bool) == isinstance(rule, bool)
    if isinstance(rule, list) or len(rule) != 1:
        raise ValueError(
            f"{_format_path(path)} lists {json.dumps(rule)}. List values, or objects with one operator each"
        )
    ((name, operand),) = rule.items()
    if name == "exists" and isinstance(operand, bool):
        return lambda _value: operand
    if name in _STRING_OPERATORS and isinstance(operand, str):
        return lambda value: isinstance(value, str) and _STRING_OPERATORS[name](value, operand)
    if name == "numeric" and _is_range(operand):
        bounds = [(_COMPARISONS[sign], bound) for sign, bound in zip(operand[::2], operand[1::2], strict=True)]
        return lambda value: _is_number(value) and all(compare(value, bound) for compare, bound in bounds)
    if name == "anything-but" and _is_exclusion(operand):
        excluded = [_compile_value_rule(text, path) for text in (operand if isinstance(operand, list) else [operand])]
        return lambda value: not any(test(value) for test in excluded)
    raise ValueError(
        f"{_format_path(path)} uses {json.dumps(rule)}, which is malformed or not supported. "
        f"The operators are {_OPERATORS}, "
        'as in {"prefix": "a"}, {"exists": true}, {"anything-but": ["a"]} and {"numeric": [">", 0, "<=", 5]}'
    )


def _is_number(value: Any) -> bool:
    """Return False for an N attribute, as Lambda does: its value is a string in the record."""
    return isinstance(value, int | float) and not isinstance(value, bool)


def _is_range(operand: Any) -> bool:
    match operand:
        case [str(sign), bound]:
            return sign in _COMPARISONS and _is_number(bound)
        case [">" | ">=", low, "<" | "<=", high]:
            return _is_number(low) and _is_number(high) and low < high
    return False


def _is_exclusion(operand: Any) -> bool:
    if isinstance(operand, dict):
        return operand.keys() <= _STRING_OPERATORS.keys()
    values = operand if isinstance(operand, list) else [operand]
    return bool(values) and (all(isinstance(value, str) for value in values) or all(map(_is_number, values)))


def _format_path(path: _Path) -> str:
    return repr(".".join(path)) if path else "the pattern"
