import pytest

from .concurrent_simulator import ConcurrentSimulator


@pytest.fixture
def simulator():
    return ConcurrentSimulator()
