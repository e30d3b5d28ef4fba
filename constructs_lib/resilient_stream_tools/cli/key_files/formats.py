"""Parse the three formats of a key file: a JSON document, CSV with a header, and one item on each line."""

from __future__ import annotations

import csv
import io
import json
import re
from collections.abc import Collection, Iterator, Mapping
from decimal import Decimal
from itertools import islice
from typing import Any, NamedTuple, TextIO

from resilient_stream_runtime.model.values import Image

from ...key_selection import to_image
from .json_stream import JsonStream, KeyFileError

KeyTypes = Mapping[str, str]

# Limits a line, a CSV row or a JSON value. An item has at most 400 KB, and a page of `--output text` at most 1 MB.
MAX_ENTRY_LENGTH = 4_000_000

_MAX_HEADER_LINE_NUMBER = 10
_DELIMITERS = ",;\t|"
_COMMENT = re.compile(r"(#|//)+(\s|$)")
_PLAIN_NUMBER = re.compile(r"-?\d+(\.\d+)?")
_GROUPED_NUMBER = re.compile(r"-?[1-9]\d{0,2}\.\d{3}")


class Entry(NamedTuple):
    location: str
    key: str | Image
    unquoted_attributes: Collection[str] = ()
    is_tab_separated: bool = False


def iter_entries(content: bytes, key_types: KeyTypes) -> Iterator[Entry]:
    """Raises `KeyFileError` or `UnicodeDecodeError`, also during iteration."""
    if _is_single_document(content):
        return _iter_document_entries(JsonStream(_open_text(content), MAX_ENTRY_LENGTH), key_types)
    if header := _find_header(content, key_types):
        return _iter_csv_entries(content, header, key_types)
    return _iter_line_entries(content, key_types)


def _open_text(content: bytes) -> TextIO:
    return io.TextIOWrapper(io.BytesIO(content), encoding="utf-8-sig")


def _iter_lines(content: bytes) -> Iterator[str]:
    for line_number, line in enumerate(_open_text(content), 1):
        if len(line) > MAX_ENTRY_LENGTH:
            raise KeyFileError(f"line {line_number}: it exceeds the limit of {MAX_ENTRY_LENGTH:,} characters.")
        yield line


def _is_single_document(content: bytes) -> bool:
    """Return False for JSON Lines, in which the first line is a complete value and more lines follow."""
    lines = filter(None, map(str.strip, _open_text(content)))
    first_line = next(lines, "")
    if not first_line.startswith(("{", "[")):
        return False
    try:
        json.loads(first_line[:MAX_ENTRY_LENGTH])
    except (ValueError, RecursionError):
        return True
    return next(lines, None) is None


def _iter_document_entries(stream: JsonStream, key_types: KeyTypes) -> Iterator[Entry]:
    """Parse the output of `aws dynamodb scan` or `query`, whole or through `--query`."""
    if stream.peek_character() == "[":
        yield from _iter_array_entries(stream, key_types)
    else:
        yield from _iter_object_entries(stream, key_types)
    stream.require_end()


def _iter_array_entries(stream: JsonStream, key_types: KeyTypes) -> Iterator[Entry]:
    for entry_number, value in enumerate(stream.iter_elements(), 1):
        yield _build_json_entry(f"line {stream.line_number}, entry {entry_number}", value, key_types)


def _iter_object_entries(stream: JsonStream, key_types: KeyTypes) -> Iterator[Entry]:
    """The object is a response with `Items`, or else one item."""
    location = f"line {stream.line_number}"
    members: dict[str, Any] = {}
    has_items = False
    start_offset = stream.offset
    for name in stream.iter_names():
        if name == "Items" and stream.peek_character() == "[":
            yield from _iter_array_entries(stream, key_types)
            has_items, start_offset = True, stream.offset
        else:
            members[name] = stream.read_value()
            stream.check_length(stream.offset - start_offset)
    if not has_items:
        yield _build_json_entry(location, members, key_types)
    elif members.get("NextToken") or members.get("LastEvaluatedKey"):
        raise KeyFileError("at its end: it is only one page. Scan again, without --max-items or --no-paginate.")


def _build_json_entry(location: str, value: Any, key_types: KeyTypes) -> Entry:
    """`value` is an id, an attribute value, or an item with at least its key attributes."""
    if isinstance(value, str):
        return Entry(location, value)
    if isinstance(value, dict) and not key_types.keys() <= value.keys():
        value = value.get("Item") or value.get("Keys") or value.get("Key") or value
    if len(key_types) == 1 and _is_key_attribute(value):
        value = dict.fromkeys(key_types, value)
    if not (isinstance(value, dict) and all(_is_key_attribute(value.get(name)) for name in key_types)):
        raise KeyFileError(f"{location}: this is not a key of this table, which needs {', '.join(key_types)}.")
    try:
        return Entry(location, to_image({name: value[name] for name in key_types}))
    except ValueError as error:
        raise KeyFileError(f"{location}: {error!s:.200}") from None


def _is_key_attribute(value: Any) -> bool:
    """Return True for a string or a number, plain or in DynamoDB's JSON."""
    if isinstance(value, dict) and value.keys() in ({"S"}, {"N"}, {"B"}):
        (value,) = value.values()
    return isinstance(value, str | Decimal)


class _Header(NamedTuple):
    line_number: int
    delimiter: str
    column_count: int
    key_columns: dict[str, int]


