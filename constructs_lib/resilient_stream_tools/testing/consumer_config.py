"""The configuration of one ResilientStreamConsumer, read from a template."""

from collections.abc import Mapping, Sequence
from json import JSONDecodeError
from typing import Any

from resilient_stream_runtime.model.item_filter import ItemFilter
from resilient_stream_runtime.settings import (
    RELAY_VARIABLE,
    REPLAY_VARIABLE,
    RelaySettings,
    ReplaySettings,
    matches_consumer_name,
    parse_settings,
    parse_table_name,
)

from .defaults import KEYS_METADATA_NAME
from .mapping import MappingSettings
from .records import build_stream_arn
from .template import TemplateLike, build_function_arn, get_resources, load_template, parse_function_name


class ConsumerConfig:
    def __init__(self, template: TemplateLike, name: str, keys: Sequence[str] | None) -> None:
        self.template = template = load_template(template)
        functions = get_resources(template, "AWS::Lambda::Function")
        try:
            replay_id, replay = _find_replay_function(functions, name)
        except JSONDecodeError:
            names = [key for key, parameter in template.get("Parameters", {}).items() if "Default" not in parameter]
            raise ValueError(
                f"A setting comes from a value unknown until deployment. Give it a default: {', '.join(names)}."
            ) from None
        self.replay = replay._replace(stream_arn=build_stream_arn(parse_table_name(replay.table)))
        self.replay_arn = build_function_arn(replay_id)
        self.item_filter = ItemFilter.from_environment(_get_variables(functions[replay_id]))
        self.visibility_timeout: int = get_resources(template, "AWS::SQS::Queue")[replay.queue_url]["VisibilityTimeout"]

        table = get_resources(template, "AWS::DynamoDB::Table", "AWS::DynamoDB::GlobalTable").get(replay.table, {})
        types = {entry["AttributeName"]: entry["AttributeType"] for entry in table.get("AttributeDefinitions", ())}
        self.key_types = {key["AttributeName"]: types[key["AttributeName"]] for key in table.get("KeySchema", ())}
        keys = keys or template.get("Metadata", {}).get(KEYS_METADATA_NAME)
        if not (self.key_types or keys) or isinstance(keys, str):
            raise ValueError('The table is not in this template, so name its key attributes: keys=["pk", "sk"].')
        self.keys = list(self.key_types or keys or ())
        self.view_type: str = table.get("StreamSpecification", {}).get("StreamViewType", "NEW_AND_OLD_IMAGES")

        self.mapping = MappingSettings.from_template(template, replay.mapping_id)
        mapped_function = functions.get(parse_function_name(self.mapping.function_arn), {})
        relay_json = _get_variables(mapped_function).get(RELAY_VARIABLE)
        # None if the mapping invokes the handler function directly.
        self.relay = parse_settings(RelaySettings, relay_json) if relay_json else None
        self.relay_timeout: int = mapped_function["Timeout"] if relay_json else 0

        handler_function = functions.get(parse_function_name(replay.function_arn), {})  # It may be in another stack.
        self.environment = _get_variables(handler_function)
        self.entry_point: str = handler_function.get("Handler", "handler").rpartition(".")[2]
        self.runtime = str(handler_function.get("Runtime", ""))  # Such as "nodejs22.x".


def has_consumer(template: TemplateLike) -> bool:
    functions = get_resources(load_template(template), "AWS::Lambda::Function")
    return any(REPLAY_VARIABLE in _get_variables(function) for function in functions.values())


def _get_variables(function: Mapping[str, Any]) -> dict[str, str]:
    return {name: str(value) for name, value in function.get("Environment", {}).get("Variables", {}).items()}


def _find_replay_function(functions: Mapping[str, Any], name: str) -> tuple[str, ReplaySettings]:
    """Return the logical id and the settings of the replay function of the consumer `name`."""
    candidates = [
        (logical_id, parse_settings(ReplaySettings, variable))
        for logical_id, function in functions.items()
        if (variable := _get_variables(function).get(REPLAY_VARIABLE))
    ]
    if not candidates:
        raise ValueError("The template has no ResilientStreamConsumer. Pass that of its stack or nested stack.")
    matches = [candidate for candidate in candidates if not name or matches_consumer_name(candidate[1].name, name)]
    if len(matches) != 1:
        paths = ", ".join(settings.name for _, settings in candidates)
        raise ValueError(f"{len(matches)} consumers match name={name!r}. Pass the last component of one of: {paths}.")
    return matches[0]
