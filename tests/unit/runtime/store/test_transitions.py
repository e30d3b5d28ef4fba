"""The state of one sequence: its lease, its retry schedule, its cause and its dirty marker."""

import uuid

import pytest

from resilient_stream_runtime.model.errors import BLOCKED_CAUSE, NOT_RECEIVED, Cause
from resilient_stream_runtime.model.record import StreamRecord
from resilient_stream_runtime.store import DeadLetter, Lease, LeaseResult, build_item_sequence_id, create_lease
from resilient_stream_tools.testing import stream_record
from tests.support.scenarios import ABANDONED_CAUSE, ERROR_CAUSE, POISON_CAUSE, build_record

SEQUENCE_ID = build_item_sequence_id("p")
ORDERED, DIRTY, ABANDONED = DeadLetter.create_ordered, DeadLetter.create_dirty, DeadLetter.create_abandoned
UNTRIED_CAUSE, UNEXPLAINED_CAUSE = Cause("untried", "Untried"), Cause("unexplained", "KeyError")
TIMEOUT_CAUSE, OTHER_CAUSE = Cause("timeout", "StillRunning"), Cause("error", "ConnectionError")


@pytest.fixture
def claim_sequence(store, stream_clock):
    """A function that claims the sequence for 300 seconds, and returns the lease and the claimed states."""

    def claim():
        lease = Lease(str(uuid.uuid4()), stream_clock.now() + 300)
        return lease, store.claim([SEQUENCE_ID], lease, only_due=False)

    return claim


@pytest.fixture
def fail_attempts(store, claim_sequence):
    def fail(attempt_count, cause=ERROR_CAUSE):
        for _ in range(attempt_count):
            store.release(claim_sequence()[0], {SEQUENCE_ID: LeaseResult(cause)})

    return fail


def park_entry(store, create_dead_letter, cause, **fields):
    store.park([create_dead_letter(build_record(), cause)._replace(**fields)])


def read_state(store):
    return store.read_states([SEQUENCE_ID])[SEQUENCE_ID]


def build_delete(**old_attributes):
    return StreamRecord(stream_record({"id": "p"}, old=old_attributes))


def test_a_lease_expires_twice_the_clock_skew_after_the_holders_deadline():
    assert create_lease(100).expires_at == 110


def test_a_holder_whose_lease_was_taken_over_changes_nothing(store, stream_clock, claim_sequence):
    park_entry(store, ORDERED, ERROR_CAUSE)
    expired_lease, states = claim_sequence()
    entries = store.entries.read_first(states)
    stream_clock.sleep(299)
    assert claim_sequence()[1] == []
    stream_clock.sleep(1)
    lease, (claimed,) = claim_sequence()
    store.remove(expired_lease, entries)
    store.release(expired_lease, {SEQUENCE_ID: LeaseResult(POISON_CAUSE)})
    assert read_state(store) == claimed

    store.remove(lease, entries)
    store.release(lease, {SEQUENCE_ID: LeaseResult()})
    assert store.remove(expired_lease, entries) == store.release(expired_lease, {SEQUENCE_ID: LeaseResult()}) == {}
    store.mark_rewound(SEQUENCE_ID)
    assert store.read_states([SEQUENCE_ID]) == {}


def test_only_due_claims_an_active_sequence_that_is_due_or_was_last_attempted_before_retry_before(store, stream_clock):
    def try_claim(**options):
        states = store.claim([SEQUENCE_ID], lease := Lease("schedule", 0), only_due=True, **options)
        store.release(lease, {SEQUENCE_ID: LeaseResult(ERROR_CAUSE)})
        return bool(states)

    now = stream_clock.now()
    park_entry(store, ABANDONED, ABANDONED_CAUSE)
    assert not try_claim(retry_before=now)
    park_entry(store, ORDERED, ERROR_CAUSE)
    assert not try_claim()
    stream_clock.sleep(5)
    now += 5
    assert try_claim()
    assert not try_claim()
    assert not try_claim(retry_before=now)
    assert try_claim(retry_before=now + 1)


