"""The generator's options: their derivation from the construct, and the errors for bad values."""

import json
from datetime import UTC, datetime

import click
import pytest

from resilient_stream_consumer import ResilientStreamConsumer
from resilient_stream_consumer.template import run_template_command
from resilient_stream_consumer.template.prop_options import EXCLUDED_PROPS, PropOptions
from resilient_stream_consumer.validation.props import get_prop_types
from tests.support.generated_templates import FRAGMENT_OPTIONS, run_generator

INSERTS, DELETES = {"eventName": ["INSERT"]}, {"dynamodb": {"OldImage": {"city": {"S": ["Zürich"]}}}}


def add_future_props(*, max_records_per_second: float | None = None, end_time: datetime | None = None):
    """Stands for a later version of the construct.

    :param max_records_per_second: the rate limit until
        `end_time`. Default: none.
    :param end_time: when it ends. Default: never.
    """


def test_a_new_prop_gets_an_option_with_its_description():
    prop_options = PropOptions(add_future_props)
    command = click.Command("template", params=prop_options.create_options())
    context = command.make_context("template", ["--max-records-per-second=2.5", "--end-time=2030-01-31T12:00Z"])
    assert prop_options.build_props(None, context.params) == {
        "max_records_per_second": 2.5,
        "end_time": datetime(2030, 1, 31, 12, tzinfo=UTC),
    }
    assert command.params[0].help == "The rate limit until --end-time. Default: none."


def test_every_prop_is_excluded_or_has_an_option_with_help():
    help_by_name = {option.name: option.help for option in run_template_command.params}
    prop_names = get_prop_types(ResilientStreamConsumer.__init__).keys()
    assert set(EXCLUDED_PROPS) <= prop_names
    assert [name for name in prop_names if name not in EXCLUDED_PROPS and not help_by_name.get(name)] == []


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("--timeout 0", "--timeout in seconds is 0, but must be an integer from 1 to 900"),
        ("--timeout 20m", "Lower the --timeout, and --batch-size with it"),
        ("--id Default", "--id is Default"),
        ("--timeout 1.5", "'--timeout': '1.5' is not a duration"),
        ("--batch-size 0", "Error: --batch-size is 0, but must be an integer from 1 to 10000"),
        ("--replay-records-per-second nan", "--replay-records-per-second is nan"),
        (
            "--order-by PARTITION_KEY --parallelization-factor 2",
            "Omit --parallelization-factor, or pass --order-by ITEM.",
        ),
        ("--security-groups sg-12", "--security-groups cannot be used without --vpc. Pass --vpc too."),
        ("--resync", "Pass --delivery LATEST_STATE if"),
        ("--delivery LATEST_STATE --resync --resync-segments 0", "Error: --resync-segments is 0"),
        ("""--filters '{"batch_size": [1]}'""", '--filters[0] is {"batch_size":[1]}'),
        ("--filters missing.json", "'missing.json' is neither JSON nor a readable file"),
        ("--filters '{eventName: 1}'", "is not valid JSON"),
        ("--filters []", "must have one or more patterns"),
        ("--start-time 2025-01-01T00:00", "must be an ISO 8601 time with a UTC offset"),
        ("--resync-segments 2", "--resync-segments needs --resync"),
        ("--vpc vpc-12", "--vpc needs --vpc-subnets"),
        ("--fragment --stream Orders", "--fragment needs --function and --alarm-topic"),
        ("--adopt-mapping Old", "--adopt-mapping needs --fragment and --starting-position"),
        (
            f"{FRAGMENT_OPTIONS} --adopt-mapping Old --starting-position TRIM_HORIZON --start-time 2025-01-01T00:00Z",
            "Omit --start-time.",
        ),
        ("--inline --code-bucket Code", "Omit one."),
        ("--id my-consumer", "must have 1 to 32 letters and digits"),
        ("--stream arn:aws:dynamodb:us-east-1:123456789012:table/orders", "must be the ARN of a DynamoDB stream"),
        ("""--function '{"Ref": "Indexer"}'""", "needs --fragment"),
        ("--encryption-key StreamArn", "The parameter StreamArn would have two meanings"),
    ],
)
def test_a_bad_value_is_reported_by_its_option_and_nothing_is_written(tmp_path, options, expected):
    assert expected in run_generator(tmp_path / "consumer.json", options, exit_code=2)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "document",
    [
        [INSERTS, DELETES],
        {"Filters": [{"Pattern": json.dumps(INSERTS)}, {"Pattern": json.dumps(DELETES)}]},
        {
            "UUID": "1",
            "FilterCriteria": {"Filters": [{"Pattern": json.dumps(INSERTS)}, {"Pattern": json.dumps(DELETES)}]},
        },
    ],
)
def test_a_filters_file_is_read_as_editors_save_it(tmp_path, document, encoding):
    path = tmp_path / "filters.json"
    path.write_text(json.dumps(document, indent=2, ensure_ascii=False), encoding, newline="\r\n")
    context = run_template_command.make_context("template", ["--timeout=1", "--output=unused", f"--filters={path}"])
    assert context.params["filters"] == ([INSERTS, DELETES],)
