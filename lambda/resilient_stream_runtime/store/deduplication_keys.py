"""The names of the abandoned batches that `rescue` has stored. They persist after the dead letters are removed.

Each is stored as 8 bytes of a hash. They share 256 rows, so that a million of them do not slow a scan of the store.
"""

import hashlib
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from .backend import ABSENT, Key, Row, StorageBackend, Write, WriteConflictError, create_token, read_row

_HASH_BYTES = 8
_MAX_CONFLICTS = 8


@dataclass
class DeduplicationKeys:
    _backend: StorageBackend

    def contains(self, name: str) -> bool:
        key, name_hash = _compute_key_and_hash(name)
        return name_hash in _unpack_hashes(read_row(self._backend, key))

    def add(self, names: Iterable[str]) -> None:
        hashes_by_key: dict[Key, set[bytes]] = defaultdict(set)
        for key, name_hash in map(_compute_key_and_hash, names):
            hashes_by_key[key].add(name_hash)
        for key, hashes in hashes_by_key.items():
            if not any(self._try_add(key, hashes) for _ in range(_MAX_CONFLICTS)):
                raise WriteConflictError(f"row {key[0]}")

    def _try_add(self, key: Key, hashes: set[bytes]) -> bool:
        row = read_row(self._backend, key)
        new_row = Row(key, "{}", b"".join(sorted(_unpack_hashes(row) | hashes)), revision=create_token())
        return self._backend.commit([Write(key, new_row, row.revision if row else ABSENT)])


def _compute_key_and_hash(name: str) -> tuple[Key, bytes]:
    digest = hashlib.sha256(name.encode()).digest()
    return (f"rescued#{digest[0]:02x}", "receipts"), digest[1 : 1 + _HASH_BYTES]


def _unpack_hashes(row: Row | None) -> set[bytes]:
    packed = row.body if row else b""
    return {packed[start : start + _HASH_BYTES] for start in range(0, len(packed), _HASH_BYTES)}
