"""The output and the effects of the commands, on a `ModelConsumer`."""

import hashlib
import json
import shlex
from functools import partial
from pathlib import Path

import pytest

from resilient_stream_runtime import PoisonRecord, RetryLater, record_handler
from resilient_stream_runtime.model.errors import Cause
from resilient_stream_runtime.model.item_filter import ItemFilter
from resilient_stream_runtime.store import DeadLetter
from tests.support.cli_harness import CALLER_ARN, CliHarness
from tests.support.workloads import MINUTE, get_applied_values


class Deployment:
    """A consumer whose handler rejects a string in the attribute `n`, until `accepts_text` is set."""

    def __init__(self, create_consumer, sink, name="Every", create_handler=record_handler):
        self.sink, self.accepts_text = sink, False
        self.model = create_consumer(create_handler(self._apply_change), name=name)
        self.operator = CliHarness(self.model)
        self.run_command, self.list_item_ids = self.operator.run_command, self.operator.list_item_ids

    def _apply_change(self, change):
        try:
            self.sink.check(change.id)
        except ConnectionError as error:
            raise RetryLater from error
        if change.new and isinstance(change.new["n"], str) and not self.accepts_text:
            raise KeyError("type") if change.new["n"] == "other" else PoisonRecord(f"n is {change.new['n']!r}")
        self.sink.apply(change)

    def put_values(self, keys, *values):
        for value in values:
            self.model.table.put({**(keys if isinstance(keys, dict) else {"id": keys}), "n": value})
        self.model.run(1)

    def read_discard_logs(self):
        return [json.loads(line) for line in self.model.replay_function.logs if "discarding" in line]


@pytest.fixture
def deploy(create_consumer, stream_sink):
    return partial(Deployment, create_consumer, stream_sink)


@pytest.mark.parametrize("name", ["Every", "Latest"])
def test_an_outage_neither_replaces_the_cause_nor_delays_replay_after_a_fix(deploy, name):
    deployment = deploy(name)
    for number in range(3):
        deployment.put_values(f"p{number}", "free")
    deployment.sink.outage()
    deployment.model.run(30 * MINUTE)

    deployment.run_command("replay --all", exit_code=1)
    report = deployment.operator.get_status()
    (group,) = report["backlog"]["causes"]
    assert (group["label"], group["kind"]) == ("PoisonRecord: n is *", "poison")
    assert "(last attempt: RetryLater" in deployment.run_command("status")
    assert "last attempt failed with RetryLater: ConnectionError: the sink is down" in report["next_step"]
    assert "Check the sink first" in report["next_step"]
    assert all(part in deployment.run_command("show") for part in ("n is 'free'", "Last attempt", Path(__file__).name))

    deployment.accepts_text = True
    deployment.sink.restore()
    deployment.model.handler = deployment.model.handler
    deployment.model.run(2 * MINUTE)
    assert deployment.model.parked == {}


def test_discard_while_failing_drops_every_invalid_change_and_delivers_the_others(deploy, create_handler):
    deployment = deploy(create_handler=create_handler)
    deployment.put_values("p", 1, *(f"bad {n}" for n in range(100)), 2, *(f"bad {n}" for n in range(100)), 3)
    deployment.model.run(2 * MINUTE)
    report = deployment.operator.get_status()
    assert "correcting the item does not help" in report["next_step"]
    (command,) = (command for command in report["next_commands"] if "--while-failing" in command)

    result = deployment.run_command(f"{command} --yes --json", exit_code=0)

    assert (result["discarded"], result["discarded_letters"], deployment.model.parked) == (1, 200, {})
    assert sorted(set(get_applied_values(deployment.sink, "p"))) == [1, 2, 3]
    assert deployment.sink.items["p"]["n"] == 3


def test_discard_while_failing_continues_when_one_invocation_is_too_short(deploy):
    deployment = deploy()
    deployment.put_values("p", *(f"bad {n}" for n in range(60)), 1)
    deployment.sink.latency = 10
    deployment.operator.pause()
    assert deployment.run_command("discard --all --while-failing --yes --json", exit_code=0)["discarded_letters"] == 60
    assert get_applied_values(deployment.sink, "p") == [1]


@pytest.mark.parametrize("name", ["Every", "Latest"])
def test_discard_while_failing_drops_nothing_in_an_outage_or_after_a_fix(deploy, name):
    deployment = deploy(name)
    deployment.put_values("p", "bad")
    deployment.sink.outage()
    assert "RetryLater" in deployment.run_command("discard --all --while-failing --yes", exit_code=1)
    deployment.sink.restore()
    deployment.accepts_text = True
    assert "1 healed" in deployment.run_command("discard --all --while-failing --yes", exit_code=0)
    assert (get_applied_values(deployment.sink, "p"), deployment.read_discard_logs()) == (["bad"], [])


def test_discard_while_failing_stops_at_another_cause_and_at_another_items_change(deploy):
    deployment = deploy("Outbox")
    for line, value in ((1, "bad"), (1, "worse"), (2, "bad"), (2, "other"), (3, 1)):
        deployment.put_values({"order": "a", "line": line}, value)
    assert (
        deployment.run_command("discard --key '1|a' --while-failing --yes --json", exit_code=1)["discarded_letters"]
        == 2
    )
    assert "KeyError: 'type'" in deployment.run_command("discard --key a --while-failing --yes", exit_code=1)
    assert (deployment.model.parked["a"].letters, deployment.sink.applied) == (2, [])


