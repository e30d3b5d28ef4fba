"""Temporarily removes one rule from the runtime, to show that a test depends on it.

A rule is implemented by a small function or method, which is looked up by name in all runtime modules. Its replacement
is a plausible implementation that lacks the rule, and receives the original as its first argument.
"""

import importlib
import math
import pkgutil
import traceback
from collections.abc import Callable
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cache
from itertools import groupby
from typing import NamedTuple
from unittest.mock import patch

from greenlet import getcurrent

import resilient_stream_runtime
from resilient_stream_runtime.ports import InvokeResponse
from resilient_stream_runtime.store import EntryType, is_collection_id
from resilient_stream_runtime.store.pages import paginate
from resilient_stream_runtime.store.state import RUNNING_HOLDER
from resilient_stream_runtime.store.transitions import PageRemoval


class Mutation(NamedTuple):
    target: str  # "function", "Class.method" or "Class.property"
    replacement: Callable


def append_and_end_lease(append_pages, state, pages, now):
    state, writes = append_pages(state, pages, now)
    return state._replace(lease=None, retry=state.retry._replace(next_attempt_at=0)), writes


def append_without_duplicates(append_pages, state, pages, now):
    stored = getcurrent().simulator.load_records(state.sequence_id, EntryType.ORDERED)
    new_pages = list(paginate(member for page in pages for member in page.dead_letters if member.payload not in stored))
    return append_pages(state, new_pages, now) if new_pages else (state, [])


def report_prefix_as_parked(park, processor, dead_letters, deadlines, gate):
    parked_count = len(dead_letters) - len(park(processor, dead_letters, deadlines, gate))
    return set(map(id, dead_letters[parked_count:]))


def ignore_running_lease(is_leased, state, now):
    return is_leased(state, now) and not state.is_leased_to(RUNNING_HOLDER)


def replace_lease_with_shorter_one(lease_to_running_invocation, state, running_until):
    return lease_to_running_invocation(state._replace(lease=None) if running_until else state, running_until)


def leave_claim_expiry_unchanged(lease_to_running_invocation, state, running_until):
    updated = lease_to_running_invocation(state, running_until)
    return updated._replace(lease=state.lease) if state.is_claimed else updated


def update_without_checking_holder(_, store, lease, sequence_ids, update):
    return store._update(list(sequence_ids), lambda _, state: state and update(state))


def end_lease_on_any_removal(remove_entries, *arguments, **options):
    state, writes = remove_entries(*arguments, **options)
    return state._replace(lease=None), writes


def plan_removals_from_loaded_pages(_, store, entries):
    for page, group in groupby(entries, lambda entry: entry.page):
        numbers = {entry.number for entry in group}
        (loaded,) = store.entries.load_pages([page])
        retained = [entry for entry in loaded if entry.number not in numbers]
        yield PageRemoval(page, len(numbers), not retained, page.build_rewrite(retained))


def drop_insert_and_delete(compact_by_key, tasks, blocked_keys):
    inserted_keys = {task.key for task in tasks if task.record.event_name == "INSERT"}
    compacted = compact_by_key(tasks, blocked_keys)
    return [task for task in compacted if task.record.event_name != "REMOVE" or task.key not in inserted_keys]


def compact_in_order_of_first_change(compact_by_key, tasks, blocked_keys):
    keys = [task.key for task in tasks]
    return sorted(compact_by_key(tasks, blocked_keys), key=lambda task: keys.index(task.key))


def read_in_sequence_number_order(read_prefixes, reader, states, limit):
    return sorted(read_prefixes(reader, states, limit), key=lambda entry: entry.sequence_number)


def cache_blocked_keys(find_blocked, *arguments):
    return vars(getcurrent().simulator).setdefault("cached_blocked_keys", find_blocked(*arguments))


def find_blocked_by_entries_only(find_blocked, *arguments):
    return {sequence_id: state for sequence_id, state in find_blocked(*arguments).items() if state.ordered}


def ignore_delta_rows_in_merge(unpack_fingerprints, rows):
    return unpack_fingerprints([row for row in rows if "added" not in row.key[1] or getcurrent().name == "relay"])


def release_and_always_unblock(release, store, lease, results):
    for sequence_id in results:
        store.remove(lease, list(store.entries.iter_all(sequence_id, EntryType.ORDERED)))
    return release(store, lease, results)


def remove_only_from_front(remove, store, lease, entries, *, from_front=True, **options):
    return remove(store, lease, entries, **options) if from_front else {}


