"""The `redeliver` command."""

from __future__ import annotations

import sys
import time
from typing import TYPE_CHECKING, BinaryIO

import click

from ..options import EXIT_UNHEALTHY, TEXT, Target, with_consumer
from ..times import InvalidTime, format_instant, parse_time

if TYPE_CHECKING:
    from ...key_selection import Key
    from ...operations import Consumer, RedeliveryReport


def _parse_since(_context: click.Context, _option: click.Parameter, text: str) -> int:
    try:
        return parse_time(text, time.time())
    except InvalidTime as error:
        raise click.BadParameter(str(error)) from None


@click.command()
@with_consumer
@click.option("--since", required=True, callback=_parse_since, metavar="TIME", help="10:00 (local), 2h, or ISO 8601.")
@click.option("--key", "typed_keys", type=TEXT, multiple=True, metavar="ID", help="Only this item or partition key.")
@click.option("--keys", "key_file", type=click.File("rb"), help="Only these items: a file of ids, CSV or JSON.")
@click.option("--new-event-ids", is_flag=True, help="For a handler that deduplicates by event id.")
@click.option("--dry-run", is_flag=True, help="Only count the records, and estimate the cost.")
@click.option("--yes", "-y", is_flag=True, help="Do not prompt for confirmation.")
def redeliver(
    target: Target,
    since: int,
    typed_keys: tuple[str, ...],
    key_file: BinaryIO | None,
    new_event_ids: bool,
    dry_run: bool,
    yes: bool,
) -> int:
    """Deliver the stream's changes again, from a time in the last 24 hours."""
    from ... import operations
    from .. import console
    from ..views import redelivery

    console.print_error(f"Since {format_instant(since)}.")
    consumer = target.find_consumer()
    keys = _collect_keys(consumer, typed_keys, key_file)
    progress = redelivery.ProgressDisplay()

    def confirm_plan(plan: RedeliveryReport) -> None:
        progress.close()
        redelivery.print_plan(plan, console.print_error)
        if not (yes or plan.is_attached):
            if target.as_json or not sys.stdin.isatty():
                raise click.UsageError("Nothing was sent. With --json or no terminal, a redelivery needs --yes.")
            click.confirm("Deliver them again?", abort=True, err=True)

    try:
        report = operations.redeliver(
            consumer,
            since=since,
            keys=keys,
            new_event_ids=new_event_ids,
            dry_run=dry_run,
            on_plan=confirm_plan,
            on_progress=progress.update,
        )
    except (KeyboardInterrupt, Exception) as error:
        progress.close()
        if progress.has_started and not isinstance(error, operations.BadRequest):
            console.print_error("A redelivery that has started continues by itself. The same command attaches to it.")
        raise
    progress.close()
    redelivery.print_result(target, report)
    return 0 if dry_run or report.is_complete else EXIT_UNHEALTHY


def _collect_keys(consumer: Consumer, typed_keys: tuple[str, ...], key_file: BinaryIO | None) -> list[Key] | None:
    from resilient_stream_runtime.model.item_ids import parse_item_id

    from ..key_files.validation import read_key_file

    item_ids = read_key_file(key_file, consumer.table).item_ids if key_file else []
    # As attributes, so that an id from the file cannot also select a partition key.
    return [*typed_keys, *(parse_item_id(item_id, consumer.table.get_key_types()) for item_id in item_ids)] or None
