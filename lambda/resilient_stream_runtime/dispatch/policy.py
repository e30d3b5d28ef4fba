"""How one batch is dispatched: the differences between live delivery and replay."""

import math
from collections.abc import Callable
from typing import NamedTuple

from ..model.values import JsonObject
from .rate_limiter import RateLimiter


class DispatchPolicy(NamedTuple):
    event_fields: JsonObject
    concurrency: int = 1
    failure_concurrency: int = 1
    """The concurrency while failures are slow, or have blocked for too long."""
    is_live: bool = False
    """Live delivery only probes while the circuit breaker is open. Replay attempts every key."""
    expects_failures: bool = False
    """Records are then sent one by one, until one succeeds."""
    always_detaches: bool = False
    """Otherwise a hang is awaited if the batch has only one key."""
    retry_deadline: float = math.inf
    """Until when live records wait for a function that cannot run, or for an outage that may be waited out."""
    blocking_origin: float = math.inf
    """When the oldest live record was written. With infinity, an outage is waited out."""
    is_gate_open: Callable[[], bool] = lambda: True
    """Once it returns False, no further invocation starts."""
    rate_limiter: RateLimiter | None = None
