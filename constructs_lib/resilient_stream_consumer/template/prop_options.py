"""Derives command-line options from the signature and the docstring of a method of the construct."""

import inspect
import re
from collections.abc import Callable, Mapping
from typing import Any

import click

from ..consumer import ResilientStreamConsumer
from ..validation.props import get_prop_types
from .converters import find_converter
from .references import ReferenceResolver, ReferenceType

EXCLUDED_PROPS = (
    # The command sets these from its own options.
    *("table", "function", "timeout", "alarm_actions", "adopt_existing_mapping"),
    # The table and the function exist already.
    *("partition_key", "sort_key", "code", "handler", "requirements", "runtime", "architecture"),
    *("memory_size", "environment", "layers", "role"),
    # Without the relay, the function's role would need grants. It is also the only other function for a VPC.
    *("relay", "replay_in_vpc"),
)

# Where the docstring describes a Python value, or a default that needs a VPC of the same app.
_HELP_OVERRIDES = {
    "filters": "Event filter patterns: one, a list, or a mapping's FilterCriteria. Default: every record is delivered.",
    "vpc_subnets": "The subnets of the functions. Required with --vpc.",
}

# The user's JSON, which stays as it is; or a word, with the context that shows whether it names a prop.
_MESSAGE_TERM = re.compile(
    r'"(?:[^"\\]|\\.)*"'
    r"|(?P<before>^|\b(?:[Oo]mit|[Pp]ass|[Ll]ower the|without) |`)?"
    r"\b(?P<word>[a-z][a-z_]*)\b(?P<after>=(?:[A-Z]\w*\.)?|`)?"
)


class PropOptions:
    """One option for each prop of `method`: `batch_size` is `--<prefix>batch-size`."""

    def __init__(self, method: Callable[..., Any], prefix: str = "") -> None:
        self._prefix = prefix
        self._converters = {
            name: find_converter(prop_type.annotation)
            for name, prop_type in get_prop_types(method).items()
            if name not in EXCLUDED_PROPS
        }
        self._flags = {name: f"--{prefix}{name}".replace("_", "-") for name in (*self._converters, "timeout")}
        self._flags["alarm_actions"] = "--alarm-topic"
        descriptions = re.findall(r"^:param (\w+): (.*(?:\n .*)*)", inspect.getdoc(method) or "", re.MULTILINE)
        self._descriptions = {name: " ".join(text.split()) for name, text in descriptions}

    def create_options(self) -> list[click.Option]:
        """No option has a default of its own, so that the construct's defaults apply."""
        return [self._create_option(name) for name in self._converters]

    def build_props(self, resolver: ReferenceResolver, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """Return the props whose options are set in `arguments`."""
        return {
            name: converter.build_prop(resolver, value)
            for name, converter in self._converters.items()
            if (value := arguments[self._prefix + name]) not in (None, ())
        }

    def rename_props(self, message: str) -> str:
        """Replace the names of props in `message` with those of their options."""

        def rename_term(match: re.Match[str]) -> str:
            before, word, after = match["before"], match["word"], match["after"]
            # Words such as "delivery" also occur in prose.
            if word not in self._flags or not ("_" in word or before is not None or after):
                return match[0]
            return f"{before or ''}{self._flags[word]}{' ' if after and after[0] == '=' else ''}"

        renamed = _MESSAGE_TERM.sub(rename_term, message)
        return re.sub(r"\b(?:Delivery|OrderBy)\.(?=[A-Z])|`", "", renamed)

    def _create_option(self, name: str) -> click.Option:
        option_type, _, is_repeatable = self._converters[name]
        help_text = _HELP_OVERRIDES.get(name) or self.rename_props(f" {self._descriptions.get(name, '')}").strip()
        help_text = help_text[:1].upper() + help_text[1:]
        if isinstance(option_type, ReferenceType):
            help_text += f" REF is {option_type.kind.description}."
        if is_repeatable:
            help_text += " Can be repeated."
        flag = self._flags[name]
        if option_type is click.BOOL:
            return click.Option([f"{flag}/--no-{flag[2:]}"], default=None, help=help_text)
        return click.Option([flag], type=option_type, multiple=is_repeatable, help=help_text)


CONSUMER_OPTIONS = PropOptions(ResilientStreamConsumer.__init__)
RESYNC_OPTIONS = PropOptions(ResilientStreamConsumer.add_resync, prefix="resync_")
