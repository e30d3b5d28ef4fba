"""The named JSON documents that describe the store as a whole."""

import json

from ..model.values import JsonObject
from .backend import Row, StorageBackend, Write
from .serialization import dump_data

PARTITION = "state"
PAUSED = "paused"


def read_documents(backend: StorageBackend, *names: str) -> dict[str, JsonObject]:
    """Return those of `names` that exist."""
    rows = backend.read([(PARTITION, name) for name in names])
    return {key[1]: json.loads(row.data) for key, row in rows.items()}


def write_document(backend: StorageBackend, name: str, data: JsonObject | None) -> None:
    """Delete the document if `data` is None."""
    key = PARTITION, name
    backend.commit([Write(key, None if data is None else Row(key, dump_data(data)))])
