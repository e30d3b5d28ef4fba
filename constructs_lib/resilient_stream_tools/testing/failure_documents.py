"""The documents that Lambda sends to an on-failure destination."""

import uuid
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any, NamedTuple

from resilient_stream_runtime.settings import FAILURE_OBJECT_PREFIX

from .lanes import AbandonedBatch, serialize_event
from .mapping import MappingSettings
from .stream import ModelStream


class DestinationUnavailable(Exception):
    """Raise it from `on_failure` to fail the delivery to the destination. The records are then lost."""


class Failure(NamedTuple):
    destination: str
    """The ARN of the bucket, queue or topic."""
    document: dict[str, Any]
    """As JSON, the object's content, the message's body or the notification's Message."""
    key: str | None
    """The object's key, for a bucket."""


def build_failure(
    batches: Sequence[AbandonedBatch], settings: MappingSettings, stream: ModelStream, shard_id: str, index: int
) -> Failure:
    assert settings.destination is not None
    entries = [record.entry for batch in batches for record in batch.records]
    outcome, now = batches[-1].last_outcome, stream.clock.now()
    request_id = uuid.uuid5(uuid.NAMESPACE_OID, f"{settings.uuid}/{now}/{index}")
    document: dict[str, Any] = {
        "requestContext": {
            "requestId": str(request_id),
            "functionArn": settings.function_arn,
            "condition": "RetryAttemptsExhausted" if outcome else "RecordAgeExceeded",
            "approximateInvokeCount": max(1, batches[-1].invocation_count),  # 1 even if the function never ran.
        },
        "version": "1.0",
        "timestamp": _format_timestamp(now, "milliseconds"),
        "DDBStreamBatchInfo": {
            "shardId": shard_id,
            "startSequenceNumber": entries[0].sequence_number,
            "endSequenceNumber": entries[-1].sequence_number,
            "approximateArrivalOfFirstRecord": _format_timestamp(entries[0].arrived_at, "seconds"),
            "approximateArrivalOfLastRecord": _format_timestamp(entries[-1].arrived_at, "seconds"),
            "batchSize": len(entries),
            "streamArn": stream.arn,
        },
    }
    if outcome:
        error = None if outcome.kind == "returned" else "Unhandled"
        document["responseContext"] = {"statusCode": 200, "executedVersion": "$LATEST", "functionError": error}
    if ":s3:" not in settings.destination:
        return Failure(settings.destination, document, None)
    document["payload"] = serialize_event([record for batch in batches for record in batch.payload_records])
    date_path = f"{datetime.fromtimestamp(now, UTC):%Y/%m/%d/%Y-%m-%dT%H.%M.%S}"
    key = f"{FAILURE_OBJECT_PREFIX}{settings.uuid}/{shard_id}/{date_path}-{request_id}"
    return Failure(settings.destination, document, key)


def _format_timestamp(timestamp: float, precision: str) -> str:
    return datetime.fromtimestamp(timestamp, UTC).isoformat(timespec=precision).replace("+00:00", "Z")
