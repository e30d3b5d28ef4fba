"""Common Node.js handlers behind the relay: what it guarantees for them, and what only their own code can fix."""

import shutil
from pathlib import Path

import pytest

from local.install import install_powertools_batch
from tests.support.manual import read_example
from tests.support.workloads import HOUR, MINUTE

pytestmark = pytest.mark.slow

COMMON_HANDLERS = ["powertools_parallel", "powertools_sequential", "promise_all"]
CORRECTED_HANDLERS = ["awaiting_loop", "migration_guide"]


class FileSink:
    """Reads and writes the state files of node_handlers/sink.mjs."""

    def __init__(self, directory):
        self._directory = directory
        (directory / "applied.txt").touch()

    def reject(self, item_id, version):
        (self._directory / f"reject-{item_id}-{version}").touch()

    def accept(self, item_id, version):
        (self._directory / f"reject-{item_id}-{version}").unlink()

    def get_versions(self, item_id):
        rows = map(str.split, (self._directory / "applied.txt").read_text().splitlines())
        return [int(version) for applied_id, version in rows if applied_id == item_id]


@pytest.fixture
def sink(tmp_path):
    return FileSink(tmp_path)


@pytest.fixture
def create_node_consumer(create_consumer, tmp_path):
    shutil.copytree(Path(__file__).with_name("node_handlers"), tmp_path, dirs_exist_ok=True)
    (tmp_path / "node_modules").symlink_to(install_powertools_batch())
    (tmp_path / "migration_guide.mjs").write_text(read_example("powertools-typescript"))

    def create(handler_name, *, deduplicates=False):
        return create_consumer(
            tmp_path / f"{handler_name}.mjs", environment={"DEDUPLICATE": "yes"} if deduplicates else {}
        )

    return create


def write_versions(consumer, item_id, *versions, **attributes):
    for version in versions:
        consumer.table.put({"id": item_id, "n": version, **attributes})


@pytest.mark.parametrize("handler_name", COMMON_HANDLERS + CORRECTED_HANDLERS)
def test_a_bad_record_is_parked_and_blocks_only_its_key_until_it_is_fixed(create_node_consumer, sink, handler_name):
    consumer = create_node_consumer(handler_name)
    sink.reject("bad", 1)
    for version in (1, 2, 3):
        for item_id in ("before", "bad", "after"):
            write_versions(consumer, item_id, version)
        consumer.run(MINUTE)

    assert {item_id: summary.letters for item_id, summary in consumer.parked.items()} == {"bad": 3}
    assert sink.get_versions("bad") == []
    for item_id in ("before", "after"):
        versions = sink.get_versions(item_id)
        assert (versions, set(versions)) == (sorted(versions), {1, 2, 3})  # Delivery is at least once.

    sink.accept("bad", 1)
    consumer.run(HOUR)
    assert (sink.get_versions("bad"), consumer.parked) == ([1, 2, 3], {})


@pytest.mark.parametrize("handler_name", COMMON_HANDLERS)
def test_a_deduplicating_handler_gets_no_successor_of_a_record_that_fails_for_an_hour(
    create_node_consumer, sink, handler_name
):
    consumer = create_node_consumer(handler_name, deduplicates=True)
    sink.reject("account", 1)
    for version in (1, 2, 3):
        write_versions(consumer, "account", version)
        consumer.run(5 * MINUTE)
    consumer.run(45 * MINUTE)
    sink.accept("account", 1)

    consumer.run(2 * HOUR)

    assert (sink.get_versions("account"), consumer.parked) == ([1, 2, 3], {})


@pytest.mark.parametrize(
    ("handler_name", "cause_type", "has_message"),
    [
        ("powertools_parallel", "FullBatchFailureError", False),
        ("powertools_no_throw", "ReportedFailure", False),
        ("migration_guide", "RangeError", True),
    ],
)
@pytest.mark.parametrize("item_ids", [["bad"], ["before", "bad", "after"]], ids=["alone", "in a batch"])
def test_powertools_keeps_the_real_error_only_if_the_handler_rethrows_it(
    create_node_consumer, sink, item_ids, handler_name, cause_type, has_message
):
    consumer = create_node_consumer(handler_name)
    sink.reject("bad", 1)
    for item_id in item_ids:
        write_versions(consumer, item_id, 1)

    consumer.run()

    cause = consumer.parked["bad"].cause
    assert (cause.type, cause.message == "unknown currency") == (cause_type, has_message)


@pytest.mark.parametrize("is_replayed", [False, True], ids=["live", "replayed"])
@pytest.mark.parametrize(
    ("handler_name", "expected_versions"),
    [
        ("powertools_parallel", [1, 3, 2]),
        ("promise_all", [1, 3, 2]),
        ("powertools_sequential", [1, 2, 3]),
        ("awaiting_loop", [1, 2, 3]),
        ("migration_guide", [1, 2, 3]),
    ],
)
def test_a_parallel_handler_reorders_one_key_within_an_event(
    create_node_consumer, sink, handler_name, expected_versions, is_replayed
):
    consumer = create_node_consumer(handler_name)
    if is_replayed:
        sink.reject("account", 1)
    write_versions(consumer, "account", 1)
    consumer.run()
    write_versions(consumer, "account", 2, latency=20)
    write_versions(consumer, "account", 3)
    consumer.run()
    if is_replayed:
        sink.accept("account", 1)
        consumer.replay()

    assert (sink.get_versions("account"), consumer.parked) == (expected_versions, {})


@pytest.mark.parametrize(
    ("handler_name", "deduplicates", "expected_versions"),
    [
        ("powertools_sequential", True, [2, 1]),
        ("powertools_sequential", False, [2, 1, 2]),
        ("promise_all", True, [2, 1]),
        ("awaiting_loop", True, [1, 2]),
        ("migration_guide", True, [1, 2]),
    ],
)
def test_a_handler_that_continues_after_a_failure_applies_the_successor_in_the_same_live_event(
    create_node_consumer, sink, handler_name, deduplicates, expected_versions
):
    consumer = create_node_consumer(handler_name, deduplicates=deduplicates)
    sink.reject("account", 1)
    write_versions(consumer, "account", 1, 2)
    consumer.run()
    sink.accept("account", 1)

    assert consumer.replay() == {"account": "healed"}
    assert sink.get_versions("account") == expected_versions


def test_a_swallowed_error_loses_the_record(create_node_consumer, sink):
    consumer = create_node_consumer("swallowed_error")
    sink.reject("account", 1)
    write_versions(consumer, "account", 1)
    consumer.run()
    assert (consumer.poller.history[0].fate, consumer.parked, sink.get_versions("account")) == ("acknowledged", {}, [])


def test_an_unawaited_write_is_acknowledged_before_it_reaches_the_sink(create_node_consumer, sink):
    consumer = create_node_consumer("unawaited_promise")
    write_versions(consumer, "account", 1, latency=500)
    consumer.run(HOUR)
    assert (consumer.poller.history[0].fate, consumer.parked, sink.get_versions("account")) == ("acknowledged", {}, [])
