import os
from collections import defaultdict
from decimal import Decimal
from functools import cache
from typing import Any

import boto3
from botocore.exceptions import ClientError

from resilient_stream_runtime import Change, RetryLater, record_handler


@cache
def get_dynamodb_client() -> Any:
    return boto3.client("dynamodb")


@record_handler
def handler(change: Change) -> None:
    amounts: dict[str, Decimal] = defaultdict(Decimal)
    for order, sign in ((change.old, -1), (change.new, 1)):
        if order and "customer" in order:
            amounts[order["customer"]] += sign * order.get("amount", 0)
    add_amounts_once(change.event_id, amounts)


def add_amounts_once(event_id: str, amounts: dict[str, Decimal]) -> None:
    """Add `amounts` and write a marker for `event_id` in one transaction, so that a redelivery has no effect.

    The marker does not expire, because a dead letter can be replayed at any age.
    """
    table = os.environ["TOTALS"]
    marker = {"TableName": table, "Item": {"id": {"S": f"event#{event_id}"}}}
    additions = [
        {
            "TableName": table,
            "Key": {"id": {"S": f"customer#{customer}"}},
            "UpdateExpression": "ADD amount :amount",
            "ExpressionAttributeValues": {":amount": {"N": str(amount)}},
        }
        for customer, amount in amounts.items()
    ]
    try:
        get_dynamodb_client().transact_write_items(
            TransactItems=[
                {"Put": marker | {"ConditionExpression": "attribute_not_exists(id)"}},
                *({"Update": addition} for addition in additions),
            ]
        )
    except ClientError as error:
        reasons = [reason["Code"] for reason in error.response.get("CancellationReasons", [])]
        if "TransactionConflict" in reasons:
            raise RetryLater("a concurrent transaction is updating this customer's total") from error
        if "ConditionalCheckFailed" not in reasons:
            raise
