"""The events in which replay delivers dead letters: their fields, their size and their rate."""

import threading

import pytest

from resilient_stream_runtime import Delivery, PoisonRecord
from resilient_stream_runtime.clock import Clock
from resilient_stream_runtime.model.record import StreamRecord
from resilient_stream_runtime.store import DeadLetter
from resilient_stream_tools.testing import Outcome, stream_record
from resilient_stream_tools.testing.function import ACCOUNT_THROTTLE
from tests.support.recording_sink import STYLES
from tests.support.scenarios import (
    ERROR_CAUSE,
    await_statuses,
    clear_failure,
    generate_item_ids,
    get_metric_values,
    ingest_abandoned,
    inject_failure,
    inject_hang,
    park_dirty,
    park_items,
    park_ordered,
    record_event_fields,
    run_scheduled_replays,
)
from tests.support.simulator import COMPOSITE_KEY_NAMES, Simulator


@pytest.mark.parametrize("style", STYLES)
def test_one_bad_item_does_not_fail_the_others_of_its_batch(style):
    simulator = Simulator("LATEST_STATE", style=style)
    ingest_abandoned(simulator, *(simulator.put_item(item_id, 1) for item_id in generate_item_ids("p", 40)))
    inject_failure(simulator, PoisonRecord("no price"), lambda change: change.id == "p7")

    run_scheduled_replays(simulator)

    assert list(simulator.read_states()) == ["p7"]
    assert len(simulator.sink.items) == 39
    assert (get_metric_values(simulator, "Backlog"), sum(get_metric_values(simulator, "Replayed"))) == ([1], 39)


@pytest.mark.parametrize("style", STYLES)
def test_an_item_that_hangs_the_handler_is_isolated(style):
    simulator = Simulator("LATEST_STATE", style=style)
    ingest_abandoned(simulator, *(simulator.put_item(item_id, 1) for item_id in generate_item_ids("p", 30)))
    inject_hang(simulator, lambda change: change.id == "p7")
    run_scheduled_replays(simulator, 20)
    assert list(simulator.read_states()) == ["p7"]


def test_the_fields_of_a_replay_event_depend_on_its_entry_types_and_ordering_keys():
    simulator = Simulator("EVERY_CHANGE", keys=COMPOSITE_KEY_NAMES)
    event_fields = record_event_fields(simulator)
    park_ordered(simulator, [simulator.put_item("a|1", 1)], ERROR_CAUSE)
    park_ordered(simulator, [simulator.put_item("b|1", 1)], ERROR_CAUSE, partition_key="pk")
    ingest_abandoned(simulator, simulator.put_item("c|1", 1))
    park_dirty(simulator, [simulator.put_item("d|1", 1)], ERROR_CAUSE)
    park_ordered(simulator, [simulator.put_item("e|1", 1)], ERROR_CAUSE)
    for key_ids in (["a|1", "b"], ["c"], ["e|1"], ["d|1"]):
        simulator.start_replay(*key_ids).finish()
    replay_fields = {"resilientStreamReplay": {"delivery": "EVERY_CHANGE"}}
    assert event_fields == [
        *(replay_fields | {"resilientStreamOrderBy": attributes} for attributes in (["pk"], ["pk"], ["pk", "sk"])),
        {"resilientStreamReplay": {"delivery": "LATEST_STATE"}, "resilientStreamDelivery": "LATEST_STATE"},
    ]


def test_an_event_for_a_collection_and_an_item_is_ordered_by_the_partition_key():
    """The sort key's name precedes the partition key's, so the order of the names does not identify either."""
    simulator = Simulator("EVERY_CHANGE", keys=COMPOSITE_KEY_NAMES)
    simulator.table.keys, simulator.table.key_types = ("pk", "by"), {"pk": "S", "by": "S"}
    first, second = (stream_record({"by": "x", "pk": value}, new={"n": 1}) for value in "ab")
    park_ordered(simulator, [first])
    park_ordered(simulator, [second], partition_key="pk")
    event_fields = record_event_fields(simulator)
    simulator.start_scheduled_run().finish()
    assert [fields["resilientStreamOrderBy"] for fields in event_fields] == [["pk"]]


