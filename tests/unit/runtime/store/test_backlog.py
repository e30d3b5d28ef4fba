"""Counting the backlog by cause."""

import pytest

from resilient_stream_runtime.model.errors import BLOCKED_CAUSE, Cause
from resilient_stream_runtime.store import (
    MAX_LIVE_COUNT,
    OTHER_CAUSES,
    Backlog,
    CauseGroup,
    DeadLetter,
    Lease,
    build_cause_group,
)
from resilient_stream_runtime.store.state import OrderedEntries, RetrySchedule, SequenceState
from tests.support.scenarios import ERROR_CAUSE, POISON_CAUSE, build_record


def test_the_backlog_is_grouped_by_cause_with_the_largest_group_first(store, stream_clock):
    start = stream_clock.now()
    causes = [POISON_CAUSE, ERROR_CAUSE, BLOCKED_CAUSE, ERROR_CAUSE, ERROR_CAUSE]
    for item_id, cause in zip("abbcd", causes, strict=True):
        store.park([DeadLetter.create_ordered(build_record(item_id), cause)])
        stream_clock.sleep(1)

    backlog = store.backlog.count(start + 9, lambda _: True)

    assert backlog.groups == [
        CauseGroup("KeyError", "error", 3, 4, start + 1, start + 4, failed_at=start + 4, never_replayed_count=3),
        CauseGroup("PoisonRecord", "poison", 1, 1, start, start, failed_at=start, never_replayed_count=1),
    ]
    assert (backlog.counted_at, backlog.is_complete) == (start + 9, True)
    assert (backlog.compute_age(start + 9), backlog.compute_age(start - 5)) == (9, 0)
    store.backlog.save(backlog)
    assert store.backlog.read_status() == (False, backlog._replace(oldest_ids=()), False)


def test_a_count_is_incomplete_only_if_should_continue_stops_it(store):
    assert store.backlog.count(0, lambda _: False).is_complete
    store.park(DeadLetter.create_ordered(build_record(item_id), ERROR_CAUSE) for item_id in "abcd")
    backlog = store.backlog.count(0, lambda item_count: item_count < 2)
    assert (backlog.item_count, backlog.is_complete) == (2, False)


def test_causes_after_the_first_50_share_the_last_group(store):
    store.park(DeadLetter.create_dirty(build_record(f"p{n}"), Cause("error", f"E{n % 60}")) for n in range(120))
    groups = store.backlog.count(0, lambda _: True).groups
    assert ([group.item_count for group in groups], groups[-1].label) == ([2] * 50 + [20], "(other causes)")


def build_backlog(item_count, counted_at=100, oldest_ids=("a", "b"), is_complete=True):
    groups = [CauseGroup("KeyError", "error", item_count, item_count, 1, 2)] if item_count else []
    return Backlog(groups, counted_at, is_complete, list(oldest_ids))


@pytest.mark.parametrize(
    ("item_count", "is_complete", "expected"),
    [
        (MAX_LIVE_COUNT + 1, True, (["a", "b"], 100)),
        (MAX_LIVE_COUNT + 1, False, ([], 0)),
        (MAX_LIVE_COUNT, True, ([], 0)),
    ],
)
def test_the_oldest_ids_are_saved_only_for_a_large_and_complete_count(store, item_count, is_complete, expected):
    store.backlog.save(build_backlog(item_count, is_complete=is_complete))
    assert store.backlog.read_oldest() == expected


def test_the_oldest_ids_are_rewritten_only_when_they_change(store):
    saved_times = []
    for counted_at, oldest_ids in [(100, "ab"), (200, "ab"), (300, "bc")]:
        store.backlog.save(build_backlog(MAX_LIVE_COUNT + 1, counted_at, oldest_ids))
        saved_times.append(store.backlog.read_oldest()[1])
    assert saved_times == [100, 100, 300]


def test_a_count_lists_a_limited_number_of_sequence_ids_with_the_oldest_first(store, stream_clock, monkeypatch):
    monkeypatch.setattr("resilient_stream_runtime.store.backlog._MAX_OLDEST_COUNT", 3)
    dead_letters = [DeadLetter.create_ordered(build_record(item_id), ERROR_CAUSE) for item_id in "ecabd"]
    for dead_letter in dead_letters:
        store.park([dead_letter])
        stream_clock.sleep(1)
    expected_ids = [dead_letter.sequence_id for dead_letter in dead_letters[:3]]
    assert store.backlog.count(0, lambda _: True).oldest_ids == expected_ids


@pytest.mark.parametrize(
    ("item_count", "operated_at", "is_outdated"), [(1, 99, False), (1, 100, False), (1, 101, True), (0, 101, False)]
)
def test_a_later_operation_outdates_a_count_that_is_not_empty(store, item_count, operated_at, is_outdated):
    store.backlog.save(build_backlog(item_count, counted_at=100))
    store.backlog.mark_outdated(operated_at)
    assert store.backlog.read_status().is_outdated is is_outdated


@pytest.mark.parametrize("saved", [None, build_backlog(1)._replace(oldest_ids=())], ids=["never counted", "counted"])
def test_the_status_has_the_pause_flag(store, saved):
    if saved:
        store.backlog.save(saved)
    for is_paused in (True, False):
        store.backlog.set_paused(is_paused)
        assert store.backlog.is_paused() is is_paused
        assert store.backlog.read_status() == (is_paused, saved, False)


def test_the_group_of_a_sequence_has_its_last_attempt_and_its_lease():
    state = SequenceState(
        "sequence",
        "p",
        {},
        created_at=10,
        cause=ERROR_CAUSE,
        last_attempt_error=Cause("timeout", "Timeout"),
        ordered=OrderedEntries(entry_count=4),
        retry=RetrySchedule(attempt_count=3, last_attempt_at=20),
        lease=Lease("holder", expires_at=40),
        failed_in_outage=True,
    )
    expected = CauseGroup("KeyError", "error", 1, 4, 10, 10, "Timeout", "timeout", 20, 3, 0, 1, True)
    assert build_cause_group(state, now=30) == expected
    assert build_cause_group(state, now=40) == expected._replace(leased_count=0)


def test_merging_groups_adds_their_counts_and_covers_their_time_ranges():
    first = CauseGroup("KeyError", "error", 5, 7, 10, 20, "", "", 50, 2, 1, 3)
    second = CauseGroup("KeyError", "error", 6, 8, 15, 30, "", "", 40, 4, 2, 1)
    expected = CauseGroup("KeyError", "error", 11, 15, 10, 30, "", "", 50, 2, 3, 4)
    assert first.merge(second) == second.merge(first) == expected


def test_the_group_of_other_causes_has_no_last_error(store, monkeypatch):
    states = [
        SequenceState(name, name, {}, 0, Cause("error", name), ERROR_CAUSE, ordered=OrderedEntries(1)) for name in "ABC"
    ]
    monkeypatch.setattr("resilient_stream_runtime.store.backlog._MAX_GROUPS", 1)
    monkeypatch.setattr(store.backlog, "scan_states", lambda: iter(states))
    groups = store.backlog.count(0, lambda _: True).groups
    assert [(group.label, group.item_count, group.last_error_label, group.last_error_kind) for group in groups] == [
        ("A", 1, "KeyError", "error"),
        (OTHER_CAUSES, 2, "", ""),
    ]
