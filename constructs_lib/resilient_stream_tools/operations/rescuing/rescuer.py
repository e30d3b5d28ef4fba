"""Fetch the records of abandoned batches before the stream trims them, and pass them to a writer."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from contextlib import closing
from os import PathLike
from pathlib import Path
from typing import NamedTuple

import boto3
from botocore.exceptions import ClientError

from resilient_stream_runtime.aws.clients import get_error_code
from resilient_stream_runtime.aws.streams import read_range
from resilient_stream_runtime.model.chunks import MAX_CHUNK_BYTES
from resilient_stream_runtime.model.filters import compile_filters
from resilient_stream_runtime.model.record import StreamRecord
from resilient_stream_runtime.model.values import JsonObject, encode_json
from resilient_stream_runtime.replay.intake.failure_records import AbandonedBatch
from resilient_stream_runtime.settings import parse_table_name

from ..account import MAX_ATTEMPTS_UNDER_THROTTLING, Account
from ..consumer import Consumer
from ..spool import Spool
from .sources import Message, MessageSource, open_source
from .writers import ExportFileWriter, FetchedBatch, RecordWriter, StoreWriter

_MESSAGES_PER_FLUSH = 50


class LostRange(NamedTuple):
    message: str
    table: str
    shard_id: str
    first: str
    last: str
    first_arrival: float | None
    last_arrival: float | None
    records: int  # The number that Lambda abandoned.
    found: int  # The number that the stream still had, which were saved.


class Rescue:
    """The running totals of a rescue. An object in a bucket counts as a message."""

    def __init__(self) -> None:
        self.messages = 0
        self.handled = 0
        self.safe = 0
        """Messages whose records are all saved, by this run or an earlier one."""
        self.deleted = 0
        self.new_records = 0
        self.bystanders = 0
        """Records within a range that were not in its batch. They are indistinguishable, so they were saved too."""
        self.unseen = 0
        """The approximate number of messages that were in flight to another reader, or that SQS did not return."""
        self.tables: Counter[str] = Counter()
        self.other_tables: Counter[str] = Counter()
        """Skipped messages, by table."""
        self.lost: Spool[LostRange] = Spool()
        self.unreadable: Spool[tuple[str, str]] = Spool()
        """The id or key of each unreadable message, with the reason."""

    @property
    def is_complete(self) -> bool:
        return not (self.lost or self.unreadable or self.unseen) and bool(self.safe or not self.other_tables)


def rescue(
    source: str,
    into: str | PathLike[str] | Consumer,
    *,
    table: str | None = None,
    delete: bool = False,
    session: boto3.Session | None = None,
    endpoint_url: str | None = None,
    on_progress: Callable[[Rescue], object] = lambda _report: None,
) -> Rescue:
    """Save the abandoned records that `source` (a queue, or `s3://bucket/prefix`) refers to, oldest first.

    `into` is a file in the export format, or a consumer that stores them as dead letters. `delete` deletes each message
    after all of its records are saved. The call is idempotent: repeating it loses nothing and saves nothing twice.
    """
    account = Account(session, endpoint_url, MAX_ATTEMPTS_UNDER_THROTTLING)
    with closing(open_source(account, source)) as message_source:
        writer = StoreWriter(into) if isinstance(into, Consumer) else ExportFileWriter(Path(into))
        return _Rescuer(account, message_source, writer, should_delete=delete).run(table, on_progress)


class _Rescuer:
    def __init__(self, account: Account, source: MessageSource, writer: RecordWriter, *, should_delete: bool) -> None:
        self._report = Rescue()
        self._account = account
        self._source = source
        self._writer = writer
        self._should_delete = should_delete
        self._filters: dict[tuple[str, str], Callable[[JsonObject], bool]] = {}
        self._buffer: list[tuple[str, JsonObject]] = []
        self._buffer_bytes = 0
        self._fetched_batches: dict[str, FetchedBatch] = {}

    def run(self, table: str | None, on_progress: Callable[[Rescue], object]) -> Rescue:
        batches: Spool[tuple[str, AbandonedBatch]] = Spool()
        for message in self._source.iter_messages():
            self._report.messages += 1
            if batch := self._select_batch(message, table):
                sort_key = f"{batch.first_arrived_at or 0:020.0f}{batch.shard_range.first:0>40}"
                batches.add((message.id, batch), sort_key=sort_key)
            else:
                self._report.handled += 1
            on_progress(self._report)
        self._report.unseen = self._source.unread_count
        for message_id, batch in batches:
            self._fetch_batch(message_id, batch)
            on_progress(self._report)
        if self._fetched_batches:
            self._flush_buffer()
        return self._report

    def _select_batch(self, message: Message, table: str | None) -> AbandonedBatch | None:
        if message.batch is None:
            self._report.unreadable.add((message.id, message.problem))
            return None
        batch_table = parse_table_name(message.batch.shard_range.stream_arn)
        is_selected = (table is None or batch_table == parse_table_name(table)) and self._writer.accepts_batch(
            message.batch
        )
        (self._report.tables if is_selected else self._report.other_tables)[batch_table] += 1
        return message.batch if is_selected else None

    def _fetch_batch(self, message_id: str, batch: AbandonedBatch) -> None:
        stream_arn, shard_id, first, last = batch.shard_range
        records, is_complete = self._read_records(batch)
        if is_complete or not self._writer.has_deduplication_key(FetchedBatch(batch, is_complete=False)):
            self._buffer += [(batch.condition, record.raw | {"eventSourceARN": stream_arn}) for record in records]
            self._buffer_bytes += len(encode_json([record.raw for record in records]))
        self._fetched_batches[message_id] = FetchedBatch(batch, is_complete)
        if not is_complete:
            bounds = first, last, batch.first_arrived_at, batch.last_arrived_at
            lost_range = LostRange(
                message_id, parse_table_name(stream_arn), shard_id, *bounds, batch.record_count, len(records)
            )
            self._report.lost.add(lost_range)
        self._report.handled += 1
        if len(self._fetched_batches) >= _MESSAGES_PER_FLUSH or self._buffer_bytes >= MAX_CHUNK_BYTES:
            self._flush_buffer()

    def _read_records(self, batch: AbandonedBatch) -> tuple[list[StreamRecord], bool]:
        if self._writer.has_deduplication_key(FetchedBatch(batch, is_complete=True)):
            return [], True
        if batch.records:
            return batch.records, True
        records, is_complete = read_range(self._account.streams, batch.shard_range)
        if is_complete and len(records) > batch.record_count > 0:
            records = self._apply_mapping_filters(batch, records)
            self._report.bystanders += len(records) - batch.record_count
        return records, is_complete or self._writer.has_records(batch)

    def _apply_mapping_filters(self, batch: AbandonedBatch, records: list[StreamRecord]) -> list[StreamRecord]:
        """Remove the `records` that the mapping's filters skipped, unless the filters have evidently changed since."""
        mapping_key = batch.function_arn, batch.shard_range.stream_arn
        if mapping_key not in self._filters:
            self._filters[mapping_key] = compile_filters(self._read_filter_patterns(*mapping_key))
        matching = [record for record in records if self._filters[mapping_key](record.raw)]
        has_both_ends = matching[:1] == records[:1] and matching[-1:] == records[-1:]
        return matching if has_both_ends and len(matching) >= batch.record_count else records

    def _read_filter_patterns(self, function_arn: str, stream_arn: str) -> list[str]:
        """Return [] for a pipe, for a deleted mapping, and for filters that are encrypted or not readable."""
        if not function_arn:
            return []
        paginator = self._account.lambda_.get_paginator("list_event_source_mappings")
        try:
            for mapping in paginator.paginate(EventSourceArn=stream_arn).search("EventSourceMappings"):
                if mapping["FunctionArn"].removesuffix(":$LATEST") == function_arn.removesuffix(":$LATEST"):
                    return [entry["Pattern"] for entry in (mapping.get("FilterCriteria") or {}).get("Filters", [])]
        except ClientError as error:
            if get_error_code(error) not in ("AccessDeniedException", "ResourceNotFoundException"):
                raise
        return []

    def _flush_buffer(self) -> None:
        records = [(condition, record) for condition, record in self._buffer if self._writer.register_record(record)]
        self._report.new_records += self._writer.write_records(records, list(self._fetched_batches.values()))
        saved_ids = [message_id for message_id, fetched in self._fetched_batches.items() if fetched.is_complete]
        self._report.safe += len(saved_ids)
        if self._should_delete:
            self._source.delete_messages(saved_ids)
            self._report.deleted += len(saved_ids)
        self._buffer, self._buffer_bytes, self._fetched_batches = [], 0, {}
