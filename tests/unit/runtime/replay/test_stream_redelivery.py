"""A redelivery enqueues a period of the stream behind a closed gate, and survives the loss of its driver."""

import json
from itertools import count
from unittest.mock import Mock

import pytest

from resilient_stream_runtime.model.item_filter import ItemFilter
from resilient_stream_runtime.replay import requests
from resilient_stream_runtime.replay.requests import ContinueRedelivery, Pause, PreviewRedelivery, StartRedelivery
from resilient_stream_runtime.replay.stream_redelivery import scanner
from tests.support.scenarios import (
    ERROR_CAUSE,
    NO_FAILURES,
    get_log_lines,
    get_received_values,
    inject_store_failure,
    load_ordered_records,
    park_dirty,
    park_ordered,
    run_scheduled_replays,
    send_request,
)
from tests.support.simulator import COMPOSITE_KEY_NAMES, FUNCTION_TIMEOUT, Simulator

WAIT_SECONDS = FUNCTION_TIMEOUT + 35


def write_changes(simulator, item_id, values):
    """Write a change each second, and return the records."""
    records = []
    for value in values:
        records.append(simulator.put_item(item_id, value))
        simulator.time += 1
    return records


def redeliver(simulator, since, **options):
    progress = send_request(simulator, StartRedelivery(since, **options))
    while not progress["is_done"]:
        simulator.time = max(simulator.time, progress["ready_at"])
        progress = send_request(simulator, ContinueRedelivery())
    return progress


def count_entries(simulator):
    return {item_id: state.dead_letter_count for item_id, state in simulator.read_states().items()}


@pytest.mark.parametrize("page_size", [1, 2, 1000])
def test_changes_since_the_time_are_delivered_again_in_order_across_splits(page_size):
    simulator = Simulator("EVERY_CHANGE", falling_sequence_numbers=True)
    simulator.failures.page_size = page_size
    write_changes(simulator, "p", [1, 2])
    since = simulator.time
    for values in [3, 4], [5], [6, 7]:
        write_changes(simulator, "p", values)
        for shard in simulator.stream.open_shards:
            simulator.stream.split(shard)
    progress = redeliver(simulator, since, expected_count=5, caller="operator")
    assert progress == progress | {"since": since, "enqueued_count": 5, "expected_count": 5, "is_trimmed": False}
    assert (progress["is_busy"], simulator.store.gate.read().closed_at) == (False, 0)
    assert simulator.read_states()["p"].cause[:2] == ("held", "Redelivered")
    run_scheduled_replays(simulator)
    assert get_received_values(simulator) == [3, 4, 5, 6, 7]
    assert [line["by"] for line in get_log_lines(simulator, "starting a redelivery")] == ["operator"]


def test_a_change_with_an_earlier_time_is_not_skipped_once_its_shard_has_started():
    simulator = Simulator("EVERY_CHANGE")
    simulator.failures.page_size, since = 1, simulator.time
    for value, offset in (1, -1), (2, 0), (3, -1), (4, 0):
        simulator.time = since + offset
        simulator.put_item("p", value)
    assert redeliver(simulator, since)["enqueued_count"] == 3


def test_nothing_is_enqueued_until_running_invocations_have_ended_and_later_writes_are_left_to_the_relay():
    simulator = Simulator("EVERY_CHANGE")
    since = simulator.time
    progress = send_request(simulator, StartRedelivery(since))
    assert progress["ready_at"] == pytest.approx(since + WAIT_SECONDS, abs=0.1)
    write_changes(simulator, "p", range(WAIT_SECONDS - 1))
    assert (send_request(simulator, ContinueRedelivery())["is_done"], count_entries(simulator)) == (False, {})
    simulator.time += 2
    assert (send_request(simulator, ContinueRedelivery())["is_done"], count_entries(simulator)) == (True, {"p": 17})


def test_the_relay_neither_delivers_nor_parks_during_a_redelivery():
    simulator = Simulator("EVERY_CHANGE")
    send_request(simulator, StartRedelivery(simulator.time))
    (record,) = write_changes(simulator, "p", [1])
    simulator.time += simulator.max_record_age
    started_at, response = simulator.time, simulator.start_batch(record).finish().result
    assert response == {"batchItemFailures": [{"itemIdentifier": record["dynamodb"]["SequenceNumber"]}]}
    assert (round(simulator.time - started_at), simulator.event_record_counts, count_entries(simulator)) == (
        240,
        [],
        {},
    )


def test_a_waiting_relay_continues_behind_the_redelivered_changes():
    simulator = Simulator("EVERY_CHANGE")
    since = simulator.time
    records = write_changes(simulator, "p", [1, 2, 3])
    send_request(simulator, StartRedelivery(since))
    relay = simulator.start_batch(records[2]).run_to("after store query").run_to("after store query")
    redeliver(simulator, since)
    assert (relay.finish().result, get_received_values(simulator)) == (NO_FAILURES, [1, 2, 3, 3])


