"""The `resync` command."""

from __future__ import annotations

import json
import sys
from itertools import islice
from typing import TYPE_CHECKING, BinaryIO

import click

from ...terminal_text import escape_unprintable, format_count
from ..options import EXIT_INTERRUPTED, EXIT_UNHEALTHY, TEXT, Target, with_consumer

if TYPE_CHECKING:
    from ..key_files.validation import KeyFile

_MAX_ABSENT_IDS_SHOWN = 20


@click.command()
@with_consumer
@click.option("--keys", type=click.File("rb"), help="Only these items: a file of ids, a CSV file, or JSON.")
@click.option("--resume", "run", type=TEXT, metavar="RUN", help="Continue a run that failed or was stopped.")
@click.option("--dry-run", is_flag=True, help="Only validate the file of --keys, and print its ids.")
@click.option("--yes", "-y", is_flag=True, help="Do not prompt before sending ids that have no item as deletes.")
def resync(target: Target, keys: BinaryIO | None, run: str | None, dry_run: bool, yes: bool) -> int:
    """Send the table, or some of its items, to the function again."""
    from ... import operations
    from ...operations.resyncing import validate_resync_support
    from .. import console
    from ..key_files.validation import read_key_file

    if keys and run:
        raise click.UsageError("A resumed run keeps its own keys. Pass --keys or --resume, not both.")
    if dry_run and not keys:
        raise click.UsageError("--dry-run validates a key file, so it needs --keys.")
    consumer = target.find_consumer()
    validate_resync_support(consumer, requires_state_machine=not dry_run)
    item_ids = None
    if keys:
        with console.show_progress("Looking up ids") as set_progress:
            item_ids, absent_ids = key_file = read_key_file(keys, consumer.table, set_progress)
        _print_absent_ids(key_file, limit=None if dry_run else _MAX_ABSENT_IDS_SHOWN)
        if dry_run:
            json.dump(item_ids, sys.stdout, indent=2)  # Incremental, since there may be millions.
            print()
            return 0
        if absent_ids and not yes:
            _confirm_deletes(target, len(absent_ids))
    try:
        with console.show_progress("Resyncing", len(item_ids) if item_ids else None) as set_progress:
            *_, totals = operations.resync(
                consumer, item_ids, resume=run, on_progress=lambda sums: set_progress(sums["synced"] + sums["parked"])
            )
    except KeyboardInterrupt:
        hint = " The remaining keys need another run." if item_ids else ""
        console.print_error(f"Interrupted. A resync that has started continues, and `status` shows it.{hint}")
        return EXIT_INTERRUPTED
    if target.as_json:
        console.print_json(totals)
    else:
        console.print_line(f"Items: {totals['synced']:,} synced, {totals['parked']:,} parked.", "bold")
        if totals["absent"]:
            console.print_line(f"  Sent as deletes: {format_count(totals['absent'], 'key')} with no item in the table.")
    return EXIT_UNHEALTHY if totals["parked"] else 0


def _print_absent_ids(key_file: KeyFile, limit: int | None) -> None:
    """Print to standard error, which keeps standard output valid JSON."""
    item_ids, absent_ids = key_file
    click.echo(f"Ids with no item in the table: {len(absent_ids):,} of {len(item_ids):,}.", err=True)
    for location, item_id in islice(absent_ids, limit):
        click.echo(f"  {location}: {escape_unprintable(item_id)}", err=True)
    if limit is not None and len(absent_ids) > limit:
        click.echo(f"  and {len(absent_ids) - limit:,} more; --dry-run lists all of them.", err=True)


def _confirm_deletes(target: Target, absent_count: int) -> None:
    deletes = format_count(absent_count, "delete")
    if target.as_json or not sys.stdin.isatty():
        raise click.UsageError(f"Nothing was sent. With --json or no terminal, sending {deletes} needs --yes.")
    click.confirm(f"Resync, and send {deletes} to the sink?", abort=True, err=True)
