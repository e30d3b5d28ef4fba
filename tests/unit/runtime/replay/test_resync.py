"""The steps of the resync state machine."""

import json

import pytest

from resilient_stream_runtime import PoisonRecord, RetryLater
from resilient_stream_runtime.model.item_filter import ItemFilter
from resilient_stream_runtime.model.record import StreamRecord
from resilient_stream_runtime.resync import MAX_IDS, iter_execution_inputs
from resilient_stream_runtime.store import SegmentConflictError
from resilient_stream_tools.testing import Outcome
from resilient_stream_tools.testing.function import ACCOUNT_THROTTLE
from tests.support.scenarios import (
    await_statuses,
    generate_item_ids,
    get_log_lines,
    get_metric_values,
    inject_failure,
    invoke_replay_function,
    record_events,
)
from tests.support.simulator import FUNCTION_TIMEOUT, Simulator


def create_simulator_with_items(item_count, prefix="p", **options):
    simulator = Simulator("LATEST_STATE", **options)
    for item_id in generate_item_ids(prefix, item_count):
        simulator.put_item(item_id, 1)
    return simulator


def create_simulator_with_item_filter(matching_count):
    """The table also has an item whose key does not match, and one whose attribute `n` does not."""
    simulator = create_simulator_with_items(matching_count)
    pattern = {"dynamodb": {"Keys": {"id": {"S": [{"prefix": "p"}]}}, "NewImage": {"n": {"N": ["1"]}}}}
    simulator.item_filter = ItemFilter(json.dumps([pattern]))
    simulator.put_item("other", 1)
    simulator.put_item("p-excluded", 2)
    return simulator


def plan_resync(simulator, execution_input, *, execution="run", segments=1, concurrency=1, rate=1000):
    event = {"execution": execution, "segments": segments, "concurrency": concurrency, "items_per_second": rate}
    return invoke_replay_function(simulator, {"action": "plan_resync", "input": execution_input, **event})


def start_first_step(simulator):
    return simulator.start_replay_function(plan_resync(simulator, {})["tasks"][0])


def finish_resync(simulator, run):
    return invoke_replay_function(simulator, {"action": "finish_resync", "run": run})


def run_resync(simulator, execution_input, **options):
    """Invoke the steps as the state machine does, and return the totals."""
    plan = plan_resync(simulator, execution_input, **options)
    for task in plan["tasks"]:
        while not task["done"]:
            simulator.time += task["wait_seconds"]
            task = invoke_replay_function(simulator, task)
    return finish_resync(simulator, plan["run"])


def test_a_backfill_applies_filters_parks_bad_items_and_reports_totals():
    simulator = create_simulator_with_items(1200, filters=['{"dynamodb": {"Keys": {"id": {"S": [{"prefix": "p"}]}}}}'])
    simulator.put_item("other", 1)
    inject_failure(simulator, PoisonRecord, lambda change: change.id == "p7")

    totals = run_resync(simulator, {}, segments=3)

    assert [totals[name] for name in ("segments_done", "scanned", "synced", "parked")] == [3, 1201, 1199, 1]
    assert simulator.sink.items.keys() == set(generate_item_ids("p", 1200)) - {"p7"}
    assert list(simulator.read_states()) == ["p7"]
    assert "resync" not in simulator.backend.partitions


def test_with_an_item_filter_each_matching_item_is_sent_once():
    simulator = create_simulator_with_item_filter(1200)
    assert run_resync(simulator, {}, segments=2)["scanned"] == 1202
    assert sorted(change.id for change, _ in simulator.sink.log) == sorted(generate_item_ids("p", 1200))


def test_a_listed_item_that_does_not_match_the_item_filter_is_sent_as_a_delete():
    simulator = create_simulator_with_item_filter(1)
    run_resync(simulator, {"ids": ["p0", "p-excluded"]})
    assert {change.id: change.kind for change, _ in simulator.sink.log} == {"p0": "INSERT", "p-excluded": "REMOVE"}


def test_the_read_rate_is_limited_across_steps():
    simulator = create_simulator_with_items(600)
    started_at = simulator.time
    run_resync(simulator, {}, rate=2)
    assert 295 <= simulator.time - started_at <= 305
    assert simulator.sink.items == simulator.table.items()


