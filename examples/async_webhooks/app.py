"""An `async def` handler with third-party packages. It posts changes to a webhook, 50 products at a time."""

from pathlib import Path

from aws_cdk import App, Stack
from aws_cdk import aws_cloudwatch_actions as actions
from aws_cdk import aws_dynamodb as dynamodb
from aws_cdk import aws_lambda as lambda_
from aws_cdk import aws_sns as sns
from constructs import Construct

from resilient_stream_consumer import ResilientStreamConsumer

HERE = Path(__file__).parent


class WebhooksStack(Stack):
    def __init__(self, scope: Construct, id: str, *, webhook_url: str) -> None:
        super().__init__(scope, id)
        ResilientStreamConsumer(
            self,
            "Notifier",
            partition_key=dynamodb.Attribute(name="id", type=dynamodb.AttributeType.STRING),
            code=lambda_.Code.from_asset(str(HERE / "handlers")),
            handler="notify.handler",
            requirements=HERE / "requirements.txt",
            environment={"WEBHOOK_URL": webhook_url},
            alarm_actions=[actions.SnsAction(sns.Topic(self, "Pager"))],
        )


if __name__ == "__main__":
    app = App()
    if not (webhook_url := app.node.try_get_context("webhook_url")):
        raise SystemExit("Context value webhook_url is required: add -c webhook_url=https://HOST/PATH")
    WebhooksStack(app, "Webhooks", webhook_url=webhook_url)
    app.synth()
