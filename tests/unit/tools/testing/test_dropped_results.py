"""The kit reports an entry point that loses the result of a decorated handler."""

import pytest

from resilient_stream_runtime import record_handler
from resilient_stream_tools.testing import HandlerMistake


@pytest.fixture
def run_entry_point(create_consumer, stream_sink):
    def run(entry_point):
        stream_sink.poison("bad")
        consumer = create_consumer(entry_point)
        for item_id in ("first", "bad", "last"):
            consumer.table.put({"id": item_id})
        consumer.run()
        return consumer

    return run


@pytest.mark.parametrize(
    "replace_result",
    [
        lambda result: None,
        lambda result: {"statusCode": 200},
        lambda result: "ok",
        lambda result: {"statusCode": 200, "body": result},
        lambda result: {"batchItemFailures": []},
    ],
)
def test_a_replaced_result_is_reported(run_entry_point, stream_sink, replace_result):
    decorated = record_handler(stream_sink.apply)

    with pytest.raises(HandlerMistake, match="Return what the decorated handler returns"):
        run_entry_point(lambda event, context: replace_result(decorated(event, context)))


def test_the_dropped_result_of_one_of_two_handlers_is_reported(run_entry_point, stream_sink):
    index, audit = record_handler(stream_sink.apply), record_handler(lambda change: None)

    def handle_event(event, context):
        index(event, context)
        return audit(event, context)

    with pytest.raises(HandlerMistake, match="merge their failures"):
        run_entry_point(handle_event)


@pytest.mark.parametrize(
    "extend_result",
    [lambda result: result | {"statusCode": 200}, lambda result: {"batchItemFailures": result["batchItemFailures"]}],
)
def test_a_response_that_keeps_the_failures_is_accepted(run_entry_point, stream_sink, extend_result):
    decorated = record_handler(stream_sink.apply)

    consumer = run_entry_point(lambda event, context: extend_result(decorated(event, context)))

    assert list(consumer.parked) == ["bad"]
