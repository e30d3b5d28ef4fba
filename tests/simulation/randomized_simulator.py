"""One seeded run: writes, the poller, replays, resyncs and operators, interleaved at random and under faults."""

import json
import math
import random
from collections import defaultdict
from functools import partial

from greenlet import getcurrent

from resilient_stream_runtime import Change, Delivery, OrderBy
from resilient_stream_runtime.clock import CLOCK_SKEW_SECONDS
from resilient_stream_runtime.model.errors import Cause
from resilient_stream_runtime.model.item_filter import ItemFilter
from resilient_stream_runtime.model.item_ids import format_item_id
from resilient_stream_tools.testing import Assumptions, MappingSettings, Outcome, Poller
from resilient_stream_tools.testing.function import ACCOUNT_THROTTLE, InitError
from tests.support.process import Process
from tests.support.recording_sink import STYLES
from tests.support.simulator import (
    COMPOSITE_KEY_NAMES,
    FUNCTION_TIMEOUT,
    MAX_DELAY_SECONDS,
    REPLAY_TIMEOUT,
    TOO_SHORT_TO_INVOKE_SECONDS,
    InjectedFault,
)

from .invariants import InvariantChecker
from .operator_commands import RELAY_OUTAGES, Operator
from .operator_invariants import get_partition_key, is_edited
from .scheduled_simulator import ScheduledSimulator, simulate_failure

# The maximum probability of each fault, per opportunity. Their order determines what a seed does.
MAX_FAULT_RATES = {
    "relay crash": 0.01,
    "replay crash": 0.02,
    "crash after a delivery": 0.3,
    "crash while the function runs": 0.1,
    "function crash": 0.02,
    "write after replay's read": 0.6,
    "store error": 0.1,
    "throttled transaction": 0.1,
    "lost store response": 0.1,
    "table error": 0.1,
    "failures error": 0.2,
    "deployment error": 0.2,
    "short replay timeout": 0.7,
    "deploy of another delivery": 0.06,
    "deploy of another order_by": 0.06,
    "stale index": 0.5,
    "late commit": 0.1,
    "long store outage": 0.005,
    "long relay outage": 0.005,
    "throttled function": 0.2,
    "sustained throttling": 0.02,
    "bad deploy": 0.02,
    "deploy of another handler": 0.05,
    "lost invoke response": 0.15,
    "redelivery": 0.3,
    "duplicate intake": 0.5,
    "late intake": 0.5,
    "lost notification": 0.2,
    "clock skew": 1,
    "slow call": 0.2,
    "hang": 0.02,
    "unknown error": 0.1,
    "outage": 0.02,
    "long outage": 0.01,
    "shard split": 0.05,
    "concurrent replay": 1,
    "discard": 0.05,
    "resync": 0.05,
    "abandoned resync": 0.2,
    "slow write": 0.05,
    "parking limit": 1,
}
# The same, for the operator's commands. Half of the runs have none of them.
MAX_OPERATOR_RATES = {
    "redeliver command": 0.1,
    "interrupted redeliver command": 1,
    "live pause": 0.03,
    "edit": 0.3,
    "retry after": 1,
}
# Lambda does not document these behaviors, so each run selects them at random.
_UNDOCUMENTED_BEHAVIORS = (
    "bisects_at_first_record",
    "shortening_resets_retries",
    "payload_has_whole_batch",
    "merges_failures",
)
# The ways in which the handler fails on a bad record, or during an outage.
FAILURE_MODES = ("poison", "error", "connection error", "hang", "exit")
_EXPECTED_ERROR_NAMES = (
    "ConcurrencyLimitError",
    "StoreUnavailableError",
    "SegmentConflictError",
    "InvalidResync",
    "WriteThrottledError",
    "WriteConflictError",
    "InvalidRedelivery",
    "InvalidPause",
)
_LONG_OUTAGE_SECONDS = 2500  # More than twice the lower `max_record_age` of a run with a relay.
_PARKING_LIMIT = 100_000
_DESTINATIONS = ("arn:aws:s3:::bucket", "arn:aws:sqs:us-east-1:123456789012:queue")


