"""The sink faults of a timed run. Each incident is a plan: what is written, and how the sink fails until it ends."""

from collections.abc import Callable
from typing import NamedTuple

# The relay of each shard has a successful invocation before the incident starts.
WARM_UP_SECONDS = 10
HOT_KEY = "hot"
_KEY_COUNT = 400


class Write(NamedTuple):
    offset_seconds: float  # From the start of the incident.
    key: str
    is_bad: bool = False


class Incident(NamedTuple):
    duration_seconds: float
    writes: list[Write]
    failure_mode: str = "error"
    failure_seconds: float = 0  # How long a call takes before it fails.
    is_outage: bool = False  # Every record fails, and not only the bad ones.
    records_per_second: float = 0  # The sink's quota, if it has one.
    is_rate_configured: bool = False  # `max_records_per_second` is set to the quota.
    hot_call_seconds: float = 0  # How much longer than others a call for `HOT_KEY` takes.

    @property
    def is_slow(self):
        return self.failure_mode == "hang" or self.failure_seconds > 0


def plan_bad_import(rng):
    """Bad records in a row, which can fill several batches. A few healthy ones may be among them."""
    healthy_rate = rng.choice((0, 0, 0.02))
    imported = [Write(0, f"import{n}", rng.random() >= healthy_rate) for n in range(rng.choice((20, 150, 300)))]
    return Incident(40, imported + _generate_load(rng, 60), _choose_fast_failure_mode(rng))


def plan_scattered_failures(rng):
    duration_seconds = rng.choice((60, 60, 400))
    writes = _generate_load(rng, duration_seconds + 20, bad_until=60, bad_rate=rng.choice((0.02, 0.2)))
    return Incident(duration_seconds, writes, _choose_fast_failure_mode(rng))


def plan_slow_failures(rng):
    writes = _generate_load(rng, 120, bad_until=100, bad_rate=rng.choice((0.02, 0.05)))
    return Incident(100, writes, failure_seconds=rng.choice((2, 8, 30)))


def plan_hangs(rng):
    imported = [Write(0, f"import{n}", is_bad=True) for n in range(rng.choice((0, 0, 30)))]
    return Incident(100, imported + _generate_load(rng, 120, bad_until=100, bad_rate=0.02), "hang")


def plan_outage(rng):
    duration_seconds = rng.choice((3, 30, 130))
    failure_mode = rng.choice(("error", "connection error", "exit", "hang"))
    return Incident(duration_seconds, _generate_load(rng, duration_seconds + 40), failure_mode, is_outage=True)


def plan_rate_limit(rng):
    """The load continues at a tenth of the quota or less, after a burst that takes the sink 10 seconds."""
    records_per_second = rng.choice((30, 60))
    burst = [Write(0, f"import{n}") for n in range(10 * records_per_second)]
    return Incident(120, burst + _generate_load(rng, 40), records_per_second=records_per_second)


def plan_configured_rate(rng):
    """The burst takes 10 seconds at `max_records_per_second`, which is longer than a short `max_blocking_time`."""
    records_per_second = rng.choice((10, 30, 50))
    burst = [Write(0, f"import{n}") for n in range(10 * records_per_second)]
    writes = burst + _generate_load(rng, 15)
    return Incident(120, writes, records_per_second=records_per_second, is_rate_configured=True)


def plan_lockout(rng):
    """Every call fails with the time that remains, as `retry_after_seconds`."""
    duration_seconds = rng.choice((4, 30, 90))
    return Incident(duration_seconds, _generate_load(rng, duration_seconds + 20), "retry after", is_outage=True)


def plan_hot_key(rng):
    """The first write of the key is bad, and its writes continue until well after the retry that follows the fix."""
    hot_writes = [Write(index / 5, HOT_KEY, is_bad=index == 0) for index in range(5 * 220)]
    writes = hot_writes + _generate_load(rng, 220)
    return Incident(20, writes, _choose_fast_failure_mode(rng), hot_call_seconds=rng.choice((0, 0.04)))


PLANS: dict[str, Callable] = {
    "bad import": plan_bad_import,
    "scattered failures": plan_scattered_failures,
    "slow failures": plan_slow_failures,
    "hangs": plan_hangs,
    "outage": plan_outage,
    "rate limit": plan_rate_limit,
    "configured rate": plan_configured_rate,
    "lockout": plan_lockout,
    "hot key": plan_hot_key,
}


def _choose_fast_failure_mode(rng):
    return rng.choice(("poison", "error", "error", "connection error", "exit"))


def _generate_load(rng, seconds, *, bad_until=0, bad_rate=0.0):
    """Return Poisson arrivals to random keys: 3 a second, or fewer in a long run."""
    writes, offset_seconds, rate = [], 0.0, min(3, 400 / seconds)
    while (offset_seconds := offset_seconds + rng.expovariate(rate)) < seconds:
        is_bad = offset_seconds < bad_until and rng.random() < bad_rate
        writes.append(Write(offset_seconds, f"key{rng.randrange(_KEY_COUNT)}", is_bad))
    return writes
