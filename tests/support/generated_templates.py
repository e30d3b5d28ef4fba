"""Runs the template generator in this process, and reads what it writes."""

import json
import shlex

from click.testing import CliRunner

from resilient_stream_consumer.template import run_template_command

FRAGMENT_OPTIONS = "--fragment --stream Orders --function Indexer --alarm-topic Pager"


def run_generator(path, options="", *, exit_code=0):
    """Return the messages of `resilient-stream template`. `options` can override the timeout."""
    result = CliRunner().invoke(run_template_command, ["--timeout", "30", "--output", str(path), *shlex.split(options)])
    assert result.exit_code == exit_code, result.exception or result.output
    return result.output


def generate_template(path, options=""):
    run_generator(path, options)
    return json.loads(path.read_text())


def select_properties(template, resource_type):
    """Return the properties of each resource of `resource_type`, by logical id."""
    resources = template["Resources"].items()
    return {logical_id: entry["Properties"] for logical_id, entry in resources if entry["Type"] == resource_type}