def block_by_current_order_only(find_blocking_sequence, resolver, item_key, states):
    by_collection = resolver._orders_by_collection
    states = {key: state for key, state in states.items() if is_collection_id(key) == by_collection}
    return find_blocking_sequence(resolver, item_key, states)


def count_untried_keys_as_applied(summarize_by_key, batch):
    results = summarize_by_key(batch)
    results.applied.update({result.task.key for result in batch.results} - results.failed.keys())
    return results


def parse_timeout_as_success(parse_response, response, records):
    return parse_response(InvokeResponse({}) if "Timedout" in str(response.payload) else response, records)


def release_with_fixed_delay(release_lease, state, result, now):
    state, writes = release_lease(state, result, now)
    return state._replace(retry=state.retry._replace(next_attempt_at=now + 600)) if result.failure else state, writes


def parse_partial_failure_as_error(parse_response, response, records):
    if isinstance(response.payload, dict) and response.payload.get("batchItemFailures"):
        response = InvokeResponse({"errorType": "KeyError"}, is_function_error=True)
    return parse_response(response, records)


def enqueue_previous_round(enqueue_records, runner, redelivery, records):
    """A round's records are then stored after the cursor that follows them."""
    enqueue_records(runner, redelivery, vars(runner).get("previous_records", []))
    runner.previous_records = records


def replace_copies_in_order(_, replacer, lease):
    store, request = replacer._store, replacer._request
    entries = list(store.entries.iter_all(request.sequence_id))
    for entry in entries:
        if entry.identity == entries[0].identity:
            store.replace_entry(lease, replace(entry, payload=request.record))


def replace_failing_copy_only(_, replacer, lease):
    failing = next(replacer._store.entries.iter_all(replacer._request.sequence_id))
    replacer._store.replace_entry(lease, replace(failing, payload=replacer._request.record))


def drain_without_gate(drain_sequences, *arguments):
    return drain_sequences(*arguments[:-1], lambda: True)


def ignore_shared_retry_after(record_failure, breaker, key, cause, *arguments):
    return record_failure(breaker, key, cause._replace(retry_after_seconds=0), *arguments)


