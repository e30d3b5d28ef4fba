"""How entries are grouped into pages and parts, read from them, and removed from them."""

import json
import random
import zlib
from dataclasses import replace

import pytest

from resilient_stream_runtime.model.errors import BLOCKED_CAUSE
from resilient_stream_runtime.store import DeadLetter, EntryType, Lease, build_item_sequence_id
from tests.support.scenarios import ABANDONED_CAUSE, ERROR_CAUSE, POISON_CAUSE, build_record

SEQUENCE_ID = build_item_sequence_id("p")
LEASE = Lease("holder", 10**10)


def create_change(n, item_id="p", *, item_bytes=0, cause=BLOCKED_CAUSE):
    """`item_bytes` of the item are incompressible."""
    return DeadLetter.create_ordered(build_record(item_id, n=n, blob=random.Random(n).randbytes(item_bytes)), cause)


def park_pages(store, *pages, item_id="p", item_bytes=0):
    """Park each of `pages`, a list of values of `n`, as one batch. Then lease the sequence."""
    for values in pages:
        store.park(create_change(n, item_id, item_bytes=item_bytes) for n in values)
    store.claim([build_item_sequence_id(item_id)], LEASE, only_due=False)


def get_value(record):
    return int(record["dynamodb"]["NewImage"]["n"]["N"])


def list_values(entries):
    return [get_value(entry.payload) for entry in entries]


def select_entries(store, *values):
    return [entry for entry in store.entries.iter_all(SEQUENCE_ID) if get_value(entry.payload) in values]


def read_state(store, item_id="p"):
    (state,) = store.read_states([build_item_sequence_id(item_id)]).values()
    return state


def decode_pages(backend, item_id="p"):
    """Return the values in each page by offset, from the raw rows. Assert that every part belongs to some page."""
    pages, part_keys = {}, set()
    for partition, rows in backend.partitions.items():
        for sort_key, row in rows.items():
            if sort_key.startswith("held#"):
                data = json.loads(row.data)
                keys = [f"part#{data['name']}#{number}" for number in range(1, data["parts"])]
                content = zlib.decompress(row.body + b"".join(backend.partitions[key]["part"].body for key in keys))
                values = [get_value(entry["payload"]) for entry in json.loads(content)]
                assert (data["entries"], data["size"]) == (len(values), len(content))
                part_keys.update(keys)
                if partition == build_item_sequence_id(item_id):
                    pages[int(sort_key.removeprefix("held#"))] = values
    assert {partition for partition in backend.partitions if partition.startswith("part#")} == part_keys
    return dict(sorted(pages.items()))


# Writing.


def test_a_batch_adds_one_page_to_each_of_its_sequences(store, backend):
    store.park(create_change(n, item_id) for n, item_id in enumerate("pqpqp"))
    store.park([create_change(5)])
    assert (decode_pages(backend), decode_pages(backend, "q")) == ({0: [0, 2, 4], 1: [5]}, {0: [1, 3]})
    assert read_state(store).ordered == (4, 0, 2, 0)


@pytest.mark.parametrize(
    ("change_count", "item_bytes", "entry_counts"),
    [(100, 0, [100]), (201, 0, [100, 100, 1]), (7, 60_000, [3, 3, 1]), (2, 300_000, [1, 1])],
)
def test_a_page_has_at_most_100_entries_or_250_kb_unless_one_entry_is_larger(
    store, backend, change_count, item_bytes, entry_counts
):
    park_pages(store, range(change_count), item_bytes=item_bytes)
    assert list(map(len, decode_pages(backend).values())) == entry_counts
    assert list_values(store.entries.iter_all(SEQUENCE_ID)) == list(range(change_count))


@pytest.mark.parametrize(("item_bytes", "part_count"), [(2000, 0), (3000, 1), (140_000, 1), (390_000, 3)])
def test_a_page_over_3_kb_is_stored_in_other_partitions(store, backend, item_bytes, part_count):
    park_pages(store, [1], item_bytes=item_bytes)
    (row,) = backend.query(SEQUENCE_ID, "held#")
    assert (len(backend.partitions.keys() - {SEQUENCE_ID, "holds"}), bool(row.body)) == (part_count, not part_count)


def test_each_entry_has_its_own_record_cause_and_identity(store):
    dead_letters = [create_change(n, cause=cause) for n, cause in enumerate([ERROR_CAUSE, BLOCKED_CAUSE, POISON_CAUSE])]
    store.park(dead_letters)
    assert [
        (entry.payload, entry.cause, entry.identity, str(entry.sequence_number), entry.is_ordered)
        for entry in store.entries.iter_all(SEQUENCE_ID)
    ] == [(change.payload, change.cause, change.identity, change.sequence_number, True) for change in dead_letters]


