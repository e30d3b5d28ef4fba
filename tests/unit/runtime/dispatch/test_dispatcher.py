"""What the dispatcher sends for a batch with no failure, and what it returns."""

import copy

import pytest

from resilient_stream_runtime import PoisonRecord
from resilient_stream_runtime.dispatch.dispatcher import summarize_by_key
from resilient_stream_runtime.dispatch.task import DeliveryStatus, DeliveryTask, KeyResults, StopReason
from resilient_stream_runtime.model.errors import NOT_RECEIVED, Cause
from resilient_stream_runtime.ports import FunctionThrottled
from tests.support.scenarios import build_record

from ..fake_function import STYLES, raise_on_invoke
from .harness import DispatcherHarness, build_tasks, list_pending_keys


@pytest.mark.parametrize("style", STYLES)
def test_a_healthy_shard_gets_one_invocation_at_a_time_however_far_it_lags(style):
    harness = DispatcherHarness(style, batch_size=3)
    for item_ids in ("abacd", "efgh"):
        batch = harness.dispatch_live(item_ids, age_seconds=3600)
        assert (list_pending_keys(batch), batch.stop_reason, batch.rejection) == ([], StopReason.FINISHED, None)
    assert harness.function.build_timeline() == [(0, "aba"), (0.01, "cd"), (0.02, "efg"), (0.03, "h")]
    assert harness.log.list_metric_values("Failed") == []


def test_an_empty_batch_needs_no_invocation():
    harness = DispatcherHarness()
    assert (harness.dispatch_live("").results, harness.function.calls) == ([], [])


def test_blocked_keys_are_not_sent():
    harness = DispatcherHarness()
    batch = harness.create_dispatcher().dispatch(build_tasks("abca"), blocked_keys={"a"})
    assert (harness.function.list_events(), list_pending_keys(batch)) == (["bc"], ["a", "a"])


@pytest.mark.parametrize(
    ("item_ids", "concurrency", "expected_events"),
    [
        ("abcd", 2, ["ac", "bd"]),
        ("abcbbd", 2, ["acd", "bbb"]),
        ("abc", 8, ["a", "b", "c"]),
        ("aaaa", 2, ["aaaa"]),
    ],
)
def test_concurrent_invocations_have_balanced_and_disjoint_keys(item_ids, concurrency, expected_events):
    harness = DispatcherHarness()
    harness.dispatch_live(item_ids, concurrency=concurrency)
    assert harness.function.build_timeline() == [(0, event) for event in expected_events]


def test_a_free_slot_takes_keys_from_the_longest_queue():
    harness = DispatcherHarness(batch_size=1)
    harness.function.inject_fault("a", error=PoisonRecord)
    harness.dispatch_live("aaaabcde", concurrency=2)
    assert harness.function.build_timeline() == [(0, "a"), (0, "b"), (0.01, "c"), (0.01, "d"), (0.02, "e")]


@pytest.mark.parametrize(("character_count", "expected_sizes"), [(150_000, [6, 6, 2]), (1_100_000, [1, 1])])
def test_a_batch_is_split_at_lambdas_payload_limit(character_count, expected_sizes):
    harness, item_ids = DispatcherHarness("raising"), "abcdefghijklmn"[: sum(expected_sizes)]
    tasks = [DeliveryTask(item_id, build_record(item_id, text="é" * character_count)) for item_id in item_ids]
    harness.create_dispatcher().dispatch(tasks)
    assert (harness.function.list_event_sizes(), harness.function.applied_ids) == (expected_sizes, list(item_ids))


def test_no_invocation_starts_after_the_deadline_and_the_running_one_is_awaited():
    harness = DispatcherHarness("raising", batch_size=1)
    harness.function.inject_fault(seconds=1.99)
    batch = harness.dispatch_live("abcd", deadline_seconds=3)
    assert (list_pending_keys(batch), batch.stop_reason) == (["c", "d"], StopReason.OUT_OF_TIME)
    assert harness.clock.elapsed_seconds == 4


@pytest.mark.parametrize("is_live", [True, False])
def test_dispatch_leaves_its_tasks_and_their_records_unchanged(is_live):
    harness, insert = DispatcherHarness("raising"), build_record("a")
    harness.function.inject_fault("b", error=KeyError)
    tasks = [DeliveryTask("a", insert, follow_up=insert.build_follow_up()), *build_tasks("bbc")]

    def copy_contents():
        return copy.deepcopy([(task.key, task.record.raw, task.follow_up and task.follow_up.raw) for task in tasks])

    original_tasks, original_contents = list(tasks), copy_contents()
    batch = harness.create_dispatcher(is_live=is_live).dispatch(tasks)

    assert [result.status.name for result in batch.results] == ["APPLIED", "FAILED", "UNKNOWN", "APPLIED"]
    assert [result.task for result in batch.results] == tasks == original_tasks
    assert copy_contents() == original_contents


@pytest.mark.parametrize(
    ("failing_ids", "expected_events", "expected_result"),
    [
        ("", ["a", "b"], (DeliveryStatus.APPLIED, None, 0)),
        ("a", ["a"], (DeliveryStatus.FAILED, "PoisonRecord", 1)),
        ("b", ["a", "b"], (DeliveryStatus.FAILED, "PoisonRecord", 1)),
    ],
)
def test_a_task_is_applied_only_if_its_follow_up_is(failing_ids, expected_events, expected_result):
    harness = DispatcherHarness(batch_size=1)
    harness.function.inject_fault(failing_ids, error=PoisonRecord)
    task = DeliveryTask("key", build_record("a"), follow_up=build_record("b"))
    (result,) = harness.create_dispatcher().dispatch([task]).results
    assert harness.function.list_events() == expected_events
    assert (result.status, result.cause and result.cause.type, result.failure_count) == expected_result


def test_the_summary_omits_keys_that_need_another_attempt():
    harness = DispatcherHarness(batch_size=3)
    harness.function.inject_fault("b", error=PoisonRecord)
    batch = harness.dispatch_replay("abcc", deadline_seconds=0.005)
    assert summarize_by_key(batch) == KeyResults({"a"}, {"b": batch.results[1].cause})


@pytest.mark.parametrize(("failure_seconds", "cause_type"), [(0, "KeyError"), (999, "HandlerTimeout")])
def test_the_summary_fails_every_suspect_if_no_time_remains_to_bisect(failure_seconds, cause_type):
    harness = DispatcherHarness("raising")
    harness.function.inject_fault("b", error=KeyError, seconds=failure_seconds)
    failed = summarize_by_key(harness.dispatch_replay("ab", deadline_seconds=0.005)).failed
    assert {key: cause[:2] for key, cause in failed.items()} == dict.fromkeys("ab", ("unexplained", cause_type))


def test_the_summary_fails_every_key_as_not_received_if_the_function_cannot_run():
    harness = DispatcherHarness()
    harness.function.invoke_hook = raise_on_invoke(FunctionThrottled("Rate Exceeded."))
    cause = Cause("transient", "FunctionNotInvoked", "Rate Exceeded.", NOT_RECEIVED)
    assert summarize_by_key(harness.dispatch_replay("ab")) == KeyResults(set(), {"a": cause, "b": cause})
