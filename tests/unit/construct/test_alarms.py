"""Each fault fires its alarm, by the template's own definitions, on the poller model's metrics."""

import json
from functools import cache

import pytest
from aws_cdk import Duration, Stack
from aws_cdk import aws_cloudwatch_actions as actions
from aws_cdk import aws_sns as sns

from resilient_stream_consumer import Delivery
from resilient_stream_runtime import PoisonRecord, record_handler
from resilient_stream_tools.testing import Assumptions, ModelConsumer, fired_alarms
from tests.support import apps

MINUTE, HOUR = 60, 3600


@record_handler
def handle_change(change):
    if change.id.startswith("bad"):
        raise PoisonRecord("no price")


def report_batch_failures(event, context):
    """Reports a partial failure, which never counts as a function error."""
    changes = [record["dynamodb"] for record in event["Records"]]
    failed = [change["SequenceNumber"] for change in changes if change["Keys"]["id"]["S"].startswith("bad")]
    return {"batchItemFailures": [{"itemIdentifier": number} for number in failed]}


def raise_on_bad_record(event, context):
    if report_batch_failures(event, context)["batchItemFailures"]:
        raise ValueError("no price")


def synthesize_consumer(**props):
    stack = apps.create_stack()
    apps.create_consumer(stack, delivery=Delivery.LATEST_STATE, dashboard=True, **props).add_resync()
    return apps.SynthesizedStack(stack)


@pytest.fixture(scope="module")
def synthesized():
    return synthesize_consumer()


@pytest.fixture(scope="module")
def synthesized_without_relay():
    return synthesize_consumer(relay=False)


def write_each_minute(consumer, minutes, prefix="good"):
    for minute in range(minutes):
        consumer.table.put({"id": f"{prefix}{minute}"})
        consumer.run(MINUTE)


def run_idle(consumer):
    consumer.run(3 * HOUR)


def run_busy(consumer):
    write_each_minute(consumer, 90)


def write_bad_record(consumer):
    consumer.table.put({"id": "bad"})
    consumer.run(30 * MINUTE)


def write_bad_record_and_wait(consumer):
    consumer.table.put({"id": "bad"})
    consumer.run(2 * HOUR)


def write_bad_records(consumer):
    write_each_minute(consumer, 10, "bad")


def build_burst_scenario(minutes):
    def run_scenario(consumer):
        def process_slowly(event, context):
            consumer.clock.sleep(30)

        consumer.handler = process_slowly
        for number in range(minutes * 2 * 100):
            consumer.table.put({"id": str(number)})
        consumer.run((minutes + 5) * MINUTE)

    return run_scenario


def throttle_function(consumer):
    consumer.function.throttled = True
    write_each_minute(consumer, 10)


def throttle_relay(consumer):
    consumer.relay_function.throttled = True
    write_each_minute(consumer, 10)


def disconnect_sink(consumer):
    def refuse_connection(event, context):
        raise ConnectionError

    consumer.handler = refuse_connection
    for number in range(500):
        consumer.table.put({"id": str(number)})
    write_each_minute(consumer, 20)


def disable_mapping(consumer):
    consumer.run(5 * MINUTE)
    consumer.poller.enabled = False
    write_each_minute(consumer, 30)


def pause_live_delivery(consumer):
    consumer.pause(live=True)
    consumer.table.put({"id": "good"})
    consumer.run(70 * MINUTE)


def build_fault_scenario(name, scenario):
    def run_scenario(consumer):
        setattr(consumer.faults, name, True)
        scenario(consumer)

    return run_scenario


