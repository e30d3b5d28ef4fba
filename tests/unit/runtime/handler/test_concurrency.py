"""With real threads and a real event loop, keys run concurrently and in order, and no call outlasts the response."""

import asyncio
import random
import subprocess
import sys
import threading
import time
from contextvars import ContextVar
from functools import partial

import aiohttp
import httpx
import pytest

from resilient_stream_runtime import PoisonRecord, batch_handler, record_handler
from resilient_stream_tools.testing import stream_event, stream_record

from ..events import build_insert
from ..loopback_servers import build_url, run_http_server
from .invocation import SUCCESS_RESPONSE, invoke_handler


def create_threaded_handler(write, get_delay, concurrency):
    return record_handler(concurrency=concurrency)(lambda change: time.sleep(get_delay(change)) or write(change))


def create_async_handler(write, get_delay, concurrency):
    @record_handler(concurrency=concurrency)
    async def handler(change):
        await asyncio.sleep(get_delay(change))
        write(change)

    return handler


with_threads_and_coroutines = pytest.mark.parametrize("create_handler", [create_threaded_handler, create_async_handler])


def test_concurrency_sets_the_number_of_parallel_threads():
    barrier = threading.Barrier(8, timeout=30)
    handler = record_handler(concurrency=8)(lambda change: barrier.wait())
    assert invoke_handler(handler, *map(build_insert, "abcdefghijklmnop")) == ({}, [])


@pytest.mark.parametrize("concurrency", [1, 5])
def test_concurrency_is_the_maximum_number_of_running_coroutines(concurrency):
    running, running_counts = set(), []

    @record_handler(concurrency=concurrency)
    async def handler(change):
        running.add(change)
        await asyncio.sleep(0)
        running_counts.append(len(running))
        running.remove(change)

    invoke_handler(handler, *map(build_insert, "abcdefghijkl"))
    assert max(running_counts) == concurrency


@with_threads_and_coroutines
@pytest.mark.parametrize("fields", [{"resilientStreamOrderBy": ["pk"]}, {}], ids=["with order_by", "without order_by"])
@pytest.mark.parametrize("seed", range(5))
def test_each_key_keeps_its_order_and_a_failure_blocks_only_its_own_key(create_handler, fields, seed):
    rng = random.Random(seed)
    keys = [rng.choice("abcdef") for _ in range(60)]
    bad_indexes, applied = set(rng.sample(range(60), 2)), []
    records = [stream_record({"pk": key, "sk": n}, new={}) for n, key in enumerate(keys)]

    def write(change):
        if change.keys["sk"] in bad_indexes:
            raise PoisonRecord
        applied.append(int(change.keys["sk"]))

    response = create_handler(write, lambda _: rng.random() / 1000, 4)(stream_event(*records) | fields, None)

    for key in set(keys):
        indexes = [n for n, other in enumerate(keys) if other == key]
        first_bad_index = min(bad_indexes.intersection(indexes), default=60)
        assert [n for n in applied if n in indexes] == [n for n in indexes if n < first_bad_index]
    results = response["resilientStream"]
    listed_ids = [failure["eventID"] for failure in results["failed"]] + results["untried"]
    assert sorted(listed_ids) == sorted(record["eventID"] for n, record in enumerate(records) if n not in applied)


@with_threads_and_coroutines
def test_response_waits_for_running_calls_when_an_outage_stops_the_invocation(create_handler):
    applied = []

    def write(change):
        if change.id != "slow":
            raise ConnectionError
        applied.append(change.id)

    handler = create_handler(write, lambda change: 0.1 if change.id == "slow" else 0, 2)
    failed, untried = invoke_handler(handler, build_insert("slow"), *(build_insert(f"p{n}") for n in range(50)))
    assert (applied, len(failed), len(untried)) == (["slow"], 5, 45)


@with_threads_and_coroutines
def test_exit_ends_the_invocation_and_no_call_runs_during_the_next(create_handler):
    applied = []
    handler = create_handler(
        lambda change: sys.exit() if change.id == "exit" else applied.append(change.id),
        lambda change: 0.01 if change.id == "exit" else 0.05,
        2,
    )
    with pytest.raises(SystemExit):
        invoke_handler(handler, build_insert("exit"), *map(build_insert, "abc"))
    applied_before = list(applied)
    assert invoke_handler(handler, build_insert("next"), build_insert("next")) == ({}, [])
    assert applied == [*applied_before, "next", "next"]


