"""Print the progress and the results of a replay or a discard."""

from __future__ import annotations

from collections.abc import Callable

from ...exports import serialize_cause
from ...operations import Results, Status
from ...terminal_text import format_count
from ..console import print_error, print_json_stream, print_line, show_progress
from ..options import EXIT_INTERRUPTED, EXIT_UNHEALTHY, Target

_MAX_CAUSES_SHOWN = 10

UNVERIFIED_REASON = (
    "an outage explains their failure, or the handler has not been seen to fail on them; "
    "replay them once the sink is back, or --force drops them anyway"
)
_SKIP_REASONS = {
    Status.BUSY: "a replay, a discard or a hanging invocation holds their lease; `show` has details; retry later",
    Status.GONE: "they no longer have dead letters",
    Status.CHANGED: "their failing dead letter changed after it was selected; inspect them again",
    Status.OVERTAKEN: "newer changes may have overtaken them; replay --overtaken sends them anyway",
    Status.NOT_REPLAYABLE: "they are notices, or belong to an earlier table; discard them once they are resolved",
    Status.NOT_FAILING: "their changes only wait, for replay or behind another item's; --erase drops them anyway",
    Status.UNVERIFIED: UNVERIFIED_REASON,
    Status.DRAINING: "their changes are being delivered, and the remaining ones follow automatically",
    Status.UNFINISHED: "the invocation reached its deadline, or new changes arrived; retry",
}


def run_and_report(target: Target, expected: Status, item_count: int, operation: Callable[..., Results]) -> int:
    """Run `operation` with a progress bar, print its results even if it is interrupted, and return the exit code."""
    results = Results()

    def on_progress(current_results: Results) -> None:
        nonlocal results
        results = current_results
        set_progress(len(results))

    try:
        with show_progress("Replaying" if expected is Status.HEALED else "Discarding", item_count) as set_progress:
            operation(on_progress=on_progress)
    except KeyboardInterrupt:
        print_error("Interrupted. The request in flight will complete, and it is safe to run the command again.")
        return EXIT_INTERRUPTED
    finally:
        exit_code = print_results(target, expected, results, item_count - len(results))
    return exit_code


def print_results(target: Target, expected: Status, results: Results, unreached_count: int = 0) -> int:
    """Return the exit code."""
    counts: dict[str, int] = {expected: 0, Status.FAILING: 0}
    counts |= {status: count for status, count in results.statuses.items() if status not in _SKIP_REASONS}
    counts["skipped"] = sum(results.statuses[status] for status in _SKIP_REASONS)
    counts["not_reached"] = unreached_count
    if target.as_json:
        _print_json(expected, counts, results)
    else:
        _print_text(target, expected, counts, results)
    return 0 if results.statuses.keys() <= {expected, Status.HEALED, Status.GONE} else EXIT_UNHEALTHY


def _print_json(expected: Status, counts: dict[str, int], results: Results) -> None:
    discard_counts = {"discarded_letters": results.discarded_letters} if expected is Status.DISCARDED else {}
    unexpected_outcomes = (
        {"item_id": item.item_id, "status": outcome.status, "cause": outcome.cause and serialize_cause(outcome.cause)}
        for item, outcome in results
        if outcome.status is not expected
    )
    print_json_stream(counts | discard_counts, items=unexpected_outcomes)


def _print_text(target: Target, expected: Status, counts: dict[str, int], results: Results) -> None:
    labels = {expected: expected, "healed": "healed", "failing": "still failing"}
    labels |= {"skipped": "skipped", "not_reached": "not reached"}
    parts = (f"{counts[key]:,} {label}" for key, label in labels.items() if counts.get(key) or key == expected)
    print_line(f"Items: {', '.join(parts)}.", "bold")
    if count := results.discarded_letters:
        print_line(f"  {format_count(count, 'dead letter')} dropped. The replay function's log lists them.")
    if count := results.statuses[Status.REWOUND]:
        print_line(f"  {count:,} sent after newer changes, so the sink may be older. Write to those items again.")
    if count := results.statuses[Status.DELETE_PENDING]:
        print_line(f"  {count:,} erased, but the delete waits behind another change. Replay will send it.")
    for label, count in results.causes.most_common(_MAX_CAUSES_SHOWN):
        print_line(f"  {count:,} failing with {label}")
    for status, count in results.statuses.items():
        if status in _SKIP_REASONS:
            print_line(f"  {count:,} skipped: {_SKIP_REASONS[status]}")
    if results.causes:
        print_line(f"For the next step, run: {target.format_command('status')}")