COMMON_SCENARIOS = {
    "idle": (handle_change, run_idle, set()),
    "busy": (handle_change, run_busy, set()),
    "a poison record": (handle_change, write_bad_record, {"Backlog"}),
    "a poison record that is reported": (report_batch_failures, write_bad_record, {"Backlog"}),
    "a poison record that throws": (raise_on_bad_record, write_bad_record, {"Backlog", "FunctionErrors"}),
    "a dead letter that keeps failing": (handle_change, write_bad_record_and_wait, {"Backlog", "BacklogAge"}),
    "partial failures": (report_batch_failures, write_bad_records, {"FailedRecords", "Backlog"}),
    "lag": (report_batch_failures, build_burst_scenario(20), {"IteratorAgeWarning"}),
    "long lag": (report_batch_failures, build_burst_scenario(70), {"IteratorAgeWarning", "IteratorAgeCritical"}),
    "mapping disabled": (handle_change, disable_mapping, {"PollingStopped"}),
    "replay failing": (
        handle_change,
        build_fault_scenario("replay_failing", run_idle),
        {"ReplayFailing", "ReplayStopped"},
    ),
    "schedule stopped": (handle_change, build_fault_scenario("schedule_stopped", run_idle), {"ReplayStopped"}),
}
PAUSE_ALARMS = {"PauseAge", "Backlog", "BacklogAge"}
RELAY_SCENARIOS = COMMON_SCENARIOS | {
    "throttled": (handle_change, throttle_function, {"Throttled", "FailedRecords", "Backlog"}),
    "live pause": (handle_change, pause_live_delivery, PAUSE_ALARMS),
    "relay throttled": (handle_change, throttle_relay, {"RelayThrottled"}),
    "sink down": (
        raise_on_bad_record,
        disconnect_sink,
        {"FailedRecords", "FunctionErrors", "Outage", "Backlog"},
    ),
    "store down": (
        handle_change,
        build_fault_scenario("store_down", write_bad_record),
        {"RelayFailing", "IteratorAgeWarning", "ReplayFailing", "ReplayStopped"},
    ),
}
DIRECT_SCENARIOS = COMMON_SCENARIOS | {
    "throttled": (handle_change, throttle_function, {"Throttled", "FailedRecords"}),
    "destination down": (
        report_batch_failures,
        build_fault_scenario("destination_down", write_bad_record),
        {"DestinationFailures", "DroppedRecords"},
    ),
    "intake stalled": (
        report_batch_failures,
        build_fault_scenario("intake_stalled", write_bad_record),
        {"QueueAge", "Backlog"},
    ),
}


@pytest.mark.parametrize(("handler", "scenario", "alarms"), RELAY_SCENARIOS.values(), ids=RELAY_SCENARIOS)
def test_a_scenario_with_a_relay_fires_exactly_its_alarms(synthesized, handler, scenario, alarms):
    consumer = ModelConsumer(handler, synthesized.template)
    scenario(consumer)
    assert consumer.fired_alarms().keys() == alarms


@pytest.mark.parametrize(("handler", "scenario", "alarms"), DIRECT_SCENARIOS.values(), ids=DIRECT_SCENARIOS)
def test_a_scenario_without_a_relay_fires_exactly_its_alarms(synthesized_without_relay, handler, scenario, alarms):
    consumer = ModelConsumer(handler, synthesized_without_relay.template)
    scenario(consumer)
    assert consumer.fired_alarms().keys() == alarms


def test_a_destination_failure_behind_a_throttled_relay_fires_the_data_loss_alarms(synthesized):
    consumer = ModelConsumer(handle_change, synthesized.template)
    consumer.relay_function.throttled = consumer.faults.destination_down = True
    consumer.table.put({"id": "good"})
    consumer.faults.schedule_stopped = True  # It would only make 20 hours slow to run.
    consumer.run()
    consumer.run(5 * MINUTE)
    assert {"DestinationFailures", "DroppedRecords"} < consumer.fired_alarms().keys()


