"""Following docs/guides/leave.md loses nothing, and a store that is left behind is never replayed unasked."""

import pytest
from aws_cdk import aws_dynamodb as dynamodb

from resilient_stream_runtime import PoisonRecord, record_handler
from tests.support import apps
from tests.support.cli_harness import CliHarness
from tests.support.manual import read_example
from tests.support.workloads import MINUTE


def synthesize_template(add_consumer):
    stack = apps.create_stack()
    table = apps.create_table(stack, stream=dynamodb.StreamViewType.NEW_AND_OLD_IMAGES)
    add_consumer(stack, table, apps.create_function(stack))
    return apps.SynthesizedStack(stack).template


def synthesize_consumer(construct_id, *, has_retained_store=False):
    def add_consumer(stack, table, function):
        store = dynamodb.Table.from_table_name(stack, "Retained", "retained") if has_retained_store else None
        apps.create_consumer(stack, construct_id, table=table, function=function, dead_letter_table=store)

    return synthesize_template(add_consumer)


def add_plain_mapping(_stack, table, function):
    exec(read_example("leave-for-a-plain-mapping"), {"products": table, "indexer": function})


@pytest.fixture(scope="module")
def templates():
    return {
        "first": synthesize_consumer("SearchSync"),
        "plain": synthesize_template(add_plain_mapping),
        "same name": synthesize_consumer("SearchSync", has_retained_store=True),
        "renamed": synthesize_consumer("Renamed", has_retained_store=True),
    }


@pytest.fixture
def consumer(templates, stream_consumer, stream_sink):
    """Its store has the changes 1 and 2 of the item "p", and the sink still rejects them."""
    consumer = stream_consumer(record_handler(stream_sink.apply), templates["first"])
    stream_sink.poison("p", error=PoisonRecord)
    put_values(consumer, 1, 2)
    consumer.run(3 * MINUTE)
    return consumer


def put_values(consumer, *values):
    for n in values:
        consumer.table.put({"id": "p", "n": n})
    consumer.run(1)


def list_applied_values(sink):
    return [item["n"] for _, item in sink.applied]


def get_stream_mapping(template):
    properties = {key: resource.get("Properties", {}) for key, resource in template["Resources"].items()}
    (logical_id,) = (key for key in properties if "StartingPosition" in properties[key])
    return logical_id, properties[logical_id]


def test_the_plain_mapping_updates_the_constructs_mapping_without_replacing_it(templates):
    (old_id, old), (new_id, new) = (get_stream_mapping(templates[name]) for name in ("first", "plain"))

    assert (new_id, new["EventSourceArn"], new["StartingPosition"]) == (
        old_id,
        old["EventSourceArn"],
        old["StartingPosition"],
    )
    assert (new["FunctionName"]["Ref"].startswith("Theirs"), new["Enabled"]) == (True, True)


def test_following_the_guide_delivers_every_change_once_and_in_order(consumer, templates, stream_sink):
    operator = CliHarness(consumer)
    consumer.poller.enabled = False
    put_values(consumer, 3)
    consumer.run(15 * MINUTE)

    stream_sink.restore()
    operator.run_command("replay --all", exit_code=0)
    assert operator.list_item_ids() == []
    put_values(consumer, 4)

    consumer.deploy(templates["plain"])
    consumer.poller.enabled = True
    put_values(consumer, 5)
    consumer.run(MINUTE)

    assert (list_applied_values(stream_sink), consumer.relay_function) == ([1, 2, 3, 4, 5], None)


@pytest.mark.parametrize("name", ["same name", "renamed"])
def test_dead_letters_of_a_removed_consumer_are_sent_only_on_request(consumer, templates, stream_sink, name):
    consumer.deploy(templates["plain"])
    stream_sink.restore()
    put_values(consumer, 3)
    consumer.run(10 * MINUTE)

    consumer.deploy(templates[name])
    put_values(consumer, 4)
    consumer.run(10 * MINUTE)

    assert (list_applied_values(stream_sink), consumer.parked["p"].kept) == ([3, 4], 2)
    operator = CliHarness(consumer)
    assert "1 skipped: newer changes may have overtaken" in operator.run_command("replay --all", exit_code=1)
    assert consumer.replay("p", overtaken=True) == {"p": "rewound"}


def test_dead_letters_from_before_a_manual_bypass_are_sent_only_on_request(consumer, stream_sink):
    consumer.faults.relay_bypassed = True
    stream_sink.restore()
    put_values(consumer, 3)
    consumer.run(2 * MINUTE)
    consumer.faults.relay_bypassed = False
    consumer.run(10 * MINUTE)

    assert (list_applied_values(stream_sink), consumer.replay("p")) == ([3], {"p": "overtaken"})


@pytest.mark.parametrize("name", ["first", "same name", "renamed"])
def test_a_deployment_without_a_gap_needs_no_operator(consumer, templates, stream_sink, name):
    consumer.deploy(templates[name])
    stream_sink.restore()
    put_values(consumer, 3)
    consumer.run(10 * MINUTE)

    assert (list_applied_values(stream_sink), consumer.parked) == ([1, 2, 3], {})
