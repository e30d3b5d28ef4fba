"""The live path: from a batch of stream records to Lambda's checkpoint."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

from ..clock import Backoff
from ..dispatch.dispatcher import BatchDispatcher
from ..dispatch.entry_sender import MAX_INLINE_DRAIN_COUNT, EntrySender
from ..dispatch.function_timeout import FunctionTimeout
from ..dispatch.invoker import FunctionState, Invoker
from ..dispatch.ordering import OrderingKeyResolver, select_drainable_sequences, select_probe_sequence
from ..dispatch.policy import DispatchPolicy
from ..dispatch.rate_limiter import RateLimiter
from ..dispatch.result_recorder import RETRY_BACKOFF
from ..dispatch.task import BatchResult, DeliveryResult, DeliveryTask, StopReason
from ..model.errors import BLOCKED_CAUSE, Cause
from ..model.protocol import Delivery, OrderBy, build_checkpoint_response, build_event_fields
from ..model.record import StreamRecord
from ..ports import REPLAY_TRIGGER_SECONDS, ReplayTrigger
from ..settings import Metric, RelaySettings
from ..store import DeadLetter, LeaseResult, SequenceState, create_lease, is_collection_id
from ..wiring import Dependencies
from .checkpoint import plan_checkpoint
from .compaction import compact_by_key
from .deadlines import Deadlines, compute_deadlines
from .gate import BatchGate
from .outage_reporter import OutageReporter

T = TypeVar("T")

_STORE_BACKOFF = Backoff(0.1, 5)
_FAILURE_CONCURRENCY = 8
# While records are overdue, failed delivery may use a fifth of the time. The remainder is for parking.
_PARKING_SECONDS_PER_DELIVERY_SECOND = 4


class StoreUnavailableError(Exception):
    """The relay cannot continue without the dead-letter store. The batch stays in the stream."""


class ConcurrencyLimitError(Exception):
    """The relay releases its unit of concurrency to the function. Lambda splits the batch, which uses no retry."""


class RelayProcessor:
    """Lives as long as its process. Its state between invocations is an optimization, which correctness never needs."""

    def __init__(
        self, settings: RelaySettings, dependencies: Dependencies, trigger: ReplayTrigger, relay_name: str
    ) -> None:
        self._settings = settings
        self._relay_name = relay_name
        self._clock, self._telemetry, self._store, self._table, self._function, self._item_filter = dependencies
        self._delivery = Delivery(settings.delivery)
        self._timeout = FunctionTimeout(self._function, settings.function_timeout, self._telemetry)
        self._state = FunctionState(self._timeout, settings.batch_size, settings.max_blocking_time)
        self._reporter = OutageReporter(self._state.breaker, self._store, trigger, self._clock, self._telemetry)
        self._partition_key = settings.partition_key
        self._park_only_until = 0.0

    def process_batch(self, event: Any, remaining_seconds: float) -> dict[str, Any]:
        records = list(map(StreamRecord, event["Records"]))
        if self._item_filter:
            records = list(self._item_filter.filter_records(records))
        if not records:
            return build_checkpoint_response(None)
        started_at = self._clock.now()
        deadlines = compute_deadlines(
            records,
            started_at,
            remaining_seconds,
            max_record_age=self._settings.max_record_age,
            wait_seconds=self._timeout.compute_wait_seconds(remaining_seconds),
        )
        resolver = self._create_resolver(records, deadlines)
        gate = BatchGate(self._store, self._clock, deadlines, records[0].created_at)
        find_blocked = partial(self._store.blocked_keys.find_blocked, resolver.candidate_ids, self._relay_name)
        states = self._retry_until_deadline(lambda: gate.read_when_open(find_blocked), deadlines)
        if gate.is_redelivering:
            return build_checkpoint_response(records[0].sequence_number)
        is_gate_open = partial(self._retry_until_deadline, gate.is_open, deadlines)
        states = self._prepare_sequences(states, resolver, deadlines, is_gate_open)
        tasks, blocked_keys = resolver.build_tasks(states)
        if self._delivery is Delivery.LATEST_STATE:
            tasks = compact_by_key(tasks, blocked_keys)

        policy = DispatchPolicy(
            build_event_fields(self._delivery, is_replay=False, order_by=resolver.list_live_attributes()),
            is_live=True,
            retry_deadline=deadlines.retry,
            blocking_origin=min(records[0].created_at, started_at) if self._reporter.may_park_outage else math.inf,
            is_gate_open=is_gate_open,
        )
        dispatcher = self._create_dispatcher(policy, deadlines)
        batch = self._dispatch(dispatcher, tasks, blocked_keys, deadlines)
        parked, response = self._settle(batch, blocked_keys, deadlines, len(records), dispatcher.invoker, gate)

        due_before = self._clock.now() + REPLAY_TRIGGER_SECONDS
        has_due_sequences = any(dead_letter.cause is not BLOCKED_CAUSE for dead_letter in parked) or any(
            state.is_active and (state.due_at <= due_before or not state.dead_letter_count) for state in states.values()
        )
        self._reporter.report(started_at, parked, has_due_sequences=has_due_sequences)
        return response

    def _create_resolver(self, records: list[StreamRecord], deadlines: Deadlines) -> OrderingKeyResolver:
        if not self._partition_key and len(records[0].keys) > 1:
            self._partition_key = next(iter(self._retry_until_deadline(self._table.get_key_types, deadlines)))
        return OrderingKeyResolver(
            records, self._partition_key, self._delivery, OrderBy(self._settings.order_by), self._clock.now()
        )

    def _prepare_sequences(
        self,
        states: dict[str, SequenceState],
        resolver: OrderingKeyResolver,
        deadlines: Deadlines,
        is_gate_open: Callable[[], bool],
    ) -> dict[str, SequenceState]:
        """Return `states` as they are after draining the short sequences and updating dirty items."""
        if not states:
            return states
        self._retry_until_deadline(self._check_store_owner, deadlines)
        # If every key is blocked, only a dead letter can show that an outage has ended.
        breaker = self._state.breaker
        needs_probe = breaker.is_open and self._clock.now() - breaker.last_failure_at >= RETRY_BACKOFF.max_seconds
        select_sequences = select_probe_sequence if needs_probe else select_drainable_sequences
        if self._clock.now() >= breaker.retry_at and (drainable_ids := select_sequences(states.values())):
            try:
                if not self._store.backlog.is_paused():
                    states = self._drain_sequences(states, drainable_ids, resolver, deadlines, is_gate_open)
            except Exception as error:  # They stay blocked, and replay drains them.
                self._telemetry.log_error("draining a sequence", error)
        records = resolver.find_records_bypassing_sequence(states)
        if changes := [DeadLetter.create_dirty(record, BLOCKED_CAUSE) for record in records]:
            states |= self._retry_until_deadline(lambda: self._store.update_dirty_items(changes), deadlines)
        return states

    def _drain_sequences(
        self,
        states: dict[str, SequenceState],
        sequence_ids: list[str],
        resolver: OrderingKeyResolver,
        deadlines: Deadlines,
        is_gate_open: Callable[[], bool],
    ) -> dict[str, SequenceState]:
        """Return `states` as they are after draining `sequence_ids`."""
        sequence_ids = self._store.ownership.select_guarded(
            (states[key] for key in sequence_ids), self._relay_name, is_store_external=self._settings.is_store_external
        )
        lease = create_lease(deadlines.relay_timeout + self._timeout.get_seconds() - deadlines.wait_seconds)
        claimed = self._store.claim(sequence_ids, lease, only_due=True, retry_before=self._clock.now())
        order_by = resolver.list_replay_attributes(sequence_ids)
        fields = build_event_fields(Delivery.EVERY_CHANGE, is_replay=True, order_by=order_by)
        policy = DispatchPolicy(fields, is_gate_open=is_gate_open)
        invoke_until = min(deadlines.invoke, self._clock.now() + self._settings.max_blocking_time)
        dispatcher = self._create_dispatcher(policy, deadlines._replace(invoke=invoke_until))
        sender = EntrySender(dispatcher, self._store, self._telemetry, lease, failures={})
        claimed_ids = [state.sequence_id for state in claimed]
        try:
            sender.drain(claimed, round_size=MAX_INLINE_DRAIN_COUNT)
        finally:
            running_until, is_outage = dispatcher.invoker.running_until, self._state.breaker.is_open
            results = {
                key: LeaseResult(
                    sender.failures.get(key),
                    running_until=running_until.get(key, 0),
                    failed_in_outage=is_outage and sender.failures.get(key, BLOCKED_CAUSE).may_be_outage,
                )
                for key in claimed_ids
            }
            released = self._store.release(lease, results)
        return {key: state for key, state in states.items() if key not in claimed_ids} | released

    def _create_dispatcher(self, policy: DispatchPolicy, deadlines: Deadlines) -> BatchDispatcher:
        invoker = Invoker(
            self._function,
            self._state,
            self._clock,
            wait_seconds=deadlines.wait_seconds,
            deadline=deadlines.invoke,
        )
        max_rate = self._settings.max_rate
        policy = policy._replace(
            concurrency=self._settings.fan_out,
            failure_concurrency=_FAILURE_CONCURRENCY,
            always_detaches=True,
            rate_limiter=RateLimiter(max_rate, self._store, self._clock, self._telemetry) if max_rate else None,
        )
        return BatchDispatcher(invoker, policy, self._clock, self._telemetry)

    def _dispatch(
        self, dispatcher: BatchDispatcher, tasks: list[DeliveryTask], blocked_keys: set[str], deadlines: Deadlines
    ) -> BatchResult:
        started_at = self._clock.now()
        if deadlines.overdue_at <= started_at < self._park_only_until:
            return BatchResult(list(map(DeliveryResult, tasks)), stop_reason=StopReason.OUT_OF_TIME)
        batch = dispatcher.dispatch(tasks, blocked_keys)
        now = self._clock.now()
        if batch.stop_reason is not StopReason.FINISHED and started_at >= deadlines.overdue_at:
            self._park_only_until = now + _PARKING_SECONDS_PER_DELIVERY_SECOND * (now - started_at)
        return batch

    def _settle(
        self,
        batch: BatchResult,
        blocked_keys: set[str],
        deadlines: Deadlines,
        record_count: int,
        invoker: Invoker,
        gate: BatchGate,
    ) -> tuple[list[DeadLetter], dict[str, Any]]:
        """Park what cannot wait in the stream. Return what was parked, and the response to Lambda."""
        # A single record cannot be split, so it is parked instead.
        can_split = batch.stop_reason is StopReason.ACCOUNT_CONCURRENCY_EXCEEDED and record_count > 1
        now = self._clock.now()
        # Lambda would redeliver immediately, while a detached invocation may be running or a key has to wait.
        must_wait = bool(invoker.running_until) or (
            batch.stop_reason is not StopReason.FINISHED and any(result.retry_at > now for result in batch.results)
        )
        park_all = batch.stop_reason is StopReason.BLOCKED_TOO_LONG or now >= deadlines.overdue_at or must_wait
        outage = batch.rejection or (self._state.breaker.last_cause if self._state.breaker.is_open else None)
        to_park, to_redeliver = plan_checkpoint(
            batch, blocked_keys, outage, park_all=park_all, must_advance=not can_split
        )
        dead_letters = [self._build_dead_letter(result.task, cause, invoker) for result, cause in to_park]
        unparked_ids = self._park(dead_letters, deadlines, gate)
        parked = [pair for pair, letter in zip(to_park, dead_letters, strict=True) if id(letter) not in unparked_ids]
        unparked = [pair for pair, letter in zip(to_park, dead_letters, strict=True) if id(letter) in unparked_ids]
        applied_count = len(batch.results) - len(to_park) - len(to_redeliver)
        self._report(parked, applied_count, compacted_count=record_count - len(batch.results))

        stored = [dead_letter for dead_letter in dead_letters if id(dead_letter) not in unparked_ids]
        unsettled = [result for result, _ in unparked] + to_redeliver
        if not unsettled:
            return stored, build_checkpoint_response(None)
        first_task = unsettled[0].task
        if unsettled[0] is not batch.results[0] or gate.is_redelivering:
            return stored, build_checkpoint_response(first_task.checkpoint or first_task.record.sequence_number)
        if to_park:
            raise StoreUnavailableError(
                f"Failed to write {len(to_park)} dead letters to table {self._settings.store}, starting at sequence "
                f"number {first_task.record.sequence_number}. The preceding log lines have the error."
            )
        raise ConcurrencyLimitError("The account has no concurrency available for the function. Raise its limit.")

    def _build_dead_letter(self, task: DeliveryTask, cause: Cause, invoker: Invoker) -> DeadLetter:
        if self._delivery is Delivery.LATEST_STATE and cause is not BLOCKED_CAUSE:
            dead_letter = DeadLetter.create_dirty(task.record, cause)
        else:
            partition_key = self._partition_key if is_collection_id(task.key) else None
            dead_letter = DeadLetter.create_ordered(task.record, cause, partition_key)
        return dead_letter._replace(
            running_until=invoker.running_until.get(task.key, 0),
            failed_in_outage=self._state.breaker.is_open and cause.may_be_outage,
        )

    def _park(self, dead_letters: list[DeadLetter], deadlines: Deadlines, gate: BatchGate) -> set[int]:
        """Store as many of `dead_letters` as the deadline allows, and return the `id` of each of the others."""
        unparked = {id(dead_letter): dead_letter for dead_letter in dead_letters}

        def park_remaining() -> None:
            self._check_store_owner()
            if not gate.may_park():
                return
            for stored in self._store.park_incrementally(list(unparked.values())):
                for dead_letter in stored:
                    del unparked[id(dead_letter)]
                if self._clock.now() >= deadlines.store or (unparked and not gate.may_park()):
                    return

        try:
            if dead_letters:
                self._retry_until_deadline(park_remaining, deadlines)
        except StoreUnavailableError:
            self._telemetry.log("ERROR", "out of time to park", records=len(unparked))
        return set(unparked)

    def _check_store_owner(self) -> None:
        if self._settings.is_store_external:
            self._store.ownership.check(self._settings.name)

    def _retry_until_deadline(self, call: Callable[[], T], deadlines: Deadlines) -> T:
        """Retry `call` for the whole invocation, because Lambda's own retries could be exhausted within seconds."""
        error_type = ""
        for _ in self._clock.iter_attempts(_STORE_BACKOFF, deadlines.store - self._clock.now()):
            try:
                return call()
            except Exception as error:
                self._telemetry.log_error("dead-letter store", error)
                error_type = type(error).__name__
        raise StoreUnavailableError(
            f"Requests to table {self._settings.store} failed until the relay's deadline: {error_type}."
        )

    def _report(self, parked: Sequence[tuple[DeliveryResult, Cause]], applied_count: int, compacted_count: int) -> None:
        for result, cause in parked:
            if cause is result.cause:
                record = result.task.record
                self._telemetry.log_record_failure(record.item_id, record.sequence_number, "parked", cause)
        blocked_count = sum(cause is BLOCKED_CAUSE for _, cause in parked)
        counts = {Metric.APPLIED: applied_count, Metric.FOLDED: compacted_count}
        self._telemetry.emit_counts(counts | {Metric.PARKED: len(parked) - blocked_count, Metric.HELD: blocked_count})
