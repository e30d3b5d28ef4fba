"""A CDK construct for DynamoDB stream consumers that survive bad records.

The cdk-nag pack is in `resilient_stream_consumer.nag`, since it needs the `nag` extra.
"""

from resilient_stream_runtime import Delivery, OrderBy

from .consumer import ResilientStreamConsumer
from .monitoring.metrics import MetricOptions
from .packaging.requirements import requirements_layer
from .packaging.runtime_asset import runtime_layer
from .resources.failure_destination import FailureDestination
from .resources.resync import Resync

__all__ = [
    "Delivery",
    "FailureDestination",
    "MetricOptions",
    "OrderBy",
    "ResilientStreamConsumer",
    "Resync",
    "requirements_layer",
    "runtime_layer",
]
