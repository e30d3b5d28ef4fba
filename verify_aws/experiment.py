"""Deploys, runs and deletes the probes."""

from __future__ import annotations

import json
import secrets
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import UTC, datetime, timedelta
from typing import Any, NamedTuple

import boto3
from botocore.config import Config
from botocore.exceptions import ReadTimeoutError

from resilient_stream_runtime.aws.function import InvokeClient
from resilient_stream_runtime.dispatch.response_parser import InvocationResult, parse_response
from resilient_stream_runtime.model.record import StreamRecord
from resilient_stream_runtime.ports import InvocationRejected
from resilient_stream_runtime.settings import FAILURE_OBJECT_PREFIX

from .probes import (
    BACKOFF,
    BISECT,
    CHECKPOINT,
    DENIED,
    INCREMENTAL,
    MAX_SLEEP_SECONDS,
    OR_FILTER,
    OR_FILTERS,
    PREFIX,
    PROBES,
    REFILL,
    REFILL_BACKLOG,
    RETARGET,
    RETARGET_FUNCTION,
    SLOW_FUNCTION,
    THROTTLED,
    Probe,
    build_policy,
    build_template,
)

_WAIT_TIMEOUT_SECONDS = 600
_DISCONNECT_AFTER_SECONDS = 1
_WAITER_CONFIG: Any = {"Delay": 2, "MaxAttempts": 900}


class Invocation(NamedTuple):
    timestamp: float
    labels: list[str]


class FailureDocument(NamedTuple):
    """One failure document: its `batchSize`, and the labels of the records in its payload."""

    batch_size: int
    labels: list[str]


@contextmanager
def deploy_experiment(session: boto3.Session) -> Iterator[Experiment]:
    """Create the probe stack and yield its experiment. The stack and bucket are deleted on any exit."""
    name = f"resilient-stream-verify-{secrets.token_hex(6)}"
    cloudformation = session.client("cloudformation")
    print(f"Creating the stack {name}", flush=True)
    try:
        cloudformation.create_stack(
            StackName=name, TemplateBody=json.dumps(build_template()), Capabilities=["CAPABILITY_IAM"]
        )
        cloudformation.get_waiter("stack_create_complete").wait(StackName=name, WaiterConfig=_WAITER_CONFIG)
        yield Experiment(session, name)
    finally:
        print(f"Deleting the stack and the bucket named {name}. If interrupted, delete them manually.", flush=True)
        cloudformation.delete_stack(StackName=name)
        cloudformation.get_waiter("stack_delete_complete").wait(StackName=name, WaiterConfig=_WAITER_CONFIG)
        bucket = session.resource("s3").Bucket(name)
        with suppress(bucket.meta.client.exceptions.NoSuchBucket):
            bucket.objects.delete()
            bucket.delete()


