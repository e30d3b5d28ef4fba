"""The Valkey sink, and read-through access to it.

The value of `<index_name>:<table_hash>:{<group>}:<id>` is a ten-digit version followed by the document, by nothing (a
tombstone), or by a reader's lease. The table hash isolates these keys from those of other programs. Keys of one group
share a cluster slot, so one command can write many of them.
"""

from __future__ import annotations

import secrets
import time
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from valkey.exceptions import ConnectionError as ValkeyConnectionError
from valkey.exceptions import OutOfMemoryError, ValkeyClusterException, ValkeyError
from valkey.exceptions import TimeoutError as ValkeyTimeoutError

from resilient_stream_runtime import RetryLater
from search_sync.observability import logger
from search_sync.product import RETENTION_SECONDS, Entry

_KEY_GROUP_COUNT = 16  # Also the maximum number of cluster shards that receive keys.
# ElastiCache Serverless accepts 3,999 arguments in a command, and a write has two for each key.
_MAX_KEYS_PER_COMMAND = 1000
_LEASE_SECONDS = 10
# A fill's version is backdated by this much, so that clock skew cannot make it newer than a later write.
_FILL_BACKDATE_SECONDS = 300
# After a failure, readers bypass the cache for this long, so that they do not all wait for a timeout.
_BYPASS_SECONDS = 10

_ERRORS_WITHOUT_ITEM_DATA = (ValkeyConnectionError, ValkeyTimeoutError, OutOfMemoryError)

_VERSION_DIGITS = 10
_LEASE_PREFIX = "0" * _VERSION_DIGITS + "?"

# Scripts use EVAL, not EVALSHA: they are short, and a new or restarted node has an empty script cache.
_SET_UNLESS_NEWER = f"""
for i, key in ipairs(KEYS) do
  local stored = tonumber(redis.call('GETRANGE', key, 0, {_VERSION_DIGITS - 1})) or 0
  if stored <= tonumber(ARGV[i]:sub(1, {_VERSION_DIGITS})) then
    redis.call('SET', key, ARGV[i], 'EX', {RETENTION_SECONDS})
  end
end
"""
_SET_IF_LEASED = f"""
if redis.call('GET', KEYS[1]) == ARGV[2] then
  redis.call('SET', KEYS[1], ARGV[1], 'EX', {RETENTION_SECONDS})
end
"""
# The cache user may not run DEL. A lease that expires after 1 ms has the same effect.
_EVICT = f"""
for _, key in ipairs(KEYS) do
  redis.call('SET', key, '{_LEASE_PREFIX}', 'PX', 1)
end
"""


