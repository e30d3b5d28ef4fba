"""What the relay parks, and what it leaves in the stream, while every record fails."""

import pytest

from resilient_stream_runtime import Delivery, PoisonRecord
from resilient_stream_runtime.model.errors import NOT_RECEIVED, Cause
from resilient_stream_runtime.ports import AccountConcurrencyExceeded, FunctionThrottled
from resilient_stream_runtime.relay.processor import ConcurrencyLimitError
from resilient_stream_runtime.store import coordination
from tests.support.scenarios import generate_item_ids

from ..fake_function import STYLES, raise_on_invoke
from .harness import RelayHarness

NOT_TRIED_MESSAGE = "not tried, because other records were failing"


@pytest.mark.parametrize("style", STYLES)
def test_an_outage_shorter_than_the_blocking_time_parks_nothing(style):
    harness = RelayHarness(style)
    harness.function.inject_fault(error=KeyError, until=9)
    assert harness.deliver(item_ids := generate_item_ids("p", 50)) is None
    assert (set(harness.function.applied_ids), harness.read_states()) == (set(item_ids), {})
    assert (harness.trigger_times, harness.read_outage().recovered_at) == ([], 0)


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("delivery", Delivery)
def test_in_a_longer_outage_the_batch_is_parked_after_the_blocking_time_and_few_invocations(style, delivery):
    harness = RelayHarness(style, delivery=delivery)
    harness.function.inject_fault(error=KeyError)
    assert harness.deliver(generate_item_ids("p", 100)) is None

    states = harness.read_states()
    assert (len(states), {state.failed_in_outage for state in states.values()}) == (100, {True})
    assert 10 < harness.clock.elapsed_seconds < 10.1
    assert len(harness.function.calls) < 35
    assert harness.log.list_metric_values("Parked") == [100]


def test_only_a_probed_record_has_its_own_cause_and_a_log_line():
    harness = RelayHarness()
    harness.start_outage()
    line_count = len(harness.log.find_lines("record failed"))

    assert harness.deliver("abca", age_seconds=10) is None

    states = harness.read_states()
    assert states["a"].cause == states["b"].cause == Cause("untried", "KeyError", NOT_TRIED_MESSAGE, NOT_RECEIVED)
    assert (states["c"].cause[:2], states["a"].ordered.entry_count) == (("error", "KeyError"), 2)
    assert (harness.function.list_events(), harness.clock.elapsed_seconds) == (["c"], 100.01)
    assert len(harness.log.find_lines("record failed")) == line_count + 1


def test_the_blocking_time_runs_from_the_oldest_record_of_the_batch():
    harness = RelayHarness()
    harness.start_outage()
    harness.process([*harness.build_records("a", age_seconds=7), *harness.build_records("b")])
    assert harness.function.list_start_times() == [100, 103]


def test_a_record_with_a_timestamp_in_the_future_waits_no_longer_than_the_blocking_time():
    harness = RelayHarness()
    harness.start_outage()
    harness.deliver("a", age_seconds=-100)
    assert harness.function.list_start_times()[-1] == 110


@pytest.mark.parametrize(("error", "failed_in_outage"), [(KeyError, True), (PoisonRecord, False)])
def test_an_outage_explains_a_failed_probe_unless_it_is_poison(error, failed_in_outage):
    harness = RelayHarness()
    harness.start_outage()
    harness.function.clear_faults()
    harness.function.inject_fault(error=error)
    harness.deliver("a", age_seconds=10)
    assert harness.read_states()["a"].failed_in_outage == failed_in_outage


def test_if_every_key_is_blocked_a_dead_letter_is_the_probe_every_ten_seconds_round_robin():
    harness = RelayHarness()
    harness.start_outage()
    for started_at in (100, 110, 111, 122):
        harness.advance_to(started_at)
        assert harness.deliver("xyz") is None
    assert (harness.function.list_start_times(), sorted(harness.function.list_events())) == (
        [100, 111, 122],
        list("xyz"),
    )


def test_a_dead_letter_that_succeeds_as_a_probe_unblocks_its_key_and_ends_the_outage():
    harness = RelayHarness()
    harness.start_outage()
    harness.function.clear_faults()
    assert harness.deliver("x") is None
    assert (harness.function.applied_ids, harness.read_states().keys()) == (["x", "x"], {"y", "z"})
    assert (bool(harness.read_outage()), harness.trigger_times) == (False, [100.02])


def test_a_dead_letter_that_no_outage_explains_is_no_probe():
    harness = RelayHarness()
    harness.function.inject_fault("a", error=PoisonRecord)
    harness.deliver("a")
    harness.start_outage()
    assert (harness.deliver("a"), harness.function.calls) == (None, [])


