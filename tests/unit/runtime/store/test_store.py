"""Updates of the store that span a sequence's state and its other rows."""

from resilient_stream_runtime.model.errors import BLOCKED_CAUSE, STILL_RUNNING_CAUSE
from resilient_stream_runtime.store import DeadLetter, LeaseResult, create_lease
from resilient_stream_runtime.store.backend import MAX_WRITES
from tests.support.scenarios import ERROR_CAUSE, build_record, generate_item_ids


def test_updating_more_dirty_items_than_one_transaction_holds_returns_every_state(store):
    item_ids = generate_item_ids("p", MAX_WRITES + 1)
    changes = [DeadLetter.create_dirty(build_record(item_id), ERROR_CAUSE) for item_id in item_ids]
    store.park(changes)
    assert store.update_dirty_items(changes).keys() == {change.sequence_id for change in changes}


def test_erasing_item_data_deletes_the_image_and_replaces_both_causes(store, stream_clock):
    dead_letter = DeadLetter.create_dirty(build_record(), ERROR_CAUSE, may_miss_delete=True)
    sequence_id, lease = dead_letter.sequence_id, create_lease(stream_clock.now() + 60)
    store.park([dead_letter])
    store.claim([sequence_id], lease, only_due=False)
    store.release(lease, {sequence_id: LeaseResult(STILL_RUNNING_CAUSE)})
    (claimed,) = store.claim([sequence_id], lease, only_due=False)
    assert claimed.last_attempt_error == STILL_RUNNING_CAUSE
    assert store.entries.read_last_images([claimed])

    store.erase_item_data(lease, sequence_id, BLOCKED_CAUSE)

    (erased,) = store.read_states([sequence_id]).values()
    assert (erased.cause, erased.last_attempt_error) == (BLOCKED_CAUSE, None)
    assert store.entries.read_last_images([erased]) == {}
