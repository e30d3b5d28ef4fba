"""Detects an entry point that calls a decorated handler and does not return its result."""

from typing import Any

from resilient_stream_runtime.dispatch.response_keys import normalize_response
from resilient_stream_runtime.dispatch.response_parser import BatchFailure, RecordResults, parse_response
from resilient_stream_runtime.handler.invocation import result_observer
from resilient_stream_runtime.model.record import StreamRecord
from resilient_stream_runtime.ports import InvokeResponse

from .function import Handler, HandlerMistake

_FIX = "Return what the decorated handler returns."


def call_and_check_response(handler: Handler, event: Any, context: Any) -> Any:
    """Return the response of `handler`. Raise `HandlerMistake` if it would acknowledge an unapplied record."""
    # Copies, because `handler` may mutate `event`.
    records = [StreamRecord(raw | {"dynamodb": dict(raw["dynamodb"])}) for raw in event["Records"]]
    results: dict[int, dict[str, bool]] = {}
    result_observer.set(lambda decorated, is_applied: results.setdefault(id(decorated), {}).update(is_applied))
    response = handler(event, context)
    if not results:
        return response

    if not normalize_response(response).keys() & {"batchItemFailures", "resilientStream"}:
        description = "None" if response is None else f"a {type(response).__name__} with no batchItemFailures"
        raise HandlerMistake(
            f"The entry point called a decorated handler and returned {description}. Lambda treats that as success, "
            f"so records that failed would be lost. {_FIX}"
        )
    unapplied = {number for result in results.values() for number, is_applied in result.items() if not is_applied}
    if lost := unapplied & {record.sequence_number for record in _find_acknowledged(response, records)}:
        raise HandlerMistake(
            f"A decorated handler did not apply the record with the sequence number {min(lost)}, but the entry point's "
            f"response acknowledges it, so it would be lost. {_FIX} With several, merge their failures."
        )
    return response


def _find_acknowledged(response: Any, records: list[StreamRecord]) -> list[StreamRecord]:
    match parse_response(InvokeResponse(response), records):
        case RecordResults(failed, untried):
            return [record for index, record in enumerate(records) if index not in failed and index not in untried]
        case BatchFailure(start_index):
            return records[:start_index]
    return []
