"""The construct's acknowledgements hide no finding of the user's, and its pack reports fragile mappings."""

import pytest
from aws_cdk import CfnParameter, CfnResource, Duration, Fn, Tags, Validations
from aws_cdk import aws_cloudwatch as cloudwatch
from aws_cdk import aws_dynamodb as dynamodb
from aws_cdk import aws_iam as iam
from aws_cdk import aws_kinesis as kinesis
from aws_cdk import aws_lambda as lambda_
from aws_cdk import aws_lambda_event_sources as sources
from aws_cdk import aws_sqs as sqs
from cdk_nag import AwsSolutionsChecks, ServerlessChecks

from resilient_stream_consumer import Delivery
from resilient_stream_consumer.nag import StreamResilienceChecks
from tests.support import apps
from tests.support.configurations import create_sibling_stack
from tests.support.nag_findings import list_findings

ALL_RULES = {"Bisect", "RetryBound", "AgeBound", "Destination", "PartialResponses", "IteratorAgeAlarm"}
START = lambda_.StartingPosition.TRIM_HORIZON


def build_wildcard_statement():
    return iam.PolicyStatement(actions=["s3:GetObject"], resources=["*"])


def test_the_findings_on_a_users_own_resources_are_the_same_with_the_construct():
    def collect_findings(with_construct):
        stack = apps.create_stack()
        table, function, operator = (
            apps.create_table(stack),
            apps.create_function(stack),
            apps.create_role(stack, "OnCall", "ec2"),
        )
        function.add_to_role_policy(build_wildcard_statement())
        operator.add_to_policy(build_wildcard_statement())
        if with_construct:
            consumer = apps.create_consumer(
                stack, table=table, function=function, delivery=Delivery.LATEST_STATE, tracing=True
            )
            consumer.add_resync().grant_start(operator)
            consumer.grant_operate(operator)
        return list_findings(stack)

    baseline = collect_findings(False)
    assert ("AwsSolutions-IAM5[Resource::*]", "Shop/OnCall/DefaultPolicy/Resource") in baseline
    assert collect_findings(True) == baseline


def test_findings_caused_by_the_users_settings_on_the_created_function_are_reported():
    stack = apps.create_stack()
    apps.create_consumer(stack, runtime=lambda_.Runtime.PYTHON_3_11).function.add_to_role_policy(
        build_wildcard_statement()
    )
    assert list_findings(stack, AwsSolutionsChecks) == {
        ("AwsSolutions-IAM5[Resource::*]", "Shop/Sync/Role/DefaultPolicy/Resource"),
        ("AwsSolutions-L1", "Shop/Sync/Function/Resource"),
    }


def test_synthesis_passes_with_the_packs_attached_even_after_a_rename():
    stack = apps.create_stack()
    app = stack.node.root
    Validations.of(app).add_plugins(AwsSolutionsChecks(app), ServerlessChecks(app), StreamResilienceChecks(app))
    apps.create_consumer(stack).dead_letter_bucket.node.default_child.override_logical_id("Renamed")
    assert "Renamed" in apps.read_templates(app)["Shop.template.json"]["Resources"]


def find_violated_rules(stack):
    findings = list_findings(stack.node.root, StreamResilienceChecks)
    return {rule.removeprefix("StreamResilience-") for rule, _ in findings}


def create_streaming_table(scope):
    return apps.create_table(scope, stream=dynamodb.StreamViewType.NEW_IMAGE)


def add_compliant_source(stack, function, **changes):
    settings = {
        "bisect_batch_on_error": True,
        "retry_attempts": 0,
        "max_record_age": Duration.hours(1),
        "on_failure": sources.SqsDlq(sqs.Queue(stack, "Failures")),
        "report_batch_item_failures": True,
    }
    function.add_event_source(
        sources.DynamoEventSource(create_streaming_table(stack), starting_position=START, **settings | changes)
    )


def add_alarm(scope, metric):
    cloudwatch.Alarm(scope, "Lag", metric=metric, threshold=60_000, evaluation_periods=1)


@pytest.mark.parametrize(
    ("change", "rules"),
    [
        ({}, set()),
        ({"bisect_batch_on_error": False}, {"Bisect"}),
        ({"retry_attempts": -1}, {"RetryBound"}),
        ({"max_record_age": Duration.days(1)}, {"AgeBound"}),
        ({"on_failure": None}, {"Destination"}),
        ({"report_batch_item_failures": False}, {"PartialResponses"}),
    ],
)
def test_each_missing_setting_violates_its_own_rule(change, rules):
    stack = apps.create_stack()
    function = apps.create_function(stack)
    add_compliant_source(stack, function, **change)
    add_alarm(stack, function.metric("IteratorAge"))
    assert find_violated_rules(stack) == rules


@pytest.mark.parametrize(
    ("metric", "is_monitored"),
    [
        (lambda own, other: other.metric("IteratorAge"), False),
        (lambda own, other: own.metric_errors(), False),
        (lambda own, other: lambda_.Function.metric_all("IteratorAge"), True),
        (
            lambda own, other: cloudwatch.MathExpression(
                expression="a/9", using_metrics={"a": own.metric("IteratorAge")}
            ),
            True,
        ),
    ],
    ids=["another function", "another metric", "all functions", "metric math"],
)
def test_an_alarm_in_another_stack_counts_if_it_monitors_the_functions_iterator_age(metric, is_monitored):
    stack = apps.create_stack()
    function = apps.create_function(stack)
    add_compliant_source(stack, function.add_alias("live"))
    add_alarm(create_sibling_stack(stack, "Monitoring"), metric(function, apps.create_function(stack, "Other")))
    stack.node.root.synth()
    assert find_violated_rules(stack) == (set() if is_monitored else {"IteratorAgeAlarm"})


