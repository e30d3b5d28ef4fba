import json

import pytest
from aws_cdk import App
from aws_cdk.assertions import Template
from handlers import publish

from app import OutboxStack


class FakeFifoTopic:
    def __init__(self, sink):
        self.sink, self.messages = sink, {}

    def publish(self, *, Message, MessageDeduplicationId, **_):  # noqa: N803
        event = json.loads(Message)
        self.sink.check(event["order"])
        self.messages.setdefault(MessageDeduplicationId, (event["order"], event["number"]))


@pytest.fixture
def topic(stream_sink, monkeypatch):
    topic = FakeFifoTopic(stream_sink)
    monkeypatch.setattr(publish, "get_sns_client", lambda: topic)
    return topic


@pytest.fixture
def consumer(stream_consumer):
    return stream_consumer(publish.handler, Template.from_stack(OutboxStack(App(), "Outbox")))


def test_an_outage_neither_reorders_nor_duplicates_events(consumer, topic, stream_sink):
    consumer.faults.redelivering = True
    stream_sink.outage(seconds=600)
    for number in range(12):
        consumer.table.put({"order": "a", "number": number, "type": "LineAdded"})
    consumer.run(seconds=1200)
    assert list(topic.messages.values()) == [("a", number) for number in range(12)]


def test_a_bad_event_blocks_only_its_own_order(consumer, topic):
    consumer.table.put({"order": "a", "number": 1})
    consumer.table.put({"order": "a", "number": 2, "type": "Paid"})
    consumer.table.put({"order": "b", "number": 1, "type": "Placed"})
    consumer.run()
    assert list(topic.messages.values()) == [("b", 1)]

    consumer.discard("a")
    consumer.run(seconds=120)
    assert list(topic.messages.values()) == [("b", 1), ("a", 2)]
