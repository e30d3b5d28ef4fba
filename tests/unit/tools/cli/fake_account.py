"""An AWS account with many consumers, behind real boto3 clients. It counts, delays and denies their requests."""

import io
import json
import shlex
import time
from collections import Counter
from datetime import UTC, datetime
from itertools import islice
from types import SimpleNamespace
from unittest.mock import patch

import boto3
from botocore import xform_name
from click.testing import CliRunner

from resilient_stream_rules.alarm_advice import format_alarm_description
from resilient_stream_runtime.aws.dynamodb import _encode_row
from resilient_stream_runtime.clock import Clock
from resilient_stream_runtime.model.errors import Cause
from resilient_stream_runtime.model.item_ids import format_item_id
from resilient_stream_runtime.settings import (
    DISCOVERY_KEY,
    METRIC_NAMESPACE,
    REPLAY_VARIABLE,
    ReplaySettings,
    serialize_settings,
)
from resilient_stream_runtime.store import DeadLetter, DeadLetterStore
from resilient_stream_tools.cli import main
from resilient_stream_tools.testing.memory_adapters import MemoryBackend

FUNCTION_PREFIX = "arn:aws:lambda:us-east-1:123456789012:function:"
SAFE_SETTINGS = {
    "State": "Enabled",
    "LastModified": datetime.now(UTC),
    "BisectBatchOnFunctionError": True,
    "MaximumRetryAttempts": 5,
    "MaximumRecordAgeInSeconds": 7200,
    "FunctionResponseTypes": ["ReportBatchItemFailures"],
    "DestinationConfig": {"OnFailure": {"Destination": "arn:aws:s3:::failures"}},
}


class ApiError(Exception):
    """The argument is the error code."""


class FakeConsumer:
    """A healthy consumer in a stack of its own. With a `ModelConsumer`, it has that one's table, store and replay."""

    def __init__(self, name, model=None):
        self.model, self.backend = model, model._backend if model else MemoryBackend()
        self.store = DeadLetterStore(self.backend, Clock())
        stream_arn = f"arn:aws:dynamodb:us-east-1:123456789012:table/{name}Table/stream/1"
        self.settings = ReplaySettings(
            name=f"{name}/Sync",
            delivery="EVERY_CHANGE",
            table=f"{name}Table",
            store=f"{name}Store",
            stream_arn=stream_arn,
            bucket="",
            queue_url="",
            mapping_id=f"{name}-mapping",
            function_arn=f"{FUNCTION_PREFIX}{name}Handler",
            function_timeout=30,
            replay_timeout=300,
            relay=f"{name}Relay",
        )
        self.output = {"Description": json.dumps({DISCOVERY_KEY: f"{name}/Sync"}), "OutputValue": f"{name}Replay"}
        self.stack = {"StackName": name, "StackStatus": "UPDATE_COMPLETE", "Outputs": [self.output]}
        variables = {REPLAY_VARIABLE: json.dumps(serialize_settings(self.settings))}
        self.replay_function = {"FunctionName": f"{name}Replay", "Environment": {"Variables": variables}}
        arns = {"FunctionArn": f"{FUNCTION_PREFIX}{name}Relay", "EventSourceArn": stream_arn}
        self.mapping = {"UUID": f"{name}-mapping", **arns, **SAFE_SETTINGS}

    def park_items(self, item_count):
        cause = Cause("poison", "PoisonRecord", "no price")
        self.store.park(DeadLetter.create_dirty_from_keys({"id": {"S": f"p{n}"}}, 0, cause) for n in range(item_count))


