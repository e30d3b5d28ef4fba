"""A DynamoDB stream record. No other module of the runtime depends on the structure of its JSON."""

from __future__ import annotations

import os
import time
from typing import Any

from .item_ids import format_item_id
from .values import Image, JsonObject, encode_json, from_boto3

CREATION_TIME_FIELD = "ApproximateCreationDateTime"


class StreamRecord:
    """A read-only view of `raw`, which is in the format of Lambda's events. Conversions return a new record."""

    __slots__ = ("_change", "item_id", "keys", "new_image", "raw")

    def __init__(self, raw: JsonObject) -> None:
        self.raw = raw
        self._change: JsonObject = raw["dynamodb"]
        self.keys: Image = self._change["Keys"]
        self.new_image: Image | None = self._change.get("NewImage")
        self.item_id = format_item_id(self.keys)

    @staticmethod
    def from_streams_api(record: Any, stream_arn: str) -> StreamRecord:
        """Convert `record` from the format of boto3's `get_records`."""
        created_at = int(record["dynamodb"]["ApproximateCreationDateTime"].timestamp())
        change = record["dynamodb"] | {"ApproximateCreationDateTime": created_at}
        raw = record | {"eventSourceARN": stream_arn, "dynamodb": change}
        if identity := record.get("userIdentity"):
            raw["userIdentity"] = {"type": identity.get("Type"), "principalId": identity.get("PrincipalId")}
        return StreamRecord(from_boto3(raw))

    @staticmethod
    def create_synthetic(
        stream_arn: str, event_name: str, keys: Image, image: Image, *, created_at: int, sequence_number: int
    ) -> StreamRecord:
        """`image` is the new image of an INSERT, or the old image of a REMOVE."""
        images = {"OldImage" if event_name == "REMOVE" else "NewImage": image}
        change = {
            "ApproximateCreationDateTime": created_at,
            "Keys": keys,
            **images,
            "SequenceNumber": str(sequence_number),
            "SizeBytes": len(encode_json(images)),
            "StreamViewType": "NEW_AND_OLD_IMAGES",
        }
        raw = {
            "eventID": _create_event_id(),
            "eventName": event_name,
            "eventVersion": "1.1",
            "eventSource": "aws:dynamodb",
            "awsRegion": stream_arn.split(":")[3],
            "eventSourceARN": stream_arn,
            "dynamodb": change,
        }
        return StreamRecord(raw)

    @property
    def event_id(self) -> str | None:
        return self.raw.get("eventID")

    @property
    def event_name(self) -> str:
        name: str = self.raw["eventName"]
        return name

    @property
    def old_image(self) -> Image | None:
        return self._change.get("OldImage")

    @property
    def sequence_number(self) -> str:
        return str(self._change["SequenceNumber"])

    @property
    def created_at(self) -> int:
        """Epoch seconds. The field is optional, and AWS's own sample event lacks it."""
        return int(self._change.get("ApproximateCreationDateTime", time.time()))

    @property
    def size_bytes(self) -> int:
        return int(self._change.get("SizeBytes", 0))

    @property
    def user_identity(self) -> JsonObject | None:
        return self.raw.get("userIdentity")

    def to_insert(self) -> StreamRecord:
        return self._copy({"eventName": "INSERT"}, OldImage=None)

    def to_remove(self) -> StreamRecord:
        return self._copy({"eventName": "REMOVE"}, NewImage=None)

    def with_user_identity(self, identity: JsonObject) -> StreamRecord:
        return self._copy({"userIdentity": identity})

    def with_old_image(self, image: Image | None) -> StreamRecord:
        return self._copy({}, OldImage=image)

    def with_event_id(self, event_id: str) -> StreamRecord:
        return self._copy({"eventID": event_id})

    def without_creation_time(self) -> StreamRecord:
        return self._copy({}, ApproximateCreationDateTime=None)

    def with_new_event_id(self) -> StreamRecord:
        return self.with_event_id(_create_event_id())

    def build_follow_up(self, old_image: Image | None = None) -> StreamRecord:
        """Return the MODIFY that completes this INSERT as an upsert. `old_image` defaults to the inserted image.

        A mirror can ignore an INSERT of a row that it has, and a MODIFY of a row that it lacks. One of the two applies.
        """
        number = self.sequence_number
        return self._copy(
            {"eventID": _create_event_id(), "eventName": "MODIFY"},
            OldImage=old_image or self.new_image,
            SequenceNumber=str(int(number) + 1).zfill(len(number)),
        )

    def _copy(self, fields: JsonObject, **change_fields: object) -> StreamRecord:
        """A value of None in `change_fields` removes that field."""
        change = {name: value for name, value in (self._change | change_fields).items() if value is not None}
        return StreamRecord(self.raw | fields | {"dynamodb": change})


def build_filter_input(keys: Image, image: Image | None = None) -> JsonObject:
    """Return the part of a raw record that a filter pattern on an item's state can test."""
    return {"dynamodb": {"Keys": keys, "NewImage": image} if image else {"Keys": keys}}


def _create_event_id() -> str:
    return os.urandom(16).hex()
