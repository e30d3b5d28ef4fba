"""Determines which functions' IteratorAge an alarm monitors.

An alarm's keys are lowercase, as in `mapping_rules`.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

FUNCTION_LABEL = "FunctionName"
ACCOUNT_LABEL = "AWS.AccountId"
TAG_LABEL_PREFIX = "tag."

# Metrics Insights ignores the case of keywords, but not of names. COUNT does not depend on the age.
_QUERY = re.compile(
    r"""
    \s* (?i: SELECT \s+ (?:AVG|MAX|MIN|SUM) ) \s* \( \s* "?IteratorAge"? \s* \)
    \s* (?i:FROM) \s* (?: "AWS/Lambda" | (?i:SCHEMA) \s* \( \s* "AWS/Lambda" [^)]* \) )
    (?: \s* (?i:WHERE) (?P<where> (?: '(?:\\.|[^'\\])*' | [^'] )+? ) )?
    (?: \s* \b (?i: GROUP \s+ BY | ORDER \s+ BY | LIMIT ) \s .* )? \s*
    """,
    re.VERBOSE | re.DOTALL,
)
_COMPARISON = re.compile(
    r"""
    \s* (?P<label> (?: "[^"]*" | [\w.] )+ ) \s* (?P<operator> !?= )
    \s* (?: '(?P<value> (?:\\.|[^'\\])* )' | (?i:CURRENT_ACCOUNT_ID) \(\) )
    \s* (?: (?i:AND) \b | \Z )
    """,
    re.VERBOSE,
)
_PLACEHOLDER = re.compile(r"\$\{([^}]+)\}")


class Condition(NamedTuple):
    label: str
    value: Any  # A string or, in a template, an intrinsic function. None is the alarm's own account.
    is_negated: bool = False


Selector = list[Condition]  # A conjunction. An empty one selects every function in the account.


def list_selectors(alarm: Mapping[str, Any]) -> list[Selector]:
    """Return a selector for each IteratorAge metric and each Metrics Insights query on IteratorAge in `alarm`."""
    queries = alarm.get("metrics", [])
    metrics = [alarm, *(query.get("metricstat", {}).get("metric", {}) for query in queries)]
    selectors = [
        [
            Condition(FUNCTION_LABEL, dimension["value"])
            for dimension in metric.get("dimensions", [])
            if dimension["name"] == FUNCTION_LABEL
        ]
        for metric in metrics
        if (metric.get("namespace"), metric.get("metricname")) == ("AWS/Lambda", "IteratorAge")
    ]
    return selectors + [selector for query in queries for selector in _parse_query(query.get("expression"))]


def evaluate_selector(selector: Selector, is_equal: Callable[[Condition], bool | None]) -> bool | None:
    """Return whether a function is selected, or None if that depends on a label for which `is_equal` returns None."""
    is_selected: bool | None = True
    for condition in selector:
        result = is_equal(condition)
        if result is None:
            is_selected = None
        elif result == condition.is_negated:
            return False
    return is_selected


def _parse_query(expression: Any) -> Iterator[Selector]:
    """Yield the selector of `expression`, unless it is another query or has a WHERE clause in an unknown syntax."""
    text, variables = _to_template_string(expression)
    if not (query := _QUERY.fullmatch(text)):
        return
    where_clause = query["where"] or ""
    comparisons = list(_COMPARISON.finditer(where_clause))
    if "".join(comparison[0] for comparison in comparisons) == where_clause:
        yield [_build_condition(comparison, variables) for comparison in comparisons]


def _build_condition(comparison: re.Match[str], variables: Mapping[str, Any]) -> Condition:
    label, value = comparison["label"].replace('"', ""), comparison["value"]
    if value and label == "Resource":  # The function's name, and any alias or version after a colon.
        label, value = FUNCTION_LABEL, value.partition(":")[0]
    if value and (placeholder := _PLACEHOLDER.fullmatch(value)):
        value = variables.get(placeholder[1].lower(), {"ref": placeholder[1]})
    return Condition(label, value, is_negated=comparison["operator"] == "!=")


def _to_template_string(expression: Any) -> tuple[str, Mapping[str, Any]]:
    """Return `expression` in the form of `Fn::Sub`: text with placeholders, and their values."""
    match expression:
        case str(text) | {"fn::sub": str(text)}:
            return text, {}
        case {"fn::sub": [str(text), dict(variables)]}:
            return text, variables
        case {"fn::join": [str(separator), list(parts)]}:
            texts = [part if isinstance(part, str) else f"${{{index}}}" for index, part in enumerate(parts)]
            return separator.join(texts), {str(index): part for index, part in enumerate(parts)}
    return "", {}
