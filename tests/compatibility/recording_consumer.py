"""A consumer in the test kit that records the event and the response of each invocation."""

from copy import deepcopy

from resilient_stream_runtime import PoisonRecord, RetryLater, record_handler
from resilient_stream_tools.testing import ModelConsumer

from .normalization import HANDLER_MESSAGE, normalize


def record_invocations(function):
    """Return a list that receives the event and the response of each invocation of the `ModelFunction`."""
    invocations, handler = [], function.handler

    def handle_and_record(event, context):
        invocation = {"event": deepcopy(event)}
        invocations.append(invocation)
        invocation["response"] = handler(event, context)
        return invocation["response"]

    function.handler = handle_and_record
    return invocations


class RecordingConsumer(ModelConsumer):
    """Its handler rejects a text `price` until `is_fixed` is set. The schedule is off, but the relay starts replay."""

    def __init__(self, template, name):
        super().__init__(record_handler(self._apply_change), template, name=name)
        self.is_fixed = False
        self.is_sink_down = False
        self.faults.schedule_stopped = True
        self.handler_invocations = record_invocations(self.function)
        self.replay_invocations = record_invocations(self.replay_function)
        self.relay_invocations = record_invocations(self.relay_function) if self.relay_function else []
        self._stream_identifiers = set()

    def _apply_change(self, change):
        if self.is_sink_down:
            raise RetryLater("the sink is down")
        if not self.is_fixed and isinstance((change.new or change.old or {}).get("price"), str):
            raise PoisonRecord(HANDLER_MESSAGE)

    def put_item(self, **item):
        return self._track_record(self.table.put(item).record)

    def expire_item(self, **keys):
        return self._track_record(self.table.expire(keys).record)

    def _track_record(self, record):
        self._stream_identifiers |= {record["eventID"], record["dynamodb"]["SequenceNumber"]}
        return record

    def abandon_pending_records(self):
        """Throttle the relay until Lambda abandons the records in the stream, and let intake store them."""
        self.relay_function.throttled = True
        self.run()
        self.relay_function.throttled = False

    def normalize(self, value):
        """The ids of stream records are deterministic, and are preserved. Those of synthetic records are random."""
        return normalize(value, preserved_values=self._stream_identifiers)
