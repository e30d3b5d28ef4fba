"""The relay parks the records of an invocation that may still be running, and blocks their keys until it has ended."""

import pytest

from resilient_stream_runtime import Delivery, PoisonRecord
from resilient_stream_runtime.ports import FunctionThrottled
from resilient_stream_runtime.store import LeaseResult
from resilient_stream_runtime.store.state import Lease
from tests.support.scenarios import generate_item_ids

from ..fake_function import FUNCTION_TIMEOUT, START_TIME, STYLES, raise_on_invoke
from .harness import RELAY_TIMEOUT, RelayHarness

# For an invocation that starts at 100 seconds: its timeout, a cold start, and the skew of two clocks.
RUNNING_LEASE = Lease("running", START_TIME + 100 + FUNCTION_TIMEOUT + 20 + 10)


def create_warm_harness(style="record", **settings):
    harness = RelayHarness(style, **settings)
    harness.learn_usual_duration()
    return harness


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("delivery", Delivery)
def test_a_hang_is_parked_under_a_lease_until_its_timeout_and_the_batch_is_acknowledged(style, delivery):
    harness = create_warm_harness(style, delivery=delivery, batch_size=1)
    harness.function.inject_hang("b")

    assert harness.deliver("bac") is None

    assert (harness.read_causes(), harness.function.applied_ids) == ({"b": ("timeout", "StillRunning")}, ["a", "c"])
    state = harness.read_states()["b"]
    assert (state.lease, state.due_at) == (RUNNING_LEASE, RUNNING_LEASE.expires_at)
    assert harness.clock.elapsed_seconds == 110.01


@pytest.mark.parametrize("delivery", Delivery)
def test_a_lost_response_parks_its_records_under_the_same_lease_at_once(delivery):
    harness = create_warm_harness(delivery=delivery)
    harness.function.invoke_hook = raise_on_invoke(ConnectionResetError())
    assert (harness.deliver("ab"), harness.clock.elapsed_seconds) == (None, 100)
    assert harness.read_causes() == dict.fromkeys("ab", ("unexplained", "AnswerLost"))
    assert {state.lease for state in harness.read_states().values()} == {RUNNING_LEASE}


@pytest.mark.parametrize("delivery", Delivery)
@pytest.mark.parametrize("is_new_process", [False, True])
def test_a_later_change_is_not_sent_while_the_invocation_may_be_running(delivery, is_new_process):
    harness = create_warm_harness(delivery=delivery)
    harness.function.inject_hang("a", count=1)
    harness.deliver("a")
    if is_new_process:
        harness.replace_process()
    assert harness.deliver("ab") is None
    assert (harness.function.list_events(), harness.read_states()["a"].dead_letter_count) == (["a", "b"], 2)


def test_a_late_success_leaves_the_record_parked():
    harness = create_warm_harness()
    harness.function.inject_fault("a", seconds=15)
    harness.deliver("a")
    harness.advance_to(120)
    harness.deliver("ab")
    assert (harness.function.applied_ids, harness.read_states()["a"].ordered.entry_count) == (["a", "b"], 2)
    assert harness.log.list_metric_values("Applied") == [1, 1]


def test_nothing_is_left_for_lambda_to_redeliver_beside_a_detached_invocation():
    """With a checkpoint at "b", Lambda would send "c" again at once."""
    harness = RelayHarness(fan_out=3)
    harness.function.model.timeout = 240
    harness.learn_usual_duration()
    harness.function.inject_hang("c")
    harness.function.invoke_hook = raise_on_invoke(FunctionThrottled(), lambda call: call.item_ids != ["c"])

    assert harness.deliver("abc") is None

    untried = ("untried", "FunctionNotInvoked")
    assert harness.read_causes() == {"a": untried, "b": untried, "c": ("timeout", "StillRunning")}


def test_with_a_reserved_concurrency_of_one_the_next_batch_waits_in_the_stream_for_the_hang():
    harness = create_warm_harness()
    harness.function.reserved_concurrency = 1
    harness.function.inject_hang("a")
    harness.deliver("a")
    assert harness.deliver("bc") is None
    assert (list(harness.read_states()), sorted(harness.function.applied_ids)) == (["a"], ["b", "c"])
    assert 160 < harness.clock.elapsed_seconds <= 170


