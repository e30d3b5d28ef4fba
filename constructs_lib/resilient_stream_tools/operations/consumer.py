"""A deployed consumer. Reads access its store directly, and every write goes through its replay function."""

from __future__ import annotations

import json
import math
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from itertools import islice
from typing import Any

from botocore.exceptions import BotoCoreError, ClientError

from resilient_stream_runtime.aws.clients import get_error_code
from resilient_stream_runtime.aws.dynamodb import DynamoDbBackend, DynamoDbTable
from resilient_stream_runtime.clock import Clock
from resilient_stream_runtime.model.chunks import chunk_by_count
from resilient_stream_runtime.model.errors import Cause
from resilient_stream_runtime.model.item_filter import ItemFilter
from resilient_stream_runtime.ports import SourceTable
from resilient_stream_runtime.replay import requests
from resilient_stream_runtime.replay.commands.record_replacer import NO_RECORD_MESSAGE
from resilient_stream_runtime.replay.outcomes import Outcome, Status
from resilient_stream_runtime.settings import REPLAY_VARIABLE, SUPPLY_QUALIFIER, ReplaySettings, parse_settings
from resilient_stream_runtime.store import DeadLetterStore

from ..edited_records import EditedRecord, load_edited_record
from ..summary import DeadLetterSummary
from .account import Account
from .errors import BadRequest, OperationError
from .results import Results
from .selection import Choice, Selection, SequenceQuery
from .spool import Spool

# Requests are small, so that progress is visible and Ctrl-C takes effect quickly.
_ITEMS_PER_REQUEST = 400
_ITEMS_PER_WHILE_FAILING_REQUEST = 40
_SECONDS_PER_REQUEST = 5
_OPERATOR_ERROR_TYPES = ("InvalidPause", "InvalidRedelivery")
_FIRST_PAGE_SIZE = 128  # In interactive use, the latency of a second request matters more than the read cost.


