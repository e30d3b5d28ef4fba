"""Converts failure messages, failure objects and supplied records to dead letters."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from ...clock import Clock
from ...model.errors import Cause, CauseKind, build_cause
from ...model.filters import compile_filters
from ...model.item_ids import compute_key_digest
from ...model.protocol import Delivery, OrderBy
from ...model.record import StreamRecord
from ...model.values import JsonObject
from ...ports import Deployment, FailureSource, SourceTable
from ...settings import FAILURE_OBJECT_PREFIX, Metric, ReplaySettings, parse_table_name
from ...store import DeadLetter, DeadLetterStore, build_notice_sequence_id
from ...telemetry import Telemetry
from ..invoker import ReplayInvoker
from ..requests import SupplyRecords
from .failure_records import AbandonedBatch, UnreadableFailureError, build_abandoned_cause, parse_failure, parse_message

# An object's notification normally arrives within seconds.
_ORPHANED_AFTER_SECONDS = 900
# From this receive count, SQS omits a message from the queue's age, so a notice has to keep an alarm firing.
_RECEIVES_BEFORE_NOTICE = 3
# A new mapping takes minutes to start polling, and the oldest records pass the age limit meanwhile.
_MAPPING_STARTUP_SECONDS = 1200


@dataclass
class Ingester:
    _settings: ReplaySettings
    _invoker: ReplayInvoker
    _failures: FailureSource
    _deployment: Deployment
    _store: DeadLetterStore
    _table: SourceTable
    _clock: Clock
    _telemetry: Telemetry

    def ingest_messages(self, messages: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        """Return the partial batch response for SQS, which lists the `messages` that could not be stored."""
        failures = []
        for message in messages:
            try:
                if not self._invoker.has_time:
                    raise TimeoutError("The invocation reached its deadline before this message.")
                self._ingest_message(message)
            except Exception as error:
                self._telemetry.log_error("intake", error)
                failures.append({"itemIdentifier": message["messageId"]})
                if int(message.get("attributes", {}).get("ApproximateReceiveCount", 1)) >= _RECEIVES_BEFORE_NOTICE:
                    with suppress(Exception):  # If the store is failing, the scheduled run triggers the alarm.
                        self._park_message_notice(message, build_cause(error, CauseKind.UNREADABLE))
        return {"batchItemFailures": failures}

    def ingest_orphaned_objects(self, deadline: float) -> None:
        """Store the objects whose notification never arrived, or expired while intake was failing."""
        for key in self._failures.list_objects(self._invoker.started_at - _ORPHANED_AFTER_SECONDS):
            if self._clock.now() >= deadline:
                return
            self._ingest_object(key)

    def ingest_supplied(self, request: SupplyRecords) -> dict[str, Any]:
        """Store records that another mapping abandoned. Repeating `request` stores nothing twice."""
        matches_filters = self._build_record_filter()
        supplied = ((StreamRecord(raw), condition) for condition, raw in request.records)
        records = [(record, condition) for record, condition in supplied if matches_filters(record)]
        candidates = [
            self._build_dead_letter(record, build_abandoned_cause(condition)) for record, condition in records
        ]
        states = self._store.read_states(candidate.sequence_id for candidate in candidates)
        abandoned_ids = {sequence_id for sequence_id, state in states.items() if state.abandoned}
        dead_letters = [
            candidate
            for candidate, (record, _) in zip(candidates, records, strict=True)
            if not (
                candidate.sequence_id in abandoned_ids
                and self._store.entries.has_abandoned_copy(candidate.sequence_id, record)
            )
        ]
        for dead_letter in dead_letters:  # Before the write, so that no crash can leave a supplied record unlogged.
            self._telemetry.log(
                "WARNING",
                "storing a supplied record",
                by=request.caller,
                key_digest=compute_key_digest(dead_letter.item_id),
                sequence_number=dead_letter.sequence_number,
            )
        self._store.park(dead_letters)
        self._store.rescued_batches.add(request.finished_batches)
        self._telemetry.emit_counts({Metric.PARKED: len(dead_letters)})
        return {"stored": len(dead_letters)}

    def _ingest_message(self, message: Mapping[str, Any]) -> None:
        try:
            objects, document = parse_message(message["body"])
            if not all(
                name == self._settings.bucket and key.startswith(FAILURE_OBJECT_PREFIX) for name, key in objects
            ):
                raise UnreadableFailureError("it announces no failure object in this consumer's bucket")
            if document is not None:
                # Lambda sends a queue only ranges. Records in a message could come from any caller of this function.
                self._park_batch(parse_failure(document)._replace(records=[]))
        except UnreadableFailureError as error:
            self._park_message_notice(message, _build_unreadable_cause(error))
            return
        for _, key in objects:
            self._ingest_object(key)

    def _ingest_object(self, key: str) -> None:
        content = self._failures.read_object(key)
        if content is None:  # Notifications can be duplicated.
            return
        try:
            self._park_batch(parse_failure(content))
        except UnreadableFailureError as error:
            # The object stays until this notice is discarded.
            self._park_notice(f"object {key}", {"object": key}, _build_unreadable_cause(error))
        else:
            self._failures.delete_object(key)

    def _park_batch(self, batch: AbandonedBatch) -> None:
        if parse_table_name(batch.shard_range.stream_arn) != parse_table_name(self._settings.table):
            raise UnreadableFailureError("it is about another table")
        start_time = self._compute_start_time() if batch.condition == "RecordAgeExceeded" else 0
        if batch.last_arrived_at is not None and batch.last_arrived_at < start_time:
            self._telemetry.emit_counts({Metric.BEFORE_START: len(batch.records) or batch.record_count})
            return
        cause = build_abandoned_cause(batch.condition)
        candidates = [self._build_dead_letter(record, cause) for record in batch.records or self._fetch_records(batch)]
        dead_letters = [candidate for candidate in candidates if candidate.version >= start_time]
        self._store.park(dead_letters)
        skipped_count = len(candidates) - len(dead_letters)
        self._telemetry.emit_counts({Metric.PARKED: len(dead_letters), Metric.BEFORE_START: skipped_count})

    def _fetch_records(self, batch: AbandonedBatch) -> list[StreamRecord]:
        records, is_complete = self._failures.read_range(batch.shard_range)
        # The range also has the records that the mapping filtered out.
        matches_filters = self._build_record_filter()
        if not is_complete:
            _, shard_id, first, last = batch.shard_range
            cause = Cause(CauseKind.UNRECOVERABLE, "StreamTrimmed", "the stream no longer has these records")
            self._park_notice(f"range {shard_id} {first}-{last}", batch.document, cause)
        return [record for record in records if matches_filters(record)]

    def _build_record_filter(self) -> Callable[[StreamRecord], bool]:
        """Return the mapping's filters without `start_time`, whose condition matches a record that has no time."""
        matches = compile_filters(self._deployment.read_filter_patterns())
        return lambda record: matches(record.raw) or matches(record.without_creation_time().raw)

    def _build_dead_letter(self, record: StreamRecord, cause: Cause) -> DeadLetter:
        if self._settings.delivery == Delivery.LATEST_STATE:
            return DeadLetter.create_dirty(record, cause, may_miss_delete=not self._settings.relay)
        is_collection = len(record.keys) > 1 and self._settings.order_by == OrderBy.PARTITION_KEY
        return DeadLetter.create_abandoned(
            record, cause, next(iter(self._table.get_key_types())) if is_collection else None
        )

    def _compute_start_time(self) -> float:
        """Records from before this time were already too old when the consumer first read the stream."""
        if self._settings.start_time:
            return self._settings.start_time
        history_seconds = self._settings.history_seconds
        if not history_seconds:
            return 0
        return (
            self._deployment.read_creation_time()
            - history_seconds
            + min(_MAPPING_STARTUP_SECONDS, history_seconds / 10)
        )

    def _park_message_notice(self, message: Mapping[str, Any], cause: Cause) -> None:
        self._park_notice(f"message {message['messageId']}", {"message": message["body"]}, cause)

    def _park_notice(self, subject: str, content: JsonObject, cause: Cause) -> None:
        if not self._store.read_states([build_notice_sequence_id(subject)]):
            self._store.park([DeadLetter.create_notice(subject, content, cause)])
            self._telemetry.log_record_failure(subject, None, "kept", cause)


def _build_unreadable_cause(error: UnreadableFailureError) -> Cause:
    return Cause(CauseKind.UNREADABLE, "UnreadableFailure", str(error))