@pytest.mark.parametrize("create_dead_letter", [ORDERED, DIRTY])
@pytest.mark.parametrize(
    ("cause", "expected_delay"),
    [
        (ERROR_CAUSE, 5),
        (POISON_CAUSE, 5),
        (BLOCKED_CAUSE, 0),
        (UNTRIED_CAUSE, 0),
        (ERROR_CAUSE._replace(at=NOT_RECEIVED), 0),
    ],
)
def test_a_new_dead_letter_is_due_immediately_unless_it_has_just_failed(
    store, stream_clock, create_dead_letter, cause, expected_delay
):
    park_entry(store, create_dead_letter, cause)
    state = read_state(store)
    assert (state.due_at - stream_clock.now(), state.retry.attempt_count, state.lease) == (expected_delay, 0, None)


@pytest.mark.parametrize("attempt_count", [1, 10])
@pytest.mark.parametrize(
    ("age_seconds", "expected_delay"), [(0, 60), (300, 60), (305, 61), (36_000, 7200), (432_005, 86_400)]
)
def test_the_retry_delay_is_a_fifth_of_the_age_from_a_minute_to_a_day_whatever_the_attempt_count(
    store, stream_clock, fail_attempts, attempt_count, age_seconds, expected_delay
):
    park_entry(store, ORDERED, ERROR_CAUSE)
    stream_clock.sleep(age_seconds)
    fail_attempts(attempt_count)
    now = stream_clock.now()
    assert read_state(store).retry == (attempt_count, now + expected_delay, now, 0, 0)


def test_the_age_of_an_entry_starts_when_its_predecessor_is_removed(store, stream_clock, claim_sequence, fail_attempts):
    store.park([ORDERED(build_record(), ERROR_CAUSE), ORDERED(build_record(), BLOCKED_CAUSE)])
    stream_clock.sleep(50_000)
    lease, states = claim_sequence()
    store.remove(lease, store.entries.read_first(states))
    stream_clock.sleep(1000)
    fail_attempts(1)
    assert read_state(store).due_at == stream_clock.now() + 200


def test_an_old_abandoned_entry_does_not_add_to_the_age_of_a_new_ordered_one(store, stream_clock, fail_attempts):
    park_entry(store, ABANDONED, ABANDONED_CAUSE)
    stream_clock.sleep(50_000)
    park_entry(store, ORDERED, ERROR_CAUSE)
    stream_clock.sleep(1000)
    fail_attempts(1)
    assert read_state(store).due_at == stream_clock.now() + 200


@pytest.mark.parametrize("failure", [None, UNEXPLAINED_CAUSE])
def test_an_attempt_does_not_count_unless_the_record_itself_failed(store, stream_clock, fail_attempts, failure):
    park_entry(store, ORDERED, ERROR_CAUSE)
    fail_attempts(5)
    fail_attempts(1, failure)
    state = read_state(store)
    assert (state.retry.attempt_count, state.due_at, state.lease) == (5, stream_clock.now(), None)


def test_removing_the_first_entries_resets_the_cause_and_the_attempt_count(store, claim_sequence, fail_attempts):
    for cause in (ERROR_CAUSE, BLOCKED_CAUSE, BLOCKED_CAUSE):
        park_entry(store, ORDERED, cause)
    fail_attempts(5)
    lease, states = claim_sequence()
    (state,) = store.remove(lease, store.entries.read_prefixes(states, 2)).values()
    assert (state.ordered.first_offset, state.ordered.entry_count) == (2, 1)
    assert (state.cause, state.retry.attempt_count) == (BLOCKED_CAUSE, 1)


def test_a_blocked_change_does_not_change_the_retry_schedule(store, stream_clock, fail_attempts):
    park_entry(store, ORDERED, ERROR_CAUSE)
    stream_clock.sleep(8000)
    fail_attempts(9)
    retry = read_state(store).retry
    park_entry(store, ORDERED, BLOCKED_CAUSE)
    assert read_state(store).retry == retry


