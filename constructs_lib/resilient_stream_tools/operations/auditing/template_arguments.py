"""Builds the arguments of the `resilient-stream template` command that protects an existing mapping."""

import json
from collections.abc import Mapping
from typing import Any

from resilient_stream_runtime.settings import parse_table_name

# The command rejects these two until the user replaces them, so that it never writes a template with a wrong setting.
TIMEOUT_PLACEHOLDER = "SECONDS"
FILTERS_PLACEHOLDER = "FILTERS"

_OPTIONS_BY_SETTING = {
    "BatchSize": "--batch-size",
    "MaximumBatchingWindowInSeconds": "--max-batching-window",
    "ParallelizationFactor": "--parallelization-factor",
}


def build_template_arguments(
    mapping: Mapping[str, Any], timeout_seconds: int | None, logical_id: str | None
) -> list[str]:
    """`mapping` is in the format of Lambda's API. With a `logical_id`, the template adopts it."""
    output = f"{parse_table_name(mapping['EventSourceArn'])}-{mapping['FunctionArn'].split(':')[6]}.json"
    options = [("--timeout", timeout_seconds or TIMEOUT_PLACEHOLDER), ("--output", output)]
    options += [(option, mapping[setting]) for setting, option in _OPTIONS_BY_SETTING.items() if mapping.get(setting)]
    options += [("--filters", pattern) for pattern in _list_filter_patterns(mapping)]
    flags = ["--no-enabled"] if mapping["State"] in ("Disabled", "Disabling") else []
    if logical_id:
        flags.append("--fragment")
        options += [
            ("--adopt-mapping", logical_id),
            ("--starting-position", mapping["StartingPosition"]),
            ("--id", f"Consumer{mapping['UUID'][:8]}"),  # One stack can have several fragments.
            ("--stream", mapping["EventSourceArn"]),
            ("--function", mapping["FunctionArn"]),
            ("--alarm-topic", "TOPIC"),
        ]
    return [str(word) for option in options for word in option] + flags


def _list_filter_patterns(mapping: Mapping[str, Any]) -> list[str]:
    """Return each pattern as one line of ASCII. ListEventSourceMappings omits filters that are encrypted."""
    filters = (mapping.get("FilterCriteria") or {}).get("Filters", [])
    if mapping.get("KMSKeyArn") and not filters:
        return [FILTERS_PLACEHOLDER]
    return [json.dumps(json.loads(entry["Pattern"]), separators=(",", ":")) for entry in filters]
