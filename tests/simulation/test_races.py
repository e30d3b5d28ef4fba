"""The shortest interleaving that requires each rule. Each race must pass, and must fail if its rule is removed."""

from contextlib import suppress
from functools import partial
from itertools import chain, repeat

import pytest
from greenlet import getcurrent

from resilient_stream_runtime import Change, Delivery, PoisonRecord, RetryLater, batch_handler
from resilient_stream_tools.testing import Outcome
from resilient_stream_tools.testing.function import ACCOUNT_THROTTLE
from tests.support.scenarios import get_received_values
from tests.support.simulator import (
    COMPOSITE_KEY_NAMES,
    FUNCTION_TIMEOUT,
    RELAY_TIMEOUT,
    REPLAY_TIMEOUT,
    TOO_SHORT_TO_INVOKE_SECONDS,
    Simulator,
)

from .invariants import check_order, get_sequence_number
from .mutations import MUTATIONS
from .race_registry import RaceRegistry, check_race

RACES = RaceRegistry()
requires_rules = RACES.requires_rules

FAST_CLOCK_SKEW, SLOW_CLOCK_SKEW = 5, -5
# The timeout exceeds the margins of a lease, which would otherwise hide a lease that is too short.
LONG_FUNCTION_TIMEOUT, SLOW_WRITE_SECONDS = 170, 160


def run_with_failures(simulator, action, *, records=None, error=PoisonRecord):
    """Call `action` while the handler raises `error` for each of `records`, or by default for every record."""

    def inject_failure(change):
        if records is None or change.raw in records:
            raise error

    simulator.sink.fault_hook = inject_failure
    action()
    simulator.sink.fault_hook = lambda change: None


def park_records(simulator, *records, skew=0):
    run_with_failures(simulator, simulator.start_batch(*records, skew=skew).finish)


def deliver_without_relay(simulator, record):
    """A relay would store the version of `record` in the dirty marker."""
    simulator.start_function({"Records": [record]}).finish()


def deliver_with_another_item(simulator, record):
    """For a batch of one item, the relay reads the item's state instead of the blocked-key index."""
    simulator.start_batch(record, simulator.put_item("other", simulator.tick())).finish()


def redeliver_from_checkpoint(simulator, relay, records):
    (failure,) = relay.result["batchItemFailures"]
    simulator.start_batch(*records[[*map(get_sequence_number, records)].index(failure["itemIdentifier"]) :]).finish()


def replay_hot_key(simulator):
    """Append an entry to "p" after each invocation of one replay, which therefore leaves one. Return the records."""
    records = [simulator.put_item("p", 0)]
    park_records(simulator, *records)
    replay = simulator.start_replay("p")
    while not replay.dead:
        if replay.step().at == "after invoke":
            records.append(simulator.put_item("p", len(records)))
            simulator.start_batch(records[-1]).finish()
    return records


def assert_in_sync(simulator):
    simulator.expire_leases_and_replay()
    assert simulator.sink.items == simulator.table.items()
    assert not simulator.read_states()


def assert_in_order(simulator, *records, exempt=()):
    simulator.expire_leases_and_replay()
    received = [change.sequence_number for change, _ in simulator.sink.received["p"]]
    check_order("p", [*map(get_sequence_number, records)], received, [*map(get_sequence_number, exempt)])
    assert not simulator.read_states()


@requires_rules("reread_after_delivery")
def delete_item_between_read_and_replay():
    simulator = Simulator("LATEST_STATE")
    park_records(simulator, simulator.put_item("p", 1))
    replay = simulator.start_scheduled_run().run_to("before invoke")
    simulator.start_batch(simulator.delete_item("p")).finish()
    replay.finish()
    assert_in_sync(simulator)


@requires_rules("save_page_keys_before_delivery")
def crash_resync_after_it_restores_a_deleted_item():
    simulator = Simulator("LATEST_STATE")
    simulator.start_batch(simulator.put_item("p", 1)).finish()
    task = {"action": "resync_step", "run": "r", "segment": 0, "segments": 1}
    resync = simulator.start_replay_function(task).run_to("before invoke")
    simulator.start_batch(simulator.delete_item("p")).finish()
    resync.run_to("after invoke").crash()
    while not (task := simulator.start_replay_function(task).finish().result)["done"]:
        simulator.time += task["wait_seconds"]
    assert_in_sync(simulator)


