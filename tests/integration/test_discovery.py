"""`find_consumers` identifies a consumer by the JSON description of a stack output."""

import json
import uuid

import pytest

from resilient_stream_tools.operations import BadRequest, find_consumers

pytestmark = pytest.mark.xdist_group("library_stack")

UNRELATED_DESCRIPTIONS = [
    None,
    "The URL of the API",
    "The replay function of the resilientStreamConsumer Shop/Sync",
    '{"owner": "payments"}',
    '{"nested": {"resilientStreamConsumer": "Shop/Sync"}}',
    '{"resilientStreamConsumer": "Shop/Sync"',
    '["resilientStreamConsumer"]',
    '"resilientStreamConsumer"',
    "42",
    "null",
]


def find_in_new_stack(emulator, descriptions):
    """Deploy a stack whose output `n` has the value "value-n" and the nth description, and return its consumers."""
    outputs = {
        f"Output{index}": {"Value": f"value-{index}"} | ({"Description": description} if description else {})
        for index, description in enumerate(descriptions)
    }
    template = {"Resources": {"Topic": {"Type": "AWS::SNS::Topic"}}, "Outputs": outputs}
    cloudformation, stack = emulator.get_client("cloudformation"), f"Discovery{uuid.uuid4().hex}"
    cloudformation.create_stack(StackName=stack, TemplateBody=json.dumps(template))
    cloudformation.get_waiter("stack_create_complete").wait(StackName=stack, WaiterConfig={"Delay": 1})
    try:
        return find_consumers(stack, session=emulator.session, endpoint_url=emulator.url)
    finally:  # `--all-stacks` would report it.
        cloudformation.delete_stack(StackName=stack)


def test_outputs_described_by_prose_or_other_json_are_ignored(emulator):
    consumers = find_in_new_stack(emulator, ['{"resilientStreamConsumer": "Shop/Sync"}', *UNRELATED_DESCRIPTIONS])
    assert [(consumer.name, consumer.replay_function) for consumer in consumers] == [("Shop/Sync", "value-0")]


def test_a_stack_with_only_unrelated_outputs_is_rejected(emulator):
    with pytest.raises(BadRequest, match="has no ResilientStreamConsumer"):
        find_in_new_stack(emulator, UNRELATED_DESCRIPTIONS)
