"""The `resilient-stream` command. Each command imports boto3 and Rich only when it runs, so that --help is fast."""

import click

from .commands.any_mapping import audit, rescue
from .commands.read import export, list_items, show, status
from .commands.redeliver import redeliver
from .commands.resync import resync
from .commands.template import run_generator
from .commands.write import discard, pause, replay, resume


@click.group(
    commands=[
        status,
        list_items,
        show,
        replay,
        discard,
        export,
        pause,
        resume,
        redeliver,
        resync,
        audit,
        rescue,
        run_generator,
    ]
)
@click.version_option(package_name="resilient-stream-consumer")
def main() -> None:
    """Inspect and repair the consumers of a stack. Start with `status`.

    `audit` and `rescue` work on any DynamoDB stream mapping, and need no stack.

    \b
    Exit codes:
      0    success, or healthy
      1    unhealthy: dead letters remain, there are findings, or nothing matched
      2    invalid usage, an unknown name, or a malformed file
      3    AWS rejected a request, or was unreachable
      130  interrupted
    """
