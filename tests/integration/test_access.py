"""Access control and AWS lookups of a deployed consumer's functions, with IAM enforced."""

import json
import time
import uuid
from pathlib import Path

import pytest
from aws_cdk import App, Stack
from aws_cdk import aws_dynamodb as dynamodb
from botocore.exceptions import ClientError

from local.consumer import DeployedConsumer
from resilient_stream_runtime.replay import requests
from resilient_stream_runtime.store import Owner
from resilient_stream_tools.operations import OperationError
from resilient_stream_tools.testing import stream_record
from tests.integration.command_line import run_command
from tests.integration.library import STACK
from tests.support import apps

pytestmark = pytest.mark.xdist_group("library_stack")


def test_an_operator_cannot_supply_records(harness_factory, emulator, operator_role_arn):
    consumer, lambda_client = harness_factory("Every"), emulator.get_client("lambda", role=operator_role_arn)
    request = requests.SupplyRecords(
        [("RetryAttemptsExhausted", stream_record({"id": "forged"}, new={"price": 0}))], []
    )
    payload = json.dumps(requests.to_event(request))

    response = lambda_client.invoke(FunctionName=consumer.replay_function, Payload=payload)
    assert "grant_supply_records" in json.load(response["Payload"])["errorMessage"]
    with pytest.raises(ClientError, match="AccessDenied"):
        lambda_client.invoke(FunctionName=f"{consumer.replay_function}:$LATEST", Payload=payload)
    assert consumer.list_summaries() == []


def test_another_app_can_claim_a_store_only_after_the_owners_mapping_is_deleted(harness_factory, emulator, tmp_path):
    owner_consumer = harness_factory("Every")
    owner_consumer.put("item", "free")
    owner_consumer.poll()
    owner_consumer.replay()
    stack = Stack(App(outdir=str(tmp_path)), "Successor")
    apps.create_consumer(
        stack, dead_letter_table=dynamodb.Table.from_table_name(stack, "Retained", owner_consumer.settings.store)
    )
    emulator.deploy(Path(stack.node.root.synth().directory))
    successor = DeployedConsumer(emulator, "Successor")

    with pytest.raises(OperationError, match=f"belongs to the consumer {STACK}/Every"):
        successor.replay_all()
    assert owner_consumer.list_parked_ids() == ["item"]

    # Simulate a removed owner: no mapping has this UUID.
    owner_consumer.store.ownership.claim(Owner("Removed/Consumer", str(uuid.uuid4())), lambda owner: True, time.time)
    # No relay was seen to guard the store after the successor's was created, so its entry is not sent.
    assert [(summary.held, summary.kept) for summary in successor.replay_all()] == [(0, 1)]


def test_the_relay_has_permission_to_read_the_function_timeout(harness_factory, emulator):
    consumer = harness_factory("Every")
    consumer.put("item", 1)
    consumer.poll()

    assert consumer.read_prices() == {"item": 1}
    assert not emulator.count_log_matches(consumer.settings.relay_log_group, "reading the function's timeout failed")


def test_status_reports_a_recent_function_deployment(harness_factory, emulator, operator_role_arn, tmp_path):
    consumer = harness_factory("Outbox")
    time.sleep(1)  # The emulator's timestamps have a resolution of one second.
    consumer.redeploy()
    consumer.put("order", "free", line=1)
    consumer.poll()

    environment = emulator.build_environment(role=operator_role_arn)
    (report,) = run_command(environment, tmp_path, f"status -s {STACK} -c Outbox --json", exit_code=1)

    assert "The function was deployed at" in report["next_step"]
