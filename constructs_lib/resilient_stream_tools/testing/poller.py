"""Lambda's poller for a DynamoDB stream: batching, retries, bisecting, expiry and the failure destination."""

import math
from bisect import bisect_right
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from resilient_stream_runtime.model.filters import compile_filters
from resilient_stream_runtime.model.protocol import count_acknowledged

from .failure_documents import DestinationUnavailable, Failure, build_failure
from .lanes import AbandonedBatch, Batch, Lane, Outcome, RecordHistory, RecordStatus
from .mapping import Assumptions, MappingSettings
from .metrics import Metrics
from .stream import RETENTION_SECONDS, ModelStream, Shard


@dataclass
class _ShardReader:
    position: int
    lanes: list[Lane]
    uncounted_records: list[RecordHistory] = field(default_factory=list)  # Not yet included in PolledEventCount.


class Poller:
    """A state machine that never advances the clock or calls a function: `take` a batch, and later `report` on it.

    `Driver` does both in a loop. `on_failure` receives what Lambda would send to the mapping's destination.
    """

    def __init__(
        self,
        stream: ModelStream,
        settings: MappingSettings,
        *,
        assumptions: Assumptions | None = None,
        on_failure: Callable[[Failure], object] | None = None,
        metrics: Metrics | None = None,
    ) -> None:
        self.stream = stream
        self.settings = settings
        self.assumptions = assumptions or Assumptions()
        self.on_failure = on_failure
        self.metrics = metrics or Metrics()
        self.history: list[RecordHistory] = []
        """Every record read so far."""
        self.failures: list[Failure] = []
        """Every document that reached the destination."""
        self.invocations = 0
        self._now = stream.clock.now
        self._enabled = settings.enabled
        self._matches_filters = compile_filters(settings.filters)
        self._readers: dict[Shard, _ShardReader] = {}
        self._finished_shards: set[Shard] = set()
        self._next_empty_poll_at = self._now()
        skipped_shards = stream.shards if settings.starting_position == "LATEST" else []
        self._start_positions = {shard: shard.trimmed_count + len(shard.entries) for shard in skipped_shards}

    @property
    def enabled(self) -> bool:
        return self._enabled

    @enabled.setter
    def enabled(self, enabled: bool) -> None:
        self._record_empty_polls()
        self._enabled = enabled

    def poll(self) -> list[Lane]:
        """Read new records, and return the lanes of the shards being read. A child shard waits for its parent."""
        self._record_empty_polls()
        if not self._enabled:
            return []
        for shard in self.stream.shards:
            if shard not in self._finished_shards and (shard.parent is None or shard.parent in self._finished_shards):
                self._read_shard(shard)
        return [lane for reader in self._readers.values() for lane in reader.lanes]

    def ready_lanes(self) -> list[Lane]:
        return [lane for lane in self.poll() if self._get_ready_time(lane) <= self._now()]

    def get_next_ready_time(self) -> float | None:
        """Return when a lane is next ready, or None if none can be before a write, a `report` or enabling."""
        ready_at = min(map(self._get_ready_time, self.poll()), default=math.inf)
        return max(ready_at, self._now()) if ready_at < math.inf else None

    def take(self, lane: Lane) -> Batch | None:
        """Return the next batch of `lane`, or None if it is not ready or all of its records have expired."""
        self._record_empty_polls()
        while self._enabled and self._get_ready_time(lane) <= self._now():
            batch = lane.pop_batch(self.settings.batch_size)
            self._expire_records(batch)
            if batch.records:
                batch.started_at, lane.in_flight_batch = self._now(), batch
                return batch
            self._flush_abandoned(lane)
        return None

    def report(self, batch: Batch, outcome: Outcome) -> None:
        """Apply the `outcome` of the invocation for `batch`. Call it at the time that the invocation ends."""
        lane, records = batch.lane, batch.records
        if lane.in_flight_batch is not batch:
            raise ValueError("This batch is not in flight. Call `report` once for each batch that `take` returns.")
        self._record_empty_polls()
        lane.in_flight_batch = None
        acknowledged_count = len(records) if outcome.kind == "returned" else None
        if outcome.kind == "returned" and self.settings.partial_responses:
            sequence_numbers = [record.entry.sequence_number for record in records]
            acknowledged_count = count_acknowledged(outcome.payload, sequence_numbers)
        self._record_invocation(batch, outcome, acknowledged_count or 0)

        can_bisect = acknowledged_count is None or self.assumptions.bisects_at_first_record
        if outcome.kind in ("throttled", "lost"):
            self._schedule_retry(batch)
        elif acknowledged_count:
            acknowledged, remaining = records[:acknowledged_count], records[acknowledged_count:]
            self._settle_records(acknowledged, "acknowledged")
            self._requeue_parts(batch, [remaining], batch.checkpointed_records + acknowledged)
        elif self.settings.bisect and len(records) > 1 and can_bisect:
            middle = len(records) // 2
            self._requeue_parts(batch, [records[:middle], records[middle:]], checkpointed=[])
        else:
            batch.failure_count += 1
            if self.settings.retry_attempts is None or batch.failure_count <= self.settings.retry_attempts:
                self._schedule_retry(batch)
            else:
                payload = batch.checkpointed_records + records if self.assumptions.payload_has_whole_batch else records
                lane.abandoned_batches.append(AbandonedBatch(records, payload, batch.failure_count, outcome))
        self._flush_abandoned(lane)

    def _get_ready_time(self, lane: Lane) -> float:
        if lane.in_flight_batch or not (lane.queued_records or lane.retry_batches):
            return math.inf
        if lane.retry_batches or len(lane.queued_records) >= self.settings.batch_size:
            return lane.backoff_until
        return max(lane.backoff_until, lane.queued_records[0].entry.arrived_at + self.settings.batching_window)

    def _read_shard(self, shard: Shard) -> None:
        if shard not in self._readers:
            lanes = [Lane(shard, number) for number in range(self.settings.parallelization_factor)]
            self._readers[shard] = _ShardReader(self._start_positions.get(shard, 0), lanes)
        reader = self._readers[shard]
        if records := list(map(RecordHistory, shard.entries[max(0, reader.position - shard.trimmed_count) :])):
            reader.position = shard.trimmed_count + len(shard.entries)
            self.history += records
            for record in records:
                if not self.settings.filters or self._matches_filters(record.entry.record):
                    reader.lanes[record.entry.key_hash % 2**32 % len(reader.lanes)].queued_records.append(record)
                else:
                    self._settle_records([record], "filtered")
            reader.uncounted_records += records
        if reader.uncounted_records and self._is_polling(reader):
            self._put_metric("PolledEventCount", len(reader.uncounted_records))
            if self.settings.filters:
                filtered_count = sum(record.fate == "filtered" for record in reader.uncounted_records)
                self._put_metric("FilteredOutEventCount", filtered_count)
            reader.uncounted_records.clear()
        if shard.children and not any(lane.queued_records or lane.is_blocked for lane in reader.lanes):
            self._finished_shards.add(shard)
            del self._readers[shard]

    def _is_polling(self, reader: _ShardReader) -> bool:
        return self.assumptions.polls_while_blocked or not any(lane.is_blocked for lane in reader.lanes)

    def _expire_records(self, batch: Batch) -> None:
        """Age is checked per record, so the newer records of `batch` are still delivered."""
        self._settle_records(self._pop_older_than(batch, RETENTION_SECONDS), "trimmed")
        if self.settings.max_record_age and (expired := self._pop_older_than(batch, self.settings.max_record_age)):
            self._flush_abandoned(batch.lane, force=True)
            self._send_to_destination(batch.lane, [AbandonedBatch(expired, expired, batch.failure_count, None)])

    def _pop_older_than(self, batch: Batch, age_seconds: float) -> list[RecordHistory]:
        count = bisect_right(batch.records, self._now() - age_seconds, key=lambda record: record.entry.arrived_at)
        expired, batch.records = batch.records[:count], batch.records[count:]
        return expired

    def _schedule_retry(self, batch: Batch) -> None:
        delay = self.assumptions.first_backoff * 2 ** min(batch.backoff_count, 64)
        batch.backoff_count += 1
        batch.lane.backoff_until = self._now() + min(delay, self.assumptions.max_backoff)
        batch.lane.retry_batches.appendleft(batch)

    def _requeue_parts(self, batch: Batch, parts: list[list[RecordHistory]], checkpointed: list[RecordHistory]) -> None:
        failure_count = 0 if self.assumptions.shortening_resets_retries else max(1, batch.failure_count)
        for part in filter(None, reversed(parts)):
            batch.lane.retry_batches.appendleft(Batch(batch.lane, part, failure_count, 0, checkpointed))

    def _flush_abandoned(self, lane: Lane, *, force: bool = False) -> None:
        if force or not (self.assumptions.merges_failures and lane.retry_batches):
            batches, lane.abandoned_batches = lane.abandoned_batches, []
            self._send_to_destination(lane, batches)

    def _send_to_destination(self, lane: Lane, batches: list[AbandonedBatch]) -> None:
        records = [record for batch in batches for record in batch.records]
        if not records:
            return
        if self.settings.destination:
            failure = build_failure(batches, self.settings, self.stream, lane.shard.id, len(self.failures))
            for _ in range(self.assumptions.destination_attempts):
                try:
                    if self.on_failure:
                        self.on_failure(failure)
                except DestinationUnavailable:
                    continue
                self.failures.append(failure)
                self._put_metric("OnFailureDestinationDeliveredEventCount", len(records))
                self._settle_records(records, "abandoned")
                return
            self.metrics.put_function_metric("DestinationDeliveryFailures", self.settings.function_arn, self._now(), 1)
        self._put_metric("DroppedEventCount", len(records))
        self._settle_records(records, "dropped")

    def _settle_records(self, records: Iterable[RecordHistory], fate: RecordStatus) -> None:
        now = self._now()
        for record in records:
            record.fate, record.settled_at = fate, now

    def _record_invocation(self, batch: Batch, outcome: Outcome, acknowledged_count: int) -> None:
        self._put_metric("InvokedEventCount", len(batch.records), batch.started_at, published_at=self._now())
        self._put_metric("FailedInvokeEventCount", len(batch.records) - acknowledged_count)
        if outcome.kind != "throttled":
            self.invocations += 1
            for record in batch.records:
                record.deliveries.append(batch.started_at)
        if outcome.kind != "throttled" or self.assumptions.iterator_age_when_throttled:
            arn = self.settings.function_arn
            age_ms = (batch.started_at - batch.records[-1].entry.arrived_at) * 1000
            self.metrics.put_function_metric("IteratorAge", arn, batch.started_at, age_ms, published_at=self._now())

    def _record_empty_polls(self) -> None:
        """Record a PolledEventCount of 0 for each minute since the last call. An alarm has no finer resolution.

        It uses the current state for those minutes, so call it before `enabled` or a lane's batch changes.
        """
        while self._next_empty_poll_at <= self._now():
            if self._enabled and (not self._readers or any(map(self._is_polling, self._readers.values()))):
                self._put_metric("PolledEventCount", 0, self._next_empty_poll_at)
            self._next_empty_poll_at += 60

    def _put_metric(self, name: str, value: int, time: float | None = None, published_at: float = 0) -> None:
        if self.settings.metrics:
            dimensions = {"EventSourceMappingUUID": self.settings.uuid}
            time = self._now() if time is None else time
            self.metrics.put("AWS/Lambda", name, dimensions, time, value, published_at)
