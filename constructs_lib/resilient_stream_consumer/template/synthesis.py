"""Synthesizes the construct for a stream and a function that are known only at deploy time."""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from aws_cdk import (
    Acknowledgment,
    App,
    AssetStaging,
    Aws,
    CfnCondition,
    CfnOutput,
    DefaultStackSynthesizer,
    Duration,
    Fn,
    Stack,
    Validations,
)
from aws_cdk import aws_cloudwatch as cloudwatch
from aws_cdk import aws_dynamodb as dynamodb
from aws_cdk import aws_iam as iam
from aws_cdk import aws_lambda as lambda_

from resilient_stream_runtime.settings import DISCOVERY_KEY

from ..cdk_support.escape_hatch import get_cfn_resource
from ..consumer import ResilientStreamConsumer
from ..iam.actions import DECRYPT, READ_STACK
from ..iam.permissions import allow_actions
from .converters import find_converter
from .prop_options import CONSUMER_OPTIONS, RESYNC_OPTIONS
from .references import ReferenceKind, ReferenceResolver
from .runtime_code import build_archive

_STACK_ID = "Template"  # The hashes in logical ids depend on it.
# Stands for `AWS::StackName`. It has the maximum length, so that the construct's size checks hold in any stack.
_STACK_NAME = "StackNamePlaceholder".ljust(128, "X")
_PARENT_STACK = ReferenceKind("the id of the parent stack, or empty", "(arn:[a-z-]+:cloudformation:.+)?")

_OWN_WARNING = re.compile(r"(.*) \[ack: resilient-stream-consumer:(.*)]", re.DOTALL)
# The command has its own message about adoption.
_IGNORED_WARNING_ID = "adoptsUnseenMapping"

_Consumer = ResilientStreamConsumer[lambda_.IFunction]


class Synthesis(NamedTuple):
    template: dict[str, Any]  # The functions' `Code` still refers to the CDK's bootstrap bucket.
    archive: bytes
    code_bucket: Any
    warnings: list[str]


def synthesize_consumer(arguments: Mapping[str, Any]) -> Synthesis:
    """`arguments` are the parsed options of the command. Raises `ValueError` with a message that names them."""
    with TemporaryDirectory() as output_directory:
        app = App(outdir=output_directory, analytics_reporting=False, stack_traces=False, tree_metadata=False)
        synthesizer = DefaultStackSynthesizer(generate_bootstrap_version_rule=False)
        stack = Stack(app, _STACK_ID, stack_name=_STACK_NAME, synthesizer=synthesizer)
        reason = "A fragment refers to the resources of another template."
        Validations.of(stack).acknowledge(Acknowledgment(id="CloudFormation-Validate::F1020", reason=reason))
        resolver = ReferenceResolver(stack, is_fragment=arguments["fragment"])
        with _rename_props_in_errors(CONSUMER_OPTIONS.rename_props):
            consumer = _create_consumer(stack, resolver, arguments)
        if arguments["resync"]:
            with _rename_props_in_errors(RESYNC_OPTIONS.rename_props, CONSUMER_OPTIONS.rename_props):
                consumer.add_resync(**RESYNC_OPTIONS.build_props(resolver, arguments))
        operator_policy = _create_operator_policy(consumer, resolver, is_fragment=arguments["fragment"])
        _allow_table_decryption(consumer, operator_policy)
        _create_outputs(consumer, operator_policy, prefix=consumer.node.id if arguments["fragment"] else "")
        code_bucket = arguments["code_bucket"] and stack.resolve(resolver.resolve(arguments["code_bucket"]))
        with _rename_props_in_errors(CONSUMER_OPTIONS.rename_props):
            app.synth()
        template = json.loads(Path(output_directory, stack.template_file).read_bytes())
        (staging,) = (child for child in consumer.replay_function.node.find_all() if isinstance(child, AssetStaging))
        archive = build_archive(Path(staging.absolute_staged_path))
    _remove_redundant_dependencies(template)
    return Synthesis(_insert_stack_name(template), archive, code_bucket, _list_warnings(consumer))


@contextmanager
def _rename_props_in_errors(*renamers: Callable[[str], str]) -> Iterator[None]:
    try:
        yield
    except (ValueError, RuntimeError) as error:  # jsii raises RuntimeError for an error inside the CDK.
        message = re.sub(rf"^.*?{_STACK_ID}/[\w/]+: ", "", str(error), count=1, flags=re.DOTALL)
        for rename_props in renamers:
            message = rename_props(message)
        raise ValueError(message) from error


def _create_consumer(stack: Stack, resolver: ReferenceResolver, arguments: Mapping[str, Any]) -> _Consumer:
    stream_arn, function_arn = resolver.resolve(arguments["stream"]), resolver.resolve(arguments["function"])
    table_arn = Fn.select(0, Fn.split("/stream/", stream_arn))
    consumer = ResilientStreamConsumer(
        stack,
        arguments["id"],
        table=dynamodb.Table.from_table_attributes(resolver, "Table", table_arn=table_arn, table_stream_arn=stream_arn),
        function=lambda_.Function.from_function_arn(resolver, "Function", function_arn),
        timeout=Duration.seconds(arguments["timeout"]),
        alarm_actions=[find_converter(cloudwatch.IAlarmAction).build_prop(resolver, arguments["alarm_topic"])],
        adopt_existing_mapping=bool(arguments["adopt_mapping"]),
        **CONSUMER_OPTIONS.build_props(resolver, arguments),
    )
    if arguments["adopt_mapping"]:
        get_cfn_resource(consumer.event_source_mapping).override_logical_id(arguments["adopt_mapping"])
    return consumer


