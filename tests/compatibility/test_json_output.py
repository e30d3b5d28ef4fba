"""The `--json` output of every command."""

import io
import json
from importlib.metadata import entry_points

import pytest
from botocore.client import BaseClient
from botocore.exceptions import ClientError
from click.testing import CliRunner

from resilient_stream_tools.testing import stream_event

from . import runtime_access
from .recording_consumer import RecordingConsumer
from .snapshot_files import assert_matches_snapshot, read_snapshot

(ENTRY_POINT,) = entry_points(group="console_scripts", name="resilient-stream")


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture(autouse=True)
def region_variable(monkeypatch):
    monkeypatch.setenv("AWS_REGION", "us-east-1")


def run_commands(consumer, *command_lines):
    return {line: runtime_access.run_command(consumer, line) for line in command_lines}


def read_json_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_the_output_under_every_change_matches_its_snapshot(template, working_directory):
    consumer = RecordingConsumer(template, "EveryChange")
    consumer.put_item(id="abandoned", price=1)
    consumer.abandon_pending_records()
    for item_id, price in (("a", "free"), ("a", 2), ("b", "free")):
        consumer.put_item(id=item_id, price=price)
        consumer.run()
    outputs = run_commands(
        consumer,
        "list --limit 2",
        "show --key a --key abandoned",
        "export --key b --output export.jsonl",
        "pause",
        "resume",
        "replay --key b --dry-run",
        "replay --all",
        "discard --key b --dry-run",
        "discard --key a --yes",
        "status",
        "redeliver --since 1h --key b --dry-run",
    )
    outputs["<export.jsonl>"] = read_json_lines(working_directory / "export.jsonl")
    assert_matches_snapshot("json_every_change", consumer.normalize(outputs))


def test_the_output_under_latest_state_matches_its_snapshot(template, working_directory):
    consumer = RecordingConsumer(template, "LatestState")
    consumer.put_item(id="a", price="free")
    consumer.put_item(id="b", price=1)
    consumer.run()
    consumer.is_sink_down = True
    consumer.replay("a")
    consumer.is_sink_down = False
    (working_directory / "keys.txt").write_text("b\nabsent\n")
    outputs = run_commands(
        consumer, "status", "show", "resync", "resync --keys keys.txt --dry-run", "resync --keys keys.txt --yes"
    )
    assert_matches_snapshot("json_latest_state", consumer.normalize(outputs))


def build_api_responses(record):
    """Return the AWS responses, by operation, for one stream mapping with default settings and three failure objects.

    The first object has `record` as its payload, the second refers to a trimmed range, and the third is malformed.
    """
    function_arn = "arn:aws:lambda:us-east-1:123456789012:function:sync"
    sequence_number = record["dynamodb"]["SequenceNumber"]
    batch = {
        "streamArn": record["eventSourceARN"],
        "shardId": "shard-1",
        "batchSize": 1,
        "approximateArrivalOfFirstRecord": "2027-01-15T08:00:00Z",
        "approximateArrivalOfLastRecord": "2027-01-15T08:00:00Z",
    }

    def build_failure_object(number, **fields):
        return json.dumps(
            {
                "requestContext": {"condition": "RetryAttemptsExhausted", "functionArn": function_arn},
                "DDBStreamBatchInfo": batch | {"startSequenceNumber": number, "endSequenceNumber": number},
                **fields,
            }
        )

    objects = {
        "complete": build_failure_object(sequence_number, payload=json.dumps(stream_event(record))),
        "trimmed": build_failure_object("100"),
        "malformed": "?",
    }
    mapping = {
        "UUID": "mapping-1",
        "EventSourceArn": record["eventSourceARN"],
        "FunctionArn": function_arn,
        "State": "Enabled",
        "LastProcessingResult": "OK",
    }
    return {
        "ListEventSourceMappings": lambda _: {"EventSourceMappings": [mapping]},
        "GetFunctionConfiguration": lambda _: {"Timeout": 30},
        "DescribeAlarms": lambda _: {"MetricAlarms": []},
        "GetMetricData": lambda _: {"MetricDataResults": []},
        "ListObjectsV2": lambda _: {"Contents": [{"Key": key, "Size": len(text)} for key, text in objects.items()]},
        "GetObject": lambda request: {"Body": io.BytesIO(objects[request["Key"]].encode())},
        "GetShardIterator": raise_missing_stream_error,
    }


def raise_missing_stream_error(_request):
    raise ClientError({"Error": {"Code": "ResourceNotFoundException"}}, "GetShardIterator")


def test_the_output_of_audit_and_rescue_matches_its_snapshot(template, working_directory, monkeypatch):
    consumer = RecordingConsumer(template, "EveryChange")
    responses = build_api_responses(consumer.put_item(id="a", price=1))
    monkeypatch.setattr(BaseClient, "_make_api_call", lambda _, operation, request: responses[operation](request))
    outputs = {}
    for line in ("audit", "rescue s3://failures --output rescued.jsonl"):
        result = CliRunner().invoke(ENTRY_POINT.load(), f"{line} --json", catch_exceptions=False)
        outputs[line] = json.loads(result.stdout)
    outputs["<rescued.jsonl>"] = read_json_lines(working_directory / "rescued.jsonl")
    assert_matches_snapshot("json_any_mapping", consumer.normalize(outputs))


def test_every_command_has_a_snapshot():
    snapshots = map(read_snapshot, ("json_every_change", "json_latest_state", "json_any_mapping"))
    command_names = ENTRY_POINT.load().commands.keys() - {"template"}  # It has no --json.
    assert command_names <= {line.split()[0] for snapshot in snapshots for line in snapshot}
