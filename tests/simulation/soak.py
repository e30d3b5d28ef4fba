"""Runs the fault simulation for many seeds: `make soak`, or `make soak ARGS="--seed N"` to repeat one."""

import argparse
import sys
from collections import Counter
from multiprocessing import Pool
from typing import NamedTuple

from .incident_simulator import IncidentSimulator
from .randomized_simulator import RandomizedSimulator

_TIMED_SEED_INTERVAL = 10


class SeedResult(NamedTuple):
    counts: Counter
    worst_seconds: Counter  # By the name of a time bound. Empty unless the run is timed.
    violation: str | None


def is_timed_seed(seed):
    return seed % _TIMED_SEED_INTERVAL == _TIMED_SEED_INTERVAL - 1


def create_simulator(seed):
    return IncidentSimulator(seed) if is_timed_seed(seed) else RandomizedSimulator(seed)


def run_seed(seed):
    simulator = create_simulator(seed)
    try:
        simulator.run()
    except AssertionError as violation:
        message = f'seed {seed}: {violation}. Repeat it with: make soak ARGS="--seed {seed}"'
        return SeedResult(Counter(), Counter(), message)
    counts = simulator.event_counts + simulator.invariants.exemption_counts
    worst_seconds = simulator.time_bounds.worst_seconds if is_timed_seed(seed) else Counter()
    return SeedResult(counts + Counter(records=len(simulator.poller.history)), worst_seconds, None)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=10_000, help="the number of seeds to run")
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--seed", type=int, help="repeat one seed in this process")
    parser.add_argument("--processes", type=int, help="by default, one for each core")
    options = parser.parse_args()
    if options.seed is not None:
        simulator = create_simulator(options.seed)
        print(simulator.configuration)
        print(f"No violation. Trace checksum {simulator.run().trace_checksum:08x}")
        return 0

    total_counts, worst_seconds, violation_count = Counter(), Counter(), 0
    # A killed handler can leave its event loop open, and `select` fails once a process has 1,024 descriptors.
    with Pool(options.processes, maxtasksperchild=10) as pool:
        seeds = range(options.first, options.first + options.seeds)
        for seed_count, result in enumerate(pool.imap(run_seed, seeds, chunksize=20), 1):
            total_counts += result.counts
            worst_seconds |= result.worst_seconds
            if result.violation:
                violation_count += 1
                print(result.violation, flush=True)
            if seed_count % 1000 == 0:
                print(f"{seed_count:,} seeds", flush=True)
    record_count = total_counts.pop("records", 0)
    for name in sorted(total_counts, key=lambda name: (name.startswith("allowed"), name.startswith("runs"), name)):
        print(f"{total_counts[name]:>12,}  {name}")
    for name, seconds in sorted(worst_seconds.items()):
        print(f"{seconds:>10.1f} s  worst {name}")
    seed_counts = f"{options.seeds:,} seeds ({sum(map(is_timed_seed, seeds)):,} timed)"
    print(f"{seed_counts}, {record_count:,} records, {violation_count} violations (simulated)")
    return violation_count > 0


if __name__ == "__main__":
    sys.exit(main())
