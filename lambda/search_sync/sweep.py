"""Remove what a resync cannot detect: replaced indexes, and orphans (ids that are in a sink but not in the table).

The sweep runs daily, and after each full resync. It does not delete orphans itself. It passes their ids to resync,
which reads each item again and sends the delete, so a race with a write is harmless.
"""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Sequence
from itertools import islice
from typing import Any, NamedTuple

from aws_lambda_powertools.utilities.typing import LambdaContext

from resilient_stream_runtime.resync import request_resync
from search_sync import clients
from search_sync.cache import ProductCache
from search_sync.index import SearchIndex
from search_sync.observability import logger, redact_server_errors
from search_sync.product import RETENTION_SECONDS

_PAGE_SIZE = 100  # The limit of BatchGetItem.
_MAX_ORPHANS = 10_000  # Per sink and run, because their resync executions all start at once.
_MAX_UNCHECKED_DELETES = 10  # Exempts a very small index, in which a few deletes are the majority.
# Each scan stops when the invocation has this much time remaining. The index scan reserves time for the cache scan.
_INDEX_RESERVE_MILLISECONDS = 300_000
_CACHE_RESERVE_MILLISECONDS = 60_000
_CLOCK_SKEW_SECONDS = 5


class TooManyDeletes(Exception):
    """The sweep would delete most products, which suggests an emptied table or a failed backfill rather than drift."""


class _IndexScan(NamedTuple):
    orphans: set[str]
    scanned_count: int
    cursor: str
    """The id after which the next sweep resumes, or "" if the scan reached the end of the index."""


@redact_server_errors()
def handler(event: dict[str, Any], context: LambdaContext) -> dict[str, int]:
    """`event` has `resync_started` (epoch milliseconds) after a resync, or `force` from an operator."""
    index, cache = clients.get_sinks()
    force = event.get("force") is True
    if index.generations.prepare_index():
        _finish_rebuild(index, event.get("resync_started"), force=force)
    index.purge_tombstones(before=int(time.time()) - RETENTION_SECONDS)

    # The index is scanned first, so that it is swept even if the cache is down. A large index takes several runs.
    scan = _scan_index(index, lambda: context.get_remaining_time_in_millis() > _INDEX_RESERVE_MILLISECONDS)
    if not force:
        _check_delete_count(len(scan.orphans), scan.scanned_count, "they are not in the table")
    request_resync(os.environ["RESYNC_ARN"], sorted(scan.orphans))
    index.save_sweep_cursor(scan.cursor)

    # Cache keys that the scan does not reach expire through their TTL.
    cache_orphans = _scan_cache(cache, lambda: context.get_remaining_time_in_millis() > _CACHE_RESERVE_MILLISECONDS)
    request_resync(os.environ["RESYNC_ARN"], sorted(cache_orphans - scan.orphans))

    summary = {"orphans": len(scan.orphans | cache_orphans)}
    logger.info("The sweep has ended", extra=summary)
    return summary


def _finish_rebuild(index: SearchIndex, resync_started: int | None, *, force: bool) -> None:
    generations = index.generations
    if force:
        generations.replace_previous()
    elif resync_started is None:  # The backfill failed, or its completion event was lost.
        request_resync(os.environ["RESYNC_ARN"])
    elif resync_started / 1000 + _CLOCK_SKEW_SECONDS >= generations.get_creation_time():
        active_count = index.count_products(generations.search_alias)
        rebuilt_count = index.count_products(generations.write_alias)
        _check_delete_count(active_count - rebuilt_count, active_count, "they are not in the backfilled index")
        generations.replace_previous()


def _check_delete_count(delete_count: int, total_count: int, reason: str) -> None:
    if delete_count > max(_MAX_UNCHECKED_DELETES, total_count / 2):
        raise TooManyDeletes(
            f"The sweep stopped, because it would remove {delete_count} of {total_count} products from search: "
            f"{reason}. Check the table and the dead letters. To remove the products, invoke this function with "
            '{"force": true}.'
        )


def _scan_index(index: SearchIndex, has_time: Callable[[], bool]) -> _IndexScan:
    orphans: set[str] = set()
    scanned_count, cursor = 0, index.load_sweep_cursor()
    while has_time() and len(orphans) < _MAX_ORPHANS:
        page = index.list_ids(after=cursor, limit=_PAGE_SIZE)
        if not page:
            return _IndexScan(orphans, scanned_count, cursor="")
        orphans.update(_find_missing_from_table(page))
        scanned_count, cursor = scanned_count + len(page), page[-1]
    return _IndexScan(orphans, scanned_count, cursor)


def _scan_cache(cache: ProductCache, has_time: Callable[[], bool]) -> set[str]:
    """Return the ids of the orphans in `cache`."""
    ids = cache.iter_ids()
    orphans: set[str] = set()
    while has_time() and len(orphans) < _MAX_ORPHANS and (page := list(islice(ids, _PAGE_SIZE))):
        orphans.update(cache.get_documents(_find_missing_from_table(page)))
    return orphans


def _find_missing_from_table(ids: Sequence[str]) -> list[str]:
    """An id in `UnprocessedKeys` of a throttled read counts as present, and is checked again by a later sweep."""
    table_name = os.environ["TABLE_NAME"]
    unique_ids = set(ids)  # SCAN may repeat a key, and BatchGetItem rejects duplicates.
    request: Any = {"Keys": [{"id": {"S": product_id}} for product_id in unique_ids], "ProjectionExpression": "id"}
    response: Any = clients.get_dynamodb_client().batch_get_item(RequestItems={table_name: request})
    items = response["Responses"].get(table_name, [])
    unprocessed_keys = response.get("UnprocessedKeys", {}).get(table_name, {}).get("Keys", [])
    return list(unique_ids - {item["id"]["S"] for item in items + unprocessed_keys})
