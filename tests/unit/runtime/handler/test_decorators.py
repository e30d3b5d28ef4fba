"""The response of a decorated handler, for each way in which the user's function can fail."""

import asyncio
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest.mock import Mock
from urllib.error import HTTPError, URLError

import pydantic
import pytest

from resilient_stream_runtime import PoisonRecord, RetryLater, batch_handler, record_handler
from resilient_stream_tools.testing import stream_event, stream_record

from ..events import build_context, build_insert, build_remove
from .invocation import SUCCESS_RESPONSE, invoke_handler


def to_batch_function(function):
    def handle_batch(changes):
        failures = {}
        for change in changes:
            try:
                function(change)
            except Exception as error:
                failures[change] = error
        return failures

    return handle_batch


def to_async(function):
    async def call_async(argument):
        await asyncio.sleep(0)
        return function(argument)

    return call_async


STYLES = {
    "record": lambda function, **options: record_handler(**options)(function),
    "async record": lambda function, **options: record_handler(**options)(to_async(function)),
    "async batch": lambda function, **options: batch_handler(**options)(to_async(to_batch_function(function))),
    "batch that returns failures": lambda function, **options: batch_handler(**options)(to_batch_function(function)),
    "batch that raises": lambda function, **options: batch_handler(**options)(
        lambda changes: [function(change) for change in changes] and {}
    ),
}


@pytest.fixture(params=STYLES)
def decorate(request):
    return STYLES[request.param]


class Sink:
    def __init__(self, **errors):
        self.errors, self.calls, self.applied = errors, [], []

    def write(self, change):
        self.calls.append(change.id)
        if change.id in self.errors:
            raise self.errors[change.id]
        self.applied.append(change.id)


@pytest.mark.parametrize(
    ("error", "options"), [(PoisonRecord("no price"), {}), (OSError("no price"), {"poison": (OSError,)})]
)
def test_poison_record_is_reported_with_its_cause_and_blocks_no_other_item(decorate, error, options):
    sink = Sink(bad=error)

    failed, untried = invoke_handler(
        decorate(sink.write, **options), build_insert("a"), build_insert("bad"), build_insert("b")
    )

    assert (set(sink.applied), list(failed), untried) == ({"a", "b"}, ["bad"], [])
    assert (failed["bad"].kind, failed["bad"].message) == ("poison", "no price")
    assert "test_decorators.py" in failed["bad"].at
    assert "in write" in failed["bad"].traceback


def test_failure_blocks_later_changes_of_its_item_and_is_the_checkpoint(decorate):
    records = [build_insert("p", n=1), build_insert("p", n=2), build_insert("p", n=3), build_insert("q", n=4)]
    applied = set()

    def write(change):
        if change.new["n"] == 2:
            raise PoisonRecord
        applied.add(change.new["n"])

    response = decorate(write)(stream_event(*records), None)

    assert applied == {1, 4}
    assert response["batchItemFailures"] == [{"itemIdentifier": records[1]["dynamodb"]["SequenceNumber"]}]
    assert response["resilientStream"]["untried"] == [records[2]["eventID"]]


@pytest.mark.parametrize("context", [None, Mock(), build_context()])
def test_successful_event_returns_lambdas_standard_response_with_any_context(decorate, context):
    assert decorate(Sink().write)(stream_event(build_insert("a"), build_remove("b")), context) == SUCCESS_RESPONSE
    assert decorate(Sink().write)(stream_event(), context) == SUCCESS_RESPONSE


@pytest.mark.parametrize("error", [KeyError, RetryLater])
def test_failed_record_is_not_retried_within_the_invocation(error):
    sink = Sink(bad=error())
    failed, _ = invoke_handler(record_handler(sink.write), build_insert("bad"), build_insert("a"), build_insert("b"))
    assert (sink.calls, failed["bad"].type) == (["bad", "a", "b"], error.__name__)


def test_mutation_of_a_change_does_not_affect_the_event(decorate):
    record = build_insert("p", price=1)

    def write(change):
        del change.new["price"], change.raw["dynamodb"]["NewImage"]["price"]
        raise PoisonRecord

    assert invoke_handler(decorate(write), record)[0]["p"].type == "PoisonRecord"
    assert "price" in record["dynamodb"]["NewImage"]


