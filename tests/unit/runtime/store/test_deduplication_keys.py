"""The names of the batches that `rescue` has stored."""

import hashlib

import pytest

from resilient_stream_runtime.store.backend import WriteConflictError
from tests.support.scenarios import generate_item_ids


def test_names_that_share_a_row_are_all_retained(store, backend):
    names = generate_item_ids("batch", 600)
    store.rescued_batches.add(names[:300])
    store.rescued_batches.add(names[300:])
    assert all(map(store.rescued_batches.contains, names))
    assert not any(map(store.rescued_batches.contains, generate_item_ids("other", 100)))
    assert len(backend.partitions) <= 256


def test_a_row_that_always_conflicts_raises(store, backend):
    backend.commit = lambda writes: False
    with pytest.raises(WriteConflictError, match="row rescued#8f"):
        store.rescued_batches.add(["batch-1"])


@pytest.mark.parametrize("existing_count", [0, 1], ids=["new row", "existing row"])
def test_a_concurrent_write_to_the_same_row_loses_no_name(store, backend, existing_count):
    names = [name for name in generate_item_ids("batch", 2000) if hashlib.sha256(name.encode()).digest()[0] == 0]
    own_name, concurrent_name, *existing_names = names[: 2 + existing_count]
    store.rescued_batches.add(existing_names)
    commit = backend.commit

    def commit_after_concurrent_write(writes):
        backend.commit = commit
        store.rescued_batches.add([concurrent_name])
        return commit(writes)

    backend.commit = commit_after_concurrent_write
    store.rescued_batches.add([own_name])

    assert all(map(store.rescued_batches.contains, [own_name, concurrent_name, *existing_names]))
