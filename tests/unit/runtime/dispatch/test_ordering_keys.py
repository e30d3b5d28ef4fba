"""Ordering keys, and the sequences that the relay drains inline."""

import pytest

from resilient_stream_runtime import Delivery
from resilient_stream_runtime.dispatch.entry_sender import MAX_INLINE_DRAIN_COUNT
from resilient_stream_runtime.dispatch.ordering import (
    OrderingKeyResolver,
    select_drainable_sequences,
    select_probe_sequence,
)
from resilient_stream_runtime.model.protocol import OrderBy
from resilient_stream_runtime.model.record import StreamRecord
from resilient_stream_runtime.store import Lease, SequenceState, build_collection_sequence_id, build_item_sequence_id
from resilient_stream_runtime.store.state import DirtyMarker, OrderedEntries, RetrySchedule
from resilient_stream_tools.testing import stream_record
from tests.support.scenarios import ERROR_CAUSE

ITEM_ID, COLLECTION_ID = build_item_sequence_id("a|1"), build_collection_sequence_id("a")
LEASE, DIRTY = Lease("holder", 100), DirtyMarker(is_set=True)


def build_state(sequence_id, entry_count=1, **fields):
    return SequenceState(sequence_id, "", {}, 0, ordered=OrderedEntries(entry_count), **fields)


def create_resolver(delivery, order_by=OrderBy.PARTITION_KEY, partition_key="pk"):
    record = StreamRecord(stream_record({"pk": "a", "sk": "1"}, new={}))
    return OrderingKeyResolver([record], partition_key, delivery, order_by, now=0)


@pytest.mark.parametrize(
    ("delivery", "order_by", "partition_key", "expected_key", "expected_attributes"),
    [
        (Delivery.EVERY_CHANGE, OrderBy.PARTITION_KEY, "pk", COLLECTION_ID, ["pk"]),
        (Delivery.EVERY_CHANGE, OrderBy.ITEM, "pk", ITEM_ID, ["pk", "sk"]),
        (Delivery.LATEST_STATE, OrderBy.PARTITION_KEY, "pk", ITEM_ID, []),
        (Delivery.EVERY_CHANGE, OrderBy.PARTITION_KEY, "key_of_another_table", ITEM_ID, []),
    ],
)
def test_the_settings_determine_the_key_of_an_unblocked_record(
    delivery, order_by, partition_key, expected_key, expected_attributes
):
    resolver = create_resolver(delivery, order_by, partition_key)
    (task,), blocked_keys = resolver.build_tasks({})
    assert (task.key, blocked_keys, resolver.list_live_attributes()) == (expected_key, set(), expected_attributes)


@pytest.mark.parametrize(
    ("delivery", "states", "expected_keys", "bypasses_item"),
    [
        (Delivery.EVERY_CHANGE, [build_state(ITEM_ID), build_state(COLLECTION_ID)], {ITEM_ID}, False),
        (
            Delivery.EVERY_CHANGE,
            [build_state(ITEM_ID, 0, dirty=DIRTY), build_state(COLLECTION_ID)],
            {COLLECTION_ID},
            True,
        ),
        (Delivery.EVERY_CHANGE, [build_state(ITEM_ID, 0, dirty=DIRTY)], {ITEM_ID}, False),
        (Delivery.EVERY_CHANGE, [build_state(ITEM_ID, 0), build_state(COLLECTION_ID, 0)], set(), False),
        (Delivery.LATEST_STATE, [build_state(ITEM_ID, 0, dirty=DIRTY)], set(), True),
        (Delivery.LATEST_STATE, [build_state(ITEM_ID, 0, lease=LEASE)], {ITEM_ID}, False),
    ],
)
def test_a_record_is_blocked_by_the_sequence_that_may_hold_an_older_change(
    delivery, states, expected_keys, bypasses_item
):
    resolver, states_by_id = create_resolver(delivery), {state.sequence_id: state for state in states}
    assert resolver.build_tasks(states_by_id)[1] == expected_keys
    assert bool(resolver.find_records_bypassing_sequence(states_by_id)) is bypasses_item


def test_only_unleased_sequences_without_a_failure_are_drained_up_to_the_entry_limit():
    states = [
        build_state("failed", cause=ERROR_CAUSE),
        build_state("dirty", dirty=DIRTY),
        build_state("leased", lease=LEASE),
        build_state("large", MAX_INLINE_DRAIN_COUNT - 2),
        build_state("small"),
        build_state("too large", 2),
        build_state("at the limit"),
        build_state("past the limit"),
    ]
    assert select_drainable_sequences(states) == ["large", "small", "at the limit"]


def test_the_probe_is_the_unleased_sequence_of_the_outage_with_the_oldest_attempt():
    states = [
        build_state("bad record"),
        build_state("dirty", 0, dirty=DIRTY, failed_in_outage=True),
        build_state("leased", lease=LEASE, failed_in_outage=True),
        build_state("newer", retry=RetrySchedule(last_attempt_at=20), failed_in_outage=True),
        build_state("older", retry=RetrySchedule(last_attempt_at=10), failed_in_outage=True),
    ]
    assert select_probe_sequence(states) == ["older"]
