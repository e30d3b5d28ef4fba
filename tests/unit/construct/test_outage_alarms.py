"""An outage pages although its records are parked, and bad records and replay's own messages do not."""

import math
from functools import cache

import pytest
from aws_cdk import Duration

from resilient_stream_runtime import record_handler
from resilient_stream_runtime.store import coordination
from resilient_stream_tools.testing import ModelConsumer, VirtualClock, alarm_states, default_template
from tests.support.handler_styles import create_raising_handler, create_reporting_handler

MINUTE, HOUR = 60, 3600
WARNING_ALARMS = {"IteratorAgeWarning", "FailedRecords", "FunctionErrors", "RelayFailing", "Backlog"}
OUTAGE_START_SECONDS = 2 * MINUTE

# Each is a handler factory and the duration of a failure, in seconds.
FAILURE_KINDS = {
    "throw": (create_raising_handler, 0),
    "batchItemFailures": (create_reporting_handler, 0),
    "decorated": (record_handler, 0),
    "hang": (create_raising_handler, HOUR),
}


@cache
def synthesize_template(timeout_minutes=1, max_blocking_seconds=10):
    return default_template(
        timeout=Duration.minutes(timeout_minutes), max_blocking_time=Duration.seconds(max_blocking_seconds)
    )


def create_consumer(get_failure_seconds, create_handler=create_raising_handler, template=None):
    """`get_failure_seconds(written_at, now)` returns how long a change takes to fail, or None if it succeeds."""
    clock = VirtualClock()
    started_at = clock.now()

    def apply_change(change):
        seconds = get_failure_seconds(int(change.new["written_at"]), clock.now() - started_at)
        if seconds is not None:
            clock.sleep(seconds)
            raise ConnectionError

    return ModelConsumer(create_handler(apply_change), template or synthesize_template(), clock=clock)


def build_outage(duration_seconds=math.inf, failure_seconds=0):
    return lambda written_at, now: failure_seconds if 0 <= now - OUTAGE_START_SECONDS < duration_seconds else None


def run_with_writes(consumer, minutes, interval_seconds):
    for written_at in range(0, minutes * MINUTE, interval_seconds):
        consumer.table.put({"id": str(written_at), "written_at": written_at})
        consumer.run(interval_seconds)


def get_paging_alarms(consumer):
    return {name: seconds for name, seconds in consumer.fired_alarms().items() if name not in WARNING_ALARMS}


def list_outage_alarm_states(consumer, template, minutes):
    [logical_id] = (name for name in template["Resources"] if "AlarmsOutage" in name)
    end = consumer.clock.now()
    transitions = alarm_states(template, consumer.metrics, start=end - minutes * MINUTE, end=end, only=[logical_id])
    return [state for _, state in transitions[logical_id][1:]]


@pytest.mark.parametrize("interval_seconds", [5, MINUTE])
@pytest.mark.parametrize(("create_handler", "failure_seconds"), FAILURE_KINDS.values(), ids=FAILURE_KINDS)
def test_an_outage_pages_after_10_to_13_minutes(create_handler, failure_seconds, interval_seconds):
    consumer = create_consumer(build_outage(failure_seconds=failure_seconds), create_handler)
    run_with_writes(consumer, 16, interval_seconds)

    alarms = get_paging_alarms(consumer)
    assert alarms.keys() == {"Outage"}
    assert 10 * MINUTE <= alarms["Outage"] - OUTAGE_START_SECONDS <= 13 * MINUTE


@pytest.mark.parametrize(
    ("max_blocking_seconds", "parking_limit", "has_lag"),
    [(10, 100_000, False), (10, 5, True), (HOUR, 100_000, True)],
    ids=["parked", "past the parking limit", "within max_blocking_time"],
)
def test_the_outage_alarm_fires_once_and_clears(monkeypatch, max_blocking_seconds, parking_limit, has_lag):
    monkeypatch.setattr(coordination, "_MAX_PARKED_PER_OUTAGE", parking_limit)
    template = synthesize_template(max_blocking_seconds=max_blocking_seconds)
    consumer = create_consumer(build_outage(30 * MINUTE), template=template)
    run_with_writes(consumer, 48, interval_seconds=30)

    assert (consumer.iterator_age > 10 * MINUTE) is has_lag
    assert list_outage_alarm_states(consumer, template, 48) == ["OK", "ALARM", "OK"]
    assert not consumer.parked


def test_a_function_that_cannot_load_pages_through_its_lag():
    consumer = create_consumer(build_outage(0), template=default_template(iterator_age_critical=Duration.minutes(4)))
    consumer.function.fails_to_import = True
    run_with_writes(consumer, 20, interval_seconds=MINUTE)

    assert "IteratorAgeCritical" in get_paging_alarms(consumer)


@pytest.mark.parametrize("interval_seconds", [5, MINUTE])
def test_an_outage_of_a_minute_does_not_page(interval_seconds):
    consumer = create_consumer(build_outage(MINUTE))
    run_with_writes(consumer, 20, interval_seconds)

    assert consumer.metrics.total("Parked") > 0
    assert get_paging_alarms(consumer) == {}


def test_recurring_runs_of_bad_records_do_not_page():
    consumer = create_consumer(lambda written_at, now: 0 if written_at % (3 * MINUTE) >= MINUTE else None)
    run_with_writes(consumer, 20, interval_seconds=30)

    assert consumer.metrics.maximum("OutageAge") > 0
    assert get_paging_alarms(consumer) == {}
    assert consumer.fired_alarms().keys() == {"FailedRecords", "FunctionErrors", "Backlog"}


def test_a_slow_replay_after_a_short_outage_does_not_page():
    """Every key is blocked until replay catches up, so the relay itself sees no success."""

    def get_failure_seconds(written_at, now):
        if MINUTE < now < 5 * MINUTE:
            return 0
        consumer.clock.sleep(4)
        return None

    consumer = create_consumer(get_failure_seconds, template=synthesize_template(timeout_minutes=15))
    for written_at in range(14 * MINUTE):
        consumer.table.put({"id": str(written_at % 3), "written_at": written_at})
        consumer.run(1)

    assert consumer.metrics.total("Held") > 11 * MINUTE
    assert get_paging_alarms(consumer) == {}


@pytest.mark.parametrize("hangs_live", [True, False], ids=["always", "only in replay"])
def test_recurring_hangs_with_a_15_minute_timeout_fire_neither_queue_age_nor_replay_failing(hangs_live):
    def get_failure_seconds(written_at, now):
        if written_at % (3 * MINUTE) != MINUTE:
            return None
        return HOUR if hangs_live or now > written_at + 3 else 0

    consumer = create_consumer(get_failure_seconds, template=synthesize_template(timeout_minutes=15))
    run_with_writes(consumer, 40, interval_seconds=30)

    assert consumer.fired_alarms().keys() == {"FailedRecords", "FunctionErrors", "Backlog"}
    assert consumer.metrics.maximum("ApproximateAgeOfOldestMessage") < 5 * MINUTE
