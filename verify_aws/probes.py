"""The probes and their CloudFormation template. Each probe has its own table, function and mapping."""

from __future__ import annotations

import json
from typing import Any, NamedTuple

from resilient_stream_runtime.settings import FAILURE_OBJECT_PREFIX

Json = dict[str, Any]

RETRIES = 2


class Probe(NamedTuple):
    name: str
    batch: tuple[str, ...]
    """The labels of the records in its batch. The function fails records whose label starts with "bad"."""
    retries: int = RETRIES


BISECT = Probe("Bisect", ("good1", "bad1", "good2", "bad2", "good3", "good4"))
CHECKPOINT = Probe("Checkpoint", ("good1", "good2", "bad"))
BACKOFF = Probe("Backoff", ("bad",), retries=-1)
DENIED = Probe("Denied", ("bad",))
PREFIX = Probe("Prefix", ("bad",))
THROTTLED = Probe("Throttled", ("good",))
# During an outage the relay advances the checkpoint in small steps, more times than the mapping has retries.
INCREMENTAL = Probe("Creep", ("creep",) * (RETRIES + 4))
# Its batch is pending in the stream when the mapping's function is changed to `RETARGET_FUNCTION`.
RETARGET = Probe("Retarget", ("pending",))
# Three changes to one item: the first matches the NewImage branch of `$or`, the second OldImage, the third neither.
OR_FILTER = Probe("OrFilter", ("match", "after-match", "no-match"))
# `REFILL_BACKLOG` follows its batch in the stream. A refilled batch would include backlog records even if bisected.
REFILL = Probe("Refill", ("good1", "good2", "good3", "bad"))
PROBES = (BISECT, CHECKPOINT, BACKOFF, DENIED, PREFIX, THROTTLED, INCREMENTAL, RETARGET, OR_FILTER, REFILL)

RETARGET_FUNCTION = "NewTarget"
REFILL_BACKLOG = ("backlog",) * len(REFILL.batch)
OR_FILTERS = [
    # The form of an item filter under LATEST_STATE.
    json.dumps({"$or": [{"dynamodb": {image: {"label": {"S": ["match"]}}}} for image in ("NewImage", "OldImage")]}),
    # The markers must arrive even if `$or` matches nothing.
    json.dumps({"dynamodb": {"NewImage": {"label": {"S": ["ready", "after"]}}}}),
]

# Source code of the functions that have no mapping. They are invoked as the relay invokes the handler function.
FAILING_SOURCES = {
    "Throws": "def handler(event, context): raise KeyError('price')",
    "Hangs": "import time\ndef handler(event, context): time.sleep(60)",
    "Exits": "import os\ndef handler(event, context): os._exit(1)",
    "Unloadable": "raise KeyError('setting')",
}
FAILING_TIMEOUT_SECONDS = 2

HANDLER_SOURCE = """
import os, time, boto3

journal = boto3.resource("dynamodb").Table(os.environ["JOURNAL"])

def handler(event, context):
    records = [record["dynamodb"] for record in event["Records"]]
    labels = [record["NewImage"]["label"]["S"] for record in records]
    journal.put_item(Item={"id": str(time.time_ns()) + os.environ["PROBE"], "probe": os.environ["PROBE"],
                           "time": str(time.time()), "labels": labels})
    failed = [record["SequenceNumber"] for record, label in zip(records, labels) if label.startswith("bad")]
    failed += [record["SequenceNumber"] for record in records[1:] if labels[0] == "creep"]
    return {"batchItemFailures": [{"itemIdentifier": number} for number in failed[:1]]}
"""

# The function whose caller disconnects while it sleeps.
SLOW_FUNCTION = "Slow"
MAX_SLEEP_SECONDS = 60
SLOW_HANDLER_SOURCE = """
import os, time, boto3

journal = boto3.resource("dynamodb").Table(os.environ["JOURNAL"])

def write_label(label):
    journal.put_item(Item={"id": label, "probe": os.environ["PROBE"], "time": str(time.time()), "labels": [label]})

def handler(event, context):
    write_label("started")
    time.sleep(event["sleep_seconds"])
    write_label("finished")
"""


