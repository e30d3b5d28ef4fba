"""A cdk-nag pack for every DynamoDB or Kinesis stream mapping in an app, whoever made it. Needs the `nag` extra."""

import json
import math
import re
from collections.abc import Callable, Iterator
from functools import partial
from operator import itemgetter
from typing import Any

import jsii
from aws_cdk import CfnResource, Stack
from cdk_nag import IApplyRule, NagMessageLevel, NagPack, NagRuleCompliance
from constructs import IConstruct

from resilient_stream_rules.alarm_selectors import (
    ACCOUNT_LABEL,
    FUNCTION_LABEL,
    TAG_LABEL_PREFIX,
    Condition,
    evaluate_selector,
    list_selectors,
)
from resilient_stream_rules.mapping_rules import Properties, Rule, check_mapping, to_lowercase_keys
from resilient_stream_runtime.settings import STREAM_RETENTION_SECONDS

_PACK_NAME = "StreamResilience"
_KINESIS_DEFAULT_RETENTION_HOURS = 24
_MAPPING_TYPE = "AWS::Lambda::EventSourceMapping"
_FUNCTION_TYPE = "AWS::Lambda::Function"
_INVOCABLE_TYPES = (_FUNCTION_TYPE, "AWS::Lambda::Alias", "AWS::Lambda::Version")


class StreamResilienceChecks(NagPack):
    """Flags a mapping that lets one bad record block its shard, lose records or go unnoticed.

    Attach it with `Validations.of(app).add_plugins(StreamResilienceChecks(app))`.
    """

    def __init__(self, scope: IConstruct | None = None, *, verbose: bool | None = None) -> None:
        super().__init__(scope, verbose=verbose)
        self._pack_name = _PACK_NAME

    @property
    def name(self) -> str:
        return _PACK_NAME

    def _check_resource(self, node: CfnResource) -> None:
        if node.cfn_resource_type != _MAPPING_TYPE:
            return
        mapping = _read_properties(node)
        if "startingposition" not in mapping or {"topics", "documentdbeventsourceconfig"} & mapping.keys():
            return  # Its source is a queue, Kafka or DocumentDB.
        resources = [resource for resource in node.node.root.node.find_all() if isinstance(resource, CfnResource)]
        results = check_mapping(
            mapping,
            has_alarm=_has_iterator_age_alarm(node, resources),
            retention_seconds=_find_retention_seconds(node, "eventsourcearn", resources),
        )
        for rule, is_compliant in results.items():
            self._apply_rule(_RuleResult(rule, is_compliant, node))  # type: ignore[arg-type]


@jsii.implements(IApplyRule)
class _RuleResult:
    # jsii exposes only descriptors, which slots are. It keeps its own state in the other two.
    __slots__ = ("__dict__", "__weakref__", "explanation", "info", "level", "node", "rule_suffix_override")

    def __init__(self, rule: Rule, is_compliant: bool, node: CfnResource) -> None:
        self._is_compliant = is_compliant
        self.rule_suffix_override, self.info, self.explanation = rule.name, f"{rule.problem} {rule.cdk_fix}", rule.risk
        self.level, self.node = NagMessageLevel.ERROR, node

    def rule(self, node: CfnResource) -> NagRuleCompliance:
        return NagRuleCompliance.COMPLIANT if self._is_compliant else NagRuleCompliance.NON_COMPLIANT


def _find_retention_seconds(owner: CfnResource, arn_property: str, resources: list[CfnResource]) -> float:
    """Return infinity for a Kinesis stream whose retention is unknown. Any other source counts as DynamoDB."""
    kinesis = [resource for resource in resources if resource.cfn_resource_type.startswith("AWS::Kinesis::")]
    for source in _find_referenced(owner, lambda properties: properties.get(arn_property), kinesis):
        if source.cfn_resource_type == "AWS::Kinesis::StreamConsumer":
            return _find_retention_seconds(source, "streamarn", resources)
        hours = _read_properties(source).get("retentionperiodhours", _KINESIS_DEFAULT_RETENTION_HOURS)
        return 3600 * hours if isinstance(hours, int | float) else math.inf
    is_kinesis = owner in kinesis or ":kinesis:" in json.dumps(_read_properties(owner).get(arn_property))
    return math.inf if is_kinesis else STREAM_RETENTION_SECONDS


