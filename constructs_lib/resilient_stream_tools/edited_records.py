"""Reads the one edited record that `replay --record` takes."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Iterator
from os import PathLike
from pathlib import Path
from typing import Any

from resilient_stream_runtime.model.json_depth import MAX_JSON_DEPTH, is_nested_too_deeply
from resilient_stream_runtime.model.values import JsonObject, encode_json

EditedRecord = str | PathLike[str] | JsonObject
"""A file's path, or its parsed content: the output of `export` or `show --json`, or a stream record."""

_MAX_FILE_BYTES = 50_000_000
_MAX_RECORD_BYTES = 6_000_000  # Lambda's limit for a request.
_FORMAT_HINT = "Edit the output of `resilient-stream show --key KEY --limit 1 --json`, or one line of `export`."


def load_edited_record(source: EditedRecord) -> JsonObject:
    """Return the stream record in `source`. Raises `ValueError` unless it has exactly one."""
    name, document = ("record", source) if isinstance(source, dict) else (str(source), _parse_file(Path(source)))
    if is_nested_too_deeply(document):
        raise ValueError(f"{name} is nested more than {MAX_JSON_DEPTH} levels deep. {_FORMAT_HINT}")
    records = list(_iter_records(document))
    if not records:
        raise ValueError(f"{name} has no stream record. {_FORMAT_HINT}")
    if len(records) > 1:
        raise ValueError(f"{name} has {len(records):,} records. Keep only the failing one. {_FORMAT_HINT}")
    if len(encode_json(records[0])) > _MAX_RECORD_BYTES:
        raise ValueError(f"{name} has a record of over {_MAX_RECORD_BYTES:,} bytes, which Lambda cannot deliver.")
    return records[0]


def _parse_file(path: Path) -> Any:
    try:
        with path.open("rb") as file:
            content = file.read(_MAX_FILE_BYTES + 1)
    except OSError as error:
        raise ValueError(f"Cannot read {path}: {error.strerror}.") from error
    if len(content) > _MAX_FILE_BYTES:
        raise ValueError(f"{path} exceeds the limit of {_MAX_FILE_BYTES // 10**6} MB. {_FORMAT_HINT}")
    try:
        return json.loads(content, object_pairs_hook=_build_object)
    except json.JSONDecodeError as error:
        if error.msg == "Extra data" and error.doc[error.pos] in "{[":
            problem = f"another record starts on line {error.lineno}. Keep only the failing one"
        else:
            problem = f"invalid JSON at line {error.lineno}, column {error.colno} ({error.msg})"
        raise ValueError(f"{path}: {problem}. {_FORMAT_HINT}") from error
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not Unicode text. Save it as UTF-8.") from error
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path}: {error}. {_FORMAT_HINT}") from error


def _build_object(pairs: list[tuple[str, Any]]) -> JsonObject:
    """By default, `json` would silently keep the last of two values."""
    for name, count in Counter(name for name, _ in pairs).items():
        if count > 1:
            raise ValueError(f"the name {name!r:.60} occurs {count} times in one object")
    return dict(pairs)


def _iter_records(document: Any) -> Iterator[JsonObject]:
    match document:
        case {"dynamodb": _}:
            yield document
        case {"record": members} | {"Records": members}:
            yield from _iter_records(members)
        case {"held_letters": ordered, "kept_letters": abandoned}:
            yield from _iter_records(ordered or abandoned)
        case list():
            for member in document:
                yield from _iter_records(member)