class FakeAccount:
    def __init__(self):
        self.stacks, self.functions, self.mappings, self.alarms = [], [], [], []
        self.consumers = {}  # By the name of their store, table or replay function.
        self.metric_values = {}  # By resource and metric name, the value in the current minute.
        self.retention_hours = {}  # By the ARN of a Kinesis stream.
        self.denied = set()  # Operations, tables and functions.
        self.throttled_tables = set()  # Their keys are unprocessed in a request for several tables.
        self.latencies = {}  # In seconds, by operation.
        self.requests = []  # The operation and start time of each.
        self.session = boto3.Session(region_name="us-east-1")
        self.session.events.register("before-parameter-build", self._save_parameters)
        self.session.events.register("before-call", self._handle_request)

    def add_consumer(self, name, model=None):
        consumer = FakeConsumer(name, model)
        self.consumers |= {name + suffix: consumer for suffix in ("Store", "Table", "Replay")}
        self.stacks.append(consumer.stack)
        self.functions += [{"FunctionName": f"{name}Handler"}, {"FunctionName": f"{name}Relay"}]
        self.functions.append(consumer.replay_function)
        self.mappings.append(consumer.mapping)
        self.metric_values[consumer.settings.mapping_id, "PolledEventCount"] = 0
        self.add_alarm(consumer, "Backlog", "OK")
        self.add_iterator_age_alarm(f"{name}Relay")
        return consumer

    def add_alarm(self, consumer, name, state="ALARM"):
        description = format_alarm_description(name, consumer.settings.name, consumer.stack["StackName"])
        self.alarms.append({"AlarmDescription": description, "Namespace": METRIC_NAMESPACE, "StateValue": state})

    def add_iterator_age_alarm(self, function):
        metric = {"MetricName": "IteratorAge", "Dimensions": [{"Name": "FunctionName", "Value": function}]}
        self.alarms.append({"AlarmName": function, "Namespace": "AWS/Lambda", "StateValue": "OK", **metric})

    def count_requests(self):
        return Counter(operation for operation, _ in self.requests)

    def run_command(self, line, *, exit_code, **options):
        """Return the output of `line`, parsed if it has --json."""
        arguments = {"session": self.session}
        with patch("resilient_stream_tools.cli.options.Target.build_aws_arguments", return_value=arguments):
            result = CliRunner().invoke(main, shlex.split(line), catch_exceptions=False, **options)
        assert result.exit_code == exit_code, result.output
        return json.loads(result.stdout) if "--json" in line else result.output

    def _save_parameters(self, params, context, **_):
        context["parameters"] = params

    def _handle_request(self, model, context, **_):
        self.requests.append((model.name, time.monotonic()))
        time.sleep(self.latencies.get(model.name, 0))
        try:
            self._check_access(model.name)
            return SimpleNamespace(status_code=200), getattr(self, f"_{xform_name(model.name)}")(context["parameters"])
        except ApiError as error:
            return SimpleNamespace(status_code=400), {"Error": {"Code": str(error), "Message": "Rejected."}}

    def _check_access(self, name):
        if name in self.denied:
            raise ApiError("AccessDeniedException")

    def _get_consumer(self, resource_name):
        self._check_access(resource_name)
        return self.consumers[resource_name]

    def _get_caller_identity(self, _request):
        return {"Arn": "arn:aws:sts::123456789012:assumed-role/OnCall/shift"}

    def _describe_stacks(self, request):
        return build_page("Stacks", self.stacks, request.get("NextToken"), 100, "NextToken")

    def _list_functions(self, request):
        return build_page("Functions", self.functions, request.get("Marker"), request["MaxItems"], "NextMarker")

    def _list_event_source_mappings(self, request):
        marker, page_size = request.get("Marker"), request["MaxItems"]
        return build_page("EventSourceMappings", self.mappings, marker, page_size, "NextMarker")

    def _describe_alarms(self, request):
        alarms = [alarm for alarm in self.alarms if request.get("StateValue") in (None, alarm["StateValue"])]
        return build_page("MetricAlarms", alarms, request.get("NextToken"), request["MaxRecords"], "NextToken")

    def _get_metric_data(self, request):
        assert len(request["MetricDataQueries"]) <= 500
        results = []
        for query in request["MetricDataQueries"]:
            metric = query["MetricStat"]["Metric"]
            key = metric["Dimensions"][0]["Value"], metric["MetricName"]
            values = [self.metric_values[key]] if key in self.metric_values else []
            results.append({"Id": query["Id"], "Timestamps": [datetime.now(UTC)] * len(values), "Values": values})
        return {"MetricDataResults": results}

    def _describe_stream_summary(self, request):
        return {"StreamDescriptionSummary": {"RetentionPeriodHours": self.retention_hours[request["StreamARN"]]}}

    def _list_queues(self, _request):
        return {"QueueUrls": ["http://127.0.0.1/123456789012/failures"]}

    def _get_queue_attributes(self, _request):
        return {"Attributes": {"ApproximateNumberOfMessages": "2"}}

    def _batch_get_item(self, request):
        tables = request["RequestItems"]
        assert sum(len(table_request["Keys"]) for table_request in tables.values()) <= 100
        unprocessed = {name: tables[name] for name in self.throttled_tables & tables.keys() if len(tables) > 1}
        items = {name: [] if name in unprocessed else self._read_items(name, tables[name]["Keys"]) for name in tables}
        return {"Responses": items, "UnprocessedKeys": unprocessed}

    def _read_items(self, table, all_keys):
        consumer = self._get_consumer(table)
        if table == consumer.settings.store:
            rows = consumer.backend.read([(keys["pk"]["S"], keys["sk"]["S"]) for keys in all_keys])
            return list(map(_encode_row, rows.values()))
        return list(filter(None, (consumer.model.table.images.get(format_item_id(keys)) for keys in all_keys)))

    def _query(self, request):
        partition, prefix = (request["ExpressionAttributeValues"][name]["S"] for name in (":partition", ":prefix"))
        rows = self._get_consumer(request["TableName"]).backend.query(partition, prefix)
        return {"Items": list(map(_encode_row, rows))}

    def _scan(self, request):
        return {"Items": list(map(_encode_row, self._get_consumer(request["TableName"]).backend.scan_index()))}

    def _describe_table(self, request):
        types = self._get_consumer(request["TableName"]).model.table.key_types
        schema = [
            {"AttributeName": name, "KeyType": role} for name, role in zip(types, ["HASH", "RANGE"], strict=False)
        ]
        definitions = [{"AttributeName": name, "AttributeType": types[name]} for name in types]
        return {"Table": {"KeySchema": schema, "AttributeDefinitions": definitions}}

    def _invoke(self, request):
        response = self._get_consumer(request["FunctionName"]).model._invoke_replay_function(
            json.loads(request["Payload"])
        )
        return {"Payload": io.StringIO(json.dumps(response))}


def build_page(name, entries, token, page_size, token_name):
    start = int(token or 0)
    page = {name: list(islice(entries, start, start + page_size))}
    return page | ({token_name: str(start + page_size)} if start + page_size < len(entries) else {})
