"""Start a resync and poll it until it ends."""

from __future__ import annotations

import json
import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import Any

from resilient_stream_runtime.model.item_ids import format_item_id, parse_keys
from resilient_stream_runtime.model.protocol import Delivery
from resilient_stream_runtime.resync import iter_execution_inputs
from resilient_stream_runtime.store import sum_segments

from ..key_selection import to_image
from .consumer import Consumer
from .errors import BadRequest, OperationError
from .spool import Spool

Totals = dict[str, Any]

_FIRST_POLL_SECONDS, _MAX_POLL_SECONDS = 0.2, 5
_DESCRIBE_RETRY_DELAYS = (0.2, 0.5, 1, 2, 4)


def resync(
    consumer: Consumer,
    keys: Iterable[str | Mapping[str, Any]] | None = None,
    *,
    resume: str | None = None,
    on_progress: Callable[[Totals], object] = lambda _totals: None,
) -> list[Totals]:
    """Resync the whole table, or the items in `keys` (ids or key attributes), or continue the run named `resume`.

    Blocks until the end, and returns the cumulative totals after each execution: a long `keys` needs several. An
    execution that has started continues if the caller exits.
    """
    validate_resync_support(consumer)
    client, state_machine_arn = consumer.account.stepfunctions, consumer.physical_ids[str(consumer.settings.resync)]
    if resume is not None and (keys is not None or not resume.strip()):
        raise BadRequest(f"resume ({resume!r}) must be the name of a run, and excludes keys: the run has its own.")
    if resume and not any(consumer.store.segments.load_all(resume)):
        raise BadRequest(f"There is no unfinished run named {resume!r}. `status` lists the unfinished runs.")
    all_totals: list[Totals] = []
    previous: Counter[str] = Counter()
    for request in (
        [{"run": resume}] if resume else iter_execution_inputs(None if keys is None else _parse_keys(consumer, keys))
    ):
        arn = client.start_execution(stateMachineArn=state_machine_arn, input=json.dumps(request))["executionArn"]
        run = resume or arn.rpartition(":")[2]
        delay = _FIRST_POLL_SECONDS
        while (execution := _describe_execution(consumer, arn))["status"] == "RUNNING":
            on_progress(_add_totals(run, previous, sum_segments(list(consumer.store.segments.load_all(run)))))
            time.sleep(delay)
            delay = min(1.5 * delay, _MAX_POLL_SECONDS)
        if execution["status"] != "SUCCEEDED":
            raise _build_execution_error(execution, run)
        totals = {name: value for name, value in json.loads(execution["output"]).items() if name != "run"}
        all_totals.append(_add_totals(run, previous, totals))
        on_progress(all_totals[-1])
        previous.update(totals)
    return all_totals


def validate_resync_support(consumer: Consumer, *, requires_state_machine: bool = True) -> None:
    """Raise `BadRequest` if `consumer` cannot resync."""
    if consumer.settings.delivery != Delivery.LATEST_STATE:
        raise BadRequest(
            f"{consumer.name} has delivery={consumer.settings.delivery}, and resync requires LATEST_STATE: "
            "the table has each item's current state, not its changes. To send dead letters again, use `replay`."
        )
    if requires_state_machine and consumer.settings.resync is None:
        raise BadRequest(f"{consumer.name} has no resync. Call add_resync() on the construct, and deploy.")


def _parse_keys(consumer: Consumer, keys: Iterable[str | Mapping[str, Any]]) -> Spool[str]:
    """Validate all of `keys` before any is sent."""
    if isinstance(keys, str):
        raise BadRequest(f"keys ({keys!r:.60}) is a string. Pass a list of ids.")
    key_types = consumer.table.get_key_types()
    try:
        return Spool(
            format_item_id(parse_keys(key if isinstance(key, str) else to_image(key), key_types)) for key in keys
        )
    except (ValueError, TypeError) as error:
        raise BadRequest(str(error)) from None
    except RecursionError:
        raise BadRequest("An element of keys is nested too deeply to be a key.") from None


def _describe_execution(consumer: Consumer, arn: str) -> Mapping[str, Any]:
    """DescribeExecution is eventually consistent, so it may not find an execution that has just started."""
    client = consumer.account.stepfunctions
    for delay in _DESCRIBE_RETRY_DELAYS:
        with suppress(client.exceptions.ExecutionDoesNotExist):
            return client.describe_execution(executionArn=arn)
        time.sleep(delay)
    return client.describe_execution(executionArn=arn)


def _add_totals(run: str, previous: Counter[str], totals: Mapping[str, int]) -> Totals:
    return {"run": run, **{name: previous[name] + value for name, value in totals.items()}}


def _build_execution_error(execution: Mapping[str, Any], run: str) -> OperationError:
    cause = execution.get("cause", "")
    if execution.get("error") == "InvalidResync":
        return BadRequest(json.loads(cause)["errorMessage"] if cause.startswith("{") else cause)
    status = f"{execution['status']} {execution.get('error', '')}"
    return OperationError(f"The resync ended with the status {status}. To continue it, run: resync --resume {run}")
