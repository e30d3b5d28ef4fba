"""Runs ministack with the patches that this project needs. This module runs in the emulator's virtual environment.

The patches modify ministack's internals, so they are valid only for the version in emulator-requirements.txt.
Templates and policies are deployed exactly as synthesized.
"""

import hashlib
import json
import re
import signal
import tempfile
import threading
import zipfile
from pathlib import Path
from types import FunctionType, SimpleNamespace
from typing import Any

from ministack import app
from ministack.core import iam_actions, lambda_runtime
from ministack.services import cloudwatch, dynamodb_streams, eventbridge, lambda_svc
from ministack.services.cloudformation import handlers, provisioners

# Resource types that ministack does not implement, and that have no effect on behavior.
_NO_OP_RESOURCE_TYPES = ("AWS::Logs::QueryDefinition",)


def _disable_stream_polling_and_schedules() -> None:
    """ministack's stream poller ignores all failure settings, so the poller model replaces it."""
    lambda_svc._poll_dynamodb_streams = lambda: False
    eventbridge._tick_scheduled_rules = lambda: None


def _accept_loopback_as_tls() -> None:
    """AWS endpoints use HTTPS, so a policy that requires TLS must not deny the same call on the emulator."""
    pin_request_origin = app.pin_request_origin
    app.pin_request_origin = lambda source_ip, _secure: pin_request_origin(source_ip, True)


def _authorize_by_exact_arn() -> None:
    """ministack misses the resource ARN of some calls, and so denies a grant on one stream, alarm or stack."""
    extract_resource_arn = iam_actions.extract_resource_arn

    def extract_exact_arn(
        service: str, method: str, path: str, headers: Any, body: bytes, query: Any, *scope: str
    ) -> Any:
        target = headers.get("x-amz-target", "")
        exact_arn = None
        if service == "dynamodbstreams":
            request = json.loads(body)
            iterator = dynamodb_streams._decode_iterator(request.get("ShardIterator", "")) or {}
            exact_arn = request.get("StreamArn") or iterator.get("arn")
        elif target.endswith(".DescribeAlarms") and (names := json.loads(body).get("AlarmNames")):
            # ministack authorizes only one resource per call.
            exact_arn = "arn:aws:cloudwatch:{}:{}:alarm:{}".format(*scope, names[0])
        elif service == "cloudformation" and "StackName" in query:
            exact_arn = (handlers._resolve_stack(query["StackName"][0]) or {}).get("StackId")
        return exact_arn or extract_resource_arn(service, method, path, headers, body, query, *scope)

    iam_actions.extract_resource_arn = extract_exact_arn


def _authorize_get_event_source_mapping() -> None:
    """ministack authorizes GetEventSourceMapping as ListEventSourceMappings."""
    get_lambda_action = iam_actions._lambda_action
    iam_actions._lambda_action = lambda method, path: (
        "GetEventSourceMapping"
        if method == "GET" and re.search("/event-source-mappings/.", path)
        else get_lambda_action(method, path)
    )


def _authorize_sqs_batches() -> None:
    """IAM has no SQS batch actions: the single-message action authorizes its batch variant."""
    extract = iam_actions.extract_iam_action

    def extract_action(*request: Any) -> Any:
        action = extract(*request)
        return action.removesuffix("Batch") if action and action.startswith("sqs:") else action

    iam_actions.extract_iam_action = extract_action


