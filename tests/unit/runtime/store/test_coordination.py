"""The outage that relays report, and the state of the replay scheduler."""

from resilient_stream_runtime.model.errors import Cause
from resilient_stream_runtime.store import Outage, SchedulerState
from tests.support.scenarios import ERROR_CAUSE


def test_an_outage_accumulates_its_parked_count_until_a_recovery_ends_it(store):
    coordination = store.coordination
    assert coordination.read() == (False, Outage(), SchedulerState())
    first_report = coordination.extend_outage(Outage(started_at=100), ERROR_CAUSE, 3, probed_until=160)
    coordination.extend_outage(first_report, Cause("timeout", "StillRunning"), 4, probed_until=170)
    assert coordination.read_outage() == Outage(100, "StillRunning", "timeout", 7, 170)

    coordination.record_recovery(180)
    assert (coordination.read_outage(), bool(coordination.read_outage())) == (Outage(recovered_at=180), False)


def test_one_read_returns_the_pause_flag_the_outage_and_the_scheduler(store):
    scheduler = SchedulerState("holder", 1, "deployment", 2, 3)
    store.backlog.set_paused(True)
    store.coordination.record_recovery(4)
    store.coordination.save_scheduler(scheduler)
    assert store.coordination.read() == (True, Outage(recovered_at=4), scheduler)


def test_the_parking_limit_is_100_000_records():
    assert [Outage(1, parked_count=count).is_at_parking_limit for count in (99_999, 100_000)] == [False, True]
