"""`start_time` is rejected if it could skip undelivered records, and is otherwise added to every filter."""

import json
from datetime import UTC, datetime, timedelta, timezone

import pytest
from aws_cdk import CfnParameter
from aws_cdk import aws_lambda as lambda_

from resilient_stream_runtime.model.filters import compile_filters
from resilient_stream_tools.testing import stream_record
from tests.support import apps

START_TIME = datetime(2026, 3, 1, 14, 0, 45, tzinfo=timezone(timedelta(hours=2)))
START_MINUTE = datetime(2026, 3, 1, 12, tzinfo=UTC).timestamp()
NOW = datetime.now(UTC).replace(microsecond=0)


def build_filters(*patterns):
    return [{"pattern": json.dumps(pattern, separators=(",", ":"))} for pattern in patterns]


@pytest.mark.parametrize(
    ("props", "expected_message"),
    [
        ({"start_time": datetime(2026, 3, 1)}, "no time zone. Add one: tzinfo=UTC"),
        ({"start_time": NOW - timedelta(minutes=5, microseconds=1)}, "Pass a constant"),
        ({"start_time": NOW + timedelta(hours=2)}, "in the future"),
        ({"starting_position": lambda_.StartingPosition.LATEST}, "Omit starting_position"),
        ({"adopt_existing_mapping": True}, "keeps its position.*Omit start_time"),
        ({"filters": build_filters({"dynamodb": {"ApproximateCreationDateTime": [1]}})}, "as start_time does"),
        (
            {"filters": build_filters({"$or": [{"eventID": ["1"]}, {"dynamodb.ApproximateCreationDateTime": [1]}]})},
            "as start_time does",
        ),
        ({"filters": build_filters({"eventID": ["x" * 4050]})}, "with start_time.*Shorten it to 4096"),
    ],
)
def test_an_unsafe_start_time_is_rejected(props, expected_message):
    with pytest.raises(ValueError, match=expected_message):
        apps.create_consumer(apps.create_stack(), **{"start_time": START_TIME, **props})


def test_a_filter_that_is_a_token_is_rejected():
    stack = apps.create_stack()
    filters = [{"pattern": CfnParameter(stack, "Pattern").value_as_string}]
    with pytest.raises(ValueError, match="none may be a token"):
        apps.create_consumer(stack, start_time=START_TIME, filters=filters)


@pytest.fixture(scope="module")
def consumers():
    stack = apps.create_stack()
    filters = build_filters(
        {"eventName": ["REMOVE"]},
        {"dynamodb.Keys.id.S": ["dotted"]},
        {"dynamodb": {"Keys": {"id": {"S": [CfnParameter(stack, "Id").value_as_string]}}}},
        {"$or": [{"dynamodb": {"Keys": {"id": {"S": ["branch"]}}}}, {"eventName": ["MODIFY"]}]},
    )
    old = apps.create_consumer(stack, "Old", start_time=START_TIME, filters=filters)
    apps.create_consumer(stack, "Recent", start_time=NOW - timedelta(hours=23))
    return apps.SynthesizedStack(stack), old


def test_each_filter_matches_from_the_minute_of_start_time(consumers):
    synthesized, consumer = consumers
    filters = synthesized[consumer.event_source_mapping]["FilterCriteria"]["Filters"]
    matches = compile_filters([apps.to_text(entry["Pattern"]) for entry in filters])

    def is_delivered(item_id, created_at):
        record = stream_record({"id": item_id}, new={})
        record["dynamodb"]["ApproximateCreationDateTime"] = created_at
        return matches(record)

    assert len(filters) == 4
    for item_id in ("dotted", "<Id>", "branch"):
        assert (is_delivered(item_id, START_MINUTE - 1), is_delivered(item_id, START_MINUTE)) == (False, True)
    assert not is_delivered("other", START_MINUTE)


def test_synthesis_warns_only_while_start_time_can_skip_a_record_of_the_stream(consumers):
    [warning] = apps.list_warnings(consumers[0].stack)
    assert (NOW - timedelta(hours=23)).isoformat() in warning
    assert "moving it later also skips its unread records" in warning


def test_removing_start_time_keeps_the_mapping_and_therefore_its_position(consumers):
    def read_mapping(synthesized, consumer):
        mapping = consumer.event_source_mapping
        return synthesized.get_logical_id(mapping), synthesized[mapping] | {"FilterCriteria": None}

    stack = apps.create_stack()
    consumer = apps.create_consumer(stack, "Old")
    assert read_mapping(apps.SynthesizedStack(stack), consumer) == read_mapping(*consumers)
