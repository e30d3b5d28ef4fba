import json
from decimal import Decimal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from resilient_stream_runtime import Change, ChangeKind, item_id, to_json
from resilient_stream_runtime.model.item_ids import parse_item_id
from resilient_stream_runtime.model.values import are_images_equal, encode_image, from_boto3
from resilient_stream_tools.testing import stream_record

deterministic = settings(derandomize=True, database=None, deadline=None, max_examples=150)

NUMBERS = st.builds(
    lambda digits, exponent: Decimal(f"{digits}E{exponent}"), st.integers(1 - 10**38, 10**38 - 1), st.integers(-130, 88)
)
SETS = st.one_of(*(st.sets(kind, min_size=1, max_size=4) for kind in (st.text(), NUMBERS, st.binary())))
VALUES = st.recursive(
    st.one_of(st.none(), st.booleans(), st.text(), NUMBERS, st.binary(), SETS),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=8,
)
KEY_VALUES = {"S": st.text("a|\\\n é", min_size=1, max_size=4), "N": NUMBERS, "B": st.binary(min_size=1, max_size=4)}


def build_change(image):
    record = stream_record({"id": "p"}, new={})
    record["dynamodb"]["NewImage"] = image
    return Change(record)


def test_every_type_is_decoded_from_lambdas_format():
    image = {
        "s": {"S": ""},
        "n": {"N": "99999999999999999999999999999999999999"},
        "b": {"B": "aGk="},
        "flag": {"BOOL": False},
        "nothing": {"NULL": True},
        "deep": {"L": [{"M": {"b": {"B": ""}, "bs": {"BS": ["AA==", "/w=="]}}}]},
        "ss": {"SS": ["b", "a"]},
        "ns": {"NS": ["1E-130", "-0.1"]},
    }
    assert build_change(image).new == {
        "s": "",
        "n": Decimal(10**38 - 1),
        "b": b"hi",
        "flag": False,
        "nothing": None,
        "deep": [{"b": b"", "bs": {b"\x00", b"\xff"}}],
        "ss": {"a", "b"},
        "ns": {Decimal("1E-130"), Decimal("-0.1")},
    }


@deterministic
@given(VALUES)
def test_any_value_round_trips_through_the_stream_format(value):
    assert build_change(json.loads(json.dumps(encode_image({"v": value})))).new == {"v": value}


def test_boto3_bytes_decode_like_lambdas_base64():
    from_table = from_boto3({"m": {"M": {"b": {"B": b"hi"}, "bs": {"BS": [b"\xff"]}}}})
    assert build_change(from_table).new == {"m": {"b": b"hi", "bs": {b"\xff"}}}


def test_value_with_32_levels_of_nesting_is_decoded_and_serialized():
    value = "leaf"
    for level in range(32):
        value = [value] if level % 2 else {"in": value}
    change = Change(stream_record({"id": "p"}, new={"v": value}))
    assert json.loads(to_json(change.new))["v"] == change.new["v"] == value


@deterministic
@given(st.lists(st.sampled_from("SNB"), min_size=1, max_size=2), st.data())
def test_item_id_round_trips_to_its_keys(types, data):
    key_types = dict(zip(("sk", "pk"), types, strict=False))
    keys = {name: data.draw(KEY_VALUES[kind]) for name, kind in key_types.items()}

    change = Change(stream_record(keys, new={}))

    assert change.id == item_id(dict(reversed(keys.items())))
    assert parse_item_id(change.id, key_types) == encode_image(keys)
    assert change.keys == keys


@pytest.mark.parametrize("number_text", ["100", "1E+2", "100.00", "+100"])
def test_equal_numbers_have_the_same_item_id(number_text):
    assert Change({"dynamodb": {"Keys": {"id": {"N": number_text}}}}).id == "100"


@pytest.mark.parametrize("malformed_id", ["a", "a|1|2", "|1", "a|one", "a|1.0", "a\\x|1", "a|NaN", "a|1E+999999999"])
def test_malformed_item_id_is_rejected_with_the_expected_format(malformed_id):
    with pytest.raises(ValueError, match=r"<pk: S>\|<sk: N>"):
        parse_item_id(malformed_id, {"pk": "S", "sk": "N"})


def test_to_json_keeps_integers_and_sorts_sets():
    item = {"epoch": Decimal("1.70206220242E+12"), "tags": {"b", "a"}, "raw": b"hi", "sizes": {Decimal(10), Decimal(9)}}
    assert to_json(item) == '{"epoch":1702062202420,"tags":["a","b"],"raw":"aGk=","sizes":[9,10]}'


@deterministic
@given(NUMBERS, st.text())
def test_to_json_keeps_every_digit_and_character(number, text):
    assert json.loads(to_json({text: [number, text]}), parse_float=Decimal) == {text: [number, text]}


def test_images_compare_by_value_and_type():
    assert are_images_equal({"v": {"SS": ["a", "b"]}}, {"v": {"SS": ["b", "a"]}})
    assert not are_images_equal({"v": {"BOOL": True}}, {"v": {"N": "1"}})


def test_remove_has_keys_and_reports_ttl_expiry():
    expired, deleted = (Change(stream_record({"id": "p"}, old={"secret": "x"}, ttl=ttl)) for ttl in (True, False))
    assert (expired.kind, expired.keys, expired.new) == (ChangeKind.REMOVE, {"id": "p"}, None)
    assert (expired.is_ttl_expiry, deleted.is_ttl_expiry) == (True, False)
    assert "secret" not in repr(expired)