def test_abandoned_entries_follow_the_ordered_ones_in_stream_order(store):
    first, second, third = (DeadLetter.create_abandoned(build_record(n=n), ABANDONED_CAUSE) for n in (1, 2, 3))
    store.park([third, first, create_change(9), second])
    assert list_values(store.entries.iter_all(SEQUENCE_ID)) == [9, 1, 2, 3]
    assert list_values(store.entries.iter_all(SEQUENCE_ID, EntryType.ABANDONED)) == [1, 2, 3]


# Reading.


@pytest.mark.parametrize(
    ("limit", "expected_values"), [(2, [0, 1]), (3, [0, 1, 2]), (5, [0, 1, 2]), (6, [0, 1, 2, 3, 4, 5]), (99, range(9))]
)
def test_a_prefix_has_whole_pages_unless_the_first_exceeds_the_limit(store, limit, expected_values):
    park_pages(store, [0, 1, 2], [3, 4, 5], [6, 7, 8])
    assert list_values(store.entries.read_prefixes([read_state(store)], limit)) == list(expected_values)


def test_the_limit_of_a_read_is_shared_among_its_sequences(store):
    park_pages(store, [0], [1], [2], [3])
    park_pages(store, [4], [5], [6], item_id="q")
    states = [read_state(store), read_state(store, "q")]
    assert list_values(store.entries.read_prefixes(states, 4)) == [0, 1, 4, 5]
    assert list_values(store.entries.read_prefixes(states, 1)) == [0]
    assert list_values(store.entries.read_first(states)) == [0, 4]


def test_a_read_requests_only_the_pages_that_it_needs(store, backend):
    park_pages(store, *(range(start, start + 10) for start in range(0, 100, 10)))
    state, read, key_counts = read_state(store), backend.read, []
    backend.read = lambda keys: key_counts.append(len(keys)) or read(keys)
    backend.query = lambda partition, prefix: pytest.fail("A sequence without gaps was queried.")
    assert len(store.entries.read_prefixes([state], 30)) == 30
    assert key_counts == [3, 0]


def test_a_prefix_has_at_most_100_pages(store):
    park_pages(store, *([n] for n in range(101)))
    assert list_values(store.entries.read_prefixes([read_state(store)], 1000)) == list(range(100))


def test_a_prefix_has_at_most_3_mb_and_a_batch_at_most_1_mb(store):
    park_pages(store, range(13), item_bytes=180_000)  # Each is 240 KB of JSON.
    assert len(store.entries.read_prefixes([read_state(store)], 1000)) == 12
    assert list(map(len, store.entries.iter_batches(SEQUENCE_ID))) == [4, 4, 4, 1]


def test_iter_claimed_omits_the_pages_appended_after_the_claim(store):
    park_pages(store, [1, 2], [3])
    claimed = read_state(store)
    store.park([create_change(4), DeadLetter.create_abandoned(build_record(n=5), ABANDONED_CAUSE)])
    assert list_values(store.entries.iter_claimed(claimed)) == [1, 2, 3, 5]


# Removing.


@pytest.mark.parametrize("item_bytes", [0, 5000])
@pytest.mark.parametrize(
    ("removed_count", "expected_pages", "first_offset"),
    [(1, {0: [1, 2], 1: [3, 4]}, 0), (3, {1: [3, 4]}, 1), (4, {1: [4]}, 1), (5, {}, 2)],
)
def test_removing_a_prefix_deletes_its_whole_pages_and_rewrites_a_partial_one(
    store, backend, item_bytes, removed_count, expected_pages, first_offset
):
    park_pages(store, [0, 1, 2], [3, 4], item_bytes=item_bytes)
    store.remove(LEASE, select_entries(store, *range(removed_count)))
    assert decode_pages(backend) == expected_pages
    assert read_state(store).ordered == (5 - removed_count, first_offset, 2, removed_count)


def test_a_whole_page_is_removed_without_reading_its_parts_again(store, backend):
    park_pages(store, [0, 1], item_bytes=5000)
    entries, read, sort_keys = select_entries(store, 0, 1), backend.read, []
    backend.read = lambda keys: sort_keys.extend(key[1] for key in keys) or read(keys)
    store.remove(LEASE, entries)
    assert sort_keys == ["held#000000000000", "head"]


