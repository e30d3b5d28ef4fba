"""One timed run: an incident in the sink under continuing load. AWS is healthy, and has realistic latencies."""

import random
from functools import partial

from greenlet import getcurrent

from resilient_stream_runtime import Delivery
from resilient_stream_runtime.settings import DEFAULT_MAX_BLOCKING_SECONDS
from resilient_stream_tools.testing import MappingSettings, Outcome, Poller
from tests.support.recording_sink import STYLES
from tests.support.simulator import COMPOSITE_KEY_NAMES

from .incidents import HOT_KEY, PLANS, WARM_UP_SECONDS, Write
from .invariants import InvariantChecker
from .invocation_limits import BreakerChecker
from .scheduled_simulator import ScheduledSimulator, simulate_failure
from .time_bounds import TimeBoundChecker

_SCHEDULE_SECONDS = 60
_MAX_RECOVERY_SECONDS = 1200  # Longer than any bound. The schedule then stops, so that a run always ends.
# The mean duration of a step, by a word of its label. A call has one step before it and one after it.
_STEP_SECONDS = {"sink": 0.001, "invoke": 0.005}
_DEFAULT_STEP_SECONDS = 0.003


class IncidentSimulator(ScheduledSimulator):
    def __init__(self, seed):
        rng = random.Random(f"incident {seed}")
        options = {
            "delivery": rng.choice(list(Delivery)),
            "style": rng.choice(STYLES),
            "keys": rng.choice((("id",), COMPOSITE_KEY_NAMES)),
            "shard_count": rng.choice((1, 1, 2, 4)),
        }
        super().__init__(**options, seed=seed)
        self.function_timeout = rng.choice((60, 120))
        self.max_blocking_time = rng.choice((2, 10, 10, 20))
        self.deploy(function_timeout=self.function_timeout)
        self.deploy_replay(fan_out=rng.choice((1, 1, 4)), batch_size=rng.choice((10, 100)), concurrency=4)
        self.incident_name = rng.choice(list(PLANS))
        self.incident = PLANS[self.incident_name](rng)
        if self.incident.is_rate_configured:
            self.limit_rate(self.incident.records_per_second)
            if options["style"] == "coroutines":  # One lane of this slow handler cannot reach the limit.
                self.deploy_replay(fan_out=4)
        elif self.incident.records_per_second:
            # A shard that gets nothing through for `max_blocking_time` parks its batch. The bounds assume the default.
            self.max_blocking_time = max(self.max_blocking_time, DEFAULT_MAX_BLOCKING_SECONDS)
        self.deploy_relay(max_blocking_time=self.max_blocking_time)
        self.style = options["style"]
        self.configuration = {
            "incident": self.incident_name,
            **options,
            "fan_out": self.settings.fan_out,
            "batch_size": self.settings.batch_size,
            "function_timeout": self.function_timeout,
            "max_blocking_time": self.max_blocking_time,
        }
        self.event_counts.update(f"runs, timed, with {name}={value}" for name, value in self.configuration.items())

        mapping = MappingSettings(
            batch_size=10 * self.settings.batch_size,
            batching_window=rng.choice((0.25, 1)),
            retry_attempts=100,
            max_record_age=self.max_record_age,
            bisect=True,
            partial_responses=True,
        )
        self.poller = Poller(self.stream, mapping)
        self.has_relay = self.keeps_collections_together = True
        self.started_at = self.time + WARM_UP_SECONDS
        self.ends_at = self.started_at + self.incident.duration_seconds
        self.invariants = InvariantChecker(self)
        self.time_bounds = TimeBoundChecker(self)
        self._breakers = BreakerChecker(self, self.time_bounds.get_ordering_key)
        self.sink.fault_hook = self._inject_sink_faults
        self._relays_by_shard = {}
        self._quota, self._quota_updated_at = self.incident.records_per_second, self.started_at

    def _run_scenario(self):
        warm_up = [Write(-WARM_UP_SECONDS + index / 8, f"key{index}") for index in range(40)]
        writes = sorted(warm_up + self.incident.writes, key=lambda write: write.offset_seconds)
        for index, write in enumerate(writes):
            self.schedule(self.started_at + write.offset_seconds, partial(self._write_item, write, index))
        last_write_at = self.started_at + writes[-1].offset_seconds
        self.schedule(self.time + self.random.uniform(0, _SCHEDULE_SECONDS), partial(self._run_schedule, last_write_at))
        self._run_scheduled_actions()
        if self.rates:
            self.rates.check_run()
        self.time_bounds.check_run()
        self.invariants.check_idle_state()

    def _run_schedule(self, last_write_at):
        is_idle = self.time > last_write_at and not self._running_count and not self.store.has_sequences()
        self.start_scheduled_run()
        if not is_idle and self.time < self.ends_at + _MAX_RECOVERY_SECONDS:
            self.schedule(self.time + _SCHEDULE_SECONDS, partial(self._run_schedule, last_write_at))

    def _write_item(self, write, index):
        item_id = write.key if len(self.table.keys) == 1 else f"{write.key}|{self.random.randrange(3)}"
        record = self.put_item(item_id, index, is_bad=write.is_bad)
        self.invariants.on_table_write(record)
        self.time_bounds.on_table_write(item_id, index, is_bad=write.is_bad)
        self._poll()

    def _start_batch(self, batch):
        """Each shard has its own relay process, as it has under steady load."""
        shard = batch.lane.shard
        if shard not in self._relays_by_shard:
            self._relays_by_shard[shard] = self.create_relay()
        process = self.start_relay(batch.event, instance=self._relays_by_shard[shard])
        process.instance = self._relays_by_shard[shard]
        self._exit_callbacks[process] = partial(self._on_batch_ended, batch, self.tick())

    def _on_batch_ended(self, batch, poll_tick, process):
        self._report_outcome(batch, poll_tick, Outcome(process.outcome, process.result))

    def _sample_latency(self, label):
        mean_seconds = next(
            (seconds for word, seconds in _STEP_SECONDS.items() if word in label), _DEFAULT_STEP_SECONDS
        )
        return mean_seconds * self.random.uniform(0.5, 1.5)

    def invoke(self, event, wait_seconds):
        self._breakers.on_invoke(getcurrent())
        response = super().invoke(event, wait_seconds)
        self._breakers.on_response(getcurrent(), event, response)
        return response

    def start_function(self, event):
        function = super().start_function(event)
        function.event, function.started_at = event, self.time
        return function

    def _inject_sink_faults(self, change):
        incident = self.incident
        is_failing = incident.is_outage or change.new["is_bad"] or not self._try_use_quota()
        if self.started_at <= self.time < self.ends_at and is_failing:
            if incident.is_slow:
                self.time_bounds.on_hang(getcurrent().sandbox, change)
                getcurrent().sleep(incident.failure_seconds)
            simulate_failure(incident.failure_mode, retry_after_seconds=self.ends_at - self.time)
        if incident.hot_call_seconds and change.id.startswith(HOT_KEY):
            getcurrent().sleep(incident.hot_call_seconds)
        self.time_bounds.on_applied(getcurrent().sandbox, change)

    def _try_use_quota(self):
        """A token bucket that holds one second of the quota."""
        if not (rate := self.incident.records_per_second):
            return True
        self._quota = min(rate, self._quota + max(0, self.time - self._quota_updated_at) * rate)
        self._quota_updated_at = self.time
        has_token = self._quota >= 1
        self._quota -= has_token
        return has_token
