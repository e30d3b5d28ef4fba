"""The requests with which the store's counter advances. The store's contract suite runs them on a server."""

import pytest
from botocore.stub import ANY, Stubber

from resilient_stream_runtime.aws.clients import get_client
from resilient_stream_runtime.aws.dynamodb import DynamoDbBackend
from resilient_stream_runtime.clock import Clock


def expect_update(stub, operands, new_value):
    """With a `new_value` of None, the condition fails."""
    values = {name: {"N": str(value)} for name, value in operands.items()}
    request = dict.fromkeys(("UpdateExpression", "ConditionExpression", "ExpressionAttributeNames"), ANY) | {
        "TableName": "Store",
        "Key": {"pk": {"S": "rate"}, "sk": {"S": "limit"}},
        "ExpressionAttributeValues": values | {":format": {"N": "1"}, ":data": {"S": "{}"}},
        "ReturnValues": "ALL_NEW",
    }
    if new_value is None:
        stub.add_client_error("update_item", "ConditionalCheckFailedException", expected_params=request)
    else:
        stub.add_response("update_item", {"Attributes": {"due": {"N": str(new_value)}}}, request)


@pytest.mark.parametrize(
    ("minimum", "updates"),
    [
        (110, [({":minimum": 110, ":increment": 10}, 120)]),
        (111, [({":minimum": 111, ":value": 121}, 121)]),
        (111, [({":minimum": 111, ":value": 121}, None), ({":minimum": 0, ":increment": 10}, 150)]),
    ],
)
def test_the_counter_takes_one_request_unless_another_process_has_advanced_it(minimum, updates):
    backend = DynamoDbBackend(get_client("dynamodb"), "Store", Clock())
    with Stubber(get_client("dynamodb")) as stub:
        for operands, new_value in [({":minimum": 100, ":value": 110}, 110), *updates]:
            expect_update(stub, operands, new_value)
        assert backend.advance_counter(("rate", "limit"), 100, 10) == 110
        assert backend.advance_counter(("rate", "limit"), minimum, 10) == updates[-1][1]
        stub.assert_no_pending_responses()
