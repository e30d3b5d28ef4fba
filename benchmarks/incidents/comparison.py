"""One incident and one handler kind on all three sides, and the checks that compare them with a target."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from .incident import Incident
from .simulation import BISECTING_MAPPING, PLAIN_MAPPING, Deployment, Result, simulate_consumer, simulate_mapping
from .sink import HANDLER_FACTORIES


class Check(NamedTuple):
    """It passes if `value` is at most `limit`."""

    label: str
    value: float
    limit: float

    @property
    def is_missed(self) -> bool:
        return self.value > self.limit

    def compute_severity(self) -> tuple[float, float]:
        """Return a sort key, by which a check that is closer to its limit, or further beyond it, is greater."""
        return (self.value / self.limit if self.limit else math.inf if self.value else 0), self.value


class Case(NamedTuple):
    title: str
    incident: Incident
    check: Callable[[Comparison], Iterable[Check]]
    handler_kinds: Sequence[str] = tuple(HANDLER_FACTORIES)
    peer_handler_kind: str | None = None
    """By default the peers run the same kind as our consumer."""


@dataclass
class Comparison:
    """Each side is simulated when it is first read."""

    case: Case
    handler_kind: str
    deployment: Deployment

    @cached_property
    def ours(self) -> Result:
        return simulate_consumer(self.case.incident, self.handler_kind, self.deployment)

    @cached_property
    def plain(self) -> Result:
        return simulate_mapping(self.case.incident, self.case.peer_handler_kind or self.handler_kind, PLAIN_MAPPING)

    @cached_property
    def bisect(self) -> Result:
        return simulate_mapping(self.case.incident, self.case.peer_handler_kind or self.handler_kind, BISECTING_MAPPING)

    def run_checks(self) -> list[Check]:
        return list(self.case.check(self))
