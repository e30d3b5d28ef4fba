"""Runs `BatchDispatcher` on a `FakeFunction`. Its batches share one `FunctionState`, as those of a process do."""

from resilient_stream_runtime.dispatch.dispatcher import BatchDispatcher
from resilient_stream_runtime.dispatch.function_timeout import FunctionTimeout
from resilient_stream_runtime.dispatch.invoker import FunctionState, Invoker
from resilient_stream_runtime.dispatch.policy import DispatchPolicy
from resilient_stream_runtime.dispatch.task import DeliveryStatus, DeliveryTask
from resilient_stream_runtime.model.record import StreamRecord
from resilient_stream_runtime.telemetry import Telemetry

from ..captured_log import CapturedLog
from ..events import build_insert
from ..fake_function import FUNCTION_TIMEOUT, START_TIME, FakeFunction, FixedJitterClock

FAILURE_CONCURRENCY = 4
RETRY_SECONDS = 240
INVOKE_DEADLINE_SECONDS = 300


def build_tasks(item_ids):
    return [DeliveryTask(item_id, StreamRecord(build_insert(item_id))) for item_id in item_ids]


def get_failures(batch):
    """Return the kind and type of the cause of each key that gets no further attempt."""
    return {result.task.key: result.cause[:2] for result in batch.results if result.status is DeliveryStatus.FAILED}


def list_pending_keys(batch):
    return [result.task.key for result in batch.results if result.status is not DeliveryStatus.APPLIED]


class DispatcherHarness:
    def __init__(self, style="record", *, batch_size=100, max_blocking_seconds=10, timeout=FUNCTION_TIMEOUT):
        self.clock = FixedJitterClock()
        self.function = FakeFunction(self.clock, style, timeout)
        self.log = CapturedLog()
        self._telemetry = Telemetry("Test", self.clock, self.log.write_line)
        function_timeout = FunctionTimeout(self.function, timeout, self._telemetry)
        self.state = FunctionState(function_timeout, batch_size, max_blocking_seconds)
        self.invoker = None
        """That of the last batch."""

    def dispatch_live(self, item_ids, *, age_seconds=0, **options):
        """Dispatch as the relay does. The records were written `age_seconds` ago."""
        now = self.clock.now()
        live_options = {
            "is_live": True,
            "always_detaches": True,
            "blocking_origin": now - age_seconds,
            "retry_deadline": now + RETRY_SECONDS,
        }
        return self.create_dispatcher(**live_options | options).dispatch(build_tasks(item_ids))

    def dispatch_replay(self, item_ids, **options):
        return self.create_dispatcher(**options).dispatch(build_tasks(item_ids))

    def create_dispatcher(self, *, deadline_seconds=INVOKE_DEADLINE_SECONDS, **policy_fields):
        wait_seconds, deadline = self.state.timeout.get_seconds(), self.clock.now() + deadline_seconds
        self.invoker = Invoker(self.function, self.state, self.clock, wait_seconds=wait_seconds, deadline=deadline)
        policy = DispatchPolicy({}, **{"failure_concurrency": FAILURE_CONCURRENCY} | policy_fields)
        return BatchDispatcher(self.invoker, policy, self.clock, self._telemetry)

    def learn_usual_duration(self):
        """Run a healthy batch. Afterwards the clock is at 100 seconds, and no call is recorded."""
        self.dispatch_live(["warm-up"])
        self.clock.advance(100 - self.clock.elapsed_seconds)
        self.function.calls.clear()
        self.function.applied_ids.clear()

    def get_running_until(self):
        """Return, by key, until when an invocation that the last batch detached may run."""
        return {key: round(until - START_TIME, 3) for key, until in self.invoker.running_until.items()}
