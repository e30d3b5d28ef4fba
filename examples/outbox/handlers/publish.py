import hashlib
import os
from functools import cache
from typing import Any

import boto3

from resilient_stream_runtime import Change, PoisonRecord, record_handler, to_json


@cache
def get_sns_client() -> Any:
    return boto3.client("sns")


@record_handler
def handler(change: Change) -> None:
    event = change.new or {}
    if "type" not in event:
        raise PoisonRecord("the event has no type")
    get_sns_client().publish(
        TopicArn=os.environ["TOPIC_ARN"],
        Message=to_json(event),
        # A group id is at most 128 characters of ASCII, and a key can be any text.
        MessageGroupId=hashlib.sha256(event["order"].encode()).hexdigest(),
        # SNS deduplicates for five minutes. After that, subscribers can detect a duplicate by `order` and `number`.
        MessageDeduplicationId=change.event_id,
    )