@pytest.mark.parametrize("create_dead_letter", [ORDERED, DIRTY])
def test_a_sequence_is_leased_until_its_running_invocation_must_have_ended(
    store, stream_clock, claim_sequence, create_dead_letter
):
    now = stream_clock.now()
    park_entry(store, create_dead_letter, TIMEOUT_CAUSE, running_until=now + 100)
    park_entry(store, create_dead_letter, TIMEOUT_CAUSE, running_until=now + 50)
    state = read_state(store)
    assert (state.lease, state.retry.next_attempt_at) == (("running", now + 110), now + 110)
    assert (state.requires_ordering(0), state.may_hang) == (True, True)
    stream_clock.sleep(109)
    assert claim_sequence()[1] == []
    stream_clock.sleep(1)
    assert len(claim_sequence()[1]) == 1


@pytest.mark.parametrize(("running_seconds", "expected_delay"), [(20, 60), (500, 510)])
def test_a_release_transfers_the_lease_to_a_running_invocation(
    store, stream_clock, claim_sequence, running_seconds, expected_delay
):
    now = stream_clock.now()
    park_entry(store, ORDERED, ERROR_CAUSE)
    store.release(claim_sequence()[0], {SEQUENCE_ID: LeaseResult(TIMEOUT_CAUSE, running_until=now + running_seconds)})
    state = read_state(store)
    assert (state.lease, state.due_at) == (("running", now + running_seconds + 10), now + expected_delay)


@pytest.mark.parametrize(
    ("parked_in_outage", "failure", "failed_in_outage", "expected"),
    [
        pytest.param(False, OTHER_CAUSE, False, (OTHER_CAUSE, None, False), id="another record error"),
        pytest.param(False, OTHER_CAUSE, True, (ERROR_CAUSE, OTHER_CAUSE, False), id="known bad, then an outage"),
        pytest.param(False, ERROR_CAUSE, True, (ERROR_CAUSE, None, False), id="the same error in an outage"),
        pytest.param(False, TIMEOUT_CAUSE, False, (ERROR_CAUSE, TIMEOUT_CAUSE, False), id="known bad, then a hang"),
        pytest.param(True, OTHER_CAUSE, True, (OTHER_CAUSE, None, True), id="still in the outage"),
        pytest.param(True, ERROR_CAUSE, False, (ERROR_CAUSE, None, False), id="fails after the outage"),
    ],
)
def test_an_outage_or_a_hang_does_not_replace_the_cause_of_a_record_that_is_known_to_be_bad(
    store, claim_sequence, parked_in_outage, failure, failed_in_outage, expected
):
    park_entry(store, ORDERED, ERROR_CAUSE, failed_in_outage=parked_in_outage)
    assert read_state(store).is_unverified == parked_in_outage
    store.release(claim_sequence()[0], {SEQUENCE_ID: LeaseResult(failure, failed_in_outage=failed_in_outage)})
    state = read_state(store)
    assert (state.cause, state.last_attempt_error, state.failed_in_outage) == expected


def test_the_next_entry_does_not_inherit_failed_in_outage(store, claim_sequence):
    park_entry(store, ORDERED, ERROR_CAUSE, failed_in_outage=True)
    park_entry(store, ORDERED, BLOCKED_CAUSE)
    assert read_state(store).failed_in_outage
    lease, states = claim_sequence()
    assert store.remove(lease, store.entries.read_first(states))[SEQUENCE_ID].failed_in_outage is False


def test_a_sequence_is_indexed_as_new_until_an_attempt_has_failed(store, transactions, claim_sequence, fail_attempts):
    """The marker that opens the sequence is not indexed, and no claim moves it. Either would cost write units."""
    park_entry(store, ORDERED, ERROR_CAUSE)
    park_entry(store, ABANDONED, ABANDONED_CAUSE)
    fail_attempts(2)
    lease, states = claim_sequence()
    store.remove(lease, store.entries.read_first(states))
    store.release(lease, {SEQUENCE_ID: LeaseResult()})
    assert [writes[0].row.index_partition for writes in transactions] == [
        None,
        *["new#0"] * 3,
        *["retried#0"] * 4,
        "new#0",
        "kept#0",
    ]


