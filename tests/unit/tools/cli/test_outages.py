"""`status` tells an outage from bad records, and `discard` drops nothing that an outage explains."""

from unittest.mock import patch

import pytest

from resilient_stream_runtime import record_handler
from resilient_stream_runtime.model.errors import Cause
from resilient_stream_tools.terminal_text import format_timestamp
from tests.support.cli_harness import CliHarness
from tests.support.handler_styles import create_raising_handler, create_reporting_handler
from tests.support.workloads import MINUTE

REFUSAL = "replay them once the sink is back, or --force drops them anyway"


class Incident:
    """A consumer that has delivered a record. Its handler fails on an item with `bad`, and hangs on one with `hang`."""

    def __init__(self, create_consumer, sink, create_handler=record_handler, error=ConnectionError, name="Every"):
        self.sink, self.error = sink, error
        self.model = create_consumer(create_handler(self._apply_change), name=name)
        self.operator = CliHarness(self.model)
        self.run_command, self.get_status = self.operator.run_command, self.operator.get_status
        self.put_items("first", 1)

    def _apply_change(self, change):
        self.sink.check(change.id)
        if "bad" in change.new:
            raise ValueError("no price")
        if "hang" in change.new:
            self.model.clock.sleep(60 * MINUTE)
        self.sink.apply(change)

    def put_items(self, prefix, item_count, seconds=20, **attributes):
        for index in range(item_count):
            self.model.table.put({"id": f"{prefix}{index}", **attributes})
        self.model.run(seconds)

    def start_outage(self):
        self.sink.outage(error=self.error)

    def find_discard_commands(self):
        return [command for command in self.get_status()["next_commands"] if " discard " in command]

    def discard(self, options, exit_code):
        """Return the status of each item that was not discarded."""
        result = self.run_command(f"discard {options} --yes --json", exit_code=exit_code)
        return {item["item_id"]: item["status"] for item in result["items"]}


@pytest.fixture(
    params=[(record_handler, ConnectionError), (create_raising_handler, KeyError), (create_reporting_handler, OSError)],
    ids=["ConnectionError", "KeyError", "batchItemFailures"],
)
def any_incident(request, create_consumer, stream_sink):
    return Incident(create_consumer, stream_sink, *request.param)


@pytest.fixture
def incident(create_consumer, stream_sink):
    return Incident(create_consumer, stream_sink)


def test_status_describes_an_outage_until_it_ends(any_incident):
    incident, started_at = any_incident, any_incident.model.clock.now()
    incident.start_outage()
    for prefix in "abc":
        incident.put_items(prefix, 50)

    report = incident.get_status()

    cause_type = incident.model.parked["a0"].cause.type
    assert (report["sink_is_down"], report["next_action"], report["outage"]["parked_count"]) == (True, "decide", 150)
    assert report["next_step"].startswith(
        f"Every record has failed since {format_timestamp(started_at)} (60 s ago), with {cause_type}. "
        "The relay has parked 150 records since then. This is an outage. Restore the sink, or roll back the handler. "
        "Nothing is lost, and replay starts by itself when a record succeeds."
    )
    assert f"every record has failed for 60 s, with {cause_type}" in incident.run_command("status", exit_code=1)
    assert not incident.find_discard_commands()
    detail = incident.run_command(report["next_commands"][0], exit_code=0)
    assert all(part in detail for part in (cause_type, "unverified"))

    incident.sink.restore()
    incident.put_items("healthy", 1)
    report = incident.get_status()
    assert (report["sink_is_down"], report["outage"], report["backlog"]["letters"]) == (False, None, 0)


def test_status_says_when_the_parking_limit_keeps_records_in_the_stream(incident):
    incident.start_outage()
    incident.put_items("a", 5)
    assert "wait in the stream" not in incident.get_status()["next_step"]
    coordination = incident.operator.store.coordination
    outage = coordination.read_outage()
    coordination.extend_outage(outage, Cause(outage.cause_kind, outage.cause_type), 99_990, outage.probed_until)
    incident.put_items("b", 5)
    incident.put_items("waiting", 5, seconds=MINUTE)

    assert len(incident.model.parked) == 10
    assert (
        "100,000 records since then. That is the limit for one outage, so further records wait in the stream"
        in (incident.get_status()["next_step"])
    )


