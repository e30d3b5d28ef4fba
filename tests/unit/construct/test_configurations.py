"""Every configuration synthesizes, lints, and adds no cdk-nag finding to the user's own."""

import json
import re
from itertools import product

import pytest
from aws_cdk import App, Stack

from resilient_stream_consumer import ResilientStreamConsumer
from tests.support import apps
from tests.support.cfn_lint import list_lint_errors
from tests.support.configurations import CONFIGURATIONS
from tests.support.nag_findings import list_consumer_findings


@pytest.fixture(scope="module", params=list(product(CONFIGURATIONS, ["no flags", "recommended flags"])), ids=", ".join)
def app(request):
    name, flags = request.param
    app = App(context=apps.read_recommended_flags() if flags == "recommended flags" else {})
    CONFIGURATIONS[name](Stack(app, "Shop"))
    app.synth()
    return app


def test_cfn_lint_finds_no_error_and_no_cycle(app):
    templates = apps.read_templates(app)
    assert templates
    for name, template in templates.items():
        assert list_lint_errors(template) == [], name


def test_cdk_nag_reports_no_resource_of_a_consumer(app):
    assert list_consumer_findings(app) == set()


def test_every_alarm_uses_published_dimensions_and_a_window_longer_than_the_timeout(app):
    """Lambda publishes under the unqualified function name, and timestamps a value at its invocation's start."""
    consumers = [child for child in app.node.find_all() if isinstance(child, ResilientStreamConsumer)]
    for consumer in consumers:
        synthesized = apps.SynthesizedStack(Stack.of(consumer))
        for name, alarm in consumer.alarms.items():
            queries = synthesized[alarm].get("Metrics", ())
            metrics = [query["MetricStat"]["Metric"] for query in queries if "MetricStat" in query] or [
                synthesized[alarm]
            ]
            dimensions = {entry["Name"]: entry["Value"] for metric in metrics for entry in metric["Dimensions"]}
            if "FunctionName" in dimensions:
                assert is_bare_function_name(dimensions["FunctionName"], synthesized), (name, dimensions)
            if isinstance(value := dimensions.get("Consumer"), str):
                assert value.isascii()
                assert len(value) <= 255
        variables = json.dumps(synthesized[consumer.replay_function]["Environment"])
        timeouts = {
            "FunctionErrors": int(re.search(r"consumer_timeout\D+(\d+)", variables)[1]),
            "IteratorAgeCritical": synthesized[consumer.relay_function]["Timeout"] if consumer.relay_function else 0,
            "ReplayFailing": synthesized[consumer.replay_function]["Timeout"],
        }
        for name, seconds in timeouts.items():
            alarm = synthesized[consumer.alarms[name]]
            assert alarm["Period"] * (alarm["EvaluationPeriods"] - alarm["DatapointsToAlarm"]) > seconds, name


def is_bare_function_name(value, synthesized):
    match value:
        case {"Fn::Select": [6, {"Fn::Split": [":", _]}]}:
            return True
        case {"Ref": name} if name in synthesized.resources:
            return synthesized.resources[name]["Type"] == "AWS::Lambda::Function"
        case {"Ref": name} | {"Fn::ImportValue": name} | {"Fn::GetAtt": [_, name]}:  # It is in another stack.
            return "Version" not in name and "Alias" not in name
        case {"Fn::GetStackOutput": {"OutputName": name}}:
            return is_bare_function_name({"Fn::ImportValue": name}, synthesized)
    return isinstance(value, str) and ":" not in value
