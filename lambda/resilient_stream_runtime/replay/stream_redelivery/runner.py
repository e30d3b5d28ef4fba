"""Starts a redelivery, and continues it from its saved progress. An operator's command or the schedule drives it."""

import math
import secrets
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from ...clock import CLOCK_SKEW_SECONDS, Clock
from ...dispatch.ordering import OrderingKeyResolver
from ...model.errors import Cause, CauseKind
from ...model.item_ids import compute_digest
from ...model.protocol import Delivery, OrderBy
from ...model.record import StreamRecord
from ...ports import INVOKE_MARGIN_SECONDS, SourceTable
from ...settings import STREAM_RETENTION_SECONDS, ReplaySettings
from ...store import MAX_GATE_AGE_SECONDS, DeadLetter, DeadLetterStore, Redelivery, StreamScan, is_collection_id
from ...telemetry import Telemetry
from ..invoker import ReplayInvoker
from ..redelivery.config_migration import DeploymentState
from ..requests import PreviewRedelivery, RedeliveryRequest, StartRedelivery
from .scanner import MAX_SELECTED_KEYS, InvalidRedelivery, StreamScanner

REDELIVERED_CAUSE = Cause(CauseKind.BLOCKED, "Redelivered", "an operator asked to deliver it again")

# An operator's request returns after this time, so that the command can show progress.
_REQUEST_SECONDS = 5
_CONCURRENT_WRITERS = 8
# After the gate has closed, a relay can still accept the records that are written for this long.
_CLOSING_SECONDS = MAX_GATE_AGE_SECONDS + 2 * CLOCK_SKEW_SECONDS
# The oldest records must not expire before they are read.
_EXPIRY_MARGIN_SECONDS = 300


