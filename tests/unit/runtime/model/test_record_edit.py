"""What an operator may change in a stored record."""

from copy import deepcopy
from functools import reduce

import pytest

from resilient_stream_runtime.model.record import StreamRecord
from resilient_stream_runtime.model.record_edit import InvalidEdit, apply_edit
from resilient_stream_tools.testing import stream_record

STORED = stream_record({"id": "p"}, new={"n": 2}, old={"n": 1})
OMITTED = object()


def build_edit(path, value, stored=STORED):
    edited = deepcopy(stored)
    *parents, name = path.split("/")
    parent = reduce(dict.get, parents, edited)
    parent[name] = value
    if value is OMITTED:
        del parent[name]
    return edited


@pytest.mark.parametrize("image_name", ["NewImage", "OldImage"])
@pytest.mark.parametrize(
    "value",
    [
        *({"S": ""}, {"N": "-1.5E+3"}, {"N": ".5"}, {"B": "YQ=="}, {"BOOL": False}, {"NULL": True}, OMITTED),
        *({"SS": ["a"]}, {"NS": ["1", "2"]}, {"BS": ["YQ=="]}, {"L": []}, {"M": {"a": {"L": [{"N": "1"}]}}}),
    ],
)
def test_an_attribute_can_take_any_dynamodb_value(image_name, value):
    edited = build_edit(f"dynamodb/{image_name}/n", value)
    assert apply_edit(StreamRecord(STORED), edited).raw == edited


@pytest.mark.parametrize(
    "value",
    [
        *(12, "12", None, {}, {"X": "1"}, {"S": "a", "N": "1"}, {"S": 1}, {"N": 12}, {"B": "not base64"}),
        *({"N": text} for text in ("", "1,5", "NaN", "1_000", " 1", "1E+200")),
        *({"BOOL": "true"}, {"NULL": False}, {"SS": []}, {"NS": ["1", "a"]}, {"L": {}}, {"M": []}),
    ],
)
def test_a_malformed_value_is_rejected_with_its_path(value):
    edited = build_edit("dynamodb/NewImage/n", {"M": {"tags": {"L": [{"S": "a"}, value]}}})
    with pytest.raises(InvalidEdit, match=r"^NewImage\.n\.tags\[1\] is not a valid value"):
        apply_edit(StreamRecord(STORED), edited)


@pytest.mark.parametrize(
    ("path", "value", "expected_text"),
    [
        ("dynamodb", [], "not a stream record"),
        ("dynamodb/Keys", OMITTED, "not a stream record"),
        ("dynamodb/SequenceNumber", OMITTED, "not a stream record"),
        ("dynamodb/Keys/id", {"S": "q"}, "belongs to the item p"),
        ("dynamodb/NewImage/id", {"S": "q"}, "key attribute NewImage.id"),
        ("dynamodb/OldImage/id", OMITTED, "key attribute OldImage.id"),
        ("dynamodb/NewImage", OMITTED, "needs the object NewImage"),
        ("dynamodb/SequenceNumber", "1", "has the SequenceNumber '1'"),
        ("dynamodb/ApproximateCreationDateTime", 1, "field 'ApproximateCreationDateTime'"),
        ("eventID", "other", "field 'eventID'"),
        ("eventName", "REMOVE", "field 'eventName'"),
        ("price", 1, "field 'price'"),
        ("dynamodb/NewImage/n", {"S": "x" * 409_602}, "adds more than 409,600 bytes"),
        ("dynamodb/NewImage/n", reduce(lambda value, _: {"L": [value]}, range(60), {"S": ""}), "levels deep"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_any_other_change_is_rejected(path, value, expected_text):
    with pytest.raises(InvalidEdit, match=expected_text):
        apply_edit(StreamRecord(STORED), build_edit(path, value))


def test_an_edit_can_add_up_to_the_size_of_an_item():
    edited = build_edit("dynamodb/NewImage/n", {"S": "x" * 409_601})
    assert apply_edit(StreamRecord(STORED), edited).raw == edited


def test_an_image_cannot_be_added():
    stored = stream_record({"id": "p"}, new={"n": 1})
    with pytest.raises(InvalidEdit, match="field 'OldImage'"):
        apply_edit(StreamRecord(stored), build_edit("dynamodb/OldImage", {"id": {"S": "p"}}, stored))


@pytest.mark.parametrize(("path", "value"), [("eventID", OMITTED), ("dynamodb/SizeBytes", 1)])
def test_omitted_fields_and_the_size_keep_their_stored_values(path, value):
    assert apply_edit(StreamRecord(STORED), build_edit(path, value)).raw == STORED
