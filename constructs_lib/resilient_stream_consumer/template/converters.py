"""By the annotation of a prop: how its option is parsed, and how the parsed value becomes the prop."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from enum import Enum
from typing import Any, NamedTuple, get_args, get_origin

import click
from aws_cdk import Duration
from aws_cdk import aws_cloudwatch as cloudwatch
from aws_cdk import aws_cloudwatch_actions as actions
from aws_cdk import aws_dynamodb as dynamodb
from aws_cdk import aws_ec2 as ec2
from aws_cdk import aws_events as events
from aws_cdk import aws_kms as kms
from aws_cdk import aws_s3 as s3
from aws_cdk import aws_sns as sns

from . import references
from .filter_option import FilterType
from .references import Reference, ReferenceKind, ReferenceResolver, ReferenceType

_SECONDS_BY_UNIT = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}
_UNKNOWN_ZONE = "unknown"  # The CDK requires one, but it is not part of the template.


class Converter(NamedTuple):
    option_type: "click.ParamType[Any]"
    """`str` of a parsed value must parse to the same value, because the template records the command that way."""
    build_prop: Callable[[ReferenceResolver, Any], Any] = lambda _resolver, value: value
    is_repeatable: bool = False


class SecondsType(click.types.StringParamType):
    name = "seconds"

    def convert(self, value: str, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if not (match := re.fullmatch(r"([0-9]{1,9})([smhd]?)", value)):
            self.fail(f"{value!r} is not a duration. Pass whole seconds, or add a unit, as in 90s, 15m, 2h or 3d.")
        return int(match[1]) * _SECONDS_BY_UNIT[match[2]]


class _TimestampType(click.types.StringParamType):
    name = "timestamp"

    def convert(self, value: str, param: click.Parameter | None, ctx: click.Context | None) -> str:
        try:
            timestamp = datetime.fromisoformat(value)
        except ValueError:
            timestamp = None
        if timestamp is None or timestamp.tzinfo is None:
            self.fail(f"{value!r} must be an ISO 8601 time with a UTC offset, such as 2030-01-31T12:00:00Z.")
        return timestamp.isoformat()


class _ScheduleType(click.types.StringParamType):
    name = "expression"

    def convert(self, value: str, param: click.Parameter | None, ctx: click.Context | None) -> str:
        if not re.fullmatch(r"(rate|cron)\(.+\)", value):
            self.fail(f"{value!r} must be a schedule expression, such as 'rate(1 day)' or 'cron(0 3 * * ? *)'.")
        return value


class _MemberChoice(click.Choice[str]):
    def normalize_choice(self, choice: object, ctx: click.Context | None) -> str:
        return str(choice).upper().replace("-", "_")


def _build_importer(kind: ReferenceKind, import_resource: Callable[[ReferenceResolver, str, str], Any]) -> Converter:
    def build_prop(resolver: ReferenceResolver, reference: Reference) -> Any:
        value = resolver.resolve(reference)
        return import_resource(resolver, resolver.create_id(), value)

    return Converter(ReferenceType(kind), build_prop)


def _repeat_converter(element: Converter, combine: Callable[[list[Any]], Any] = list) -> Converter:
    return Converter(
        element.option_type,
        lambda resolver, values: combine([element.build_prop(resolver, value) for value in values]),
        is_repeatable=True,
    )


def _build_vpc_reference(scope: ReferenceResolver, id: str, vpc_id: str) -> ec2.IVpc:
    return ec2.Vpc.from_vpc_attributes(scope, id, vpc_id=vpc_id, availability_zones=[_UNKNOWN_ZONE])


def _build_subnet_reference(scope: ReferenceResolver, id: str, subnet_id: str) -> ec2.ISubnet:
    return ec2.Subnet.from_subnet_attributes(scope, id, subnet_id=subnet_id, availability_zone=_UNKNOWN_ZONE)


def _build_filters(_resolver: ReferenceResolver, pattern_lists: Sequence[Sequence[Any]]) -> list[dict[str, str]]:
    patterns = (pattern for pattern_list in pattern_lists for pattern in pattern_list)
    return [{"pattern": json.dumps(pattern, separators=(",", ":"), ensure_ascii=False)} for pattern in patterns]


_CONVERTERS: dict[Any, Converter] = {
    bool: Converter(click.BOOL),
    int: Converter(click.INT),
    float: Converter(click.FLOAT),
    datetime: Converter(_TimestampType(), lambda _resolver, text: datetime.fromisoformat(text)),
    Duration: Converter(SecondsType(), lambda _resolver, seconds: Duration.seconds(seconds)),
    Sequence[Mapping[str, Any]]: Converter(FilterType(), _build_filters, is_repeatable=True),
    cloudwatch.IAlarmAction: _build_importer(
        references.TOPIC, lambda scope, id, arn: actions.SnsAction(sns.Topic.from_topic_arn(scope, id, arn))
    ),
    dynamodb.ITable: _build_importer(references.TABLE, dynamodb.Table.from_table_arn),
    ec2.ISecurityGroup: _build_importer(references.SECURITY_GROUP, ec2.SecurityGroup.from_security_group_id),
    ec2.IVpc: _build_importer(references.VPC, _build_vpc_reference),
    ec2.SubnetSelection: _repeat_converter(
        _build_importer(references.SUBNET, _build_subnet_reference),
        lambda subnets: ec2.SubnetSelection(subnets=subnets),
    ),
    events.Schedule: Converter(_ScheduleType(), lambda _resolver, text: events.Schedule.expression(text)),
    kms.IKey: _build_importer(references.KEY, kms.Key.from_key_arn),
    s3.IBucket: _build_importer(references.BUCKET, s3.Bucket.from_bucket_name),
}


def find_converter(annotation: Any) -> Converter:
    if annotation in _CONVERTERS:
        return _CONVERTERS[annotation]
    if get_origin(annotation) is Sequence:
        return _repeat_converter(find_converter(*get_args(annotation)))
    if isinstance(annotation, type) and issubclass(annotation, Enum):
        return Converter(_MemberChoice(list(annotation.__members__)), lambda _resolver, name: annotation[name])
    raise TypeError(f"{annotation} has no converter. Add one here, or add its prop to EXCLUDED_PROPS.")
