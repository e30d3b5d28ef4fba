"""Print the report of a rescue."""

from __future__ import annotations

from itertools import islice
from typing import Any

from ...operations import LostRange, Rescue
from ...operations.rescuing.sources import VISIBILITY_TIMEOUT_SECONDS
from ...terminal_text import format_count, format_duration, format_timestamp
from ..console import print_json_stream, print_line, print_table
from ..options import Target

_MAX_ROWS_SHOWN = 20
_JSON_KEYS = ("messages", "safe", "deleted", "new_records", "bystanders", "unseen", "tables", "other_tables")


def print_rescue(target: Target, report: Rescue, output_path: str | None) -> None:
    if target.as_json:
        print_json_stream(
            {key: getattr(report, key) for key in (*_JSON_KEYS, "is_complete")},
            lost=map(_serialize_lost_range, report.lost),
            unreadable=({"message": message_id, "problem": problem} for message_id, problem in report.unreadable),
        )
        return
    location = f"in {output_path}" if output_path else "as dead letters"
    counts = f"Of {format_count(report.messages, 'message')}, {report.safe:,} saved, {report.deleted:,} deleted."
    print_line(f"Saved {format_count(report.new_records, 'new record')} {location}. {counts}", "bold")
    if report.bystanders:
        print_line(f"  {report.bystanders:,} records were between abandoned ones, and may have been delivered already.")
    if len(report.tables) > 1:
        print_line(f"  The file mixes the tables {', '.join(report.tables)}. For the test kit, pass --table.")
    for table, count in report.other_tables.items():
        print_line(f"  Skipped {format_count(count, 'message')} about the table {table}.")
    if report.unseen:
        hint = f"Retry in {format_duration(VISIBILITY_TIMEOUT_SECONDS)}; for over 100,000 messages, with --delete."
        print_line(f"  About {format_count(report.unseen, 'message')} could not be read, as after a killed run. {hint}")
    if report.unreadable:
        print_line(f"Skipped {format_count(len(report.unreadable), 'message')} with no failure record.", "yellow")
        print_table(("Message", "Problem"), islice(report.unreadable, _MAX_ROWS_SHOWN))
    if report.lost:
        print_line(f"Lost: the stream no longer has all of {format_count(len(report.lost), 'range')}.", "red")
        headings = ("Table", "Written from", "To", "Records", "Saved", "Sequence numbers")
        print_table(headings, map(_build_lost_range_row, islice(report.lost, _MAX_ROWS_SHOWN)))
        print_line("  Their messages were not deleted. Repair the sink from the table, or from a backup of that time.")
    if max(len(report.lost), len(report.unreadable)) > _MAX_ROWS_SHOWN:
        print_line("  --json lists them all.")
    if report.new_records and not output_path:
        print_line(f"For the next step, run: {target.format_command('status')}")


def _serialize_lost_range(lost: LostRange) -> dict[str, Any]:
    return lost._asdict() | {key: format_timestamp(getattr(lost, key)) for key in ("first_arrival", "last_arrival")}


def _build_lost_range_row(lost: LostRange) -> tuple[object, ...]:
    timestamps = (format_timestamp(timestamp) or "unknown" for timestamp in (lost.first_arrival, lost.last_arrival))
    return lost.table, *timestamps, lost.records, lost.found, f"{lost.first} to {lost.last}"
