"""`redeliver`, `pause --live` and `resume`, against the test kit."""

import random
from copy import deepcopy

import pytest

from benchmarks.pricing import HANDLER_MEMORY_MB, compute_consumer_cost, compute_function_cost
from resilient_stream_runtime import record_handler
from resilient_stream_runtime.model.item_ids import compute_key_digest
from resilient_stream_runtime.replay import requests
from resilient_stream_tools.operations import BadRequest, OperationError, redeliver
from tests.support.cli_harness import CALLER_ARN, CliHarness

MINUTE, HOUR = 60, 3600


class RunningCliHarness(CliHarness):
    """The consumer runs while the command sleeps. `fault_hook(request, send)` replaces sending a request."""

    def __init__(self, model):
        super().__init__(model)
        self.fault_hook = lambda request, send: send(request)

    def sleep(self, seconds):
        self.model.run(seconds)

    def request(self, request):
        return self.fault_hook(request, super(CliHarness, self).request)

    def raise_once_after(self, request_type, error):
        def send_and_raise(request, send):
            response = send(request)
            if errors and isinstance(request, request_type):
                raise errors.pop()
            return response

        errors, self.fault_hook = [error], send_and_raise


@pytest.fixture
def create_harness(create_consumer, stream_sink):
    def create(name="Every"):
        """Four items were written and delivered 10 minutes ago."""
        model = create_consumer(record_handler(stream_sink.apply), name=name)
        for index in range(4):
            model.table.put({"id": f"p{index}"})
        model.run(10 * MINUTE)
        stream_sink.applied.clear()
        return RunningCliHarness(model)

    return create


@pytest.fixture
def harness(create_harness):
    return create_harness()


def list_applied_ids(sink):
    return sorted(item_id for item_id, _ in sink.applied)


def count_redeliveries(harness):
    return sum("starting a redelivery" in line for line in harness.model.replay_function.logs)


def test_it_prints_the_instant_the_plan_each_phase_and_the_result(harness, stream_sink):
    output = harness.run_command("redeliver --since '1h ago' --yes", exit_code=0)

    expected_parts = ["(2027-01-15T07:10:00Z)", "4 records to deliver", "USD", "all keys waits in the stream"]
    expected_parts += ["Waiting for", "Enqueuing", "Delivering", "4 records enqueued, and all delivered"]
    indexes = [output.index(part) for part in expected_parts]
    assert indexes == sorted(indexes)
    assert list_applied_ids(stream_sink) == ["p0", "p1", "p2", "p3"]
    assert harness.store.redeliveries.load().caller == CALLER_ARN


@pytest.mark.parametrize(
    ("options", "exit_code", "expected_text"),
    [
        ("--since 1h --dry-run", 0, "4 records to deliver again"),
        ("--since 1h", 2, "needs --yes"),
        ("--since 1m --yes", 1, "No record of the stream matches"),
        ("--since 1h --key absent --yes", 1, "No record of the stream matches"),
        ("--since 1d --yes", 2, "Error: The stream keeps records for 24 hours"),
        ("--since soon --yes", 2, "'soon' is not a valid time"),
        ("--since 1h --key '{\"sku\": 1}' --yes", 2, "is not a key of this table"),
    ],
)
def test_a_dry_run_or_a_refusal_writes_nothing(harness, options, exit_code, expected_text):
    rows = deepcopy(harness.model._backend.partitions)
    assert expected_text in harness.run_command(f"redeliver {options}", exit_code=exit_code)
    assert harness.model._backend.partitions == rows


def test_keys_come_from_options_digests_and_a_file(harness, stream_sink, tmp_path):
    (tmp_path / "keys").write_text('{"id": "p2"}\n')
    options = f"--key p0 --key {compute_key_digest('p1')} --keys {tmp_path / 'keys'}"

    report = harness.run_command(f"redeliver --since 1h {options} --yes --json", exit_code=0)

    assert (report["phase"], report["since"], report["enqueued_count"]) == ("ended", "2027-01-15T07:10:00Z", 3)
    assert list_applied_ids(stream_sink) == ["p0", "p1", "p2"]


