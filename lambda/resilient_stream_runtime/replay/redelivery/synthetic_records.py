"""Creates stream records for the current state of items."""

from __future__ import annotations

import secrets
from dataclasses import dataclass

from ...model.record import StreamRecord
from ...model.values import Image, JsonObject
from ...store import SequenceState

# Real sequence numbers have 21 digits or more, and in AWS's samples an item's next one is at least 10**20 higher.
_MIN_SEQUENCE_NUMBER = 10**20
_RANGE_BELOW_REAL_NUMBERS = 10**19
_RANGE_AFTER_REAL_NUMBER = 10**15


@dataclass(slots=True)
class DirtyItem:
    """An item whose state in the sink may differ from the table."""

    keys: Image
    version: int
    """The minimum version of a synthetic record."""
    sequence_number: int = 0
    """That of the newest change that was parked."""
    size: int = 0
    """The last known size of its image, in bytes of JSON."""
    last_image: JsonObject | None = None
    """The stored `image` and `userIdentity`, for a synthetic delete."""

    @staticmethod
    def from_state(state: SequenceState, last_image: JsonObject | None) -> DirtyItem:
        marker = state.dirty
        return DirtyItem(
            state.keys, marker.version_floor, int(marker.sequence_number or 0), marker.item_bytes, last_image
        )


class SyntheticRecordFactory:
    """For one event. Handlers deduplicate on ids and compare sequence numbers, so no two records share either."""

    def __init__(self, stream_arn: str) -> None:
        self._stream_arn = stream_arn
        self._offset = secrets.randbelow(_RANGE_BELOW_REAL_NUMBERS)

    def create_record(self, item: DirtyItem, image: Image | None) -> StreamRecord:
        """Return an INSERT of `image`, or a REMOVE if it is None."""
        last = item.last_image or {}
        record = StreamRecord.create_synthetic(
            self._stream_arn,
            "REMOVE" if image is None else "INSERT",
            item.keys,
            image or last.get("image") or item.keys,
            created_at=item.version,
            sequence_number=self._allocate_sequence_number(item.sequence_number),
        )
        return record.with_user_identity(last["userIdentity"]) if image is None and last.get("userIdentity") else record

    def _allocate_sequence_number(self, parked_number: int) -> int:
        """Return one between `parked_number` and the item's next change, or if that is zero, below any real number."""
        self._offset += 2  # A follow-up takes the number between.
        if parked_number:
            return parked_number + 1 + self._offset % _RANGE_AFTER_REAL_NUMBER
        return _MIN_SEQUENCE_NUMBER + self._offset
