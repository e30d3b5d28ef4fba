"""The forms of `--since`, in a time zone with daylight saving time."""

import time
from datetime import datetime

import pytest

from resilient_stream_tools.cli.times import InvalidTime, format_instant, parse_time

NOW = "2027-01-10T12:00+01:00"


@pytest.fixture(autouse=True)
def set_berlin_time_zone(monkeypatch):
    with monkeypatch.context() as context:
        context.setenv("TZ", "CET-1CEST,M3.5.0,M10.5.0/3")
        time.tzset()
        yield
    time.tzset()


def to_timestamp(text):
    return datetime.fromisoformat(text).timestamp()


@pytest.mark.parametrize(
    ("text", "now", "expected"),
    [
        ("10:00", NOW, "2027-01-10T09:00Z"),
        ("9:05:30", NOW, "2027-01-10T08:05:30Z"),
        ("12:00", NOW, "2027-01-10T11:00Z"),
        ("12:01", NOW, "2027-01-09T11:01Z"),
        ("2h", NOW, "2027-01-10T09:00Z"),
        (" 2H  ago ", NOW, "2027-01-10T09:00Z"),
        ("90m", NOW, "2027-01-10T09:30Z"),
        ("1h30m", NOW, "2027-01-10T09:30Z"),
        ("1.5h", NOW, "2027-01-10T09:30Z"),
        ("1 hour 30 minutes ago", NOW, "2027-01-10T09:30Z"),
        ("2027-01-10T10:00", NOW, "2027-01-10T09:00Z"),
        ("2027-01-10 10:00:00", NOW, "2027-01-10T09:00Z"),
        ("2027-01-10", NOW, "2027-01-09T23:00Z"),
        ("2027-01-10t10:00z", NOW, "2027-01-10T10:00Z"),
        ("20270110T100000-0500", NOW, "2027-01-10T15:00Z"),
        ("13:00", "2027-03-28T12:00+02:00", "2027-03-27T12:00Z"),  # Yesterday had another offset.
        ("02:30", "2027-03-28T01:00+01:00", "2027-03-27T01:30Z"),  # Today will skip that time.
        ("02:30", "2027-10-31T02:45+02:00", "2027-10-31T00:30Z"),  # Its repetition is in the future.
    ],
)
def test_a_time_is_parsed(text, now, expected):
    assert parse_time(text, to_timestamp(now)) == to_timestamp(expected)


@pytest.mark.parametrize(
    "text",
    [
        "",
        "2",
        "ago",
        "-2h",
        "2ms",
        "1h30",
        "24:00",
        "10:60",
        "10am",
        "yesterday",
        "1800000000",
        "2027-13-01",
        "9" * 30 + "h",
    ],
)
def test_anything_else_is_rejected_with_examples(text):
    with pytest.raises(InvalidTime, match=r"is not a valid time. Use a form such as 10:00"):
        parse_time(text, to_timestamp(NOW))


@pytest.mark.parametrize(
    ("text", "now", "message"),
    [
        ("02:30", "2027-10-31T09:00+01:00", r"ambiguous.*02:30:00\+02:00 or 2027-10-31T02:30:00\+01:00"),
        ("2027-10-31T02:30", "2027-10-31T09:00+01:00", "ambiguous"),
        ("02:30", "2027-03-28T09:00+02:00", r"does not exist.*01:30:00\+01:00 or 2027-03-28T03:30:00\+02:00"),
    ],
)
def test_a_time_that_the_clocks_repeat_or_skip_is_rejected_with_both_readings(text, now, message):
    with pytest.raises(InvalidTime, match=message):
        parse_time(text, to_timestamp(now))


def test_an_instant_is_shown_in_local_time_and_utc():
    assert format_instant(to_timestamp(NOW)) == "2027-01-10 12:00:00 CET local time (2027-01-10T11:00:00Z)"
