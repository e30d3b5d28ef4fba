import json
from decimal import Decimal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from resilient_stream_runtime import PoisonRecord
from search_sync.product import FIELDS, Product, parse_product

VALID_ITEM = {"id": "p1", "name": "Red kettle", "price": Decimal(25)}


@pytest.mark.parametrize(
    ("field", "value", "expected_text"),
    [
        ("name", None, "missing"),
        ("name", " \n", "' \\n'"),
        ("price", None, "missing"),
        ("price", "free", "'free'"),
        ("price", True, "True"),
        ("price", Decimal(-1), "-1"),
        ("price", Decimal("1E+125"), "1E+125"),
        ("stock", Decimal("1.5"), "1.5"),
        ("stock", Decimal("1." + "0" * 36 + "1"), "1.00"),
        ("description", b"\xff", "xff"),
        ("category", "c" * 400_000, "ccc"),
        ("tags", "one", "'one'"),
        ("tags", ["one", Decimal(2)], "2"),
    ],
    ids=lambda value: repr(value)[:20],
)
def test_a_validation_error_names_the_field_and_its_value(field, value, expected_text):
    error = parse_product(VALID_ITEM | {field: value})

    assert isinstance(error, PoisonRecord)
    assert str(error).startswith(f"{field} must be ")
    assert expected_text in str(error).partition("but is")[2]
    assert len(str(error)) < 200


def test_every_mapped_field_is_in_the_document():
    item = VALID_ITEM | {"description": "", "category": "kitchen", "tags": [], "stock": Decimal(0)}

    assert json.loads(parse_product(item).to_document()) == item
    assert item.keys() == FIELDS.keys() == Product.model_fields.keys()


scalars = st.none() | st.booleans() | st.text() | st.binary() | st.decimals(allow_nan=False, allow_infinity=False)
values = scalars | st.sets(st.text(), min_size=1) | st.lists(scalars) | st.dictionaries(st.text(), scalars)


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.sampled_from(sorted(FIELDS.keys() - {"id"})), values)
def test_any_value_is_rejected_or_serialized_unchanged_on_one_line(field, value):
    parsed = parse_product(VALID_ITEM | {field: value})
    if isinstance(parsed, PoisonRecord):
        return
    document = parsed.to_document()
    assert "\n" not in document
    assert json.loads(document, parse_float=Decimal).get(field) == (sorted(value) if isinstance(value, set) else value)
