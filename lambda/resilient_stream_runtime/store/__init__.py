"""The dead-letter store. All reads and writes go through `DeadLetterStore`; the other exports are its value types."""

from .backlog import MAX_LIVE_COUNT, OTHER_CAUSES, Backlog, CauseGroup, build_cause_group
from .coordination import Coordination, Outage, SchedulerState
from .entries import DeadLetter, EntryType
from .gate import MAX_GATE_AGE_SECONDS, Gate
from .ownership import Owner
from .pages import Entry
from .redeliveries import Redelivery, StreamScan
from .segments import Segment, SegmentConflictError, sum_segments
from .sequence_ids import (
    build_collection_sequence_id,
    build_item_sequence_id,
    build_notice_sequence_id,
    derive_collection_id,
    is_collection_id,
    list_collection_ids,
    list_sequence_ids_for_digest,
)
from .state import Lease, SequenceState, create_lease
from .store import DeadLetterStore
from .transitions import LeaseResult

__all__ = [
    "MAX_GATE_AGE_SECONDS",
    "MAX_LIVE_COUNT",
    "OTHER_CAUSES",
    "Backlog",
    "CauseGroup",
    "Coordination",
    "DeadLetter",
    "DeadLetterStore",
    "Entry",
    "EntryType",
    "Gate",
    "Lease",
    "LeaseResult",
    "Outage",
    "Owner",
    "Redelivery",
    "SchedulerState",
    "Segment",
    "SegmentConflictError",
    "SequenceState",
    "StreamScan",
    "build_cause_group",
    "build_collection_sequence_id",
    "build_item_sequence_id",
    "build_notice_sequence_id",
    "create_lease",
    "derive_collection_id",
    "is_collection_id",
    "list_collection_ids",
    "list_sequence_ids_for_digest",
    "sum_segments",
]