def test_a_sequence_whose_first_attempt_was_left_running_is_indexed_as_retried(store, claim_sequence):
    park_entry(store, ORDERED, ERROR_CAUSE)
    store.release(claim_sequence()[0], {SEQUENCE_ID: LeaseResult(TIMEOUT_CAUSE, running_until=10**10)})
    shards = store.query_due(10**11, is_retried=True, latest_first=False)
    assert [state.item_id for states in shards for state in states] == ["p"]


def test_the_version_floor_never_decreases(store, claim_sequence):
    store.park(ORDERED(build_record(), BLOCKED_CAUSE)._replace(version=version) for version in (5, 7))
    park_entry(store, DIRTY, ERROR_CAUSE, version=6)
    floors = [read_state(store).dirty.version_floor]
    for version in (9, 8):
        store.release(claim_sequence()[0], {SEQUENCE_ID: LeaseResult(version_floor=version)})
        floors.append(read_state(store).dirty.version_floor)
    assert floors == [7, 9, 9]


def test_a_first_ordered_entry_ends_the_backoff_of_a_dirty_item(store, stream_clock, fail_attempts):
    park_entry(store, DIRTY, POISON_CAUSE)
    fail_attempts(9, POISON_CAUSE)
    park_entry(store, ORDERED, BLOCKED_CAUSE)
    assert read_state(store).due_at == stream_clock.now()


@pytest.mark.parametrize("is_leased", [False, True])
def test_a_change_to_a_dirty_item_ends_its_backoff_but_not_its_lease(
    store, stream_clock, claim_sequence, fail_attempts, is_leased
):
    park_entry(store, DIRTY, ERROR_CAUSE)
    fail_attempts(9)
    expected_due_at = claim_sequence()[0].expires_at if is_leased else stream_clock.now()
    park_token = read_state(store).park_token
    changes = [DeadLetter.create_dirty(build_record(item_id), BLOCKED_CAUSE) for item_id in ("p", "other")]
    (state,) = store.update_dirty_items(changes).values()
    assert (state.retry.attempt_count, state.due_at) == (0, expected_due_at)
    assert (state.park_token, state.cause) == (park_token, ERROR_CAUSE)


@pytest.mark.parametrize(
    ("entries", "expected_cause"),
    [
        ([(ORDERED, ERROR_CAUSE), (ORDERED, POISON_CAUSE)], ERROR_CAUSE),
        ([(DIRTY, ERROR_CAUSE), (DIRTY, POISON_CAUSE)], POISON_CAUSE),
        ([(DIRTY, ERROR_CAUSE), (DIRTY, ABANDONED_CAUSE)], ERROR_CAUSE),
        ([(DIRTY, ERROR_CAUSE), (ABANDONED, POISON_CAUSE)], ERROR_CAUSE),
        ([(ABANDONED, ABANDONED_CAUSE), (ORDERED, ERROR_CAUSE)], ERROR_CAUSE),
        ([(DIRTY, ABANDONED_CAUSE)], ABANDONED_CAUSE),
    ],
)
def test_the_cause_is_that_of_the_first_ordered_entry_or_the_latest_handler_failure(
    store, stream_clock, entries, expected_cause
):
    for create_dead_letter, cause in entries:
        park_entry(store, create_dead_letter, cause)
    assert (read_state(store).cause, read_state(store).created_at) == (expected_cause, stream_clock.now())


@pytest.mark.parametrize(("create_other", "cause_type"), [(ABANDONED, "Abandoned"), (DIRTY, "KeyError")])
def test_after_the_last_ordered_entry_the_cause_describes_the_remaining_dead_letter(
    store, claim_sequence, create_other, cause_type
):
    store.park([DeadLetter.create_ordered(build_record(), ERROR_CAUSE), create_other(build_record(), ABANDONED_CAUSE)])
    lease, states = claim_sequence()
    assert store.remove(lease, store.entries.read_first(states))[SEQUENCE_ID].cause.type == cause_type


