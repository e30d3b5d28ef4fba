"""The table operations that the store is built on, so that its rules exist once for DynamoDB and for memory."""

import os
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Protocol

# Only states and pages differ in format 2. Other rows stay in format 1, so a deploy that parked nothing can roll back.
FORMAT = 2

# DynamoDB's limits for a transaction are 100 rows and 4 MB. This stays under them even as base64.
MAX_WRITES = 100
MAX_WRITE_BYTES = 2_800_000
# A partition key takes 1,000 write units a second, and a transaction costs two per KB. The relay and replay share them.
MAX_KILOBYTES_PER_KEY = 200

# Most callers need only the first few rows, so pages start small and grow.
FIRST_PAGE_SIZE, _MAX_PAGE_SIZE = 32, 2048
MAX_DUE_PAGE_SIZE = 128  # Replay reads all index partitions at the same time.

Key = tuple[str, str]

ABSENT = "absent"


class Row(NamedTuple):
    key: Key
    data: str  # JSON
    body: bytes = b""
    revision: str = ""
    index_partition: str | None = None  # If set, the row is in the index, without `body` and `revision`.
    due_at: int = 0
    format: int = 1

    @property
    def size(self) -> int:
        return len(self.data) + len(self.body)


class Write(NamedTuple):
    key: Key
    row: Row | None  # None deletes
    expected_revision: str | None = None  # a revision, ABSENT, or None for no condition
    deleted_bytes: int = 0

    @property
    def size(self) -> int:
        return 500 + (self.row.size if self.row else self.deleted_bytes)

    @property
    def kilobytes(self) -> int:
        return -(-self.size // 1024)


class StorageBackend(Protocol):
    def read(self, keys: Sequence[Key]) -> dict[Key, Row]:
        """Strongly consistent. `keys` must be distinct."""

    def query(self, partition: str, prefix: str) -> Iterator[Row]:
        """Strongly consistent, lazy, and in sort key order."""

    def query_due(self, index_partition: str, until: int, latest_first: bool) -> Iterator[Row]:
        """From the index, so eventually consistent. In order of `due_at`."""

    def scan_index(self) -> Iterator[Row]:
        """Eventually consistent, and unordered."""

    def scan_table(self) -> Iterator[Row]:
        """Strongly consistent, unordered, and without `body`."""

    def commit(self, writes: Sequence[Write]) -> bool:
        """Apply `writes` atomically. Return False after a failed condition or a conflict."""

    def advance_counter(self, key: Key, minimum: int, increment: int) -> int:
        """Raise the row's `due_at` to at least `minimum`, then add `increment`, atomically. Return the new value."""


class UnknownFormat(Exception):
    def __init__(self, version: Any) -> None:
        super().__init__(
            f"The store has a row of format {version}, and this release reads formats 1 to {FORMAT}. "
            "Upgrade resilient-stream-consumer."
        )


class WriteConflictError(TimeoutError):
    def __init__(self, target: str) -> None:
        super().__init__(f"Every attempt of a conditional write to {target} failed (conflict or throttling).")


class WriteThrottledError(Exception):
    """`commit` wrote nothing, because the table or one of its partitions has no capacity."""


def iter_page_sizes(size: int = FIRST_PAGE_SIZE, max_size: int = _MAX_PAGE_SIZE) -> Iterator[int]:
    while True:
        yield size
        size = min(4 * size, max_size)


def read_row(backend: StorageBackend, key: Key) -> Row | None:
    return backend.read([key]).get(key)


def create_token() -> str:
    # Not `random`, whose state a handler can seed and a SnapStart snapshot can clone.
    return os.urandom(12).hex()
