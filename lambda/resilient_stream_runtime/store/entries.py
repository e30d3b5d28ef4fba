"""Dead letters, before they are stored."""

from __future__ import annotations

from enum import StrEnum
from typing import NamedTuple

from ..model.errors import Cause, CauseKind
from ..model.item_ids import format_item_id
from ..model.record import StreamRecord
from ..model.values import Image, JsonObject, encode_json
from .sequence_ids import build_collection_sequence_id, build_item_sequence_id, build_notice_sequence_id
from .state import SequenceState

_KEY_SCHEMA_MISMATCH = Cause(
    CauseKind.KEY_SCHEMA_MISMATCH, "EarlierTable", "its key attributes are not those of the consumer's present table"
)


class EntryType(StrEnum):
    """The values of `ORDERED` and `ABANDONED` are stored, as sort key prefixes. A dirty marker has no row."""

    DIRTY = "stale"
    ORDERED = "held"
    ABANDONED = "kept"


class DeadLetter(NamedTuple):
    """The input of `DeadLetterStore.park`."""

    entry_type: EntryType
    sequence_id: str
    item_id: str
    keys: Image
    version: int
    cause: Cause
    payload: JsonObject
    """A raw record, or the content of a notice. For a dirty item: empty, or what a synthetic delete needs."""
    sequence_number: str = ""
    item_bytes: int = 0
    running_until: float = 0
    """If not zero, an invocation with this record may run until then, and its sequence is leased for that long."""
    failed_in_outage: bool = False

    @property
    def identity(self) -> str:
        """The same for every copy of a record."""
        return f"{self.version}/{self.sequence_number}"

    @staticmethod
    def create_dirty_from_keys(keys: Image, version: int, cause: Cause) -> DeadLetter:
        item_id = format_item_id(keys)
        return DeadLetter(EntryType.DIRTY, build_item_sequence_id(item_id), item_id, keys, version, cause, {})

    @staticmethod
    def create_dirty(record: StreamRecord, cause: Cause, *, may_miss_delete: bool = False) -> DeadLetter:
        """With `may_miss_delete`, no relay will see the item's delete, so the image of an update is stored too."""
        image = record.new_image or record.old_image
        stores_image = record.event_name == "REMOVE" or may_miss_delete
        return DeadLetter.create_dirty_from_keys(record.keys, _get_version(record), cause)._replace(
            payload={"image": image, "userIdentity": record.user_identity} if stores_image else {},
            sequence_number=record.sequence_number,
            item_bytes=len(encode_json(image)),
        )

    @staticmethod
    def create_ordered(record: StreamRecord, cause: Cause, partition_key: str | None = None) -> DeadLetter:
        """If `partition_key` names that attribute, the entry joins the sequence of the collection, not of the item."""
        keys = {partition_key: record.keys[partition_key]} if partition_key else record.keys
        key_id = format_item_id(keys)
        sequence_id = build_collection_sequence_id(key_id) if partition_key else build_item_sequence_id(key_id)
        version, number = _get_version(record), record.sequence_number
        return DeadLetter(EntryType.ORDERED, sequence_id, key_id, keys, version, cause, record.raw, number)

    @staticmethod
    def create_abandoned(record: StreamRecord, cause: Cause, partition_key: str | None = None) -> DeadLetter:
        return DeadLetter.create_ordered(record, cause, partition_key)._replace(entry_type=EntryType.ABANDONED)

    @staticmethod
    def create_notice(subject: str, content: JsonObject, cause: Cause) -> DeadLetter:
        return DeadLetter(EntryType.ABANDONED, build_notice_sequence_id(subject), subject, {}, 0, cause, content)

    @staticmethod
    def create_quarantined(record: StreamRecord) -> DeadLetter:
        """Return a notice, so that `record` blocks no item of the current table that happens to have the same id."""
        dead_letter = DeadLetter.create_abandoned(record, _KEY_SCHEMA_MISMATCH)
        return dead_letter._replace(sequence_id=build_notice_sequence_id(record.item_id), keys={})

    @staticmethod
    def create_quarantined_from_state(state: SequenceState) -> DeadLetter:
        return DeadLetter.create_notice(state.item_id, {"keys": state.keys}, _KEY_SCHEMA_MISMATCH)


def _get_version(record: StreamRecord) -> int:
    """Use the time of `record`. With the time of a fast local clock, its replay would outrank the next write."""
    return record.created_at
