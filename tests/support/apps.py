"""Factories for the constructs of a user's app, and a reader for its synthesized templates."""

import json
import tarfile
from functools import cache
from pathlib import Path

import aws_cdk
from aws_cdk import App, Duration, Stack
from aws_cdk import aws_dynamodb as dynamodb
from aws_cdk import aws_iam as iam
from aws_cdk import aws_lambda as lambda_
from aws_cdk.assertions import Annotations, Match, Template

from resilient_stream_consumer import ResilientStreamConsumer

KEY = dynamodb.Attribute(name="id", type=dynamodb.AttributeType.STRING)
TABLE_ARN = "arn:aws:dynamodb:us-east-1:111122223333:table/orders"
STREAM_ARN = f"{TABLE_ARN}/stream/2026-01-01T00:00:00.000"
FUNCTION_ARN = "arn:aws:lambda:us-east-1:111122223333:function:theirs"
KEY_ARN = "arn:aws:kms:us-east-1:111122223333:key/1234abcd-12ab-34cd-56ef-1234567890ab"
ROLE_ARN = "arn:aws:iam::111122223333:role/theirs"


@cache
def read_recommended_flags():
    """The feature flags that `cdk init` writes."""
    [archive] = (Path(aws_cdk.__file__).parent / "_jsii").glob("*.tgz")
    with tarfile.open(archive) as package:
        return json.load(package.extractfile("package/recommended-feature-flags.json"))


def create_stack(**context):
    return Stack(App(context=context), "Shop")


def create_code():
    return lambda_.Code.from_inline("def handler(event, context): pass")


def create_table(scope, id="Orders", **props):
    return dynamodb.Table(scope, id, partition_key=KEY, **props)


def import_table(scope, **attributes):
    attributes = {"table_arn": TABLE_ARN, "table_stream_arn": STREAM_ARN, **attributes}
    return dynamodb.Table.from_table_attributes(scope, "Orders", **attributes)


def create_function(scope, id="Theirs", **props):
    props = {"runtime": lambda_.Runtime.PYTHON_3_13, "timeout": Duration.seconds(30), **props}
    return lambda_.Function(scope, id, code=create_code(), handler="index.handler", **props)


def import_function(scope, arn=FUNCTION_ARN, **role_options):
    role = iam.Role.from_role_arn(scope, "TheirRole", ROLE_ARN, **role_options)
    return lambda_.Function.from_function_attributes(scope, "Theirs", function_arn=arn, role=role)


def create_role(scope, id="TheirRole", service="lambda"):
    return iam.Role(scope, id, assumed_by=iam.ServicePrincipal(f"{service}.amazonaws.com"))


def create_consumer(scope, id="Sync", **props):
    """Create a consumer, with a new table and a new function unless `props` has them."""
    defaults = {} if "table" in props else {"partition_key": KEY}
    if "function" not in props:
        defaults |= {"code": create_code(), "handler": "index.handler"}
    return ResilientStreamConsumer(scope, id, **{**defaults, **props})


def build_key_filter(prefix="product#"):
    return lambda_.FilterCriteria.filter({"dynamodb": {"Keys": {"id": {"S": lambda_.FilterRule.begins_with(prefix)}}}})


def build_entity_filter(entity="product"):
    return lambda_.FilterCriteria.filter({"dynamodb": {"NewImage": {"entity": {"S": [entity]}}}})


def list_warnings(stack):
    """Exclude the warning about alarm actions, which most tests do not pass."""
    return [text for text in list_all_warnings(stack) if "noAlarmActions" not in text]


def list_all_warnings(stack):
    entries = Annotations.from_stack(stack).find_warning("*", Match.string_like_regexp("resilient-stream-consumer:"))
    return [warning.entry.data for warning in entries]


def read_templates(app):
    """Return every template of `app` by file name, including nested ones."""
    paths = Path(app.synth().directory).glob("*.template.json")
    return {path.name: json.loads(path.read_text()) for path in paths}


def to_list(value):
    return value if isinstance(value, list) else [value]


def to_text(value):
    """Return a template's `value` as text, with `<Name>` or `<Name.Attribute>` for a reference."""
    match value:
        case {"Fn::Join": [separator, parts]}:
            return separator.join(map(to_text, parts))
        case {"Ref": name} | {"Fn::ImportValue": name}:
            return f"<{name}>"
        case {"Fn::GetAtt": [name, attribute]}:
            return f"<{name}.{attribute}>"
    return value if isinstance(value, str) else json.dumps(value).replace('"', "'")


class SynthesizedStack:
    def __init__(self, stack):
        self.stack = stack
        self.template = Template.from_stack(stack).to_json()
        self.resources = self.template["Resources"]

    def get_logical_id(self, construct):
        return self.stack.resolve(self.stack.get_logical_id(construct.node.default_child or construct))

    def __getitem__(self, construct):
        return self.resources[self.get_logical_id(construct)]["Properties"]

    def resolve_text(self, token):
        return to_text(self.stack.resolve(token))

    def find_by_type(self, name):
        return {
            id: resource.get("Properties")
            for id, resource in self.resources.items()
            if resource["Type"] == f"AWS::{name}"
        }

    def read_settings(self, function):
        """Return the library's JSON settings from the environment of `function`."""
        variables = self[function].get("Environment", {}).get("Variables", {})
        return [json.loads(to_text(value)) for name, value in variables.items() if name.startswith("RESILIENT_STREAM")]

    def list_dependencies(self, construct):
        """Return the logical ids in the transitive `DependsOn` of `construct`."""
        dependencies, pending = set(), [self.get_logical_id(construct)]
        while pending:
            discovered = set(self.resources[pending.pop()].get("DependsOn", [])) - dependencies
            dependencies |= discovered
            pending += discovered
        return dependencies

    def find_policies(self, role):
        name = self.stack.resolve(role.role_name)
        role_resource = self.resources.get(name.get("Ref"), {}) if isinstance(name, dict) else {}
        managed_policy_arns = role_resource.get("Properties", {}).get("ManagedPolicyArns", [])
        candidates = self.find_by_type("IAM::Policy") | self.find_by_type("IAM::ManagedPolicy")
        return {
            id: resource
            for id, resource in candidates.items()
            if name in resource.get("Roles", []) or {"Ref": id} in managed_policy_arns
        }

    def get_permissions(self, role):
        """Return the resources, by action, that the app's own policies allow `role`."""
        permissions = {}
        for policy in self.find_policies(role).values():
            for statement in policy["PolicyDocument"]["Statement"]:
                for action in to_list(statement["Action"]):
                    permissions.setdefault(action, set()).update(map(to_text, to_list(statement["Resource"])))
        return permissions
