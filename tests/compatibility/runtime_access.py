"""The compatibility tests' only use of private modules and attributes. A refactoring changes this module alone.

A raw row is a DynamoDB item in boto3's form, and `raw_rows` is a dict of them by `(pk, sk)`.
"""

import json
from operator import attrgetter
from types import SimpleNamespace

from resilient_stream_runtime.aws import dynamodb
from resilient_stream_runtime.model.errors import Cause, CauseKind
from resilient_stream_runtime.store import (
    MAX_LIVE_COUNT,
    Backlog,
    DeadLetter,
    DeadLetterStore,
    EntryType,
    blocked_keys,
    gate,
    serialization,
)
from resilient_stream_runtime.store.backend import ABSENT, Write
from resilient_stream_runtime.store.documents import write_document
from resilient_stream_runtime.store.pages import Page, paginate
from resilient_stream_tools.testing import VirtualClock
from resilient_stream_tools.testing.memory_adapters import MemoryBackend
from tests.support.cli_harness import CliHarness
from tests.support.store_samples import get_row_type


def _map_attributes(*unchanged_names, **attribute_paths):
    return {name: name for name in unchanged_names} | attribute_paths


# Attribute paths by stored name. They are independent of `serialization`, so that two swapped names there fail a test.
_CAUSE_ATTRIBUTES = _map_attributes("kind", "type", "message", "at", "traceback")
_STATE_ATTRIBUTES = _map_attributes(
    "item_id",
    "keys",
    "failed_in_outage",
    "running_until",
    "guarded_since",
    since="created_at",
    token="park_token",
    due="retry.next_attempt_at",
    held="ordered.entry_count",
    first_arrival="ordered.first_offset",
    next_arrival="ordered.next_offset",
    dequeued="ordered.dequeued_count",
    stale="dirty.is_set",
    version_floor="dirty.version_floor",
    sequence_number="dirty.sequence_number",
    item_bytes="dirty.item_bytes",
    image_name="dirty.image_name",
    image_parts="dirty.image_part_count",
    kept="abandoned.entry_count",
    rewound="abandoned.is_rewound",
    attempts="retry.attempt_count",
    tried_at="retry.last_attempt_at",
    progressed_at="retry.progressed_at",
    not_before="retry.not_before",
)
_BACKLOG_ATTRIBUTES = _map_attributes("counted_at", complete="is_complete")
_CAUSE_GROUP_ATTRIBUTES = _map_attributes(
    *("label", "kind", "oldest", "newest", "failed_at", "is_unverified"),
    items="item_count",
    letters="dead_letter_count",
    setback_label="last_error_label",
    setback_kind="last_error_kind",
    fewest_attempts="min_attempt_count",
    never_replayed="never_replayed_count",
    leased="leased_count",
)
_SEGMENT_ATTRIBUTES = _map_attributes(
    *("run", "number", "pending", "version_floor", "cursor", "leased_until", "scanned", "synced", "parked", "absent"),
    of="total_segments",
    updated="updated_at",
    scanned_all="is_scan_complete",
) | {"fruitless_pages": "failed_page_attempts"}
_OUTAGE_ATTRIBUTES = _map_attributes(
    "started_at", "cause_type", "cause_kind", "parked_count", "probed_until", "retry_at", at="recovered_at"
)
_SCHEDULER_ATTRIBUTES = _map_attributes("holder", "held_until", "deployment", "deployed_at", "recovered_at", "retry_at")
_BLOCKED_KEY_ATTRIBUTES = _map_attributes("scanned_at", relay="relay_name", complete="is_complete")


def list_stored_names():
    """Return the JSON field names that the code can write, by row type. A nested field is `parent.child`."""
    state_mappings = (
        serialization.STATE,
        serialization.ORDERED,
        serialization.DIRTY,
        serialization.ABANDONED,
        serialization.RETRY,
    )
    return {
        "head": [
            *(name for names in state_mappings for name in names.values()),
            *("lease_holder", "lease_expires_at", "cause", "setback"),  # `serialize_state` adds these itself.
        ],
        "held": [
            *serialization.PAGE.values(),
            *("content.number", "content.identity", "content.payload"),
            *(f"content.cause.{name}" for name in serialization.CAUSE.values()),
        ],
        "backlog": [
            *serialization.BACKLOG.values(),
            *(f"groups.{name}" for name in serialization.CAUSE_GROUP.values()),
        ],
        "run": serialization.SEGMENT.values(),
        "recovery": serialization.OUTAGE.values(),
        "recalls": serialization.SCHEDULER.values(),
        "marks": serialization.BLOCKED_KEYS.values(),
        "owner": serialization.OWNER.values(),
        "gate": serialization.GATE.values(),
        "job": [
            *serialization.REDELIVERY.values(),
            *(f"content.{name}" for name in serialization.STREAM_SCAN.values() if name != "is_done"),
        ],
    }


