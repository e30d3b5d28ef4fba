"""What a scheduled run does besides replay: it counts the backlog, and unblocks keys that have no entry."""

import pytest

from resilient_stream_runtime.store import DeadLetter
from tests.support.scenarios import (
    ERROR_CAUSE,
    build_record,
    generate_item_ids,
    get_metric_values,
    get_received_values,
    inject_failure,
    inject_store_failure,
    run_scheduled_replays,
)

from .concurrent_simulator import LONG_DELAY


def park_uncounted_entry(simulator):
    """Add a dead letter that only a new count of the backlog includes."""
    simulator.store.park([DeadLetter.create_abandoned(build_record("uncounted"), ERROR_CAUSE)])


def read_saved_backlog(simulator):
    return simulator.store.backlog.read_status().saved


@pytest.mark.parametrize(
    ("attempt_count", "error", "expected_backlog", "is_recounted"),
    [
        pytest.param(5, KeyError, 200, False, id="same cause"),
        pytest.param(5, ValueError, 201, True, id="new cause"),
        pytest.param(0, KeyError, 201, True, id="first attempt"),
        pytest.param(5, None, 200, True, id="success"),
    ],
)
def test_a_large_backlog_with_a_recent_count_is_recounted_only_if_replay_has_changed_it(
    simulator, attempt_count, error, expected_backlog, is_recounted
):
    simulator.seed_sequences(generate_item_ids("p", 199), due_in=LONG_DELAY)
    simulator.seed_sequences(["due"], ERROR_CAUSE, attempt_count=attempt_count)
    park_uncounted_entry(simulator)
    started_at = simulator.time
    inject_failure(simulator, error or KeyError, lambda change: error or change.id != "due")
    run_scheduled_replays(simulator)
    assert get_metric_values(simulator, "Backlog")[-1] == expected_backlog
    assert (read_saved_backlog(simulator).counted_at > started_at) == is_recounted


def test_a_large_backlog_is_recounted_when_its_count_is_old_or_most_of_it_is_discarded(simulator):
    simulator.seed_sequences(generate_item_ids("p", 500), ERROR_CAUSE, due_in=LONG_DELAY)
    park_uncounted_entry(simulator)
    run_scheduled_replays(simulator, 3)
    simulator.start_discard(*generate_item_ids("p", 471)).finish()
    run_scheduled_replays(simulator)
    assert get_metric_values(simulator, "Backlog")[-4:] == [500, 500, 501, 30]


def test_a_large_backlog_is_recounted_after_a_triggered_run_has_changed_it(simulator):
    simulator.seed_sequences(generate_item_ids("p", 199), due_in=LONG_DELAY)
    simulator.seed_sequences(["untried"], attempt_count=0)
    simulator.start_triggered_run().finish()
    run_scheduled_replays(simulator)
    assert get_metric_values(simulator, "Backlog") == [199]


def test_the_backlog_metrics_are_emitted_even_if_replay_raises(simulator):
    simulator.seed_sequences(["p"])
    simulator.on_invocation_started = lambda caller: inject_store_failure(
        simulator, iter([True, *[False] * 99]).__next__
    )
    assert simulator.start_scheduled_run().finish().outcome == "error"
    assert get_metric_values(simulator, "Backlog") == [1]


def open_sequence_without_entry(simulator):
    """Crash a relay between the two transactions that park the first entry of a key."""
    inject_failure(simulator, KeyError, lambda change: change.new["n"] == 1)
    simulator.start_batch(simulator.put_item("p", 1)).run_to("after store commit").crash()
    (state,) = simulator.store.read_states(simulator.build_sequence_ids("p")).values()
    assert (state.lease.holder, state.dead_letter_count, simulator.store.has_sequences()) == ("parking", 0, False)


def test_the_schedule_deletes_an_opening_marker_once_its_lease_has_expired(simulator):
    run_scheduled_replays(simulator)
    open_sequence_without_entry(simulator)
    for is_stored in (True, False):
        simulator.start_scheduled_run().finish()
        simulator.time += 29
        simulator.start_scheduled_run().finish()
        assert bool(simulator.store.read_states(simulator.build_sequence_ids("p"))) == is_stored
        simulator.time += 31
    run_scheduled_replays(simulator)
    assert simulator.store.blocked_keys.read_fingerprints("Relay") == set()


def test_a_change_behind_an_opening_marker_is_delivered_by_the_run_that_its_relay_triggers(simulator):
    open_sequence_without_entry(simulator)
    simulator.on_replay_triggered = simulator.start_triggered_run
    simulator.start_batch(simulator.put_item("p", 2))
    simulator.run_for(1)
    assert (get_received_values(simulator), simulator.store.has_sequences()) == ([2], False)
