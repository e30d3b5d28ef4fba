"""A Node.js handler's invocation ends as it does on the Lambda runtime that the template names."""

import os
import shutil
import subprocess
import time
from functools import cache
from pathlib import Path

import pytest
from aws_cdk import App, Stack
from aws_cdk import aws_lambda as lambda_
from aws_cdk.assertions import Template

from resilient_stream_tools.testing import ModelFunction, NodeHandler, VirtualClock
from resilient_stream_tools.testing.invoke_api import to_invoke_response
from tests.support import apps

NODE_22, NODE_24 = "nodejs22.x", "nodejs24.x"


@pytest.fixture
def create_function(tmp_path):
    handlers = []

    def create(source, runtime, hangs_after=10):
        path = tmp_path / f"index{len(handlers)}.cjs"
        path.write_text(source)
        handlers.append(NodeHandler(path, runtime=runtime, hangs_after=hangs_after))
        return ModelFunction(handlers[-1], VirtualClock())

    yield create
    for handler in handlers:
        handler.close()


def invoke_function(function, event=None):
    """Return the response's payload, or the `errorType` of a function error."""
    response = to_invoke_response(function(event or {}))
    return response.payload["errorType"] if response.is_function_error else response.payload


@cache
def synthesize_template(runtime):
    stack = Stack(App(), "Shop")
    function = lambda_.Function(
        stack,
        "Indexer",
        runtime=lambda_.Runtime(runtime, lambda_.RuntimeFamily.NODEJS, supports_inline_code=True),
        handler="index.handler",
        code=lambda_.Code.from_inline("// The test passes the file."),
    )
    apps.create_consumer(stack, function=function)
    return Template.from_stack(stack).to_json()


# The handler, its outcome on Node.js 22, and its outcome on Node.js 24.
CALLBACK_ERROR, EXIT_ERROR = "Runtime.CallbackHandlerDeprecated", "Runtime.ExitError"
OUTCOMES = {
    "context.succeed": ("(event, context) => { setTimeout(context.succeed, 5, 1) }", 1, "TypeError"),
    "context.fail": ("(event, context) => context.fail(new RangeError())", "RangeError", "TypeError"),
    "context.fail with no error": ("(event, context) => context.fail()", "string", "TypeError"),
    "context.done": ("(event, context) => { context.done(null, 1); context.done('late') }", 1, "TypeError"),
    "context.fail before a return": ("async (_, context) => context.fail(new URIError())", "URIError", "TypeError"),
    "callback with a result": ("(event, context, callback) => setTimeout(callback, 5, null, 1)", 1, CALLBACK_ERROR),
    "callback with an error": (
        "(event, context, callback) => callback(new RangeError())",
        "RangeError",
        CALLBACK_ERROR,
    ),
    "callback never called": ("(event, context, callback) => 1", None, CALLBACK_ERROR),
    "unused callback parameter": ("async (event, context, callback) => 1", 1, CALLBACK_ERROR),
    "synchronous return value": ("() => ({ batchItemFailures: [] })", None, {"batchItemFailures": []}),
    "synchronous throw": ("() => { throw new RangeError() }", "RangeError", "RangeError"),
    "rejection with no reason": ("() => Promise.reject()", "string", "undefined"),
    "unserializable result": ("async () => 1n", "TypeError", "TypeError"),
    "promise that never settles": ("async () => new Promise(() => {})", "Runtime.NodeJsExit", EXIT_ERROR),
    "uncaught exception": ("() => new Promise(() => setTimeout(() => null.id))", "TypeError", EXIT_ERROR),
    "unhandled rejection": (
        "() => new Promise((resolve) => { Promise.reject(new Error()); setTimeout(resolve, 50) })",
        "Runtime.UnhandledPromiseRejection",
        EXIT_ERROR,
    ),
    "unhandled rejection at the return": ("async () => { Promise.reject(new Error()); return 1 }", 1, EXIT_ERROR),
}


@pytest.mark.parametrize(("handler", "expected_on_22", "expected_on_24"), OUTCOMES.values(), ids=OUTCOMES)
def test_an_invocation_ends_as_on_the_runtime(create_function, handler, expected_on_22, expected_on_24):
    functions = [create_function(f"exports.handler = {handler}", runtime) for runtime in (NODE_22, NODE_24)]
    assert [invoke_function(function) for function in functions] == [expected_on_22, expected_on_24]


def test_a_callback_waits_for_an_empty_event_loop_unless_the_context_disables_that(create_function):
    source = """
    exports.handler = (event, context, callback) => {
      context.callbackWaitsForEmptyEventLoop &&= event.waits;
      setTimeout(() => console.log("timer ran"), event.delay);
      callback(null, "done");
    };
    """
    function = create_function(source, NODE_22, hangs_after=1)
    assert (invoke_function(function, {"waits": True, "delay": 20}), function.logs) == ("done", ["timer ran"])
    assert invoke_function(function, {"waits": False, "delay": 60_000}) == "done"
    assert invoke_function(function, {"waits": True, "delay": 0}) == "Sandbox.Timedout"


@pytest.mark.parametrize("runtime", [NODE_22, NODE_24])
def test_the_process_is_frozen_between_invocations(create_function, tmp_path, runtime):
    source = """
    const { setTimeout } = require("node:timers/promises");
    process.stdin.pause();
    exports.handler = async (event) => {
      const write = setTimeout(50).then(() => require("node:fs").appendFileSync(__dirname + "/sink", event.id));
      if (event.awaits) await write;
    };
    """
    function = create_function(source, runtime)
    invoke_function(function, {"id": "a"})
    time.sleep(0.2)
    assert not (tmp_path / "sink").exists()

    invoke_function(function, {"id": "b", "awaits": True})
    assert (tmp_path / "sink").read_text() == "ab"


