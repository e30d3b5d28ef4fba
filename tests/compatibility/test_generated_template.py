"""What an upgrade of a generated template must keep: its inputs and outputs, and every stateful resource."""

import pytest
from cfnlint.schema import PROVIDER_SCHEMA_MANAGER

from tests.support.generated_templates import FRAGMENT_OPTIONS, generate_template

from .snapshot_files import assert_matches_snapshot

STATEFUL_TYPES = (
    "AWS::DynamoDB::Table",
    "AWS::IAM::ManagedPolicy",  # Users attach it outside the stack.
    "AWS::Lambda::EventSourceMapping",
    "AWS::Logs::LogGroup",
    "AWS::S3::Bucket",
    "AWS::SNS::Topic",
    "AWS::SQS::Queue",
    "AWS::StepFunctions::StateMachine",
)
OPTIONS = {
    "default": "",
    "fragment": f"{FRAGMENT_OPTIONS} --id Sync --adopt-mapping Old --starting-position LATEST "
    "--delivery LATEST_STATE --resync --failure-destination SNS",
}


def describe_resource(resource):
    """Return the type, the retention, and the properties whose change can replace `resource`."""
    schema = PROVIDER_SCHEMA_MANAGER.get_resource_schema("us-east-1", resource["Type"]).schema
    pointers = schema.get("createOnlyProperties", []) + schema.get("conditionalCreateOnlyProperties", [])
    names = {pointer.split("/")[2] for pointer in pointers}
    immutable_properties = {name: value for name, value in resource.get("Properties", {}).items() if name in names}
    return {"Type": resource["Type"], "DeletionPolicy": resource.get("DeletionPolicy"), **immutable_properties}


@pytest.mark.parametrize("name", OPTIONS)
def test_the_stateful_resources_match_their_snapshot(tmp_path, name):
    template = generate_template(tmp_path / "consumer.json", OPTIONS[name])
    resources = {
        logical_id: describe_resource(resource)
        for logical_id, resource in template["Resources"].items()
        if resource["Type"] in STATEFUL_TYPES
    }
    interface = {section: sorted(template.get(section, ())) for section in ("Parameters", "Outputs")}
    assert_matches_snapshot(f"generated_{name}", interface | {"Resources": resources})
