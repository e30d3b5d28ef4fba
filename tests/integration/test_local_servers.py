"""The local deployment uses only loopback endpoints, persists its data, and leaves no process running."""

import json
import socket
import subprocess
import sys
import time

import boto3
import pytest
import valkey
from botocore.config import Config
from botocore.exceptions import EndpointConnectionError

from local.emulator import Emulator
from local.environment import LOOPBACK
from local.install import PROJECT_ROOT, LocalError
from local.server import wait_until
from local.sinks import CacheServer
from tests.integration.plain_account import PlainAccount


def test_a_default_boto3_client_targets_a_closed_loopback_port():
    client = boto3.Session().client("sts", config=Config(retries={"total_max_attempts": 1}))
    assert client.meta.endpoint_url.startswith(f"http://{LOOPBACK}:")
    with pytest.raises(EndpointConnectionError):
        client.get_caller_identity()


def test_subprocesses_inherit_no_profile_and_no_endpoint(emulator, monkeypatch):
    monkeypatch.setenv("AWS_PROFILE", "production")
    monkeypatch.setenv("AWS_ENDPOINT_URL_S3", emulator.url)

    assert not emulator.build_environment().keys() & {"AWS_PROFILE", "AWS_ENDPOINT_URL_S3"}


def test_the_emulator_keeps_its_data_across_a_restart():
    with Emulator() as emulator:
        queue = emulator.get_client("sqs").create_queue(QueueName="kept")["QueueUrl"]
        emulator.stop()
        emulator.start()
        assert emulator.get_client("sqs").list_queues()["QueueUrls"] == [queue]


TICKING_HANDLER_SOURCE = """
import os, threading, time

def append_ticks(path):
    while True:
        with open(path, "a") as file:
            file.write(".")
        time.sleep(0.01)

def handler(event, context):
    if "path" in event:
        threading.Thread(target=append_ticks, args=[event["path"]], daemon=True).start()
    time.sleep(0.2)
    return [os.getpid(), 1 / event["divisor"]]
"""


def test_a_function_process_is_frozen_between_invocations_and_reused_after_a_throw(emulator, tmp_path):
    PlainAccount(emulator).create_function("ticking", TICKING_HANDLER_SOURCE)
    client, ticks = emulator.get_client("lambda"), tmp_path / "ticks"

    def invoke_function(**event):
        return json.load(client.invoke(FunctionName="ticking", Payload=json.dumps(event))["Payload"])

    first_response = invoke_function(path=str(ticks), divisor=1)
    time.sleep(0.1)  # The signal that stops the process is asynchronous.
    ticks_after_return = ticks.read_text()
    time.sleep(0.3)
    assert ticks.read_text() == ticks_after_return

    assert invoke_function(divisor=0)["errorType"] == "ZeroDivisionError"
    assert invoke_function(divisor=1) == first_response
    assert len(ticks.read_text()) > len(ticks_after_return)


def test_the_cache_keeps_its_data_across_a_crash():
    with CacheServer() as server, valkey.from_url(server.url) as client:
        client.set("kept", "yes")
        server.kill()
        with pytest.raises(valkey.ConnectionError):
            client.get("kept")
        server.start()
        assert client.get("kept") == b"yes"


def test_a_server_that_fails_to_start_reports_its_log():
    server = CacheServer()
    with socket.socket() as conflicting_socket:
        conflicting_socket.bind((server.host, server.port))
        with pytest.raises(LocalError, match="Address already in use"), server:
            pass


def test_a_server_terminates_when_its_parent_process_is_killed(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    script = "from local.sinks import CacheServer\nwith CacheServer() as s: print(s.port, flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script], cwd=PROJECT_ROOT, **pipes) as parent:
        port = int(parent.stdout.readline())
        assert is_listening(port)
        parent.kill()

    wait_until(lambda: not is_listening(port), "the server to terminate")


def is_listening(port):
    with socket.socket() as client_socket:
        return client_socket.connect_ex((LOOPBACK, port)) == 0
