"""Taking events from a lane, and splitting it by key."""

from concurrent.futures import Future

import pytest

from resilient_stream_runtime.dispatch.invoker import Invocation
from resilient_stream_runtime.dispatch.lanes import Lane
from resilient_stream_runtime.dispatch.task import DeliveryResult, DeliveryStatus

from .harness import build_tasks

UNKNOWN = {"status": DeliveryStatus.UNKNOWN}
KNOWN_TO_FAIL = {"is_known_to_fail": True}


def create_lane(keys, **options):
    return Lane(map(DeliveryResult, build_tasks(keys)), **options)


def join_keys(results):
    return "".join(result.task.key for result in results)


@pytest.mark.parametrize(
    ("first_fields", "successor_fields", "expected_size"),
    [({}, {}, 2), (UNKNOWN, UNKNOWN, 2), (UNKNOWN, {}, 1), (KNOWN_TO_FAIL, {}, 1), (KNOWN_TO_FAIL, UNKNOWN, 1)],
)
def test_a_retried_change_shares_an_event_only_with_a_successor_from_the_same_failed_event(
    first_fields, successor_fields, expected_size
):
    first, successor = build_tasks("aa")
    lane = Lane([DeliveryResult(first, **first_fields), DeliveryResult(successor, **successor_fields)])
    assert len(lane.take_event(2)) == expected_size


@pytest.mark.parametrize("is_retry", [False, True])
def test_a_split_balances_the_keys_and_keeps_the_priority_and_the_event_size(is_retry):
    lane = create_lane("bacadaeaf", is_retry=is_retry)
    lane.max_event_size = 2

    parts = lane.split(3)

    assert sorted(join_keys(part.queue) for part in parts) == ["aaaa", "bdf", "ce"]
    assert {(part.is_retry, part.max_event_size) for part in parts} == {(is_retry, 2)}


@pytest.mark.parametrize(("keys", "has_one_key"), [("aa", True), ("ab", False)])
def test_a_lane_with_one_key_is_not_split(keys, has_one_key):
    lane = create_lane(keys)
    assert (lane.split(2) == [lane], lane.has_one_key) == (has_one_key, has_one_key)


def test_only_the_successors_of_a_running_event_stay_in_its_lane():
    lane = create_lane("abac")
    lane.event = lane.take_event(1)
    assert (join_keys(lane.split_off_other_keys().queue), join_keys(lane.queue)) == ("bc", "a")


def test_a_lane_is_untried_until_it_is_empty_or_hangs():
    lane = create_lane("a")
    assert (lane.is_untried, create_lane("a", is_retry=True).is_untried) == (True, False)
    lane.take_event(1)
    assert not lane.is_untried
    lane.invocation = Invocation(Future(), 1, 0)
    assert lane.is_untried
    lane.invocation.is_hanging = True
    assert not lane.is_untried
