"""`replay --record`, in the command line, the operations API and the test kit."""

import json

import pytest

from resilient_stream_runtime import PoisonRecord, record_handler
from resilient_stream_tools.operations import BadRequest, export
from tests.support.cli_harness import CALLER_ARN, CliHarness


@pytest.fixture
def create_operator(create_consumer, stream_sink, tmp_path, monkeypatch):
    """A factory for the operator of a consumer whose handler has rejected each of `items` with a string in `n`."""
    monkeypatch.chdir(tmp_path)

    @record_handler
    def handler(change):
        if isinstance(change.new["n"], str):
            raise PoisonRecord("n must be a number")
        stream_sink.apply(change)

    def create(*items, name="Every"):
        model = create_consumer(handler, name=name)
        for item in items:
            model.table.put(item)
        model.run()
        return CliHarness(model)

    return create


@pytest.fixture
def operator(create_operator):
    return create_operator({"id": "p", "n": "one", "name": "café"}, {"id": "p", "n": 2}, {"id": "q", "n": "one"})


def export_edits(operator, key):
    text = operator.run_command(f"export --key {key}").replace('{"S": "one"}', '{"N": "1"}')
    return [json.loads(line) for line in text.splitlines() if line.startswith("{")]


def list_applied_values(sink):
    return [item["n"] for _, item in sink.applied]


@pytest.mark.parametrize(
    ("source", "options"),
    [
        ("export", {"encoding": "utf-8"}),
        ("show", {"encoding": "utf-8-sig", "newline": "\r\n"}),
        ("record", {"encoding": "utf-16"}),
    ],
)
def test_an_edited_file_is_replayed_before_the_later_changes(operator, stream_sink, tmp_path, source, options):
    line = export_edits(operator, "p")[0]
    (detail,) = operator.run_command("show --key p --limit 1 --json")
    detail["held_letters"][0]["record"] = line["record"]
    document = {"export": line, "show": [detail], "record": line["record"]}[source]
    (tmp_path / "p.json").write_text(json.dumps(document, indent=2, ensure_ascii=False) + "\n", **options)

    assert operator.run_command("replay --key p --record p.json --json", exit_code=0)["healed"] == 1
    assert stream_sink.applied == [("p", {"id": "p", "n": 1, "name": "café"}), ("p", {"id": "p", "n": 2})]
    assert CALLER_ARN in str(operator.model.replay_function.logs)


@pytest.mark.parametrize(
    ("build_content", "expected_text"),
    [
        (lambda p, q: "\n".join(map(json.dumps, p)), "another record starts on line 2"),
        (lambda p, q: json.dumps(p), "has 2 records"),
        (lambda p, q: json.dumps(q[0]), "belongs to the item p"),
        (lambda p, q: json.dumps(p[1]), "the failing record has"),
        (lambda p, q: json.dumps(p[0]).replace('{"N": "1"}', "1"), "NewImage.n is not a valid value"),
        (lambda p, q: json.dumps(p[0]).replace('"name"', '"n"'), "'n' occurs 2 times"),
        (lambda p, q: json.dumps(p[0])[:-1], "invalid JSON at line 1"),
        (lambda p, q: json.dumps(p[0], ensure_ascii=False), "Save it as UTF-8"),
        (lambda p, q: '{"id": "p", "n": 1}', "has no stream record"),
        (lambda p, q: "[" * 200 + "]" * 200, "levels deep"),
        (None, "Cannot read p.json"),
    ],
)
def test_an_unusable_file_is_rejected_and_changes_nothing(operator, tmp_path, build_content, expected_text):
    records = [line["record"] for line in export(operator, operator.items())]
    if build_content:
        content = build_content(export_edits(operator, "p"), export_edits(operator, "q"))
        (tmp_path / "p.json").write_text(content, encoding="latin-1")

    output = operator.run_command("replay --key p --record p.json", exit_code=2)

    assert output.startswith("Error: ")
    assert expected_text in output
    assert sorted(map(str, records)) == sorted(str(line["record"]) for line in export(operator, operator.items()))


@pytest.mark.parametrize("options", ["--all", "--key p --key q", "--key p --dry-run", "--key p --limit 1"])
def test_record_needs_exactly_one_key(operator, options):
    assert "exactly one --key" in operator.run_command(f"replay {options} --record p.json", exit_code=2)


def test_a_key_without_dead_letters_exits_with_1(operator):
    assert "no dead letter with the key" in operator.run_command("replay --key x --record p.json", exit_code=1)


def test_the_api_and_the_kit_take_a_parsed_export_for_one_item(operator, stream_sink):
    edit = export_edits(operator, "p")[0]
    with pytest.raises(BadRequest, match="several are selected"):
        operator.replay(operator.items(), record=edit)
    with pytest.raises(ValueError, match="of one item"):
        operator.model.replay(record=edit)
    with pytest.raises(ValueError, match="belongs to the item q"):
        operator.model.replay("q", record=edit)

    assert (operator.model.replay("p", record=edit), list_applied_values(stream_sink)) == ({"p": "healed"}, [1, 2])


def test_in_a_collection_the_key_must_select_the_failing_record(create_operator, stream_sink, tmp_path):
    operator = create_operator({"order": "a", "line": 1, "n": "one"}, {"order": "a", "line": 2, "n": 2}, name="Outbox")
    (tmp_path / "a.json").write_text(json.dumps(export_edits(operator, "a")[0]))

    assert "that of 1|a" in operator.run_command("replay --key '2|a' --record a.json", exit_code=2)
    operator.run_command("replay --key '1|a' --record a.json", exit_code=0)
    assert list_applied_values(stream_sink) == [1, 2]


def test_under_latest_state_the_item_must_be_corrected_instead(create_operator):
    operator = create_operator({"id": "p", "n": "one"}, name="Latest")
    assert "Correct the item" in operator.run_command("replay --key p --record p.json", exit_code=2)


def test_status_leads_to_the_option(operator):
    operator.run_command("replay --all")
    assert "replay --key KEY --record FILE" in operator.get_status()["next_step"]
