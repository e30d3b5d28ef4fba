"""The on-failure destinations that `rescue` reads: a queue, or a prefix of a bucket."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, Protocol

from botocore.exceptions import ClientError

from resilient_stream_runtime.aws.clients import get_error_code
from resilient_stream_runtime.aws.failure_source import MAX_OBJECT_BYTES
from resilient_stream_runtime.model.chunks import chunk_by_count
from resilient_stream_runtime.replay.intake.failure_records import (
    AbandonedBatch,
    UnreadableFailureError,
    parse_failure,
    parse_message,
)
from resilient_stream_runtime.settings import FAILURE_OBJECT_PREFIX

from ..account import Account
from ..errors import BadRequest, OperationError
from ..spool import Spool

# If the command is killed, its messages become visible again after this timeout.
VISIBILITY_TIMEOUT_SECONDS = 900
_MESSAGES_PER_REQUEST = 10
_POLL_SECONDS = 1
_MAX_EMPTY_POLLS = 2  # Even a long poll can return no messages from a queue that has some.
_MAX_IN_FLIGHT = 100_000  # SQS allows about 120,000.


class Message(NamedTuple):
    id: str  # The SQS message id, or the S3 object key.
    batch: AbandonedBatch | None
    problem: str = ""  # The reason why `batch` is None.


class MessageSource(Protocol):
    unread_count: int = 0  # The approximate number of messages that `iter_messages` could not receive.

    def iter_messages(self) -> Iterator[Message]:
        """Yield each message once, in no particular order."""

    def delete_messages(self, message_ids: list[str]) -> None: ...

    def close(self) -> None:
        """Release the messages that were read and not deleted, if reading them made them invisible."""
        return


def open_source(account: Account, address: str) -> MessageSource:
    if match := re.fullmatch(r"(?:s3://|arn:[\w-]+:s3:::)([\w.-]+)(?:/(.*))?", address):
        return _BucketSource(account, match[1], match[2] or FAILURE_OBJECT_PREFIX)
    if re.match("https?://", address):
        return _QueueSource(account, address)
    if match := re.fullmatch(r"arn:[\w-]+:sqs:([\w-]+):(\d+):([\w-]+)", address):
        if match[1] != account.sqs.meta.region_name:
            raise BadRequest(f"The queue {address} is in {match[1]}. Pass --region {match[1]}.")
        return _QueueSource(account, _get_queue_url(account, QueueName=match[3], QueueOwnerAWSAccountId=match[2]))
    if re.fullmatch(r"[\w-]+", address):
        return _QueueSource(account, _get_queue_url(account, QueueName=address))
    raise BadRequest(f"{address!r} is neither a queue's name, URL or ARN, nor of the form s3://bucket/prefix.")


def _get_queue_url(account: Account, **queue: str) -> str:
    try:
        return account.sqs.get_queue_url(**queue)["QueueUrl"]
    except account.sqs.exceptions.QueueDoesNotExist:
        region = account.sqs.meta.region_name
        raise BadRequest(f"There is no queue {queue['QueueName']!r} in {region} that the caller can access.") from None


class _QueueSource(MessageSource):
    """SQS cannot peek at messages, so they are invisible to other readers until `close`."""

    def __init__(self, account: Account, url: str) -> None:
        self._sqs = account.sqs
        self._url = url
        self._expected_count = account.count_queue_messages(url)
        self._handles: Spool[tuple[str, str]] = Spool()
        self._deleted_ids: Spool[None] = Spool()

    def iter_messages(self) -> Iterator[Message]:
        empty_poll_count = 0
        while empty_poll_count < _MAX_EMPTY_POLLS and len(self._handles) < _MAX_IN_FLIGHT:
            response = self._sqs.receive_message(
                QueueUrl=self._url,
                MaxNumberOfMessages=_MESSAGES_PER_REQUEST,
                VisibilityTimeout=VISIBILITY_TIMEOUT_SECONDS,
                WaitTimeSeconds=_POLL_SECONDS,
            )
            # A duplicate replaces the receipt handle, because only the latest one is guaranteed to work.
            new_messages = [
                message
                for message in response.get("Messages", [])
                if self._handles.add((message["MessageId"], message["ReceiptHandle"]), key=message["MessageId"])
            ]
            empty_poll_count = 0 if new_messages else empty_poll_count + 1
            yield from (_parse_message(message["MessageId"], message["Body"]) for message in new_messages)
        self.unread_count = max(0, self._expected_count - len(self._handles))

    def delete_messages(self, message_ids: list[str]) -> None:
        for entries in _build_entry_batches(self._handles[message_id] for message_id in message_ids):
            response = self._sqs.delete_message_batch(QueueUrl=self._url, Entries=entries)
            for deleted in response.get("Successful", []):
                self._deleted_ids.add(None, key=deleted["Id"])
            if failures := response.get("Failed"):
                raise OperationError(f"SQS did not delete a message ({failures[0]['Code']}). Run the command again.")

    def close(self) -> None:
        """Ignore failed entries: the visibility timeout of those messages has expired, or soon will."""
        for entries in _build_entry_batches(pair for pair in self._handles if pair[0] not in self._deleted_ids):
            visible = [entry | {"VisibilityTimeout": 0} for entry in entries]
            self._sqs.change_message_visibility_batch(QueueUrl=self._url, Entries=visible)


def _build_entry_batches(handles: Iterable[tuple[str, str]]) -> Iterator[list[Any]]:
    return chunk_by_count(({"Id": key, "ReceiptHandle": handle} for key, handle in handles), _MESSAGES_PER_REQUEST)


def _parse_message(message_id: str, body: str) -> Message:
    try:
        objects, document = parse_message(body)
        if objects:
            raise UnreadableFailureError(f"it announces an object; rescue s3://{objects[0][0]} instead")
        return Message(message_id, parse_failure(document))
    except UnreadableFailureError as error:
        return Message(message_id, None, str(error))


class _BucketSource(MessageSource):
    def __init__(self, account: Account, bucket: str, prefix: str) -> None:
        self._s3 = account.s3
        self._bucket = bucket
        self._prefix = prefix

    def iter_messages(self) -> Iterator[Message]:
        pages = self._s3.get_paginator("list_objects_v2").paginate(Bucket=self._bucket, Prefix=self._prefix)
        try:
            for s3_object in pages.search("Contents[?Size > `0`][]"):
                if s3_object:
                    yield self._read_object(s3_object["Key"], s3_object["Size"])
        except self._s3.exceptions.NoSuchBucket:
            raise BadRequest(f"There is no bucket {self._bucket!r}.") from None

    def _read_object(self, key: str, size: int) -> Message:
        if size > MAX_OBJECT_BYTES:
            return Message(key, None, "it is too large to be a failure record")
        try:
            with self._s3.get_object(Bucket=self._bucket, Key=key)["Body"] as body:
                return Message(key, parse_failure(body.read()))
        except UnreadableFailureError as error:
            return Message(key, None, str(error))
        except ClientError as error:
            if get_error_code(error) not in ("NoSuchKey", "InvalidObjectState"):
                raise
            return Message(key, None, "it has just been deleted, or is archived")

    def delete_messages(self, message_ids: list[str]) -> None:
        for key in message_ids:
            self._s3.delete_object(Bucket=self._bucket, Key=key)
