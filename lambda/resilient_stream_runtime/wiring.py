"""Builds what the relay and replay run on. Lambda, the test kit and the fault simulation differ only in adapters."""

import os
from collections.abc import Callable
from typing import NamedTuple

from .clock import Clock
from .model.item_filter import ItemFilter
from .ports import Function, SourceTable
from .settings import RelaySettings, ReplaySettings
from .store import DeadLetterStore
from .store.backend import StorageBackend
from .telemetry import Telemetry, print_line


class Dependencies(NamedTuple):
    """Only `RelayProcessor` and `RequestRouter` take this. They pass each component what it uses."""

    clock: Clock
    telemetry: Telemetry
    store: DeadLetterStore
    table: SourceTable
    function: Function
    item_filter: ItemFilter | None


def build_dependencies(
    consumer_name: str,
    *,
    clock: Clock,
    backend: StorageBackend,
    table: SourceTable,
    function: Function,
    item_filter: ItemFilter | None = None,
    write_line: Callable[[str], object] = print_line,
) -> Dependencies:
    telemetry = Telemetry(consumer_name, clock, write_line)
    return Dependencies(clock, telemetry, DeadLetterStore(backend, clock), table, function, item_filter)


def build_aws_dependencies(settings: RelaySettings | ReplaySettings) -> Dependencies:
    # Imported here, so that the test kit does not load boto3.
    from .aws.clients import get_client
    from .aws.dynamodb import DynamoDbBackend, DynamoDbTable
    from .aws.function import LambdaFunction

    clock, dynamodb = Clock(), get_client("dynamodb")
    return build_dependencies(
        settings.name,
        clock=clock,
        backend=DynamoDbBackend(dynamodb, settings.store, clock),
        table=DynamoDbTable(dynamodb, settings.table, clock),
        function=LambdaFunction(settings.function_arn),
        item_filter=ItemFilter.from_environment(os.environ),
    )
