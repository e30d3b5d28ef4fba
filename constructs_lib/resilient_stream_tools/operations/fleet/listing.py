"""List every consumer of an account and Region, with one request per page of stacks or functions."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from resilient_stream_runtime.settings import REPLAY_VARIABLE

from ..account import Account
from ..consumer import Consumer
from ..discovery import _parse_consumer_name

CONCURRENCY = 10  # The size of a client's connection pool.
MAX_ATTEMPTS = 5

_REPLAY_HANDLER = "resilient_stream_runtime.replay.entry.handler"
_NO_OUTPUT_ERROR = "No stack output names it: it predates release 0.9.0, or its stack is being created or deleted."


class ListedConsumer(NamedTuple):
    name: str
    stack: str  # The stack that defines it, which may be nested. Empty if unknown.
    consumer: Consumer | None  # None if its settings cannot be read.
    error: str = ""  # Why it cannot be operated.


class _PreloadedConsumer(Consumer):
    def __init__(self, account: Account, function: Mapping[str, Any]) -> None:
        super().__init__(account, "", function["FunctionName"], physical_ids={})
        self._configuration = function
        self.name = self.settings.name


def list_consumers(account: Account) -> list[ListedConsumer]:
    """Return the consumers that a stack output names, and any replay function that none names."""
    stack_pages = account.cloudformation.get_paginator("describe_stacks").paginate()  # It includes nested stacks.
    function_pages = account.lambda_.get_paginator("list_functions").paginate(PaginationConfig={"PageSize": 50})
    with ThreadPoolExecutor(1) as pool:
        outputs = pool.submit(lambda: list(_iter_outputs(stack_pages.search("Stacks"))))
        functions = {function["FunctionName"]: function for function in function_pages.search("Functions")}
    consumers = []
    for name, stack, function_name in outputs.result():
        if function := functions.pop(function_name, None):
            listed = _load_consumer(account, name, stack["StackName"], function)
        else:
            listed = ListedConsumer(name, stack["StackName"], None, f"Its function {function_name} does not exist.")
        is_deleted = stack["StackStatus"].startswith("DELETE")
        consumers.append(listed._replace(error=f"Its stack is {stack['StackStatus']}.") if is_deleted else listed)
    consumers += (
        _load_consumer(account, function_name, "", function)._replace(error=_NO_OUTPUT_ERROR)
        for function_name, function in functions.items()
        if REPLAY_VARIABLE in _get_variables(function) or function.get("Handler") == _REPLAY_HANDLER
    )
    return sorted(consumers, key=lambda listed: listed.name)


def _iter_outputs(stacks: Iterator[Mapping[str, Any]]) -> Iterator[tuple[str, Mapping[str, Any], str]]:
    """Yield each consumer's name, stack and replay function."""
    for stack in stacks:
        for output in stack.get("Outputs", []) if stack["StackStatus"] != "DELETE_COMPLETE" else ():
            if name := _parse_consumer_name(output.get("Description", "")):
                yield stack["StackName"] + name if name.startswith("/") else name, stack, output["OutputValue"]


def _get_variables(function: Mapping[str, Any]) -> Mapping[str, str]:
    return dict(function.get("Environment", {}).get("Variables", {}))


def _load_consumer(account: Account, name: str, stack: str, function: Mapping[str, Any]) -> ListedConsumer:
    try:
        consumer = _PreloadedConsumer(account, function)
    except (LookupError, TypeError, ValueError):
        reason = function.get("Environment", {}).get("Error", {}).get("Message")
        reason = reason or f"{REPLAY_VARIABLE} is missing, or from another release. Redeploy the stack."
        return ListedConsumer(name, stack, None, f"Cannot read its settings: {reason}")
    return ListedConsumer(consumer.name, stack, consumer)
