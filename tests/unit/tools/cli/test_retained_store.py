"""`--dead-letter-table`, for a store whose source table cannot be read."""

from types import SimpleNamespace

import pytest
from botocore.exceptions import ClientError

from resilient_stream_runtime import PoisonRecord, record_handler
from resilient_stream_tools.operations import BadRequest
from resilient_stream_tools.operations.retained_store import RetainedStore
from tests.support.cli_harness import CliHarness

OPTION = "--dead-letter-table Store"


def describe_missing_table(**_request):
    raise ClientError({"Error": {"Code": "ResourceNotFoundException"}}, "DescribeTable")


@pytest.fixture
def open_store(create_consumer, monkeypatch):
    """A factory that parks `items`, and returns `run_command` and the store as the operations API opens it."""

    @record_handler
    def handler(_change):
        raise PoisonRecord("no price")

    def create(name, *items, seconds=90):
        model = create_consumer(handler, name=name)
        for item in items:
            model.table.put(item)
        model.run(seconds)
        operator = CliHarness(model)
        account = SimpleNamespace(dynamodb=SimpleNamespace(describe_table=describe_missing_table))
        store = RetainedStore(account, operator.store)
        monkeypatch.setattr("resilient_stream_tools.operations.open_dead_letter_table", lambda name: store)
        return operator.run_command, store

    return create


@pytest.mark.parametrize("seconds", [1, 90], ids=["unknown table", "deleted table"])
def test_records_are_listed_shown_and_exported(open_store, seconds):
    run_command, _ = open_store("Outbox", {"order": "a", "line": 1}, {"order": "a", "line": 2}, seconds=seconds)

    assert OPTION in run_command(f"list {OPTION}", exit_code=0)
    assert "unknown, because the source table" in run_command(f"show {OPTION} --key a", exit_code=0)
    (detail,) = run_command(f"""show {OPTION} --key '{{"order": "a", "line": 2}}' --json""", exit_code=0)
    assert (len(detail["held_letters"]), "item" in detail) == (2, False)
    assert "Exported 2 dead letters" in run_command(f"export {OPTION}", exit_code=0)


def test_a_dirty_item_is_not_exported_as_a_delete(open_store):
    run_command, _ = open_store("Latest", {"id": "p"})

    output = run_command(f"export {OPTION}", exit_code=1)

    assert ("REMOVE" in output, "Skipped 1 item under LATEST_STATE" in output) == (False, True)


def test_a_write_is_refused_with_its_reason(open_store):
    run_command, store = open_store("Every", {"id": "p"})

    for command in ("replay --all", "discard --all --yes", "pause", "resume", "resync", "status"):
        assert "needs a consumer" in run_command(f"{command} {OPTION}", exit_code=2)
    for write in (lambda: store.replay(store.items()), store.resume):
        with pytest.raises(BadRequest, match="dead_letter_table="):
            write()