@with_threads_and_coroutines
def test_calls_see_the_context_variables_of_the_invocation(create_handler):
    request, values = ContextVar("request"), []
    handler = create_handler(lambda change: values.append(request.get()), lambda change: 0, 2)
    for name in ("first", "second"):
        request.set(name)
        invoke_handler(handler, *map(build_insert, "ab"))
    assert values == ["first", "first", "second", "second"]


@pytest.mark.parametrize("decorator", [record_handler, record_handler(concurrency=4), batch_handler])
def test_tasks_started_by_a_failed_call_never_write_after_the_response(decorator):
    written = []

    async def write_after_delay():
        try:
            await asyncio.sleep(0.02)
        finally:
            await asyncio.sleep(0)
        written.append("task")

    async def raise_poison():
        await asyncio.sleep(0.005)
        raise PoisonRecord

    @decorator
    async def handler(_):
        await asyncio.gather(
            write_after_delay(), asyncio.to_thread(lambda: time.sleep(0.03) or written.append("job")), raise_poison()
        )

    assert list(invoke_handler(handler, build_insert("p"))[0]) == ["p"]
    assert written == ["job"]
    invoke_handler(record_handler(lambda change: asyncio.sleep(0.05)), build_insert("next"))
    assert written == ["job"]


def test_background_task_of_a_successful_call_survives_later_failures():
    tasks = []

    @record_handler
    async def handler(change):
        if change.id == "bad":
            raise PoisonRecord
        tasks.append(asyncio.create_task(asyncio.Event().wait()))

    invoke_handler(handler, build_insert("good"), build_insert("bad"))
    assert not tasks[0].done()
    tasks[0].cancel()
    invoke_handler(handler, build_insert("bad"))


def test_cancelled_call_fails_its_record():
    @record_handler(concurrency=2)
    async def handler(change):
        if change.id == "bad":
            raise asyncio.CancelledError

    failed, untried = invoke_handler(handler, build_insert("bad"), build_insert("good"))
    assert (list(failed), untried) == (["bad"], [])


def test_module_level_async_client_works_across_invocations():
    client, sessions = httpx.AsyncClient(trust_env=False), []

    @record_handler(concurrency=4)
    async def handler(change):
        sessions[:] = sessions or [aiohttp.ClientSession()]
        if change.new is None:
            await client.aclose()
            await sessions[0].close()
        else:
            (await client.get(build_url(port))).raise_for_status()
            async with sessions[0].get(build_url(port), raise_for_status=True):
                pass

    with run_http_server() as port:
        for _ in range(3):
            assert handler(stream_event(*map(build_insert, "abcd")), None) == SUCCESS_RESPONSE
            asyncio.run(asyncio.sleep(0))
        assert handler(stream_event(stream_record({"id": "close"})), None) == SUCCESS_RESPONSE


def test_event_loop_set_by_the_module_is_used():
    script = (
        "import asyncio; from resilient_stream_runtime import record_handler\n"
        "asyncio.set_event_loop(loop := asyncio.new_event_loop())\n"
        "async def handler(change): print(asyncio.get_running_loop() is loop)\n"
        f"record_handler(handler)({stream_event(build_insert('p'))}, None)"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "True\n"


class Client:
    def __init__(self):
        self.written = []

    async def __call__(self, change, label="call"):
        await asyncio.sleep(0)
        self.written.append(label)


@pytest.mark.parametrize(
    "wrap_client",
    [
        lambda client: record_handler(concurrency=2)(client),
        lambda client: record_handler(concurrency=2)(partial(client.__call__, label="partial")),
        lambda client: record_handler(lambda change: client(change)),
    ],
    ids=["object", "partial", "wrapper"],
)
def test_any_async_callable_is_awaited(wrap_client):
    client = Client()
    assert invoke_handler(wrap_client(client), *map(build_insert, "ab")) == ({}, [])
    assert len(client.written) == 2
