import asyncio
import json
from contextlib import suppress

import pytest

from resilient_stream_runtime import record_handler
from resilient_stream_tools.testing import Costs, ModelFunction, VirtualClock, stream_event, stream_record
from resilient_stream_tools.testing.function import Concurrency
from tests.support.handler_styles import create_raising_handler


def create_function(handler, clock=None, **options):
    return ModelFunction(handler, clock or VirtualClock(0), costs=Costs(invoke=0), **options)


def test_a_handler_cannot_catch_the_function_timeout():
    def suppress_timeout(event, context):
        with suppress(BaseException):
            context.clock.sleep(2000)
        return "survived"

    function = create_function(suppress_timeout, timeout=3)
    assert function({}).kind == "timeout"
    assert (function.metrics.total("Errors"), function.metrics.maximum("Duration")) == (1, 3000)


def test_a_function_keeps_running_after_its_caller_times_out():
    clock, finish_times = VirtualClock(0), []
    slow_function = create_function(lambda *_: clock.sleep(30) or finish_times.append(clock.now()), clock)
    assert create_function(lambda *_: slow_function({}).kind, clock, timeout=3)({}).kind == "timeout"
    assert (clock.now(), finish_times) == (3, [])
    create_function(lambda *_: clock.sleep(40), clock)({})
    assert finish_times == [30]


def test_concurrent_calls_overlap_in_virtual_time():
    clock = VirtualClock(0)
    assert clock.map_concurrently(lambda seconds: clock.sleep(seconds) or clock.now(), [5, 1, 1, 1], 2) == [5, 1, 2, 3]


def test_functions_share_the_accounts_concurrency():
    clock, account = VirtualClock(0), Concurrency(limit=1)
    inner_function = create_function(lambda *_: None, clock, concurrency=account)
    assert create_function(lambda *_: inner_function({}).kind, clock, concurrency=account)({}) == (
        "returned",
        "throttled",
    )
    assert inner_function({}).kind == "returned"


def test_an_account_accepts_10_requests_a_second_for_each_unit_of_concurrency():
    clock, account = VirtualClock(0), Concurrency(limit=2)
    functions = [create_function(lambda *_: None, clock, concurrency=account) for _ in range(2)]

    outcomes = [function({}) for _ in range(11) for function in functions]

    assert outcomes == [("returned", None)] * 20 + [("throttled", "FunctionInvocationRateLimitExceeded")] * 2
    assert functions[0].metrics.total("Throttles") == 1
    clock.sleep(0.99)
    assert functions[0]({}).kind == "throttled"
    clock.sleep(0.02)
    assert functions[0]({}).kind == "returned"


def test_the_request_rate_is_unlimited_without_a_concurrency_limit():
    function = create_function(lambda *_: None)
    assert {function({}).kind for _ in range(200)} == {"returned"}


class Abort(BaseException):
    pass


def raise_error(error):
    raise error


def create_async_handler(apply):
    async def apply_async(change):
        apply(change)

    return record_handler(apply_async)


HANDLER_STYLES = {
    "plain": create_raising_handler,
    "decorated": record_handler,
    "threads": record_handler(concurrency=4),
}


@pytest.mark.parametrize("decorate", HANDLER_STYLES.values(), ids=HANDLER_STYLES)
@pytest.mark.parametrize(
    "error", [asyncio.CancelledError(), GeneratorExit(), Abort(), BaseExceptionGroup("tasks", [Abort()])], ids=repr
)
def test_a_base_exception_ends_the_process_and_parks_only_its_record(create_consumer, stream_sink, decorate, error):
    consumer = create_consumer(
        decorate(lambda change: raise_error(error) if change.id == "bad" else stream_sink.apply(change))
    )
    for item_id in ("bad", "good"):
        consumer.table.put({"id": item_id})

    consumer.run()

    assert {item_id: summary.cause.type for item_id, summary in consumer.parked.items()} == {"bad": "Runtime.ExitError"}
    assert list(stream_sink.items) == ["good"]
    assert any(type(error).__name__ in line for line in consumer.function.logs)


def test_a_base_exception_in_a_coroutine_ends_the_process():
    function = create_function(create_async_handler(lambda change: raise_error(Abort())))
    outcome = function(stream_event(stream_record({"id": "a"}, new={})))
    assert (outcome.kind, type(outcome.payload)) == ("error", SystemExit)


def test_a_pytest_failure_in_a_coroutine_ends_the_run():
    function = create_function(create_async_handler(lambda change: pytest.fail("unexpected call")))
    with pytest.RaisesGroup(pytest.fail.Exception):
        function(stream_event(stream_record({"id": "a"}, new={})))


@pytest.mark.parametrize("decorate", HANDLER_STYLES.values(), ids=HANDLER_STYLES)
@pytest.mark.parametrize("error_type", [KeyboardInterrupt, pytest.fail.Exception, pytest.skip.Exception])
def test_ctrl_c_and_pytest_outcomes_end_the_run(decorate, error_type):
    function = create_function(decorate(lambda change: raise_error(error_type())))
    with pytest.raises(error_type):
        function(stream_event(*(stream_record({"id": item_id}, new={}) for item_id in "ab")))


def test_the_response_is_serialized_as_json():
    assert create_function(lambda *_: {"a": (1, 2)})({}) == ("returned", {"a": [1, 2]})
    assert create_function(lambda *_: {1, 2})({}).kind == "error"


def test_the_payload_of_an_error_outcome_is_the_exception():
    assert "not a DynamoDB stream event" in str(create_function(record_handler(print))({}).payload)


def test_printed_embedded_metrics_become_series():
    directive = {"Namespace": "Shop", "Dimensions": [["Store"]], "Metrics": [{"Name": "Sales"}]}
    event = {"_aws": {"Timestamp": 7000, "CloudWatchMetrics": [directive]}, "Store": "3", "Sales": [1, 2]}
    function = create_function(lambda *_: print(json.dumps(event), 'a line about "_aws"', sep="\n"))
    function({})
    assert [sample[:2] for sample in function.metrics.get_samples("Shop", "Sales", {"Store": "3"})] == [(7, 1), (7, 2)]
    assert [sample[:2] for sample in function.metrics.get_samples("Shop", "Sales", {})] == []
    assert len(function.logs) == 2
