"""An idempotent counter: the total of each customer's orders."""

from pathlib import Path

from aws_cdk import App, CfnOutput, Stack
from aws_cdk import aws_cloudwatch_actions as actions
from aws_cdk import aws_dynamodb as dynamodb
from aws_cdk import aws_lambda as lambda_
from aws_cdk import aws_sns as sns
from constructs import Construct

from resilient_stream_consumer import ResilientStreamConsumer

HERE = Path(__file__).parent


class CounterStack(Stack):
    def __init__(self, scope: Construct, id: str) -> None:
        super().__init__(scope, id)
        key = dynamodb.Attribute(name="id", type=dynamodb.AttributeType.STRING)
        totals = dynamodb.TableV2(self, "Totals", partition_key=key)
        consumer = ResilientStreamConsumer(
            self,
            "Counter",
            table=dynamodb.TableV2(self, "Orders", partition_key=key),
            code=lambda_.Code.from_asset(str(HERE / "handlers")),
            handler="count.handler",
            environment={"TOTALS": totals.table_name},
            alarm_actions=[actions.SnsAction(sns.Topic(self, "Pager"))],
        )
        totals.grant_write_data(consumer.function)
        CfnOutput(self, "TotalsTable", value=totals.table_name)


if __name__ == "__main__":
    app = App()
    CounterStack(app, "Counter")
    app.synth()
