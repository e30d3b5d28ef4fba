"""The stored names of all JSON fields, which never change with the code. docs/internals.md describes the rows.

Each mapping is from an attribute to its stored name. Readers ignore unknown fields, so a later release can add some.
"""

import json
import zlib
from collections.abc import Mapping
from typing import Any

from ..model.errors import Cause, CauseKind
from ..model.values import JsonObject
from .backend import FORMAT, Key, Row, create_token
from .state import (
    OPENING_HOLDER,
    AbandonedEntries,
    DirtyMarker,
    Lease,
    OrderedEntries,
    RetrySchedule,
    SequenceState,
)

StoredNames = Mapping[str, str]


def _map_names(*unchanged_names: str, **stored_names: str) -> StoredNames:
    return {name: name for name in unchanged_names} | stored_names


CAUSE = _map_names("kind", "type", "message", "at", "traceback")
STATE = _map_names(
    "item_id", "keys", "failed_in_outage", "running_until", "guarded_since", created_at="since", park_token="token"
)
ORDERED = _map_names(
    entry_count="held", first_offset="first_arrival", next_offset="next_arrival", dequeued_count="dequeued"
)
DIRTY = _map_names(
    "version_floor", "sequence_number", "item_bytes", "image_name", is_set="stale", image_part_count="image_parts"
)
ABANDONED = _map_names(entry_count="kept", is_rewound="rewound")
RETRY = _map_names(
    "progressed_at", "not_before", attempt_count="attempts", next_attempt_at="due", last_attempt_at="tried_at"
)
PAGE = _map_names("name", "size", part_count="parts", entry_count="entries")
BACKLOG = _map_names("groups", "counted_at", is_complete="complete")
CAUSE_GROUP = _map_names(
    *("label", "kind", "oldest", "newest", "failed_at", "is_unverified"),
    item_count="items",
    dead_letter_count="letters",
    last_error_label="setback_label",
    last_error_kind="setback_kind",
    min_attempt_count="fewest_attempts",
    never_replayed_count="never_replayed",
    leased_count="leased",
)
SEGMENT = _map_names(
    *("run", "number", "pending", "version_floor", "cursor", "leased_until", "scanned", "synced", "parked", "absent"),
    total_segments="of",
    updated_at="updated",
    is_scan_complete="scanned_all",
    failed_page_attempts="fruitless_pages",
)
OUTAGE = _map_names(
    "started_at", "cause_type", "cause_kind", "parked_count", "probed_until", "retry_at", recovered_at="at"
)
SCHEDULER = _map_names("holder", "held_until", "deployment", "deployed_at", "recovered_at", "retry_at")
GATE = _map_names("paused_at", "paused_by", "redelivery_id", "redelivering_since")
REDELIVERY = _map_names(
    *("id", "started_at", "caller", "is_ordered", "has_new_event_ids", "expected_count", "ready_at"),
    *("leased_until", "lease_holder"),
)
STREAM_SCAN = _map_names(
    *("stream_arn", "since", "until", "sequence_ids", "positions", "started_shard_ids", "finished_shard_ids"),
    *("scanned_count", "selected_count", "selected_bytes", "is_trimmed", "is_done", "extra_seconds"),
)
BLOCKED_KEYS = _map_names("scanned_at", relay_name="relay", is_complete="complete")
OWNER = _map_names("consumer", "mapping_id", "relay", "stream_arn", "guarded_at", "unguarded_until")

_REQUIRED_STATE_FIELDS = ("item_id", "keys", "since")
_STORED_ABANDONED_KIND = "discarded"

STATE_SORT_KEY = "head"
# Sequences that were never replayed have their own index partitions, which are read latest first, so that a new one
# does not queue behind many that keep failing.
NEW_INDEX, RETRIED_INDEX, _INACTIVE_INDEX = "new", "retried", "kept"
INDEX_SHARD_COUNT = 16  # An index partition takes 1,000 writes a second, and parking one record can make three.


