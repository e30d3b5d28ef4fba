"""Stream records as Lambda delivers them, built from plain dicts."""

import hashlib
import itertools
import json
from collections.abc import Mapping
from typing import Any

from resilient_stream_runtime.model.values import JsonObject, encode_image

from .clock import START_TIME

Item = Mapping[str, Any]

REGION = "us-east-1"
ACCOUNT = "123456789012"

_IMAGES_BY_VIEW_TYPE = {
    "NEW_AND_OLD_IMAGES": ("NewImage", "OldImage"),
    "NEW_IMAGE": ("NewImage",),
    "OLD_IMAGE": ("OldImage",),
    "KEYS_ONLY": (),
}
_sequence_numbers = itertools.count(10**20, 100)


def build_stream_arn(table_name: str) -> str:
    return f"arn:aws:dynamodb:{REGION}:{ACCOUNT}:table/{table_name}/stream/2027-01-01T00:00:00.000"


def stream_record(keys: Item, *, new: Item | None = None, old: Item | None = None, ttl: bool = False) -> JsonObject:
    """Build an INSERT (only `new`), a MODIFY (`new` and `old`) or a REMOVE (no `new`). The images include `keys`."""
    new, old = (None if item is None else encode_image({**item, **keys}) for item in (new, old))
    return build_record(encode_image(keys), new, old, sequence_number=str(next(_sequence_numbers)), ttl=ttl)


def stream_event(*records: JsonObject) -> dict[str, Any]:
    return {"Records": list(records)}


def build_record(
    keys: Item,
    new: Item | None,
    old: Item | None,
    *,
    sequence_number: str,
    created_at: float = START_TIME,
    arn: str = build_stream_arn("Table"),
    view_type: str = "NEW_AND_OLD_IMAGES",
    ttl: bool = False,
) -> JsonObject:
    """`keys`, `new` and `old` are in DynamoDB JSON."""
    images = {"NewImage": new, "OldImage": old}
    content = {"Keys": keys} | {
        name: images[name] for name in _IMAGES_BY_VIEW_TYPE[view_type] if images[name] is not None
    }
    record: JsonObject = {
        "eventID": hashlib.blake2b(f"{arn}{sequence_number}".encode(), digest_size=16).hexdigest(),
        "eventName": "REMOVE" if new is None else "INSERT" if old is None else "MODIFY",
        "eventVersion": "1.1",
        "eventSource": "aws:dynamodb",
        "awsRegion": REGION,
        "dynamodb": {
            "ApproximateCreationDateTime": float(int(created_at)),
            **content,
            "SequenceNumber": sequence_number,
            "SizeBytes": len(json.dumps(content)),  # An approximation of DynamoDB's size.
            "StreamViewType": view_type,
        },
        "eventSourceARN": arn,
    }
    if ttl:
        record["userIdentity"] = {"type": "Service", "principalId": "dynamodb.amazonaws.com"}
    return record