@requires_rules("exclusive_lease", "park_preserves_lease")
def crash_replay_after_a_second_one_removed_its_dead_letter():
    simulator = Simulator("LATEST_STATE")
    park_records(simulator, simulator.put_item("p", 1))
    first = simulator.start_replay("p").run_to("before invoke")
    park_records(simulator, simulator.delete_item("p"))
    simulator.start_replay("p").finish()
    first.run_to("after invoke").crash()
    assert_in_sync(simulator)


@requires_rules("lease_expires_after_holder")
def crash_replay_while_its_function_runs():
    simulator = Simulator("LATEST_STATE")
    park_records(simulator, simulator.put_item("p", 1))
    first = simulator.start_replay("p").run_to("before invoke")
    simulator.start_batch(simulator.delete_item("p")).finish()
    simulator.time += REPLAY_TIMEOUT - FUNCTION_TIMEOUT - 31
    first.run_to("before sink write").crash()
    simulator.time += 2
    simulator.start_replay("p").finish()
    first.last_child.finish()
    assert_in_sync(simulator)


@requires_rules("invoke_deadline")
def reach_relay_deadline_while_the_function_runs():
    simulator = Simulator("EVERY_CHANGE")
    zero, one, two = simulator.put_item("q", 0), simulator.put_item("p", 1), simulator.put_item("p", 2)
    simulator.deploy_replay(batch_size=1)
    first = simulator.start_batch(zero, one).run_to("after invoke")
    simulator.time += RELAY_TIMEOUT - 1
    with suppress(RuntimeError):  # With the rule, the relay ends without reaching this step.
        first.run_to("before sink write")
    simulator.time += 2
    if not first.dead:
        first.resume()
    simulator.start_batch(one, two).finish()
    first.last_child.finish()
    assert_in_order(simulator, one, two)


@requires_rules("open_sequence_before_first_entry")
def delay_park_past_redelivery_and_next_change():
    for prior_commit_count in (0, 1):
        simulator, delayed_commits = Simulator("EVERY_CHANGE"), []
        one, two = simulator.put_item("p", 1), simulator.put_item("p", 2)
        first = simulator.start_batch(one)
        run_with_failures(simulator, partial(first.run_to, "before store commit"))
        for _ in range(prior_commit_count):
            first.run_to("before store commit")
        simulator.should_delay_commit = lambda commit, delayed_commits=delayed_commits: (
            delayed_commits.append(commit) or True
        )
        first.run_to("sleep").crash()
        del simulator.should_delay_commit
        simulator.start_batch(one, two).finish()
        delayed_commits[0]()
        assert_in_order(simulator, one, two)


@requires_rules("random_park_token")
def rewind_sink_and_park_the_same_record_again():
    simulator = Simulator("LATEST_STATE")
    one, two = simulator.put_item("p", 1), simulator.put_item("p", 2)
    park_records(simulator, one, two)
    replay = simulator.start_scheduled_run().run_to("after invoke").run_to("after table read")
    simulator.start_batch(one).finish()
    park_records(simulator, two)
    replay.finish()
    assert_in_sync(simulator)


@requires_rules("monotonic_version_floor")
def ingest_old_record_after_a_newer_one_is_parked():
    simulator = Simulator("LATEST_STATE", is_versioned=True)
    one = simulator.put_item("p", 1)
    simulator.time += 10
    simulator.start_batch(simulator.delete_item("p")).finish()
    park_records(simulator, simulator.put_item("p", 3))
    simulator.start_intake(simulator.abandon_records(one)).finish()
    simulator.start_replay("p").finish()
    assert_in_sync(simulator)