def test_an_outage_that_is_paused_does_not_promise_automatic_replay(incident):
    incident.start_outage()
    incident.put_items("a", 5)
    incident.run_command("pause")

    report = incident.get_status()

    assert "automatic replay is paused" in report["next_step"]
    assert "by itself" not in report["next_step"]
    assert any(command.startswith("resilient-stream resume ") for command in report["next_commands"])


@pytest.mark.parametrize(("item_count", "seconds"), [(3, 20), (150, 3 * MINUTE)])
def test_bad_records_on_a_quiet_table_are_ambiguous_until_a_record_succeeds(any_incident, item_count, seconds):
    incident = any_incident
    incident.put_items("bad", item_count, seconds, bad=True)
    advice = incident.get_status()["next_step"]
    assert all(part in advice for part in ("are indistinguishable", "write to a healthy item"))
    assert "This is an outage" not in advice
    assert not incident.find_discard_commands()

    incident.put_items("healthy", 1)
    while (report := incident.get_status())["next_action"] == "run":
        incident.run_command(*report["next_commands"])

    assert f"The handler refuses {item_count} items" in report["next_step"]
    assert not report["sink_is_down"]
    (command,) = incident.find_discard_commands()
    incident.run_command(f"{command} --yes", exit_code=0)
    assert incident.model.parked == {}


def test_an_outage_is_not_reported_once_its_dead_letters_are_discarded(incident):
    incident.put_items("bad", 3, bad=True)
    incident.discard("--all --force", exit_code=0)

    assert incident.run_command("status --json", exit_code=0)[0]["outage"] is None


def test_without_a_relay_no_discard_is_offered_while_nothing_succeeds(create_consumer, stream_sink):
    incident = Incident(create_consumer, stream_sink, name="DirectS3")
    incident.model.run(2 * MINUTE)
    incident.start_outage()
    incident.put_items("a", 5, seconds=10 * MINUTE)
    incident.run_command("replay --all", exit_code=1)

    assert "an outage would look the same" in incident.get_status()["next_step"]
    assert not incident.find_discard_commands()


@pytest.mark.parametrize("options", ["", "--while-failing"])
def test_discard_drops_nothing_that_an_outage_explains(any_incident, options):
    incident = any_incident
    incident.start_outage()
    incident.put_items("early", 1, seconds=3)  # It is parked before the circuit breaker opens.
    incident.put_items("late", 10)
    item_ids = set(incident.model.parked)

    assert incident.discard(f"--all {options}", exit_code=1) == dict.fromkeys(item_ids, "unverified")
    assert REFUSAL in incident.run_command(f"discard --all {options} --yes", exit_code=1)
    assert incident.run_command(f"discard --all {options} --dry-run --json")["unverified"] == 11

    incident.sink.restore()
    incident.put_items("healthy", 1)
    assert incident.sink.items == incident.model.table.items()


@pytest.mark.parametrize("has_recovered", [False, True])
def test_discard_keeps_the_first_failures_of_an_outage_on_a_slow_table(any_incident, has_recovered):
    incident, started_at = any_incident, any_incident.model.clock.now()
    incident.start_outage()
    for prefix in "abcd":
        incident.put_items(prefix, 1, seconds=40)
    assert incident.get_status()["outage"]["started_at"] == format_timestamp(started_at)
    if has_recovered:
        incident.run_command("pause")
        incident.sink.restore()
        incident.put_items("healthy", 1)

    assert incident.discard("--all", exit_code=1) == dict.fromkeys(["a0", "b0", "c0", "d0"], "unverified")


def test_discard_keeps_records_that_were_parked_untried(incident):
    incident.run_command("pause")
    incident.start_outage()
    incident.put_items("a", 100)
    incident.sink.restore()
    incident.put_items("healthy", 1)
    untried_ids = {item_id for item_id, item in incident.model.parked.items() if item.cause.kind == "untried"}

    assert untried_ids
    assert incident.discard("--cause untried", exit_code=1) == dict.fromkeys(untried_ids, "unverified")


