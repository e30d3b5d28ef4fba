"""Adopting a DynamoEventSource updates its mapping without replacing it."""

import pytest
from aws_cdk import aws_dynamodb as dynamodb
from aws_cdk import aws_lambda as lambda_
from aws_cdk import aws_lambda_event_sources as sources
from cfnlint.schema import PROVIDER_SCHEMA_MANAGER

from tests.support import apps
from tests.support.configurations import create_sibling_stack

VIEW = dynamodb.StreamViewType.NEW_IMAGE
START = lambda_.StartingPosition.LATEST
APP_BUILDERS = {
    "table": lambda stack: (apps.create_table(stack, stream=VIEW), apps.create_function(stack)),
    "TableV2 and alias": lambda stack: (
        dynamodb.TableV2(stack, "Orders", partition_key=apps.KEY, dynamo_stream=VIEW),
        apps.create_function(stack, runtime=lambda_.Runtime.NODEJS_24_X).add_alias("live"),
    ),
    "table in another stack": lambda stack: (
        apps.create_table(create_sibling_stack(stack, "Data"), stream=VIEW),
        apps.create_function(stack),
    ),
    "imported": lambda stack: (apps.import_table(stack), apps.import_function(stack)),
}


def synthesize_event_source(build):
    stack = apps.create_stack()
    table, function = build(stack)
    function.add_event_source(sources.DynamoEventSource(table, starting_position=START))
    return apps.SynthesizedStack(stack).resources


def synthesize_consumer(build, **props):
    stack = apps.create_stack()
    table, function = build(stack)
    apps.create_consumer(stack, table=table, function=function, starting_position=START, **props)
    return apps.SynthesizedStack(stack).resources


def find_replaced_or_removed(old, new):
    """Return the types of the resources that an update would not keep, by CloudFormation's own schemas."""

    def get_create_only_values(resource):
        schema = PROVIDER_SCHEMA_MANAGER.get_resource_schema("us-east-1", resource["Type"]).schema
        names = [path.split("/")[2] for path in schema.get("createOnlyProperties", [])]
        return [resource["Properties"].get(name) for name in names]

    return {
        resource["Type"]
        for id, resource in old.items()
        if id not in new or get_create_only_values(resource) != get_create_only_values(new[id])
    }


@pytest.mark.parametrize("build", APP_BUILDERS.values(), ids=APP_BUILDERS)
def test_adoption_removes_only_the_old_stream_policy(build):
    old, new = synthesize_event_source(build), synthesize_consumer(build, adopt_existing_mapping=True)
    assert find_replaced_or_removed(old, new) == {"AWS::IAM::Policy"}
    [mapping] = [id for id, resource in old.items() if resource["Type"] == "AWS::Lambda::EventSourceMapping"]
    assert [id for id, resource in new.items() if "StartingPosition" in resource.get("Properties", {})] == [mapping]
    assert new[mapping]["Properties"]["BisectBatchOnFunctionError"] is True
    assert "Relay" in new[mapping]["Properties"]["FunctionName"]["Ref"]


def test_an_adopted_mapping_sets_history_seconds_to_zero():
    functions = synthesize_consumer(APP_BUILDERS["table"], adopt_existing_mapping=True).values()
    assert ["'history_seconds': 0" in apps.to_text(function).replace("\\", "") for function in functions].count(
        True
    ) == 1


def test_without_adoption_the_mapping_is_replaced():
    assert "AWS::Lambda::EventSourceMapping" in find_replaced_or_removed(
        synthesize_event_source(APP_BUILDERS["table"]), synthesize_consumer(APP_BUILDERS["table"])
    )
