"""A Node.js handler, run by the `node` on PATH."""

import json
import os
import queue
import re
import secrets
import shutil
import signal
import subprocess
import threading
import time
import weakref
from contextlib import suppress
from os import PathLike
from pathlib import Path
from typing import IO, Any, cast

from .function import LambdaContext, ReportedError

_RUNNER_PATH = Path(__file__).with_name("node_runner.mjs")
_LOAD_TIMEOUT_SECONDS = 30


class NodeHandler:
    """The function `name` of a .js, .mjs or .cjs file. Its process is reused until it exits or hangs, as on Lambda.

    It runs in real time, and takes no virtual time. After `hangs_after` real seconds, it counts as timed out.

    :param runtime: the Lambda runtime, such as "nodejs22.x", whose rules decide how an invocation ends. The default is
        the template's, or the version of `node` if the template names no Node.js runtime.
    """

    def __init__(
        self, path: str | PathLike[str], name: str = "handler", *, hangs_after: float = 10, runtime: str | None = None
    ) -> None:
        self._path, self._name, self._hangs_after = Path(path).resolve(), name, hangs_after
        self._explicit_version = _parse_major_version(runtime or "")
        if runtime and not self._explicit_version:
            raise ValueError(f"runtime is {runtime!r}, but must be a Node.js runtime of Lambda, such as 'nodejs22.x'.")
        self._version = self._explicit_version
        self._process: _Process | None = None

    def set_default_runtime(self, runtime: str) -> None:
        """Use the template's `runtime` unless the constructor set one. A change of version causes a cold start."""
        version = self._explicit_version or _parse_major_version(runtime)
        if version != self._version:
            self.close()
            self._version = version

    def load(self) -> None:
        """Do the cold start now, and raise ValueError if it fails."""
        try:
            self._ensure_process()
        except (ReportedError, SystemExit, TimeoutError) as error:
            raise ValueError(f"Node.js cannot load {self._path}: {error}") from None

    def close(self) -> None:
        if self._process:
            self._process.terminate()

    def __call__(self, event: Any, context: LambdaContext) -> Any:
        timeout_ms = context.get_remaining_time_in_millis()
        try:
            process = self._ensure_process()
            process.send_request({"event": event, "context": _to_node_context(context), "timeoutMs": timeout_ms})
            return process.read_result(min(self._hangs_after, timeout_ms / 1000))
        except TimeoutError:
            context.clock.sleep(timeout_ms / 1000 + 1)  # The timeout ends the invocation here.
            raise

    def _ensure_process(self) -> "_Process":
        if self._process is None or not self._process.terminate.alive:
            self._process = _Process(self._path, self._name, self._version)
            self._process.read_result(_LOAD_TIMEOUT_SECONDS)
        return self._process


def _parse_major_version(runtime: str) -> str:
    """Return "22" for "nodejs22.x", and "" for a runtime of another language."""
    match = re.match(r"nodejs(\d+)", runtime)
    return match[1] if match else ""


def _to_node_context(context: LambdaContext) -> dict[str, str]:
    return {
        "functionName": context.function_name,
        "functionVersion": context.function_version,
        "invokedFunctionArn": context.invoked_function_arn,
        "memoryLimitInMB": str(context.memory_limit_in_mb),
        "awsRequestId": context.aws_request_id,
        "logGroupName": context.log_group_name,
        "logStreamName": context.log_stream_name,
    }


class _Process:
    def __init__(self, path: Path, name: str, version: str) -> None:
        if not (node := shutil.which("node")):
            raise ValueError(f"{path} needs Node.js, but there is no `node` on PATH. Install it, as for the CDK.")
        self._marker = secrets.token_hex(16)
        self._popen = subprocess.Popen(
            [node, _RUNNER_PATH, path, name, self._marker, version],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
            process_group=0,  # `node` may be a launcher, and the handler may start processes of its own.
        )
        self._lines: queue.SimpleQueue[str | None] = queue.SimpleQueue()
        threading.Thread(target=_read_lines, args=(self._popen.stdout, self._lines), daemon=True).start()
        threading.Thread(target=_kill_group_after_exit, args=(self._popen,), daemon=True).start()
        self.terminate = weakref.finalize(self, _terminate_process, self._popen)

    def send_request(self, request: dict[str, Any]) -> None:
        with suppress(BrokenPipeError):  # `read_result` reports the exit.
            print(json.dumps(request), file=self._popen.stdin, flush=True)

    def read_result(self, timeout: float) -> Any:
        """Return the result of the cold start or the invocation, or raise ReportedError, SystemExit or TimeoutError."""
        try:
            response = self._read_response(timeout)
        except BaseException:
            self.terminate()
            raise
        if response["isExiting"]:
            self.terminate()
        if "error" in response:
            raise ReportedError(response["error"])
        return response["result"]

    def _read_response(self, timeout: float) -> dict[str, Any]:
        """Print the handler's output up to the next response, and return that response."""
        deadline = time.monotonic() + timeout
        with suppress(queue.Empty):
            while (remaining_seconds := deadline - time.monotonic()) > 0:
                line = self._lines.get(timeout=remaining_seconds)
                if line is None:
                    raise SystemExit(f"the process exited with code {self._popen.wait()}")
                log_text, is_response, response = line.partition(self._marker)
                print(log_text, end="")
                if is_response:
                    return dict(json.loads(response))
        raise TimeoutError(f"the process did not respond within {timeout} seconds")


def _read_lines(output: IO[str], lines: queue.SimpleQueue[str | None]) -> None:
    with output:
        for line in output:
            lines.put(line)
    lines.put(None)


def _kill_group(popen: subprocess.Popen[str]) -> None:
    with suppress(ProcessLookupError):
        os.killpg(popen.pid, signal.SIGKILL)


def _kill_group_after_exit(popen: subprocess.Popen[str]) -> None:
    """A surviving child would keep the output pipe open, and the exit would be reported as a timeout."""
    popen.wait()
    _kill_group(popen)


def _terminate_process(popen: subprocess.Popen[str]) -> None:
    _kill_group(popen)
    popen.wait()
    with suppress(BrokenPipeError):
        cast("IO[str]", popen.stdin).close()
