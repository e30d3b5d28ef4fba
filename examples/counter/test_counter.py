from collections import Counter

from aws_cdk import App
from aws_cdk.assertions import Template
from botocore.exceptions import ClientError
from handlers import count

from app import CounterStack


class FakeTotalsTable:
    """A fake of the DynamoDB transaction that the handler sends."""

    def __init__(self):
        self.amounts, self.markers = Counter(), []

    def transact_write_items(self, *, TransactItems):  # noqa: N803
        marker, *additions = TransactItems
        if marker in self.markers:
            raise ClientError({"CancellationReasons": [{"Code": "ConditionalCheckFailed"}]}, "TransactWriteItems")
        self.markers.append(marker)
        for update in (addition["Update"] for addition in additions):
            self.amounts[update["Key"]["id"]["S"]] += int(update["ExpressionAttributeValues"][":amount"]["N"])


def test_a_redelivered_change_is_counted_once(stream_consumer, monkeypatch):
    totals = FakeTotalsTable()
    monkeypatch.setattr(count, "get_dynamodb_client", lambda: totals)
    consumer = stream_consumer(count.handler, Template.from_stack(CounterStack(App(), "Counter")))
    consumer.faults.redelivering = True

    consumer.table.put({"id": "1", "customer": "a", "amount": 30})
    consumer.table.put({"id": "2", "customer": "a", "amount": 12})
    consumer.table.put({"id": "3", "customer": "a", "amount": 5})
    consumer.table.update({"id": "2", "customer": "b"})
    consumer.table.delete({"id": "3"})
    consumer.run()

    assert consumer.function.invocations == 2
    assert totals.amounts == {"customer#a": 30, "customer#b": 12}
