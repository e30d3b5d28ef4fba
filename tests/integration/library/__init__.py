"""One deployment of the library with a consumer of each kind, which the end-to-end tests share."""

from .harness import DeployedConsumerHarness
from .stack import STACK

__all__ = ["STACK", "DeployedConsumerHarness"]