def list_cause_kinds():
    return [kind.value for kind in CauseKind]


def _create_store(backend):
    return DeadLetterStore(backend, VirtualClock())


def _load_rows(backend, raw_rows):
    for key, raw_row in raw_rows.items():
        backend.commit([Write(key, dynamodb._decode_row(raw_row))])
    return backend


def _dump_rows(backend):
    return {row.key: dynamodb._encode_row(row) for rows in backend.partitions.values() for row in rows.values()}


def _read_attributes(value, attribute_paths):
    if value is None:
        return None
    return {stored_name: attrgetter(path)(value) for stored_name, path in attribute_paths.items()}


def reserialize_row(raw_rows, key):
    """Deserialize the row with `key`, and serialize the result into an empty table.

    Returns the deserialized values by stored name, and that table's raw rows. Among the values, "records" has the
    payloads of a page or the last image of a state, "content" has the other fields of a page's entries, and
    "fingerprints" is the set in a row of the blocked-key index.
    """
    source, target = _load_rows(MemoryBackend(), raw_rows), MemoryBackend()
    reserialize = _RESERIALIZERS.get(get_row_type(key), _reserialize_document)
    return reserialize(_create_store(source), _create_store(target), source.read([key])[key]), _dump_rows(target)


def _reserialize_state(source, target, row):
    state = serialization.deserialize_state(row)
    target._backend.commit([Write(row.key, serialization.serialize_state(state))])
    return _read_attributes(state, _STATE_ATTRIBUTES) | {
        "lease_holder": state.lease.holder if state.lease else "",
        "lease_expires_at": state.lease.expires_at if state.lease else 0,
        "cause": _read_attributes(state.cause, _CAUSE_ATTRIBUTES),
        "setback": _read_attributes(state.last_attempt_error, _CAUSE_ATTRIBUTES),
        "records": list(source.entries.read_last_images([state]).values()),
    }


def _reserialize_page(source, target, row):
    """The content is written as by a rewrite, under the key that `park` would give the first entry."""
    (entries,) = source.entries.load_pages([page := Page(row)])
    version, _, sequence_number = entries[0].identity.partition("/")
    entry_type = EntryType.ORDERED if entries[0].is_ordered else EntryType.ABANDONED
    dead_letter = DeadLetter(entry_type, page.sequence_id, "", {}, int(version), entries[0].cause, {}, sequence_number)
    key = next(paginate([dead_letter])).build_writes(page.offset)[0].key
    page_write, *part_writes = page.build_rewrite(entries)
    target._backend.commit([Write(key, page_write.row._replace(key=key)), *part_writes])
    content = [
        {"number": entry.number, "identity": entry.identity, "cause": _read_attributes(entry.cause, _CAUSE_ATTRIBUTES)}
        for entry in entries
    ]
    records = [entry.payload for entry in entries]
    return {"size": page.size, "entries": page.entry_count, "content": content, "records": records}


def _reserialize_blocked_keys(source, target, row):
    """The code rewrites the merged row only when it merges a delta row, so this adds an empty one."""
    fingerprints = blocked_keys._unpack_fingerprints([row])
    if row.key[1] != "marks#merged":
        sequence_ids = [f"item#{fingerprint:08x}" for fingerprint in fingerprints]
        target._backend.commit([blocked_keys.build_delta_write(sequence_ids)])
        return {"fingerprints": fingerprints}
    metadata = blocked_keys._parse_metadata(row)
    target._backend.commit([Write(row.key, row), blocked_keys.build_delta_write([])])
    target.blocked_keys.refresh(metadata.relay_name, now=0, item_count=len(fingerprints))
    return {"fingerprints": fingerprints, **_read_attributes(metadata, _BLOCKED_KEY_ATTRIBUTES)}


def _reserialize_segment(source, target, row):
    _, run, number = row.key[1].split("#")
    segment = source.segments.load(run, int(number))
    target.segments.save(segment._replace(revision=ABSENT))
    return _read_attributes(segment, _SEGMENT_ATTRIBUTES)


def _reserialize_gate(source, target, row):
    values = source.gate.read()
    if row.key[1].endswith("pause"):
        DeadLetterStore(target._backend, VirtualClock(values.paused_at)).gate.pause(values.paused_by)
    else:
        target._backend.commit([gate.build_redelivery_write(values.redelivery_id, values.redelivering_since)])
    return values._asdict()


def _reserialize_redelivery(source, target, row):
    redelivery = source.redeliveries.load()
    target.redeliveries.save(redelivery._replace(revision=ABSENT))
    return redelivery._asdict() | {"content": redelivery.scan._asdict()}


