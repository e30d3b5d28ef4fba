"""The documented behavior of Lambda's poller, and the `Assumptions` for its undocumented behavior."""

import json
import random
from dataclasses import replace

import pytest

from resilient_stream_tools.testing import Assumptions, Costs, DestinationUnavailable, Outcome, Poller
from tests.support.poller_harness import (
    BUCKET_ARN,
    QUEUE_ARN,
    PollerHarness,
    get_item_id,
    is_bad,
    raise_on_bad_record,
    report_bad_records,
)
from tests.support.workloads import DAY

BISECTING_SETTINGS = {"bisect": True, "retry_attempts": 2, "destination": BUCKET_ARN}


def get_payload_ids(document):
    return "".join(map(get_item_id, json.loads(document["payload"])["Records"]))


def test_by_default_a_bad_record_blocks_only_its_shard_until_it_is_trimmed():
    harness = PollerHarness(raise_on_bad_record, shards=2).put_items("abCde", shard=0).put_items("fgh", shard=1)
    harness.run(3600)
    assert (harness.get_item_ids("pending"), harness.get_item_ids("acknowledged")) == ("abCde", "fgh")
    assert harness.metrics.maximum("IteratorAge") == pytest.approx(3600_000, abs=61_000)

    harness.put_items("i", shard=0).run()
    assert (harness.get_item_ids("trimmed"), harness.get_item_ids("acknowledged")) == ("abCde", "fghi")
    assert harness.clock.now() - harness.started_at == pytest.approx(DAY, abs=61)
    assert harness.metrics.total("DroppedEventCount") == 0


def test_bisecting_isolates_the_bad_record_without_using_retries():
    harness = PollerHarness(raise_on_bad_record, **BISECTING_SETTINGS).put_items("abCde")
    harness.run()
    assert harness.batches == ["abCde", "ab", "Cde", "C", "C", "C", "de"]
    assert [get_payload_ids(document) for document in harness.failure_documents] == ["C"]
    assert [len(record.deliveries) for record in harness.poller.history] == [2, 2, 5, 3, 3]


def test_without_bisecting_the_remaining_records_of_the_batch_are_abandoned():
    harness = PollerHarness(report_bad_records, retry_attempts=1, partial_responses=True, destination=BUCKET_ARN)
    harness.put_items("abCdE").run()
    assert harness.batches == ["abCdE", "CdE", "CdE"]
    assert (harness.get_item_ids("acknowledged"), harness.get_item_ids("abandoned")) == ("ab", "CdE")


def test_reported_failures_are_ignored_without_partial_responses():
    harness = PollerHarness(report_bad_records).put_items("aB")
    harness.run()
    assert harness.get_item_ids("acknowledged") == "aB"


@pytest.mark.parametrize(
    ("assumptions", "expected_payloads", "expected_batches"),
    [
        ({}, ["C", "E"], "abCdE CdE C C C dE E E E"),
        ({"bisects_at_first_record": False}, ["CdE"], "abCdE CdE CdE CdE"),
        ({"shortening_resets_retries": False}, ["C", "E"], "abCdE CdE C C dE E E"),
        ({"merges_failures": True}, ["CE"], "abCdE CdE C C C dE E E E"),
        ({"payload_has_whole_batch": True, "bisects_at_first_record": False}, ["abCdE"], "abCdE CdE CdE CdE"),
    ],
)
def test_assumptions_select_the_undocumented_behavior(assumptions, expected_payloads, expected_batches):
    harness = PollerHarness(
        report_bad_records, partial_responses=True, assumptions=Assumptions(**assumptions), **BISECTING_SETTINGS
    )
    harness.put_items("abCdE").run()
    assert [get_payload_ids(document) for document in harness.failure_documents] == expected_payloads
    assert " ".join(harness.batches) == expected_batches


def test_backoff_doubles_up_to_its_cap():
    harness = PollerHarness(
        raise_on_bad_record, retry_attempts=4, assumptions=Assumptions(first_backoff=1, max_backoff=4)
    )
    harness.put_items("A").run()
    delivery_times = [round(timestamp - harness.started_at) for timestamp in harness.poller.history[0].deliveries]
    assert delivery_times == [0, 1, 3, 7, 11]


def test_records_are_dropped_if_the_destination_is_missing_or_unavailable():
    def reject_failure(failure):
        raise DestinationUnavailable

    for options, failure_count in [({}, 0), ({"destination": QUEUE_ARN, "on_failure": reject_failure}, 1)]:
        harness = PollerHarness(raise_on_bad_record, retry_attempts=0, **options).put_items("aB")
        harness.run()
        assert harness.get_item_ids("dropped") == "aB"
        assert harness.metrics.total("DroppedEventCount") == 2
        assert harness.metrics.total("DestinationDeliveryFailures") == failure_count


