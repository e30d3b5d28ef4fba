"""The log lines that record who discarded or supplied which record."""

import pytest

from resilient_stream_runtime import Delivery, PoisonRecord
from resilient_stream_runtime.model.errors import BLOCKED_CAUSE, CauseKind
from resilient_stream_runtime.model.item_ids import compute_key_digest
from resilient_stream_runtime.replay.requests import SupplyRecords, to_event
from tests.support.scenarios import (
    ERROR_CAUSE,
    POISON_CAUSE,
    get_log_lines,
    inject_failure,
    invoke_replay_function,
    park_dirty,
    park_ordered,
)
from tests.support.simulator import Simulator

DISCARD_MESSAGE = "discarding a letter"
SUPPLY_MESSAGE = "storing a supplied record"


def build_audit_line(message, record):
    return {
        "level": "WARNING",
        "message": message,
        "consumer": "Test",
        "by": "operator",
        "key_digest": compute_key_digest("p"),
        "sequence_number": record["dynamodb"]["SequenceNumber"],
    }


def build_discard_line(record, cause):
    return build_audit_line(DISCARD_MESSAGE, record) | {"cause": cause.type, "cause_kind": cause.kind}


@pytest.mark.parametrize("should_erase", [False, True])
@pytest.mark.parametrize("delivery", Delivery)
def test_a_discard_is_logged_with_its_caller_record_and_cause(delivery, should_erase):
    simulator = Simulator(delivery)
    park = park_dirty if delivery is Delivery.LATEST_STATE else park_ordered
    park(simulator, [record := simulator.put_item("p", 1)], ERROR_CAUSE)

    response = simulator.start_discard("p", by="operator", everything=should_erase).finish().result

    assert list(response["outcomes"].values()) == [{"status": "discarded", "cause": None, "discarded": 1}]
    assert get_log_lines(simulator, DISCARD_MESSAGE) == [build_discard_line(record, ERROR_CAUSE)]


def test_an_erasure_logs_each_entry_with_its_own_cause():
    simulator = Simulator("EVERY_CHANGE")
    park_ordered(simulator, [failing := simulator.put_item("p", 1)], ERROR_CAUSE)
    park_ordered(simulator, [blocked := simulator.put_item("p", 2)], BLOCKED_CAUSE)

    response = simulator.start_discard("p", by="operator", everything=True).finish().result

    assert [outcome["discarded"] for outcome in response["outcomes"].values()] == [2]
    expected_lines = [build_discard_line(failing, ERROR_CAUSE), build_discard_line(blocked, BLOCKED_CAUSE)]
    assert get_log_lines(simulator, DISCARD_MESSAGE) == expected_lines


@pytest.mark.parametrize("start_command", [Simulator.start_discard, Simulator.start_discard_while_failing])
def test_an_entry_that_failed_in_replay_is_logged_with_that_failure(start_command):
    simulator = Simulator("EVERY_CHANGE")
    park_ordered(simulator, [record := simulator.put_item("p", 1)], BLOCKED_CAUSE)
    inject_failure(simulator, PoisonRecord)
    simulator.start_replay("p").finish()

    start_command(simulator, "p", by="operator").finish()

    assert get_log_lines(simulator, DISCARD_MESSAGE) == [build_discard_line(record, POISON_CAUSE)]


def test_a_supplied_record_is_logged_only_if_it_matches_the_filters_and_is_new():
    simulator = Simulator("EVERY_CHANGE", filters=['{"dynamodb": {"Keys": {"id": {"S": ["p"]}}}}'])
    first, excluded, second = (simulator.put_item(item_id, n) for n, item_id in enumerate("pqp"))
    for records in ([first, excluded], [first, second]):
        request = SupplyRecords([("RecordAgeExceeded", record) for record in records], [], "operator")
        assert invoke_replay_function(simulator, to_event(request), may_supply_records=True) == {"stored": 1}

    expected_lines = [build_audit_line(SUPPLY_MESSAGE, record) for record in (first, second)]
    assert get_log_lines(simulator, SUPPLY_MESSAGE) == expected_lines
    assert simulator.read_states()["p"].cause[:2] == (CauseKind.ABANDONED, "RecordAgeExceeded")


def test_supplied_records_are_refused_and_logged_without_the_permission():
    simulator = Simulator("EVERY_CHANGE")
    request = SupplyRecords([("RecordAgeExceeded", simulator.put_item("p", 1))], [], "operator")

    error = invoke_replay_function(simulator, to_event(request))

    assert (type(error), simulator.read_states()) == (PermissionError, {})
    assert "grant_supply_records" in str(error)
    (line,) = get_log_lines(simulator, "refused supplied records")
    assert (line["level"], line["by"], line["records"]) == ("WARNING", "operator", 1)