@requires_rules("store_sent_version")
def retry_on_slow_clock_after_stale_delivery_on_fast_clock():
    simulator = Simulator("LATEST_STATE", is_versioned=True)
    park_records(simulator, simulator.put_item("p", 1))
    simulator.time += 30
    first = simulator.start_replay("p", skew=FAST_CLOCK_SKEW).run_to("before invoke")
    deliver_without_relay(simulator, simulator.put_item("p", 2))
    run_with_failures(simulator, first.run_to("after invoke").finish, error=RetryLater)
    simulator.start_replay("p", skew=SLOW_CLOCK_SKEW).finish()
    assert_in_sync(simulator)


@requires_rules("exclusive_lease")
def retry_on_slow_clock_after_crash_on_fast_clock():
    simulator = Simulator("LATEST_STATE", is_versioned=True)
    park_records(simulator, simulator.put_item("p", 1))
    simulator.time += 30
    first = simulator.start_replay("p", skew=FAST_CLOCK_SKEW).run_to("before invoke")
    deliver_without_relay(simulator, simulator.put_item("p", 2))
    first.run_to("after invoke").crash()
    simulator.start_replay("p", skew=SLOW_CLOCK_SKEW).finish()
    assert_in_sync(simulator)


@requires_rules("version_from_record_timestamp")
def park_on_fast_clock_before_next_write():
    simulator = Simulator("LATEST_STATE", is_versioned=True)
    park_records(simulator, simulator.put_item("p", 1), skew=FAST_CLOCK_SKEW)
    simulator.start_replay("p").finish()
    simulator.start_batch(simulator.put_item("p", 2)).finish()
    assert_in_sync(simulator)


@requires_rules("compaction_delivers_last_change")
def compact_applied_insert_with_its_delete():
    simulator = Simulator("LATEST_STATE")
    insert = simulator.put_item("p", 1)
    simulator.start_batch(insert).run_to("after sink write").crash()
    simulator.start_batch(insert, simulator.delete_item("p")).finish()
    assert_in_sync(simulator)


@requires_rules("compaction_preserves_stream_order")
def checkpoint_between_changes_of_a_compacted_item():
    simulator = Simulator("LATEST_STATE")
    simulator.deploy_replay(batch_size=1)
    simulator.start_batch(simulator.put_item("p", 0)).finish()
    records = [
        simulator.put_item("ok", 1),
        simulator.put_item("p", 1),
        *(simulator.put_item(f"q{n}", 1) for n in range(50)),
        simulator.put_item("p", 2),
    ]
    relay = simulator.start_batch(*records).run_to("after sink write")
    simulator.get_rejection = lambda: Outcome("throttled", ACCOUNT_THROTTLE)
    relay.finish()
    del simulator.get_rejection
    redeliver_from_checkpoint(simulator, relay, records)
    assert_in_sync(simulator)


@requires_rules("exclusive_lease")
def load_one_dead_letter_in_two_replays():
    simulator = Simulator("EVERY_CHANGE")
    one, two = simulator.put_item("p", 1), simulator.put_item("p", 2)
    park_records(simulator, one)
    first = simulator.start_replay("p").run_to("before invoke")
    simulator.start_batch(two).finish()
    simulator.start_replay("p").finish()
    first.run_to("after invoke").crash()
    assert_in_order(simulator, one, two)


@requires_rules("append_duplicates")
def redeliver_changes_that_are_already_parked():
    simulator = Simulator("EVERY_CHANGE")
    one, two = simulator.put_item("p", 1), simulator.put_item("p", 2)
    run_with_failures(simulator, simulator.start_batch(one, two).finish, records=[two])
    replay = simulator.start_scheduled_run().run_to("before invoke")
    simulator.start_batch(one, two).finish()
    replay.finish()
    assert_in_order(simulator, one, two)


@requires_rules("no_rewind_within_event")
def crash_replay_just_after_a_rewind():
    simulator = Simulator("EVERY_CHANGE")
    records = [simulator.put_item("p", n) for n in (1, 2, 3, 4)]
    run_with_failures(simulator, simulator.start_batch(*records).finish, records=records[2:])
    simulator.start_batch(*records).finish()
    replay = simulator.start_replay("p")
    for _ in range(3):  # Change 3, which had failed, then 4 and 1.
        replay.run_to("after sink write")
    replay.last_child.crash()
    replay.crash()
    assert_in_order(simulator, *records)


