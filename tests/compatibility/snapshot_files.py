"""Compares values with the files in `snapshots/`, and rewrites those files if UPDATE_SNAPSHOTS is set."""

import difflib
import json
import os
from pathlib import Path

SNAPSHOT_DIRECTORY = Path(__file__).with_name("snapshots")
SHOULD_UPDATE = bool(os.environ.get("UPDATE_SNAPSHOTS"))
MAX_LINE_LENGTH = 160


def format_json(value, indent="", prefix_length=0):
    """Return JSON with sorted keys, in which a value that fits on one line is not split."""
    text = json.dumps(value, sort_keys=True)
    if len(indent) + prefix_length + len(text) <= MAX_LINE_LENGTH or not isinstance(value, dict | list):
        return text
    inner_indent = indent + "  "
    if isinstance(value, list):
        brackets, lines = "[]", [format_json(element, inner_indent) for element in value]
    else:
        brackets = "{}"
        lines = [f"{json.dumps(key)}: {format_json(value[key], inner_indent, len(key) + 4)}" for key in sorted(value)]
    body = ",\n".join(inner_indent + line for line in lines)
    return f"{brackets[0]}\n{body}\n{indent}{brackets[1]}"


def read_snapshot(name):
    return json.loads((SNAPSHOT_DIRECTORY / f"{name}.json").read_text())


def assert_matches_snapshot(name, value):
    path, actual = SNAPSHOT_DIRECTORY / f"{name}.json", format_json(value) + "\n"
    if SHOULD_UPDATE:
        path.write_text(actual)
    diff = "\n".join(difflib.unified_diff(path.read_text().splitlines(), actual.splitlines(), path.name, "actual"))
    if diff:
        raise AssertionError(
            f"{diff}\n\nIf this change is intended, run: UPDATE_SNAPSHOTS=1 pytest tests/compatibility"
        )
