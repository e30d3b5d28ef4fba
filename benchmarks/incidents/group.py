"""Runs the cases in two processes, and reports each check for the handler kind that does worst on it."""

from __future__ import annotations

import gc
import multiprocessing
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor
from decimal import ROUND_FLOOR, Context
from typing import NamedTuple

from ..harness import Options, Row
from .cases import CASE_BUILDERS, build_case
from .comparison import Case, Check, Comparison
from .deployments import synthesize_deployment
from .simulation import Result
from .targets import QUANTILES, compute_delay


class Report(NamedTuple):
    checks: list[Check]
    descriptions: dict[str, str]
    """By side."""


def describe_result(result: Result) -> str:
    delays = ", ".join(f"{name} {compute_delay(result, name):,.2f}" for name in QUANTILES)
    text = f"delay {delays} s"
    if unapplied_count := result.count_unapplied():
        text += f" or more ({unapplied_count:,} healthy never applied)"
    text += f"; {result.duplicate_count:,} duplicates, {result.abandoned_count:,} abandoned"
    if result.parked_count:
        text += f", {result.parked_count:,} parked, {result.write_units:,.0f} write units"
    return f"{text}, {result.usd:.4f} USD"


def build_report(comparison: Comparison) -> Report:
    sides = {"ours": comparison.ours, "plain": comparison.plain, "bisect": comparison.bisect}
    return Report(comparison.run_checks(), {side: describe_result(result) for side, result in sides.items()})


def _truncate_limit(limit: float) -> float:
    """Round to the four digits that fit in a row, and down, so that no miss is hidden."""
    return float(Context(prec=4, rounding=ROUND_FLOOR).create_decimal(str(limit)))


def build_rows(name: str, case: Case, reports: Mapping[str, Report]) -> Iterator[Row]:
    """`reports` is by handler kind. The three sides are shown for the kind that does worst on any check."""
    yield Row(f"{name}: {case.title}; {case.incident.error.type.__name__}", "")
    checks_by_index: dict[int, dict[str, Check]] = defaultdict(dict)
    for kind, report in reports.items():
        for index, check in enumerate(report.checks):
            checks_by_index[index][kind] = check
    for checks in checks_by_index.values():
        worst = max(checks.values(), key=Check.compute_severity)
        figures = ", ".join(f"{kind} {check.value:,.5g}" for kind, check in checks.items())
        yield Row(f"  {worst.label}", figures, worst.value, at_most=_truncate_limit(worst.limit))
    worst_kind = max(reports, key=lambda kind: max(map(Check.compute_severity, reports[kind].checks)))
    for side, description in reports[worst_kind].descriptions.items():
        kind = worst_kind if side == "ours" else case.peer_handler_kind or worst_kind
        yield Row(f"  {side}, {kind}", description)


def _configure_garbage_collection() -> None:
    """A simulation keeps every record, so frequent collections would traverse them again and free little."""
    gc.set_threshold(100_000)


def run_group(options: Options, names: Iterable[str] = CASE_BUILDERS) -> Iterator[Row]:
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn"), _configure_garbage_collection) as pool:
        submitted = []
        for name in names:
            case = build_case(name, options.seed, is_small=options.quick)
            deployment = synthesize_deployment(case.incident.configuration)
            futures = {
                kind: pool.submit(build_report, Comparison(case, kind, deployment)) for kind in case.handler_kinds
            }
            submitted.append((name, case, futures))
        for name, case, futures in submitted:
            yield from build_rows(name, case, {kind: future.result() for kind, future in futures.items()})
