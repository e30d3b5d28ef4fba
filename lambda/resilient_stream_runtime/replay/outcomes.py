"""The outcome of replaying or discarding the dead letters of one sequence."""

from enum import StrEnum
from typing import NamedTuple

from ..model.errors import Cause


class Status(StrEnum):
    HEALED = "healed"
    FAILING = "failing"
    DISCARDED = "discarded"
    REWOUND = "rewound"  # Its entries were sent, but the sink may now be older than the table.
    DRAINING = "draining"  # Some entries were delivered, and more are pending.
    DELETE_PENDING = "delete pending"  # It was erased, but its delete has yet to reach the sink.
    # The others are reasons for skipping an item.
    BUSY = "busy"
    GONE = "gone"
    CHANGED = "changed"
    OVERTAKEN = "overtaken"
    NOT_REPLAYABLE = "not replayable"
    NOT_FAILING = "not failing"
    UNVERIFIED = "unverified"  # The handler has not been seen to fail on it, or an outage explains the failure.
    UNFINISHED = "unfinished"


class Outcome(NamedTuple):
    status: Status
    cause: Cause | None = None
    discarded: int = 0  # dead letters
