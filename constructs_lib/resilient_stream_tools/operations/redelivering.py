"""Deliver a period of the stream again."""

from __future__ import annotations

import time
from collections.abc import Iterable
from functools import partial

from resilient_stream_runtime.clock import Clock
from resilient_stream_runtime.replay.stream_redelivery.scanner import InvalidRedelivery

from ..key_selection import Key, select_keys
from ..redelivery.client import RedeliveryClient, ReportCallback
from ..redelivery.estimates import LAG_WINDOW_MINUTES, MappingBudget
from ..redelivery.report import RedeliveryReport
from .consumer import Consumer
from .errors import BadRequest
from .metric_series import Query, read_metrics


def redeliver(
    consumer: Consumer,
    *,
    since: float,
    keys: Iterable[Key] | None = None,
    new_event_ids: bool = False,
    dry_run: bool = False,
    on_plan: ReportCallback = lambda _plan: None,
    on_progress: ReportCallback = lambda _report: None,
) -> RedeliveryReport:
    """Deliver the changes from `since` (epoch seconds) again, for all keys or for `keys` (items or partition keys).

    `on_plan` receives the count and the estimates before anything is written, and can raise to cancel. The plan is
    returned for a `dry_run`, and if no record matches. Otherwise this blocks until replay has tried every record, is
    paused, or stalls. The redelivery continues if the caller exits, and the same call then attaches to it.
    """
    key_types = consumer.table.get_key_types()
    try:
        selection = select_keys(keys, key_types, consumer.settings)
    except ValueError as error:
        raise BadRequest(str(error)) from None
    client = RedeliveryClient(
        consumer.request,
        consumer.start_replay,
        partial(_read_budget, consumer),
        consumer.store,
        Clock(),
        selection,
        new_event_ids,
        on_progress,
    )
    try:
        plan = client.plan(since, may_attach=not dry_run)
    except InvalidRedelivery as error:
        raise BadRequest(str(error)) from None
    if dry_run or not (plan.record_count or plan.is_attached):
        return plan
    on_plan(plan)
    return client.execute(plan, consumer.account.caller_arn, consumer.account.read_concurrency_limit())


def _read_budget(consumer: Consumer) -> MappingBudget:
    account, relay = consumer.account, consumer.settings.relay
    mapping = account.lambda_.get_event_source_mapping(UUID=consumer.settings.mapping_id)
    ages = read_metrics(account, [Query("IteratorAge", relay)], time.time(), LAG_WINDOW_MINUTES)[relay]["IteratorAge"]
    retry_attempts, max_age = mapping.get("MaximumRetryAttempts", -1), mapping.get("MaximumRecordAgeInSeconds", -1)
    return MappingBudget(
        None if retry_attempts < 0 else retry_attempts,
        None if max_age < 0 else max_age,
        lag_seconds=max(ages.values(), default=0) / 1000,
    )
