"""The state of a sequence: everything about its dead letters except their records."""

from typing import NamedTuple

from ..clock import CLOCK_SKEW_SECONDS
from ..model.errors import BLOCKED_CAUSE, Cause, CauseKind
from ..model.values import Image
from .backend import create_token

# The holder of the lease that blocks a key before its first entry.
OPENING_HOLDER = "parking"
# The holder of the lease for an invocation whose caller did not wait for it to end.
RUNNING_HOLDER = "running"


class Lease(NamedTuple):
    """The exclusive right to deliver or discard the entries of a sequence."""

    holder: str
    expires_at: float


def create_lease(deadline: float) -> Lease:
    """The holder must be terminated by `deadline`, and must start no invocation that could run longer."""
    return Lease(create_token(), compute_lease_expiry(deadline))


def compute_lease_expiry(deadline: float) -> float:
    """The holder's clock may be slow, and the next claimant's fast."""
    return deadline + 2 * CLOCK_SKEW_SECONDS


class OrderedEntries(NamedTuple):
    """Changes that are replayed in arrival order, and block later ones. The offsets are those of their pages."""

    entry_count: int = 0
    first_offset: int = 0
    next_offset: int = 0
    dequeued_count: int = 0  # The entries that have been removed from the front.

    def __bool__(self) -> bool:
        return self.entry_count > 0


class DirtyMarker(NamedTuple):
    """Under LATEST_STATE: the sink may differ from the table. The fields are what a synthetic record needs."""

    is_set: bool = False
    version_floor: int = 0
    sequence_number: str = ""
    item_bytes: int = 0
    image_name: str = ""  # Identifies the rows with the item's last image, for a synthetic delete.
    image_part_count: int = 0

    def __bool__(self) -> bool:
        return self.is_set


class AbandonedEntries(NamedTuple):
    """Changes that Lambda abandoned, or notices. They block nothing, and are replayed only on request."""

    entry_count: int = 0
    is_rewound: bool = False  # Replay may leave the sink older, even if the entries end on the table's state.

    def __bool__(self) -> bool:
        return self.entry_count > 0


class RetrySchedule(NamedTuple):
    attempt_count: int = 0
    next_attempt_at: float = 0
    last_attempt_at: float = 0
    progressed_at: float = 0  # When the current first entry became the first, if that was not at `created_at`.
    not_before: float = 0  # From the handler's `retry_after_seconds`. Only an operator can send the key earlier.


class SequenceState(NamedTuple):
    """`ordered`, `dirty` and `abandoned` are falsy while they have no dead letter."""

    sequence_id: str
    item_id: str  # For a collection, the value of its partition key.
    keys: Image  # For a collection, only the partition key. Empty for a notice.
    created_at: float
    cause: Cause = BLOCKED_CAUSE
    last_attempt_error: Cause | None = None  # Set if the last attempt failed before it could reproduce `cause`.
    park_token: str = ""  # Changes whenever the item is marked dirty, or an abandoned entry is added.
    ordered: OrderedEntries = OrderedEntries()
    dirty: DirtyMarker = DirtyMarker()
    abandoned: AbandonedEntries = AbandonedEntries()
    retry: RetrySchedule = RetrySchedule()
    lease: Lease | None = None  # It may have expired.
    running_until: float = 0  # A detached invocation's end, if a claim holds `lease`. Its release passes the lease on.
    failed_in_outage: bool = False  # `cause` was recorded while every record was failing.
    guarded_since: float = 0  # If set, it replaces `created_at` as the time since which `ordered` has blocked the key.

    @property
    def dead_letter_count(self) -> int:
        return self.dirty.is_set + self.ordered.entry_count + self.abandoned.entry_count

    @property
    def last_failure(self) -> Cause:
        """The cause that replay schedules by. Operators are shown `cause`."""
        return self.last_attempt_error or self.cause

    @property
    def is_unverified(self) -> bool:
        """True if the failing record may be healthy."""
        return self.cause.is_unverified or self.failed_in_outage

    @property
    def is_claimed(self) -> bool:
        """True if replay, a relay or an operator has leased it, and has not released it."""
        return self.lease is not None and self.lease.holder not in (OPENING_HOLDER, RUNNING_HOLDER)

    @property
    def may_be_running(self) -> bool:
        return self.running_until > 0 or self.is_leased_to(RUNNING_HOLDER)

    @property
    def may_hang(self) -> bool:
        """True if its last invocation timed out, was left running, or failed in a way that singled out no record."""
        return self.last_failure.kind in (CauseKind.TIMEOUT, CauseKind.UNEXPLAINED)

    @property
    def due_at(self) -> float:
        """If the holder of a lease crashes, the sequence is due when the lease expires."""
        return max(self.retry.next_attempt_at, self.retry.not_before, self.lease.expires_at if self.lease else 0)

    @property
    def is_active(self) -> bool:
        """True if replay has work here, or may be running. Under EVERY_CHANGE, later changes are then blocked."""
        return bool(self.dirty or self.ordered or self.lease)

    @property
    def is_first_entry_failing(self) -> bool:
        """For a claimed sequence. An earlier attempt that crashed left no cause, but incremented `attempt_count`."""
        return self.cause.kind != CauseKind.BLOCKED or self.retry.attempt_count > 1

    @property
    def etag(self) -> str:
        """Changes with the failing dead letter, so that an operator discards only the one that they inspected."""
        # An abandoned entry can replace another, and a dirty marker stands for the item's last write.
        content = f"{self.abandoned.entry_count}/{self.park_token}/{self.dirty.sequence_number}"
        return f"{self.created_at}/{self.ordered.dequeued_count}/{'' if self.ordered else content}"

    def requires_ordering(self, now: float) -> bool:
        """True if later changes are blocked under any delivery: an older one may be written, or the key must wait."""
        return bool(self.ordered or (self.lease and not self.dirty) or self.may_be_running or self.must_wait(now))

    def must_wait(self, now: float) -> bool:
        return now < self.retry.not_before

    def may_be_overtaken(self, unguarded_until: float) -> bool:
        """True if it has had ordered entries since before `unguarded_until`, when no relay may have blocked its key."""
        return bool(self.ordered) and max(self.created_at, self.guarded_since) < unguarded_until

    def is_leased(self, now: float) -> bool:
        return self.lease is not None and self.lease.expires_at > now

    def is_leased_to(self, holder: str) -> bool:
        return self.lease is not None and self.lease.holder == holder
