"""Starts the template generator. Its options come from the construct, so only this command imports the CDK."""

import os
import shutil

import click

# The CDK CLI sets these for an app that runs this command. They would apply that app's feature flags.
_CDK_CONTEXT_VARIABLES = ("CDK_CONTEXT_JSON", "CONTEXT_OVERFLOW_LOCATION_ENV")


@click.command("template", add_help_option=False, context_settings={"ignore_unknown_options": True})
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
@click.pass_context
def run_generator(context: click.Context, arguments: tuple[str, ...]) -> None:
    """Write the construct as a CloudFormation template."""
    if not shutil.which(os.environ.get("JSII_NODE", "node")):
        raise click.UsageError("This command runs the AWS CDK, which needs Node.js. Install it, with `node` on PATH.")
    for name in _CDK_CONTEXT_VARIABLES:
        os.environ.pop(name, None)
    os.environ["CDK_VALIDATION"] = "false"  # The CDK's template linter would double the run time.
    from resilient_stream_consumer.template import run_template_command

    with run_template_command.make_context("template", list(arguments), parent=context.parent) as command_context:
        run_template_command.invoke(command_context)
