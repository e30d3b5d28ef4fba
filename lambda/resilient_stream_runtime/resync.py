"""Starts executions of a consumer's resync state machine."""

import json
from collections.abc import Iterable, Iterator
from typing import Any

from .model.values import Image

MAX_IDS = 1000
_MAX_INPUT_BYTES = 100_000  # Step Functions takes 256 KB, and a row of the store 400 KB.


def request_resync(state_machine_arn: str, ids: Iterable[str] | None = None) -> list[str]:
    """Resync the items with these `Change.id`s, or with no `ids` the whole table. Returns the executions' ARNs.

    An id that has no item in the table is delivered as a delete, which is how a sink removes orphans.
    """
    from .aws.clients import get_client

    start_execution = get_client("stepfunctions").start_execution
    inputs = map(json.dumps, iter_execution_inputs(ids))
    return [start_execution(stateMachineArn=state_machine_arn, input=text)["executionArn"] for text in inputs]


def iter_execution_inputs(ids: Iterable[str | Image] | None) -> Iterator[dict[str, Any]]:
    if ids is None:
        yield {}
        return
    if isinstance(ids, str):
        raise TypeError("ids is one string. Pass a list of item ids.")
    chunk: list[str | Image] = []
    size = 0
    for item_id in ids:
        chunk.append(item_id)
        size += len(json.dumps(item_id)) + 2
        if len(chunk) == MAX_IDS or size > _MAX_INPUT_BYTES:
            yield {"ids": chunk}
            chunk, size = [], 0
    if chunk:
        yield {"ids": chunk}