def _reserialize_live_position(source, target, row):
    redelivery_id = source.redeliveries.load().id
    target.redeliveries.report_live_position(redelivery_id, source.redeliveries.read_live_position(redelivery_id))
    return {}


def _reserialize_rate_limit(source, target, row):
    target.coordination.reserve_time_slot(0, source.coordination.reserve_time_slot(0, 0))
    return {}


def _reserialize_document(source, target, row):
    is_paused, backlog, is_outdated = source.backlog.read_status()
    _, outage, scheduler = source.coordination.read()
    match row.key[1]:
        case "paused":
            target.backlog.set_paused(is_paused)
            return {}
        case "backlog":
            target.backlog.save(backlog)
            write_document(target._backend, "oldest", None)
            groups = [_read_attributes(group, _CAUSE_GROUP_ATTRIBUTES) for group in backlog.groups]
            return _read_attributes(backlog, _BACKLOG_ATTRIBUTES) | {"groups": groups}
        case "oldest":  # `save` writes this row only for a large backlog, and together with the "backlog" row.
            sequence_ids, counted_at = source.backlog.read_oldest()
            large_group = backlog.groups[0]._replace(item_count=MAX_LIVE_COUNT + 1)
            target.backlog.save(Backlog([large_group], counted_at, is_complete=True, oldest_ids=sequence_ids))
            write_document(target._backend, "backlog", None)
            return {"refs": sequence_ids, "at": counted_at}
        case "operated":  # The reader returns only whether `at` is later than the backlog's `counted_at`.
            operated_at = json.loads(row.data)["at"] if is_outdated else 0
            target.backlog.mark_outdated(operated_at)
            return {"at": operated_at}
        case "recovery":
            cause = Cause(outage.cause_kind, outage.cause_type)
            target.coordination.extend_outage(outage, cause, 0, outage.probed_until)
            return _read_attributes(outage, _OUTAGE_ATTRIBUTES)
        case "recalls":
            target.coordination.save_scheduler(scheduler)
            return _read_attributes(scheduler, _SCHEDULER_ATTRIBUTES)
        case "owner":
            owner = source.ownership.read()
            target.ownership._update(lambda _: owner)
            return owner._asdict()
    raise ValueError(f"No deserializer for the row {row.key}.")


_RESERIALIZERS = {
    "head": _reserialize_state,
    "held": _reserialize_page,
    "kept": _reserialize_page,
    "marks": _reserialize_blocked_keys,
    "run": _reserialize_segment,
    "gate": _reserialize_gate,
    "job": _reserialize_redelivery,
    "position": _reserialize_live_position,
    "limit": _reserialize_rate_limit,
}


def has_deduplication_key(raw_rows, batch_name):
    return _create_store(_load_rows(MemoryBackend(), raw_rows)).rescued_batches.contains(batch_name)


def serialize_deduplication_key(batch_name):
    _create_store(backend := MemoryBackend()).rescued_batches.add([batch_name])
    return _dump_rows(backend)


def load_into_consumer(consumer, raw_rows):
    """Write `raw_rows` to the dead-letter table of a `ModelConsumer`, as if its own relay had stored them."""
    backend, index_key = consumer._backend, ("holds", "marks#merged")
    backend.commit([Write(index_key, None)])
    if index := _load_rows(backend, raw_rows).read([index_key]).get(index_key):
        data = json.loads(index.data) | {"relay": consumer._router.settings.relay}
        backend.commit([Write(index_key, index._replace(data=json.dumps(data)))])


def dump_from_consumer(consumer):
    """Return the raw rows of the dead-letter table of a `ModelConsumer`."""
    return _dump_rows(consumer._backend)


def invoke_with_supply_qualifier(consumer, event):
    """Invoke the replay function of a `ModelConsumer` as a caller with `grant_supply_records`."""
    return consumer._router.handle(event, 300, may_supply_records=True)


def run_command(consumer, command_line):
    """Run a `resilient-stream` command with `--json` on a `ModelConsumer`, and return its parsed output."""
    harness, execution = CliHarness(consumer), {"status": "SUCCEEDED"}

    def start_execution(**request):
        execution["output"] = json.dumps(consumer.resync(*json.loads(request["input"]).get("ids", ())))
        return {"executionArn": "arn:aws:states:us-east-1:123456789012:execution:Resync:run-1"}

    harness.physical_ids = {**harness.physical_ids, harness.settings.resync: "Resync"}
    harness.account.stepfunctions = SimpleNamespace(
        start_execution=start_execution,
        describe_execution=lambda **_: execution,
        exceptions=SimpleNamespace(ExecutionDoesNotExist=LookupError),
    )
    return harness.run_command(f"{command_line} --json")
