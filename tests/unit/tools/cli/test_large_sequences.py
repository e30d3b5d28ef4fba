"""The commands on a sequence whose pages have many entries each: a hot key, or a collection."""

import json

import pytest

from resilient_stream_runtime import PoisonRecord, record_handler
from tests.support.cli_harness import CliHarness
from tests.support.workloads import MINUTE, get_applied_values

CHANGE_COUNT = 2500


@pytest.fixture
def create_operator(create_consumer, stream_sink):
    @record_handler
    def handler(change):
        if change.new and "bad" in change.new:
            raise PoisonRecord("no price")
        stream_sink.apply(change)

    return lambda name: CliHarness(create_consumer(handler, name=name))


def export_records(operator):
    lines = [line for line in operator.run_command("export").splitlines() if line.startswith("{")]
    return [json.loads(line)["record"] for line in lines]


def get_value(record):
    return int(record["dynamodb"]["NewImage"]["n"]["N"])


def park_hot_key(operator, bad_values=(0,)):
    for value in range(CHANGE_COUNT):
        operator.model.table.put({"id": "hot", "n": value} | ({"bad": True} if value in bad_values else {}))
    operator.model.run()


def test_every_change_of_a_hot_key_is_counted_shown_and_exported_in_order(create_operator):
    operator = create_operator("Every")
    park_hot_key(operator)

    (item,) = operator.run_command("list --json")["items"]
    (detail,) = operator.run_command("show --limit 1200 --json")

    assert (item["letters"], item["held"]) == (CHANGE_COUNT, CHANGE_COUNT)
    assert [get_value(entry["record"]) for entry in detail["held_letters"]] == list(range(1200))
    assert [entry["cause"]["kind"] for entry in detail["held_letters"][:2]] == ["poison", "held"]
    assert "and 2,490 more" in operator.run_command("show")
    assert list(map(get_value, export_records(operator))) == list(range(CHANGE_COUNT))


def test_the_delivered_part_of_a_page_is_neither_shown_nor_exported(create_operator, stream_sink):
    operator = create_operator("Every")
    park_hot_key(operator, bad_values=(0, 42))
    operator.run_command("discard --key hot --yes", exit_code=0)
    operator.run_command("replay --all", exit_code=1)

    (detail,) = operator.run_command("show --json")

    assert get_applied_values(stream_sink, "hot") == list(range(1, 42))
    assert (detail["letters"], get_value(detail["held_letters"][0]["record"])) == (CHANGE_COUNT - 42, 42)
    assert list(map(get_value, export_records(operator))) == list(range(42, CHANGE_COUNT))


def test_erasure_of_a_hot_key_delivers_only_its_delete(create_operator, stream_sink):
    operator = create_operator("Every")
    park_hot_key(operator)
    operator.model.table.delete({"id": "hot"})
    operator.model.run()

    result = operator.run_command("discard --key hot --erase --yes --json", exit_code=0)

    assert (result["discarded_letters"], stream_sink.applied) == (CHANGE_COUNT, [("hot", None)])
    assert not [row for row in operator.store._backend.scan_table() if row.key[1].startswith(("head", "held", "part"))]


def test_erasure_of_one_item_keeps_the_other_changes_of_its_collection_in_order(create_operator, stream_sink):
    operator = create_operator("Outbox")
    for value in range(600):
        operator.model.table.put({"order": "a", "line": value % 3, "n": value} | ({} if value else {"bad": True}))
    operator.model.run()
    assert operator.list_item_ids("--key '1|a'") == ["a"]

    result = operator.run_command("discard --key '1|a' --erase --yes --json", exit_code=0)

    remaining_values = [value for value in range(600) if value % 3 != 1]
    assert (result["discarded_letters"], operator.model.parked["a"].letters) == (200, 400)
    assert list(map(get_value, export_records(operator))) == remaining_values
    operator.run_command("discard --key a --yes", exit_code=0)
    operator.model.run(2 * MINUTE)
    assert [item["n"] for _, item in stream_sink.applied] == remaining_values[1:]