def test_mutation_of_a_change_does_not_affect_the_bisection_of_its_batch():
    received = []

    @batch_handler
    def handler(changes):
        for change in changes:
            received.append((change.new.pop("price"), change.raw["dynamodb"]["NewImage"].pop("price"), change.item))
            change.item = "mutated"
        raise KeyError

    invoke_handler(handler, build_insert("p", price=1), build_insert("q", price=1))
    assert received == 4 * [(1, {"N": "1"}, None)]


def build_aws_error(code, status):
    error = Exception()
    error.response = {"Error": {"Code": code}, "ResponseMetadata": {"HTTPStatusCode": status}}
    return error


def wrap_error(cause):
    error = RuntimeError()
    error.__cause__ = cause
    return error


@pytest.mark.parametrize(
    ("error", "kind"),
    [
        (RetryLater(), "transient"),
        (LookupError(), "transient"),
        (KeyError(), "poison"),
        (ConnectionResetError(), "error"),
        (TimeoutError(), "error"),
        (type("ReadTimeout", (Exception,), {})(), "error"),
        (URLError("refused"), "error"),
        (HTTPError("", 429, "", {}, None), "error"),
        (build_aws_error("ProvisionedThroughputExceededException", 400), "error"),
        (wrap_error(RetryLater()), "transient"),
        (wrap_error(KeyError()), "poison"),
        (ExceptionGroup("", [ValueError(), IndexError()]), "transient"),
        (wrap_error(ConnectionError()), "error"),
        (type("Unprintable", (Exception,), {"__str__": lambda self: 1 / 0})(), "error"),
    ],
    ids=lambda value: value if isinstance(value, str) else type(value).__name__,
)
def test_errors_are_classified_only_by_the_librarys_signals_and_the_declared_types(error, kind):
    handler = record_handler(transient=(LookupError,), poison=(KeyError,))(Sink(p=error).write)
    assert invoke_handler(handler, build_insert("p"))[0]["p"].kind == kind


@pytest.mark.parametrize("error", [ConnectionError, KeyError])
@pytest.mark.parametrize("decorator", [record_handler, batch_handler])
def test_consecutive_failures_end_the_invocation_after_few_calls(decorator, error):
    write = Mock(side_effect=error, __name__="write")
    failed, untried = invoke_handler(decorator(write), *(build_insert(f"p{n}") for n in range(1000)))
    assert (len(failed), len(untried)) == (5, 995)
    assert write.call_count < 20


def test_no_record_is_started_near_the_timeout():
    calls = []
    handler = record_handler(calls.append)
    failed, untried = invoke_handler(
        handler, *map(build_insert, "abcdefghij"), get_remaining_millis=lambda: 60_000 - 7000 * len(calls)
    )
    assert (failed, untried) == ({}, [6, 7, 8, 9])


def test_handler_can_start_threads_and_be_called_from_one():
    applied = []

    @batch_handler
    def handler(changes):
        with ThreadPoolExecutor() as pool:
            applied.extend(pool.map(lambda change: change.new["id"], changes))

    invoke_handler(handler, *map(build_insert, "ab"))
    with ThreadPoolExecutor() as pool:
        pool.submit(invoke_handler, handler, build_insert("c")).result()
    assert applied == ["a", "b", "c"]


def test_event_fields_set_is_replay_and_hide_the_old_image():
    received, modify = [], stream_record({"id": "a"}, new={"n": 2}, old={"n": 1})
    handler = record_handler(lambda change: received.append((change.old, change.is_replay)))
    invoke_handler(handler, modify)
    invoke_handler(handler, modify, resilientStreamDelivery="LATEST_STATE", resilientStreamReplay={})
    assert received == [({"id": "a", "n": 1}, False), (None, True)]


def test_response_for_10000_failed_records_is_within_lambdas_limit(decorate):
    def write(change):
        raise PoisonRecord("é" * 1000)

    response = decorate(write)(stream_event(*(build_insert(f"p{n}") for n in range(10_000))), None)
    assert len(response["resilientStream"]["failed"]) == 10_000
    assert len(json.dumps(response)) < 6_000_000


def test_10000_changes_to_one_item_arrive_in_order(decorate):
    received = []
    handler = decorate(lambda change: received.append(change.new["n"]))
    assert invoke_handler(handler, *(build_insert("p", n=n) for n in range(10_000))) == ({}, [])
    assert received == list(range(10_000))


class Product(pydantic.BaseModel):
    price: int