@requires_rules("replay_in_arrival_order")
def decrease_sequence_numbers_across_a_shard_split():
    simulator = Simulator("EVERY_CHANGE", falling_sequence_numbers=True)
    zero, one = simulator.put_item("p", 0), simulator.put_item("p", 1)
    simulator.stream.split()
    two = simulator.put_item("p", 2)
    park_records(simulator, zero, one)
    simulator.start_batch(two).finish()
    assert_in_order(simulator, zero, one, two)


@requires_rules("read_blocked_keys_per_batch")
def deliver_change_after_its_key_is_blocked():
    simulator = Simulator("EVERY_CHANGE")
    one, two = simulator.put_item("p", 1), simulator.put_item("p", 2)
    park_records(simulator, one)
    simulator.start_batch(two).finish()
    assert_in_order(simulator, one, two)


@requires_rules("unblock_only_if_empty")
def append_entry_just_before_the_key_is_unblocked():
    simulator = Simulator("EVERY_CHANGE")
    assert_in_order(simulator, *replay_hot_key(simulator))


@requires_rules("retain_lease_until_empty")
def deliver_newer_change_between_two_removals():
    simulator = Simulator("EVERY_CHANGE")
    abandoned = simulator.put_item("p", 1), simulator.put_item("p", 2)
    simulator.start_intake(simulator.abandon_records(*abandoned)).finish()
    replay = simulator.start_replay("p").run_to("after invoke").run_to("before invoke")
    simulator.start_batch(simulator.put_item("p", 3)).finish()
    replay.finish()
    assert_in_sync(simulator)


@requires_rules("release_on_emptying")
def deliver_change_to_emptied_key_while_replay_sends_another():
    simulator = Simulator("EVERY_CHANGE")
    one, two = simulator.put_item("p", 1), simulator.put_item("p", 2)
    park_records(simulator, one, simulator.put_item("q", 1), simulator.put_item("q", 2))
    replay = simulator.start_replay("p", "q").run_to("after invoke").run_to("after store commit")
    replay.run_to("before invoke")
    simulator.start_batch(two).finish()
    assert simulator.sink.items["p"]["n"] == 2
    replay.finish()
    assert_in_order(simulator, one, two)


@requires_rules("only_holder_releases")
def release_emptied_key_that_a_second_replay_has_claimed():
    simulator = Simulator("EVERY_CHANGE")
    one, two, three = (simulator.put_item("p", n) for n in (1, 2, 3))
    park_records(simulator, one)
    first = simulator.start_replay("p").run_to("after invoke").run_to("after store commit")
    park_records(simulator, two)
    second = simulator.start_replay("p").run_to("before invoke")
    first.finish()
    simulator.start_batch(three).finish()
    simulator.start_replay("p").finish()
    second.run_to("after invoke").crash()
    assert_in_order(simulator, one, two, three)


@requires_rules("reread_page_before_removal")
def remove_entry_from_a_page_that_an_earlier_removal_rewrote():
    simulator = Simulator("EVERY_CHANGE")
    park_records(simulator, simulator.put_item("p", 1), simulator.put_item("p", 2), simulator.delete_item("p"))
    simulator.start_discard("p", everything=True).finish()
    assert_in_sync(simulator)
    assert get_received_values(simulator) == [None]


@requires_rules("checkpoint_at_first_unparked")
def reach_relay_deadline_between_two_transactions():
    simulator = Simulator("EVERY_CHANGE")
    # The first transaction has the last records of the batch, which share a page with its first.
    records = [simulator.put_item(f"q{n}", 0) for n in range(60)] + [simulator.put_item("q0", n) for n in (1, 2)]
    relay = simulator.start_batch(*records)
    for _ in range(2):  # One commit opens the sequences, and the next appends to them.
        run_with_failures(simulator, partial(relay.run_to, "after store commit"))
    simulator.time = relay.timeout_at - 5
    redeliver_from_checkpoint(simulator, relay.finish(), records)
    assert_in_sync(simulator)


