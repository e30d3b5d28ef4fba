"""The relay's behavior while the dead-letter store is slow or unavailable."""

from itertools import pairwise

import pytest
from greenlet import getcurrent

from resilient_stream_runtime import Delivery, PoisonRecord
from tests.support.scenarios import (
    deliver_batch,
    generate_item_ids,
    get_log_lines,
    inject_failure,
    inject_store_failure,
)
from tests.support.simulator import RELAY_TIMEOUT, Simulator


@pytest.mark.parametrize("delivery", Delivery)
def test_a_record_that_cannot_be_stored_stays_in_the_stream(delivery):
    simulator = Simulator(delivery)
    inject_failure(simulator, PoisonRecord, lambda change: change.id == "bad")
    inject_store_failure(simulator, lambda: bool(simulator.event_record_counts))
    assert deliver_batch(simulator, "a", "bad", "b") == 1


@pytest.mark.parametrize("delivery", Delivery)
def test_the_relay_waits_for_the_store_to_recover(delivery):
    simulator = Simulator(delivery)
    outage_ends_at = simulator.time + 200
    inject_failure(simulator, PoisonRecord)
    inject_store_failure(simulator, lambda: simulator.time < outage_ends_at)
    assert (deliver_batch(simulator, "bad"), list(simulator.read_states())) == (None, ["bad"])


def test_store_backoff_grows_up_to_five_seconds_and_ends_at_the_deadline():
    simulator, timestamps = Simulator("LATEST_STATE"), []
    inject_failure(simulator, PoisonRecord)
    inject_store_failure(simulator, lambda: simulator.event_record_counts and not timestamps.append(simulator.time))
    assert deliver_batch(simulator, "a", "b") == "StoreUnavailableError"
    delays = [later - earlier - 0.001 for earlier, later in pairwise(timestamps)]
    full_delays = [min(max((timestamp - timestamps[0]) / 5, 0.1), 5) for timestamp in timestamps[:-1]]
    assert all(0.49 < delay / full_delay < 1.01 for delay, full_delay in zip(delays, full_delays, strict=True))
    assert 290 < timestamps[-1] - timestamps[0] < 300
    assert get_log_lines(simulator, "dead-letter store failed")[0]["cause"] == "InjectedFault"
    (line,) = get_log_lines(simulator, "out of time to park")
    assert (line["level"], line["records"]) == ("ERROR", 2)


def test_with_a_slow_store_the_checkpoint_follows_the_last_stored_record():
    simulator = Simulator("LATEST_STATE")
    inject_failure(simulator, PoisonRecord)
    simulator.should_delay_commit = lambda commit: getcurrent().sleep(RELAY_TIMEOUT / 3.05)
    assert 0 < deliver_batch(simulator, *generate_item_ids("p", 500)) == len(simulator.read_states()) < 500


def test_the_relay_delivers_nothing_and_retries_for_minutes_if_it_cannot_read_the_blocked_keys():
    simulator = Simulator("EVERY_CHANGE")
    started_at = simulator.time
    inject_store_failure(simulator)
    assert (deliver_batch(simulator, "a", "b"), simulator.event_record_counts) == ("StoreUnavailableError", [])
    assert simulator.time - started_at > 240
