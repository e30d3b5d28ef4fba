"""`audit` as a subprocess, on mappings created without this library, under a role with only the manual's policy."""

import json
import shlex
import subprocess
import time
from functools import partial

import pytest

from local.emulator import Emulator
from local.environment import ACCOUNT
from local.metrics import PublishedMetrics
from resilient_stream_runtime.settings import RELAY_VARIABLE
from resilient_stream_tools.testing.consumer_config import ConsumerConfig
from tests.integration.command_line import COMMAND, run_command
from tests.integration.plain_account import AUDIT_POLICY, PlainAccount, Proxy, remove_action
from tests.support.manual import read_example

pytestmark = pytest.mark.xdist_group("library_stack")

SAFE_SETTINGS = {
    "BisectBatchOnFunctionError": True,
    "MaximumRetryAttempts": 5,
    "MaximumRecordAgeInSeconds": 7200,
    "FunctionResponseTypes": ["ReportBatchItemFailures"],
}


class AuditHarness(PlainAccount):
    def __init__(self, emulator, directory):
        super().__init__(emulator)
        self.emulator, self._directory = emulator, directory
        self.stream = self.create_table("orders")
        self.empty_queue_arn = self.create_queue("quiet")[1]

    def run_audit(self, options="", policy=AUDIT_POLICY, **expected):
        environment = self.emulator.build_environment(role=self.create_role(policy))
        return run_command(environment, self._directory, f"audit {options}", **expected)

    def create_safe_mapping(self, function, destination=None, **settings):
        self.get_client("cloudwatch").put_metric_alarm(
            AlarmName=f"{function}-lag",
            Namespace="AWS/Lambda",
            MetricName="IteratorAge",
            Dimensions=[{"Name": "FunctionName", "Value": function}],
            Statistic="Maximum",
            Period=60,
            EvaluationPeriods=1,
            Threshold=60_000,
            ComparisonOperator="GreaterThanThreshold",
        )
        return self.create_mapping(
            function, self.stream, destination or self.empty_queue_arn, **SAFE_SETTINGS | settings
        )

    def audit_with_query_alarms(self, queries_by_name, policy, **expected):
        """The emulator does not store an alarm's `Metrics`, so a proxy responds to DescribeAlarms."""
        alarms = [
            {"AlarmName": name, "Metrics": [{"Id": "lag", "Expression": query, "Period": 60}]}
            for name, query in queries_by_name.items()
        ]
        with Proxy(self.emulator) as proxy:
            proxy.responses["DescribeAlarms"] = {"MetricAlarms": alarms}
            return self.run_audit(f"--json --endpoint-url {proxy.url}", policy, **expected)

    def run_in_shell(self, command):
        """Run `command` as a user would paste it, and return the path of its --output."""
        line = command.replace("resilient-stream", shlex.quote(COMMAND), 1)
        subprocess.run(line, shell=True, check=True, cwd=self._directory, env=self.emulator.build_environment())
        words = shlex.split(command)
        return self._directory / words[words.index("--output") + 1]

    def publish_lag(self, function, current_seconds, slope):
        put = partial(PublishedMetrics(self.emulator).put, "AWS/Lambda", "IteratorAge", {"FunctionName": function})
        for seconds_ago in range(0, 600, 60):
            put(time.time() - seconds_ago, 1000 * (current_seconds - slope * seconds_ago))


@pytest.fixture
def account(tmp_path):
    with Emulator() as emulator:
        yield AuditHarness(emulator, tmp_path)


def test_audit_ranks_blocked_mappings_first_and_reports_each_fix(account):
    url, arn = account.create_queue("failures")
    for _ in range(3):
        account.get_client("sqs").send_message(QueueUrl=url, MessageBody="{}")
    account.create_safe_mapping("healthy")
    account.create_mapping("bare", account.stream)
    account.create_safe_mapping("queued", arn)
    account.create_safe_mapping("lost-queue", arn + "-deleted")
    account.create_safe_mapping("slow")
    account.create_safe_mapping("disabled", Enabled=False)
    account.create_mapping("blocked", account.stream)
    account.create_mapping("not-a-stream", account.create_queue("jobs")[1])
    for function, lag, slope in (("healthy", 2, 0), ("slow", 3600, 0.3), ("blocked", 23 * 3600, 1)):
        account.publish_lag(function, lag, slope)

    mappings = {mapping["function"]: mapping for mapping in account.run_audit("--json", exit_code=1)["mappings"]}

    assert list(mappings) == ["blocked", "disabled", "slow", "queued", "bare", "lost-queue", "healthy"]
    summary = {
        name: (mappings[name]["flow"], mappings[name]["hours_left"]) for name in ("blocked", "slow", "healthy", "bare")
    }
    assert summary == {
        "blocked": ("blocked", 1),
        "slow": ("falling behind", 1),
        "healthy": ("flowing", None),
        "bare": ("idle", None),
    }
    assert mappings["bare"]["missing"] == [
        "Bisect",
        "RetryBound",
        "AgeBound",
        "Destination",
        "PartialResponses",
        "IteratorAgeAlarm",
    ]
    assert (mappings["healthy"]["has_findings"], mappings["healthy"]["alarms"]) == (False, ["healthy-lag"])
    assert (mappings["queued"]["queued_messages"], mappings["lost-queue"]["destination_is_gone"]) == (3, True)
    assert shlex.split(mappings["queued"]["fixes"][0]["command"])[1:3] == ["rescue", url]
    assert mappings["disabled"]["fixes"][0]["command"].endswith("--enabled")

    text = account.run_audit(read_example("audit").removeprefix("resilient-stream audit"), exit_code=1)
    assert text.index("BLOCKED") < text.index("FALLING BEHIND") < text.index("with 3 messages")
    assert all(part in text for part in ("1.0 h until its oldest records are lost", "--bisect-batch-on-function-error"))
    assert "healthy" not in text


