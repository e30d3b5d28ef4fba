"""The resolved inputs that the mapping, the relay, replay and the alarms of one consumer share."""

import hashlib
from dataclasses import dataclass
from urllib.parse import quote

from aws_cdk import aws_dynamodb as dynamodb
from aws_cdk import aws_lambda as lambda_
from constructs import Construct

from resilient_stream_runtime.settings import ELLIPSIS

from ..cdk_support.escape_hatch import list_enclosing_stacks
from ..validation.props import Props
from .adoption import AdoptedMappingSettings
from .factories import MAX_TIMEOUT_SECONDS
from .filters import FilterPlan
from .source_table import SourceTable

_MAX_NAME_LENGTH = 255  # The limit of a metric dimension's value.


@dataclass(frozen=True, kw_only=True)
class ConsumerContext:
    name: str
    props: Props  # With the resolved `order_by`, `max_blocking_time` and mapping settings.
    source: SourceTable
    adopted: AdoptedMappingSettings | None
    filters: FilterPlan
    function: lambda_.IFunction
    function_timeout_seconds: int
    store: dynamodb.ITable

    @property
    def relay_timeout_seconds(self) -> int:
        """Enough to retry for four minutes in an outage and invoke once more, or to wait for three timeouts."""
        seconds = self.function_timeout_seconds
        return self._limit_caller_timeout(max(seconds + 300, 3 * seconds + 120))

    @property
    def replay_timeout_seconds(self) -> int:
        """Enough for two invocations of the user's function, plus overhead."""
        return self._limit_caller_timeout(max(300, 2 * self.function_timeout_seconds + 120))

    def _limit_caller_timeout(self, preferred_seconds: int) -> int:
        """Return a timeout that exceeds that of the user's function by a margin.

        Lambda allows 30 minutes, but only 15 are certain to be accepted everywhere, so more is used only if required.
        """
        if self.function_timeout_seconds + 120 <= MAX_TIMEOUT_SECONDS:
            return min(preferred_seconds, MAX_TIMEOUT_SECONDS)
        return self.function_timeout_seconds + 300


def build_consumer_name(consumer: Construct) -> str:
    """Return an ASCII name for a metric dimension. A truncated name keeps its suffix, which the CLI matches on."""
    top_stack = list_enclosing_stacks(consumer)[-1]
    name = top_stack.stack_name + quote(consumer.node.path.removeprefix(top_stack.node.path))
    if len(name) <= _MAX_NAME_LENGTH:
        return name
    digest = hashlib.sha256(name.encode()).hexdigest()[:16]
    return f"{digest}{ELLIPSIS}{name[-(_MAX_NAME_LENGTH - len(digest) - len(ELLIPSIS)) :]}"
