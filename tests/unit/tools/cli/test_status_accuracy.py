"""`status` reports what is known, or "unknown", before metrics arrive. It also shows a bypass and a closed gate."""

import pytest

from resilient_stream_runtime import record_handler
from resilient_stream_runtime.model.errors import Cause
from resilient_stream_runtime.replay import requests
from resilient_stream_runtime.store import Outage
from resilient_stream_tools.terminal_text import format_timestamp
from tests.support.cli_harness import CALLER_ARN, CliHarness
from tests.support.workloads import HOUR, MINUTE


@pytest.fixture
def create_operator(create_consumer, stream_sink):
    """A factory for the harness of a consumer that has been healthy for 3 minutes, and whose metrics lag by one."""

    def create(name="Every"):
        operator = CliHarness(create_consumer(record_handler(stream_sink.apply), name=name))
        operator.account.metric_delay_seconds = MINUTE
        for index in range(10):
            write_items(operator, f"healthy{index}-", 1, seconds=19)
        assert (operator.get_status()["sink_state"], operator.get_status()["next_action"]) == ("up", "none")
        return operator

    return create


def write_items(operator, prefix, item_count, seconds):
    for index in range(item_count):
        operator.model.table.put({"id": f"{prefix}{index}"})
    operator.model.run(seconds)


@pytest.mark.parametrize(
    ("name", "item_count", "expected_state"),
    [("Every", 5, "down"), ("Every", 1, "unknown"), ("DirectS3", 5, "unknown")],
)
def test_the_sink_is_not_reported_up_in_the_first_minutes_of_an_outage(
    create_operator, stream_sink, name, item_count, expected_state
):
    operator = create_operator(name)
    stream_sink.outage()
    write_items(operator, "failed", item_count, seconds=20)
    for _ in range(4):
        report = operator.get_status()
        assert (report["sink_state"], report["needs_attention"]) == (expected_state, True)
        operator.model.run(30)


def test_an_outage_that_has_parked_nothing_is_reported_from_the_store(create_operator):
    operator = create_operator()
    now = operator.model.clock.now()
    operator.store.coordination.extend_outage(Outage(now), Cause("error", "OSError"), 0, probed_until=now + MINUTE)
    assert "Sink          DOWN" in operator.run_command("status", exit_code=1)


def test_a_failed_batch_is_reported_from_the_mappings_last_result(create_operator):
    operator = create_operator("DirectS3")
    operator.account.last_processing_result = "PROBLEM: Function call failed"
    output = operator.run_command("status", exit_code=1)
    assert all(part in output for part in ("Sink          unknown", "Next: The mapping's last batch failed"))


def test_an_old_success_is_not_reported_as_the_current_state(create_operator):
    operator = create_operator()
    operator.model.run(10 * MINUTE)
    assert "unknown: it last accepted a record about 11 min ago" in operator.run_command("status", exit_code=0)


def test_a_bypass_needs_attention_even_with_no_other_finding(create_operator):
    operator = create_operator()
    operator.model.faults.relay_bypassed = True
    assert "Sink          unknown" in operator.run_command("status", exit_code=1)


def test_a_mapping_that_bypasses_the_relay_is_reported_with_its_fix(create_operator, stream_sink):
    operator = create_operator()
    stream_sink.outage()
    write_items(operator, "failed", 1, seconds=20)
    operator.model.faults.relay_bypassed = True
    settings = operator.settings

    report, output = operator.get_status(), operator.run_command("status", exit_code=1)

    assert report["bypass"]["mapped_function"] == report["function"]["name"]
    assert (report["sink_state"], report["next_action"]) == ("unknown", "decide")
    (command,) = report["next_commands"]
    assert f"update-event-source-mapping --uuid {settings.mapping_id} --function-name {settings.relay}" in command
    assert "Relay         BYPASSED" in output
    assert "may have overtaken the dead letters" in report["next_step"]


def test_a_live_pause_is_shown_with_its_caller_and_leads_to_resume(create_operator):
    operator = create_operator()
    operator.request(requests.Pause(live=True, caller=CALLER_ARN))
    paused_at = format_timestamp(operator.store.gate.read().paused_at)
    operator.model.run(3 * HOUR)

    report = operator.get_status()

    assert report["live_pause"] == {"paused_at": paused_at, "paused_by": CALLER_ARN}
    assert f"PAUSED since {paused_at} (3 h ago), by {CALLER_ARN}" in operator.run_command("status", exit_code=1)
    (command,) = report["next_commands"]
    operator.run_command(command, exit_code=0)
    assert (operator.get_status()["live_pause"], operator.get_status()["paused"]) == (None, False)


def test_a_redelivery_is_shown_until_it_ends(create_operator):
    operator = create_operator()
    since = int(operator.model.clock.now()) - 2 * MINUTE
    operator.request(requests.StartRedelivery(since, expected_count=6, caller=CALLER_ARN))

    report = operator.get_status()

    assert (report["redelivery"]["since"], report["next_action"]) == (format_timestamp(since), "wait")
    assert "0 of about 6 records enqueued" in operator.run_command("status", exit_code=1)
    operator.model.run(20 * MINUTE)
    assert operator.get_status()["redelivery"] is None