def test_is_rewound_is_cleared_with_the_last_abandoned_entry(store, claim_sequence):
    store.park(DeadLetter.create_abandoned(build_record(), ABANDONED_CAUSE) for _ in range(2))
    lease, _ = claim_sequence()
    store.mark_rewound(SEQUENCE_ID)
    states = [store.remove(lease, [entry])[SEQUENCE_ID] for entry in store.entries.iter_all(SEQUENCE_ID)]
    assert [state.abandoned.is_rewound for state in states] == [True, False]


def test_a_dirty_marker_has_the_sequence_number_size_and_image_of_the_newest_change(store):
    older, newer = build_delete(text="a"), build_delete(text="b" * 1000)
    for records in ([newer, older], [older]):
        store.park(DeadLetter.create_dirty(record, ERROR_CAUSE) for record in records)
        state = read_state(store)
        assert (state.dirty.sequence_number, state.dirty.item_bytes // 100) == (newer.sequence_number, 10)
        assert store.entries.read_last_images([state])["p"]["image"] == newer.old_image

    # After a shard split, a later change can have a lower sequence number.
    older.raw["dynamodb"]["ApproximateCreationDateTime"] += 1
    keys_only = DeadLetter.create_dirty_from_keys(older.keys, 10**10, ERROR_CAUSE)
    store.park([DeadLetter.create_dirty(older, ERROR_CAUSE), keys_only])
    assert store.entries.read_last_images([state]) == {}
    assert store.entries.read_last_images([read_state(store)])["p"]["image"] == older.old_image


def test_the_last_image_is_deleted_with_the_dirty_marker_even_if_the_sequence_remains(store, claim_sequence):
    store.park([DeadLetter.create_dirty(build_delete(), ERROR_CAUSE)])
    park_entry(store, ABANDONED, ABANDONED_CAUSE)
    lease, (claimed,) = claim_sequence()
    (state,) = store.release(lease, {SEQUENCE_ID: LeaseResult(reconciled_token=claimed.park_token)}).values()
    assert (state.dirty.is_set, state.dirty.image_name, state.dirty.image_part_count) == (False, "", 0)
    assert store.entries.read_last_images([claimed]) == {}


@pytest.mark.parametrize(
    ("cause", "outage_age_seconds", "is_unverified"),
    [(ERROR_CAUSE, 0, True), (ERROR_CAUSE, -1, False), (POISON_CAUSE, 0, False)],
)
def test_a_failure_in_an_outage_makes_a_dead_letter_unverified_if_it_was_parked_after_the_outage_began(
    store, stream_clock, claim_sequence, cause, outage_age_seconds, is_unverified
):
    park_entry(store, ORDERED, cause)
    result = LeaseResult(OTHER_CAUSE, failed_in_outage=True, outage_started_at=stream_clock.now() - outage_age_seconds)
    assert store.release(claim_sequence()[0], {SEQUENCE_ID: result})[SEQUENCE_ID].is_unverified == is_unverified


def test_mark_failed_in_outage_changes_only_existing_sequences(store):
    park_entry(store, ORDERED, ERROR_CAUSE)
    state, sequence_ids = read_state(store), [SEQUENCE_ID, build_item_sequence_id("absent")]
    store.mark_failed_in_outage(sequence_ids)
    assert store.read_states(sequence_ids) == {SEQUENCE_ID: state._replace(failed_in_outage=True)}


@pytest.mark.parametrize(("running_seconds", "expected_cause"), [(100, TIMEOUT_CAUSE), (None, BLOCKED_CAUSE)])
def test_a_change_blocked_behind_a_running_invocation_does_not_replace_its_cause(
    store, stream_clock, running_seconds, expected_cause
):
    park_entry(
        store, DIRTY, TIMEOUT_CAUSE, running_until=stream_clock.now() + running_seconds if running_seconds else 0
    )
    park_entry(store, ORDERED, BLOCKED_CAUSE)
    assert read_state(store).cause == expected_cause
