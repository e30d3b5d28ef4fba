import pytest
from aws_cdk import App, Duration, Stack
from aws_cdk import aws_dynamodb as dynamodb
from aws_cdk import aws_lambda as lambda_
from aws_cdk.assertions import Template

from resilient_stream_consumer import Delivery, OrderBy, ResilientStreamConsumer


def build_key(name, attribute_type=dynamodb.AttributeType.STRING):
    return dynamodb.Attribute(name=name, type=attribute_type)


def add_consumer(stack, construct_id, **props):
    props = {"partition_key": build_key("id"), **props}
    code = lambda_.Code.from_inline("def handler(event, context): pass")
    return ResilientStreamConsumer(stack, construct_id, code=code, handler="index.handler", **props)


@pytest.fixture(scope="session")
def default_consumer_template():
    stack = Stack(App(), "Shop")
    add_consumer(stack, "Sync")
    return Template.from_stack(stack).to_json()


@pytest.fixture(scope="session")
def template():
    """A stack with one consumer for each configuration that changes the settings or the events."""
    stack = Stack(App(), "Shop")
    composite_key = {"partition_key": build_key("pk"), "sort_key": build_key("sk")}
    add_consumer(stack, "EveryChange")
    add_consumer(stack, "LatestState", delivery=Delivery.LATEST_STATE).add_resync()
    add_consumer(stack, "ByPartitionKey", **composite_key)
    add_consumer(stack, "ByItem", order_by=OrderBy.ITEM, **composite_key)
    add_consumer(
        stack, "NumericSortKey", **composite_key | {"sort_key": build_key("sk", dynamodb.AttributeType.NUMBER)}
    )
    add_consumer(stack, "NoRelay", delivery=Delivery.LATEST_STATE, relay=False)
    add_consumer(
        stack,
        "Customized",
        delivery=Delivery.LATEST_STATE,
        batch_size=25,
        fan_out=3,
        timeout=Duration.seconds(20),
        max_record_age=Duration.hours(2),
        replay_records_per_second=50,
        dead_letter_table=dynamodb.Table.from_table_name(stack, "DeadLetters", "dead-letters"),
        filters=[lambda_.FilterCriteria.filter({"dynamodb": {"NewImage": {"entity": {"S": ["product"]}}}})],
    )
    return Template.from_stack(stack).to_json()
