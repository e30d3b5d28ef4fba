"""Normalizes a handler's response. Serializers of other languages write its keys in Pascal, snake or kebab case."""

import json
import re
from contextlib import suppress
from typing import Any

from ..model.protocol import RESULTS_KEY

_FAILURES_KEY, _IDENTIFIER_KEY = "batchItemFailures", "itemIdentifier"
_FAILURE_KEYS = ("eventID", "kind", "type", "message", "at", "traceback", "retryAfterSeconds")
_MAX_DEPTH = 4  # response, per-record results, list of failures, failure


def _normalize_key(key: str) -> str:
    return re.sub(r"[\W_]", "", key).lower().removesuffix("s")


_CANONICAL_KEYS = {
    _normalize_key(key): key
    for key in (_FAILURES_KEY, _IDENTIFIER_KEY, RESULTS_KEY, "failed", "untried", *_FAILURE_KEYS)
}
_DOCUMENTED_KEYS = frozenset(_CANONICAL_KEYS.values())


def normalize_response(payload: Any) -> dict[str, Any]:
    """Return the parts of `payload` that report failures, under their documented keys."""
    if isinstance(payload, str):  # The handler serialized its response itself.
        with suppress(ValueError, RecursionError):
            payload = json.loads(payload)
    normalized = _normalize_keys(payload, _MAX_DEPTH)
    if isinstance(normalized, list):
        has_identifiers = any(isinstance(entry, dict) and _IDENTIFIER_KEY in entry for entry in normalized)
        return {_FAILURES_KEY: normalized} if has_identifiers else {}
    return normalized if isinstance(normalized, dict) else {}


def _normalize_keys(value: Any, depth: int) -> Any:
    if depth and isinstance(value, list):
        return [_normalize_keys(element, depth - 1) for element in value]
    if not (depth and isinstance(value, dict)):
        return value
    normalized: dict[str, Any] = {}
    for key, member in value.items():
        canonical_key = key if key in _DOCUMENTED_KEYS else _CANONICAL_KEYS.get(_normalize_key(key))
        # With two spellings of one key, an empty list must not hide the other one.
        if canonical_key and not normalized.get(canonical_key):
            normalized[canonical_key] = _normalize_keys(member, depth - 1)
    return normalized