@requires_rules("exclusive_lease")
def discard_dead_letter_after_replay_loaded_it():
    simulator = Simulator("EVERY_CHANGE")
    two, three = simulator.put_item("p", 2), simulator.put_item("p", 3)
    park_records(simulator, two)
    replay = simulator.start_replay("p").run_to("before invoke")
    simulator.start_discard("p").finish()
    simulator.start_batch(three).finish()
    replay.run_to("after invoke").crash()
    assert_in_order(simulator, two, three, exempt=[two])


@requires_rules("discard_every_copy")
def discard_dead_letter_that_has_a_redelivered_copy():
    simulator = Simulator("EVERY_CHANGE")
    two, three = simulator.put_item("p", 2), simulator.put_item("p", 3)
    park_records(simulator, two, three)
    park_records(simulator, two, three)
    simulator.start_discard("p").finish()
    assert_in_order(simulator, two, three, exempt=[two])
    assert two not in [change.raw for change, _ in simulator.sink.received["p"]]


@requires_rules("lease_blocks_key")
def deliver_newer_change_just_before_an_abandoned_one_is_replayed():
    simulator = Simulator("EVERY_CHANGE", style="plain")
    simulator.start_intake(simulator.abandon_records(simulator.put_item("p", 1))).finish()
    replay = simulator.start_replay("p").run_to("before invoke")
    simulator.start_batch(simulator.put_item("p", 2)).finish()
    replay.finish()
    assert_in_sync(simulator)


@requires_rules("update_bypassed_sequence")
def delay_append_to_dirty_item_past_a_change_of_delivery():
    simulator, delayed_commits = Simulator("LATEST_STATE"), []
    park_records(simulator, simulator.put_item("p", 0))
    simulator.deploy(delivery="EVERY_CHANGE")
    one, two = simulator.put_item("p", 1), simulator.put_item("p", 2)
    simulator.should_delay_commit = lambda commit: delayed_commits.append(commit) or True
    simulator.start_batch(one).run_to("sleep").crash()
    del simulator.should_delay_commit
    simulator.deploy(delivery="LATEST_STATE")
    simulator.start_batch(one, two).finish()
    delayed_commits[0]()
    simulator.expire_leases_and_replay()
    assert one not in [change.raw for change, _ in simulator.sink.log]


@requires_rules("check_item_and_collection")
def change_order_by_while_an_entry_is_stored():
    for before, after in (("ITEM", "PARTITION_KEY"), ("PARTITION_KEY", "ITEM")):
        simulator = Simulator("EVERY_CHANGE", keys=COMPOSITE_KEY_NAMES, order_by=before)
        park_records(simulator, simulator.put_item("a|1", 1))
        simulator.deploy(order_by=after)
        simulator.start_batch(simulator.put_item("a|1", 2)).finish()
        assert_in_sync(simulator)


@requires_rules("dirty_item_follows_its_collection")
def abandon_a_change_to_a_blocked_collection_after_a_change_of_delivery():
    simulator = Simulator("EVERY_CHANGE", keys=COMPOSITE_KEY_NAMES)
    park_records(simulator, simulator.put_item("a|1", 1))
    simulator.deploy(delivery=Delivery.LATEST_STATE)
    simulator.start_intake(simulator.abandon_records(simulator.put_item("a|1", 2))).finish()
    simulator.start_replay("a|1").finish()
    assert_in_sync(simulator)


@requires_rules("compaction_assigns_new_event_id")
def split_compacted_batch_for_a_deduplicating_handler():
    simulator = Simulator("LATEST_STATE", deduplicates=True)
    one, two = simulator.put_item("p", 1), simulator.put_item("p", 2)
    simulator.start_batch(one, two).run_to("after invoke").crash()
    simulator.start_batch(one).finish()
    simulator.start_batch(two).finish()
    assert_in_sync(simulator)


@requires_rules("subtract_clock_skew")
def replay_on_fast_clock_before_next_write():
    simulator = Simulator("LATEST_STATE", is_versioned=True)
    park_records(simulator, simulator.put_item("p", 1))
    simulator.time += 30
    simulator.start_replay("p", skew=FAST_CLOCK_SKEW).finish()
    simulator.start_batch(simulator.put_item("p", 2)).finish()
    assert_in_sync(simulator)