@pytest.mark.parametrize(("keys", "message"), [([], "keys is empty"), ("p0", "is a single key"), ([7], "is not a key")])
def test_the_api_never_widens_invalid_keys_to_all_keys(harness, keys, message):
    with pytest.raises(BadRequest, match=message):
        redeliver(harness, since=0, keys=keys)


def test_after_ctrl_c_the_schedule_finishes_the_redelivery(harness, stream_sink):
    harness.raise_once_after(requests.StartRedelivery, KeyboardInterrupt())
    assert "continues by itself" in harness.run_command("redeliver --since 1h --yes", exit_code=130)
    harness.model.run(4 * MINUTE)
    assert list_applied_ids(stream_sink) == ["p0", "p1", "p2", "p3"]


@pytest.mark.parametrize("absence_seconds", [30, 30 * MINUTE], ids=["waiting", "enqueued"])
def test_the_same_relative_time_attaches_without_a_prompt(harness, stream_sink, absence_seconds):
    harness.run_command("pause")
    harness.raise_once_after(requests.StartRedelivery, KeyboardInterrupt())
    harness.run_command("redeliver --since 1h --yes", exit_code=130)
    harness.model.run(absence_seconds)

    output = harness.run_command("redeliver --since 1h", exit_code=1)

    assert "Attaching" in output
    assert "Held by the pause: 4. To deliver them, run: resilient-stream resume" in output
    harness.run_command("resume")
    harness.model.run(2)
    assert (count_redeliveries(harness), len(stream_sink.applied)) == (1, 4)


@pytest.mark.parametrize("options", ["--since 2h", "--since 20m", "--since 1h --key p0", "--since 1h --new-event-ids"])
def test_a_different_request_is_refused_while_one_is_enqueuing(harness, options):
    harness.raise_once_after(requests.StartRedelivery, KeyboardInterrupt())
    harness.run_command("redeliver --since 1h --yes", exit_code=130)
    assert "is in progress" in harness.run_command(f"redeliver {options} --yes", exit_code=2)


def test_the_same_command_starts_again_after_the_end_or_after_a_deployment(harness, stream_sink):
    harness.run_command("redeliver --since 1h --yes", exit_code=0)
    harness.run_command("pause")
    harness.run_command("redeliver --since 1h --yes", exit_code=1)
    harness.model.handler = record_handler(stream_sink.apply)
    harness.run_command("redeliver --since 1h --yes", exit_code=1)
    assert count_redeliveries(harness) == 3


@pytest.mark.parametrize("name", ["Every", "Latest"])
@pytest.mark.parametrize("request_type", [requests.StartRedelivery, requests.ContinueRedelivery])
def test_a_lost_response_starts_no_second_redelivery(create_harness, stream_sink, name, request_type):
    harness = create_harness(name)
    harness.raise_once_after(request_type, ConnectionResetError())
    harness.run_command("redeliver --since 1h --yes", exit_code=0)
    assert (count_redeliveries(harness), len(stream_sink.applied)) == (1, 4)


def test_a_lost_start_request_is_an_error_although_an_earlier_redelivery_matches(harness):
    def drop_start(request, send):
        if isinstance(request, requests.StartRedelivery):
            raise ConnectionResetError("reset")
        return send(request)

    harness.run_command("redeliver --since 1h --yes", exit_code=0)
    harness.fault_hook = drop_start
    assert "Error: reset" in harness.run_command("redeliver --since 1h --yes", exit_code=3)


def test_a_refusal_of_the_start_is_a_plain_error(harness):
    harness.model.faults.relay_bypassed = True
    output = harness.run_command("redeliver --since 1h --yes", exit_code=2)
    assert "Error: The mapping does not invoke a relay" in output
    assert "continues by itself" not in output


def test_failing_records_and_expired_ones_are_reported(harness, stream_sink):
    def report_trimming(request, send):
        return send(request) | ({"is_trimmed": True} if isinstance(request, requests.ContinueRedelivery) else {})

    stream_sink.poison("p1")
    harness.fault_hook = report_trimming
    output = harness.run_command("redeliver --since 1h --yes", exit_code=1)
    assert "Failing, or behind a record that fails: 1." in output
    assert "expired from the stream" in output


