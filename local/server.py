"""A server process on a free loopback port. Its data survives restarts, and it terminates with its parent process."""

from __future__ import annotations

import socket
import subprocess
import tempfile
import time
import urllib.request
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self, TypeVar

from local.environment import LOOPBACK
from local.install import LocalError

T = TypeVar("T")

# The server leads a new process group, in which a subshell waits for EOF on a pipe from this process. When this process
# exits for any reason, the pipe closes and the subshell kills the group: the server, its children and the subshell.
_KILL_ON_STDIN_EOF_SCRIPT = 'exec 3<&0; { read _ <&3; kill -9 0; } & exec "$@" </dev/null 3<&-'
_NO_PROXY_OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def find_free_port() -> int:
    with socket.create_server((LOOPBACK, 0)) as listener:
        return int(listener.getsockname()[1])


def wait_until(condition: Callable[[], T | None], description: str, timeout: float = 120) -> T:
    """Poll `condition` and return its first truthy result. Raise `LocalError` after `timeout` seconds."""
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise LocalError(f"Timed out after {timeout:g} s waiting for {description}.")
        time.sleep(0.1)
    return result


class Server(ABC):
    """Use it as a context manager, or call `start` and `close`."""

    host = LOOPBACK

    def __init__(self) -> None:
        self.port = find_free_port()
        self._temp_directory = tempfile.TemporaryDirectory(prefix="resilient-stream-", ignore_cleanup_errors=True)
        self.directory = Path(self._temp_directory.name)
        self.log_path = self.directory / "server.log"
        self._process: subprocess.Popen[bytes] | None = None

    @property
    def is_running(self) -> bool:
        return self._process is not None and self._process.poll() is None

    def start(self) -> None:
        """Start the server, with the same port and data as before, and wait until it is ready."""
        if not self.is_running:
            self.kill()
            self._launch()
        wait_until(self._is_ready, f"{type(self).__name__} to start")

    def stop(self) -> None:
        """Shut the server down gracefully, with SIGTERM."""
        if self._process:
            self._process.terminate()
            self._process.wait(60)
        self.kill()

    def kill(self) -> None:
        """Kill the server with SIGKILL, to simulate a crash."""
        if self._process:
            self._process.communicate()
            self._process = None

    def close(self) -> None:
        """Kill the server and delete its data."""
        self.kill()
        self._temp_directory.cleanup()

    def read_log_tail(self) -> str:
        return self.log_path.read_text(errors="replace")[-4000:]

    def __enter__(self) -> Self:
        try:
            self.start()
        except BaseException:
            self.close()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @abstractmethod
    def _launch(self) -> None:
        """Start the server process by calling `_spawn`."""

    @abstractmethod
    def _check_health(self) -> None:
        """Raise OSError unless the server is ready."""

    def _spawn(self, command: Sequence[str | Path], env: Mapping[str, str], **options: Any) -> None:
        with self.log_path.open("ab") as log:
            self._process = subprocess.Popen(
                ["/bin/sh", "-c", _KILL_ON_STDIN_EOF_SCRIPT, "sh", *command],
                cwd=self.directory,
                env={"TMPDIR": str(self.directory), **env},
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                start_new_session=True,
                **options,
            )

    def _send_get_request(self, path: str) -> None:
        _NO_PROXY_OPENER.open(f"http://{self.host}:{self.port}{path}", timeout=5).close()

    def _is_ready(self) -> bool:
        if not self.is_running:
            raise LocalError(f"{type(self).__name__} exited. End of its log:\n{self.read_log_tail()}")
        try:
            self._check_health()
        except OSError:
            return False
        return True