@requires_rules("untried_is_not_applied")
def reach_replay_deadline_between_claim_and_delivery():
    for delivery in Delivery:
        simulator = Simulator(delivery)
        park_records(simulator, simulator.put_item("p", 1))
        replay = simulator.start_replay("p").run_to("after store commit")
        if delivery is Delivery.LATEST_STATE:
            replay.run_to("after table read")
        simulator.time += REPLAY_TIMEOUT - TOO_SHORT_TO_INVOKE_SECONDS
        replay.finish()
        assert_in_sync(simulator)


@requires_rules("require_write_after_last_delivery")
def stop_writing_during_the_last_reconciliation_round():
    simulator = Simulator("LATEST_STATE")
    park_records(simulator, simulator.put_item("p", 0))
    replay = simulator.start_replay("p")
    for n in range(1, 6):
        replay.run_to("before invoke")
        simulator.start_batch(simulator.put_item("p", n)).finish()
    replay.finish()
    assert_in_sync(simulator)


@requires_rules("timeout_is_failure")
def suppress_timeout_in_a_batch_handler():
    def suppress_timeout(changes):
        with suppress(BaseException):
            getcurrent().sleep(2 * FUNCTION_TIMEOUT)
        return {}

    simulator = Simulator("EVERY_CHANGE")
    healthy_handler, simulator.handler = simulator.handler, batch_handler(suppress_timeout)
    simulator.start_batch(one := simulator.put_item("p", 1)).finish()
    simulator.handler = healthy_handler
    assert_in_order(simulator, one)


@requires_rules("erase_only_claimed_entries")
def append_entry_while_its_item_is_erased():
    simulator = Simulator("EVERY_CHANGE")
    one, two = simulator.put_item("p", 1), simulator.put_item("p", 2)
    park_records(simulator, one)
    erasure = simulator.start_discard("p", everything=True).run_to("after store commit")
    simulator.start_batch(two).finish()
    erasure.finish()
    assert_in_order(simulator, one, two, exempt=[one])


@requires_rules("index_newly_blocked_keys")
def read_index_after_a_key_is_blocked():
    simulator = Simulator("EVERY_CHANGE")
    one, two = simulator.put_item("p", 1), simulator.put_item("p", 2)
    park_records(simulator, one)
    deliver_with_another_item(simulator, two)
    assert_in_order(simulator, one, two)


@requires_rules("index_merge_includes_deltas")
def read_index_after_its_deltas_are_merged():
    simulator = Simulator("EVERY_CHANGE")
    one, two = simulator.put_item("p", 1), simulator.put_item("p", 2)
    simulator.start_replay_function({"action": "pause"}).finish()
    park_records(simulator, one)
    simulator.start_scheduled_run().finish()
    deliver_with_another_item(simulator, two)
    simulator.start_replay_function({"action": "resume"}).finish()
    assert_in_order(simulator, one, two)


@requires_rules("index_is_valid_for_one_relay")
def read_index_after_a_writer_that_did_not_maintain_it():
    simulator = Simulator("EVERY_CHANGE")
    one, two = simulator.put_item("p", 1), simulator.put_item("p", 2)
    index_rows = dict(simulator.backend.partitions["holds"])
    park_records(simulator, one)
    simulator.backend.partitions["holds"] = index_rows
    simulator.deploy_replay(relay="NewRelay")
    deliver_with_another_item(simulator, two)
    assert_in_order(simulator, one, two)


@requires_rules("relay_drains_hot_key")
def append_one_entry_for_each_that_replay_delivers():
    simulator = Simulator("EVERY_CHANGE")
    records = replay_hot_key(simulator)
    records.append(simulator.put_item("p", len(records)))
    simulator.start_batch(records[-1]).finish()
    assert not simulator.read_states()
    assert_in_order(simulator, *records)


# Detached invocations. Each race has a write of "p" that lands long after its caller has stopped waiting for it.


