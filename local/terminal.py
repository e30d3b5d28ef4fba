"""Terminal output and server lifecycle, shared by `make demo` and `make local`."""

from __future__ import annotations

import shlex
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

from rich.console import Console
from rich.table import Table

from local.consumer import DeployedConsumer
from local.emulator import Emulator
from local.environment import replace_environment
from local.install import VENV_BIN, LocalError
from local.mapping import DeployedMapping
from local.reference import Comparison, ReferenceApp
from local.sinks import CacheServer, SearchServer

console = Console(markup=False, highlight=False)

_POLL_INTERVAL_SECONDS = 0.25
_REPLAY_INTERVAL_SECONDS = 60


class Servers(NamedTuple):
    emulator: Emulator
    search: SearchServer
    cache: CacheServer

    def deploy_app(self, **options: Any) -> ReferenceApp:
        with report_step("Deploying the reference stack with the CDK CLI"):
            return ReferenceApp(*self, **options)


@contextmanager
def report_step(text: str) -> Iterator[None]:
    """Show `text` with a spinner while the block runs, then print it with the elapsed time."""
    started = time.monotonic()
    with console.status(text):
        yield
    console.print(f"  {text} ({time.monotonic() - started:.1f} s)", style="dim")


@contextmanager
def run_emulator() -> Iterator[tuple[Emulator, ExitStack]]:
    """Run the emulator for a main program, which exits with a message on `LocalError` and silently on Ctrl-C.

    Servers that are entered on the yielded `ExitStack` are stopped with the emulator.
    """
    for signal_number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(signal_number, signal.default_int_handler)
    try:
        with ExitStack() as exit_stack:
            with report_step("Starting the AWS emulator, with IAM enforced"):
                emulator = exit_stack.enter_context(Emulator())
            replace_environment(emulator.get_aws_variables())
            yield emulator, exit_stack
    except LocalError as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    finally:
        console.print("  Stopped the servers and deleted their data", style="dim")


@contextmanager
def run_servers() -> Iterator[Servers]:
    """Run the emulator, OpenSearch and the cache server for a main program."""
    with run_emulator() as (emulator, exit_stack):
        with report_step("Starting OpenSearch"):
            search = exit_stack.enter_context(SearchServer())
        with report_step("Starting the cache server"):
            cache = exit_stack.enter_context(CacheServer())
        yield Servers(emulator, search, cache)


def _run_periodically(task: Callable[[], object], interval_seconds: float, emulator: Emulator) -> None:
    """Call `task` every `interval_seconds` on a background thread, until `emulator` stops."""

    def run_loop() -> None:
        while True:
            started = time.monotonic()
            try:
                task()
            except Exception as error:
                if not emulator.is_running:
                    return
                console.print(f"{type(error).__name__}: {error}", style="red")
                time.sleep(5)
            time.sleep(max(0, started + interval_seconds - time.monotonic()))

    threading.Thread(target=run_loop, daemon=True).start()


def start_background_polling(mapping: DeployedMapping) -> None:
    """Poll the stream of `mapping` in the background and, for a consumer, run its scheduled replay."""
    # Polling for 0 simulated seconds keeps the model's clock in sync with the real one.
    _run_periodically(lambda: mapping.poll(0), _POLL_INTERVAL_SECONDS, mapping.emulator)
    if isinstance(mapping, DeployedConsumer):
        _run_periodically(mapping.replay, _REPLAY_INTERVAL_SECONDS, mapping.emulator)


def format_shell_exports(emulator: Emulator, stack: str) -> str:
    """Return the shell commands that configure another terminal for `emulator` and `stack`."""
    variables = emulator.get_aws_variables() | {"RESILIENT_STREAM_STACK": stack}
    exports = [f"export {name}={shlex.quote(value)}" for name, value in variables.items()]
    path = f'export PATH={shlex.quote(str(VENV_BIN))}:"$PATH"'
    return "\n".join(["unset AWS_PROFILE AWS_SESSION_TOKEN", *exports, path])


def print_comparison(comparison: Comparison) -> None:
    table = Table("Valid products in the table", "In the index", "In the cache", "Differences", box=None)
    table.add_row(*(f"{len(ids):,}" for ids in (*comparison, comparison.differences)))
    console.print(table)
    for product_id in comparison.differences[:10]:
        console.print(
            f" {product_id!r} differs: {[documents.get(product_id) for documents in comparison]}", style="red"
        )
