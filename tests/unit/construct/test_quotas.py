"""Large and restricted apps: many tables, precreated roles, other accounts."""

import json
import re
from pathlib import Path

import pytest
from aws_cdk import App, Environment, NestedStack, Stack
from aws_cdk import aws_dynamodb as dynamodb
from aws_cdk import aws_iam as iam
from aws_cdk import aws_kms as kms

from resilient_stream_consumer import Delivery
from tests.support import apps
from tests.support.configurations import create_consumer_with_resync

MAX_INLINE_SIZE, MAX_MANAGED_SIZE, MAX_MANAGED_POLICIES = 10_240, 6_144, 10
MAX_RESOURCES, MAX_PARAMETERS, MAX_OUTPUTS, MAX_TEMPLATE_BYTES = 500, 200, 200, 1_000_000
NESTED_STACK = "Shop-Group0NestedStackGroup0NestedStackResource633E4DAB-1ABCDEFGHIJKL"
ACCOUNT = "ap-southeast-2:111122223333"
# The deployed value of a reference, by a pattern on its name. Lambda, SQS and Step Functions limit name lengths.
DEPLOYED_VALUES = {
    "AWS::Partition": "aws",
    "AWS::Region": "ap-southeast-2",
    "AWS::AccountId": "111122223333",
    "StateMachine.*Name": "n" * 80,
    "StateMachine": f"arn:aws:states:{ACCOUNT}:stateMachine:{'n' * 80}",
    "StackId|NestedStackResource[0-9A-F]*['\"]}": f"arn:aws:cloudformation:{ACCOUNT}:stack/{NESTED_STACK}/{'u' * 36}",
    "Function": f"arn:aws:lambda:{ACCOUNT}:function:{'n' * 64}",
    "Queue": f"arn:aws:sqs:{ACCOUNT}:{'n' * 80}",
    "Mapping": "u" * 36,
    "Bucket": f"arn:aws:s3:::{'n' * 63}",
    "": f"arn:aws:dynamodb:{ACCOUNT}:table/{NESTED_STACK}-Table2Store929ADD6D-1ABCDEFGHIJKL",
}


def measure_policy_size(document):
    def substitute_references(value):
        match value:
            case {"Fn::Join": [separator, parts]}:
                return separator.join(map(substitute_references, parts))
            case {"Ref": _} | {"Fn::GetAtt": _} | {"Fn::ImportValue": _}:
                return next(text for pattern, text in DEPLOYED_VALUES.items() if re.search(pattern, str(value)))
            case dict():
                return {key: substitute_references(member) for key, member in value.items()}
        return [substitute_references(member) for member in value] if isinstance(value, list) else value

    return len(json.dumps(substitute_references(document), separators=(",", ":")))


def assert_within_quotas(app):
    for template in apps.read_templates(app).values():
        resources = template["Resources"]
        assert len(resources) <= MAX_RESOURCES
        assert len(template.get("Parameters", ())) <= MAX_PARAMETERS
        assert len(template.get("Outputs", ())) <= MAX_OUTPUTS
        assert len(json.dumps(template, indent=1)) <= MAX_TEMPLATE_BYTES
        inline_sizes = {}
        for resource in resources.values():
            properties = resource.get("Properties", {})
            assert len(properties.get("ManagedPolicyArns", ())) <= MAX_MANAGED_POLICIES
            if resource["Type"] == "AWS::IAM::ManagedPolicy":
                assert measure_policy_size(properties["PolicyDocument"]) <= MAX_MANAGED_SIZE
            for role in (
                map(apps.to_text, properties.get("Roles", ())) if resource["Type"] == "AWS::IAM::Policy" else ()
            ):
                inline_sizes[role] = inline_sizes.get(role, 0) + measure_policy_size(properties["PolicyDocument"])
        assert max(inline_sizes.values(), default=0) <= MAX_INLINE_SIZE


def test_one_function_serves_50_tables_and_its_role_gets_nothing():
    stack = apps.create_stack()
    function = apps.create_function(stack)
    for group in range(5):
        nested = NestedStack(stack, f"Group{group}")
        consumers = [apps.create_consumer(nested, f"Table{number}", function=function) for number in range(10)]
    assert_within_quotas(stack.node.root)
    assert consumers[-1].function_policy.document.is_empty
    assert apps.SynthesizedStack(stack).get_permissions(function.role) == {}