@pytest.mark.parametrize(
    ("name", "options", "line_count"),
    [("Every", "", 1), ("Every", "--erase", 3), ("Latest", "--while-failing", 1), ("Latest", "", 1)],
)
def test_a_discard_logs_the_caller_key_digest_and_timestamp_but_no_item_data(deploy, name, options, line_count):
    deployment = deploy(name)
    deployment.put_values("p", 1, "secret 1", "secret 2", "secret 3")
    deployment.run_command(f"discard --key p --yes {options}", exit_code=0)
    log_lines = deployment.read_discard_logs()
    assert len({line["sequence_number"] for line in log_lines}) == len(log_lines) == line_count
    key_digest = "sha256:" + hashlib.sha256(b"p").hexdigest()[:40]
    assert {(line["by"], line["key_digest"], line["timestamp"][-1]) for line in log_lines} == {
        (CALLER_ARN, key_digest, "Z")
    }
    assert log_lines[0]["cause"] == "PoisonRecord"
    assert "secret" not in str(log_lines)


@pytest.mark.parametrize("command", ["show", "discard --yes", "discard --yes --erase", "replay"])
@pytest.mark.parametrize("key", ["b", "9|a", "a|1", '{"order": "b"}', '{"line": "a"}'])
def test_a_key_with_no_dead_letter_is_reported(deploy, command, key):
    deployment = deploy("Outbox")
    deployment.put_values({"order": "a", "line": 1}, "bad")
    assert f"no dead letter with the key {key}" in deployment.run_command(
        f"{command} --key {shlex.quote(key)}", exit_code=1
    )
    assert deployment.model.parked["a"].letters == 1


@pytest.mark.parametrize(
    ("key", "expected_ids"),
    [
        ("a", ["1|a", "2|a"]),
        ('{"order": "a"}', ["1|a", "2|a"]),
        ('{"order": {"S": "a"}}', ["1|a", "2|a"]),
        ("2|a", ["2|a"]),
        ('{"order": "a", "line": 2.0}', ["2|a"]),
        ('{"line": {"N": "2"}, "order": {"S": "a"}}', ["2|a"]),
        ("2", []),
    ],
)
def test_a_key_may_be_a_partition_key_or_json(deploy, key, expected_ids):
    deployment = deploy("ByItem")
    for order, line in (("a", 1), ("a", 2), ("b", 2)):
        deployment.put_values({"order": order, "line": line}, "bad")
    assert deployment.list_item_ids(f"--key {shlex.quote(key)}") == expected_ids


@pytest.mark.parametrize("item_id", ["a\nb", "\x1b[2J\\n", "it's $HOME", "-x", "é\u202e", "\x00", '{"id": "p"}'])
def test_a_suggested_command_selects_an_item_id_with_special_characters(deploy, item_id):
    deployment = deploy("Latest")
    deployment.operator.store.park(
        [DeadLetter.create_dirty_from_keys({"id": {"S": item_id}}, 0, Cause("poison", "Bad", f"bad{item_id}end"))]
    )
    listing = deployment.run_command(deployment.run_command("status").rpartition("run: ")[2])
    assert deployment.run_command(listing.rpartition("details: ")[2] + " --json", exit_code=0)[0]["item_id"] == item_id


def park_notices(deployment, count):
    for number in range(count):
        deployment.operator.store.park(
            [DeadLetter.create_notice(f"n{count - number}", {"message": "?"}, Cause("unreadable", f"Kind{number % 2}"))]
        )
    return [f"n{count - number}" for number in range(count)]


def test_list_returns_the_oldest_items_of_a_large_backlog_without_a_scan(deploy):
    deployment = deploy("Latest")
    ids_by_age = park_notices(deployment, 700)
    assert deployment.list_item_ids() == ids_by_age[:50]
    deployment.model.run(2 * MINUTE)
    deployment.run_command("discard --all --limit 20 --yes")

    deployment.model.requests.clear()
    assert deployment.list_item_ids() == ids_by_age[20:70]
    assert deployment.list_item_ids("--cause Kind1") == ids_by_age[21:121:2]
    assert not deployment.model.requests["Scan"]
    assert deployment.list_item_ids("--limit 600") == ids_by_age[20:620]
    assert deployment.model.requests["Scan"]


@pytest.mark.parametrize(
    "line",
    [
        *("resync --resume ''", "resync --keys ''", "resync --dry-run", "export --output ''"),
        *("replay --all --rate nan", "replay --all --rate inf", "replay --all --rate 0", "replay --all --limit 0"),
        *("list --key ''", "list --cause ' '", "list --older-than ''", "list --older-than 2h --newer-than 1h"),
        *("status --stack ''", "status --consumer ''", "status --profile ''", "status --region ''"),
        *("audit --endpoint-url ''", "rescue '' --output x", "rescue queue --output x --stack Shop"),
        "discard --all --yes --erase --while-failing",
    ],
)
def test_an_empty_or_invalid_value_is_a_usage_error(deploy, line):
    assert "Error" in deploy().run_command(line, exit_code=2)


def test_status_reports_runbook_alarm_names_and_log_groups(deploy):
    deployment = deploy()
    deployment.put_values("p", "bad")
    deployment.model.run(3 * MINUTE)
    report = deployment.operator.get_status()
    assert list(report["alarms_firing"]) == ["Backlog"]
    assert all(
        f"log group {report[name]['log_group']}\n" in deployment.run_command("status")
        for name in ("relay", "function", "replay")
    )


def test_an_item_that_no_longer_matches_the_filter_is_exported_as_its_delete(deploy):
    deployment = deploy("Latest")
    deployment.put_values("p", "bad")
    deployment.operator.item_filter = ItemFilter('[{"dynamodb": {"NewImage": {"n": {"S": ["included"]}}}}]')
    assert deployment.run_command("export --json")["record"]["eventName"] == "REMOVE"
