"""Operate a deployed consumer from Python. The `resilient-stream` command is a thin layer over this."""

from resilient_stream_runtime.replay.outcomes import Outcome, Status

from ..redelivery.report import RedeliveryPhase, RedeliveryReport
from ..summary import DeadLetterSummary
from .auditing.auditor import Audit, AuditedMapping, audit
from .auditing.lag import Flow
from .consumer import Consumer
from .discovery import find_consumer, find_consumers
from .errors import BadRequest, OperationError
from .fleet.erasure import Erasure, ErasureState, execute_erasure, plan_erasure
from .fleet.ranking import ConsumerState, ConsumerStatus
from .fleet.status import read_fleet_status
from .health_checks import Activity, Health, health
from .inspection import Detail, LetterDetail, export, show
from .redelivering import redeliver
from .rescuing.rescuer import LostRange, Rescue, rescue
from .results import Results
from .resyncing import resync
from .retained_store import open_dead_letter_table
from .selection import Choice, Selection

__all__ = [
    "Activity",
    "Audit",
    "AuditedMapping",
    "BadRequest",
    "Choice",
    "Consumer",
    "ConsumerState",
    "ConsumerStatus",
    "DeadLetterSummary",
    "Detail",
    "Erasure",
    "ErasureState",
    "Flow",
    "Health",
    "LetterDetail",
    "LostRange",
    "OperationError",
    "Outcome",
    "RedeliveryPhase",
    "RedeliveryReport",
    "Rescue",
    "Results",
    "Selection",
    "Status",
    "audit",
    "execute_erasure",
    "export",
    "find_consumer",
    "find_consumers",
    "health",
    "open_dead_letter_table",
    "plan_erasure",
    "read_fleet_status",
    "redeliver",
    "rescue",
    "resync",
    "show",
]
