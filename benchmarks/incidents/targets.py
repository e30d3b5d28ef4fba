"""What each kind of incident is measured by, and the limits."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

from resilient_stream_runtime.settings import RELAY_MEMORY_MB

from ..harness import require
from ..pricing import USD_PER_GB_SECOND
from .comparison import Check, Comparison
from .incident import Incident, Write
from .simulation import PLAIN_MAPPING, Result, simulate_consumer, simulate_mapping, start_consumer

QUANTILES = {"median": 0.5, "p99": 0.99, "worst": 1.0}
MAX_PARKED_PER_OUTAGE = 100_000

_BATCH_SIZE = 100
# A record that waits no longer than the default `max_blocking_time` is not part of a backlog.
_ACCEPTABLE_DELAY_SECONDS = 10


def compute_delay(result: Result, statistic: str) -> float:
    """Return a quantile of the healthy records' delay. It is a lower bound if one of them was never applied."""
    delays = sorted(result.compute_delays())
    return delays[math.ceil(QUANTILES[statistic] * len(delays)) - 1]


def check_delay(comparison: Comparison, statistic: str, limit: float) -> Iterator[Check]:
    delay = math.inf if comparison.ours.count_unapplied() else compute_delay(comparison.ours, statistic)
    yield Check(f"{statistic} delay, s", delay, limit)


def check_isolation(comparison: Comparison, statistic: str, limit: float) -> Iterator[Check]:
    """Where some records fail, the delay of the others must also be a fifth of bisect's, if that is over a minute."""
    yield from check_delay(comparison, statistic, limit)
    if (bisect_delay := compute_delay(comparison.bisect, statistic)) > 60:
        for check in check_delay(comparison, statistic, bisect_delay / 5):
            yield check._replace(label="the same, against a fifth of bisect's")


def check_brief_outage(comparison: Comparison) -> Iterator[Check]:
    yield from check_delay(comparison, "worst", 10)
    yield Check("dead letters", comparison.ours.parked_count, 5)


def check_outage(comparison: Comparison) -> Iterator[Check]:
    ours = comparison.ours
    yield Check("caught up after its end, s", _compute_catch_up_seconds(ours), 30)
    failed_attempt_units = ours.failed_replay_count and ours.failed_replay_count * _measure_attempt_units(comparison)
    record_count = len(_find_outage_indexes(ours.incident))
    yield Check(
        "write units a record, less one failed attempt", (ours.write_units - failed_attempt_units) / record_count, 16
    )


def check_catch_up(comparison: Comparison) -> Iterator[Check]:
    plain_seconds = _compute_catch_up_seconds(comparison.plain)
    require(plain_seconds < math.inf, "the plain mapping did not catch up")
    label = f"caught up, s (1.5 x plain's {plain_seconds:,.0f}, + 10)"
    yield Check(label, _compute_catch_up_seconds(comparison.ours), 1.5 * plain_seconds + 10)


def check_extrapolated_outage(comparison: Comparison, seconds: float, rate: float) -> Iterator[Check]:
    """Extrapolate a short outage to one of `seconds`, at `rate` writes a second.

    The measured extra cost of each dead letter is multiplied by `MAX_PARKED_PER_OUTAGE`, which is assumed to hold. The
    relay is billed for the whole outage, and each record adds the relay's measured overhead on a healthy backlog.
    """
    ours = comparison.ours
    usd = (ours.usd - comparison.plain.usd) / max(1, ours.parked_count) * MAX_PARKED_PER_OUTAGE
    usd += seconds * RELAY_MEMORY_MB / 1024 * USD_PER_GB_SECOND
    usd += seconds * rate * _measure_relay_usd_per_record(comparison)
    return _check_outage_cost(ours, usd)


def check_outage_beyond_parking_limit(comparison: Comparison, full_record_count: int) -> Iterator[Check]:
    """Extrapolate only the writes that were not simulated, which would wait in the stream behind the others."""
    ours, record_count = comparison.ours, len(_find_outage_indexes(comparison.case.incident))
    yield Check(
        "dead letters (the last writes must wait)", ours.parked_count, (MAX_PARKED_PER_OUTAGE + record_count) / 2
    )
    usd = ours.usd - comparison.plain.usd
    usd += (full_record_count - record_count) * _measure_relay_usd_per_record(comparison)
    yield from _check_outage_cost(ours, usd)


def _check_outage_cost(ours: Result, extra_usd: float) -> Iterator[Check]:
    yield Check("USD more than plain, extrapolated", extra_usd, 3)
    yield Check("records abandoned or never applied", ours.abandoned_count + ours.count_unapplied(), 0)


