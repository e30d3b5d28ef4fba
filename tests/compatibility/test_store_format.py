"""The current code reads every row that an earlier commit stored, and writes rows as the newest sample has them.

| Sample                     | Written by      | Content                                                   |
|----------------------------|-----------------|-----------------------------------------------------------|
| store_format_1             | 0.1.0           | Items, and a notice                                       |
| store_format_1_collections | d58a04f         | A collection, a last image, a key schema mismatch         |
| store_format_1_all_rows    | ac28632 (0.7.1) | Every row type, and every field with a non-default value  |
| store_format_1_owner       | 674b52a (0.8.0) | The owner, `is_unverified`, the lease holder "running"    |
| store_format_2             | d19f5fc         | Every row type, and every field with a non-default value  |
| store_format_2_running     | 4c89e2e         | A claimed item whose live invocation was detached         |
| store_format_2_guard       | 50771ff         | The owner's guard, and entries that followed a bypass     |
| store_format_2_controls    | 7dfb445         | A live pause, a redelivery, the rate limit, retry times   |

A new row type or field needs a new sample file.
"""

import json
import re
import struct
import zlib

import pytest

from resilient_stream_tools.testing import ModelConsumer, VirtualClock
from tests.support.store_samples import (
    PAGE_TYPES,
    SAMPLE_NAMES,
    decode_entries,
    decode_records,
    get_body,
    get_format,
    get_row_type,
    parse_data,
    read_sample_file,
    read_sample_rows,
)

from . import runtime_access
from .recording_consumer import RecordingConsumer

ALL_ROWS, OWNER, FORMAT_2 = "store_format_1_all_rows", "store_format_1_owner", "store_format_2"
SAMPLE_TIMESTAMP = 1_800_000_100  # After the last write of every sample, and before any lease of replay expires.
ONE_HOUR = 3600

SAMPLE_ROWS = {name: read_sample_rows(name) for name in SAMPLE_NAMES}
# A random name, and a count that depends on the inline size limit. `decode_entries` verifies both.
PART_FIELDS = ("name", "parts")
# Of the row "recalls". No release reads them any more.
RETIRED_FIELDS = ("probed_at", "cause_types")
# By row type, the fields that a later release introduced, with the values that it reads for an older row.
LATER_DEFAULTS = {
    "recovery": {
        "started_at": 0,
        "cause_type": "",
        "cause_kind": "",
        "parked_count": 0,
        "probed_until": 0,
        "retry_at": 0,
    },
    "recalls": {"holder": "", "held_until": 0, "retry_at": 0},
}
OMITTED_CAUSE = {
    "kind": "held",
    "type": "Held",
    "message": "waiting behind an earlier change to this key",
    "at": "",
    "traceback": "",
}


def is_rewritten_in_format_2(rows, key):
    return get_row_type(key) in ("head", *PAGE_TYPES) and get_format(rows[key]) == 1


def parametrize_rows(predicate=lambda rows, key: True):
    """A part row is tested with the row that refers to it. The code cannot enumerate deduplication keys."""
    parameters = [
        pytest.param(rows, key, id=f"{name}-{key[0][:18]}-{key[1][:18]}")
        for name, rows in SAMPLE_ROWS.items()
        for key in rows
        if get_row_type(key) not in ("part", "receipts") and predicate(rows, key)
    ]
    return pytest.mark.parametrize(("rows", "key"), parameters)


def parse_current_fields(rows, key):
    """Return the deterministic fields of `data`, as the current release knows them."""
    data = {name: value for name, value in parse_data(rows[key]).items() if name not in PART_FIELDS + RETIRED_FIELDS}
    if "groups" in data:
        data["groups"] = [{"is_unverified": False} | group for group in data["groups"]]
    return LATER_DEFAULTS.get(get_row_type(key), {}) | data


def decode_cause(cause):
    return cause | {"kind": "abandoned"} if cause["kind"] == "discarded" else cause


def decode_body(rows, key):
    """Return the content of a row's `body`. Its compressed form depends on the version of zlib."""
    row, row_type = rows[key], get_row_type(key)
    if row_type in PAGE_TYPES:
        return decode_entries(rows, key)
    if row_type == "job":
        return json.loads(zlib.decompress(get_body(row)))
    is_compressed = row_type == "head" and get_format(row) > 1 and get_body(row)
    return zlib.decompress(get_body(row)) if is_compressed else get_body(row)


