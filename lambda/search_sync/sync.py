"""The stream handler."""

from __future__ import annotations

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from resilient_stream_runtime import Change, PoisonRecord, batch_handler
from search_sync import clients
from search_sync.cache import ProductCache
from search_sync.index import SearchIndex
from search_sync.product import Entry, Product, parse_product

ProductChange = Change[Product | PoisonRecord]


@batch_handler(model=parse_product)
def handler(changes: list[ProductChange]) -> dict[ProductChange, Exception]:
    return sync_changes(changes, *clients.get_sinks())


def sync_changes(
    changes: Sequence[ProductChange], index: SearchIndex, cache: ProductCache
) -> dict[ProductChange, Exception]:
    """Write `changes`, at most one per product, to both sinks. Return the error of each change that failed."""
    entries = []
    validation_errors: dict[str, Exception] = {}
    for change in changes:
        if isinstance(change.item, PoisonRecord):
            validation_errors[change.id] = change.item
        # An invalid product is written as a tombstone. Otherwise the sinks would still serve its old price.
        document = change.item.to_document() if isinstance(change.item, Product) else None
        entries.append(Entry(change.id, change.version, document))

    # Each sink is written even if the other is down; writes are idempotent. A sink's error takes precedence over a
    # validation error, so a product is parked as poison only after its tombstones are written.
    with ThreadPoolExecutor(1) as executor:
        index_failures = executor.submit(index.write_entries, entries)
        cache_failures = cache.write_entries(entries)
    failures = validation_errors | index_failures.result() | cache_failures
    return {change: failures[change.id] for change in changes if change.id in failures}
