"""Determines whether two values refer to the same resource. Logical ids cannot: they are unique only per stack."""

import json
import re
from typing import Any, TypeVar

from aws_cdk import CfnResource, DefaultTokenResolver, Reference, Stack, Stage, StringConcat, Token, Tokenization
from aws_cdk import aws_lambda as lambda_
from constructs import IConstruct

from .shared_state import get_shared_state

ResourceT = TypeVar("ResourceT", bound=CfnResource)


class _ReferenceRecorder(DefaultTokenResolver):
    def __init__(self) -> None:
        super().__init__(StringConcat())
        self.references: list[Reference] = []

    def resolve_token(self, t: Any, context: Any, post_processor: Any) -> Any:
        if isinstance(t, Reference):
            self.references.append(t)
        return super().resolve_token(t, context, post_processor)


def find_references(scope: IConstruct, value: Any) -> list[Reference]:
    recorder = _ReferenceRecorder()
    Tokenization.resolve(value, scope=scope, resolver=recorder, preparing=True)
    return recorder.references


def identify_value(scope: IConstruct, value: str) -> str:
    """Return a key that is equal for two values if they deploy as the same string."""
    references = find_references(scope, value) if Token.is_unresolved(value) else []
    sources = sorted({f"{reference.target.node.path}.{reference.display_name}" for reference in references})
    return _qualify_name(scope, json.dumps([sources, Stack.of(scope).resolve(value)]))


def identify_function(scope: IConstruct, name_or_arn: str) -> set[str]:
    """Return the identities of a function, ignoring any qualifier. Values that share one name the same function."""
    identities = set()
    for reference in find_references(scope, name_or_arn):
        target = reference.target
        if isinstance(target, lambda_.CfnAlias | lambda_.CfnVersion):
            identities |= identify_function(target, target.function_name)
        elif isinstance(target, lambda_.CfnFunction):
            identities.add(target.node.path)
            identities |= identify_function(target, target.function_name) if target.function_name else set()
        else:
            identities.add(f"{target.node.path}.{reference.display_name}")
    text = json.dumps(Stack.of(scope).resolve(name_or_arn))
    names = re.findall(r'(?::function:|^"(?!arn:))([\w-]+)|"Fn::ImportValue": "([^"]+)"', text)
    return identities | {_qualify_name(scope, name or export) for name, export in names}


def _qualify_name(scope: IConstruct, name: str) -> str:
    """The same `name` refers to different resources in different stages and environments."""
    stage = Stage.of(scope)
    return f"{stage.node.path if stage else ''} {Stack.of(scope).environment} {name}"


def list_resources(scope: IConstruct, resource_class: type[ResourceT]) -> list[ResourceT]:
    """Return the instances of `resource_class` that the app has defined so far."""
    return [construct for construct in scope.node.root.node.find_all() if isinstance(construct, resource_class)]


def list_final_resources(scope: IConstruct, resource_class: type[ResourceT]) -> list[ResourceT]:
    """Like `list_resources`, but only at synthesis, when all consumers can share one traversal."""
    constructs = get_shared_state(scope.node.root, "all constructs")
    if not constructs:
        constructs.extend(scope.node.root.node.find_all())
    return [construct for construct in constructs if isinstance(construct, resource_class)]
