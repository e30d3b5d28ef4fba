"""Limits the nesting of parsed JSON. `json` accepts depths at which copying or pickling raises `RecursionError`."""

# DynamoDB nests attributes up to 32 levels deep, and each takes two levels of JSON.
MAX_JSON_DEPTH = 100


def is_nested_too_deeply(value: object) -> bool:
    """Return True if `value` has more than `MAX_JSON_DEPTH` levels."""
    level = [value]
    for _ in range(MAX_JSON_DEPTH):
        level = [
            child
            for parent in level
            if isinstance(parent, dict | list)
            for child in (parent.values() if isinstance(parent, dict) else parent)
        ]
        if not level:
            return False
    return True