def create_simulator_with_long_timeout(delivery):
    simulator = Simulator(delivery)
    simulator.function_timeout = LONG_FUNCTION_TIMEOUT
    simulator.deploy_replay(batch_size=1)
    return simulator


def create_warm_relay(simulator):
    """A relay that has no successful invocation to compare with would wait for a hang."""
    relay = simulator.create_relay()
    simulator.start_relay({"Records": [simulator.put_item("other", 0)]}, instance=relay).finish()
    return relay


def inject_hang(simulator, caller):
    """Finish `caller`, and return the function that it left running just before its first write of "p"."""
    functions = []

    def delay_first_write(change):
        if change.id == "p" and not functions:
            functions.append(getcurrent())
            getcurrent().sleep(SLOW_WRITE_SECONDS)

    simulator.sink.fault_hook = delay_first_write
    caller.finish()
    return require_running(functions[0])


def lose_response(simulator, caller):
    """Like `inject_hang`, but the caller's connection fails while the function runs."""
    functions = []

    def should_inject_fault(fault):
        is_lost = fault == "lost invoke response" and not functions and "p" in item_ids_by_event[-1]
        if is_lost:
            functions.append(caller.last_child)
        return is_lost

    item_ids_by_event, start_function = [[]], simulator.start_function

    def record_and_start_function(event):
        item_ids_by_event.append([Change(record).id for record in event["Records"]])
        return start_function(event)

    simulator.should_inject_fault, simulator.start_function = should_inject_fault, record_and_start_function
    caller.finish()
    return require_running(functions[0].run_to("before sink write"))


def require_running(function):
    if function.dead:  # Not an AssertionError, which would count as the detection of a removed rule.
        raise RuntimeError(f"The caller awaited the function, whose outcome is {function.outcome!r}.")
    return function


def replay_on_request(simulator):
    simulator.start_replay("p").finish()


def replay_on_schedule(simulator):
    simulator.time += 60
    simulator.start_scheduled_run().finish()


def discard_with_force(simulator):
    simulator.start_discard("p", force=True).finish()


def erase_item(simulator):
    simulator.start_discard("p", everything=True).finish()


def do_nothing(simulator):
    pass


DELIVERIES = [delivery.value for delivery in Delivery]
DETACH_CAUSES = (inject_hang, lose_response)
OPERATOR_ACTIONS = (replay_on_request, discard_with_force, erase_item)


def assert_not_overtaken(simulator, function, action):
    """While `function` runs, call `action` and deliver a live change. No write may follow a newer one."""
    action(simulator)
    simulator.start_batch(simulator.put_item("p", 99)).finish()
    if action in (replay_on_request, replay_on_schedule):
        action(simulator)
    require_running(function).finish()
    assert function.outcome == "returned"
    assert_in_sync(simulator)
    values = [change.new["n"] for change, _ in simulator.sink.received["p"]]
    assert values == sorted(values)


@requires_rules("detach_blocks_keys", cause=DETACH_CAUSES, delivery=DELIVERIES, action=[replay_on_schedule])
@requires_rules("park_leases_running_key", cause=DETACH_CAUSES, delivery=DELIVERIES, action=[replay_on_request])
@requires_rules("running_lease_blocks_claims", cause=[inject_hang], delivery=DELIVERIES, action=OPERATOR_ACTIONS)
@requires_rules(
    "running_lease_blocks_latest_state", cause=DETACH_CAUSES, delivery=["LATEST_STATE"], action=[do_nothing]
)
def overtake_invocation_that_the_relay_detached(cause, delivery, action):
    simulator = create_simulator_with_long_timeout(delivery)
    instance = create_warm_relay(simulator)
    relay = simulator.start_relay({"Records": [simulator.put_item("p", 1)]}, instance=instance)
    assert_not_overtaken(simulator, cause(simulator, relay), action)


@requires_rules("detach_blocks_keys", cause=DETACH_CAUSES, delivery=DELIVERIES, action=[replay_on_schedule])
@requires_rules("release_leases_running_key", cause=[inject_hang], delivery=DELIVERIES, action=OPERATOR_ACTIONS)
@requires_rules(
    "running_lease_blocks_latest_state", cause=[inject_hang], delivery=["LATEST_STATE"], action=[do_nothing]
)
def overtake_invocation_that_replay_detached(cause, delivery, action):
    simulator = create_simulator_with_long_timeout(delivery)
    park_records(simulator, simulator.put_item("other", 0), simulator.put_item("p", 1))
    assert_not_overtaken(simulator, cause(simulator, simulator.start_replay("other", "p")), action)


