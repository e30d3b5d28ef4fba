"""`make local`: run the reference app in real time, with a prompt for writing products and causing outages."""

from __future__ import annotations

import json
import re
import signal
from collections.abc import Iterator
from contextlib import suppress
from decimal import Decimal

from botocore.exceptions import ClientError
from opensearchpy import OpenSearchException

from local.install import LocalError
from local.metrics import PublishedMetrics
from local.reference import INDEX_NAME, STACK_NAME, ReferenceApp
from local.terminal import (
    Servers,
    console,
    format_shell_exports,
    print_comparison,
    report_step,
    run_servers,
    start_background_polling,
)
from resilient_stream_runtime import RetryLater

_COMMANDS = """\
  put ID PRICE NAME     write a product; a non-numeric PRICE makes it a poison record
  delete ID             delete a product
  search WORDS          search the index
  stop search|cache     cause an outage
  start search|cache    end the outage
  compare               compare the table, the index and the cache
  quit                  stop everything and delete the data, as Ctrl-C does"""


def main() -> None:
    with run_servers() as servers:
        app = servers.deploy_app(shards=2, metrics=PublishedMetrics(servers.emulator))
        start_background_polling(app.consumer)
        _print_instructions(servers, app)
        for line in _read_commands():
            try:
                if not _execute_command(line.split(), servers, app):
                    return
            except (ClientError, LocalError, OpenSearchException, RetryLater, ValueError) as error:
                console.print(f"Command failed: {error}", style="red")
        signal.pause()  # Standard input is closed, so run until a signal arrives.


def _print_instructions(servers: Servers, app: ReferenceApp) -> None:
    item = '{"id":{"S":"p1"},"name":{"S":"Red kettle"},"price":{"N":"25"}}'
    console.print(
        f"""
The stream is being polled, and replay runs every minute. In another terminal:

{format_shell_exports(servers.emulator, STACK_NAME)}

resilient-stream status
resilient-stream list
curl '{servers.search.url}/{INDEX_NAME}/_search?q=kettle&pretty'
aws dynamodb put-item --table-name {app.table_name} --item '{item}'

The functions' logs are in {servers.emulator.log_path}

Commands at this prompt:
{_COMMANDS}

Try `put p1 25 Red kettle`, `search kettle`, `put p2 free Teapot`, and then `resilient-stream status`.""",
        soft_wrap=True,
    )


def _read_commands() -> Iterator[str]:
    with suppress(EOFError):
        while True:
            yield input("> ")


def _execute_command(words: list[str], servers: Servers, app: ReferenceApp) -> bool:
    """Execute the command in `words`. Return False if the program should exit."""
    match words:
        case ["put", product_id, price, *name] if name:
            app.put_products([{"id": product_id, "name": " ".join(name), "price": _parse_price(price)}])
        case ["delete", product_id]:
            app.delete_products([product_id])
        case ["search", *text]:
            matches = app.index.search_products(" ".join(text), None, 10)
            console.print("\n".join(map(json.dumps, matches)) or "Nothing matches.")
        case ["stop" | "start" as action, "search" | "cache" as name]:
            server = servers.search if name == "search" else servers.cache
            with report_step(f"{'Stopping' if action == 'stop' else 'Starting'} the {name} server"):
                server.stop() if action == "stop" else server.start()
        case ["compare"]:
            print_comparison(app.compare_sinks())
        case ["quit" | "exit"]:
            return False
        case [_, *_]:
            console.print(_COMMANDS)
    return True


def _parse_price(text: str) -> Decimal | str:
    return Decimal(text) if re.fullmatch(r"-?\d+(\.\d+)?", text, re.ASCII) else text


if __name__ == "__main__":
    main()
