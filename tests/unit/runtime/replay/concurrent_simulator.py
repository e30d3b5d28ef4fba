"""A `Simulator` in which invocations overlap, and steps to set up sequences that replay has already attempted."""

from resilient_stream_runtime.ports import REPLAY_TRIGGER_MESSAGE
from resilient_stream_runtime.store.backend import Write
from resilient_stream_runtime.store.serialization import serialize_state
from resilient_stream_runtime.store.state import RetrySchedule
from tests.support.process import WAITING_LABEL
from tests.support.scenarios import ERROR_CAUSE, inject_failure, park_ordered, run_scheduled_replays
from tests.support.simulator import Simulator

LONG_DELAY = 80_000


class ConcurrentSimulator(Simulator):
    """`run_for` advances every process that has been started. No deployment is pending for the scheduler."""

    def __init__(self, delivery="EVERY_CHANGE", *, shard_count=1, style="record", **replay_settings):
        self._processes = []
        super().__init__(delivery, shard_count=shard_count, style=style)
        self.deploy_replay(**replay_settings)
        # A run records the deployment only if the store has a sequence.
        self.seed_sequences(["first"], attempt_count=0)
        run_scheduled_replays(self)
        for observations in (self.event_record_counts, self.log_lines, self.sink.items, self.sink.log):
            observations.clear()

    def register_process(self, process):
        self._processes.append(process)
        return process

    def run_for(self, seconds):
        until = self.time + seconds
        while running := [process for process in self._processes if not process.dead]:
            self._processes, process = running, min(running, key=self._get_wake_time)
            if (wake_at := self._get_wake_time(process)) > until:
                break
            self.time = max(self.time, wake_at)
            process.resume()
        self.time = until

    def _get_wake_time(self, process):
        is_notified = process.at == WAITING_LABEL and any(awaited.dead for awaited in process.awaited)
        return self.time if is_notified else process.wake_at

    def run_schedule(self, run_count):
        """Start a run each minute, whether or not the previous one has ended."""
        for _ in range(run_count):
            self.start_scheduled_run()
            self.run_for(60)

    def start_triggered_run(self):
        return self.start_intake(REPLAY_TRIGGER_MESSAGE)

    def seed_sequences(self, item_ids, cause=ERROR_CAUSE, *, attempt_count=5, due_in=0, **state_fields):
        """Park a change of each item, with its last attempt a second ago, and save the backlog count."""
        park_ordered(self, [self.put_item(item_id, self.tick()) for item_id in item_ids], cause)
        retry = RetrySchedule(attempt_count, self.time + due_in, self.time - 1 if attempt_count else 0)
        for state in self.store.read_states(self.build_sequence_ids(*item_ids)).values():
            row = serialize_state(state._replace(retry=retry, **state_fields))
            self.backend.commit([Write(row.key, row)])
        self.store.backlog.save(self.store.backlog.count(self.time, lambda _: True))

    def report_outage(self, cause=ERROR_CAUSE, *, probed_for=3600):
        """Write what a relay does while its circuit breaker is open."""
        outage = self.store.coordination.read_outage()._replace(started_at=self.time)
        self.store.coordination.extend_outage(outage, cause, 0, self.time + probed_for)

    def record_attempts(self, error=KeyError, should_fail=lambda item_id: True):
        """Return a list that receives the item id and the time of each change that reaches the sink."""
        attempts = []

        def record_attempt(change):
            attempts.append((change.id, self.time))
            return should_fail(change.id)

        inject_failure(self, error, record_attempt)
        return attempts

    def read_scheduler(self):
        return self.store.coordination.read().scheduler