MUTATIONS = {
    # Leases and invocation deadlines.
    "exclusive_lease": Mutation("SequenceState.is_leased", lambda _, state, now: False),
    "park_preserves_lease": Mutation("append_pages", append_and_end_lease),
    "lease_expires_after_holder": Mutation("compute_lease_expiry", lambda _, deadline: deadline - 60),
    "invoke_deadline": Mutation("compute_invoke_deadline", lambda _, deadline, timeout: deadline + 30),
    "only_holder_releases": Mutation("DeadLetterStore._update_leased", update_without_checking_holder),
    "timeout_is_failure": Mutation("parse_response", parse_timeout_as_success),
    "untried_is_not_applied": Mutation("summarize_by_key", count_untried_keys_as_applied),
    # Detached invocations.
    "detach_blocks_keys": Mutation(
        "Invoker.detach", lambda detach, invoker, invocation, keys: detach(invoker, invocation, [])
    ),
    "reread_timeout_on_detach": Mutation("FunctionTimeout.read_upper_bound", lambda _, timeout: timeout.get_seconds()),
    "park_all_after_detach": Mutation(
        "plan_checkpoint", lambda plan, *arguments, **options: plan(*arguments, **options | {"park_all": False})
    ),
    "park_leases_running_key": Mutation(
        "RelayProcessor._build_dead_letter", lambda build, *arguments: build(*arguments)._replace(running_until=0)
    ),
    "release_leases_running_key": Mutation(
        "release_lease", lambda release, state, result, now: release(state, result._replace(running_until=0), now)
    ),
    "running_lease_blocks_claims": Mutation("SequenceState.is_leased", ignore_running_lease),
    "running_lease_blocks_latest_state": Mutation(
        "SequenceState.requires_ordering",
        lambda _, state, now: bool(state.ordered or (state.lease and not state.dirty)),
    ),
    "running_lease_outlasts_replaced_lease": Mutation("_lease_to_running_invocation", replace_lease_with_shorter_one),
    "claim_outlasts_running_invocation": Mutation("_lease_to_running_invocation", leave_claim_expiry_unchanged),
    "claim_with_running_invocation_blocks": Mutation(
        "SequenceState.may_be_running", lambda _, state: state.is_leased_to(RUNNING_HOLDER)
    ),
    "release_passes_lease_to_running_invocation": Mutation(
        "release_lease", lambda release, state, result, now: release(state._replace(running_until=0), result, now)
    ),
    # Reconciliation and versions, under LATEST_STATE.
    "reread_after_delivery": Mutation("find_unchanged_items", lambda _, item_ids, before, after: set(item_ids)),
    "require_write_after_last_delivery": Mutation(
        "ItemReconciler._find_items_changed_since", lambda _, reconciler, items, item_ids, snapshot: set(item_ids)
    ),
    "save_page_keys_before_delivery": Mutation("ResyncRunner._save_pending_keys", lambda _, runner, segment: segment),
    "random_park_token": Mutation("_create_park_token", lambda _, dead_letter: str(dead_letter.version)),
    "monotonic_version_floor": Mutation("_raise_floor_on_park", lambda _, floor, dead_letter: dead_letter.version),
    "store_sent_version": Mutation("_raise_floor_on_release", lambda _, floor, result: floor),
    "version_from_record_timestamp": Mutation("_get_version", lambda _, record: int(getcurrent().now())),
    "subtract_clock_skew": Mutation("ItemReconciler.compute_read_version", lambda *_: int(getcurrent().now())),
    "dirty_item_follows_its_collection": Mutation(
        "LeasedBatch._exclude_items_of_blocked_collections", lambda _, batch, states: states
    ),
    # Compaction.
    "compaction_delivers_last_change": Mutation("compact_by_key", drop_insert_and_delete),
    "compaction_preserves_stream_order": Mutation("compact_by_key", compact_in_order_of_first_change),
    "compaction_assigns_new_event_id": Mutation("_assign_new_event_id", lambda _, record: record),
    # Ordered entries.
    "open_sequence_before_first_entry": Mutation("must_open_first", lambda *_: False),
    "update_bypassed_sequence": Mutation("DeadLetterStore.update_dirty_items", lambda *_: {}),
    "append_duplicates": Mutation("append_pages", append_without_duplicates),
    "replay_in_arrival_order": Mutation("EntryReader.read_prefixes", read_in_sequence_number_order),
    "no_rewind_within_event": Mutation("_take_until_rewind", lambda _, entries: entries),
    "unblock_only_if_empty": Mutation("DeadLetterStore.release", release_and_always_unblock),
    "release_on_emptying": Mutation(
        "DeadLetterStore.remove",
        lambda remove, *arguments, **options: remove(*arguments, **options | {"release_if_empty": False}),
    ),
    "retain_lease_until_empty": Mutation("remove_entries", end_lease_on_any_removal),
    "reread_page_before_removal": Mutation("DeadLetterStore._plan_removals", plan_removals_from_loaded_pages),
    "checkpoint_at_first_unparked": Mutation("RelayProcessor._park", report_prefix_as_parked),
    "relay_drains_hot_key": Mutation("select_drainable_sequences", lambda _, states: []),
    "erase_only_claimed_entries": Mutation(
        "EntryReader.iter_claimed_batches", lambda _, reader, state: reader.iter_batches(state.sequence_id)
    ),
    "discard_every_copy": Mutation("DeadLetterStore.remove", remove_only_from_front),
    # Blocked keys.
    "read_blocked_keys_per_batch": Mutation("BlockedKeyIndex.find_blocked", cache_blocked_keys),
    "lease_blocks_key": Mutation("BlockedKeyIndex.find_blocked", find_blocked_by_entries_only),
    "check_item_and_collection": Mutation("OrderingKeyResolver._find_blocking_sequence", block_by_current_order_only),
    "index_newly_blocked_keys": Mutation("build_delta_write", lambda build, sequence_ids: build([])),
    "index_merge_includes_deltas": Mutation("_unpack_fingerprints", ignore_delta_rows_in_merge),
    "index_is_valid_for_one_relay": Mutation(
        "BlockedKeyIndex.read_fingerprints", lambda read, index, relay_name: read(index, "Relay")
    ),
}

