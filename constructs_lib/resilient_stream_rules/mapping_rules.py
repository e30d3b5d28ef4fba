"""Rules for the event source mapping settings that prevent a failing record from blocking a shard or being lost.

Property names differ only in case between CloudFormation and the APIs, so all keys here are lowercase.
"""

from __future__ import annotations

import json
from collections.abc import Callable
from typing import Any, NamedTuple

from resilient_stream_runtime.settings import STREAM_RETENTION_SECONDS

Properties = dict[str, Any]


class Rule(NamedTuple):
    name: str
    problem: str
    risk: str
    cdk_fix: str
    cli_fix: str  # Options of `aws lambda update-event-source-mapping`.


def _has_age_bound(mapping: Properties, retention_seconds: float) -> bool:
    age = mapping.get("maximumrecordageinseconds", -1)
    return not isinstance(age, int | float) or 0 < age < retention_seconds


DESTINATION = Rule(
    "Destination",
    "The stream mapping has no failure destination.",
    "Records that Lambda abandons are lost. A function's own dead-letter queue does not receive them.",
    "Set on_failure.",
    "--destination-config 'OnFailure={Destination=ARN}'",
)
ALARM = Rule(
    "IteratorAgeAlarm",
    "No alarm watches the IteratorAge of the stream mapping's function.",
    "A consumer that falls behind by the stream's retention period loses records, and no error says so.",
    "Add one.",
    "",
)
_PREDICATES: dict[Rule, Callable[[Properties, float], bool]] = {
    Rule(
        "Bisect",
        "The stream mapping does not split a failing batch.",
        "Without splitting, the healthy records of a batch share the fate of one bad record.",
        "Set bisect_batch_on_error=True.",
        "--bisect-batch-on-function-error",
    ): lambda mapping, _: mapping.get("bisectbatchonfunctionerror", False) is not False,
    Rule(
        "RetryBound",
        "The stream mapping retries without limit.",
        "One bad record blocks its shard until it expires, for 24 hours or more.",
        "Set retry_attempts.",
        "--maximum-retry-attempts 100",
    ): lambda mapping, _: mapping.get("maximumretryattempts", -1) != -1,
    Rule(
        "AgeBound",
        "The stream mapping has no record age limit under the stream's retention period.",
        "Throttles use no retries, and a record that the stream trims never reaches the destination.",
        "Set max_record_age.",
        "--maximum-record-age-in-seconds 72000",
    ): _has_age_bound,
    DESTINATION: lambda mapping, _: bool(mapping.get("destinationconfig", {}).get("onfailure")),
    Rule(
        "PartialResponses",
        "The stream mapping ignores partial batch responses.",
        "Records that the handler reports as failed are acknowledged.",
        "Set report_batch_item_failures=True.",
        "--function-response-types ReportBatchItemFailures",
    ): lambda mapping, _: bool(mapping.get("functionresponsetypes")),
}


def check_mapping(
    mapping: Properties, *, has_alarm: bool, retention_seconds: float = STREAM_RETENTION_SECONDS
) -> dict[Rule, bool]:
    """Return whether `mapping` satisfies each rule. A value that is resolved at deploy time passes.

    `retention_seconds` is configurable for Kinesis. Pass infinity if it is unknown, so that any age limit passes.
    """
    return {rule: predicate(mapping, retention_seconds) for rule, predicate in _PREDICATES.items()} | {ALARM: has_alarm}


def to_lowercase_keys(properties: object) -> Properties:
    text = json.dumps(properties, default=str)
    return dict(json.loads(text, object_hook=lambda node: {key.lower(): value for key, value in node.items()}))
