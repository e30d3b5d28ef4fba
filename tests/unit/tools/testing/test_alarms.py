import pytest

from resilient_stream_tools.testing import Metrics, alarm_states, fired_alarms

ALARM = {
    "Namespace": "Shop",
    "MetricName": "Load",
    "Dimensions": [{"Name": "Queue", "Value": {"Fn::GetAtt": ["Orders", "QueueName"]}}],
    "Statistic": "Maximum",
    "Period": 60,
    "EvaluationPeriods": 1,
    "ComparisonOperator": "GreaterThanThreshold",
    "Threshold": 5,
}


def build_template(properties):
    alarm = {"Type": "AWS::CloudWatch::Alarm", "Properties": properties}
    return {"Resources": {"Orders": {"Type": "AWS::SQS::Queue"}, "Alarm": alarm}}


def build_metrics(*points, namespace="Shop", dimensions=(("Queue", "Orders"),)):
    metrics = Metrics()
    for timestamp, value in points:
        metrics.put(namespace, "Load", dict(dimensions), timestamp, value)
    return metrics


# X breaches, 0 does not and - is missing. The states are for missing, ignore, breaching and notBreaching.
@pytest.mark.parametrize(
    ("datapoints_to_alarm", "minutes", "expected_states"),
    [
        (3, "0-X-X", "OK OK OK OK"),
        (3, "0----", "OK OK OK OK"),
        (3, "-----", "INSUFFICIENT_DATA INSUFFICIENT_DATA ALARM OK"),
        (3, "0XX-X", "ALARM ALARM ALARM ALARM"),
        (3, "--X--", "ALARM INSUFFICIENT_DATA ALARM OK"),
        (3, "----X", "INSUFFICIENT_DATA INSUFFICIENT_DATA ALARM OK"),
        (2, "0-X-X", "ALARM ALARM ALARM ALARM"),
        (2, "00X0X", "ALARM ALARM ALARM ALARM"),
        (2, "0-X--", "OK OK ALARM OK"),
        (2, "----0", "OK OK ALARM OK"),
        (2, "---X-", "ALARM INSUFFICIENT_DATA ALARM OK"),
    ],
)
def test_missing_data_is_treated_as_cloudwatch_documents(datapoints_to_alarm, minutes, expected_states):
    metrics = build_metrics(
        *[(60 * index, 9 * (symbol == "X")) for index, symbol in enumerate(minutes) if symbol != "-"]
    )
    states = []
    for treatment in ("missing", "ignore", "breaching", "notBreaching"):
        alarm = ALARM | {
            "EvaluationPeriods": 3,
            "DatapointsToAlarm": datapoints_to_alarm,
            "TreatMissingData": treatment,
        }
        states.append(alarm_states(build_template(alarm), metrics, start=0, end=300)["Alarm"][-1][1])
    assert " ".join(states) == expected_states


@pytest.mark.parametrize(
    ("overrides", "should_fire"),
    [
        ({}, False),
        ({"Statistic": "Sum"}, True),
        ({"Statistic": "Sum", "Period": 30}, False),
        ({"Statistic": "Average", "Threshold": 3}, True),
        ({"Statistic": "Minimum", "Threshold": 3}, False),
        ({"Statistic": "SampleCount", "Threshold": 2}, False),
        ({"ComparisonOperator": "GreaterThanOrEqualToThreshold"}, True),
        ({"ComparisonOperator": "LessThanThreshold"}, False),
        ({"ComparisonOperator": "LessThanOrEqualToThreshold"}, True),
    ],
)
def test_an_alarm_applies_its_statistic_period_and_comparison(overrides, should_fire):
    fired = fired_alarms(build_template(ALARM | overrides), build_metrics((70, 3), (110, 5)), start=0, end=600)
    assert fired == ({"Alarm": 120} if should_fire else {})


@pytest.mark.parametrize(
    "other_series", [{"namespace": "Other"}, {"dimensions": {}}, {"dimensions": {"Queue": "Orders", "Region": "x"}}]
)
def test_an_alarm_evaluates_only_its_exact_series(other_series):
    assert fired_alarms(build_template(ALARM), build_metrics((0, 9), **other_series), start=0, end=600) == {}


THRESHOLD_PROPERTIES = {name: ALARM[name] for name in ("EvaluationPeriods", "ComparisonOperator", "Threshold")}


def build_query(query_id, namespace="Shop", statistic="Sum"):
    return {"Id": query_id, "MetricStat": {"Metric": ALARM | {"Namespace": namespace}, "Stat": statistic, "Period": 60}}


def build_math_template(expression, statistic="Sum", **overrides):
    operands = [build_query("shop", statistic=statistic), build_query("depot", "Depot")]
    queries = [*(query | {"ReturnData": False} for query in operands), {"Id": "total", "Expression": expression}]
    return build_template(THRESHOLD_PROPERTIES | overrides | {"Metrics": queries})


def test_an_alarm_with_a_single_metric_query_is_evaluated():
    assert fired_alarms(
        build_template(THRESHOLD_PROPERTIES | {"Metrics": [build_query("shop")]}),
        build_metrics((0, 9)),
        start=0,
        end=60,
    )


@pytest.mark.parametrize(
    ("values", "expected_state"),
    [
        ({"Shop": 3, "Depot": 3}, "ALARM"),
        ({"Shop": 3, "Depot": 2}, "OK"),
        ({"Shop": 3}, "OK"),
        ({"Depot": 6}, "ALARM"),
        ({}, "INSUFFICIENT_DATA"),
    ],
)
def test_a_sum_counts_a_missing_operand_as_zero_and_is_missing_if_all_are(values, expected_state):
    metrics = Metrics()
    for namespace, value in values.items():
        metrics.put(namespace, "Load", {"Queue": "Orders"}, 0, value)
    assert alarm_states(build_math_template("shop + depot"), metrics, start=0, end=60)["Alarm"][-1][1] == expected_state


@pytest.mark.parametrize(
    "template",
    [
        build_math_template("shop - depot"),
        build_math_template("FILL(shop, 0) + depot"),
        build_math_template("shop + 1"),
        build_math_template("shop + depot", statistic="p99"),
        build_math_template("shop", ComparisonOperator="GreaterThanUpperThreshold"),
        build_template(THRESHOLD_PROPERTIES | {"ExtendedStatistic": "p99", "Period": 60}),
    ],
)
def test_an_alarm_that_the_model_cannot_evaluate_is_rejected(template):
    with pytest.raises(ValueError, match="Cannot evaluate the alarm Alarm"):
        fired_alarms(template, Metrics(), start=0, end=60)
