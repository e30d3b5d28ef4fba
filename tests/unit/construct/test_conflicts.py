"""A consumer shares neither its stream and function with a direct mapping, nor its store with another consumer."""

import pytest
from aws_cdk import CfnOutput, Stack
from aws_cdk import aws_dynamodb as dynamodb
from aws_cdk import aws_lambda as lambda_
from aws_cdk import aws_lambda_event_sources as sources

from tests.support import apps
from tests.support.configurations import create_sibling_stack

VIEW = dynamodb.StreamViewType.NEW_AND_OLD_IMAGES
START = {"starting_position": lambda_.StartingPosition.LATEST}


def add_event_source(stack, table, function, **props):
    function.add_event_source(sources.DynamoEventSource(table, **START, **props))


def add_event_source_mapping(stack, table, function, **props):
    function.add_event_source_mapping("Orders", event_source_arn=table.table_stream_arn, **START, **props)


def add_standalone_mapping(stack, table, function, **props):
    arn = table.table_stream_arn
    mapping = lambda_.EventSourceMapping(stack, "Old", target=function, event_source_arn=arn, **START, **props)
    mapping.node.default_child.override_logical_id("RenamedMapping")


def add_cfn_mapping(stack, table, function, **props):
    lambda_.CfnEventSourceMapping(
        stack,
        "Old",
        function_name=function.function_arn,
        event_source_arn=table.table_stream_arn,
        starting_position="LATEST",
        **props,
    )


def add_alias_mapping(stack, table, function, **props):
    add_event_source(stack, table, function.add_alias("live"), **props)


MAPPING_STYLES = [
    add_event_source,
    add_event_source_mapping,
    add_standalone_mapping,
    add_cfn_mapping,
    add_alias_mapping,
]


def build_app(stack=None):
    stack = stack or apps.create_stack()
    return stack, apps.create_table(stack, stream=VIEW), apps.create_function(stack)


def find_stream_mappings(stack):
    mappings = apps.SynthesizedStack(stack).find_by_type("Lambda::EventSourceMapping")
    return {logical_id: mapping for logical_id, mapping in mappings.items() if "StartingPosition" in mapping}


@pytest.mark.parametrize("add_mapping", MAPPING_STYLES)
def test_a_direct_mapping_beside_the_consumer_is_rejected(add_mapping):
    stack, table, function = build_app()
    add_mapping(stack, table, function)
    apps.create_consumer(stack, table=table, function=function)

    with pytest.raises(RuntimeError, match="adopt_existing_mapping=True"):
        apps.SynthesizedStack(stack)


def test_a_direct_mapping_that_is_added_later_or_in_another_stack_is_rejected():
    stack, table, function = build_app()
    apps.create_consumer(stack, table=table, function=function)
    add_standalone_mapping(create_sibling_stack(stack, "Other"), table, function)

    with pytest.raises(RuntimeError, match="Other/Old"):
        apps.SynthesizedStack(stack)


def test_a_direct_mapping_between_imported_resources_is_rejected():
    stack = apps.create_stack()
    table, function = apps.import_table(stack), apps.import_function(stack)
    add_event_source(stack, table, lambda_.Function.from_function_name(stack, "ByName", "theirs"))
    apps.create_consumer(stack, table=table, function=function)

    with pytest.raises(RuntimeError, match="adopt_existing_mapping=True"):
        apps.SynthesizedStack(stack)


@pytest.mark.parametrize("add_mapping", MAPPING_STYLES)
def test_any_direct_mapping_is_adopted_with_its_logical_id_and_settings(add_mapping):
    before, table, function = build_app()
    add_mapping(before, table, function, batch_size=7)
    after, table, function = build_app()
    add_mapping(after, table, function, batch_size=7)
    consumer = apps.create_consumer(after, table=table, function=function, adopt_existing_mapping=True)
    CfnOutput(after, "MappingId", value=consumer.event_source_mapping.event_source_mapping_id)

    ((logical_id, mapping),) = find_stream_mappings(after).items()

    assert [logical_id] == list(find_stream_mappings(before))
    assert ("Relay" in mapping["FunctionName"]["Ref"], mapping["StartingPosition"]) == (True, "LATEST")
    assert apps.SynthesizedStack(after).read_settings(consumer.relay_function)[0]["batch_size"] == 7


def test_unrelated_and_disabled_mappings_are_accepted():
    stack, table, function = build_app()
    add_event_source(stack, table, apps.create_function(stack, "OtherFunction"))
    add_event_source(stack, apps.create_table(stack, "OtherTable", stream=VIEW), function)
    add_event_source_mapping(stack, table, function, enabled=False)
    add_event_source(*build_app(Stack(stack.node.root, "SameLogicalIds")))
    apps.create_consumer(stack, table=table, function=function)

    assert len(find_stream_mappings(stack)) == 4


@pytest.mark.parametrize("source", ["another consumer", "one import", "two imports", "name and ARN"])
def test_two_consumers_cannot_share_a_store(source):
    stack = apps.create_stack()
    other_stack = create_sibling_stack(stack, "Other")
    store = None if source == "another consumer" else dynamodb.Table.from_table_name(stack, "Retained", "retained")
    store = apps.create_consumer(stack, "First", dead_letter_table=store).dead_letter_table
    if source == "two imports":
        store = dynamodb.Table.from_table_name(other_stack, "Retained", "retained")
    if source == "name and ARN":
        arn = "arn:aws:dynamodb:us-east-1:111122223333:table/retained"
        store = dynamodb.Table.from_table_arn(other_stack, "Retained", arn)

    with pytest.raises(ValueError, match="dead_letter_table is the store of Shop/First"):
        apps.create_consumer(other_stack, "Second", dead_letter_table=store)