@requires_rules(
    "release_leases_running_key", cause=DETACH_CAUSES, action=[replay_on_request, replay_on_schedule, erase_item]
)
def overtake_invocation_that_the_inline_drain_detached(cause, action):
    simulator = create_simulator_with_long_timeout("EVERY_CHANGE")
    instance = create_warm_relay(simulator)
    replay_hot_key(simulator)
    relay = simulator.start_relay({"Records": [simulator.put_item("p", 98)]}, instance=instance)
    assert_not_overtaken(simulator, cause(simulator, relay), action)


@requires_rules("reread_timeout_on_detach")
def raise_function_timeout_after_the_relay_has_read_it():
    simulator = Simulator("EVERY_CHANGE")
    instance = create_warm_relay(simulator)
    simulator.function_timeout = LONG_FUNCTION_TIMEOUT
    relay = simulator.start_relay({"Records": [simulator.put_item("p", 1)]}, instance=instance)
    assert_not_overtaken(simulator, inject_hang(simulator, relay), replay_on_schedule)


@requires_rules("park_all_after_detach")
def lose_response_behind_a_record_that_could_wait_in_the_stream():
    simulator = create_simulator_with_long_timeout("EVERY_CHANGE")
    simulator.deploy_replay(fan_out=2)
    records = [simulator.put_item("q", 1), simulator.put_item("p", 1)]
    is_rejected = chain([True, False], repeat(True))  # Only the invocation for "p" starts.
    simulator.get_rejection = lambda: Outcome("throttled", ACCOUNT_THROTTLE) if next(is_rejected) else None
    relay = simulator.start_batch(*records)
    function = lose_response(simulator, relay)
    del simulator.get_rejection
    if relay.outcome == "error":
        simulator.start_batch(*records).finish()
    assert_not_overtaken(simulator, function, do_nothing)


@requires_rules("running_lease_outlasts_replaced_lease")
def detach_live_change_while_replay_holds_the_lease():
    simulator = Simulator("LATEST_STATE")
    park_records(simulator, simulator.put_item("p", 1))
    first = simulator.start_replay("p").run_to("before invoke")
    lose_response(simulator, simulator.start_batch(simulator.delete_item("p"))).finish()
    replay_on_schedule(simulator)
    first.run_to("after sink write").crash()
    assert_in_sync(simulator)


@requires_rules("release_passes_lease_to_running_invocation")
def release_claim_while_a_live_change_is_running():
    simulator = create_simulator_with_long_timeout("LATEST_STATE")
    park_records(simulator, simulator.put_item("p", 1))
    replay = simulator.start_replay("p").run_to("after invoke").run_to("after table read")
    function = lose_response(simulator, simulator.start_batch(simulator.put_item("p", 2)))
    replay.finish()
    assert_not_overtaken(simulator, function, replay_on_request)


@requires_rules("claim_with_running_invocation_blocks", "claim_outlasts_running_invocation")
def crash_replay_while_a_live_change_is_running():
    simulator = create_simulator_with_long_timeout("LATEST_STATE")
    park_records(simulator, simulator.put_item("p", 1))
    replay = simulator.start_replay("p").run_to("after store commit")
    replay.crash()
    simulator.time = replay.timeout_at - 20
    function = lose_response(simulator, simulator.start_batch(simulator.put_item("p", 2)))
    simulator.start_batch(simulator.put_item("p", 3)).finish()
    assert_not_overtaken(simulator, function, replay_on_schedule)


@pytest.mark.parametrize(("race", "rule"), RACES.cases)
def test_race_passes_with_its_rule_and_fails_without_it(race, rule):
    check_race(race, rule)


def test_every_rule_has_a_race():
    assert RACES.list_rules() == MUTATIONS.keys()
