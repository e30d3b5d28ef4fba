"""Validates an operator's edit of a stored record. Only the non-key attributes of its images can change."""

import re
from binascii import a2b_base64
from collections.abc import Iterator
from decimal import Decimal
from typing import Any

from .json_depth import MAX_JSON_DEPTH, is_nested_too_deeply
from .record import StreamRecord
from .values import Image, JsonObject, encode_json, format_number

_IMAGE_NAMES = ("NewImage", "OldImage")
_MAX_ADDED_BYTES = 400 * 1024  # DynamoDB's limit for a whole item.
_NUMBER_PATTERN = r"[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?"


class InvalidEdit(ValueError):
    """The message can name keys and attributes, so it must not be logged."""


def apply_edit(stored: StreamRecord, edited: JsonObject) -> StreamRecord:
    """Return `stored` with the images of `edited`. Any other field of `edited` must be unchanged, or omitted."""
    change = edited.get("dynamodb")
    if not isinstance(change, dict) or not change.keys() >= {"Keys", "SequenceNumber"}:
        raise InvalidEdit('The edit is not a stream record: it needs "dynamodb", with "Keys" and "SequenceNumber".')
    if is_nested_too_deeply(edited):
        raise InvalidEdit(f"The edit is nested more than {MAX_JSON_DEPTH} levels deep.")
    _validate_identity(stored, edited)
    images = {name: change.get(name) for name in _IMAGE_NAMES if name in stored.raw["dynamodb"]}
    for name, image in images.items():
        _validate_image(name, image, stored.keys)
    result = StreamRecord(stored.raw | {"dynamodb": stored.raw["dynamodb"] | images})
    if len(encode_json(result.raw)) - len(encode_json(stored.raw)) > _MAX_ADDED_BYTES:
        raise InvalidEdit(f"The edit adds more than {_MAX_ADDED_BYTES:,} bytes, which exceeds the size of any item.")
    return result


def _validate_identity(stored: StreamRecord, edited: JsonObject) -> None:
    change = edited["dynamodb"]
    if change["Keys"] != stored.keys:
        raise InvalidEdit(
            f"The edit has other Keys than the failing record, which belongs to the item {stored.item_id}. "
            "Keys cannot change: edit an export of that record."
        )
    if change["SequenceNumber"] != stored.sequence_number:
        raise InvalidEdit(
            f"The edit has the SequenceNumber {change['SequenceNumber']!r:.60}, but the failing record has "
            f"{stored.sequence_number!r}. Edit an export of that record."
        )
    if name := next(_iter_changed_fields(stored.raw, edited), None):
        raise InvalidEdit(
            f"The edit changes or adds the field {name!r:.60}. Only the attributes in the record's NewImage and "
            "OldImage can change."
        )


def _iter_changed_fields(stored: JsonObject, edited: JsonObject) -> Iterator[str]:
    for name, value in edited.items():
        if name not in stored:
            yield name
        elif name == "dynamodb":
            yield from _iter_changed_fields(stored[name], value)
        elif value != stored[name] and name not in (*_IMAGE_NAMES, "SizeBytes"):
            yield name


def _validate_image(image_name: str, image: Any, keys: Image) -> None:
    if not isinstance(image, dict):
        raise InvalidEdit(f"The edit needs the object {image_name}, which the failing record has.")
    for name, value in keys.items():
        if image.get(name) != value:
            raise InvalidEdit(f"The edit changes or omits the key attribute {image_name}.{name}. Keys cannot change.")
    _validate_value(image_name, {"M": image})


def _validate_value(path: str, value: Any) -> None:
    match list(value.items()) if isinstance(value, dict) else None:
        case [("M", dict(members))]:
            for name, member in members.items():
                _validate_value(f"{path}.{name}", member)
        case [("L", list(members))]:
            for index, member in enumerate(members):
                _validate_value(f"{path}[{index}]", member)
        case [("BOOL", bool())] | [("NULL", True)]:
            pass
        case [("SS" | "NS" | "BS" as kind, [_, *_] as members)] if all(_is_scalar(kind[0], part) for part in members):
            pass
        case [(kind, text)] if _is_scalar(kind, text):
            pass
        case _:
            raise InvalidEdit(
                f"{path:.200} is not a valid value in DynamoDB JSON. Write one type with its value, as in "
                '{"S": "text"}, {"N": "12.5"} or {"BOOL": true}. A set needs a member, and binary is base64.'
            )


def _is_scalar(kind: str, text: Any) -> bool:
    if not isinstance(text, str):
        return False
    try:
        if kind == "N":
            format_number(Decimal(text))
            return re.fullmatch(_NUMBER_PATTERN, text) is not None
        if kind == "B":
            a2b_base64(text, strict_mode=True)
    except (ValueError, ArithmeticError):
        return False
    return kind in ("S", "B")
