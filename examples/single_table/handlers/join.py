import hashlib
import os
import time
from functools import cache
from typing import Any
from urllib.error import HTTPError
from urllib.request import Request, urlopen

import boto3
from boto3.dynamodb.types import TypeDeserializer

from resilient_stream_runtime import Change, record_handler, to_json

Item = dict[str, Any]


@cache
def get_dynamodb_client() -> Any:
    return boto3.client("dynamodb")


@record_handler
def handler(change: Change) -> None:
    """Rebuild the product's document from its whole item collection, whichever item changed."""
    product_key = change.keys["pk"]
    # Taken before the read, so that of two concurrent invocations the one that starts reading later wins.
    version = time.time_ns() // 1000
    write_document(product_key, build_document(read_collection(product_key)), version)


def build_document(items: list[Item]) -> Item | None:
    product = next((item for item in items if item.get("entity") == "product"), None)
    reviews = [item["text"] for item in items if item.get("entity") == "review"]
    return product and {"key": product["pk"], "name": product["name"], "reviews": reviews}


def read_collection(partition_key: str) -> list[Item]:
    paginator = get_dynamodb_client().get_paginator("query")
    pages = paginator.paginate(
        TableName=os.environ["TABLE"],
        KeyConditionExpression="pk = :pk",
        ExpressionAttributeValues={":pk": {"S": partition_key}},
        ConsistentRead=True,
    )
    return [TypeDeserializer().deserialize({"M": image}) for image in pages.search("Items")]


def write_document(product_key: str, document: Item | None, version: int) -> None:
    """The request is unsigned. The reference app shows how to sign it for an OpenSearch Service domain."""
    document_id = hashlib.sha256(product_key.encode()).hexdigest()  # A key can be too long for an id.
    request = Request(
        f"{os.environ['SEARCH_URL']}/catalog/_doc/{document_id}?version_type=external_gte&version={version}",
        method="PUT" if document else "DELETE",
        data=to_json(document).encode() if document else None,
        headers={"Content-Type": "application/json"},
    )
    try:
        urlopen(request, timeout=10).close()
    except HTTPError as error:
        is_stale, is_already_deleted = error.code == 409, error.code == 404 and not document
        if not (is_stale or is_already_deleted):
            raise