def test_the_rate_is_divided_among_concurrent_segments():
    tasks = plan_resync(create_simulator_with_items(1), {}, segments=8, concurrency=4, rate=100)["tasks"]
    assert [task["rate"] for task in tasks] == [25] * 8


def test_a_page_of_long_keys_is_shortened_to_fit_its_row():
    simulator = create_simulator_with_items(400, prefix="k" * 2000)
    assert run_resync(simulator, {})["scanned"] == len(simulator.sink.items) == 400


def test_each_item_costs_the_scan_and_one_more_read():
    simulator, read_sizes = create_simulator_with_items(250), []
    simulator.on_items_read = lambda keys: read_sizes.append(len(keys))
    run_resync(simulator, {})
    assert (read_sizes, simulator.event_record_counts) == ([250, 100, 100, 50], [100] * 5)


def test_a_failed_run_resumes_at_its_last_page():
    simulator = create_simulator_with_items(1500)
    start_first_step(simulator).run_to("after table scan").run_to("after table scan").run_to("after invoke").crash()

    assert run_resync(simulator, {"run": "run"}, execution="second", segments=8)["synced"] == 1500
    assert sum(map(len, simulator.sink.received.values())) == 1550


def test_a_step_returns_wait_seconds_instead_of_sleeping():
    simulator = create_simulator_with_items(3)
    (task,) = plan_resync(simulator, {})["tasks"]
    simulator.get_rejection = lambda: Outcome("throttled", ACCOUNT_THROTTLE)
    assert invoke_replay_function(simulator, task)["wait_seconds"] == 30

    del simulator.get_rejection
    simulator.start_replay_function(task).run_to("after invoke").crash()
    crashed_at = simulator.time
    assert invoke_replay_function(simulator, task)["wait_seconds"] == 310
    assert simulator.time - crashed_at < 1


def test_replay_completes_the_pending_page_of_a_stopped_run():
    simulator = create_simulator_with_items(3)
    step = start_first_step(simulator).run_to("before invoke")
    simulator.start_batch(simulator.delete_item("p1")).finish()
    step.run_to("after invoke").crash()
    simulator.expire_leases_and_replay()
    assert simulator.sink.items == simulator.table.items()


def test_a_stopped_run_can_be_resumed_for_14_days():
    simulator = create_simulator_with_items(3)
    start_first_step(simulator).run_to("before invoke").crash()
    for elapsed_seconds, parked_counts in ((3600, [0]), (400, [3]), (13 * 86_400, [3]), (86_400, [])):
        simulator.time += elapsed_seconds
        simulator.start_scheduled_run().finish()
        assert [segment.parked for segment in simulator.store.segments.load_all()] == parked_counts
    assert simulator.sink.items == simulator.table.items()


def test_an_outage_pauses_a_resync_instead_of_parking_the_table():
    simulator = create_simulator_with_items(600)
    outage_ends_at = simulator.time + 40
    inject_failure(simulator, ConnectionError, lambda change: simulator.time < outage_ends_at)
    totals = run_resync(simulator, {})
    assert (totals["synced"], totals["parked"], len(simulator.sink.items)) == (600, 0, 600)


def test_a_failed_page_is_probed_with_nine_different_items_before_its_last_attempt():
    simulator = create_simulator_with_items(100)
    inject_failure(simulator, ConnectionError)
    attempted_ids = record_events(simulator, lambda event: StreamRecord(event["Records"][0]).item_id)
    assert run_resync(simulator, {})["parked"] == 100
    assert simulator.event_record_counts == [100] + [1] * (100 + 9 + 100)
    assert len(set(attempted_ids[101:110])) == 9


