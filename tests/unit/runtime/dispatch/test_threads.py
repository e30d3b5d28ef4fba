"""The dispatcher on real threads and the real clock. No assertion depends on how long anything takes."""

import json
import random
import threading
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor

import pytest

from resilient_stream_runtime import PoisonRecord
from resilient_stream_runtime.clock import Clock
from resilient_stream_runtime.dispatch.dispatcher import BatchDispatcher
from resilient_stream_runtime.dispatch.function_timeout import FunctionTimeout
from resilient_stream_runtime.dispatch.invoker import FunctionState, Invoker
from resilient_stream_runtime.dispatch.policy import DispatchPolicy
from resilient_stream_runtime.dispatch.task import DeliveryStatus, DeliveryTask
from resilient_stream_runtime.ports import FunctionThrottled
from resilient_stream_runtime.telemetry import Telemetry
from resilient_stream_tools.testing import Outcome
from resilient_stream_tools.testing.invoke_api import to_invoke_response
from tests.support.kit_fixtures import HANDLER_FACTORIES
from tests.support.scenarios import build_record, generate_item_ids

from ..fake_function import STYLES

KEY_COUNT, RECORD_COUNT, BATCH_SIZE = 300, 900, 300
FAN_OUT, REPLAY_DISPATCHER_COUNT = 6, 4
MAX_BLOCKING_SECONDS = 0.05
FUNCTION_TIMEOUT = 900  # Longer than pytest's, so that a detached invocation is counted until it has really ended.
FAULT_COUNTS = {"error": 4, "poison": 4, "slow": 20, "slow error": 2, "throttle": 4, "lost response": 2, "hang": 1}


class ThreadSafeFunction:
    """Each of `faults`, by key and version, occurs once. It records every violation of order or exclusion."""

    def __init__(self, style):
        self.faults = {}
        self.versions = defaultdict(int)  # By key, the last that was written.
        self.violations = []
        self.peak_concurrency = 0
        self.hang_release = threading.Event()
        self._handler = HANDLER_FACTORIES[style](self._apply_change)
        self._running_keys = Counter()
        self._running_count = 0
        self._lock = threading.Lock()

    def read_timeout_seconds(self):
        return FUNCTION_TIMEOUT

    def invoke(self, event, wait_seconds):
        event = json.loads(event)
        images = [record["dynamodb"]["NewImage"] for record in event["Records"]]
        changes = [(image["id"]["S"], int(image["version"]["N"])) for image in images]
        if any(self._take_fault(change, "throttle") for change in changes):
            raise FunctionThrottled
        outcome = self._run_handler(event, Counter({key for key, _ in changes}))
        if any(self._take_fault(change, "lost response") for change in changes):
            raise ConnectionResetError
        return to_invoke_response(outcome)

    def _run_handler(self, event, keys):
        with self._lock:
            self.violations += [f"two invocations of {key} at once" for key in self._running_keys & keys]
            self._running_keys += keys
            self._running_count += 1
            self.peak_concurrency = max(self.peak_concurrency, self._running_count)
        try:
            return Outcome("returned", self._handler(event, None))
        except Exception as error:
            return Outcome("error", error)
        finally:
            with self._lock:
                self._running_keys -= keys
                self._running_count -= 1

    def _take_fault(self, change, *names):
        with self._lock:
            return self.faults.pop(change) if self.faults.get(change) in names else None

    def _apply_change(self, change):
        key, version = change.id, int(change.new["version"])
        fault = self._take_fault((key, version), "error", "poison", "slow", "slow error", "hang")
        if fault == "hang":
            self.hang_release.wait(FUNCTION_TIMEOUT)
        time.sleep(MAX_BLOCKING_SECONDS / 2 if fault in ("slow", "slow error") else 0)
        if fault in ("error", "slow error", "poison"):
            raise PoisonRecord if fault == "poison" else KeyError
        with self._lock:
            if version > self.versions[key] + 1:
                self.violations.append(f"{key} skipped from version {self.versions[key]} to {version}")
            self.versions[key] = version


class Scenario:
    """Delivers a stream as the relay does, and then what remains as the concurrent workers of replay do."""

    def __init__(self, style, seed):
        rng, keys, self.last_versions = random.Random(seed), generate_item_ids("k", KEY_COUNT), Counter()
        changes = []
        for key in rng.choices(keys, k=RECORD_COUNT):
            self.last_versions[key] += 1
            changes.append((key, self.last_versions[key]))
        self.function = ThreadSafeFunction(style)
        fault_names = list(Counter(FAULT_COUNTS).elements())
        self.function.faults = dict(zip(rng.sample(changes, len(fault_names)), fault_names, strict=True))
        self._tasks = [DeliveryTask(key, build_record(key, version=version)) for key, version in changes]
        self._clock = Clock()
        self._telemetry = Telemetry("Test", self._clock, write_line=lambda line: None)
        timeout = FunctionTimeout(self.function, FUNCTION_TIMEOUT, self._telemetry)
        self._state = FunctionState(timeout, batch_size=20, max_blocking_seconds=MAX_BLOCKING_SECONDS)

    def run(self):
        self._dispatch([DeliveryTask("warm-up", build_record("warm-up", version=1))])
        del self.function.versions["warm-up"]
        parked = []
        for start in range(0, RECORD_COUNT, BATCH_SIZE):
            batch, blocked_keys = self._tasks[start : start + BATCH_SIZE], {task.key for task in parked}
            parked += self._dispatch(batch, blocked_keys, is_live=True, blocking_origin=self._clock.now())
        self.function.hang_release.set()
        while parked:
            while self._state.count_hangs(self._clock.now()):  # The store's leases do this.
                time.sleep(0.005)
            parked = self._replay(parked)
        return self

    def _replay(self, tasks):
        partitions = [[] for _ in range(REPLAY_DISPATCHER_COUNT)]
        for task in tasks:
            partitions[int(task.key.removeprefix("k")) % REPLAY_DISPATCHER_COUNT].append(task)
        remainders = self._clock.map_concurrently(self._dispatch, partitions, REPLAY_DISPATCHER_COUNT)
        return [task for remainder in remainders for task in remainder]

    def _dispatch(self, tasks, blocked_keys=frozenset(), **policy_fields):
        """Return the tasks that were not applied."""
        deadline = self._clock.now() + FUNCTION_TIMEOUT
        invoker = Invoker(self.function, self._state, self._clock, wait_seconds=FUNCTION_TIMEOUT, deadline=deadline)
        policy = DispatchPolicy({}, FAN_OUT, FAN_OUT, always_detaches=True, **policy_fields)
        batch = BatchDispatcher(invoker, policy, self._clock, self._telemetry).dispatch(tasks, blocked_keys)
        return [result.task for result in batch.results if result.status is not DeliveryStatus.APPLIED]


@pytest.mark.slow
def test_every_change_is_applied_in_order_and_no_key_is_in_two_invocations_at_once():
    """The hang is released only after live delivery, which therefore ends only if it does not wait for the hang."""
    cases = [(style, seed) for seed in range(2) for style in STYLES]
    with ThreadPoolExecutor(len(cases)) as pool:  # The scenarios mostly sleep.
        scenarios = list(pool.map(lambda case: Scenario(*case).run(), cases))

    for case, scenario in zip(cases, scenarios, strict=True):
        assert (scenario.function.violations, scenario.function.faults) == ([], {}), case
        assert scenario.function.versions == scenario.last_versions, case
    assert max(scenario.function.peak_concurrency for scenario in scenarios) > 1
