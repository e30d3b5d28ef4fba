"""Invokes a decorated handler, and parses its response."""

from types import SimpleNamespace

from resilient_stream_tools.testing import stream_event

from ..events import build_context

SUCCESS_RESPONSE = {"batchItemFailures": []}


def invoke_handler(handler, *records, get_remaining_millis=lambda: 60_000, **event_fields):
    """Return the failures by item id, and the indexes of the untried `records`."""
    response = handler(stream_event(*records) | event_fields, build_context(get_remaining_millis))
    results = response.get("resilientStream", {})
    item_ids = {record["eventID"]: record["dynamodb"]["Keys"]["id"]["S"] for record in records}
    failed = {item_ids[failure["eventID"]]: SimpleNamespace(**failure) for failure in results.get("failed", ())}
    untried_ids = set(results.get("untried", ()))
    return failed, [index for index, record in enumerate(records) if record["eventID"] in untried_ids]
