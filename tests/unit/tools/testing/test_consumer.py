"""The members of `ModelConsumer`, and how it applies its template."""

import json

import pytest

from resilient_stream_runtime import record_handler
from resilient_stream_tools.testing import ModelConsumer
from tests.support.handler_styles import create_raising_handler
from tests.support.stacks import synthesize_templates
from tests.support.workloads import HOUR, put_order_lines


@pytest.fixture
def decorated_handler(stream_sink):
    return record_handler(stream_sink.apply)


@pytest.fixture
def plain_handler(stream_sink):
    return create_raising_handler(stream_sink.apply)


def put_items(consumer, *item_ids, **attributes):
    for item_id in item_ids:
        consumer.table.put({"id": item_id, **attributes})


def test_a_poison_record_is_parked_with_its_cause_and_replayed_after_a_fix(
    create_consumer, stream_sink, decorated_handler
):
    consumer = create_consumer(decorated_handler, name="Latest")
    stream_sink.poison("b")
    put_items(consumer, "a", "b", "c")
    consumer.run()

    assert (list(stream_sink.items), consumer.parked["b"].attempts) == (["a", "c"], 1)
    assert "sink.py" in consumer.parked["b"].cause.traceback
    assert consumer.metrics.total("Parked") == 1
    assert consumer.replay() == {"b": "failing"}

    stream_sink.restore()
    assert consumer.replay("b") == {"b": "healed"}
    assert (stream_sink.items, consumer.parked) == (consumer.table.items(), {})


def test_changes_are_held_behind_a_parked_one_until_it_is_discarded(create_consumer, stream_sink):
    @record_handler(poison=(KeyError,))
    def handler(change):
        stream_sink.upsert(change.id, change.new["n"])

    consumer = create_consumer(handler)
    for attributes in ({"n": 1}, {}, {"n": 3}):
        put_items(consumer, "a", **attributes)
    consumer.run()
    assert consumer.parked["a"].letters == 2

    assert consumer.discard("a") == {"a": "discarded"}
    consumer.run(61)
    assert stream_sink.applied == [("a", 1), ("a", 3)]


def test_resync_sends_items_that_the_stream_did_not_deliver(create_consumer, stream_sink, decorated_handler):
    consumer = create_consumer(decorated_handler, name="Latest")
    consumer.poller.enabled = False
    put_items(consumer, "a", "b", "c")
    assert consumer.resync("b")["synced"] == 1
    assert list(stream_sink.items) == ["b"]
    assert consumer.resync()["synced"] == 3
    assert stream_sink.items == consumer.table.items()


def test_settings_come_from_the_template(create_consumer):
    invocations = []

    def handler(event, context):
        invocations.append(
            (len(event["Records"]), context.get_remaining_time_in_millis(), context.invoked_function_arn[-5:])
        )
        assert event["Records"][0]["dynamodb"]["StreamViewType"] == "NEW_IMAGE"

    consumer = create_consumer(handler, name="Shop/Customized")
    for line in (1, 2, 3):
        consumer.table.put({"id": "a", "line": line})
    consumer.table.delete({"id": "a", "line": 1})
    consumer.run()
    assert invocations == [(2, 9000, ":live"), (1, 9000, ":live")]


def test_a_table_from_another_stack_needs_its_keys(stream_consumer, stream_sink, plain_handler):
    _, cross_stack_template = synthesize_templates()
    with pytest.raises(ValueError, match=r"name its key attributes"):
        stream_consumer(plain_handler, cross_stack_template)
    consumer = stream_consumer(plain_handler, cross_stack_template, keys=["id"])
    stream_sink.poison("a")
    put_items(consumer, "a")
    consumer.run()
    assert list(consumer.parked) == ["a"]


def test_a_template_can_be_a_file(decorated_handler, template, tmp_path):
    path = tmp_path / "Shop.template.json"
    path.write_text(json.dumps(template), encoding="utf-8-sig")
    assert ModelConsumer(decorated_handler, path, name="Customized").poller.settings.retry_attempts == 1
    path.write_text("Resources: {}")
    with pytest.raises(ValueError, match="is not JSON"):
        ModelConsumer(decorated_handler, str(path))


def test_a_template_must_have_exactly_one_matching_consumer(stream_consumer, decorated_handler, template):
    with pytest.raises(ValueError, match=r"12 consumers match .* Shop/Every, Shop/Latest"):
        stream_consumer(decorated_handler, template)
    with pytest.raises(ValueError, match="has no ResilientStreamConsumer"):
        stream_consumer(decorated_handler, {"Resources": {}})


def test_replay_rejects_an_item_that_is_not_parked(create_consumer, decorated_handler):
    with pytest.raises(ValueError, match="not parked"):
        create_consumer(decorated_handler).replay("a")


def test_resync_requires_latest_state_delivery(create_consumer, decorated_handler):
    with pytest.raises(Exception, match=r"needs Delivery\.LATEST_STATE"):
        create_consumer(decorated_handler).resync()


def test_a_misspelled_fault_is_rejected(create_consumer, decorated_handler):
    with pytest.raises(AttributeError):
        create_consumer(decorated_handler).faults.store_donw = True


@pytest.mark.parametrize(("split_collections", "expected_shard_count"), [(False, 1), (True, 8)])
def test_a_partition_key_stays_in_one_shard_unless_split_collections_is_set(
    create_consumer, plain_handler, split_collections, expected_shard_count
):
    consumer = create_consumer(plain_handler, name="Outbox", shards=4, split_collections=split_collections)
    for shard in consumer.stream.open_shards:
        consumer.stream.split(shard)
    put_order_lines(consumer, "a", range(100))
    assert sum(bool(shard.entries) for shard in consumer.stream.shards) == expected_shard_count


def test_a_healthy_consumer_fires_no_alarm_and_makes_only_the_documented_requests(create_consumer, decorated_handler):
    for name in ("Latest", "Every"):
        consumer = create_consumer(decorated_handler, name=name)
        put_items(consumer, *map(str, range(250)))
        consumer.run()
        # A new relay process also reads whether its predecessor reported an outage.
        assert (consumer.requests, consumer.units["write"]) == ({"Query": 1, "BatchGetItem": 1}, 0)
        first_read_units = consumer.units["read"]
        put_items(consumer, *map(str, range(250, 500)))
        consumer.run()
        assert (consumer.requests, consumer.units["read"]) == ({"Query": 2, "BatchGetItem": 1}, first_read_units + 1)
        consumer.run(HOUR)
        assert consumer.fired_alarms() == {}


@pytest.mark.parametrize(
    ("fault", "alarm"),
    [
        ("store_down", "ReplayFailing"),
        ("destination_down", "DestinationFailures"),
        ("intake_stalled", "QueueAge"),
        ("replay_failing", "ReplayFailing"),
        ("schedule_stopped", "ReplayStopped"),
    ],
)
def test_each_fault_fires_its_alarm(create_consumer, stream_sink, plain_handler, fault, alarm):
    for has_fault in (False, True):
        consumer = create_consumer(plain_handler, name="DirectSQS")
        setattr(consumer.faults, fault, has_fault)
        stream_sink.poison("a")
        put_items(consumer, "a")
        consumer.run(HOUR)
        assert (alarm in consumer.fired_alarms()) is has_fault
