"""A deployed `ResilientStreamConsumer`, driven on demand."""

from __future__ import annotations

import time
from collections.abc import Iterable
from typing import Any

from local.emulator import Emulator
from local.install import LocalError
from local.mapping import DeployedMapping
from local.server import wait_until
from resilient_stream_runtime.ports import REPLAY_TRIGGER_SECONDS
from resilient_stream_runtime.replay import requests
from resilient_stream_runtime.replay.outcomes import Status
from resilient_stream_tools.operations import DeadLetterSummary, find_consumer, resync

_REPLAY_TIMEOUT_SECONDS = 300
_RESYNC_TIMEOUT_SECONDS = 600


class DeployedConsumer(DeployedMapping):
    """Polling and the schedule run only when called. The queue runs intake, and the replay that the relay starts.

    `options` are passed to `DeployedMapping`.
    """

    def __init__(self, emulator: Emulator, stack: str, name: str | None = None, **options: Any) -> None:
        self.stack = stack
        self.operations = find_consumer(stack, name, session=emulator.session, endpoint_url=emulator.url)
        self.replay_function = self.operations.replay_function
        self.settings = self.operations.settings
        self.store = self.operations.store
        super().__init__(emulator, self.settings.mapping_id, **options)

    def poll(self, seconds: float | None = None) -> None:
        """Deliver the records written since the last call, then wait for intake to store any abandoned batches."""
        previous_failure_count = len(self.poller.failures)
        super().poll(seconds)
        if failures := self.poller.failures[previous_failure_count:]:
            self.wait_for_intake(*(failure.key for failure in failures if failure.key))

    def wait_for_intake(self, *object_keys: str) -> None:
        """Wait until the intake queue is empty and the failure objects with `object_keys` are deleted."""

        def is_intake_complete() -> bool:
            s3, bucket = self.emulator.get_client("s3"), self.settings.bucket
            if any(s3.list_objects_v2(Bucket=bucket, Prefix=key)["KeyCount"] for key in object_keys):
                return False
            return self._is_queue_empty()

        try:
            wait_until(is_intake_complete, f"the intake of {self.settings.name}", timeout=60)
        except LocalError as error:
            raise LocalError(f"{error} End of the emulator's log:\n{self.emulator.read_log_tail()}") from None

    def wait_for_replay(self, remaining_count: int = 0) -> None:
        """Wait for the replay that the relay has started, until at most `remaining_count` dead letters are left.

        Scheduled runs take what it leaves, such as the records of an invocation that was slow enough to be detached.
        """

        def is_complete() -> bool:
            if sum(summary.letters for summary in self.list_summaries()) <= remaining_count:
                return True
            return self._is_queue_empty() and self.replay()["backlog"] <= remaining_count

        time.sleep(REPLAY_TRIGGER_SECONDS)  # The queue's count omits the trigger while it is delayed.
        wait_until(is_complete, f"the replay of {self.settings.name}", timeout=_REPLAY_TIMEOUT_SECONDS)

    def limit_concurrency(self, limit: int) -> None:
        """Set the handler function's reserved concurrency. Each unit is a process on this machine."""
        self.emulator.get_client("lambda").put_function_concurrency(
            FunctionName=self.settings.function_arn, ReservedConcurrentExecutions=limit
        )

    def _is_queue_empty(self) -> bool:
        return not self.operations.account.count_queue_messages(self.settings.queue_url)

    def replay(self) -> dict[str, Any]:
        """Run one scheduled replay and return its response.

        It waits for a dead letter's first retry, 5 seconds after it failed live. The next is due after a minute.
        """
        return self.send_request(requests.Scheduled())

    def replay_all(self, *, overtaken: bool = False) -> list[DeadLetterSummary]:
        """Replay all dead letters, due or not, through the operations API. Return the summaries of those remaining."""
        pending = self.list_summaries()

        def replay_pending() -> bool:
            results = self.operations.replay(pending, overtaken=overtaken)
            pending[:] = [summary for summary, outcome in results if outcome.status == Status.BUSY]
            return not pending

        wait_until(replay_pending, f"the leases on the dead letters of {self.settings.name} to end")
        return self.list_summaries()

    def list_summaries(self) -> list[DeadLetterSummary]:
        """Return one summary for each item with dead letters, sorted by `item_id`."""
        return sorted(self.operations.items(), key=lambda summary: summary.item_id)

    def has_function_logged(self, text: str) -> bool:
        """Return True if a completed invocation of the handler function logged `text`."""
        function = self.emulator.get_client("lambda").get_function_configuration(
            FunctionName=self.settings.function_arn
        )
        return self.emulator.count_log_matches(function["LoggingConfig"]["LogGroup"], text) > 0

    def send_request(self, request: requests.Action) -> dict[str, Any]:
        """Invoke the replay function with `request` and return its response."""
        outcome = self.invoke(self.replay_function, requests.to_event(request))
        if outcome.kind != "returned":
            raise LocalError(f"The replay function of {self.settings.name} failed: {outcome.payload}")
        return dict(outcome.payload)

    def resync(self, item_ids: Iterable[str] | None = None) -> dict[str, Any]:
        """Resync `item_ids`, or the whole table if None, and return the totals."""
        deadline = time.monotonic() + _RESYNC_TIMEOUT_SECONDS

        def check_deadline(totals: dict[str, Any]) -> None:
            if time.monotonic() > deadline:
                raise LocalError(f"The resync timed out after {_RESYNC_TIMEOUT_SECONDS} s, at {totals}.")

        return resync(self.operations, item_ids, on_progress=check_deadline)[-1]
