"""The templates that the kit is tested on."""

from functools import cache

from aws_cdk import App, Duration, Stack
from aws_cdk import aws_dynamodb as dynamodb
from aws_cdk import aws_lambda as lambda_
from aws_cdk.assertions import Template

from resilient_stream_consumer import Delivery, FailureDestination, OrderBy, ResilientStreamConsumer

KEY = dynamodb.Attribute(name="id", type=dynamodb.AttributeType.STRING)
ORDER_KEY = dynamodb.Attribute(name="order", type=dynamodb.AttributeType.STRING)
LINE_KEY = dynamodb.Attribute(name="line", type=dynamodb.AttributeType.NUMBER)


@cache
def synthesize_templates():
    """Return a template with a consumer for each configuration, and one whose table is in another stack."""
    app = App()
    stack, data_stack, consumer_stack = (Stack(app, name) for name in ("Shop", "Data", "CrossStack"))
    code = {"code": lambda_.Code.from_inline("pass"), "handler": "index.handler"}
    ResilientStreamConsumer(stack, "Every", partition_key=KEY, **code)
    ResilientStreamConsumer(stack, "Latest", partition_key=KEY, delivery=Delivery.LATEST_STATE, **code)
    ResilientStreamConsumer(stack, "ShortMaxAge", partition_key=KEY, max_record_age=Duration.hours(1), **code)
    ResilientStreamConsumer(stack, "LargeBatch", partition_key=KEY, batch_size=1000, **code)
    ResilientStreamConsumer(stack, "FanOut", partition_key=KEY, fan_out=20, **code)
    outbox_props = {"partition_key": ORDER_KEY, "sort_key": LINE_KEY, **code}
    ResilientStreamConsumer(stack, "Outbox", **outbox_props)
    ResilientStreamConsumer(stack, "ByItem", order_by=OrderBy.ITEM, **outbox_props)
    ResilientStreamConsumer(stack, "FanOutOutbox", fan_out=4, **outbox_props)
    for destination in FailureDestination:
        ResilientStreamConsumer(
            stack,
            f"Direct{destination.name}",
            relay=False,
            partition_key=KEY,
            delivery=Delivery.LATEST_STATE,
            failure_destination=destination,
            **code,
        )
    function = lambda_.Function(stack, "Own", runtime=lambda_.Runtime.PYTHON_3_14, timeout=Duration.seconds(9), **code)
    ResilientStreamConsumer(
        stack,
        "Customized",
        table=dynamodb.TableV2(
            stack,
            "Orders",
            partition_key=KEY,
            sort_key=LINE_KEY,
            dynamo_stream=dynamodb.StreamViewType.NEW_IMAGE,
        ),
        function=function.add_alias("live"),
        batch_size=2,
        retry_attempts=1,
        filters=[lambda_.FilterCriteria.filter({"eventName": ["INSERT"]})],
    )
    table = dynamodb.Table(data_stack, "Table", partition_key=KEY)
    ResilientStreamConsumer(consumer_stack, "Sync", table=table, delivery=Delivery.LATEST_STATE, **code)
    return Template.from_stack(stack).to_json(), Template.from_stack(consumer_stack)
