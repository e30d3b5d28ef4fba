"""Checks the delivery guarantees against what the table wrote, the sink received and the store committed.

The guarantees are the same for every handler, and no behavior of a handler exempts a run from them. Only the documented
limits do, and each occurrence of one is counted.
"""

import json
import math
import zlib
from collections import Counter, defaultdict

from resilient_stream_runtime import Change, Delivery, OrderBy
from resilient_stream_runtime.store import EntryType
from tests.support.process import assert_in_scheduler
from tests.support.simulator import RELAY_TIMEOUT

from .operator_invariants import (
    EDITED_ATTRIBUTE,
    EditChecker,
    RedeliveryChecker,
    build_edited_record,
    get_partition_key,
)

LATE_WRITE = "allowed: the relay crashed, and a write of the function that it had invoked followed newer ones"
LONG_OUTAGE = "allowed: a record was abandoned, because the relay could not run or reach the store for hours"
CHANGED_DELIVERY = "allowed: delivery changed while Lambda split a failed batch, and the handler skipped a repair"
DISCARD = "allowed: an operator discarded the change"

_EDITED_ITEM = {EDITED_ATTRIBUTE: True}


def get_sequence_number(record):
    return record["dynamodb"]["SequenceNumber"]


def check_order(item_id, written, received, exempt=()):
    """Assert that `received` may rewind, but never skips a member of `written`, and ends on the newest.

    All three collections contain sequence numbers. Those in `exempt` need not be received.
    """
    indexes = {number: index for index, number in enumerate(written)}
    previous = -1
    for number in received:
        skipped = [indexes[write] for write in written[previous + 1 : indexes[number]] if write not in exempt]
        assert not skipped, f"{item_id}: change {indexes[number]} came after {previous}, skipping {skipped}"
        previous = indexes[number]
    missing = [indexes[write] for write in written if write not in exempt and write not in received]
    assert not missing, f"{item_id}: changes {missing} were never delivered"
    assert all(write in exempt for write in written[previous + 1 :]), f"{item_id}: ends on the older change {previous}"


