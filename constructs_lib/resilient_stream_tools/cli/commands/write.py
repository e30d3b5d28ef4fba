"""The commands that modify a consumer's dead-letter store."""

from __future__ import annotations

import sys
from functools import partial
from typing import TYPE_CHECKING, Any

import click

from ...terminal_text import format_count
from ..options import EXIT_UNHEALTHY, LIMIT, TEXT, Rate, Target, compose_decorators, with_consumer, with_selection
from . import fleet

if TYPE_CHECKING:
    from ...operations import Selection

_LIVE_PAUSE_MESSAGE = (
    "Live delivery, automatic replay and resync stop within seconds. Invocations that are running finish. Changes wait "
    "in the stream, and are parked before they expire. Only `replay` sends anything"
)

_with_bulk_options = compose_decorators(
    with_selection,
    click.option("--all", "select_all", is_flag=True, help="Every item."),
    click.option("--limit", type=LIMIT, help="At most this many items, oldest first."),
    click.option("--dry-run", is_flag=True, help="Only show the selected items."),
)


def _validate_select_all(selection: Selection, select_all: bool) -> None:
    if select_all != all(criterion is None for criterion in selection):
        raise click.UsageError("Pass either --all, or any of --cause, --group, --key, --older-than and --newer-than.")


@click.command()
@with_consumer
@_with_bulk_options
@click.option("--rate", type=Rate(min=0.1, max=100_000), help="At most this many records per second.")
@click.option("--overtaken", is_flag=True, help="Also send abandoned changes that newer ones may have overtaken.")
@click.option("--record", type=TEXT, metavar="FILE", help="First replace the failing record of --key with this edit.")
def replay(
    target: Target, selection: Selection, select_all: bool, limit: int | None, dry_run: bool, **options: Any
) -> int:
    """Replay dead letters now, whether or not they are due."""
    from ...operations import Status
    from ..views import dead_letters, results

    has_record = options["record"] is not None
    if has_record and (len(selection.item_ids or ()) != 1 or dry_run or limit):
        raise click.UsageError("--record needs exactly one --key, and excludes --dry-run and --limit.")
    _validate_select_all(selection, select_all)
    consumer = target.find_consumer()
    items, unmatched_keys = dead_letters.select_items(target, consumer, selection, limit)
    if has_record and not items:
        return EXIT_UNHEALTHY
    if has_record:
        # Outside `run_and_report`, which would print empty totals before the error about a rejected edit.
        return results.print_results(target, Status.HEALED, consumer.replay(items, **options))
    if dry_run:
        dead_letters.print_preview(target, items)
        return 0
    exit_code = results.run_and_report(target, Status.HEALED, len(items), partial(consumer.replay, items, **options))
    return exit_code or (EXIT_UNHEALTHY if unmatched_keys else 0)


@click.command()
@fleet.with_consumer_or_all_stacks
@_with_bulk_options
@click.option("--table", "tables", type=TEXT, multiple=True, help="With --all-stacks: only this table. Repeatable.")
@click.option("--while-failing", is_flag=True, help="Replay the changes in order; drop those that fail the same way.")
@click.option("--erase", "everything", is_flag=True, help="Also drop held changes. A delete is delivered, keys only.")
@click.option("--force", is_flag=True, help="Also drop dead letters that are untried, or that an outage explains.")
@click.option("--yes", "-y", is_flag=True, help="Do not prompt for confirmation.")
def discard(
    target: Target, selection: Selection, select_all: bool, limit: int | None, dry_run: bool, yes: bool, **options: Any
) -> int:
    """Permanently drop failing dead letters, and release held changes."""
    from ...operations import Status
    from ...operations.discard_preview import exclude_unverified
    from ..views import dead_letters, results

    all_stacks, tables = options.pop("all_stacks"), options.pop("tables")
    fleet.validate_scope(target, all_stacks, tables)
    _validate_select_all(selection, select_all)
    erase, while_failing = options["everything"], options["while_failing"]
    if while_failing and erase:
        raise click.UsageError("--while-failing drops only dead letters that fail, so it excludes --erase.")
    if not (yes or dry_run) and (target.as_json or not sys.stdin.isatty()):
        raise click.UsageError("A discard is irreversible, and cannot prompt with --json or no terminal. Pass --yes.")
    if all_stacks:
        fleet.validate_fleet_erasure(selection, erase=erase, limit=limit)
        return fleet.run_fleet_erasure(target, selection.item_ids or (), tables, dry_run=dry_run, yes=yes)
    consumer = target.find_consumer()
    items, unmatched_keys = dead_letters.select_items(target, consumer, selection, limit)
    unverified_count = 0
    if dry_run or (items and not yes):
        selected_items = items
        if not (erase or options["force"]):
            # They are omitted from the request, because the outage could end while the prompt is open.
            items = exclude_unverified(consumer, selected_items, while_failing=while_failing)
        unverified_count = len(selected_items) - len(items)
        dead_letters.print_preview(target, selected_items, unverified_count=unverified_count)
        if dry_run:
            return 0
        if not items:
            return EXIT_UNHEALTHY
        scope = "every" if erase else "each still failing" if while_failing else "the failing"
        prompt = f"Drop {scope} dead letter of {format_count(len(items), 'item')}? The sink will never receive it"
        click.confirm(prompt, abort=True)
    operation = partial(consumer.discard, items, **options)
    exit_code = results.run_and_report(target, Status.DISCARDED, len(items), operation)
    return exit_code or (EXIT_UNHEALTHY if unmatched_keys or unverified_count or not (items or select_all) else 0)


@click.command()
@with_consumer
@click.option("--live", is_flag=True, help="Also stop live delivery and resync. Nothing is lost.")
def pause(target: Target, live: bool) -> None:
    """Stop automatic replay, or with --live all automatic delivery."""
    target.find_consumer().pause(live=live)
    state = _LIVE_PAUSE_MESSAGE if live else "Automatic replay is paused"
    _print_pause_state(target, True, f"{state} until you run: {target.format_command('resume')}")


@click.command()
@with_consumer
def resume(target: Target) -> None:
    """End any pause, and start replay."""
    target.find_consumer().resume()
    _print_pause_state(target, False, "Nothing is paused any more, and replay is starting.")


def _print_pause_state(target: Target, is_paused: bool, message: str) -> None:
    from .. import console

    if target.as_json:
        console.print_json({"paused": is_paused})
    else:
        console.print_line(message)