def _find_header(content: bytes, key_types: KeyTypes) -> _Header | None:
    """Find the first line that names every key attribute. Only a header of several columns may follow a title."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ENTRY_LENGTH))
    is_first = True
    for line_number, line in enumerate(islice(_iter_lines(content), _MAX_HEADER_LINE_NUMBER), 1):
        if not line.strip() or _COMMENT.match(line) or line.lstrip().startswith("{"):
            continue
        for delimiter in _DELIMITERS:
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
            columns = {name: _find_columns(name, cells) for name in key_types}
            if all(columns.values()) and (is_first or len(cells) > 1):
                if any(len(indexes) > 1 for indexes in columns.values()):
                    raise KeyFileError(f"line {line_number}: two columns have a key attribute's name. Rename one.")
                key_columns = {name: indexes[0] for name, indexes in columns.items()}
                return _Header(line_number, delimiter, len(cells), key_columns)
        is_first = False
    return None


def _find_columns(name: str, cells: list[str]) -> list[int]:
    """The DynamoDB console can write headings such as `id (S)`."""
    headings = [cell.strip() for cell in cells]
    headings = [heading[:-4] if heading.endswith((" (S)", " (N)", " (B)")) else heading for heading in headings]
    exact = [index for index, heading in enumerate(headings) if heading == name]
    return exact or [index for index, heading in enumerate(headings) if heading.casefold() == name.casefold()]


def _iter_rows(content: bytes, header: _Header) -> Iterator[tuple[str, list[str], str]]:
    """Yield each row's location, cells and source text. `csv` does not report which cells were quoted."""
    row_text = io.StringIO()
    line_number = header.line_number + 1

    def iter_recorded_lines() -> Iterator[str]:
        for line in islice(_iter_lines(content), header.line_number, None):
            row_text.write(line)
            if row_text.tell() > MAX_ENTRY_LENGTH:
                raise csv.Error(f"the row exceeds the limit of {MAX_ENTRY_LENGTH:,} characters")
            yield line

    reader = csv.reader(iter_recorded_lines(), delimiter=header.delimiter, skipinitialspace=True, strict=True)
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                yield f"line {line_number}", cells, row_text.getvalue()
            row_text = io.StringIO()
            line_number = header.line_number + reader.line_num + 1
    except csv.Error as error:
        raise KeyFileError(f"line {line_number}: this is not CSV ({error}). Check its quotes.") from None


def _iter_csv_entries(content: bytes, header: _Header, key_types: KeyTypes) -> Iterator[Entry]:
    # Only commas between columns show that the file's locale has a decimal point.
    has_decimal_point = header.delimiter == "," and header.column_count > 1
    for location, cells, row_text in _iter_rows(content, header):
        if _COMMENT.match(cells[0]) and (len(cells) < header.column_count or header.column_count == 1):
            continue
        if len(cells) < header.column_count or "".join(cells[header.column_count :]).strip():
            raise KeyFileError(f"{location}: it has {len(cells)} cells, and the header has {header.column_count}.")
        key_cells = {name: cells[column] for name, column in header.key_columns.items()}
        if all(_find_columns(name, [cell]) for name, cell in key_cells.items()):
            continue  # Concatenated files repeat their header.
        keys = {
            name: _parse_cell(location, cell.strip(), key_types[name], has_decimal_point)
            for name, cell in key_cells.items()
        }
        yield Entry(location, keys, [name for name, cell in key_cells.items() if _quote_cell(cell) not in row_text])


def _quote_cell(cell: str) -> str:
    return '"' + cell.replace('"', '""') + '"'


def _parse_cell(location: str, text: str, attribute_type: str, has_decimal_point: bool) -> dict[str, str]:
    if not text:
        raise KeyFileError(f"{location}: a key's cell is empty.")
    if attribute_type == "N" and not _PLAIN_NUMBER.fullmatch(text):
        raise KeyFileError(f"{location}: {text[:60]!r} is not a plain number. Save the column as text.")
    if attribute_type == "N" and not has_decimal_point:
        _reject_grouped_number(location, text, decimal_spelling=f"{text}0")
    return {attribute_type: text}


def _reject_grouped_number(location: str, text: str, decimal_spelling: str) -> None:
    """The table may have both 1.234 and 1234, so a lookup cannot resolve this ambiguity."""
    if _GROUPED_NUMBER.fullmatch(text):
        raise KeyFileError(
            f"{location}: the point in {text!r} may be a thousands separator. "
            f"Write {text.replace('.', '')}, or {decimal_spelling} for a decimal fraction."
        )


def _iter_line_entries(content: bytes, key_types: KeyTypes) -> Iterator[Entry]:
    for line_number, line in enumerate(map(str.strip, _iter_lines(content)), 1):
        if not line or _COMMENT.match(line):
            continue
        location = f"line {line_number}"
        if line.startswith(("{", "[", '"')):
            stream = JsonStream(io.StringIO(line), MAX_ENTRY_LENGTH, line_number)
            value = stream.read_value()
            stream.require_end()
            yield _build_json_entry(location, value, key_types)
        elif "\t" in line:
            for key in _split_text_output(line, key_types):
                yield Entry(location, key, unquoted_attributes=key_types, is_tab_separated=True)
        else:
            if "N" in key_types.values():
                _reject_grouped_number(location, line, decimal_spelling=f'"{line.rstrip("0").rstrip(".")}"')
            yield Entry(location, line, unquoted_attributes=key_types)


def _split_text_output(line: str, key_types: KeyTypes) -> list[str] | list[Image]:
    """`--output text` puts a page's ids on one line, or an item's two key attributes."""
    cells = line.split("\t")
    if len(cells) != len(key_types):
        return cells
    return [{name: {key_types[name]: cell} for name, cell in zip(key_types, cells, strict=True)}]
