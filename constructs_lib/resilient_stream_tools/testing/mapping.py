"""The settings of an event source mapping, and the model's assumptions about undocumented behavior."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from .template import TemplateLike, build_function_arn, get_resources

_RANGES = {
    "batch_size": (1, 10_000),
    "batching_window": (0, 300),
    "parallelization_factor": (1, 10),
    "retry_attempts": (0, 10_000),
    "max_record_age": (60, 604_800),
}


@dataclass(frozen=True, kw_only=True)
class MappingSettings:
    """Times are in seconds, None means no limit, and the defaults are Lambda's."""

    batch_size: int = 100
    batching_window: float = 0
    parallelization_factor: int = 1
    retry_attempts: int | None = None
    max_record_age: float | None = None
    bisect: bool = False
    partial_responses: bool = False
    filters: Sequence[str] = ()
    destination: str | None = None
    """The ARN of a bucket, queue or topic."""
    starting_position: str = "TRIM_HORIZON"
    enabled: bool = True
    metrics: bool = False
    uuid: str = "Mapping"
    function_arn: str = build_function_arn("Function")
    stream_arn: str | None = None

    def __post_init__(self) -> None:
        for name, (minimum, maximum) in _RANGES.items():
            value = getattr(self, name)
            if isinstance(value, str):
                raise ValueError(f"{name} comes from {value}, which is unknown until deployment. Give it a default.")
            if value is not None and not minimum <= value <= maximum:
                raise ValueError(f"{name} is {value}. Lambda accepts {minimum} to {maximum}.")

    @classmethod
    def from_api(cls, response: Mapping[str, Any]) -> Self:
        """Parse a response of GetEventSourceMapping."""
        if response.get("TumblingWindowInSeconds"):
            raise ValueError("The model has no tumbling windows. Remove TumblingWindowInSeconds from the mapping.")
        retries, age = response.get("MaximumRetryAttempts", -1), response.get("MaximumRecordAgeInSeconds", -1)
        return cls(
            batch_size=response.get("BatchSize", 100),
            batching_window=response.get("MaximumBatchingWindowInSeconds", 0),
            parallelization_factor=response.get("ParallelizationFactor", 1),
            retry_attempts=None if retries == -1 else retries,
            max_record_age=None if age == -1 else age,
            bisect=response.get("BisectBatchOnFunctionError", False),
            partial_responses="ReportBatchItemFailures" in response.get("FunctionResponseTypes", ()),
            filters=tuple(entry["Pattern"] for entry in response.get("FilterCriteria", {}).get("Filters", ())),
            destination=response.get("DestinationConfig", {}).get("OnFailure", {}).get("Destination"),
            starting_position=response.get("StartingPosition", "TRIM_HORIZON"),
            enabled=response.get("State") not in ("Disabled", "Disabling"),
            metrics="EventCount" in response.get("MetricsConfig", {}).get("Metrics", ()),
            uuid=response["UUID"],
            function_arn=response["FunctionArn"],
            stream_arn=response.get("EventSourceArn"),
        )

    @classmethod
    def from_template(cls, template: TemplateLike, name: str = "") -> Self:
        """Parse the stream mapping in `template`. If there are several, `name` is a substring of its logical id."""
        mappings = {
            logical_id: properties
            for logical_id, properties in get_resources(template, "AWS::Lambda::EventSourceMapping").items()
            if "StartingPosition" in properties  # A queue's mapping has none.
        }
        matches = [name] if name in mappings else [logical_id for logical_id in mappings if name in logical_id]
        if len(matches) != 1:
            raise ValueError(
                f"{len(matches)} stream mappings match the name {name!r}. Pass the template that has the consumer, "
                f"and a name that selects one of: {', '.join(mappings) or '(none)'}."
            )
        properties = mappings[matches[0]]
        state = "Enabled" if properties.get("Enabled", True) in (True, "true") else "Disabled"
        arn = build_function_arn(properties["FunctionName"])
        return cls.from_api({**properties, "UUID": matches[0], "FunctionArn": arn, "State": state})


@dataclass(frozen=True, kw_only=True)
class Assumptions:
    """Behavior that AWS does not document. A consumer must be correct under every combination."""

    first_backoff: float = 0.25
    """Seconds before a failed batch is sent again, doubling each time. This fits the 8 attempts in 60 seconds
    that were observed on Kinesis. A batch that was split or shortened is sent immediately."""
    max_backoff: float = 60
    bisects_at_first_record: bool = True
    """Whether a partial response that names a batch's first record splits it. If not, all of it is abandoned."""
    shortening_resets_retries: bool = True
    """Whether a batch that was split or shortened restarts its retry count at zero, or keeps the attempts so far."""
    payload_has_whole_batch: bool = False
    """Whether an S3 payload also has the records before the checkpoint, which succeeded."""
    merges_failures: bool = False
    """Whether the abandoned parts of one batch share a failure document."""
    destination_attempts: int = 1
    iterator_age_when_throttled: bool = False
    polls_while_blocked: bool = False
    """Whether a shard reports PolledEventCount while one of its batches is in flight or being retried."""
