"""Repeatedly following the advice of `status` resolves an incident, or reaches a decision for the operator."""

import random
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import pytest

from resilient_stream_runtime import PoisonRecord, record_handler
from resilient_stream_runtime.model.errors import Cause, CauseKind
from resilient_stream_runtime.model.record import StreamRecord
from resilient_stream_runtime.store import DeadLetter
from resilient_stream_tools.testing import stream_record
from tests.support.cli_harness import CliHarness
from tests.support.handler_styles import create_batch_handler, create_raising_handler
from tests.support.workloads import HOUR, MINUTE

MAX_STEP_COUNT = 40


class Scenario:
    def __init__(self, create_consumer, sink, create_handler, seed):
        self.rng, self.sink = random.Random(seed), sink
        self.model = create_consumer(create_handler(self.apply_change))
        self.operator = CliHarness(self.model)
        self.has_live_traffic = self.rng.random() < 0.5
        self.handler_error = None
        self._write_count = 0

    def apply_change(self, change):
        self.sink.check(change.id)
        if self.handler_error:
            raise self.handler_error
        if change.new and change.new.get("price") == "free":
            raise PoisonRecord("price must be a number")
        if change.new and change.new.get("price") == "slow":
            raise TimeoutError("the lookup took too long")
        if change.new and change.new.get("price") == "unknown":
            raise LookupError("no such price")
        if change.new and change.new.get("price") == "hang":
            self.model.clock.sleep(HOUR)
        self.sink.apply(change)

    def write_items(self, prefix, item_count, change_count=1, **attributes):
        for _ in range(change_count):
            for number in range(item_count):
                self._write_count += 1
                self.model.table.put({"id": f"{prefix}{number}", "n": self._write_count, **attributes})

    def advance_time(self, seconds):
        for _ in range(seconds // 20):
            self.write_items("live", 2 * self.has_live_traffic)
            self.model.run(20)

    def choose_item_count(self):
        return self.rng.choice([1, 2, 30])


class Decision(NamedTuple):
    """`keywords` identify the decision in the advice. With no `remedy`, the operator discards the dead letters."""

    keywords: tuple[str, ...]
    remedy: object = None


def inject_invalid_prices(scenario):
    scenario.write_items("bad", scenario.choose_item_count(), change_count=scenario.rng.choice([1, 7]), price="free")
    scenario.advance_time(MINUTE)
    return Decision(("price must be a number",))


def inject_slow_records(scenario):
    scenario.write_items("slow", 2, price="slow")
    scenario.write_items("fine", 5)
    scenario.advance_time(MINUTE)
    return Decision(("TimeoutError",))


def inject_run_of_bad_records(scenario):
    scenario.write_items("unknown", scenario.rng.choice([3, 30]), price="unknown")
    scenario.advance_time(MINUTE)
    return Decision(("LookupError: no such price",))


def inject_hangs(scenario):
    scenario.write_items("warm", 1)
    scenario.advance_time(20)
    scenario.write_items("hang", scenario.rng.choice([1, 2]), price="hang")
    scenario.advance_time(40)
    return Decision(("Timedout", "HandlerTimeout", "StillRunning"))


def inject_outage(scenario):
    scenario.sink.outage()
    for _ in range(3):
        scenario.write_items("down", scenario.choose_item_count())
        scenario.advance_time(2 * MINUTE)
    return Decision(("Every record has failed", "Restore", "ConnectionError"), scenario.sink.restore)


def apply_remedy(decision):
    """The last attempt may have failed just before the remedy, so `status` may still report `decision`, once."""
    decision.remedy()
    return decision


def inject_ended_outage(scenario):
    return apply_remedy(inject_outage(scenario))


def inject_bad_deploy(scenario):
    def roll_back():
        scenario.handler_error = None
        scenario.model.handler = scenario.model.handler

    scenario.handler_error = KeyError("type")
    scenario.write_items("hit", scenario.choose_item_count())
    scenario.advance_time(3 * MINUTE)
    return Decision(("Every record has failed", "KeyError: 'type'", "roll back the handler"), roll_back)


def inject_reverted_deploy(scenario):
    return apply_remedy(inject_bad_deploy(scenario))


def build_flag_incident(get_owner, name, keywords, minutes):
    def inject(scenario):
        set_flag = partial(setattr, get_owner(scenario.model), name)
        set_flag(True)
        for _ in range(minutes):
            scenario.write_items("meanwhile", 1)
            scenario.advance_time(MINUTE)
        return Decision(keywords, partial(set_flag, False))

    inject.__name__ = name
    return inject


def pause_replay(scenario):
    scenario.operator.pause()


def disable_mapping(scenario):
    scenario.model.poller.enabled = False
    scenario.write_items("unread", 3)
    scenario.advance_time(MINUTE)


def inject_abandoned_records(scenario):
    scenario.write_items("gone", 3)
    records = [stream_record({"id": f"gone{n}"}, new={"n": -1}) for n in range(3)]
    cause = Cause(CauseKind.ABANDONED, "RecordAgeExceeded", "Lambda abandoned it")
    is_every_change = scenario.operator.settings.delivery == "EVERY_CHANGE"
    build_dead_letter = DeadLetter.create_abandoned if is_every_change else DeadLetter.create_dirty
    scenario.operator.store.park(build_dead_letter(StreamRecord(record), cause) for record in records)
    return Decision(("may have overtaken",))


def inject_notices(scenario):
    for kind in (CauseKind.UNREADABLE, CauseKind.UNRECOVERABLE, CauseKind.KEY_SCHEMA_MISMATCH):
        scenario.operator.store.park(
            [DeadLetter.create_notice(kind, {"message": "?"}, Cause(kind, f"Notice{kind.title()}"))]
        )
    return Decision(("to drop the notices",))


INCIDENTS = [
    inject_invalid_prices,
    inject_slow_records,
    inject_run_of_bad_records,
    inject_hangs,
    inject_outage,
    inject_ended_outage,
    inject_bad_deploy,
    inject_reverted_deploy,
    pause_replay,
    disable_mapping,
    inject_abandoned_records,
    inject_notices,
    build_flag_incident(lambda model: model.function, "throttled", ("throttl", "Restore"), 7),
    build_flag_incident(
        lambda model: model.function, "fails_to_import", ("roll back the handler", "ImportModuleError"), 4
    ),
    build_flag_incident(lambda model: model.faults, "schedule_stopped", ("stopped reporting",), 26),
]


def follow_advice(scenario, decisions):
    steps = []
    while (report := scenario.operator.get_status())["next_action"] != "none":
        action, advice, commands = report["next_action"], report["next_step"], report["next_commands"]
        steps.append(advice)
        assert len(steps) < MAX_STEP_COUNT, "\n".join(steps)
        assert "resilient-stream status" not in advice
        if action == "wait":
            scenario.advance_time(5 * MINUTE)
        elif action == "run" and commands[0].startswith("aws lambda update-event-source-mapping"):
            scenario.model.poller.enabled = True
            scenario.advance_time(MINUTE)
        elif action == "run":
            scenario.operator.run_command(*commands)
        else:
            apply_decision(scenario, decisions, advice, commands)
    assert not report["needs_attention"]
    return steps


def apply_decision(scenario, decisions, advice, commands):
    matches = [decision for decision in decisions if any(keyword in advice for keyword in decision.keywords)]
    if "Every record has failed" in advice:
        assert not any(" discard " in command for command in commands)
    if remediable := [decision for decision in matches if decision.remedy]:
        remediable[0].remedy()
        decisions.remove(remediable[0])
        for command in commands:
            if command.startswith("resilient-stream resume"):
                scenario.operator.run_command(command)
        scenario.advance_time(4 * MINUTE)
    elif "write to a healthy item" in advice:
        scenario.write_items("healthy", 1)
        scenario.model.run(20)
    else:
        assert matches, f"No pending decision matches: {advice}"
        (discard_command,) = (command for command in commands if " discard " in command)
        scenario.operator.run_command(f"{discard_command} --yes")


def run_incidents(scenario, incidents):
    decisions = list(filter(None, (incident(scenario) for incident in incidents)))
    steps = follow_advice(scenario, decisions)
    for decision in decisions:
        if decision.remedy:  # The fault has caused no failure yet, so `status` could not report it.
            decision.remedy()
    scenario.advance_time(2 * MINUTE)
    expected_items = {item_id: item for item_id, item in scenario.model.table.items().items() if "price" not in item}
    assert scenario.sink.items == expected_items
    return steps


@pytest.fixture
def create_scenario(create_consumer, stream_sink):
    def create(name, seed):
        create_handler = random.Random(seed).choice([record_handler, create_batch_handler, create_raising_handler])
        return Scenario(partial(create_consumer, name=name), stream_sink, create_handler, seed)

    return create


@pytest.mark.parametrize("name", ["Every", "Latest"])
@pytest.mark.parametrize("incident", INCIDENTS, ids=lambda incident: incident.__name__)
def test_the_advice_resolves_each_kind_of_incident(create_scenario, incident, name):
    assert run_incidents(create_scenario(name, INCIDENTS.index(incident) + len(name)), [incident])


@pytest.mark.parametrize("seed", range(25))
def test_the_advice_resolves_concurrent_incidents(create_scenario, seed):
    rng = random.Random(seed)
    run_incidents(create_scenario(rng.choice(["Every", "Latest"]), seed), rng.sample(INCIDENTS, 3))


@pytest.mark.parametrize("incident", [inject_invalid_prices, inject_outage, inject_bad_deploy])
def test_the_advice_resolves_incidents_of_a_consumer_with_no_relay(create_scenario, incident):
    assert run_incidents(create_scenario("DirectS3", 1), [incident])


def test_a_large_backlog_is_counted_again_once_part_of_it_is_discarded(create_scenario):
    scenario = create_scenario("Latest", 0)
    for prefix, count in (("A", 900), ("B", 600)):
        cause = Cause(CauseKind.UNREADABLE, prefix * 9)
        scenario.operator.store.park(
            DeadLetter.create_notice(f"{prefix}{n}", {"message": "?"}, cause) for n in range(count)
        )
    scenario.advance_time(2 * MINUTE)
    assert len(follow_advice(scenario, [Decision(("to drop the notices",))])) <= 4


def test_polling_counts_as_stopped_when_its_alarm_would_fire(create_scenario):
    scenario = create_scenario("Every", 0)
    scenario.advance_time(MINUTE)
    scenario.model.poller.settings = replace(scenario.model.poller.settings, metrics=False)
    scenario.advance_time(18 * MINUTE)
    assert scenario.operator.get_status()["polling"]
    scenario.advance_time(5 * MINUTE)
    report = scenario.operator.get_status()
    assert (report["polling"], list(report["alarms_firing"])) == (False, ["PollingStopped"])


def test_a_batch_that_waits_in_the_stream_does_not_count_as_stopped_polling(create_scenario):
    scenario = create_scenario("Every", 0)
    scenario.model.relay_function.throttled = True
    scenario.write_items("waiting", 3)
    scenario.model.run(35 * MINUTE)
    assert scenario.operator.get_status()["polling"] is True