def test_after_a_hang_up_to_eight_keys_run_at_once():
    harness = create_warm_harness()
    harness.function.inject_hang("a")
    harness.deliver("a")
    harness.deliver(generate_item_ids("p", 10))
    assert harness.function.list_start_times() == [100, *[110] * 8, *[110.01] * 2]


@pytest.mark.parametrize("fan_out", [1, 3])
def test_a_healthy_batch_has_fan_out_invocations_at_once(fan_out):
    harness = create_warm_harness(fan_out=fan_out, batch_size=2)
    harness.deliver(generate_item_ids("p", 12), age_seconds=3600)
    assert (harness.function.compute_peak_concurrency(), harness.function.list_event_sizes()) == (fan_out, [2] * 6)


def test_a_hang_in_the_inline_drain_is_detached_and_its_key_stays_blocked():
    harness = create_warm_harness()
    harness.park_blocked("a")
    harness.function.inject_hang("a")
    assert harness.deliver("ab") is None
    state = harness.read_states()["a"]
    assert (state.lease, state.cause[:2], state.ordered.entry_count) == (RUNNING_LEASE, ("timeout", "StillRunning"), 2)
    assert harness.function.build_timeline() == [(100, "a"), (110, "b")]


def test_the_inline_drain_starts_no_invocation_after_the_blocking_time():
    harness = create_warm_harness(batch_size=1)
    harness.park_blocked("a" * 20)
    harness.function.inject_fault("a", seconds=2.99)
    assert harness.deliver("ab") is None
    assert (harness.function.build_timeline()[-1], harness.read_states()["a"].ordered.entry_count) == ((112, "b"), 17)


@pytest.mark.parametrize(("error", "failed_in_outage"), [(KeyError, True), (PoisonRecord, False)])
def test_an_outage_explains_a_failure_in_the_inline_drain_unless_it_is_poison(error, failed_in_outage):
    harness = RelayHarness()
    harness.start_outage()
    harness.deliver("w", age_seconds=10)
    harness.park_blocked("a")
    harness.function.clear_faults()
    harness.function.inject_fault(error=error)
    harness.deliver("a")
    assert harness.read_states()["a"].failed_in_outage == failed_in_outage


def test_the_lease_of_an_inline_drain_outlasts_a_function_that_the_relay_cannot_wait_for():
    harness, leases = RelayHarness(), []
    harness.function.model.timeout = 900
    harness.park_blocked("a")
    harness.function.invoke_hook = lambda call: leases.extend(state.lease for state in harness.read_states().values())
    harness.deliver("a")
    # The relay's timeout, the part of the function's timeout that is not awaited, and the skew of two clocks.
    assert leases[0].expires_at == START_TIME + RELAY_TIMEOUT + (900 - 240) + 10


def test_a_probe_of_a_blocked_key_does_not_wait_for_its_retry_time():
    harness = RelayHarness()
    harness.start_outage()
    lease = Lease("replay", harness.clock.now() + 60)
    states = harness.store.claim([state.sequence_id for state in harness.read_states().values()], lease, only_due=False)
    harness.store.release(
        lease, {state.sequence_id: LeaseResult(state.cause, failed_in_outage=True) for state in states}
    )
    harness.function.clear_faults()
    harness.advance_to(101)

    harness.deliver("x")

    assert (harness.function.applied_ids, sorted(harness.read_states())) == (["x", "x"], ["y", "z"])


def test_an_inline_drain_that_runs_out_of_time_in_an_outage_leaves_no_failure_and_no_lease():
    harness = RelayHarness(max_blocking_time=0)
    harness.start_outage()
    harness.deliver("w")
    harness.park_blocked("a")
    harness.deliver("a")
    state = harness.read_states()["a"]
    assert (state.cause.kind, state.failed_in_outage, state.lease) == ("held", False, None)
    assert harness.log.find_lines("draining a sequence failed") == []
