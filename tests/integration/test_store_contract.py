"""One suite for the in-memory and DynamoDB storage backends, so that the simulation's results apply to DynamoDB."""

import json
import random
import uuid
import zlib
from concurrent.futures import ThreadPoolExecutor

import pytest

from resilient_stream_runtime.aws.dynamodb import DynamoDbBackend
from resilient_stream_runtime.clock import Clock
from resilient_stream_runtime.model.errors import BLOCKED_CAUSE, Cause
from resilient_stream_runtime.model.record import StreamRecord
from resilient_stream_runtime.store import (
    DeadLetter,
    DeadLetterStore,
    Lease,
    LeaseResult,
    build_item_sequence_id,
)
from resilient_stream_runtime.store.backend import ABSENT, Row, UnknownFormat, Write
from resilient_stream_tools.testing import VirtualClock, stream_record
from resilient_stream_tools.testing.memory_adapters import MemoryBackend
from tests.support.store_samples import SAMPLE_NAMES, decode_records, read_sample_rows

pytestmark = pytest.mark.xdist_group("library_stack")

POISON = Cause("poison", "PoisonRecord", "no price", "sync.py:3", "a traceback")


@pytest.fixture
def table(emulator):
    """The DynamoDB client, and the name of an empty dead-letter table."""

    def build_key_schema(partition_key, sort_key):
        return [{"AttributeName": partition_key, "KeyType": "HASH"}, {"AttributeName": sort_key, "KeyType": "RANGE"}]

    dynamodb, table_name = emulator.get_client("dynamodb"), uuid.uuid4().hex
    types = {"pk": "S", "sk": "S", "lane": "S", "due": "N"}
    projection = {"ProjectionType": "INCLUDE", "NonKeyAttributes": ["format", "data"]}
    dynamodb.create_table(
        TableName=table_name,
        KeySchema=build_key_schema("pk", "sk"),
        AttributeDefinitions=[{"AttributeName": key, "AttributeType": kind} for key, kind in types.items()],
        GlobalSecondaryIndexes=[
            {"IndexName": "due", "KeySchema": build_key_schema("lane", "due"), "Projection": projection}
        ],
        BillingMode="PAY_PER_REQUEST",
    )
    yield dynamodb, table_name
    dynamodb.delete_table(TableName=table_name)


@pytest.fixture(params=["memory", "dynamodb"])
def backend(request):
    return MemoryBackend() if request.param == "memory" else DynamoDbBackend(*request.getfixturevalue("table"), Clock())


@pytest.fixture
def store(backend):
    return DeadLetterStore(backend, VirtualClock())


def build_put(key, expected_revision=None, **fields):
    return Write(key, Row(key, "{}", **fields), expected_revision)


def find_blocked_ids(store, item_ids):
    states = store.blocked_keys.find_blocked(set(map(build_item_sequence_id, item_ids)), "Relay")
    return {state.item_id for state in states.values()}


def create_dead_letter(record, cause=POISON):
    return DeadLetter.create_ordered(StreamRecord(record), cause)


def list_records(entries):
    return [entry.payload for entry in entries]


def test_the_blocked_key_index_has_keys_parked_before_and_after_its_creation(store, backend):
    def park_item(item_id):
        store.park([create_dead_letter(stream_record({"id": item_id}, new={}))])

    park_item("before")
    assert store.blocked_keys.read_fingerprints("Relay") is None
    store.blocked_keys.refresh("Relay", now=0, item_count=1)
    park_item("after")
    for _ in range(2):
        assert len(store.blocked_keys.read_fingerprints("Relay")) == 2
        assert find_blocked_ids(store, {"before", "after", "never"}) == {"before", "after"}
        store.blocked_keys.refresh("Relay", now=0, item_count=2)
    assert len(list(backend.query("holds", "marks#"))) == 1


def test_a_counter_advances_from_its_value_or_from_the_minimum(backend):
    steps = [(100, 5), (100, 5), (110, 1), (200, 7), (0, 1)]
    assert [backend.advance_counter(("rate", "slot"), *step) for step in steps] == [105, 110, 111, 207, 208]
    assert (len(list(backend.scan_table())), list(backend.scan_index())) == (1, [])


def test_concurrent_processes_get_disjoint_ranges_of_a_counter(table):
    def advance_counter(minimum):
        return DynamoDbBackend(*table, Clock()).advance_counter(("rate", "slot"), minimum, 10)

    with ThreadPoolExecutor(8) as pool:
        assert sorted(pool.map(advance_counter, 24 * [1000])) == list(range(1010, 1250, 10))


def test_unknown_stored_fields_are_ignored(store, backend):
    def add_fields(fields):
        return fields | {"later": 2, "cause": fields["cause"] | {"later": 3}}

    store.park([create_dead_letter(record := stream_record({"id": "p"}, new={}))])
    for row in list(backend.query(build_item_sequence_id("p"), "h")):
        data, body = json.loads(row.data) | {"later": 1}, row.body
        if row.key[1] == "head":
            data = add_fields(data)
        else:
            body = zlib.compress(json.dumps(list(map(add_fields, json.loads(zlib.decompress(body))))).encode())
        backend.commit([Write(row.key, row._replace(data=json.dumps(data), body=body))])
    (state,) = store.read_states([build_item_sequence_id("p")]).values()
    assert (state.cause, list_records(store.entries.read_first([state]))) == (POISON, [record])


