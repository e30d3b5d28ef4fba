"""Every command, as a subprocess, under a role that has only `grant_operate`."""

import json
import os
import pty
import signal
import subprocess
import sys
import time

import pytest

from local.metrics import PublishedMetrics
from local.server import wait_until
from resilient_stream_runtime.model.errors import Cause
from resilient_stream_runtime.store import DeadLetter
from resilient_stream_tools.testing import read_export
from tests.integration.command_line import COMMAND
from tests.integration.library import STACK
from tests.support.manual import read_example

pytestmark = pytest.mark.xdist_group("library_stack")


def park_invalid_items(consumer, *item_ids):
    for item_id in item_ids:
        consumer.put(item_id, "free")
    consumer.poll()
    return consumer


def get_log_group(emulator, function):
    return emulator.get_client("lambda").get_function_configuration(FunctionName=function)["LoggingConfig"]["LogGroup"]


def substitute_names(text):
    return text.replace("Shop", STACK).replace("Ledger", "Every")


def list_example_commands(name):
    """Return the arguments of each `resilient-stream` line of the example `name`."""
    lines = substitute_names(read_example(name)).splitlines()
    return [line.partition(" ")[2] for line in lines if line.startswith("resilient-stream")]


def test_the_manuals_incident_ends_with_an_empty_store(harness_factory, cli, tmp_path):
    consumer = park_invalid_items(harness_factory("Every"), "p1", "p2", "p3")
    consumer.put("p2", 20)
    consumer.put("p3", 30)
    consumer.poll()
    (status,), (listing, show), (export, pause), (discard,), repair = map(
        list_example_commands,
        ["incident-status", "incident-look", "incident-reproduce", "incident-discard", "incident-replay"],
    )

    report = cli(status, exit_code=1)
    assert "5 letters for 3 items" in report
    assert "p1" in cli(report.rpartition("run: resilient-stream ")[2])
    assert all(item_id in cli(listing) for item_id in ("p1", "p3"))
    detail = cli(show)
    assert all(part in detail for part in ('"price":"free"', "Held behind", "Current item", "decorated.py", "Attempts"))
    cli(export)
    exported_ids = sorted(dead_letter.item_id for dead_letter in read_export(tmp_path / "letters.jsonl"))
    assert exported_ids == ["p1", "p2", "p2", "p3", "p3"]
    assert (tmp_path / "letters.jsonl").stat().st_mode & 0o077 == 0
    cli(pause)
    assert consumer.replay()["paused"]
    assert "1 discarded" in cli(discard)

    consumer.apply_fix()
    assert [cli(line) for line in repair][-1].rstrip().endswith("Next: Nothing to do.")
    applied_by_id = sorted(consumer.read_applied_writes(), key=lambda applied: applied[0])
    assert applied_by_id == [("p1", "free"), ("p2", "free"), ("p2", 20), ("p3", 30)]


def test_the_manuals_python_example_replays_a_dead_letter(harness_factory, environment):
    consumer = park_invalid_items(harness_factory("Every"), "p1")
    consumer.apply_fix()
    script = substitute_names(read_example("operate-from-python"))
    assert subprocess.check_output([sys.executable, "-c", script], env=environment) == b"p1 healed\n"


def test_status_reports_lag_polling_and_alarms(harness_factory, cli, emulator):
    consumer = park_invalid_items(harness_factory("Latest", metrics=PublishedMetrics(emulator)), "p1")
    name = "IteratorAgeWarning"
    alarm = consumer.operations.physical_ids[consumer.settings.alarms[name]]
    set_state = emulator.get_client("cloudwatch").set_alarm_state
    set_state(AlarmName=alarm, StateValue="ALARM", StateReason="test")
    update = emulator.get_client("lambda").update_event_source_mapping
    try:
        (polling,) = cli("status -c Latest --json", exit_code=1)
        update(UUID=consumer.settings.mapping_id, Enabled=False)
        stopped = {report["consumer"]: report for report in cli("status --json", exit_code=1)}
    finally:
        update(UUID=consumer.settings.mapping_id, Enabled=True)
        set_state(AlarmName=alarm, StateValue="OK", StateReason="test")

    assert (polling["polling"], polling["backlog"]["letters"]) == (True, 1)
    assert polling["iterator_age_seconds"]
    assert (polling["relay"]["name"], polling["failed_records"]) == (consumer.settings.relay, 1)
    assert stopped[f"{STACK}/DirectS3"]["relay"] is None
    assert name in polling["alarms_firing"]
    assert polling["relay"]["log_group"] == get_log_group(emulator, consumer.settings.relay)
    assert polling["function"]["log_group"] == get_log_group(emulator, consumer.settings.function_arn)
    assert len(stopped) == 8
    assert "--enabled" in stopped[f"{STACK}/Latest"]["next_step"]


