"""A stack with dead letters is upgraded from the release at `RELEASE_COMMIT` to the working tree, by one deploy."""

import itertools
import json
import os
import shlex
import sys
import threading
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from local.install import PROJECT_ROOT
from local.mapping import DeployedMapping
from local.server import wait_until
from resilient_stream_runtime.ports import REPLAY_TRIGGER_MESSAGE
from resilient_stream_runtime.store import EntryType
from resilient_stream_tools.operations import find_consumer

STACK = "Upgraded"
# CloudFormation replaces a layer version whenever its content changes, and an alarm has no state to lose.
REPLACEABLE_TYPES = {"AWS::Lambda::LayerVersion", "AWS::CloudWatch::Alarm"}

APP_SOURCE = """
import sys
from pathlib import Path

import aws_cdk as cdk
from aws_cdk import aws_dynamodb as dynamodb, aws_lambda as lambda_

import resilient_stream_consumer as library

stack_name, source_directory = sys.argv[1:]
assert Path(library.__file__).is_relative_to(source_directory), library.__file__
app = cdk.App()
stack = cdk.Stack(app, stack_name)
for name in ("EVERY_CHANGE", "LATEST_STATE"):
    consumer = library.ResilientStreamConsumer(
        stack,
        name,
        partition_key=dynamodb.Attribute(name="id", type=dynamodb.AttributeType.STRING),
        code=lambda_.Code.from_asset("handler", exclude=["__pycache__"]),
        handler="index.handler",
        environment={"SINK_PATH": str(Path(name).resolve())},
        delivery=library.Delivery[name],
    )
    prefix = name.replace("_", "")
    cdk.CfnOutput(stack, f"{prefix}Table", value=consumer.table.table_name)
    cdk.CfnOutput(stack, f"{prefix}Mapping", value=consumer.event_source_mapping.event_source_mapping_id)
    cdk.CfnOutput(stack, f"{prefix}Store", value=consumer.dead_letter_table.table_name)
    cdk.CfnOutput(stack, f"{prefix}Replay", value=consumer.replay_function.function_name)
app.synth()
"""

HANDLER_SOURCE = """
import os

from resilient_stream_runtime import PoisonRecord, record_handler, to_json


@record_handler
def handler(change):
    price = change.new["price"]
    if isinstance(price, str) and "IS_FIXED" not in os.environ:
        raise PoisonRecord("price must be a number")
    with open(os.environ["SINK_PATH"], "a") as sink:
        sink.write(to_json([change.id, price]) + "\\n")
"""


class ConsumerHarness:
    """Uses only the stack's outputs, so that it works on both releases."""

    def __init__(self, emulator, outputs, name, app_directory):
        prefix = name.replace("_", "")
        self.written_prices = defaultdict(list)
        self._emulator = emulator
        self._name = name
        self._table_name = outputs[f"{prefix}Table"]
        self._store_name = outputs[f"{prefix}Store"]
        self._replay_function = outputs[f"{prefix}Replay"]
        self._mapping = DeployedMapping(emulator, outputs[f"{prefix}Mapping"])
        self._sink_path = app_directory / name

    def deliver_changes(self, *changes):
        """Write each `(item_id, price)` to the table, and poll until the stream is drained."""
        for item_id, price in changes:
            item = {"id": {"S": item_id}, "price": {"S" if isinstance(price, str) else "N": str(price)}}
            self._emulator.get_client("dynamodb").put_item(TableName=self._table_name, Item=item)
            self.written_prices[item_id].append(price)
        self._mapping.poll()

    def supports_action(self, action):
        return self._mapping.invoke(self._replay_function, {"action": action}).kind == "returned"

    def run_scheduled_replay(self):
        """Return the number of dead letters that remain."""
        outcome = self._mapping.invoke(self._replay_function, {"action": "scheduled"})
        assert outcome.kind == "returned", outcome.payload
        return outcome.payload["backlog"]

    def send_replay_trigger(self):
        """Send the message of an upgraded relay, and wait until the replay function has consumed it."""
        sqs, lambda_client = self._emulator.get_client("sqs"), self._emulator.get_client("lambda")
        [mapping] = lambda_client.list_event_source_mappings(FunctionName=self._replay_function)["EventSourceMappings"]
        url = sqs.get_queue_url(QueueName=mapping["EventSourceArn"].rpartition(":")[2])["QueueUrl"]
        sqs.send_message(QueueUrl=url, MessageBody=REPLAY_TRIGGER_MESSAGE)

        def is_queue_empty():
            names = ["ApproximateNumberOfMessages", "ApproximateNumberOfMessagesNotVisible"]
            return set(sqs.get_queue_attributes(QueueUrl=url, AttributeNames=names)["Attributes"].values()) == {"0"}

        wait_until(is_queue_empty, "the replay trigger to be consumed")

    def find_operations(self):
        """Return the working tree's operations API."""
        return find_consumer(STACK, self._name, session=self._emulator.session, endpoint_url=self._emulator.url)

    def count_dead_letters_by_item(self):
        """A notice counts as an item."""
        return {summary.item_id: summary.letters for summary in self.find_operations().items()}

    def list_entry_formats(self):
        """Return the distinct formats of the rows that hold ordered entries."""
        pages = self._emulator.get_client("dynamodb").get_paginator("scan").paginate(TableName=self._store_name)
        rows = [row for row in pages.search("Items") if row["sk"]["S"].startswith(f"{EntryType.ORDERED}#")]
        return sorted({int(row["format"]["N"]) for row in rows})

    def deploy_fix(self):
        function_arn, client = self.find_operations().settings.function_arn, self._emulator.get_client("lambda")
        variables = client.get_function_configuration(FunctionName=function_arn)["Environment"]["Variables"]
        client.update_function_configuration(
            FunctionName=function_arn, Environment={"Variables": variables | {"IS_FIXED": "true"}}
        )

    def list_applied_prices(self, item_id):
        changes = map(json.loads, self._sink_path.read_text().splitlines())
        return [price for applied_id, price in changes if applied_id == item_id]


