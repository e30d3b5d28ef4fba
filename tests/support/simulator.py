"""The real relay, store and replay code, wired to in-memory services that can pause and fail at every call."""

import itertools
import json
import random
from collections import Counter
from functools import partial

from greenlet import getcurrent

from resilient_stream_runtime import Delivery
from resilient_stream_runtime.clock import Clock
from resilient_stream_runtime.handler.scheduler import scheduler
from resilient_stream_runtime.model.protocol import DELIVERY_KEY
from resilient_stream_runtime.relay.processor import RelayProcessor
from resilient_stream_runtime.replay.router import RequestRouter
from resilient_stream_runtime.settings import RelaySettings, ReplaySettings
from resilient_stream_runtime.store import DeadLetterStore, build_collection_sequence_id, build_item_sequence_id
from resilient_stream_runtime.store.backend import WriteThrottledError
from resilient_stream_runtime.wiring import build_dependencies
from resilient_stream_tools.testing import ModelStream, ModelTable, Outcome
from resilient_stream_tools.testing.invoke_api import to_invoke_response
from resilient_stream_tools.testing.memory_adapters import (
    MemoryBackend,
    MemoryDeployment,
    MemoryFailureSource,
    MemoryTable,
)
from resilient_stream_tools.testing.scheduler import VirtualScheduler
from tests.support.process import Process, ProcessClock, assert_in_scheduler
from tests.support.recording_sink import RecordingSink

FUNCTION_TIMEOUT, RELAY_TIMEOUT, REPLAY_TIMEOUT = 10, 310, 300
# With this many seconds remaining, replay can no longer invoke the function.
TOO_SHORT_TO_INVOKE_SECONDS = FUNCTION_TIMEOUT + 30
MAX_DELAY_SECONDS = 110_000  # Longer than every lease and retry delay.
COMPOSITE_KEY_NAMES = ("pk", "sk")

_CLOCK = ProcessClock()
_MAX_EVENT_BYTES = 6 * 1024 * 1024


class InjectedFault(ConnectionError):
    pass


