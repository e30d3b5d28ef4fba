"""How `audit` classifies the metrics that the poller model emits for a plain mapping."""

from datetime import UTC, datetime

import pytest

from resilient_stream_tools.operations.auditing.lag import classify_progress
from resilient_stream_tools.operations.metric_series import FUNCTION_METRICS
from tests.support.poller_harness import PollerHarness, raise_on_bad_record


def get_progress(harness):
    metrics = {name: {} for name in FUNCTION_METRICS}
    for name, series in metrics.items():
        for timestamp, value in harness.metrics.series(name):
            minute = timestamp // 60 * 60
            series[minute] = max(series.get(minute, 0), value)
    mapping = {"State": "Enabled", "LastModified": datetime.fromtimestamp(0, UTC)}
    return classify_progress(mapping, metrics, harness.clock.now())


def write_each_second(harness, seconds):
    for second in range(seconds):
        harness.driver.at(
            harness.started_at + second, lambda second=second: harness.table.put({"id": "a", "n": second})
        )


@pytest.mark.parametrize("seconds", [600, 615, 655, 3600])
def test_a_failing_record_is_classified_as_blocked(seconds):
    harness = PollerHarness(raise_on_bad_record).put_items("aBc")
    harness.run(seconds)
    progress = get_progress(harness)
    assert (progress.flow, progress.is_failing) == ("blocked", True)
    assert progress.lag_seconds == pytest.approx(seconds, abs=120)


def test_a_throttled_function_is_classified_as_blocked():
    harness = PollerHarness().put_items("abc")
    harness.function.throttled = True
    harness.run(600)
    assert (get_progress(harness).flow, get_progress(harness).is_throttled) == ("blocked", True)


@pytest.mark.parametrize(
    ("seconds_per_record", "seconds_of_writes", "expected_flow"),
    [(0.5, 900, "flowing"), (2, 900, "falling behind"), (0.5, 200, "idle")],
)
def test_the_flow_depends_on_throughput_and_write_rate(seconds_per_record, seconds_of_writes, expected_flow):
    harness = PollerHarness(
        lambda event, _: harness.clock.sleep(seconds_per_record * len(event["Records"])), batch_size=5
    )
    write_each_second(harness, seconds_of_writes)
    harness.run(900)
    assert get_progress(harness).flow == expected_flow


def test_a_mapping_is_classified_as_catching_up_after_an_outage():
    harness = PollerHarness(lambda event, _: harness.clock.sleep(0.5 * len(event["Records"])), batch_size=5)
    write_each_second(harness, 1200)
    harness.function.throttled = True
    harness.run(900)
    harness.function.throttled = False
    harness.run(300)
    assert get_progress(harness).flow == "catching up"
