"""Records that a caller supplies in its request, as `rescue` does."""

import json

import pytest

from tests.support.scenarios import get_log_lines, invoke_replay_function
from tests.support.simulator import Simulator


@pytest.mark.parametrize("may_supply_records", [False, True])
def test_supplying_records_needs_its_own_grant_and_is_logged(may_supply_records):
    simulator = Simulator("EVERY_CHANGE")
    request = {
        "action": "rescued",
        "records": [["Any", simulator.put_item("item", 1)]],
        "finished_batches": [],
        "by": "Ops",
    }

    invoke_replay_function(simulator, request, may_supply_records=may_supply_records)

    message = "storing a supplied record" if may_supply_records else "refused supplied records"
    assert [line["by"] for line in get_log_lines(simulator, message)] == ["Ops"]
    assert bool(simulator.read_states()) == may_supply_records


def test_a_queue_message_cannot_supply_records():
    simulator = Simulator("EVERY_CHANGE")
    record = simulator.put_item("item", 1)
    forged = record | {"dynamodb": record["dynamodb"] | {"NewImage": {"id": {"S": "item"}, "n": {"N": "999"}}}}
    document = json.loads(simulator.abandon_records(record, pointer=True)) | {
        "payload": json.dumps({"Records": [forged]})
    }

    simulator.start_intake(json.dumps(document)).finish()
    simulator.start_replay("item", overtaken=True).finish()

    assert simulator.sink.items == simulator.table.items()


def test_a_request_that_is_repeated_after_a_crash_stores_no_duplicates():
    simulator = Simulator("EVERY_CHANGE")
    records = [["RecordAgeExceeded", simulator.put_item("p", n)] for n in range(2)]
    request = {"action": "rescued", "records": records, "finished_batches": ["batch"]}
    simulator.start_replay_function(request, may_supply_records=True).run_to("after store commit")
    assert invoke_replay_function(simulator, request, may_supply_records=True) == {"stored": 0}
    assert simulator.read_states()["p"].abandoned.entry_count == 2