def test_a_bad_record_beside_healthy_ones_is_no_outage():
    harness = RelayHarness()
    harness.function.inject_fault("b", error=KeyError)
    harness.deliver("abc")
    assert (harness.read_states()["b"].failed_in_outage, bool(harness.read_outage())) == (False, False)


@pytest.mark.parametrize("style", STYLES)
def test_a_long_blocking_time_keeps_an_outage_in_the_stream(style):
    harness = RelayHarness(style, max_blocking_time=3600)
    harness.function.inject_fault(error=KeyError, until=300)
    records = harness.build_records("abcdefgh")

    # One record is parked, because an unchanged checkpoint would consume one of Lambda's retries.
    assert harness.process(records) == 1
    assert 240 <= harness.clock.elapsed_seconds < 250
    assert harness.process(records[1:]) is None
    assert (list(harness.read_states()), sorted(harness.function.applied_ids)) == (["a"], list("bcdefgh"))


def test_an_outage_is_parked_in_spite_of_a_long_blocking_time_once_its_records_are_overdue():
    harness = RelayHarness(max_blocking_time=3600, max_record_age=1000)
    harness.function.inject_fault(error=KeyError)
    assert harness.deliver("abcdefgh", age_seconds=480) is None
    assert (len(harness.read_states()), harness.clock.elapsed_seconds) == (8, 20)


def test_at_the_parking_limit_records_wait_in_the_stream_until_a_probe_succeeds(monkeypatch):
    monkeypatch.setattr(coordination, "_MAX_PARKED_PER_OUTAGE", 7)
    harness = RelayHarness()
    harness.start_outage()
    assert [harness.deliver(item_ids, age_seconds=10) for item_ids in ("abc", "d")] == [None, None]
    assert harness.clock.elapsed_seconds == 100.02

    assert harness.deliver("efg", age_seconds=10) == 1
    assert harness.read_outage().parked_count == 8
    assert 340 <= harness.clock.elapsed_seconds < 351

    harness.function.clear_faults()
    assert (harness.deliver("fg"), sorted(harness.function.applied_ids)) == (None, ["f", "g"])
    harness.function.inject_fault(error=KeyError)
    assert (harness.deliver("hij"), harness.read_outage().parked_count) == (None, 3)


def test_at_the_parking_limit_overdue_records_are_parked(monkeypatch):
    monkeypatch.setattr(coordination, "_MAX_PARKED_PER_OUTAGE", 3)
    harness = RelayHarness(max_record_age=1000)
    harness.start_outage()
    assert harness.deliver("abc", age_seconds=450) is None
    assert (harness.read_outage().parked_count, harness.clock.elapsed_seconds) == (6, 150)


def test_a_new_process_learns_of_the_parking_limit_from_its_first_batch(monkeypatch):
    monkeypatch.setattr(coordination, "_MAX_PARKED_PER_OUTAGE", 4)
    harness = RelayHarness()
    harness.start_outage()
    harness.replace_process()
    assert [harness.deliver("abc"), harness.deliver("def")] == [None, 1]


@pytest.mark.parametrize(
    ("fault", "cause_type"), [("throttled", "FunctionNotInvoked"), ("fails_to_import", "Runtime.ImportModuleError")]
)
def test_a_batch_waits_in_the_stream_while_the_function_cannot_run(fault, cause_type):
    harness = RelayHarness()
    setattr(harness.function.model, fault, True)
    assert harness.deliver("abc", age_seconds=3600) == 1
    assert harness.read_causes() == {"a": ("untried", cause_type)}
    assert 240 <= harness.clock.elapsed_seconds < 251


def test_changes_to_blocked_keys_move_the_checkpoint_while_the_function_cannot_run():
    harness = RelayHarness()
    harness.function.inject_fault("a", error=PoisonRecord)
    harness.deliver("a")
    harness.function.invoke_hook = raise_on_invoke(FunctionThrottled())
    assert (harness.deliver("aabc"), list(harness.read_states())) == (2, ["a"])
    assert harness.log.list_metric_values("Held") == [2]


def test_at_the_account_concurrency_limit_the_relay_fails_so_that_lambda_splits_the_batch():
    harness = RelayHarness()
    harness.function.invoke_hook = raise_on_invoke(AccountConcurrencyExceeded())
    with pytest.raises(ConcurrencyLimitError, match="Raise its limit"):
        harness.deliver("ab")
    assert (harness.read_states(), round(harness.clock.elapsed_seconds)) == ({}, 3)

    assert (harness.deliver("a"), harness.read_causes()) == (None, {"a": ("untried", "FunctionNotInvoked")})
