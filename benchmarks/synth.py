"""Times the app process that `cdk synth` runs. The CLI's time is equal for both sides, so it is excluded."""

from __future__ import annotations

import json
import time
from collections.abc import Iterator
from functools import partial
from statistics import median

from .harness import Options, Row, run_interleaved, run_python


def time_synthesis(side: str, count: int, _round: int = 0) -> dict[str, float]:
    start_time = time.perf_counter()
    result: dict[str, float] = json.loads(run_python("-m", "benchmarks.synth_app", side, str(count)))
    return result | {"total": time.perf_counter() - start_time}


def run_group(options: Options) -> Iterator[Row]:
    for side in ("ours", "peer"):
        time_synthesis(side, 1)  # jsii unpacks each library on its first use.
    cases = [("ours", 1), ("peer", 1), ("ours", 5), ("ours", 10), ("peer", 10)]
    results = run_interleaved(
        {case: partial(time_synthesis, *case) for case in cases}, range(1 if options.quick else 5)
    )

    def get_median(side: str, count: int, figure: str) -> float:
        return median(result[figure] for result in results[side, count])

    for count, target in ((1, 1.2), (10, None)):
        ours, peer = (get_median(side, count, "total") for side in ("ours", "peer"))
        resources = " / ".join(f"{get_median(side, count, 'resources'):.0f}" for side in ("ours", "peer"))
        figures = f"{ours:.2f} / {peer:.2f} s, {resources} resources"
        yield Row(f"{count} of them: ours / Solutions Constructs", figures, ours / peer, at_most=target)
    seconds_among_10, seconds_among_5 = (get_median("ours", count, "after_imports") / count for count in (10, 5))
    figures = f"{seconds_among_10 * 1000:.0f} / {seconds_among_5 * 1000:.0f} ms after imports"
    yield Row("time per consumer: among 10 / among 5", figures, seconds_among_10 / seconds_among_5, at_most=1.2)