def test_a_failed_resync_fires_resync_failed_and_scenarios_cover_every_other_alarm(synthesized):
    construct = synthesized.stack.node.find_child("Sync")
    scenarios = [*RELAY_SCENARIOS.values(), *DIRECT_SCENARIOS.values()]
    assert construct.alarms.keys() - {name for _, _, names in scenarios for name in names} == {"ResyncFailed"}
    consumer = ModelConsumer(handle_change, synthesized.template)
    start, machine = (
        consumer.clock.now(),
        {"StateMachineArn": synthesized.get_logical_id(construct.resync.state_machine)},
    )
    consumer.metrics.put("AWS/States", "ExecutionsFailed", machine, start + 1, 1)
    fired = fired_alarms(synthesized.template, consumer.metrics, start=start, end=start + 5 * MINUTE)
    assert list(fired) == [synthesized.get_logical_id(construct.alarms["ResyncFailed"])]


def test_heartbeat_alarms_have_a_warm_up_period(synthesized):
    heartbeat_alarms = [
        alarm
        for alarm in synthesized.find_by_type("CloudWatch::Alarm").values()
        if alarm["TreatMissingData"] == "breaching"
    ]
    assert [alarm["WarmUpConfiguration"]["WarmUpPeriodDurationInMinutes"] for alarm in heartbeat_alarms] == [20, 20]


def test_the_dashboard_shows_every_alarm(synthesized):
    [dashboard] = synthesized.find_by_type("CloudWatch::Dashboard").values()
    widgets = json.loads(apps.to_text(dashboard["DashboardBody"]))["widgets"]
    alarm_arns = {arn for widget in widgets for arn in widget["properties"].get("alarms", [])}
    assert alarm_arns == {f"<{id}.Arn>" for id in synthesized.find_by_type("CloudWatch::Alarm")}


def test_the_outage_metric_and_alarm_exist_only_with_a_relay(synthesized, synthesized_without_relay):
    for stack, has_relay in (synthesized, True), (synthesized_without_relay, False):
        [dashboard] = stack.find_by_type("CloudWatch::Dashboard").values()
        assert ('"OutageAge"' in apps.to_text(dashboard["DashboardBody"])) is has_relay
        assert ("Outage" in stack.stack.node.find_child("Sync").alarms) is has_relay


@pytest.mark.parametrize(
    ("props", "minutes"),
    [
        ({}, [10, 60]),
        ({"max_record_age": Duration.minutes(20)}, [5, 10]),
        ({"iterator_age_warning": Duration.hours(2)}, [120, 240]),
        ({"iterator_age_warning": Duration.hours(18)}, [18 * 60, 19 * 60]),
        ({"iterator_age_critical": Duration.minutes(4)}, [2, 4]),
    ],
)
def test_an_omitted_iterator_age_threshold_adapts_to_the_other_settings(props, minutes):
    stack = apps.create_stack()
    construct = apps.create_consumer(stack, **props)
    synthesized = apps.SynthesizedStack(stack)
    assert [
        synthesized[construct.alarms[f"IteratorAge{tier}"]]["Threshold"] / 60_000 for tier in ("Warning", "Critical")
    ] == minutes
    assert synthesized[construct.alarms["Outage"]]["Threshold"] / MINUTE == min(10, minutes[1])


@pytest.mark.parametrize("has_warning_actions", [False, True])
def test_every_alarm_has_an_action_and_names_the_status_command(has_warning_actions):
    stack = apps.create_stack()
    pager, chat = sns.Topic(stack, "Pager"), sns.Topic(stack, "Chat")
    construct = apps.create_consumer(
        stack,
        delivery=Delivery.LATEST_STATE,
        alarm_actions=[actions.SnsAction(pager)],
        warning_actions=[actions.SnsAction(chat)] if has_warning_actions else None,
    )
    construct.add_resync()
    synthesized = apps.SynthesizedStack(stack)
    warnings = (
        {"IteratorAgeWarning", "FailedRecords", "FunctionErrors", "RelayFailing", "Backlog"}
        if has_warning_actions
        else set()
    )
    for name, alarm in construct.alarms.items():
        assert synthesized[alarm]["AlarmActions"] == [
            {"Ref": synthesized.get_logical_id(chat if name in warnings else pager)}
        ]
        assert synthesized[alarm]["AlarmDescription"].endswith("resilient-stream status --stack Shop")


