"""Checks when each record of a timed run was first applied, and how often it was applied again.

Every bound follows from the documented guarantees and from the run's inputs. None uses a constant of the runtime.
"""

import math
from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

from resilient_stream_runtime import Change, Delivery
from tests.support.scenarios import get_metric_values

from .incidents import HOT_KEY
from .operator_invariants import get_partition_key

# The allowance for polling and healthy delivery, and for replay to "start within seconds" of a record being parked.
_DELIVERY_SECONDS = 10
# Trying and parking one record takes two invocations, a share of a bisection and a write, at the simulated latencies.
_SECONDS_PER_FAILING_RECORD = 0.05
# After an outage, whose end the relay sees, everything is applied within this time.
_OUTAGE_RECOVERY_SECONDS = 30
# Any other dead letter is retried after a fifth of its age and at least a minute, by a schedule that runs every minute.
_RETRY_AGE_FRACTION, _RETRY_SECONDS = 1 / 5, 120
# The records in an event with a hang wait for its timeout and this much more.
_HANG_MARGIN_SECONDS = 60
# A backlog passes a rate limit at this fraction of it or more, which is 0.8 of what a plain mapping achieves.
_MIN_QUOTA_FRACTION = 1 / 3
_MIN_CONFIGURED_RATE_FRACTION = 0.9
_MAX_CONGESTED_DUPLICATE_FRACTION = 0.5
_MAX_CONGESTED_PARKED_FRACTION = 0.01
# These report the result of each record, unless their process ends.
_PER_RECORD_STYLES = ("record", "threads", "coroutines", "plain partial")

HEALTHY = "delay of a healthy record"
BESIDE_HANG = "delay of a record whose key was in an event with a hang"
RATE_LIMITED = "delay behind a rate limit"
OUTAGE_RECOVERY = "recovery after an outage"
RETRY_RECOVERY = "recovery of a failing key after its fix"
DUPLICATES = "duplicates"
PARKED_UNDER_RATE_LIMIT = "records parked under a rate limit"
THROUGHPUT = "throughput under max_records_per_second"


@dataclass
class _Record:
    item_id: str
    index: int
    written_at: float
    is_bad: bool
    applied_at: float = math.inf


class _Bound(NamedTuple):
    deadline: float
    name: str
    origin: float = 0  # The delay is measured from this time or from the write, whichever is later.


