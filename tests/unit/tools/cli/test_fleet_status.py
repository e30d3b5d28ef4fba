"""`status --all-stacks` and `audit` show every consumer of an account, and never an unknown as healthy."""

import json
import time

import pytest

from resilient_stream_runtime.model.errors import Cause
from resilient_stream_runtime.settings import DISCOVERY_KEY
from resilient_stream_runtime.store import Outage, Redelivery, StreamScan
from resilient_stream_runtime.store.gate import GateRepository
from resilient_stream_tools.testing import VirtualClock

from .fake_account import FUNCTION_PREFIX, SAFE_SETTINGS, FakeAccount

KINESIS_ARN = "arn:aws:kinesis:us-east-1:123456789012:stream/consumer"
# Assumed, in seconds. Nothing here was measured on AWS.
LATENCIES = {
    "DescribeStacks": 0.8,
    "ListFunctions": 0.3,
    "ListEventSourceMappings": 0.3,
    "DescribeAlarms": 0.2,
    "GetMetricData": 0.6,
    "BatchGetItem": 0.05,
    "Scan": 0.05,
}


@pytest.fixture
def account():
    return FakeAccount()


def read_reports(account, exit_code):
    reports = account.run_command("status --all-stacks --json", exit_code=exit_code)
    return {report["consumer"].removesuffix("/Sync"): report for report in reports}


def pause_live(consumer, seconds_ago):
    consumer.store.backlog.set_paused(True)
    GateRepository(consumer.backend, VirtualClock(time.time() - seconds_ago)).pause("role/OnCall")


def test_consumers_are_listed_worst_first_on_one_line_each(account):
    names = ["Disabled", "OldPause", "NewPause", "Bypassed", "Outage", "Alarm", "ReplayPause", "Silent"]
    names += ["Redelivery", "ManyLetters", "FewLetters", "Healthy"]
    consumers = {name: account.add_consumer(name) for name in reversed(names)}
    consumers["Disabled"].mapping["State"] = "Disabled"
    pause_live(consumers["OldPause"], 3 * 86400)
    pause_live(consumers["NewPause"], 60)
    consumers["Bypassed"].mapping["FunctionArn"] = f"{FUNCTION_PREFIX}BypassedHandler"
    now = time.time()
    consumers["Outage"].store.coordination.extend_outage(Outage(now - 5), Cause("error", "OSError"), 0, now + 60)
    account.add_alarm(consumers["Alarm"], "DroppedRecords")
    consumers["ReplayPause"].store.backlog.set_paused(True)
    del account.metric_values["Silent-mapping", "PolledEventCount"]
    scan = StreamScan("", int(now), selected_count=30)
    consumers["Redelivery"].store.redeliveries.save(Redelivery("1", scan, now, "role/OnCall", expected_count=90))
    consumers["ManyLetters"].park_items(5)
    consumers["FewLetters"].park_items(1)
    account.add_alarm(consumers["FewLetters"], "Backlog")

    reports = read_reports(account, exit_code=1)
    *lines, _, totals, next_step = account.run_command("status --all-stacks", exit_code=1).splitlines()

    assert list(reports) == names
    assert [report["state"] for report in reports.values()] == [
        *("stopped", "paused", "paused", "bypassed", "down", "failing", "replay paused", "unknown", "redelivering"),
        *("backlog", "backlog", "healthy"),
    ]
    lines = dict(zip(names, lines, strict=True))
    assert all(f"{name}/Sync" in line for name, line in lines.items())
    resume_command = "resilient-stream resume --stack OldPause --consumer OldPause/Sync"
    assert f"(3 d ago), by role/OnCall; to resume, run: {resume_command}" in lines["OldPause"]
    assert reports["OldPause"]["next_commands"][-1].startswith(resume_command)
    assert "30 of about 90 records enqueued" in lines["Redelivery"]
    assert (reports["ManyLetters"]["letters"], reports["Alarm"]["alarms_firing"]) == (5, ["DroppedRecords"])
    assert totals.startswith("12 consumers: 1 stopped, 2 paused")
    assert "run: resilient-stream status --stack Disabled --consumer Disabled/Sync" in next_step


