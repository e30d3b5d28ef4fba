"""The read-only commands."""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Iterator
from contextlib import nullcontext
from itertools import islice
from typing import TYPE_CHECKING, TextIO

import click

from ...terminal_text import format_count
from ..options import EXIT_UNHEALTHY, LIMIT, TEXT, Target, with_selection, with_store
from . import fleet

if TYPE_CHECKING:
    from ...operations import Selection

_MAX_ITEMS_SHOWN = 100


@click.command()
@fleet.with_consumer_or_all_stacks
def status(target: Target, all_stacks: bool) -> int:
    """Show polling, lag, alarms, the backlog and the next step.

    With --all-stacks, show one line per consumer, worst first.
    """
    from ...operations import find_consumers, health
    from ..views.health import print_health_reports

    fleet.validate_scope(target, all_stacks)
    if all_stacks:
        return fleet.run_fleet_status(target)
    consumers = find_consumers(str(target.stack), target.consumer, **target.build_aws_arguments())
    # Unhealthy consumers come last, because the end of the output stays visible.
    reports = sorted(map(health, consumers), key=lambda report: report.needs_attention)
    print_health_reports(target, reports)
    return EXIT_UNHEALTHY if reports[-1].needs_attention else 0


@click.command("list")
@with_store
@with_selection
@click.option("--limit", type=LIMIT, default=50, show_default=True, help="At most this many items.")
def list_items(target: Target, selection: Selection, limit: int) -> None:
    """List the items that have dead letters, oldest first."""
    from ..views import dead_letters

    items = dead_letters.select_items(target, target.find_consumer(), selection, limit + 1).items
    dead_letters.print_list(target, items, limit)


@click.command()
@with_store
@with_selection
@click.option("--limit", type=LIMIT, default=10, show_default=True, help="At most this many dead letters.")
def show(target: Target, selection: Selection, limit: int) -> int:
    """Show an item's record, traceback, attempts and held changes.

    Shows each item that --key selects, up to 100, or else the oldest match.
    """
    from ... import operations
    from ..views import dead_letters

    consumer = target.find_consumer()
    item_limit = max(_MAX_ITEMS_SHOWN, len(selection.item_ids)) if selection.item_ids else 1
    items, unmatched_keys = dead_letters.select_items(target, consumer, selection, item_limit)
    dead_letters.print_details(target, (operations.show(consumer, item, limit) for item in items))
    return EXIT_UNHEALTHY if unmatched_keys or not items else 0


@click.command()
@with_store
@with_selection
@click.option("--limit", type=LIMIT, help="At most this many items.")
@click.option("--output", "-o", type=TEXT, metavar="FILE", help="A new file, instead of stdout.")
def export(target: Target, selection: Selection, limit: int | None, output: str | None) -> int:
    """Write dead letters as JSON Lines, which the test kit loads.

    The lines contain whole items, so protect them like the table.
    """
    from ... import operations
    from ...operations.inspection import has_records
    from .. import console

    consumer = target.find_consumer()
    notice_count = line_count = unreadable_count = 0

    def iter_items() -> Iterator[operations.DeadLetterSummary]:
        nonlocal notice_count, unreadable_count
        for item in islice(consumer.items(selection), limit):
            notice_count += not has_records(item)
            unreadable_count += item.letters > item.held + item.kept and not consumer.has_source_table
            yield item

    output_file = _create_private_file(output) if output else nullcontext(sys.stdout)
    with output_file as file, console.show_progress("Exporting") as set_progress:
        for line_count, line in enumerate(operations.export(consumer, iter_items()), 1):
            file.write(json.dumps(line) + "\n")
            set_progress(line_count)
    if output and target.as_json:
        console.print_json({"letters": line_count, "notices_left_out": notice_count, "output": output})
    skipped = f" Skipped {format_count(notice_count, 'notice')} with no record." if notice_count else ""
    console.print_error(f"Exported {format_count(line_count, 'dead letter')}.{skipped}")
    if unreadable_count:
        console.print_error(
            f"Skipped {format_count(unreadable_count, 'item')} under LATEST_STATE, because the source table is "
            "unknown, deleted or inaccessible. `list --json` has their keys."
        )
    return 0 if line_count and not unreadable_count else EXIT_UNHEALTHY


def _create_private_file(path: str) -> TextIO:
    """Fail if `path` exists: an earlier export may be the only copy of dead letters that were since discarded."""
    try:
        return open(path, "x", encoding="utf-8", opener=lambda name, flags: os.open(name, flags, 0o600))
    except OSError as error:
        raise click.BadParameter(f"cannot create {path!r}: {error.strerror}.", param_hint="--output") from None