@dataclass
class RedeliveryRunner:
    """Only it appends to the store while the gate is closed. So a key's entries run unbroken to its newest change."""

    _settings: ReplaySettings
    _invoker: ReplayInvoker
    _scanner: StreamScanner
    _deployment: DeploymentState
    _store: DeadLetterStore
    _table: SourceTable
    _clock: Clock
    _telemetry: Telemetry

    def handle(self, request: RedeliveryRequest) -> dict[str, Any]:
        if isinstance(request, PreviewRedelivery):
            return self._preview(request)
        if isinstance(request, StartRedelivery):
            self._start(request)
        return _describe_progress(self.run_step(_REQUEST_SECONDS))

    def _preview(self, request: PreviewRedelivery) -> dict[str, Any]:
        """Count records without writing anything. The caller passes `scan` back until it is done."""
        if request.scan:
            scan = StreamScan(**request.scan)._replace(stream_arn=self._settings.stream_arn)
        else:
            scan = self._create_scan(request.since, request.sequence_ids)._replace(until=int(self._clock.now()))
        deadline = self._clock.now() + _REQUEST_SECONDS
        for scan, _ in self._scanner.iter_rounds(scan):  # noqa: B007, B020 (the last one is the result)
            if self._clock.now() >= deadline:
                break
        return {"scan": scan._asdict(), "wait_seconds": self._compute_wait_seconds()}

    def _start(self, request: StartRedelivery) -> None:
        """Repeating the request of an unfinished redelivery continues that one."""
        previous = self._store.redeliveries.load()
        if previous and not previous.scan.is_done:
            options = previous.scan.since, list(previous.scan.sequence_ids), previous.has_new_event_ids
            if options != (int(request.since), sorted(set(request.sequence_ids)), request.new_event_ids):
                raise InvalidRedelivery(
                    f"A redelivery since {_format_time(previous.scan.since)} is in progress. Wait until it has ended."
                )
            return
        scan = self._create_scan(request.since, request.sequence_ids)
        if self._is_ordered and not (self._deployment.is_settled() and self._deployment.is_relayed()):
            raise InvalidRedelivery("The mapping does not invoke a relay with these settings. Finish the deployment.")
        if self._is_ordered and (obstacle := self._invoker.find_concurrency_shortage(request.concurrency_limit)):
            raise InvalidRedelivery(obstacle)
        self._store.redeliveries.delete_live_positions()
        redelivery = Redelivery(
            secrets.token_hex(8),
            scan,
            self._clock.now(),
            request.caller,
            is_ordered=self._is_ordered,
            has_new_event_ids=request.new_event_ids,
            expected_count=request.expected_count,
        )
        self._telemetry.log("WARNING", "starting a redelivery", by=request.caller, since=scan.since)
        self._store.redeliveries.save(redelivery._replace(revision=previous.revision) if previous else redelivery)

    def run_step(self, seconds: float) -> Redelivery | None:
        """Enqueue records for about `seconds`, unless the redelivery must wait. Return its progress."""
        repository = self._store.redeliveries
        redelivery = repository.load()
        if redelivery is None or redelivery.scan.is_done:
            return redelivery
        now = self._clock.now()
        if not redelivery.scan.until:  # Only a time after the read is certain to follow the closing of the gate.
            scan = redelivery.scan._replace(until=math.ceil(now) + _CLOSING_SECONDS)
            ready_at = now + self._compute_wait_seconds() if redelivery.is_ordered else 0
            redelivery = repository.save(redelivery._replace(scan=scan, ready_at=ready_at))
        if now < max(redelivery.ready_at, redelivery.leased_until):
            return redelivery

        holder, leased_until = self._invoker.create_lease()
        try:
            redelivery = self._include_waiting_records(redelivery)
            redelivery = repository.save(redelivery._replace(leased_until=leased_until, lease_holder=holder))
            for scan, records in self._scanner.iter_rounds(redelivery.scan):
                self._enqueue_records(redelivery, records)
                redelivery = repository.save(redelivery._replace(scan=scan))
                if self._clock.now() >= now + seconds:
                    break
        finally:
            # Read again, because a write whose response was lost has changed the revision.
            if (current := repository.load()) and current.lease_holder == holder:
                redelivery = repository.save(current._replace(leased_until=0, lease_holder=""))
        self._store.backlog.mark_outdated(self._clock.now())
        return redelivery

    def _include_waiting_records(self, redelivery: Redelivery) -> Redelivery:
        """Otherwise a change would be delivered before older ones that live delivery has not yet reached."""
        scan = redelivery.scan
        if scan.positions or scan.finished_shard_ids:
            return redelivery
        starts_at = min(scan.starts_at, self._store.redeliveries.read_live_position(redelivery.id))
        return redelivery._replace(scan=scan._replace(extra_seconds=int(scan.since - starts_at)))

    @property
    def _is_ordered(self) -> bool:
        return self._settings.delivery == Delivery.EVERY_CHANGE

    def _compute_wait_seconds(self) -> float:
        """Return how long after the closing of the gate an invocation of a relay can still run."""
        if not self._is_ordered:
            return 0
        return _CLOSING_SECONDS + self._invoker.read_function_timeout() + INVOKE_MARGIN_SECONDS

    def _create_scan(self, since: float, sequence_ids: Sequence[str]) -> StreamScan:
        now = self._clock.now()
        earliest = now - STREAM_RETENTION_SECONDS + _EXPIRY_MARGIN_SECONDS + self._compute_wait_seconds()
        if since < earliest:
            raise InvalidRedelivery(
                f"The stream keeps records for 24 hours, so the earliest time is {_format_time(earliest + 60)}."
            )
        if since > now + CLOCK_SKEW_SECONDS:
            raise InvalidRedelivery(f"{_format_time(since)} is in the future. It is now {_format_time(now)}.")
        if len(unique_ids := sorted(set(sequence_ids))) > MAX_SELECTED_KEYS:
            raise InvalidRedelivery(f"Select at most {MAX_SELECTED_KEYS:,} keys at a time, or none for all keys.")
        self._scanner.check_shard_count(self._settings.stream_arn)
        return StreamScan(self._settings.stream_arn, int(since), sequence_ids=unique_ids)

    def _enqueue_records(self, redelivery: Redelivery, records: list[StreamRecord]) -> None:
        """After a crash these are enqueued again, which rewinds their keys and skips nothing."""
        if not records:
            return
        if redelivery.is_ordered:
            dead_letters = self._build_ordered_entries(redelivery, records)
        else:
            last_records = {record.item_id: record for record in records}.values()
            dead_letters = [DeadLetter.create_dirty(record, REDELIVERED_CAUSE) for record in last_records]
        groups: dict[int, list[DeadLetter]] = defaultdict(list)
        for dead_letter in dead_letters:
            groups[int(dead_letter.sequence_id[-2:], 16) % _CONCURRENT_WRITERS].append(dead_letter)
        self._clock.map_concurrently(self._store.park, list(groups.values()), _CONCURRENT_WRITERS)

    def _build_ordered_entries(self, redelivery: Redelivery, records: list[StreamRecord]) -> list[DeadLetter]:
        """Each record joins the sequence that the relay would choose for it."""
        if redelivery.has_new_event_ids:
            records = [_assign_event_id(redelivery, record) for record in records]
        partition_key = next(iter(self._table.get_key_types()))
        order_by = OrderBy(self._settings.order_by)
        resolver = OrderingKeyResolver(records, partition_key, Delivery.EVERY_CHANGE, order_by, self._clock.now())
        tasks, _ = resolver.build_tasks(
            self._store.blocked_keys.find_blocked(resolver.candidate_ids, self._settings.relay)
        )
        return [
            DeadLetter.create_ordered(
                task.record, REDELIVERED_CAUSE, partition_key if is_collection_id(task.key) else None
            )
            for task in tasks
        ]


def _describe_progress(redelivery: Redelivery | None) -> dict[str, Any]:
    """Return the response to an operator's request."""
    if redelivery is None:
        return {}
    scan = redelivery.scan
    return {
        "id": redelivery.id,
        "since": scan.since,
        "ready_at": redelivery.ready_at,
        "is_busy": redelivery.leased_until > 0 and not scan.is_done,
        "expected_count": redelivery.expected_count,
        "enqueued_count": scan.selected_count,
        "is_trimmed": scan.is_trimmed,
        "is_done": scan.is_done,
    }


def _assign_event_id(redelivery: Redelivery, record: StreamRecord) -> StreamRecord:
    """The id is the same after a crash, so a handler that deduplicates applies each requested change once."""
    if record.created_at < redelivery.scan.since:
        return record
    identity = f"{redelivery.id}/{record.item_id}/{record.event_id}"
    return record.with_event_id(compute_digest(identity)[:32])


def _format_time(epoch_seconds: float) -> str:
    return datetime.fromtimestamp(epoch_seconds, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
