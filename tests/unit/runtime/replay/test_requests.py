"""The requests that the replay function accepts, and its responses."""

import json
from types import SimpleNamespace

import pytest

from resilient_stream_runtime import PoisonRecord
from resilient_stream_runtime.replay import entry, requests
from resilient_stream_runtime.store import DeadLetter, build_item_sequence_id
from tests.support.scenarios import ERROR_CAUSE, await_statuses, inject_failure, invoke_replay_function, park_items
from tests.support.simulator import Simulator


@pytest.mark.parametrize("qualifier", ["", ":1", ":$LATEST"])
def test_the_entry_point_passes_the_remaining_time_and_the_permission_to_supply_records(monkeypatch, qualifier):
    arn = f"arn:aws:lambda:us-east-1:123456789012:function:Replay{qualifier}"
    router = SimpleNamespace(handle=lambda *arguments, may_supply_records: (*arguments, may_supply_records))
    monkeypatch.setattr(entry, "_get_router", lambda: router)
    context = SimpleNamespace(invoked_function_arn=arn, get_remaining_time_in_millis=lambda: 300_000)
    assert entry.handler("event", context) == ("event", 300, qualifier == ":$LATEST")


@pytest.mark.parametrize(
    "action",
    [
        requests.Scheduled(),
        requests.ReplayNow(["a"], 5, True),
        requests.Discard({"a": "etag"}, True, {"a": ["item"]}),
        requests.ReplaceRecord("a", "etag", {"dynamodb": {}}, 5, True, "arn"),
        requests.ReplaceRecord("a", "etag", {}),
        requests.Discard({}),
        requests.Discard({}, caller="arn", force=True),
        requests.DiscardWhileFailing({"a": "label"}, {"a": ["item"]}, "arn", True),
        requests.DiscardWhileFailing({}),
        requests.Pause(),
        requests.Resume(),
        requests.PlanResync("name", {}, 1, 2, 3),
        requests.ResyncStep("name", 1, 2, 3),
        requests.FinishResync("name"),
    ],
    ids=repr,
)
def test_a_request_round_trips_through_its_event(action):
    parsed = requests.parse_request(json.loads(json.dumps(requests.to_event(action))))
    assert (type(parsed), parsed) == (type(action), action)


def test_an_unknown_action_is_rejected():
    error = invoke_replay_function(Simulator("LATEST_STATE"), {"action": "drop"})
    assert "does not accept this event" in str(error)


def test_an_outcome_has_the_cause_without_its_traceback():
    simulator = Simulator("EVERY_CHANGE")
    park_items(simulator, ["p"])
    inject_failure(simulator, PoisonRecord("no price"))
    (outcome,) = simulator.start_replay("p").finish().result["outcomes"].values()
    assert (outcome["cause"]["message"], outcome["cause"]["traceback"]) == ("no price", "")


def test_a_missing_sequence_is_gone():
    outcomes = Simulator("LATEST_STATE").start_replay("p").finish().result["outcomes"]
    assert outcomes == {build_item_sequence_id("p"): {"status": "gone", "cause": None, "discarded": 0}}


def test_a_sequence_that_another_replay_has_leased_is_busy():
    simulator = Simulator("LATEST_STATE")
    park_items(simulator, ["p"])
    simulator.start_replay("p").run_to("before invoke")
    assert await_statuses(simulator.start_replay("p")) == await_statuses(simulator.start_discard("p")) == ["busy"]


def test_a_sequence_is_unfinished_if_no_time_remains_to_replay_it():
    simulator = Simulator("EVERY_CHANGE")
    park_items(simulator, ["p"])
    replay = simulator.start_replay_function({"action": "replay", "refs": [build_item_sequence_id("p")]}, timeout=1)
    assert await_statuses(replay) == ["unfinished"]


def test_a_notice_is_not_replayable():
    simulator = Simulator("EVERY_CHANGE")
    simulator.store.park([notice := DeadLetter.create_notice("message", {"message": ""}, ERROR_CAUSE)])
    replay = simulator.start_replay_function({"action": "replay", "refs": [notice.sequence_id]})
    assert await_statuses(replay) == ["not replayable"]


@pytest.mark.parametrize(
    ("event", "expected"),
    [
        ({"action": "replay", "refs": []}, requests.ReplayNow([])),
        ({"action": "discard", "marks": {}}, requests.Discard({})),
        ({"action": "discard_while_failing", "causes": {}}, requests.DiscardWhileFailing({})),
        ({"action": "rescued", "records": [], "finished_batches": []}, requests.SupplyRecords([], [])),
    ],
)
def test_an_omitted_field_has_the_default_of_its_request(event, expected):
    assert requests.parse_request(event) == expected


def test_pause_and_resume_store_and_return_the_flag():
    simulator = Simulator("EVERY_CHANGE")
    for action, is_paused in (("pause", True), ("resume", False)):
        assert invoke_replay_function(simulator, {"action": action}) == {"paused": is_paused}
        assert simulator.store.backlog.is_paused() is is_paused


def test_describe_function_returns_the_time_of_its_last_update():
    simulator = Simulator("EVERY_CHANGE")
    simulator.deployment.read_function_update_time = lambda: 123
    assert invoke_replay_function(simulator, requests.to_event(requests.DescribeFunction())) == {"updated_at": 123}


def test_a_plan_with_a_missing_field_is_rejected():
    fields = {"execution": "name", "input": {}, "segments": 1, "concurrency": 2}
    with pytest.raises(ValueError, match="does not accept this event"):
        requests.parse_request({"action": "plan_resync", **fields})
