"""Setup steps and queries for scripted tests on a `Simulator`."""

import json

from greenlet import getcurrent

from resilient_stream_runtime import Delivery, PoisonRecord
from resilient_stream_runtime.model.errors import BLOCKED_CAUSE, Cause, CauseKind, build_cause, classify_error
from resilient_stream_runtime.model.record import StreamRecord
from resilient_stream_runtime.replay import requests
from resilient_stream_runtime.store import DeadLetter, EntryType, build_item_sequence_id
from resilient_stream_tools.testing import stream_record
from tests.support.simulator import Simulator

ERROR_CAUSE = Cause(CauseKind.ERROR, "KeyError")
POISON_CAUSE = Cause(CauseKind.POISON, "PoisonRecord")
ABANDONED_CAUSE = Cause(CauseKind.ABANDONED, "RecordAgeExceeded")
NO_FAILURES = {"batchItemFailures": []}


def generate_item_ids(prefix, count):
    return [f"{prefix}{number}" for number in range(count)]


def build_record(item_id="p", **attributes):
    return StreamRecord(stream_record({"id": item_id}, new=attributes))


# Faults.


def crash_after_steps(process, step_count):
    """Return False, and do not crash `process`, if it ends within `step_count` steps."""
    if any(process.step().dead for _ in range(step_count)):
        return False
    process.crash()
    return True


def inject_failure(simulator, error, predicate=lambda change: True):
    """Make the sink raise `error` for each change that matches `predicate`. This replaces any earlier sink fault."""

    def raise_on_match(change):
        if predicate(change):
            raise error

    simulator.sink.fault_hook = raise_on_match


def inject_hang(simulator, predicate=lambda change: True):
    """Make the sink block past the function's timeout for each change that matches `predicate`."""
    simulator.sink.fault_hook = lambda change: predicate(change) and getcurrent().sleep(999)


def clear_failure(simulator):
    simulator.sink.fault_hook = lambda change: None


def inject_store_failure(simulator, predicate=lambda: True):
    """Fail each request to the dead-letter store for which `predicate()` is true."""
    simulator.should_inject_fault = lambda fault: fault == "store error" and predicate()


# Dead letters.


def park_items(simulator, item_ids, error_type=PoisonRecord):
    """Write each item, and park its change as the relay would after `error_type`."""
    cause = build_cause(error_type(), classify_error(error_type()))
    create = DeadLetter.create_dirty if simulator.delivery is Delivery.LATEST_STATE else DeadLetter.create_ordered
    simulator.store.park([create(StreamRecord(simulator.put_item(item_id, 1)), cause) for item_id in item_ids])


def park_ordered(simulator, records, cause=BLOCKED_CAUSE, partition_key=None):
    simulator.store.park([DeadLetter.create_ordered(StreamRecord(raw), cause, partition_key) for raw in records])


def park_dirty(simulator, records, cause):
    simulator.store.park([DeadLetter.create_dirty(StreamRecord(raw), cause) for raw in records])


def ingest_abandoned(simulator, *records):
    """Have Lambda abandon `records` as one batch, and run intake on the notification."""
    simulator.start_intake(simulator.abandon_records(*records)).finish()


def create_simulator_with_dead_letter(delivery, item_id="p", **options):
    """The relay has parked the change of `item_id` with `n` = 1, and the sink accepts changes again."""
    simulator = Simulator(delivery, **options)
    inject_failure(simulator, PoisonRecord)
    simulator.start_batch(simulator.put_item(item_id, 1)).finish()
    clear_failure(simulator)
    return simulator


# Invocations.


def deliver_batch(simulator, *item_ids):
    """Write each of `item_ids`, and run the relay on the changes.

    Returns the index of the checkpoint, None if the whole batch is acknowledged, or the name of the relay's exception.
    """
    records = [simulator.put_item(item_id, simulator.tick()) for item_id in item_ids]
    relay = simulator.start_batch(*records).finish()
    if relay.outcome != "returned":
        return type(relay.result).__name__
    numbers = [record["dynamodb"]["SequenceNumber"] for record in records]
    return next((numbers.index(failure["itemIdentifier"]) for failure in relay.result["batchItemFailures"]), None)


def invoke_relay(simulator, relay, records):
    """Run a batch on the `relay` instance, which keeps its state between invocations, and return its response."""
    return simulator.start_relay({"Records": records}, instance=relay).finish().result


def invoke_replay_function(simulator, event, **options):
    """Return the function's response, or its exception."""
    return simulator.start_replay_function(event, **options).finish().result


def send_request(simulator, request):
    return invoke_replay_function(simulator, requests.to_event(request))


def run_scheduled_replays(simulator, run_count=1):
    """Run the schedule once a minute. Afterwards the clock is at the start of the next run."""
    for _ in range(run_count):
        started_at = simulator.time
        simulator.start_scheduled_run().finish()
        simulator.time = max(simulator.time, started_at + 60)


def await_statuses(process):
    """Run the replay or discard `process` to completion, and return the status of each sequence."""
    return [outcome["status"] for outcome in process.finish().result["outcomes"].values()]


# Observations.


def record_events(simulator, transform):
    """Return a list that receives `transform(event)` for each later invocation of the handler."""
    handler, recorded = simulator.handler, []

    def record_and_handle(event, context):
        recorded.append(transform(event))
        return handler(event, context)

    simulator.handler = record_and_handle
    return recorded


def record_event_fields(simulator):
    """Return a list that receives the fields of each event other than `Records`."""
    return record_events(simulator, lambda event: {key: value for key, value in event.items() if key != "Records"})


def create_recording_simulator(style):
    """Return a simulator, and a list that receives the concatenated item ids of each event."""
    simulator = Simulator("EVERY_CHANGE", style=style)
    return simulator, record_events(
        simulator, lambda event: "".join(StreamRecord(raw).item_id for raw in event["Records"])
    )


def get_log_lines(simulator, message):
    """Return the lines with `message`, after checking and removing their `timestamp`."""
    lines = [line for line in map(json.loads, simulator.log_lines) if line.get("message") == message]
    assert all(line.pop("timestamp").endswith("Z") for line in lines)
    return lines


def get_metric_values(simulator, name):
    return [line[name] for line in map(json.loads, simulator.log_lines) if name in line]


def get_received_values(simulator):
    """Return the attribute `n` of each change that the sink has received, or None for a delete."""
    return [change.new and change.new["n"] for change, _ in simulator.sink.log]


def load_ordered_records(simulator, item_id):
    return simulator.load_records(build_item_sequence_id(item_id), EntryType.ORDERED)