class RandomizedSimulator(ScheduledSimulator):
    def __init__(self, seed):
        rng = random.Random(f"setting {seed}")
        self.configuration = {
            "delivery": rng.choice(list(Delivery)),
            "style": rng.choice(STYLES),
            "is_versioned": rng.random() < 0.5,
            "deduplicates": rng.random() < 0.4,
            "keys": rng.choice((("id",), COMPOSITE_KEY_NAMES)),
            "order_by": rng.choice((OrderBy.PARTITION_KEY, OrderBy.PARTITION_KEY, OrderBy.ITEM)),
            "split_collections": rng.random() < 0.2,
            "shard_count": rng.randint(1, 2),
            "falling_sequence_numbers": rng.random() < 0.5,
        }
        super().__init__(**self.configuration, seed=seed)
        # Each run enables a subset of the faults. With all of them, few operations would progress far enough to race.
        self._fault_rates = {
            name: rng.uniform(0, max_rate) for name, max_rate in MAX_FAULT_RATES.items() if rng.random() < 0.5
        }
        behaviors = {name: rng.random() < 0.5 for name in _UNDOCUMENTED_BEHAVIORS}
        behaviors["first_backoff"] = rng.choice((0, 0.25, 4))
        self.has_relay = self.delivery is Delivery.EVERY_CHANGE or rng.random() < 0.7
        if not self.has_relay:
            self.remove_relay()
        self.sink.mutates_records = rng.random() < 0.3
        self._concurrency_limit = rng.choice((2, 4, math.inf, math.inf))
        self.deploy_replay(fan_out=rng.choice((1, 1, 2, 8)) if self.has_relay else 1)
        self._configure_timeouts(random.Random(f"timeouts {seed}"))
        parameters = {
            **self.configuration,
            **behaviors,
            "relay": self.has_relay,
            "concurrency_limit": self._concurrency_limit,
            "fan_out": self.settings.fan_out,
            "function_timeout": self.function_timeout,
            "max_blocking_time": self.deployment.relay and self.deployment.relay.max_blocking_time,
            "item_filter": self._configure_item_filter(random.Random(f"filter {seed}")),
            "distinguishes_kinds": self._configure_sink_kinds(random.Random(f"mirror {seed}")),
        }
        self.event_counts.update(f"runs with {name}={value}" for name, value in parameters.items())
        self.deploy_replay(batch_size=rng.choice((1, 3, 10, 100)), concurrency=rng.choice((1, 4)))
        self.max_record_age = rng.choice((1200, 72_000) if self.has_relay else (60, 72_000))
        mapping = MappingSettings(
            batch_size=self.settings.batch_size * (10 if self.has_relay else 1),
            parallelization_factor=rng.choice((1, 3)) if self.configuration["order_by"] is OrderBy.ITEM else 1,
            retry_attempts=100 if self.has_relay else rng.choice((0, 1, 5)),
            max_record_age=self.max_record_age,
            bisect=True,
            partial_responses=True,
            destination=rng.choice(_DESTINATIONS),
        )
        # A `max_record_age` of 20 minutes represents 20 hours, in which a throttled shard gets well over 20 attempts.
        assumptions = Assumptions(**behaviors, max_backoff=6 if self.max_record_age == 1200 else 60)
        self.poller = Poller(self.stream, mapping, assumptions=assumptions, on_failure=self._on_batch_abandoned)
        self.keeps_collections_together = not self.configuration["split_collections"]
        self.sink.tombstone_seconds = rng.choice((1, 60))
        self.sink.fault_hook = self._inject_sink_faults
        self.invariants = InvariantChecker(self)
        self._active_item_count = rng.choice((1, 2, 4, 12))
        self._writes_per_item = rng.choice((2, 3, 5, 1000))
        self._write_count = rng.randint(60, 150)
        self._mean_write_interval = rng.choice((0.05, 0.3, 1, 6, 30))
        self._bad_record_rate = rng.choice((0, 0.05, 0.3))
        self._bad_records = {}  # (end time, failure mode), by (item id, write index or None for a delete).
        self._fault_end_times = defaultdict(float)
        self._outage_failure_mode = "connection error"
        self._idle_relays = []
        self._index_snapshots = {}
        self._configure_operations(random.Random(f"operations {seed}"))
        self._operator = Operator(self, self._fault_rates.keys(), self._concurrency_limit)

    def _configure_operations(self, rng):
        self._has_operator = rng.random() < 0.5
        if not self._has_operator:
            return
        self._fault_rates |= {
            name: rng.uniform(0, max_rate) for name, max_rate in MAX_OPERATOR_RATES.items() if rng.random() < 0.6
        }
        self.deployment.parallelization_factor = self.poller.settings.parallelization_factor
        self.failures.page_size = rng.choice((3, 10, 10, 1000))
        if self.has_relay and rng.random() < 0.3:
            self.limit_rate(rng.choice((2, 5, 40)))
            self.event_counts["runs with max_records_per_second"] += 1
        if rng.random() < 0.5:  # The operator can then redeliver from a time that live delivery has not reached.
            self._fault_rates = {name: rate for name, rate in self._fault_rates.items() if name not in RELAY_OUTAGES}

    def _configure_timeouts(self, rng):
        """The longer function timeout exceeds the margins of a lease, and the threshold at which replay detaches."""
        self.function_timeout = rng.choice((FUNCTION_TIMEOUT, FUNCTION_TIMEOUT, 60))
        self.deploy_replay(function_timeout=self.function_timeout)
        if self.has_relay:
            max_blocking_time = rng.choice((1, 1, 3, 10, 10, 300))
            self.deploy_relay(function_timeout=self.function_timeout, max_blocking_time=max_blocking_time)

    def _configure_item_filter(self, rng):
        if self.has_relay and self.delivery is Delivery.LATEST_STATE and rng.random() < 0.3:
            self.item_filter = ItemFilter(json.dumps([{"dynamodb": {"NewImage": {"hidden": {"BOOL": [False]}}}}]))
            # The filter has other semantics under EVERY_CHANGE.
            self._fault_rates.pop("deploy of another delivery", None)
        return self.item_filter is not None

    def _configure_sink_kinds(self, rng):
        if self.delivery is Delivery.LATEST_STATE and not self.sink.is_versioned and rng.random() < 0.5:
            self.sink.distinguishes_kinds = True
            # Under EVERY_CHANGE, Lambda can abandon an INSERT that such a sink requires.
            self._fault_rates.pop("deploy of another delivery", None)
        return self.sink.distinguishes_kinds

    def _run_scenario(self):
        timestamp = self.time
        for write_index in range(self._write_count):
            timestamp += self.random.expovariate(1 / self._mean_write_interval)
            self.schedule(timestamp, partial(self._run_application_step, write_index))
        self.last_write_at = timestamp
        first_run_at = int(self.time) + self.random.randrange(10)
        # A short run gets a faster schedule, so that scheduled runs overlap its writes.
        schedule_seconds = self.random.choice((15, 60)) if timestamp - self.time < 300 else 60
        for run_at in range(first_run_at, int(timestamp) + 30, schedule_seconds):
            self.schedule(run_at, lambda: self.start_scheduled_run(self.sample_clock_skew()))
        self.schedule(timestamp + self.random.choice((0, 30, 30, _LONG_OUTAGE_SECONDS)), self._disable_faults)
        if self._has_operator:
            self.schedule(self.time, self._operator.check_gate)
        self._run_until_idle()
        if self.read_states():
            self.start_replay(*self.read_states())
            self._run_until_idle()
        if self.read_states() and self.delivery is Delivery.EVERY_CHANGE:
            self._replay_overtaken()
        if self.rates:
            self.rates.check_run()

    def _run_until_idle(self):
        self._run_scheduled_actions()
        for _ in range(6):
            if not self._has_pending_work():
                break
            self.schedule(self.time + MAX_DELAY_SECONDS, self.start_scheduled_run)
            self._run_scheduled_actions()
        self.invariants.check_idle_state()

    def _replay_overtaken(self):
        """With `overtaken=True` the order is not guaranteed, but the status "healed" must imply an up-to-date sink."""
        records_by_sequence = {
            state.sequence_id: self.load_records(state.sequence_id) for state in self.read_states().values()
        }
        replay = self.start_replay(*self.read_states(), overtaken=True)
        self._run_scheduled_actions()
        for sequence_id, outcome in replay.result["outcomes"].items():
            self.event_counts[f"overtaken dead letters {outcome['status']}"] += 1
            if outcome["status"] == "healed":
                self.invariants.check_sink_equals_table(
                    Change(record).id for record in records_by_sequence[sequence_id]
                )

    def _has_pending_work(self):
        resync_pages = [json.loads(row.data)["pending"] for row in self.backend.query("resync", "run#")]
        return (
            any(state.is_active for state in self.read_states().values())
            or self.failures.objects
            or any(resync_pages)
            # The "kept" index partitions have the sequences with only abandoned entries, which are never due.
            or any(row.index_partition[0] != "k" for row in self.backend.scan_index())
        )

    def _disable_faults(self):
        self._fault_rates, self._bad_records, self._bad_record_rate = {}, {}, 0
        self._fault_end_times.clear()

    # Faults.

    def register_process(self, process):
        if process.name == "replay" and self._running_count >= self._concurrency_limit:
            process = Process(self, "replay", partial(simulate_failure, "connection error"), timeout=1)
        return super().register_process(process)

    def _is_expected_error(self, error):
        is_injected = isinstance(error, InjectedFault | TimeoutError | SystemExit)
        return is_injected or type(error).__name__ in _EXPECTED_ERROR_NAMES

    def _should_crash(self, process):
        name = process.sandbox.name
        is_after_delivery = name == "replay" and process.at == "after invoke"
        return self.should_inject_fault(f"{name} crash") or (
            is_after_delivery and self.should_inject_fault("crash after a delivery")
        )

    def _sample_latency(self, label):
        return self.random.uniform(0, 4) if self.should_inject_fault("slow call") else self.random.expovariate(50)

    def should_inject_fault(self, fault):
        if fault == "store error" and self._is_fault_active("store outage"):
            return True
        if fault in self._fault_rates and self.random.random() < self._fault_rates[fault]:
            self.event_counts[fault] += 1
            return True
        return False

    def _is_fault_active(self, fault):
        return self.time < self._fault_end_times[fault]

    def sample_clock_skew(self):
        if self.should_inject_fault("clock skew"):
            return self.random.choice((-CLOCK_SKEW_SECONDS, CLOCK_SKEW_SECONDS))
        return 0.0

    def on_items_read(self, images):
        """Write to one of `images`. Random timing rarely puts an item's last write between a read and its delivery."""
        if images and self.should_inject_fault("write after replay's read"):
            image = self.random.choice(images)
            self._write_item(format_item_id({name: image[name] for name in self.table.keys}), -self.tick())
            self.schedule(self.time, self._poll)  # Outside this process, which can crash.
            getcurrent().sleep(self.random.uniform(0, 2))

    def should_delay_commit(self, commit):
        if is_late := self.should_inject_fault("late commit"):
            self.schedule(self.time + self.random.expovariate(1 / 30), commit)
        return is_late

    def is_allowed_late_write(self, process, change):
        self.invariants.edits.check_write(process, change)
        return self.invariants.is_allowed_late_write(process, change)

    def is_allowed_skip(self, process, change, *, is_duplicate):
        return self.invariants.is_allowed_skip(process, change, is_duplicate=is_duplicate)

    def on_invocation_started(self, caller):
        if self.should_inject_fault("crash while the function runs"):
            self.schedule(
                self.time + self.random.expovariate(20),
                partial(self._resume_process, caller.sandbox, should_crash=True),
            )

    def get_rejection(self):
        if self._running_count >= self._concurrency_limit:
            self.event_counts["account concurrency exceeded"] += 1
            if isinstance(caller := getcurrent(), Process):
                caller.sleep(self.random.uniform(0, 0.5))  # Immediate rejections would be a fifth of all steps.
            return Outcome("throttled", ACCOUNT_THROTTLE)
        if self._is_fault_active("throttling") or self.should_inject_fault("throttled function"):
            return Outcome("throttled")
        if self._is_fault_active("import error"):
            return Outcome("error", InitError())
        if self._is_fault_active("unmarked import error"):  # Node.js reports an exception during import as itself.
            return Outcome("error", ReferenceError())
        return None

    def get_replay_timeout(self):
        is_short = self.should_inject_fault("short replay timeout")
        too_short_seconds = TOO_SHORT_TO_INVOKE_SECONDS - FUNCTION_TIMEOUT + self.function_timeout
        return too_short_seconds + self.random.expovariate(3) if is_short else REPLAY_TIMEOUT

    def read_index(self, index_partition, rows):
        if index_partition not in self._index_snapshots or not self.should_inject_fault("stale index"):
            self._index_snapshots[index_partition] = list(rows)
        return iter(self._index_snapshots[index_partition])

    # The application, the poller and the operators.

    def _run_application_step(self, write_index):
        # The set of written items advances. Otherwise a later write would repair the effect of a race.
        item_ids = [
            self._build_item_id(write_index // self._writes_per_item + offset)
            for offset in range(self._active_item_count)
        ]
        item_id = self.random.choice(item_ids)
        self._write_item(item_id, write_index)
        if self.should_inject_fault("shard split"):
            self.stream.split(self.random.choice(self.stream.open_shards))
        self._start_faults_and_deploys()
        start_at = self.time + self.random.expovariate(2)
        if self.should_inject_fault("concurrent replay"):
            self.schedule(
                start_at,
                lambda: self.start_replay(*item_ids, *map(get_partition_key, item_ids), skew=self.sample_clock_skew()),
            )
        if self.should_inject_fault("discard"):
            self.schedule(
                start_at, partial(self._start_discard, self.random.choice((item_id, get_partition_key(item_id))))
            )
        if self.delivery is Delivery.LATEST_STATE is self.settings.delivery and self.should_inject_fault("resync"):
            plan = {"execution": f"run{write_index}", "segments": 2, "concurrency": 2, "items_per_second": 6}
            resync_input = self.random.choice(({}, {}, {"ids": item_ids}))
            self.schedule(
                start_at, partial(self._start_resync_step, {"action": "plan_resync", "input": resync_input, **plan})
            )
        self._start_operator_commands(item_ids, start_at)
        self._poll()

    def _start_operator_commands(self, item_ids, start_at):
        if self.should_inject_fault("redeliver command"):
            self.schedule(start_at, partial(self._operator.start_redelivery, item_ids))
        if self.has_relay and self.should_inject_fault("live pause"):
            seconds = self.random.choice((2, 20, 300, _LONG_OUTAGE_SECONDS, _LONG_OUTAGE_SECONDS))
            self.schedule(start_at, partial(self._operator.start_pause, seconds))
        if self.should_inject_fault("edit"):
            self.schedule(start_at, self._operator.start_edit)

    def _build_item_id(self, index):
        return f"item{index}" if len(self.table.keys) == 1 else f"group{index // 3}|{index % 3}"

    def _write_item(self, item_id, write_index):
        is_delete = item_id in self.table.images and self.random.random() < 0.3
        attributes = {"hidden": self.random.random() < 0.4} if self.item_filter else {}
        self.invariants.on_table_write(
            self.delete_item(item_id) if is_delete else self.put_item(item_id, write_index, **attributes)
        )
        if self.random.random() < self._bad_record_rate:
            fails_until = self.time + self.random.choice((0.1, 1, 30, 300))
            self._bad_records[item_id, None if is_delete else write_index] = (
                fails_until,
                "retry after" if self.should_inject_fault("retry after") else self.random.choice(FAILURE_MODES),
            )

    def _start_faults_and_deploys(self):
        duration_seconds = self.random.choice((1, 10, 300, _LONG_OUTAGE_SECONDS))
        if self.should_inject_fault("sustained throttling"):
            self._fault_end_times["throttling"] = self.time + duration_seconds
        if self.should_inject_fault("bad deploy"):
            self._fault_end_times[self.random.choice(("import error", "unmarked import error"))] = (
                self.time + duration_seconds
            )
        if self.should_inject_fault("deploy of another handler"):
            self.handler = self.sink.create_handler(self.random.choice(STYLES))
            self.deployment.revision += 1
        if self.has_relay and self.should_inject_fault("deploy of another delivery"):
            self._start_deploy(delivery=next(delivery for delivery in Delivery if delivery is not self.delivery))
        if self.has_relay and self.should_inject_fault("deploy of another order_by"):
            self._start_deploy(order_by=self.random.choice(list(OrderBy)))
        self._advance_outage_to_parking_limit()
        if self.should_inject_fault("long outage"):
            self._start_outage(_LONG_OUTAGE_SECONDS)
        for component in ("store", "relay"):
            if self.should_inject_fault(f"long {component} outage"):
                self._fault_end_times[f"{component} outage"] = self.time + _LONG_OUTAGE_SECONDS
                self.invariants.on_relay_outage(self.time, self.time + _LONG_OUTAGE_SECONDS)

    def _advance_outage_to_parking_limit(self):
        """Add what other shards have parked to the reported outage. A run itself has too few records."""
        outage = self.store.coordination.read_outage()
        if outage and outage.parked_count < _PARKING_LIMIT and self.should_inject_fault("parking limit"):
            cause = Cause(outage.cause_kind, outage.cause_type)
            self.store.coordination.extend_outage(outage, cause, _PARKING_LIMIT, outage.probed_until)

    def _start_deploy(self, **changes):
        """Apply `changes` to the relay first. Replay follows, unless the deploy is rolled back before that."""
        relay = self.deployment.relay._replace(**changes)
        self.invariants.on_deploy(relay.delivery, relay.order_by)
        self.deploy_relay(**changes)
        self._idle_relays = []
        self.schedule(self.time + self.random.choice((0, 5, 100)), self._finish_deploy)

    def _finish_deploy(self):
        self.deploy_replay(delivery=self.delivery, order_by=self.deployment.relay.order_by)

    def _start_outage(self, seconds):
        self._fault_end_times["outage"] = max(self._fault_end_times["outage"], self.time + seconds)
        self._outage_failure_mode = self.random.choice(FAILURE_MODES[1:])

    def _inject_sink_faults(self, change):
        if self.should_inject_fault("outage"):
            self._start_outage(self.random.expovariate(1 / 15))
        if self._is_fault_active("outage"):
            simulate_failure(self._outage_failure_mode)
        fails_until, failure_mode = self._bad_records.get((change.id, change.new and change.new["n"]), (0, ""))
        if self.time < fails_until and not is_edited(change):
            self.event_counts[f"bad record: {failure_mode}"] += 1
            simulate_failure(failure_mode, retry_after_seconds=fails_until - self.time)
        if self.should_inject_fault("unknown error"):
            simulate_failure("error")
        if self.should_inject_fault("hang"):
            simulate_failure("hang")
        if self.should_inject_fault("slow write"):
            getcurrent().sleep(self.random.uniform(0, self.function_timeout))

    def _start_batch(self, batch):
        if not self.has_relay:
            rejection = self.get_rejection()
        elif self._is_fault_active("relay outage") or self._running_count >= self._concurrency_limit:
            rejection = Outcome("throttled")
        else:
            rejection = None
        if rejection:
            # Without the delay, a poller with no backoff would take a million steps during a long outage.
            self.schedule(
                self.time + self.random.uniform(0, 10), partial(self._report_outcome, batch, self.tick(), rejection)
            )
        elif self.has_relay:
            instance = self._idle_relays.pop() if self._idle_relays else self.create_relay()
            process = self.start_relay(batch.event, self.sample_clock_skew(), instance)
            self._exit_callbacks[process] = partial(
                self._on_batch_ended, batch, self.tick(), (self._idle_relays, instance)
            )
        else:
            self._exit_callbacks[self.start_function(batch.event)] = partial(
                self._on_batch_ended, batch, self.tick(), None
            )

    def _on_batch_ended(self, batch, poll_tick, sandbox, process):
        if sandbox and process.crash_tick is None:
            pool, instance = sandbox  # A deploy starts a new pool.
            pool.append(instance)
        status = "lost" if self.should_inject_fault("redelivery") else process.outcome
        self._report_outcome(batch, poll_tick, Outcome(status, process.result))

    def _on_batch_abandoned(self, failure):
        self.event_counts["abandoned by lambda"] += 1
        body = self.put_failure_object(failure.key, failure.document) if failure.key else json.dumps(failure.document)
        if not (failure.key and self.should_inject_fault("lost notification")):
            for _ in range(1 + self.should_inject_fault("duplicate intake")):
                self._send_intake_message(body)

    def _send_intake_message(self, body, attempt=1):
        """The delay grows, because rejected attempts briefly count as running, and would keep rejecting one another."""

        def start_intake():
            self._exit_callbacks[self.start_intake(body, skew=self.sample_clock_skew())] = retry_if_failed

        def retry_if_failed(process):
            if process.result != {"batchItemFailures": []}:
                self._send_intake_message(body, attempt + 1)

        is_late = self.should_inject_fault("late intake") or self._is_fault_active("store outage")
        self.schedule(self.time + (self.random.uniform(0, 200) if is_late else attempt), start_intake)

    def _start_discard(self, item_id):
        options = {"everything": self.random.random() < 0.3, "force": self.random.random() < 0.5}
        self.invariants.on_discard(self.start_discard(item_id, **options), item_id)

    def _start_resync_step(self, event):
        """Invoke replay with `event`, and continue as the resync state machine does."""

        def continue_resync(process):
            if process.outcome != "returned":
                is_retryable = type(process.result).__name__ != "InvalidResync"
                if is_retryable and not self.should_inject_fault("abandoned resync"):
                    self.schedule(self.time + 30, partial(self._start_resync_step, event))
                return
            for task in process.result.get("tasks", [process.result]):
                if not task["done"]:
                    self.schedule(self.time + task["wait_seconds"], partial(self._start_resync_step, task))

        self._exit_callbacks[self.start_replay_function(event, self.sample_clock_skew())] = continue_resync
