"""Normalizes an error message into a label for grouping failures. Field names are kept, and values are masked."""

import re
from functools import lru_cache

_MAX_LENGTH = 120

_PYDANTIC = r"\d+ validation errors? for (?P<model>\S+)\n(?:(?P<field>\S.*)\n)? +(?P<reason>.*?)(?: [\[(]type=|$)"
_ZOD = r"""(?s)\[\s*\{.*?"path": \[(?P<field>.*?)\].*?"message": "(?P<reason>[^"]*)"""

_TOKEN = r"""(?<!\w)'[^']*'?|"[^"]*"?|[\w.-]*\d[\w.-]*"""
_QUOTED_NAME = r"""['"][^\W\d](?:[^\W\d]|[. ])*\d*['"]"""
# The context in which a quoted string is an identifier in the code or the schema, and not a value.
_NAME_PREFIX = r"(?i)(KeyError|attribute|field|column|property|argument|reading|named|constraint|relation):? $"
_NAME_SUFFIX = r" (object|is a required property|is required|is not defined)"
_ERROR_NAME = r"""(?i)['"][a-z_]+(exception|error)['"]"""


@lru_cache(maxsize=256)
def build_label(error_type: str, message: str) -> str:
    """Return `error_type` and the masked `message`."""
    text = f"{error_type}: {_extract_first_error(message)}" if message else error_type
    start = len(error_type)

    def mask_token(token: re.Match[str]) -> str:
        if token.start() < start:
            return token[0]
        return re.sub(r"\d+", "*", token[0]) if _is_name(token) else "*"

    return re.sub(_TOKEN, mask_token, text)[: start + _MAX_LENGTH]


def _extract_first_error(message: str) -> str:
    """Skip the header line of a validator's `message`, which is the same for every failure."""
    if match := re.search(_PYDANTIC, message, flags=re.MULTILINE):
        field = ".".join(filter(None, (match["model"], match["field"])))
        return f"{message[: match.start()]}{_mask_digits(field)}: {match['reason']}"
    if match := re.match(_ZOD, message):
        field = ".".join(re.findall(r"\w+", match["field"]))
        return f"{_mask_digits(field)}: {match['reason']}"
    return message.strip().partition("\n")[0]


def _mask_digits(path: str) -> str:
    """Otherwise all of `path` would be masked as one value."""
    return re.sub(r"\d+", "*", path)


def _is_name(token: re.Match[str]) -> bool:
    if not re.fullmatch(_QUOTED_NAME, token[0]):
        return False
    before, after = token.string[: token.start()], token.string[token.end() :]
    return bool(re.search(_NAME_PREFIX, before) or re.match(_NAME_SUFFIX, after) or re.match(_ERROR_NAME, token[0]))
