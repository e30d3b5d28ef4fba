"""Summarizing the results of a batch by ordering key."""

import pytest

from resilient_stream_runtime.dispatch.dispatcher import summarize_by_key
from resilient_stream_runtime.dispatch.task import BatchResult, DeliveryResult, KeyResults, StopReason
from resilient_stream_runtime.model.errors import NOT_RECEIVED
from tests.support.scenarios import ERROR_CAUSE

from .harness import build_tasks


@pytest.mark.parametrize(
    ("rejection", "stop_reason", "expected_failures"),
    [
        (ERROR_CAUSE, StopReason.OUTAGE, {"a": ERROR_CAUSE._replace(at=NOT_RECEIVED)}),
        (ERROR_CAUSE, StopReason.ACCOUNT_CONCURRENCY_EXCEEDED, {}),
        (None, StopReason.OUTAGE, {}),
    ],
)
def test_an_untried_key_fails_only_if_a_rejection_ended_the_batch_as_an_outage(
    rejection, stop_reason, expected_failures
):
    batch = BatchResult(list(map(DeliveryResult, build_tasks("a"))), rejection, stop_reason)
    assert summarize_by_key(batch) == KeyResults(failed=expected_failures)
