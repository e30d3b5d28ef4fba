"""A handler function in virtual time, which records its invocations and fails as a test specifies."""

import json
import math
from dataclasses import dataclass

from resilient_stream_runtime.ports import FunctionThrottled
from resilient_stream_tools.testing import Costs, VirtualClock
from resilient_stream_tools.testing.function import ModelFunction
from resilient_stream_tools.testing.invoke_api import InvokeApi
from tests.support.kit_fixtures import HANDLER_FACTORIES

START_TIME = 1_000_000
INVOKE_SECONDS = 0.01
FUNCTION_TIMEOUT = 60
# One for each kind of response: an error for the whole event, a checkpoint, and a result for each record.
STYLES = ("raising", "reporting", "record")


class FixedJitterClock(VirtualClock):
    def __init__(self):
        super().__init__(START_TIME)
        self.jitter_factor = 1

    def apply_jitter(self, seconds):
        return self.jitter_factor * seconds

    @property
    def elapsed_seconds(self):
        return round(self.now() - START_TIME, 3)

    def advance(self, seconds):
        """Unlike `sleep`, this lets detached invocations run."""
        self.wait_for_any([], seconds)


@dataclass
class Call:
    """Times are in seconds since `START_TIME`."""

    item_ids: list[str]
    started_at: float
    ended_at: float = math.inf


class FakeFunction:
    """Implements the runtime's `Function` port, around a real handler of `style`."""

    def __init__(self, clock, style, timeout=FUNCTION_TIMEOUT):
        handler = HANDLER_FACTORIES[style](self._apply_change)
        self.model = ModelFunction(handler, clock, timeout=timeout, costs=Costs(invoke=INVOKE_SECONDS))
        self.calls = []
        self.applied_ids = []
        self.reserved_concurrency = math.inf
        self.invoke_hook = lambda call: None
        """Called before the handler. Its exception is that of the Invoke request."""
        self._clock = clock
        self._write_hooks = []
        self._running_count = 0

    def inject_fault(self, item_ids=None, *, error=None, seconds=0, count=math.inf, until=math.inf):
        """Sleep for `seconds` and raise any `error` in the next `count` writes of `item_ids`, or of any item."""
        remaining_count = count

        def run_fault(change):
            nonlocal remaining_count
            is_active = remaining_count > 0 and self._clock.elapsed_seconds < until
            if is_active and (item_ids is None or change.id in set(item_ids)):
                remaining_count -= 1
                self._clock.sleep(seconds)
                if error:
                    raise error

        self.add_write_hook(run_fault)

    def inject_hang(self, item_ids=None, **options):
        self.inject_fault(item_ids, seconds=10 * self.model.timeout, **options)

    def add_write_hook(self, hook):
        """Call `hook(change)` before each write. Its exception fails the write."""
        self._write_hooks.append(hook)

    def clear_faults(self):
        self._write_hooks.clear()

    def list_events(self):
        """Return the concatenated item ids of each event."""
        return ["".join(call.item_ids) for call in self.calls]

    def list_event_sizes(self):
        return [len(call.item_ids) for call in self.calls]

    def list_start_times(self):
        return [call.started_at for call in self.calls]

    def build_timeline(self):
        return list(zip(self.list_start_times(), self.list_events(), strict=True))

    def compute_peak_concurrency(self):
        return max(
            sum(other.started_at <= call.started_at < other.ended_at for other in self.calls) for call in self.calls
        )

    def invoke(self, event, wait_seconds):
        item_ids = [record["dynamodb"]["Keys"]["id"]["S"] for record in json.loads(event)["Records"]]
        self.calls.append(call := Call(item_ids, self._clock.elapsed_seconds))
        self._running_count += 1
        try:
            if self._running_count > self.reserved_concurrency:
                raise FunctionThrottled("Rate Exceeded.")
            self.invoke_hook(call)
            return InvokeApi(self.model).invoke(event, wait_seconds)
        finally:
            self._running_count -= 1
            call.ended_at = self._clock.elapsed_seconds

    def read_timeout_seconds(self):
        return self.model.timeout

    def _apply_change(self, change):
        for hook in self._write_hooks:
            hook(change)
        self.applied_ids.append(change.id)


def raise_on_invoke(error, predicate=lambda call: True):
    """Return an `invoke_hook` that raises `error` for each call that matches `predicate`."""

    def raise_on_match(call):
        if predicate(call):
            raise error

    return raise_on_match
