"""Parses responses and errors in the formats that Lambda's runtimes produce."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from resilient_stream_runtime.dispatch.response_parser import (
    ALL_APPLIED,
    BatchFailure,
    RecordResults,
    Rejection,
    parse_response,
)
from resilient_stream_runtime.model.errors import Cause
from resilient_stream_runtime.model.record import StreamRecord
from resilient_stream_runtime.ports import InvokeResponse
from resilient_stream_tools.testing import stream_event

from ..events import build_insert

RECORDS = [StreamRecord(build_insert(item_id)) for item_id in "abc"]
FIRST_ID, SECOND_ID, THIRD_ID = (record.event_id for record in RECORDS)
SECOND_AS_FAILURE = [{"itemIdentifier": RECORDS[1].sequence_number}]


def parse_return_value(payload):
    return parse_response(InvokeResponse(payload), RECORDS)


def parse_function_error(**payload):
    return parse_response(InvokeResponse(payload, is_function_error=True), RECORDS)


@pytest.mark.parametrize(
    "payload",
    [
        *(None, "done", 3, [], {}),
        {"batchItemFailures": []},
        {"batchItemFailures": None},
        {"statusCode": 500},
        stream_event(*(record.raw for record in RECORDS)) | {"resilientStreamReplay": {"delivery": "EVERY_CHANGE"}},
        {"resilientStream": {"failed": []}},
    ],
)
def test_response_that_lists_no_failure_is_a_success_as_in_lambda(payload):
    assert parse_return_value(payload) == ALL_APPLIED


def test_partial_response_acknowledges_only_the_records_before_its_first_failure():
    result = parse_return_value({"batchItemFailures": SECOND_AS_FAILURE})
    assert (result.start_index, result.suspect_count, result.cause.type) == (1, 1, "ReportedFailure")


def test_record_results_require_only_event_ids():
    result = parse_return_value(
        {"resilientStream": {"untried": [THIRD_ID], "failed": [{"eventID": SECOND_ID, "message": 7}]}}
    )
    assert isinstance(result, RecordResults)
    assert (result.failed[1][:3], result.untried) == (("error", "Error", "7"), {2})


def test_record_results_are_ignored_if_they_omit_a_batch_item_failure():
    result = parse_return_value(
        {"batchItemFailures": SECOND_AS_FAILURE, "resilientStream": {"failed": [{"eventID": THIRD_ID}]}}
    )
    assert (type(result), result.start_index) == (BatchFailure, 1)


@pytest.mark.parametrize(
    "payload",
    [
        {"batchItemFailures": [{"itemIdentifier": "123"}]},
        {"batchItemFailures": [{"id": "x"}]},
        {"batchItemFailures": ""},
        {"resilientStream": {"failed": [{"eventID": "of another event"}]}},
        {"resilientStream": {"failed": [SECOND_ID]}},
        {"resilientStream": "failed"},
    ],
)
def test_failure_that_matches_no_record_fails_the_whole_event(payload):
    result = parse_return_value(payload)
    assert (result.start_index, result.suspect_count, result.cause.type) == (0, 3, "InvalidResponse")


@pytest.mark.parametrize(
    ("payload", "kind"),
    [
        ({"errorType": "TypeError", "errorMessage": "x is undefined", "trace": ["at handler"]}, "error"),
        ({"errorType": "TypeError", "errorMessage": "fetch failed"}, "error"),
        ({"errorType": "Error", "errorMessage": "connect ECONNREFUSED 127.0.0.1:5432"}, "error"),
        ({"errorType": "java.net.SocketTimeoutException", "stackTrace": ["a.b(C.java:1)"]}, "error"),
        ({"errorType": "com.shop.RetryLater"}, "transient"),
        ({"errorType": "com.shop.PoisonRecord"}, "poison"),
        ({"errorType": "errorString", "stackTrace": [{"path": "main.go", "line": 3}]}, "error"),
        ({"errorType": "KeyError", "requestId": "1234"}, "error"),
        ({"errorType": "Runtime.ExitError", "errorMessage": "signal: killed"}, "error"),
        ({"errorType": "Function.ResponseSizeTooLarge"}, "error"),
        ({"errorType": "Sandbox.Timedout"}, "timeout"),
        ({"errorMessage": "2024-01-01T00:00:00.000Z 1234 Task timed out after 3.00 seconds"}, "timeout"),
    ],
)
def test_function_error_makes_every_record_a_suspect(payload, kind):
    result = parse_function_error(**payload)
    assert (result.start_index, result.suspect_count, result.cause.kind) == (0, 3, kind)


@pytest.mark.parametrize(
    "payload",
    [
        {"errorType": "Runtime.ImportModuleError"},
        {"errorType": "Runtime.CallbackHandlerDeprecated"},
        {"errorType": "Extension.Crash"},
        {"errorType": "Extension.InitError"},
        {"errorType": "Sandbox.Failure"},
        {"errorType": "KeyError", "requestId": ""},
    ],
)
def test_init_error_is_attributed_to_no_record(payload):
    assert parse_function_error(**payload) == Rejection(Cause("transient", payload["errorType"]))


def test_reported_cause_keeps_the_start_of_its_message_and_the_end_of_its_traceback():
    long_fields = {"type": "T" * 300, "message": "m" * 500 + "x", "at": "x" + "a" * 200, "traceback": "x" + "t" * 4000}
    result = parse_return_value(
        {"resilientStream": {"failed": [{"eventID": SECOND_ID, "kind": "poison", **long_fields}]}}
    )
    assert result.failed == {1: Cause("poison", "T" * 200, "m" * 500, "a" * 200, "t" * 4000)}


@pytest.mark.parametrize(
    ("payload", "expected_cause"),
    [
        ({"errorType": "E", "errorMessage": "m", "stackTrace": [" a\n", " b\n"]}, ("error", "E", "m", "", " a\n b")),
        ({"errorType": "E", "trace": ["a", "b"]}, ("error", "E", "", "", "a\nb")),
        ({"errorType": "E", "stackTrace": "a text"}, ("error", "E", "", "", "a text")),
        ({"errorType": "E", "errorMessage": "Task timed out"}, ("error", "E", "Task timed out", "", "")),
        ({}, ("error", "FunctionError", "", "", "")),
        (
            {"errorType": "Sandbox.Timedout"},
            ("timeout", "HandlerTimeout", "the function ran until its timeout", "", ""),
        ),
    ],
)
def test_function_error_becomes_the_cause(payload, expected_cause):
    assert parse_function_error(**payload).cause == Cause(*expected_cause)


PROTOCOL_STRINGS = st.sampled_from(
    [
        *(FIRST_ID, SECOND_ID, THIRD_ID),
        "resilientStream",
        "failed",
        "untried",
        "eventID",
        "kind",
        "batchItemFailures",
        "itemIdentifier",
        "trace",
    ]
)
JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | PROTOCOL_STRINGS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(PROTOCOL_STRINGS, inner, max_size=3),
)


@pytest.mark.slow
@settings(derandomize=True, max_examples=300, deadline=None)
@given(JSON_VALUES, st.booleans())
def test_any_payload_is_parsed_and_a_function_error_is_never_a_success(payload, is_error):
    for wrapped in (payload, {"resilientStream": payload}, {"resilientStream": {"failed": [payload]}}):
        result = parse_response(InvokeResponse(wrapped, is_error), RECORDS)
        assert not (is_error and isinstance(result, RecordResults))
