"""The fields of JSON log lines, for the decorators, the relay and replay."""

import time

from .errors import Cause
from .item_ids import compute_key_digest


def build_log_fields(level: str, message: str, now: float) -> dict[str, object]:
    """With a log level configured, Lambda treats a JSON line without `timestamp` as INFO, whatever its `level`."""
    timestamp = time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(now)) + f".{int(now % 1 * 1000):03}Z"
    return {"timestamp": timestamp, "level": level, "message": message}


def build_failure_fields(
    item_id: str, sequence_number: str | None, outcome: str, cause: Cause, now: float
) -> dict[str, object]:
    """Omit `item_id` and the message of `cause`, since both can contain item data."""
    return build_log_fields("ERROR", "record failed", now) | {
        "key_digest": compute_key_digest(item_id),
        "sequence_number": sequence_number,
        "outcome": outcome,
        "cause": cause.type,
        "cause_kind": cause.kind,
        "at": cause.at,
    }
