"""What the relay tells replay and operators: an outage, its end, and dead letters that are due."""

from unittest.mock import Mock

import pytest

from resilient_stream_runtime import PoisonRecord
from resilient_stream_runtime.store import Outage
from resilient_stream_runtime.store.coordination import CoordinationRepository

from ..fake_function import START_TIME
from .harness import RelayHarness


def create_harness_with_bad_items(error, item_ids="abc"):
    harness = RelayHarness()
    harness.learn_usual_duration()
    harness.function.inject_fault(item_ids, error=error)
    return harness


def test_an_outage_is_recorded_and_its_age_is_emitted_with_each_batch():
    harness = create_harness_with_bad_items(KeyError, None)
    harness.deliver("abc")
    # A relay that waits reports again within twice the duration of this batch, and a minute.
    assert harness.read_outage() == Outage(100, "KeyError", "error", 3, probed_until=190.03)

    harness.advance_to(200)
    harness.deliver("de", age_seconds=10)
    assert harness.read_outage() == Outage(100, "KeyError", "error", 5, probed_until=260.03)
    assert harness.log.list_metric_values("OutageAge") == [10, 100]


def test_the_records_that_failed_before_the_breaker_opened_become_part_of_the_outage():
    harness = create_harness_with_bad_items(KeyError, "xabc")
    harness.function.inject_fault("p", error=PoisonRecord)
    for item_ids in ("x", "H", "a", "p", "b"):
        harness.deliver(item_ids)
    assert not harness.read_outage()
    assert not any(state.failed_in_outage for state in harness.read_states().values())

    harness.deliver("c")

    assert {item_id for item_id, state in harness.read_states().items() if state.failed_in_outage} == set("abc")
    assert harness.read_outage().started_at == 100.08


def test_relays_add_to_one_outage():
    harness = RelayHarness()
    harness.start_outage()
    started_at = harness.read_outage().started_at
    harness.replace_process()
    harness.deliver("abcd")
    assert (harness.read_outage().started_at, harness.read_outage().parked_count) == (started_at, 7)


@pytest.mark.parametrize("is_new_process", [False, True])
def test_a_success_ends_the_outage_and_starts_replay_once(is_new_process):
    harness = RelayHarness()
    harness.start_outage()
    harness.function.clear_faults()
    if is_new_process:
        harness.replace_process()
    for started_at in (100, 110):
        harness.advance_to(started_at)
        harness.deliver("a")
    assert (harness.read_outage(), harness.trigger_times) == (Outage(recovered_at=100.01), [100.01])


def test_a_batch_with_no_invocation_does_not_end_the_outage():
    harness = RelayHarness()
    harness.start_outage()
    harness.deliver("w", age_seconds=10)
    harness.function.clear_faults()
    harness.deliver("x")
    assert (harness.read_outage().parked_count, harness.function.list_events()) == (5, ["w"])


@pytest.mark.parametrize(("error", "recovered_at"), [(KeyError, 110.01), (PoisonRecord, 0)])
def test_a_success_after_failures_that_may_have_been_an_outage_is_a_recovery(error, recovered_at):
    harness = create_harness_with_bad_items(error)
    harness.deliver("a")
    harness.advance_to(110)
    harness.deliver("H")
    assert harness.read_outage().recovered_at == recovered_at
    assert harness.trigger_times[1:] == ([recovered_at] if recovered_at else [])


@pytest.mark.parametrize(("item_ids", "is_ended"), [("H", False), ("aH", True)])
def test_a_healthy_relay_reads_the_outage_of_another_only_when_it_parks(item_ids, is_ended):
    harness = create_harness_with_bad_items(PoisonRecord)
    harness.record_outage(started_at=50)
    harness.deliver(item_ids)
    assert harness.read_outage().recovered_at == (100.01 if is_ended else 0)


def test_an_outage_that_this_relay_has_had_a_success_after_is_replaced():
    harness = create_harness_with_bad_items(KeyError)
    harness.record_outage(started_at=50)
    harness.deliver("H")
    harness.deliver("abc")
    assert (harness.read_outage().started_at, harness.read_outage().parked_count) == (100.01, 3)


