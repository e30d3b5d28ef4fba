"""`make verify-aws` against the emulator: it must detect the `Assumptions` that the poller model is run with."""

import json
import re
import signal
import subprocess
from contextlib import contextmanager
from itertools import accumulate

import cfnlint.api
import pytest

from local.emulator import Emulator
from local.environment import ACCOUNT
from local.install import PROJECT_ROOT
from local.mapping import DeployedMapping
from local.metrics import PublishedMetrics
from resilient_stream_tools.testing import Assumptions
from tests.integration.plain_account import Proxy
from tests.support.manual import read_example, resolve_make_command
from verify_aws.findings import (
    evaluate_backoff,
    evaluate_blocked_polling,
    evaluate_disconnect,
    evaluate_or_filter,
    evaluate_refill,
    evaluate_retargeting,
)
from verify_aws.probes import REFILL, build_template

ASSUMPTION_NAMES = [
    "bisects_at_first_record",
    "merges_failures",
    "shortening_resets_retries",
    "payload_has_whole_batch",
    "iterator_age_when_throttled",
]


@pytest.fixture(scope="module")
def emulator():
    """Overrides the session's emulator, so that any remaining resource was created by the script."""
    with Emulator() as server:
        yield server


@contextmanager
def start_script(emulator, stdin_text, command="make verify-aws ARGS=--watch=0", **variables):
    with subprocess.Popen(
        resolve_make_command(command),
        cwd=PROJECT_ROOT,
        env=emulator.build_environment() | variables,
        text=True,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    ) as process:
        try:
            process.stdin.write(stdin_text)
            process.stdin.close()
            yield process
        finally:
            process.kill()


def read_until(process, text):
    lines = []
    for line in process.stdout:
        if text in line:
            return
        lines.append(line)
    pytest.fail(f"The script ended without printing {text!r}:\n{''.join(lines)}")


def list_remaining_resources(emulator):
    return [
        *emulator.get_client("cloudformation").describe_stacks()["Stacks"],
        *emulator.get_client("s3").list_buckets()["Buckets"],
        *emulator.get_client("dynamodb").list_tables()["TableNames"],
        *emulator.get_client("lambda").list_functions()["Functions"],
        *emulator.get_client("lambda").list_event_source_mappings()["EventSourceMappings"],
        *emulator.get_client("iam").list_roles()["Roles"],
    ]


@pytest.mark.parametrize(
    "values", [(True, False, True, False, False), (True, True, False, True, True), (False, None, True, False, False)]
)
def test_the_script_measures_the_pollers_assumptions_and_deletes_its_resources(emulator, values):
    expected = dict(zip(ASSUMPTION_NAMES, values, strict=True))
    assumptions = Assumptions(**expected)
    with start_script(emulator, f"y\n{ACCOUNT}\n") as process:
        read_until(process, "Waiting for Lambda")
        mappings = [
            DeployedMapping(emulator, mapping["UUID"], assumptions=assumptions, metrics=PublishedMetrics(emulator))
            for mapping in emulator.get_client("lambda").list_event_source_mappings()["EventSourceMappings"]
        ]
        # A probe is complete when the records after its bad ones are delivered. BACKOFF and THROTTLED never complete.
        while sum(map(has_received_after_marker, mappings)) < len(mappings) - 2:
            assert process.poll() is None, process.stdout.read()
            for mapping in mappings:
                mapping.poll(1)
        output = process.stdout.read()
        assert process.wait() == 0, output

    measured = {row[0]: row[2] for line in output.splitlines() if len(row := re.split(r" {2,}", line.strip())) == 4}
    assert {name: measured[name] for name in ASSUMPTION_NAMES} == {
        name: "unsettled" if value is None else str(value) for name, value in expected.items()
    }
    assert measured["destination_attempts"] == "1"
    assert measured["a new function keeps the position"] == measured["a top-level $or filter works"] == "True"
    assert measured["a checkpointed batch is not refilled"] == "True"
    assert measured["an invocation outlives its connection"] == "True"
    # With --watch=0, no minute of retries is old enough for its metrics to be available.
    assert re.search(rf"polls_while_blocked +{Assumptions().polls_while_blocked} +unsettled", output)
    assert measured["S3 grant on a prefix works"] == measured["a checkpoint uses no retry"] == "True"
    assert [value for name, value in measured.items() if name.startswith("the relay recognises")] == ["True"] * 5
    assert list_remaining_resources(emulator) == []


def has_received_after_marker(mapping):
    return any(record.deliveries and '"after"' in record.entry.text for record in mapping.poller.history)


@pytest.mark.parametrize(
    ("stdin_text", "expected_calls"),
    [("", []), ("n\n", []), ("y\n", ["GetCallerIdentity"]), ("y\n111111111111\n", ["GetCallerIdentity"])],
)
def test_the_script_makes_no_aws_call_without_confirmation(emulator, tmp_path, stdin_text, expected_calls):
    config_file = tmp_path / "config"
    config_file.write_text("[profile sandbox]\naws_access_key_id = test\naws_secret_access_key = test\n")
    with (
        Proxy(emulator) as proxy,
        start_script(
            emulator, stdin_text, read_example("verify-aws"), AWS_ENDPOINT_URL=proxy.url, AWS_CONFIG_FILE=config_file
        ) as process,
    ):
        output = process.stdout.read()
        assert process.wait() == 1

    assert list(proxy.requests.elements()) == expected_calls
    assert list_remaining_resources(emulator) == []
    assert "Traceback" not in output