def test_an_unreadable_consumer_is_unknown_and_hides_no_other(account):
    expected_errors = {
        "Deleting": "DELETE_IN_PROGRESS",
        "Denied": "AccessDeniedException",
        "Encrypted": "KMS access was denied",
        "NoFunction": "NoFunctionReplay does not exist",
        "Old": "predates release 0.9.0",
    }
    consumers = {name: account.add_consumer(name) for name in [*expected_errors, "Healthy"]}
    consumers["Deleting"].stack["StackStatus"] = "DELETE_IN_PROGRESS"
    account.denied.add("DeniedStore")
    consumers["Encrypted"].replay_function["Environment"] = {"Error": {"Message": "KMS access was denied"}}
    account.functions.remove(consumers["NoFunction"].replay_function)
    consumers["Old"].output["Description"] = "Replay function of the resilient stream consumer Old/Sync"

    reports = read_reports(account, exit_code=3)

    assert [report["state"] for report in reports.values()] == ["unknown"] * 5 + ["healthy"]
    for name, expected_error in expected_errors.items():
        assert expected_error in reports[name]["errors"][0]
        assert reports[name]["letters"] is None


@pytest.mark.parametrize("operation", ["DescribeAlarms", "GetMetricData", "ListEventSourceMappings"])
def test_a_denied_shared_request_makes_consumers_unknown_but_keeps_what_their_stores_show(account, operation):
    account.add_consumer("Idle")
    account.add_consumer("Parked").park_items(2)
    account.denied.add(operation)
    reports = read_reports(account, exit_code=1)
    assert [(report["state"], report["letters"]) for report in reports.values()] == [("unknown", 2), ("unknown", 0)]
    assert operation in reports["Idle"]["errors"][0]


@pytest.mark.parametrize("operation", ["DescribeStacks", "ListFunctions"])
def test_a_denied_listing_names_the_policy(account, operation):
    account.denied.add(operation)
    assert "policy for --all-stacks" in account.run_command("status --all-stacks", exit_code=3)


def test_unprocessed_keys_are_not_taken_for_absent_rows(account):
    account.add_consumer("Healthy")
    pause_live(account.add_consumer("Throttled"), 60)
    account.throttled_tables.add("ThrottledStore")
    assert read_reports(account, exit_code=1)["Throttled"]["state"] == "paused"


def test_a_consumer_of_a_generated_template_is_named_after_its_nested_stack(account):
    consumer = account.add_consumer("Shop-Nested-1A2B")
    consumer.output["Description"] = json.dumps({DISCOVERY_KEY: "/Sync"})
    assert read_reports(account, exit_code=0)["Shop-Nested-1A2B"]["stack"] == "Shop-Nested-1A2B"
    account.functions.remove(consumer.replay_function)
    assert list(read_reports(account, exit_code=3)) == ["Shop-Nested-1A2B"]


def test_all_stacks_overrides_the_stack_variable_and_excludes_the_options(account):
    environment = {"RESILIENT_STREAM_STACK": "Shop"}
    assert "no consumer in this account" in account.run_command("status --all-stacks", exit_code=2, env=environment)
    for options in ("--stack Shop", "--consumer Sync"):
        assert "excludes" in account.run_command(f"status --all-stacks {options}", exit_code=2)
    assert "Pass --stack, or --all-stacks" in account.run_command("status", exit_code=2)


@pytest.mark.slow
def test_100_consumers_take_one_scan_each_and_otherwise_pages_within_5_seconds(account):
    for index in range(100):
        account.add_consumer(f"Stack{index}").park_items(index % 10 == 0)
    account.latencies = LATENCIES
    started_at = time.monotonic()

    reports = read_reports(account, exit_code=1)

    assert time.monotonic() - started_at < 5
    assert [report["state"] for report in reports.values()] == ["backlog"] * 10 + ["healthy"] * 90
    assert account.count_requests() == {
        "DescribeStacks": 1,
        "ListFunctions": 6,
        "ListEventSourceMappings": 1,
        "DescribeAlarms": 1,
        "GetMetricData": 5,
        "BatchGetItem": 4,
        "Scan": 100,
    }