def test_status_reports_a_failing_relay_with_its_log_group(harness_factory, cli, emulator):
    consumer = harness_factory("Node")
    for name, metric in (
        (consumer.settings.relay, "Errors"),
        (consumer.settings.function_arn.split(":")[6], "Throttles"),
    ):
        PublishedMetrics(emulator).put("AWS/Lambda", metric, {"FunctionName": name}, time.time(), 2)
    report = cli("status -c Node", exit_code=1)
    assert "2 throttles" in report
    assert f"run: aws logs tail {get_log_group(emulator, consumer.settings.relay)} " in report


def test_the_next_step_finds_dead_letters_when_every_cause_is_different(harness_factory, cli):
    consumer = harness_factory("Latest")
    causes = {f"p{number}": Cause("poison", f"Error{number}", "bad") for number in range(60)}
    consumer.store.park(
        DeadLetter.create_dirty_from_keys({"id": {"S": item_id}}, 0, cause) for item_id, cause in causes.items()
    )

    (report,) = cli("status -c Latest --json", exit_code=1)

    assert sum(group["letters"] for group in report["backlog"]["causes"]) == 60
    assert cli(report["next_step"].rpartition("run: resilient-stream ")[2] + " --json")["items"]


def test_filters_select_the_items_to_list_replay_show_and_export(harness_factory, cli):
    consumer = park_invalid_items(harness_factory("Latest"), "a", "b")
    consumer.put("a", 1)

    def list_item_ids(options):
        return sorted(item["item_id"] for item in cli(f"list -c Latest --json {options}")["items"])

    assert list_item_ids("--newer-than 1h --cause MUST") == ["a", "b"]
    assert list_item_ids("--key b --key nothing") == ["b"]
    assert list_item_ids("--older-than 1h") == list_item_ids("--cause outage") == []
    assert cli("list -c Latest --json --limit 1")["more"]
    assert len(cli("replay -c Latest --all --dry-run --json")["items"]) == len(consumer.list_parked_ids()) == 2

    report = cli("replay -c Latest --all --json", exit_code=1)
    assert (report["healed"], report["failing"], report["skipped"]) == (1, 1, 0)
    (detail,) = cli("show -c Latest --key b --json")
    assert (detail["attempts"], detail["item"]["price"]) == (1, {"S": "free"})
    assert json.loads(cli("export -c Latest").splitlines()[0])["record"]["dynamodb"]["NewImage"] == detail["item"]
    assert "no dead letter with the key a" in cli("show -c Latest --key a", exit_code=1)


def test_an_overtaken_change_is_replayed_only_with_the_overtaken_option(harness_factory, cli):
    consumer = harness_factory("Node")
    consumer.put("p", "free")
    consumer.abandon()
    consumer.put("p", 2)
    consumer.poll()
    consumer.apply_fix()

    assert "may have been overtaken" in cli("show -c Node")
    assert "--overtaken" in cli("replay -c Node --all", exit_code=1)
    assert consumer.read_prices() == {"p": 2}
    assert "the sink may be older" in cli("replay -c Node --all --overtaken", exit_code=1)
    assert consumer.read_prices() == {"p": "free"}


