"""The SAM example's `createRecordHandler`, which returns the per-record response from Node.js."""

import re
import shutil
from pathlib import Path

import pytest

from local.install import PROJECT_ROOT
from resilient_stream_tools.testing import ModelFunction, NodeHandler, stream_event, stream_record

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def handler(tmp_path_factory):
    directory = tmp_path_factory.mktemp("per_record")
    shutil.copy(PROJECT_ROOT / "examples/sam/src/record-handler.mjs", directory)
    handler = NodeHandler(shutil.copy(Path(__file__).with_name("node_handlers") / "per_record.mjs", directory))
    handler.load()
    yield handler
    handler.close()


def find_labels(function, action):
    return re.findall(rf"^{action} (\w+)", "\n".join(function.logs), re.MULTILINE)


def test_a_bad_record_blocks_only_its_key_and_no_healthy_record_is_sent_twice(create_consumer, handler):
    consumer = create_consumer(handler)
    consumer.table.put({"id": "a", "label": "a1"})
    consumer.table.put({"id": "a", "label": "a2", "error": "PoisonRecord"})
    consumer.table.put({"id": "a", "label": "a3"})
    consumer.table.put({"id": "b", "label": "b1"})
    consumer.run()

    assert sorted(label for label in find_labels(consumer.function, "started") if label != "a2") == ["a1", "b1"]
    [(item_id, summary)] = consumer.parked.items()
    assert (item_id, summary.letters, summary.cause.kind, summary.cause.message) == ("a", 2, "poison", "scripted")


def test_keys_run_concurrently_up_to_the_limit_and_each_in_order(create_consumer, handler):
    consumer = create_consumer(handler)
    for key in "abcde":
        consumer.table.put({"id": key, "label": f"{key}1", "delay": 20})
        consumer.table.put({"id": key, "label": f"{key}2"})
    consumer.run()

    applied_labels = find_labels(consumer.function, "applied")
    assert sorted(applied_labels, key=lambda label: label[0]) == [key + number for key in "abcde" for number in "12"]
    assert max(re.findall(r"running=(\d+)", "\n".join(consumer.function.logs))) == "3"


@pytest.mark.parametrize(("event_fields", "untried_count"), [({"resilientStreamOrderBy": ["pk"]}, 1), ({}, 0)])
def test_the_event_selects_the_ordering_key(handler, stream_clock, event_fields, untried_count):
    failing = stream_record({"pk": "a", "sk": 1}, new={"label": "a1", "error": "TypeError"})
    sibling = stream_record({"pk": "a", "sk": 2}, new={"label": "a2"})

    response = ModelFunction(handler, stream_clock)(stream_event(failing, sibling) | event_fields).payload

    assert response["resilientStream"]["untried"] == [sibling["eventID"]] * untried_count


def test_the_response_lists_each_failure_and_checkpoints_at_the_first(handler, stream_clock):
    records = [
        stream_record({"id": "a"}, new={"label": "a"}),
        stream_record({"id": "b"}, new={"label": "b", "error": "RetryLater", "delay": 20}),
        stream_record({"id": "c"}, new={"label": "c", "throws_null": True}),
    ]

    response = ModelFunction(handler, stream_clock)(stream_event(*records)).payload

    assert response["batchItemFailures"] == [{"itemIdentifier": records[1]["dynamodb"]["SequenceNumber"]}]
    kinds = {failure["eventID"]: failure["kind"] for failure in response["resilientStream"]["failed"]}
    assert kinds == {records[1]["eventID"]: "transient", records[2]["eventID"]: "error"}


def test_no_record_starts_in_the_last_quarter_of_the_timeout(handler, stream_clock):
    slow = stream_record({"id": "a"}, new={"label": "a1", "delay": 3050})
    late = stream_record({"id": "a"}, new={"label": "a2"})

    response = ModelFunction(handler, stream_clock, timeout=4)(stream_event(slow, late)).payload

    assert response["resilientStream"] == {"failed": [], "untried": [late["eventID"]]}
