"""How stored entries are grouped into events."""

from tests.support.scenarios import park_ordered
from tests.support.simulator import Simulator


def test_two_copies_of_a_change_never_share_an_event():
    simulator = Simulator("EVERY_CHANGE")
    first, second = simulator.put_item("p", 1), simulator.put_item("p", 2)
    park_ordered(simulator, [first, first, second, first, second])
    simulator.start_replay("p").finish()
    assert simulator.event_record_counts == [1, 2, 2]
