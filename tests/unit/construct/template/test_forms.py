"""The generated template in each form: its inputs, its code, its policies, and two copies side by side."""

import hashlib
import json
import re
import subprocess
import sys
import zipfile
from types import SimpleNamespace

import pytest
from aws_cdk import App, Stack
from aws_cdk.cloudformation_include import CfnInclude
from cfnlint.api import lint

from resilient_stream_runtime.settings import REPLAY_VARIABLE
from tests.support.generated_templates import FRAGMENT_OPTIONS, run_generator, select_properties
from tests.support.manual import read_example

pytestmark = pytest.mark.xdist_group("generated_forms")

# Close to the limit for an item filter, with as many quotes to escape as it can have.
LARGE_FILTER = json.dumps({"dynamodb": {"NewImage": {"type": {"S": [f"{index:03}" for index in range(140)]}}}})
CUSTOMIZED_OPTIONS = f"""
    --id {"C" * 32} --code-bucket CodeBucket --delivery latest-state --filters '{LARGE_FILTER}' --batch-size 7
    --max-batching-window 2m --no-enabled --encryption-key KeyArn --vpc VpcId --vpc-subnets SubnetId
    --vpc-subnets subnet-0123456789abcdef0 --warning-actions WarningTopicArn --access-logs-bucket access-logs
    --log-retention ONE_WEEK --start-time 2025-01-01T01:00:00+01:00 --dashboard --tracing
    --security-groups GroupId --resync --resync-schedule 'rate(1 day)' --resync-segments 3
"""
SECOND_FRAGMENT_OPTIONS = f"""{FRAGMENT_OPTIONS} --id Audit --inline --function '{{"Ref": "Alias"}}'"""
HOST_RESOURCES = {
    "Orders": {
        "Type": "AWS::DynamoDB::Table",
        "Properties": {
            "BillingMode": "PAY_PER_REQUEST",
            "KeySchema": [{"AttributeName": "id", "KeyType": "HASH"}],
            "AttributeDefinitions": [{"AttributeName": "id", "AttributeType": "S"}],
            "StreamSpecification": {"StreamViewType": "NEW_AND_OLD_IMAGES"},
        },
    },
    "Indexer": {
        "Type": "AWS::Lambda::Function",
        "Properties": {
            "Role": "arn:aws:iam::123456789012:role/indexer",
            "Runtime": "python3.14",
            "Handler": "index.handler",
            "Code": {"ZipFile": "handler = print"},
        },
    },
    "Alias": {
        "Type": "AWS::Lambda::Alias",
        "Properties": {"FunctionName": {"Ref": "Indexer"}, "FunctionVersion": "1", "Name": "live"},
    },
    "Pager": {"Type": "AWS::SNS::Topic"},
}


@pytest.fixture(scope="module")
def forms(tmp_path_factory):
    """By file name: the three examples of the manual, a second fragment, and a template with many options."""
    directory = tmp_path_factory.mktemp("forms")
    lines = read_example("generate-templates").replace("\\\n", "").splitlines()
    options = dict(
        re.fullmatch(r"resilient-stream template --timeout 30 --output (\w+).json(.*)", line).groups() for line in lines
    )
    options |= {"customized": CUSTOMIZED_OPTIONS, "second_fragment": SECOND_FRAGMENT_OPTIONS}
    results = {}
    for name in options:
        path = directory / f"{name}.json"
        messages = run_generator(path, options[name])
        results[name] = SimpleNamespace(
            path=path,
            archive_path=directory / f"{name}.runtime.zip",
            messages=messages,
            template=json.loads(path.read_text()),
        )
    return results


@pytest.fixture(scope="module")
def merged_template(forms):
    first, second = forms["fragment"].template, forms["second_fragment"].template
    merged = {section: first[section] | second[section] for section in first}
    return merged | {"Resources": HOST_RESOURCES | merged["Resources"]}


def find_stream_mapping(template):
    mappings = select_properties(template, "AWS::Lambda::EventSourceMapping").items()
    (entry,) = ((logical_id, mapping) for logical_id, mapping in mappings if "StartingPosition" in mapping)
    return entry


def list_statements(template, logical_id_prefix):
    (policy,) = (entry for name, entry in template["Resources"].items() if name.startswith(logical_id_prefix))
    return policy["Properties"]["PolicyDocument"]["Statement"]


def render_value(value, resolve_reference):
    match value:
        case {"Fn::Join": [separator, parts]}:
            return separator.join(render_value(part, resolve_reference) for part in parts)
        case {"Fn::Select": [index, {"Fn::Split": [separator, text]}]}:
            return render_value(text, resolve_reference).split(separator)[index]
        case {"Ref": name} | {"Fn::GetAtt": [name, _]}:
            return resolve_reference(name)
    return value