def build_expected_values(rows, key):
    """Return the values that the row with `key` represents, according to docs/internals.md."""
    values, row_type, body = parse_current_fields(rows, key), get_row_type(key), decode_body(rows, key)
    if row_type in PAGE_TYPES:
        content = [
            {name: entry[name] for name in ("number", "identity")}
            | {"cause": decode_cause(entry.get("cause", OMITTED_CAUSE))}
            for entry in body
        ]
        return {"size": values["size"], "entries": len(body), "content": content, "records": decode_records(rows, key)}
    if row_type == "head":
        values["cause"] = decode_cause(values["cause"]) | {"traceback": body.decode()}
        values["records"] = decode_records(rows, key)
        if get_format(rows[key]) == 1 and values["lease_holder"]:
            values["lease_expires_at"] = values["due"]
    if row_type == "job":
        values["content"] = body
    if row_type == "marks":
        values["fingerprints"] = {fingerprint for (fingerprint,) in struct.iter_unpack(">I", body)}
    return values


def rewrite_row(rows, key):
    """Return the rows that the current code writes for the row with `key`, and the key of its copy among them."""
    _, written_rows = runtime_access.reserialize_row(rows, key)
    (written_key,) = (written_key for written_key in written_rows if get_row_type(written_key) != "part")
    assert mask_random_name(written_key) == mask_random_name(key)
    return written_rows, written_key


def mask_random_name(key):
    return key[0], re.sub(r"#[0-9a-f]{24}$", "#<name>", key[1])


def iter_fields(data, prefix=""):
    """Yield `(name, value)` for each field. A nested field is named `parent.child`."""
    for name, value in data.items():
        yield prefix + name, value
        for child in value if isinstance(value, list) else [value]:
            if isinstance(child, dict):
                yield from iter_fields(child, f"{prefix}{name}.")


def list_format_2_fields():
    """The entries of a page are listed as the field "content"."""
    return [
        (get_row_type(key), name, value)
        for sample_name, rows in SAMPLE_ROWS.items()
        if sample_name.startswith(FORMAT_2)
        for key, row in rows.items()
        for name, value in iter_fields(parse_data(row) | {"content": decode_body(rows, key)})
    ]


@parametrize_rows()
def test_every_field_deserializes_to_its_stored_value(rows, key):
    expected = build_expected_values(rows, key)
    values, _ = runtime_access.reserialize_row(rows, key)
    assert {name: values[name] for name in expected} == expected


@parametrize_rows(lambda rows, key: not is_rewritten_in_format_2(rows, key))
def test_a_deserialized_row_serializes_to_the_same_row(rows, key):
    def describe_row(rows, key):
        attributes = {name: rows[key].get(name) for name in ("format", "lane", "due")}
        return rows[key].keys(), attributes, parse_current_fields(rows, key), decode_body(rows, key)

    assert describe_row(*rewrite_row(rows, key)) == describe_row(rows, key)


@parametrize_rows(is_rewritten_in_format_2)
def test_a_state_or_page_of_format_1_retains_its_values_when_it_is_rewritten_in_format_2(rows, key):
    written_rows, written_key = rewrite_row(rows, key)
    before, _ = runtime_access.reserialize_row(rows, key)
    after, _ = runtime_access.reserialize_row(rows | written_rows, written_key)
    assert get_format(written_rows[written_key]) == 2
    assert after | {"size": None} == before | {"size": None}


@pytest.mark.parametrize(
    ("sample_name", "item_id"),
    [(name, item_id) for name in SAMPLE_NAMES for item_id in read_sample_file(name).get("items", ())],
)
def test_the_records_are_those_that_the_writer_stored(sample_name, item_id):
    rows, records = SAMPLE_ROWS[sample_name], []
    (partition_key,) = (key[0] for key, row in rows.items() if parse_data(row).get("item_id") == item_id)
    for key in (key for key in rows if key[0] == partition_key):
        records += runtime_access.reserialize_row(rows, key)[0]["records"]
    assert records == read_sample_file(sample_name)["items"][item_id]["records"]


