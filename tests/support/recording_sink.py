"""A sink that records every change that it receives, and a handler of each style that writes to it."""

import asyncio
import copy
from collections import defaultdict

from greenlet import getcurrent

from resilient_stream_runtime import Change, PoisonRecord, batch_handler, record_handler
from tests.support.process import assert_in_scheduler

STYLES = ("record", "batch", "plain", "plain partial", "threads", "coroutines")


class RecordingSink:
    def __init__(self, simulator, *, is_versioned=False, deduplicates=False):
        self.simulator = simulator
        self.is_versioned = is_versioned
        self.deduplicates = deduplicates
        self.tombstone_seconds = 60
        self.mutates_records = False
        # If True, it ignores an INSERT of an item that it has, and a MODIFY of one that it lacks.
        self.distinguishes_kinds = False
        self.fault_hook = lambda change: None
        self.items = {}
        self.log = []  # (change, tick) pairs
        self.received = defaultdict(list)  # The entries of `log`, by item id.
        self._seen_event_ids = set()
        self._versions = {}
        self._deleted_at = {}

    def write(self, change):
        simulator = self.simulator
        if self.mutates_records:
            change = _copy_and_clear(change)
        simulator.step("before sink write")
        self.fault_hook(change)
        if not simulator.is_allowed_late_write(getcurrent().sandbox, change):
            self._apply(change)
        simulator.step("after sink write")

    def _apply(self, change):
        simulator = self.simulator
        self.log.append((change, simulator.tick()))
        self.received[change.id].append(self.log[-1])
        is_duplicate = self.deduplicates and change.event_id in self._seen_event_ids
        if not simulator.is_allowed_skip(getcurrent().sandbox, change, is_duplicate=is_duplicate) and is_duplicate:
            simulator.event_counts["duplicate skipped"] += 1
            return
        self._seen_event_ids.add(change.event_id)
        if simulator.time - self._deleted_at.get(change.id, simulator.time) > self.tombstone_seconds:
            del self._deleted_at[change.id], self._versions[change.id]
            simulator.event_counts["expired tombstone"] += self.is_versioned
        if self.distinguishes_kinds and change.kind == ("INSERT" if change.id in self.items else "MODIFY"):
            simulator.event_counts["change ignored for its kind"] += 1
        elif not self.is_versioned or change.version >= self._versions.get(change.id, 0):
            self._versions[change.id] = change.version
            if change.new is None:
                self.items.pop(change.id, None)
                self._deleted_at[change.id] = simulator.time
            else:
                self.items[change.id] = change.new
                self._deleted_at.pop(change.id, None)

    def create_handler(self, style):
        def write_batch(changes):
            item_ids = [change.id for change in changes]
            assert_in_scheduler(len(set(item_ids)) == len(item_ids), f"a batch repeats an item id: {item_ids}")
            failures = {}
            for change in reversed(changes):
                try:
                    self.write(change)
                except PoisonRecord as error:
                    failures[change] = error
            return failures

        def handle_plain_event(event, context):
            for record in event["Records"]:
                try:
                    self.write(Change(record, is_replay="resilientStreamReplay" in event))
                except Exception as error:
                    if style == "plain partial":
                        return {"batchItemFailures": [{"itemIdentifier": record["dynamodb"]["SequenceNumber"]}]}
                    # A plain handler does not use the library's exception types.
                    raise ValueError(str(error)) if isinstance(error, PoisonRecord) else error from None
            return None

        async def write_after_delay(change):
            await asyncio.sleep(self.simulator.random.expovariate(50))
            self.write(change)

        decorated_handlers = {
            "record": record_handler(self.write),
            "batch": batch_handler(write_batch),
            "threads": record_handler(concurrency=3)(self.write),
            "coroutines": record_handler(concurrency=3)(write_after_delay),
        }
        return decorated_handlers.get(style, handle_plain_event)


def _copy_and_clear(change):
    """Return a copy of `change`, and clear the original's dictionaries, as a handler may before it fails."""
    original = Change(copy.deepcopy(change.raw), is_replay=change.is_replay)
    for dictionary in (change.raw["dynamodb"].get("NewImage"), change.raw["dynamodb"], change.raw, change.new):
        if dictionary:
            dictionary.clear()
    return original
