"""Evaluates the probes' observations as values for the poller model's `Assumptions`."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from resilient_stream_runtime.dispatch.response_parser import BatchFailure, InvocationResult, Rejection
from resilient_stream_runtime.ports import FunctionThrottled, InvocationRejected

from .experiment import Experiment
from .probes import (
    BACKOFF,
    BISECT,
    CHECKPOINT,
    DENIED,
    INCREMENTAL,
    OR_FILTER,
    PREFIX,
    REFILL,
    RETARGET,
    RETARGET_FUNCTION,
    RETRIES,
    SLOW_FUNCTION,
    THROTTLED,
    Probe,
)

_MIN_BLOCKED_MINUTES = 3


class Finding(NamedTuple):
    name: str
    value: object
    """None if the run was inconclusive."""
    details: str


def collect_findings(experiment: Experiment) -> list[Finding]:
    backoff_invocations = experiment.list_invocations(BACKOFF)
    retry_times = [invocation.timestamp for invocation in backoff_invocations if "bad" in invocation.labels]
    poll_minutes = experiment.list_minutes_with_data("PolledEventCount", BACKOFF)
    return [
        *_evaluate_bisecting(experiment),
        *_evaluate_shortening(experiment),
        evaluate_refill([invocation.labels for invocation in experiment.list_invocations(REFILL)]),
        *evaluate_backoff(retry_times),
        *_evaluate_destination(experiment),
        *_evaluate_metrics(experiment),
        evaluate_blocked_polling(retry_times, poll_minutes, experiment.last_minute),
        *_evaluate_relay_assumptions(experiment),
        evaluate_retargeting(experiment.list_labels(RETARGET.name), experiment.list_labels(RETARGET_FUNCTION)),
        evaluate_or_filter(experiment.list_labels(OR_FILTER.name), experiment.filter_error),
        evaluate_disconnect(experiment.list_labels(SLOW_FUNCTION), has_disconnected=experiment.has_disconnected),
    ]


def _has_run_as_planned(experiment: Experiment, probe: Probe) -> bool:
    batches = [tuple(invocation.labels) for invocation in experiment.list_invocations(probe)]
    return probe.batch in batches and bool(experiment.list_failure_documents(probe))


def _evaluate_bisecting(experiment: Experiment) -> Iterator[Finding]:
    batch_sizes = sorted(document.batch_size for document in experiment.list_failure_documents(BISECT))
    details = f"two bad records among six were abandoned in documents of {batch_sizes} records"
    bisects = sum(batch_sizes) == 2 if _has_run_as_planned(experiment, BISECT) else None
    yield Finding("bisects_at_first_record", bisects, details)
    yield Finding("merges_failures", len(batch_sizes) == 1 if bisects else None, details)


def _evaluate_shortening(experiment: Experiment) -> Iterator[Finding]:
    has_run_as_planned = _has_run_as_planned(experiment, CHECKPOINT)
    attempt_count = sum("bad" in invocation.labels for invocation in experiment.list_invocations(CHECKPOINT))
    resets = {RETRIES + 1: False, RETRIES + 2: True}.get(attempt_count) if has_run_as_planned else None
    details = f"with {RETRIES} retries, a last record was sent {attempt_count} times"
    yield Finding("shortening_resets_retries", resets, details)
    labels = [label for document in experiment.list_failure_documents(CHECKPOINT) for label in document.labels]
    has_whole_batch = "good1" in labels if has_run_as_planned else None
    yield Finding("payload_has_whole_batch", has_whole_batch, f"the payload held {labels}")


def evaluate_backoff(timestamps: Sequence[float]) -> Iterator[Finding]:
    """`timestamps` are the delivery times of one record. The intervals include the invocation's duration."""
    intervals = [round(later - earlier, 2) for earlier, later in pairwise(timestamps)]
    displayed_intervals = [*intervals[:9], "...", *intervals[-3:]] if len(intervals) > 12 else intervals
    details = f"seconds between tries: {', '.join(map(str, displayed_intervals))}"
    yield Finding("first_backoff", intervals[0] if intervals else None, details)
    is_capped = len(intervals) >= 4 and math.isclose(min(intervals[-3:]), max(intervals), rel_tol=0.25)
    details = f"the gaps {'did' if is_capped else 'did not'} level off"
    yield Finding("max_backoff", max(intervals) if is_capped else None, details)


def _evaluate_destination(experiment: Experiment) -> Iterator[Finding]:
    has_advanced = any("after" in invocation.labels for invocation in experiment.list_invocations(DENIED))
    if experiment.list_failure_documents(DENIED):
        yield Finding("destination_attempts", "over 1", "a refused document arrived once the bucket took it")
    elif has_advanced:
        yield Finding("destination_attempts", 1, "the shard moved on, and a refused document never arrived")
    else:
        yield Finding("destination_attempts", None, "the shard did not move on, and no document arrived")
    has_document = bool(experiment.list_failure_documents(PREFIX))
    details = f"the mapping was accepted, and {'a' if has_document else 'no'} document came"
    yield Finding("S3 grant on a prefix works", has_document, experiment.prefix_error or details)


