"""A record that was taken for a bad one is retried if its batch later shows congestion."""

import pytest

from resilient_stream_runtime import PoisonRecord, RetryLater

from .harness import DispatcherHarness, get_failures, list_pending_keys


def dispatch_with_late_congestion(error, failure_count):
    """The key "a" has two changes, and its first fails `failure_count` times. Much later, "z" fails once."""
    harness = DispatcherHarness(batch_size=1)
    harness.function.inject_fault("a", error=error, count=failure_count)
    harness.function.inject_fault("b", seconds=0.2)
    harness.function.inject_fault("z", error=KeyError(), count=1)
    return harness, harness.dispatch_live("aabbbbz")


def test_its_key_is_delivered_in_order_if_the_retry_succeeds():
    harness, batch = dispatch_with_late_congestion(KeyError(), 2)
    assert (list_pending_keys(batch), "".join(harness.function.applied_ids)) == ([], "bbbbzaa")


def test_a_record_that_keeps_failing_still_ends_as_failed():
    harness, batch = dispatch_with_late_congestion(KeyError(), 10**6)
    assert (get_failures(batch), list_pending_keys(batch)) == ({"a": ("error", "KeyError")}, ["a", "a"])
    assert harness.clock.elapsed_seconds < 4


@pytest.mark.parametrize("error", [PoisonRecord(), RetryLater(retry_after_seconds=60)])
def test_an_explicit_signal_is_final(error):
    harness, batch = dispatch_with_late_congestion(error, 1)
    assert (list(get_failures(batch)), harness.function.list_events().count("a")) == (["a"], 1)