LAG_QUERY = 'SELECT MAX(IteratorAge) FROM SCHEMA("AWS/Lambda", FunctionName)'


@pytest.mark.parametrize(
    ("build_query", "is_monitored"),
    [
        (lambda own, other: LAG_QUERY, True),
        (lambda own, other: f"{LAG_QUERY} WHERE FunctionName = '{own}'", True),
        (lambda own, other: f"{LAG_QUERY} WHERE FunctionName = '{other}'", False),
        (lambda own, other: f"{LAG_QUERY} WHERE FunctionName != '{own}'", False),
        (lambda own, other: f"{LAG_QUERY} WHERE FunctionName != '{other}'", True),
        (lambda own, other: f"{LAG_QUERY} WHERE FunctionName = 'indexer'", True),
        (lambda own, other: Fn.sub(LAG_QUERY + " WHERE FunctionName = '${Name}'", {"Name": own}), True),
        (lambda own, other: f"{LAG_QUERY} WHERE tag.team = 'search'", True),
        (lambda own, other: f"{LAG_QUERY} WHERE tag.team = 'billing'", False),
    ],
    ids=["all", "own", "other", "not own", "not other", "literal name", "Fn::Sub", "own tag", "other tag"],
)
def test_a_metrics_insights_alarm_counts_if_its_query_selects_the_function(build_query, is_monitored):
    stack = apps.create_stack()
    function, other = apps.create_function(stack, function_name="indexer"), apps.create_function(stack, "Other")
    Tags.of(function).add("team", "search")
    Tags.of(other).add("team", "billing")
    add_compliant_source(stack, function.add_alias("live"))
    query = build_query(function.function_name, other.function_name)
    add_alarm(create_sibling_stack(stack, "Monitoring"), cloudwatch.MathExpression(expression=query))
    stack.node.root.synth()
    assert find_violated_rules(stack) == (set() if is_monitored else {"IteratorAgeAlarm"})


def test_an_alarm_on_a_function_with_the_same_id_in_another_stack_does_not_count():
    stack = apps.create_stack()
    add_compliant_source(stack, apps.create_function(stack))
    duplicate_stack = create_sibling_stack(stack, "Twin")
    add_alarm(duplicate_stack, apps.create_function(duplicate_stack).metric("IteratorAge"))
    assert find_violated_rules(stack) == {"IteratorAgeAlarm"}


@pytest.mark.parametrize(
    "source",
    [
        lambda stack: create_streaming_table(stack).table_stream_arn,
        lambda stack: create_streaming_table(create_sibling_stack(stack, "Data")).table_stream_arn,
        lambda stack: apps.STREAM_ARN,
        lambda stack: CfnParameter(stack, "Arn").value_as_string,
        lambda stack: kinesis.Stream(stack, "Clicks").stream_arn,
        lambda stack: kinesis.Stream(create_sibling_stack(stack, "Data"), "Clicks").stream_arn,
        lambda stack: "arn:aws:kinesis:us-east-1:111122223333:stream/clicks",
    ],
)
def test_lambda_defaults_violate_every_rule_for_stream_sources_only(source):
    stack = apps.create_stack()
    function = apps.create_function(stack)
    function.add_event_source(sources.SqsEventSource(sqs.Queue(stack, "Work")))
    assert find_violated_rules(stack) == set()
    function.add_event_source_mapping("Source", event_source_arn=source(stack), starting_position=START)
    stack.node.root.synth()
    assert find_violated_rules(stack) == ALL_RULES


def create_kinesis_stream(stack, retention_hours):
    return kinesis.Stream(stack, "Clicks", retention_period=Duration.hours(retention_hours))


def create_fan_out_arn(stack, retention_hours):
    stream = create_kinesis_stream(stack, retention_hours)
    return kinesis.StreamConsumer(stack, "Reader", stream=stream, stream_consumer_name="reader").stream_consumer_arn


@pytest.mark.parametrize(
    ("source", "is_violated"),
    [
        (lambda stack: apps.STREAM_ARN, True),
        (lambda stack: create_kinesis_stream(stack, 48).stream_arn, True),
        (lambda stack: create_kinesis_stream(stack, 49).stream_arn, False),
        (lambda stack: create_fan_out_arn(stack, 48), True),
        (lambda stack: create_fan_out_arn(stack, 49), False),
        (lambda stack: "arn:aws:kinesis:us-east-1:111122223333:stream/clicks", False),
    ],
)
def test_an_age_limit_must_be_under_the_streams_retention(source, is_violated):
    stack = apps.create_stack()
    apps.create_function(stack).add_event_source_mapping(
        "Source", event_source_arn=source(stack), starting_position=START, max_record_age=Duration.hours(48)
    )
    assert ("AgeBound" in find_violated_rules(stack)) == is_violated


def test_a_raw_resource_fails_synthesis():
    stack = apps.create_stack()
    properties = {"EventSourceArn": apps.STREAM_ARN, "FunctionName": "theirs", "StartingPosition": "LATEST"}
    CfnResource(stack, "Raw", type="AWS::Lambda::EventSourceMapping", properties=properties)
    assert find_violated_rules(stack) == ALL_RULES
    Validations.of(stack.node.root).add_plugins(StreamResilienceChecks())
    with pytest.raises(RuntimeError, match="does not split a failing batch"):
        stack.node.root.synth()