@pytest.mark.parametrize("is_mid_batch", [False, True])
def test_a_redelivery_starts_at_the_oldest_record_that_a_relay_has_waiting(is_mid_batch):
    simulator = Simulator("EVERY_CHANGE")
    simulator.deploy_replay(batch_size=1)
    records = write_changes(simulator, "p", [1, 2, 3, 4])
    since, relay = simulator.time - 1, simulator.start_batch(*records[1:])
    if is_mid_batch:
        relay.run_to("after invoke")
    send_request(simulator, StartRedelivery(since, new_event_ids=True))
    simulator.time += 5
    relay.run_to("after store commit")
    assert redeliver(simulator, since, new_event_ids=True)["since"] == since
    entries = load_ordered_records(simulator, "p")
    assert (entries[:2], len(entries)) == (records[1:3], 3)
    assert entries[2] == records[3] | {"eventID": entries[2]["eventID"]} != records[3]
    assert redeliver(simulator, since)["enqueued_count"] == 1
    assert list(simulator.backend.partitions["redelivery"]) == ["job"]


@pytest.mark.parametrize(("concurrency_limit", "is_refused"), [(0, False), (3, True), (4, False)])
@pytest.mark.parametrize("request_type", [Pause, StartRedelivery])
def test_the_gate_stays_open_if_waiting_relays_could_use_all_concurrency(request_type, concurrency_limit, is_refused):
    simulator = Simulator("EVERY_CHANGE", shard_count=3)
    request = Pause(live=True) if request_type is Pause else StartRedelivery(simulator.time)
    response = send_request(simulator, request._replace(concurrency_limit=concurrency_limit))
    assert ("Up to 3 relays would wait" in str(response)) == is_refused
    assert (simulator.store.gate.read().closed_at == 0) == is_refused


def test_the_gate_stays_open_if_the_shards_cannot_be_counted():
    simulator = Simulator("EVERY_CHANGE", shard_count=3)
    simulator.deployment.count_concurrent_batches = Mock(side_effect=TimeoutError)
    request = StartRedelivery(simulator.time, concurrency_limit=2)
    assert isinstance(simulator.start_replay_function(requests.to_event(request)).finish().result, TimeoutError)
    assert simulator.store.gate.read().closed_at == 0


@pytest.mark.parametrize(
    ("order_by", "item_ids", "expected_counts"),
    [
        ("PARTITION_KEY", [], {"a": 2, "b": 1}),
        ("PARTITION_KEY", ["a"], {"a": 2}),
        ("PARTITION_KEY", ["a|2"], {"a": 1}),
        ("ITEM", ["a", "b|a"], {"a|1": 1, "a|2": 1, "b|a": 1}),
    ],
)
def test_keys_select_items_or_collections(order_by, item_ids, expected_counts):
    simulator = Simulator("EVERY_CHANGE", keys=COMPOSITE_KEY_NAMES, order_by=order_by)
    since = simulator.time
    for item_id in "a|1", "a|2", "b|a":
        simulator.put_item(item_id, 1)
    redeliver(simulator, since, sequence_ids=simulator.build_sequence_ids(*item_ids))
    assert count_entries(simulator) == expected_counts


def test_a_change_joins_the_sequence_that_already_blocks_its_item():
    simulator = Simulator("EVERY_CHANGE", keys=COMPOSITE_KEY_NAMES)
    since = simulator.time
    park_ordered(simulator, [simulator.put_item("a|1", 1)], ERROR_CAUSE)
    redeliver(simulator, since)
    assert (count_entries(simulator), simulator.read_states()["a|1"].cause) == ({"a|1": 2}, ERROR_CAUSE)


def test_the_preview_counts_what_the_filters_select_and_writes_nothing():
    simulator = Simulator("EVERY_CHANGE", filters=[json.dumps({"eventName": ["MODIFY"]})])
    since, simulator.failures.page_size = simulator.time, 1
    records = write_changes(simulator, "p", [1, 2, 3])
    read_page, simulator.backend.commit = simulator.failures.read_page, None
    simulator.failures.read_page = lambda *arguments: (
        setattr(simulator, "time", simulator.time + 3) or read_page(*arguments)
    )
    responses = [send_request(simulator, PreviewRedelivery(since))]
    while not responses[-1]["scan"]["is_done"]:
        responses.append(send_request(simulator, PreviewRedelivery(since, scan=responses[-1]["scan"])))
    assert [response["scan"]["scanned_count"] for response in responses] == [2, 3, 3]
    scan, size = responses[-1]["scan"], sum(record["dynamodb"]["SizeBytes"] for record in records[1:])
    assert (scan["selected_count"], scan["selected_bytes"], responses[0]["wait_seconds"]) == (2, size, WAIT_SECONDS)


