"""Item ids: the single string that stands for an item's key attributes."""

import re
from collections.abc import Mapping
from contextlib import suppress
from decimal import Decimal
from typing import Any

from .values import Image, decode_image, encode_image, format_number

KEY_DIGEST_PREFIX = "sha256:"

_MAX_KEY_BYTES = (2048, 1024)  # of a partition key, and of a sort key
_MAX_DIGITS = 38


class InvalidKey(ValueError):
    """`reason` is the message without the key itself, and is safe to log."""

    def __init__(self, quoted_key: str, reason: str) -> None:
        super().__init__(f"{quoted_key} {reason}")
        self.reason = reason


def item_id(keys: Mapping[str, Any]) -> str:
    """Return the `Change.id` of the item with the key attributes `keys`, such as `{"pk": "p1"}`."""
    return format_item_id(encode_image(keys))


def format_item_id(keys: Image) -> str:
    if len(keys) == 1:
        (value,) = keys.values()
        return value.get("S") or _format_key(value)
    return "|".join([_format_key(keys[name]).replace("\\", "\\\\").replace("|", "\\|") for name in sorted(keys)])


def _format_key(value: dict[str, str]) -> str:
    return value["S"] if "S" in value else format_number(Decimal(value["N"])) if "N" in value else value["B"]


def split_item_id(identifier: str) -> list[str]:
    """Return the values in the id of a composite key, sorted by attribute name."""
    escaped = re.findall(r"((?:\\.|[^\\|])*)\|", identifier + "|", flags=re.DOTALL)
    return [re.sub(r"\\(.)", r"\1", part, flags=re.DOTALL) for part in escaped]


def parse_item_id(identifier: str, key_types: Mapping[str, str]) -> Image:
    """Invert `format_item_id`. `key_types` has the type of each key attribute, the partition key first."""
    parts = split_item_id(identifier) if len(key_types) > 1 else [identifier]
    try:
        keys = {name: {key_types[name]: part} for name, part in zip(sorted(key_types), parts, strict=True)}
        values = decode_image(keys)
        is_valid = all(parts) and item_id(values) == identifier and bool(identifier.encode())
    except (ValueError, ArithmeticError):
        is_valid = False
    if not is_valid:
        shape = "|".join(f"<{name}: {key_types[name]}>" for name in sorted(key_types))
        raise InvalidKey(repr(identifier[:100]), f"is not an item id of this table. Its ids have the form {shape}.")
    for name, max_bytes in zip(key_types, _MAX_KEY_BYTES, strict=False):
        if limit := _find_exceeded_limit(values[name], max_bytes):
            raise InvalidKey(f"{identifier[:40]!r}…", f"cannot be an item id: DynamoDB allows {name} at most {limit}.")
    return keys


def _find_exceeded_limit(value: str | bytes | Decimal, max_bytes: int) -> str:
    if isinstance(value, Decimal):
        digits = "".join(map(str, value.as_tuple().digits)).strip("0")
        return f"{_MAX_DIGITS} digits" if len(digits) > _MAX_DIGITS else ""
    size = len(value.encode() if isinstance(value, str) else value)
    return f"{max_bytes:,} bytes" if size > max_bytes else ""


def parse_keys(value: Any, key_types: Mapping[str, str]) -> Image:
    """Return the keys for `value`, which is an item id or keys in DynamoDB JSON."""
    if isinstance(value, str):
        return parse_item_id(value, key_types)
    with suppress(ArithmeticError, AttributeError, LookupError, TypeError):
        if all(value.values()) and get_key_types(value) == key_types:
            return parse_item_id(format_item_id(value), key_types)
    raise InvalidKey(str(value)[:100], f"is not a key of this table, whose key attributes are {dict(key_types)}.")


def get_key_types(keys: Image) -> dict[str, str]:
    return {name: next(iter(value)) for name, value in keys.items()}


def compute_digest(text: str) -> str:
    import hashlib  # Not at import: it would add to the cold start of every decorated handler.

    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:40]


def compute_key_digest(identifier: str) -> str:
    """Return what logs show instead of the item id `identifier`, which can be personal data."""
    return KEY_DIGEST_PREFIX + compute_digest(identifier)
