"""The kit's model of DynamoDB's capacity units and partition limits."""

import pytest

from resilient_stream_runtime.store.backend import Row, Write, WriteThrottledError
from resilient_stream_tools.testing import Costs, Faults
from resilient_stream_tools.testing.memory_adapters import MemoryBackend
from resilient_stream_tools.testing.metering import Meter, MeteredBackend


@pytest.fixture
def backend(stream_clock):
    return MeteredBackend(MemoryBackend(), Meter(stream_clock, Costs()), Faults())


def build_writes(partition_keys, kilobytes, index_partition=None):
    data = "x" * (1024 * kilobytes - 100)
    rows = [Row((key, str(index)), data, index_partition=index_partition) for index, key in enumerate(partition_keys)]
    return [Write(row.key, row) for row in rows]


def test_capacity_units_are_counted_as_in_dynamodb(backend):
    backend.commit(build_writes("a", 10))
    backend.commit(build_writes("bc", 2, index_partition="new#0"))
    backend.read([("a", "0"), ("absent", "0")])
    list(backend.query_due("new#0", 0, latest_first=False))
    assert backend.meter.units == {"write": 10 + 2 * (2 * 2 + 2), "read": 3 + 1 + 0.5}


def test_writes_above_the_capacity_of_a_key_or_an_index_partition_are_throttled(backend, stream_clock):
    for writes in (build_writes("aaa", 200), build_writes("abcd", 300, index_partition="new#0")):
        with pytest.raises(WriteThrottledError):
            backend.commit(writes)
    assert backend.commit(build_writes("aa", 200))
    with pytest.raises(WriteThrottledError):
        backend.commit(build_writes("aa", 200))
    stream_clock.sleep(1)
    assert backend.commit(build_writes("aa", 200))
    assert backend.meter.requests["Throttled"] == 3
