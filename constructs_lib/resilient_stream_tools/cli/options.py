"""The options, exit codes and error handling that the commands share."""

from __future__ import annotations

import functools
import math
import re
import shlex
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import click

from ..terminal_text import escape_unprintable

if TYPE_CHECKING:
    from ..operations import Consumer

EXIT_UNHEALTHY, EXIT_USAGE, EXIT_AWS_ERROR, EXIT_INTERRUPTED = 1, 2, 3, 130

Command = Callable[..., Any]
Decorator = Callable[[Command], Command]


class Target(NamedTuple):
    stack: str | None = None
    consumer: str | None = None
    profile: str | None = None
    region: str | None = None
    endpoint_url: str | None = None
    as_json: bool = False
    dead_letter_table: str | None = None

    def find_consumer(self) -> Consumer:
        from ..operations import find_consumer, open_dead_letter_table

        if self.dead_letter_table:
            return open_dead_letter_table(self.dead_letter_table, **self.build_aws_arguments())
        if not self.stack:
            raise click.UsageError("Pass --stack, or --dead-letter-table for a store that has no consumer.")
        return find_consumer(str(self.stack), self.consumer, **self.build_aws_arguments())

    def build_aws_arguments(self) -> dict[str, Any]:
        import boto3

        session = boto3.Session(profile_name=self.profile, region_name=self.region)
        return {"session": session, "endpoint_url": self.endpoint_url}

    def format_command(self, *arguments: str, program: str = "resilient-stream") -> str:
        """Return a shell-quoted command line with `arguments` and the options of this target."""
        words = [program, *arguments]
        for name, value in self._asdict().items():
            if isinstance(value, str):
                words += [f"--{name.replace('_', '-')}", value]
        return " ".join(_quote_word(escape_unprintable(word)) for word in words)

    def format_aws_command(self, *arguments: str) -> str:
        return self._replace(stack=None, consumer=None).format_command(*arguments, program="aws")


def _quote_word(word: str) -> str:
    """Prefer double quotes if `word` has single quotes, as causes often do. `shlex` escapes those illegibly."""
    return f'"{word}"' if "'" in word and not re.search(r'["$`\\!]', word) else shlex.quote(word)


class _NonEmptyText(click.types.StringParamType):
    """An unset shell variable must not be treated as an omitted option, which may select everything."""

    name = "text"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> str:
        return str(value) if value.strip() else self.fail(f"{value!r} is empty.", param, ctx)


class Rate(click.FloatRange):
    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        rate = super().convert(value, param, ctx)
        return self.fail(f"{value!r} is not a number.", param, ctx) if math.isnan(rate) else rate


TEXT = _NonEmptyText()
LIMIT = click.IntRange(min=1, max=10**12)


def _parse_age(_context: click.Context, _option: click.Parameter, age: str | None) -> float | None:
    if age is None:
        return None
    if not (match := re.fullmatch(r"(\d+(?:\.\d+)?)([smhd])", age)):
        raise click.BadParameter(f"{age!r} is not a duration. Use a number and a unit, as in 90s, 15m, 2h or 3d.")
    return float(match[1]) * {"s": 1, "m": 60, "h": 3600, "d": 86400}[match[2]]


def compose_decorators(*decorators: Decorator) -> Decorator:
    return lambda command: functools.reduce(lambda result, decorate: decorate(result), reversed(decorators), command)


def _reject_dead_letter_table(_context: click.Context, _option: click.Parameter, name: str | None) -> None:
    if name is not None:
        raise click.UsageError(
            "Only list, show and export take --dead-letter-table. This command needs a consumer, whose replay function "
            "makes every write. Pass the table to a consumer as dead_letter_table=, and use --stack."
        )


def with_stack(*, required: bool, allows_retained_store: bool = False) -> Decorator:
    table_option: dict[str, Any] = (
        {"type": TEXT, "metavar": "NAME", "help": "Instead of --stack: a retained store that has no consumer."}
        if allows_retained_store
        else {"hidden": True, "is_eager": True, "expose_value": False, "callback": _reject_dead_letter_table}
    )
    environment: dict[str, Any] = {"envvar": "RESILIENT_STREAM_STACK", "show_envvar": True}
    return compose_decorators(
        click.option("--stack", "-s", type=TEXT, required=required, help="The stack's name.", **environment),
        click.option("--consumer", "-c", type=TEXT, help="The construct's id, if the stack has several."),
        click.option("--dead-letter-table", **table_option),
    )