def test_module_state_survives_a_thrown_error_but_not_an_unhandled_rejection(create_function):
    source = """
    let count = 0;
    exports.handler = async (event) => {
      count += 1;
      if (event.throws) throw new RangeError();
      if (event.rejects) Promise.reject(new Error());
      return count;
    };
    """
    function = create_function(source, NODE_22)
    assert [invoke_function(function, event) for event in ({"throws": 1}, {"rejects": 1}, {})] == ["RangeError", 2, 1]


@pytest.mark.parametrize("runtime", [NODE_22, NODE_24])
def test_the_log_has_the_error_that_crashed_the_process(create_function, runtime):
    function = create_function("exports.handler = () => new Promise(() => setTimeout(() => null.price))", runtime)
    invoke_function(function)
    assert any("TypeError" in line and "price" in line for line in function.logs)


def test_a_large_event_and_a_large_response_are_not_truncated(create_function):
    event = {"text": "é" * 1_000_000}
    function = create_function("exports.handler = async (event) => (console.error(event.text), event)", NODE_24)
    # Compared before the assertion, because pytest is slow to diff strings of this size.
    is_response_complete, is_log_complete = invoke_function(function, event) == event, function.logs == [event["text"]]
    assert (is_response_complete, is_log_complete) == (True, True)


@pytest.mark.parametrize(
    ("source", "error_type"),
    [
        ("require('missing')", "Runtime.ImportModuleError"),
        ("exports.handler = (", "Runtime.UserCodeSyntaxError"),
        ("exports.other = 1", "Runtime.HandlerNotFound"),
        ("throw new RangeError()", "RangeError"),
    ],
)
def test_a_cold_start_that_fails_has_the_error_type_of_the_runtime(create_function, source, error_type):
    assert invoke_function(create_function(source, NODE_22)) == error_type


CONTEXT_HANDLER = """
exports.handler = function (event, context) {
  const isInvalid = event.Records.some((record) => record.dynamodb.Keys.id.S === "invalid");
  setTimeout(() => (isInvalid ? context.fail(new RangeError("quantity is negative")) : context.succeed()), 5);
};
"""
CALLBACK_HANDLER = "exports.handler = (event, context, callback) => callback(null, console.log('applied'));"


@pytest.mark.parametrize("handler_type", [Path, NodeHandler])
def test_the_template_selects_the_runtime(stream_consumer, tmp_path, handler_type):
    (tmp_path / "index.cjs").write_text(CONTEXT_HANDLER)
    consumer = stream_consumer(handler_type(tmp_path / "index.cjs"), synthesize_template(NODE_22))
    for item_id in ("valid", "invalid"):
        consumer.table.put({"id": item_id})

    consumer.run()

    assert {item_id: summary.cause.type for item_id, summary in consumer.parked.items()} == {"invalid": "RangeError"}


def test_an_upgrade_to_node_24_stops_a_callback_handler_until_it_is_rolled_back(stream_consumer, tmp_path):
    (tmp_path / "index.cjs").write_text(CALLBACK_HANDLER)
    consumer = stream_consumer(tmp_path / "index.cjs", synthesize_template(NODE_22))
    consumer.deploy(synthesize_template(NODE_24))
    consumer.table.put({"id": "a"})
    consumer.run(300)
    assert consumer.function.logs
    assert all(CALLBACK_ERROR in line for line in consumer.function.logs)

    consumer.deploy(synthesize_template(NODE_22))
    consumer.run(1800)
    assert (consumer.function.logs.count("applied"), consumer.parked) == (1, {})


def test_the_default_runtime_is_the_installed_node_version(create_function):
    major_version = int(subprocess.check_output(["node", "-p", "parseInt(process.versions.node)"]))
    assert invoke_function(create_function(CALLBACK_HANDLER, None)) == (None if major_version < 24 else CALLBACK_ERROR)


def test_a_runtime_that_is_not_node_is_rejected():
    with pytest.raises(ValueError, match=r"runtime is '22', but must be .* such as 'nodejs22\.x'"):
        NodeHandler("index.js", runtime="22")


def is_running(process_id):
    try:
        return "State:\tZ" not in Path(f"/proc/{process_id}/status").read_text()
    except (FileNotFoundError, ProcessLookupError):
        return False


@pytest.mark.parametrize(
    ("termination", "outcome"),
    [("hang", "Sandbox.Timedout"), ("exit", EXIT_ERROR), ("close", None)],
    ids=lambda value: value,
)
def test_the_whole_process_group_ends_when_node_is_a_launcher(
    create_function, tmp_path, monkeypatch, termination, outcome
):
    launcher = tmp_path / "node"
    launcher.write_text(f'#!/bin/sh\n"{shutil.which("node")}" "$@"\nexit $?\n')
    launcher.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    source = """
    exports.handler = async ({ termination }) => {
      const child = require("node:child_process").spawn("sleep", ["20"], { stdio: "inherit" });
      console.log(process.pid, child.pid);
      if (termination === "exit") process.exit(3);
      if (termination === "hang") await new Promise((resolve) => setTimeout(resolve, 20_000));
    };
    """
    function = create_function(source, NODE_22, hangs_after=1)

    assert invoke_function(function, {"termination": termination}) == outcome
    if termination == "close":
        function.handler.close()

    process_ids, deadline = function.logs[0].split(), time.monotonic() + 5
    while any(map(is_running, process_ids)) and time.monotonic() < deadline:
        time.sleep(0.01)
    assert [is_running(process_id) for process_id in process_ids] == [False, False]
