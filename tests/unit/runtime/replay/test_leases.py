"""A lease is released on every exit of its holder, and a holder that has lost it stops."""

from itertools import count
from traceback import walk_stack

import pytest

from resilient_stream_runtime import Delivery
from resilient_stream_runtime.model.errors import Cause
from resilient_stream_runtime.model.record import StreamRecord
from resilient_stream_runtime.store import DeadLetter
from tests.support.scenarios import await_statuses, inject_failure, park_items, park_ordered
from tests.support.simulator import FUNCTION_TIMEOUT

from .concurrent_simulator import ConcurrentSimulator

START_FUNCTIONS = {
    "scheduled": lambda simulator: simulator.start_scheduled_run(),
    "replay": lambda simulator: simulator.start_replay("good", "bad"),
    "discard": lambda simulator: simulator.start_discard("good", "bad"),
    "erase": lambda simulator: simulator.start_discard("good", "bad", everything=True),
    "discard while failing": lambda simulator: simulator.start_discard_while_failing("good", "bad", force=True),
}


def create_simulator_in_outage(delivery):
    """In an outage, replay also writes its end. The item "bad" is deleted, so an erasure invokes the handler."""
    simulator = ConcurrentSimulator(delivery)
    park_items(simulator, ["good", "bad"], KeyError)
    inject_failure(simulator, KeyError, lambda change: change.id == "bad")
    simulator.start_batch(simulator.delete_item("bad")).finish()
    simulator.report_outage()
    simulator.time += 5
    return simulator


def fail_request(simulator, request_index):
    """Fail one request to the store or the table. Return a list that then receives the request's call stack."""
    indexes, stacks = count(), []

    def should_inject_fault(fault):
        if fault in ("store error", "table error") and next(indexes) == request_index:
            # As one string, because mutation testing adds a prefix and a suffix to each function name.
            stacks.append(" ".join(frame.f_code.co_name for frame, _ in walk_stack(None)))
            return True
        return False

    simulator.should_inject_fault = should_inject_fault
    return stacks


@pytest.mark.parametrize("delivery", Delivery)
@pytest.mark.parametrize("start_process", START_FUNCTIONS.values(), ids=START_FUNCTIONS)
def test_no_lease_remains_after_a_failure_of_any_request_other_than_the_release(delivery, start_process):
    for request_index in count():
        simulator = create_simulator_in_outage(delivery)
        stacks = fail_request(simulator, request_index)
        start_process(simulator).finish()
        if not stacks:
            break
        if "release" not in stacks[0]:
            states = simulator.store.read_states(simulator.build_sequence_ids("good", "bad"))
            assert [state.lease for state in states.values() if state.lease] == [], stacks[0]
    assert request_index >= 4  # Each claims and releases, with a read and a write.


@pytest.mark.parametrize("delivery", Delivery)
def test_a_throttled_store_delays_replay_and_causes_no_duplicate(delivery):
    simulator = ConcurrentSimulator(delivery)
    park_items(simulator, ["p"])
    replay = simulator.start_replay("p").run_to("after invoke")
    throttled_until = simulator.time + 5
    simulator.should_inject_fault = lambda fault: fault == "throttled transaction" and simulator.time < throttled_until
    assert await_statuses(replay) == ["healed"]
    assert (len(simulator.event_record_counts), simulator.read_states()) == (1, {})


@pytest.mark.parametrize("delivery", Delivery)
def test_after_a_lost_response_the_sequence_stays_leased_until_the_invocation_must_have_ended(delivery):
    simulator = ConcurrentSimulator(delivery)
    park_items(simulator, ["p"])
    simulator.should_inject_fault = lambda fault: fault == "lost invoke response"
    started_at = simulator.time
    assert await_statuses(simulator.start_replay("p")) == ["failing"]
    holder, expires_at = simulator.read_states()["p"].lease
    assert (holder, int(expires_at - started_at)) == ("running", FUNCTION_TIMEOUT + 30)
    assert await_statuses(simulator.start_replay("p")) == await_statuses(simulator.start_discard("p")) == ["busy"]


def test_replay_stops_sending_a_sequence_whose_lease_has_passed_to_a_running_invocation():
    simulator = ConcurrentSimulator("LATEST_STATE")
    park_ordered(simulator, [simulator.put_item("p", 1)])
    replay = simulator.start_replay("p").run_to("before invoke")
    hang = DeadLetter.create_dirty(StreamRecord(simulator.put_item("p", 2)), Cause("timeout", "StillRunning"))
    simulator.store.park([hang._replace(running_until=simulator.time + 30)])
    simulator.run_for(1)
    assert (len(simulator.event_record_counts), replay.outcome) == (1, "returned")
    assert simulator.read_states()["p"].lease.holder == "running"


def test_a_failure_counts_as_unverified_if_the_outage_cannot_be_read(simulator):
    park_ordered(simulator, [simulator.put_item("p", 1)])
    inject_failure(simulator, KeyError)
    replay = simulator.start_replay("p").run_to("after invoke")
    stacks = fail_request(simulator, 0)
    assert (await_statuses(replay), "read_outage" in stacks[0]) == (["failing"], True)
    assert await_statuses(simulator.start_discard("p")) == ["unverified"]