def test_a_retried_delivery_to_the_destination_can_succeed():
    errors = [DestinationUnavailable()]

    def reject_first_failure(failure):
        if errors:
            raise errors.pop()

    harness = PollerHarness(
        raise_on_bad_record,
        on_failure=reject_first_failure,
        assumptions=Assumptions(destination_attempts=2),
        **BISECTING_SETTINGS,
    )
    harness.put_items("A").run()
    assert harness.metrics.total("OnFailureDestinationDeliveredEventCount") == 1


@pytest.mark.parametrize("reports_age", [False, True])
def test_throttles_use_no_retries(reports_age):
    harness = PollerHarness(retry_attempts=0, assumptions=Assumptions(iterator_age_when_throttled=reports_age))
    harness.put_items("a")
    harness.function.throttled = True
    harness.run(600)
    assert bool(harness.metrics.series("IteratorAge")) is reports_age
    assert harness.metrics.total("Throttles") == harness.metrics.total("FailedInvokeEventCount") > 5

    harness.function.throttled = False
    harness.run()
    assert (harness.batches, harness.get_item_ids("acknowledged")) == (["a"], "a")


def test_a_timeout_bisects_and_delays_only_its_own_shard():
    def hang_on_bad_record(event, context):
        if any(map(is_bad, event["Records"])):
            context.clock.sleep(DAY)

    harness = PollerHarness(hang_on_bad_record, shards=2, **BISECTING_SETTINGS)
    harness.put_items("Ab", shard=0).put_items("c", shard=1).run()
    delays = {
        get_item_id(record.entry.record): record.settled_at - harness.started_at for record in harness.poller.history
    }
    assert harness.get_item_ids("abandoned") == "A"
    assert delays["c"] < 1
    assert 240 < delays["b"] < 242


def test_a_batch_waits_for_its_window_unless_it_is_full():
    harness = PollerHarness(batch_size=2, batching_window=10).put_items("abc")
    harness.run()
    assert [round(record.deliveries[0] - harness.started_at) for record in harness.poller.history] == [0, 0, 10]


def test_a_batch_is_limited_to_six_megabytes():
    harness = PollerHarness()
    for index in range(20):
        harness.table.put({"id": str(index), "text": "x" * 390_000})
    harness.run()
    assert [len(records) for records in harness.events] == [16, 4]


def test_starting_position_latest_skips_existing_records():
    harness = PollerHarness().put_items("a")
    poller = Poller(harness.stream, replace(harness.poller.settings, starting_position="LATEST"))
    harness.put_items("b")
    assert list(map(get_item_id, poller.take(poller.ready_lanes()[0]).event["Records"])) == ["b"]


def test_a_child_shard_waits_for_its_parent():
    harness = PollerHarness(raise_on_bad_record).put_items("A")
    harness.stream.split()
    harness.put_items("bcdef").run(600)
    assert set(harness.batches) == {"A"}


def test_polls_are_reported_each_minute_until_the_mapping_is_disabled():
    harness = PollerHarness()
    harness.run(300)
    harness.poller.enabled = False
    harness.run(300)
    assert harness.metrics.series("PolledEventCount") == [(harness.started_at + minute * 60, 0) for minute in range(6)]


