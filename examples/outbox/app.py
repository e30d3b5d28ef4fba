"""An outbox: each order's events go to an SNS FIFO topic in the order in which they were written."""

from pathlib import Path

from aws_cdk import Annotations, App, CfnOutput, Stack
from aws_cdk import aws_cloudwatch_actions as actions
from aws_cdk import aws_dynamodb as dynamodb
from aws_cdk import aws_lambda as lambda_
from aws_cdk import aws_sns as sns
from constructs import Construct

from resilient_stream_consumer import ResilientStreamConsumer

HERE = Path(__file__).parent


class OutboxStack(Stack):
    def __init__(self, scope: Construct, id: str) -> None:
        super().__init__(scope, id)
        topic = sns.Topic(self, "Events", fifo=True)
        consumer = ResilientStreamConsumer(
            self,
            "Publisher",
            # By default, changes with one partition key stay in order: a bad event blocks only its own order.
            partition_key=dynamodb.Attribute(name="order", type=dynamodb.AttributeType.STRING),
            sort_key=dynamodb.Attribute(name="number", type=dynamodb.AttributeType.NUMBER),
            code=lambda_.Code.from_asset(str(HERE / "handlers")),
            handler="publish.handler",
            environment={"TOPIC_ARN": topic.topic_arn},
            filters=[lambda_.FilterCriteria.filter({"eventName": ["INSERT"]})],
            alarm_actions=[actions.SnsAction(sns.Topic(self, "Pager"))],
        )
        topic.grant_publish(consumer.function)
        Annotations.of(consumer).acknowledge_warning(
            "resilient-stream-consumer:filtersHideDeletes", "Clearing old events out of the outbox is no event."
        )
        CfnOutput(self, "TopicArn", value=topic.topic_arn)


if __name__ == "__main__":
    app = App()
    OutboxStack(app, "Outbox")
    app.synth()