@pytest.mark.parametrize(
    ("action", "subject"),
    [
        ("cloudwatch:DescribeAlarms", "alarms"),
        ("cloudwatch:GetMetricData", "metrics"),
        ("sqs:ListQueues", "failure queues"),
        ("sqs:GetQueueAttributes", "the queue quiet"),
    ],
)
def test_a_denied_call_is_reported_as_unchecked_with_exit_code_3(account, action, subject):
    account.create_safe_mapping("healthy")
    report = account.run_audit("--json", remove_action(AUDIT_POLICY, action), exit_code=3)
    assert (list(report["unchecked"]), [mapping["missing"] for mapping in report["mappings"]]) == ([subject], [[]])


def test_a_metrics_insights_alarm_counts_for_the_functions_that_its_query_selects(account):
    for function in ("orders", "users"):
        account.create_mapping(function, account.stream, account.empty_queue_arn, **SAFE_SETTINGS)
    tagged_arn = account.get_client("lambda").get_function_configuration(FunctionName="users")["FunctionArn"]
    account.get_client("lambda").tag_resource(Resource=tagged_arn, Tags={"team": "identity"})
    clauses = {
        "all": "GROUP BY FunctionName ORDER BY MAX() DESC",
        "named": "WHERE FunctionName = 'orders'",
        "others": "WHERE FunctionName != 'orders'",
        "own-account": f"WHERE AWS.AccountId = '{ACCOUNT}' AND FunctionName = 'orders'",
        "other-account": "WHERE AWS.AccountId = '111122223333'",
        "tagged": "WHERE tag.team = 'identity'",
    }
    query = 'SELECT MAX(IteratorAge) FROM SCHEMA("AWS/Lambda", FunctionName)'
    queries = {name: f"{query} {clause}" for name, clause in clauses.items()}
    list_tags = {"Effect": "Allow", "Action": ["lambda:ListTags"], "Resource": "*"}

    report = account.audit_with_query_alarms(
        queries, AUDIT_POLICY | {"Statement": [*AUDIT_POLICY["Statement"], list_tags]}
    )

    assert {mapping["function"]: sorted(mapping["alarms"]) for mapping in report["mappings"]} == {
        "orders": ["all", "named", "own-account"],
        "users": ["all", "others", "tagged"],
    }


def test_unreadable_tags_are_reported_as_unchecked_and_not_as_a_missing_alarm(account):
    account.create_mapping("orders", account.stream, account.empty_queue_arn, **SAFE_SETTINGS)
    queries = {"tagged": """SELECT MAX(IteratorAge) FROM "AWS/Lambda" WHERE tag.team = 'shop'"""}
    report = account.audit_with_query_alarms(queries, remove_action(AUDIT_POLICY, "lambda:ListTags"), exit_code=3)
    [mapping] = report["mappings"]
    assert (list(report["unchecked"]), mapping["alarms"], mapping["missing"]) == (["the tags of orders"], None, [])


def test_audit_passes_a_healthy_account_and_fails_if_listing_is_denied(account):
    assert "0 stream mappings" in account.run_audit()
    account.create_safe_mapping("healthy")
    assert "0 with findings" in account.run_audit()
    assert "policy for audit" in account.run_audit(
        policy=remove_action(AUDIT_POLICY, "lambda:ListEventSourceMappings"), exit_code=3
    )


def test_a_kinesis_mapping_is_audited_with_its_streams_retention(account):
    kinesis = account.get_client("kinesis")
    kinesis.create_stream(StreamName="clicks", ShardCount=1)
    kinesis.increase_stream_retention_period(StreamName="clicks", RetentionPeriodHours=48)
    arn = kinesis.describe_stream_summary(StreamName="clicks")["StreamDescriptionSummary"]["StreamARN"]
    account.create_mapping("blocked", arn)
    account.publish_lag("blocked", 30 * 3600, 1)

    (mapping,) = account.run_audit("--json", exit_code=1)["mappings"]

    assert (mapping["source"], mapping["flow"], mapping["hours_left"]) == ("kinesis", "blocked", 18)
    assert len(mapping["missing"]) == 6