def test_a_sequence_that_keeps_growing_is_reported_as_draining_after_three_more_rounds():
    simulator = Simulator("EVERY_CHANGE")
    park_ordered(simulator, [simulator.put_item("hot", simulator.tick())], ERROR_CAUSE)
    replay = simulator.start_replay("hot")
    while not replay.dead:
        if replay.step().at == "after invoke":
            simulator.start_batch(simulator.put_item("hot", simulator.tick())).finish()
    assert (await_statuses(replay), len(simulator.event_record_counts)) == (["draining"], 4)


def test_the_rate_limits_dirty_items():
    simulator = Simulator("LATEST_STATE")
    park_items(simulator, item_ids := generate_item_ids("p", 200))
    started_at = simulator.time
    assert set(await_statuses(simulator.start_replay(*item_ids, rate=10))) == {"healed"}
    assert 19 <= simulator.time - started_at < 21


def test_each_ordered_entry_counts_towards_the_rate():
    simulator = Simulator("EVERY_CHANGE")
    park_ordered(simulator, [simulator.put_item("p", n) for n in range(40)], ERROR_CAUSE)
    started_at = simulator.time
    assert await_statuses(simulator.start_replay("p", rate=10)) == ["healed"]
    assert 3 <= simulator.time - started_at < 3.2


def test_the_real_clock_runs_batches_concurrently():
    barrier = threading.Barrier(3, timeout=30)
    assert sorted(Clock().map_concurrently(lambda _: barrier.wait(), "abc", 3)) == [0, 1, 2]


def test_no_event_exceeds_batch_size():
    simulator = Simulator("EVERY_CHANGE")
    park_items(simulator, generate_item_ids("p", 20))
    simulator.deploy_replay(batch_size=7)
    run_scheduled_replays(simulator)
    assert (max(simulator.event_record_counts), simulator.read_states()) == (7, {})


def test_replay_stops_at_the_account_concurrency_limit_and_counts_no_attempt():
    simulator = Simulator("EVERY_CHANGE")
    park_items(simulator, generate_item_ids("p", 300))
    simulator.time += 5
    simulator.get_rejection = lambda: Outcome("throttled", ACCOUNT_THROTTLE)
    started_at = simulator.time
    simulator.start_scheduled_run().finish()
    assert simulator.time - started_at < 5
    states = simulator.read_states().values()
    assert {(state.cause.type, state.retry.attempt_count, state.lease) for state in states} == {
        ("PoisonRecord", 0, None)
    }


@pytest.mark.slow
@pytest.mark.parametrize("delivery", Delivery)
def test_large_items_are_split_across_events(delivery):
    simulator, item_ids = Simulator(delivery), generate_item_ids("p", 20)
    inject_failure(simulator, PoisonRecord)
    for item_id in item_ids:
        simulator.start_batch(simulator.put_item(item_id, 1, text="é" * 199_000)).finish()
    clear_failure(simulator)
    simulator.event_record_counts.clear()

    assert set(await_statuses(simulator.start_replay(*item_ids))) == {"healed"}
    assert simulator.sink.items == simulator.table.items()
    assert max(simulator.event_record_counts) == 2


@pytest.mark.parametrize(
    ("is_size_known", "item_bytes", "items_per_read", "items_per_event"),
    [
        (True, 10, [9], [9]),
        (False, 10, [4, 4, 1], [9]),
        (True, 300_000, [3] * 3, [3] * 3),
        (False, 100_000, [4, 4, 1], [8, 1]),
    ],
)
def test_items_are_read_and_sent_in_chunks_of_about_a_megabyte(
    is_size_known, item_bytes, items_per_read, items_per_event
):
    simulator, item_ids, read_sizes = Simulator("LATEST_STATE"), generate_item_ids("p", 9), []
    for item_id in item_ids:
        record = StreamRecord(simulator.put_item(item_id, 1, text="x" * item_bytes))
        dead_letter = DeadLetter.create_dirty(record, ERROR_CAUSE)
        simulator.store.park([dead_letter if is_size_known else dead_letter._replace(item_bytes=0)])
    simulator.on_items_read = lambda keys: read_sizes.append(len(keys))
    assert set(await_statuses(simulator.start_replay(*item_ids))) == {"healed"}
    # Each item is sent as an INSERT and a MODIFY, and is read again after its event.
    assert simulator.event_record_counts == [2 * item_count for item_count in items_per_event]
    assert sorted(read_sizes) == sorted(items_per_read + items_per_event)
    assert simulator.sink.items == simulator.table.items()
