"""Two generated templates as nested stacks, deployed by CloudFormation alone, and operated under their policies."""

import json
from functools import partial

import pytest
from botocore.exceptions import ClientError

from local.consumer import DeployedConsumer
from resilient_stream_runtime.replay import requests
from resilient_stream_tools.testing import stream_record
from tests.integration.command_line import run_command
from tests.support.generated_templates import generate_template, select_properties

pytestmark = pytest.mark.xdist_group("library_stack")

STACK, BUCKET, TABLE = "Generated", "generated-templates", "generated-orders"
OPTIONS = {
    "Ledger": "--code-bucket " + BUCKET,
    "Mirror": "--inline --delivery LATEST_STATE --resync --resync-segments 1",
}
HANDLER_SOURCE = """
def handler(event, context):
    for record in event["Records"]:
        print("applied", int(record["dynamodb"]["NewImage"]["price"]["N"]), "end")
"""


def build_role(principal, **properties):
    statement = {"Effect": "Allow", "Action": "sts:AssumeRole", "Principal": principal}
    trust_policy = {"Version": "2012-10-17", "Statement": [statement]}
    return {"Type": "AWS::IAM::Role", "Properties": {"AssumeRolePolicyDocument": trust_policy, **properties}}


def build_operator_role(*output_names):
    arns = [{"Fn::GetAtt": [stack, f"Outputs.{name}"]} for stack in OPTIONS for name in output_names]
    return build_role({"AWS": {"Ref": "AWS::AccountId"}}, ManagedPolicyArns=arns)


def build_parent_template(bucket_url):
    table = {
        "TableName": TABLE,
        "BillingMode": "PAY_PER_REQUEST",
        "KeySchema": [{"AttributeName": "id", "KeyType": "HASH"}],
        "AttributeDefinitions": [{"AttributeName": "id", "AttributeType": "S"}],
        "StreamSpecification": {"StreamViewType": "NEW_AND_OLD_IMAGES"},
    }
    function = {
        "Role": {"Fn::GetAtt": ["HandlerRole", "Arn"]},
        "Runtime": "python3.14",
        "Handler": "index.handler",
        "Code": {"ZipFile": HANDLER_SOURCE},
    }
    parameters = {
        "StreamArn": {"Fn::GetAtt": ["Table", "StreamArn"]},
        "FunctionArn": {"Fn::GetAtt": ["Handler", "Arn"]},
        "AlarmTopicArn": {"Ref": "Pager"},
        "ParentStackId": {"Ref": "AWS::StackId"},
    }
    resources = {
        "Table": {"Type": "AWS::DynamoDB::Table", "Properties": table},
        "HandlerRole": build_role({"Service": "lambda.amazonaws.com"}),
        "Handler": {"Type": "AWS::Lambda::Function", "Properties": function},
        "Pager": {"Type": "AWS::SNS::Topic"},
        "Operator": build_operator_role("OperatorPolicyArn"),
        "Supplier": build_operator_role("OperatorPolicyArn", "SupplyRecordsPolicyArn"),
    }
    for name in OPTIONS:
        properties = {"TemplateURL": f"{bucket_url}/{name}.json", "Parameters": parameters}
        resources[name] = {"Type": "AWS::CloudFormation::Stack", "Properties": properties}
    outputs = {name: {"Value": {"Fn::GetAtt": [name, "Arn"]}} for name in ("Operator", "Supplier")}
    return {"Resources": resources, "Outputs": outputs}


@pytest.fixture
def role_arns(emulator, tmp_path):
    """Deploy the stack, and return the ARNs of its Operator and Supplier roles."""
    s3, cloudformation = emulator.get_client("s3"), emulator.get_client("cloudformation")
    s3.create_bucket(Bucket=BUCKET)
    for name, options in OPTIONS.items():
        template = generate_template(tmp_path / f"{name}.json", options)
        s3.upload_file(tmp_path / f"{name}.json", BUCKET, f"{name}.json")
        for function in select_properties(template, "AWS::Lambda::Function").values():
            if key := function["Code"].get("S3Key"):
                s3.upload_file(tmp_path / f"{name}.runtime.zip", BUCKET, key)
    body = json.dumps(build_parent_template(f"{emulator.url}/{BUCKET}"))
    cloudformation.create_stack(StackName=STACK, TemplateBody=body, Capabilities=["CAPABILITY_IAM"])
    cloudformation.get_waiter("stack_create_complete").wait(StackName=STACK, WaiterConfig={"Delay": 1})
    outputs = cloudformation.describe_stacks(StackName=STACK)["Stacks"][0]["Outputs"]
    return {output["OutputKey"]: output["OutputValue"] for output in outputs}


def test_the_commands_operate_both_copies_under_the_generated_policies(emulator, role_arns, tmp_path):
    environment = emulator.build_environment(role=role_arns["Operator"]) | {"RESILIENT_STREAM_STACK": STACK}
    cli = partial(run_command, environment, tmp_path)
    ledger, mirror = (DeployedConsumer(emulator, STACK, name) for name in OPTIONS)
    for price in {"S": "free"}, {"N": "5"}:
        emulator.get_client("dynamodb").put_item(TableName=TABLE, Item={"id": {"S": "order"}, "price": price})
    ledger.poll()
    mirror.poll()
    alarm_name = ledger.operations.physical_ids[ledger.settings.alarms["Backlog"]]
    emulator.get_client("cloudwatch").set_alarm_state(AlarmName=alarm_name, StateValue="ALARM", StateReason="test")

    reports = cli("status --json", exit_code=1)
    assert {report["consumer"]: list(report["alarms_firing"]) for report in reports} == {
        ledger.settings.name: ["Backlog"],
        mirror.settings.name: [],
    }
    ledger_stack = ledger.settings.name.removesuffix("/Consumer")
    assert "order" in cli(f"list --stack {ledger_stack} --consumer Consumer")
    assert "KeyError" in cli("show -c Ledger --key order")
    cli("pause -c Ledger")
    cli("export -c Ledger --output letters.jsonl")
    assert "free" in (tmp_path / "letters.jsonl").read_text()
    cli("replay -c Ledger --all", exit_code=1)
    cli("discard -c Ledger --key order --yes")
    cli("resume -c Ledger")
    assert ledger.replay_all() == []
    assert cli("resync -c Mirror --json")

    event = requests.to_event(requests.SupplyRecords([("Rescued", stream_record({"id": "lost"}, new={}))], []))
    request = {"FunctionName": f"{ledger.replay_function}:$LATEST", "Payload": json.dumps(event)}
    with pytest.raises(ClientError, match="AccessDenied"):
        emulator.get_client("lambda", role=role_arns["Operator"]).invoke(**request)
    assert "FunctionError" not in emulator.get_client("lambda", role=role_arns["Supplier"]).invoke(**request)
