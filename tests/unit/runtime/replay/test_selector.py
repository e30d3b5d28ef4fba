"""Which sequences the selector offers to a run, from an index that the test supplies."""

from types import SimpleNamespace

import pytest

from resilient_stream_runtime.model.errors import STILL_RUNNING_CAUSE, CauseKind
from resilient_stream_runtime.replay.scheduler.selector import SequenceSelector
from resilient_stream_runtime.store import Coordination, Lease, Outage, SchedulerState, SequenceState
from resilient_stream_runtime.store.state import OrderedEntries, RetrySchedule
from tests.support.scenarios import ERROR_CAUSE

NOW, WAIT_UNTIL, NOT_DUE = 1000, 1060, 5000
LEASE = Lease("holder", NOT_DUE)


def build_state(name="p", *, attempt_count=0, due_at=0, last_attempt_at=0, cause=ERROR_CAUSE, **fields):
    retry = RetrySchedule(attempt_count, due_at, last_attempt_at)
    return SequenceState(name, name, {}, 0, cause, ordered=OrderedEntries(1), retry=retry, **fields)


def build_coordination(deployed_at=0, handled_recovery_at=0, **outage_fields):
    scheduler = SchedulerState(deployed_at=deployed_at, recovered_at=handled_recovery_at)
    return Coordination(False, Outage(**outage_fields), scheduler)


def create_selector(states, *, is_scheduled=True, **coordination_fields):
    def query_due(until, *, is_retried, latest_first):
        matching = [state for state in states if bool(state.retry.attempt_count) == is_retried]
        return [(state for state in matching if state.retry.next_attempt_at <= until)]

    selector = SequenceSelector(SimpleNamespace(query_due=query_due), is_scheduled, WAIT_UNTIL)
    selector.refresh(build_coordination(**coordination_fields), NOW)
    return selector


def take_all(selector):
    """Return the `retry_before` of each sequence that is offered, by id."""
    taken = {}
    for _ in range(4):
        states, retry_before = selector.take(100)
        taken |= {state.sequence_id: retry_before for state in states}
    return taken


@pytest.mark.parametrize(
    ("state", "waits_for_leases", "expected_taken", "has_upcoming"),
    [
        (build_state(due_at=NOW), False, {"p": 0}, False),
        (build_state(due_at=NOW + 1), False, {}, True),
        (build_state(due_at=WAIT_UNTIL), False, {}, False),
        (build_state(due_at=WAIT_UNTIL), True, {}, False),
        (build_state(lease=LEASE), False, {}, False),
        (build_state(lease=LEASE), True, {}, True),
        (build_state(lease=LEASE, failed_in_outage=True), False, {}, True),
        (build_state(attempt_count=1, lease=LEASE), True, {}, False),
    ],
)
def test_a_run_waits_only_for_an_untried_sequence_that_may_become_due_in_its_window(
    state, waits_for_leases, expected_taken, has_upcoming
):
    selector = create_selector([state])
    selector.waits_for_leases = waits_for_leases
    assert (take_all(selector), selector.has_upcoming) == (expected_taken, has_upcoming)


def test_a_later_sequence_does_not_hide_an_upcoming_one():
    selector = create_selector([build_state("soon", due_at=NOW + 1), build_state("leased", lease=LEASE)])
    assert (take_all(selector), selector.has_upcoming) == ({}, True)


def test_a_triggered_run_neither_takes_nor_waits_for_a_sequence_that_may_hang():
    selector = create_selector([build_state(cause=STILL_RUNNING_CAUSE)], is_scheduled=False)
    assert (take_all(selector), list(selector.hanging), selector.has_upcoming) == ({}, [], False)


@pytest.mark.parametrize("trigger", ["deployed_at", "recovered_at"])
@pytest.mark.parametrize(
    ("fields", "expected_taken", "has_finished"),
    [
        ({"last_attempt_at": 899}, {"p": 900}, True),
        ({"last_attempt_at": 900}, {}, True),
        ({"last_attempt_at": 899, "lease": LEASE}, {}, False),
        ({"last_attempt_at": 899, "cause": STILL_RUNNING_CAUSE}, {}, False),
    ],
)
def test_early_retries_are_finished_once_every_earlier_attempt_has_been_offered(
    trigger, fields, expected_taken, has_finished
):
    selector = create_selector([build_state(attempt_count=1, due_at=NOT_DUE, **fields)], **{trigger: 900})
    assert take_all(selector) == expected_taken
    is_deployment = trigger == "deployed_at"
    assert (selector.has_finished_deployment if is_deployment else selector.has_finished_recovery) is has_finished


def test_a_recovery_that_an_earlier_run_has_handled_causes_no_retry():
    state = build_state(attempt_count=1, due_at=NOT_DUE)
    assert take_all(create_selector([state], recovered_at=900, handled_recovery_at=900)) == {}


def test_a_hanging_sequence_is_queued_with_the_time_of_its_early_retry():
    state = build_state(attempt_count=1, due_at=NOT_DUE, cause=STILL_RUNNING_CAUSE)
    selector = create_selector([state], deployed_at=900)
    assert (take_all(selector), list(selector.hanging)) == ({}, [(state, 900)])


@pytest.mark.parametrize(("probed_until", "expected_taken"), [(NOW + 1, {}), (NOW, {"p": 0})])
def test_a_triggered_run_retries_nothing_while_a_relay_probes_an_outage(probed_until, expected_taken):
    selector = create_selector([build_state(attempt_count=1)], is_scheduled=False, probed_until=probed_until)
    assert take_all(selector) == expected_taken


@pytest.mark.parametrize("is_scheduled", [False, True])
def test_only_a_scheduled_run_probes_and_waits_in_an_outage_of_hangs(is_scheduled):
    selector = create_selector(
        [build_state()], is_scheduled=is_scheduled, probed_until=NOW + 1, cause_kind=CauseKind.TIMEOUT
    )
    assert (take_all(selector), len(selector.hanging), selector.has_upcoming) == ({}, is_scheduled, is_scheduled)


def test_an_unclaimed_sequence_is_offered_once_more():
    selector, offers = create_selector([state := build_state()]), []
    for _ in range(3):
        offers.append(list(take_all(selector)))
        selector.record_unclaimed(state)
        selector.refresh(build_coordination(), NOW)
    assert offers == [["p"], ["p"], []]


def test_early_retries_are_for_attempts_before_the_first_successful_retry():
    selector = create_selector([build_state(attempt_count=1, due_at=NOT_DUE)])
    selector.record_success(build_state("untried"), NOW + 1)
    for now in (NOW + 2, NOW + 3):
        selector.record_success(build_state("retried", attempt_count=1), now)
    selector.refresh(build_coordination(), NOW + 4)
    assert take_all(selector) == {"p": NOW + 2}


@pytest.mark.parametrize(("started_at", "expected_taken"), [(899, {"p": 900}), (900, {})])
def test_the_index_is_read_again_after_a_failure_that_began_before_a_deployment(started_at, expected_taken):
    states = [build_state(attempt_count=1, due_at=NOT_DUE, lease=LEASE)]
    selector = create_selector(states, deployed_at=900)
    assert take_all(selector) == {}
    states[0] = states[0]._replace(lease=None)
    selector.record_failure(started_at)
    assert take_all(selector) == expected_taken
