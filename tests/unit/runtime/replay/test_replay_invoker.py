"""The limits under which one invocation of replay calls the handler function."""

import math
from types import SimpleNamespace

import pytest

from resilient_stream_runtime.replay.invoker import MAX_BATCH_SIZE, ReplayInvoker
from resilient_stream_runtime.telemetry import Telemetry
from tests.support.simulator import FUNCTION_TIMEOUT, REPLAY_TIMEOUT, Simulator

from ..captured_log import CapturedLog
from ..fake_function import START_TIME, FakeFunction, FixedJitterClock


@pytest.fixture
def clock():
    return FixedJitterClock()


def create_invoker(clock, *, rate=None, function_timeout=FUNCTION_TIMEOUT):
    simulator = Simulator("EVERY_CHANGE")
    return ReplayInvoker(
        simulator.settings,
        FakeFunction(clock, "record", function_timeout),
        SimpleNamespace(get_batch_count=lambda: 1),
        simulator.store,
        clock,
        Telemetry("Test", clock, CapturedLog().write_line),
        REPLAY_TIMEOUT,
        rate,
    )


@pytest.mark.parametrize(("rate", "expected_sizes"), [(0.5, (1, 1)), (7.9, (7, 7)), (500, (MAX_BATCH_SIZE, 500))])
def test_a_batch_and_a_round_have_at_most_one_second_of_records(clock, rate, expected_sizes):
    invoker = create_invoker(clock, rate=rate)
    assert (invoker.batch_size, invoker.round_size) == expected_sizes


def test_throttle_waits_for_the_earlier_records_but_not_past_the_deadline(clock):
    invoker, times = create_invoker(clock, rate=10), []
    for record_count in (5, 20, 10_000, 1):
        invoker.throttle(record_count)
        times.append(clock.elapsed_seconds)
    assert times == [0, 0.5, 2.5, invoker.deadline - START_TIME]


@pytest.mark.parametrize(("function_timeout", "extra_seconds"), [(FUNCTION_TIMEOUT, 0), (900, 720)])
def test_a_lease_outlasts_an_invocation_that_replay_cannot_wait_for(clock, function_timeout, extra_seconds):
    lease = create_invoker(clock, function_timeout=function_timeout).create_lease()
    assert lease.expires_at == START_TIME + REPLAY_TIMEOUT + extra_seconds + 10


def test_a_duration_limit_never_extends_the_deadline(clock):
    invoker = create_invoker(clock)
    for start_until in (START_TIME + 5, math.inf):
        invoker.limit_duration(start_until=start_until)
    assert invoker.deadline == START_TIME + 5


def test_hangs_stay_expected_once_any_batch_has_expected_them(clock):
    invoker, observed = create_invoker(clock), []
    for expects_hangs in (False, True, False):
        invoker.isolate_records(expects_hangs=expects_hangs)
        observed.append(invoker.state.hangs.expects_hangs)
    assert (observed, invoker.state.hangs.is_isolating(clock.now())) == ([False, True, True], True)