@pytest.mark.parametrize("new_event_ids", [False, True])
def test_after_an_error_in_any_request_the_schedule_finishes_with_nothing_skipped(new_event_ids):
    for failing_index in count():
        simulator, indexes = Simulator("EVERY_CHANGE"), count()
        since, simulator.failures.page_size = simulator.time, 2
        original_ids = {record["eventID"] for record in write_changes(simulator, "p", [1, 2, 3])}
        send_request(simulator, StartRedelivery(since, new_event_ids=new_event_ids))
        simulator.time += WAIT_SECONDS
        inject_store_failure(simulator, lambda: next(indexes) == failing_index)  # noqa: B023
        send_request(simulator, ContinueRedelivery())
        inject_store_failure(simulator, lambda: False)
        run_scheduled_replays(simulator, 7)
        assert get_received_values(simulator) in ([1, 2, 3], [1, 2, 1, 2, 3], [1, 2, 3, 3])
        event_ids = {change.raw["eventID"] for change, _ in simulator.sink.log}
        assert (len(event_ids), event_ids.isdisjoint(original_ids)) == (3, new_event_ids)
        if next(indexes) <= failing_index:
            break
    assert failing_index > 10


def test_only_one_invocation_enqueues_at_a_time():
    simulator = Simulator("EVERY_CHANGE")
    since = simulator.time
    write_changes(simulator, "p", [1, 2])
    send_request(simulator, StartRedelivery(since))
    simulator.time += WAIT_SECONDS
    scheduled_run = simulator.start_scheduled_run().run_to("before failures read_page")
    assert (send_request(simulator, ContinueRedelivery())["is_busy"], count_entries(simulator)) == (True, {})
    scheduled_run.finish()
    assert get_received_values(simulator) == [1, 2]


def test_records_that_expire_before_they_are_read_are_reported():
    simulator = Simulator("EVERY_CHANGE")
    since, simulator.failures.page_size = simulator.time, 1
    write_changes(simulator, "p", [1, 2])
    send_request(simulator, StartRedelivery(since))
    simulator.time += WAIT_SECONDS
    step = simulator.start_replay_function({"action": "continue_redelivery"}).run_to("after failures read_page")
    del simulator.stream.shards[0].entries[0]
    assert step.finish().result["is_trimmed"]


def test_under_latest_state_the_changed_items_are_marked_dirty_with_no_wait():
    simulator = Simulator("LATEST_STATE")
    simulator.item_filter = ItemFilter(json.dumps([{"dynamodb": {"Keys": {"id": {"S": ["old", "p", "q", "bad"]}}}}]))
    write_changes(simulator, "old", [1])
    since = simulator.time
    for item_id in "p", "p", "q", "filtered":
        simulator.put_item(item_id, simulator.tick())
    simulator.delete_item("q")
    park_dirty(simulator, [simulator.put_item("bad", 1)], ERROR_CAUSE)
    assert send_request(simulator, PreviewRedelivery(since))["wait_seconds"] == 0
    assert send_request(simulator, StartRedelivery(since))["is_done"]
    states = simulator.read_states()
    assert {key: state.cause.type for key, state in states.items() if state.dirty} == {
        "p": "Redelivered",
        "q": "Redelivered",
        "bad": "KeyError",
    }
    assert simulator.store.gate.read().redelivery_id == ""


def test_a_request_continues_the_same_redelivery_and_cannot_replace_another():
    simulator = Simulator("EVERY_CHANGE")
    since = simulator.time
    assert send_request(simulator, ContinueRedelivery()) == {}
    first_id = send_request(simulator, StartRedelivery(since))["id"]
    for request in (
        StartRedelivery(since - 1),
        StartRedelivery(since, simulator.build_sequence_ids("p")),
        StartRedelivery(since, new_event_ids=True),
    ):
        assert "since 2027-01-15T08:00:00Z is in progress" in str(send_request(simulator, request))
    assert redeliver(simulator, since)["id"] == first_id
    assert redeliver(simulator, since)["id"] != first_id


@pytest.mark.parametrize(
    ("offset", "key_count", "expected_message"),
    [
        (-86_400 + 300 + WAIT_SECONDS - 1, 0, "the earliest time is 2027-01-14T08:06:45Z"),
        (6, 0, "2027-01-15T08:00:06Z is in the future"),
        (0, 5001, "at most 5,000 keys"),
    ],
)
@pytest.mark.parametrize("request_type", [PreviewRedelivery, StartRedelivery])
def test_an_impossible_request_is_refused_and_closes_nothing(request_type, offset, key_count, expected_message):
    simulator = Simulator("EVERY_CHANGE")
    error = send_request(simulator, request_type(simulator.time + offset, list(map(str, range(key_count)))))
    assert (type(error), expected_message in str(error)) == (scanner.InvalidRedelivery, True)
    assert simulator.store.redeliveries.load() is None


def test_a_stream_with_too_many_shards_is_refused(monkeypatch):
    monkeypatch.setattr(scanner, "MAX_SHARD_COUNT", 2)
    simulator = Simulator("EVERY_CHANGE", shard_count=3)
    assert "has 3 shards, and the limit is 2" in str(send_request(simulator, StartRedelivery(simulator.time)))


def test_an_ordered_redelivery_is_refused_while_the_relay_has_other_settings():
    simulator = Simulator("EVERY_CHANGE")
    simulator.deploy_relay(delivery="LATEST_STATE")
    assert "Finish the deployment" in str(send_request(simulator, StartRedelivery(simulator.time)))
