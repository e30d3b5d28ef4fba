"""Like the test kit's `memory_adapters`, but with no data on the Python heap, so only replay's memory is measured."""

from __future__ import annotations

import pickle
import sqlite3
from collections.abc import Iterator, Sequence

from resilient_stream_runtime.model.item_ids import format_item_id
from resilient_stream_runtime.model.values import Image
from resilient_stream_runtime.store.backend import ABSENT, Key, Row, Write

_PAGE_SIZE = 32  # `MeteredBackend` regroups the results into the pages that replay would hold in memory.


class SqliteBackend:
    def __init__(self) -> None:
        self._db = sqlite3.connect(":memory:")
        self._db.execute("CREATE TABLE rows (pk, sk, index_partition, due_at, row, PRIMARY KEY (pk, sk))")
        self._db.execute("CREATE INDEX by_due ON rows (index_partition, due_at, pk) WHERE index_partition IS NOT NULL")

    def read(self, keys: Sequence[Key]) -> dict[Key, Row]:
        matches = (self._db.execute("SELECT row FROM rows WHERE pk = ? AND sk = ?", key).fetchone() for key in keys)
        return {row.key: row for row in (pickle.loads(match[0]) for match in matches if match)}

    def query(self, partition: str, prefix: str) -> Iterator[Row]:
        return self._paginate("pk = ? AND sk < ?", (partition, prefix + "~"), "sk", (prefix,))

    def query_due(self, index_partition: str, until: int, latest_first: bool) -> Iterator[Row]:
        if latest_first:
            return self._paginate(
                "index_partition = ?", (index_partition,), "due_at, pk", (until + 1, ""), descending=True
            )
        return self._paginate("index_partition = ? AND due_at <= ?", (index_partition, until), "due_at, pk", (-1, ""))

    def scan_index(self) -> Iterator[Row]:
        return self._paginate("index_partition IS NOT NULL", (), "index_partition, due_at, pk", ("", -1, ""))

    def scan_table(self) -> Iterator[Row]:
        return self._paginate("1", (), "pk, sk", ("", ""))

    def commit(self, writes: Sequence[Write]) -> bool:
        current = self.read([write.key for write in writes if write.expected_revision])
        revisions = {key: row.revision for key, row in current.items()}
        if any(write.expected_revision not in (None, revisions.get(write.key, ABSENT)) for write in writes):
            return False
        for key, row, *_ in writes:
            if row:
                self._db.execute(
                    "REPLACE INTO rows VALUES (?,?,?,?,?)", (*key, row.index_partition, row.due_at, pickle.dumps(row))
                )
            else:
                self._db.execute("DELETE FROM rows WHERE pk = ? AND sk = ?", key)
        return True

    def advance_counter(self, key: Key, minimum: int, increment: int) -> int:
        row = self.read([key]).get(key) or Row(key, "{}")
        value = max(row.due_at, minimum) + increment
        self.commit([Write(key, row._replace(due_at=value))])
        return value

    def _paginate(
        self,
        condition: str,
        arguments: Sequence[object],
        columns: str,
        after: Sequence[object],
        descending: bool = False,
    ) -> Iterator[Row]:
        cursor_condition = f"({columns}) {'<' if descending else '>'} ({','.join('?' * len(after))})"
        order = columns.replace(",", " DESC,") + " DESC" if descending else columns
        statement = f"SELECT row, {columns} FROM rows WHERE {condition} AND {cursor_condition} ORDER BY {order} LIMIT ?"
        while page := self._db.execute(statement, (*arguments, *after, _PAGE_SIZE)).fetchall():
            yield from (pickle.loads(match[0]) for match in page)
            after = page[-1][1:]


class GeneratedTable:
    """A table of `count` items with the ids 0, 1, ... and the attributes of `image`."""

    def __init__(self, count: int, image: Image) -> None:
        self._count, self._image = count, image

    def build_image(self, index: int) -> Image:
        return self._image | {"id": {"S": str(index)}}

    def get_key_types(self) -> dict[str, str]:
        return {"id": "S"}

    def read(self, keys: Sequence[Image]) -> dict[str, Image]:
        return {item_id: self.build_image(int(item_id)) for item_id in map(format_item_id, keys)}

    def scan(self, segment: int, segments: int, after: Image | None, limit: int) -> tuple[list[Image], Image | None]:
        indexes = range(int(format_item_id(after)) + segments if after else segment, self._count, segments)[:limit]
        return list(map(self.build_image, indexes)), {"id": {"S": str(indexes[-1])}} if len(indexes) == limit else None
