"""Convert the keys that an operator passes to DynamoDB JSON and to sequence ids."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from decimal import Decimal
from typing import Any, NamedTuple

from resilient_stream_runtime.model.item_ids import KEY_DIGEST_PREFIX, format_item_id, parse_keys
from resilient_stream_runtime.model.protocol import Delivery, OrderBy
from resilient_stream_runtime.model.values import Image, encode_image
from resilient_stream_runtime.settings import ReplaySettings
from resilient_stream_runtime.store import (
    build_item_sequence_id,
    derive_collection_id,
    list_collection_ids,
    list_sequence_ids_for_digest,
)

Key = str | Mapping[str, Any]

KEY_DIGEST_PATTERN = KEY_DIGEST_PREFIX + "[0-9a-f]{40}"


class KeySelection(NamedTuple):
    sequence_ids: list[str]  # Sorted. Empty if every key is selected.
    storing_ids: set[str] | None  # The sequences that can store their dead letters. None if any can.


def to_image(attributes: Mapping[str, Any]) -> Image:
    """Encode `attributes` as DynamoDB JSON, except for those that already are."""
    return {
        name: value if isinstance(value, dict) else encode_image({name: value})[name]
        for name, value in attributes.items()
    }


def select_keys(keys: Iterable[Key] | None, key_types: Mapping[str, str], settings: ReplaySettings) -> KeySelection:
    """Each of `keys` is an item or a partition key, as an id, JSON or attributes; or a log's `key_digest`.

    If changes keep their order by partition key, an item selects all of it. Alone, it could overtake the others.
    """
    if keys is None:
        return KeySelection([], None)
    if isinstance(keys, str | Mapping):
        raise ValueError(f"keys ({keys!r:.60}) is a single key. Pass a list of keys.")
    sequence_ids, collection_ids, has_digest = set(), set(), False
    partition_key = next(iter(key_types))
    is_ordered_by_collection = len(key_types) > 1 and (settings.delivery, settings.order_by) == (
        Delivery.EVERY_CHANGE,
        OrderBy.PARTITION_KEY,
    )
    for key in keys:
        if isinstance(key, str) and re.fullmatch(KEY_DIGEST_PATTERN, key):
            if is_ordered_by_collection:
                raise ValueError(f"{key} identifies an item, but order_by is PARTITION_KEY. Pass the partition key.")
            sequence_ids.update(list_sequence_ids_for_digest(key.removeprefix(KEY_DIGEST_PREFIX)))
            has_digest = True
            continue
        for image in _parse_key(key, key_types):
            if len(image) == len(key_types) and not is_ordered_by_collection:
                sequence_ids.add(build_item_sequence_id(format_item_id(image)))
            else:
                sequence_ids.add(derive_collection_id(image, partition_key))
            collection_ids.update(list_collection_ids(image))
    if not sequence_ids:
        raise ValueError("keys is empty. Omit it to select every key.")
    return KeySelection(sorted(sequence_ids), None if has_digest else sequence_ids | collection_ids)


def _parse_key(key: Key, key_types: Mapping[str, str]) -> list[Image]:
    """Return every valid reading of `key`, because the id of an item can also be a partition key."""
    values: list[Any] = [key] if isinstance(key, str) else []
    with suppress(ValueError, ArithmeticError, AttributeError, RecursionError, TypeError):
        values = [to_image(json.loads(key, parse_float=Decimal) if isinstance(key, str) else key)]
    partition_key = next(iter(key_types))
    schemas = [key_types, {partition_key: key_types[partition_key]}][: len(key_types)]
    images = []
    for value in values:
        for schema in schemas:
            with suppress(ValueError):
                images.append(parse_keys(value, schema))
    if not images:
        raise ValueError(f"{key!r:.100} is not a key of this table, whose key attributes are {dict(key_types)}.")
    return images
