"""The JSON Lines format that `resilient-stream export` and `rescue` write, and that the test kit reads."""

from __future__ import annotations

import io
import json
from collections.abc import Iterable, Iterator
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

from resilient_stream_runtime import ChangeKind
from resilient_stream_runtime.model.errors import Cause
from resilient_stream_runtime.model.json_depth import MAX_JSON_DEPTH, is_nested_too_deeply
from resilient_stream_runtime.model.record import StreamRecord
from resilient_stream_runtime.model.values import JsonObject, decode_image

EXPORT_FORMAT = 1

# `read_export` loads all dead letters into memory, where each JSON value takes up to 200 bytes besides its text.
MAX_EXPORT_BYTES = 200_000_000
MAX_EXPORT_VALUE_COUNT = 6_000_000
MAX_LINE_LENGTH = 8_000_000  # Lambda cannot deliver a record of over 6 MB.

_FORMAT_HINT = "Pass the output of `resilient-stream export`: one JSON object per line, in UTF-8."
_SIZE_HINT = "Split it by lines, or export with --limit or --cause."


class ExportedLetter(NamedTuple):
    item_id: str
    cause: dict[str, Any]
    record: JsonObject


def serialize_cause(cause: Cause) -> dict[str, str]:
    return {key: getattr(cause, key) for key in ("kind", "type", "message", "at", "traceback")}


def build_export_line(cause: Cause, record: StreamRecord) -> dict[str, Any]:
    return {"format": EXPORT_FORMAT, "item_id": record.item_id, "cause": serialize_cause(cause), "record": record.raw}


def read_export(path: str | PathLike[str]) -> list[ExportedLetter]:
    """Return the dead letters at `path`, in file order. Raises `ValueError` for a malformed or oversized file."""
    with Path(path).open("rb") as file:
        content = file.read(MAX_EXPORT_BYTES + 1)
    if len(content) > MAX_EXPORT_BYTES:
        raise ValueError(f"{path} exceeds the limit of {MAX_EXPORT_BYTES // 10**6} MB. {_SIZE_HINT}")
    # One of these precedes each value in an object or an array, so this is an upper bound that needs no parsing.
    if sum(map(content.count, b",{[")) > MAX_EXPORT_VALUE_COUNT:
        raise ValueError(f"{path} exceeds the limit of about {MAX_EXPORT_VALUE_COUNT:,} JSON values. {_SIZE_HINT}")
    dead_letters = list(parse_export_lines(io.TextIOWrapper(io.BytesIO(content), encoding="utf-8-sig"), str(path)))
    if not dead_letters:  # A test that loaded nothing would pass vacuously.
        raise ValueError(f"{path} has no dead letters. Check that the export succeeded and that its filters match.")
    return dead_letters


def parse_export_lines(lines: Iterable[str], file_name: str) -> Iterator[ExportedLetter]:
    try:
        for line_number, line in enumerate(lines, 1):  # noqa: B007 (the error messages use it)
            if line.strip():
                yield _parse_line(line)
    except UnicodeDecodeError as error:
        raise ValueError(f"{file_name} is not UTF-8 text. {_FORMAT_HINT}") from error
    except (json.JSONDecodeError, RecursionError) as error:
        raise ValueError(f"{file_name}, line {line_number}: not a complete JSON object. {_FORMAT_HINT}") from error
    except ValueError as error:
        raise ValueError(f"{file_name}, line {line_number}: {error}. {_FORMAT_HINT}") from error


def _parse_line(line: str) -> ExportedLetter:
    if len(line) > MAX_LINE_LENGTH:
        raise ValueError(f"the line exceeds the limit of {MAX_LINE_LENGTH:,} characters")
    if is_nested_too_deeply(document := json.loads(line)):
        raise ValueError(f"the JSON is nested more than {MAX_JSON_DEPTH} levels deep")
    match document:
        case {"format": version} if version != EXPORT_FORMAT:
            raise ValueError(f"the format is {version!r:.20}, and this release reads format {EXPORT_FORMAT}")
        case {"format": _, "item_id": str(item_id), "cause": dict(cause), "record": dict(record)}:
            _validate_record(record)
            return ExportedLetter(item_id, cause, record)
    raise ValueError('a dead letter needs "format", "item_id", "cause" and "record"')


def _validate_record(raw: JsonObject) -> None:
    try:
        record = StreamRecord(raw)
        if record.event_name not in list(ChangeKind):
            raise ValueError("eventName must be INSERT, MODIFY or REMOVE")
        int(record.sequence_number), record.created_at
        for name in ("Keys", "NewImage", "OldImage"):  # Not through `record`, which reads a null image as absent.
            decode_image(raw["dynamodb"].get(name, {}))
        if not record.item_id:
            raise KeyError("Keys")
    except KeyError as error:
        raise ValueError(f"the stream record has no {error}") from error
    except (ValueError, TypeError, AttributeError, ArithmeticError) as error:
        raise ValueError(f"the stream record has a malformed value ({error!s:.100})") from error
