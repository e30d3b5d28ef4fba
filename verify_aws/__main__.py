from __future__ import annotations

import signal
from collections import Counter
from collections.abc import Iterable

import boto3
import click
from botocore.exceptions import BotoCoreError, ClientError
from rich.console import Console
from rich.table import Table

from resilient_stream_tools.testing import Assumptions

from .experiment import deploy_experiment
from .findings import Finding, collect_findings
from .probes import build_template


@click.command()
@click.option("--profile", help="As in the AWS CLI.")
@click.option("--region", help="As in the AWS CLI.")
@click.option("--watch", type=click.FloatRange(0, 3600), default=600, show_default=True, help="Seconds to watch for.")
def main(profile: str | None, region: str | None, watch: float) -> None:
    """Measure, in your own AWS account, what the poller model and the relay have to assume."""
    # Handle these signals like Ctrl-C, so that the cleanup runs.
    for signal_number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(signal_number, signal.default_int_handler)
    try:
        session = boto3.Session(profile_name=profile, region_name=region)
        confirm_deployment(session, watch)
        with deploy_experiment(session) as experiment:
            experiment.run(watch)
            print_findings(collect_findings(experiment))
    except (BotoCoreError, ClientError, TimeoutError) as error:
        raise click.ClickException(str(error)) from error


def confirm_deployment(session: boto3.Session, watch_seconds: float) -> None:
    resource_counts = Counter(resource["Type"] for resource in build_template()["Resources"].values())
    click.echo(
        f"This creates one stack with {resource_counts['AWS::Lambda::Function']} functions and their roles, "
        f"{resource_counts['AWS::DynamoDB::Table']} on-demand tables and a bucket,\n"
        f"runs it for {watch_seconds / 60:.0f} minutes and a few more, and deletes it. AWS bills the requests."
    )
    click.confirm("Look up the account of your current credentials?", abort=True)
    endpoint = session.client("cloudformation").meta.endpoint_url
    identity = session.client("sts").get_caller_identity()
    click.echo(f"Account {identity['Account']}, as {identity['Arn']}, in {session.region_name} ({endpoint}).")
    if click.prompt("Type the account's number to deploy there").strip() != identity["Account"]:
        raise click.ClickException(f"The input does not match account {identity['Account']}, so nothing was created.")


def print_findings(findings: Iterable[Finding]) -> None:
    table = Table("Assumption", "Model", "Observed", "Details", box=None)
    for name, value, details in findings:
        model_value = getattr(Assumptions(), name, True)
        table.add_row(name, str(model_value), "unsettled" if value is None else str(value), details)
    console = Console(markup=False, highlight=False, width=140)
    console.print(table)
    console.print(
        "Not checked: whether sequence numbers rise across a shard split, which only DynamoDB can bring about."
    )


if __name__ == "__main__":
    main()
