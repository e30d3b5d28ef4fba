"""Normalizing the keys of a handler's response."""

import pytest

from resilient_stream_runtime.dispatch.response_keys import normalize_response

FAILURES = [{"itemIdentifier": "1"}]


@pytest.mark.parametrize(
    "payload",
    [
        {"BatchItemFailures": [{"ItemIdentifier": "1"}]},
        {"batch_item_failures": [{"item_identifier": "1"}]},
        {"batch-item-failure": [{"item-identifiers": "1"}]},
        {"batchItemFailures": [], "BatchItemFailures": FAILURES},
        {"BatchItemFailures": FAILURES, "batchItemFailures": []},
        {"batchItemFailures": FAILURES, "statusCode": 200},
        '{"batchItemFailures": [{"itemIdentifier": "1"}]}',
        FAILURES,
    ],
    ids=str,
)
def test_each_spelling_of_a_failure_list_becomes_the_documented_one(payload):
    assert normalize_response(payload) == {"batchItemFailures": FAILURES}


@pytest.mark.parametrize("payload", ["not json", 3, None, ["itemIdentifier"], [{"message": "done"}]], ids=str)
def test_a_payload_without_failures_becomes_empty(payload):
    assert normalize_response(payload) == {}


@pytest.mark.parametrize("message", [{"Custom": 1}, [{"Custom": 1}]], ids=str)
def test_the_fields_of_a_failure_are_normalized_but_not_their_values(message):
    payload = {"ResilientStream": {"Failed": [{"EventId": "e", "Message": message}]}}
    assert normalize_response(payload) == {"resilientStream": {"failed": [{"eventID": "e", "message": message}]}}
