"""The settings that the construct passes to the relay and the replay function, and the names that they share."""

import json
from collections.abc import Mapping
from enum import StrEnum
from os.path import commonprefix
from typing import Any, NamedTuple, TypeVar
from urllib.parse import quote

RELAY_VARIABLE = "RESILIENT_STREAM_RELAY"
REPLAY_VARIABLE = "RESILIENT_STREAM_REPLAY"

# Only a request that names this qualifier may carry records. To IAM, a function's qualified ARN is another resource.
SUPPLY_QUALIFIER = "$LATEST"

# Replaces the middle of a consumer name that is too long.
ELLIPSIS = "~~~"

# The description of the stack output that names a replay function is the JSON object {DISCOVERY_KEY: consumer name}.
DISCOVERY_KEY = "resilientStreamConsumer"

# Where Lambda writes the batches that it abandons.
FAILURE_OBJECT_PREFIX = "aws/lambda/"

STORE_PARTITION_KEY = "pk"
STORE_SORT_KEY = "sk"
STORE_INDEX = "due"
STORE_INDEX_PARTITION_KEY = "lane"
STORE_INDEX_SORT_KEY = "due"
STORE_INDEX_ATTRIBUTES = ("format", "data")

METRIC_NAMESPACE = "ResilientStreamConsumer"
METRIC_DIMENSION = "Consumer"

# Lambda allocates CPU in proportion to memory. docs/benchmarks.md has the measurements behind this size.
RELAY_MEMORY_MB = 768

STREAM_RETENTION_SECONDS = 24 * 3600
SILENCE_MINUTES = 20  # longer than any replay run, and than a mapping takes to start polling

MAX_RESYNC_SEGMENTS = 1000
MAX_FAN_OUT = 100
DEFAULT_MAX_BLOCKING_SECONDS = 10

_ALARM_PREFIX = "alarm_prefix"
_REPLAY_JSON_NAMES = {"function_arn": "consumer_arn", "function_timeout": "consumer_timeout"}


class Metric(StrEnum):
    """The embedded metrics."""

    APPLIED = "Applied"
    FOLDED = "Folded"
    FAILED = "Failed"
    PARKED = "Parked"
    HELD = "Held"
    REPLAYED = "Replayed"
    BACKLOG = "Backlog"
    BACKLOG_AGE = "BacklogAge"
    RESYNCED = "Resynced"
    BEFORE_START = "BeforeStart"
    OUTAGE_AGE = "OutageAge"
    PAUSE_AGE = "PauseAge"


class RelaySettings(NamedTuple):
    """The JSON object in the relay's variable. Times are in seconds."""

    name: str
    delivery: str
    store: str
    function_arn: str
    function_timeout: int
    batch_size: int
    max_record_age: int
    table: str = ""  # Its name, or the ARN of one that is imported.
    order_by: str = "PARTITION_KEY"
    partition_key: str = ""  # The attribute's name. Empty for an imported table, which the relay describes.
    fan_out: int = 1
    is_store_external: bool = False  # It was passed as `dead_letter_table`, so it may be another consumer's.
    max_blocking_time: float = DEFAULT_MAX_BLOCKING_SECONDS
    queue_url: str = ""
    max_rate: float = 0  # `max_records_per_second`. Zero is no limit.


class ReplaySettings(NamedTuple):
    """The JSON object in the replay function's variable."""

    name: str
    delivery: str
    table: str
    store: str
    stream_arn: str
    bucket: str
    queue_url: str
    mapping_id: str
    function_arn: str
    function_timeout: int
    replay_timeout: int
    records_per_second: float = 2000
    concurrency: int = 4
    # Logical ids, because these resources depend on the replay function.
    alarms: Mapping[str, str] = {}  # By the alarm's name in the runbook.
    resync: str | None = None
    relay: str = ""  # The relay's name, if there is one.
    batch_size: int = 100
    # Records that were older than this at the first deployment are skipped. Zero if the mapping was adopted.
    history_seconds: int = 0
    start_time: int = 0  # In epoch seconds. Unless it is zero, it replaces `history_seconds`.
    order_by: str = "PARTITION_KEY"
    fan_out: int = 1
    # For `status`. Empty if unknown at synthesis.
    relay_log_group: str = ""
    function_log_group: str = ""
    is_store_external: bool = False
    max_rate: float = 0


SettingsT = TypeVar("SettingsT", RelaySettings, ReplaySettings)


def matches_consumer_name(consumer: str, query: str) -> bool:
    """Return True if `query` is the construct id of `consumer`, or a suffix of its path or name."""
    _, is_shortened, end = consumer.partition(ELLIPSIS)
    return any(
        f"/{consumer}".endswith(f"/{name}") or (is_shortened and name.endswith(end)) for name in (query, quote(query))
    )


def shorten_alarm_ids(values: Mapping[str, Any]) -> dict[str, Any]:
    """Compress serialized `ReplaySettings`: each alarm's logical id repeats the construct path and the alarm's name."""
    prefix = commonprefix(list(values["alarms"].values()))  # noqa: RUF071 (logical ids, not paths)
    pairs = (f"{name}={value.removeprefix(prefix).replace(name, '*')}" for name, value in values["alarms"].items())
    return {**values, _ALARM_PREFIX: prefix, "alarms": " ".join(pairs)}


def serialize_settings(settings: RelaySettings | ReplaySettings) -> dict[str, Any]:
    json_names = _REPLAY_JSON_NAMES if isinstance(settings, ReplaySettings) else {}
    return {json_names.get(name, name): value for name, value in settings._asdict().items()}


def parse_settings(settings_type: type[SettingsT], text: str) -> SettingsT:
    """Ignore unknown fields: during a deployment, replay can read the settings of a newer relay."""
    values = json.loads(text)
    if (prefix := values.get(_ALARM_PREFIX)) is not None:
        pairs = (pair.split("=") for pair in values["alarms"].split())
        values["alarms"] = {name: prefix + suffix.replace("*", name) for name, suffix in pairs}
    json_names = _REPLAY_JSON_NAMES if settings_type is ReplaySettings else {}
    fields = {json_names.get(name, name): name for name in settings_type._fields}
    return settings_type(**{fields[key]: value for key, value in values.items() if key in fields})


def parse_function_name(arn: str) -> str:
    """Return the function name in `arn`, without an alias or version."""
    return arn.split(":")[6]


def parse_table_name(arn: str) -> str:
    """Return the table name in `arn`, which is the ARN of a table or a stream, or already a name."""
    return arn.split("/")[1] if "/" in arn else arn