class Consumer:
    def __init__(self, account: Account, name: str, replay_function: str, physical_ids: Mapping[str, str]) -> None:
        self.account = account
        self.name = name
        self.replay_function = replay_function
        self.physical_ids = physical_ids

    @cached_property
    def _configuration(self) -> Mapping[str, Any]:
        function = self.account.lambda_.get_function_configuration(FunctionName=self.replay_function)
        environment = function.get("Environment", {})
        if REPLAY_VARIABLE not in environment.get("Variables", {}):
            reason = environment.get("Error", {}).get("Message", f"{REPLAY_VARIABLE} is not set. Redeploy the stack.")
            raise OperationError(f"Cannot read the settings of {self.replay_function}: {reason}")
        return function

    @cached_property
    def settings(self) -> ReplaySettings:
        return parse_settings(ReplaySettings, self._configuration["Environment"]["Variables"][REPLAY_VARIABLE])

    @cached_property
    def item_filter(self) -> ItemFilter | None:
        return ItemFilter.from_environment(self._configuration["Environment"]["Variables"])

    @property
    def replay_log_group(self) -> str:
        return str(self._configuration.get("LoggingConfig", {}).get("LogGroup", ""))

    @cached_property
    def store(self) -> DeadLetterStore:
        backend = DynamoDbBackend(self.account.dynamodb, self.settings.store, Clock(), first_page_size=_FIRST_PAGE_SIZE)
        return DeadLetterStore(backend, Clock())

    @cached_property
    def table(self) -> SourceTable:
        return DynamoDbTable(self.account.dynamodb, self.settings.table, Clock())

    @property
    def has_source_table(self) -> bool:
        """Whether the items of `table` can be read."""
        return True

    @property
    def stream_arn(self) -> str:
        return self.settings.stream_arn

    def items(self, selection: Selection | None = None) -> Iterator[DeadLetterSummary]:
        """Return a lazy, unordered iterator of the items and collections with dead letters that match `selection`."""
        return SequenceQuery(self.store, self.table, selection or Selection()).iter_summaries()

    def oldest(
        self, selection: Selection, limit: int | None = None, on_progress: Callable[[int], object] = lambda _count: None
    ) -> Choice:
        """Return up to `limit` matches of `selection`, oldest first. `on_progress` receives the number scanned."""
        return SequenceQuery(self.store, self.table, selection).select_oldest(limit, on_progress)

    def replay(
        self,
        items: Iterable[DeadLetterSummary],
        *,
        rate: float | None = None,
        overtaken: bool = False,
        record: EditedRecord | None = None,
        on_progress: Callable[[Results], object] = lambda _results: None,
    ) -> Results:
        """Replay `items` now, at up to `rate` records per second.

        `overtaken` also sends changes that Lambda abandoned and that newer ones may have overtaken.
        `record`, an edited export or its path, first replaces the failing record of the only one of `items`.
        """
        rate = self.settings.records_per_second if rate is None else rate
        if not 0 < rate < math.inf:
            raise BadRequest(f"rate ({rate}) must be a finite, positive number of records per second.")
        results, next_request_at = Results(), time.monotonic()
        if record is not None:
            results.add(*self._replace_record(list(islice(items, 2)), record, rate, overtaken=overtaken))
            on_progress(results)
            return results
        for chunk in _iter_chunks(items, max(1, min(_ITEMS_PER_REQUEST, int(rate * _SECONDS_PER_REQUEST)))):
            time.sleep(max(0, next_request_at - time.monotonic()))
            next_request_at = time.monotonic() + len(chunk) / rate
            outcomes = self._request_outcomes(requests.ReplayNow([item.sequence_id for item in chunk], rate, overtaken))
            for item in chunk:
                results.add(item, outcomes[item.sequence_id])
            on_progress(results)
        return results

    def _replace_record(
        self, items: list[DeadLetterSummary], source: EditedRecord, rate: float, *, overtaken: bool
    ) -> tuple[DeadLetterSummary, Outcome]:
        if len(items) != 1:
            raise BadRequest(f"record needs exactly one item, but {'several are' if items else 'none is'} selected.")
        (item,) = items
        if not (item.held or item.kept):
            raise BadRequest(NO_RECORD_MESSAGE)
        try:
            record = load_edited_record(source)
        except ValueError as error:
            raise BadRequest(str(error)) from error
        if item.selected_item_ids:
            first = next(self.store.entries.iter_all(item.sequence_id), None)
            if first and first.record.item_id not in item.selected_item_ids:
                raise BadRequest(f"The selected item only waits. The failing record is that of {first.record.item_id}.")
        request = requests.ReplaceRecord(item.sequence_id, item.etag, record, rate, overtaken, self.account.caller_arn)
        try:
            return item, self._request_outcomes(request)[item.sequence_id]
        except ClientError as error:
            if "AccessDenied" not in get_error_code(error):
                raise
            raise OperationError(
                f"{error} (replacing a record also needs the construct's grant_supply_records(role))"
            ) from error

    def discard(
        self,
        items: Iterable[DeadLetterSummary],
        *,
        everything: bool = False,
        while_failing: bool = False,
        force: bool = False,
        on_progress: Callable[[Results], object] = lambda _results: None,
    ) -> Results:
        """Permanently drop the failing dead letter of each of `items`, which releases the changes held behind it.

        A dead letter needs `force` if the handler has not been seen to fail on it, or if an outage explains the
        failure. `everything` also drops the held changes, except that a delete is delivered with keys only.
        `while_failing` replays each dead letter in order, and drops it if it fails with the item's current cause.
        `selected_item_ids` limits a collection to those items.
        """
        if everything and while_failing:
            raise BadRequest("everything drops dead letters without replaying them, so it excludes while_failing.")
        results = Results()
        for chunk in _iter_chunks(items, _ITEMS_PER_WHILE_FAILING_REQUEST if while_failing else _ITEMS_PER_REQUEST):
            item_ids = {item.sequence_id: item.selected_item_ids for item in chunk if item.selected_item_ids}
            if while_failing:
                causes = {item.sequence_id: item.cause.label for item in chunk}
                outcomes = self._discard_while_failing(causes, item_ids, force=force)
            else:
                etags = {item.sequence_id: item.etag for item in chunk}
                request = requests.Discard(etags, everything, item_ids, self.account.caller_arn, force)
                outcomes = self._request_outcomes(request)
            for item in chunk:
                results.add(item, outcomes[item.sequence_id])
            on_progress(results)
        return results

    def _discard_while_failing(
        self, causes: dict[str, str], item_ids: Mapping[str, Any], *, force: bool
    ) -> dict[str, Outcome]:
        """Repeat the request while it drops dead letters, because one invocation may be too short for a sequence."""
        totals: dict[str, Outcome] = {}
        while causes:
            request = requests.DiscardWhileFailing(causes, item_ids, self.account.caller_arn, force)
            outcomes = self._request_outcomes(request)
            for sequence_id, outcome in outcomes.items():
                discarded = outcome.discarded + (totals[sequence_id].discarded if sequence_id in totals else 0)
                is_done = discarded and outcome.status in (Status.HEALED, Status.GONE)
                totals[sequence_id] = Outcome(Status.DISCARDED if is_done else outcome.status, outcome.cause, discarded)
            if not any(outcome.discarded for outcome in outcomes.values()):
                break
            causes = {key: causes[key] for key in causes if totals[key].status in (Status.DRAINING, Status.UNFINISHED)}
        return totals

    def pause(self, *, live: bool = False) -> None:
        """Stop automatic replay, and with `live` also live delivery and resync. Intake and `replay` continue."""
        if not live:
            self.request(requests.Pause())
            return
        was_paused = self.store.backlog.is_paused()
        self.request(requests.Pause(True, self.account.caller_arn, self.account.read_concurrency_limit()))
        if not self.store.gate.read().paused_at:  # An earlier release ignores `live`, and pauses only replay.
            if not was_paused:
                self.request(requests.Resume())
            raise OperationError(
                f"Live delivery of {self.name} is NOT paused: the deployed release does not support that, or it was "
                "resumed at once. Deploy this release, or disable the mapping for less than max_record_age."
            )

    def resume(self) -> None:
        """End any pause, and start replay."""
        self.request(requests.Resume())
        self.start_replay()

    def start_replay(self) -> None:
        """Start a scheduled run without waiting for it. If that fails, the schedule starts one within a minute."""
        with suppress(BotoCoreError, ClientError):
            event = json.dumps(requests.to_event(requests.Scheduled()))
            self.account.invoke_client.invoke(FunctionName=self.replay_function, InvocationType="Event", Payload=event)

    def _request_outcomes(self, request: requests.Action) -> dict[str, Outcome]:
        response = self.request(request)
        if "invalid_edit" in response:
            raise BadRequest(response["invalid_edit"])
        return {
            sequence_id: Outcome(Status(data["status"]), data["cause"] and Cause(**data["cause"]), data["discarded"])
            for sequence_id, data in response["outcomes"].items()
        }

    def request(self, request: requests.Action) -> Any:
        """Invoke the replay function with `request`, and return the parsed response."""
        qualifier = f":{SUPPLY_QUALIFIER}" if isinstance(request, requests.SupplyRequest) else ""
        response = self.account.invoke_client.invoke(
            FunctionName=self.replay_function + qualifier, Payload=json.dumps(requests.to_event(request))
        )
        payload = json.load(response["Payload"])
        if "FunctionError" in response:
            if payload.get("errorType") in _OPERATOR_ERROR_TYPES:
                raise BadRequest(payload["errorMessage"])
            reason = f"{payload.get('errorType')}: {payload.get('errorMessage')}"
            raise OperationError(f"The replay function {self.replay_function} failed ({reason}). See its log.")
        return payload


def _iter_chunks(items: Iterable[DeadLetterSummary], size: int) -> Iterator[list[DeadLetterSummary]]:
    # Replay moves sequences within the index, so a Scan that is still in progress could skip or repeat some.
    return chunk_by_count(items if isinstance(items, Spool) else Spool(items), size)