@pytest.mark.parametrize("sample_name", [ALL_ROWS, FORMAT_2])
def test_a_deduplication_key_is_read_and_written_as_in_the_sample(sample_name):
    rows = SAMPLE_ROWS[sample_name]
    assert runtime_access.has_deduplication_key(rows, "batch-1")
    assert not runtime_access.has_deduplication_key(rows, "batch-2")
    ((key, written_row),) = runtime_access.serialize_deduplication_key("batch-1").items()
    assert written_row | {"revision": None} == rows[key] | {"revision": None}


def test_every_stored_name_has_a_non_default_value_in_a_sample():
    sampled_names = {(row_type, name) for row_type, name, value in list_format_2_fields() if value}
    known_names = {(row_type, name) for row_type, names in runtime_access.list_stored_names().items() for name in names}
    assert known_names - sampled_names == set()


def test_every_cause_kind_occurs_in_a_sample():
    sampled_kinds = {value for _, name, value in list_format_2_fields() if name == "cause.kind"}
    assert {kind.replace("abandoned", "discarded") for kind in runtime_access.list_cause_kinds()} == sampled_kinds


def test_the_sample_of_format_2_has_every_row_type_of_format_1():
    older_keys = (key for name, rows in SAMPLE_ROWS.items() if not name.startswith(FORMAT_2) for key in rows)
    assert set(map(get_row_type, SAMPLE_ROWS[FORMAT_2])) == set(map(get_row_type, older_keys))


@pytest.fixture
def create_consumer(template):
    """A factory for a consumer whose store has a sample. It also returns the records that the handler receives."""

    def create(sample_name, consumer_name, *, timestamp=SAMPLE_TIMESTAMP + ONE_HOUR):
        records = []
        consumer = ModelConsumer(
            lambda event, _: records.extend(event["Records"]),
            template,
            name=consumer_name,
            clock=VirtualClock(timestamp),
        )
        runtime_access.load_into_consumer(consumer, SAMPLE_ROWS[sample_name])
        return consumer, records

    return create


def list_changes(records):
    """Return each record's event name, and its new `version` attribute if it has one."""
    return [
        (record["eventName"], record["dynamodb"].get("NewImage", {}).get("version", {}).get("N")) for record in records
    ]


@pytest.mark.parametrize(
    ("sample_name", "consumer_name", "item_id"),
    [
        ("store_format_1", "EveryChange", "held"),
        ("store_format_1", "EveryChange", "kept"),
        ("store_format_1_collections", "NumericSortKey", "order#1"),
        *((FORMAT_2, "EveryChange", item_id) for item_id in ("ordered", "leased", "running", "outage", "abandoned")),
        *((FORMAT_2, "ByPartitionKey", item_id) for item_id in ("order", "abandoned order")),
    ],
)
def test_replay_delivers_the_original_records(create_consumer, sample_name, consumer_name, item_id):
    consumer, records = create_consumer(sample_name, consumer_name)
    consumer.replay(item_id, overtaken=True)
    assert records == read_sample_file(sample_name)["items"][item_id]["records"]
    assert item_id not in consumer.parked


@pytest.mark.parametrize(
    ("sample_name", "consumer_name", "item_id", "expected_status", "expected_changes"),
    [
        (ALL_ROWS, "EveryChange", "ordered", "healed", [("MODIFY", "2"), ("MODIFY", "4"), ("REMOVE", None)]),
        (ALL_ROWS, "EveryChange", "leased", "healed", [("INSERT", "0"), ("MODIFY", "1")]),
        (ALL_ROWS, "EveryChange", "abandoned", "rewound", [("INSERT", "0"), ("MODIFY", "1")]),
        (ALL_ROWS, "ByPartitionKey", "order", "healed", [("INSERT", "0"), ("INSERT", "1")]),
        (ALL_ROWS, "ByPartitionKey", "abandoned order", "rewound", [("INSERT", "0")]),
        (OWNER, "EveryChange", "running", "healed", [("INSERT", "0"), ("MODIFY", "1")]),
        (OWNER, "EveryChange", "erased", "healed", [("REMOVE", None)]),
    ],
)
def test_replay_delivers_dead_letters_in_stream_order(
    create_consumer, sample_name, consumer_name, item_id, expected_status, expected_changes
):
    consumer, records = create_consumer(sample_name, consumer_name)
    assert consumer.replay(item_id, overtaken=True) == {item_id: expected_status}
    assert list_changes(records) == expected_changes
    assert item_id not in consumer.parked


