"""The DynamoDB value codec. An image is an item in the format of Lambda's events: typed, with binary as base64."""

import json
from binascii import a2b_base64, b2a_base64
from collections.abc import Mapping, Set
from decimal import Decimal
from json.encoder import encode_basestring
from typing import Any

Image = dict[str, dict[str, Any]]
JsonObject = dict[str, Any]


def decode_image(image: Image) -> dict[str, Any]:
    # Most attributes are strings and numbers, so their decoding is inlined.
    return {
        name: value["S"] if "S" in value else Decimal(value["N"]) if "N" in value else _decode_value(value)
        for name, value in image.items()
    }


def _decode_value(value: dict[str, Any]) -> Any:
    if "M" in value:
        return decode_image(value["M"])
    if "L" in value:
        return [
            part["S"] if "S" in part else Decimal(part["N"]) if "N" in part else _decode_value(part)
            for part in value["L"]
        ]
    if "BOOL" in value:
        return value["BOOL"]
    if "SS" in value:
        return set(value["SS"])
    if "NULL" in value:
        return None
    if "B" in value:
        return a2b_base64(value["B"])
    if "NS" in value:
        return set(map(Decimal, value["NS"]))
    if "BS" in value:
        return set(map(a2b_base64, value["BS"]))
    raise ValueError(f"{list(value)} is not a DynamoDB attribute type.")


def encode_image(item: Mapping[str, Any]) -> Image:
    return {name: _encode_value(value) for name, value in item.items()}


def _encode_value(value: Any) -> dict[str, Any]:
    if isinstance(value, str):
        return {"S": value}
    if isinstance(value, bool):
        return {"BOOL": value}
    if isinstance(value, int | float | Decimal):
        return {"N": format_number(Decimal(str(value)))}
    if isinstance(value, bytes | bytearray):
        return {"B": _encode_base64(value)}
    if value is None:
        return {"NULL": True}
    return _encode_collection(value)


def _encode_collection(value: Any) -> dict[str, Any]:
    if isinstance(value, Mapping):
        return {"M": encode_image(value)}
    if isinstance(value, list | tuple):
        return {"L": [_encode_value(element) for element in value]}
    if isinstance(value, Set):
        return _encode_set(value)
    raise TypeError(f"DynamoDB cannot store a {type(value).__name__}. Convert it to a string, number or bytes.")


def _encode_set(value: Set[Any]) -> dict[str, Any]:
    members = [_encode_value(member) for member in value]
    for kind in "SNB":
        if members and all(kind in member for member in members):
            return {kind + "S": sorted(member[kind] for member in members)}
    raise TypeError("A DynamoDB set must be nonempty, with only strings, only numbers or only bytes. Use a list.")


def _encode_base64(value: bytes | bytearray) -> str:
    return b2a_base64(value, newline=False).decode()


def format_number(number: Decimal) -> str:
    """Return the canonical form of `number`: no exponent and no trailing zeros. `Decimal.normalize` would round."""
    if not number.is_finite() or (number and not -130 <= number.adjusted() <= 125):
        raise ValueError(f"{number} is outside DynamoDB's range of numbers, 1E-130 to 9.9E+125 either way.")
    text = format(number, "f") if number else "0"
    return text.rstrip("0").rstrip(".") if "." in text else text


def from_boto3(value: Any) -> Any:
    """Convert `value`, an image or a record from boto3, to Lambda's format, which has base64 instead of bytes."""
    return json.loads(json.dumps(value, default=_encode_base64))


def decode_item(item: Mapping[str, Any]) -> dict[str, Any]:
    """Decode `item`, from boto3's low-level client, as `Change.new` is decoded. boto3's own decoder fails on 1E+40."""
    return decode_image(from_boto3(item))


def to_boto3_keys(keys: Image) -> dict[str, Any]:
    return {name: {"B": a2b_base64(value["B"])} if "B" in value else value for name, value in keys.items()}


def are_images_equal(first: Image | None, second: Image | None) -> bool:
    """Ignore the order of sets. Decoded values cannot be compared directly, because `True == Decimal(1)`."""
    if first is None or second is None:
        return first is second
    return first == second or encode_image(decode_image(first)) == encode_image(decode_image(second))


def encode_json(value: object) -> bytes:
    """Serialize a record or an event. This dominates the relay's CPU time, and `ensure_ascii` is the fastest mode."""
    return json.dumps(value, check_circular=False, separators=(",", ":")).encode()


def to_json(value: Any) -> str:
    """Serialize `value`, a decoded image or any part of one, as JSON.

    Numbers keep every digit and whole ones are integers, sets become sorted arrays, and bytes become base64.
    """
    if isinstance(value, str):
        return encode_basestring(value)
    if isinstance(value, Decimal):
        return format_number(value)
    if isinstance(value, dict):
        return "{" + ",".join([f"{encode_basestring(name)}:{to_json(part)}" for name, part in value.items()]) + "}"
    if isinstance(value, list | tuple):
        return "[" + ",".join(map(to_json, value)) + "]"
    if isinstance(value, set | frozenset):
        return to_json(sorted(value))
    if isinstance(value, bytes):
        return f'"{_encode_base64(value)}"'
    return json.dumps(value, allow_nan=False)