class ProductCache:
    """This table's products in Valkey. `create_client` must return a client with `decode_responses=True`."""

    def __init__(self, create_client: Callable[[], Any], index_name: str, table_hash: str) -> None:
        self._create_client = create_client
        self._idle_client: Any = None
        self._prefix = f"{index_name}:{table_hash}:"
        self._bypassed_until = 0.0

    def build_key(self, product_id: str) -> str:
        return f"{self._prefix}{{{_compute_key_group(product_id)}}}:{product_id}"

    def write_entries(self, entries: Sequence[Entry]) -> dict[str, Exception]:
        """Store each of `entries` unless the cache has a newer version. Return the failures by id."""
        values = {self.build_key(entry.id): _encode_value(entry.version, entry.document) for entry in entries}
        chunks = self._chunk_keys_by_slot(entry.id for entry in entries)

        def send_chunks(client: Any) -> None:
            # Not pipelined: with an unresponsive node, a cluster pipeline waits for the timeout once per command.
            for keys in chunks:
                client.eval(_SET_UNLESS_NEWER, len(keys), *keys, *(values[key] for key in keys))

        try:
            self._execute(send_chunks)
        except RetryLater as error:
            return dict.fromkeys((entry.id for entry in entries), error)
        return {}

    def get_or_load(self, product_id: str, load: Callable[[], str | None]) -> str | None:
        """Return the product's document, or None if there is none. A cache miss or failure falls back to `load`."""
        key, lease = self.build_key(product_id), _LEASE_PREFIX + secrets.token_hex(8)
        value: str | None = self._execute_or_bypass(lambda client: client.get(key))
        if value is not None and not value.startswith(_LEASE_PREFIX):
            return _decode_document(value)
        has_lease = False
        if value is None:
            has_lease = self._execute_or_bypass(lambda client: client.set(key, lease, nx=True, ex=_LEASE_SECONDS))
        version = int(time.time()) - _FILL_BACKDATE_SECONDS
        document = load()
        if has_lease:
            # Any write since the miss has overwritten the lease, even if its value was then evicted.
            fill = _encode_value(version, document)
            self._execute_or_bypass(lambda client: client.eval(_SET_IF_LEASED, 1, key, fill, lease))
        return document

    def iter_ids(self) -> Iterator[str]:
        """Yield every id that has a key, including tombstones."""
        with self.acquire_client() as client:
            for key in client.scan_iter(match=f"{self._prefix}*", count=1000):
                yield key.partition("}:")[2]

    def get_documents(self, ids: Sequence[str]) -> dict[str, str]:
        """Return the cached documents of `ids`, by id. Misses, tombstones and leases are omitted."""
        values = self._execute(
            lambda client: {product_id: client.get(self.build_key(product_id)) for product_id in ids}
        )
        return {product_id: document for product_id, value in values.items() if (document := _decode_document(value))}

    def evict_products(self, ids: Sequence[str]) -> None:
        """Remove the keys of `ids`, without writing tombstones."""
        chunks = self._chunk_keys_by_slot(ids)
        self._execute(lambda client: [client.eval(_EVICT, len(keys), *keys) for keys in chunks])

    @contextmanager
    def acquire_client(self) -> Iterator[Any]:
        """Yield the Valkey client. Its errors are raised as `RetryLater`."""
        client = None
        try:
            # A client is reused only if the block succeeds. After a failure, a new one rediscovers the cluster's nodes.
            client, self._idle_client = self._idle_client or self._create_client(), None
            yield client
            self._idle_client = client
        except (ValkeyError, ValkeyClusterException) as error:
            # A cluster client that loses its only node raises a generic error, with the cause in `__context__`.
            cause = error.__context__ if isinstance(error.__context__, ValkeyError) else error
            # This message is logged. Once a client exists, an error can quote a command's keys and documents.
            can_quote_items = client is not None and not isinstance(cause, _ERRORS_WITHOUT_ITEM_DATA)
            raise RetryLater(f"Cache: {type(cause).__name__ if can_quote_items else cause}") from cause

    def _chunk_keys_by_slot(self, ids: Iterable[str]) -> list[list[str]]:
        """Return the keys of `ids`, in one list for each command."""
        groups: dict[int, list[str]] = defaultdict(list)
        for product_id in ids:
            groups[_compute_key_group(product_id)].append(self.build_key(product_id))
        return [
            keys[start : start + _MAX_KEYS_PER_COMMAND]
            for keys in groups.values()
            for start in range(0, len(keys), _MAX_KEYS_PER_COMMAND)
        ]

    def _execute(self, operation: Callable[[Any], Any]) -> Any:
        """Call `operation` with the client, and log a failure.

        A connection error on a reused client is retried once: the connection may have been reset while the execution
        environment was frozen.
        """
        is_reused = self._idle_client is not None
        try:
            with self.acquire_client() as client:
                return operation(client)
        except RetryLater as error:
            if is_reused and isinstance(error.__cause__, ValkeyConnectionError):
                return self._execute(operation)
            logger.warning("The cache failed", reason=str(error))
            raise

    def _execute_or_bypass(self, operation: Callable[[Any], Any]) -> Any:
        """Return the result of `operation`, or None if it fails or a read failed in the last `_BYPASS_SECONDS`."""
        if time.time() < self._bypassed_until:
            return None
        try:
            return self._execute(operation)
        except RetryLater:
            self._bypassed_until = time.time() + _BYPASS_SECONDS
            return None


def _compute_key_group(product_id: str) -> int:
    return zlib.crc32(product_id.encode()) % _KEY_GROUP_COUNT


def _encode_value(version: int, document: str | None) -> str:
    return f"{version:0{_VERSION_DIGITS}}{document or ''}"


def _decode_document(value: str | None) -> str | None:
    return None if value is None or value.startswith(_LEASE_PREFIX) else value[_VERSION_DIGITS:] or None