def list_account_wide_names(template, stack_name):
    """Return the physical names and the custom metric dimensions that `template` has in the stack `stack_name`."""
    names = []
    for resource in template["Resources"].values():
        properties = resource["Properties"]
        keys = {"Name", f"{resource['Type'].split('::')[-1]}Name"}
        if resource["Type"] != "AWS::IAM::Policy":  # The name of an inline policy is local to its role.
            names += [properties[key] for key in keys & properties.keys()]
        if properties.get("Namespace") == "ResilientStreamConsumer":
            names += [dimension["Value"] for dimension in properties["Dimensions"]]
    pseudo_parameters = {"AWS::StackName": stack_name, "AWS::StackId": f"stack/{stack_name}/id-of-{stack_name}"}
    return {render_value(name, lambda reference: pseudo_parameters.get(reference, "same")) for name in names}


def test_the_default_form_has_three_required_parameters_and_no_bootstrap(forms):
    template = forms["consumer"].template
    required = [name for name, parameter in template["Parameters"].items() if "Default" not in parameter]
    assert required == ["StreamArn", "FunctionArn", "AlarmTopicArn"]
    alarms = select_properties(template, "AWS::CloudWatch::Alarm").values()
    assert {json.dumps(alarm["AlarmActions"]) for alarm in alarms} == {'[{"Ref": "AlarmTopicArn"}]'}
    for form in forms.values():
        assert not re.search("cdk-hnb659fds|BootstrapVersion|Placeholder", form.path.read_text())


@pytest.mark.parametrize(
    ("name", "value", "is_allowed"),
    [
        ("StreamArn", "arn:aws-cn:dynamodb:cn-north-1:123456789012:table/a.b/stream/2030-01-31T12:00:00.000", True),
        ("StreamArn", "arn:aws:dynamodb:us-east-1:123456789012:table/orders", False),
        ("FunctionArn", "arn:aws:lambda:us-east-1:123456789012:function:indexer:live", True),
        ("FunctionArn", "arn:aws:lambda:us-east-1:123456789012:function:indexer:$LATEST", True),
        ("FunctionArn", "indexer", False),
        ("AlarmTopicArn", "", False),
    ],
)
def test_a_parameter_accepts_only_its_kind_of_arn(forms, name, value, is_allowed):
    pattern = forms["consumer"].template["Parameters"][name]["AllowedPattern"]
    assert bool(re.fullmatch(pattern, value)) is is_allowed


def test_the_function_metrics_omit_the_qualifier_of_the_arn(forms):
    alarms = select_properties(forms["consumer"].template, "AWS::CloudWatch::Alarm")
    ((dimension,),) = (alarm["Dimensions"] for name, alarm in alarms.items() if "FunctionErrors" in name)
    assert render_value(dimension["Value"], lambda _: "arn:aws:lambda:us-east-1:1:function:indexer:live") == "indexer"


def test_the_default_form_names_a_readable_zip_beside_it(forms):
    form = forms["consumer"]
    functions = select_properties(form.template, "AWS::Lambda::Function").values()
    assert [function["Code"] for function in functions] == [form.archive_path.name] * 2
    with zipfile.ZipFile(form.archive_path) as archive:
        assert {entry.external_attr >> 16 for entry in archive.infolist()} == {0o100644}
        for function in functions:
            assert function["Handler"].removesuffix(".handler").replace(".", "/") + ".py" in archive.namelist()


def test_the_key_in_a_code_bucket_is_the_hash_of_the_zip(forms):
    form = forms["customized"]
    key = f"resilient-stream/{hashlib.sha256(form.archive_path.read_bytes()).hexdigest()}.zip"
    functions = select_properties(form.template, "AWS::Lambda::Function").values()
    assert [function["Code"] for function in functions] == [{"S3Bucket": {"Ref": "CodeBucket"}, "S3Key": key}] * 2
    assert key in form.messages


def test_inline_code_loads_each_handler_from_its_own_copy(forms, tmp_path):
    assert not forms["inline"].archive_path.exists()
    handler_files = []
    for function in select_properties(forms["inline"].template, "AWS::Lambda::Function").values():
        assert function["Handler"] == "index.handler"
        (tmp_path / "index.py").write_text(function["Code"]["ZipFile"])
        command = [sys.executable, "-B", "-c", "import index; print(index.handler.__code__.co_filename)"]
        handler_files.append(subprocess.check_output(command, cwd=tmp_path, env={"TMPDIR": tmp_path}, text=True))
    (archive_path,) = tmp_path.glob("*.zip")
    assert handler_files == [
        f"{archive_path}/resilient_stream_runtime/{name}/entry.py\n" for name in ("relay", "replay")
    ]


def test_only_a_template_above_the_request_limit_is_sent_through_s3(forms):
    assert forms["consumer"].path.stat().st_size <= 51_200
    assert "through S3" not in forms["consumer"].messages
    assert f"{forms['inline'].path.stat().st_size:,} bytes, so deploy it through S3" in forms["inline"].messages


def test_two_inline_fragments_fit_in_one_template(merged_template):
    assert len(json.dumps(merged_template, indent=2)) < 1_000_000