class Simulator(Clock):
    """Injects no faults, and the test runs each process. `RandomizedSimulator` adds a scheduler and random faults."""

    def __init__(
        self,
        delivery,
        *,
        order_by="PARTITION_KEY",
        keys=("id",),
        style="record",
        is_versioned=False,
        deduplicates=False,
        seed=0,
        shard_count=1,
        falling_sequence_numbers=False,
        split_collections=False,
        filters=(),
    ):
        self.time = 1_800_000_000.0
        self.random = random.Random(seed)
        self.event_counts = Counter()  # Of faults and other rare events, by name.
        self.tick = itertools.count().__next__  # A logical clock, which orders events that have the same `time`.
        self.stream = ModelStream(
            self,
            shards=shard_count,
            falling_sequence_numbers=falling_sequence_numbers,
            split_collections=split_collections,
        )
        self.table = ModelTable(self.stream, keys=keys)
        self.backend = MemoryBackend()
        self.store = DeadLetterStore(self.backend, self)
        self.failures = MemoryFailureSource(self.stream)
        self.source_table = MemoryTable(self.table)
        self.sink = RecordingSink(self, is_versioned=is_versioned, deduplicates=deduplicates)
        self.handler = self.sink.create_handler(style)
        self.max_record_age = 72_000
        self.function_timeout = FUNCTION_TIMEOUT  # The real one. The settings have that of the template.
        self.item_filter = None
        self._scheduler = VirtualScheduler(_CLOCK)
        self.log_lines = []
        self.event_record_counts = []  # The record count of each event that the function was invoked with.
        self.settings = ReplaySettings(
            name="Test",
            delivery=Delivery(delivery),
            order_by=order_by,
            table="Table",
            store="Store",
            stream_arn=self.stream.arn,
            bucket="bucket",
            queue_url="",
            mapping_id="",
            function_arn="",
            function_timeout=FUNCTION_TIMEOUT,
            replay_timeout=REPLAY_TIMEOUT,
            concurrency=1,
            relay="Relay",
        )
        self.deployment = MemoryDeployment(self.time, filters, self.stream)
        self.deploy_relay(delivery=Delivery(delivery), order_by=order_by)
        self.store.blocked_keys.refresh("Relay", self.time)

    def now(self):
        return self.time

    @property
    def delivery(self):
        """The delivery mode of live records."""
        return Delivery((self.deployment.relay or self.settings).delivery)

    def deploy_relay(self, **changes):
        settings = self.deployment.relay or RelaySettings("Test", "", "Store", "", FUNCTION_TIMEOUT, 0, 0, "Table")
        self.deployment.relay = settings._replace(**changes)

    def deploy_replay(self, **changes):
        self.settings = self.settings._replace(**changes)

    def deploy(self, **changes):
        self.deploy_relay(**changes)
        self.deploy_replay(**changes)

    def remove_relay(self):
        self.deployment.relay = None
        self.deploy_replay(delivery=Delivery.LATEST_STATE, relay="")

    # Hooks, which `RandomizedSimulator` and individual tests override.

    def step(self, label):
        getcurrent().pause(label, 0.001)

    def should_inject_fault(self, fault):
        return False

    def register_process(self, process):
        return process

    def on_items_read(self, images):
        pass

    def on_commit(self, process, writes):
        pass

    def should_delay_commit(self, commit):
        """Return True if the request fails for its sender. The override calls `commit` when the request arrives."""
        return False

    def is_allowed_late_write(self, process, change):
        return False

    def is_allowed_skip(self, process, change, *, is_duplicate):
        return False

    def on_replay_triggered(self):
        pass

    def on_invocation_started(self, caller):
        pass

    def get_rejection(self):
        """Return the `Outcome` of an invocation of the function that ends before the handler runs, or None."""
        return

    def get_replay_timeout(self):
        return REPLAY_TIMEOUT

    def read_index(self, index_partition, rows):
        return rows

    # Invocations.

    def create_relay(self):
        settings = self.deployment.relay._replace(
            batch_size=self.settings.batch_size, fan_out=self.settings.fan_out, max_record_age=self.max_record_age
        )
        return RelayProcessor(settings, self._build_dependencies(), self.on_replay_triggered, self.settings.relay)

    def _build_dependencies(self):
        return build_dependencies(
            "Test",
            clock=_CLOCK,
            backend=_InstrumentedBackend(self),
            table=_InstrumentedService(self, self.source_table, "table"),
            function=self,
            item_filter=self.item_filter,
            write_line=self.log_lines.append,
        )

    def start_relay(self, event, skew=0.0, instance=None):
        instance = instance or self.create_relay()
        return self.register_process(
            Process(self, "relay", lambda: instance.process_batch(event, RELAY_TIMEOUT), RELAY_TIMEOUT, skew)
        )

    def start_function(self, event):
        """Return a process for the handler function. A later change of `self.handler` does not affect it."""
        handler = self.handler

        def call_handler():
            scheduler.set(self._scheduler)
            return json.loads(json.dumps(handler(event, getcurrent())))

        process = Process(self, "function", call_handler, self.function_timeout)
        process.is_latest_state = DELIVERY_KEY in event
        return self.register_process(process)

    def start_replay_function(self, event, skew=0.0, timeout=None, **options):
        failures = _InstrumentedService(self, self.failures, "failures")
        deployment = _InstrumentedService(self, self.deployment, "deployment")
        router = RequestRouter(self.settings, self._build_dependencies(), failures, deployment)
        timeout = timeout or self.get_replay_timeout()
        handle = partial(router.handle, event, timeout, **options)
        return self.register_process(Process(self, "replay", handle, timeout, skew))

    # The runtime's `Function` port.

    def read_timeout_seconds(self):
        return self.function_timeout

    def invoke(self, event, wait_seconds):
        caller = getcurrent()
        self.step("before invoke")
        if rejection := self.get_rejection():
            return to_invoke_response(rejection)
        assert_in_scheduler(len(event) <= _MAX_EVENT_BYTES, f"an event of {len(event)} bytes exceeds Lambda's limit")
        record_count, batch_size = event.count(b'"SequenceNumber"'), self.settings.batch_size
        self.event_record_counts.append(record_count)
        assert_in_scheduler(record_count <= batch_size, f"an event has {record_count} records, but {batch_size=}")
        child = caller.sandbox.last_child = self.start_function(json.loads(event))
        self.on_invocation_started(caller)
        if self.should_inject_fault("lost invoke response"):
            child.caller = caller
            raise InjectedFault
        caller.wait_for([child])
        self.step("after invoke")
        return to_invoke_response(Outcome(child.outcome, child.result))

    # Helpers for scripted tests. A returned process has not started to run.

    def put_item(self, item_id, n, **attributes):
        return self.table.put({**self.parse_keys(item_id), "n": n, **attributes}).record

    def delete_item(self, item_id):
        return self.table.delete(self.parse_keys(item_id)).record

    def parse_keys(self, item_id):
        """The names of a composite key must be in alphabetical order, as the parts of `item_id` are."""
        return dict(zip(self.table.keys, item_id.split("|") if len(self.table.keys) > 1 else [item_id], strict=True))

    def build_sequence_ids(self, *item_ids):
        """In a table with a sort key, a member of `item_ids` that is only a partition key identifies a collection."""
        return [
            build_collection_sequence_id(item_id)
            if len(self.table.keys) > 1 and "|" not in item_id
            else build_item_sequence_id(item_id)
            for item_id in item_ids
        ]

    def start_batch(self, *records, skew=0.0):
        return self.start_relay({"Records": list(records)}, skew)

    def start_scheduled_run(self, skew=0.0):
        return self.start_replay_function({"action": "scheduled"}, skew)

    def start_replay(self, *item_ids, skew=0.0, **options):
        return self.start_replay_function(
            {"action": "replay", "refs": self.build_sequence_ids(*item_ids), **options}, skew
        )

    def start_discard(self, *item_ids, **options):
        states = self.store.read_states(self.build_sequence_ids(*item_ids))
        etags = {sequence_id: state.etag for sequence_id, state in states.items()}
        return self.start_replay_function({"action": "discard", "marks": etags, **options})

    def start_discard_while_failing(self, *item_ids, **options):
        states = self.store.read_states(self.build_sequence_ids(*item_ids))
        causes = {sequence_id: state.cause.label for sequence_id, state in states.items()}
        return self.start_replay_function({"action": "discard_while_failing", "causes": causes, **options})

    def start_intake(self, *bodies, skew=0.0):
        messages = [{"eventSource": "aws:sqs", "messageId": f"m{self.tick()}", "body": body} for body in bodies]
        return self.start_replay_function({"Records": messages}, skew)

    def put_failure_object(self, key, document):
        """Write `document` to the failure bucket as Lambda would, and return S3's notification."""
        self.failures.put_object(key, json.dumps(document).encode())
        return json.dumps({"Records": [{"s3": {"bucket": {"name": "bucket"}, "object": {"key": key}}}]})

    def abandon_records(self, *records, pointer=False):
        """Return the message body for a batch that Lambda abandoned. With `pointer`, it has only the shard range."""
        numbers = [record["dynamodb"]["SequenceNumber"] for record in records]
        batch = {"startSequenceNumber": numbers[0], "endSequenceNumber": numbers[-1], "streamArn": self.stream.arn}
        document = {
            "requestContext": {"condition": "RetryAttemptsExhausted"},
            "DDBStreamBatchInfo": {**batch, "shardId": self.stream.shards[0].id},
        }
        if pointer:
            return json.dumps(document)
        return self.put_failure_object(
            f"aws/lambda/{self.tick()}", {**document, "payload": json.dumps({"Records": records})}
        )

    def expire_leases_and_replay(self, run_count=3):
        for _ in range(run_count):
            self.time += MAX_DELAY_SECONDS
            self.start_scheduled_run().finish()

    def load_records(self, sequence_id, *entry_types):
        return [entry.payload for entry in self.store.entries.iter_all(sequence_id, *entry_types)]

    def read_states(self):
        return {state.item_id: state for state in self.store.backlog.scan_states()}


