"""The deployed library on the emulator, with every function under its own role."""

import json
import sqlite3
import time
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from typing import NamedTuple

import pytest
from botocore.exceptions import ClientError

from local.install import LocalError
from local.server import wait_until
from resilient_stream_runtime.model.errors import CauseKind
from resilient_stream_runtime.settings import FAILURE_OBJECT_PREFIX
from resilient_stream_runtime.store import EntryType
from resilient_stream_tools.testing import Assumptions
from tests.integration.library import STACK, DeployedConsumerHarness

pytestmark = pytest.mark.xdist_group("library_stack")


def put_items_with_one_poison(consumer):
    for item_id, price in [("p1", 1), ("p2", 2), ("bad", "free"), ("p4", 4), ("p5", 5)]:
        consumer.put(item_id, price)


HEALTHY_PRICES = {"p1": 1, "p2": 2, "p4": 4, "p5": 5}


class Hang(NamedTuple):
    consumer: DeployedConsumerHarness
    writes_at_return: list
    operator_statuses: list
    schedule: Future


@pytest.fixture(scope="module")
def hang(emulator, library_outputs):
    """A hang that the relay has left running. Its key is leased for about a minute, in which the other tests run."""
    consumer = DeployedConsumerHarness(emulator, STACK, "Hanging")
    consumer.put("first", 1)  # The relay needs a usual duration to compare with.
    consumer.poll()
    consumer.put("hung", "slow")
    consumer.put("same batch", 2)
    consumer.poll()
    writes_at_return = consumer.read_applied_writes()

    consumer.put("hung", 3)
    consumer.put("next batch", 4)
    consumer.poll()
    operator_statuses = [outcome.status for _, outcome in consumer.operations.replay(consumer.list_summaries())]
    consumer.apply_fix()  # The invocation ends, which the relay does not see.
    with ThreadPoolExecutor(1) as pool:
        schedule = pool.submit(wait_until, lambda: not consumer.replay()["backlog"], "scheduled replay", timeout=180)
        yield Hang(consumer, writes_at_return, operator_statuses, schedule)


def test_the_relay_leaves_a_hang_running_and_delivers_other_keys(hang):
    assert hang.writes_at_return == [("first", 1), ("same batch", 2)]
    assert hang.consumer.list_applied_prices("next batch") == [4]
    assert hang.operator_statuses == ["busy"]

    # The only attempt so far writes its change, so it was still running when the relay returned.
    assert wait_until(lambda: hang.consumer.list_applied_prices("hung"), "the late write") == ["slow"]
    assert len(hang.consumer.read_attempt_times("hung")) == 1
    [summary] = hang.consumer.list_summaries()
    assert (summary.item_id, summary.letters, summary.cause.type) == ("hung", 2, "StillRunning")


@pytest.mark.parametrize("name", ["Latest", "Every"])
def test_a_poison_record_is_parked_within_one_invocation_and_replayed_after_the_fix(harness_factory, name):
    consumer = harness_factory(name)
    put_items_with_one_poison(consumer)
    consumer.poll()

    assert consumer.read_applied_writes() == list(HEALTHY_PRICES.items())
    assert consumer.poller.invocations == 1
    [summary] = consumer.list_summaries()
    assert (summary.item_id, summary.cause.message) == ("bad", "price must be a number, but is 'free'")

    consumer.apply_fix()
    assert consumer.replay_all() == []
    assert consumer.read_prices() == HEALTHY_PRICES | {"bad": "free"}


def test_the_relay_starts_replay_through_its_queue_with_no_schedule(harness_factory, emulator):
    consumer = harness_factory("Outbox")
    consumer.set_triggered_replay(is_enabled=True)
    consumer.put("order", "fail once", line=1)
    consumer.put("order", 2, line=2)
    consumer.poll()
    assert consumer.poller.metrics.total("Parked", Consumer=consumer.settings.name) == 1

    # The emulator runs no schedule, and the relay is not invoked again.
    wait_until(lambda: not consumer.list_parked_ids(), "the triggered replay", timeout=45)

    assert consumer.read_applied_writes() == [("order|1", "fail once"), ("order|2", 2)]
    consumer.wait_for_intake()
    assert not emulator.count_log_matches(consumer.operations.replay_log_group, "counting the stream's shards")