def build_template() -> Json:
    """Return a plain CloudFormation template, so that the account needs no CDK bootstrap."""
    resources: dict[str, Json] = {
        # Retained, because CloudFormation cannot delete a nonempty bucket. `deploy_experiment` deletes it.
        "Bucket": {
            "Type": "AWS::S3::Bucket",
            "Properties": {"BucketName": {"Ref": "AWS::StackName"}},
            "DeletionPolicy": "Retain",
            "UpdateReplacePolicy": "Retain",
        },
        "Journal": _build_table(),
    }
    for probe in PROBES:
        view_type = "NEW_AND_OLD_IMAGES" if probe is OR_FILTER else "NEW_IMAGE"
        resources[f"{probe.name}Table"] = _build_table(StreamSpecification={"StreamViewType": view_type})
        resources[f"{probe.name}Role"] = _build_role(probe)
        resources[f"{probe.name}Function"] = _build_function(probe)
        resources[f"{probe.name}Mapping"] = _build_mapping(probe)
    for name, code in FAILING_SOURCES.items():
        function = resources[f"{name}Function"] = _build_function(THROTTLED)
        function["Properties"] |= {"Code": {"ZipFile": code}, "Timeout": FAILING_TIMEOUT_SECONDS}
    resources[f"{RETARGET_FUNCTION}Function"] = _build_function(RETARGET, journal_name=RETARGET_FUNCTION)
    function = resources[f"{SLOW_FUNCTION}Function"] = _build_function(THROTTLED, journal_name=SLOW_FUNCTION)
    function["Properties"] |= {"Code": {"ZipFile": SLOW_HANDLER_SOURCE}, "Timeout": 2 * MAX_SLEEP_SECONDS}
    return {"Description": "Temporary: measures Lambda's stream poller. Safe to delete.", "Resources": resources}


def _get_attribute(logical_id: str, name: str = "Arn") -> Json:
    return {"Fn::GetAtt": [logical_id, name]}


def _build_table(**extra_properties: Any) -> Json:
    properties = {
        "BillingMode": "PAY_PER_REQUEST",
        "AttributeDefinitions": [{"AttributeName": "id", "AttributeType": "S"}],
        "KeySchema": [{"AttributeName": "id", "KeyType": "HASH"}],
    }
    return {"Type": "AWS::DynamoDB::Table", "Properties": properties | extra_properties}


def _build_role(probe: Probe) -> Json:
    """The role has no logging permissions, so no log group remains after the stack is deleted."""
    prefix = FAILURE_OBJECT_PREFIX if probe is PREFIX else ""
    stream_read_actions = [f"dynamodb:{action}" for action in ("DescribeStream", "GetRecords", "GetShardIterator")]
    grants = [
        (stream_read_actions, _get_attribute(f"{probe.name}Table", "StreamArn")),
        ("dynamodb:ListStreams", "*"),
        ("dynamodb:PutItem", _get_attribute("Journal")),
        ("s3:ListBucket", _get_attribute("Bucket")),
        ("s3:PutObject", {"Fn::Sub": f"${{Bucket.Arn}}/{prefix}*"}),
    ]
    statements = [{"Effect": "Allow", "Action": action, "Resource": resource} for action, resource in grants]
    trust_statement = {"Effect": "Allow", "Action": "sts:AssumeRole", "Principal": {"Service": "lambda.amazonaws.com"}}
    properties = {
        "AssumeRolePolicyDocument": build_policy(trust_statement),
        "Policies": [{"PolicyName": "Probe", "PolicyDocument": build_policy(*statements)}],
    }
    return {"Type": "AWS::IAM::Role", "Properties": properties}


def build_policy(*statements: Json) -> Json:
    return {"Version": "2012-10-17", "Statement": list(statements)}


def _build_function(probe: Probe, journal_name: str | None = None) -> Json:
    """The function uses the role of `probe`, and writes to the journal as `journal_name` (default `probe.name`)."""
    properties = {
        "Runtime": "python3.14",
        "Handler": "index.handler",
        "Code": {"ZipFile": HANDLER_SOURCE},
        "Role": _get_attribute(f"{probe.name}Role"),
        "Timeout": 30,
        "MemorySize": 512,
        "Environment": {"Variables": {"JOURNAL": {"Ref": "Journal"}, "PROBE": journal_name or probe.name}},
    }
    return {"Type": "AWS::Lambda::Function", "Properties": properties}


def _build_mapping(probe: Probe) -> Json:
    properties = {
        "EventSourceArn": _get_attribute(f"{probe.name}Table", "StreamArn"),
        "FunctionName": {"Ref": f"{probe.name}Function"},
        "StartingPosition": "TRIM_HORIZON",
        # Records are written a whole batch at a time, and the window keeps each batch together.
        "BatchSize": len(probe.batch),
        "MaximumBatchingWindowInSeconds": 60 if len(probe.batch) > 1 else 0,
        "MaximumRetryAttempts": probe.retries,
        "BisectBatchOnFunctionError": True,
        "FunctionResponseTypes": ["ReportBatchItemFailures"],
        "MetricsConfig": {"Metrics": ["EventCount"]},
    }
    if probe is not PREFIX:  # Its destination is added later, so that a rejection does not fail the stack.
        properties["DestinationConfig"] = {"OnFailure": {"Destination": _get_attribute("Bucket")}}
    if probe is OR_FILTER:  # Enabled after its filters are added, so that they apply from the first poll.
        properties["Enabled"] = False
    return {"Type": "AWS::Lambda::EventSourceMapping", "Properties": properties}
