"""The gate of live delivery. An operator's pause closes it, and so does a redelivery while it enqueues.

Its rows share a prefix with the blocked-key index, so a healthy batch reads both in one request.
"""

import json
import math
from itertools import islice, takewhile
from typing import Any, NamedTuple

from ..clock import Clock
from .backend import Row, StorageBackend, Write
from .serialization import GATE, deserialize_fields, dump_data, serialize_fields

PARTITION = "holds"
PREFIX = "marks#"
# It sorts before the index, of which the relay may read only the beginning.
_GATE_PREFIX = f"{PREFIX}0gate#"
_PAUSE_KEY = PARTITION, f"{_GATE_PREFIX}pause"
_REDELIVERY_KEY = PARTITION, f"{_GATE_PREFIX}redelivery"

# A relay starts an invocation, or parks a record, only if it has read the gate within this time.
MAX_GATE_AGE_SECONDS = 5


class Gate(NamedTuple):
    paused_at: float = 0
    paused_by: str = ""
    redelivery_id: str = ""
    """That of the last redelivery that closed the gate. It stays, so that a relay notices one that it has missed."""
    redelivering_since: float = 0

    @property
    def closed_at(self) -> float:
        """Zero if the gate is open."""
        return min(filter(None, (self.paused_at, self.redelivering_since)), default=0)


class GateRepository:
    def __init__(self, backend: StorageBackend, clock: Clock) -> None:
        self.last_read = Gate()
        self._read_at = -math.inf
        self._backend = backend
        self._clock = clock

    def read(self) -> Gate:
        self.query_rows(_GATE_PREFIX)
        return self.last_read

    def read_if_outdated(self) -> Gate:
        return self.last_read if self._clock.now() - self._read_at < MAX_GATE_AGE_SECONDS else self.read()

    def expire_last_read(self) -> None:
        """Its age is unknown in a later invocation, because the clock can be corrected while a process is frozen."""
        self._read_at = -math.inf

    def query_rows(self, prefix: str, limit: int | None = None) -> list[Row]:
        """Return the first rows with `prefix`, which must cover the gate's rows, and update the gate from them."""
        read_at = self._clock.now()
        fields: dict[str, Any] = {}
        rows = list(islice(self._backend.query(PARTITION, prefix), limit))
        for row in takewhile(lambda row: row.key[1].startswith(_GATE_PREFIX), rows):
            fields |= deserialize_fields(json.loads(row.data), GATE)
        self.last_read, self._read_at = Gate(**fields), read_at
        return rows

    def pause(self, caller: str) -> None:
        """Repeating this keeps the time of the first pause."""
        if not self.read().paused_at:
            self._backend.commit([_build_write(_PAUSE_KEY, Gate(self._clock.now(), caller))])

    def resume(self) -> None:
        self._backend.commit([Write(_PAUSE_KEY, None)])


def build_redelivery_write(redelivery_id: str, redelivering_since: float) -> Write:
    return _build_write(_REDELIVERY_KEY, Gate(redelivery_id=redelivery_id, redelivering_since=redelivering_since))


def _build_write(key: tuple[str, str], gate: Gate) -> Write:
    """Each row has only the fields that its writer sets, so the writers never conflict."""
    data = {name: value for name, value in serialize_fields(gate, GATE).items() if value}
    return Write(key, Row(key, dump_data(data)))
