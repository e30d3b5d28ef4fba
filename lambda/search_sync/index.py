"""The OpenSearch sink.

A delete is written as a tombstone document, which the alias filters out. OpenSearch discards the version of a deleted
document after `gc_deletes` or a restart, so a redelivered update could recreate the product. Deletes also ignore
`require_alias`, so a versioned delete would create a missing index with a dynamic mapping.
"""

from __future__ import annotations

import hashlib
import json
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from opensearchpy import NotFoundError, OpenSearch, OpenSearchException

from resilient_stream_runtime import PoisonRecord, RetryLater
from search_sync import observability
from search_sync.generations import NOT_DELETED, Generations, IndexNameConflict
from search_sync.product import SEARCHED_FIELDS, Entry

_MAX_REQUEST_BYTES = 5 * 2**20  # Half the limit of the smallest instance types.
_MAX_ID_BYTES = 512  # One longer id fails the whole bulk request.
_HASHED_ID_PREFIX = "sha256:"
PREPARE_INTERVAL_SECONDS = 60  # Periodic, because a missing read alias does not make a write fail.

_BulkItem = dict[str, Any]
"""The status of one action in a bulk response, and its error if it failed."""


class SearchIndex:
    """This table's products in OpenSearch."""

    def __init__(self, client: OpenSearch, generations: Generations) -> None:
        self.client = client
        self.generations = generations
        self._previous_write_aliases: list[str] = []
        self._prepared_until = 0.0

    def write_entries(self, entries: Sequence[Entry]) -> dict[str, Exception]:
        """Store each of `entries` unless the index has a newer version. Return the failures by id."""
        try:
            if time.time() > self._prepared_until:
                self._prepare_index()
            failed = self._write_to_current(entries)
            if any(item["error"]["type"] == "index_not_found_exception" for item in failed.values()):
                self._prepare_index()
                failed = self._write_to_current(list(failed))
            # A tombstone removes the previous version of a rejected document. It also distinguishes a bad document
            # from a closed index or an alias with no write index, which return 400 for the tombstone too.
            rejected = [entry for entry, item in failed.items() if item["status"] == 400]
            failed_tombstones = self._write_to_current([entry._replace(document=None) for entry in rejected])
        except (OpenSearchException, IndexNameConflict) as error:
            return dict.fromkeys((entry.id for entry in entries), RetryLater(f"OpenSearch: {error}"))
        self._write_to_previous(entries)
        poison_ids = {entry.id for entry in rejected} - {entry.id for entry in failed_tombstones}
        return {
            entry.id: (PoisonRecord if entry.id in poison_ids else RetryLater)(_format_error(item))
            for entry, item in failed.items()
        }

    def search_products(self, text: str, category: str | None, limit: int) -> list[dict[str, Any]]:
        """Return up to `limit` products by relevance. `multi_match` has no query syntax, so `text` is literal."""
        match = {"multi_match": {"query": text, "fields": SEARCHED_FIELDS, "lenient": True}}
        filters = [NOT_DELETED, {"term": {"category": category}}] if category else [NOT_DELETED]
        body = {"query": {"bool": {"must": [match] if text else [], "filter": filters}}, "size": limit}
        try:
            return self._search_documents(self.generations.search_alias, body)
        except NotFoundError:  # The next write or sweep restores the alias.
            return self._search_documents(self.generations.current_index, body)

    def list_ids(self, after: str, limit: int) -> list[str]:
        """Return up to `limit` product ids that sort after `after`, in ascending order."""
        body = {"query": NOT_DELETED, "sort": ["id"], "search_after": [after], "_source": ["id"], "size": limit}
        return [document["id"] for document in self._search_documents(self.generations.current_index, body)]

    def count_products(self, alias: str) -> int:
        """Return the number of products behind `alias`, after a refresh that makes the latest writes visible."""
        self.client.indices.refresh(index=alias)
        return int(self.client.count(index=alias, body={"query": NOT_DELETED})["count"])

    def purge_tombstones(self, before: int) -> None:
        """Start a background task that removes the tombstones older than `before`, in epoch seconds."""
        self.client.delete_by_query(
            index=self.generations.current_index,
            body={"query": {"range": {"deleted_at": {"lt": before}}}},
            params={"conflicts": "proceed", "wait_for_completion": "false"},
        )

    def load_sweep_cursor(self) -> str:
        """Return the id at which the last sweep stopped, or "" to start from the beginning."""
        index = self.generations.current_index
        mapping = self.client.indices.get_mapping(index=index)[index]["mappings"]
        return str(mapping.get("_meta", {}).get("swept_to", ""))

    def save_sweep_cursor(self, product_id: str) -> None:
        self.client.indices.put_mapping(index=self.generations.current_index, body={"_meta": {"swept_to": product_id}})

    def _prepare_index(self) -> None:
        self._previous_write_aliases = self.generations.prepare_index()
        self._prepared_until = time.time() + PREPARE_INTERVAL_SECONDS

    def _search_documents(self, index: str, body: dict[str, Any]) -> list[dict[str, Any]]:
        response = self.client.search(index=index, body=body, params={"allow_partial_search_results": "false"})
        return [hit["_source"] for hit in response["hits"]["hits"]]

    def _write_to_current(self, entries: Sequence[Entry]) -> dict[Entry, _BulkItem]:
        """Return the entries that failed. A version conflict is a stale write, which counts as a success."""
        failed, stale_count = {}, 0
        for entry, item in zip(entries, self._send_bulk(self.generations.write_alias, entries), strict=True):
            if item["status"] == 409:
                stale_count += 1
            elif item["status"] >= 300:
                failed[entry] = item
        observability.emit_count(observability.STALE_WRITES, stale_count, self.generations.index_name)
        return failed

    def _write_to_previous(self, entries: Sequence[Entry]) -> None:
        """Keep search results current during a backfill. Failures are ignored, since these indexes will be deleted."""
        for alias in self._previous_write_aliases:
            with suppress(OpenSearchException):
                self._send_bulk(alias, entries)

    def _send_bulk(self, alias: str, entries: Sequence[Entry]) -> list[_BulkItem]:
        params = {"require_alias": "true", "filter_path": "items.*.status,items.*.error"}
        responses = [self.client.bulk(body=body, index=alias, params=dict(params)) for body in _iter_bodies(entries)]
        return [item["index"] for response in responses for item in response["items"]]