def test_a_commit_is_conditional_and_atomic(backend):
    first_key, second_key = ("a", "1"), ("b", "2")
    assert backend.commit([build_put(first_key, ABSENT, revision="r1", body=b"\x00\xff")])
    assert not backend.commit([build_put(first_key, ABSENT)])
    assert not backend.commit([build_put(second_key), build_put(first_key, "r0")])
    assert not backend.commit([Write(second_key, None, "r1")])
    assert backend.read([first_key, second_key]) == {first_key: Row(first_key, "{}", b"\x00\xff", "r1")}
    assert backend.commit([build_put(second_key), Write(first_key, None, "r1")])
    assert list(backend.read([first_key, second_key])) == [second_key]


def test_reads_paginate_in_order(backend):
    keys = [("p", f"x#{number:03}") for number in range(300)]
    writes = [
        build_put(key, index_partition="partition", due_at=1000 - number, body=b"b", revision="r", format=2)
        for number, key in enumerate(keys)
    ]
    for start in range(0, 300, 100):
        assert backend.commit(writes[start : start + 100])
    backend.commit([build_put(("p", "y#0"))])

    assert len(backend.read(keys)) == 300
    assert [row.key for row in backend.query("p", "x#")] == keys
    assert [row.key for row in backend.query_due("partition", 900, latest_first=True)] == keys[100:]
    assert [row.key for row in backend.query_due("partition", 900, latest_first=False)] == keys[:99:-1]
    assert sorted(backend.scan_index()) == [write.row._replace(body=b"", revision="") for write in writes]
    assert sorted(backend.scan_table()) == [Row(key, "{}", format=2) for key in keys] + [Row(("p", "y#0"), "{}")]


def test_a_lease_is_exclusive_and_a_key_is_blocked_until_its_empty_sequence_is_released(store, backend):
    records = [stream_record({"id": "p"}, new={"n": number}) for number in range(150)]
    store.park(create_dead_letter(record, BLOCKED_CAUSE if index else POISON) for index, record in enumerate(records))
    sequence_id, lease = build_item_sequence_id("p"), Lease("holder", VirtualClock().now() + 60)

    (state,) = store.claim([sequence_id], lease, only_due=False)
    assert (state.cause, store.claim([sequence_id], Lease("other holder", 0), only_due=False)) == (POISON, [])
    entries = store.entries.read_prefixes([state], 1000)
    assert list_records(entries) == records

    (state,) = store.remove(lease, entries[:120]).values()
    assert list_records(store.entries.read_prefixes([state], 1000)) == records[120:]
    store.remove(lease, entries[120:])
    assert find_blocked_ids(store, {"p", "q"}) == {"p"}
    store.release(lease, {sequence_id: LeaseResult()})
    assert (find_blocked_ids(store, {"p"}), list(backend.query(sequence_id, "h"))) == (set(), [])


def test_a_6_mb_event_with_400_kb_images_and_3_kb_keys_round_trips(store, backend):
    generate_bytes, keys = random.Random(0).randbytes, {"pk": "\x01" * 2048, "sk": "é" * 512}
    records = [
        stream_record(keys, new={"v": generate_bytes(396_000)}, old={"v": generate_bytes(396_000)}) for _ in range(5)
    ]
    store.park(map(create_dead_letter, records))

    (state,) = store.backlog.scan_states()
    entries = list(store.entries.iter_all(state.sequence_id))
    assert list_records(entries) == records
    store.claim([state.sequence_id], lease := Lease("holder", 0), only_due=False)
    store.remove(lease, entries, release_if_empty=True)
    assert {row.key[0] for row in backend.scan_table()} == {"holds"}


def test_parking_many_items_with_long_keys_and_causes_respects_transaction_limits(store):
    cause = Cause("error", "E", "\U0001f600" * 500, "", "\U0001f600" * 4000)
    keys = [{"pk": {"S": f"{number}" + "\x01" * 2040}, "sk": {"S": "\x02" * 1024}} for number in range(100)]
    store.park(DeadLetter.create_dirty_from_keys(item_keys, 0, cause) for item_keys in keys)
    assert store.backlog.count(0, lambda _: True).item_count == 100


def test_concurrent_writers_lose_no_dead_letter(table):
    store = DeadLetterStore(DynamoDbBackend(*table, Clock()), Clock())
    records = [stream_record({"id": "p"}, new={"n": number}) for number in range(24)]
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda record: store.park([create_dead_letter(record)]), records))
    stored_records = list_records(store.entries.iter_all(build_item_sequence_id("p")))
    assert sorted(stored_records, key=lambda record: int(record["dynamodb"]["SequenceNumber"])) == records


@pytest.mark.parametrize("sample_name", SAMPLE_NAMES)
def test_dynamodb_returns_every_dead_letter_of_a_sample(table, sample_name):
    dynamodb, table_name = table
    sample_rows = read_sample_rows(sample_name)
    for row in sample_rows.values():
        dynamodb.put_item(TableName=table_name, Item=row)
    store = DeadLetterStore(DynamoDbBackend(dynamodb, table_name, Clock()), Clock())

    records = {}
    for state in store.read_states(state.sequence_id for state in store.backlog.scan_states()).values():
        records[state.sequence_id] = [
            *store.entries.read_last_images([state]).values(),
            *list_records(store.entries.iter_all(state.sequence_id)),
        ]

    expected_records = {sequence_id: [] for sequence_id in records}
    for key in sorted(sample_rows):
        for record in decode_records(sample_rows, key):
            expected_records.setdefault(key[0], []).append(record)
    assert records == expected_records


def test_a_row_with_an_unknown_format_raises_an_error(table):
    dynamodb, table_name = table
    dynamodb.put_item(
        TableName=table_name, Item={"pk": {"S": build_item_sequence_id("p")}, "sk": {"S": "head"}, "format": {"N": "3"}}
    )
    with pytest.raises(UnknownFormat, match="Upgrade"):
        find_blocked_ids(DeadLetterStore(DynamoDbBackend(dynamodb, table_name, Clock()), Clock()), {"p"})
