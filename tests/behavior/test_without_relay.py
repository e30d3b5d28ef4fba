"""With `relay=False`, the records that Lambda abandons reach the store through the failure destination."""

import pytest

from tests.support.handler_styles import create_raising_handler
from tests.support.workloads import HOUR


@pytest.mark.parametrize("name", ["DirectS3", "DirectSQS", "DirectSNS"])
def test_an_abandoned_record_is_parked_and_replayed(create_consumer, stream_sink, name):
    consumer = create_consumer(create_raising_handler(stream_sink.apply), name=name)
    stream_sink.poison("b", ValueError)
    for item_id in "abc":
        consumer.table.put({"id": item_id})
    consumer.run()
    assert consumer.parked["b"].cause.type == "RetryAttemptsExhausted"

    consumer.run(61)
    assert consumer.parked["b"].cause.type == "ValueError"
    stream_sink.restore()
    consumer.run(300)
    assert (stream_sink.items, consumer.parked) == (consumer.table.items(), {})


def test_a_message_whose_intake_fails_is_redelivered_after_its_visibility_timeout(create_consumer, stream_sink):
    consumer = create_consumer(create_raising_handler(stream_sink.apply), name="DirectSQS")
    consumer.faults.store_down = True
    stream_sink.poison("a")
    consumer.table.put({"id": "a"})
    consumer.run()
    consumer.faults.store_down = False
    consumer.run(HOUR / 4)
    assert not consumer.parked
    consumer.run(HOUR / 2)
    assert list(consumer.parked) == ["a"]