def with_target(permission_source: str) -> Decorator:
    """Pass a `Target` to a command, and exit with its return value. An AccessDenied error names `permission_source`."""

    def decorate(command: Command) -> Command:
        @click.option("--profile", type=TEXT, help="An AWS profile.")
        @click.option("--region", type=TEXT, envvar="AWS_REGION", help="An AWS Region.")
        @click.option("--endpoint-url", type=TEXT, help="Override the endpoint of every AWS service.")
        @click.option("--json", "as_json", is_flag=True, help="Print JSON.")
        @functools.wraps(command)
        def wrapper(**arguments: Any) -> None:
            target = Target(**{name: arguments.pop(name) for name in Target._fields if name in arguments})
            try:
                sys.exit(int(command(target, **arguments) or 0))
            except KeyboardInterrupt:
                click.echo("Interrupted.", err=True)
                sys.exit(EXIT_INTERRUPTED)
            except Exception as error:
                if not (description := _describe_error(error, permission_source)):
                    raise
                exit_code, message = description
                click.echo(f"Error: {escape_unprintable(' '.join(message.split()))}", err=True)
                sys.exit(exit_code)

        return wrapper

    return decorate


with_consumer = compose_decorators(with_stack(required=True), with_target("the construct's grant_operate(role)"))
with_store = compose_decorators(
    with_stack(required=False, allows_retained_store=True),
    with_target("the construct's grant_operate(role), or read access to a --dead-letter-table and its index,"),
)


def _describe_error(error: Exception, permission_source: str) -> tuple[int, str] | None:
    """Return the exit code and message for `error`, or None if it should propagate."""
    from botocore import exceptions

    from resilient_stream_runtime.aws.clients import get_error_code

    from ..operations.errors import EXPECTED_ERRORS, BadRequest

    argument_errors = (exceptions.ProfileNotFound, exceptions.InvalidRegionError, exceptions.ParamValidationError)
    if isinstance(error, (BadRequest, *argument_errors)) or str(error).startswith("Invalid endpoint"):
        return EXIT_USAGE, str(error)
    if isinstance(error, exceptions.NoCredentialsError | exceptions.PartialCredentialsError):
        return EXIT_AWS_ERROR, "No AWS credentials are configured. Log in, or pass --profile."
    if isinstance(error, exceptions.NoRegionError):
        return EXIT_AWS_ERROR, "No AWS Region is set. Pass --region, or set AWS_REGION."
    if re.search("ExpiredToken|InvalidClientTokenId|UnrecognizedClient|Signature", code := get_error_code(error)):
        return EXIT_AWS_ERROR, f"AWS rejected the credentials ({code}). Log in again, or pass --profile."
    if "AccessDenied" in code:
        return EXIT_AWS_ERROR, f"{error} ({permission_source} grants every permission that this command needs)"
    # Click exits silently on a broken pipe, as in `export | head`.
    is_reported = isinstance(error, EXPECTED_ERRORS) and not isinstance(error, BrokenPipeError)
    return (EXIT_AWS_ERROR, str(error)) if is_reported else None


def with_selection(command: Command) -> Command:
    """Pass a validated `Selection` to `command`, after its `Target`."""
    key_help = "An item's id, a partition key, either as JSON, or a log's key_digest. Can be repeated."

    @click.option("--cause", type=TEXT, help="Items whose cause contains this text.")
    @click.option("--group", type=TEXT, metavar="ID", help="Exactly the items of one cause that `status` reports.")
    @click.option("--key", "item_ids", type=TEXT, multiple=True, metavar="ID", help=key_help)
    @click.option("--older-than", callback=_parse_age, metavar="AGE", help="Parked at least this long ago, as in 2h.")
    @click.option("--newer-than", callback=_parse_age, metavar="AGE", help="Parked at most this long ago.")
    @functools.wraps(command)
    def wrapper(target: Target, **arguments: Any) -> Any:
        from ..operations import Selection

        arguments["item_ids"] = arguments["item_ids"] or None
        selection = Selection(**{name: arguments.pop(name) for name in Selection._fields})
        selection.check()
        return command(target, selection, **arguments)

    return wrapper
