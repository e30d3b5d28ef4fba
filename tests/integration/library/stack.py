"""The test stack. Each consumer has a table of its own, with the partition key `id`."""

from pathlib import Path

STACK = "Library"
HANDLERS_DIRECTORY = Path(__file__).with_name("handlers")


def synthesize_stack(directory):
    """Synthesize the app and create each consumer's sink under `directory`. Return the cloud assembly's path."""
    from aws_cdk import App, CfnOutput, Duration, Stack
    from aws_cdk import aws_dynamodb as dynamodb
    from aws_cdk import aws_iam as iam
    from aws_cdk import aws_lambda as lambda_

    from resilient_stream_consumer import Delivery, FailureDestination, ResilientStreamConsumer

    app = App(outdir=str(directory / "cdk.out"))
    stack = Stack(app, STACK)
    operator = iam.Role(stack, "Operator", assumed_by=iam.AccountRootPrincipal())
    CfnOutput(stack, "OperatorRole", value=operator.role_arn)
    supplier = iam.Role(stack, "Supplier", assumed_by=iam.AccountRootPrincipal())
    CfnOutput(stack, "SupplierRole", value=supplier.role_arn)

    def build_function_props(name, handler, timeout_seconds=3):
        (directory / name).mkdir()
        return {
            "code": lambda_.Code.from_asset(str(HANDLERS_DIRECTORY), exclude=["__pycache__"]),
            "handler": handler,
            "environment": {"SINK": str(directory / name)},
            "timeout": Duration.seconds(timeout_seconds),
        }

    partition_key = dynamodb.Attribute(name="id", type=dynamodb.AttributeType.STRING)

    def add_consumer(name, table=None, **props):
        if props.get("relay", True):
            # On a loaded machine, a cold start must not count as a hang.
            props.setdefault("max_blocking_time", Duration.minutes(1))
        consumer = ResilientStreamConsumer(
            stack, name, table=table, partition_key=None if table else partition_key, **props
        )
        consumer.grant_operate(operator)
        if name in ("Every", "Latest"):
            consumer.grant_operate(supplier)
            consumer.grant_supply_records(supplier)
        return consumer

    def add_node_consumer(name, **props):
        function_props = build_function_props(name, "plain.handler")
        function = lambda_.Function(stack, f"{name}Function", runtime=lambda_.Runtime.NODEJS_24_X, **function_props)
        add_consumer(name, function=function, **props)

    latest_props = {"delivery": Delivery.LATEST_STATE}
    latest_consumer = add_consumer("Latest", **build_function_props("Latest", "decorated.handle_batch"), **latest_props)
    latest_consumer.add_resync(segments=3, concurrency=2)
    add_consumer("Every", **build_function_props("Every", "decorated.handle_record"))
    # The table is imported, so the relay must look up the name of its partition key.
    sort_key = dynamodb.Attribute(name="line", type=dynamodb.AttributeType.NUMBER)
    stream = dynamodb.StreamViewType.NEW_AND_OLD_IMAGES
    orders = dynamodb.Table(stack, "Orders", partition_key=partition_key, sort_key=sort_key, stream=stream)
    arns = {"table_arn": orders.table_arn, "table_stream_arn": orders.table_stream_arn}
    imported_table = dynamodb.Table.from_table_attributes(stack, "Imported", **arns)
    outbox_props = build_function_props("Outbox", "decorated.handle_record")
    add_consumer("Outbox", table=imported_table, max_records_per_second=1000, **outbox_props)
    # With events of one record, no other key waits for the timeout of a hang.
    hanging_props = build_function_props("Hanging", "decorated.handle_record_slowly", timeout_seconds=25)
    add_consumer("Hanging", **hanging_props, batch_size=1, max_blocking_time=Duration.seconds(1))
    add_node_consumer("Node")
    direct_props = {"relay": False, "retry_attempts": 1, **latest_props}
    add_node_consumer("DirectS3", **direct_props)
    add_node_consumer("DirectSqs", **direct_props, failure_destination=FailureDestination.SQS)
    add_node_consumer("DirectSns", **direct_props, failure_destination=FailureDestination.SNS)
    return Path(app.synth().directory)
