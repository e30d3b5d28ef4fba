"""One change to one item."""

from __future__ import annotations

from enum import StrEnum
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from ..model.item_ids import compute_key_digest
from ..model.record import StreamRecord
from ..model.values import JsonObject, decode_image

if TYPE_CHECKING:  # The default lets strict type checkers accept a bare `Change`. Python has it from 3.13.
    import typing_extensions

    ItemT = typing_extensions.TypeVar("ItemT", default=Any)
else:
    ItemT = TypeVar("ItemT")

_UNREAD: Any = object()


class ChangeKind(StrEnum):
    """The record's `eventName`."""

    INSERT = "INSERT"
    MODIFY = "MODIFY"
    REMOVE = "REMOVE"


class Change(Generic[ItemT]):
    """A stream record, with its images decoded on first use. Numbers are `Decimal`s and binary values `bytes`."""

    __slots__ = ("_hides_old", "_new", "_old", "_raw", "_record", "_was_kind_read", "is_replay", "item")

    item: ItemT | None
    """The result of the handler's `model=` for `new`. None for a delete, or without a model."""

    is_replay: bool
    """Whether this comes from the dead-letter store or from a resync, and not straight from the stream."""

    def __init__(self, raw: JsonObject, hide_old: bool = False, is_replay: bool = False) -> None:
        self._record = StreamRecord(raw)
        self._hides_old = hide_old
        self._was_kind_read = False
        self.is_replay = is_replay
        self.item = None
        self._new: dict[str, Any] | None = _UNREAD
        self._old: dict[str, Any] | None = _UNREAD
        self._raw: JsonObject = _UNREAD

    @property
    def id(self) -> str:
        """The item's key as one string, which is unique within the table."""
        return self._record.item_id

    @property
    def event_id(self) -> str:
        """The id to deduplicate on: the same for every copy of a stream record, and different for all others."""
        return str(self._record.event_id or self.sequence_number)

    @property
    def kind(self) -> ChangeKind:
        """Under `LATEST_STATE`, an `INSERT` can be of an item that the sink has. A `MODIFY` then follows it."""
        self._was_kind_read = True
        return ChangeKind(self._record.event_name)

    @property
    def keys(self) -> dict[str, Any]:
        """The key attributes, which every change has."""
        return decode_image(self._record.keys)

    @property
    def new(self) -> dict[str, Any] | None:
        """The item after the change. None means that it was deleted."""
        if self._new is _UNREAD:
            image = self._record.new_image
            self._new = None if image is None else decode_image(image)
        return self._new

    @property
    def old(self) -> dict[str, Any] | None:
        """The item before the change, if the stream carries it. None when the relay delivers `LATEST_STATE`."""
        if self._old is _UNREAD:
            image = None if self._hides_old else self._record.old_image
            self._old = None if image is None else decode_image(image)
        return self._old

    @property
    def raw(self) -> JsonObject:
        """A copy of the record as it arrived."""
        self._was_kind_read = True
        if self._raw is _UNREAD:
            self._raw = _copy_json(self._record.raw)
        return self._raw

    @property
    def version(self) -> int:
        """Whole epoch seconds, for a "not older than" write such as OpenSearch's `external_gte`."""
        return self._record.created_at

    @property
    def sequence_number(self) -> str:
        """As Lambda sent it. It has no order across shards, so compare `version` instead."""
        return self._record.sequence_number

    @property
    def is_ttl_expiry(self) -> bool:
        """Whether the record says that DynamoDB's time to live deleted the item. False does not rule that out."""
        identity = self._record.user_identity or {}
        return identity.get("type") == "Service" and identity.get("principalId") == "dynamodb.amazonaws.com"

    def _reset(self) -> None:
        """Discard any mutation by a failed attempt, so that the next one sees the original record."""
        self.item = None
        self._new = self._old = self._raw = _UNREAD

    def _drop_images(self) -> None:
        """Reduce the garbage collector's work in a large batch. The images are decoded again on demand."""
        self._new = self._old = _UNREAD

    def __repr__(self) -> str:
        # This can appear in logs, so it has neither the key nor an image.
        return f"Change({self._record.event_name}, key_digest={compute_key_digest(self.id)!r})"


def _copy_json(value: Any) -> Any:
    """Several times as fast as `copy.deepcopy`, which has to detect cycles."""
    if isinstance(value, dict):
        return {name: _copy_json(member) for name, member in value.items()}
    return [_copy_json(member) for member in value] if isinstance(value, list) else value
