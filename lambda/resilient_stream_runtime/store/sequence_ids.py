"""A sequence is the dead letters of one ordering key. Its id is a digest, since the key can be too long for a row's."""

from ..model.item_ids import compute_digest, format_item_id
from ..model.values import Image

_ITEM, _COLLECTION, _NOTICE = "item#", "collection#", "notice#"


def build_item_sequence_id(item_id: str) -> str:
    return _ITEM + compute_digest(item_id)


def build_collection_sequence_id(partition_id: str) -> str:
    """A collection is all the items that share a partition key, in a table with a sort key."""
    return _COLLECTION + compute_digest(partition_id)


def derive_collection_id(keys: Image, partition_key: str) -> str:
    """Return the sequence id of the collection that has the item with `keys`."""
    return build_collection_sequence_id(format_item_id({partition_key: keys[partition_key]}))


def list_collection_ids(keys: Image) -> list[str]:
    """Return an id for each attribute of an item's `keys`, since they do not say which is the partition key."""
    return [derive_collection_id(keys, name) for name in keys]


def build_notice_sequence_id(subject: str) -> str:
    """A notice reports something that cannot be replayed, such as an unreadable message."""
    return _NOTICE + compute_digest(subject)


def is_collection_id(sequence_id: str) -> bool:
    return sequence_id.startswith(_COLLECTION)


def list_sequence_ids_for_digest(digest: str) -> list[str]:
    return [prefix + digest for prefix in (_ITEM, _COLLECTION, _NOTICE)]
