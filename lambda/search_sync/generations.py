"""Index ownership, and the replacement of one index generation by the next.

A generation is the index for one mapping and one `index_name`. `<table_hash>` is derived from the table's ARN:

    search-sync-<table_hash>-<hash>          a generation
    search-sync-<table_hash>-<hash>-write    its write alias, which every write goes through
    search-sync-<table_hash>                 the search alias, on the active generation

`index_name` is a second alias of the active generation, for other programs. Until a new generation is backfilled, the
previous one stays active and writes go to both.
"""

from __future__ import annotations

import hashlib
import json
from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import Any

from opensearchpy import NotFoundError, OpenSearch, RequestError

from search_sync import observability
from search_sync.product import FIELDS

_PREFIX = "search-sync-"

MAPPING = {"dynamic": "false", "properties": {**FIELDS, "deleted_at": {"type": "date", "format": "epoch_second"}}}
SETTINGS = {"number_of_shards": 1}
NOT_DELETED = {"bool": {"must_not": {"exists": {"field": "deleted_at"}}}}

# Values of `auto_expand_replicas`, in order of preference. A domain with standby rejects an index unless its number of
# shard copies is a multiple of the zone count.
_REPLICA_RANGES = ("0-2", "0-1")
_WRITE_SUFFIX = "-write"

_AliasesByIndex = dict[str, dict[str, dict[str, Any]]]
"""Alias settings, by index name and then by alias name."""


class IndexNameConflict(Exception):
    """`index_name` resolves to an index that does not belong to this table."""


class Generations:
    """The indexes of one table.

    `adoptable_patterns` are glob patterns for the indexes that may be replaced although this app created them without
    a table hash, or for another table.
    """

    def __init__(
        self, client: OpenSearch, index_name: str, table_hash: str, adoptable_patterns: Sequence[str] = ()
    ) -> None:
        self._client = client
        self._adoptable_patterns = adoptable_patterns
        self.index_name = index_name
        self.search_alias = _PREFIX + table_hash
        definition = json.dumps([index_name, MAPPING, SETTINGS], sort_keys=True)
        self.current_index = f"{self.search_alias}-{hashlib.sha256(definition.encode()).hexdigest()[:8]}"
        self.write_alias = self._build_write_alias(self.current_index)

    def prepare_index(self, *, is_deployment: bool = False) -> list[str]:
        """Create the current index and any missing alias. Return the write aliases of the previous generations.

        Creating the table's only index emits the `IndexCreated` metric, unless `is_deployment` is set.
        """
        # Read in this order, so that an index that a concurrent invocation creates in between counts as owned.
        named = self._find_indexes(self.index_name)
        owned = self._find_owned_indexes()
        if named and not any(index in owned or index.startswith(self.search_alias) for index in named):
            self._check_adoptable(named)
            owned |= named
        if self.current_index not in owned:
            if not owned and not is_deployment:
                # Emitted before the request, because the index needs a backfill even if the response is lost.
                observability.emit_count(observability.INDEX_CREATED, 1, self.index_name)
            self._create_index()
            owned[self.current_index] = {self.write_alias: {}}
        self._add_missing_aliases(owned)
        return [self._build_write_alias(index) for index in owned if index != self.current_index]

    def replace_previous(self) -> None:
        """Move the read aliases of the previous generations to the current one, and delete those generations."""
        for index, aliases in self._find_owned_indexes().items():
            if index == self.current_index:
                continue
            for alias, settings in aliases.items():
                if alias in (self.search_alias, self.index_name) or not alias.startswith(_PREFIX):
                    self._client.indices.put_alias(index=self.current_index, name=alias, body=settings)
            self._client.indices.delete(index=index)

    def get_creation_time(self) -> float:
        """Return the creation time of the current generation, in epoch seconds."""
        settings = self._client.indices.get_settings(index=self.current_index)[self.current_index]["settings"]
        return int(settings["index"]["creation_date"]) / 1000

    def _find_owned_indexes(self) -> _AliasesByIndex:
        return self._find_indexes(f"{self.search_alias}*")

    def _find_indexes(self, pattern: str) -> _AliasesByIndex:
        """Return the indexes whose name or alias matches `pattern`."""
        try:
            response = self._client.indices.get_alias(index=pattern, ignore_unavailable=True)
        except NotFoundError:  # The index was deleted during the request.
            return {}
        return {index: description["aliases"] for index, description in response.items()}

    def _build_write_alias(self, index: str) -> str:
        is_adopted = not index.startswith(self.search_alias)
        return (f"{self.search_alias}-adopted-{index}" if is_adopted else index) + _WRITE_SUFFIX

    def _check_adoptable(self, indexes: _AliasesByIndex) -> None:
        for index, aliases in indexes.items():
            remedy = "Deploy with another index_name."
            # The tombstone filter identifies an alias that this app created.
            if "deleted_at" in json.dumps(aliases.get(self.index_name)):
                if any(fnmatchcase(index, pattern) for pattern in self._adoptable_patterns):
                    continue
                remedy += f" Or, if it mirrors this table and may be replaced, add -c adopt_index={index}."
            raise IndexNameConflict(
                f"index_name {self.index_name} resolves to the index {index}, which this table does not own. {remedy}"
            )

    def _create_index(self) -> None:
        for replica_range in _REPLICA_RANGES:
            settings = SETTINGS | {"auto_expand_replicas": replica_range}
            body = {"settings": settings, "mappings": MAPPING, "aliases": {self.write_alias: {}}}
            try:
                self._client.indices.create(index=self.current_index, body=body)
                return
            except RequestError as error:
                if error.error == "resource_already_exists_exception":  # A concurrent invocation created it.
                    return
                if "awareness" not in str(error) or replica_range == _REPLICA_RANGES[-1]:
                    raise

    def _add_missing_aliases(self, owned: _AliasesByIndex) -> None:
        for index, aliases in owned.items():
            if (write_alias := self._build_write_alias(index)) not in aliases:
                self._client.indices.put_alias(index=index, name=write_alias)
        active_index = self._select_active_index(owned)
        for alias in (self.search_alias, self.index_name):
            if alias not in owned[active_index]:
                self._client.indices.put_alias(index=active_index, name=alias, body={"filter": NOT_DELETED})

    def _select_active_index(self, owned: _AliasesByIndex) -> str:
        for alias in (self.search_alias, self.index_name):
            for index, aliases in owned.items():
                if alias in aliases:
                    return index
        return self.current_index
