"""Per-record results that the decorators never return, but a handler in another language can."""

import pytest

from tests.support.simulator import Simulator


def install_handler(simulator, build_results):
    """Respond to the first event with `build_results(event_ids)`, and to later ones with success.

    Return a list that receives, for each event, the `n` attributes of its records.
    """
    events = []

    def handler(event, context):
        records = event["Records"]
        events.append([int(record["dynamodb"]["NewImage"]["n"]["N"]) for record in records])
        event_ids = [record["eventID"] for record in records]
        return {"resilientStream": build_results(event_ids)} if len(events) == 1 else None

    simulator.handler = handler
    return events


def test_change_applied_after_a_failure_of_its_key_is_still_parked():
    simulator = Simulator("EVERY_CHANGE")
    install_handler(simulator, lambda event_ids: {"failed": [{"eventID": event_ids[0], "kind": "poison"}]})
    simulator.start_batch(simulator.put_item("p", 1), simulator.put_item("p", 2)).finish()
    assert simulator.read_states()["p"].ordered.entry_count == 2


def test_change_applied_after_an_untried_change_of_its_key_is_redelivered():
    simulator = Simulator("EVERY_CHANGE")
    events = install_handler(simulator, lambda event_ids: {"untried": [event_ids[1]]})
    simulator.start_batch(simulator.put_item("q", 0), simulator.put_item("p", 1), simulator.put_item("p", 2)).finish()
    assert events == [[0, 1, 2], [1, 2]]


@pytest.mark.parametrize("untried", [slice(None), slice(2)])
def test_an_event_is_halved_if_the_first_of_every_key_is_untried(untried):
    simulator = Simulator("EVERY_CHANGE")
    events = install_handler(simulator, lambda event_ids: {"untried": event_ids[untried]})
    simulator.start_batch(simulator.put_item("p", 1), simulator.put_item("q", 2), simulator.put_item("p", 3)).finish()
    assert (events, simulator.read_states()) == ([[1, 2, 3], [1], [2, 3]], {})