def test_a_hot_key_drains_in_order_after_its_fix_while_writes_continue(harness_factory):
    consumer = harness_factory("Every")
    consumer.set_triggered_replay(is_enabled=True)
    prices = ["free"]
    consumer.put("hot", "free")

    def write_changes(count):
        for _ in range(count):
            prices.append(len(prices))
            consumer.put("hot", prices[-1])
        consumer.put("other", len(prices))
        consumer.poll()
        assert consumer.read_prices()["other"] == len(prices)

    for _ in range(3):
        write_changes(100)
    assert [(summary.item_id, summary.letters) for summary in consumer.list_summaries()] == [("hot", 301)]
    assert consumer.list_applied_prices("hot") == []

    def write_and_check_unblocked():
        write_changes(5)
        return consumer.read_prices().get("hot") == prices[-1] and not consumer.list_parked_ids()

    consumer.apply_fix()
    consumer.redeploy()
    with ThreadPoolExecutor(1) as pool:
        scheduled_run = pool.submit(consumer.replay)
        wait_until(write_and_check_unblocked, "the hot key to drain")
        scheduled_run.result()

    assert write_and_check_unblocked()
    assert consumer.list_applied_prices("hot") == prices


def test_a_dead_letter_that_fails_replay_stays_parked_and_counts_in_the_backlog_metric(harness_factory):
    consumer = harness_factory("Latest")
    consumer.put("bad", "free")
    consumer.poll()
    consumer.replay()

    assert consumer.list_parked_ids() == ["bad"]
    assert consumer.poller.metrics.maximum("Backlog", Consumer=consumer.settings.name) == 1


def test_latest_state_replay_neither_overwrites_newer_data_nor_recreates_a_deleted_item(harness_factory):
    consumer = harness_factory("Latest")
    consumer.put("corrected", "free")
    consumer.put("deleted", "free")
    consumer.poll()
    assert consumer.list_parked_ids() == ["corrected", "deleted"]

    consumer.put("corrected", 7)
    consumer.delete("deleted")
    consumer.poll()
    consumer.apply_fix()
    consumer.replay()

    assert set(consumer.read_applied_writes()) == {("corrected", 7), ("deleted", None)}
    assert consumer.list_parked_ids() == []


def test_every_change_blocks_later_changes_to_the_item_and_releases_them_in_order(harness_factory):
    consumer = harness_factory("Every")
    for price in (1, "free", 3):
        consumer.put("held", price)
    consumer.poll()
    consumer.put("held", 4)
    consumer.delete("held")
    consumer.put("other", 9)
    consumer.poll()
    assert consumer.read_applied_writes() == [("held", 1), ("other", 9)]

    consumer.apply_fix()
    consumer.replay_all()
    consumer.put("held", 5)
    consumer.poll()

    assert consumer.list_applied_prices("held") == [1, "free", 3, 4, None, 5]
    assert consumer.list_parked_ids() == []


@pytest.mark.parametrize(("name", "fault"), [("Latest", "down"), ("Node", "down"), ("Every", "unloadable")])
def test_a_short_outage_or_a_bad_deploy_is_waited_out_in_the_stream(harness_factory, name, fault):
    consumer = harness_factory(name)
    consumer.redeploy()
    for index in range(30):
        consumer.put(f"p{index % 20}", index)

    with consumer.poll_with_fault(fault):
        time.sleep(1.5)
        assert consumer.read_applied_writes() == []

    assert consumer.read_prices() == {f"p{index % 20}": index for index in range(30)}
    assert (consumer.list_parked_ids(), consumer.poller.failures, consumer.poller.invocations) == ([], [], 1)


def test_a_node_handler_that_throws_has_its_poison_record_parked_and_replayed_in_order(harness_factory):
    consumer = harness_factory("Node")
    put_items_with_one_poison(consumer)
    consumer.poll()
    consumer.put("bad", 3)
    consumer.poll()

    [summary] = consumer.list_summaries()
    assert (summary.item_id, summary.letters, summary.cause.type) == ("bad", 2, "TypeError")
    assert summary.cause.message == "price must be a number, but is free"
    assert (consumer.read_prices(), consumer.poller.failures) == (HEALTHY_PRICES, [])

    consumer.apply_fix()
    consumer.replay_all()
    assert consumer.list_applied_prices("bad") == ["free", 3]