# The rules of the operator's commands, and of the limits on invocations.
OPERATOR_MUTATIONS = {
    "redelivery_closes_gate": Mutation("build_redelivery_write", lambda build, job_id, since: build(job_id, 0)),
    "schedule_continues_redelivery": Mutation("ScheduledRun._continue_redelivery", lambda *_: None),
    "redelivery_waits_for_relays": Mutation("RedeliveryRunner._compute_wait_seconds", lambda *_: 0),
    "no_parking_during_redelivery": Mutation("BatchGate.may_park", lambda *_: True),
    "gate_keeps_redelivery_id": Mutation("build_redelivery_write", lambda build, job_id, since: build("", since)),
    "start_at_live_position": Mutation("RedeliveryRunner._include_waiting_records", lambda _, runner, job: job),
    "save_cursor_after_entries": Mutation("RedeliveryRunner._enqueue_records", enqueue_previous_round),
    "read_parent_shard_first": Mutation(
        "_list_ready_shards", lambda list_ready, scan, parents: list_ready(scan, dict.fromkeys(parents, ""))
    ),
    "edit_replaces_every_copy": Mutation("RecordReplacer._replace_copies", replace_failing_copy_only),
    "edit_failing_copy_last": Mutation("RecordReplacer._replace_copies", replace_copies_in_order),
    "pause_closes_gate": Mutation("GateRepository.pause", lambda *_: None),
    "pause_stops_replay_batch": Mutation("ReplayInvoker._is_gate_open", lambda *_: True),
    "pause_stops_inline_drain": Mutation("RelayProcessor._drain_sequences", drain_without_gate),
    "check_gate_after_reservation": Mutation(
        "RateLimiter.acquire", lambda acquire, limiter, count: acquire(limiter, count) or acquire(limiter, count)
    ),
    "read_gate_per_batch": Mutation("GateRepository.expire_last_read", lambda *_: None),
    "reservation_expires": Mutation("RateLimiter._has_reservation", lambda _, limiter: limiter._reserved_count > 0),
    "resync_page_waits_for_retry_after": Mutation("_get_longest_retry_after", lambda *_: 0),
    "dirty_item_keeps_retry_after": Mutation("_requests_wait", lambda *_: False),
}

# The rules that bound delay and duplicates. Timed runs detect their removal, and races do not.
TIME_MUTATIONS = {
    "stop_waiting_for_outage": Mutation("Prober.get_blocking_deadline", lambda *_: math.inf),
    "detach_hangs": Mutation("HangDetector.compute_threshold", lambda *_: math.inf),
    "running_lease_ends_after_timeout": Mutation("FunctionTimeout.read_upper_bound", lambda *_: 900),
    "trigger_replay": Mutation("OutageReporter._start_replay", lambda *_: True),
    "retry_by_age": Mutation("release_lease", release_with_fixed_delay),
    "control_congestion": Mutation("CongestionControl.is_congested", lambda *_: False),
    "use_record_results": Mutation("parse_response", parse_partial_failure_as_error),
    "wait_for_slot": Mutation("CoordinationRepository.reserve_time_slot", lambda _, repository, now, seconds: now),
    "use_most_of_limit": Mutation(
        "CoordinationRepository.reserve_time_slot",
        lambda reserve, repository, now, seconds: reserve(repository, now, 1.1 * seconds),
    ),
    "hold_probes": Mutation("CircuitBreaker.record_failure", ignore_shared_retry_after),
}


@cache
def _import_runtime_modules():
    package = resilient_stream_runtime
    modules = pkgutil.walk_packages(package.__path__, f"{package.__name__}.")
    return [importlib.import_module(module.name) for module in modules]


def _find_owners(target):
    """Return the class of the method `target`, or the modules that define or import the function `target`."""
    name, _, method = target.partition(".")
    modules = [module for module in _import_runtime_modules() if name in vars(module)]
    definitions = {vars(module)[name] for module in modules}
    if len(definitions) != 1:
        raise LookupError(f"The runtime has {len(definitions)} definitions of {name}, not 1. Update MUTATIONS.")
    return list(definitions) if method else modules


@contextmanager
def remove_rule(rule):
    """Apply the mutation for `rule` in the block. Raise RuntimeError afterwards if its replacement is out of date."""
    target, replacement = (MUTATIONS | OPERATOR_MUTATIONS | TIME_MUTATIONS)[rule]
    attribute = target.rpartition(".")[2]
    owners = _find_owners(target)
    definition = getattr(owners[0], attribute)
    is_property = isinstance(definition, property)
    original = definition.fget if is_property else definition
    errors = []

    def call_replacement(*arguments, **options):
        try:
            return replacement(original, *arguments, **options)
        except (AttributeError, LookupError, NameError, TypeError):
            # The runtime would handle this as a fault, and a test could then fail for the wrong reason.
            errors.append(traceback.format_exc())
            raise

    with ExitStack() as patches:
        for owner in owners:
            patches.enter_context(
                patch.object(owner, attribute, property(call_replacement) if is_property else call_replacement)
            )
        yield
    if errors:
        raise RuntimeError(f"The replacement for {rule!r} does not match {target}. Update MUTATIONS.\n{errors[0]}")
