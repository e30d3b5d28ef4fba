"""Checks keyword arguments against their annotations, so that an error names the prop and not a CDK internal."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from enum import StrEnum
from functools import cache, reduce
from operator import or_
from os import PathLike
from types import NoneType, SimpleNamespace, UnionType
from typing import Any, NamedTuple, Union, get_args, get_origin, get_type_hints

from aws_cdk import Duration
from aws_cdk import aws_cloudwatch as cloudwatch
from aws_cdk import aws_dynamodb as dynamodb
from aws_cdk import aws_ec2 as ec2
from aws_cdk import aws_iam as iam
from aws_cdk import aws_kms as kms
from aws_cdk import aws_lambda as lambda_
from aws_cdk import aws_s3 as s3
from constructs import Construct

from .errors import build_validation_error


class Props(SimpleNamespace):
    """The keyword arguments of one call, as attributes. The signature of the called method is their only definition."""

    def with_values(self, **values: Any) -> Props:
        return Props(**vars(self) | values)

    def with_defaults(self, **defaults: Any) -> Props:
        """Return a copy in which each prop that is None has its value from `defaults`."""
        return self.with_values(**{name: value for name, value in defaults.items() if getattr(self, name) is None})


class PropType(NamedTuple):
    annotation: Any  # Without `| None`. A type variable is replaced by its bound.
    is_optional: bool


class _TypeRule(NamedTuple):
    description: str
    accepts: Callable[[Any], bool]


def _require_instance(description: str, *classes: type) -> _TypeRule:
    return _TypeRule(description, lambda value: isinstance(value, classes))


def _require_member(description: str, member: str) -> _TypeRule:
    """The CDK's interfaces do not support `isinstance`, so `member` identifies an implementation."""
    return _TypeRule(description, lambda value: hasattr(type(value), member) or hasattr(value, member))


def _is_string_mapping(value: object) -> bool:
    return isinstance(value, Mapping) and all(isinstance(text, str) for pair in value.items() for text in pair)


_NUMBER = _TypeRule("a number", lambda value: isinstance(value, int | float) and not isinstance(value, bool))

# By annotation. Any other class is checked with `isinstance`, and described by its name.
_RULES: dict[Any, _TypeRule] = {
    bool: _require_instance("True or False", bool),
    int: _NUMBER,  # A numeric token is a float.
    float: _NUMBER,
    str: _require_instance("text", str),
    str | PathLike[str]: _require_instance("a path", str, PathLike),
    Mapping[str, str]: _TypeRule("a dict whose names and values are text", _is_string_mapping),
    Mapping[str, Any]: _TypeRule(
        "the result of FilterCriteria.filter(pattern)",
        lambda value: isinstance(value, Mapping) and isinstance(value.get("pattern"), str),
    ),
    Duration: _require_instance("a Duration, such as Duration.minutes(5)", Duration),
    cloudwatch.IAlarmAction: _require_member("an alarm action, such as SnsAction(topic)", "bind"),
    dynamodb.Attribute: _require_instance("a dynamodb.Attribute", dynamodb.Attribute, dict),
    dynamodb.ITable: _require_member("a DynamoDB table", "table_stream_arn"),
    ec2.ISecurityGroup: _require_member("a security group", "security_group_id"),
    ec2.IVpc: _require_member("a VPC", "vpc_id"),
    ec2.SubnetSelection: _require_instance("an ec2.SubnetSelection", ec2.SubnetSelection, dict),
    iam.IRole: _require_member("an IAM role", "role_arn"),
    kms.IKey: _require_member("a KMS key", "key_arn"),
    lambda_.Code: _require_instance('a lambda_.Code, such as Code.from_asset("handlers")', lambda_.Code),
    lambda_.IFunction: _require_member("a Lambda function, alias or version", "grant_invoke_url"),
    lambda_.ILayerVersion: _require_member("a layer", "layer_version_arn"),
    s3.IBucket: _require_member("an S3 bucket", "bucket_arn"),
}
# By prop, where the type alone does not show what to pass.
_DESCRIPTIONS = {"handler": 'text, such as "sync.handler"', "requirements": "the path of a requirements file"}


@cache
def get_prop_types(method: Callable[..., Any]) -> Mapping[str, PropType]:
    """Return the type of each keyword-only parameter of `method`."""
    hints, prop_types = get_type_hints(method), {}
    for name in inspect.getfullargspec(method).kwonlyargs:
        members = get_args(hints[name]) if get_origin(hints[name]) in (Union, UnionType) else (hints[name],)
        annotation = reduce(or_, (member for member in members if member is not NoneType))
        prop_types[name] = PropType(getattr(annotation, "__bound__", annotation), is_optional=NoneType in members)
    return prop_types


def parse_props(scope: Construct, method: Callable[..., Any], arguments: Mapping[str, Any]) -> Props:
    """Return the keyword-only `arguments` of `method`, checked against its annotations. Strings become `StrEnum`s."""
    values = {}
    for name, (annotation, is_optional) in get_prop_types(method).items():
        value = values[name] = arguments[name]
        if value is None and is_optional:
            continue
        if inspect.isclass(annotation) and issubclass(annotation, StrEnum):
            values[name] = _parse_enum(scope, name, value, annotation)
        elif not (rule := _find_rule(annotation)).accepts(value):
            expected = _DESCRIPTIONS.get(name, rule.description)
            raise build_validation_error(scope, f"{name} is {_format_value(name, value)}, but must be {expected}.")
        elif isinstance(value, Duration) and value.is_unresolved():
            _validate_token_unit(scope, name, value)
    return Props(**values)


def _find_rule(annotation: Any) -> _TypeRule:
    if annotation in _RULES:
        return _RULES[annotation]
    if get_origin(annotation) is Sequence:
        element_rule = _find_rule(*get_args(annotation))
        return _TypeRule(
            f"a list in which each is {element_rule.description}",
            lambda value: isinstance(value, list | tuple) and all(map(element_rule.accepts, value)),
        )
    # With the conventional import alias of its CDK module, such as "logs.RetentionDays".
    service = annotation.__module__.partition(".aws_")[2].replace("lambda", "lambda_")
    name = f"{service}.{annotation.__name__}".removeprefix(".")
    return _require_instance(f"{'an' if name[0].lower() in 'aeiou' else 'a'} {name}", annotation)


def _parse_enum(scope: Construct, name: str, value: object, enum_class: type[StrEnum]) -> StrEnum:
    if value not in list(enum_class):
        choices = " or ".join(f"{enum_class.__name__}.{member.name}" for member in enum_class)
        raise build_validation_error(scope, f"{name} is {value!r}, but must be {choices}.")
    return enum_class(str(value))


def _validate_token_unit(scope: Construct, name: str, duration: Duration) -> None:
    """The CDK cannot convert a token, so `duration` must have the unit that the template needs."""
    unit = "millis" if name.startswith("iterator_age") else "seconds"
    if duration.unit_label() != unit:
        raise build_validation_error(
            scope, f"{name} is a token in {duration.unit_label()}, which cannot be converted. Use Duration.{unit}()."
        )


def _format_value(name: str, value: object) -> str:
    text = repr(value)
    should_hide = name == "environment" or " object at " in text or len(text) > 200  # Variables can contain secrets.
    return f"of the type {type(value).__name__}" if should_hide else text