def test_audit_makes_one_request_per_page_and_retries_throttled_requests(account):
    queues = [account.create_queue(f"failures{number}")[1] for number in range(3)]
    for number in range(500):
        account.create_safe_mapping(f"f{number}", queues[number % 3])
    account.publish_lag("f499", 600, 1)
    expected_page_counts = {
        "event-source-mappings": 5,
        "DescribeAlarms": 5,
        "GetMetricData": 4,
        "ListQueues": 1,
        "GetQueueAttributes": 3,
    }

    with Proxy(account.emulator) as proxy:
        proxy.fault_hook = lambda name: "ThrottlingException" if proxy.requests[name] == 1 else None
        report = account.run_audit(f"--json --endpoint-url {proxy.url}", exit_code=1)

    assert proxy.requests == {name: count + 1 for name, count in expected_page_counts.items()}
    assert (len(report["mappings"]), report["unchecked"]) == (500, {})
    assert [mapping["function"] for mapping in report["mappings"] if mapping["has_findings"]] == ["f499"]


@pytest.mark.parametrize("logical_id", [None, "BillingEventSourceMapping"])
def test_the_printed_template_command_carries_over_the_mappings_settings(account, logical_id):
    patterns = [{"eventName": ["REMOVE"]}, {"dynamodb": {"Keys": {"id": {"S": ["it's $HOME `é`"]}}}}]
    account.create_mapping(
        "billing",
        account.stream,
        BatchSize=7,
        MaximumBatchingWindowInSeconds=3,
        ParallelizationFactor=2,
        FilterCriteria={"Filters": [{"Pattern": json.dumps(pattern, indent=1)} for pattern in patterns]},
        Enabled=False,
        Tags={"aws:cloudformation:logical-id": logical_id} if logical_id else {},
    )
    account.get_client("lambda").update_function_configuration(FunctionName="billing", Timeout=42)

    [mapping] = account.run_audit("--json --region us-east-1", exit_code=1)["mappings"]
    command = mapping["fixes"][-1]["command"]
    assert command in account.run_audit(exit_code=1)
    config = ConsumerConfig(account.run_in_shell(command), name="", keys=["id"])

    settings = config.mapping
    assert (config.relay.function_timeout, config.relay.batch_size) == (42, 7)
    assert (settings.batching_window, settings.parallelization_factor, settings.enabled) == (3, 2, False)
    assert list(map(json.loads, settings.filters)) == patterns
    if logical_id:
        assert (settings.uuid, settings.stream_arn) == (logical_id, account.stream)


def test_without_its_optional_permissions_the_template_command_has_a_timeout_placeholder(account):
    account.create_mapping("billing", account.stream, Tags={"aws:cloudformation:logical-id": "Mapping"})
    policy = remove_action(remove_action(AUDIT_POLICY, "lambda:GetFunctionConfiguration"), "lambda:ListTags")
    report = account.run_audit("--json", policy, exit_code=1)
    fix = report["mappings"][0]["fixes"][-1]
    assert sorted(report["unchecked"]) == ["function timeouts", "mapping tags"]
    assert "--timeout SECONDS" in fix["command"]
    assert all(text in fix["advice"] for text in ("SECONDS is the function's timeout", "--start-time"))


def test_encrypted_filters_become_a_placeholder_and_a_tumbling_window_gets_no_command(account):
    """The emulator stores neither setting, so a proxy responds to ListEventSourceMappings."""
    account.create_mapping("billing", account.stream)
    [mapping] = account.get_client("lambda").list_event_source_mappings()["EventSourceMappings"]
    del mapping["LastModified"]
    variants = [mapping | {"KMSKeyArn": "arn:aws:kms:::key/1"}, mapping | {"TumblingWindowInSeconds": 60}]
    with Proxy(account.emulator) as proxy:
        proxy.responses["event-source-mappings"] = {"EventSourceMappings": variants}
        encrypted, windowed = account.run_audit(f"--json --endpoint-url {proxy.url}", exit_code=1)["mappings"]
    assert "--filters FILTERS" in encrypted["fixes"][-1]["command"]
    assert windowed["template_arguments"] == []


def test_a_consumers_own_mapping_gets_no_template_command(account):
    rules = [{"numeric": [">=", int(time.time())]}, {"exists": False}]
    start_time_filter = {"Pattern": json.dumps({"dynamodb": {"ApproximateCreationDateTime": rules}})}
    account.create_safe_mapping("with-start-time", FilterCriteria={"Filters": [start_time_filter]})
    account.create_safe_mapping("drifted-relay", MaximumRetryAttempts=-1)
    account.get_client("lambda").update_function_configuration(
        FunctionName="drifted-relay", Environment={"Variables": {RELAY_VARIABLE: "{}"}}
    )
    mappings = account.run_audit("--json", exit_code=1)["mappings"]
    assert [(mapping["flow"], mapping["missing"], mapping["template_arguments"]) for mapping in mappings] == [
        ("idle", ["RetryBound"], []),
        ("idle", [], []),
    ]
