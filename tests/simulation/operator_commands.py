"""The operator of a randomized run, who redelivers, pauses live delivery and edits records while writes continue."""

import math
from functools import partial

from resilient_stream_runtime import Change, Delivery
from resilient_stream_runtime.replay import requests
from resilient_stream_runtime.replay.commands.pause import InvalidPause

from .operator_invariants import RedeliveryRequest, build_edited_record, get_partition_key

_SCHEDULE_SECONDS = 60
_RETRY_SECONDS = 20
_MAX_REDELIVERY_COUNT = 2
_MAX_START_ATTEMPTS = 3
_MIN_REAL_RECORD_AGE = 3600
RELAY_OUTAGES = frozenset({"long relay outage", "long store outage"})
# With any other status, the request has replaced nothing.
_REPLACED_STATUSES = ("healed", "failing", "draining", "unfinished", "rewound")


class Operator:
    """Stays within the documented limits of the commands, which follow from the run's `fault_names`."""

    def __init__(self, simulator, fault_names, concurrency_limit):
        self._simulator = simulator
        self._random = simulator.random
        self._concurrency_limit = 0 if concurrency_limit == math.inf else concurrency_limit
        # The commands compare the account's concurrency with the number of shards, which a split raises later.
        self._can_close_gate = not (self._concurrency_limit and "shard split" in fault_names)
        # Only a relay that runs can report a live position before `since`.
        self._can_relays_report = not self._concurrency_limit and RELAY_OUTAGES.isdisjoint(fault_names)
        # With the original ids, such a handler would apply only the changes that LATEST_STATE has compacted away.
        self._requires_new_event_ids = simulator.sink.deduplicates and "deploy of another delivery" in fault_names
        self._redelivery_count = 0
        self._is_redelivering = False
        self._resume_at = None

    def _send_request(self, event, on_exit, **options):
        simulator = self._simulator
        process = simulator.start_replay_function(event, simulator.sample_clock_skew(), **options)
        simulator.call_on_exit(process, on_exit)
        return process

    def _schedule_after(self, seconds, action):
        self._simulator.schedule(self._simulator.time + max(0, seconds), action)

    def check_gate(self):
        """Keep the schedule running during a redelivery, and end a pause that a late commit has restored."""
        simulator = self._simulator
        redelivery = simulator.store.redeliveries.load()
        is_unfinished = redelivery is not None and not redelivery.scan.is_done
        if is_unfinished:
            simulator.start_scheduled_run(simulator.sample_clock_skew())
        if self._resume_at and simulator.time > self._resume_at and self._is_paused():
            self._resume()
        if simulator.has_scheduled_actions:
            self._schedule_after(_SCHEDULE_SECONDS, self.check_gate)

    # `redeliver`.

    def start_redelivery(self, item_ids):
        if not self._is_redelivering and self._redelivery_count < _MAX_REDELIVERY_COUNT:
            self._redelivery_count += 1
            self._is_redelivering = True
            self._plan_redelivery(item_ids)

    def _plan_redelivery(self, item_ids):
        simulator, rng = self._simulator, self._random
        written = simulator.invariants.list_changes()
        live_position = min((change.version for change in self._list_unsettled_changes()), default=math.inf)
        since = rng.choice(written[-rng.choice((3, 10, 40)) :]).version
        if not self._can_relays_report:
            since = min(since, live_position)
        simulator.event_counts["redeliver command with a time after the live position"] += since > live_position
        has_new_event_ids = self._requires_new_event_ids or rng.random() < 0.5
        keys = self._choose_keys(item_ids)
        request = RedeliveryRequest(since, keys, has_new_event_ids, simulator.tick(), written, live_position)
        self._request_redelivery(request, _MAX_START_ATTEMPTS)

    def _list_unsettled_changes(self):
        settled = {record.entry.sequence_number for record in self._simulator.poller.history if record.settled_at}
        return [change for change in self._simulator.invariants.list_changes() if change.sequence_number not in settled]

    def _choose_keys(self, item_ids):
        """Return none for all keys. Under PARTITION_KEY, the command widens an item to its partition key."""
        partition_keys = [*map(get_partition_key, item_ids)]
        ordering_keys = partition_keys if self._simulator.invariants.is_ordered_by_collection() else item_ids
        return self._random.choice(([], [], ordering_keys[:1], partition_keys))

    def _may_redeliver(self):
        """`redeliver` refuses to stop live delivery until `max_record_age`.

        Where 20 minutes represent 20 hours, the leases of a few crashed requests could last that long.
        """
        simulator = self._simulator
        if simulator.settings.delivery is Delivery.LATEST_STATE:
            return True
        is_drained = simulator.time > simulator.last_write_at and not self._list_unsettled_changes()
        return is_drained or (self._can_close_gate and simulator.max_record_age >= _MIN_REAL_RECORD_AGE)

    def _request_redelivery(self, request, attempt_count):
        if not self._may_redeliver():
            self._schedule_after(_SCHEDULE_SECONDS, partial(self._request_redelivery, request, attempt_count))
            return
        redeliveries = self._simulator.invariants.redeliveries

        def handle_response(process):
            if process.outcome == "returned":
                redeliveries.on_accepted(process)
                self._follow_redelivery(process)
            elif attempt_count > 1:
                self._schedule_after(_RETRY_SECONDS, partial(self._request_redelivery, request, attempt_count - 1))
            else:
                self._is_redelivering = False

        start = requests.StartRedelivery(
            request.since,
            self._simulator.build_sequence_ids(*request.keys),
            request.has_new_event_ids,
            concurrency_limit=self._concurrency_limit,
        )
        redeliveries.on_request(self._send_request(requests.to_event(start), handle_response), request)

    def _follow_redelivery(self, process):
        progress = process.result if process.outcome == "returned" else {"is_busy": True}
        if progress.get("is_done") or self._simulator.should_inject_fault("interrupted redeliver command"):
            self._is_redelivering = False
            return
        wait_seconds = progress.get("ready_at", 0) - self._simulator.time
        event = requests.to_event(requests.ContinueRedelivery())
        self._schedule_after(
            max(wait_seconds, _SCHEDULE_SECONDS if progress["is_busy"] else 1),
            partial(self._send_request, event, self._follow_redelivery),
        )

    # `pause --live`. A run has one at most.

    def start_pause(self, seconds):
        if self._resume_at is None and self._can_close_gate:
            self._resume_at = math.inf
            self._pause(seconds)

    def _pause(self, seconds):
        simulator = self._simulator

        def handle_response(process):
            if isinstance(process.result, InvalidPause):
                self._resume_at = simulator.time  # An earlier attempt may have taken effect.
                return
            if process.outcome != "returned":
                self._schedule_after(_RETRY_SECONDS, partial(self._pause, seconds))
                return
            simulator.pauses.on_pause_acknowledged()
            simulator.event_counts[f"pause longer than max_record_age={seconds > simulator.max_record_age}"] += 1
            self._resume_at = simulator.time + seconds
            self._schedule_after(seconds, self._resume)

        request = requests.Pause(live=True, concurrency_limit=self._concurrency_limit)
        self._send_request(requests.to_event(request), handle_response)

    def _resume(self):
        self._simulator.pauses.on_resume_requested()
        self._send_request(requests.to_event(requests.Resume()), lambda process: None)

    def _is_paused(self):
        store = self._simulator.store
        return store.gate.read().paused_at or store.backlog.is_paused()

    # `replay --record`.

    def start_edit(self):
        simulator = self._simulator
        states = [state for state in simulator.read_states().values() if state.ordered or state.abandoned]
        if not states or simulator.settings.delivery is Delivery.LATEST_STATE:
            return
        state = self._random.choice(states)
        record = next(simulator.store.entries.iter_all(state.sequence_id)).payload
        number, edits = Change(record).sequence_number, simulator.invariants.edits

        def handle_response(process):
            outcome = process.outcome == "returned" and process.result.get("outcomes", {}).get(state.sequence_id)
            if outcome and outcome["status"] in _REPLACED_STATUSES:
                edits.on_acknowledged(process, number)

        edits.on_request(number)
        request = requests.ReplaceRecord(state.sequence_id, state.etag, build_edited_record(record))
        self._send_request(requests.to_event(request), handle_response, may_supply_records=True)