@pytest.mark.parametrize("options", ["--force", "--force --while-failing"])
def test_force_drops_what_an_outage_explains(any_incident, options):
    any_incident.start_outage()
    any_incident.put_items("a", 5)

    assert any_incident.run_command(f"discard --all {options} --dry-run --json")["unverified"] == 0
    assert any_incident.discard(f"--all {options}", exit_code=0) == {}
    assert any_incident.model.parked == {}


def start_outage_after_bad_record(incident):
    incident.put_items("bad", 1, bad=True)
    incident.put_items("healthy", 1, seconds=MINUTE)
    incident.start_outage()
    incident.put_items("a", 5, seconds=3 * MINUTE)


def test_a_bad_record_from_before_an_outage_can_be_discarded_during_it(any_incident):
    start_outage_after_bad_record(any_incident)

    assert any_incident.discard("--all", exit_code=1) == {f"a{index}": "unverified" for index in range(5)}
    assert "bad0" not in any_incident.model.parked


def test_a_bad_record_from_during_an_outage_can_be_discarded_after_it(any_incident):
    incident = any_incident
    incident.start_outage()
    incident.put_items("a", 5)
    incident.put_items("bad", 2, bad=True)
    incident.sink.restore()
    incident.put_items("healthy", 1)

    assert "The handler refuses 2 items" in incident.get_status()["next_step"]
    assert incident.discard("--all", exit_code=0) == {}
    assert incident.sink.items.keys() == incident.model.table.items().keys() - {"bad0", "bad1"}


def test_the_prompt_covers_only_what_the_preview_would_drop(incident):
    start_outage_after_bad_record(incident)
    prompts = []

    def end_outage(prompt, **_):
        """The dead letters become bad records, which an unconfirmed request would drop."""
        prompts.append(prompt)
        incident.sink.restore()
        for index in range(5):
            incident.sink.poison(f"a{index}", ValueError)
        incident.put_items("recovered", 1)

    with patch("click.confirm", end_outage), patch("resilient_stream_tools.cli.commands.write.sys"):
        assert REFUSAL in incident.run_command("discard --key a0", exit_code=1)
        assert prompts == []
        output = incident.run_command("discard --all", exit_code=1)

    assert "5 will be skipped" in output
    assert prompts == ["Drop the failing dead letter of 1 item? The sink will never receive it"]
    assert sorted(incident.model.parked) == [f"a{index}" for index in range(5)]


def test_status_and_show_say_until_when_a_hang_is_leased(incident):
    model, started_at = incident.model, incident.model.clock.now()
    incident.put_items("hang", 1, hang=True)
    expires_at = model.parked["hang0"].running_until
    report = incident.get_status()

    assert expires_at == pytest.approx(started_at + model.function.timeout + 30, abs=1)
    assert report["next_action"] == "wait"
    assert f"leased until its timeout has passed, at {format_timestamp(expires_at)}" in report["next_step"]
    assert f"leased until {format_timestamp(expires_at)}" in incident.run_command("show")
    assert "hanging invocation" in incident.run_command("discard --all --yes", exit_code=1)

    model.run(expires_at + 10 - model.clock.now())
    assert "Replay is retrying 1 item" in incident.get_status()["next_step"]


def test_an_outage_of_hangs_says_until_when_its_items_are_leased(incident):
    incident.sink.outage(error=None)
    for prefix in "abcd":
        incident.put_items(prefix, 1, seconds=15)

    advice = incident.get_status()["next_step"]

    expires_at = max(item.running_until or 0 for item in incident.model.parked.values())
    assert "Every record has failed since" in advice
    assert f"stay leased until their timeout, at most {format_timestamp(expires_at)}" in advice


def test_a_replay_trigger_in_the_queue_is_not_an_abandoned_batch(incident):
    incident.put_items("bad", 1, seconds=4, bad=True)

    assert incident.operator.account.count_queue_messages("") == 1
    assert incident.get_status()["queued_batches"] == 0


def test_an_abandoned_batch_in_the_queue_is_reported(create_consumer, stream_sink):
    incident = Incident(create_consumer, stream_sink, name="ShortMaxAge")
    incident.model.relay_function.throttled = incident.model.faults.intake_stalled = True
    incident.model.table.put({"id": "a"})
    incident.model.run()

    assert incident.get_status()["queued_batches"] == 1
