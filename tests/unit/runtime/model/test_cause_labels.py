"""The label that groups failures contains the field name or the sink's error, and no attribute value."""

import pydantic
import pytest

from resilient_stream_runtime import RetryLater
from resilient_stream_runtime.model.errors import Cause, CauseKind, build_cause


@pytest.mark.parametrize(
    ("error_type", "message", "masked_message"),
    [
        ("KeyError", "'type'", "'type'"),
        ("KeyError", "'p123'", "'p*'"),
        ("KeyError", "'0f8fad5b-d9cb'", "*"),
        ("PoisonRecord", "KeyError: 'price'", "KeyError: 'price'"),
        ("PoisonRecord", "price must be a number, but is 'free'", "price must be a number, but is *"),
        ("AttributeError", "'NoneType' object has no attribute 'lower'", None),
        ("TypeError", "Cannot read properties of undefined (reading 'S')", None),
        (
            "NotNullViolation",
            'null value in column "price" of relation "products"\nDETAIL: (7)',
            'null value in column "price" of relation "products"',
        ),
        ("ValidationError", "'price' is a required property", None),
        (
            "ZodError",
            '[\n {"code": "x", "path": ["tags", 3], "message": "Expected string"}]',
            "tags.*: Expected string",
        ),
        ("Http500Error", "order 503 of 'Ann'", "order * of *"),
    ],
)
def test_label_keeps_names_and_masks_values(error_type, message, masked_message):
    assert Cause("error", error_type, message).label == f"{error_type}: {masked_message or message}"


class Product(pydantic.BaseModel):
    name: str
    price: float = pydantic.Field(gt=0)
    tags: list[str] = []


def build_validation_label(**item):
    with pytest.raises(pydantic.ValidationError) as raised:
        Product(**item)
    return build_cause(raised.value, CauseKind.POISON).label


def test_pydantic_failures_are_distinguished_by_field_and_reason():
    assert build_validation_label(price=1) == "ValidationError: Product.name: Field required"
    assert (
        build_validation_label(name="a", price=-1) == "ValidationError: Product.price: Input should be greater than *"
    )
    assert (
        build_validation_label(name="a", price="free")
        == build_validation_label(name="b", price="n/a")
        != build_validation_label(name="a", price=-1)
    )
    assert build_validation_label(name="a", price=1, tags=[1]) == build_validation_label(
        name="a", price=1, tags=["x", 2]
    )


def test_label_of_an_outage_contains_the_sinks_error():
    try:
        raise RetryLater from OSError("status 503 from 10.0.3.7:9200, 'cluster_block_exception'")
    except RetryLater as error:
        label = build_cause(error, CauseKind.TRANSIENT).label
    assert label == "RetryLater: OSError: status * from *:*, 'cluster_block_exception'"
