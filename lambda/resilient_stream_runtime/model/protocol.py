"""The events and responses of the handler function. docs/handlers.md specifies them for any language."""

from collections.abc import Sequence
from enum import StrEnum
from typing import Any

# Keys beside "Records" in an event.
REPLAY_KEY = "resilientStreamReplay"
DELIVERY_KEY = "resilientStreamDelivery"
ORDER_KEY = "resilientStreamOrderBy"
# The key beside "batchItemFailures" in a response.
RESULTS_KEY = "resilientStream"


class Delivery(StrEnum):
    """The delivery guarantee."""

    EVERY_CHANGE = "EVERY_CHANGE"
    """Every change, at least once and in order. For ledgers, outboxes and audit trails."""

    LATEST_STATE = "LATEST_STATE"
    """The sink ends equal to the table. For indexes, caches and mirrors."""


class OrderBy(StrEnum):
    """Which changes keep their order under `EVERY_CHANGE`, and so wait behind one that fails."""

    PARTITION_KEY = "PARTITION_KEY"
    """All changes with one partition key, as the stream delivered them. Outboxes and event stores rely on this."""

    ITEM = "ITEM"
    """The changes to one item. A bad record then blocks fewer changes."""


def build_event_fields(delivery: Delivery, *, is_replay: bool, order_by: Sequence[str] = ()) -> dict[str, Any]:
    """Return the members of an event beside "Records". `order_by` lists the attributes of the ordering key."""
    fields: dict[str, Any] = {DELIVERY_KEY: delivery} if delivery is Delivery.LATEST_STATE else {}
    if order_by:
        fields[ORDER_KEY] = list(order_by)
    if is_replay:
        fields[REPLAY_KEY] = {"delivery": delivery}
    return fields


def build_checkpoint_response(sequence_number: str | None) -> dict[str, Any]:
    """Return the partial batch response that makes Lambda redeliver from `sequence_number`, if it is not None."""
    return {"batchItemFailures": [] if sequence_number is None else [{"itemIdentifier": sequence_number}]}


def count_acknowledged(response: Any, sequence_numbers: Sequence[str]) -> int | None:
    """Return how many records Lambda treats as successful, or None if `response` is malformed, which fails all."""
    failures = response.get("batchItemFailures") if isinstance(response, dict) else None
    if failures is None or failures == []:
        return len(sequence_numbers)
    # A replayed event can repeat a record. Its first index applies.
    indexes = {number: index for index, number in reversed(list(enumerate(sequence_numbers)))}
    try:
        return min(indexes[failure["itemIdentifier"]] for failure in failures)
    except (KeyError, TypeError, ValueError):
        return None
