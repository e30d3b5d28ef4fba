"""Optimistic locking of resync segments."""

import pytest

from resilient_stream_runtime.store import Segment, SegmentConflictError


def test_a_segment_with_an_outdated_revision_can_be_neither_saved_nor_deleted(store):
    unsaved = Segment("run", number=0, total_segments=1, updated_at=0)
    saved = store.segments.save(unsaved)
    loaded = store.segments.load("run", 0)
    store.segments.save(loaded._replace(scanned=7))

    for outdated in (unsaved, saved, loaded._replace(scanned=1)):
        with pytest.raises(SegmentConflictError):
            store.segments.save(outdated)
    store.segments.delete(loaded)

    assert store.segments.load("run", 0).scanned == 7


def test_a_conflict_names_the_segment_and_its_run(store):
    store.segments.save(segment := Segment("backfill", number=3, total_segments=4, updated_at=0))
    with pytest.raises(SegmentConflictError, match="Segment 3 of run backfill"):
        store.segments.save(segment)
