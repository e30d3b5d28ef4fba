"""The `--all-stacks` forms of `status` and `discard`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import click
from click.core import ParameterSource

from ...terminal_text import format_count
from ..options import EXIT_AWS_ERROR, EXIT_UNHEALTHY, Target, compose_decorators, with_stack, with_target

if TYPE_CHECKING:
    from ...operations import Erasure, Selection

with_consumer_or_all_stacks = compose_decorators(
    with_stack(required=False),
    with_target("the construct's grant_operate(role), with the manual's policy for --all-stacks,"),
    click.option("--all-stacks", is_flag=True, help="Instead of --stack: every consumer of the account and Region."),
)


def validate_scope(target: Target, all_stacks: bool, tables: Sequence[str] = ()) -> None:
    """`all_stacks` overrides a stack that comes from the environment."""
    has_stack_option = click.get_current_context().get_parameter_source("stack") is ParameterSource.COMMANDLINE
    if all_stacks and (has_stack_option or target.consumer):
        raise click.UsageError("--all-stacks excludes --stack and --consumer.")
    if not (all_stacks or target.stack):
        raise click.UsageError("Pass --stack, or --all-stacks.")
    if tables and not all_stacks:
        raise click.UsageError("--table needs --all-stacks.")


def validate_fleet_erasure(selection: Selection, *, erase: bool, limit: int | None) -> None:
    """A filter or a limit could leave some of an item's dead letters behind."""
    has_other_criteria = any(criterion is not None for criterion in selection._replace(item_ids=None))
    if not (erase and selection.item_ids) or has_other_criteria or limit:
        raise click.UsageError("discard --all-stacks needs --erase and --key, and takes no other selection or --limit.")


def run_fleet_status(target: Target) -> int:
    from ...operations import BadRequest, ConsumerState, read_fleet_status
    from ..views.fleet import print_fleet_status

    if not (statuses := read_fleet_status(**target.build_aws_arguments())):
        raise BadRequest("There is no consumer in this account and Region. Check --region and --profile.")
    print_fleet_status(target, statuses)
    if any(status.needs_attention for status in statuses):
        return EXIT_UNHEALTHY
    return EXIT_AWS_ERROR if any(status.state is ConsumerState.UNKNOWN for status in statuses) else 0


def run_fleet_erasure(target: Target, keys: Sequence[str], tables: Sequence[str], *, dry_run: bool, yes: bool) -> int:
    from ...operations import ErasureState, plan_erasure
    from ..views.fleet import print_erasures

    erasures = plan_erasure(keys, tables=tables, **target.build_aws_arguments())
    if dry_run or not any(erasure.items for erasure in erasures):
        print_erasures(target, erasures)
    else:
        erasures = _confirm_and_erase(target, erasures, yes=yes)
    states = {erasure.state for erasure in erasures}
    if ErasureState.UNCHECKED in states:
        return EXIT_AWS_ERROR
    return EXIT_UNHEALTHY if ErasureState.INCOMPLETE in states else 0


def _confirm_and_erase(target: Target, plan: list[Erasure], *, yes: bool) -> list[Erasure]:
    from ...operations import execute_erasure
    from ..console import print_line
    from ..views.fleet import print_erasures

    if not target.as_json:
        print_erasures(target, plan)
        if not yes:
            consumers = format_count(sum(bool(erasure.items) for erasure in plan), "consumer")
            click.confirm(
                f"Drop the planned dead letters of {consumers}? The sinks will never receive them", abort=True
            )
        print_line()
    results: list[Erasure] = []
    try:
        results.extend(execute_erasure(plan))
    finally:  # After Ctrl-C, the remaining consumers are reported as planned.
        print_erasures(target, results + plan[len(results) :])
    return results
