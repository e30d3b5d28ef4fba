"""One invocation of a decorated handler: from the event to the response."""

import json
import math
import sys
import time
from collections.abc import Callable
from contextvars import ContextVar
from itertools import pairwise
from typing import Any

from ..model.errors import Cause
from ..model.log_fields import build_failure_fields
from ..model.protocol import DELIVERY_KEY, REPLAY_KEY, RESULTS_KEY, Delivery, build_checkpoint_response
from .change import Change
from .executor import Handler, HandlerExecutor
from .ordering import ChangeOrdering

# Lambda rejects a response over 6 MB, which 10,000 tracebacks would exceed.
_MAX_DETAILED_FAILURES = 100
_BRIEF_MESSAGE_LENGTH = 60

_INVALID_EVENT_MESSAGE = (
    'This is not a DynamoDB stream event: expected {"Records": [{"dynamodb": {"Keys": {"id": {"S": ...}}, ...}}]}. '
    "Invoke this handler from a table's stream, or build an event with resilient_stream_tools.testing."
)

ResultObserver = Callable[[Handler, dict[str, bool]], None]

result_observer: ContextVar[ResultObserver | None] = ContextVar("result_observer", default=None)
"""Receives whether each sequence number was applied. The test kit detects with it an entry point that drops results."""


class _RedactedString(str):
    """Text that may quote an item. JSON carries it to the relay, but neither X-Ray's SDK nor `repr` shows it."""

    def __repr__(self) -> str:
        return "'...'"


def handle_event(handler: Handler, event: Any, context: Any) -> dict[str, Any]:
    changes = _parse_changes(event)
    executor = HandlerExecutor(handler, ChangeOrdering(event), _get_timer(context))
    if event.get(DELIVERY_KEY) == Delivery.LATEST_STATE:
        _execute_without_redundant_follow_ups(executor, changes)
    else:
        executor.execute(changes)
    if observe := result_observer.get():
        observe(handler, {change.sequence_number: change in executor.applied for change in changes})
    if len(executor.applied) == len(changes):
        return build_checkpoint_response(None)

    pending = [change for change in changes if change not in executor.applied]
    failed = [(change, executor.failed[change]) for change in pending if change in executor.failed]
    _log_failures(failed)
    results = {
        "failed": [
            _serialize_failure(*failure, is_detailed=index < _MAX_DETAILED_FAILURES)
            for index, failure in enumerate(failed)
        ],
        "untried": [change._record.event_id for change in pending if change not in executor.failed],
    }
    return build_checkpoint_response(pending[0].sequence_number) | {RESULTS_KEY: results}


def _execute_without_redundant_follow_ups(executor: HandlerExecutor, changes: list[Change]) -> None:
    """A MODIFY that repeats the INSERT before it is needed only if the handler has read the kind of that INSERT."""
    inserts = {follow_up: insert for insert, follow_up in pairwise(changes) if _is_follow_up(insert, follow_up)}
    executor.execute([change for change in changes if change not in inserts])
    ready = [follow_up for follow_up, insert in inserts.items() if insert in executor.applied]
    executor.applied.update(follow_up for follow_up in ready if not inserts[follow_up]._was_kind_read)
    if needed := [follow_up for follow_up in ready if follow_up not in executor.applied]:
        executor.execute(needed)


def _is_follow_up(insert: Change, change: Change) -> bool:
    first, second = insert._record, change._record
    return (
        first.item_id == second.item_id
        and (first.event_name, second.event_name) == ("INSERT", "MODIFY")
        and first.new_image == second.new_image
    )


def _parse_changes(event: Any) -> list[Change]:
    records = event.get("Records") if isinstance(event, dict) else None
    if not isinstance(records, list):
        raise TypeError(_INVALID_EVENT_MESSAGE)
    hide_old, is_replay = event.get(DELIVERY_KEY) == Delivery.LATEST_STATE, REPLAY_KEY in event
    try:
        return [Change(record, hide_old, is_replay) for record in records]
    except (KeyError, TypeError, AttributeError) as error:
        raise TypeError(_INVALID_EVENT_MESSAGE) from error


def _get_timer(context: Any) -> Callable[[], float]:
    """A unit test may pass no context, or a mock."""
    timer: Callable[[], Any] = getattr(context, "get_remaining_time_in_millis", lambda: None)
    return timer if isinstance(timer(), int | float) else lambda: math.inf


def _serialize_failure(change: Change, cause: Cause, is_detailed: bool) -> dict[str, Any]:
    if not is_detailed:
        cause = cause._replace(message=cause.message[:_BRIEF_MESSAGE_LENGTH], at="", traceback="")
    cause = cause._replace(message=_RedactedString(cause.message), traceback=_RedactedString(cause.traceback))
    fields = {"eventID": change._record.event_id, **cause._asdict()}
    if retry_after_seconds := fields.pop("retry_after_seconds"):
        fields["retryAfterSeconds"] = retry_after_seconds
    return fields


def _log_failures(failed: list[tuple[Change, Cause]]) -> None:
    for change, cause in failed:
        fields = build_failure_fields(change.id, change.sequence_number, "reported", cause, time.time())
        sys.stdout.write(json.dumps(fields) + "\n")
    sys.stdout.flush()
