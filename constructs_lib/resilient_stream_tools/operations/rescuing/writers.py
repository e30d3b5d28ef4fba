"""The outputs of `rescue`: a file in the export format, or the dead-letter store of a consumer."""

from __future__ import annotations

import json
import os
from abc import ABC, abstractmethod
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from resilient_stream_runtime.model.chunks import chunk_by_count, chunk_by_size
from resilient_stream_runtime.model.record import StreamRecord
from resilient_stream_runtime.model.values import JsonObject, encode_json
from resilient_stream_runtime.replay import requests
from resilient_stream_runtime.replay.intake.failure_records import AbandonedBatch, build_abandoned_cause

from ...exports import EXPORT_FORMAT, MAX_LINE_LENGTH, build_export_line, parse_export_lines
from ..consumer import Consumer
from ..errors import BadRequest
from ..spool import Spool

_RECORDS_PER_REQUEST = 500
_LINE_PREFIX = json.dumps({"format": EXPORT_FORMAT})[:-1] + ', "item_id": '


class FetchedBatch(NamedTuple):
    batch: AbandonedBatch
    is_complete: bool

    @property
    def deduplication_key(self) -> str:
        return json.dumps([*self.batch.shard_range, self.is_complete])


class RecordWriter(ABC):
    def __init__(self) -> None:
        self._record_keys: Spool[None] = Spool()

    def register_record(self, record: JsonObject) -> bool:
        """Return True only the first time for `record`. Ranges can overlap, and SQS can deliver a message twice."""
        key = _build_record_key(record.get("eventSourceARN", ""), record["dynamodb"]["SequenceNumber"])
        return self._record_keys.add(None, key=key)

    def accepts_batch(self, batch: AbandonedBatch) -> bool:
        return True

    def has_deduplication_key(self, fetched: FetchedBatch) -> bool:
        """Return True if an earlier run saved exactly `fetched`. For a writer that tracks batches."""
        return False

    def has_records(self, batch: AbandonedBatch) -> bool:
        """Return True if `batch` was saved before the stream trimmed it. For a writer that tracks records."""
        return False

    @abstractmethod
    def write_records(self, records: list[tuple[str, JsonObject]], finished: list[FetchedBatch]) -> int:
        """Durably write `records`, each paired with the condition of its batch. Return how many were new."""


def _build_record_key(stream_arn: str, sequence_number: str) -> str:
    return f"{stream_arn!a} {int(sequence_number)}"


class ExportFileWriter(RecordWriter):
    """Appends to the file at `path`. Its existing lines determine which records are already saved."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        self._path = path
        self._partial_line_offset: int | None = None
        self._needs_newline = False
        try:
            os.close(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600))
            for dead_letter in parse_export_lines(self._iter_complete_lines(), str(path)):
                self.register_record(dead_letter.record)
        except OSError as error:
            raise BadRequest(f"Cannot write to {str(path)!r}: {error.strerror}.") from None
        except ValueError as error:
            raise BadRequest(f"{error} Or pass the path of a new file.") from None

    def _iter_complete_lines(self) -> Iterator[str]:
        with self._path.open(encoding="utf-8-sig", newline="") as file:
            while line := file.readline(MAX_LINE_LENGTH + 1):
                if len(line) <= MAX_LINE_LENGTH and _is_partial_line(line):
                    self._partial_line_offset = self._path.stat().st_size - len(line.encode())
                else:
                    self._needs_newline = not line.endswith(("\n", "\r"))
                    yield line

    def has_records(self, batch: AbandonedBatch) -> bool:
        stream_arn, _, first, last = batch.shard_range
        return all(_build_record_key(stream_arn, number) in self._record_keys for number in (first, last))

    def write_records(self, records: list[tuple[str, JsonObject]], finished: list[FetchedBatch]) -> int:
        with self._path.open("ab") as file:
            if self._partial_line_offset is not None:
                file.truncate(self._partial_line_offset)
            if self._needs_newline:
                file.write(b"\n")
            self._partial_line_offset, self._needs_newline = None, False
            for condition, record in records:
                file.write(
                    json.dumps(build_export_line(build_abandoned_cause(condition), StreamRecord(record))).encode()
                    + b"\n"
                )
            file.flush()
            os.fsync(file.fileno())
        return len(records)


def _is_partial_line(line: str) -> bool:
    """Return True if `line` is an export line that a killed run truncated. That run did not delete its message."""
    if line.endswith(("\n", "\r")) or not _LINE_PREFIX.startswith(line[: len(_LINE_PREFIX)]):
        return False
    try:
        json.JSONDecoder().raw_decode(line)
    except (RecursionError, ValueError) as error:
        return isinstance(error, ValueError)
    return False


class StoreWriter(RecordWriter):
    """Writes through the replay function of `consumer`, which stores a deduplication key for each batch."""

    def __init__(self, consumer: Consumer) -> None:
        super().__init__()
        self._consumer = consumer

    def accepts_batch(self, batch: AbandonedBatch) -> bool:
        """Accept the current stream and all earlier streams of the consumer's table."""
        table_arn = self._consumer.settings.stream_arn.partition("/stream/")[0]
        return batch.shard_range.stream_arn.partition("/stream/")[0] == table_arn

    def has_deduplication_key(self, fetched: FetchedBatch) -> bool:
        return self._consumer.store.rescued_batches.contains(fetched.deduplication_key)

    def write_records(self, records: list[tuple[str, JsonObject]], finished: list[FetchedBatch]) -> int:
        sized_chunks = chunk_by_size(records, lambda pair: len(encode_json(pair)))
        *chunks, last_chunk = [
            chunk for part in sized_chunks for chunk in chunk_by_count(part, _RECORDS_PER_REQUEST)
        ] or [[]]
        caller_arn = self._consumer.account.caller_arn
        all_requests = [requests.SupplyRecords(chunk, [], caller_arn) for chunk in chunks]
        all_requests.append(
            requests.SupplyRecords(last_chunk, [batch.deduplication_key for batch in finished], caller_arn)
        )
        return sum(self._consumer.request(request)["stored"] for request in all_requests)
