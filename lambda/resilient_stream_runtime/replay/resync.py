"""The steps of the resync state machine."""

import json
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ..clock import Backoff, Clock
from ..dispatch.task import KeyResults
from ..model.chunks import chunk_by_count
from ..model.errors import NOT_RECEIVED, Cause, CauseKind
from ..model.filters import compile_filters
from ..model.item_filter import ItemFilter
from ..model.item_ids import InvalidKey, format_item_id, parse_keys
from ..model.protocol import Delivery
from ..model.record import build_filter_input
from ..model.values import Image
from ..ports import Deployment, SourceTable
from ..resync import MAX_IDS
from ..settings import Metric, ReplaySettings
from ..store import DeadLetter, DeadLetterStore, Segment, SegmentConflictError, sum_segments
from ..telemetry import Telemetry
from .invoker import MAX_BATCH_SIZE, ReplayInvoker
from .redelivery.reconciler import ItemReconciler, Snapshot
from .redelivery.synthetic_records import DirtyItem
from .requests import FinishResync, PlanResync, ResyncStep, to_event

_PAGE_SIZE = 500
_MAX_PAGE_KEY_BYTES = 250_000  # The keys of a page are saved in one row.
_MAX_FAILED_PAGE_ATTEMPTS = 10
_PAGE_BACKOFF = Backoff(10, 60)
_CONCURRENCY_LIMIT_WAIT_SECONDS = 30
_PAUSED_WAIT_SECONDS = 300
_STOPPED_AFTER_SECONDS = 3600
_RESUMABLE_SECONDS = 14 * 86400

_STOPPED = Cause(CauseKind.UNTRIED, "ResyncStopped", "a resync stopped while it was delivering this item")

_INPUT_HELP = (
    f'Start a resync with {{}}, {{"ids": [up to {MAX_IDS} item ids]}} or {{"run": "name of a run to resume"}}.'
)


class InvalidResync(Exception):
    """The one error that the state machine does not retry."""


