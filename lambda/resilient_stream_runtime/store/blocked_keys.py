"""The blocked-key index: a few small rows from which the relay learns which keys cannot be blocked.

It lists a fingerprint, four bytes of the sequence id, for every blocked key and for some that no longer are. The
transaction that blocks a key adds a delta row, so writers never contend. The replay schedule merges the delta rows into
one, and periodically rebuilds that row from the states.
"""

import json
import struct
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

from ..model.chunks import chunk_by_count
from .backend import ABSENT, MAX_WRITES, Row, StorageBackend, Write, WriteThrottledError, create_token, read_row
from .gate import PARTITION, PREFIX, GateRepository
from .serialization import (
    BLOCKED_KEYS,
    STATE_SORT_KEY,
    deserialize_fields,
    deserialize_state,
    dump_data,
    serialize_fields,
)
from .state import SequenceState

_DELTA_PREFIX = f"{PREFIX}added#"
# It sorts last. A reader that misses a delta row, because that was just merged and deleted, finds its content here.
_MERGED_KEY = PARTITION, f"{PREFIX}merged"

MAX_FINGERPRINTS = 16_000  # 64 KB. With more, the relay reads the states of its batch instead.
_MAX_ROWS_READ = 500
_MAX_ROWS_MERGED = 5000
_REBUILD_SECONDS = 600
_BYTES_PER_READ_UNIT = 4096


class _Metadata(NamedTuple):
    relay_name: str = ""
    """The index is valid only for this relay. Before a new one, a writer that kept no index may have used the store."""
    is_complete: bool = False
    scanned_at: float = 0


class BlockedKeyIndex:
    def __init__(
        self,
        backend: StorageBackend,
        read_states: Callable[[list[str]], dict[str, SequenceState]],
        gate: GateRepository,
    ) -> None:
        self._gate = gate
        self._backend = backend
        self._read_states = read_states
        self._last_read_units = 1
        self.empty_sequence_ids: list[str] = []
        """The active sequences without dead letters, as of the last `refresh`. No other index lists all of them."""

    def find_blocked(self, sequence_ids: Collection[str], relay_name: str) -> dict[str, SequenceState]:
        """Return the active states among `sequence_ids`. Nothing is cached, since another instance can park too."""
        # A state costs one read unit, so a batch with fewer keys than the index last cost does not read the index.
        fingerprints = self.read_fingerprints(relay_name) if len(sequence_ids) >= self._last_read_units else None
        if fingerprints == set():
            return {}
        candidates = sorted(
            key for key in sequence_ids if fingerprints is None or compute_fingerprint(key) in fingerprints
        )
        return {key: state for key, state in self._read_states(candidates).items() if state.is_active}

    def read_fingerprints(self, relay_name: str) -> set[int] | None:
        """Return None if the index cannot rule out any key."""
        try:
            rows = self._gate.query_rows(PREFIX, _MAX_ROWS_READ)
        except Exception:  # Every shard reads this one partition. If it is throttled, the states are still readable.
            return None
        self._last_read_units = 1 + sum(row.size + len(row.key[1]) for row in rows) // _BYTES_PER_READ_UNIT
        metadata = _parse_metadata(rows[-1] if rows and rows[-1].key == _MERGED_KEY else None)
        return _unpack_fingerprints(rows) if metadata.relay_name == relay_name and metadata.is_complete else None

    def refresh(
        self, relay_name: str, now: float, item_count: int = 0, should_continue: Callable[[], bool] = lambda: True
    ) -> None:
        """Merge the delta rows. `item_count`, the approximate backlog, shows when most fingerprints are obsolete."""
        self.empty_sequence_ids = []
        row = read_row(self._backend, _MERGED_KEY)
        metadata, fingerprints = _parse_metadata(row), _unpack_fingerprints([row] if row else [])
        deltas = list(islice(self._backend.query(PARTITION, _DELTA_PREFIX), _MAX_ROWS_MERGED))

        is_obsolete = not metadata.is_complete or len(fingerprints) > 2 * item_count
        may_rebuild = not item_count or (
            item_count <= MAX_FINGERPRINTS / 2 and now - metadata.scanned_at >= _REBUILD_SECONDS
        )
        if row is None or metadata.relay_name != relay_name or (is_obsolete and may_rebuild):
            scanned = self._scan_fingerprints(should_continue)
            metadata, fingerprints = _Metadata(relay_name, scanned is not None, now), scanned or set()
        elif not deltas:
            return

        fingerprints |= _unpack_fingerprints(deltas)
        metadata = metadata._replace(is_complete=metadata.is_complete and len(fingerprints) <= MAX_FINGERPRINTS)
        body = _pack_fingerprints(fingerprints if metadata.is_complete else ())
        new_row = Row(_MERGED_KEY, dump_data(serialize_fields(metadata, BLOCKED_KEYS)), body, create_token())
        with suppress(WriteThrottledError):  # The next run continues.
            if self._backend.commit([Write(_MERGED_KEY, new_row, row.revision if row else ABSENT)]):
                for chunk in chunk_by_count(deltas, MAX_WRITES):
                    self._backend.commit([Write(delta.key, None) for delta in chunk])

    def _scan_fingerprints(self, should_continue: Callable[[], bool]) -> set[int] | None:
        """Scan the table, which is consistent. A key that becomes blocked during the scan has a delta row."""
        fingerprints = set()
        for row in self._backend.scan_table():
            if row.key[1] == STATE_SORT_KEY and (state := deserialize_state(row)).is_active:
                fingerprints.add(compute_fingerprint(state.sequence_id))
                if not state.dead_letter_count:
                    self.empty_sequence_ids.append(state.sequence_id)
            if len(fingerprints) > MAX_FINGERPRINTS or not should_continue():
                return None
        return fingerprints


def read_indexed_relay(backend: StorageBackend) -> str:
    return _parse_metadata(read_row(backend, _MERGED_KEY)).relay_name


def compute_fingerprint(sequence_id: str) -> int:
    return int(sequence_id.partition("#")[2][:8], 16)


def build_delta_write(sequence_ids: Iterable[str]) -> Write:
    """Return the write for the transaction that blocks `sequence_ids`."""
    key = PARTITION, _DELTA_PREFIX + create_token()
    return Write(key, Row(key, "{}", _pack_fingerprints(set(map(compute_fingerprint, sequence_ids)))))


def _parse_metadata(row: Row | None) -> _Metadata:
    return _Metadata(**deserialize_fields(json.loads(row.data), BLOCKED_KEYS)) if row else _Metadata()


def _unpack_fingerprints(rows: Iterable[Row]) -> set[int]:
    packed = b"".join(row.body for row in rows)
    return set(struct.unpack(f">{len(packed) // 4}I", packed))


def _pack_fingerprints(fingerprints: Collection[int]) -> bytes:
    return struct.pack(f">{len(fingerprints)}I", *sorted(fingerprints))
