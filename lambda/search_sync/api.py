"""The search endpoint, behind a function URL: GET /search?category=&limit=&q= and GET /product?id=."""

from __future__ import annotations

import json
import os
from typing import Any, TypeVar
from urllib.parse import parse_qsl

from aws_lambda_powertools.event_handler import LambdaFunctionUrlResolver, Response, content_types
from aws_lambda_powertools.event_handler.exceptions import (
    BadRequestError,
    NotFoundError,
    ServiceError,
    ServiceUnavailableError,
)
from aws_lambda_powertools.utilities.typing import LambdaContext
from opensearchpy import OpenSearchException
from pydantic import BaseModel, Field, ValidationError, field_validator

from resilient_stream_runtime import decode_item, to_json
from search_sync import clients
from search_sync.observability import logger, redact_server_errors
from search_sync.product import Product, parse_product

_MAX_BODY_BYTES = 6_000_000  # Lambda limits a response to 6 MiB.
_MAX_KEY_BYTES = 2048  # DynamoDB's limit.

QueryT = TypeVar("QueryT", bound=BaseModel)

app = LambdaFunctionUrlResolver()


# A field's `description` completes the 400 response "<field> must be ...".
class SearchQuery(BaseModel):
    # 200 characters keep any text under OpenSearch's limit of 1,024 clauses.
    q: str = Field(default="", max_length=200, description="text of at most 200 characters")
    category: str | None = None
    limit: int = Field(default=10, ge=1, le=100, description="a whole number from 1 to 100")


class ProductQuery(BaseModel):
    id: str = Field(description=f"given, and have at most {_MAX_KEY_BYTES} bytes")

    @field_validator("id")
    @classmethod
    def validate_key_length(cls, value: str) -> str:
        if len(value.encode()) > _MAX_KEY_BYTES:
            raise ValueError(f"id exceeds {_MAX_KEY_BYTES} bytes")
        return value


@redact_server_errors()
def handler(event: dict[str, Any], context: LambdaContext) -> dict[str, Any]:
    return app.resolve(event, context)


@app.get("/search")
def search_products() -> Response[str]:
    query = _parse_query(SearchQuery)
    index, _ = clients.get_sinks()
    try:
        matches = index.search_products(query.q.strip(), query.category, query.limit)
    except OpenSearchException as error:
        logger.warning("Search failed", cause=type(error).__name__)
        raise ServiceUnavailableError("Search is unavailable; try again shortly.") from error
    products = _truncate_to_body_limit(matches)
    body = {"products": products} if len(products) == len(matches) else {"products": products, "truncated": True}
    return _build_json_response(200, to_json(body))


@app.get("/product")
def get_product() -> Response[str]:
    product_id = _parse_query(ProductQuery).id
    _, cache = clients.get_sinks()
    document = cache.get_or_load(product_id, lambda: _load_document(product_id))
    if document is None:
        return _build_error_response(404, "No such product.")
    return _build_json_response(200, document)


@app.not_found
def handle_unknown_route(_error: NotFoundError) -> Response[str]:
    return _build_error_response(404, "Use GET /search?q=TEXT or GET /product?id=ID.")


@app.exception_handler(ServiceError)  # type: ignore[untyped-decorator]
def handle_service_error(error: ServiceError) -> Response[str]:
    return _build_error_response(error.status_code, str(error.msg))


def _parse_query(model: type[QueryT]) -> QueryT:
    # Parse `rawQueryString`, because the resolver's own validation splits a value at its commas.
    try:
        return model.model_validate(dict(parse_qsl(app.current_event.raw_event["rawQueryString"])))
    except ValidationError as error:
        field = str(error.errors()[0]["loc"][0])
        raise BadRequestError(f"{field} must be {model.model_fields[field].description}.") from None


def _load_document(product_id: str) -> str | None:
    key = {"id": {"S": product_id}}
    response = clients.get_dynamodb_client().get_item(TableName=os.environ["TABLE_NAME"], Key=key, ConsistentRead=True)
    parsed = parse_product(decode_item(response["Item"])) if "Item" in response else None
    return parsed.to_document() if isinstance(parsed, Product) else None  # The sinks omit an invalid product too.


def _truncate_to_body_limit(products: list[dict[str, Any]]) -> list[dict[str, Any]]:
    body_bytes = 0
    for index, product in enumerate(products):
        body_bytes += len(json.dumps(to_json(product)))  # The Lambda runtime JSON-encodes the body a second time.
        if body_bytes > _MAX_BODY_BYTES:
            return products[:index]
    return products


def _build_error_response(status: int, message: str) -> Response[str]:
    return _build_json_response(status, to_json({"error": message}))


def _build_json_response(status: int, body: str) -> Response[str]:
    return Response(status_code=status, content_type=content_types.APPLICATION_JSON, body=body)
