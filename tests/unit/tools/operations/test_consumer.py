"""The Python API of a deployed consumer, on a `ModelConsumer`."""

import tracemalloc

import pytest

from resilient_stream_runtime import record_handler
from resilient_stream_runtime.store import SequenceState, build_item_sequence_id
from resilient_stream_runtime.store.serialization import serialize_state
from resilient_stream_runtime.store.state import DirtyMarker
from resilient_stream_tools.operations import BadRequest, Selection, Status
from tests.support.cli_harness import CliHarness


@pytest.fixture
def operator(create_consumer, stream_sink):
    return CliHarness(create_consumer(record_handler(stream_sink.apply)))


def test_replay_and_discard_take_effect_before_their_results_are_iterated(operator, stream_sink):
    for item_id in ("p", "q"):
        stream_sink.poison(item_id)
        operator.model.table.put({"id": item_id})
    operator.model.run()
    operator.discard(operator.items(Selection(item_ids=[])))
    operator.discard(operator.items(Selection(item_ids=["p"])))
    stream_sink.restore()

    results = operator.replay(operator.items())

    assert (operator.model.parked, list(stream_sink.items)) == ({}, ["q"])
    assert [(item.item_id, outcome.status) for item, outcome in results] == [("q", "healed")]


@pytest.mark.parametrize(
    "invalid_call",
    [
        lambda operator: operator.items(Selection(cause="")),
        lambda operator: operator.items(Selection(item_ids="p1")),
        lambda operator: operator.replay([], rate=float("nan")),
        lambda operator: operator.replay([], rate=0),
        lambda operator: operator.discard([], everything=True, while_failing=True),
    ],
)
def test_invalid_arguments_are_rejected(operator, invalid_call):
    with pytest.raises(BadRequest):
        invalid_call(operator)


@pytest.mark.slow
def test_memory_does_not_grow_with_the_backlog(operator, monkeypatch):
    outcome = {"status": "busy", "cause": None, "discarded": 0}
    operator.request = lambda request: {"outcomes": dict.fromkeys(request.sequence_ids, outcome)}

    def measure_peak_bytes(item_count):
        states = (
            SequenceState(build_item_sequence_id(f"p{index}"), f"p{index}", {}, index, dirty=DirtyMarker(is_set=True))
            for index in range(item_count)
        )
        monkeypatch.setattr(operator.store._backend, "scan_index", lambda: map(serialize_state, states))
        tracemalloc.start()
        try:
            results = operator.replay(operator.oldest(Selection()).items, rate=10**9)
            assert sum(1 for _ in results) == results.statuses[Status.BUSY] == item_count
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    measure_peak_bytes(1000)  # The first call also allocates caches that are filled once.
    assert measure_peak_bytes(8000) < 1.2 * measure_peak_bytes(1000)