def _evaluate_relay_assumptions(experiment: Experiment) -> Iterator[Finding]:
    """Check the Lambda behavior that the relay depends on."""
    batches = [tuple(invocation.labels) for invocation in experiment.list_invocations(INCREMENTAL)]
    failure_count = len(experiment.list_failure_documents(INCREMENTAL))
    checkpoint_count = len(INCREMENTAL.batch) - 1
    details = f"with {RETRIES} retries and {checkpoint_count} checkpoints, {failure_count} batches were abandoned"
    yield Finding("a checkpoint uses no retry", not failure_count if INCREMENTAL.batch in batches else None, details)

    for name, function, kind in (
        ("throw", "Throws", "error"),
        ("exit", "Exits", "error"),
        ("timeout", "Hangs", "timeout"),
    ):
        result = experiment.invoke_and_parse(function)
        is_recognized = isinstance(result, BatchFailure) and result.cause.kind == kind
        yield Finding(f"the relay recognises: {name}", is_recognized, _format_result(result))
    result = experiment.invoke_and_parse("Unloadable")
    yield Finding("the relay recognises: init error", isinstance(result, Rejection), _format_result(result))
    result = experiment.invoke_and_parse(THROTTLED.name)
    yield Finding("the relay recognises: throttle", type(result) is FunctionThrottled, _format_result(result))

    error_message = experiment.try_timeout_update("Throws", 1200)
    details = error_message or "1,200 s was accepted by the API"
    yield Finding("a timeout over 900 s is accepted", error_message is None, details)


def _format_result(result: InvocationResult | InvocationRejected) -> str:
    cause_suffix = f": {result.cause.type}" if isinstance(result, BatchFailure | Rejection) else ""
    return f"read as {type(result).__name__}{cause_suffix}"


def _evaluate_metrics(experiment: Experiment) -> Iterator[Finding]:
    throttle_count, age_count = (
        len(experiment.list_minutes_with_data(name, THROTTLED)) for name in ("Throttles", "IteratorAge")
    )
    details = f"minutes with data: Throttles {throttle_count}, IteratorAge {age_count}"
    yield Finding("iterator_age_when_throttled", bool(age_count) if throttle_count else None, details)
    poll_minutes = experiment.list_minutes_with_data("PolledEventCount", CHECKPOINT)
    # The model and the stopped-mapping alarm require that an idle mapping reports data in every minute.
    minute_count = experiment.last_minute - poll_minutes[0] + 1 if poll_minutes else 0
    reported_count = sum(minute <= experiment.last_minute for minute in poll_minutes)
    is_steady = reported_count == minute_count if minute_count >= 5 else None
    yield Finding(
        "PolledEventCount is steady", is_steady, f"minutes with data on a mostly idle mapping: {len(poll_minutes)}"
    )


def evaluate_refill(batches: Sequence[Sequence[str]]) -> Finding:
    """`batches` are the labels of each invocation. The model retries from a checkpoint without adding new records."""
    name = "a checkpointed batch is not refilled"
    retries = [list(batch) for batch in batches if batch[0] == "bad"]
    if REFILL.batch not in map(tuple, batches) or not retries:
        return Finding(name, None, "the planned batch was not delivered and then retried from its checkpoint")
    longest_retry = max(retries, key=len)
    return Finding(name, longest_retry == ["bad"], f"with a backlog in the stream, a retry had {longest_retry}")


def evaluate_blocked_polling(retry_times: Sequence[float], poll_minutes: Sequence[int], last_minute: int) -> Finding:
    """`poll_minutes` have data for PolledEventCount, and `last_minute` is the latest that CloudWatch should have."""
    name = "polls_while_blocked"
    if not (retry_times and poll_minutes):
        return Finding(name, None, "the mapping was never blocked, or never reported PolledEventCount")
    # The poll that read the bad record can have a timestamp in the minute after the first attempt.
    blocked_minutes = range(int(retry_times[0] // 60) + 2, min(int(retry_times[-1] // 60), last_minute) + 1)
    reported_count = sum(minute in poll_minutes for minute in blocked_minutes)
    is_conclusive = len(blocked_minutes) >= _MIN_BLOCKED_MINUTES and reported_count in (0, len(blocked_minutes))
    details = f"PolledEventCount had data in {reported_count} of {len(blocked_minutes)} minutes of retries"
    return Finding(name, reported_count > 0 if is_conclusive else None, details)


def evaluate_retargeting(old_labels: Sequence[str], new_labels: Sequence[str]) -> Finding:
    """The labels are those that the mapping's old function and its new one received."""
    name = "a new function keeps the position"
    details = f"the old function received {list(old_labels)}, and the new one {list(new_labels)}"
    if "ready" in new_labels:  # The mapping restarted from TRIM_HORIZON.
        return Finding(name, False, details)
    if "pending" in new_labels:
        return Finding(name, True, details)
    has_skipped_record = "after" in new_labels and "pending" not in old_labels
    return Finding(name, False if has_skipped_record else None, details)


def evaluate_or_filter(labels: Sequence[str], error_message: str | None) -> Finding:
    """`labels` are those that passed the filters, and `error_message` is Lambda's error if it rejected them."""
    name = "a top-level $or filter works"
    if error_message:
        return Finding(name, False, error_message)
    if "after" not in labels:
        return Finding(name, None, "the marker behind the filtered records was not delivered")
    delivered = [label for label in OR_FILTER.batch if label in labels]
    return Finding(name, delivered == ["match", "after-match"], f"of {list(OR_FILTER.batch)}, {delivered} passed")


def evaluate_disconnect(labels: Sequence[str], *, has_disconnected: bool) -> Finding:
    """`labels` are those that the function wrote before and after it slept."""
    name = "an invocation outlives its connection"
    if not has_disconnected:
        return Finding(name, None, "the response arrived before the caller disconnected")
    value = "finished" in labels if "started" in labels else None
    return Finding(name, value, f"the caller disconnected, and the function wrote {list(labels)}")
