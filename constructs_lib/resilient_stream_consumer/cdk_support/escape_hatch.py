"""Low-level access to resources, stacks and synthesis, for what higher-level constructs do not expose."""

from collections.abc import Callable
from typing import Any, cast

import jsii
from aws_cdk import ArnFormat, Aspects, CfnResource, IAspect, Stack
from constructs import Construct, IConstruct


def get_cfn_resource(construct: IConstruct) -> CfnResource:
    return cast(CfnResource, construct.node.default_child)


def resolve_property(resource: CfnResource, name: str) -> Any:
    """Return the current value of the camel-case property `name`. The typed getters crash jsii on some lazy values."""
    value = resource._cfn_properties.get(name)
    return None if value is None else Stack.of(resource).resolve(value)


def list_enclosing_stacks(scope: IConstruct) -> list[Stack]:
    """Return the stack of `scope` and its parent stacks, innermost first."""
    stacks = [Stack.of(scope)]
    while parent := stacks[-1].nested_stack_parent:
        stacks.append(parent)
    return stacks


def is_in_same_stack(first: IConstruct, second: IConstruct) -> bool:
    return Stack.of(first).node.path == Stack.of(second).node.path


def format_arn(scope: IConstruct, service: str, resource: str, name: str) -> str:
    """Return an ARN in the account and Region of `scope` that ends in `resource:name`."""
    return Stack.of(scope).format_arn(
        service=service, resource=resource, resource_name=name, arn_format=ArnFormat.COLON_RESOURCE_NAME
    )


def run_at_synthesis(scope: IConstruct, action: Callable[[], None]) -> None:
    """Run `action` once, after the construct tree is complete and before it is validated."""
    marker = Construct(cast(Construct, scope), f"AtSynthesis{len(scope.node.children)}")
    Aspects.of(marker).add(_RunOnceAspect(action))


@jsii.implements(IAspect)
class _RunOnceAspect:
    def __init__(self, action: Callable[[], None]) -> None:
        self._actions = [action]

    def visit(self, node: IConstruct) -> None:
        if self._actions:
            self._actions.pop()()