def test_a_partition_key_or_an_item_selects_the_dead_letters_of_a_collection(harness_factory, cli, tmp_path):
    consumer = harness_factory("Outbox")
    for line, price in enumerate([10, "free", 30, 40, 50], 1):
        consumer.put("order#1", price, line=line)
    consumer.put("order#2", 60, line=1)
    consumer.poll()
    assert consumer.read_prices() == {"order#1|1": 10, "order#2|1": 60}

    (item,) = cli("list -c Outbox --json")["items"]
    assert (item["item_id"], item["is_collection"], item["letters"]) == ("order#1", True, 4)
    assert cli("show -c Outbox --key 'order#1|4' --json")[0]["item"]["price"] == {"S": "free"}
    cli("show -c Outbox --key '4|order#1'", exit_code=1)
    cli("export -c Outbox --key 'order#1' -o letters.jsonl")
    assert [dead_letter.item_id[-1] for dead_letter in read_export(tmp_path / "letters.jsonl")] == list("2345")

    assert "behind another item's" in cli("discard -c Outbox --key 'order#1|4' --yes", exit_code=1)
    cli("discard -c Outbox --key 'order#1|4' --erase --yes")
    cli("discard -c Outbox --key 'order#1' --yes")
    consumer.replay()
    assert ([price for _, price in consumer.read_applied_writes()], consumer.list_parked_ids()) == (
        [10, 60, 30, 50],
        [],
    )


def test_an_edited_record_is_replayed_in_order_only_with_the_grant_to_supply_records(
    harness_factory, cli, emulator, library_outputs, tmp_path
):
    consumer = park_invalid_items(harness_factory("Every"), "p1")
    consumer.put("p1", 20)
    consumer.poll()
    show, replay = list_example_commands("correct-a-record")
    (detail,) = cli(show.partition(" >")[0])
    detail["held_letters"][0]["record"]["dynamodb"]["NewImage"]["price"] = {"N": "10"}
    (tmp_path / "p1.json").write_text(json.dumps([detail], indent=4), encoding="utf-8-sig", newline="\r\n")

    assert "also needs the construct's grant_supply_records(role)" in cli(replay, exit_code=3)
    assert consumer.read_applied_writes() == []

    assert "1 healed" in cli(replay, env=emulator.build_environment(role=library_outputs["SupplierRole"]))
    assert (consumer.read_applied_writes(), consumer.list_parked_ids()) == ([("p1", 10), ("p1", 20)], [])
    assert emulator.count_log_matches(consumer.operations.replay_log_group, "replacing a record") == 1


def test_a_store_is_read_by_its_table_name_without_a_stack(harness_factory, cli, emulator):
    consumer = park_invalid_items(harness_factory("Latest"), "p1")
    consumer.replay()
    option, no_stack = f"--dead-letter-table {consumer.settings.store}", {"RESILIENT_STREAM_STACK": None}

    show = cli(f"list {option}", env=no_stack).rpartition("resilient-stream ")[2]
    assert '"price":"free"' in cli(show, env=no_stack).partition("Current item")[2]
    assert '"NewImage": {"id": {"S": "p1"}' in cli(f"export {option}", env=no_stack)
    line = f"list --dead-letter-table {consumer.settings.table}"
    assert "no dead-letter table" in cli(line, env=emulator.build_environment(), exit_code=2)


def test_erase_prompts_for_confirmation_and_removes_every_row(harness_factory, cli):
    consumer = park_invalid_items(harness_factory("Every"), "p")
    consumer.put("p", 2)
    consumer.poll()

    def erase_with_response(response, exit_code):
        controller, terminal = pty.openpty()
        os.write(controller, f"{response}\n".encode())
        cli("discard -c Every --key p --erase", stdin=terminal, exit_code=exit_code)
        os.close(controller), os.close(terminal)

    assert "--yes" in cli("discard -c Every --key p", exit_code=2)
    erase_with_response("n", 1)
    assert consumer.list_parked_ids() == ["p"]
    erase_with_response("y", 0)
    rows = consumer.emulator.get_client("dynamodb").scan(TableName=consumer.settings.store)["Items"]
    assert {row["pk"]["S"] for row in rows} == {"holds", "state"}
    assert '"p"' not in str(rows)
    logs = consumer.emulator.get_client("logs").filter_log_events(logGroupName=consumer.operations.replay_log_group)
    logged = [line for event in logs["events"] for line in event["message"].splitlines() if "discarding" in line]
    assert [":assumed-role/" in json.loads(line)["by"] for line in logged[-2:]] == [True, True]


