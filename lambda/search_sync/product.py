"""The product model and its index fields. Start here to sync your own items."""

from __future__ import annotations

from decimal import Decimal
from typing import Annotated, Any, NamedTuple

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from resilient_stream_runtime import PoisonRecord, to_json

# The lifetime of tombstones and cache keys. It exceeds the stream's 24-hour retention, so it covers every redelivery.
RETENTION_SECONDS = 2 * 24 * 3600

Keyword = Annotated[str, Field(max_length=256)]
Amount = Annotated[Decimal, Field(ge=0, lt=10**15)]
Count = Annotated[Amount, Field(decimal_places=0)]


class Product(BaseModel):
    """The attributes that are synced; all others are ignored.

    A field's `description` completes the validation error "<field> must be ...", which is stored in the dead letter.
    """

    model_config = ConfigDict(strict=True)

    id: str = Field(description="text")
    name: str = Field(pattern=r"\S", description="text that is not blank")
    description: str | None = Field(default=None, description="text")
    category: Keyword | None = Field(default=None, description="text of at most 256 characters")
    tags: list[Keyword] | set[Keyword] | None = Field(
        default=None, description="a list or set of texts of at most 256 characters"
    )
    price: Amount = Field(description="a number from 0 to below 10^15")
    stock: Count | None = Field(default=None, description="a whole number from 0 to below 10^15")

    def to_document(self) -> str:
        """Return the product as JSON. `model_dump_json` would serialize the numbers as strings."""
        return to_json({field: value for field, value in vars(self).items() if value is not None})


# How OpenSearch indexes each field. After any change here, the next deployment builds a new index.
FIELDS = {
    "id": {"type": "keyword"},
    "name": {"type": "text"},
    "description": {"type": "text"},
    "category": {"type": "keyword"},
    "tags": {"type": "keyword", "fields": {"words": {"type": "text"}}},
    "price": {"type": "double"},
    "stock": {"type": "long"},
}
SEARCHED_FIELDS = ["name^3", "tags^2", "tags.words^2", "description"]


class Entry(NamedTuple):
    """One version of a product, in the form that is written to both sinks."""

    id: str
    version: int
    document: str | None
    """JSON, or None for a tombstone."""


def parse_product(item: dict[str, Any]) -> Product | PoisonRecord:
    """Return `item` as a `Product`, or its validation error.

    The error is returned, not raised: if a `model` raises, the handler does not receive the change, and so could not
    remove the invalid product from the sinks.
    """
    try:
        return Product.model_validate(item)
    except ValidationError as error:
        first_error = error.errors()[0]
    field = str(first_error["loc"][0]) if first_error["loc"] else ""
    if field not in Product.model_fields:  # A model-level validator failed.
        return PoisonRecord(first_error["msg"])
    expected = Product.model_fields[field].description or f"valid ({first_error['msg']})"
    actual = "missing" if item.get(field) is None else repr(item[field])
    return PoisonRecord(f"{field} must be {expected}, but is {actual:.80}")
