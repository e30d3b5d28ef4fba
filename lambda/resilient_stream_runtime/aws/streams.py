"""Reads the shards of a DynamoDB stream."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from itertools import chain
from typing import TYPE_CHECKING, Any

from botocore.exceptions import ClientError

from ..clock import CLOCK_SKEW_SECONDS
from ..model.record import StreamRecord
from ..ports import ShardRange, StreamPage
from .clients import get_error_code

if TYPE_CHECKING:
    from mypy_boto3_dynamodbstreams import DynamoDBStreamsClient

_MAX_EMPTY_PAGES = 1000
_EXPIRED_CODES = ("TrimmedDataAccessException", "ResourceNotFoundException")


def iter_shards(streams: DynamoDBStreamsClient, stream_arn: str) -> Iterator[Mapping[str, Any]]:
    start: dict[str, Any] = {}
    while True:
        stream = streams.describe_stream(StreamArn=stream_arn, **start)["StreamDescription"]
        yield from stream["Shards"]
        if "LastEvaluatedShardId" not in stream:
            return
        start = {"ExclusiveStartShardId": stream["LastEvaluatedShardId"]}


def read_page(streams: DynamoDBStreamsClient, stream_arn: str, shard_id: str, after: str, since: int) -> StreamPage:
    def read_from(iterator_type: Any, **position: Any) -> StreamPage:
        response = streams.get_shard_iterator(
            StreamArn=stream_arn, ShardId=shard_id, ShardIteratorType=iterator_type, **position
        )
        return next(_iter_pages(streams, stream_arn, response.get("ShardIterator")), StreamPage([], is_last=True))

    # Lambda's botocore can predate AT_TIMESTAMP.
    parameters = streams.meta.service_model.shape_for("GetShardIteratorInput")
    try:
        if after:
            return read_from("AFTER_SEQUENCE_NUMBER", SequenceNumber=after)
        if "Timestamp" in getattr(parameters, "members", ()):
            # A time in the future is an error, and this clock may be fast.
            return read_from("AT_TIMESTAMP", Timestamp=since - 2 * CLOCK_SKEW_SECONDS)
        return read_from("TRIM_HORIZON")
    except ClientError as error:
        if get_error_code(error) not in _EXPIRED_CODES:
            raise
        if get_error_code(error) == "ResourceNotFoundException":
            return StreamPage([], is_last=True, is_trimmed=True)
    return read_from("TRIM_HORIZON")._replace(is_trimmed=True)


def _iter_pages(streams: DynamoDBStreamsClient, stream_arn: str, iterator: str | None) -> Iterator[StreamPage]:
    """Yield the pages that have records."""
    empty_page_count = 0
    # An empty page is not the end, but an open shard with no more records returns empty pages indefinitely.
    while iterator and empty_page_count < _MAX_EMPTY_PAGES:
        page = streams.get_records(ShardIterator=iterator)
        iterator = page.get("NextShardIterator")
        empty_page_count = 0 if page["Records"] else empty_page_count + 1
        if records := [StreamRecord.from_streams_api(record, stream_arn) for record in page["Records"]]:
            yield StreamPage(records, is_last=not iterator)


def read_range(streams: DynamoDBStreamsClient, shard_range: ShardRange) -> tuple[list[StreamRecord], bool]:
    """Return the records of `shard_range` that the stream still has, and whether the range is complete."""
    reader = _RangeReader(streams, shard_range)
    if not reader.try_read(from_trim_horizon=False):
        reader.try_read(from_trim_horizon=True)
        return reader.records, False
    numbers = [int(record.sequence_number) for record in reader.records]
    return reader.records, bool(numbers) and (numbers[0], numbers[-1]) == (reader.first, reader.last)


class _RangeReader:
    def __init__(self, streams: DynamoDBStreamsClient, shard_range: ShardRange) -> None:
        self.records: list[StreamRecord] = []
        self.first, self.last = int(shard_range.first), int(shard_range.last)
        self._streams = streams
        self._range = shard_range

    def try_read(self, *, from_trim_horizon: bool) -> bool:
        """Return False if the data has expired. `records` keeps what was read until then."""
        try:
            # A shard is trimmed from the front, so if the end of the range has expired, all of it has.
            number = self._range.last if from_trim_horizon else self._range.first
            iterator = self._get_iterator(ShardIteratorType="AT_SEQUENCE_NUMBER", SequenceNumber=number)
            self._read_from(self._get_iterator(ShardIteratorType="TRIM_HORIZON") if from_trim_horizon else iterator)
        except ClientError as error:
            if get_error_code(error) not in _EXPIRED_CODES:
                raise
            return False
        return True

    def _get_iterator(self, **position: Any) -> str | None:
        stream_arn, shard_id, _, _ = self._range
        return self._streams.get_shard_iterator(StreamArn=stream_arn, ShardId=shard_id, **position).get("ShardIterator")

    def _read_from(self, iterator: str | None) -> None:
        pages = _iter_pages(self._streams, self._range.stream_arn, iterator)
        for record in chain.from_iterable(page.records for page in pages):
            number = int(record.sequence_number)
            is_new = not self.records or number > int(self.records[-1].sequence_number)
            if self.first <= number <= self.last and is_new:
                self.records.append(record)
            if number >= self.last:
                return