class _InstrumentedService:
    """A proxy that pauses before and after each call to `service`, and can inject a fault."""

    def __init__(self, simulator, service, name):
        self._simulator, self._service, self._name = simulator, service, name

    def __getattr__(self, method):
        def call_service(*arguments):
            self._simulator.step(f"before {self._name} {method}")
            if self._simulator.should_inject_fault(f"{self._name} error"):
                raise InjectedFault
            result = getattr(self._service, method)(*arguments)
            if self._name == "table" and method != "get_key_types":
                self._simulator.on_items_read(arguments[0] if method == "read" else result[0])
            self._simulator.step(f"after {self._name} {method}")
            return result

        return call_service


class _InstrumentedBackend(_InstrumentedService):
    def __init__(self, simulator):
        super().__init__(simulator, simulator.backend, "store")

    def query_due(self, index_partition, until, latest_first):
        rows = self._service.query_due(index_partition, until, latest_first)
        return self._simulator.read_index(index_partition, rows)

    def read(self, keys):
        return self.__getattr__("read")(keys) if keys else {}

    def commit(self, writes):
        simulator = self._simulator
        simulator.step("before store commit")
        apply_writes = partial(self._apply_writes, getcurrent().sandbox, writes)
        if simulator.should_inject_fault("store error") or simulator.should_delay_commit(apply_writes):
            raise InjectedFault
        if simulator.should_inject_fault("throttled transaction"):
            raise WriteThrottledError
        is_committed = apply_writes()
        simulator.step("after store commit")
        if simulator.should_inject_fault("lost store response"):
            if len(writes) > 1 or simulator.random.random() < 0.5:
                raise InjectedFault
            return simulator.backend.commit(writes)  # The SDK's retry, which only a transaction makes idempotent.
        return is_committed

    def _apply_writes(self, process, writes):
        is_committed = self._simulator.backend.commit(writes)
        if is_committed:
            self._simulator.on_commit(process, writes)
        return is_committed
