"""Checks whether newer changes may have overtaken the entries that Lambda abandoned under EVERY_CHANGE."""

import hashlib
import json
from collections.abc import Iterable
from typing import NamedTuple

from ...model.chunks import chunk_by_size
from ...model.item_ids import format_item_id, get_key_types
from ...model.values import Image, decode_image, encode_image
from ...ports import SourceTable
from ...store import DeadLetterStore, EntryType, build_item_sequence_id, list_collection_ids


class StalenessCheck(NamedTuple):
    entry_keys: set[tuple[tuple[str, str], int]]
    """The entries that were checked."""
    ends_on_table_state: bool
    """After their replay, each item would be as the table has it."""
    is_current: bool
    """In addition, no change can have overtaken any of them."""


class _LastChange(NamedTuple):
    keys: Image
    identity: str
    image_digest: str | None
    size: int


def check_staleness(store: DeadLetterStore, table: SourceTable, sequence_id: str) -> StalenessCheck | None:
    """Return None if the keys of an entry do not match the key schema of `table`."""
    entry_keys = set()
    last_changes: dict[str, _LastChange] = {}
    is_contiguous = True
    for entry in store.entries.iter_all(sequence_id, EntryType.ABANDONED):
        record = entry.record
        entry_keys.add(entry.key)
        if (previous := last_changes.get(record.item_id)) and previous.identity != entry.identity:
            is_old_state_known = record.old_image is not None or record.event_name == "INSERT"
            is_contiguous &= is_old_state_known and _compute_image_digest(record.old_image) == previous.image_digest
        digest = _compute_image_digest(record.new_image)
        last_changes[record.item_id] = _LastChange(record.keys, entry.identity, digest, entry.page.size)

    key_types = table.get_key_types()
    if any(get_key_types(change.keys) != key_types for change in last_changes.values()):
        return None
    ends_on_table_state = not _has_entries_in_other_sequence(store, sequence_id, last_changes.values())
    for chunk in chunk_by_size(last_changes.items(), lambda pair: pair[1].size):
        images = table.read([change.keys for _, change in chunk])
        ends_on_table_state &= all(
            _compute_image_digest(images.get(key)) == change.image_digest for key, change in chunk
        )
    # A deleted item is indistinguishable from one that was since created and deleted again.
    ends_on_delete = any(change.image_digest is None for change in last_changes.values())
    return StalenessCheck(entry_keys, ends_on_table_state, ends_on_table_state and is_contiguous and not ends_on_delete)


def _has_entries_in_other_sequence(store: DeadLetterStore, sequence_id: str, changes: Iterable[_LastChange]) -> bool:
    """After `order_by` has changed, an item can have older entries in its other sequence, which would follow these."""
    candidate_ids = set()
    for change in changes:
        candidate_ids.add(build_item_sequence_id(format_item_id(change.keys)))
        candidate_ids.update(list_collection_ids(change.keys))
    return any(
        state.ordered or state.abandoned for state in store.read_states(sorted(candidate_ids - {sequence_id})).values()
    )


def _compute_image_digest(image: Image | None) -> str | None:
    """Equal images have equal digests, whatever the order of their sets."""
    if image is None:
        return None
    return hashlib.sha256(json.dumps(encode_image(decode_image(image)), sort_keys=True).encode()).hexdigest()
