"""Run by test_memory.py: calls the relay's entry point, and prints the bytes that each failure has made it retain."""

import json
import os
import sys
import threading
import time
import tracemalloc
from contextlib import suppress
from types import SimpleNamespace
from urllib.request import ProxyHandler, build_opener

from resilient_stream_runtime.relay.entry import handler
from resilient_stream_runtime.relay.processor import StoreUnavailableError


def select_failure(name):
    """Tell the server what to fail in the next batch. It also ends the hang of the previous batch."""
    build_opener(ProxyHandler({})).open(f"{os.environ['AWS_ENDPOINT_URL']}/select/{name}").close()


def invoke_relay(relay_name, item_id, item_bytes, remaining_millis=360_000):
    image = {"id": {"S": item_id}, "text": {"S": os.urandom(item_bytes // 2).hex()}}
    change = {"Keys": {"id": image["id"]}, "SequenceNumber": "1", "NewImage": image}
    context = SimpleNamespace(function_name=relay_name, get_remaining_time_in_millis=lambda: remaining_millis)
    response = handler({"Records": [{"eventID": "1", "eventName": "INSERT", "dynamodb": change}]}, context)
    assert response == {"batchItemFailures": []}


def run_batches(failure_name, batch_count, item_bytes):
    """A small healthy batch precedes each one, so that the circuit breaker stays closed."""
    for _ in range(batch_count):
        select_failure("none")
        invoke_relay(failure_name, os.urandom(8).hex(), 0)
        select_failure(failure_name)
        if failure_name == "store_unavailable":
            with suppress(StoreUnavailableError):
                invoke_relay(failure_name, "item", item_bytes, remaining_millis=10_000)
        else:
            invoke_relay(failure_name, os.urandom(8).hex(), item_bytes)
    select_failure("none")
    for thread in set(threading.enumerate()) - {threading.current_thread()}:
        thread.join()
    invoke_relay(failure_name, "last", 0)  # The garbage of a detached invocation is collected by a later one.


def main():
    batch_count, item_bytes, *failure_names = sys.argv[1:]
    time.sleep = lambda seconds: None  # For the SDK's retries.
    retained_bytes = {}
    for name in failure_names:
        run_batches(name, 1, int(item_bytes))  # The SDK loads and caches what this failure needs.
        tracemalloc.start()
        run_batches(name, int(batch_count), int(item_bytes))
        retained_bytes[name] = tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
    print(json.dumps(retained_bytes))


if __name__ == "__main__":
    main()
