"""Run the `resilient-stream` command in this process, against a `ModelConsumer` and its virtual clock."""

import io
import json
import shlex
from collections import defaultdict
from datetime import UTC, datetime
from types import SimpleNamespace
from unittest.mock import patch

import jmespath
from click.testing import CliRunner

from resilient_stream_runtime.replay import requests
from resilient_stream_tools.cli import main
from resilient_stream_tools.operations import Consumer
from resilient_stream_tools.testing import alarm_states
from resilient_stream_tools.testing.template import get_resources, parse_function_name

CALLER_ARN = "arn:aws:sts::123456789012:assumed-role/OnCall/shift"


class ModelAccount:
    """A fake of the CloudWatch, Lambda and SQS calls that `status` makes."""

    caller_arn = CALLER_ARN

    def __init__(self, model):
        self._model = model
        self.cloudwatch = self.lambda_ = self.invoke_client = self
        self.last_processing_result = ""
        self.metric_delay_seconds = 0

    def invoke(self, **request):
        model, event = self._model, json.loads(request["Payload"])
        if request.get("InvocationType") == "Event":
            model.clock.start(lambda: model.replay_function(event))
            return {}
        kind, payload = model.replay_function(event)
        if kind == "returned":
            return {"Payload": io.StringIO(json.dumps(payload))}
        error = {"errorType": type(payload).__name__, "errorMessage": str(payload)}
        return {"FunctionError": "Unhandled", "Payload": io.StringIO(json.dumps(error))}

    def read_concurrency_limit(self):
        return 1000

    def get_event_source_mapping(self, **_):
        model = self._model
        function = model.function if model.faults.relay_bypassed else model.relay_function or model.function
        return {
            "State": "Enabled" if model.poller.enabled else "Disabled",
            "LastModified": datetime.fromtimestamp(model._started_at, UTC),
            "FunctionArn": function.arn,
            "LastProcessingResult": self.last_processing_result,
            "MaximumRetryAttempts": model._config.mapping.retry_attempts,
            "MaximumRecordAgeInSeconds": model._config.mapping.max_record_age,
        }

    def count_queue_messages(self, _url):
        return len(self._model._queue._messages)

    def describe_alarms(self, **request):
        model, template = self._model, self._model._config.template
        start = max(model._started_at, model.clock.now() - 3000)
        states = alarm_states(template, model.metrics, start=start, end=model.clock.now(), only=request["AlarmNames"])
        alarms = get_resources(template, "AWS::CloudWatch::Alarm")
        descriptions = [alarms[name] | {"AlarmName": name, "StateValue": states[name][-1][1]} for name in states]
        return {"MetricAlarms": descriptions}

    def get_paginator(self, _operation):
        def paginate(**request):
            page = {
                "MetricDataResults": [
                    self._build_metric_result(query, request) for query in request["MetricDataQueries"]
                ]
            }
            return SimpleNamespace(search=lambda path: jmespath.search(path, page))

        return SimpleNamespace(paginate=paginate)

    def _build_metric_result(self, query, request):
        metric, values_by_minute = query["MetricStat"]["Metric"], defaultdict(list)
        dimensions = {dimension["Name"]: dimension["Value"] for dimension in metric["Dimensions"]}
        for timestamp, value, _ in self._model.metrics.get_samples(
            metric["Namespace"], metric["MetricName"], dimensions
        ):
            if request["StartTime"].timestamp() <= timestamp <= self._model.clock.now() - self.metric_delay_seconds:
                values_by_minute[datetime.fromtimestamp(timestamp // 60 * 60, UTC)].append(value)
        statistic = {"Sum": sum, "Maximum": max}[query["MetricStat"]["Stat"]]
        return {
            "Id": query["Id"],
            "Timestamps": list(values_by_minute),
            "Values": list(map(statistic, values_by_minute.values())),
        }


class CliHarness(Consumer):
    """The operations API and the command line for the `ModelConsumer` in `model`."""

    def __init__(self, model):
        settings, dependencies = model._router.settings, model._router.dependencies
        physical_ids = {logical_id: logical_id for logical_id in settings.alarms.values()}
        super().__init__(
            ModelAccount(model), settings.name, parse_function_name(model.replay_function.arn), physical_ids
        )
        self.model = model
        self.settings = settings._replace(function_arn=model.function.arn)
        self.store, self.table, self.item_filter = dependencies.store, dependencies.table, dependencies.item_filter
        self._configuration = {"LoggingConfig": {"LogGroup": "ReplayLogs"}}

    def sleep(self, seconds):
        self.model.clock.sleep(seconds)

    def request(self, request):
        return self.model._invoke_replay_function(json.loads(json.dumps(requests.to_event(request))))

    def run_command(self, line, *, exit_code=None):
        """Return the output of `line`, parsed if it has --json. By default, the exit code must be 0 or 1."""
        arguments = shlex.split(line.removeprefix("resilient-stream "))
        with (
            patch("time.time", self.model.clock.now),
            patch("time.sleep", self.sleep),
            patch("resilient_stream_tools.cli.options.Target.build_aws_arguments", return_value={}),
            patch("resilient_stream_tools.operations.find_consumer", return_value=self),
            patch("resilient_stream_tools.operations.find_consumers", return_value=[self]),
        ):
            result = CliRunner().invoke(main, arguments, env={"RESILIENT_STREAM_STACK": "Shop"}, catch_exceptions=False)
        assert result.exit_code in ((0, 1) if exit_code is None else (exit_code,)), result.output
        return json.loads(result.stdout) if "--json" in arguments and result.stdout else result.output

    def get_status(self):
        (report,) = self.run_command("status --json")
        return report

    def list_item_ids(self, options=""):
        return [item["item_id"] for item in self.run_command(f"list --json {options}")["items"]]
