"""A page is one stored row with entries of one sequence: all that a key gained in one batch, up to a size limit."""

from __future__ import annotations

import json
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ..model.errors import BLOCKED_CAUSE, Cause
from ..model.record import StreamRecord
from ..model.values import JsonObject, encode_json
from .backend import FORMAT, Key, Row, Write, create_token
from .entries import DeadLetter, EntryType
from .serialization import PAGE, deserialize_cause, deserialize_fields, dump_data, serialize_cause, serialize_fields
from .state import DirtyMarker

# Removing some of a page's entries rewrites the others, so pages stay small.
_MAX_PAGE_ENTRIES = 100
_MAX_PAGE_BYTES = 250_000
# A row takes 400 KB, and a transaction writes 500 KB a second to one partition. So only a small page is stored in its
# own row. Others go to rows in different partitions, in the same transaction, so no part is ever orphaned.
_MAX_INLINE_BYTES = 3000
_PART_BYTES = 150_000


class _PageData(NamedTuple):
    name: str
    part_count: int  # Includes the page's own row.
    size: int  # Uncompressed.
    entry_count: int = 1


class NewPage:
    """The rows for `dead_letters`, complete except for the offset. For a dirty item, only those of its last image."""

    def __init__(self, dead_letters: Sequence[DeadLetter], encoded_entries: Sequence[bytes]) -> None:
        self.dead_letters = dead_letters
        self.first = dead_letters[0]
        self.name = create_token()
        if self.first.entry_type is EntryType.DIRTY:
            image = zlib.compress(encode_json(self.first.payload)) if self.first.payload else b""
            self.part_writes = _build_part_writes(self.name, image)
        else:
            self._row, self.part_writes = _serialize_page(self.name, encoded_entries)

    def build_writes(self, offset: int) -> list[Write]:
        first = self.first
        if first.entry_type is EntryType.DIRTY:
            return self.part_writes
        if first.entry_type is EntryType.ORDERED:
            key = build_ordered_key(first.sequence_id, offset)
        else:  # Intake stores batches in any order, so these sort by creation time and sequence number.
            key = first.sequence_id, build_abandoned_prefix(first.version, first.sequence_number) + self.name
        return [Write(key, self._row._replace(key=key)), *self.part_writes]


def paginate(dead_letters: Iterable[DeadLetter]) -> Iterator[NewPage]:
    """Group the ordered entries by sequence. The first page has the first of `dead_letters`."""
    groups: dict[object, list[DeadLetter]] = {}
    for index, dead_letter in enumerate(dead_letters):
        is_ordered = dead_letter.entry_type is EntryType.ORDERED
        groups.setdefault(dead_letter.sequence_id if is_ordered else index, []).append(dead_letter)
    for group in groups.values():
        start, size = 0, 0
        encoded: list[bytes] = []
        for index, dead_letter in enumerate(group):
            content = _encode_entry(index, dead_letter.identity, dead_letter.cause, dead_letter.payload)
            if encoded and (len(encoded) == _MAX_PAGE_ENTRIES or size + len(content) > _MAX_PAGE_BYTES):
                yield NewPage(group[start:index], encoded)
                start, size, encoded = index, 0, []
            encoded.append(content)
            size += len(content)
        yield NewPage(group[start:], encoded)