def test_a_fragment_refers_to_the_users_resources_and_adopts_the_mapping(forms):
    form = forms["fragment"]
    assert list(form.template) == ["Metadata", "Resources", "Outputs"]
    logical_id, mapping = find_stream_mapping(form.template)
    assert (logical_id, mapping["StartingPosition"]) == ("IndexerStream", "LATEST")
    assert mapping["EventSourceArn"] == {"Fn::GetAtt": ["Orders", "StreamArn"]}
    assert {"Fn::GetAtt": ["Indexer", "Arn"]} in [
        statement["Resource"] for statement in list_statements(form.template, "ConsumerRelayPolicy")
    ]
    assert "Remove your own definition of IndexerStream" in form.messages
    assert "Warning" not in form.messages


def test_a_fragment_has_no_serverless_framework_variable(forms):
    assert "${" not in forms["fragment"].path.read_text()


def test_cfn_include_keeps_the_outputs_and_logical_ids_that_the_commands_read(forms, tmp_path):
    stack, generated = Stack(App(outdir=str(tmp_path)), "Shop"), forms["inline"].template
    CfnInclude(stack, "Consumer", template_file=str(forms["inline"].path))
    included = stack.node.root.synth().get_stack_by_name("Shop").template
    assert included["Outputs"] == generated["Outputs"]
    assert included["Resources"].keys() == generated["Resources"].keys()


def test_two_fragments_share_no_logical_id_or_name(forms):
    first, second = forms["fragment"].template, forms["second_fragment"].template
    for section in first:
        assert not first[section].keys() & second[section].keys()
    assert not list_account_wide_names(first, "Shop") & list_account_wide_names(second, "Shop")


def test_two_stacks_of_one_template_share_no_name(forms):
    first, second = (list_account_wide_names(forms["inline"].template, stack) for stack in ("Shop-A", "Shop-B"))
    assert "Shop-A/Consumer" in first
    assert not first & second


@pytest.mark.parametrize("name", ["consumer", "inline", "customized", "merged"])
def test_cfn_lint_has_no_error_or_warning(forms, merged_template, name):
    template = merged_template if name == "merged" else forms[name].template
    assert lint(json.dumps(template), regions=["us-east-1"]) == []


def test_options_reach_the_resources(forms):
    template = forms["customized"].template
    _, mapping = find_stream_mapping(template)
    assert (mapping["BatchSize"], mapping["MaximumBatchingWindowInSeconds"], mapping["Enabled"]) == (70, 120, False)
    assert re.search(r'"139".*1735689600|1735689600.*"139"', mapping["FilterCriteria"]["Filters"][0]["Pattern"])
    for function in select_properties(template, "AWS::Lambda::Function").values():
        assert function["KmsKeyArn"] == {"Ref": "KeyArn"}
        assert function["VpcConfig"]["SubnetIds"] == [{"Ref": "SubnetId"}, "subnet-0123456789abcdef0"]
    assert {group["RetentionInDays"] for group in select_properties(template, "AWS::Logs::LogGroup").values()} == {7}
    schedules = {rule["ScheduleExpression"] for rule in select_properties(template, "AWS::Events::Rule").values()}
    assert schedules == {"rate(1 minute)", "rate(1 day)"}
    assert '\\"segments\\": 3' in json.dumps(select_properties(template, "AWS::StepFunctions::StateMachine"))


def test_the_constructs_warnings_are_printed(forms):
    assert "Warning: The encryption key is imported" in forms["customized"].messages


def test_the_replay_environment_fits_with_the_longest_names(forms):
    template = forms["customized"].template
    parameters = {
        "AWS::StackName": "s" * 128,
        "StreamArn": f"arn:aws:dynamodb:ap-southeast-1:123456789012:table/{'t' * 255}/stream/2030-01-31T12:00:00.000",
        "FunctionArn": f"arn:aws:lambda:ap-southeast-1:123456789012:function:{'f' * 64}:{'a' * 128}",
    }
    max_lengths = {"Bucket": 63, "Queue": 54 + 80, "EventSourceMapping": 36, "Function": 64}

    def resolve_reference(name):
        if name in parameters:
            return parameters[name]
        generated_name = f"{parameters['AWS::StackName']}-{name}-{'R' * 13}"
        return generated_name[: max_lengths.get(template["Resources"][name]["Type"].split("::")[-1])]

    functions = select_properties(template, "AWS::Lambda::Function").values()
    (variables,) = (entry["Environment"]["Variables"] for entry in functions if REPLAY_VARIABLE in str(entry))
    rendered = {name: render_value(value, resolve_reference) for name, value in variables.items()}
    assert 3500 < len(json.dumps(rendered, separators=(",", ":"))) <= 4096


@pytest.mark.parametrize("policy", ["ConsumerRelayPolicy", "ConsumerReplayPolicy", "ConsumerOperatorPolicy"])
def test_the_tables_unknown_key_is_usable_only_through_dynamodb(forms, policy):
    statements = list_statements(forms["consumer"].template, policy)
    (statement,) = (statement for statement in statements if "kms:" in str(statement["Action"]))
    assert statement["Action"] == "kms:Decrypt"
    assert statement["Condition"] == {"StringLike": {"kms:ViaService": "dynamodb.*.amazonaws.com"}}
