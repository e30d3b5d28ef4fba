"""Which records of a batch are parked, with which cause, and which Lambda redelivers."""

import pytest

from resilient_stream_runtime.dispatch.task import BatchResult, DeliveryResult, DeliveryStatus, DeliveryTask
from resilient_stream_runtime.model.errors import BLOCKED_CAUSE, NOT_RECEIVED, Cause
from resilient_stream_runtime.relay.checkpoint import plan_checkpoint
from tests.support.scenarios import build_record

ERROR = Cause("error", "E", "its message")
OUTAGE = Cause("transient", "O", "its message")
NOT_TRIED = Cause("untried", "O", "not tried, because other records were failing", NOT_RECEIVED)
NOT_REACHED = Cause("untried", "NotReached", "the relay had no time for this record")


def build_result(key, **fields):
    return DeliveryResult(DeliveryTask(key, build_record(key)), **fields)


@pytest.mark.parametrize(
    ("fields", "outage", "is_always_parked", "expected_cause"),
    [
        ({"status": DeliveryStatus.FAILED, "cause": ERROR}, OUTAGE, True, ERROR),
        ({"status": DeliveryStatus.UNKNOWN, "cause": ERROR, "has_timed_out": True}, OUTAGE, True, ERROR),
        ({"cause": ERROR, "failure_count": 1}, OUTAGE, False, ERROR),
        ({"status": DeliveryStatus.UNKNOWN, "cause": ERROR}, OUTAGE, False, NOT_TRIED),
        ({"status": DeliveryStatus.UNKNOWN, "cause": ERROR}, None, False, ERROR),
        ({}, OUTAGE, False, NOT_TRIED),
        ({}, None, False, NOT_REACHED),
    ],
)
def test_its_result_and_the_outage_determine_whether_a_record_is_parked_and_its_cause(
    fields, outage, is_always_parked, expected_cause
):
    pending, successor = build_result("p", **fields), build_result("p")
    batch = BatchResult([build_result("q", status=DeliveryStatus.APPLIED), pending, successor])
    all_parked = [(pending, expected_cause), (successor, BLOCKED_CAUSE)], []

    assert plan_checkpoint(batch, set(), outage, park_all=True, must_advance=False) == all_parked
    expected_plan = all_parked if is_always_parked else ([], [pending, successor])
    assert plan_checkpoint(batch, set(), outage, park_all=False, must_advance=True) == expected_plan


@pytest.mark.parametrize(
    ("keys", "blocked_keys", "must_advance", "parked_count"),
    [("abc", "", True, 1), ("aaba", "", True, 2), ("abc", "", False, 0), ("abc", "a", True, 1), ("abc", "b", False, 0)],
)
def test_only_as_much_is_parked_as_moves_the_checkpoint(keys, blocked_keys, must_advance, parked_count):
    results = list(map(build_result, keys))
    plan = plan_checkpoint(BatchResult(results), set(blocked_keys), OUTAGE, park_all=False, must_advance=must_advance)
    assert [result for result, _ in plan.to_park] == results[:parked_count]
    assert plan.to_redeliver == results[parked_count:]
