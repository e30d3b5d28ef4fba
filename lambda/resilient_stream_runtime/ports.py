"""Interfaces to the AWS services other than the store. `aws` implements them, and so does the test kit."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from .model.record import StreamRecord
from .model.values import Image
from .settings import RelaySettings

# How long an invocation may take beyond the function's timeout, for a cold start.
INVOKE_MARGIN_SECONDS = 20
# Long enough for the store's index to show what was parked in the second after the trigger.
REPLAY_TRIGGER_SECONDS = 2
# The queue message that starts replay. During an upgrade, the earlier replay function ignores it as one of S3's tests.
REPLAY_TRIGGER_MESSAGE = '{"Event": "s3:TestEvent", "action": "replay_due"}'


class InvokeResponse(NamedTuple):
    payload: Any
    is_function_error: bool = False


class InvocationRejected(Exception):
    """Lambda rejected the invocation, so the function did not run."""


class FunctionThrottled(InvocationRejected):
    """A concurrency or rate limit was reached."""


class AccountConcurrencyExceeded(FunctionThrottled):
    """All of the account's concurrency is in use, one unit of it by the caller."""


class Function(Protocol):
    def invoke(self, event: bytes, wait_seconds: int) -> InvokeResponse:
        """Wait for the response for `wait_seconds` plus `INVOKE_MARGIN_SECONDS`.

        After any exception but `InvocationRejected`, the function may still be running.
        """

    def read_timeout_seconds(self) -> int:
        """Return the timeout that the function is configured with now."""


ReplayTrigger = Callable[[], None]
"""Has the replay function run in `REPLAY_TRIGGER_SECONDS`."""


class SourceTable(Protocol):
    def get_key_types(self) -> Mapping[str, str]:
        """Return the type (S, N or B) of each key attribute, the partition key first."""

    def read(self, keys: Sequence[Image]) -> dict[str, Image]:
        """Return the items that exist, by item id. The read is strongly consistent."""

    def scan(self, segment: int, segments: int, after: Image | None, limit: int) -> tuple[list[Image], Image | None]:
        """Return a consistent page, and the next `after`. None ends the segment; an empty page does not."""


class ShardRange(NamedTuple):
    """The sequence numbers are inclusive."""

    stream_arn: str
    shard_id: str
    first: str
    last: str


class StreamPage(NamedTuple):
    records: list[StreamRecord]
    is_last: bool
    """Whether the shard is closed, or has no further record yet."""
    is_trimmed: bool = False
    """Whether records have expired between the requested position and `records`."""


class FailureSource(Protocol):
    """The failure bucket and the stream."""

    def read_object(self, key: str) -> bytes | None:
        """Return None if the object does not exist."""

    def delete_object(self, key: str) -> None: ...

    def list_objects(self, modified_before: float) -> Iterator[str]: ...

    def read_range(self, shard_range: ShardRange) -> tuple[list[StreamRecord], bool]:
        """Return the records of `shard_range` that the stream still has, and whether the range is complete."""

    def list_shards(self, stream_arn: str) -> Mapping[str, str]:
        """Return the id of each shard's parent, or an empty string, by shard id."""

    def read_page(self, stream_arn: str, shard_id: str, after: str, since: int) -> StreamPage:
        """Read after the sequence number `after`. If that is empty, read from the time `since`, or from earlier."""


class Deployment(Protocol):
    """The deployed configuration of the consumer's resources."""

    def read_filter_patterns(self) -> Sequence[str]:
        """Return the filter patterns of the event source mapping."""

    def read_creation_time(self) -> float:
        """Return when the consumer was first deployed."""

    def read_function_revision(self) -> str:
        """Return a value that changes with the code or the configuration of the handler function."""

    def read_function_update_time(self) -> float | None:
        """Return when the handler function was last updated, or None if that was before the consumer existed."""

    def is_relayed(self) -> bool:
        """Return True if the mapping invokes a relay, and not the handler function."""

    def read_relay_settings(self) -> RelaySettings: ...

    def read_relay_update_time(self) -> float:
        """Return when the relay was created, or last updated."""

    def has_mapping(self, mapping_id: str) -> bool: ...

    def count_concurrent_batches(self) -> int:
        """Return how many batches the mapping can process at once: open shards times its parallelization factor."""
