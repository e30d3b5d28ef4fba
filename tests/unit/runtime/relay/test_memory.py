"""The relay's real entry point retains nothing of a batch, whatever failed while it was processed."""

import json
import os
import subprocess
import sys
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import NamedTuple

import pytest

from resilient_stream_runtime.settings import RELAY_VARIABLE, RelaySettings

from ..loopback_servers import HOST, build_url, run_server

BATCH_COUNT, ITEM_BYTES = 6, 300_000


class Fault(NamedTuple):
    """It fails the first request to `operation` in each batch. Without a `status`, the connection is closed."""

    operation: str
    status: int | None = None
    body: object = None
    is_hang: bool = False  # The response waits for the next batch.
    is_function_error: bool = False


POISON = Fault("Invoke", 200, {"errorType": "PoisonRecord"}, is_function_error=True)
ACCESS_DENIED = {"__type": "AccessDeniedException"}
FAILURES = {
    "throttle": [Fault("Invoke", 429, {"Reason": "ReservedFunctionConcurrentInvocationLimitExceeded"})],
    "account_concurrency_exceeded": [Fault("Invoke", 429, {"Reason": "ConcurrentInvocationLimitExceeded"})],
    "retried_error": [Fault("Invoke", 200, {"errorType": "KeyError"}, is_function_error=True)],
    "lost_response": [Fault("Invoke")],
    "unreadable_timeout": [Fault("Invoke"), Fault("GetFunctionConfiguration", 403, {})],
    "hang_then_response": [POISON._replace(is_hang=True)],
    "hang_then_server_error": [Fault("Invoke", 500, {}, is_hang=True)],
    "hang_then_lost_response": [Fault("Invoke", is_hang=True)],
    "store_read_error": [Fault("BatchGetItem", 400, ACCESS_DENIED)],
    "store_connection_reset": [Fault("BatchGetItem")],
    "store_write_error": [POISON, Fault("TransactWriteItems", 400, ACCESS_DENIED)],
    "store_unavailable": [Fault("BatchGetItem", 400, ACCESS_DENIED)],
}


class FailingAws(BaseHTTPRequestHandler):
    """Lambda, SQS and a DynamoDB table that is always empty."""

    def do_GET(self):
        if self.path.startswith("/select/"):
            self.server.select_failure(self.path.removeprefix("/select/"))
            self.send_json(200, {})
        else:
            self.handle_operation("GetFunctionConfiguration", {"Timeout": 60})

    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self.handle_operation(
            self.headers.get("X-Amz-Target", "Invoke").rpartition(".")[2], {"Items": [], "Responses": {}}
        )

    def handle_operation(self, operation, success_body):
        next_batch = self.server.next_batch
        if not (fault := self.server.take_fault(operation)):
            self.send_json(200, success_body)
            return
        if fault.is_hang:
            next_batch.wait()
        if fault.status:
            self.send_json(fault.status, fault.body, is_function_error=fault.is_function_error)

    def send_json(self, status, body, *, is_function_error=False):
        content = json.dumps(body).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(content)))
        if status == 429:
            self.send_header("x-amzn-ErrorType", "TooManyRequestsException")
        if is_function_error:
            self.send_header("X-Amz-Function-Error", "Unhandled")
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *arguments):
        pass


class FailingServer(ThreadingHTTPServer):
    def __init__(self):
        super().__init__((HOST, 0), FailingAws)
        self.fault_counts = Counter()  # By failure name and operation.
        self.next_batch = threading.Event()
        self._failure_name, self._faults = "", {}

    def select_failure(self, name):
        self._failure_name, self._faults = name, {fault.operation: fault for fault in FAILURES.get(name, ())}
        self.next_batch.set()
        self.next_batch = threading.Event()

    def take_fault(self, operation):
        if fault := self._faults.pop(operation, None):
            self.fault_counts[self._failure_name, operation] += 1
        return fault


@pytest.mark.slow
def test_memory_stays_flat_with_a_failure_in_every_batch():
    # Under LATEST_STATE, parking needs no row to be read back.
    settings = RelaySettings("Test", "LATEST_STATE", "Store", "Function", 60, 100, 72_000, max_blocking_time=0.1)
    script = Path(__file__).with_name("memory_process.py")
    with run_server(server := FailingServer()) as port:
        variables = {
            "AWS_ENDPOINT_URL": build_url(port).rstrip("/"),
            RELAY_VARIABLE: json.dumps(settings._replace(queue_url=build_url(port))._asdict()),
        }
        relay = subprocess.run(
            [sys.executable, script, str(BATCH_COUNT), str(ITEM_BYTES), *FAILURES],
            env=os.environ | variables,
            capture_output=True,
            text=True,
        )

    assert relay.returncode == 0, relay.stderr
    expected_faults = {(name, fault.operation) for name, faults in FAILURES.items() for fault in faults}
    assert {key for key, count in server.fault_counts.items() if count > BATCH_COUNT / 2} == expected_faults
    retained_bytes = json.loads(relay.stdout.splitlines()[-1])
    assert {name: size for name, size in retained_bytes.items() if size > ITEM_BYTES} == {}
