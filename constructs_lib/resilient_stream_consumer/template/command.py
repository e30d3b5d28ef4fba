"""The command: checks its options, and assembles and writes the template."""

import json
import re
import shlex
from collections.abc import Mapping, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

import click

from . import references, runtime_code
from .converters import SecondsType
from .output_files import METADATA_PREFIX, validate_overwrite, write_files
from .prop_options import CONSUMER_OPTIONS, RESYNC_OPTIONS
from .references import Reference, ReferenceType
from .synthesis import Synthesis, synthesize_consumer

# CloudFormation's quotas, for a template in the request and for one in S3.
_MAX_BODY_BYTES = 51_200
_MAX_TEMPLATE_BYTES = 1_000_000

_DEFAULT_PARAMETERS = {
    "stream": Reference(references.STREAM, "StreamArn"),
    "function": Reference(references.FUNCTION, "FunctionArn"),
    "alarm_topic": Reference(references.TOPIC, "AlarmTopicArn"),
}


class _Identifier(click.types.StringParamType):
    name = "id"

    def __init__(self, max_length: int) -> None:
        self._max_length = max_length

    def convert(self, value: str, param: click.Parameter | None, ctx: click.Context | None) -> str:
        if not re.fullmatch(references.LOGICAL_ID_PATTERN, value) or len(value) > self._max_length:
            self.fail(f"{value!r} must have 1 to {self._max_length} letters and digits.")
        return value


def _create_input_option(name: str) -> click.Option:
    kind, parameter_name = _DEFAULT_PARAMETERS[name]
    help_text = f"REF is {kind.description}. Default: the parameter {parameter_name}."
    return click.Option([_format_flag(name)], type=ReferenceType(kind), help=help_text)


def _format_flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


@click.command(
    "template",
    params=[
        click.Option(["--timeout"], type=SecondsType(), required=True, help="The timeout of your function."),
        click.Option(
            ["--output", "-o"],
            type=click.Path(dir_okay=False, path_type=Path),
            required=True,
            help="The JSON file to write. The code is written beside it, as NAME.runtime.zip.",
        ),
        click.Option(["--id"], type=_Identifier(32), help="The prefix of every logical id. Default: Consumer."),
        click.Option(["--inline"], is_flag=True, default=None, help="Put the code in the template."),
        click.Option(["--code-bucket"], type=ReferenceType(references.BUCKET), help="Read the code from this bucket."),
        click.Option(["--fragment"], is_flag=True, default=None, help="Write resources to merge into your template."),
        click.Option(
            ["--adopt-mapping"],
            type=_Identifier(255),
            help="The logical id of your existing mapping, which then keeps its position in the stream.",
        ),
        *map(_create_input_option, _DEFAULT_PARAMETERS),
        *CONSUMER_OPTIONS.create_options(),
        click.Option(["--resync"], is_flag=True, default=None, help="Add the state machine that backfills the sink."),
        *RESYNC_OPTIONS.create_options(),
    ],
)
def run_template_command(**arguments: Any) -> None:
    """Write the construct as a CloudFormation template, for SAM, CDK in any language, Serverless or Terraform.

    The stream must have the view type NEW_AND_OLD_IMAGES or NEW_IMAGE.

    A REF is a literal value or a name. A name declares a parameter or, with --fragment, is the logical id of your
    resource. A fragment also takes an intrinsic function as JSON. SECONDS can have a unit, as in 15m, 2h or 3d.
    """
    provided = {name: value for name, value in arguments.items() if value not in (None, ())}
    _validate_combination(provided)
    try:
        messages = _generate_files(arguments | {"id": "Consumer"} | _DEFAULT_PARAMETERS | provided, provided)
    except ValueError as error:
        raise click.UsageError(str(error)) from error
    except OSError as error:
        raise click.UsageError(f"Cannot write --output {arguments['output']}: {error.strerror}.") from error
    for message in messages:
        click.echo(message, err=True)


def write_template(arguments: Sequence[str]) -> None:
    """Run `resilient-stream template` with `arguments`. Invalid ones raise `click.UsageError`."""
    run_template_command.main(list(arguments), "resilient-stream template", standalone_mode=False)