@dataclass
class ResyncRunner:
    _settings: ReplaySettings
    _invoker: ReplayInvoker
    _reconciler: ItemReconciler
    _deployment: Deployment
    _store: DeadLetterStore
    _table: SourceTable
    _item_filter: ItemFilter | None
    _clock: Clock
    _telemetry: Telemetry

    def handle(self, request: PlanResync | ResyncStep | FinishResync) -> dict[str, Any]:
        if isinstance(request, PlanResync):
            return self.plan(request)
        return to_event(self.run_step(request)) if isinstance(request, ResyncStep) else self.finish(request)

    def plan(self, request: PlanResync) -> dict[str, Any]:
        """Return one task per segment."""
        options, run, segment_count = request.input, request.execution, request.segments
        if self._settings.delivery != Delivery.LATEST_STATE:
            raise InvalidResync("Resync needs Delivery.LATEST_STATE.")
        if not isinstance(options, dict) or len(options) > 1 or set(options) - {"ids", "run"}:
            raise InvalidResync(_INPUT_HELP)
        if "run" in options:
            run = str(options["run"])[:80]
            if (saved := next(self._store.segments.load_all(run), None)) is None:
                raise InvalidResync(f"There is no unfinished run named {run!r}. {_INPUT_HELP}")
            segment_count = saved.total_segments
        elif "ids" in options:
            segment_count = 1
            keys = self._parse_ids(options["ids"])
            if self._store.segments.load(run, 0) is None:
                segment = Segment(run, 0, 1, self._invoker.started_at, keys, is_scan_complete=True, scanned=len(keys))
                self._store.segments.save(segment._replace(absent=self._count_absent(keys)))
        rate = request.items_per_second / min(segment_count, request.concurrency)
        steps = [ResyncStep(run, number, segment_count, rate) for number in range(segment_count)]
        return {"run": run, "tasks": list(map(to_event, steps))}

    def _parse_ids(self, ids: Any) -> list[Image]:
        if not isinstance(ids, list) or len(ids) > MAX_IDS:
            raise InvalidResync(_INPUT_HELP)
        key_types, matches_filters = self._table.get_key_types(), self._build_key_filter()
        keys_by_id = {}
        for index, value in enumerate(ids):
            try:
                keys = parse_keys(value, key_types)
            except InvalidKey as error:  # Lambda logs the message.
                raise InvalidResync(f"ids[{index}] {error.reason}") from None
            keys_by_id[format_item_id(keys)] = keys
        matching_keys = list(filter(matches_filters, keys_by_id.values()))
        if len(json.dumps(matching_keys)) > 1.5 * _MAX_PAGE_KEY_BYTES:
            raise InvalidResync("These ids are too long for one resync. Send fewer at a time.")
        return matching_keys

    def _count_absent(self, keys: list[Image]) -> int:
        items = {format_item_id(item_keys): DirtyItem(item_keys, 0) for item_keys in keys}
        return len(keys) - sum(len(snapshot.images) for _, snapshot in self._reconciler.read_in_chunks(items))

    def _build_key_filter(self) -> Callable[[Image], bool]:
        """With an item filter, any listed id may be sent: an item that does not match is sent as a delete."""
        if self._item_filter:
            return lambda _keys: True
        matches = compile_filters(self._deployment.read_filter_patterns())
        return lambda keys: matches(build_filter_input(keys))

    def run_step(self, step: ResyncStep) -> ResyncStep:
        """Process one segment until it is done or the deadline is reached."""
        segment = self._store.segments.load(step.run, step.segment)
        segment = segment or Segment(step.run, step.segment, step.segments, self._invoker.started_at)
        if segment.is_done:
            return step._replace(done=True)
        if segment.leased_until > self._clock.now():  # A step that crashed may have left the function running.
            return step._replace(wait_seconds=math.ceil(segment.leased_until - self._clock.now()))

        key_names, matches_filters = list(self._table.get_key_types()), self._build_key_filter()
        segment = segment._replace(leased_until=self._invoker.create_lease().expires_at)
        while not segment.is_done and self._invoker.has_time and not self._is_paused():
            snapshot = None
            if not segment.pending:
                segment, snapshot = self._scan_page(segment, key_names, matches_filters)
            segment = self._deliver_page(self._save_pending_keys(segment), snapshot)
        self._store.segments.save(segment._replace(leased_until=0, updated_at=self._clock.now()))
        self._telemetry.log(
            "INFO", "resync progress", run=segment.run, segment=segment.number, **sum_segments([segment])
        )
        return step._replace(done=segment.is_done, wait_seconds=self._compute_wait_seconds())

    def _is_paused(self) -> bool:
        return self._store.gate.read_if_outdated().paused_at > 0

    def _compute_wait_seconds(self) -> int:
        if self._is_paused():
            return _PAUSED_WAIT_SECONDS
        wait_seconds = _CONCURRENCY_LIMIT_WAIT_SECONDS if self._invoker.hit_concurrency_limit else 0
        return max(wait_seconds, math.ceil(self._invoker.state.breaker.retry_at - self._clock.now()))

    def _save_pending_keys(self, segment: Segment) -> Segment:
        return self._store.segments.save(segment._replace(updated_at=self._clock.now()))

    def _scan_page(
        self, segment: Segment, key_names: list[str], matches_filters: Callable[[Image], bool]
    ) -> tuple[Segment, Snapshot]:
        limit = _PAGE_SIZE if self._invoker.batch_size == MAX_BATCH_SIZE else self._invoker.batch_size
        self._invoker.throttle(0)
        version = self._reconciler.compute_read_version()
        images, cursor = self._table.scan(segment.number, segment.total_segments, segment.cursor, limit)
        pending, images_by_id = [], {}
        key_bytes, scanned = 0, segment.scanned
        for image in images:
            keys = {name: image[name] for name in key_names}
            scanned += 1
            if matches_filters(keys) and (not self._item_filter or self._item_filter.matches(keys, image)):
                pending.append(keys)
                images_by_id[format_item_id(keys)] = image
                key_bytes += len(json.dumps(keys))
            if key_bytes > _MAX_PAGE_KEY_BYTES:
                cursor = keys
                break
        self._invoker.throttle(len(images))
        segment = segment._replace(pending=pending, cursor=cursor, is_scan_complete=not cursor, scanned=scanned)
        return segment, Snapshot(images_by_id, version)

    def _deliver_page(self, segment: Segment, snapshot: Snapshot | None) -> Segment:
        invoker = self._invoker
        items = {format_item_id(keys): DirtyItem(keys, segment.version_floor) for keys in segment.pending}

        def reconcile_batch(item_ids: list[str]) -> KeyResults:
            if snapshot is None:
                invoker.throttle(len(item_ids))
            return self._reconciler.reconcile_items({item_id: items[item_id] for item_id in item_ids}, snapshot)

        can_retry = segment.failed_page_attempts < _MAX_FAILED_PAGE_ATTEMPTS
        item_ids = list(items)
        if can_retry and segment.failed_page_attempts:  # One item is the probe.
            item_ids = [item_ids[segment.failed_page_attempts * len(item_ids) // _MAX_FAILED_PAGE_ATTEMPTS]]
        results = KeyResults()
        for batch_results in invoker.map_concurrently(
            reconcile_batch, list(chunk_by_count(item_ids, invoker.batch_size))
        ):
            results.update(batch_results)
        applied, failed = results.applied, results.failed
        segment = segment._replace(
            version_floor=max((item.version for item in items.values()), default=segment.version_floor)
        )

        # During an outage, continuing would park the whole table. A page is parked only after it has been retried.
        failing_since = max(invoker.started_at, invoker.state.breaker.last_success_at)
        is_outage = invoker.state.breaker.is_open or any(cause.at == NOT_RECEIVED for cause in failed.values())
        is_outage = is_outage or segment.failed_page_attempts > 0  # The circuit breaker is new in each step.
        if can_retry and is_outage and failed and not applied and not invoker.running_until:
            delay_seconds = self._clock.apply_jitter(_PAGE_BACKOFF.compute_delay(self._clock.now() - failing_since))
            delay_seconds = max(delay_seconds, _get_longest_retry_after(results))
            self._clock.sleep(max(0, min(delay_seconds, invoker.deadline - self._clock.now())))
            return segment._replace(failed_page_attempts=segment.failed_page_attempts + 1)

        self._store.park(
            DeadLetter.create_dirty_from_keys(items[key].keys, items[key].version, cause)._replace(
                running_until=invoker.running_until.pop(key, 0),
                failed_in_outage=is_outage and not applied and cause.may_be_outage,
            )
            for key, cause in failed.items()
        )
        self._telemetry.emit_counts({Metric.RESYNCED: len(applied), Metric.PARKED: len(failed)})
        return segment._replace(
            pending=[item.keys for item_id, item in items.items() if item_id not in applied and item_id not in failed],
            failed_page_attempts=0,
            synced=segment.synced + len(applied),
            parked=segment.parked + len(failed),
        )

    def finish(self, request: FinishResync) -> dict[str, Any]:
        finished = [segment for segment in self._store.segments.load_all(request.run) if segment.is_done]
        for segment in finished:
            self._store.segments.delete(segment)
        return {"run": request.run, **sum_segments(finished)}


def _get_longest_retry_after(results: KeyResults) -> float:
    return max(cause.retry_after_seconds for cause in results.failed.values())


def park_stopped_pages(store: DeadLetterStore, now: float) -> None:
    """An execution that was stopped during a page may have left stale data in the sink. Replay finishes that page."""
    for segment in store.segments.load_all():
        idle_seconds = now - max(segment.updated_at, segment.leased_until)
        if segment.pending and idle_seconds > _STOPPED_AFTER_SECONDS:
            store.park(
                DeadLetter.create_dirty_from_keys(keys, segment.version_floor, _STOPPED) for keys in segment.pending
            )
            try:
                store.segments.save(segment._replace(pending=(), parked=segment.parked + len(segment.pending)))
            except SegmentConflictError:
                continue
        elif idle_seconds > _RESUMABLE_SECONDS:
            store.segments.delete(segment)
