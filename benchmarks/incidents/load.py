"""Makes the writes of an incident, and runs a side until it has applied them."""

from __future__ import annotations

import math
from base64 import b64encode
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import groupby
from random import Random

from resilient_stream_tools.testing import Driver, ModelTable

from .incident import Incident
from .sink import FaultySink

# A side has recovered when its store was empty, and its lag below 1 s, in this many samples a second apart.
_RECOVERED_SAMPLE_COUNT = 5


class LoadGenerator:
    def __init__(self, incident: Incident, sink: FaultySink, table: ModelTable, driver: Driver) -> None:
        self.incident = incident
        """Without the writes that were dropped after a recovery."""
        self._sink = sink
        self._table = table
        self._poller = driver.poller
        self._rng = Random(incident.seed)
        self._written_count = 0
        for time, writes in groupby(incident.writes, key=lambda write: write.time):
            driver.at(sink.start_time + time, partial(self._put_items, len(list(writes))))

    def run_until_applied(self, run: Callable[[float], None], is_store_empty: Callable[[], bool]) -> None:
        """`run(seconds)` advances the side."""
        get_time, last_write_time = self._sink.get_elapsed_seconds, self.incident.writes[-1].time
        run(max(0, min(self.incident.fixed_at, last_write_time) - get_time()))
        recovered_count = 0
        while get_time() < last_write_time and recovered_count < _RECOVERED_SAMPLE_COUNT:
            run(1)
            recovered_count = recovered_count + 1 if is_store_empty() and self._compute_lag() < 1 else 0
        if recovered_count == _RECOVERED_SAMPLE_COUNT:
            self.incident = replace(self.incident, writes=self.incident.writes[: self._written_count])

        expected_count = sum(write.fails_until < math.inf for write in self.incident.writes)
        while len(self._sink.first_applied_at) < expected_count and get_time() < self.incident.max_seconds:
            run(1)

    def _compute_lag(self) -> float:
        now = self._table.stream.clock.now()
        pending = (record for record in self._poller.history if record.settled_at is None)
        return now - min((record.entry.arrived_at for record in pending), default=now)

    def _put_items(self, count: int) -> None:
        for write in self.incident.writes[self._written_count : self._written_count + count]:
            index = self._written_count
            keys = dict(zip(self._table.keys, (write.key, index), strict=False))  # The index is any sort key.
            # Random, because the store compresses.
            payload = b64encode(self._rng.randbytes(self.incident.payload_bytes * 3 // 4)).decode()
            self._table.put(keys | {"n": index, "payload": payload})
            self._written_count += 1