def test_resync_sends_the_whole_table_or_the_ids_of_a_key_file(harness_factory, cli, tmp_path):
    consumer = harness_factory("Latest")
    for number in range(5):
        consumer.put(f"p{number}", number)
    (tmp_path / "keys").write_bytes(b'\xef\xbb\xbfp0\r\n\r\n "p1" \r\n{"id": "p2"}\r\ngone')

    assert "line 5: gone" in cli("resync -c Latest --keys keys", exit_code=2)
    assert consumer.read_prices() == {}
    totals = cli("resync -c Latest --keys keys --json --yes")
    assert (totals["synced"], totals["absent"], consumer.read_prices()) == (4, 1, {"p0": 0, "p1": 1, "p2": 2})
    assert "5 synced" in cli("resync -c Latest")

    (tmp_path / "keys").write_text('{"sku": "p2"}')
    assert "is not a key of this table" in cli("resync -c Latest --keys keys", exit_code=2)
    assert "no unfinished run" in cli("resync -c Latest --resume lost", exit_code=2)


def test_keys_and_causes_cannot_send_control_characters_to_the_terminal(harness_factory, cli):
    consumer = harness_factory("Latest")
    control_text = "[red]é\x1b]0;title\x07\x9b2J\u202e\r"
    consumer.store.park(
        [
            DeadLetter.create_dirty_from_keys(
                {"id": {"S": control_text}}, 0, Cause("poison", control_text, control_text, "", control_text)
            )
        ]
    )
    for line, exit_code in [("status", 1), ("list", 0), ("show", 0), ("discard --all --dry-run", 0), ("export", 0)]:
        output = cli(f"{line} -c Latest", exit_code=exit_code)
        assert "[red]" in output
        assert output.replace("\n", "").isprintable()
    assert "\\xe9" in cli("list -c Latest", env={"PYTHONIOENCODING": "ascii"})


def test_an_interrupted_replay_reports_its_progress_and_can_be_repeated(harness_factory, cli, environment):
    consumer = park_invalid_items(harness_factory("Latest"), *(f"p{number}" for number in range(12)))
    consumer.apply_fix()
    command = [COMMAND, "replay", "-c", "Latest", "--all", "--rate", "1", "--json"]
    with subprocess.Popen(
        command,
        env=environment,
        stdout=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        wait_until(consumer.read_applied_writes, "the first replay")
        process.send_signal(signal.SIGINT)
        assert json.load(process.stdout)["not_reached"] >= 7
        assert process.wait() == 130

    wait_until(lambda: len(consumer.list_parked_ids()) == 7, "the request in flight")
    cli("replay -c Latest --all")
    assert len(consumer.read_prices()) == 12


NO_CREDENTIALS = dict.fromkeys(["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"])


@pytest.mark.parametrize(
    ("line", "env", "exit_code", "expected_text"),
    [
        ("status", NO_CREDENTIALS, 3, "No AWS credentials"),
        ("status", {"AWS_REGION": None, "AWS_DEFAULT_REGION": None}, 3, "--region"),
        ("status --profile absent", {}, 2, "absent"),
        ("status --endpoint-url nonsense", {}, 2, "nonsense"),
        ("status --stack CDKToolkit", {}, 3, "grant_operate"),
        ("list", {}, 2, "--consumer"),
        ("list -c Wrong", {}, 2, f"{STACK}/Latest"),
        ("resync -c Every", {}, 2, "requires LATEST_STATE"),
        ("resync -c Latest --keys broken", {}, 2, "line 2"),
    ],
)
def test_an_error_is_reported_in_one_line_with_its_fix(cli, tmp_path, line, env, exit_code, expected_text):
    (tmp_path / "broken").write_text('p1\n{"id": \n')
    (error,) = cli(line, env=env, exit_code=exit_code).splitlines()
    assert expected_text in error


@pytest.mark.parametrize(
    ("stack", "expected_text"), [("Absent", "There is no stack"), ("CDKToolkit", "has no Resilient")]
)
def test_a_stack_with_no_consumer_is_reported(cli, emulator, stack, expected_text):
    (error,) = cli(
        f"status --stack {stack}", env=NO_CREDENTIALS | emulator.get_aws_variables(), exit_code=2
    ).splitlines()
    assert expected_text in error


@pytest.mark.parametrize("line", ["replay", "discard --yes", "replay --all --key p", "discard --yes --cause ''"])
def test_replay_and_discard_require_either_all_or_a_selection(cli, line):
    assert "Error" in cli(f"{line} -c Latest", exit_code=2)


def test_help_loads_neither_boto3_nor_the_cdk(cli):
    imported = cli("--help", env={"PYTHONPROFILEIMPORTTIME": "1"})
    assert "click" in imported
    assert not any(name in imported for name in ("botocore", "aws_cdk", "rich"))
