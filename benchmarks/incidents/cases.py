"""The incidents, each built from a seed at its full size or a small one."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from functools import partial
from random import Random
from typing import Any

from . import targets
from .comparison import Case
from .incident import HOUR, Configuration, ErrorSpec, Incident, Outage, RateLimit, Write
from .sink import HANDLER_FACTORIES


class ProductUnavailable(Exception):
    """An application's error about one record, whose name suggests an outage."""


ERRORS = {
    "unavailable-text": ErrorSpec(KeyError, "UNAVAILABLE"),
    "unavailable-class": ErrorSpec(ProductUnavailable, "the product is discontinued"),
    "refused-connection": ErrorSpec(ConnectionRefusedError, "[Errno 111] Connection refused"),
    "timeout": ErrorSpec(TimeoutError, "The read operation timed out"),
    "throttling": ErrorSpec(RuntimeError, "429 Too Many Requests"),
    "unrecognized": ErrorSpec(ValueError, "unexpected response E1047"),
}

_UPDATE_FRACTION = 0.1
_RECENT_KEY_COUNT = 50


class InputGenerator:
    def __init__(self, seed: str, is_small: bool) -> None:
        self.rng = Random(seed)
        self._is_small = is_small
        self._healthy_keys: list[str] = []

    def select_size(self, full: int, small: int) -> int:
        return small if self._is_small else full

    def select_one_kind(self) -> list[str]:
        """Return one handler kind for a case that takes too long to run with all. At the small size, return all."""
        return list(HANDLER_FACTORIES) if self._is_small else [self.rng.choice(list(HANDLER_FACTORIES))]

    def generate_times(self, rate: float, end: float, start: float = 0) -> list[float]:
        """Return one random time in each interval of `1 / rate` seconds."""
        return [start + (index + self.rng.random()) / rate for index in range(round(rate * (end - start)))]

    def generate_writes(self, times: Iterable[float], failing_indexes: Iterable[int] = ()) -> list[Write]:
        """Failing writes insert new items. A tenth of the others update a recent healthy one, so order matters."""
        failing, writes = set(failing_indexes), []
        for index, time in enumerate(times):
            key = f"{self.rng.getrandbits(64):016x}"
            if index in failing:
                writes.append(Write(time, key, math.inf))
            elif self._healthy_keys and self.rng.random() < _UPDATE_FRACTION:
                writes.append(Write(time, self.rng.choice(self._healthy_keys[-_RECENT_KEY_COUNT:])))
            else:
                self._healthy_keys.append(key)
                writes.append(Write(time, key))
        return writes

    def build_incident(self, writes: Iterable[Write], error_name: str | None = None, **options: Any) -> Incident:
        """The warm-up write's time is random, and with it the phase of the replay schedule and of a fixed window."""
        warm_up = Write(-5 - options.get("invocation_seconds", 0) - 60 * self.rng.random(), "warm-up")
        return Incident(
            seed=self.rng.getrandbits(32),
            writes=[warm_up, *sorted(writes, key=lambda write: write.time)],
            error=ERRORS[error_name or self.rng.choice(list(ERRORS))],
            **options,
        )


def _generate_failing_run(generator: InputGenerator, count: int) -> list[Write]:
    # With the healthy write 5 s later, bisect delays it by 78 s behind 100 records and by 825 s behind 1,000.
    return generator.generate_writes([0] * count + [5], range(count))


def build_failing_run(generator: InputGenerator, full_count: int, small_count: int, error_name: str | None) -> Case:
    count = generator.select_size(full_count, small_count)
    limit = 20 + 0.004 * count
    # Bisect needs 23 hours for 100,000 records. Its delay is then a lower bound, far above five times the limit.
    incident = generator.build_incident(_generate_failing_run(generator, count), error_name, max_seconds=HOUR)
    check = partial(targets.check_isolation, statistic="worst", limit=limit)
    return Case(f"{count:,} records fail in a row, then a healthy one", incident, check)


