"""What one invocation of the relay delivers, parks and logs."""

import json
import random

import pytest

from resilient_stream_runtime import Delivery, PoisonRecord
from resilient_stream_tools.testing import stream_record
from tests.support.recording_sink import STYLES
from tests.support.scenarios import (
    NO_FAILURES,
    deliver_batch,
    generate_item_ids,
    get_log_lines,
    get_metric_values,
    inject_failure,
    invoke_relay,
    load_ordered_records,
    record_event_fields,
)
from tests.support.simulator import COMPOSITE_KEY_NAMES, Simulator


@pytest.mark.parametrize("style", STYLES)
def test_under_every_change_a_failure_blocks_only_the_later_changes_of_its_item(style):
    simulator = Simulator("EVERY_CHANGE", style=style)
    inject_failure(simulator, PoisonRecord, lambda change: change.new["n"] == 2)
    records = [simulator.put_item(item_id, n) for n, item_id in enumerate("pppqpq", 1)]

    simulator.start_batch(*records[:4]).finish()
    simulator.start_batch(*records[4:]).finish()

    assert {item_id: item["n"] for item_id, item in simulator.sink.items.items()} == {"p": 1, "q": 6}
    assert load_ordered_records(simulator, "p") == [records[1], records[2], records[4]]
    assert [get_metric_values(simulator, name) for name in ("Parked", "Held", "Applied")] == [[1], [1, 1], [2, 1]]


def test_latest_state_delivers_the_last_change_of_each_item():
    simulator = Simulator("LATEST_STATE")

    assert deliver_batch(simulator, *"abacb") is None

    assert [len(simulator.sink.received[item_id]) for item_id in "abc"] == [1, 1, 1]
    assert simulator.sink.items == simulator.table.items()
    assert (get_metric_values(simulator, "Applied"), get_metric_values(simulator, "Folded")) == ([3], [2])


def test_a_live_event_under_every_change_equals_the_event_that_lambda_would_send():
    simulator, events = Simulator("EVERY_CHANGE"), []
    simulator.handler = lambda event, context: events.append(event)
    simulator.deploy_replay(batch_size=2)
    records = [simulator.put_item(item_id, n) for n, item_id in enumerate("aba")]
    simulator.start_batch(*records).finish()
    assert events == [{"Records": records[:2]}, {"Records": records[2:]}]


def test_an_empty_event_is_acknowledged():
    assert Simulator("EVERY_CHANGE").start_batch().finish().result == NO_FAILURES


@pytest.mark.parametrize(("keys", "item_id", "describe_count"), [(COMPOSITE_KEY_NAMES, "a|1", 1), (("id",), "a", 0)])
def test_the_table_is_described_once_and_only_if_it_has_a_sort_key(keys, item_id, describe_count):
    simulator, step_labels = Simulator("LATEST_STATE", keys=keys), []
    event_fields, relay = record_event_fields(simulator), simulator.create_relay()
    simulator.step = step_labels.append
    for n in range(2):
        invoke_relay(simulator, relay, [simulator.put_item(item_id, n)])
    assert step_labels.count("before table get_key_types") == describe_count
    assert event_fields[0] == {"resilientStreamDelivery": "LATEST_STATE"}


@pytest.mark.slow
@pytest.mark.parametrize("delivery", Delivery)
def test_a_batch_of_10000_bad_records_is_parked_in_one_invocation(delivery):
    def reject_change(change):
        raise PoisonRecord(f"{change.id} has no price")

    simulator = Simulator(delivery)
    simulator.sink.fault_hook = reject_change
    assert deliver_batch(simulator, *generate_item_ids("p", 10_000)) is None
    assert len(simulator.event_record_counts) == 100
    labels = [state.cause.label for state in simulator.read_states().values()]
    assert labels == ["PoisonRecord: * has no price"] * 10_000


def test_a_6_mb_event_with_two_400_kb_images_per_record_is_parked_completely():
    simulator, rng = Simulator("EVERY_CHANGE"), random.Random(0)
    images = [{"v": rng.randbytes(399_000)} for _ in range(6)]
    records = [stream_record({"id": "p"}, new=images[0])]
    records += [stream_record({"id": "p"}, old=images[index], new=images[index + 1]) for index in range(5)]
    assert len(json.dumps(records)) > 5_800_000
    inject_failure(simulator, PoisonRecord)

    assert simulator.start_batch(*records).finish().result == NO_FAILURES
    assert load_ordered_records(simulator, "p") == records


def test_the_log_contains_no_item_data():
    simulator, item_id = Simulator("EVERY_CHANGE", style="plain"), "secret\n\x1b[2J"
    simulator.sink.fault_hook = lambda change: int(change.new["card"])
    simulator.start_batch(record := simulator.put_item(item_id, 1, card="4111-1111")).finish()

    (line,) = get_log_lines(simulator, "record failed")
    assert (line["cause"], line["outcome"]) == ("ValueError", "parked")
    assert line["sequence_number"] == record["dynamodb"]["SequenceNumber"]
    assert "secret" not in "".join(simulator.log_lines)
    assert "4111" not in "".join(simulator.log_lines)
    assert "4111" in simulator.read_states()[item_id].cause.message
