"""Parse the times that operators type, and format the result for them to verify."""

from __future__ import annotations

import re
from datetime import UTC, date, datetime, time, timedelta

_UNIT_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400}
_DURATION_PART = re.compile(r"(\d+(?:\.\d+)?) ?(s(?:ec(?:ond)?s?)?|m(?:in(?:ute)?s?)?|h(?:(?:ou)?rs?)?|d(?:ays?)?) ?")
_DURATION = re.compile(f"(?:{_DURATION_PART.pattern})+(?:ago)?")
_TIME_OF_DAY = re.compile(r"(\d\d?):(\d\d)(?::(\d\d))?")
_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d|\d{8}T")
_EXAMPLES = "10:00 (local time), 2h, 1h30m, 90m ago, 2027-01-10T10:00 or 2027-01-10T09:00Z"


class InvalidTime(ValueError):
    """The message is for the operator."""


def parse_time(text: str, now: float) -> int:
    """Return `text` as epoch seconds. A time without an offset is local."""
    try:
        timestamp = _parse_timestamp(" ".join(text.split()), now)
        if timestamp is not None and datetime.fromtimestamp(timestamp, UTC).astimezone().year > 1970:
            return int(timestamp)
    except InvalidTime:
        raise
    except (ValueError, OverflowError, OSError):
        pass
    raise InvalidTime(f"{text!r:.60} is not a valid time. Use a form such as {_EXAMPLES}.")


def _parse_timestamp(text: str, now: float) -> float | None:
    if _DURATION.fullmatch(text.lower()):
        return now - sum(
            float(number) * _UNIT_SECONDS[unit[0]] for number, unit in _DURATION_PART.findall(text.lower())
        )
    if match := _TIME_OF_DAY.fullmatch(text):
        hour, minute, second = map(int, match.groups("0"))
        local_time = datetime.combine(date.fromtimestamp(now), time(hour, minute, second))
        if min(_list_timestamps(local_time)) > now:
            local_time -= timedelta(days=1)
        return _resolve_local_time(local_time, now)
    if _ISO_DATE.match(text.upper()):
        parsed = datetime.fromisoformat(text.upper())
        return parsed.timestamp() if parsed.tzinfo else _resolve_local_time(parsed, now)
    return None


def _list_timestamps(local_time: datetime) -> list[float]:
    """There are two if the clocks skip or repeat `local_time`."""
    return sorted({local_time.replace(fold=fold).timestamp() for fold in (0, 1)})


def _resolve_local_time(local_time: datetime, now: float) -> float:
    first, *others = timestamps = _list_timestamps(local_time)
    choices = " or ".join(map(_format_local_time, timestamps))
    if datetime.fromtimestamp(first) != local_time:
        raise InvalidTime(f"{local_time} does not exist in local time, because the clocks changed. Pass {choices}.")
    if others and others[0] <= now:
        raise InvalidTime(f"{local_time} is ambiguous in local time, because the clocks changed. Pass {choices}.")
    return first


def _format_local_time(timestamp: float) -> str:
    return datetime.fromtimestamp(timestamp, UTC).astimezone().isoformat(timespec="seconds")


def format_instant(timestamp: float) -> str:
    instant = datetime.fromtimestamp(timestamp, UTC)
    return f"{instant.astimezone():%Y-%m-%d %H:%M:%S %Z} local time ({instant:%Y-%m-%dT%H:%M:%SZ})"
