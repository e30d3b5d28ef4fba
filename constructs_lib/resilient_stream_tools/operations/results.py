"""The outcomes of a replay or a discard."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

from resilient_stream_runtime.replay.outcomes import Outcome, Status
from resilient_stream_runtime.store import OTHER_CAUSES

from ..summary import DeadLetterSummary
from .spool import Spool

_MAX_CAUSE_COUNT = 1000


class Results:
    """An iterable of each item's summary and outcome. It can be iterated more than once."""

    def __init__(self) -> None:
        self.statuses: Counter[Status] = Counter()
        """The number of items with each status."""
        self.causes: Counter[str] = Counter()
        """The number of items that still fail, by the label of their cause."""
        self.discarded_letters = 0
        self._outcomes: Spool[tuple[DeadLetterSummary, Outcome]] = Spool()

    def add(self, item: DeadLetterSummary, outcome: Outcome) -> None:
        self._outcomes.add((item, outcome))
        self.statuses[outcome.status] += 1
        self.discarded_letters += outcome.discarded
        if outcome.cause:
            label = outcome.cause.label
            self.causes[label if label in self.causes or len(self.causes) < _MAX_CAUSE_COUNT else OTHER_CAUSES] += 1

    def __iter__(self) -> Iterator[tuple[DeadLetterSummary, Outcome]]:
        return iter(self._outcomes)

    def __len__(self) -> int:
        return len(self._outcomes)