def _create_operator_policy(
    consumer: _Consumer, resolver: ReferenceResolver, *, is_fragment: bool
) -> iam.ManagedPolicy:
    # An immutable role is granted nothing, which leaves the policy for the user to attach.
    consumer.grant_operate(iam.Role.from_role_name(resolver, "Operator", "Operator", mutable=False))
    (operator_policy,) = consumer._operator_policies
    get_cfn_resource(operator_policy.policy).override_logical_id(f"{consumer.node.id}OperatorPolicy")
    if not is_fragment:
        parent_id = resolver.create_parameter("ParentStackId", _PARENT_STACK, default="")
        condition = CfnCondition(resolver, "IsTopLevelStack", expression=Fn.condition_equals(parent_id, ""))
        condition.override_logical_id("IsTopLevelStack")
        stack_id = Fn.condition_if(condition.logical_id, Aws.NO_VALUE, parent_id).to_string()
        operator_policy.add_permissions({READ_STACK: [stack_id]})
    return operator_policy.policy


def _allow_table_decryption(consumer: _Consumer, operator_policy: iam.ManagedPolicy) -> None:
    """A table's key is unknown here, and can change. Through DynamoDB, a role decrypts only the tables it may read."""
    via_dynamodb = {"StringLike": {"kms:ViaService": "dynamodb.*.amazonaws.com"}}
    key_arn = Stack.of(consumer).format_arn(service="kms", account="*", resource="key", resource_name="*")
    function_policies = (consumer.node.find_child(id).node.find_child("Policy") for id in ("Relay", "Replay"))
    for policy in (*function_policies, operator_policy):
        assert isinstance(policy, iam.Policy | iam.ManagedPolicy)
        allow_actions(policy, DECRYPT, key_arn, conditions=via_dynamodb)


def _create_outputs(consumer: _Consumer, operator_policy: iam.ManagedPolicy, *, prefix: str) -> None:
    supply_policy = iam.ManagedPolicy(consumer, "SupplyRecordsPolicy")
    get_cfn_resource(supply_policy).override_logical_id(f"{consumer.node.id}SupplyRecordsPolicy")
    consumer.grant_supply_records(supply_policy)
    values = {
        "OperatorPolicyArn": operator_policy.managed_policy_arn,
        "SupplyRecordsPolicyArn": supply_policy.managed_policy_arn,
        "DeadLetterTableName": consumer.dead_letter_table.table_name,
    }
    if consumer.resync:
        values["ResyncStateMachineArn"] = consumer.resync.state_machine.state_machine_arn
    for name, value in values.items():
        CfnOutput(consumer, name, key=prefix + name, value=value)
    (discovery_output,) = (child for child in consumer._replay.node.children if isinstance(child, CfnOutput))
    discovery_output.override_logical_id(f"{prefix}ReplayFunctionName")
    # A description cannot have an intrinsic function, so this name is relative to the stack.
    discovery_output.description = json.dumps({DISCOVERY_KEY: consumer.name.removeprefix(_STACK_NAME)})


def _remove_redundant_dependencies(template: Mapping[str, Any]) -> None:
    """cfn-lint reports a `DependsOn` entry that a reference implies."""
    for resource in template["Resources"].values():
        references = re.findall(r'"(?:Ref|Fn::GetAtt)": \[?"(\w+)"', json.dumps(resource.get("Properties")))
        if dependencies := [name for name in resource.pop("DependsOn", ()) if name not in references]:
            resource["DependsOn"] = dependencies


def _insert_stack_name(value: Any) -> Any:
    """Replace the placeholder, with `Fn::Join`: Serverless Framework also interprets the syntax of `Fn::Sub`."""
    match value:
        case {"Fn::Join": ["", list(parts)]}:
            return {"Fn::Join": ["", [piece for part in parts for piece in _split_at_stack_name(part)]]}
        case str() if _STACK_NAME in value:
            return {"Fn::Join": ["", _split_at_stack_name(value)]}
        case dict():
            return {key: _insert_stack_name(entry) for key, entry in value.items()}
        case list():
            return [_insert_stack_name(entry) for entry in value]
    return value


def _split_at_stack_name(value: Any) -> list[Any]:
    if not isinstance(value, str):
        return [_insert_stack_name(value)]
    pieces = filter(None, re.split(f"({_STACK_NAME})", value))
    return [{"Ref": "AWS::StackName"} if piece == _STACK_NAME else piece for piece in pieces]


def _list_warnings(consumer: _Consumer) -> list[str]:
    """The CDK's own warnings are about the imports of this module, so the user cannot act on them."""
    entries = (entry for child in consumer.node.find_all() for entry in child.node.metadata)
    matches = (_OWN_WARNING.fullmatch(entry.data) for entry in entries if entry.type == "aws:cdk:warning")
    messages = (match[1] for match in matches if match and match[2] != _IGNORED_WARNING_ID)
    return [CONSUMER_OPTIONS.rename_props(message) for message in dict.fromkeys(messages)]