def test_entries_loaded_before_a_rewrite_of_their_page_are_removed_exactly_once(store, backend):
    park_pages(store, [0, 1, 2], [3], item_bytes=5000)
    entries = select_entries(store, 0, 1, 2)
    store.remove(LEASE, entries[:1])
    store.remove(LEASE, entries[:2])
    assert (decode_pages(backend), read_state(store).ordered) == ({0: [2], 1: [3]}, (2, 0, 2, 2))
    for _ in range(2):
        store.remove(LEASE, entries)
        assert (decode_pages(backend), read_state(store).ordered) == ({1: [3]}, (1, 1, 2, 3))


def test_removing_later_entries_changes_neither_the_cause_nor_the_etag(store, backend):
    store.park([create_change(0, cause=ERROR_CAUSE), create_change(1), create_change(2)])
    park_pages(store, [3], [4, 5])
    etag = read_state(store).etag
    store.remove(LEASE, select_entries(store, 1, 3, 5), from_front=False)
    state = read_state(store)
    assert decode_pages(backend) == {0: [0, 2], 2: [4]}
    assert (state.ordered, state.cause, state.etag) == ((3, 0, 3, 0), ERROR_CAUSE, etag)


def test_removing_the_first_entry_of_a_page_changes_the_etag(store):
    park_pages(store, [0, 1])
    etag = read_state(store).etag
    assert store.remove(LEASE, select_entries(store, 0))[SEQUENCE_ID].etag != etag


def test_reads_continue_after_a_gap_in_the_offsets(store):
    park_pages(store, [0], [1], [2], [3], [4], [5])
    store.remove(LEASE, select_entries(store, 1, 2, 3), from_front=False)
    (state,) = store.remove(LEASE, select_entries(store, 0)).values()
    assert list_values(store.entries.read_first([state])) == [4]
    assert list_values(store.entries.read_prefixes([state], 2)) == [4, 5]


@pytest.mark.parametrize(("release_if_empty", "expected_partitions"), [(False, {SEQUENCE_ID}), (True, set())])
def test_release_if_empty_deletes_the_state_with_the_last_entry(store, backend, release_if_empty, expected_partitions):
    park_pages(store, [0, 1], item_bytes=5000)
    for value in (0, 1):
        assert read_state(store).lease == LEASE
        store.remove(LEASE, select_entries(store, value), release_if_empty=release_if_empty)
    assert backend.partitions.keys() - {"holds"} == expected_partitions


def test_a_replaced_entry_retains_its_position_and_none_of_its_data(store, backend):
    park_pages(store, [0, 1, 2, 3], item_bytes=5000)
    (entry,) = select_entries(store, 2)
    store.remove(LEASE, select_entries(store, 0))
    store.replace_entry(LEASE, replace(entry, cause=POISON_CAUSE, payload=build_record(n=9).raw))
    assert decode_pages(backend) == {0: [1, 9, 3]}
    assert [entry.cause for entry in select_entries(store, 1, 9, 3)] == [BLOCKED_CAUSE, POISON_CAUSE, BLOCKED_CAUSE]
    assert read_state(store).ordered.entry_count == 3


@pytest.mark.parametrize("seed", range(8))
def test_random_appends_and_removals_match_a_list(store, backend, seed):
    rng, expected, next_value = random.Random(seed), [], 0
    for _ in range(40):
        operation = rng.choice(["append", "append", "dequeue", "discard"]) if expected else "append"
        if operation == "append":
            entry_count, item_bytes = rng.choice([(1, 0), (1, 0), (2, 0), (3, 0), (4, 2000), (105, 0), (3, 70_000)])
            values = range(next_value, next_value := next_value + entry_count)
            park_pages(store, values, item_bytes=item_bytes)
            expected += values
        elif operation == "dequeue":
            limit = rng.choice([1, 2, 50, 1000])
            prefix = store.entries.read_prefixes([read_state(store)], limit)
            assert 1 <= len(prefix) <= limit
            assert list_values(prefix) == expected[: len(prefix)]
            applied_count = rng.choice([len(prefix), rng.randint(0, len(prefix))])
            store.remove(LEASE, prefix[:applied_count], release_if_empty=True)
            del expected[:applied_count]
        else:
            probability = rng.choice([0.2, 0.9])
            discarded = {value for value in expected[1:] if rng.random() < probability}
            entries = store.entries.iter_all(SEQUENCE_ID)  # Lazy, as for a discard.
            store.remove(LEASE, (entry for entry in entries if get_value(entry.payload) in discarded), from_front=False)
            expected = [value for value in expected if value not in discarded]
        assert [value for values in decode_pages(backend).values() for value in values] == expected
        assert sum(state.dead_letter_count for state in store.backlog.scan_states()) == len(expected)

    store.remove(LEASE, store.entries.iter_all(SEQUENCE_ID), release_if_empty=True)
    assert backend.partitions.keys() == {"holds"}