class Page:
    """A stored page, without the content of its parts."""

    def __init__(self, row: Row) -> None:
        self.row = row
        self._data = json.loads(row.data)
        name, part_count, self.size, self.entry_count = _PageData(**deserialize_fields(self._data, PAGE))
        self.sequence_id = row.key[0]
        entry_type, _, position = row.key[1].partition("#")
        self.offset = int(position) if entry_type == EntryType.ORDERED else None
        self.part_keys = [_build_part_key(name, number) for number in range(1, part_count)]

    def decode(self, parts: Mapping[Key, Row]) -> list[Entry]:
        content = json.loads(zlib.decompress(self.row.body + b"".join(parts[key].body for key in self.part_keys)))
        if self.row.format == 1:  # It has one entry, whose other fields are in `data`.
            content = [self._data | {"number": 0, "payload": content}]
        return [
            Entry(
                self,
                fields["number"],
                fields["identity"],
                deserialize_cause(fields["cause"]) if "cause" in fields else BLOCKED_CAUSE,
                fields["payload"],
            )
            for fields in content
        ]

    def build_rewrite(self, entries: Sequence[Entry]) -> list[Write]:
        """Return the writes after which this page has only `entries`. With none, it is deleted."""
        key, deletes = self.row.key, _build_part_deletes(self.part_keys, self.size)
        if not entries:
            return [Write(key, None, deleted_bytes=self.row.size), *deletes]
        encoded = [_encode_entry(entry.number, entry.identity, entry.cause, entry.payload) for entry in entries]
        row, part_writes = _serialize_page(create_token(), encoded)
        return [Write(key, row._replace(key=key)), *part_writes, *deletes]


@dataclass(eq=False, slots=True)
class Entry:
    """A stored change or notice."""

    page: Page
    number: int
    """Unique within its page, and unchanged by a rewrite."""
    identity: str
    """The same for every copy of a record."""
    cause: Cause
    payload: JsonObject

    @property
    def key(self) -> tuple[Key, int]:
        return self.page.row.key, self.number

    @property
    def sequence_id(self) -> str:
        return self.page.sequence_id

    @property
    def is_ordered(self) -> bool:
        return self.page.offset is not None

    @property
    def sequence_number(self) -> int:
        """Zero for a notice, unless it is a quarantined change."""
        return int(self.identity.partition("/")[2] or 0)

    @property
    def record(self) -> StreamRecord:
        return StreamRecord(self.payload)


def _encode_entry(number: int, identity: str, cause: Cause, payload: JsonObject) -> bytes:
    fields = {"number": number, "identity": identity, "payload": payload}
    return encode_json(fields if cause == BLOCKED_CAUSE else fields | {"cause": serialize_cause(cause)})


def _serialize_page(name: str, encoded_entries: Sequence[bytes]) -> tuple[Row, list[Write]]:
    """Return the page's own row, without a key, and the writes of its parts."""
    content = b"[" + b",".join(encoded_entries) + b"]"
    compressed = zlib.compress(content)
    is_inline = len(compressed) <= _MAX_INLINE_BYTES
    part_writes = [] if is_inline else _build_part_writes(name, compressed)
    data = dump_data(serialize_fields(_PageData(name, 1 + len(part_writes), len(content), len(encoded_entries)), PAGE))
    return Row(("", ""), data, compressed if is_inline else b"", format=FORMAT), part_writes


def build_ordered_key(sequence_id: str, offset: int) -> Key:
    return sequence_id, f"{EntryType.ORDERED}#{offset:012}"


def build_abandoned_prefix(version: int, sequence_number: str) -> str:
    """Return the sort key prefix that all abandoned copies of one record share."""
    return f"{EntryType.ABANDONED}#{version:012}#{sequence_number:0>40}#"


def list_image_keys(marker: DirtyMarker) -> list[Key]:
    return [_build_part_key(marker.image_name, index + 1) for index in range(marker.image_part_count)]


def build_image_deletes(marker: DirtyMarker) -> list[Write]:
    return _build_part_deletes(list_image_keys(marker), marker.item_bytes)


def decode_image(bodies: Iterable[bytes]) -> JsonObject:
    payload: JsonObject = json.loads(zlib.decompress(b"".join(bodies)))
    return payload


def _build_part_key(name: str, number: int) -> Key:
    return f"part#{name}#{number}", "part"


def _build_part_writes(name: str, content: bytes) -> list[Write]:
    rows = (
        Row(_build_part_key(name, number), "{}", content[start : start + _PART_BYTES])
        for number, start in enumerate(range(0, len(content), _PART_BYTES), 1)
    )
    return [Write(row.key, row) for row in rows]


def _build_part_deletes(keys: Iterable[Key], uncompressed_bytes: int) -> list[Write]:
    return [Write(key, None, deleted_bytes=min(uncompressed_bytes, _PART_BYTES)) for key in keys]