def serialize_fields(value: object, names: StoredNames) -> JsonObject:
    return {stored_name: getattr(value, attribute) for attribute, stored_name in names.items()}


def deserialize_fields(data: Mapping[str, Any], names: StoredNames) -> dict[str, Any]:
    """Return constructor arguments. An attribute that no longer exists therefore raises, and drops no field."""
    return {attribute: data[stored_name] for attribute, stored_name in names.items() if stored_name in data}


def dump_data(data: Mapping[str, Any]) -> str:
    return json.dumps(data, separators=(",", ":"))


def serialize_cause(cause: Cause) -> JsonObject:
    data = serialize_fields(cause, CAUSE)
    return data | {"kind": _STORED_ABANDONED_KIND} if cause.kind == CauseKind.ABANDONED else data


def deserialize_cause(data: Mapping[str, Any]) -> Cause:
    cause = Cause(**deserialize_fields(data, CAUSE))
    return cause._replace(kind=CauseKind.ABANDONED.value) if cause.kind == _STORED_ABANDONED_KIND else cause


def build_state_key(sequence_id: str) -> Key:
    return sequence_id, STATE_SORT_KEY


def serialize_state(state: SequenceState) -> Row:
    """A write costs a unit per KB, so unset fields are omitted. The index does not project the traceback's `body`."""
    parts = (
        (state, STATE),
        (state.ordered, ORDERED),
        (state.dirty, DIRTY),
        (state.abandoned, ABANDONED),
        (state.retry, RETRY),
    )
    data: JsonObject = {}
    for part, names in parts:
        data |= serialize_fields(part, names)
    data = {name: value for name, value in data.items() if value or name in _REQUIRED_STATE_FIELDS}
    if state.lease:
        data["lease_holder"], data["lease_expires_at"] = state.lease
    data["cause"] = serialize_cause(state.cause._replace(traceback=""))
    if state.last_attempt_error:
        data["setback"] = serialize_cause(state.last_attempt_error._replace(traceback=""))
    traceback = state.cause.traceback.encode(errors="backslashreplace")
    return Row(
        build_state_key(state.sequence_id),
        dump_data(data),
        body=zlib.compress(traceback) if traceback else b"",
        revision=create_token(),
        index_partition=_select_index_partition(state),
        due_at=int(max(state.retry.next_attempt_at, state.retry.not_before)),
        format=FORMAT,
    )


def _select_index_partition(state: SequenceState) -> str | None:
    """Each change of the index costs a write. So opening a sequence does not add it, and a claim does not move it."""
    if state.is_leased_to(OPENING_HOLDER) and not state.dead_letter_count:
        return None
    is_retried = state.retry.attempt_count > state.is_claimed
    index = _INACTIVE_INDEX if not state.is_active else RETRIED_INDEX if is_retried else NEW_INDEX
    return f"{index}#{int(state.sequence_id[-2:], 16) % INDEX_SHARD_COUNT}"


def deserialize_state(row: Row) -> SequenceState:
    data = json.loads(row.data)
    traceback = zlib.decompress(row.body) if row.body and row.format > 1 else row.body
    # In format 1, `due` is also the expiry of the lease.
    expires_at = data.get("lease_expires_at", data.get("due"))
    return SequenceState(
        sequence_id=row.key[0],
        cause=deserialize_cause(data["cause"] | {"traceback": traceback.decode()}),
        last_attempt_error=deserialize_cause(data["setback"]) if "setback" in data else None,
        ordered=OrderedEntries(**deserialize_fields(data, ORDERED)),
        dirty=DirtyMarker(**deserialize_fields(data, DIRTY)),
        abandoned=AbandonedEntries(**deserialize_fields(data, ABANDONED)),
        retry=RetrySchedule(**deserialize_fields(data, RETRY)),
        lease=Lease(data["lease_holder"], expires_at) if data.get("lease_holder") else None,
        **deserialize_fields(data, STATE),
    )
