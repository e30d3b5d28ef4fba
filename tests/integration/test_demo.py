"""`make demo` and `make local`, run through make as the README shows."""

import json
import os
import re
import signal
import subprocess
from urllib.request import urlopen

import pytest

from local.demo import report_result
from local.install import PROJECT_ROOT
from local.reference import Comparison
from local.server import wait_until
from tests.support.manual import find_example_line, resolve_make_command


def parse_table_rows(output):
    rows = (re.split(r" {2,}", line.strip()) for line in output.splitlines())
    return {label: cells for label, *cells in rows}


def test_the_demo_prints_each_scenario_and_ends_with_equal_sinks():
    demo = subprocess.run(
        resolve_make_command(find_example_line("first-commands", "make demo")),
        cwd=PROJECT_ROOT,
        env=os.environ | {"COLUMNS": "80"},
        capture_output=True,
        text=True,
    )

    assert demo.returncode == 0, demo.stdout + demo.stderr
    table = parse_table_rows(demo.stdout)
    assert table["Indexed from A"] == ["p1 p2", "p1 p2 p4 p5", "p1 p2 p4 p5"]
    assert table["Indexed from B"] == ["p6 p7 p8"] * 3
    assert table["Shard A"] == ["blocked", "finished", "finished"]
    assert table["Batches from A"][-1] == "1"
    assert table["BAD"] == ["still retried", "abandoned", "parked"]
    assert table["after 60 min"] == ["59 min", "caught up", "caught up"]
    assert "but is 'free'" in demo.stdout
    assert "TypeError: price.toFixed is not a function" in demo.stdout
    assert "Imported products parked: 500. Healthy products indexed: 20." in demo.stdout
    # The bound is 10 seconds and the time to park. The margin is for a loaded machine.
    assert float(re.search(r"from write to index: median [\d.]+ s, worst ([\d.]+) s", demo.stdout)[1]) < 60
    assert "In the outage: 0 records wait in the stream. Parked products: 663." in demo.stdout
    assert "After the outage: 0 records wait in the stream. Parked products: 1." in demo.stdout
    assert "Parked products: 1 before replay, 0 after" in demo.stdout
    assert table["903"] == ["903", "903", "0"]


KETTLE = {"p1": {"price": 25}}


@pytest.mark.parametrize(
    ("comparison", "parked"),
    [
        (Comparison(KETTLE, {}, KETTLE), []),
        (Comparison(KETTLE, KETTLE, {"p1": {"price": 24}}), []),
        (Comparison({}, KETTLE, KETTLE), []),
        (Comparison(KETTLE, KETTLE, KETTLE), ["a dead letter"]),
    ],
)
def test_the_demo_fails_on_any_difference_or_dead_letter(comparison, parked):
    with pytest.raises(SystemExit, match="Failed"):
        report_result(comparison, parked)


def test_the_playground_polls_in_the_background_and_its_instructions_work(tmp_path):
    log = tmp_path / "output"
    with (
        log.open("w") as output,
        subprocess.Popen(
            resolve_make_command("make local"),
            cwd=PROJECT_ROOT,
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            text=True,
            bufsize=1,
            # A background job ignores SIGINT, and its children would inherit that.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        ) as playground,
    ):

        def wait_for_output(pattern):
            def find_match():
                assert playground.poll() is None, log.read_text()
                return re.search(pattern, log.read_text(), re.DOTALL)

            return wait_until(find_match, f"the playground to print {pattern}", timeout=600)[0]

        def run_in_another_terminal(command):
            exports = wait_for_output("unset AWS_PROFILE.*?\n\n")
            return subprocess.run(["sh", "-c", exports + command], capture_output=True, text=True).stdout

        try:
            url = wait_for_output(r"http://\S+/_search[^']+")
            playground.stdin.write("stop search\nsearch kettle\nstart search\n")
            wait_for_output("Command failed.*Starting the search server")

            playground.stdin.write("put p1 25 Red kettle\nput p2 free Teapot\n")
            listing = wait_for_output("resilient-stream list\n")
            wait_until(lambda: "p2" in run_in_another_terminal(listing), "the poison product to be listed")
            wait_until(lambda: json.load(urlopen(url))["hits"]["hits"], "the kettle to be indexed")
            assert "PoisonRecord" in run_in_another_terminal(wait_for_output("resilient-stream status\n"))
        finally:
            playground.send_signal(signal.SIGINT)

    assert playground.returncode == 130
    assert "Traceback" not in log.read_text()
    with pytest.raises(OSError, match="refused"):
        urlopen(url)