def check_rate_limit(comparison: Comparison) -> Iterator[Check]:
    ours, plain = comparison.ours, comparison.plain
    yield from _check_drain_time(comparison, 1 / 0.8)
    yield Check("duplicates (twice plain's)", ours.duplicate_count, 2 * plain.duplicate_count)
    yield Check("dead letters (under 1%)", ours.parked_count, math.ceil(len(ours.compute_delays()) / 100) - 1)


def check_low_rate_limit(comparison: Comparison) -> Iterator[Check]:
    return _check_drain_time(comparison, 2)


def check_hot_key(comparison: Comparison) -> Iterator[Check]:
    ours = comparison.ours
    fixed_at = ours.incident.fixed_at
    is_complete = len(ours.first_applied_at) == len(ours.incident.writes)
    yield Check(
        "store empty after the fix, s", max(0, ours.store_empty_at - fixed_at) if is_complete else math.inf, 180
    )
    # "Undisturbed" is the bound for the keys behind any one failing record.
    yield from check_isolation(comparison, "worst", 20)
    yield Check("records abandoned", ours.abandoned_count, 0)


def check_event_size(comparison: Comparison) -> Iterator[Check]:
    """An event is full if it has as many records as are written during one invocation, at one write a second."""
    ours, incident = comparison.ours, comparison.case.incident
    timeout_index = next((index for index, call in enumerate(ours.invocations) if call.has_failure), None)
    require(timeout_index is not None, "no invocation timed out")
    later_sizes = [call.record_count for call in ours.invocations[timeout_index:][1:]]
    full_numbers = (number for number, size in enumerate(later_sizes, 1) if size >= incident.invocation_seconds)
    yield Check("invocations until a full event", next(full_numbers, math.inf), 10)
    # One event is in flight, and the next one is accumulating.
    applied_count = sum(time <= incident.writes[-1].time for time in ours.first_applied_at.values())
    yield Check("records waiting at the last write", len(incident.writes) - applied_count, 2 * _BATCH_SIZE)


def check_retry_delay(comparison: Comparison) -> Iterator[Check]:
    ours = comparison.ours
    fixed_writes = {
        index: write for index, write in enumerate(ours.incident.writes) if math.isfinite(write.fails_until)
    }
    delay = max(ours.first_applied_at.get(index, math.inf) - write.fails_until for index, write in fixed_writes.items())
    age = min(write.fails_until - write.time for write in fixed_writes.values())
    yield Check(f"applied after the fix, s (age {age:,.0f} / 5, + 120)", delay, age / 5 + 120)


def _check_drain_time(comparison: Comparison, factor: float) -> Iterator[Check]:
    require(not comparison.plain.count_unapplied(), "the plain mapping did not apply every record")
    plain_seconds = compute_delay(comparison.plain, "worst")
    for check in check_delay(comparison, "worst", factor * plain_seconds):
        yield check._replace(label=f"all applied, s ({factor:g} x plain's {plain_seconds:,.1f})")


def _find_outage_indexes(incident: Incident) -> list[int]:
    assert incident.outage
    start, end = incident.outage
    return [index for index, write in enumerate(incident.writes) if start <= write.time < end]


def _compute_catch_up_seconds(result: Result) -> float:
    """Return the time from the outage's end until its records, and the backlog behind them, are applied."""
    incident = result.incident
    assert incident.outage
    if result.count_unapplied():
        return math.inf
    return max(
        time - incident.outage.end
        for index, time in result.first_applied_at.items()
        if incident.writes[index].time < incident.outage.end
        or time - incident.writes[index].time > _ACCEPTABLE_DELAY_SECONDS
    )


def _replace_writes(incident: Incident, writes: list[Write]) -> Incident:
    return replace(incident, writes=[incident.writes[0], *writes], outage=None)


def _measure_attempt_units(comparison: Comparison) -> float:
    """Return the write units of one failed replay attempt: the lower of a single one and the mean of 50."""
    unit_counts = []
    for record_count in (1, 50):
        writes = [Write(0, f"bad-{index}", math.inf) for index in range(record_count)]
        incident = _replace_writes(comparison.case.incident, writes)
        consumer, sink, _ = start_consumer(incident, comparison.handler_kind, comparison.deployment)
        consumer.run(45 - sink.get_elapsed_seconds())
        initial_units = consumer.units["write"]
        sink.failed_replay_indexes.clear()
        consumer.replay()
        if sink.failed_replay_indexes:
            unit_counts.append((consumer.units["write"] - initial_units) / len(sink.failed_replay_indexes))
    return min(unit_counts, default=0)


def _measure_relay_usd_per_record(comparison: Comparison) -> float:
    writes = [Write(0, f"item-{index}") for index in range(1000)]
    incident = _replace_writes(comparison.case.incident, writes)
    ours = simulate_consumer(incident, comparison.handler_kind, comparison.deployment)
    return (ours.usd - simulate_mapping(incident, comparison.handler_kind, PLAIN_MAPPING).usd) / len(writes)
