"""The function's real timeout, which bounds how long a detached invocation can write."""

from unittest.mock import Mock

import pytest

from resilient_stream_runtime.dispatch.function_timeout import FunctionTimeout
from resilient_stream_runtime.telemetry import Telemetry

from ..captured_log import CapturedLog
from ..fake_function import FixedJitterClock, raise_on_invoke
from .harness import DispatcherHarness, build_tasks

CONFIGURED_SECONDS = 60


def create_timeout(*responses):
    """Each of `responses` is the result of one request for the timeout, or its exception."""
    function, log = Mock(read_timeout_seconds=Mock(side_effect=responses)), CapturedLog()
    return FunctionTimeout(function, CONFIGURED_SECONDS, Telemetry("Test", FixedJitterClock(), log.write_line)), log


@pytest.mark.parametrize(
    ("response", "expected_seconds", "logged_causes"), [(90, 90, []), (OSError(), CONFIGURED_SECONDS, ["OSError"])]
)
def test_the_timeout_is_requested_once(response, expected_seconds, logged_causes):
    timeout, log = create_timeout(response, 1)
    assert [timeout.get_seconds(), timeout.get_seconds()] == [expected_seconds] * 2
    assert [line["cause"] for line in log.find_lines("reading the function's timeout failed")] == logged_causes


@pytest.mark.parametrize(
    ("responses", "expected_seconds"),
    [((30, 90), 90), ((90, 30), 90), ((30, OSError()), 30), ((OSError(), OSError()), 1800)],
)
def test_the_upper_bound_covers_a_timeout_that_has_changed_or_is_unknown(responses, expected_seconds):
    assert create_timeout(*responses)[0].read_upper_bound() == expected_seconds


@pytest.mark.parametrize(
    ("actual_seconds", "caller_seconds", "expected_seconds"), [(240, 359, 240), (241, 359, 240), (900, 100, 60)]
)
def test_the_wait_leaves_the_caller_two_minutes_and_a_shorter_one_is_logged_once(
    actual_seconds, caller_seconds, expected_seconds
):
    timeout, log = create_timeout(actual_seconds)
    assert [timeout.compute_wait_seconds(caller_seconds) for _ in range(2)] == [expected_seconds] * 2
    message = (
        f"The function can run for {actual_seconds} s, but its caller can wait only {expected_seconds} s, so the "
        "records of a longer invocation are parked. Deploy the consumer with the function's real timeout=, at most 15 "
        "minutes."
    )
    assert log.find_lines(message) == [{"level": "WARNING"}] * (actual_seconds > expected_seconds)


def test_a_detached_invocation_blocks_its_key_for_a_timeout_that_was_raised_meanwhile():
    harness = DispatcherHarness()
    dispatcher = harness.create_dispatcher()
    harness.function.model.timeout = 900
    harness.function.invoke_hook = raise_on_invoke(TimeoutError())
    (result,) = dispatcher.dispatch(build_tasks("a")).results
    assert harness.get_running_until() == {"a": 900 + 20}
    assert result.cause.message.startswith("The function can run for 900 s, but its caller can wait only 60 s")
