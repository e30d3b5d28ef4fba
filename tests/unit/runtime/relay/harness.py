"""Runs one `RelayProcessor` on a `FakeFunction` and an in-memory store, with no replay beside it."""

import itertools

from resilient_stream_runtime.model.errors import BLOCKED_CAUSE
from resilient_stream_runtime.model.record import StreamRecord
from resilient_stream_runtime.relay.processor import RelayProcessor
from resilient_stream_runtime.settings import RelaySettings
from resilient_stream_runtime.store import DeadLetter, DeadLetterStore, Outage
from resilient_stream_runtime.wiring import build_dependencies
from resilient_stream_tools.testing.memory_adapters import MemoryBackend
from tests.support.scenarios import ERROR_CAUSE

from ..captured_log import CapturedLog
from ..events import build_insert
from ..fake_function import FUNCTION_TIMEOUT, START_TIME, FakeFunction, FixedJitterClock

RELAY_TIMEOUT = 360


class RelayHarness:
    def __init__(self, style="record", *, delivery="EVERY_CHANGE", **settings):
        self.clock = FixedJitterClock()
        self.function = FakeFunction(self.clock, style)
        self.log = CapturedLog()
        self.backend = MemoryBackend()
        self.store = DeadLetterStore(self.backend, self.clock)
        self.store.blocked_keys.refresh("Relay", self.clock.now())
        self.trigger_times = []
        self.trigger_error = None
        self._settings = RelaySettings("Test", delivery, "Store", "", FUNCTION_TIMEOUT, 100, 72_000)._replace(
            **settings
        )
        self._versions = itertools.count()
        self.replace_process()

    def replace_process(self):
        dependencies = build_dependencies(
            "Test",
            clock=self.clock,
            backend=self.backend,
            table=None,
            function=self.function,
            write_line=self.log.write_line,
        )
        self._processor = RelayProcessor(self._settings, dependencies, self._trigger_replay, "Relay")

    def build_records(self, item_ids, age_seconds=0):
        records = [build_insert(item_id, n=next(self._versions)) for item_id in item_ids]
        for record in records:
            record["dynamodb"]["ApproximateCreationDateTime"] = int(self.clock.now() - age_seconds)
        return records

    def deliver(self, item_ids, *, age_seconds=0):
        return self.process(self.build_records(item_ids, age_seconds))

    def process(self, records):
        """Run a batch, and return the index of its checkpoint, or None if all of it is acknowledged."""
        failures = self._processor.process_batch({"Records": records}, RELAY_TIMEOUT)["batchItemFailures"]
        numbers = [record["dynamodb"]["SequenceNumber"] for record in records]
        return next((numbers.index(failure["itemIdentifier"]) for failure in failures), None)

    def advance_to(self, elapsed_seconds):
        self.clock.advance(START_TIME + elapsed_seconds - self.clock.now())

    def learn_usual_duration(self):
        """Run a healthy batch. Afterwards the clock is at 100 seconds, and no call is recorded."""
        self.deliver(["warm-up"])
        self._finish_setup()

    def start_outage(self):
        """Fail every write, and park "x", "y" and "z". Afterwards the clock is at 100 seconds."""
        self.advance_to(1)
        self.function.inject_fault(error=KeyError)
        self.deliver("xyz")
        self._finish_setup()

    def record_outage(self, started_at):
        """Store an outage as another relay would."""
        self.store.coordination.extend_outage(Outage(START_TIME + started_at), ERROR_CAUSE, 50, START_TIME + 3600)

    def park_blocked(self, item_ids):
        """Store changes that have not failed, as they remain after their key's failing change is discarded."""
        records = map(StreamRecord, self.build_records(item_ids))
        self.store.park([DeadLetter.create_ordered(record, BLOCKED_CAUSE) for record in records])

    def read_states(self):
        return {state.item_id: state for state in self.store.backlog.scan_states()}

    def read_causes(self):
        """Return the kind and type of the cause of each parked item."""
        return {item_id: state.cause[:2] for item_id, state in self.read_states().items()}

    def read_outage(self):
        """Its times are in seconds since `START_TIME`, or 0 if they are unset."""
        outage = self.store.coordination.read_outage()
        names = ("started_at", "probed_until", "recovered_at")
        return outage._replace(**{name: round(max(0, getattr(outage, name) - START_TIME), 3) for name in names})

    def _finish_setup(self):
        self.advance_to(100)
        for recorded in (self.function.calls, self.function.applied_ids, self.trigger_times):
            recorded.clear()

    def _trigger_replay(self):
        self.trigger_times.append(self.clock.elapsed_seconds)
        if self.trigger_error:
            raise self.trigger_error