@pytest.mark.parametrize("fault", ["exit", "abort"])
def test_a_record_that_crashes_the_process_is_parked(harness_factory, fault):
    consumer = harness_factory("Every")
    for item_id, price in [("before", 1), ("bad", fault), ("after", 2), ("bad", 3)]:
        consumer.put(item_id, price)
    consumer.poll()
    consumer.put("later", 4)
    consumer.poll()

    [summary] = consumer.list_summaries()
    assert (summary.item_id, summary.letters, summary.cause.type) == ("bad", 2, "Runtime.ExitError")
    assert consumer.read_prices() == {"before": 1, "after": 2, "later": 4}


def test_a_record_that_times_out_is_parked_with_no_later_side_effects(harness_factory):
    consumer = harness_factory("Every")
    consumer.put("bad", "hang")
    consumer.poll()
    consumer.put("bad", 3)
    consumer.put("later", 4)
    consumer.poll()
    time.sleep(1)  # The write that the handler queued is due 4 seconds after the start of its 3-second invocation.

    [summary] = consumer.list_summaries()
    assert (summary.item_id, summary.letters, summary.cause.type) == ("bad", 2, "HandlerTimeout")
    assert consumer.read_prices() == {"later": 4}
    with closing(sqlite3.connect(consumer.sink_directory / "ledger.db")) as database:
        assert database.execute("SELECT * FROM entries").fetchall() == []


@pytest.mark.parametrize(("name", "service"), [("DirectS3", "s3"), ("DirectSqs", "sqs"), ("DirectSns", "sns")])
def test_without_a_relay_the_shard_advances_and_the_abandoned_record_is_replayed(harness_factory, name, service):
    consumer = harness_factory(name)
    put_items_with_one_poison(consumer)
    consumer.poll()

    assert consumer.read_prices() == HEALTHY_PRICES
    assert [failure.destination.split(":")[2] for failure in consumer.poller.failures] == [service]
    [summary] = consumer.list_summaries()
    assert (summary.item_id, summary.cause.kind) == ("bad", CauseKind.ABANDONED)

    consumer.apply_fix()
    consumer.replay()

    assert consumer.read_prices() == HEALTHY_PRICES | {"bad": "free"}
    assert consumer.list_parked_ids() == []


@pytest.mark.parametrize("name", ["DirectS3", "DirectSqs"])
def test_intake_stores_each_record_of_a_merged_failure(harness_factory, name):
    consumer = harness_factory(name, assumptions=Assumptions(merges_failures=True))
    for item_id, price in [("before", 1), ("bad1", "free"), ("bad2", "gratis"), ("after", 4)]:
        consumer.put(item_id, price)
    consumer.poll()

    assert len(consumer.poller.failures) == 1
    assert consumer.list_parked_ids() == ["bad1", "bad2"]


def test_under_every_change_a_record_that_lambda_abandoned_is_replayed_only_on_request(harness_factory):
    consumer = harness_factory("Node")
    consumer.put("overtaken", "free")
    consumer.put("current", "free")
    consumer.abandon()
    consumer.put("overtaken", 2)
    consumer.poll()
    consumer.apply_fix()

    consumer.replay()
    assert consumer.list_parked_ids() == ["current", "overtaken"]

    consumer.replay_all()
    assert consumer.read_prices() == {"current": "free", "overtaken": 2}
    assert consumer.list_parked_ids() == ["overtaken"]

    assert consumer.replay_all(overtaken=True) == []
    assert consumer.read_applied_writes()[-1] == ("overtaken", "free")


def test_an_unparsable_message_is_stored_and_does_not_block_other_messages(harness_factory, emulator):
    consumer = harness_factory("DirectSqs")
    emulator.get_client("sqs").send_message(QueueUrl=consumer.settings.queue_url, MessageBody="not a failure record")
    consumer.put("bad", "free")
    consumer.poll()
    consumer.apply_fix()

    assert consumer.replay()["backlog"] == 1
    assert consumer.read_prices() == {"bad": "free"}
    [summary] = consumer.list_summaries()
    assert summary.cause.kind == CauseKind.UNREADABLE
    entries = consumer.store.entries.iter_all(summary.sequence_id, EntryType.ABANDONED)
    assert [entry.payload for entry in entries] == [{"message": "not a failure record"}]


def test_resync_backfills_the_whole_table_and_parks_a_bad_item(harness_factory):
    consumer = harness_factory("Latest")
    for index in range(150):
        consumer.put(f"p{index}", index)
    consumer.put("bad", "free")

    totals = consumer.resync()

    assert consumer.read_prices() == {f"p{index}": index for index in range(150)}
    assert consumer.list_parked_ids() == ["bad"]
    assert (totals["scanned"], totals["synced"], totals["parked"]) == (151, 150, 1)