def _has_iterator_age_alarm(mapping: CfnResource, resources: list[CfnResource]) -> bool:
    functions = _identify_functions(mapping, itemgetter("functionname"), resources)
    for alarm in resources:
        if alarm.cfn_resource_type == "AWS::CloudWatch::Alarm":
            compare_label = partial(_compare_label, alarm, functions, resources)
            selectors = list_selectors(_read_properties(alarm))
            # As in the other rules, a value that is resolved at deploy time passes.
            if any(evaluate_selector(selector, compare_label) is not False for selector in selectors):
                return True
    return False


def _compare_label(
    alarm: CfnResource, functions: set[str], resources: list[CfnResource], condition: Condition
) -> bool | None:
    """Return whether the label of one of `functions` equals `condition.value`, or None if that is unknown."""
    if condition.label == FUNCTION_LABEL:
        # The value is selected by its index, because a reference is resolved differently in each stack.
        index = _list_conditions(_read_properties(alarm)).index(condition)
        selected = _identify_functions(alarm, lambda properties: _list_conditions(properties)[index].value, resources)
        return bool(functions & selected)
    if condition.label.startswith(TAG_LABEL_PREFIX):
        function = next((resource for resource in resources if resource.node.path in functions), None)
        return _compare_tag(function, condition.label.removeprefix(TAG_LABEL_PREFIX), condition.value)
    return None if condition.label == ACCOUNT_LABEL else False


def _list_conditions(alarm: Properties) -> list[Condition]:
    return [condition for selector in list_selectors(alarm) for condition in selector]


def _compare_tag(function: CfnResource | None, key: str, value: Any) -> bool | None:
    """Return None for an imported function, and for the tags that CloudFormation adds."""
    if function is None or key.startswith("aws:"):
        return None
    return {"key": key, "value": value} in _read_properties(function).get("tags", [])


def _identify_functions(
    owner: CfnResource, select_name: Callable[[Properties], Any], resources: list[CfnResource]
) -> set[str]:
    """Return the known names of the functions that `owner` references, and their paths if the app defines them."""
    candidates = [resource for resource in resources if resource.cfn_resource_type in _INVOCABLE_TYPES]
    identities = {_parse_function_name(select_name(_read_properties(owner)))}
    for resource in _find_referenced(owner, select_name, candidates):
        if resource.cfn_resource_type == _FUNCTION_TYPE:
            identities |= {resource.node.path, _parse_function_name(_read_properties(resource).get("functionname", ""))}
        else:
            identities |= _identify_functions(resource, itemgetter("functionname"), resources)
    return identities - {""}


def _parse_function_name(name: Any) -> str:
    """Return the unqualified name of an imported function, or "" if `name` references a resource of the app."""
    match name:
        case {"fn::select": [6, {"fn::split": [":", arn]}]}:
            return _parse_function_name(arn)
        case {"fn::importvalue": str(export)} | {"fn::getstackoutput": {"outputname": str(export)}}:
            return export
        case str() if ":function:" not in name:
            return name.partition(":")[0]
    arn_match = re.search(r":function:([\w-]+)", json.dumps(name))
    return arn_match[1] if arn_match else ""


def _find_referenced(
    owner: CfnResource, select_value: Callable[[Properties], Any], candidates: list[CfnResource]
) -> list[CfnResource]:
    """Return the `candidates` that a value of `owner` references. A logical id appears only in its own stack."""

    def search_stack(stack: Stack) -> Iterator[CfnResource]:
        text = json.dumps(select_value(_read_properties(owner, stack)))
        for resource in candidates:
            if resource.stack.node.path == stack.node.path and f'"{stack.resolve(resource.logical_id)}"' in text:
                yield resource

    stacks = {resource.stack.node.path: resource.stack for resource in candidates}.values()
    return list(search_stack(owner.stack)) or [resource for stack in stacks for resource in search_stack(stack)]


def _read_properties(resource: CfnResource, stack: Stack | None = None) -> Properties:
    """Return the properties with lowercase keys, because typed and raw resources use different cases."""
    return to_lowercase_keys((stack or resource.stack).resolve(resource._cfn_properties) or {})