@pytest.mark.parametrize(
    ("sample_name", "item_id"), [("store_format_1", "stale"), (ALL_ROWS, "dirty"), (FORMAT_2, "dirty")]
)
def test_replay_of_a_dirty_item_delivers_its_current_state(create_consumer, sample_name, item_id):
    consumer, records = create_consumer(sample_name, "LatestState")
    consumer.poller.enabled = False
    consumer.table.put({"id": item_id, "version": 8})
    assert consumer.replay(item_id) == {item_id: "healed"}
    assert list_changes(records) == [("INSERT", "8"), ("MODIFY", "8")]


@pytest.mark.parametrize("sample_name", [ALL_ROWS, FORMAT_2])
def test_replay_of_an_expired_item_delivers_its_last_image_and_user_identity(create_consumer, sample_name):
    consumer, records = create_consumer(sample_name, "LatestState")
    assert consumer.replay("expired") == {"expired": "healed"}
    (record,) = records
    assert record["dynamodb"]["OldImage"] == {"id": {"S": "expired"}, "version": {"N": "7"}}
    assert record["userIdentity"] == {"type": "Service", "principalId": "dynamodb.amazonaws.com"}


@pytest.mark.parametrize(("sample_name", "item_id"), [(OWNER, "running"), (FORMAT_2, "running")])
def test_the_lease_of_a_running_invocation_prevents_replay(create_consumer, sample_name, item_id):
    consumer, records = create_consumer(sample_name, "EveryChange", timestamp=SAMPLE_TIMESTAMP)
    assert (consumer.replay(item_id), records) == ({item_id: "busy"}, [])


@pytest.mark.parametrize(("sample_name", "expected_count"), [(ALL_ROWS, 4), (FORMAT_2, 5)])
def test_a_paused_store_blocks_later_changes_to_keys_with_ordered_dead_letters(
    create_consumer, sample_name, expected_count
):
    consumer, records = create_consumer(sample_name, "EveryChange")
    # "ordered" is in the merged row of fingerprints, and "added" is in a delta row.
    for item_id in ("ordered", "added", "abandoned", "new"):
        consumer.table.put({"id": item_id})
    consumer.run(seconds=180)
    assert [record["dynamodb"]["Keys"]["id"]["S"] for record in records] == ["abandoned", "new"]
    assert (consumer.parked["ordered"].letters, consumer.parked["added"].letters) == (expected_count, 2)


# Upgrades and rollbacks.


def list_item_changes(records, item_id):
    """`item_id` can also be the partition key of a collection."""
    return list_changes(record for record in records if {"S": item_id} in record["dynamodb"]["Keys"].values())


def list_formats(consumer, item_id):
    """Return the format of the item's state, and then those of its pages in order."""
    rows = runtime_access.dump_from_consumer(consumer)
    (partition_key,) = (key[0] for key, row in rows.items() if parse_data(row).get("item_id") == item_id)
    return [get_format(rows[key]) for key in sorted(rows) if key[0] == partition_key]


@pytest.mark.parametrize(
    ("sample_name", "consumer_name", "item_id", "stored_changes"),
    [
        ("store_format_1", "EveryChange", "held", [("INSERT", None), ("REMOVE", None)]),
        (ALL_ROWS, "EveryChange", "ordered", [("MODIFY", "2"), ("MODIFY", "4"), ("REMOVE", None)]),
        (ALL_ROWS, "EveryChange", "leased", [("INSERT", "0"), ("MODIFY", "1")]),
        (ALL_ROWS, "EveryChange", "opening", []),
        (ALL_ROWS, "ByPartitionKey", "order", [("INSERT", "0"), ("INSERT", "1")]),
        (OWNER, "EveryChange", "running", [("INSERT", "0"), ("MODIFY", "1")]),
    ],
)
def test_pages_of_format_2_follow_those_of_format_1_with_no_manual_step(
    create_consumer, sample_name, consumer_name, item_id, stored_changes
):
    consumer, records = create_consumer(sample_name, consumer_name, timestamp=SAMPLE_TIMESTAMP)
    runtime_access.run_command(consumer, "pause")
    keys = {"id": item_id} if consumer_name == "EveryChange" else {"pk": item_id, "sk": "later"}
    for versions in ((10, 11), (12,)):
        for version in versions:
            consumer.table.put({**keys, "version": version})
        consumer.run(seconds=1)
    assert list_formats(consumer, item_id) == [2, *[1] * len(stored_changes), 2, 2]

    runtime_access.run_command(consumer, "resume")
    consumer.run(seconds=900)
    later_changes = [("INSERT", "10"), ("MODIFY", "11"), ("MODIFY", "12")]
    assert list_item_changes(records, item_id) == stored_changes + later_changes
    assert item_id not in consumer.parked


