"""The test kit loads the export format, and rejects a malformed file with a line number."""

import json

import pytest

from resilient_stream_runtime import record_handler
from resilient_stream_tools import exports
from resilient_stream_tools.testing import read_export, stream_record

RECORDS = [
    stream_record({"id": "a"}, new={"price": "free", "comment": "two\u2028lines, café"}),
    stream_record({"id": "b"}, old={"price": 1}, ttl=True),
]


def build_line(record=RECORDS[0], **changes):
    dead_letter = {"format": 1, "item_id": "a", "cause": {"type": "TypeError"}, "record": record}
    return json.dumps(dead_letter | changes, ensure_ascii=False)


def build_change_line(**changes):
    return build_line(RECORDS[0] | {"dynamodb": RECORDS[0]["dynamodb"] | changes})


@pytest.fixture
def write_export(tmp_path):
    def write(text, encoding="utf-8"):
        path = tmp_path / "export.jsonl"
        path.write_bytes(text.encode(encoding))
        return path

    return write


@pytest.mark.parametrize(("start", "separator"), [("", "\n"), ("\ufeff", "\r\n"), ("\n", "\n \n")])
def test_a_byte_order_mark_line_endings_and_blank_lines_are_ignored(write_export, start, separator):
    dead_letters = read_export(write_export(start + separator.join(map(build_line, RECORDS))))
    assert [dead_letter.record for dead_letter in dead_letters] == RECORDS
    assert dead_letters[0].cause == {"type": "TypeError"}


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        (build_line()[:-20], "not a complete JSON object"),
        ("[" * 100_000, "not a complete JSON object"),
        (f"[{build_line()}]", 'needs "format"'),
        (build_line(None), 'needs "format"'),
        (build_line(format=2), "the format is 2"),
        (build_line({"eventName": "INSERT"}), "has no 'dynamodb'"),
        (build_line(RECORDS[0] | {"eventName": "insert"}), "eventName must be"),
        (build_change_line(Keys={}), "has no 'Keys'"),
        (build_change_line(NewImage={"price": 3}), "malformed value"),
        (build_change_line(NewImage={"price": {"N": "free"}}), "malformed value"),
        (build_change_line(NewImage=None), "malformed value"),
    ],
    ids=range(11),
)
def test_a_malformed_line_is_reported_with_its_number(write_export, text, problem):
    with pytest.raises(ValueError, match=f"export.jsonl, line 3: .*{problem}"):
        read_export(write_export(f"{build_line()}\n\n{text}"))


def test_an_empty_file_or_another_encoding_is_rejected(write_export):
    with pytest.raises(ValueError, match="has no dead letters"):
        read_export(write_export("\n"))
    with pytest.raises(ValueError, match="not UTF-8"):
        read_export(write_export(build_line(), "utf-16"))


def test_an_export_reproduces_its_failure_and_verifies_the_fix(create_consumer, stream_sink, write_export):
    path = write_export("\n".join(map(build_line, RECORDS)))
    consumer = create_consumer(record_handler(lambda change: change.is_ttl_expiry or change.new["price"] * 1.2))
    consumer.load(path)
    consumer.run()
    assert {key: summary.cause.type for key, summary in consumer.parked.items()} == {"a": "TypeError"}

    consumer.handler = record_handler(stream_sink.apply)
    assert consumer.replay() == {"a": "healed"}
    assert stream_sink.items == consumer.table.items()

    with pytest.raises(ValueError, match=r"keys are \['id'\], and this table's are \['id', 'line'\]"):
        create_consumer(consumer.handler, name="Customized").load(path)


def build_nested_value(depth):
    value = {"SS": ["leaf"]}
    for _ in range(depth):
        value = {"M": {"child": value}}
    return value


def test_the_deepest_item_that_dynamodb_allows_is_loaded(stream_consumer, stream_sink, write_export):
    consumer = stream_consumer(record_handler(stream_sink.apply))
    consumer.load(write_export(build_change_line(NewImage={"id": {"S": "a"}, "tree": build_nested_value(32)})))
    consumer.run()
    assert stream_sink.items.keys() == {"a"}


@pytest.mark.parametrize(
    "text",
    [
        build_change_line(NewImage={"tree": build_nested_value(300)}),
        build_change_line(Extra=build_nested_value(300)),
        build_line(cause=build_nested_value(300)),
    ],
    ids=["image", "record", "cause"],
)
def test_deeply_nested_json_is_rejected(write_export, text):
    with pytest.raises(ValueError, match=r"line 1: .*nested more than 100 levels"):
        read_export(write_export(text))


@pytest.mark.parametrize(
    ("limit_name", "limit", "message"),
    [
        ("MAX_EXPORT_BYTES", 1000, "exceeds the limit of 0 MB. .*--limit"),
        ("MAX_EXPORT_VALUE_COUNT", 100, "exceeds the limit of about 100 JSON values. .*--limit"),
        ("MAX_LINE_LENGTH", 100, "line 1: .*limit of 100 characters"),
    ],
)
def test_an_export_over_a_limit_is_rejected_with_that_limit(monkeypatch, write_export, limit_name, limit, message):
    monkeypatch.setattr(exports, limit_name, limit)
    with pytest.raises(ValueError, match=message):
        read_export(write_export("\n".join([build_line()] * 10)))
