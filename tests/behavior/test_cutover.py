"""The migration guide's cutover leaves no gap, and `start_time` affects only what the mapping reads."""

from datetime import UTC, datetime

import pytest
from aws_cdk.assertions import Template

from resilient_stream_consumer import Delivery
from resilient_stream_runtime import record_handler
from resilient_stream_tools.testing import (
    Driver,
    MappingSettings,
    ModelFunction,
    ModelStream,
    ModelTable,
    Poller,
    VirtualClock,
)
from tests.support import apps
from tests.support.scenarios import invoke_replay_function
from tests.support.simulator import Simulator

START_TIME = datetime(2026, 3, 1, 12, tzinfo=UTC)
START = START_TIME.timestamp()
HOUR = 3600
LATEST_STATE = {"delivery": Delivery.LATEST_STATE}


@pytest.fixture(scope="module")
def template():
    stack = apps.create_stack()
    for name, props in {
        "Every": {},
        "ItemFilter": {**LATEST_STATE, "filters": [apps.build_entity_filter()]},
        "Direct": {**LATEST_STATE, "relay": False, "filters": [apps.build_key_filter()]},
    }.items():
        apps.create_consumer(stack, name, start_time=START_TIME, **props)
    return Template.from_stack(stack).to_json()


@pytest.fixture
def stream_clock():
    return VirtualClock(START - HOUR)


@pytest.fixture
def table(stream_clock):
    return ModelTable(ModelStream(stream_clock))


@pytest.fixture
def deploy_consumer(create_consumer, table, stream_sink):
    return lambda name: create_consumer(record_handler(stream_sink.apply), name=name, table=table)


def put_product(table, name, **attributes):
    table.put({"id": f"product#{name}", "entity": "product", **attributes})


@pytest.mark.parametrize("blocked_minutes", [0, 30])
def test_a_cutover_has_no_gap_and_redelivers_five_minutes_in_order(
    deploy_consumer, table, stream_sink, stream_clock, blocked_minutes
):
    old_poller = Poller(table.stream, MappingSettings())

    def apply_event(event, context):
        for record in event["Records"]:
            stream_sink.upsert("old", int(record["dynamodb"]["NewImage"]["minute"]["N"]))

    old_driver = Driver(old_poller, ModelFunction(apply_event, stream_clock), stream_clock)
    last_current_minute = 5  # `START_TIME` is 5 minutes before the old mapping's IteratorAge was last near zero.
    disabled_minute = last_current_minute + blocked_minutes
    deployed_minute = disabled_minute + 10
    for minute in range(-60, deployed_minute):
        if minute == last_current_minute:
            stream_sink.outage()
        old_poller.enabled = minute < disabled_minute
        put_product(table, "a", minute=minute)
        old_driver.run(60)
    stream_sink.restore()
    assert [minute for _, minute in stream_sink.applied] == list(range(-60, last_current_minute))
    stream_sink.applied.clear()

    deploy_consumer("Every").run()

    assert [item["minute"] for _, item in stream_sink.applied] == list(range(deployed_minute))


@pytest.mark.parametrize("name", ["ItemFilter", "Direct"])
def test_start_time_combines_with_filters_and_does_not_limit_a_resync(
    deploy_consumer, table, stream_sink, stream_clock, name
):
    put_product(table, "before")
    stream_clock.sleep(HOUR)
    put_product(table, "after")
    table.put({"id": "user#after", "entity": "user"})
    consumer = deploy_consumer(name)
    consumer.run()
    assert list(stream_sink.items) == ["product#after"]

    consumer.resync()
    assert sorted(stream_sink.items) == ["product#after", "product#before"]


@pytest.mark.parametrize("name", ["Every", "ItemFilter", "Direct"])
def test_a_record_after_start_time_is_parked_and_replayed(deploy_consumer, table, stream_sink, name):
    consumer = deploy_consumer(name)  # The kit advances its clock to `start_time`.
    stream_sink.poison("product#a")
    put_product(table, "a")
    consumer.run()
    stream_sink.restore()
    assert consumer.replay() == {"product#a": "healed"}
    assert stream_sink.items == table.items()


def test_a_record_after_start_time_that_exceeds_max_record_age_is_not_skipped(
    deploy_consumer, table, stream_sink, stream_clock
):
    put_product(table, "before")
    stream_clock.sleep(HOUR)
    put_product(table, "after")
    stream_clock.sleep(22 * HOUR)
    consumer = deploy_consumer("Every")
    consumer.run(120)
    assert [record.fate for record in consumer.poller.history] == ["filtered", "abandoned"]
    assert [*consumer.parked, *stream_sink.items] == ["product#after"]


def test_rescued_records_are_subject_to_filters_but_not_to_start_time(template):
    simulator = Simulator("LATEST_STATE", filters=MappingSettings.from_template(template, "DirectMapping").filters)
    simulator.time = START - HOUR
    records = [["RetryAttemptsExhausted", simulator.put_item(item_id, 1)] for item_id in ("product#a", "user#a")]
    request = {"action": "rescued", "records": records, "finished_batches": []}
    invoke_replay_function(simulator, request, may_supply_records=True)
    assert list(simulator.read_states()) == ["product#a"]