def build_longest_failing_run(generator: InputGenerator) -> Case:
    return build_failing_run(generator, 100_000, 200, None)._replace(handler_kinds=generator.select_one_kind())


def build_hanging_run(generator: InputGenerator) -> Case:
    writes = _generate_failing_run(generator, 100)
    incident = generator.build_incident(writes, failure_seconds=math.inf, max_seconds=8 * HOUR)
    check = partial(targets.check_isolation, statistic="worst", limit=60)
    return Case("100 records hang, then a healthy one", incident, check)


def build_slow_failures(generator: InputGenerator) -> Case:
    # Over 10 minutes bisect falls about 5,000 s behind.
    times = generator.generate_times(10, generator.select_size(600, 100))
    writes = generator.generate_writes(times, generator.rng.sample(range(len(times)), len(times) // 100))
    incident = generator.build_incident(writes, failure_seconds=10)
    check = partial(targets.check_isolation, statistic="p99", limit=30)
    return Case("10 writes a second; 1% fail after 10 s", incident, check)


def build_periodic_hangs(generator: InputGenerator, timeout: int) -> Case:
    times = generator.generate_times(1, generator.select_size(1800, 300))
    writes = generator.generate_writes(times, range(generator.rng.randrange(60), len(times), 60))
    incident = generator.build_incident(writes, failure_seconds=math.inf, configuration=Configuration(timeout))
    check = partial(targets.check_isolation, statistic="p99", limit=30)
    return Case(f"a write a second; one hangs each minute; timeout {timeout} s", incident, check)


def build_single_hang(generator: InputGenerator) -> Case:
    writes = generator.generate_writes([0] * 100, [generator.rng.randrange(99)])
    incident = generator.build_incident(writes, failure_seconds=math.inf, configuration=Configuration(timeout=600))
    check = partial(targets.check_isolation, statistic="worst", limit=600 + 60)
    return Case("one hang in an event of 100; timeout 600 s", incident, check)


def build_bad_import(generator: InputGenerator) -> Case:
    # At 3,000 records bisect takes about 2,460 s.
    count = generator.select_size(3000, 300)
    writes = generator.generate_writes([0] * count, generator.rng.sample(range(count), count * 99 // 100))
    check = partial(targets.check_isolation, statistic="worst", limit=60 + 0.01 * count)
    return Case(f"an import of {count:,} records, 99% bad, on a quiet table", generator.build_incident(writes), check)


def build_brief_outage(generator: InputGenerator) -> Case:
    writes = generator.generate_writes(generator.generate_times(20, 15, start=-2))
    incident = generator.build_incident(writes, outage=Outage(0, 3), max_seconds=600)
    return Case("an outage of 3 s, 20 writes a second", incident, targets.check_brief_outage)


def build_outage(generator: InputGenerator) -> Case:
    seconds = generator.select_size(600, 25)
    writes = generator.generate_writes(generator.generate_times(20, seconds + 40))
    incident = generator.build_incident(writes, outage=Outage(0, seconds), max_seconds=HOUR)
    return Case(f"an outage of {seconds} s, 20 writes a second", incident, targets.check_outage)


def build_sharded_outage(generator: InputGenerator) -> Case:
    # At 4.8 writes a second a plain mapping catches up in about 180 s. The writes continue for longer than the limit.
    seconds = generator.select_size(600, 35)
    writes = generator.generate_writes(generator.generate_times(4.8, seconds * 1.5 + 20))
    incident = generator.build_incident(writes, outage=Outage(0, seconds), shard_count=12, record_seconds=0.5)
    return Case(f"an outage of {seconds} s on 12 shards, 0.5 s a record", incident, targets.check_catch_up)


def build_extrapolated_outage(generator: InputGenerator) -> Case:
    seconds = generator.select_size(40, 12)
    writes = generator.generate_writes(generator.generate_times(100, seconds))
    incident = generator.build_incident(writes, "unrecognized", outage=Outage(0, seconds), max_seconds=HOUR)
    check = partial(targets.check_extrapolated_outage, seconds=10 * HOUR, rate=100)
    return Case(f"an outage of 10 hours, 100 writes a second, extrapolated from one of {seconds} s", incident, check)


def build_outage_beyond_parking_limit(generator: InputGenerator) -> Case:
    """Verifies the assumptions of `build_extrapolated_outage`. It has no small size."""
    rate, seconds, count = 100, 10 * HOUR, targets.MAX_PARKED_PER_OUTAGE + 10_000
    writes = generator.generate_writes(generator.generate_times(rate, count / rate))
    incident = generator.build_incident(writes, "unrecognized", outage=Outage(0, seconds), max_seconds=24 * HOUR)
    title = f"an outage of 10 hours, 100 writes a second, of which the first {count:,} are simulated"
    check = partial(targets.check_outage_beyond_parking_limit, full_record_count=rate * seconds)
    return Case(title, incident, check, generator.select_one_kind())


def _build_rate_limited_backlog(generator: InputGenerator, count: int, limit: RateLimit) -> tuple[str, Incident]:
    title = f"{count:,} healthy records; the sink accepts {limit.records_per_second} a second ({limit.algorithm})"
    return title, generator.build_incident(generator.generate_writes([0] * count), rate_limit=limit)


def build_rate_limit(generator: InputGenerator, limit: RateLimit) -> Case:
    return Case(
        *_build_rate_limited_backlog(generator, generator.select_size(3000, 1000), limit), targets.check_rate_limit
    )


def build_low_rate_limit(generator: InputGenerator, limit: RateLimit) -> Case:
    # With a throwing handler a plain mapping never finishes, which would make any result pass.
    title, incident = _build_rate_limited_backlog(generator, generator.select_size(1000, 200), limit)
    return Case(title, incident, targets.check_low_rate_limit, peer_handler_kind="batchItemFailures")


def build_hot_key(
    generator: InputGenerator, rates: tuple[int, int], payload_bytes: int, max_record_age: int | None = None
) -> Case:
    """The sink accepts the key's first item after a fix of its own, so no deployment triggers replay."""
    rate, fixed_at = generator.select_size(*rates), 60
    end = fixed_at + 190  # Beyond the limit, so that the store must become empty under load.
    writes = [Write(0, "hot", fixed_at), *(Write(time, "hot") for time in generator.generate_times(rate, end))]
    incident = generator.build_incident(
        writes + generator.generate_writes(generator.generate_times(1, end)),
        record_seconds=0.0002,  # The store is under test, so the sink has ten times the capacity of the highest rate.
        payload_bytes=payload_bytes,
        configuration=Configuration(has_sort_key=True, max_record_age=max_record_age),
        fixed_at=fixed_at,
        max_seconds=900,
    )
    title = f"one partition key, {rate} writes a second of {payload_bytes / 1000:g} KB, fixed after {fixed_at} s"
    return Case(
        title + (f"; max_record_age {max_record_age} s" if max_record_age else ""), incident, targets.check_hot_key
    )


def build_slow_invocations(generator: InputGenerator) -> Case:
    # Invocations reach the sink 45 s apart, or 60 s after a timeout, so exactly one hangs in an outage of 50 s.
    start = generator.rng.uniform(150, 250)
    writes = generator.generate_writes(generator.generate_times(1, generator.select_size(HOUR, 1200)))
    incident = generator.build_incident(
        writes, invocation_seconds=45, outage=Outage(start, start + 50), failure_seconds=math.inf
    )
    return Case("each invocation takes 45 s of its 60; one times out", incident, targets.check_event_size)


def build_manual_replays(generator: InputGenerator) -> Case:
    fixed_at = generator.rng.uniform(300, 900)
    writes = [Write(0, "fixed", fixed_at), *generator.generate_writes([5])]
    replay_times = sorted(generator.rng.uniform(30, fixed_at - 5) for _ in range(10))
    incident = generator.build_incident(writes, manual_replay_times=replay_times, max_seconds=24 * HOUR)
    return Case("ten manual replays before a fix in the sink", incident, targets.check_retry_delay)


def build_tenant_recovery(generator: InputGenerator) -> Case:
    count, fixed_at = generator.select_size(1000, 300), generator.select_size(900, 150) * generator.rng.uniform(1, 2)
    writes = generator.generate_writes([0] * count + [5], range(count))
    for index in range(10):
        writes.insert(generator.rng.randrange(count), Write(0, f"recovering-{index}", fixed_at))
    incident = generator.build_incident(writes, "refused-connection")
    return Case(f"one tenant recovers beside {count:,} dead letters of another", incident, targets.check_retry_delay)


def build_account_limit(generator: InputGenerator, *, record_seconds: float) -> Case:
    writes = generator.generate_writes(generator.generate_times(60, generator.select_size(60, 20)))
    incident = generator.build_incident(writes, shard_count=16, concurrency_limit=10, record_seconds=record_seconds)
    check = partial(targets.check_delay, statistic="median", limit=5)
    return Case(f"16 shards, 60 writes a second of {record_seconds} s, an account limit of 10", incident, check)


_RUN_ERROR_NAMES = ("unavailable-text", "unavailable-class", "refused-connection")

CASE_BUILDERS: dict[str, Callable[[InputGenerator], Case]] = {
    **{
        f"failing-run-{name}": partial(build_failing_run, full_count=1000, small_count=100, error_name=name)
        for name in _RUN_ERROR_NAMES
    },
    "failing-run-short": partial(build_failing_run, full_count=100, small_count=10, error_name=None),
    "failing-run-longest": build_longest_failing_run,
    "hanging-run": build_hanging_run,
    "slow-failures": build_slow_failures,
    "periodic-hangs-60": partial(build_periodic_hangs, timeout=60),
    "periodic-hangs-900": partial(build_periodic_hangs, timeout=900),
    "single-hang": build_single_hang,
    "bad-import": build_bad_import,
    "outage-brief": build_brief_outage,
    "outage-minutes": build_outage,
    "outage-sharded": build_sharded_outage,
    "outage-hours": build_extrapolated_outage,
    "rate-limit-300-bucket": partial(build_rate_limit, limit=RateLimit(300, "token bucket")),
    "rate-limit-300-window": partial(build_rate_limit, limit=RateLimit(300, "fixed window")),
    "rate-limit-120-bucket": partial(build_rate_limit, limit=RateLimit(120, "token bucket")),
    "rate-limit-120-window": partial(build_rate_limit, limit=RateLimit(120, "fixed window")),
    "rate-limit-5-bucket": partial(build_low_rate_limit, limit=RateLimit(5, "token bucket")),
    "rate-limit-5-window": partial(build_low_rate_limit, limit=RateLimit(5, "fixed window")),
    "hot-key-100": partial(build_hot_key, rates=(100, 60), payload_bytes=1500),
    "hot-key-250": partial(build_hot_key, rates=(250, 1), payload_bytes=2500, max_record_age=600),
    "hot-key-500": partial(build_hot_key, rates=(500, 2), payload_bytes=1500),
    "slow-invocations": build_slow_invocations,
    "manual-replays": build_manual_replays,
    "tenant-recovery": build_tenant_recovery,
    # At 0.13 s a record, a plain mapping's median is about 0.22 s, and the function alone uses 7.8 of the 10 units.
    "account-limit": partial(build_account_limit, record_seconds=0.13),
    "account-limit-fast-sink": partial(build_account_limit, record_seconds=0.05),
}
# Each of these takes about 10 minutes, so it runs only by name: `python -m benchmarks.incidents NAME`.
OPTIONAL_CASE_BUILDERS = {"outage-hours-parking-limit": build_outage_beyond_parking_limit}


def build_case(name: str, seed: int, *, is_small: bool) -> Case:
    return (CASE_BUILDERS | OPTIONAL_CASE_BUILDERS)[name](InputGenerator(f"{seed}/{name}", is_small))