def test_it_stops_following_a_replay_that_makes_no_progress(harness):
    harness.model.faults.schedule_stopped = True
    harness.start_replay = lambda: None
    assert "Not yet delivered: 4." in harness.run_command("redeliver --since 1h --yes", exit_code=1)


def test_a_redelivery_that_would_exhaust_the_retries_is_refused(harness):
    def report_large_scan(request, send):
        response = send(request)
        return response | {"scan": response["scan"] | {"scanned_count": 500 * 4 * MINUTE * 100}}

    harness.fault_hook = report_large_scan
    output = harness.run_command("redeliver --since 1h --yes", exit_code=2)
    assert "because retry_attempts is 100. Deploy retry_attempts=101 or more, or choose a later time." in output


def test_a_slow_preview_raises_the_estimate_of_the_wait(harness):
    def send_slowly(request, send):
        harness.model.clock.sleep(10 * MINUTE)
        return send(request)

    harness.fault_hook = send_slowly
    assert harness.run_command("redeliver --since 1h --dry-run --json")["blocking_seconds"] > 11 * MINUTE


@pytest.mark.parametrize("cause", ["pause", "lag"])
def test_a_redelivery_that_would_reach_max_record_age_is_refused(create_harness, cause):
    harness = create_harness("ShortMaxAge")
    model = harness.model
    model.function.timeout = 15 * MINUTE
    assert harness.run_command("redeliver --since 1h --dry-run --json", exit_code=0)["blocking_seconds"] > 15 * MINUTE
    if cause == "pause":
        model.pause(live=True)
        model.run(45 * MINUTE)
    else:
        dimensions = {"FunctionName": harness.settings.relay}
        model.metrics.put("AWS/Lambda", "IteratorAge", dimensions, model.clock.now(), 45 * MINUTE * 1000)

    output = harness.run_command("redeliver --since 1h --yes", exit_code=2)
    assert "up to 45 min behind. Lambda could abandon records, because max_record_age is 60 min" in output


@pytest.mark.parametrize("name", ["Every", "Latest"])
@pytest.mark.parametrize(("key_count", "item_bytes"), [(300, 50), (300, 4000), (10, 50)])
def test_the_estimate_bounds_the_metered_cost(create_consumer, name, key_count, item_bytes):
    def compute_cost():
        return compute_consumer_cost(model) - compute_function_cost(model.function, HANDLER_MEMORY_MB)

    model, rng = create_consumer(record_handler(lambda change: None), name=name), random.Random(0)
    since = model.clock.now()
    for index in range(300):
        model.table.put({"id": f"p{index % key_count}", "text": rng.randbytes(item_bytes // 2).hex()})
    model.run()
    cost_before = compute_cost()

    estimate = model.redeliver(since=since).estimated_cost_usd

    ratio = (compute_cost() - cost_before) / estimate
    assert (0.75 if key_count == 300 else 0) < ratio <= 1


def test_pause_live_stops_delivery_and_resume_replays_at_once(harness, stream_sink):
    output = harness.run_command("pause --live", exit_code=0)
    assert "Invocations that are running finish" in output
    assert harness.store.gate.read().paused_by == CALLER_ARN
    harness.model.table.put({"id": "new"})
    harness.model.run(5 * MINUTE + 10)
    assert (stream_sink.applied, list(harness.model.parked)) == ([], ["new"])

    harness.run_command("resume", exit_code=0)
    harness.model.run(2)
    assert list_applied_ids(stream_sink) == ["new"]


@pytest.mark.parametrize("was_paused", [False, True])
def test_pause_live_fails_and_changes_nothing_if_the_deployed_release_ignores_it(harness, was_paused):
    harness.store.backlog.set_paused(was_paused)
    harness.fault_hook = lambda request, send: send(
        requests.Pause() if isinstance(request, requests.Pause) else request
    )
    with pytest.raises(OperationError, match="is NOT paused"):
        harness.pause(live=True)
    assert harness.store.backlog.is_paused() is was_paused


def test_pause_live_without_a_relay_is_a_plain_error(create_harness):
    output = create_harness("DirectS3").run_command("pause --live", exit_code=2)
    assert output.startswith("Error: Only a relay can pause live delivery")
