import pytest

from resilient_stream_runtime.store import DeadLetterStore
from resilient_stream_tools.testing.memory_adapters import MemoryBackend


@pytest.fixture
def backend():
    return MemoryBackend()


@pytest.fixture
def store(backend, stream_clock):
    return DeadLetterStore(backend, stream_clock)


@pytest.fixture
def transactions(backend):
    """The writes of each call to `backend.commit`."""
    recorded, commit = [], backend.commit
    backend.commit = lambda writes: recorded.append(writes) or commit(writes)
    return recorded