@pytest.mark.parametrize("failure_mode", ["interrupt", "error"])
def test_the_script_deletes_its_resources_after_a_failed_run(emulator, failure_mode):
    with start_script(emulator, f"y\n{ACCOUNT}\n") as process:
        read_until(process, "Waiting for Lambda")
        [bucket] = emulator.get_client("s3").list_buckets()["Buckets"]
        emulator.get_client("s3").put_object(Bucket=bucket["Name"], Key="blocks-bucket-deletion", Body=b"")
        if failure_mode == "interrupt":
            process.send_signal(signal.SIGTERM)
        else:
            [journal] = (
                name for name in emulator.get_client("dynamodb").list_tables()["TableNames"] if "Journal" in name
            )
            emulator.get_client("dynamodb").delete_table(TableName=journal)
        output = process.stdout.read()
        assert process.wait() == 1

    assert "Traceback" not in output
    assert list_remaining_resources(emulator) == []


@pytest.mark.parametrize(
    ("intervals", "expected_first", "expected_max"),
    [([], None, None), ([0.5, 1, 2, 4, 8], 0.5, None), ([0.25, 0.5, 1, 2, 4, 5, 4.9, 5.1], 0.25, 5.1)],
)
def test_max_backoff_is_reported_only_after_the_retry_intervals_stop_growing(intervals, expected_first, expected_max):
    assert [finding.value for finding in evaluate_backoff(list(accumulate(intervals, initial=0)))] == [
        expected_first,
        expected_max,
    ]


@pytest.mark.parametrize(
    ("batches", "expected"),
    [
        ([REFILL.batch, ["bad"], ["bad"], ["backlog"] * 4], True),
        ([REFILL.batch, ["bad", "backlog", "backlog", "backlog"], ["bad"]], False),
        ([REFILL.batch, ["bad"], ["bad", "backlog"]], False),
        ([REFILL.batch], None),
        ([["good1", "good2", "good3"], ["bad", "backlog"]], None),
    ],
)
def test_a_refill_is_detected_only_in_a_retry_from_the_planned_checkpoint(batches, expected):
    assert evaluate_refill(batches).value is expected


@pytest.mark.parametrize(
    ("retry_minutes", "poll_minutes", "last_minute", "expected"),
    [
        (range(100, 111), range(98, 108), 107, True),
        (range(100, 111), [99, 100, 101], 107, False),
        (range(100, 111), [100, 103, 106], 107, None),
        (range(100, 111), [], 107, None),
        (range(100, 107), [100], 103, None),
        (range(100, 102), range(98, 108), 107, None),
        ([], range(98, 108), 107, None),
    ],
    ids=["steady", "silent", "intermittent", "no metric", "short watch", "retries ended", "never blocked"],
)
def test_polling_while_blocked_is_evaluated_over_the_minutes_with_retries(
    retry_minutes, poll_minutes, last_minute, expected
):
    retry_times = [60 * minute + 30 for minute in retry_minutes]
    assert evaluate_blocked_polling(retry_times, poll_minutes, last_minute).value is expected


@pytest.mark.parametrize(
    ("old_labels", "new_labels", "expected"),
    [
        (["ready"], ["pending", "after"], True),
        (["ready"], ["ready", "pending", "after"], False),
        (["ready"], ["after"], False),
        (["ready", "pending"], ["after"], None),
        (["ready"], [], None),
    ],
    ids=["kept", "rewound", "skipped", "no pending record", "no delivery"],
)
def test_a_kept_position_neither_repeats_nor_skips_a_record(old_labels, new_labels, expected):
    assert evaluate_retargeting(old_labels, new_labels).value is expected


@pytest.mark.parametrize(
    ("labels", "error_message", "expected"),
    [
        (["ready", "match", "after-match", "after"], None, True),
        (["ready", "match", "after"], None, False),
        (["ready", "after"], None, False),
        (["ready", "match", "after-match", "no-match", "after"], None, False),
        (["ready", "match", "after-match"], None, None),
        (["ready"], "Invalid filter pattern definition.", False),
    ],
)
def test_an_or_filter_works_only_if_it_passes_exactly_its_two_branches(labels, error_message, expected):
    assert evaluate_or_filter(labels, error_message).value is expected


@pytest.mark.parametrize(
    ("labels", "has_disconnected", "expected"),
    [
        (["started", "finished"], True, True),
        (["started"], True, False),
        ([], True, None),
        (["started", "finished"], False, None),
    ],
)
def test_a_disconnect_is_evaluated_only_if_the_invocation_started(labels, has_disconnected, expected):
    assert evaluate_disconnect(labels, has_disconnected=has_disconnected).value is expected


def test_the_probe_template_is_within_the_template_body_size_limit():
    assert len(json.dumps(build_template())) <= 51_200


def test_the_probe_template_passes_cfn_lint():
    assert cfnlint.api.lint(json.dumps(build_template())) == []