class InvariantChecker:
    def __init__(self, simulator):
        self._simulator = simulator
        self.exemption_counts = Counter()
        self.redeliveries = RedeliveryChecker(simulator)
        self.edits = EditChecker(simulator)

        # The table and the deployment.
        self._changes_by_item = defaultdict(list)
        self._changes_by_collection = defaultdict(list)
        self._changes_by_number = {}
        self._deliveries = {simulator.delivery}
        self._order_by_values = {simulator.settings.order_by}
        self._latest_state_until = -1
        self._relay_outages = []

        # The store. A "number" is a sequence number, and a "discard target" is an item id or a partition key.
        self._stored_numbers = set()
        self._numbers_by_row_key = {}
        self._stored_at_by_row_key = {}
        self._park_tokens = {}
        self._last_park_ticks = {}
        self._running_sequence_ids = set()
        self._discard_targets_by_process = {}
        self._discarded_targets = set()
        self._discarded_numbers = set()
        self._detached_keys = set()  # (process, item id or partition key), for each lease to a running invocation.

        # The sink.
        self._last_writer_ticks = {}
        self._suppressed_writes = set()
        self._every_change_event_ids = set()
        self._compacted_indexes = {}

    def on_table_write(self, record):
        change = Change(record)
        self._changes_by_number[change.sequence_number] = change
        self._changes_by_item[change.id].append(change)
        self._changes_by_collection[get_partition_key(change.id)].append(change)

    def list_changes(self):
        return list(self._changes_by_number.values())

    def on_deploy(self, delivery, order_by):
        """Must be called before the relay receives `delivery` and `order_by`."""
        if self._simulator.delivery is Delivery.LATEST_STATE:
            self._latest_state_until = self._simulator.time + RELAY_TIMEOUT
        self._deliveries.add(delivery)
        self._order_by_values.add(order_by)

    def on_discard(self, process, target):
        self._discard_targets_by_process[process] = target

    def on_relay_outage(self, start, end):
        self._relay_outages.append((start, end))

    def is_allowed_late_write(self, function, change):
        """If this returns True, the sink drops `change`, so that every later write is still checked in full."""
        caller = None if function.caller is None else function.caller.sandbox
        is_orphan = caller is not None and caller.name == "relay" and caller.crash_tick is not None
        # A relay that has leased the key to the invocation has protected it, whether or not it crashes afterwards.
        is_orphan = is_orphan and all(
            (caller, key) not in self._detached_keys for key in _get_item_and_collection(change.id)
        )
        key = get_partition_key(change.id) if self.is_ordered_by_collection() else change.id
        is_late = is_orphan and not change.is_replay and self._last_writer_ticks.get(key, -1) > caller.crash_tick
        # A deploy can change `key` between two writes. Applying only the second would create a false skip.
        if is_late or (function, change.id) in self._suppressed_writes:
            self._suppressed_writes.add((function, change.id))
            self.exemption_counts[LATE_WRITE] += 1
            return True
        for name in _get_item_and_collection(change.id):
            self._last_writer_ticks[name] = max(function.start_tick, self._last_writer_ticks.get(name, -1))
        return False

    def is_allowed_skip(self, function, change, *, is_duplicate):
        """Return True if `change` first came under EVERY_CHANGE, and a compacted record has since rewound its item.

        The sink then applies `change` although it is a duplicate, so that every later write is still checked in full.
        """
        if not self._simulator.sink.deduplicates:
            return False
        written = self._changes_by_item[change.id]
        index = math.inf if change.is_replay else _find_source_index(written, change)
        if is_duplicate:
            is_newer_than_compacted = self._compacted_indexes.get(change.id, math.inf) < index < math.inf
            is_allowed = is_newer_than_compacted and change.event_id in self._every_change_event_ids
            if is_allowed:
                self.exemption_counts[CHANGED_DELIVERY] += 1
                self._compacted_indexes[change.id] = index
            return is_allowed
        is_compacted = not change.is_replay and change.event_id != written[index].event_id
        self._compacted_indexes[change.id] = index if is_compacted else math.inf
        if not function.is_latest_state:
            self._every_change_event_ids.add(change.event_id)
        return False

    def is_ordered_by_collection(self):
        return self._order_by_values == {OrderBy.PARTITION_KEY} and self._simulator.keeps_collections_together

    def on_commit(self, process, writes):
        """Parses the stored format itself, so that it does not depend on the code under test."""
        discard_target = self._discard_targets_by_process.get(process)
        for write in writes:
            data = json.loads(write.row.data) if write.row else {}
            if write.key == ("redelivery", "job"):
                self.redeliveries.on_accepted(process)
            if write.key[1] == "head":
                self._on_state_written(process, write.key[0], data)
            if write.key[1].startswith(("held#", "kept#")):
                self._on_page_written(write, writes, is_discard=bool(discard_target))
            elif data.get("stale") and data["token"] != self._park_tokens.get(write.key[0]):
                self._park_tokens[write.key[0]] = data["token"]
                self._last_park_ticks[data["item_id"]] = self._simulator.tick()
        if discard_target:
            self._discarded_targets.add(discard_target)

    def _on_state_written(self, process, sequence_id, data):
        """Other processes rewrite the lease for a detached invocation, so only the write that adds it counts."""
        if not data.get("running_until") and data.get("lease_holder") != "running":
            self._running_sequence_ids.discard(sequence_id)
        elif sequence_id not in self._running_sequence_ids:
            self._running_sequence_ids.add(sequence_id)
            self._detached_keys.add((process, data["item_id"]))
            self._simulator.event_counts[f"key leased to an invocation that the {process.name} function detached"] += 1

    def _on_page_written(self, write, writes, *, is_discard):
        entries = _parse_entries(write.row, writes) if write.row else []
        numbers = Counter(get_sequence_number(entry["payload"]) for entry in entries)
        removed_numbers = self._numbers_by_row_key.get(write.key, Counter()) - numbers
        if is_discard:
            self._discarded_numbers.update(removed_numbers)
        else:
            for number in removed_numbers:
                self._check_removal(write.key, number)
        if numbers and not self._numbers_by_row_key.get(write.key):
            self._stored_at_by_row_key[write.key] = self._simulator.time
            for entry in entries:
                self._on_entry_appended(entry)
        self._stored_numbers.update(numbers)
        self._numbers_by_row_key[write.key] = numbers

    def _on_entry_appended(self, entry):
        number = get_sequence_number(entry["payload"])
        self.edits.on_appended(number)
        if entry.get("cause", {}).get("type") == "Redelivered":
            self.redeliveries.on_enqueued(self._changes_by_number[number])

    def _check_removal(self, row_key, number):
        """Only LATEST_STATE may delete a stored change without delivering it."""
        simulator = self._simulator
        is_latest_state = (
            simulator.delivery is Delivery.LATEST_STATE
            or self._stored_at_by_row_key[row_key] <= self._latest_state_until
        )
        received = simulator.sink.received[self._changes_by_number[number].id]
        was_delivered = any(change.sequence_number == number for change, _ in reversed(received))
        assert_in_scheduler(was_delivered or is_latest_state, f"stored change {number} was deleted, but not delivered")

    def check_acknowledged(self, records, poll_tick):
        """Assert that each acknowledged member of `records` is stored, or was applied after `poll_tick`."""
        pending = {record.entry.sequence_number for record in records if record.fate == "pending"}
        for change in (Change(record.entry.record) for record in records if record.fate == "acknowledged"):
            if not any(map(_is_mirrored, (change.old, change.new))):
                continue
            received = self._simulator.sink.received[change.id]
            applied = {other.sequence_number for other, tick in received if tick > poll_tick and not other.is_replay}
            is_durable = change.sequence_number in applied or change.sequence_number in self._stored_numbers
            if not is_durable and Delivery.LATEST_STATE in self._deliveries:
                numbers = _list_sequence_numbers(self._changes_by_item[change.id])
                later_numbers = numbers[numbers.index(change.sequence_number) :]
                is_parked = self._last_park_ticks.get(change.id, -1) > poll_tick
                is_durable = is_parked or (applied | pending | self._stored_numbers).intersection(later_numbers)
            assert is_durable, f"{change} was acknowledged, but neither applied nor stored"

    def check_idle_state(self):
        simulator = self._simulator
        fates = {record.fate for record in simulator.poller.history}
        assert fates <= {"acknowledged", "abandoned"}, f"the stream is not drained: its records are {sorted(fates)}"
        abandoned_numbers = self._check_abandoned_records()
        has_used_latest_state = Delivery.LATEST_STATE in self._deliveries
        self.exemption_counts[DISCARD] = len(
            self._discarded_targets if has_used_latest_state else self._discarded_numbers
        )
        assert not simulator.failures.objects, f"failure objects were not ingested: {list(simulator.failures.objects)}"
        states = simulator.read_states()
        active_ids = [item_id for item_id, state in states.items() if state.is_active]
        assert not active_ids, f"replay did not finish for {active_ids}"
        parked_changes = self._load_abandoned_changes()
        if self._deliveries == {Delivery.EVERY_CHANGE}:
            self._check_every_change(abandoned_numbers, parked_changes)
            self.redeliveries.check_changes_delivered_again(self._discarded_numbers)
            return
        self.redeliveries.check_items_sent_again(
            lambda change: any(map(_is_mirrored, (change.old, change.new))) and not self._is_discarded(change.id)
        )
        if self._deliveries == {Delivery.LATEST_STATE}:
            assert not states, f"dead letters remain for {list(states)}"
            self.check_sink_equals_table(self._changes_by_item)
        else:
            # A change that Lambda abandoned under EVERY_CHANGE is replayed only on request.
            self.check_sink_equals_table(self._changes_by_item.keys() - {change.id for change in parked_changes})

    def check_sink_equals_table(self, item_ids):
        table = {item_id: item for item_id, item in self._simulator.table.items().items() if _is_mirrored(item)}
        for item_id in item_ids:
            if not self._is_discarded(item_id):
                actual, expected = self._simulator.sink.items.get(item_id), table.get(item_id)
                is_edited = expected and self._changes_by_item[item_id][-1].sequence_number in self.edits.edited_numbers
                is_equal = actual == expected or (is_edited and actual == expected | _EDITED_ITEM)
                assert is_equal, f"{item_id}: the sink has {actual} and the table {expected}"

    def _is_discarded(self, item_id):
        return not self._discarded_targets.isdisjoint(_get_item_and_collection(item_id))

    def _check_abandoned_records(self):
        """Return their sequence numbers.

        Without a relay, a failed record reaches the store by being abandoned. With one, that requires a long outage of
        the relay or the store.
        """
        records = [record for record in self._simulator.poller.history if record.fate == "abandoned"]
        if self._simulator.has_relay:
            for record in records:
                overlaps_outage = any(
                    start < record.settled_at and record.entry.arrived_at < end for start, end in self._relay_outages
                )
                assert overlaps_outage, f"Lambda abandoned {Change(record.entry.record)} without an outage"
            self.exemption_counts[LONG_OUTAGE] = len(records)
        return {record.entry.sequence_number for record in records}

    def _load_abandoned_changes(self):
        store, changes = self._simulator.store, []
        for state in store.backlog.scan_states():
            records = self._simulator.load_records(state.sequence_id, EntryType.ABANDONED)
            entry_count = state.abandoned.entry_count
            assert len(records) == entry_count, f"{state.item_id}: {len(records)} abandoned entries, but {entry_count=}"
            changes += map(Change, records)
        return changes

    def _check_every_change(self, abandoned_numbers, parked_changes):
        sink = self._simulator.sink
        delivered = [change for change, _ in sink.log]
        exempt = abandoned_numbers | self._discarded_numbers
        for item_id, changes in self._changes_by_item.items():
            received = _list_sequence_numbers(change for change, _ in sink.received[item_id])
            check_order(item_id, _list_sequence_numbers(changes), received, exempt)
        if self.is_ordered_by_collection():
            guaranteed = defaultdict(list)
            for change in delivered:
                if change.sequence_number not in abandoned_numbers:
                    guaranteed[get_partition_key(change.id)].append(change.sequence_number)
            for key, changes in self._changes_by_collection.items():
                check_order(key, _list_sequence_numbers(changes), guaranteed[key], exempt)

        for change in delivered:
            assert change.raw in self._iter_expected_records(change), f"{change} was altered"
        retained_numbers = _list_sequence_numbers(parked_changes + delivered)
        lost = self._changes_by_number.keys() - retained_numbers - self._discarded_numbers
        assert not lost, f"changes that Lambda abandoned are lost: {sorted(lost)}"

    def _iter_expected_records(self, change):
        """Yield the record that the table wrote for `change`, and the variants that an operator has asked for."""
        original = self._changes_by_number[change.sequence_number].raw
        if change.is_replay and self.redeliveries.may_have_new_event_id(change):
            original = original | {"eventID": change.event_id}
        variants = [original]
        if self._is_discarded(change.id) and original["eventName"] == "REMOVE":
            variants.append(original | {"dynamodb": original["dynamodb"] | {"OldImage": original["dynamodb"]["Keys"]}})
        yield from variants
        if change.sequence_number in self.edits.edited_numbers:
            yield from map(build_edited_record, variants)


def _parse_entries(page, writes):
    part_prefix = f"part#{json.loads(page.data)['name']}#"
    content = page.body + b"".join(write.row.body for write in writes if write.key[0].startswith(part_prefix))
    return json.loads(zlib.decompress(content))


def _get_item_and_collection(item_id):
    return {item_id, get_partition_key(item_id)}


def _is_mirrored(item):
    """Only a run with an item filter has hidden items."""
    return item is not None and not item.get("hidden")


def _find_source_index(written, change):
    """The follow-up of a compacted INSERT has the next sequence number after the write that it repeats."""
    numbers, number = [int(number) for number in _list_sequence_numbers(written)], int(change.sequence_number)
    return numbers.index(number if number in numbers else number - 1)


def _list_sequence_numbers(changes):
    return [change.sequence_number for change in changes]
