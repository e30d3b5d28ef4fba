"""The resync state machine, and an operator's permissions."""

import json

import pytest
from aws_cdk import Duration, NestedStack
from aws_cdk import aws_events as events
from aws_cdk import aws_iam as iam

from resilient_stream_consumer import Delivery
from resilient_stream_runtime.replay.resync import InvalidResync
from tests.support import apps
from tests.support.configurations import create_sibling_stack


def create_mirror(scope, id="Sync"):
    return apps.create_consumer(scope, id, delivery=Delivery.LATEST_STATE)


@pytest.fixture(scope="module")
def consumer():
    stack = apps.create_stack()
    consumer = create_mirror(stack)
    consumer.grant_operate(apps.create_role(stack, "Early", "ec2"))
    consumer.add_resync(
        schedule=events.Schedule.rate(Duration.days(7)), segments=64, concurrency=16, items_per_second=9
    )
    consumer.grant_operate(apps.create_role(stack, "Late", "ec2"))
    consumer.resync.grant_start(apps.create_role(stack, "Sweeper"))
    return consumer


@pytest.fixture(scope="module")
def synthesized(consumer):
    return apps.SynthesizedStack(consumer.node.scope)


def get_role_permissions(synthesized, role_id):
    return synthesized.get_permissions(synthesized.stack.node.find_child(role_id))


def test_segments_run_as_child_executions_and_retry_for_hours(consumer, synthesized):
    states = json.loads(apps.to_text(synthesized[consumer.resync.state_machine]["DefinitionString"]))["States"]
    assert {"segments": 64, "concurrency": 16, "items_per_second": 9}.items() <= states["Plan"]["Parameters"].items()
    segments = states["Segments"]
    assert (segments["MaxConcurrency"], segments["ResultPath"]) == (16, None)
    assert segments["ItemProcessor"]["ProcessorConfig"]["Mode"] == "DISTRIBUTED"
    assert segments["ItemProcessor"]["States"]["Wait"]["SecondsPath"] == "$.wait_seconds"
    retry = segments["ItemProcessor"]["States"]["Step"]["Retry"][-1]
    intervals = [retry["IntervalSeconds"] * retry["BackoffRate"] ** attempt for attempt in range(retry["MaxAttempts"])]
    assert sum(min(interval, retry["MaxDelaySeconds"]) for interval in intervals) > 5 * 3600
    assert states["Plan"]["Retry"][0] == {"ErrorEquals": [InvalidResync.__name__], "MaxAttempts": 0}


def test_resync_is_scheduled_and_known_to_replay(consumer, synthesized):
    [target] = synthesized[consumer.resync.rule]["Targets"]
    assert (target["Arn"], target["Input"]) == (
        {"Ref": synthesized.get_logical_id(consumer.resync.state_machine)},
        "{}",
    )
    [settings] = synthesized.read_settings(consumer.replay_function)
    assert settings["resync"] == synthesized.get_logical_id(consumer.resync.state_machine)
    assert settings["alarms"]["ResyncFailed"] == synthesized.get_logical_id(consumer.alarms["ResyncFailed"])
    assert (
        synthesized.resolve_text(consumer.table.table_arn)
        in synthesized.get_permissions(consumer.replay_function.role)["dynamodb:Scan"]
    )


def test_the_state_machine_can_start_segments_and_grant_start_allows_only_starting(consumer, synthesized):
    machine_arns = {synthesized.resolve_text(consumer.resync.state_machine.state_machine_arn)}
    assert synthesized.get_permissions(consumer.resync.state_machine.role)["states:StartExecution"] == machine_arns
    assert get_role_permissions(synthesized, "Sweeper") == {"states:StartExecution": machine_arns}


def test_an_operator_reads_and_invokes_but_writes_nothing(consumer, synthesized):
    granted = get_role_permissions(synthesized, "Late")
    assert granted.keys() == {
        *("cloudformation:DescribeStacks", "cloudformation:ListStackResources"),
        *("cloudwatch:DescribeAlarms", "cloudwatch:GetMetricData"),
        *("dynamodb:BatchGetItem", "dynamodb:DescribeTable", "dynamodb:Query", "dynamodb:Scan"),
        *("lambda:GetEventSourceMapping", "lambda:GetFunctionConfiguration", "lambda:InvokeFunction"),
        "lambda:GetAccountSettings",
        *("sqs:GetQueueAttributes", "states:DescribeExecution", "states:StartExecution"),
    }
    assert [action for action in granted if "*" in granted[action]] == [
        "cloudwatch:GetMetricData",
        "lambda:GetAccountSettings",
    ]
    assert granted["lambda:InvokeFunction"] == {synthesized.resolve_text(consumer.replay_function.function_arn)}
    assert synthesized.resolve_text(consumer.table.table_arn) not in granted["dynamodb:Scan"]


def test_the_order_of_grant_operate_and_add_resync_does_not_matter(synthesized):
    assert get_role_permissions(synthesized, "Early") == get_role_permissions(synthesized, "Late")


def test_an_operator_can_list_the_parent_and_nested_stacks():
    stack = apps.create_stack()
    operator = apps.create_role(stack, "OnCall", "ec2")
    create_mirror(NestedStack(stack, "Inner")).grant_operate(operator)
    stacks = apps.SynthesizedStack(stack).get_permissions(operator)["cloudformation:ListStackResources"]
    assert len(stacks) == 2
    assert "<AWS::StackId>" in stacks


def test_operator_policies_are_created_once_in_the_grantees_stack():
    stack = apps.create_stack()
    people = create_sibling_stack(stack, "People")
    imported, group = iam.Role.from_role_name(people, "Imported", "on-call"), iam.Group(people, "Team")
    for consumer in create_mirror(stack, "A"), create_mirror(stack, "B"):
        for grantee in imported, group, group:
            assert consumer.grant_operate(grantee).success
    synthesized = apps.SynthesizedStack(people)
    assert len(synthesized.find_policies(imported)) == len(synthesized[group]["ManagedPolicyArns"]) == 1
    assert stack.dependencies == []
