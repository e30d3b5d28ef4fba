"""Prepare the index and start the backfill, in each deployment that changes the app's code or settings."""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from itertools import islice
from typing import TypeVar

from aws_lambda_powertools.utilities.typing import LambdaContext
from botocore.exceptions import BotoCoreError, ClientError
from opensearchpy import OpenSearchException

from resilient_stream_runtime import RetryLater
from resilient_stream_runtime.resync import request_resync
from search_sync import clients
from search_sync.cache import ProductCache
from search_sync.observability import logger

# A new domain, VPC endpoint or IAM grant is not usable immediately.
RETRY_TIMEOUT_SECONDS = 120
_RETRY_INTERVAL_SECONDS = 5
_KEYS_PER_PAGE = 5000

T = TypeVar("T")


def handler(_event: object, _context: LambdaContext) -> None:
    """The deployment fails on `IndexNameConflict`, before any write, and if the cache cannot be cleared."""
    index, cache = clients.get_sinks()
    try:
        is_rebuilding = bool(_retry_until_timeout(lambda: index.generations.prepare_index(is_deployment=True)))
    except OpenSearchException:
        # A search outage must not block a deployment or its rollback. The resync's first write prepares the index.
        logger.exception("The index could not be prepared")
        is_rebuilding = True  # Unknown, so assume that the cache may have stale keys.
    if is_rebuilding:
        _retry_until_timeout(lambda: _clear_cache(cache))
    _retry_until_timeout(lambda: request_resync(os.environ["RESYNC_ARN"]))


def _clear_cache(cache: ProductCache) -> None:
    """The deployment may restore a previous `index_name`, whose keys were not updated while it was unused."""
    ids = cache.iter_ids()
    while page := list(islice(ids, _KEYS_PER_PAGE)):
        cache.evict_products(page)


def _retry_until_timeout(operation: Callable[[], T]) -> T:
    deadline = time.monotonic() + RETRY_TIMEOUT_SECONDS
    while True:
        try:
            return operation()
        except (OpenSearchException, RetryLater, BotoCoreError, ClientError):
            if time.monotonic() > deadline:
                raise
        time.sleep(_RETRY_INTERVAL_SECONDS)
