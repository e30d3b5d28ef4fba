"""A disk-backed collection, whose memory use does not grow with the number of entries."""

from __future__ import annotations

import pickle
import sqlite3
import weakref
from collections.abc import Iterable, Iterator
from typing import Generic, TypeVar

T = TypeVar("T")


class Spool(Generic[T]):
    """Iterates by `sort_key`, then in insertion order. The entries are in an anonymous temporary file."""

    def __init__(self, entries: Iterable[T] = ()) -> None:
        self._length = 0
        self._database = sqlite3.connect("", check_same_thread=False)
        weakref.finalize(self, self._database.close)
        self._database.execute("CREATE TABLE entries (key UNIQUE, sort_key, entry)")
        for entry in entries:
            self.add(entry)

    def add(self, entry: T, *, sort_key: str = "", key: str | None = None) -> bool:
        """Insert `entry`. Return False if it replaced an entry with the same `key`."""
        is_new = key is None or key not in self
        self._length += is_new
        self._database.execute("REPLACE INTO entries VALUES (?, ?, ?)", (key, sort_key, pickle.dumps(entry)))
        return is_new

    def truncate(self, length: int) -> None:
        retained_rows = "SELECT rowid FROM entries ORDER BY sort_key, rowid LIMIT ?"
        self._database.execute(f"DELETE FROM entries WHERE rowid NOT IN ({retained_rows})", (length,))
        self._length = min(length, self._length)

    def __contains__(self, key: str) -> bool:
        return bool(self._database.execute("SELECT 1 FROM entries WHERE key = ?", (key,)).fetchone())

    def __getitem__(self, key: str) -> T:
        entry: T = pickle.loads(self._database.execute("SELECT entry FROM entries WHERE key = ?", (key,)).fetchone()[0])
        return entry

    def __iter__(self) -> Iterator[T]:
        for (entry,) in self._database.execute("SELECT entry FROM entries ORDER BY sort_key, rowid"):
            yield pickle.loads(entry)

    def __len__(self) -> int:
        return self._length
