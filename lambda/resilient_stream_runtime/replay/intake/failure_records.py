"""Parses what Lambda or a pipe sends to an on-failure destination, and the messages that carry or announce it."""

import json
from datetime import datetime
from typing import Any, NamedTuple
from urllib.parse import unquote_plus

from ...model.errors import Cause, CauseKind
from ...model.json_depth import MAX_JSON_DEPTH, is_nested_too_deeply
from ...model.record import StreamRecord
from ...model.values import JsonObject
from ...ports import ShardRange

# The errors that parsing a malformed document can raise.
_PARSE_ERRORS = (ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError)


class UnreadableFailureError(Exception):
    """A message or an object is not a failure record that can be stored. The exception's message gives the reason."""


class AbandonedBatch(NamedTuple):
    shard_range: ShardRange
    condition: str
    function_arn: str  # Empty if a pipe abandoned the batch.
    record_count: int
    first_arrived_at: float | None
    last_arrived_at: float | None
    records: list[StreamRecord]  # Empty unless the destination is a bucket.
    document: JsonObject


def build_abandoned_cause(condition: str) -> Cause:
    return Cause(CauseKind.ABANDONED, condition, "Lambda abandoned it; the log of the mapped function says why")


def parse_message(body: str) -> tuple[list[tuple[str, str]], Any]:
    """Return the bucket and key of each object that `body` announces, or else `body` as a parsed failure record."""
    try:
        document = json.loads(body)
        if document.get("Type") == "Notification":
            document = json.loads(document["Message"])
        if document.get("Event") == "s3:TestEvent":
            return [], None
        if "DDBStreamBatchInfo" in document:
            return [], document
        events = [event["s3"] for event in document["Records"]]
        objects = [(event["bucket"]["name"], unquote_plus(event["object"]["key"])) for event in events]
    except _PARSE_ERRORS:
        objects = []
    if not objects:
        raise UnreadableFailureError("it is neither a failure record nor an S3 notification")
    return objects, None


def parse_failure(document: Any) -> AbandonedBatch:
    """`document` is parsed JSON, or the bytes of an object."""
    try:
        document = json.loads(document) if isinstance(document, bytes) else document
        _validate_depth(document)
        info = document["DDBStreamBatchInfo"]
        context = document.get("requestContext") or document["context"]  # The latter is from EventBridge Pipes.
        first, last = info["startSequenceNumber"], info["endSequenceNumber"]
        if int(first) > int(last):
            raise UnreadableFailureError("its range of sequence numbers is backwards")
        return AbandonedBatch(
            ShardRange(str(info["streamArn"]), str(info["shardId"]), str(first), str(last)),
            condition=str(context["condition"])[:100],
            function_arn=str(context.get("functionArn", "")),
            record_count=int(info.get("batchSize", 0)),
            first_arrived_at=_parse_timestamp(info.get("approximateArrivalOfFirstRecord")),
            last_arrived_at=_parse_timestamp(info.get("approximateArrivalOfLastRecord")),
            records=_parse_payload(document.get("payload")),
            document={name: value for name, value in document.items() if name != "payload"},
        )
    except _PARSE_ERRORS:
        raise UnreadableFailureError("it is not a failure record of a DynamoDB stream") from None


def _validate_depth(value: Any) -> None:
    if is_nested_too_deeply(value):
        raise UnreadableFailureError(f"its JSON is nested more than {MAX_JSON_DEPTH} levels deep")


def _parse_timestamp(text: str | None) -> float | None:
    return datetime.fromisoformat(text).timestamp() if text else None


def _parse_payload(payload: Any) -> list[StreamRecord]:
    if not payload:
        return []
    records = (json.loads(payload) if isinstance(payload, str) else payload)["Records"]
    _validate_depth(records)
    return list(map(_parse_record, records))


def _parse_record(raw: JsonObject) -> StreamRecord:
    """Read every field that a dead letter needs, so that a malformed record raises here."""
    record = StreamRecord(raw)
    if not (record.event_name and record.item_id) or min(int(record.sequence_number), record.created_at) < 0:
        raise ValueError
    return record
