"""The CDK app of the demo's first parts: `python -m local.classic_app CODE_DIRECTORY SEARCH_URL`.

One Node.js handler reads three tables: under Lambda's defaults, under the textbook settings, and through the construct.
"""

from __future__ import annotations

import sys
from typing import Any

from aws_cdk import App, CfnOutput, Duration, Stack
from aws_cdk import aws_dynamodb as dynamodb
from aws_cdk import aws_lambda as lambda_
from aws_cdk import aws_lambda_event_sources as sources
from aws_cdk import aws_sqs as sqs

from resilient_stream_consumer import ResilientStreamConsumer


def main(code_directory: str, search_url: str) -> None:
    app = App()
    stack = Stack(app, "Classic")

    def add_table_and_function(name: str) -> tuple[dynamodb.Table, lambda_.Function]:
        table = dynamodb.Table(
            stack,
            f"{name}Products",
            partition_key=dynamodb.Attribute(name="id", type=dynamodb.AttributeType.STRING),
            billing_mode=dynamodb.BillingMode.PAY_PER_REQUEST,
            stream=dynamodb.StreamViewType.NEW_AND_OLD_IMAGES,
        )
        function = lambda_.Function(
            stack,
            f"{name}Indexer",
            runtime=lambda_.Runtime.NODEJS_24_X,
            code=lambda_.Code.from_asset(code_directory),
            handler="index.handler",
            timeout=Duration.seconds(30),
            environment={"INDEX_URL": f"{search_url}/classic-{name.lower()}"},
        )
        CfnOutput(stack, f"{name}Table", value=table.table_name)
        return table, function

    def add_plain_mapping(name: str, **settings: Any) -> None:
        table, function = add_table_and_function(name)
        source = sources.DynamoEventSource(table, starting_position=lambda_.StartingPosition.TRIM_HORIZON, **settings)
        function.add_event_source(source)
        CfnOutput(stack, f"{name}Mapping", value=source.event_source_mapping_id)

    add_plain_mapping("Defaults")
    failure_destination = sources.SqsDlq(sqs.Queue(stack, "Failures"))
    add_plain_mapping("Textbook", bisect_batch_on_error=True, retry_attempts=2, on_failure=failure_destination)
    table, function = add_table_and_function("Construct")
    ResilientStreamConsumer(stack, "Consumer", table=table, function=function)
    app.synth()


if __name__ == "__main__":
    main(*sys.argv[1:])
