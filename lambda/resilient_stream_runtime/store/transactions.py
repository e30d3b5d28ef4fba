"""Splits entries into transactions that are within DynamoDB's limits."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Generic, TypeVar

from .backend import MAX_KILOBYTES_PER_KEY, MAX_WRITE_BYTES, MAX_WRITES, Write

T = TypeVar("T")


class _Transaction(Generic[T]):
    def __init__(self) -> None:
        self.entries: dict[str, list[T]] = {}
        self._write_count = 1  # One is reserved for the blocked-key index.
        self._byte_count = 0
        self._kilobytes_by_id: Counter[str] = Counter()

    def add(self, entry: T, sequence_id: str, writes: list[Write]) -> bool:
        """Return False if `entry` does not fit, which completes the transaction. A first entry always fits."""
        self._write_count += len(writes) + (sequence_id not in self.entries)
        self._byte_count += sum(write.size for write in writes)
        self._kilobytes_by_id[sequence_id] += sum(write.kilobytes for write in writes if write.key[0] == sequence_id)
        is_full = (
            self._write_count > MAX_WRITES
            or self._byte_count > MAX_WRITE_BYTES
            or self._kilobytes_by_id[sequence_id] > MAX_KILOBYTES_PER_KEY
        )
        if is_full and self.entries:
            return False
        self.entries.setdefault(sequence_id, []).append(entry)
        return True


def split_into_transactions(
    entries: Iterable[T], describe: Callable[[T], tuple[str, list[Write]]]
) -> Iterator[dict[str, list[T]]]:
    """Yield consecutive `entries`, grouped by sequence id. `describe` returns an entry's sequence id and writes."""
    transaction: _Transaction[T] = _Transaction()
    for entry in entries:
        sequence_id, writes = describe(entry)
        if not transaction.add(entry, sequence_id, writes):
            yield transaction.entries
            transaction = _Transaction()
            transaction.add(entry, sequence_id, writes)
    if transaction.entries:
        yield transaction.entries
