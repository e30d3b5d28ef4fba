"""Format values for display in a terminal."""

from __future__ import annotations

from datetime import UTC, datetime


def escape_unprintable(text: str) -> str:
    """Escape control characters. Keys and causes come from the table's writers, and must not control the terminal."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in text)


def escape_to_ascii(text: str) -> str:
    """Normalize `text` so that it equals what any terminal displayed for it, which an operator may paste."""
    return escape_unprintable(text).encode("ascii", "backslashreplace").decode()


def format_duration(seconds: float) -> str:
    for unit, unit_seconds in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * unit_seconds:
            return f"{seconds / unit_seconds:.0f} {unit}"
    return f"{max(0, seconds):.0f} s"


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_timestamp(timestamp: float | None) -> str | None:
    return None if timestamp is None else f"{datetime.fromtimestamp(timestamp, UTC):%Y-%m-%dT%H:%M:%SZ}"
