"""`pause --live` stops the relay within seconds, and loses nothing."""

import pytest

from resilient_stream_runtime import Delivery
from resilient_stream_runtime.replay import requests
from resilient_stream_runtime.store import Gate
from tests.support.scenarios import NO_FAILURES, get_log_lines, get_metric_values, send_request
from tests.support.simulator import Simulator


def pause_live(simulator):
    return send_request(simulator, requests.Pause(live=True, caller="operator"))


def put_items(simulator, item_ids):
    return [simulator.put_item(item_id, 1) for item_id in item_ids]


def build_checkpoint(record):
    return {"batchItemFailures": [{"itemIdentifier": record["dynamodb"]["SequenceNumber"]}]}


@pytest.mark.parametrize("delivery", Delivery)
def test_a_paused_batch_waits_four_minutes_and_parks_only_its_first_record(delivery):
    simulator = Simulator(delivery)
    assert pause_live(simulator) == {"paused": True}
    records, started_at = put_items(simulator, "abc"), simulator.time
    assert simulator.start_batch(*records).finish().result == build_checkpoint(records[1])
    assert round(simulator.time - started_at) == 240
    assert {item_id: state.cause[:2] for item_id, state in simulator.read_states().items()} == {
        "a": ("untried", "Paused")
    }
    simulator.start_scheduled_run().finish()
    assert simulator.event_record_counts == []


@pytest.mark.parametrize("delivery", Delivery)
def test_a_paused_batch_is_parked_whole_before_lambda_would_abandon_it(delivery):
    simulator = Simulator(delivery)
    pause_live(simulator)
    records = put_items(simulator, "abc")
    simulator.time += 0.9 * simulator.max_record_age
    assert simulator.start_batch(*records).finish().result == NO_FAILURES
    assert (sorted(simulator.read_states()), simulator.event_record_counts) == (["a", "b", "c"], [])
    assert send_request(simulator, requests.Resume()) == {"paused": False}
    simulator.start_scheduled_run().finish()
    assert simulator.read_states() == {}


def test_a_waiting_batch_is_delivered_within_seconds_of_the_resume():
    simulator = Simulator("EVERY_CHANGE")
    pause_live(simulator)
    relay, paused_at = simulator.start_batch(*put_items(simulator, "ab")), simulator.time
    while simulator.time < paused_at + 100:
        relay.run_to("after store query")
    send_request(simulator, requests.Resume())
    resumed_at = simulator.time
    assert (relay.finish().result, simulator.event_record_counts) == (NO_FAILURES, [2])
    assert simulator.time - resumed_at < 5.1


def test_a_running_batch_starts_no_invocation_once_its_copy_of_the_gate_is_outdated():
    simulator = Simulator("EVERY_CHANGE")
    simulator.deploy_replay(batch_size=1)
    records = put_items(simulator, "abc")
    relay = simulator.start_batch(*records).run_to("after invoke")
    pause_live(simulator)
    simulator.time += 5
    assert relay.finish().result == build_checkpoint(records[1])
    assert (simulator.event_record_counts, simulator.read_states()) == ([1], {})


@pytest.mark.parametrize("item_ids", ["a", "abc"])
def test_the_gate_costs_a_healthy_batch_no_request(item_ids):
    simulator, labels = Simulator("EVERY_CHANGE"), []
    relay = simulator.create_relay()
    simulator.start_relay({"Records": put_items(simulator, "x")}, instance=relay).finish()
    simulator.time += 3600
    simulator.step = labels.append
    simulator.start_relay({"Records": put_items(simulator, item_ids)}, instance=relay).finish()
    assert [label for label in labels if label.startswith("before store")] == ["before store query"]


def test_a_repeated_pause_keeps_its_first_time_and_the_schedule_reports_its_age():
    simulator = Simulator("EVERY_CHANGE")
    pause_live(simulator)
    gate = simulator.store.gate.read()
    assert gate == Gate(pytest.approx(simulator.time, abs=1), "operator")
    simulator.time += 600
    send_request(simulator, requests.Pause(live=True, caller="another operator"))
    simulator.start_scheduled_run().finish()
    assert simulator.store.gate.read() == gate
    assert get_metric_values(simulator, "PauseAge") == [600]
    assert [line["by"] for line in get_log_lines(simulator, "pausing live delivery")] == [
        "operator",
        "another operator",
    ]


def test_a_plain_pause_leaves_live_delivery_running():
    simulator = Simulator("EVERY_CHANGE")
    send_request(simulator, requests.Pause())
    assert simulator.start_batch(*put_items(simulator, "a")).finish().result == NO_FAILURES
    assert (simulator.event_record_counts, simulator.store.backlog.is_paused()) == ([1], True)


def test_a_live_pause_without_a_relay_is_refused():
    simulator = Simulator("LATEST_STATE")
    simulator.remove_relay()
    assert type(pause_live(simulator)).__name__ == "InvalidPause"
    assert (simulator.store.gate.read(), simulator.store.backlog.is_paused()) == (Gate(), False)
