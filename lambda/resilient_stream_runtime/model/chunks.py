"""Splits an iterable into chunks, by count or by size."""

from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import TypeVar

T = TypeVar("T")

# JSON takes up to 25 times its length once it is parsed, and each of replay's threads has a few copies.
MAX_CHUNK_BYTES = 1_000_000


def chunk_by_count(items: Iterable[T], size: int) -> Iterator[list[T]]:
    """Equivalent to `itertools.batched`, which needs Python 3.12."""
    remaining = iter(items)
    while chunk := list(islice(remaining, size)):
        yield chunk


def chunk_by_size(
    items: Iterable[T], get_size: Callable[[T], int], max_bytes: int = MAX_CHUNK_BYTES
) -> Iterator[list[T]]:
    """Yield chunks of at most `max_bytes`. A larger item is a chunk by itself."""
    chunk: list[T] = []
    total_bytes = 0
    for item in items:
        size = get_size(item)
        if chunk and total_bytes + size > max_bytes:
            yield chunk
            chunk, total_bytes = [], 0
        chunk.append(item)
        total_bytes += size
    if chunk:
        yield chunk
