"""Read the status of every consumer, with requests that many consumers share. No function is invoked."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import boto3

from resilient_stream_rules.alarm_advice import parse_alarm_description
from resilient_stream_runtime.clock import Clock

from ..account import Account
from ..consumer import Consumer
from ..errors import EXPECTED_ERRORS
from ..health_checks import (
    MISSING_MAPPING_STATE,
    RECENT_MINUTES,
    build_health,
    count_queued_batches,
    list_metric_queries,
)
from ..metric_series import Metrics, read_metrics
from ..store_state import StoreState, read_store_state
from .listing import CONCURRENCY, MAX_ATTEMPTS, ListedConsumer, list_consumers
from .prefetch import open_stores
from .ranking import ConsumerStatus, build_status, compute_sort_key

T = TypeVar("T")


def read_fleet_status(*, session: boto3.Session | None = None, endpoint_url: str | None = None) -> list[ConsumerStatus]:
    """Return the status of every consumer, worst first. Raises only if the stacks or functions cannot be listed."""
    return FleetReader(Account(session, endpoint_url, MAX_ATTEMPTS)).read_statuses()


class FleetReader:
    def __init__(self, account: Account) -> None:
        self._account = account
        self._shared_errors: list[str] = []
        self._mappings: dict[str, Any] | None = None  # By UUID.
        self._firing_alarms: Mapping[str, list[str]] = {}  # By consumer name.

    def read_statuses(self) -> list[ConsumerStatus]:
        account = self._account
        _ = account.lambda_  # Two threads must share this client, which has the rate limit.
        with ThreadPoolExecutor(2) as pool:
            mappings = pool.submit(self._try_read, "the mappings", self._list_mappings)
            alarms = pool.submit(self._try_read, "the alarms", self._list_firing_alarms)
            fleet = list_consumers(account)
            self._mappings, self._firing_alarms = mappings.result(), alarms.result() or {}

            now, consumers = time.time(), [entry.consumer for entry in fleet if entry.consumer and not entry.error]
            pending_metrics = pool.submit(self._read_metrics, consumers, now)
            store_states = self._read_store_states(consumers, now)
            metrics = pending_metrics.result()

        def build(entry: ListedConsumer) -> ConsumerStatus:
            state = store_states.get(entry.consumer, entry.error) if entry.consumer else entry.error
            return self._build_status(entry, state, metrics, now)

        return sorted(Clock().map_concurrently(build, fleet, CONCURRENCY), key=compute_sort_key)

    def _try_read(self, subject: str, read: Callable[[], T]) -> T | None:
        try:
            return read()
        except EXPECTED_ERRORS as error:
            self._shared_errors.append(f"Cannot read {subject}: {error}")
            return None

    def _list_mappings(self) -> dict[str, Any]:
        paginator = self._account.lambda_.get_paginator("list_event_source_mappings")
        mappings = paginator.paginate(PaginationConfig={"PageSize": 100}).search("EventSourceMappings")
        return {mapping["UUID"]: mapping for mapping in mappings}

    def _list_firing_alarms(self) -> dict[str, list[str]]:
        """The description identifies an alarm, because its physical name would cost a request per stack."""
        paginator, names = self._account.cloudwatch.get_paginator("describe_alarms"), defaultdict(list)
        for alarm in paginator.paginate(StateValue="ALARM", PaginationConfig={"PageSize": 100}).search("MetricAlarms"):
            name, consumer_name = parse_alarm_description(alarm.get("AlarmDescription", ""))
            names[consumer_name].append(name)
        return names

    def _get_mapping(self, consumer: Consumer) -> Any:
        if self._mappings is None:
            return {"State": "Unknown"}
        return self._mappings.get(consumer.settings.mapping_id, {"State": MISSING_MAPPING_STATE})

    def _read_metrics(self, consumers: list[Consumer], now: float) -> Mapping[str, Metrics]:
        queries = [query for each in consumers for query in list_metric_queries(each, self._get_mapping(each))]
        metrics = self._try_read("the metrics", lambda: read_metrics(self._account, queries, now, RECENT_MINUTES))
        return metrics or {query.resource: defaultdict(dict) for query in queries}

    def _read_store_states(self, consumers: list[Consumer], now: float) -> dict[Consumer, StoreState | str]:
        """Return each consumer's state, or an error message. A backlog takes a Scan, which cannot be batched."""
        stores = open_stores(self._account.dynamodb, (consumer.settings.store for consumer in consumers))

        def read_state(consumer: Consumer) -> StoreState | str:
            store, has_alarm = stores[consumer.settings.store], consumer.name in self._firing_alarms
            try:
                return read_store_state(store, now, should_read_gate=has_alarm)
            except EXPECTED_ERRORS as error:
                return f"Cannot read its store: {error}"

        return dict(zip(consumers, Clock().map_concurrently(read_state, consumers, CONCURRENCY), strict=True))

    def _build_status(
        self, entry: ListedConsumer, store_state: StoreState | str, metrics: Mapping[str, Metrics], now: float
    ) -> ConsumerStatus:
        consumer, errors = entry.consumer, sorted(self._shared_errors)
        if consumer is None or isinstance(store_state, str):
            return build_status(entry.name, entry.stack, None, [str(store_state)])
        firing_alarms = self._firing_alarms.get(consumer.name, [])
        health = build_health(consumer, self._get_mapping(consumer), metrics, firing_alarms, store_state, now)
        try:
            health = health._replace(queued_batches=count_queued_batches(consumer, metrics, firing_alarms))
        except EXPECTED_ERRORS as error:
            errors.append(f"Cannot read its queue: {error}")
        return build_status(entry.name, entry.stack, health, errors)