@pytest.mark.parametrize(
    ("sample_name", "item_id", "expires_at"),
    [
        (ALL_ROWS, "leased", 1_800_000_334.75),
        (OWNER, "running", 1_800_000_911.25),
        (FORMAT_2, "leased", 1_800_000_325.0),
    ],
)
def test_a_lease_excludes_replay_until_it_expires_although_a_page_is_appended(
    create_consumer, sample_name, item_id, expires_at
):
    consumer, records = create_consumer(sample_name, "EveryChange", timestamp=SAMPLE_TIMESTAMP)
    runtime_access.run_command(consumer, "resume")
    consumer.table.put({"id": item_id, "version": 10})
    consumer.run(seconds=expires_at - 1 - consumer.clock.now())
    assert list_item_changes(records, item_id) == []
    consumer.run(seconds=62)
    assert list_item_changes(records, item_id) == [("INSERT", "0"), ("MODIFY", "1"), ("INSERT", "10")]


def test_abandoned_entries_of_both_formats_are_replayed_in_stream_order(create_consumer):
    consumer, records = create_consumer(ALL_ROWS, "EveryChange")
    record = consumer.table.put({"id": "abandoned", "version": 10}).record
    consumer.poller.enabled = False
    event = {"action": "rescued", "records": [["RecordAgeExceeded", record]], "finished_batches": []}
    runtime_access.invoke_with_supply_qualifier(consumer, event)
    assert list_formats(consumer, "abandoned") == [2, 1, 1, 2]
    assert consumer.replay("abandoned", overtaken=True) == {"abandoned": "rewound"}
    assert list_changes(records) == [("INSERT", "0"), ("MODIFY", "1"), ("INSERT", "10")]


def test_a_later_delete_replaces_the_last_image_of_format_1_and_leaves_no_part(create_consumer):
    consumer, records = create_consumer(ALL_ROWS, "LatestState")
    part_keys = {key for key in SAMPLE_ROWS[ALL_ROWS] if get_row_type(key) == "part"}
    consumer.table.put({"id": "expired", "version": 8})
    consumer.table.delete({"id": "expired"})
    consumer.run(seconds=1)
    records.clear()
    assert consumer.replay("expired") == {"expired": "healed"}
    assert [record["dynamodb"]["OldImage"]["version"] for record in records] == [{"N": "8"}]
    remaining_keys = {key for key in runtime_access.dump_from_consumer(consumer) if get_row_type(key) == "part"}
    assert (remaining_keys < part_keys, len(remaining_keys)) == (True, 1)  # The other belongs to "ordered".


@pytest.mark.parametrize("consumer_name", ["EveryChange", "LatestState"])
def test_a_store_without_dead_letters_has_only_rows_of_format_1_which_permits_a_rollback(template, consumer_name):
    consumer = RecordingConsumer(template, consumer_name)
    consumer.faults.schedule_stopped = False
    consumer.is_sink_down = True
    for index in range(5):
        consumer.put_item(id=f"p{index}", price=1)
    consumer.run(seconds=70)
    assert len(consumer.parked) == 5
    consumer.is_sink_down = False
    consumer.run(seconds=120)

    rows = runtime_access.dump_from_consumer(consumer)
    assert {get_format(row) for row in rows.values()} == {1}
    assert {"recovery", "recalls", "backlog"} <= set(map(get_row_type, rows))
    assert "at" in parse_data(rows["state", "recovery"])  # A reader of format 1 requires it.