@pytest.mark.slow
def test_fast_responses_do_not_exceed_the_api_quotas(account):
    account.add_consumer("Healthy")
    account.functions += [{"FunctionName": f"other{index}"} for index in range(500)]
    account.mappings += [{"UUID": f"other{index}"} for index in range(900)]
    account.alarms += [{"StateValue": "ALARM"}] * 1000

    read_reports(account, exit_code=0)

    for operations, quota in ((("ListFunctions", "ListEventSourceMappings"), 15), (("DescribeAlarms",), 9)):
        times = sorted(started_at for operation, started_at in account.requests if operation in operations)
        assert min(later - earlier for earlier, later in zip(times, times[quota:], strict=False)) >= 1


def test_audit_reports_the_dead_letters_of_a_consumer(account):
    account.add_consumer("Healthy")
    parked = account.add_consumer("Parked")
    assert "2 stream mappings in us-east-1: 0 blocked or behind, 0 with findings." in account.run_command(
        "audit", exit_code=0
    )
    parked.park_items(3)

    text = account.run_command("audit", exit_code=1)

    expected_parts = ("Parked/Sync: 3 dead letters", "status --stack Parked --consumer Parked/Sync", "1 with findings")
    assert all(part in text for part in expected_parts)
    mappings = account.run_command("audit --json", exit_code=1)["mappings"]
    assert [mapping["consumer"]["letters"] for mapping in mappings] == [3, 0]


@pytest.mark.parametrize("denied_name", ["ListFunctions", "ParkedStore"])
def test_audit_fails_if_it_cannot_read_a_consumers_backlog(account, denied_name):
    account.add_consumer("Parked").park_items(3)
    account.denied.add(denied_name)
    assert "0 with findings in what could be read" in account.run_command("audit", exit_code=3)


def test_audit_reports_the_dead_letters_of_a_consumer_whose_mapping_is_deleted(account):
    account.add_consumer("Parked").park_items(3)
    account.mappings.clear()
    assert "3 dead letters" in account.run_command("audit", exit_code=3)


def add_kinesis_mapping(account, function, source_arn=KINESIS_ARN, **settings):
    arns = {"FunctionArn": FUNCTION_PREFIX + function, "EventSourceArn": source_arn}
    account.mappings.append({"UUID": function, **arns, **SAFE_SETTINGS, **settings})
    account.add_iterator_age_alarm(function)
    account.retention_hours[KINESIS_ARN] = 72


def test_audit_applies_a_kinesis_streams_retention_also_through_enhanced_fan_out(account):
    add_kinesis_mapping(account, "safe", MaximumRecordAgeInSeconds=48 * 3600)
    add_kinesis_mapping(account, "late", f"{KINESIS_ARN}/consumer/reader:1", MaximumRecordAgeInSeconds=72 * 3600)
    account.metric_values["late", "IteratorAge"] = 30 * 3600 * 1000
    destination = {"OnFailure": {"Destination": "arn:aws:sqs:us-east-1:123456789012:failures"}}
    add_kinesis_mapping(account, "queued", DestinationConfig=destination)

    late, queued, safe = account.run_command("audit --json", exit_code=1)["mappings"]

    assert (late["table"], late["missing"], late["hours_left"]) == ("consumer", ["AgeBound"], 42)
    assert (safe["has_findings"], safe["retention_hours"], queued["queued_messages"]) == (False, 72, 2)
    # Both `rescue` and `template` need a DynamoDB stream.
    assert not any(fix["command"].startswith("resilient-stream") for fix in late["fixes"] + queued["fixes"])
    assert account.count_requests()["DescribeStreamSummary"] == 1
    assert "Kinesis, retention 72 h" in account.run_command("audit", exit_code=1)


def test_audit_reports_an_unreadable_retention_and_assumes_none(account):
    add_kinesis_mapping(account, "safe", MaximumRecordAgeInSeconds=48 * 3600)
    account.denied.add("DescribeStreamSummary")
    report = account.run_command("audit --json", exit_code=3)
    assert (list(report["unchecked"]), report["mappings"][0]["retention_hours"]) == (
        ["the retention of consumer"],
        None,
    )
