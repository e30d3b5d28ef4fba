"""Which objects the collection after an invocation traverses."""

import threading

import pytest

from resilient_stream_runtime.relay import garbage_collection
from resilient_stream_runtime.relay.garbage_collection import GarbageCollector


class FakeGc:
    """Records the scope of each collection. A real full collection would traverse the whole test process."""

    def __init__(self):
        self.is_frozen = False
        self.scopes = []

    def freeze(self):
        self.is_frozen = True

    def unfreeze(self):
        self.is_frozen = False

    def collect(self):
        self.scopes.append("new" if self.is_frozen else "all")


@pytest.fixture
def fake_gc(monkeypatch):
    monkeypatch.setattr(garbage_collection, "gc", fake := FakeGc())
    return fake


@pytest.fixture(autouse=True)
def hide_other_threads(monkeypatch):
    """A thread from an earlier test could otherwise end during this one, and cause a full collection."""
    list_threads = threading.enumerate
    other_threads = set(list_threads()) - {threading.current_thread()}
    monkeypatch.setattr(threading, "enumerate", lambda: list(set(list_threads()) - other_threads))


def run_invocations(collector, count):
    for _ in range(count):
        with collector.collect_afterwards():
            pass


def test_all_objects_are_collected_periodically(fake_gc, monkeypatch):
    monkeypatch.setattr(garbage_collection, "_INVOCATIONS_PER_FULL_COLLECTION", 2)
    run_invocations(GarbageCollector(), 7)
    assert (fake_gc.scopes, fake_gc.is_frozen) == (["new", "new", "all", "new", "new", "all", "new"], False)


def test_all_objects_are_collected_in_the_invocation_after_an_exception(fake_gc):
    collector = GarbageCollector()
    with pytest.raises(KeyError), collector.collect_afterwards():
        raise KeyError
    run_invocations(collector, 2)
    assert fake_gc.scopes == ["new", "all", "new"]


def test_all_objects_are_collected_once_a_detached_thread_has_ended(fake_gc):
    collector, may_exit = GarbageCollector(), threading.Event()
    thread = threading.Thread(target=may_exit.wait, args=[5])
    with collector.collect_afterwards():
        thread.start()
    run_invocations(collector, 1)
    assert thread.is_alive()

    may_exit.set()
    thread.join()
    run_invocations(collector, 2)

    assert fake_gc.scopes == ["new", "new", "all", "new"]
