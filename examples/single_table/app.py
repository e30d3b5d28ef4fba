"""A search index over a single-table design. Each document joins a product and its reviews."""

from pathlib import Path

from aws_cdk import App, Stack
from aws_cdk import aws_cloudwatch_actions as actions
from aws_cdk import aws_dynamodb as dynamodb
from aws_cdk import aws_lambda as lambda_
from aws_cdk import aws_sns as sns
from constructs import Construct

from resilient_stream_consumer import Delivery, ResilientStreamConsumer

HERE = Path(__file__).parent


class CatalogStack(Stack):
    def __init__(self, scope: Construct, id: str, *, search_url: str) -> None:
        super().__init__(scope, id)
        table = dynamodb.TableV2(
            self,
            "Everything",
            partition_key=dynamodb.Attribute(name="pk", type=dynamodb.AttributeType.STRING),
            sort_key=dynamodb.Attribute(name="sk", type=dynamodb.AttributeType.STRING),
        )
        searchable = {"dynamodb": {"NewImage": {"entity": {"S": ["product", "review"]}}}}
        consumer = ResilientStreamConsumer(
            self,
            "Search",
            table=table,
            code=lambda_.Code.from_asset(str(HERE / "handlers")),
            handler="join.handler",
            environment={"TABLE": table.table_name, "SEARCH_URL": search_url},
            delivery=Delivery.LATEST_STATE,
            # Other entities never reach the handler. An item that stops matching arrives as a delete.
            filters=[lambda_.FilterCriteria.filter(searchable)],
            alarm_actions=[actions.SnsAction(sns.Topic(self, "Pager"))],
        )
        consumer.add_resync()
        table.grant(consumer.function, "dynamodb:Query")


if __name__ == "__main__":
    app = App()
    if not (search_url := app.node.try_get_context("search_url")):
        raise SystemExit("Context value search_url is required: add -c search_url=https://HOST")
    CatalogStack(app, "Catalog", search_url=search_url)
    app.synth()
