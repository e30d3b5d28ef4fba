"""The `--all-stacks` commands and `audit` as subprocesses, under exactly the permissions that the manual lists."""

import json
import time

import pytest

from local.metrics import PublishedMetrics
from resilient_stream_runtime.replay import requests
from tests.integration.command_line import run_command
from tests.integration.library import STACK
from tests.integration.plain_account import AUDIT_POLICY, PlainAccount
from tests.support.manual import read_example

pytestmark = pytest.mark.xdist_group("library_stack")

ALL_STACKS_POLICY = json.loads(read_example("all-stacks-policy"))


@pytest.fixture
def create_cli(emulator, tmp_path):
    """A factory for a command runner whose role has `ALL_STACKS_POLICY`, and the provided additions."""

    def create(statements=(), managed_policies=()):
        policy = ALL_STACKS_POLICY | {"Statement": [*ALL_STACKS_POLICY["Statement"], *statements]}
        role = PlainAccount(emulator).create_role(policy)
        for policy_arn in managed_policies:
            emulator.get_client("iam").attach_role_policy(RoleName=role.rpartition("/")[2], PolicyArn=policy_arn)
        environment = emulator.build_environment(role=role)
        return lambda line, **options: run_command(
            environment, tmp_path, line.removeprefix("resilient-stream "), **options
        )

    return create


def index_by_construct_id(reports):
    """Other tests deploy other stacks to the same emulator."""
    prefix = f"{STACK}/"
    return {
        report["consumer"].removeprefix(prefix): report for report in reports if report["consumer"].startswith(prefix)
    }


def test_status_and_audit_show_every_consumer(harness_factory, create_cli, emulator):
    parked, paused, bypassed, healthy = map(harness_factory, ("Every", "Latest", "Node", "DirectSqs"))
    parked.put("p", "free")
    parked.poll()
    paused.send_request(requests.Pause(live=True, caller="on-call"))
    mapping_dimensions = {"EventSourceMappingUUID": healthy.settings.mapping_id}
    PublishedMetrics(emulator).put("AWS/Lambda", "PolledEventCount", mapping_dimensions, time.time(), 0)
    alarm = parked.operations.physical_ids[parked.settings.alarms["BacklogAge"]]
    set_state = emulator.get_client("cloudwatch").set_alarm_state
    update_mapping = emulator.get_client("lambda").update_event_source_mapping
    try:
        set_state(AlarmName=alarm, StateValue="ALARM", StateReason="test")
        update_mapping(UUID=bypassed.settings.mapping_id, FunctionName=bypassed.settings.function_arn)
        reports = create_cli()(read_example("all-stacks-status").strip() + " --json", exit_code=1)
        audit = create_cli(AUDIT_POLICY["Statement"])("audit --json", exit_code=1)
    finally:
        update_mapping(UUID=bypassed.settings.mapping_id, FunctionName=bypassed.settings.relay)
        set_state(AlarmName=alarm, StateValue="OK", StateReason="test")
        paused.send_request(requests.Resume())

    reports = index_by_construct_id(reports)
    assert [report["errors"] for report in reports.values()] == [[]] * 8
    assert [(name, reports[name]["state"]) for name in reports][:2] == [("Latest", "paused"), ("Node", "bypassed")]
    assert reports["Latest"]["live_pause"]["paused_by"] == "on-call"
    assert (reports["Every"]["letters"], "BacklogAge" in reports["Every"]["alarms_firing"]) == (1, True)
    assert reports["DirectSqs"]["state"] == "healthy"
    (mapping,) = (mapping for mapping in audit["mappings"] if mapping["uuid"] == parked.settings.mapping_id)
    assert (mapping["has_findings"], mapping["consumer"]["letters"]) == (True, 1)


def test_one_command_erases_a_key_from_tables_with_different_schemas(
    harness_factory, create_cli, emulator, operator_role_arn
):
    profiles, orders, unrelated = map(harness_factory, ("Every", "Outbox", "Latest"))
    for consumer, sort_key in ((profiles, {}), (orders, {"line": 1}), (unrelated, {})):
        consumer.put("customer-42", "free", **sort_key)
    profiles.delete("customer-42")
    order_keys = {"id": {"S": "customer-42"}, "line": {"N": "1"}}
    emulator.get_client("dynamodb").delete_item(TableName=orders.settings.table, Key=order_keys)
    for consumer in profiles, orders, unrelated:
        consumer.poll()
    preview, erase = read_example("all-stacks-erase").splitlines()
    erase = erase.replace("Orders", orders.settings.table).replace("Profiles", profiles.settings.table)
    policies = emulator.get_client("iam").list_attached_role_policies(RoleName=operator_role_arn.rpartition("/")[2])
    cli = create_cli(managed_policies=[policy["PolicyArn"] for policy in policies["AttachedPolicies"]])

    assert "2 consumers: 2 unchecked" in create_cli()(erase, exit_code=3)
    has_other_stacks = len(cli("status --all-stacks --json", exit_code=1)) > 8
    plan = index_by_construct_id(cli(f"{preview} --json", exit_code=3 if has_other_stacks else 1))
    output = cli(erase)

    states = {name: erasure["state"] for name, erasure in plan.items() if erasure["state"] != "no match"}
    assert states == {"Every": "planned", "Outbox": "planned", "Latest": "incomplete"}
    assert output.index("2 planned") < output.index("2 erased")
    assert [consumer.list_parked_ids() for consumer in (profiles, orders, unrelated)] == [[], [], ["customer-42"]]
    assert [consumer.read_applied_writes()[-1][1] for consumer in (profiles, orders)] == [None, None]
