"""`resync --keys` sends a delete only for an id that was read unambiguously and confirmed."""

import io
import json
from types import SimpleNamespace

import pytest
from click.testing import CliRunner

from resilient_stream_tools import operations
from resilient_stream_tools.cli import main
from resilient_stream_tools.cli.options import Target
from resilient_stream_tools.testing import ModelStream, ModelTable, VirtualClock
from resilient_stream_tools.testing.memory_adapters import MemoryTable

AWS_TABLE_OUTPUT = "--------\n| Scan |\n+------+\n|  p1  |\n|  p2  |\n+------+\n"


class TerminalInput(io.BytesIO):
    def isatty(self):
        return True


class ResyncHarness:
    """Runs the command on a table that has the items p1 and p2, and records the ids that it sends."""

    def __init__(self, monkeypatch, key_path):
        table = ModelTable(ModelStream(VirtualClock()), keys=["id"])
        for item_id in ("p1", "p2"):
            table.put({"id": item_id})
        self.settings = SimpleNamespace(delivery="LATEST_STATE", resync="StateMachine")
        consumer = SimpleNamespace(name="Shop/Sync", settings=self.settings, table=MemoryTable(table, {"id": "S"}))
        self.sent_ids = []
        self._key_path = key_path
        monkeypatch.setattr(Target, "find_consumer", lambda _: consumer)
        monkeypatch.setattr(operations, "resync", self._record_resync)

    def _record_resync(self, _consumer, keys, **_options):
        self.sent_ids += keys
        return [{"synced": len(keys), "parked": 0, "absent": 0}]

    def run_resync(self, content, *options, response=None):
        """With a `response`, standard input is a terminal on which it is typed."""
        self._key_path.write_text(content)
        stdin = TerminalInput(response.encode()) if response else None
        arguments = ["resync", "--stack", "Shop", "--keys", str(self._key_path), *options]
        return CliRunner().invoke(main, arguments, input=stdin, catch_exceptions=False)


@pytest.fixture
def harness(monkeypatch, tmp_path):
    return ResyncHarness(monkeypatch, tmp_path / "keys")


def test_ids_that_all_have_items_need_no_confirmation(harness):
    result = harness.run_resync("p1\np2\n")
    assert (result.exit_code, harness.sent_ids) == (0, ["p1", "p2"])


@pytest.mark.parametrize(
    ("options", "response", "exit_code", "expected_ids"),
    [
        ([], None, 2, []),
        (["--json"], "y\n", 2, []),
        ([], "n\n", 1, []),
        ([], "y\n", 0, ["p1", "p9"]),
        (["--yes"], None, 0, ["p1", "p9"]),
    ],
)
def test_an_id_with_no_item_is_shown_and_sent_only_after_confirmation(
    harness, options, response, exit_code, expected_ids
):
    result = harness.run_resync("p1\n\np9\n", *options, response=response)
    assert (result.exit_code, harness.sent_ids) == (exit_code, expected_ids)
    assert "Ids with no item in the table: 1 of 2" in result.stderr
    assert "line 3: p9" in result.stderr
    assert ("--yes" in result.stderr) == (exit_code == 2)


def test_a_dry_run_lists_every_absent_id_and_the_prompt_only_the_first(harness):
    item_ids = [f"p{number}" for number in range(1, 101)]
    result = harness.run_resync("\n".join(item_ids), "--dry-run")
    assert (result.exit_code, json.loads(result.stdout), harness.sent_ids) == (0, item_ids, [])
    assert "98 of 100" in result.stderr
    assert "line 100: p100" in result.stderr

    prompt = harness.run_resync("\n".join(item_ids), response="n\n").stderr
    assert "line 100" not in prompt
    assert "--dry-run lists all" in prompt


def test_an_absent_id_cannot_send_control_characters_to_the_terminal(harness):
    assert "line 1: \\x1b[2J" in harness.run_resync('"\\u001b[2J"', "--dry-run").stderr


@pytest.mark.parametrize(
    "content",
    [
        "- p1\n- p2\n",
        "'p1'\n'p2'\n",
        "p1 # stale\n",
        AWS_TABLE_OUTPUT,
        '1) "p1"\n2) "p2"\n',
        "product:p1\nproduct:p2\n",
        "sku\np1\np2\n",
        "product_id\np1\np2\n",
    ],
)
def test_yes_does_not_send_a_misparsed_line_as_a_delete(harness, content):
    result = harness.run_resync(content, "--yes")
    assert (result.exit_code, harness.sent_ids) == (2, [])
    assert "line 1: " in result.stderr


@pytest.mark.parametrize("options", [[], ["--dry-run"]])
def test_every_change_is_rejected_before_the_file_is_read(harness, options):
    harness.settings.delivery, harness.settings.resync = "EVERY_CHANGE", None
    result = harness.run_resync("{ malformed", *options)
    assert result.exit_code == 2
    assert "has delivery=EVERY_CHANGE" in result.stderr
    assert "add_resync" not in result.stderr


def test_a_consumer_with_no_state_machine_can_only_validate_a_file(harness):
    harness.settings.resync = None
    assert "Call add_resync()" in harness.run_resync("{ malformed").stderr
    assert json.loads(harness.run_resync("p1", "--dry-run").stdout) == ["p1"]
