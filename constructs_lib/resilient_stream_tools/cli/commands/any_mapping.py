"""The commands for any DynamoDB stream mapping, with or without this library."""

from __future__ import annotations

import click
from click.core import ParameterSource

from ..options import EXIT_AWS_ERROR, EXIT_INTERRUPTED, EXIT_UNHEALTHY, TEXT, Target, with_stack, with_target


@click.command()
@with_target("the manual's policy for audit")
def audit(target: Target) -> int:
    """Find the stream mappings that are blocked, or could become so.

    Reads every DynamoDB and Kinesis stream mapping of the account and Region, and changes nothing.
    """
    from ... import operations
    from ..views.audit import print_audit

    report = operations.audit(**target.build_aws_arguments())
    print_audit(target._replace(region=report.region), report)
    if any(mapping.has_findings for mapping in report.mappings):
        return EXIT_UNHEALTHY
    return EXIT_AWS_ERROR if report.unchecked else 0


@click.command()
@with_stack(required=False)
@with_target("the manual's policy for rescue, with grant_operate and grant_supply_records for --stack,")
@click.argument("source", type=TEXT)
@click.option("--output", "-o", type=TEXT, metavar="FILE", help="The file to create, or to append to.")
@click.option("--table", type=TEXT, help="Only the records of this table.")
@click.option("--delete", is_flag=True, help="Delete each message or object once all its records are saved.")
def rescue(target: Target, source: str, output: str | None, table: str | None, delete: bool) -> int:
    """Save the records that a mapping abandoned, before they expire.

    SOURCE is its on-failure destination: a queue's name, URL or ARN, or s3://bucket/prefix. The records are written to
    the file of --output, which the test kit loads, or become dead letters of the consumer in --stack.
    """
    from ... import operations
    from .. import console
    from ..views.rescue import print_rescue

    has_stack_option = click.get_current_context().get_parameter_source("stack") is ParameterSource.COMMANDLINE
    if (output and (has_stack_option or target.consumer)) or not (output or target.stack):
        raise click.UsageError("The records need exactly one destination. Pass either --output or --stack.")
    into, report = output or target.find_consumer(), operations.Rescue()

    def on_progress(current_report: operations.Rescue) -> None:
        nonlocal report
        report = current_report
        set_progress(report.handled or report.messages)

    try:
        with console.show_progress("Reading messages, then their records") as set_progress:
            report = operations.rescue(
                source, into, table=table, delete=delete, on_progress=on_progress, **target.build_aws_arguments()
            )
    except KeyboardInterrupt:
        console.print_error(f"Interrupted after saving {report.safe:,} of {report.messages:,} messages. Run it again.")
        return EXIT_INTERRUPTED
    print_rescue(target, report, output)
    return 0 if report.is_complete else EXIT_UNHEALTHY
