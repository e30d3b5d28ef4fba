"""Only one consumer can use a store."""

import pytest

from resilient_stream_runtime import PoisonRecord
from resilient_stream_runtime.store.backend import WriteConflictError
from resilient_stream_runtime.store.ownership import Owner, StoreInUse
from tests.support.scenarios import clear_failure, inject_failure, run_scheduled_replays
from tests.support.simulator import Simulator


def create_second_consumer(owner):
    second = Simulator("EVERY_CHANGE")
    second.backend, second.store, second.time = owner.backend, owner.store, owner.time
    second.deploy_relay(name="Second", is_store_external=True)
    second.deploy_replay(name="Second", mapping_id="second", relay="SecondRelay", is_store_external=True)
    return second


@pytest.fixture
def owner():
    simulator = Simulator("EVERY_CHANGE")
    simulator.deploy_replay(mapping_id="first")
    inject_failure(simulator, PoisonRecord)
    simulator.start_batch(simulator.put_item("item", 1)).finish()
    run_scheduled_replays(simulator)
    return simulator


def test_a_second_consumer_neither_replays_nor_discards_the_owners_dead_letters(owner):
    second = create_second_consumer(owner)
    second.time += 3600

    for process in (second.start_scheduled_run(), second.start_replay("item"), second.start_discard("item")):
        assert "belongs to the consumer Test" in str(process.finish().result)

    assert (second.sink.log, list(owner.read_states())) == ([], ["item"])


@pytest.mark.parametrize("item_id", ["item", "bad"])
def test_a_second_relay_fails_its_batch_instead_of_parking_a_record(owner, item_id):
    second = create_second_consumer(owner)
    inject_failure(second, PoisonRecord)

    relay = second.start_batch(second.put_item(item_id, 2)).finish()

    assert relay.outcome == "error"
    assert {key: state.dead_letter_count for key, state in owner.read_states().items()} == {"item": 1}
    assert "belongs to the consumer Test" in "".join(second.log_lines)


def test_a_retained_store_can_be_claimed_once_its_owners_mapping_is_deleted(owner):
    second = create_second_consumer(owner)
    owner.deployment.deleted_mapping_ids = second.deployment.deleted_mapping_ids = {"first"}

    run_scheduled_replays(second, 3)

    assert (list(second.sink.items), second.read_states()) == (["item"], {})
    assert "belongs to the consumer Second" in str(owner.start_scheduled_run().finish().result)


def test_the_consumer_that_created_a_store_reclaims_it():
    creator = Simulator("EVERY_CHANGE")
    second = create_second_consumer(creator)
    assert second.start_scheduled_run().finish().outcome == "returned"

    assert creator.start_scheduled_run().finish().outcome == "returned"
    assert second.start_scheduled_run().finish().outcome == "error"


def test_a_consumer_keeps_its_store_when_its_mapping_is_replaced(owner):
    owner.deploy_replay(mapping_id="replacement", is_store_external=True)
    clear_failure(owner)
    run_scheduled_replays(owner, 3)

    assert owner.read_states() == {}


def claim_store(store, owner, may_replace):
    store.ownership.claim(owner, may_replace, read_relay_update_time=lambda: 0)


def test_check_rejects_only_a_consumer_other_than_the_owner(store):
    store.ownership.check("Second")
    claim_store(store, Owner("First", "first"), lambda _owner: False)
    store.ownership.check("First")
    with pytest.raises(StoreInUse, match="consumer First, until its event source mapping first"):
        store.ownership.check("Second")


def test_a_claim_does_not_replace_an_owner_that_claimed_concurrently(store):
    claim_store(store, Owner("Deleted", "deleted"), lambda _owner: False)

    def claim_concurrently(owner):
        claim_store(store, Owner("First", "first"), lambda _owner: True)
        return owner.consumer == "Deleted"

    with pytest.raises(StoreInUse, match="consumer First"):
        claim_store(store, Owner("Second", "second"), claim_concurrently)


def test_a_claim_that_always_conflicts_raises(store, backend):
    backend.commit = lambda writes: False
    with pytest.raises(WriteConflictError, match="the store's owner"):
        claim_store(store, Owner("First", "first"), lambda _owner: True)


def test_the_relay_of_the_owner_parks_in_an_external_store(owner):
    owner.deploy_relay(is_store_external=True)
    relay = owner.start_batch(owner.put_item("bad", 1)).finish()
    assert (relay.outcome, sorted(owner.read_states())) == ("returned", ["bad", "item"])