def _evaluate_alarms_per_dimension_set() -> None:
    """ministack aggregates a metric across dimensions, so one function's errors would trigger all functions' alarms.

    It also aggregates across periods, so three errors in one minute would count as three breaching minutes.
    """
    evaluate = cloudwatch._evaluate_alarm

    def evaluate_on_own_series(alarm: Any) -> None:
        dimensions = cloudwatch._dims_key(cloudwatch._dims_from_list(alarm.get("Dimensions") or []))
        key = alarm.get("Namespace"), alarm.get("MetricName"), dimensions
        points = cloudwatch._metrics.get(key) or []
        nonzero_periods = {point["Timestamp"] // alarm.get("Period", 60) for point in points if point["Value"]}
        required_count = alarm.get("DatapointsToAlarm") or 1
        if points and (required_count == 1 or len(nonzero_periods) >= required_count):
            FunctionType(evaluate.__code__, vars(cloudwatch) | {"_metrics": {key: points}})(alarm)

    cloudwatch._evaluate_alarm = evaluate_on_own_series


def _report_error_types() -> None:
    """ministack reports one errorType for all exceptions, so a state machine's Retry rules cannot distinguish them.

    Its payloads for a process exit and an initialization failure also differ from Lambda's.
    """
    execute = lambda_svc._execute_function_warm

    def execute_and_set_error_type(*arguments: Any) -> Any:
        result = execute(*arguments)
        if result.get("error") and (message := result["body"].get("errorMessage")):
            for name in re.findall(rf"^(?:\w+\.)*(\w+): {re.escape(message)}", result.get("log", ""), re.MULTILINE):
                result["body"]["errorType"] = name
            if message == "Worker process died":
                result["body"]["errorType"] = "Runtime.ExitError"
            elif message.startswith("Worker init failed"):
                result["body"]["requestId"] = ""
        return result

    lambda_svc._execute_function_warm = execute_and_set_error_type


def _freeze_processes_between_invocations() -> None:
    """Lambda freezes a process when its handler returns or throws, and reuses it.

    ministack lets its threads run on after a return, and terminates it after a throw.
    """
    invoke = lambda_runtime.Worker.invoke
    no_termination = {"_signal": lambda _process: None, "_collect": lambda _process, _deadline: None}
    invoke_without_termination = FunctionType(invoke.__code__, vars(lambda_runtime) | no_termination)
    invoke_without_termination.__kwdefaults__ = invoke.__kwdefaults__

    def invoke_and_freeze(worker: Any, *arguments: Any, **options: Any) -> Any:
        lambda_runtime.ensure_spawned(worker)
        process = worker._proc
        process.send_signal(signal.SIGCONT)
        response = invoke_without_termination(worker, *arguments, **options)
        if response["status"] == "ok" or "trace" in response:  # A timeout or a crash has no trace.
            worker._proc = process
            process.send_signal(signal.SIGSTOP)
        else:
            process.kill()
            process.wait()
        return response

    lambda_runtime.Worker.invoke = invoke_and_freeze
    lambda_runtime._signal = lambda process: process and process.kill()  # A frozen process does not act on SIGTERM.


def _finish_invocations_during_updates() -> None:
    """When a function is updated, Lambda lets its running invocations finish. ministack terminates them."""
    kill_workers = lambda_runtime.kill_workers

    def kill_after_timeout(workers: Any) -> None:
        for worker in workers:
            timer = threading.Timer(worker.config["Timeout"] if worker.in_use else 0, kill_workers, [[worker]])
            timer.daemon = True
            timer.start()

    lambda_runtime.kill_workers = kill_after_timeout


def _share_extracted_layers() -> None:
    """ministack extracts each layer for each process, which takes seconds. A layer is read-only, so one copy does."""
    lock = threading.Lock()

    class SharingZipFile(zipfile.ZipFile):
        def extractall(self, path: Any = None, *_: Any, **__: Any) -> None:
            directory = Path(path)
            if not directory.name.startswith("layer_"):
                super().extractall(directory)
                return
            digest = hashlib.sha256(Path(str(self.filename)).read_bytes()).hexdigest()
            shared_directory = Path(tempfile.gettempdir(), f"layer-{digest}")
            with lock:
                if shared_directory.exists():
                    directory.rmdir()
                else:
                    super().extractall(directory)
                    directory.rename(shared_directory)
            directory.symlink_to(shared_directory)

    lambda_runtime.zipfile = SimpleNamespace(**vars(zipfile) | {"ZipFile": SharingZipFile})


def _accept_metric_math_alarms() -> None:
    """ministack fails to deploy a metric math alarm. Create it on a placeholder metric that never has data."""
    build_alarm_record = provisioners._cw_metric_alarm_record
    placeholder_metric = {"Metrics": None, "Namespace": "Local", "MetricName": "MetricMath"}
    provisioners._cw_metric_alarm_record = lambda name, props: build_alarm_record(
        name, props | placeholder_metric if props.get("Metrics") else props
    )


def _keep_mapping_metrics_config() -> None:
    """ministack's CloudFormation drops a mapping's MetricsConfig, which the poller model reads."""
    actions = provisioners._RESOURCE_HANDLERS["AWS::Lambda::EventSourceMapping"]
    create = actions["create"]

    def create_with_metrics(logical_id: str, props: Any, stack: str) -> Any:
        uuid, attributes = create(logical_id, props, stack)
        lambda_svc._esms[uuid]["MetricsConfig"] = props.get("MetricsConfig", {"Metrics": []})
        return uuid, attributes

    actions["create"] = create_with_metrics


def _accept_stream_iterators_at_a_timestamp() -> None:
    """ministack's DynamoDB Streams lacks the iterator type AT_TIMESTAMP."""
    get_shard_iterator = dynamodb_streams._get_shard_iterator

    def get_iterator_at_timestamp(request: Any) -> Any:
        if request.get("ShardIteratorType") == "AT_TIMESTAMP":
            request = request | {"ShardIteratorType": "LATEST"}
            stream, table_name = dynamodb_streams._request_stream_source(request["StreamArn"])
            for record in reversed(dynamodb_streams._records_for(stream.account_id, stream.region, table_name)):
                if record["dynamodb"]["ApproximateCreationDateTime"] < request["Timestamp"]:
                    break
                number = record["dynamodb"]["SequenceNumber"]
                request |= {"ShardIteratorType": "AT_SEQUENCE_NUMBER", "SequenceNumber": number}
        return get_shard_iterator(request)

    dynamodb_streams._get_shard_iterator = get_iterator_at_timestamp


def _accept_no_op_resource_types() -> None:
    for resource_type in _NO_OP_RESOURCE_TYPES:
        provisioners._RESOURCE_HANDLERS[resource_type] = {
            "create": lambda logical_id, _props, stack: (f"{stack}-{logical_id}", {}),
            "delete": lambda _physical_id, _props: None,
        }


if __name__ == "__main__":
    _disable_stream_polling_and_schedules()
    _accept_loopback_as_tls()
    _authorize_by_exact_arn()
    _authorize_get_event_source_mapping()
    _authorize_sqs_batches()
    _evaluate_alarms_per_dimension_set()
    _report_error_types()
    _freeze_processes_between_invocations()
    _finish_invocations_during_updates()
    _share_extracted_layers()
    _accept_metric_math_alarms()
    _keep_mapping_metrics_config()
    _accept_stream_iterators_at_a_timestamp()
    _accept_no_op_resource_types()
    app.main()
