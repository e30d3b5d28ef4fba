"""Under LATEST_STATE, a mirror that treats INSERT and MODIFY differently ends equal to the table."""

import random
import sqlite3

import pytest
from aws_cdk import aws_lambda as lambda_

from resilient_stream_runtime import Delivery, record_handler
from resilient_stream_tools.testing import default_template
from tests.support.workloads import MINUTE

STATEMENTS = {
    "INSERT": "INSERT OR IGNORE INTO loans VALUES (:id, :state)",
    "MODIFY": "UPDATE loans SET state = :state WHERE id = :id",
    "REMOVE": "DELETE FROM loans WHERE id = :id",
}


class Mirror:
    def __init__(self):
        self.is_failing = False
        self.database = sqlite3.connect(":memory:")
        self.database.execute("CREATE TABLE loans (id TEXT PRIMARY KEY, state TEXT)")

    def execute_statement(self, event_name, item):
        if self.is_failing:
            raise ValueError("the column is missing")
        self.database.execute(STATEMENTS[event_name], item)

    def handle_event(self, event, context):
        for record in event["Records"]:
            change = record["dynamodb"]
            image = change["Keys"] if record["eventName"] == "REMOVE" else change["NewImage"]
            self.execute_statement(record["eventName"], {name: value["S"] for name, value in image.items()})

    def read_items(self):
        return {row[0]: {"id": row[0], "state": row[1]} for row in self.database.execute("SELECT * FROM loans")}


@pytest.fixture
def mirror():
    mirror = Mirror()
    yield mirror
    mirror.database.close()


@pytest.fixture(params=["plain", "decorated"])
def handler(request, mirror):
    decorated = record_handler(lambda change: mirror.execute_statement(change.kind, change.new or change.keys))
    return mirror.handle_event if request.param == "plain" else decorated


@pytest.fixture
def consumer(create_consumer, handler):
    return create_consumer(handler, name="Latest")


def write_states(consumer, *states, item_id="loan"):
    for state in states:
        if state is None:
            consumer.table.delete({"id": item_id})
        else:
            consumer.table.put({"id": item_id, "state": state})


@pytest.mark.parametrize(
    ("first_batch", "second_batch"),
    [
        ([], ["requested", "approved"]),
        (["requested"], [None, "reopened"]),
        (["requested"], ["approved", None, "reopened", "paid"]),
        (["requested"], ["approved", "paid"]),
        (["requested"], [None, "reopened", None]),
    ],
)
def test_compacted_changes_reach_the_mirror(consumer, mirror, first_batch, second_batch):
    for states in (first_batch, second_batch):
        write_states(consumer, *states)
        consumer.run()

    assert (mirror.read_items(), consumer.parked) == (consumer.table.items(), {})


@pytest.mark.parametrize("name", ["Latest", "DirectS3"])
def test_replayed_inserts_and_updates_reach_the_mirror(create_consumer, handler, mirror, name):
    consumer = create_consumer(handler, name=name)
    for index in range(20):
        write_states(consumer, "requested", item_id=f"old-{index}")
    consumer.run()
    mirror.is_failing = True
    for index in range(20):
        write_states(consumer, "approved", item_id=f"old-{index}")
        write_states(consumer, "requested", item_id=f"new-{index}")
    consumer.run(10 * MINUTE)
    assert consumer.parked

    mirror.is_failing = False
    consumer.run(30 * MINUTE)

    assert (mirror.read_items(), consumer.parked) == (consumer.table.items(), {})


def test_a_resync_repairs_missing_and_outdated_rows(consumer, mirror):
    for item_id in ("missing", "outdated"):
        write_states(consumer, "approved", item_id=item_id)
    consumer.run()
    mirror.execute_statement("REMOVE", {"id": "missing"})
    mirror.execute_statement("MODIFY", {"id": "outdated", "state": "requested"})

    assert consumer.resync()["synced"] == 2
    assert mirror.read_items() == consumer.table.items()


def test_a_checkpoint_between_an_insert_and_its_update_loses_neither(consumer, mirror):
    consumer.function.throttled = True
    for state in ("requested", "approved"):
        for index in range(30):
            write_states(consumer, state, item_id=f"other-{index}")
    consumer.run(9 * MINUTE)
    assert len(consumer.parked) == 2  # One for each checkpoint.

    consumer.function.throttled = False
    consumer.run(10 * MINUTE)

    assert (mirror.read_items(), consumer.parked) == (consumer.table.items(), {})


@pytest.mark.slow
@pytest.mark.parametrize("batch_size", [1, 100])
def test_random_writes_under_an_item_filter_reach_the_mirror(stream_consumer, handler, mirror, batch_size):
    pattern = {"dynamodb": {"NewImage": {"state": {"S": [{"prefix": "open"}]}}}}
    filters = [lambda_.FilterCriteria.filter(pattern)]
    template = default_template(delivery=Delivery.LATEST_STATE, filters=filters, batch_size=batch_size)
    consumer, rng = stream_consumer(handler, template), random.Random(23)
    for step in range(60):
        for _ in range(rng.randint(1, 5)):
            item_id = rng.choice("abc")
            state = rng.choice([f"open-{step}", f"open-{step}-late", "closed", None])
            if state or item_id in consumer.table.items():
                write_states(consumer, state, item_id=item_id)
        consumer.faults.redelivering = rng.random() < 0.3
        consumer.run()
        expected = {key: item for key, item in consumer.table.items().items() if item["state"] != "closed"}
        assert mirror.read_items() == expected


def test_a_decorated_handler_that_ignores_the_kind_is_called_once(create_consumer, stream_sink):
    consumer = create_consumer(record_handler(stream_sink.apply), name="Latest")
    write_states(consumer, "requested", "approved")
    consumer.run()
    consumer.resync()

    assert [item["state"] for _, item in stream_sink.applied] == ["approved", "approved"]