class TimeBoundChecker:
    def __init__(self, simulator):
        self._simulator = simulator
        self._incident = simulator.incident
        self._is_latest_state = simulator.delivery is Delivery.LATEST_STATE
        self.worst_seconds = Counter()  # By the name of the bound.
        self._violations = {}  # The first of each bound, by its name.
        self._records = []
        self._pending_by_item = defaultdict(dict)  # By index.
        self._application_counts = Counter()
        self._hang_times_by_key = defaultdict(dict)  # When each hang first shared an event with the key.

    def on_table_write(self, item_id, index, *, is_bad):
        self._records.append(record := _Record(item_id, index, self._simulator.time, is_bad))
        self._pending_by_item[item_id][index] = record

    def on_applied(self, function, change):
        """Under LATEST_STATE, a later state of its item also applies a record."""
        pending, applied_index = self._pending_by_item[change.id], int(change.new["n"])
        for index in (
            [index for index in pending if index <= applied_index] if self._is_latest_state else [applied_index]
        ):
            if record := pending.pop(index, None):
                record.applied_at = self._simulator.time
        # LATEST_STATE can send one state live, as a held change and as read from the table, and as an INSERT with a
        # MODIFY as its follow-up.
        variant = (change.kind, change.is_replay, function.is_latest_state) if self._is_latest_state else ()
        if variant[:2] != ("INSERT", True):  # It is repeated until its follow-up succeeds, which is counted instead.
            self._application_counts[change.id, applied_index, variant] += 1

    def on_hang(self, function, change):
        """A slow failure counts as a hang too. Each may delay another key once, and its own key at every attempt."""
        hanging_key = self.get_ordering_key(change.id)
        for key in {self.get_ordering_key(Change(record).id) for record in function.event["Records"]}:
            hang_id = function.start_tick if key == hanging_key else (change.id, change.new["n"])
            self._hang_times_by_key[key].setdefault(hang_id, function.started_at)

    def check_run(self):
        assert self._application_counts, "no record was applied"
        self._check_delays()
        self._check_duplicates()
        if self._incident.records_per_second:
            self._check_parked_count()
        if self._incident.is_rate_configured:
            self._check_throughput()
        assert not self._violations, "; ".join(f"{name}: {message}" for name, message in self._violations.items())

    def get_ordering_key(self, item_id):
        return item_id if self._is_latest_state else get_partition_key(item_id)

    def _check_delays(self):
        failing_times = [record.written_at for record in self._records if self._is_failing(record)]
        records_by_key = defaultdict(list)
        for record in self._records:
            records_by_key[self.get_ordering_key(record.item_id)].append(record)
        for key, records in records_by_key.items():
            own_bounds = [self._compute_own_bound(record, failing_times) for record in records]
            combine = _extend_to_superseding_failures if self._is_latest_state else _extend_to_pending_predecessors
            for record, bound in zip(records, combine(records, own_bounds), strict=True):
                self._check_delay(record, self._extend_for_hangs(bound, record, key))

    def _check_delay(self, record, bound):
        origin = max(bound.origin, record.written_at)
        delay_seconds = record.applied_at - origin
        if record.applied_at > bound.deadline:
            self._violations.setdefault(
                bound.name,
                f"write {record.index} to {record.item_id}, "
                f"{record.written_at - self._simulator.started_at:.1f} s into the incident, "
                f"took {delay_seconds:.1f} s, but the bound is {bound.deadline - origin:.1f} s",
            )
        self.worst_seconds[bound.name] = max(self.worst_seconds[bound.name], delay_seconds)
        self._simulator.event_counts[f"records checked for {bound.name}"] += 1

    def _is_failing(self, record):
        simulator = self._simulator
        return simulator.started_at <= record.written_at < simulator.ends_at and (
            record.is_bad or self._incident.is_outage
        )

    def _compute_own_bound(self, record, failing_times):
        simulator, incident, written_at = self._simulator, self._incident, record.written_at
        bound = _Bound(written_at + self._compute_blocking_seconds(written_at, failing_times), HEALTHY)
        if written_at < simulator.started_at:
            return bound
        if incident.records_per_second:
            write_count = sum(write.offset_seconds == 0 for write in incident.writes)
            drain_seconds = write_count / (_MIN_QUOTA_FRACTION * incident.records_per_second)
            return max(bound, _Bound(simulator.started_at + drain_seconds + _DELIVERY_SECONDS, RATE_LIMITED))
        if self._is_failing(record) and incident.is_outage:
            return max(bound, _Bound(simulator.ends_at + _OUTAGE_RECOVERY_SECONDS, OUTAGE_RECOVERY, simulator.ends_at))
        if self._is_failing(record):
            return self._compute_retry_bound(written_at, simulator.ends_at)
        return bound

    def _compute_blocking_seconds(self, written_at, failing_times):
        """`max_blocking_time`, plus the time to try and park the records that fail within that long of `written_at`."""
        simulator, incident = self._simulator, self._incident
        seconds = simulator.max_blocking_time + _DELIVERY_SECONDS
        failing_count = bisect_right(failing_times, written_at + seconds) - bisect_left(
            failing_times, written_at - seconds
        )
        # A slow attempt is awaited for `max_blocking_time` at most. Several are not awaited one after another.
        slow_seconds = math.inf if incident.failure_mode == "hang" else incident.failure_seconds
        attempt_seconds = min(slow_seconds, simulator.max_blocking_time) if failing_count else 0
        return seconds + attempt_seconds + failing_count * _SECONDS_PER_FAILING_RECORD

    def _compute_retry_bound(self, written_at, failed_at):
        retry_seconds = _RETRY_AGE_FRACTION * (failed_at - written_at) + _RETRY_SECONDS
        hot_write_count = sum(write.key == HOT_KEY for write in self._incident.writes)
        drain_seconds = hot_write_count * self._incident.hot_call_seconds
        return _Bound(failed_at + retry_seconds + drain_seconds, RETRY_RECOVERY, self._simulator.ends_at)

    def _extend_for_hangs(self, bound, record, key):
        """Only a hang that starts before the deadline extends it."""
        timeout = self._simulator.function_timeout
        for started_at in sorted(self._hang_times_by_key[key].values()):
            if started_at > min(bound.deadline, record.applied_at):
                break
            if bound.name == RETRY_RECOVERY:
                bound = max(bound, self._compute_retry_bound(record.written_at, started_at + timeout))
            else:
                bound = max(bound, _Bound(started_at + timeout + _HANG_MARGIN_SECONDS, BESIDE_HANG))
        return bound

    def _check_duplicates(self):
        """Only an event that fails as a whole is sent again."""
        simulator, incident = self._simulator, self._incident
        duplicate_count = sum(self._application_counts.values()) - len(self._application_counts)
        simulator.event_counts["duplicates in timed runs"] += duplicate_count
        if simulator.style in _PER_RECORD_STYLES and not incident.is_slow and incident.failure_mode != "exit":
            subject, count, max_count = "a handler that reports each record", duplicate_count, 0
        elif incident.is_rate_configured:
            subject, count, max_count = "max_records_per_second", duplicate_count, 0
        elif incident.records_per_second:
            subject, count = "a rate limit", duplicate_count
            max_count = int(_MAX_CONGESTED_DUPLICATE_FRACTION * len(self._records))
        else:  # One for each step of a bisection, and one for a record that is parked with its event.
            (item_id, index, _), application_count = self._application_counts.most_common(1)[0]
            subject, count = f"write {index} to {item_id}", application_count - 1
            max_count = 1 + math.ceil(math.log2(simulator.settings.batch_size))
        if count > max_count:
            self._violations[DUPLICATES] = f"{count} for {subject}, but the bound is {max_count}"

    def _check_parked_count(self):
        """While records are getting through, the others wait in the stream."""
        parked_count = sum(get_metric_values(self._simulator, "Parked"))
        max_fraction = 0 if self._incident.is_rate_configured else _MAX_CONGESTED_PARKED_FRACTION
        max_count = int(max_fraction * len(self._records))
        if parked_count > max_count:
            self._violations[PARKED_UNDER_RATE_LIMIT] = f"{parked_count}, but the bound is {max_count}"

    def _check_throughput(self):
        """The backlog lasts from the first record of the burst that is applied to the last."""
        burst_times = [record.applied_at for record in self._records if record.written_at == self._simulator.started_at]
        start, end = min(burst_times), max(burst_times)
        rate = sum(start < record.applied_at <= end for record in self._records) / (end - start)
        min_rate = _MIN_CONFIGURED_RATE_FRACTION * self._incident.records_per_second
        self._simulator.event_counts[f"runs checked for {THROUGHPUT}"] += 1
        if rate < min_rate:
            self._violations[THROUGHPUT] = f"{rate:.1f} records a second, but the bound is {min_rate:.1f}"


def _extend_to_pending_predecessors(records, bounds):
    """Under EVERY_CHANGE a record waits for an earlier one. It inherits that deadline, so a hot key must catch up."""
    extended = [bounds[0]]
    for (predecessor, record), bound in zip(pairwise(records), bounds[1:], strict=True):
        extended.append(max(bound, extended[-1]) if predecessor.applied_at > record.written_at else bound)
    return extended


def _extend_to_superseding_failures(records, bounds):
    """Under LATEST_STATE a record that is not yet overdue can be replaced by a later state, which may fail."""
    failing = [(record, bound) for record, bound in zip(records, bounds, strict=True) if bound.name != HEALTHY]
    extended = []
    for record, bound in zip(records, bounds, strict=True):
        for later, later_bound in failing:
            if record.written_at < later.written_at < min(record.applied_at, bound.deadline):
                bound = max(bound, later_bound)
        extended.append(bound)
    return extended
