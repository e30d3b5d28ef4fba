"""References to resources outside the template: an ARN or id, a name, or an intrinsic function."""

import json
import re
from typing import Any, NamedTuple

import click
from aws_cdk import CfnParameter, Fn, Token
from constructs import Construct

LOGICAL_ID_PATTERN = "[A-Za-z0-9]{1,255}"


class ReferenceKind(NamedTuple):
    description: str
    pattern: str  # Also the `AllowedPattern` of a parameter.
    attribute: str | None = None  # For `Fn::GetAtt`. None if `Ref` returns the value.


def _build_arn_pattern(service: str, resource: str) -> str:
    return f"arn:[a-z-]+:{service}:[a-z0-9-]+:[0-9]{{12}}:{resource}"


STREAM = ReferenceKind(
    "the ARN of a DynamoDB stream", _build_arn_pattern("dynamodb", r"table/[\w.-]+/stream/[\w.:-]+"), "StreamArn"
)
FUNCTION = ReferenceKind(
    "the ARN of a Lambda function, alias or version",
    _build_arn_pattern("lambda", r"function:[\w-]+(:[\w$-]+)?"),
    "Arn",
)
TABLE = ReferenceKind("the ARN of a DynamoDB table", _build_arn_pattern("dynamodb", r"table/[\w.-]+"), "Arn")
TOPIC = ReferenceKind("the ARN of an SNS topic", _build_arn_pattern("sns", r"[\w-]+"))
KEY = ReferenceKind("the ARN of a KMS key", _build_arn_pattern("kms", r"key/[\w-]+"), "Arn")
BUCKET = ReferenceKind("the name of an S3 bucket", "[a-z0-9][a-z0-9.-]{1,61}[a-z0-9]")
VPC = ReferenceKind("the id of a VPC", "vpc-[0-9a-f]+")
SUBNET = ReferenceKind("the id of a subnet", "subnet-[0-9a-f]+")
SECURITY_GROUP = ReferenceKind("the id of a security group", "sg-[0-9a-f]+", "GroupId")


class Reference(NamedTuple):
    kind: ReferenceKind
    text: str

    def __str__(self) -> str:
        return self.text

    @property
    def is_literal(self) -> bool:
        return bool(re.fullmatch(self.kind.pattern, self.text, re.ASCII))


class ReferenceType(click.types.StringParamType):
    name = "ref"

    def __init__(self, kind: ReferenceKind) -> None:
        self.kind = kind

    def convert(self, value: str, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        reference = Reference(self.kind, value)
        if not (reference.is_literal or re.fullmatch(LOGICAL_ID_PATTERN, value) or _parse_intrinsic(value)):
            self.fail(
                f"{value!r} must be {self.kind.description}, a name of letters and digits, or an intrinsic function "
                'such as {"Ref": "Name"}.'
            )
        return reference


def _parse_intrinsic(text: str) -> dict[str, Any] | None:
    try:
        value = json.loads(text)
    except ValueError:
        return None
    return value if isinstance(value, dict) and re.fullmatch(r"Ref|Fn::\w+", " ".join(value)) else None


class ReferenceResolver(Construct):
    """Resolves a name to a parameter or, in a fragment, to the resource with that logical id."""

    def __init__(self, scope: Construct, *, is_fragment: bool) -> None:
        super().__init__(scope, "template-inputs")  # No consumer's id has a hyphen.
        self._is_fragment = is_fragment
        self._parameters: dict[Reference, str] = {}

    def create_id(self) -> str:
        """Return an unused id for an imported resource."""
        return f"Import{len(self.node.children)}"

    def resolve(self, reference: Reference) -> str:
        kind, text = reference
        if reference.is_literal:
            return text
        if intrinsic := _parse_intrinsic(text):
            if not self._is_fragment:
                raise ValueError(f"{text} refers to another template, which needs --fragment. Pass a parameter name.")
            return Token.as_string(intrinsic)
        if self._is_fragment:
            return Fn.get_att(text, kind.attribute).to_string() if kind.attribute else Fn.ref(text)
        if reference not in self._parameters:
            self._parameters[reference] = self.create_parameter(text, kind)
        return self._parameters[reference]

    def create_parameter(self, name: str, kind: ReferenceKind, default: str | None = None) -> str:
        if self.node.try_find_child(f"parameter-{name}"):
            raise ValueError(f"The parameter {name} would have two meanings. Choose another name.")
        parameter = CfnParameter(
            self,
            f"parameter-{name}",
            description=kind.description[0].upper() + kind.description[1:],
            allowed_pattern=kind.pattern,
            constraint_description=f"must be {kind.description}",
            default=default,
        )
        parameter.override_logical_id(name)
        return parameter.value_as_string
