"""Replaces what is not part of a contract with placeholders: random ids, timestamps, paths and the library's prose."""

import re

HANDLER_MESSAGE = "the price is text"
DOCUMENTED_LOG_MESSAGES = ("record failed", "waiting out an outage", "discarding a letter")

_PROSE_FIELDS = ("message", "label", "setback_label", "detail", "next_step", "advice", "problem")
_MIN_TIMESTAMP = 1_000_000_000
_SUBSTITUTIONS = {
    r"^\d{4}-\d\d-\d\dT[\d:]{8}Z$": "<ISO timestamp>",
    r"^\d{4}-\d\d-\d\dT[\d:]{8}\.\d{3}Z$": "<ISO timestamp with milliseconds>",
    r"^.+\.py:\d+$": "<file>:<line>",
    r"^arn:aws:sts::.+$": "<caller ARN>",
    r"^[0-9a-f]{32}$": "<event id>",
    r"^\d{20,}$": "<sequence number>",
    r"^\d{10}[\d.]*/\d+/.*$": "<etag>",
}


def normalize(value, field_name="", *, preserved_values=frozenset()):
    """Return a copy of the JSON `value` with placeholders. A string in `preserved_values` is never replaced."""
    if isinstance(value, dict):
        if field_name == "alarms_firing":
            return dict.fromkeys(value, "<text>")
        if "label" in value and not value["label"].endswith(HANDLER_MESSAGE):
            value = value | {"id": "<digest of the label>"}
        return {name: normalize(child, name, preserved_values=preserved_values) for name, child in value.items()}
    if isinstance(value, list):
        return [normalize(element, field_name, preserved_values=preserved_values) for element in value]
    if isinstance(value, int | float) and value >= _MIN_TIMESTAMP:
        return f"<{type(value).__name__} timestamp>"
    if isinstance(value, str) and value and value not in preserved_values:
        return _normalize_text(value, field_name)
    return value


def _normalize_text(text, field_name):
    if field_name == "traceback":
        return "<traceback>"
    if field_name in _PROSE_FIELDS and not (text.endswith(HANDLER_MESSAGE) or text in DOCUMENTED_LOG_MESSAGES):
        return "<text>"
    for pattern, placeholder in _SUBSTITUTIONS.items():
        text = re.sub(pattern, placeholder, text)
    return text
