"""A complete ResilientStreamConsumer in memory: the real relay, store and replay code, between models of AWS."""

import json
import math
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from copy import deepcopy
from dataclasses import replace
from functools import partial
from os import PathLike
from typing import Any
from unittest.mock import patch

from resilient_stream_runtime.ports import REPLAY_TRIGGER_SECONDS
from resilient_stream_runtime.relay.processor import RelayProcessor
from resilient_stream_runtime.replay import requests
from resilient_stream_runtime.replay.router import RequestRouter
from resilient_stream_runtime.settings import parse_table_name
from resilient_stream_runtime.store import DeadLetterStore
from resilient_stream_runtime.wiring import build_dependencies

from ..edited_records import EditedRecord, load_edited_record
from ..exports import read_export
from ..key_selection import Key, select_keys
from ..redelivery.client import RedeliveryClient
from ..redelivery.estimates import LAG_WINDOW_MINUTES, MappingBudget
from ..redelivery.report import RedeliveryReport
from ..summary import DeadLetterSummary, get_running_until, summarize_sequence
from .alarms import fired_alarms
from .clock import Task, VirtualClock
from .consumer_config import ConsumerConfig, has_consumer
from .dead_letter_queue import ModelQueue
from .defaults import default_template
from .driver import Driver
from .dropped_results import call_and_check_response
from .failure_documents import DestinationUnavailable, Failure
from .faults import Faults
from .function import Concurrency, Costs, Handler, LambdaContext, ModelFunction
from .handler_files import load_handler
from .invoke_api import InvokeApi
from .lanes import Outcome
from .mapping import Assumptions
from .memory_adapters import MemoryBackend, MemoryDeployment, MemoryFailureSource, MemoryTable
from .metering import Meter, MeteredBackend, MeteredTable
from .metrics import Metrics
from .node import NodeHandler
from .poller import Poller
from .relay_pool import RelayPool
from .stream import ModelStream
from .table import ModelTable
from .template import TemplateLike, build_function_arn

_TICK_SECONDS = 60
_INTAKE_CONCURRENCY = 2
_POLL_SECONDS = 0.25


