"""The manual's stacks synthesize, and its tables agree with the construct."""

import inspect
import re

import pytest
from aws_cdk import Duration
from aws_cdk import aws_cloudwatch_actions as actions
from aws_cdk import aws_dynamodb as dynamodb
from aws_cdk import aws_events as events
from aws_cdk import aws_kms as kms
from aws_cdk import aws_s3 as s3
from aws_cdk import aws_sns as sns
from aws_cdk.assertions import Template
from cdk_nag import HIPAASecurityChecks, NIST80053R4Checks, NIST80053R5Checks, PCIDSS321Checks
from constructs import Construct

from resilient_stream_consumer import Delivery, ResilientStreamConsumer
from resilient_stream_consumer.cdk_support.nag_acknowledgements import REASONS
from resilient_stream_runtime import record_handler
from tests.support import apps
from tests.support.cfn_lint import list_lint_errors
from tests.support.configurations import create_consumer_with_resync, create_isolated_vpc
from tests.support.manual import read_example, read_table_cells
from tests.support.nag_findings import list_consumer_findings

REFERENCE, REGULATED = "docs/construct.md", "docs/regulated-use.md"


def read_table_rows(page, heading):
    """Map each name in the first column of the table under `heading` to the second column."""
    return {name: second for first, second in read_table_cells(page, heading) for name in re.findall("`(.+?)`", first)}


def list_keyword_parameters(function):
    return {
        parameter.name
        for parameter in inspect.signature(function).parameters.values()
        if parameter.kind is parameter.KEYWORD_ONLY
    }


@pytest.fixture(scope="module")
def regulated():
    stack = apps.create_stack()
    return create_consumer_with_resync(
        stack,
        encryption_key=kms.Key(stack, "Key"),
        vpc=create_isolated_vpc(stack),
        access_logs_bucket=s3.Bucket(stack, "AccessLogs"),
        alarm_actions=[actions.SnsAction(sns.Topic(stack, "Pager"))],
    )


@pytest.fixture
def run_example(tmp_path):
    """A function that runs examples in a stack with the variables that they assume, and returns the stack."""

    def run(*names):
        (tmp_path / "sync.py").touch()
        stack = apps.create_stack()
        namespace = {
            "app": stack.node.root,
            "self": stack,
            "products": apps.create_table(stack, stream=dynamodb.StreamViewType.NEW_AND_OLD_IMAGES),
            "tables": {name: apps.create_table(stack, name) for name in ("Customers", "Invoices")},
            "indexer": apps.create_function(stack),
            "pager": sns.Topic(stack, "Pager"),
            "on_call_role": apps.create_role(stack, "OnCall", "ec2"),
        }
        for name in names:
            # CDK resolves a relative path in its own process, which does not follow a change of directory.
            exec(read_example(name).replace('"handlers"', repr(str(tmp_path))), dict(namespace))
        return stack

    return run


@pytest.mark.parametrize(
    ("name", "starting_positions"),
    [
        ("wrap-a-function", ["TRIM_HORIZON"]),
        ("make-a-function", ["TRIM_HORIZON"]),
        ("filter-by-entity", ["TRIM_HORIZON"]),
        ("adopt-a-mapping", ["LATEST"]),
        ("many-tables", ["TRIM_HORIZON", "TRIM_HORIZON"]),
    ],
)
def test_an_example_stack_synthesizes_with_alarm_actions_and_no_findings(run_example, name, starting_positions):
    stack = run_example(name, "stream-checks")
    templates = apps.read_templates(stack.node.root).values()
    properties = [
        resource.get("Properties", {}) for template in templates for resource in template["Resources"].values()
    ]

    assert [
        mapping["StartingPosition"] for mapping in properties if "StartingPosition" in mapping
    ] == starting_positions
    assert {bool(alarm.get("AlarmActions")) for alarm in properties if "ComparisonOperator" in alarm} == {True}
    assert apps.list_all_warnings(stack) == []
    assert not any(map(list_lint_errors, templates))


def test_the_filter_example_delivers_only_matching_items(run_example, stream_consumer, stream_sink):
    consumer = stream_consumer(record_handler(stream_sink.apply), Template.from_stack(run_example("filter-by-entity")))
    for item_id, entity in [("p1", "product"), ("u1", "user"), ("p1", "draft"), ("p2", "product")]:
        consumer.table.put({"id": item_id, "entity": entity})
        consumer.run()
    consumer.table.delete({"id": "p2"})
    consumer.run()

    delivered = [(item_id, item and item["entity"]) for item_id, item in stream_sink.applied]
    assert delivered == [("p1", "product"), ("p1", None), ("p2", "product"), ("p2", None)]


def test_every_prop_member_alarm_and_acknowledgement_is_listed(regulated):
    assert read_table_rows(REFERENCE, "Props").keys() == list_keyword_parameters(ResilientStreamConsumer.__init__)
    assert read_table_rows(REFERENCE, "Resync").keys() == list_keyword_parameters(ResilientStreamConsumer.add_resync)
    members = {name for name in set(dir(regulated)) - set(dir(Construct)) if not name.startswith("_")}
    assert read_table_rows(REFERENCE, "Attributes and methods").keys() == members
    assert read_table_rows("docs/operations.md", "Alarms").keys() == regulated.alarms.keys()
    assert read_table_rows(REGULATED, "cdk-nag").keys() == {*REASONS, "AwsSolutions-IAM5"}


@pytest.mark.parametrize(
    ("name", "pack"),
    [("HIPAA", HIPAASecurityChecks), ("R4", NIST80053R4Checks), ("R5", NIST80053R5Checks), ("PCI", PCIDSS321Checks)],
)
def test_the_manual_lists_the_findings_of_the_other_nag_packs(regulated, name, pack):
    reported_rules = {rule.split("-")[1] for rule, _ in list_consumer_findings(regulated.node.root, pack)}
    assert reported_rules == {
        rule for rule, packs in read_table_rows(REGULATED, "Other packs").items() if name in packs
    }


def test_the_manual_states_the_actual_resource_counts():
    stack = apps.create_stack()
    mirrors = [apps.create_consumer(stack, id, delivery=Delivery.LATEST_STATE) for id in ("Plain", "Manual", "Weekly")]
    mirrors[1].add_resync()
    mirrors[2].add_resync(schedule=events.Schedule.rate(Duration.days(7)))
    ids = apps.SynthesizedStack(stack).resources
    plain, manual, weekly = (sum(id.startswith(mirror.node.id) for id in ids) for mirror in mirrors)
    cells = [second for _, second in read_table_cells(REFERENCE, "Size and cost")]
    assert [int(cell) for cell in cells if cell.isdigit()] == [plain, manual - plain, weekly - manual]
    assert len(mirrors[0].alarms) == int(dict(read_table_cells(REFERENCE, "Size and cost"))["Alarms"].split()[0])