def test_resync_of_listed_ids_syncs_only_those_and_deletes_an_orphan(harness_factory):
    consumer = harness_factory("Latest")
    consumer.put("listed", 1)
    consumer.put("unlisted", 2)

    consumer.resync(["listed", "orphan"])

    assert set(consumer.read_applied_writes()) == {("listed", 1), ("orphan", None)}


def test_a_resync_with_invalid_input_fails_and_reports_the_valid_input(harness_factory, emulator):
    consumer, step_functions = harness_factory("Latest"), emulator.get_client("stepfunctions")
    state_machine_arn = consumer.operations.physical_ids[consumer.settings.resync]

    arn = step_functions.start_execution(stateMachineArn=state_machine_arn, input='{"keys": []}')["executionArn"]
    wait_until(lambda: step_functions.describe_execution(executionArn=arn)["status"] != "RUNNING", "the resync")

    execution = step_functions.describe_execution(executionArn=arn)
    assert (execution["status"], execution["error"]) == ("FAILED", "InvalidResync")
    assert "Start a resync with" in execution["cause"]


def test_the_relay_can_write_failure_objects_but_not_read_or_delete_them(harness_factory, emulator):
    consumer = harness_factory("Latest")
    s3 = emulator.get_client("s3", role=consumer.role)
    # Intake does not delete an object that it cannot parse.
    location = {"Bucket": consumer.settings.bucket, "Key": FAILURE_OBJECT_PREFIX + "unreadable"}
    s3.put_object(**location, Body=b"")
    wait_until(consumer.list_summaries, "intake")

    for operation in (s3.get_object, s3.delete_object):
        with pytest.raises(ClientError, match="AccessDenied"):
            operation(**location)
    emulator.get_client("s3").delete_object(**location)


def test_the_operator_can_read_the_store_but_not_write_it(harness_factory, emulator, operator_role_arn):
    store = harness_factory("Latest").settings.store
    dynamodb = emulator.get_client("dynamodb", role=operator_role_arn)

    assert dynamodb.scan(TableName=store)["Items"] == []
    with pytest.raises(ClientError, match="AccessDenied"):
        dynamodb.put_item(TableName=store, Item={"pk": {"S": "a"}, "sk": {"S": "b"}})


def test_a_role_reads_its_own_stream_and_no_other(harness_factory, emulator):
    own, other = harness_factory("Latest"), harness_factory("Every")
    streams = emulator.get_client("dynamodbstreams", role=own.role)

    assert streams.describe_stream(StreamArn=own.stream.arn)["StreamDescription"]["Shards"]
    with pytest.raises(ClientError, match="AccessDenied"):
        streams.describe_stream(StreamArn=other.stream.arn)


def test_a_function_runs_with_only_the_permissions_of_its_role(harness_factory, emulator):
    """Verifies that IAM is enforced, so that the other tests would detect a missing grant."""
    consumer, iam = harness_factory("Latest"), emulator.get_client("iam")
    role = emulator.get_client("lambda").get_function_configuration(FunctionName=consumer.replay_function)["Role"]
    policy = {"RoleName": role.rpartition("/")[2], "PolicyName": "Withdrawn"}
    deny_statement = {"Effect": "Deny", "Action": "dynamodb:Query", "Resource": "*"}

    iam.put_role_policy(**policy, PolicyDocument=json.dumps({"Version": "2012-10-17", "Statement": [deny_statement]}))
    try:
        with pytest.raises(LocalError, match="not authorized to perform: dynamodb:Query"):
            consumer.replay()
    finally:
        iam.delete_role_policy(**policy)
    assert consumer.replay()["backlog"] == 0


# This test is last, so that the others overlap its wait.
def test_the_key_of_a_hang_is_not_sent_again_before_the_timeout_and_ends_in_order(hang):
    consumer = hang.consumer
    hang.schedule.result()
    consumer.put("hung", 5)
    consumer.poll()

    first_attempt_at, second_attempt_at, *_ = consumer.read_attempt_times("hung")
    assert second_attempt_at - first_attempt_at > consumer.settings.function_timeout
    assert consumer.list_applied_prices("hung") == ["slow", "slow", 3, 5]
    assert consumer.list_parked_ids() == []
