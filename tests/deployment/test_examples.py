"""The commands in each example's README deploy a working consumer to the emulator, with IAM enforced."""

import json
import os
import re
import subprocess

import pytest
from botocore.exceptions import ClientError

from local.consumer import DeployedConsumer
from local.environment import ACCOUNT
from local.install import install_sam_cli
from local.mapping import DeployedMapping
from resilient_stream_runtime.model.values import encode_image
from tests.support.example_apps import ExampleApp


class DeployedExample(ExampleApp):
    def __init__(self, name, parent_directory, environment, emulator):
        super().__init__(name, parent_directory, environment)
        self.emulator = emulator
        [self.status_command] = self.list_commands("status")
        self.stack = self.status_command.split("--stack ")[1]

    def list_resource_ids(self, resource_type):
        resources = self.emulator.get_client("cloudformation").describe_stack_resources(StackName=self.stack)
        return [
            resource["PhysicalResourceId"]
            for resource in resources["StackResources"]
            if resource["ResourceType"] == resource_type
        ]

    def put_orders(self, table, *orders):
        for order in orders:
            self.emulator.get_client("dynamodb").put_item(TableName=table, Item=encode_image(order))

    def read_audited_statuses(self, function_arn, order_id):
        """Return the statuses that the handler has logged for `order_id`, in order."""
        function = self.emulator.get_client("lambda").get_function_configuration(FunctionName=function_arn)
        paginator = self.emulator.get_client("logs").get_paginator("filter_log_events")
        messages = paginator.paginate(logGroupName=function["LoggingConfig"]["LogGroup"]).search("events[].message")
        return re.findall(rf'"order":"{order_id}","status":"(\w+)"', "".join(messages))

    def create_operator_role(self):
        """Create a role that has only the template's operator policy, and return its ARN."""
        [stack] = self.emulator.get_client("cloudformation").describe_stacks(StackName=self.stack)["Stacks"]
        [policy] = (output for output in stack["Outputs"] if output["OutputKey"].endswith("OperatorPolicyArn"))
        statement = {
            "Effect": "Allow",
            "Action": "sts:AssumeRole",
            "Principal": {"AWS": f"arn:aws:iam::{ACCOUNT}:root"},
        }
        iam, role_name = self.emulator.get_client("iam"), f"{self.stack}-operator"
        role = iam.create_role(RoleName=role_name, AssumeRolePolicyDocument=json.dumps({"Statement": [statement]}))
        iam.attach_role_policy(RoleName=role_name, PolicyArn=policy["OutputValue"])
        return role["Role"]["Arn"]

    def run_as_role(self, role_arn, command, *, exit_code):
        """Run `command` with `--json`, and return its parsed output."""
        environment = self.emulator.build_environment(role=role_arn)
        result = subprocess.run(f"{command} --json", shell=True, env=environment, capture_output=True, text=True)
        assert result.returncode == exit_code, result.stdout + result.stderr
        return json.loads(result.stdout)

    def fix_handler(self):
        """Give an order that has no status the status NEW."""
        [handler] = self.directory.glob("src/audit.*")
        handler.write_text(handler.read_text().replace("status.S;", 'status?.S ?? "NEW";'))


@pytest.fixture
def create_example(emulator, tool_environment, tmp_path):
    return lambda name: DeployedExample(name, tmp_path, tool_environment, emulator)


def check_parking_and_replay(example):
    consumer = DeployedConsumer(example.emulator, example.stack)
    table, function_arn = consumer.settings.table, consumer.settings.function_arn
    operator_role = example.create_operator_role()
    operator_client = example.emulator.get_client("dynamodb", role=operator_role)
    with pytest.raises(ClientError, match="AccessDenied"):
        operator_client.put_item(TableName=table, Item=encode_image({"id": "denied"}))

    example.put_orders(table, {"id": "bad"})
    consumer.poll()
    example.put_orders(table, {"id": "bad", "status": "PAID"}, {"id": "good", "status": "PAID"})
    consumer.poll()
    assert example.read_audited_statuses(function_arn, "good") == ["PAID"]
    assert example.read_audited_statuses(function_arn, "bad") == []
    assert [(summary.item_id, summary.letters) for summary in consumer.list_summaries()] == [("bad", 2)]
    [report] = example.run_as_role(operator_role, example.status_command, exit_code=1)
    [cause] = report["backlog"]["causes"]
    assert (cause["items"], cause["letters"]) == (1, 2)
    assert "Cannot read properties of undefined" in cause["label"]

    example.fix_handler()
    example.run_block("deploy")
    example.run_as_role(operator_role, f"resilient-stream replay --stack {example.stack} --all", exit_code=0)
    assert example.read_audited_statuses(function_arn, "bad") == ["NEW", "PAID"]
    [report] = example.run_as_role(operator_role, example.status_command, exit_code=0)
    assert report["backlog"]["letters"] == 0


def test_sam_deploys_a_consumer_that_parks_and_replays_in_order(create_example, monkeypatch):
    monkeypatch.setenv("PATH", str(install_sam_cli().parent), prepend=os.pathsep)
    example = create_example("sam")
    example.run_block("deploy")
    check_parking_and_replay(example)


def test_typescript_cdk_deploys_a_consumer_that_parks_and_replays_in_order(create_example, emulator):
    emulator.bootstrap()
    example = create_example("typescript_cdk")
    example.run_block("deploy")
    check_parking_and_replay(example)


def test_serverless_adopts_a_live_mapping_and_then_parks_and_replays_in_order(create_example, emulator):
    example = create_example("serverless")
    example.run_block("deploy-before")
    [table] = example.list_resource_ids("AWS::DynamoDB::Table")
    [uuid] = example.list_resource_ids("AWS::Lambda::EventSourceMapping")
    plain_mapping = DeployedMapping(emulator, uuid)
    plain_settings = plain_mapping.poller.settings
    example.put_orders(table, {"id": "earlier", "status": "PAID"})
    plain_mapping.poll()
    assert example.read_audited_statuses(plain_settings.function_arn, "earlier") == ["PAID"]

    example.run_block("deploy")

    mappings = emulator.get_client("lambda").list_event_source_mappings(EventSourceArn=plain_settings.stream_arn)
    [mapping] = mappings["EventSourceMappings"]
    assert (mapping["UUID"], mapping["StartingPosition"]) == (uuid, "LATEST")
    assert mapping["FunctionArn"] != plain_settings.function_arn
    check_parking_and_replay(example)