def _iter_bodies(entries: Sequence[Entry]) -> Iterator[bytes]:
    """Yield bulk request bodies for `entries`, split at `_MAX_REQUEST_BYTES`."""
    body = bytearray()
    for product_id, version, document in entries:
        metadata = f'"_id":{json.dumps(_to_document_id(product_id))},"version":{version},"version_type":"external_gte"'
        source = document or f'{{"deleted_at":{version}}}'
        lines = f'{{"index":{{{metadata}}}}}\n{source}\n'.encode()
        if body and len(body) + len(lines) > _MAX_REQUEST_BYTES:
            yield bytes(body)
            body.clear()
        body += lines
    if body:
        yield bytes(body)


def _to_document_id(product_id: str) -> str:
    encoded = product_id.encode()
    # An id with the hash prefix is hashed too, so that it cannot collide with the hash of a long id.
    if len(encoded) > _MAX_ID_BYTES or product_id.startswith(_HASHED_ID_PREFIX):
        return _HASHED_ID_PREFIX + hashlib.sha256(encoded).hexdigest()
    return product_id


def _format_error(item: _BulkItem) -> str:
    error = item["error"]
    cause = f" ({error['caused_by'].get('reason')})" if "caused_by" in error else ""
    return f"OpenSearch {item['status']} {error['type']}: {error.get('reason')}{cause}"
