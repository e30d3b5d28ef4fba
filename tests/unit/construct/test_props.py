"""Type checks are derived from a signature's annotations."""

import re
from collections.abc import Sequence
from datetime import datetime

import pytest
from aws_cdk import Duration
from aws_cdk import aws_events as events
from aws_cdk import aws_lambda as lambda_

from resilient_stream_consumer import Delivery
from resilient_stream_consumer.validation.props import Props, parse_props
from tests.support import apps


def configure_example(
    *,
    start_time: datetime | None = None,
    rate: float = 1,
    delays: Sequence[Duration] | None = None,
    runtime: lambda_.Runtime | None = None,
    schedule: events.Schedule | None = None,
    delivery: Delivery = Delivery.EVERY_CHANGE,
):
    pass


def parse_example(**arguments):
    return parse_props(apps.create_stack(), configure_example, configure_example.__kwdefaults__ | arguments)


@pytest.mark.parametrize(
    ("name", "value", "expected"),
    [
        ("start_time", "2026-01-01", "a datetime"),
        ("rate", True, "a number"),
        ("rate", None, "a number"),
        ("delays", [5], "a list in which each is a Duration"),
        ("runtime", "python3.14", "a lambda_.Runtime"),
        ("schedule", "rate(1 day)", "an events.Schedule"),
    ],
)
def test_a_value_that_does_not_match_its_annotation_is_rejected(name, value, expected):
    with pytest.raises(ValueError, match=re.escape(f"Shop: {name} is {value!r}, but must be {expected}")):
        parse_example(**{name: value})


def test_valid_arguments_become_attributes_and_strings_become_enum_members():
    props = parse_example(start_time=datetime(2026, 1, 1), delivery="LATEST_STATE")
    assert (props.start_time, props.rate, props.delays) == (datetime(2026, 1, 1), 1, None)
    assert props.delivery is Delivery.LATEST_STATE


def test_defaults_replace_none_but_not_other_false_values():
    props = Props(enabled=False, retry_attempts=0, batch_size=None)
    expected = Props(enabled=False, retry_attempts=0, batch_size=100)
    assert props.with_defaults(enabled=True, retry_attempts=5, batch_size=100) == expected
