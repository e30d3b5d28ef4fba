"""The manual's example tests pass, and its plot is current."""

import json
import subprocess
import sys

from benchmarks import plot
from benchmarks.simulated_sides import synthesize_our_template
from resilient_stream_runtime import Delivery
from resilient_stream_tools.testing import stream_record
from tests.support.manual import read_example

# The examples of one page build on each other.
EXAMPLES_BY_FILE = {
    "test_concepts.py": ["one-bad-record"],
    "test_idempotency.py": ["test-redelivery"],
    "test_ordering.py": ["test-aggregate-order"],
    "test_testing.py": ["test-first", "test-outage", "test-export", "test-one-event", "test-poller"],
}


def test_the_examples_pass_in_a_separate_project(tmp_path):
    for file_name, names in EXAMPLES_BY_FILE.items():
        (tmp_path / file_name).write_text("\n\n".join(map(read_example, names)))
    (tmp_path / "cdk.out").mkdir()
    (tmp_path / "cdk.out/Shop.template.json").write_text(json.dumps(synthesize_our_template(Delivery.LATEST_STATE)))
    dead_letter = {"format": 1, "item_id": "p1", "cause": {}, "record": stream_record({"id": "p1"}, new={})}
    (tmp_path / "letters.jsonl").write_text(json.dumps(dead_letter))

    result = subprocess.run([sys.executable, "-m", "pytest", "-q"], cwd=tmp_path, capture_output=True, text=True)
    assert result.stdout.splitlines()[-1].startswith(f"{sum(map(len, EXAMPLES_BY_FILE.values()))} passed"), (
        result.stdout
    )


def test_the_committed_plot_matches_the_simulation():
    assert plot.SVG_PATH.read_text(encoding="utf-8") == plot.render_svg(), "Run python -m benchmarks.plot"