def test_a_success_in_replay_closes_the_relays_breaker():
    harness = RelayHarness()
    harness.start_outage()
    harness.deliver("w", age_seconds=10)
    harness.advance_to(105)
    harness.store.coordination.record_recovery(START_TIME + 104)
    harness.function.clear_faults()

    harness.deliver("x")
    assert harness.read_outage() == Outage(recovered_at=104)
    harness.deliver("abc")
    assert harness.function.list_events() == ["w", "abc"]


def test_a_failure_after_a_success_in_replay_starts_a_new_outage():
    harness = RelayHarness()
    harness.start_outage()
    harness.store.coordination.record_recovery(START_TIME + 90)
    harness.deliver("ab", age_seconds=10)
    assert harness.read_outage() == Outage(90, "KeyError", "error", 2, probed_until=160.03, recovered_at=90)


def test_healthy_batches_start_no_replay_and_write_nothing():
    harness = RelayHarness()
    harness.backend.commit = Mock(wraps=harness.backend.commit)
    for item_ids in ("abc", "def"):
        harness.deliver(item_ids)
    assert (harness.trigger_times, harness.backend.commit.call_count) == ([], 0)


def test_parking_starts_replay_at_most_once_a_second():
    harness = create_harness_with_bad_items(PoisonRecord)
    for started_at, item_id in ((100, "a"), (100.9, "b"), (101.1, "c")):
        harness.advance_to(started_at)
        harness.deliver(item_id)
    assert harness.trigger_times == [100.01, 101.11]


@pytest.mark.parametrize(("written_at", "is_triggered"), [(102.9, False), (103.1, True)])
def test_a_change_to_a_blocked_key_starts_replay_only_if_the_key_will_be_due_by_then(written_at, is_triggered):
    harness = create_harness_with_bad_items(PoisonRecord)
    harness.deliver("a")
    assert harness.read_states()["a"].due_at == pytest.approx(START_TIME + 105.01, abs=0.01)
    harness.advance_to(written_at)
    harness.deliver("a")
    assert harness.trigger_times == [100.01, *[written_at] * is_triggered]


def test_a_failed_trigger_is_logged_fails_no_batch_and_is_not_repeated_for_a_minute():
    harness = create_harness_with_bad_items(PoisonRecord)
    harness.trigger_error = ConnectionError("no route to SQS")
    for started_at, item_id in ((100, "a"), (159.9, "b"), (160.1, "c")):
        harness.advance_to(started_at)
        assert harness.deliver(item_id) is None
    assert harness.trigger_times == [100.01, 160.11]
    expected_line = {"level": "ERROR", "cause": "ConnectionError", "detail": "no route to SQS"}
    assert harness.log.find_lines("starting replay failed") == [expected_line] * 2


@pytest.mark.parametrize("method_name", ["read_outage", "extend_outage"])
def test_a_batch_is_parked_and_replay_is_started_if_the_outage_cannot_be_recorded(monkeypatch, method_name):
    harness = create_harness_with_bad_items(KeyError)
    monkeypatch.setattr(CoordinationRepository, method_name, Mock(side_effect=PermissionError))
    assert harness.deliver("abc") is None
    assert (len(harness.read_states()), harness.trigger_times) == (3, [110.01])
    assert [line["cause"] for line in harness.log.find_lines("recording an outage failed")] == ["PermissionError"]


def test_a_recovery_that_cannot_be_recorded_fails_no_batch_and_is_recorded_with_the_next_success(monkeypatch):
    harness = RelayHarness()
    harness.start_outage()
    harness.function.clear_faults()
    with monkeypatch.context() as patch:
        patch.setattr(CoordinationRepository, "record_recovery", Mock(side_effect=PermissionError))
        assert (harness.deliver("a"), bool(harness.read_outage()), harness.trigger_times) == (None, True, [])
    harness.advance_to(110)
    harness.deliver("b")
    assert (harness.read_outage(), harness.trigger_times) == (Outage(recovered_at=110.01), [110.01])