@pytest.mark.parametrize(
    ("error", "item_count", "is_outage"),
    [(KeyError, 3, True), (RetryLater, 3, True), (KeyError, 2, False), (PoisonRecord, 3, False)],
)
def test_a_page_is_retried_and_then_parked_as_unverified_only_if_it_opens_the_circuit_breaker(
    error, item_count, is_outage
):
    simulator = create_simulator_with_items(item_count)
    inject_failure(simulator, error)
    started_at = simulator.time
    assert run_resync(simulator, {})["parked"] == item_count == sum(get_metric_values(simulator, "Parked"))
    elapsed_seconds = simulator.time - started_at
    assert 50 < elapsed_seconds < 140 if is_outage else elapsed_seconds < 1
    assert await_statuses(simulator.start_discard("p0")) == ["unverified" if is_outage else "discarded"]


def test_a_page_is_retried_while_the_function_cannot_run():
    simulator = create_simulator_with_items(1)
    recovers_at = simulator.time + 30
    simulator.get_rejection = lambda: Outcome("throttled") if simulator.time < recovers_at else None
    totals = run_resync(simulator, {})
    assert (totals["synced"], totals["parked"]) == (1, 0)


def test_an_item_whose_invocation_may_still_run_is_parked_under_a_lease_without_a_retry():
    simulator = create_simulator_with_items(1)
    simulator.should_inject_fault = lambda fault: fault == "lost invoke response"
    started_at = simulator.time
    assert (run_resync(simulator, {})["parked"], len(simulator.event_record_counts)) == (1, 1)
    holder, expires_at = simulator.read_states()["p0"].lease
    assert (holder, int(expires_at - started_at)) == ("running", FUNCTION_TIMEOUT + 30)


def test_a_page_with_a_successful_item_is_not_retried():
    simulator = create_simulator_with_items(8)
    inject_failure(simulator, KeyError, lambda change: change.id != "p0")
    started_at = simulator.time
    totals = run_resync(simulator, {})
    assert (totals["synced"], totals["parked"]) == (1, 7)
    assert simulator.time - started_at < 1


def test_a_listed_id_without_an_item_is_deleted_from_the_sink():
    simulator = create_simulator_with_items(3)
    simulator.sink.items["orphan"] = {}
    totals = run_resync(simulator, {"ids": ["orphan", "p1", {"id": {"S": "p1"}}]})
    assert (totals["synced"], totals["absent"]) == (2, 1)
    assert list(simulator.sink.items) == ["p1"]


@pytest.mark.parametrize(
    ("execution_input", "reason"),
    [
        ([], "Start a resync with"),
        ({"id": ["p"]}, "Start a resync with"),
        ({"ids": [], "run": "x"}, "Start a resync with"),
        ({"ids": "p"}, "Start a resync with"),
        ({"ids": ["p"] * 1001}, "up to 1000"),
        ({"ids": [""]}, "not an item id"),
        ({"ids": [7]}, "ids[0] is not a key"),
        ({"ids": [{"id": 7}]}, "is not a key"),
        ({"ids": [{"id": {}}]}, "is not a key"),
        ({"ids": [{"id": {"N": "x"}}]}, "is not a key"),
        ({"ids": [{"pk": {"S": "p"}}]}, "is not a key"),
        ({"ids": generate_item_ids("x" * 2000, 200)}, "too long"),
        ({"run": "x"}, "no unfinished run named 'x'"),
    ],
    ids=range(13),
)
def test_invalid_input_raises_the_error_that_the_state_machine_does_not_retry(execution_input, reason):
    simulator = create_simulator_with_items(1)
    plan_resync(simulator, {"ids": ["p"] * 1000}, execution="another")
    error = plan_resync(simulator, execution_input)
    assert type(error).__name__ == "InvalidResync"
    assert reason in str(error)


def test_resync_is_rejected_under_every_change():
    assert "needs Delivery.LATEST_STATE" in str(plan_resync(Simulator("EVERY_CHANGE"), {}))


