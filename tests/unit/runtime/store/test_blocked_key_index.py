"""Merging, rebuilding and reading the blocked-key index."""

import pytest

from resilient_stream_runtime.store import DeadLetter, blocked_keys, build_item_sequence_id
from resilient_stream_runtime.store.backend import WriteThrottledError
from tests.support.scenarios import ABANDONED_CAUSE, ERROR_CAUSE, build_record, generate_item_ids


def block_keys(store, item_ids):
    store.park(DeadLetter.create_ordered(build_record(item_id), ERROR_CAUSE) for item_id in item_ids)


def delete_sequences(backend, item_ids):
    for item_id in item_ids:
        del backend.partitions[build_item_sequence_id(item_id)]


def refresh_index(store, item_count, now=0, relay_name="Relay", should_continue=lambda: True):
    """Return the fingerprints after the refresh."""
    store.blocked_keys.refresh(relay_name, now, item_count, should_continue)
    return store.blocked_keys.read_fingerprints(relay_name)


def compute_fingerprints(item_ids):
    return {blocked_keys.compute_fingerprint(build_item_sequence_id(item_id)) for item_id in item_ids}


def find_blocked(store, item_ids):
    states = store.blocked_keys.find_blocked(set(map(build_item_sequence_id, item_ids)), "Relay")
    return {state.item_id for state in states.values()}


def test_the_index_is_rebuilt_when_most_fingerprints_are_obsolete(store, backend, transactions):
    block_keys(store, "abcd")
    store.park([DeadLetter.create_abandoned(build_record("abandoned"), ABANDONED_CAUSE)])
    assert store.blocked_keys.read_fingerprints("Relay") is None
    assert refresh_index(store, 4, now=1000) == compute_fingerprints("abcd")
    delete_sequences(backend, "ab")
    transactions.clear()
    assert (refresh_index(store, 2, now=1600), transactions) == (compute_fingerprints("abcd"), [])
    delete_sequences(backend, "c")
    assert refresh_index(store, 1, now=1599) == compute_fingerprints("abcd")
    assert refresh_index(store, 1, now=1600) == compute_fingerprints("d")
    delete_sequences(backend, "d")
    assert refresh_index(store, 0, now=1601) == set()


def test_an_incomplete_index_has_no_fingerprints_until_it_is_rebuilt(store, backend, monkeypatch):
    monkeypatch.setattr(blocked_keys, "MAX_FINGERPRINTS", 4)
    block_keys(store, "ab")
    assert refresh_index(store, 2, should_continue=lambda: False) is None
    assert refresh_index(store, 2, now=599) is None
    assert refresh_index(store, 3, now=600) is None
    assert refresh_index(store, 2, now=600) == compute_fingerprints("ab")
    block_keys(store, "cd")
    assert refresh_index(store, 4) == refresh_index(store, 4, relay_name="New") == compute_fingerprints("abcd")
    block_keys(store, "e")
    assert refresh_index(store, 5, relay_name="New") is None
    assert refresh_index(store, 5, relay_name="Newer") is None
    assert backend.partitions["holds"]["marks#merged"].body == b""


@pytest.mark.parametrize("has_merged_row", [False, True])
def test_concurrent_merges_lose_no_fingerprint(store, backend, has_merged_row):
    if has_merged_row:
        refresh_index(store, 0)
    block_keys(store, "a")
    commit = backend.commit

    def commit_after_concurrent_merge(writes):
        backend.commit = commit
        block_keys(store, "b")
        refresh_index(store, 2)
        return commit(writes)

    backend.commit = commit_after_concurrent_merge
    assert refresh_index(store, 1) == compute_fingerprints("ab")


def test_states_are_read_if_the_index_has_too_many_delta_rows(store):
    refresh_index(store, 0)
    for item_id in generate_item_ids("p", 600):
        block_keys(store, [item_id])
    assert find_blocked(store, ["p0", "p1", "p599", "other"]) == {"p0", "p1", "p599"}
    assert store.blocked_keys.read_fingerprints("Relay") is None


def test_states_are_read_if_that_costs_fewer_read_units_than_the_index(store, backend):
    store.park(DeadLetter.create_dirty(build_record(f"bad{n}"), ERROR_CAUSE) for n in range(1100))
    store.blocked_keys.refresh("Relay", now=0, item_count=1100)
    read, state_read_counts = backend.read, []
    backend.read = lambda keys: state_read_counts.append(len(keys)) or read(keys)
    for key_count in (1, 1, 2, 3):
        assert find_blocked(store, generate_item_ids("p", key_count)) == set()
    assert state_read_counts == [0, 1, 0, 0]


def test_states_are_read_if_the_index_is_unreadable(store, backend):
    block_keys(store, "a")
    refresh_index(store, 1)
    backend.query = lambda partition, prefix: 1 / 0
    assert find_blocked(store, "abc") == {"a"}


def test_a_throttled_merge_loses_no_fingerprint(store, backend):
    def throttle_commit(writes):
        raise WriteThrottledError

    refresh_index(store, 0)
    block_keys(store, "a")
    backend.commit = throttle_commit
    assert refresh_index(store, 1) == compute_fingerprints("a")


def test_an_index_without_rows_rules_out_no_key(store):
    assert store.blocked_keys.read_fingerprints("Relay") is None