def test_a_metric_takes_options(synthesized):
    metric = synthesized.stack.node.find_child("Sync").metric_backlog(statistic="Average", period=Duration.hours(1))
    assert (metric.statistic, metric.period.to_hours(), metric.dimensions) == ("Average", 1, {"Consumer": "Shop/Sync"})


def hang_forever(event, context):
    context.clock.sleep(HOUR)


def fail_slowly(event, context):
    context.clock.sleep(context.get_remaining_time_in_millis() / 1000 - 5)
    raise ConnectionError


FUNCTIONS = {
    "version": lambda function: function.current_version,
    "alias": lambda function: function.add_alias("live"),
    "imported": lambda function: apps.import_function(Stack(function.node.root, "Far"), f"{apps.FUNCTION_ARN}:7"),
}


@pytest.mark.parametrize("relay", [True, False])
@pytest.mark.parametrize(("kind", "minutes"), [("version", 10), ("alias", 1), ("imported", 15)])
def test_function_alarms_fire_for_any_qualifier_and_timeout(kind, minutes, relay):
    stack, timeout = apps.create_stack(), Duration.minutes(minutes)
    props = {"function": FUNCTIONS[kind](apps.create_function(stack, timeout=timeout)), "relay": relay}
    apps.create_consumer(
        stack, delivery=Delivery.LATEST_STATE, **props, timeout=timeout if kind == "imported" else None
    )
    template = apps.SynthesizedStack(stack).template
    hung, slow, throttled = (ModelConsumer(handler, template) for handler in (hang_forever, fail_slowly, handle_change))
    write_each_minute(hung, 70)
    write_each_minute(slow, 70)
    throttle_function(throttled)
    assert hung.fired_alarms().keys() >= {"FunctionErrors", "FailedRecords"}
    assert slow.fired_alarms().keys() >= {"FunctionErrors", "Outage" if relay else "IteratorAgeWarning"}
    if minutes >= 10:  # With a relay too, since one failure then lasts as long as the threshold.
        assert "IteratorAgeWarning" in slow.fired_alarms()
    assert "Throttled" in throttled.fired_alarms()


@cache
def synthesize_with_timeout(minutes, relay):
    stack = apps.create_stack()
    function = apps.create_function(stack, timeout=Duration.minutes(minutes))
    apps.create_consumer(stack, delivery=Delivery.LATEST_STATE, function=function, relay=relay)
    return apps.SynthesizedStack(stack).template


def get_mapped_function(consumer):
    return consumer.relay_function or consumer.function


def throttle_every_invocation(consumer):
    get_mapped_function(consumer).throttled = True


def time_out_every_invocation(consumer):
    get_mapped_function(consumer).handler = hang_forever


def fail_every_record(consumer):
    consumer.handler = fail_slowly


@pytest.mark.parametrize("polls_while_blocked", [False, True])
@pytest.mark.parametrize("block", [throttle_every_invocation, time_out_every_invocation, fail_every_record])
@pytest.mark.parametrize(
    ("timeout_minutes", "relay", "window_minutes"), [(1, True, 20), (15, True, 45), (15, False, 35)]
)
def test_polling_stopped_fires_for_a_disabled_mapping_and_not_for_a_blocked_one(
    timeout_minutes, relay, window_minutes, block, polls_while_blocked
):
    template = synthesize_with_timeout(timeout_minutes, relay)
    consumer = ModelConsumer(
        report_batch_failures, template, assumptions=Assumptions(polls_while_blocked=polls_while_blocked)
    )
    consumer.faults.schedule_stopped = True  # Replay would only make the test slow.
    block(consumer)
    for number in range(200):
        consumer.table.put({"id": str(number)})

    consumer.run(100 * MINUTE)
    assert "PollingStopped" not in consumer.fired_alarms()

    consumer.poller.enabled = False
    consumer.run((window_minutes + 3) * MINUTE)
    assert "PollingStopped" in consumer.fired_alarms()
