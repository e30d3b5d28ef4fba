"""`make local APP=path`: deploys any CDK app to the emulator, and polls its DynamoDB streams."""

from __future__ import annotations

import argparse
import signal
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from local.consumer import DeployedConsumer
from local.emulator import Emulator
from local.install import LocalError
from local.mapping import DeployedMapping
from local.metrics import PublishedMetrics
from local.sinks import SearchServer
from local.terminal import console, format_shell_exports, report_step, run_emulator, start_background_polling
from resilient_stream_runtime.settings import parse_table_name
from resilient_stream_tools.operations import OperationError, find_consumers


class DeployedApp:
    """A deployed CDK app, with a poller for each of its stream mappings.

    `command` overrides the app command in `directory`/cdk.json. `options` are passed to `DeployedMapping`.
    """

    def __init__(
        self,
        emulator: Emulator,
        directory: Path,
        *,
        command: str | Path | None = None,
        context: Mapping[str, str] | None = None,
        **options: Any,
    ) -> None:
        existing_uuids = _list_stream_mapping_uuids(emulator)
        self.outputs = emulator.deploy(command, context=context, cwd=directory)
        self.consumers: dict[str, DeployedConsumer] = {}
        for stack in self.outputs:
            with suppress(OperationError):  # The stack has no consumer.
                for discovered in find_consumers(stack, session=emulator.session, endpoint_url=emulator.url):
                    self.consumers[discovered.name] = DeployedConsumer(emulator, stack, discovered.name, **options)
        consumer_uuids = {consumer.settings.mapping_id for consumer in self.consumers.values()}
        plain_uuids = _list_stream_mapping_uuids(emulator) - existing_uuids - consumer_uuids
        plain_mappings = [DeployedMapping(emulator, uuid, **options) for uuid in plain_uuids]
        self.mappings: list[DeployedMapping] = [*self.consumers.values(), *plain_mappings]


def _list_stream_mapping_uuids(emulator: Emulator) -> set[str]:
    pages = emulator.get_client("lambda").get_paginator("list_event_source_mappings").paginate()
    mappings = pages.search("EventSourceMappings")
    return {mapping["UUID"] for mapping in mappings if ":dynamodb:" in mapping.get("EventSourceArn", "")}


def main() -> None:
    arguments = _parse_arguments()
    context = dict(arguments.context)
    with run_emulator() as (emulator, exit_stack):
        if arguments.search:
            with report_step("Starting OpenSearch"):
                context["search_url"] = exit_stack.enter_context(SearchServer()).url
        with report_step(f"Deploying {arguments.directory} with the CDK CLI"):
            app = DeployedApp(emulator, arguments.directory, context=context, metrics=PublishedMetrics(emulator))
        if not app.mappings:
            raise LocalError(f"The app in {arguments.directory} reads no DynamoDB stream, so there is nothing to poll.")
        for mapping in app.mappings:
            start_background_polling(mapping)
        _print_instructions(emulator, app, context)
        signal.pause()


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="make local APP=directory ARGS=...", description=__doc__)
    parser.add_argument("directory", type=Path, help="the directory that contains the app's cdk.json")
    parser.add_argument("-c", "--context", action="append", default=[], type=_parse_context_entry, metavar="NAME=VALUE")
    parser.add_argument("--search", action="store_true", help="start OpenSearch, as the context value search_url")
    arguments = parser.parse_args()
    if not (arguments.directory / "cdk.json").is_file():
        parser.error(f"{arguments.directory} has no cdk.json. Set APP to the directory in which you run `cdk deploy`.")
    return arguments


def _parse_context_entry(text: str) -> tuple[str, str]:
    name, separator, value = text.partition("=")
    if not separator:
        raise argparse.ArgumentTypeError(f"{text!r} is not NAME=VALUE")
    return name, value


def _print_instructions(emulator: Emulator, app: DeployedApp, context: Mapping[str, str]) -> None:
    stack = next((consumer.stack for consumer in app.consumers.values()), "")
    tables = sorted({parse_table_name(mapping.stream.arn) for mapping in app.mappings})
    lines = [
        "\nThe streams are being polled, and replay runs every minute. Ctrl-C stops everything. In another terminal:\n",
        format_shell_exports(emulator, stack),
        "",
        *(f"aws dynamodb put-item --table-name {table} --item ..." for table in tables),
        *(["resilient-stream status"] if app.consumers else []),
        "",
        *(f"{name} is {value}" for name, value in context.items() if name == "search_url"),
        f"The functions' logs are in {emulator.log_path}",
    ]
    console.print("\n".join(lines), soft_wrap=True)


if __name__ == "__main__":
    main()
