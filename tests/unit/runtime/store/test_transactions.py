"""How the store splits its writes into transactions, retries them, and what they cost."""

import random

import pytest

from resilient_stream_runtime.model.errors import BLOCKED_CAUSE, Cause
from resilient_stream_runtime.store import (
    DeadLetter,
    DeadLetterStore,
    LeaseResult,
    build_item_sequence_id,
    create_lease,
)
from resilient_stream_runtime.store.backend import WriteConflictError, WriteThrottledError
from resilient_stream_tools.testing.faults import Faults
from resilient_stream_tools.testing.function import Costs
from resilient_stream_tools.testing.metering import Meter, MeteredBackend
from tests.support.scenarios import ERROR_CAUSE, build_record, generate_item_ids

SEQUENCE_ID = build_item_sequence_id("p")


@pytest.mark.parametrize(
    ("change_count", "item_bytes", "write_counts"),
    [(1, 0, [2, 2]), (3, 2000, [2, 3]), (3, 200_000, [2, 10]), (16, 200_000, [2, 40, 10])],
)
def test_transactions_are_filled_to_dynamodbs_limits(store, transactions, change_count, item_bytes, write_counts):
    """The first transaction blocks the key, and adds it to the blocked-key index."""
    rng = random.Random(0)
    records = [build_record(blob=rng.randbytes(item_bytes)) for _ in range(change_count)]
    store.park(DeadLetter.create_ordered(record, ERROR_CAUSE) for record in records)
    assert list(map(len, transactions)) == write_counts


def test_state_rows_count_towards_the_row_limit_of_a_transaction(store, transactions):
    store.park(DeadLetter.create_dirty(build_record(f"p{n}"), ERROR_CAUSE) for n in range(200))
    assert list(map(len, transactions)) == [100, 100, 3]


def test_no_transaction_exceeds_half_a_second_of_write_capacity_for_a_partition_key(store, transactions, stream_clock):
    """Each abandoned entry has its own row, of 3 KB. A transaction costs two units per KB."""
    records = [build_record(blob=random.Random(seed).randbytes(2000)) for seed in range(200)]
    store.park(DeadLetter.create_abandoned(record, ERROR_CAUSE) for record in records)
    store.claim([SEQUENCE_ID], lease := create_lease(stream_clock.now() + 300), only_due=False)
    store.remove(lease, store.entries.iter_all(SEQUENCE_ID))
    kilobytes = [
        sum(write.kilobytes for write in writes if write.key[0] == SEQUENCE_ID and write.key[1] != "head")
        for writes in transactions
    ]
    assert kilobytes == [198, 198, 198, 6, 0, 198, 198, 198, 6]


def test_states_too_large_for_one_transaction_are_split(store, transactions):
    cause = Cause("error", "E", message="x" * 50_000)
    store.park(DeadLetter.create_dirty(build_record(f"p{n}"), cause) for n in range(60))
    assert list(map(len, transactions)) == [31, 31]


def test_park_incrementally_yields_the_dead_letters_of_each_transaction_after_its_commit(store):
    dead_letters = [DeadLetter.create_dirty(build_record(f"p{n}"), ERROR_CAUSE) for n in range(120)]
    progress = [(stored, len(list(store.backlog.scan_states()))) for stored in store.park_incrementally(dead_letters)]
    assert progress == [(dead_letters[:99], 99), (dead_letters[99:], 120)]


def fail_commits(backend, clock, seconds, *, is_throttled):
    """Return a list that receives the number of writes of each commit that fails in the next `seconds`."""
    commit, until, write_counts = backend.commit, clock.now() + seconds, []

    def commit_or_fail(writes):
        if clock.now() >= until:
            return commit(writes)
        write_counts.append(len(writes))
        if is_throttled:
            raise WriteThrottledError
        return False

    backend.commit = commit_or_fail
    return write_counts


@pytest.mark.parametrize("is_throttled", [False, True])
def test_a_write_that_always_fails_backs_off_and_raises_after_8_seconds(store, backend, stream_clock, is_throttled):
    started_at, attempts = stream_clock.now(), fail_commits(backend, stream_clock, 60, is_throttled=is_throttled)
    with pytest.raises(WriteConflictError, match=f"write to sequence {SEQUENCE_ID} failed"):
        store.park([DeadLetter.create_dirty(build_record(), ERROR_CAUSE)])
    assert 7 <= stream_clock.now() - started_at < 8
    assert 25 < len(attempts) < 60


def test_a_throttled_transaction_is_retried_whole(store, backend, stream_clock):
    write_counts = fail_commits(backend, stream_clock, 5, is_throttled=True)
    store.park(DeadLetter.create_dirty(build_record(item_id), ERROR_CAUSE) for item_id in "abcd")
    assert set(write_counts) == {5}
    assert sorted(state.item_id for state in store.backlog.scan_states()) == list("abcd")


def test_a_conflict_on_one_key_does_not_fail_the_writes_of_other_keys(store, backend):
    commit = backend.commit
    backend.commit = lambda writes: all(write.key[0] != SEQUENCE_ID for write in writes) and commit(writes)
    with pytest.raises(WriteConflictError):
        store.park(DeadLetter.create_dirty(build_record(item_id), ERROR_CAUSE) for item_id in "abcp")
    assert len(store.read_states(map(build_item_sequence_id, "abcp"))) == 3


@pytest.fixture
def meter(stream_clock):
    return Meter(stream_clock, Costs())


@pytest.fixture
def metered_store(backend, meter, stream_clock):
    return DeadLetterStore(MeteredBackend(backend, meter, Faults()), stream_clock)


def drain_sequences(store, sequence_ids):
    lease = create_lease(10**10)
    states = store.claim(sequence_ids, lease, only_due=False)
    while states := [state for state in states if state.ordered]:
        states = store.remove(lease, store.entries.read_prefixes(states, 1000), release_if_empty=True).values()
    store.release(lease, dict.fromkeys(sequence_ids, LeaseResult()))


def test_a_small_dead_letter_of_its_own_key_costs_15_write_units(metered_store, meter, stream_clock):
    """Opening costs 2, appending 5, the claim 3 and the removal 5. The blocked-key index costs 2 per transaction."""
    item_ids = generate_item_ids("p", 40)
    metered_store.park(DeadLetter.create_ordered(build_record(item_id, n=1), ERROR_CAUSE) for item_id in item_ids)
    assert meter.units["write"] == 40 * 7 + 2
    stream_clock.sleep(5)  # A claim before the due time would also move the row in the index.
    drain_sequences(metered_store, list(map(build_item_sequence_id, item_ids)))
    assert meter.units["write"] == 40 * 15 + 2


def test_the_changes_of_one_key_share_the_write_units_of_their_page(metered_store, meter):
    metered_store.park(DeadLetter.create_ordered(build_record(n=n), BLOCKED_CAUSE) for n in range(1000))
    drain_sequences(metered_store, [SEQUENCE_ID])
    assert meter.units["write"] / 1000 < 0.3


def test_a_hot_key_is_stored_and_drained_faster_than_one_partition_takes_writes(metered_store, backend, stream_clock):
    """The 3 MB cost 6,000 write units, and so does their removal. A partition takes 1,000 a second."""
    rng, started_at = random.Random(0), stream_clock.now()
    records = [build_record(blob=rng.randbytes(1500)) for _ in range(2000)]
    metered_store.park(DeadLetter.create_ordered(record, BLOCKED_CAUSE) for record in records)
    drain_sequences(metered_store, [SEQUENCE_ID])
    assert backend.partitions.keys() == {"holds"}
    assert stream_clock.now() - started_at < 1
