"""The backoff policy, and the real clock's threads."""

import threading
from concurrent.futures import Future

import pytest

from resilient_stream_runtime.clock import Backoff, Clock

from .fake_function import FixedJitterClock

TIMEOUT_SECONDS = 60  # Reached only if a test fails.


@pytest.mark.parametrize(("failing_seconds", "expected_delay"), [(0, 2), (10, 2), (15, 3), (150, 30), (1000, 30)])
def test_the_delay_is_a_fifth_of_the_failure_within_its_limits(failing_seconds, expected_delay):
    assert Backoff(2, 30).compute_delay(failing_seconds) == expected_delay


@pytest.mark.parametrize(
    ("jitter_factor", "timeout_seconds", "expected_times"), [(1, 0, [0]), (1, 8, [0, 2, 4, 6]), (0.5, 3, [0, 1, 2])]
)
def test_attempts_start_at_once_and_end_before_the_timeout(jitter_factor, timeout_seconds, expected_times):
    clock = FixedJitterClock()
    clock.jitter_factor = jitter_factor
    assert [clock.elapsed_seconds for _ in clock.iter_attempts(Backoff(2, 30), timeout_seconds)] == expected_times


def test_jitter_shortens_a_delay_by_up_to_half():
    delays = [Clock().apply_jitter(2) for _ in range(1000)]
    assert 1 <= min(delays) < 1.1 < 1.9 < max(delays) <= 2


def test_the_wait_ends_with_the_first_background_call_and_leaves_the_other_running():
    clock, release = Clock(), threading.Event()
    blocked = clock.run_in_background(lambda: release.wait(TIMEOUT_SECONDS))
    failed = clock.run_in_background(lambda: 1 / 0)

    clock.wait_for_any([blocked, failed], TIMEOUT_SECONDS)

    assert (blocked.done(), type(failed.exception(0))) == (False, ZeroDivisionError)
    release.set()
    assert blocked.result(TIMEOUT_SECONDS) is True


def test_a_background_call_does_not_keep_its_process_alive():
    assert Clock().run_in_background(lambda: threading.current_thread().daemon).result(TIMEOUT_SECONDS)


@pytest.mark.parametrize("futures", [[], [Future()]], ids=["nothing running", "one running"])
def test_the_wait_lasts_until_its_timeout_if_nothing_ends(futures):
    clock = Clock()
    started_at = clock.now()
    clock.wait_for_any(futures, 0.02)
    assert clock.now() - started_at > 0.015