def test_plans_and_steps_are_idempotent_and_runs_are_independent():
    simulator = create_simulator_with_items(3, filters=['{"dynamodb": {"Keys": {"id": {"S": ["p0", "p1"]}}}}'])
    for execution in ("one", "two", "one"):
        (task,) = plan_resync(simulator, {"ids": generate_item_ids("p", 3)}, execution=execution)["tasks"]
        response = invoke_replay_function(simulator, task)
        assert (response["done"], response["wait_seconds"]) == (True, 0)
    totals = {"segments": 1, "segments_done": 1, "scanned": 2, "synced": 2, "parked": 0, "absent": 0}
    for run in ("one", "two"):
        assert finish_resync(simulator, run) == {"run": run, **totals}
    progress = {"level": "INFO", "message": "resync progress", "consumer": "Test", "segment": 0, **totals}
    assert get_log_lines(simulator, "resync progress") == [progress | {"run": "one"}, progress | {"run": "two"}]
    assert (len(simulator.sink.log), get_metric_values(simulator, "Resynced")) == (4, [2, 2])
    assert finish_resync(simulator, "one")["segments"] == 0


def test_a_step_stops_if_another_invocation_has_modified_its_segment():
    simulator = create_simulator_with_items(3)
    (task,) = plan_resync(simulator, {})["tasks"]
    first_step = simulator.start_replay_function(task).run_to("after table scan")
    assert invoke_replay_function(simulator, task)["done"]
    assert (type(first_step.finish().result), len(simulator.sink.log)) == (SegmentConflictError, 3)


def test_an_sdk_retry_of_a_segment_write_is_not_a_conflict():
    simulator = create_simulator_with_items(3)
    commit = simulator.backend.commit
    simulator.backend.commit = lambda writes: commit(writes) and commit(writes)
    assert run_resync(simulator, {})["synced"] == 3


@pytest.mark.parametrize("id_length", [1, 2000])
def test_ids_are_split_into_execution_inputs_within_the_limits(id_length):
    item_ids = generate_item_ids("é" * id_length, 2500)
    chunks = list(iter_execution_inputs(iter(item_ids)))
    assert [item_id for chunk in chunks for item_id in chunk["ids"]] == item_ids
    assert all(len(chunk["ids"]) <= 1000 and len(json.dumps(chunk)) < 200_000 for chunk in chunks)


def test_a_finished_step_releases_its_lease_and_records_when_it_ended():
    simulator = create_simulator_with_items(1)
    step = start_first_step(simulator).run_to("after invoke")
    simulator.time += 5
    step.finish()
    segment = simulator.store.segments.load("run", 0)
    assert (segment.leased_until, segment.updated_at) == (0, pytest.approx(simulator.time, abs=1))


def test_a_page_that_failed_in_an_earlier_step_backs_off_no_longer_than_the_deadline():
    simulator = create_simulator_with_items(1)
    (task,) = plan_resync(simulator, {"ids": ["p0"]})["tasks"]
    segments = simulator.store.segments
    segments.save(segments.load("run", 0)._replace(failed_page_attempts=1))
    inject_failure(simulator, KeyError)
    started_at = simulator.time

    # The deadline for invocations is one second away, which is less than any backoff delay.
    invoke_replay_function(simulator, task, timeout=FUNCTION_TIMEOUT + 31)

    assert (segments.load("run", 0).failed_page_attempts, simulator.read_states()) == (2, {})
    assert simulator.time - started_at == pytest.approx(1, abs=0.1)


def test_an_item_that_the_handler_rejects_is_parked_without_a_lease():
    simulator = create_simulator_with_items(1)
    inject_failure(simulator, PoisonRecord)
    run_resync(simulator, {})
    assert simulator.read_states()["p0"].lease is None


def test_a_page_without_a_matching_item_keeps_the_version_floor():
    simulator = create_simulator_with_item_filter(0)
    start_first_step(simulator).finish()
    segment = simulator.store.segments.load("run", 0)
    assert (segment.is_done, segment.scanned, segment.version_floor) == (True, 2, 0)


def test_ids_cannot_be_combined_with_a_run_that_could_be_resumed():
    simulator = create_simulator_with_items(1)
    plan_resync(simulator, {"ids": ["p0"]}, execution="first")
    assert type(plan_resync(simulator, {"ids": ["p0"], "run": "first"})).__name__ == "InvalidResync"


def test_the_maximum_number_of_ids_is_accepted():
    assert len(plan_resync(create_simulator_with_items(1), {"ids": ["p0"] * MAX_IDS})["tasks"]) == 1
