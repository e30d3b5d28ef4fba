import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from resilient_stream_runtime.model.filters import compile_filters, list_pattern_fields

RECORD = {
    "eventName": "MODIFY",
    "eventSource": "aws:dynamodb",
    "dynamodb": {
        "ApproximateCreationDateTime": 1_700_000_000,
        "Keys": {"id": {"S": "eu-7"}},
        "NewImage": {
            "id": {"S": "eu-7"},
            "price": {"N": "120"},
            "comment": {"S": ""},
            "live": {"BOOL": True},
            "tags": {"SS": ["red", "sale"]},
            "parts": {"L": [{"M": {"name": {"S": "bolt"}}}, {"M": {"name": {"S": "nut"}}}]},
            "file.name": {"S": "Photo.PNG"},
        },
    },
}


def build_image_pattern(**rules):
    return {"dynamodb": {"NewImage": rules}}


def build_timestamp_pattern(*rules):
    return {"dynamodb": {"ApproximateCreationDateTime": list(rules)}}


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ({"eventName": ["INSERT"]}, False),
        ({"eventName": ["INSERT", "MODIFY"]}, True),
        ({"eventName": ["MODIFY"], "eventSource": ["aws:dynamodb"]}, True),
        ({"eventName": ["MODIFY"], "eventSource": ["aws:kinesis"]}, False),
        ({"$or": [{"eventName": ["INSERT"]}, build_image_pattern(id={"S": ["eu-7"]})]}, True),
        ({"dynamodb": {"$or": [{"Keys": {"id": {"S": ["a"]}}}, {"Keys": {"id": {"S": ["b"]}}}]}}, False),
        (build_image_pattern(comment={"S": [""]}), True),
        (build_image_pattern(comment={"S": [None]}), False),
        (build_image_pattern(missing={"S": [None]}), False),
        (build_image_pattern(live={"BOOL": [True]}), True),
        (build_image_pattern(live={"BOOL": [1]}), False),
        (build_image_pattern(id={"S": [{"prefix": "eu-"}]}), True),
        (build_image_pattern(id={"S": [{"prefix": "EU-"}]}), False),
        (build_image_pattern(id={"S": [{"suffix": "-7"}]}), True),
        (build_image_pattern(id={"S": [{"equals-ignore-case": "EU-7"}]}), True),
        (build_image_pattern(id={"S": [{"anything-but": ["eu-7", "x"]}]}), False),
        (build_image_pattern(id={"S": [{"anything-but": "x"}]}), True),
        (build_image_pattern(id={"S": [{"anything-but": {"prefix": "eu"}}]}), False),
        (build_image_pattern(missing={"S": [{"anything-but": "x"}]}), False),
        (build_image_pattern(id={"S": [{"exists": True}]}), True),
        (build_image_pattern(id={"S": [{"exists": False}]}), False),
        (build_image_pattern(missing={"S": [{"exists": False}]}), True),
        # An attribute is an object, and `exists` matches only leaf nodes.
        (build_image_pattern(id=[{"exists": False}]), True),
        (build_image_pattern(id=[{"exists": True}]), False),
        # DynamoDB encodes numbers as strings.
        (build_image_pattern(price={"N": [{"numeric": [">", 100]}]}), False),
        (build_image_pattern(price={"N": [120]}), False),
        (build_image_pattern(price={"N": ["120"]}), True),
        (build_image_pattern(price={"N": [{"numeric": [">", 100]}, {"anything-but": "120"}]}), False),
        (build_image_pattern(price={"N": [{"numeric": [">", 500]}, {"anything-but": "7"}]}), True),
        (build_timestamp_pattern({"numeric": [">", 0, "<=", 1_700_000_000]}), True),
        (build_timestamp_pattern({"numeric": ["<", 1_700_000_000]}), False),
        (build_timestamp_pattern({"exists": True}), True),
        (build_image_pattern(tags={"SS": ["sale"]}), True),
        (build_image_pattern(parts={"L": {"M": {"name": {"S": ["nut"]}}}}), True),
        (build_image_pattern(**{"file.name": {"S": [{"suffix": ".PNG"}]}}), True),
        ({"dynamodb.Keys.id.S": ["eu-7"]}, True),
    ],
)
def test_a_pattern_matches_as_lambda_does(pattern, expected):
    assert compile_filters([json.dumps(pattern)])(RECORD) is expected


def test_a_record_passes_if_any_pattern_matches_or_there_are_no_patterns():
    assert compile_filters(['{"eventName": ["INSERT"]}', '{"eventName": ["MODIFY"]}'])(RECORD)
    assert compile_filters([])(RECORD)


@pytest.mark.parametrize(
    ("pattern", "message"),
    [
        ("INSERT", "not JSON"),
        ('[{"eventName": ["INSERT"]}]', "must be an object"),
        ("{}", "must be an object"),
        ('{"eventName": "INSERT"}', "'eventName' must have a list"),
        ('{"eventName": []}', "one or more values"),
        ('{"a": [{"prefix": "x", "suffix": "y"}]}', "one operator each"),
        ('{"a": [{"cidr": "10.0.0.0/8"}]}', "not supported. The operators are"),
        ('{"a": [{"prefix": ["x"]}]}', "malformed"),
        ('{"a": [{"numeric": ["<", 5, ">", 0]}]}', "malformed"),
        ('{"a": [{"anything-but": ["x", 1]}]}', "malformed"),
        ('{"$or": [{"a": [1]}]}', "two or more"),
        ('{"a":' * 400 + "[1]" + "}" * 400, "nested deeper"),
        (json.dumps({"a": ["x" * 5000]}), "Shorten it to 4096"),
    ],
    ids=lambda value: value[:40],
)
def test_an_invalid_pattern_is_rejected_with_the_cause(pattern, message):
    with pytest.raises(ValueError, match=message):
        compile_filters([pattern])


def test_pattern_fields_are_listed_from_nested_and_dotted_notation():
    pattern = {"$or": [{"dynamodb.Keys.id.S": ["b"]}, build_image_pattern(id={"S": ["a"]})], "eventName": ["INSERT"]}
    fields = {".".join(field) for field in list_pattern_fields(json.dumps(pattern))}
    assert fields == {"dynamodb.Keys.id.S", "dynamodb.NewImage.id.S", "eventName"}


KEYWORDS = st.sampled_from(["$or", "prefix", "numeric", "exists", "anything-but", "dynamodb", "eventName", ">", "="])
JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | KEYWORDS,
    lambda children: st.lists(children, max_size=4) | st.dictionaries(KEYWORDS, children, max_size=2),
)


@settings(derandomize=True, deadline=None, max_examples=200, database=None)
@given(JSON_VALUES)
def test_any_json_rule_is_evaluated_or_raises_value_error(rule):
    try:
        matches = compile_filters([json.dumps({"eventName": [rule]})])
    except ValueError:
        return
    assert matches(RECORD) in (True, False)