def get_minutes_with_polls(harness):
    return sorted(
        {int(timestamp - harness.started_at) // 60 for timestamp, _ in harness.metrics.series("PolledEventCount")}
    )


@pytest.mark.parametrize(("polls_while_blocked", "expected_minutes"), [(False, [0, 3, 4]), (True, [0, 1, 2, 3, 4])])
@pytest.mark.parametrize("state", ["in flight", "retried", "throttled"])
def test_a_blocked_shard_reports_polls_only_if_assumed(state, polls_while_blocked, expected_minutes):
    def handler(event, context):
        remaining_seconds = max(0, harness.started_at + 190 - harness.clock.now())
        if state == "retried" and remaining_seconds:
            raise ConnectionError
        harness.clock.sleep(remaining_seconds)

    harness = PollerHarness(handler, assumptions=Assumptions(polls_while_blocked=polls_while_blocked, max_backoff=10))
    harness.put_items("a")
    harness.function.timeout, harness.function.throttled = 900, state == "throttled"
    harness.run(90)
    harness.put_items("b").run(100)
    harness.function.throttled = False
    harness.run(100)

    assert get_minutes_with_polls(harness) == expected_minutes
    assert harness.metrics.total("PolledEventCount") == 2


def test_an_idle_shard_reports_polls_while_another_is_blocked():
    harness = PollerHarness(raise_on_bad_record, shards=2).put_items("A", shard=0)
    harness.run(200)
    assert get_minutes_with_polls(harness) == [0, 1, 2, 3]


def test_invoked_events_have_the_start_timestamp_and_failed_events_the_end_timestamp():
    harness = PollerHarness(lambda event, context: context.clock.sleep(100), retry_attempts=0).put_items("a")
    harness.run()
    [invoked], [failed] = (
        harness.metrics.get_samples("AWS/Lambda", name, {"EventSourceMappingUUID": "Mapping"})
        for name in ("InvokedEventCount", "FailedInvokeEventCount")
    )
    timestamps = (invoked.time, invoked.published_at, failed.time)
    assert [round(timestamp - harness.started_at) for timestamp in timestamps] == [0, 60, 60]


def test_costs_are_charged_per_invocation_and_per_record():
    harness = PollerHarness(batch_size=2).put_items("abcd")
    harness.function.costs = Costs(invoke=1, per_record=0.25)
    harness.run()
    assert harness.clock.now() - harness.started_at == 3


def test_a_lane_has_one_batch_in_flight_and_a_lost_outcome_is_redelivered():
    harness = PollerHarness(batch_size=1, retry_attempts=0).put_items("ab")
    [lane] = harness.poller.ready_lanes()
    batch = harness.poller.take(lane)
    assert harness.poller.take(lane) is None

    harness.poller.report(batch, Outcome("lost"))
    with pytest.raises(ValueError, match="not in flight"):
        harness.poller.report(batch, Outcome("returned"))
    harness.run()
    assert harness.batches == ["a", "b"]


def test_a_handler_that_mutates_its_event_does_not_change_the_redelivered_records():
    def mutate_event(event, context):
        event["Records"][0]["dynamodb"].pop("Keys")
        raise ValueError

    harness = PollerHarness(mutate_event, **BISECTING_SETTINGS).put_items("a")
    harness.run()
    assert get_payload_ids(harness.failure_documents[0]) == "a"


def get_value(record):
    return int(record["dynamodb"]["NewImage"]["n"]["N"])


def run_random_workload(seed):
    """Return the harness, and the values that the handler applied by item id, in order of first success."""
    rng = random.Random(seed)

    def choose_boolean():
        return rng.random() < 0.5

    applied = {}

    def fail_randomly(event, context):
        for record in event["Records"]:
            if is_bad(record) or rng.random() < 0.05:
                if choose_boolean():
                    raise ValueError
                return {"batchItemFailures": [{"itemIdentifier": record["dynamodb"]["SequenceNumber"]}]}
            applied.setdefault(get_item_id(record), {})[get_value(record)] = None
        return None

    harness = PollerHarness(
        fail_randomly,
        shards=rng.randint(1, 3),
        falling_sequence_numbers=choose_boolean(),
        batch_size=rng.randint(1, 20),
        parallelization_factor=rng.randint(1, 4),
        retry_attempts=rng.randint(0, 3),
        max_record_age=60,
        bisect=choose_boolean(),
        partial_responses=True,
        destination=BUCKET_ARN,
        assumptions=Assumptions(
            bisects_at_first_record=choose_boolean(), merges_failures=choose_boolean(), first_backoff=rng.random()
        ),
    )
    for number in range(200):
        harness.table.put({"id": f"k{rng.randrange(12)}", "n": number} | ({"bad": 1} if number % 37 == 0 else {}))
        if rng.random() < 0.03:
            harness.stream.split(rng.choice(harness.stream.open_shards), children=rng.randint(1, 2))
        if rng.random() < 0.1:
            harness.run(rng.random())
        if rng.random() < 0.01:
            harness.clock.sleep(59)
    harness.run()
    return harness, applied


@pytest.mark.parametrize("seed", range(30))
def test_each_record_is_acknowledged_or_in_one_payload_and_items_keep_their_order(seed):
    harness, applied = run_random_workload(seed)

    abandoned = [
        record for document in harness.failure_documents for record in json.loads(document["payload"])["Records"]
    ]
    acknowledged = [record.entry.record for record in harness.poller.history if record.fate == "acknowledged"]
    acknowledged_values = set(map(get_value, acknowledged))
    assert sorted(map(get_value, abandoned + acknowledged)) == list(range(200))
    assert acknowledged_values <= {value for values in applied.values() for value in values}
    for first_successes in applied.values():
        values = [value for value in first_successes if value in acknowledged_values]
        assert values == sorted(values)


def test_a_run_is_deterministic():
    first, second = (run_random_workload(1)[0] for _ in range(2))
    assert (first.events, first.poller.failures) == (second.events, second.poller.failures)
