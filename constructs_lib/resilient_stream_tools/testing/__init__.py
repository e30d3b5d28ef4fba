"""Test stream handlers with no server or account, against a model of Lambda's poller."""

from ..exports import ExportedLetter, read_export
from .alarms import alarm_states, fired_alarms
from .clock import VirtualClock
from .consumer import ModelConsumer
from .defaults import default_template
from .driver import Driver
from .failure_documents import DestinationUnavailable, Failure
from .faults import Faults
from .function import Costs, HandlerMistake, ModelFunction
from .lanes import Batch, Lane, Outcome, RecordHistory
from .mapping import Assumptions, MappingSettings
from .metrics import Metrics
from .node import NodeHandler
from .poller import Poller
from .records import stream_event, stream_record
from .sink import ModelSink
from .stream import ModelStream
from .table import ModelTable

__all__ = [
    "Assumptions",
    "Batch",
    "Costs",
    "DestinationUnavailable",
    "Driver",
    "ExportedLetter",
    "Failure",
    "Faults",
    "HandlerMistake",
    "Lane",
    "MappingSettings",
    "Metrics",
    "ModelConsumer",
    "ModelFunction",
    "ModelSink",
    "ModelStream",
    "ModelTable",
    "NodeHandler",
    "Outcome",
    "Poller",
    "RecordHistory",
    "VirtualClock",
    "alarm_states",
    "default_template",
    "fired_alarms",
    "read_export",
    "stream_event",
    "stream_record",
]