def _validate_combination(provided: Mapping[str, Any]) -> None:
    requirements = {
        "fragment": (list(_DEFAULT_PARAMETERS), "a fragment has no parameters"),
        "adopt_mapping": (
            ["fragment", "starting_position"],
            "CloudFormation keeps a mapping only in its own stack, and only with the same StartingPosition",
        ),
        "vpc": (["vpc_subnets"], "the subnets cannot be looked up"),
        **{name: (["resync"], "it configures resync") for name in provided if name.startswith("resync_")},
    }
    for name, (required_names, reason) in requirements.items():
        missing = [_format_flag(required) for required in required_names if required not in provided]
        if name in provided and missing:
            raise click.UsageError(f"{_format_flag(name)} needs {' and '.join(missing)}, because {reason}.")
    if provided.get("id") in ("Default", "Resource"):
        raise click.UsageError(f"--id is {provided['id']}, which the CDK omits from logical ids. Choose another.")
    if "inline" in provided and "code_bucket" in provided:
        raise click.UsageError("--inline and --code-bucket are two locations for the code. Omit one.")


def _generate_files(arguments: Mapping[str, Any], provided: Mapping[str, Any]) -> list[str]:
    """Return the lines to print."""
    path: Path = arguments["output"]
    archive_path = path.with_name(f"{path.stem}.runtime.zip")
    synthesis = synthesize_consumer(arguments)
    template = _build_header(arguments, _format_command(provided)) | synthesis.template
    for function in runtime_code.list_functions(template):
        if arguments["inline"]:
            runtime_code.set_inline_code(function, synthesis.archive)
        elif synthesis.code_bucket:
            runtime_code.set_bucket_code(function, synthesis.archive, synthesis.code_bucket)
        else:
            runtime_code.set_local_code(function, archive_path.name)
    validate_overwrite(path, template)
    content = f"{json.dumps(template, indent=1)}\n".encode()
    archives = {} if arguments["inline"] else {archive_path.name: synthesis.archive}
    write_files(path.parent, archives | {path.name: content})
    return [
        *(f"Warning: {warning}" for warning in synthesis.warnings),
        f"Wrote {' and '.join(str(path.with_name(name)) for name in (path.name, *archives))}.",
        *_list_next_steps(arguments, synthesis, len(content)),
    ]


def _build_header(arguments: Mapping[str, Any], command: str) -> dict[str, Any]:
    package_version = version("resilient-stream-consumer")
    metadata: dict[str, Any] = {METADATA_PREFIX + arguments["id"]: {"Version": package_version, "Command": command}}
    if arguments["fragment"]:
        return {"Metadata": metadata}
    if arguments["security_groups"]:  # Only a new security group uses the parameter of --vpc.
        metadata["cfn-lint"] = {"config": {"ignore_checks": ["W2001"]}}
    description = f"A resilient DynamoDB stream consumer. Generated by resilient-stream {package_version}; do not edit."
    return {"Description": description, "Metadata": metadata}


def _format_command(provided: Mapping[str, Any]) -> str:
    """Return the command that writes the same files when it is run in their directory."""
    words = ["resilient-stream", "template"]
    for option in run_template_command.params:
        match provided.get(str(option.name)):
            case bool(is_enabled):
                words += option.opts if is_enabled else option.secondary_opts
            case Path() as path:
                words += [option.opts[0], path.name]
            case value if value is not None:
                for entry in value if option.multiple else [value]:
                    words += [option.opts[0], str(entry)]
    return shlex.join(words)


def _list_next_steps(arguments: Mapping[str, Any], synthesis: Synthesis, template_bytes: int) -> list[str]:
    steps = []
    if template_bytes > _MAX_BODY_BYTES:
        steps.append(
            f"The template has {template_bytes:,} bytes, so deploy it through S3: CloudFormation accepts "
            f"{_MAX_BODY_BYTES:,} in a request, and {_MAX_TEMPLATE_BYTES:,} for a whole template in S3."
        )
    if synthesis.code_bucket:
        steps.append(
            f"Upload the zip to --code-bucket with the key {runtime_code.format_archive_key(synthesis.archive)}"
        )
    elif not arguments["inline"]:
        steps.append("`sam deploy` and `aws cloudformation package` upload the zip.")
    if arguments["adopt_mapping"]:
        steps.append(
            f"Remove your own definition of {arguments['adopt_mapping']} in the same deployment. Its filters, batch "
            "size and other settings are not inherited: pass them as options."
        )
    return steps
