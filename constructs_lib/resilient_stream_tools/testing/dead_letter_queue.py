"""The SQS queue of failure notifications and replay triggers, and its event source mapping to the replay function."""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import count, islice
from typing import Any
from urllib.parse import quote_plus

from resilient_stream_runtime.clock import Clock
from resilient_stream_runtime.ports import REPLAY_TRIGGER_MESSAGE, REPLAY_TRIGGER_SECONDS

from .failure_documents import Failure
from .lanes import Outcome

_MESSAGES_PER_EVENT = 10


@dataclass
class _Message:
    id: str
    body: str
    sent_at: float
    visible_at: float
    receive_count: int = 0


class ModelQueue:
    def __init__(self, clock: Clock, visibility_timeout: float) -> None:
        self._now = clock.now
        self._visibility_timeout = visibility_timeout
        self._messages: dict[str, _Message] = {}
        self._message_ids = map(str, count(1))

    def enqueue_failure(self, failure: Failure) -> None:
        """Enqueue what the destination would send: an S3 notification, an SNS envelope, or the document itself."""
        body = failure.document
        if failure.key:
            bucket, key = failure.destination.rpartition(":")[2], quote_plus(failure.key, safe="/")
            body = {"Records": [{"eventSource": "aws:s3", "s3": {"bucket": {"name": bucket}, "object": {"key": key}}}]}
        elif ":sns:" in failure.destination:
            body = {"Type": "Notification", "TopicArn": failure.destination, "Message": json.dumps(body)}
        self._enqueue(json.dumps(body), delay_seconds=0)

    def enqueue_replay_trigger(self) -> None:
        self._enqueue(REPLAY_TRIGGER_MESSAGE, REPLAY_TRIGGER_SECONDS)

    @property
    def has_visible_messages(self) -> bool:
        return any(self._iter_visible_messages())

    @property
    def has_delayed_messages(self) -> bool:
        return any(
            not message.receive_count and message.visible_at > self._now() for message in self._messages.values()
        )

    def _enqueue(self, body: str, delay_seconds: float) -> None:
        message_id = next(self._message_ids)
        self._messages[message_id] = _Message(message_id, body, self._now(), self._now() + delay_seconds)

    def deliver_messages(self, invoke: Callable[[Any], Outcome]) -> None:
        """Call `invoke` until no message is visible. A failed message reappears after the visibility timeout."""
        while messages := list(islice(self._iter_visible_messages(), _MESSAGES_PER_EVENT)):
            outcome = invoke({"Records": [self._receive_message(message) for message in messages]})
            if outcome.kind == "returned":
                failed_ids = {failure["itemIdentifier"] for failure in outcome.payload["batchItemFailures"]}
                for message_id in {message.id for message in messages} - failed_ids:
                    self._messages.pop(message_id, None)

    def compute_metrics(self) -> dict[str, float]:
        ages = [self._now() - message.sent_at for message in self._messages.values()]
        return {
            "ApproximateNumberOfMessagesVisible": len(list(self._iter_visible_messages())),
            "ApproximateAgeOfOldestMessage": max(ages, default=0),
        }

    def _iter_visible_messages(self) -> Iterator[_Message]:
        return (message for message in self._messages.values() if message.visible_at <= self._now())

    def _receive_message(self, message: _Message) -> dict[str, Any]:
        message.visible_at = self._now() + self._visibility_timeout
        message.receive_count += 1
        attributes = {"ApproximateReceiveCount": str(message.receive_count)}
        return {"eventSource": "aws:sqs", "messageId": message.id, "body": message.body, "attributes": attributes}
