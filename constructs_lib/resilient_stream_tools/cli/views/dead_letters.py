"""Select the items that have dead letters, and print them."""

from __future__ import annotations

import time
from collections.abc import Iterable
from itertools import islice
from typing import Any

from resilient_stream_runtime.model.errors import Cause
from resilient_stream_runtime.model.item_ids import compute_key_digest
from resilient_stream_runtime.model.record import StreamRecord
from resilient_stream_runtime.model.values import Image, JsonObject, decode_image, to_json

from ...exports import serialize_cause
from ...operations import Choice, Consumer, DeadLetterSummary, Detail, LetterDetail, Selection
from ...operations.spool import Spool
from ...terminal_text import format_count, format_duration, format_timestamp
from ..console import print_error, print_field, print_json, print_json_stream, print_line, print_table, show_progress
from ..options import Target
from .results import UNVERIFIED_REASON

_MAX_IMAGE_LENGTH = 2000
_MAX_ITEMS_PREVIEWED = 10


def select_items(target: Target, consumer: Consumer, selection: Selection, limit: int | None) -> Choice:
    """Return `consumer.oldest(selection, limit)`, and report an empty result or unmatched keys on standard error."""
    with show_progress("Reading the store") as set_progress:
        matches = consumer.oldest(selection, limit, set_progress)
    for key in matches.unmatched:
        print_error(f"There is no dead letter with the key {key}")
    if matches.unmatched or not matches.items:
        prefix = "" if matches.unmatched else "No dead letter matches. "
        hint = f"{prefix}To list all dead letters, run: {target.format_command('list')}"
        print_error("There are no dead letters." if selection == Selection() else hint)
    return matches


def print_list(target: Target, items: Spool[DeadLetterSummary], limit: int) -> None:
    has_more = len(items) > limit
    if target.as_json:
        print_json_stream({"more": has_more}, items=map(_serialize_summary, islice(items, limit)))
    elif items:
        _print_summaries(islice(items, limit))
        prefix = "There are more: raise --limit, or filter. " if has_more else ""
        print_line(f"{prefix}For details: {target.format_command('show', '--key', next(iter(items)).item_id)}", "dim")


def print_preview(target: Target, items: Spool[DeadLetterSummary], *, unverified_count: int | None = None) -> None:
    """For a discard, `unverified_count` is the number of `items` that it would skip."""
    dead_letter_count = sum(item.letters for item in items)
    if target.as_json:
        discard_counts = {} if unverified_count is None else {"unverified": unverified_count}
        print_json_stream({"letters": dead_letter_count} | discard_counts, items=map(_serialize_summary, items))
        return
    _print_summaries(islice(items, _MAX_ITEMS_PREVIEWED))
    print_line(f"Selected {format_count(len(items), 'item')}, {format_count(dead_letter_count, 'dead letter')}.")
    if unverified_count:
        print_line(f"  {unverified_count:,} will be skipped: {UNVERIFIED_REASON}", "yellow")


def print_details(target: Target, details: Iterable[Detail]) -> None:
    if target.as_json:
        print_json(list(map(_serialize_detail, details)))
    else:
        for detail in details:
            _print_detail(detail)


def _serialize_summary(item: DeadLetterSummary) -> dict[str, Any]:
    return {
        "item_id": item.item_id,
        "key_digest": compute_key_digest(item.item_id),
        "keys": item.keys,
        "is_collection": item.is_collection,
        "letters": item.letters,
        "held": item.held,
        "kept": item.kept,
        "since": format_timestamp(item.since),
        "attempts": item.attempts,
        "next_attempt": format_timestamp(item.next_attempt),
        "cause": serialize_cause(item.cause),
        "is_unverified": item.is_unverified,
        "setback": item.setback and serialize_cause(item.setback),
    }


def _serialize_detail(detail: Detail) -> dict[str, Any]:
    def serialize_entries(entries: list[LetterDetail]) -> list[dict[str, Any]]:
        return [entry._asdict() | {"cause": serialize_cause(entry.cause)} for entry in entries]

    entries = {"held_letters": serialize_entries(detail.held), "kept_letters": serialize_entries(detail.kept)}
    return _serialize_summary(detail.summary) | entries | ({"item": detail.item} if detail.is_item_known else {})


def _print_summaries(items: Iterable[DeadLetterSummary]) -> None:
    now = time.time()
    rows = (
        (item.item_id, item.letters, format_duration(now - item.since), item.attempts, _format_cause(item.cause))
        for item in items
    )
    print_table(("Item", "Letters", "Age", "Attempts", "Cause"), rows)


def _print_detail(detail: Detail) -> None:
    item, now = detail.summary, time.time()
    print_line(f"{item.item_id} (every item with this partition key)" if item.is_collection else item.item_id, "bold")
    print_field("Cause", f"{item.cause.type}: {item.cause.message} ({item.cause.kind})", "red")
    if item.is_unverified:
        print_field("", "unverified: the record may be healthy, since it was not tried alone or failed in an outage")
    if item.setback:
        print_field("Last attempt", _format_cause(item.setback), "yellow")
    print_field("Parked", f"{format_timestamp(item.since)}, {format_duration(now - item.since)} ago")
    print_field("Attempts", f"{item.attempts} by replay; {_format_schedule(item, now)}")
    for index, entry in enumerate(detail.held):
        print_field("Held behind" if index else "Record", _format_record(entry.record))
    for entry in detail.kept:
        staleness = {True: " (may have been overtaken)", False: " (still current)", None: ""}[entry.overtaken]
        print_field("Abandoned", _format_record(entry.record) + staleness)
    if omitted_count := item.held + item.kept - len(detail.held) - len(detail.kept):
        print_field("", f"and {omitted_count:,} more; raise --limit, or use `export`")
    if item.keys:
        absence = "not in the table" if detail.is_item_known else "unknown, because the source table cannot be read"
        print_field("Current item", _format_image(detail.item) if detail.item else absence)
    if item.cause.traceback:
        print_line()
        for line in item.cause.traceback.split("\n"):
            print_line(f"  {line}", "dim")


def _format_schedule(item: DeadLetterSummary, now: float) -> str:
    if item.running_until and item.running_until > now:
        return f"leased until {format_timestamp(item.running_until)}, because an invocation may still be running"
    if item.is_leased and not item.running_until:
        return "one is in progress"
    due_at = item.next_attempt
    return "waits for an operator" if due_at is None else f"next in {format_duration(due_at - now)}"


def _format_cause(cause: Cause) -> str:
    message = " ".join(cause.message.split())[:120]
    return f"{cause.type}: {message}" if message else cause.type


def _format_record(record: JsonObject) -> str:
    if "eventName" not in record:
        return _truncate_text(to_json(record))
    change = StreamRecord(record)
    return (
        f"{change.event_name} at {format_timestamp(change.created_at)} {_format_image(change.new_image or change.keys)}"
    )


def _format_image(image: Image) -> str:
    return _truncate_text(to_json(decode_image(image)))


def _truncate_text(text: str) -> str:
    return text if len(text) <= _MAX_IMAGE_LENGTH else f"{text[:_MAX_IMAGE_LENGTH]}… (--json has all of it)"
