"""Parsing of the Metrics Insights queries that alarms use."""

import pytest

from resilient_stream_rules.alarm_selectors import Condition, list_selectors

QUERY = 'SELECT MAX(IteratorAge) FROM "AWS/Lambda"'
IS_ORDERS = Condition("FunctionName", "orders")


def parse_query(expression):
    return list_selectors({"metrics": [{"id": "lag", "expression": expression}]})


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        (QUERY, []),
        ('select avg("IteratorAge")\nfrom schema("AWS/Lambda", FunctionName, Resource)\norder by max() limit 5\n', []),
        (f"{QUERY} where \"FunctionName\"='orders' GROUP BY FunctionName", [IS_ORDERS]),
        (f"{QUERY} WHERE Resource = 'orders:live' ", [IS_ORDERS]),
        (
            f"{QUERY} WHERE FunctionName != 'a' and AWS.AccountId = CURRENT_ACCOUNT_ID() LIMIT 1",
            [Condition("FunctionName", "a", is_negated=True), Condition("AWS.AccountId", None)],
        ),
        (f"{QUERY} WHERE tag.\"cost center\" = 'a AND b LIMIT 1'", [Condition("tag.cost center", "a AND b LIMIT 1")]),
        ({"fn::sub": QUERY + " WHERE FunctionName = '${Indexer}'"}, [Condition("FunctionName", {"ref": "Indexer"})]),
    ],
)
def test_a_query_on_iterator_age_yields_its_conditions(expression, expected):
    assert parse_query(expression) == [expected]


@pytest.mark.parametrize(
    "expression",
    [
        QUERY.replace("IteratorAge", "Errors"),
        QUERY.replace("IteratorAge", "iteratorage"),
        QUERY.replace("AWS/Lambda", "Custom"),
        QUERY.replace("MAX", "COUNT"),
        f"{QUERY} WHERE FunctionName LIKE 'a%' AND FunctionName != 'b'",
        "lag / 1000",
        {"ref": "Query"},
    ],
)
def test_any_other_expression_selects_no_function(expression):
    assert parse_query(expression) == []
