"""Simulates Lambda invocations as coroutines, which pause before and after every external call."""

import math
from concurrent.futures import Future

from greenlet import getcurrent, greenlet

from resilient_stream_runtime.clock import Clock, resolve_future
from resilient_stream_tools.testing.clock import switch_to

WAITING_LABEL = "waiting for others"


class SandboxTerminated(BaseException):
    """The process's sandbox has crashed or timed out."""


def assert_in_scheduler(condition, message):
    """Raise the AssertionError outside the current process, so that the code under test cannot catch it."""
    if not condition:
        getcurrent().parent.throw(AssertionError(message))


class Process(greenlet):
    """One invocation, whose clock is off by `skew` seconds; or one thread of the invocation `sandbox`."""

    def __init__(self, simulator, name, target, timeout, skew=0.0, sandbox=None):
        super().__init__()
        self.simulator, self.name, self._target, self.skew = simulator, name, target, skew
        self.sandbox = self if sandbox is None else sandbox
        self.timeout_at = simulator.time + timeout
        self.start_tick = simulator.tick()
        self.crash_tick = self.end_tick = None
        self.event = {}  # That of an invocation.
        self.at = "start"  # The label of the step at which it is paused.
        self.wake_at = simulator.time
        self.caller = None
        self.awaited = []
        self.threads = []  # Those that this sandbox has started.
        self.last_child = None  # The process of the function that this sandbox invoked last.
        self.outcome, self.result = None, None

    def run(self):
        try:
            self.outcome, self.result = "returned", self._target()
            if self._is_terminated():  # The target caught the exception, but Lambda would not deliver its response.
                raise SandboxTerminated
        except SandboxTerminated:
            has_crashed = self.sandbox.crash_tick is not None
            self.outcome, self.result = ("error", SystemExit()) if has_crashed else ("timeout", None)
        except AssertionError:
            raise
        except Exception as error:
            self.outcome, self.result = "error", error

    # Called inside the process, by the code under test.

    def now(self):
        return self.simulator.time + self.skew

    def sleep(self, seconds):
        self.pause("sleep", seconds)

    def get_remaining_time_in_millis(self):
        return int((self.timeout_at - self.simulator.time) * 1000)

    def pause(self, label, seconds):
        if not self._is_terminated():
            self.at, self.wake_at = label, min(self.simulator.time + seconds, self.timeout_at)
            switch_to(self.parent)
        if self._is_terminated():  # Every later call raises too, so a `finally` block cannot act for a dead process.
            raise SandboxTerminated

    def wait_for(self, processes):
        while not all(process.dead for process in processes):
            self.wait_for_any([process for process in processes if not process.dead], math.inf)

    def wait_for_any(self, processes, seconds):
        self.awaited = processes
        for process in processes:
            process.caller = self
        self.pause(WAITING_LABEL, seconds)

    def start_thread(self, target):
        timeout = self.timeout_at - self.simulator.time
        thread = Process(self.simulator, "thread", target, timeout, self.skew, self.sandbox)
        self.sandbox.threads.append(thread)
        return self.simulator.register_process(thread)

    def exit(self):
        """Terminate the sandbox, as a segmentation fault does."""
        self.sandbox.crash_tick = self.simulator.tick()
        raise SandboxTerminated

    def _is_terminated(self):
        return self.sandbox.crash_tick is not None or self.simulator.time >= self.timeout_at

    # Called outside the process, by a scheduler or a scripted test.

    def resume(self):
        self.parent = getcurrent()
        self.switch()

    def crash(self):
        """Terminate the sandbox and its threads, unless it has ended. A function that it invoked continues to run."""
        sandbox = self.sandbox
        if sandbox.dead:
            return
        if sandbox.crash_tick is None:
            sandbox.crash_tick = self.simulator.tick()
        for process in (*sandbox.threads, sandbox):
            if not process.dead:
                process.resume()

    def step(self):
        """Of this process and those that it awaits, run the one that wakes first until its next pause. Return it."""
        active = self._select_next_process()
        self.simulator.time = max(self.simulator.time, active.wake_at)
        active.resume()
        return active

    def _select_next_process(self):
        if self.at != WAITING_LABEL:
            return self
        running = [process._select_next_process() for process in self.awaited if not process.dead]
        if len(running) < len(self.awaited):
            self.wake_at = self.simulator.time
        return min([*running, self], key=lambda process: process.wake_at)

    def run_to(self, label):
        """Run only this process and those that it awaits, until one of them pauses at `label`."""
        while not self.dead:
            active = self.step()
            if active.at == label and not active.dead:
                return self
        if label is not None:
            raise RuntimeError(f"{self.name} ended without reaching {label!r}: {self.outcome} {self.result!r}")
        return self

    def finish(self):
        return self.run_to(None)


class ProcessClock(Clock):
    """The clock of the current process."""

    def now(self):
        return getcurrent().now()

    def sleep(self, seconds):
        getcurrent().sleep(seconds)

    def apply_jitter(self, seconds):
        return getcurrent().simulator.random.uniform(seconds / 2, seconds)

    def map_concurrently(self, function, items, max_workers):
        if min(len(items), max_workers) <= 1:
            return [function(item) for item in items]
        owner, results, remaining = getcurrent(), {}, enumerate(items)

        def run_worker():
            for index, item in remaining:
                results[index] = function(item)

        threads = [owner.start_thread(run_worker) for _ in items[:max_workers]]
        owner.wait_for(threads)
        owner.pause("threads joined", 0)
        for thread in threads:
            if thread.outcome == "error":
                raise thread.result
        return [results[index] for index in range(len(items))]

    def run_in_background(self, function):
        future = Future()
        future.thread = getcurrent().start_thread(lambda: resolve_future(future, function))
        return future

    def wait_for_any(self, futures, timeout_seconds):
        if not any(future.done() for future in futures):
            getcurrent().wait_for_any([future.thread for future in futures], timeout_seconds)
