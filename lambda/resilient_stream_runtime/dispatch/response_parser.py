"""Parses the response to an invocation into what it proves about the records of the event."""

import re
from collections.abc import Mapping, Sequence, Set
from typing import Any, NamedTuple

from ..model.errors import (
    MAX_MESSAGE_LENGTH,
    MAX_NAME_LENGTH,
    MAX_TRACEBACK_LENGTH,
    Cause,
    CauseKind,
    parse_retry_after,
)
from ..model.protocol import RESULTS_KEY, count_acknowledged
from ..model.record import StreamRecord
from ..ports import InvokeResponse
from .response_keys import normalize_response


class RecordResults(NamedTuple):
    """Results by index in the event. A record in neither member was applied."""

    failed: Mapping[int, Cause]
    untried: Set[int]


class BatchFailure(NamedTuple):
    """The records before `start_index` were applied. One or more of the next `suspect_count` records failed."""

    start_index: int
    suspect_count: int
    cause: Cause
    reported_indexes: Set[int] = frozenset()
    """The records that the handler listed as failed."""


class Rejection(NamedTuple):
    """The handler did not run. This proves nothing about any record."""

    cause: Cause
    detail: str = ""
    """For the log. Unlike the message of an initialization error, it is Lambda's own text."""
    is_throttle: bool = False
    is_account_limit: bool = False


class ResponseLost(NamedTuple):
    """The handler may still be running."""

    error_type: str
    detail: str


InvocationResult = RecordResults | BatchFailure | Rejection | ResponseLost

ALL_APPLIED = RecordResults({}, frozenset())

_HANDLER_CAUSE_KINDS = (CauseKind.POISON, CauseKind.TRANSIENT, CauseKind.ERROR)
# The error types with which Lambda itself reports that it could not start the function. Any other `Runtime.` type, such
# as ExitError or OutOfMemory, can be caused by a record.
_INIT_ERROR = re.compile(
    r"Runtime\.(ImportModuleError|UserCodeSyntaxError|HandlerNotFound|MalformedHandlerName|MalformedStreamingHandler"
    r"|CallbackHandlerDeprecated|BadFunctionCode|Invalid(Entrypoint|WorkingDir|TaskConfig))$"
    r"|Extension\.\w+$|Sandbox\.Failure$"
)

_INVALID_RESPONSE = Cause(
    CauseKind.ERROR, "InvalidResponse", "the response names a record that the event does not have"
)
_REPORTED_FAILURE = Cause(CauseKind.ERROR, "ReportedFailure", "the handler listed it in batchItemFailures")


def parse_response(response: InvokeResponse, records: Sequence[StreamRecord]) -> InvocationResult:
    if response.is_function_error:
        return _parse_function_error(response.payload if isinstance(response.payload, dict) else {}, len(records))
    payload = normalize_response(response.payload)
    if RESULTS_KEY not in payload and payload.get("batchItemFailures") in (None, []):
        return ALL_APPLIED
    if RESULTS_KEY in payload and (results := _parse_record_results(payload, records)):
        return results

    # As in Lambda, the response acknowledges only the records before the first one that it lists.
    sequence_numbers = [record.sequence_number for record in records]
    applied_count = count_acknowledged(payload, sequence_numbers)
    if applied_count is None or applied_count == len(records):
        return BatchFailure(0, len(records), _INVALID_RESPONSE)
    identifiers = {failure["itemIdentifier"] for failure in payload["batchItemFailures"]}
    reported = {index for index, number in enumerate(sequence_numbers) if number in identifiers}
    return BatchFailure(applied_count, 1, _REPORTED_FAILURE, reported)


def _parse_record_results(payload: dict[str, Any], records: Sequence[StreamRecord]) -> InvocationResult | None:
    """Return None unless the results are well formed, refer to `records`, and cover all of `batchItemFailures`."""
    event_ids = [record.event_id for record in records]
    try:
        causes = {failure["eventID"]: _parse_cause(failure) for failure in payload[RESULTS_KEY].get("failed") or ()}
        listed_ids = {*causes, *(payload[RESULTS_KEY].get("untried") or ())}
        reported = {failure["itemIdentifier"] for failure in payload.get("batchItemFailures") or ()}
    except (AttributeError, KeyError, TypeError):
        return None
    covered = {record.sequence_number for record in records if record.event_id in listed_ids}
    if not listed_ids <= set(event_ids) or not reported <= covered:
        return None
    return RecordResults(
        {index: causes[event_id] for index, event_id in enumerate(event_ids) if event_id in causes},
        {index for index, event_id in enumerate(event_ids) if event_id in listed_ids and event_id not in causes},
    )


def _parse_cause(failure: Mapping[str, Any]) -> Cause:
    kind = failure.get("kind")
    return Cause(
        kind if kind in _HANDLER_CAUSE_KINDS else CauseKind.ERROR,
        _to_string(failure.get("type") or "Error")[:MAX_NAME_LENGTH],
        _to_string(failure.get("message"))[:MAX_MESSAGE_LENGTH],
        _to_string(failure.get("at"))[-MAX_NAME_LENGTH:],
        _to_string(failure.get("traceback"))[-MAX_TRACEBACK_LENGTH:],
        parse_retry_after(failure.get("retryAfterSeconds")),
    )


def _parse_function_error(error: Mapping[str, Any], record_count: int) -> InvocationResult:
    name = _to_string(error.get("errorType"))[:MAX_NAME_LENGTH]
    message = _to_string(error.get("errorMessage"))[:MAX_MESSAGE_LENGTH]
    trace = error.get("stackTrace") or error.get("trace") or []  # Node.js says "trace".
    lines = [_to_string(line).rstrip() for line in (trace if isinstance(trace, list) else [trace])]
    cause = Cause(CauseKind.ERROR, name or "FunctionError", message, "", "\n".join(lines)[-MAX_TRACEBACK_LENGTH:])

    # Python reports an exception during import as itself, but with an empty request id.
    if _INIT_ERROR.match(name) or error.get("requestId") == "":
        return Rejection(cause._replace(kind=CauseKind.TRANSIENT))
    if name == "Sandbox.Timedout" or (not name and "Task timed out" in message):
        return BatchFailure(
            0, record_count, Cause(CauseKind.TIMEOUT, "HandlerTimeout", "the function ran until its timeout")
        )
    return BatchFailure(0, record_count, cause._replace(kind=_classify_thrown_error(name)))


def _classify_thrown_error(name: str) -> CauseKind:
    if name.endswith("PoisonRecord"):
        return CauseKind.POISON
    if name.endswith("RetryLater"):
        return CauseKind.TRANSIENT
    return CauseKind.ERROR


def _to_string(value: object) -> str:
    return "" if value is None else str(value)
