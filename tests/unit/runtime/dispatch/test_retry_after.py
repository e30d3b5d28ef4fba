"""`retry_after_seconds` holds its key, and every key if three in a row ask for it."""

import pytest

from resilient_stream_runtime import Delivery, RetryLater
from resilient_stream_runtime.dispatch.task import StopReason
from resilient_stream_runtime.model.errors import parse_retry_after
from resilient_stream_runtime.replay import requests
from tests.support.scenarios import (
    await_statuses,
    clear_failure,
    deliver_batch,
    get_received_values,
    inject_failure,
    park_items,
    record_events,
    run_scheduled_replays,
    send_request,
)
from tests.support.simulator import Simulator

from .harness import DispatcherHarness, get_failures, list_pending_keys


@pytest.mark.parametrize(
    ("value", "expected_seconds"),
    [(2.5, 2.5), ("30", 30), (10**9, 86_400), (None, 0), (-1, 0), ("nan", 0), ("tomorrow", 0), ([1], 0), (True, 0)],
)
def test_only_a_positive_number_is_a_delay(value, expected_seconds):
    assert parse_retry_after(value) == expected_seconds


def test_a_short_delay_is_awaited_in_the_batch_while_other_keys_flow():
    harness = DispatcherHarness()
    harness.function.inject_fault("b", error=RetryLater(retry_after_seconds=3), count=1)
    assert list_pending_keys(harness.dispatch_live("abc")) == []
    assert harness.function.build_timeline() == [(0, "abc"), (0.01, "c"), (3.01, "b")]


@pytest.mark.parametrize("style", ["record", "batch"])
@pytest.mark.parametrize(("seconds", "max_blocking_seconds"), [(3, 2), (11, 3600)])
def test_a_long_delay_ends_the_attempts_of_its_key(style, seconds, max_blocking_seconds):
    harness = DispatcherHarness(style, max_blocking_seconds=max_blocking_seconds)
    harness.function.inject_fault("b", error=RetryLater(retry_after_seconds=seconds))
    batch = harness.dispatch_live("b")
    assert (get_failures(batch), harness.function.list_events()) == ({"b": ("transient", "RetryLater")}, ["b"])
    assert batch.results[0].cause.retry_after_seconds == seconds


def test_a_key_that_must_wait_is_not_probed():
    harness = DispatcherHarness()
    harness.function.inject_fault("a", error=RetryLater(retry_after_seconds=8))
    harness.function.inject_fault("bcd", error=KeyError())
    harness.dispatch_live("abcd")
    start_times = [call.started_at for call in harness.function.calls if "a" in call.item_ids]
    assert len(harness.function.calls) > 10
    assert start_times[1] >= 8


@pytest.mark.parametrize("dispatch", [DispatcherHarness.dispatch_live, DispatcherHarness.dispatch_replay])
def test_after_three_keys_nothing_is_sent_until_the_delay_has_passed(dispatch):
    harness = DispatcherHarness()
    harness.function.inject_fault(error=RetryLater(retry_after_seconds=5), until=5)
    dispatch(harness, "abcdef")
    assert harness.function.list_start_times()[:4] == [0, 0.01, 0.02, 5.03]
    assert set("def") <= set(harness.function.applied_ids)
    assert harness.state.breaker.retry_at == 0


def test_live_records_are_parked_with_no_probe_if_the_delay_outlasts_the_blocking_time():
    harness = DispatcherHarness()
    harness.function.inject_fault(error=RetryLater(retry_after_seconds=900))
    for item_ids in "abcdef", "gh":
        assert harness.dispatch_live(item_ids, age_seconds=60).stop_reason is StopReason.BLOCKED_TOO_LONG
    assert (len(harness.function.calls), harness.clock.elapsed_seconds) == (3, 10)


@pytest.mark.parametrize(
    "errors",
    [
        [RetryLater(retry_after_seconds=901)] * 3,
        [RetryLater(retry_after_seconds=60), KeyError(), RetryLater(retry_after_seconds=60)],
    ],
)
def test_other_keys_flow_unless_three_in_a_row_ask_for_at_most_fifteen_minutes(errors):
    harness = DispatcherHarness()
    for item_id, error in zip("abc", errors, strict=True):
        harness.function.inject_fault(item_id, error=error)
    assert list_pending_keys(harness.dispatch_live("abcde")) == list("abc")


@pytest.mark.parametrize("delivery", Delivery)
def test_a_parked_key_gets_no_automatic_attempt_before_its_time(delivery):
    simulator = Simulator(delivery)
    inject_failure(simulator, RetryLater(retry_after_seconds=600))
    failed_at, attempt_times = simulator.time, record_events(simulator, lambda event: simulator.time)
    deliver_batch(simulator, "p")
    clear_failure(simulator)
    deliver_batch(simulator, "p")
    simulator.deployment.revision += 1
    run_scheduled_replays(simulator, 9)
    assert (len(attempt_times), simulator.read_states()["p"].cause.type) == (1, "RetryLater")
    run_scheduled_replays(simulator, 3)
    assert 600 < attempt_times[1] - failed_at < 670
    assert simulator.read_states() == {}


def test_a_delay_from_a_replay_is_honored_unless_an_operator_replays():
    simulator = Simulator("EVERY_CHANGE")
    park_items(simulator, "p")
    inject_failure(simulator, RetryLater(retry_after_seconds=3600))
    run_scheduled_replays(simulator, 10)
    assert simulator.event_record_counts == [1]
    clear_failure(simulator)
    assert (await_statuses(simulator.start_replay("p")), get_received_values(simulator)) == (["healed"], [1])


def test_replay_honors_the_delay_that_a_relay_has_seen():
    simulator = Simulator("EVERY_CHANGE")
    inject_failure(simulator, RetryLater(retry_after_seconds=300))
    failed_at, attempt_times = simulator.time, record_events(simulator, lambda event: simulator.time)
    assert deliver_batch(simulator, *"abcdef") is None
    clear_failure(simulator)
    run_scheduled_replays(simulator, 7)
    assert (attempt_times[2] - failed_at < 1, 300 < attempt_times[3] - failed_at < 305) == (True, True)
    assert simulator.read_states() == {}


def test_replay_honors_the_delay_that_an_earlier_run_has_seen():
    simulator = Simulator("EVERY_CHANGE")
    park_items(simulator, "abcdef")
    inject_failure(simulator, RetryLater(retry_after_seconds=800))
    attempt_times = record_events(simulator, lambda event: simulator.time)
    run_scheduled_replays(simulator, 1)
    clear_failure(simulator)
    run_scheduled_replays(simulator, 16)
    assert attempt_times[3] - attempt_times[2] >= 800
    assert simulator.read_states() == {}


def test_a_paused_batch_parks_a_key_that_must_wait():
    simulator = Simulator("EVERY_CHANGE")
    inject_failure(simulator, RetryLater(retry_after_seconds=8), lambda change: change.id == "b")
    relay = simulator.start_batch(*(simulator.put_item(item_id, 1) for item_id in "ab")).run_to("after invoke")
    send_request(simulator, requests.Pause(live=True))
    relay.finish()
    assert simulator.read_states()["b"].must_wait(simulator.time)
