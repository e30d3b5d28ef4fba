"""A Node.js function that already reads a stream. Its code and its stream position are unchanged."""

from pathlib import Path

from aws_cdk import App, Duration, Stack
from aws_cdk import aws_cloudwatch_actions as actions
from aws_cdk import aws_dynamodb as dynamodb
from aws_cdk import aws_lambda as lambda_
from aws_cdk import aws_lambda_event_sources as sources
from aws_cdk import aws_sns as sns
from constructs import Construct

from resilient_stream_consumer import ResilientStreamConsumer

HERE = Path(__file__).parent


class AuditStack(Stack):
    def __init__(self, scope: Construct, id: str) -> None:
        super().__init__(scope, id)
        orders = dynamodb.Table(
            self,
            "Orders",
            partition_key=dynamodb.Attribute(name="id", type=dynamodb.AttributeType.STRING),
            billing_mode=dynamodb.BillingMode.PAY_PER_REQUEST,
            stream=dynamodb.StreamViewType.NEW_AND_OLD_IMAGES,
        )
        auditor = lambda_.Function(
            self,
            "Auditor",
            runtime=lambda_.Runtime.NODEJS_24_X,
            code=lambda_.Code.from_asset(str(HERE / "handlers")),
            handler="audit.handler",
            timeout=Duration.seconds(30),
        )
        auditor.add_event_source(
            sources.DynamoEventSource(orders, starting_position=lambda_.StartingPosition.LATEST, batch_size=50)
        )

        # Everything above already existed. The consumer adopts the event source mapping and its settings.
        ResilientStreamConsumer(
            self,
            "Audit",
            table=orders,
            function=auditor,
            adopt_existing_mapping=True,
            alarm_actions=[actions.SnsAction(sns.Topic(self, "Pager"))],
        )


if __name__ == "__main__":
    app = App()
    AuditStack(app, "Audit")
    app.synth()