@pytest.fixture
def app_directory(tmp_path):
    directory = tmp_path / "app"
    (directory / "handler").mkdir(parents=True)
    (directory / "handler/index.py").write_text(HANDLER_SOURCE)
    (directory / "app.py").write_text(APP_SOURCE)
    return directory


def deploy_app(emulator, app_directory, source_directory):
    """Deploy with the library in `source_directory`, and return the stack's outputs."""
    python_path = os.pathsep.join([str(source_directory / "constructs_lib"), str(source_directory / "lambda")])
    command = ["env", f"PYTHONPATH={python_path}", sys.executable, "app.py", STACK, str(source_directory)]
    return emulator.deploy(shlex.join(command), cwd=app_directory)[STACK]


def list_stack_resources(emulator):
    """Return each resource's `(type, logical id, physical id)`."""
    resources = emulator.get_client("cloudformation").describe_stack_resources(StackName=STACK)["StackResources"]
    return {(entry["ResourceType"], entry["LogicalResourceId"], entry["PhysicalResourceId"]) for entry in resources}


@contextmanager
def write_continuously(every_change, latest_state):
    """Write to blocked and healthy items while the block runs. A valid price would unblock a LATEST_STATE item."""
    is_stopped = threading.Event()

    def write_until_stopped():
        for price in itertools.count(10):
            every_change.deliver_changes(("p", price), ("q", price), ("healthy", price))
            latest_state.deliver_changes(("p", f"invalid {price}"), ("healthy", price))
            if is_stopped.wait(0.25):
                return

    with ThreadPoolExecutor(1) as pool:
        writer = pool.submit(write_until_stopped)
        try:
            yield
        finally:
            is_stopped.set()
        writer.result()


def test_an_upgrade_under_writes_keeps_stateful_resources_and_replays_dead_letters_in_order(
    emulator, release_directory, app_directory
):
    outputs = deploy_app(emulator, app_directory, release_directory)
    every_change = ConsumerHarness(emulator, outputs, "EVERY_CHANGE", app_directory)
    latest_state = ConsumerHarness(emulator, outputs, "LATEST_STATE", app_directory)
    for consumer in (every_change, latest_state):
        consumer.deliver_changes(("p", 1))
        consumer.deliver_changes(("p", "free"), ("p", 3), ("p", "gratis"))
    assert (every_change.run_scheduled_replay(), latest_state.run_scheduled_replay()) == (3, 1)
    # The scheduled run has put "p" in the merged row of blocked keys. "q" is in an added row.
    every_change.deliver_changes(("q", "free"))
    resources_before = list_stack_resources(emulator)
    # The release lacks this action, which shows whose code is running.
    assert not every_change.supports_action("describe_function")
    assert every_change.list_entry_formats() == [1]
    # CloudFormation can update the relay before the replay function.
    every_change.send_replay_trigger()

    with write_continuously(every_change, latest_state):
        assert deploy_app(emulator, app_directory, PROJECT_ROOT) == outputs

    assert every_change.supports_action("describe_function")
    replaced_resources = resources_before - list_stack_resources(emulator)
    assert [resource for resource in replaced_resources if resource[0] not in REPLACEABLE_TYPES] == []
    every_change.deliver_changes(("p", 5), ("q", 2), ("healthy", 1))
    written_prices = every_change.written_prices
    assert every_change.list_entry_formats() == [1, 2]
    assert [every_change.list_applied_prices(item_id) for item_id in "pq"] == [[1], []]
    assert every_change.count_dead_letters_by_item() == {
        "p": len(written_prices["p"]) - 1,
        "q": len(written_prices["q"]),
    }
    assert latest_state.count_dead_letters_by_item() == {"p": 1}

    for consumer in (every_change, latest_state):
        consumer.deploy_fix()
        wait_until(lambda consumer=consumer: not consumer.run_scheduled_replay(), "scheduled replay")
        assert consumer.count_dead_letters_by_item() == {}
        assert consumer.list_applied_prices("healthy") == consumer.written_prices["healthy"]
    assert {item_id: every_change.list_applied_prices(item_id) for item_id in written_prices} == written_prices
    assert latest_state.list_applied_prices("p")[-1] == latest_state.written_prices["p"][-1]
    assert every_change.list_entry_formats() == []