@pytest.mark.parametrize("model", [Product, lambda image: SimpleNamespace(price=int(image["price"]))])
def test_model_validates_only_the_new_image(decorate, model):
    items = {}
    handler = decorate(lambda change: items.update({change.id: change.item and change.item.price}), model=model)
    corrected = stream_record({"id": "fixed"}, new={"price": 5}, old={"price": "free"})

    failed, _ = invoke_handler(handler, build_insert("bad", price="free"), corrected, build_remove("deleted"))

    assert items == {"fixed": 5, "deleted": None}
    assert failed["bad"].kind == "poison"


def test_write_without_a_new_image_fails_instead_of_becoming_a_delete(decorate):
    record, sink = build_insert("p"), Sink()
    del record["dynamodb"]["NewImage"]
    assert "NEW_IMAGE" in invoke_handler(decorate(sink.write), record)[0]["p"].message
    assert not sink.calls


@pytest.mark.filterwarnings("ignore:coroutine")
@pytest.mark.parametrize(
    "handler",
    [
        record_handler(concurrency=2)(lambda change: asyncio.sleep(0)),
        record_handler(lambda change: (key for key in change.keys)),
        batch_handler(lambda changes: changes),
        batch_handler(lambda changes: {changes[0].id: ValueError()}),
        batch_handler(lambda changes: {changes[0]: "failed"}),
    ],
)
def test_invalid_return_value_fails_the_record(handler):
    assert invoke_handler(handler, build_insert("p"))[0]["p"].type == "TypeError"


@pytest.mark.parametrize(
    "event",
    [
        *(None, {}, [], {"Records": "x"}),
        {"Records": [{"eventSource": "aws:sqs"}]},
        {"Records": [build_insert("p"), {"eventSource": "aws:sqs"}]},
        {"Records": [build_insert("p"), None]},
        {"Records": [{"dynamodb": {"NewImage": {"id": {"S": "p"}}}}]},
        {"Records": [{"dynamodb": {"Keys": {"id": "untyped"}}}]},
    ],
)
def test_event_from_another_source_raises_a_type_error(event):
    with pytest.raises(TypeError, match="not a DynamoDB stream event"):
        record_handler(print)(event, None)


@pytest.mark.parametrize(
    "options",
    [
        *({"poison": KeyError}, {"transient": ("timeout",)}, {"model": 3}, {"model": to_async(dict)}),
        *({"concurrency": value} for value in (0, 501, 2.0, "8", True)),
    ],
)
def test_invalid_option_is_rejected_at_decoration(options):
    with pytest.raises(TypeError, match=next(iter(options))):
        record_handler(**options)


async def generate_asynchronously(change):
    yield


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda event, context: None, r"\(event, context\) must take one argument"),
        (lambda: None, "must take one argument"),
        (lambda change, *, client: None, "must take one argument"),
        (lambda change: (yield), "Remove the yield"),
        (generate_asynchronously, "Remove the yield"),
        (8, "options by name"),
    ],
)
@pytest.mark.parametrize("decorator", [record_handler, batch_handler])
def test_function_with_an_invalid_signature_is_rejected_at_decoration(decorator, function, message):
    with pytest.raises(TypeError, match=message):
        decorator(function)


def test_batch_handler_rejects_concurrency():
    with pytest.raises(TypeError, match="concurrency is for @record_handler"):
        batch_handler(concurrency=2)


def test_failure_is_logged_in_one_line_without_item_data(capsys):
    def write(change):
        raise ValueError(f"cannot index {change.new}")

    record = build_insert("evil\n\x1b[2J", card="4111-1111")
    invoke_handler(record_handler(write), record)

    (text,) = capsys.readouterr().out.splitlines()
    line = json.loads(text)
    assert "evil" not in text
    assert (line["cause"], line["outcome"]) == ("ValueError", "reported")
    assert line["sequence_number"] == record["dynamodb"]["SequenceNumber"]
    assert "4111" not in text


def test_failing_handler_imports_neither_the_sdk_nor_the_relay():
    script = (
        "import json, sys; from resilient_stream_runtime import record_handler\n"
        "record_handler(lambda change: 1 / 0)(json.load(sys.stdin), None); print(*sys.modules)"
    )
    event = json.dumps(stream_event(build_insert("p")))
    modules = subprocess.check_output([sys.executable, "-c", script], input=event, text=True).splitlines()[-1].split()
    packages = {name.split(".")[1] for name in modules if name.startswith("resilient_stream_runtime.")}
    assert packages == {"handler", "model"}
    assert "resilient_stream_runtime.model.filters" not in modules
    assert "botocore" not in modules