def test_one_role_operates_30_consumers_in_nested_stacks():
    stack = apps.create_stack()
    operator = apps.create_role(stack, "OnCall", "ec2")
    operator.add_managed_policy(iam.ManagedPolicy.from_aws_managed_policy_name("CloudWatchLogsReadOnlyAccess"))
    for group in range(5):
        nested = NestedStack(stack, f"Group{group}")
        for number in range(6):
            create_consumer_with_resync(nested, operator, id=f"Table{number}")
    assert_within_quotas(stack.node.root)
    assert len(apps.SynthesizedStack(stack).get_permissions(operator)["lambda:InvokeFunction"]) == 30


def test_without_a_relay_a_role_that_would_exceed_its_policy_quota_is_rejected():
    stack = apps.create_stack()
    props = {"function": apps.create_function(stack), "relay": False, "delivery": Delivery.LATEST_STATE}

    def add_tables(numbers):
        for number in numbers:
            apps.create_consumer(stack, f"Table{number}", **props)

    add_tables(range(10))
    assert_within_quotas(stack.node.root)
    stack = apps.create_stack()
    props["function"] = apps.create_function(stack)
    with pytest.raises(ValueError, match=r"10,240 characters that IAM allows\. Omit relay"):
        add_tables(range(15))


def test_the_report_on_precreated_roles_has_every_statement(tmp_path):
    def build(stack):
        return create_consumer_with_resync(stack, encryption_key=kms.Key(stack, "Key"), tracing=True)

    baseline_stack = Stack(App(), "Shop")
    consumer = build(baseline_stack)
    roles = [child for child in baseline_stack.node.find_all() if isinstance(child, iam.Role)]
    expected = {role.node.path: apps.SynthesizedStack(baseline_stack).get_permissions(role).keys() for role in roles}
    assert len(expected[consumer.replay_function.role.node.path]) > 15

    stack = Stack(App(outdir=str(tmp_path)), "Shop")
    iam.Role.customize_roles(stack, use_precreated_roles={path: f"role{n}" for n, path in enumerate(expected)})
    build(stack)
    assert not [kind for kind in ("IAM::Role", "IAM::Policy") if apps.SynthesizedStack(stack).find_by_type(kind)]
    report = json.loads(Path(tmp_path, "iam-policy-report.json").read_text())
    for role in (role for role in report["roles"] if not role["roleConstructPath"].endswith("/ScalingRole")):
        policies = role["identityPolicyStatements"] + role["managedPolicyStatements"]
        actions = {action for statement in policies for action in apps.to_list(statement["Action"])}
        assert actions == expected.pop(role["roleConstructPath"]), role["roleConstructPath"]
    assert not expected


FOREIGN_TABLE_ARN = "arn:aws:dynamodb:us-east-1:444455556666:table/orders"
FOREIGN_STREAM_ARN = f"{FOREIGN_TABLE_ARN}/stream/2026-01-01T00:00:00.000"


@pytest.mark.parametrize(
    "attributes", [{"table_arn": FOREIGN_TABLE_ARN}, {"table_name": "orders"}], ids=["by ARN", "by name"]
)
def test_a_table_in_another_account_is_read_by_its_arn(attributes):
    stack = apps.create_stack()
    table = dynamodb.Table.from_table_attributes(stack, "Orders", table_stream_arn=FOREIGN_STREAM_ARN, **attributes)
    consumer = create_consumer_with_resync(stack, table=table)
    synthesized = apps.SynthesizedStack(stack)
    for function in consumer.relay_function, consumer.replay_function:
        assert synthesized.read_settings(function)[0]["table"] == FOREIGN_TABLE_ARN
    assert synthesized.get_permissions(consumer.replay_function.role)["dynamodb:Scan"] >= {FOREIGN_TABLE_ARN}
    assert synthesized.get_permissions(consumer.relay_function.role)["dynamodb:GetRecords"] == {FOREIGN_STREAM_ARN}
    assert synthesized.get_permissions(consumer.replay_function.role)["dynamodb:DescribeStream"] == {FOREIGN_STREAM_ARN}


def test_a_stream_in_another_region_is_rejected():
    stack = Stack(App(), "Shop", env=Environment(account="111122223333", region="eu-west-1"))
    with pytest.raises(ValueError, match="only streams of its own Region"):
        apps.create_consumer(stack, table=apps.import_table(stack))