class ModelConsumer:
    """Runs `handler`, decorated or plain, with the wiring and the settings that `template` gives its consumer.

    :param handler: a function, or the path of a Python or Node.js file.
    :param template: by default, that of a consumer with default settings, on a table whose key is `id`.
    :param environment: variables for the handler. They override this process's, which override the template's.
    :param name: the construct's id, if the template has several consumers.
    :param keys: the partition key and any sort key, if the table is not in the template.
    :param table: an existing table on the same clock. The default is an empty one.
    :param concurrency_limit: the account's limit, shared by the relay, the handler function and replay. It also
        limits their invocations to 10 a second for each unit.
    :param split_collections: whether items with one partition key may be in different shards.
    :param echo: whether to copy the functions' logs to standard error.
    """

    def __init__(
        self,
        handler: Handler | str | PathLike[str],
        template: TemplateLike | None = None,
        *,
        environment: Mapping[str, str] | None = None,
        name: str = "",
        keys: Sequence[str] | None = None,
        table: ModelTable | None = None,
        shards: int = 1,
        concurrency_limit: int | None = None,
        clock: VirtualClock | None = None,
        costs: Costs | None = None,
        assumptions: Assumptions | None = None,
        falling_sequence_numbers: bool = False,
        split_collections: bool = False,
        echo: bool = False,
    ) -> None:
        template = default_template() if template is None else template
        self._config = config = ConsumerConfig(template, name, keys)
        self._environment = dict(environment or {})
        self.clock = clock = clock or VirtualClock()
        if clock.now() < config.replay.start_time:  # A deployment never precedes `start_time`.
            clock.sleep(config.replay.start_time - clock.now())
        self.faults = Faults()
        self.metrics = Metrics()
        if table is None:
            stream = ModelStream(
                clock,
                shards=shards,
                arn=config.replay.stream_arn,
                falling_sequence_numbers=falling_sequence_numbers,
                split_collections=split_collections,
            )
            table = ModelTable(stream, keys=config.keys, view_type=config.view_type)
        self.table, self.stream = table, table.stream
        self.poller = Poller(
            self.stream, config.mapping, assumptions=assumptions, on_failure=self._on_failure, metrics=self.metrics
        )

        costs = costs or Costs()
        self._concurrency_limit = concurrency_limit or 0
        limiter = Concurrency(math.inf if concurrency_limit is None else concurrency_limit)
        self._create_function = partial(
            ModelFunction, clock=clock, costs=Costs(costs.invoke), metrics=self.metrics, echo=echo, concurrency=limiter
        )
        self.function = self._create_function(
            lambda event, context: call_and_check_response(self.handler, event, context),
            arn=build_function_arn(config.replay.function_arn),
            costs=costs,
        )
        self.replay_function = self._create_function(self._handle_replay_event, arn=config.replay_arn)
        self.relay_function: ModelFunction | None = None
        self.driver = Driver(self.poller, self._invoke_mapped_function, clock)

        self._meter = Meter(clock, costs)
        self.requests = self._meter.requests
        """The number of DynamoDB requests by the relay and replay, by action, and the number "Throttled"."""
        self.units = self._meter.units
        """The "read" and "write" units that those requests consumed."""
        self._backend = MemoryBackend()
        self._unmetered_store = DeadLetterStore(self._backend, clock)
        self._failure_source = MemoryFailureSource(self.stream)
        self._queue = ModelQueue(clock, config.visibility_timeout)
        self._intake_tasks: list[Task] = []
        self._deployment = MemoryDeployment(
            clock.now(), config.mapping.filters, self.stream, config.mapping.parallelization_factor
        )
        self._deployment.is_bypassed = lambda: self.faults.relay_bypassed
        self._is_removed, self._relay_name_suffix = False, ""
        self._node_handlers: list[NodeHandler] = []
        self.handler = handler
        self._deployment.function_updated_at = None
        self._apply_config(config)

        # The schedule first runs at the deployment, and on an empty store it only refreshes this index.
        self._unmetered_store.blocked_keys.refresh(config.replay.relay, clock.now())
        self._started_at = clock.now()
        self._schedule_tick()

    @property
    def handler(self) -> Handler:
        """Assign it to simulate a deployment."""
        return self._handler

    @handler.setter
    def handler(self, handler: Handler | str | PathLike[str]) -> None:
        entry_point, runtime = self._config.entry_point, self._config.runtime
        with self._patch_environment():
            self._handler = handler if callable(handler) else load_handler(handler, entry_point, runtime)
        if isinstance(self._handler, NodeHandler):
            self._handler.set_default_runtime(runtime)
            self._node_handlers.append(self._handler)
        self._deployment.revision += 1
        self._deployment.function_updated_at = self.clock.now()

    def close(self) -> None:
        """Terminate the processes of Node.js handlers."""
        for handler in self._node_handlers:
            handler.close()

    def deploy(self, template: TemplateLike, *, name: str = "") -> None:
        """Apply the relay and replay settings of `template`, such as another `order_by`.

        A Node.js handler gets the runtime in `template`. The table, the mapping and the dead letters are unchanged.
        If `template` has no consumer, the mapping invokes the handler function, and the store is retained.
        """
        if not has_consumer(template):
            self._remove_consumer()
            return
        config, previous = ConsumerConfig(template, name, self.table.keys), self._config.replay
        if not self._is_removed and config.replay.relay != previous.relay:
            # A deployment that replaces a consumer creates the new relay first, and deletes the old schedule last.
            self._deployment.relay_updated_at = self.clock.now() - 2 * _TICK_SECONDS
        self._deployment.deleted_mapping_ids |= {previous.mapping_id}
        self._deployment.deleted_mapping_ids -= {config.replay.mapping_id}
        self._is_removed = False
        self._apply_config(config)
        if isinstance(self._handler, NodeHandler):
            self._handler.set_default_runtime(self._config.runtime)

    def _remove_consumer(self) -> None:
        """A later consumer gets a new relay, with another generated name. Replay that still runs sees a bypass."""
        removed, now = self._deployment, self.clock.now()
        self._deployment = replace(removed, relay_updated_at=now)
        removed.is_bypassed = lambda: True
        self._is_removed, self._relay_name_suffix, self.relay_function = True, f"-{now}", None

    def _apply_config(self, config: ConsumerConfig) -> None:
        self._config, clock = config, self.clock
        settings = config.replay._replace(stream_arn=self.stream.arn, table=parse_table_name(self.stream.arn))
        settings = settings._replace(relay=settings.relay and settings.relay + self._relay_name_suffix)
        self.function.timeout, self.replay_function.timeout = settings.function_timeout, settings.replay_timeout
        dependencies = build_dependencies(
            settings.name,
            clock=clock,
            backend=MeteredBackend(self._backend, self._meter, self.faults),
            table=MeteredTable(MemoryTable(self.table, config.key_types), self._meter),
            function=InvokeApi(self.function),
            item_filter=config.item_filter,
        )
        self._router = RequestRouter(settings, dependencies, self._failure_source, self._deployment)
        relay_settings = self._deployment.relay = config.relay._replace(table=settings.table) if config.relay else None
        self.relay_function = None
        if relay_settings:
            relay_name = settings.relay
            self.relay_function = self._create_function(
                RelayPool(lambda: RelayProcessor(relay_settings, dependencies, self._start_replay_later, relay_name)),
                arn=config.mapping.function_arn,
                timeout=config.relay_timeout,
            )

    def run(self, seconds: float | None = None) -> None:
        """Run for `seconds`; by default, until the stream is drained and any replay that it started has ended."""
        with self._patch_environment():
            self._start_intake()
            self.driver.run(seconds)
            if seconds is None:
                self._wait_for_replay()

    def _wait_for_replay(self) -> None:
        """A triggered run leaves its work to a scheduled one. Later ones are not awaited, since they may never end."""
        read_coordination = self._unmetered_store.coordination.read
        self._run_while(self._is_queue_busy)
        held_until = read_coordination().scheduler.held_until
        self._run_while(lambda: self.clock.now() < min(held_until, read_coordination().scheduler.held_until))
        self._run_while(self._is_queue_busy)

    def _run_while(self, predicate: Callable[[], bool]) -> None:
        while predicate():
            self.driver.run(_POLL_SECONDS)
            self.driver.run()  # A handler or a timer may have written to the table meanwhile.

    def _is_queue_busy(self) -> bool:
        return bool(self._list_intake_tasks()) or (self._queue.has_delayed_messages and self._has_intake)

    @property
    def _has_intake(self) -> bool:
        return not (self.faults.intake_stalled or self._is_removed)

    @property
    def parked(self) -> dict[str, DeadLetterSummary]:
        """A summary of the dead letters of each item, by its id, and of each collection, by its partition key."""
        store = self._unmetered_store
        states = store.read_states(state.sequence_id for state in store.backlog.scan_states())
        return {state.item_id: summarize_sequence(state) for state in states.values()}

    @property
    def iterator_age(self) -> float:
        """The highest IteratorAge so far, in seconds."""
        return (self.metrics.maximum("IteratorAge") or 0) / 1000

    def fired_alarms(self) -> dict[str, float]:
        """Return the seconds from the start until each alarm fired, if it did, by its name in `alarms`."""
        template, alarms, start = self._config.template, self._config.replay.alarms, self._started_at
        fired = fired_alarms(template, self.metrics, start=start, end=self.clock.now(), only=alarms.values())
        return {name: fired[logical_id] - start for name, logical_id in alarms.items() if logical_id in fired}

    def replay(self, *item_ids: str, overtaken: bool = False, record: EditedRecord | None = None) -> dict[str, str]:
        """Replay `item_ids` now, or all parked items. Return each one's status, such as "healed" or "failing".

        An automatic attempt that is in flight is awaited. "busy" means that a hanging invocation may still be running.
        `record`, an edited export or its path, first replaces the failing record of the only item.
        """
        if record is not None and len(item_ids) != 1:
            raise ValueError(f"record replaces the failing record of one item, but item_ids is {list(item_ids)}.")
        edited = None if record is None else load_edited_record(record)

        def build_request(summaries: list[DeadLetterSummary]) -> requests.Action:
            if edited is None:
                return requests.ReplayNow([summary.sequence_id for summary in summaries], overtaken=overtaken)
            return requests.ReplaceRecord(summaries[0].sequence_id, summaries[0].etag, edited, overtaken=overtaken)

        statuses = self._run_action(self._select_parked(item_ids), build_request)
        # Nothing but an automatic attempt can have removed a dead letter since it was selected.
        return {item_id: "healed" if status == "gone" else status for item_id, status in statuses.items()}

    def discard(self, item_id: str, *other_ids: str, force: bool = False) -> dict[str, str]:
        """Delete each item's failing dead letter, so that replay can deliver the changes blocked behind it.

        Without `force`, a dead letter is kept with the status "unverified" if the handler has not been seen to fail
        on it, or if an outage explains the failure. An automatic attempt that is in flight is awaited.
        """
        return self._run_action(
            self._select_parked([item_id, *other_ids]),
            lambda summaries: requests.Discard({item.sequence_id: item.etag for item in summaries}, force=force),
        )

    def resync(self, *item_ids: str) -> dict[str, Any]:
        """Deliver the current state of `item_ids`, or of the whole table, to the handler. Return the totals."""
        request = requests.PlanResync(
            execution=f"resync-{self.replay_function.invocations}",
            input={"ids": list(item_ids)} if item_ids else {},
            segments=1,
            concurrency=1,
            items_per_second=self._config.replay.records_per_second,
        )
        plan = self._invoke_replay_function(requests.to_event(request))
        for task in plan["tasks"]:
            while not task["done"]:
                self.run(task["wait_seconds"])
                task = self._invoke_replay_function(task)
        return self._invoke_replay_function(requests.to_event(requests.FinishResync(plan["run"])))

    def pause(self, *, live: bool = False) -> None:
        """Stop automatic replay, and with `live` also live delivery and resync. Then pass `seconds` to `run`."""
        self._send_request(requests.Pause(live, concurrency_limit=self._concurrency_limit))

    def resume(self) -> None:
        """End any pause, and start replay."""
        self._send_request(requests.Resume())
        self._start_scheduled_run()

    def redeliver(
        self, *keys: Key, since: float, new_event_ids: bool = False, dry_run: bool = False
    ) -> RedeliveryReport:
        """Deliver the changes from `since`, a time of `clock`, again: of `keys` (items or partition keys), or all.

        The consumer runs meanwhile, until replay has tried every record or is paused. A `dry_run` only counts them.
        """
        selection = select_keys(keys or None, self._router.dependencies.table.get_key_types(), self._router.settings)
        client = RedeliveryClient(
            self._send_request,
            self._start_scheduled_run,
            self._read_budget,
            self._unmetered_store,
            self.clock,
            selection,
            new_event_ids,
        )

        def run_client() -> RedeliveryReport:
            plan = client.plan(since, may_attach=not dry_run)
            if dry_run or not (plan.record_count or plan.is_attached):
                return plan
            return client.execute(plan, concurrency_limit=self._concurrency_limit)

        with self._patch_environment():
            future = self.clock.run_in_background(run_client)
            while not future.done():
                self.driver.run(_POLL_SECONDS)
        return future.result()

    def _read_budget(self) -> MappingBudget:
        mapping, start = self._config.mapping, self.clock.now() - 60 * LAG_WINDOW_MINUTES
        ages = (point.value / 1000 for point in self.metrics.series("IteratorAge") if point.time >= start)
        return MappingBudget(mapping.retry_attempts, mapping.max_record_age, max(ages, default=0))

    def _send_request(self, request: requests.Action) -> dict[str, Any]:
        return self._invoke_replay_function(requests.to_event(request))

    def _start_scheduled_run(self) -> None:
        self.clock.start(lambda: self.replay_function(requests.to_event(requests.Scheduled())))

    def load(self, path: str | PathLike[str]) -> None:
        """Write to the table the changes in `path`, a file from `resilient-stream export`."""
        for dead_letter in read_export(path):
            self.table.apply_record(dead_letter.record)

    def _patch_environment(self) -> AbstractContextManager[object]:
        variables = {name: value for name, value in self._config.environment.items() if name not in os.environ}
        variables |= self._environment
        return patch.dict(os.environ, variables) if variables else nullcontext()

    def _invoke_mapped_function(self, event: dict[str, Any]) -> Outcome:
        function = self.function if self.faults.relay_bypassed else self.relay_function or self.function
        if self.faults.redelivering:
            function(deepcopy(event))
        return function(event)

    def _handle_replay_event(self, event: Any, context: LambdaContext) -> Any:
        if self.faults.replay_failing:
            raise RuntimeError("The replay function failed because faults.replay_failing is set.")
        if self._is_removed:
            raise RuntimeError("The deployed template has no consumer, so there is no replay function.")
        is_edit = isinstance(requests.parse_request(event), requests.ReplaceRecord)
        return self._router.handle(event, context.get_remaining_time_in_millis() / 1000, may_supply_records=is_edit)

    def _on_failure(self, failure: Failure) -> None:
        if self.faults.destination_down:
            raise DestinationUnavailable
        if failure.key:
            self._failure_source.put_object(failure.key, json.dumps(failure.document).encode())
        self._queue.enqueue_failure(failure)
        self._start_intake()

    def _start_intake(self) -> None:
        self._intake_tasks = self._list_intake_tasks()
        has_work = self._queue.has_visible_messages and self._has_intake
        if has_work and len(self._intake_tasks) < _INTAKE_CONCURRENCY:
            self._intake_tasks.append(self.clock.start(lambda: self._queue.deliver_messages(self.replay_function)))

    def _list_intake_tasks(self) -> list[Task]:
        return [task for task in self._intake_tasks if not task.is_finished]

    def _start_replay_later(self) -> None:
        self._queue.enqueue_replay_trigger()
        self.driver.at(self.clock.now() + REPLAY_TRIGGER_SECONDS, self._start_intake)

    def _schedule_tick(self) -> None:
        tick_count = (self.clock.now() - self._started_at) // _TICK_SECONDS + 1
        self.driver.at(self._started_at + tick_count * _TICK_SECONDS, self._on_tick)

    def _on_tick(self) -> None:
        self._start_intake()
        for name, value in self._queue.compute_metrics().items():
            self.metrics.put("AWS/SQS", name, {"QueueName": self._config.replay.queue_url}, self.clock.now(), value)
        if not (self.faults.schedule_stopped or self._is_removed):
            self._start_scheduled_run()
        self._schedule_tick()

    def _select_parked(self, item_ids: Sequence[str]) -> list[DeadLetterSummary]:
        parked = self.parked
        if unknown_ids := [item_id for item_id in item_ids if item_id not in parked]:
            raise ValueError(f"{unknown_ids} is not parked. Call `run` first, and pass keys of `parked`.")
        return [parked[item_id] for item_id in item_ids or parked]

    def _run_action(
        self, summaries: list[DeadLetterSummary], build_action: Callable[[list[DeadLetterSummary]], requests.Action]
    ) -> dict[str, str]:
        """Repeat the request for the items that an automatic attempt had leased."""
        statuses: dict[str, str] = {}
        while True:
            response = self._invoke_replay_function(requests.to_event(build_action(summaries)))
            if "invalid_edit" in response:
                raise ValueError(response["invalid_edit"])
            outcomes = response["outcomes"]
            statuses |= {summary.item_id: outcomes[summary.sequence_id]["status"] for summary in summaries}
            busy_summaries = (summary for summary in summaries if statuses[summary.item_id] == "busy")
            summaries = [summary for summary in busy_summaries if self._wait_for_release(summary.sequence_id)]
            if not summaries:
                return statuses

    def _wait_for_release(self, sequence_id: str) -> bool:
        """Return False if no running invocation will release the lease. No new batch or scheduled run starts."""
        store, clock = self._unmetered_store, self.clock
        with self._patch_environment():
            while (state := store.read_states([sequence_id]).get(sequence_id)) and state.is_leased(clock.now()):
                if get_running_until(state) or clock.get_next_wakeup_time() == math.inf:
                    return False
                clock.wait_for_any((), _POLL_SECONDS)
        return True

    def _invoke_replay_function(self, event: dict[str, Any]) -> dict[str, Any]:
        with self._patch_environment():
            kind, payload = self.replay_function(event)
        if kind != "returned":
            raise payload if kind == "error" else RuntimeError(f"The replay function did not return: {kind}.")
        return dict(payload)
