"""Shared benchmark code: result rows, targets and interleaved timing."""

from __future__ import annotations

import contextlib
import io
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from local.install import PROJECT_ROOT

Name = TypeVar("Name")
Input = TypeVar("Input")
Output = TypeVar("Output")


@dataclass(frozen=True)
class Options:
    seed: int = 0
    quick: bool = False

    def scale_size(self, size: int) -> int:
        return max(1, size // 10) if self.quick else size


class Row(NamedTuple):
    """A ratio and its underlying figures. Without `at_least` or `at_most` it has no target. `ratio` is optional."""

    label: str
    figures: str
    ratio: float | None = None
    at_least: float | None = None
    at_most: float | None = None

    @property
    def is_missed(self) -> bool:
        if self.ratio is None:
            return False
        is_below_target = self.at_least is not None and self.ratio < self.at_least
        return is_below_target or (self.at_most is not None and self.ratio > self.at_most)

    def __str__(self) -> str:
        ratio = "" if self.ratio is None else f"{self.ratio:,.2f}"
        bounds = [(">=", self.at_least), ("<=", self.at_most)]
        target = " ".join(f"{sign} {bound:g}" for sign, bound in bounds if bound is not None)
        status = "MISSED" if self.is_missed else "met" if target else ""
        return f"  {self.label:<58}{ratio:>9}  {target:<9}{status:<8}{self.figures}"


def run_interleaved(
    sides: Mapping[Name, Callable[[Input], Output]], inputs: Iterable[Input]
) -> dict[Name, list[Output]]:
    """Run each of `sides` on each of `inputs`. The order rotates, so that transient load affects all sides equally."""
    results: dict[Name, list[Output]] = {name: [] for name in sides}
    order = list(sides)
    for input_value in inputs:
        for name in order:
            results[name].append(sides[name](input_value))
        order.append(order.pop(0))
    return results


def measure_medians(sides: Mapping[Name, Callable[[Input], float]], inputs: Iterable[Input]) -> dict[Name, float]:
    return {name: statistics.median(results) for name, results in run_interleaved(sides, inputs).items()}


def measure_seconds(
    function: Callable[..., object], *arguments: object, timer: Callable[[], float] = time.perf_counter
) -> float:
    """Return the duration of `function(*arguments)` by `timer`. Its stdout is written to a discarded buffer."""
    with contextlib.redirect_stdout(io.StringIO()):
        start_time = timer()
        function(*arguments)
        return timer() - start_time


def run_python(*arguments: str, stdin: str | None = None) -> str:
    """Run a new interpreter and return its last output line. It can cache bytecode, as an installed package does."""
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    result = subprocess.run(
        [sys.executable, *arguments],
        input=stdin,
        env=environment,
        cwd=PROJECT_ROOT,
        text=True,
        stdout=subprocess.PIPE,
        check=True,
    )
    return result.stdout.splitlines()[-1]


def require(condition: object, reason: str) -> None:
    """Fail the benchmark unless `condition` holds: a side that skipped work cannot be compared."""
    if not condition:
        raise RuntimeError(f"The benchmark is invalid: {reason}.")
