"""`pause --live` and `redeliver` as subprocesses, under a role that has only `grant_operate`."""

import math
import os
import pty
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime

import pytest

from local.server import wait_until
from tests.integration.command_line import COMMAND
from tests.support.manual import read_example

pytestmark = pytest.mark.xdist_group("library_stack")


def wait_for_next_second():
    """Creation times are whole seconds, and the stream also has the records of earlier tests."""
    timestamp = math.floor(time.time()) + 1
    time.sleep(timestamp - time.time() + 0.01)
    return timestamp


def run_and_interrupt(line, environment, is_ready):
    """Return the standard error of `line`, which gets Ctrl-C as soon as `is_ready()`."""
    with subprocess.Popen(
        [COMMAND, *line.split()],
        env=environment,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        wait_until(is_ready, f"{line} to start", timeout=60)
        process.send_signal(signal.SIGINT)
        output = process.stderr.read()
        assert process.wait() == 130, output
    return output


def test_the_manuals_silent_bug_is_undone_despite_ctrl_c(harness_factory, cli, environment):
    consumer = harness_factory("Every")
    consumer.put("p", 0)
    since = time.strftime("%H:%M:%S", time.gmtime(wait_for_next_second()))
    for price in 1, 2:
        consumer.put("p", price)
    consumer.poll()
    consumer.clear_sink()
    example = read_example("silent-bug").replace("Ledger", "Every").replace("10:00", since)
    pause, dry_run, redeliver, resume = (line.partition(" ")[2] for line in example.splitlines() if line[0] != "#")

    cli(pause)
    consumer.put("p", 3)
    with ThreadPoolExecutor(1) as pool:
        delivery = pool.submit(consumer.poll)
        try:
            assert "3 records to deliver again" in cli(dry_run)
            assert consumer.store.redeliveries.load() is None
            assert "continues by itself" in run_and_interrupt(redeliver, environment, consumer.store.redeliveries.load)
            redelivery_id = consumer.store.redeliveries.load().id
            output = cli(redeliver, exit_code=1)
            assert all(part in output for part in ("Attaching", "3 records enqueued", "Held by the pause"))
            assert (consumer.store.redeliveries.load().id, consumer.read_applied_writes()) == (redelivery_id, [])
        finally:
            cli(resume)
        delivery.result()

    wait_until(lambda: not consumer.list_parked_ids(), "the replay that `resume` started")
    assert consumer.list_applied_prices("p") == [1, 2, 3, 3]


def test_under_latest_state_it_delivers_the_selected_items_after_a_prompt(harness_factory, cli):
    consumer = harness_factory("Latest")
    since = datetime.fromtimestamp(wait_for_next_second()).astimezone().isoformat()
    for item_id, price in ("a", 1), ("b", 2), ("a", 3):
        consumer.put(item_id, price)

    def redeliver_with_response(response, exit_code):
        controller, terminal = pty.openpty()
        with os.fdopen(controller, "w") as keyboard, os.fdopen(terminal) as stdin:
            print(response, file=keyboard, flush=True)
            line = f"redeliver -c Latest --since {since} --key a"
            return cli(line, stdin=stdin, exit_code=exit_code, env={"FORCE_COLOR": "1"})  # With progress bars.

    assert "Deliver them again?" in redeliver_with_response("n", exit_code=1)
    assert consumer.store.redeliveries.load() is None
    assert "2 records enqueued, and all delivered" in redeliver_with_response("y", exit_code=0)
    assert consumer.read_applied_writes() == [("a", 3)]


@pytest.mark.parametrize(
    ("line", "expected_text"),
    [
        ("redeliver -c Every --since 2d --yes", "Error: The stream keeps records for 24 hours"),
        ("pause -c DirectS3 --live", "Error: Only a relay can pause live delivery"),
    ],
)
def test_a_refusal_of_the_replay_function_is_a_plain_error(cli, line, expected_text):
    assert cli(line, exit_code=2).splitlines()[-1].startswith(expected_text)
