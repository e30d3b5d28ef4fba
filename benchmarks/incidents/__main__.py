"""Runs single cases of the group: `python -m benchmarks.incidents --seed 7 outage-brief`."""

from __future__ import annotations

import argparse
import sys

from local.environment import isolate_from_aws

from ..harness import Options
from .cases import CASE_BUILDERS, OPTIONAL_CASE_BUILDERS
from .group import run_group


def main() -> bool:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.incidents", description=__doc__)
    names = [*CASE_BUILDERS, *OPTIONAL_CASE_BUILDERS]
    parser.add_argument("names", nargs="+", choices=names, metavar="NAME", help=", ".join(names))
    parser.add_argument("--seed", type=int, default=0, help="the input seed, as `make bench` prints it")
    parser.add_argument("--quick", action="store_true", help="use the small inputs")
    arguments = parser.parse_args()

    isolate_from_aws()
    missed_count = 0
    for row in run_group(Options(arguments.seed, arguments.quick), arguments.names):
        print(row, flush=True)
        missed_count += row.is_missed
    return missed_count > 0


if __name__ == "__main__":
    sys.exit(main())
