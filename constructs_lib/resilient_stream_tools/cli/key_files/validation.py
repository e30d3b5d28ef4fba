"""Validate the entries of a key file, and find the ids that have no item in the table.

Such an id is sent as a delete, and a misparsed line is indistinguishable from one.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import BinaryIO, NamedTuple

from resilient_stream_runtime.model.chunks import chunk_by_count
from resilient_stream_runtime.model.item_ids import format_item_id, parse_keys
from resilient_stream_runtime.model.values import Image
from resilient_stream_runtime.ports import SourceTable

from ...operations import BadRequest
from ...operations.spool import Spool
from .formats import Entry, iter_entries
from .json_stream import KeyFileError

MAX_FILE_BYTES = 100_000_000
MAX_KEY_COUNT = 3_000_000  # More than `MAX_FILE_BYTES` of UUIDs.

_MAX_ID_LENGTH = 8192  # Above any valid id, escapes included. Splitting an id can take quadratic time.
_MAX_PROBLEM_COUNT = 5
_KEYS_PER_READ = 100

_AMBIGUOUS_ID_HINT = (
    "Remove everything but the ids, or add a CSV header with {key_names} and format those columns as text. "
    "To delete an id exactly as it is shown, put it in double quotes."
)

_PLAIN_ID = re.compile(
    r"""
    (?! [A-Z] ([a-z]+ | [A-Z]+) \Z )                        # not a capitalized word, such as a heading or "Total"
    (?! (?i: (\w+[_-])? (id|key|sku|pk) s? ) \Z )           # not the heading of a key column, such as "product_id"
    (?! \d{1,3} (\.\d{3})+ \Z | [\d.]+ E\+ \d+ \Z )         # not a number that a spreadsheet has formatted
    \w ( [\w.@#/+-] | (?<=\d\d) : (?=\d\d) )* (?<=\w)       # one token, with a colon only in a time of day
    """,
    re.VERBOSE,
)


class AbsentId(NamedTuple):
    location: str
    item_id: str


class KeyFile(NamedTuple):
    item_ids: list[str]  # Distinct, in the order of the file.
    absent_ids: Spool[AbsentId]  # Those that have no item in the table.


def read_key_file(
    file: BinaryIO, table: SourceTable, on_progress: Callable[[int], object] = lambda _id_count: None
) -> KeyFile:
    """Parse `file`, or raise `BadRequest` with its first problems. Each id costs one consistent read of `table`."""
    file_name = str(getattr(file, "name", "The input"))
    content = file.read(MAX_FILE_BYTES + 1)
    if len(content) > MAX_FILE_BYTES:
        raise BadRequest(f"{file_name} exceeds the limit of {MAX_FILE_BYTES // 10**6} MB. Split it into several files.")
    validator = _KeyValidator(table, on_progress)
    try:
        # This pass reads no item, so a file that is malformed or has too many keys costs no requests.
        if any(islice(iter_entries(content, table.get_key_types()), MAX_KEY_COUNT, None)):
            raise BadRequest(f"{file_name} exceeds the limit of {MAX_KEY_COUNT:,} keys. Split it into several files.")
        problems = list(
            islice(validator.iter_problems(iter_entries(content, table.get_key_types())), _MAX_PROBLEM_COUNT)
        )
    except UnicodeDecodeError:
        raise BadRequest(f"{file_name} is not UTF-8 text. Save it as UTF-8.") from None
    except KeyFileError as error:
        problems = [str(error)]
    if validator.has_ambiguous_id:
        problems.append(_AMBIGUOUS_ID_HINT.format(key_names=", ".join(table.get_key_types())))
    if problems:
        raise BadRequest(f"{file_name}, {' '.join(problems)} Nothing was sent.")
    if not validator.item_ids:
        raise BadRequest(f"{file_name} has no keys. Use one id per line, CSV with a header, or JSON.")
    return KeyFile(list(validator.item_ids), validator.absent_ids)


class _KeyValidator:
    def __init__(self, table: SourceTable, on_progress: Callable[[int], object]) -> None:
        self.item_ids: dict[str, None] = {}
        self.absent_ids: Spool[AbsentId] = Spool()
        self.has_ambiguous_id = False
        self._table = table
        self._key_types = table.get_key_types()
        self._on_progress = on_progress

    def iter_problems(self, entries: Iterable[Entry]) -> Iterator[str]:
        for chunk in chunk_by_count(entries, _KEYS_PER_READ):
            new_entries: dict[str, tuple[Entry, Image]] = {}
            for entry in chunk:
                try:
                    keys = self._parse_keys(entry)
                except ValueError as error:
                    yield f"{entry.location}: {error}"
                    continue
                if (item_id := format_item_id(keys)) not in self.item_ids:
                    self.item_ids[item_id] = None
                    new_entries[item_id] = entry, keys
            if new_entries:
                yield from self._check_presence(new_entries)
            self._on_progress(len(self.item_ids))

    def _parse_keys(self, entry: Entry) -> Image:
        if isinstance(entry.key, str) and len(entry.key) > _MAX_ID_LENGTH:
            raise ValueError(f"{entry.key[:40]!r}… cannot be an item id: it has {len(entry.key):,} characters.")
        return parse_keys(entry.key, self._key_types)

    def _check_presence(self, entries: dict[str, tuple[Entry, Image]]) -> Iterator[str]:
        items = self._table.read([keys for _, keys in entries.values()])
        for item_id, (entry, keys) in entries.items():
            if item_id in items:
                continue
            if _is_unambiguous(entry, keys):
                self.absent_ids.add(AbsentId(entry.location, item_id))
            else:
                self.has_ambiguous_id = True
                yield f"{entry.location}: {item_id[:60]!r} has no item in the table, and is not a plain id."


def _is_unambiguous(entry: Entry, keys: Image) -> bool:
    """Return True if `entry` may be sent as a delete: each of its unquoted strings matches `_PLAIN_ID`.

    Numbers and binary values have been validated by their type. Tab-separated text may be a row with no header.
    """
    strings = (keys[name]["S"] for name in entry.unquoted_attributes if "S" in keys[name])
    return not entry.is_tab_separated and all(map(_PLAIN_ID.fullmatch, strings))
