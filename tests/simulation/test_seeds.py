import os
import subprocess
import sys
from itertools import count, islice

import pytest

from . import invocation_limits, time_bounds
from .incident_simulator import IncidentSimulator
from .incidents import PLANS
from .invariants import LATE_WRITE, LONG_OUTAGE
from .mutations import TIME_MUTATIONS, remove_rule
from .randomized_simulator import FAILURE_MODES, MAX_FAULT_RATES, MAX_OPERATOR_RATES
from .soak import is_timed_seed, run_seed

MIN_SEED_COUNT, MAX_SEED_COUNT = 100, 1500
# These are known to have events that the first seeds lack. After a change to the simulation, the search takes longer.
RARE_EVENT_SEEDS = (160,)
EXPECTED_EVENTS = {
    *MAX_FAULT_RATES,
    *MAX_OPERATOR_RATES,
    *(f"bad record: {failure_mode}" for failure_mode in FAILURE_MODES),
    "duplicate skipped",
    "runs with item_filter=True",
    "change ignored for its kind",
    "overtaken dead letters rewound",
    "expired tombstone",
    "function timeout",
    "account concurrency exceeded",
    "abandoned by lambda",
    "key leased to an invocation that the relay function detached",
    "key leased to an invocation that the replay function detached",
    "replay started by the relay",
    f"records checked for {time_bounds.HEALTHY}",
    "redelivery of all keys",
    "redelivery of selected keys",
    "changes redelivered with new_event_ids=True",
    "changes redelivered with new_event_ids=False",
    "changes whose items were sent again",
    "pause longer than max_record_age=True",
    "pause longer than max_record_age=False",
    "edit acknowledged",
    "runs with max_records_per_second",
    "response with retry_after_seconds",
    LATE_WRITE,
    LONG_OUTAGE,
}
# For each rule, an incident that needs it, a seed that is known to, and the checks that must report its removal.
TIME_RULE_DETECTORS = {
    "stop_waiting_for_outage": ("bad import", 119, [time_bounds.HEALTHY]),
    "detach_hangs": ("hangs", 39, [time_bounds.HEALTHY]),
    "running_lease_ends_after_timeout": ("hangs", 39, [time_bounds.BESIDE_HANG]),
    "trigger_replay": ("outage", 1209, [time_bounds.OUTAGE_RECOVERY]),
    "retry_by_age": ("scattered failures", 69, [time_bounds.RETRY_RECOVERY]),
    "control_congestion": ("rate limit", 149, [time_bounds.RATE_LIMITED, time_bounds.PARKED_UNDER_RATE_LIMIT]),
    "use_record_results": ("scattered failures", 1499, [time_bounds.DUPLICATES]),
    "wait_for_slot": ("configured rate", 29, [invocation_limits.RATE]),
    "use_most_of_limit": ("configured rate", 29, [time_bounds.THROUGHPUT]),
    "hold_probes": ("lockout", 269, [invocation_limits.BREAKER]),
}
MAX_SEEDS_TO_DETECT = 6


def find_violation(seed):
    return run_seed(seed).violation


def iter_timed_seeds(incident_name, first_seed=0):
    seeds = filter(is_timed_seed, count(first_seed))
    return (seed for seed in seeds if IncidentSimulator(seed).incident_name == incident_name)


@pytest.mark.slow
def test_no_seed_violates_a_guarantee_and_every_fault_occurs():
    missing_events = set(EXPECTED_EVENTS)
    for seed_count, seed in enumerate([*RARE_EVENT_SEEDS, *range(MAX_SEED_COUNT)]):
        result = run_seed(seed)
        assert result.violation is None
        missing_events -= result.counts.keys()
        if seed_count >= MIN_SEED_COUNT and not missing_events:
            break
    assert not missing_events


@pytest.mark.parametrize("seed", range(-20, 0))
def test_seed_violates_no_guarantee(seed):
    """A small sample for runs that exclude slow tests."""
    assert find_violation(seed) is None


@pytest.mark.parametrize("incident_name", PLANS)
def test_incident_stays_within_the_time_bounds(incident_name):
    result = run_seed(next(iter_timed_seeds(incident_name)))
    assert result.violation is None
    assert result.worst_seconds[time_bounds.HEALTHY] > 0


@pytest.mark.slow
@pytest.mark.parametrize("rule", TIME_MUTATIONS)
def test_time_bounds_detect_a_removed_rule_within_a_few_seeds(rule):
    incident_name, first_seed, check_names = TIME_RULE_DETECTORS[rule]
    for seed in islice(iter_timed_seeds(incident_name, first_seed), MAX_SEEDS_TO_DETECT):
        with remove_rule(rule):
            violation = find_violation(seed) or ""
        if all(f"{name}: " in violation for name in check_names) and find_violation(seed) is None:
            return
    pytest.fail(f"None of {MAX_SEEDS_TO_DETECT} seeds violates {check_names} only when {rule} is removed.")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rule", "first_seed"),
    [
        ("reread_after_delivery", 91),
        ("read_blocked_keys_per_batch", 1),
        ("exclusive_lease", 58),
        ("detach_blocks_keys", 1955),
        ("save_cursor_after_entries", 10),
        ("edit_replaces_every_copy", 144),
        ("pause_closes_gate", 3),
        ("dirty_item_keeps_retry_after", 1900),
    ],
)
def test_simulation_detects_a_removed_rule_and_reports_the_seed(rule, first_seed):
    """`first_seed` is known to detect the removal. After a change to the simulation, the search only takes longer."""
    seeds = (seed for seed in range(first_seed, 3000) if not is_timed_seed(seed))
    with remove_rule(rule):
        seed, violation = next((seed, message) for seed in seeds if (message := find_violation(seed)))
        assert f"--seed {seed}" in violation
        assert find_violation(seed) == violation
    assert find_violation(seed) is None


@pytest.mark.slow
@pytest.mark.parametrize("seed", ["7", "9"])
def test_seed_is_deterministic_across_processes(seed):
    def run_soak(hash_seed):
        command = [sys.executable, "-m", "tests.simulation.soak", "--seed", seed]
        return subprocess.check_output(command, env={**os.environ, "PYTHONHASHSEED": hash_seed}, text=True)

    output = run_soak("1")
    assert "Trace checksum" in output
    assert run_soak("2") == output
