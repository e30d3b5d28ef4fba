"""Prints each ratio beside its target. Fails if a target is missed or a comparison is invalid."""

from __future__ import annotations

import argparse
import importlib
import os
import platform
import random
import sys
import time

from local.environment import isolate_from_aws

from .harness import Options

GROUP_TITLES = {
    "relay_cpu": "The relay's CPU time, and the memory that it needs",
    "concurrency": "A sink of 20 ms (simulated, unless labeled real clock)",
    "poison_records": "Draining a shard with poison records (simulated)",
    "incidents": "Incidents: our consumer, a plain mapping and a bisecting one (simulated)",
    "costs": "Reads of the store, and the bill (simulated)",
    "runtime_cost": "The runtime's own cost",
    "search": "Search sync into OpenSearch and the cache",
    "replay": "Replay and resync (simulated time, real CPU time and memory)",
    "redelivery": "Redelivery (simulated time, real CPU time and memory)",
    "recovery": "Recovery time after a fix, and the cost of retries until then (simulated)",
    "synth": "Synthesis",
    "command_line": "The command line, against the emulator",
}


def main() -> bool:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--only", action="append", choices=GROUP_TITLES, help="run this group; may be repeated")
    parser.add_argument("--seed", type=int, default=random.randrange(10**6), help="the input seed; random by default")
    parser.add_argument(
        "--quick", action="store_true", help="smoke test with small inputs and few rounds; missed targets do not fail"
    )
    arguments = parser.parse_args()
    options = Options(seed=arguments.seed, quick=arguments.quick)

    isolate_from_aws()
    start_time, missed_count = time.monotonic(), 0
    print(f"Python {platform.python_version()}, {platform.machine()}, {os.cpu_count()} cores, {options}")
    for group in arguments.only or GROUP_TITLES:
        print(f"\n{GROUP_TITLES[group]}", flush=True)
        for row in importlib.import_module(f".{group}", __package__).run_group(options):
            print(row, flush=True)
            missed_count += row.is_missed
        print(f"  ({time.monotonic() - start_time:.0f} s so far)")
    print(f"\nTargets missed: {missed_count}. It took {time.monotonic() - start_time:.0f} s.")
    return missed_count > 0 and not options.quick


if __name__ == "__main__":
    sys.exit(main())
