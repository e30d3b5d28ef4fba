"""Reads the entries of sequences. Pages are loaded lazily, in chunks that fit in memory."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice

from ..model.chunks import MAX_CHUNK_BYTES, chunk_by_size
from ..model.record import StreamRecord
from ..model.values import JsonObject
from .backend import StorageBackend
from .entries import EntryType
from .pages import Entry, Page, build_abandoned_prefix, build_ordered_key, decode_image, list_image_keys
from .state import SequenceState

_MAX_PAGES_PER_SEQUENCE = 100
# Each prefix costs a transaction. With less, a hot key would gain entries nearly as fast as replay removes them.
_MAX_PREFIX_BYTES = 3 * MAX_CHUNK_BYTES


@dataclass
class EntryReader:
    _backend: StorageBackend

    def iter_batches(self, sequence_id: str, *entry_types: EntryType) -> Iterator[list[Entry]]:
        """Yield the entries of `entry_types`; by default, the ordered ones and then the abandoned ones."""
        entry_types = entry_types or (EntryType.ORDERED, EntryType.ABANDONED)
        return self._load_batches(chain.from_iterable(self._query_pages(sequence_id, name) for name in entry_types))

    def iter_all(self, sequence_id: str, *entry_types: EntryType) -> Iterator[Entry]:
        return chain.from_iterable(self.iter_batches(sequence_id, *entry_types))

    def iter_claimed_batches(self, claimed: SequenceState) -> Iterator[list[Entry]]:
        """Omit the entries that the relay has appended since the claim, which the lease holder has not inspected."""
        ordered = self._query_pages(claimed.sequence_id, EntryType.ORDERED)
        claimed_pages = (page for page in ordered if (page.offset or 0) < claimed.ordered.next_offset)
        return self._load_batches(chain(claimed_pages, self._query_pages(claimed.sequence_id, EntryType.ABANDONED)))

    def iter_claimed(self, claimed: SequenceState) -> Iterator[Entry]:
        return chain.from_iterable(self.iter_claimed_batches(claimed))

    def read_first(self, states: Sequence[SequenceState]) -> list[Entry]:
        """Return the first ordered entry of each of `states`, or of as many as fit in memory."""
        return [entries[0] for entries in self._load_first_pages(states, 1)]

    def read_prefixes(self, states: Sequence[SequenceState], limit: int) -> list[Entry]:
        """Return a prefix of the ordered entries of some of `states`: at most `limit`, and if possible whole pages."""
        prefixes: list[Entry] = []
        for entries in self._load_first_pages(states, max(1, limit // max(1, len(states)))):
            if len(prefixes) + len(entries) > limit:
                return prefixes or entries[:limit]
            prefixes += entries
        return prefixes

    def has_abandoned_copy(self, sequence_id: str, record: StreamRecord) -> bool:
        return any(self._backend.query(sequence_id, build_abandoned_prefix(record.created_at, record.sequence_number)))

    def read_last_images(self, states: Sequence[SequenceState]) -> dict[str, JsonObject]:
        """Return the payloads for synthetic deletes, by item id. One that has just been replaced is omitted."""
        rows = self._backend.read([key for state in states for key in list_image_keys(state.dirty)])
        return {
            state.item_id: decode_image(rows[key].body for key in keys)
            for state in states
            if (keys := list_image_keys(state.dirty)) and all(key in rows for key in keys)
        }

    def load_pages(self, pages: Sequence[Page]) -> Iterator[list[Entry]]:
        parts = self._backend.read([key for page in pages for key in page.part_keys])
        return (page.decode(parts) for page in pages)

    def _load_first_pages(self, states: Sequence[SequenceState], entry_count: int) -> Iterator[list[Entry]]:
        """Load pages with about `entry_count` entries for each of `states`, until they fill one chunk."""
        keys_by_state = []
        for state in states:
            ordered = state.ordered
            page_count = math.ceil(entry_count * (ordered.next_offset - ordered.first_offset) / ordered.entry_count)
            page_count = min(page_count, entry_count, _MAX_PAGES_PER_SEQUENCE)
            offsets = range(ordered.first_offset, min(ordered.next_offset, ordered.first_offset + page_count))
            keys_by_state.append([build_ordered_key(state.sequence_id, offset) for offset in offsets])
        rows = self._backend.read(list(chain.from_iterable(keys_by_state)))
        pages: list[Page] = []
        for state, keys in zip(states, keys_by_state, strict=True):
            # A discard can leave gaps in the offsets.
            after_gap = islice(self._query_pages(state.sequence_id, EntryType.ORDERED), len(keys))
            pages += [Page(rows[key]) for key in keys if key in rows] or after_gap
        return self.load_pages(next(chunk_by_size(pages, lambda page: page.size, _MAX_PREFIX_BYTES), []))

    def _query_pages(self, sequence_id: str, entry_type: EntryType) -> Iterator[Page]:
        yield from map(Page, self._backend.query(sequence_id, f"{entry_type}#"))

    def _load_batches(self, pages: Iterable[Page]) -> Iterator[list[Entry]]:
        for chunk in chunk_by_size(pages, lambda page: page.size):
            yield list(chain.from_iterable(self.load_pages(chunk)))