class Experiment:
    def __init__(self, session: boto3.Session, name: str) -> None:
        resources = session.client("cloudformation").describe_stack_resources(StackName=name)["StackResources"]
        self._physical_ids = {resource["LogicalResourceId"]: resource["PhysicalResourceId"] for resource in resources}
        self._dynamodb = session.resource("dynamodb")
        self._bucket = session.resource("s3").Bucket(name)
        self._bucket_arn = f"arn:{session.get_partition_for_region(session.region_name)}:s3:::{name}"
        self._lambda = session.client("lambda")
        self._invoker = session.client("lambda", config=Config(retries={"total_max_attempts": 1}))
        short_timeout = Config(read_timeout=_DISCONNECT_AFTER_SECONDS, retries={"total_max_attempts": 1})
        self._disconnecting_invoker = session.client("lambda", config=short_timeout)
        self._cloudwatch = session.client("cloudwatch")
        self._started_at = datetime.now(UTC)
        self.prefix_error: str | None = None
        self.filter_error: str | None = None
        self.has_disconnected = False

    def run(self, watch_seconds: float) -> None:
        bucket_destination = {"OnFailure": {"Destination": self._bucket_arn}}
        self.prefix_error = self._try_mapping_update(PREFIX, DestinationConfig=bucket_destination)
        filters = {"Filters": [{"Pattern": pattern} for pattern in OR_FILTERS]}
        self.filter_error = self._try_mapping_update(OR_FILTER, FilterCriteria=filters)
        self._update_mapping(OR_FILTER, Enabled=True)
        self._deny_destination()
        self._throttle_function(THROTTLED)
        self._write_labels(THROTTLED, THROTTLED.batch)
        print("Waiting for Lambda to start polling", flush=True)
        if probe_names := self._send_marker("ready", [probe for probe in PROBES if probe is not THROTTLED]):
            raise TimeoutError(f"Lambda delivered nothing to {', '.join(probe_names)} in {_WAIT_TIMEOUT_SECONDS} s.")

        print("Sending bad records", flush=True)
        for probe in (BISECT, CHECKPOINT, BACKOFF, DENIED, PREFIX, INCREMENTAL, OR_FILTER):
            self._write_labels(probe, probe.batch)
        self._write_batch_with_backlog()
        self._retarget_mapping()
        sleep_seconds = min(max(watch_seconds, 2 * _DISCONNECT_AFTER_SECONDS), MAX_SLEEP_SECONDS)
        self._invoke_and_disconnect(sleep_seconds)
        self._send_marker("after", [BISECT, CHECKPOINT, DENIED, PREFIX, INCREMENTAL, OR_FILTER, REFILL, RETARGET])
        self._bucket.Policy().delete()

        print(f"Watching retries and metrics for {watch_seconds:g} s", flush=True)
        time.sleep(watch_seconds)
        _wait_until(lambda: "finished" in self.list_labels(SLOW_FUNCTION), timeout_seconds=2 * MAX_SLEEP_SECONDS)

    @property
    def last_minute(self) -> int:
        """The latest minute since the epoch whose metrics should have reached CloudWatch."""
        return int(time.time() // 60) - 3

    def list_invocations(self, probe: Probe) -> list[Invocation]:
        return self._read_journal(probe.name)

    def list_labels(self, journal_name: str) -> list[str]:
        """Return every label that the function `journal_name` has written to the journal, oldest first."""
        return [label for invocation in self._read_journal(journal_name) for label in invocation.labels]

    def _read_journal(self, journal_name: str) -> list[Invocation]:
        paginator = self._dynamodb.meta.client.get_paginator("scan")
        rows = paginator.paginate(TableName=self._physical_ids["Journal"], ConsistentRead=True).search("Items")
        return sorted(Invocation(float(row["time"]), row["labels"]) for row in rows if row["probe"] == journal_name)

    def list_failure_documents(self, probe: Probe) -> list[FailureDocument]:
        documents = []
        for summary in self._bucket.objects.filter(Prefix=self._get_failure_prefix(probe)):
            document = json.load(summary.get()["Body"])
            records = json.loads(document["payload"])["Records"]
            labels = [record["dynamodb"]["NewImage"]["label"]["S"] for record in records]
            documents.append(FailureDocument(document["DDBStreamBatchInfo"]["batchSize"], labels))
        return documents

    def invoke_and_parse(self, name: str) -> InvocationResult | InvocationRejected:
        """Invoke the function `name` and parse its response as the relay does, or return the invocation error."""
        try:
            return parse_response(
                InvokeClient(self._invoker, self._get_function_name(name)).invoke(b"{}"),
                [StreamRecord({"dynamodb": {"Keys": {}, "SequenceNumber": "1"}})],
            )
        except InvocationRejected as error:
            return error

    def try_timeout_update(self, name: str, seconds: int) -> str | None:
        """Set the timeout of the function `name`. Return Lambda's error message if it rejects `seconds`."""
        try:
            self._lambda.update_function_configuration(FunctionName=self._get_function_name(name), Timeout=seconds)
        except self._lambda.exceptions.ClientError as error:
            return error.response["Error"]["Message"]
        return None

    def list_minutes_with_data(self, metric: str, probe: Probe) -> list[int]:
        """Return the minutes since the epoch in which the Lambda metric `metric` has data for `probe`."""
        dimension, resource = (
            ("EventSourceMappingUUID", "Mapping") if metric.endswith("EventCount") else ("FunctionName", "Function")
        )
        datapoints = self._cloudwatch.get_metric_statistics(
            Namespace="AWS/Lambda",
            MetricName=metric,
            Dimensions=[{"Name": dimension, "Value": self._physical_ids[probe.name + resource]}],
            StartTime=self._started_at - timedelta(minutes=5),
            EndTime=datetime.now(UTC) + timedelta(minutes=1),
            Period=60,
            Statistics=["Sum"],
        )["Datapoints"]
        return sorted({int(point["Timestamp"].timestamp() // 60) for point in datapoints})

    def _get_function_name(self, name: str) -> str:
        return self._physical_ids[f"{name}Function"]

    def _get_failure_prefix(self, probe: Probe) -> str:
        return f"{FAILURE_OBJECT_PREFIX}{self._physical_ids[probe.name + 'Mapping']}/"

    def _update_mapping(self, probe: Probe, **settings: Any) -> None:
        uuid = self._physical_ids[f"{probe.name}Mapping"]
        self._lambda.update_event_source_mapping(UUID=uuid, **settings)
        final_states = ["Enabled"] if settings.get("Enabled") else ["Enabled", "Disabled"]
        _wait_until(lambda: self._lambda.get_event_source_mapping(UUID=uuid)["State"] in final_states)

    def _try_mapping_update(self, probe: Probe, **settings: Any) -> str | None:
        """Return Lambda's error message if it rejects `settings`, or else None."""
        try:
            self._update_mapping(probe, **settings)
        except self._lambda.exceptions.InvalidParameterValueException as error:
            return error.response["Error"]["Message"]
        return None

    def _throttle_function(self, probe: Probe) -> None:
        function_name = self._get_function_name(probe.name)
        self._lambda.put_function_concurrency(FunctionName=function_name, ReservedConcurrentExecutions=0)

    def _write_batch_with_backlog(self) -> None:
        """Throttle the function during the writes, so that the backlog is in the stream before the checkpoint."""
        self._throttle_function(REFILL)
        self._write_labels(REFILL, [*REFILL.batch, *REFILL_BACKLOG])
        self._lambda.delete_function_concurrency(FunctionName=self._get_function_name(REFILL.name))

    def _retarget_mapping(self) -> None:
        """Change the mapping's function while one record is acknowledged and another is pending."""
        self._throttle_function(RETARGET)
        self._write_labels(RETARGET, RETARGET.batch)
        self._update_mapping(RETARGET, FunctionName=self._get_function_name(RETARGET_FUNCTION))

    def _invoke_and_disconnect(self, sleep_seconds: float) -> None:
        payload = json.dumps({"sleep_seconds": sleep_seconds})
        try:
            self._disconnecting_invoker.invoke(FunctionName=self._get_function_name(SLOW_FUNCTION), Payload=payload)
        except ReadTimeoutError:  # urllib3 has closed the connection.
            self.has_disconnected = True

    def _deny_destination(self) -> None:
        objects = f"{self._bucket_arn}/{self._get_failure_prefix(DENIED)}*"
        deny_statement = {"Effect": "Deny", "Principal": "*", "Action": "s3:PutObject", "Resource": objects}
        self._bucket.Policy().put(Policy=json.dumps(build_policy(deny_statement)))

    def _write_labels(self, probe: Probe, labels: Sequence[str]) -> None:
        # Write one item, because only changes to the same item are guaranteed to share a shard and stay in order.
        table = self._dynamodb.Table(self._physical_ids[f"{probe.name}Table"])
        for label in labels:
            table.put_item(Item={"id": "item", "label": label, "unique": secrets.token_hex()})

    def _send_marker(self, label: str, probes: Sequence[Probe]) -> list[str]:
        """Write a batch of `label` records to each of `probes`. Return the names of those that time out waiting."""
        for probe in probes:
            self._write_labels(probe, [label] * len(probe.batch))

        def has_received_marker(probe: Probe) -> bool:
            journal_names = [probe.name, RETARGET_FUNCTION] if probe is RETARGET else [probe.name]
            return any(label in self.list_labels(name) for name in journal_names)

        def list_pending_probes() -> list[str]:
            return [probe.name for probe in probes if not has_received_marker(probe)]

        _wait_until(lambda: not list_pending_probes())
        return list_pending_probes()


def _wait_until(condition: Callable[[], bool], timeout_seconds: float = _WAIT_TIMEOUT_SECONDS) -> None:
    deadline = time.monotonic() + timeout_seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(1)
