"""A DynamoDB table that is written with plain dicts and feeds a model stream."""

from collections.abc import Sequence
from typing import Any

from resilient_stream_runtime.model.item_ids import format_item_id, get_key_types
from resilient_stream_runtime.model.values import Image, JsonObject, decode_image, encode_image

from .records import Item, build_record
from .stream import Entry, ModelStream


class ModelTable:
    """Each write returns its stream entry, or None if it changed nothing: DynamoDB then emits no record.

    `keys` names the partition key, and then the sort key if there is one.
    """

    def __init__(
        self, stream: ModelStream, *, keys: Sequence[str] = ("id",), view_type: str = "NEW_AND_OLD_IMAGES"
    ) -> None:
        self.stream = stream
        self.keys = tuple(keys)
        self.key_types = dict.fromkeys(keys, "S")
        """The key types of the latest write."""
        self.view_type = view_type
        self.images: dict[str, Image] = {}
        """The current items in DynamoDB JSON, by item id."""

    def put(self, item: Item, *, shard: int | None = None) -> Entry | None:
        return self._write_item(self._extract_keys(item), encode_image(item), shard)

    def update(self, changes: Item, *, remove: Sequence[str] = (), shard: int | None = None) -> Entry | None:
        """Set attributes of the item whose keys are among `changes`, creating it if it does not exist."""
        item = {**(self.get(changes) or {}), **changes}
        return self.put({name: value for name, value in item.items() if name not in remove}, shard=shard)

    def delete(self, keys: Item) -> Entry | None:
        return self._write_item(self._extract_keys(keys), None)

    def expire(self, keys: Item) -> Entry | None:
        """Delete an item as DynamoDB does when its time to live expires."""
        return self._write_item(self._extract_keys(keys), None, ttl=True)

    def apply_record(self, record: JsonObject) -> Entry:
        """Apply `record` from another stream, with this stream's ARN, sequence number and time."""
        change = record["dynamodb"]
        if change["Keys"].keys() != set(self.keys):
            raise ValueError(
                f"The record's keys are {sorted(change['Keys'])}, and this table's are {sorted(self.keys)}."
            )
        keys = {name: change["Keys"][name] for name in self.keys}
        overrides = {
            "Keys": keys,
            "SequenceNumber": self.stream.allocate_sequence_number(keys),
            "ApproximateCreationDateTime": float(int(self.stream.clock.now())),
        }
        self._store_image(keys, change.get("NewImage"))
        return self.stream.append(record | {"dynamodb": change | overrides, "eventSourceARN": self.stream.arn})

    def get(self, keys: Item) -> dict[str, Any] | None:
        image = self.images.get(format_item_id(self._extract_keys(keys)))
        return None if image is None else decode_image(image)

    def items(self) -> dict[str, dict[str, Any]]:
        """Return the current items by item id, decoded as for a handler."""
        return {item_id: decode_image(image) for item_id, image in self.images.items()}

    def _extract_keys(self, item: Item) -> Image:
        keys = encode_image({name: item.get(name) for name in self.keys})
        for name, value in keys.items():
            if not any(value.get(kind) for kind in "SNB"):
                raise ValueError(f"The item needs its key {name!r}, as a number, a non-empty string or bytes.")
        return keys

    def _write_item(
        self, keys: Image, new: Image | None, shard: int | None = None, *, ttl: bool = False
    ) -> Entry | None:
        old = self.images.get(format_item_id(keys))
        if new == old:
            return None
        stream = self.stream
        number, now = stream.allocate_sequence_number(keys, shard=shard), stream.clock.now()
        record = build_record(
            keys, new, old, sequence_number=number, created_at=now, arn=stream.arn, view_type=self.view_type, ttl=ttl
        )
        self._store_image(keys, new)
        return stream.append(record, shard=shard)

    def _store_image(self, keys: Image, new: Image | None) -> None:
        self.key_types = get_key_types(keys)
        if new is None:
            self.images.pop(format_item_id(keys), None)
        else:
            self.images[format_item_id(keys)] = new
