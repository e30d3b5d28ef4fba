"""The user's function, provided or created from `code`: its timeout, its layers and its policy."""

import json
import re
from collections.abc import Mapping
from typing import cast

from aws_cdk import Duration, Stack
from aws_cdk import aws_iam as iam
from aws_cdk import aws_lambda as lambda_
from constructs import Construct

from .. import defaults
from ..cdk_support.escape_hatch import get_cfn_resource, is_in_same_stack, resolve_property, run_at_synthesis
from ..cdk_support.nag_acknowledgements import acknowledge_rules
from ..iam.permissions import attach_policy, is_precreated
from ..packaging.requirements import parse_python_version, requirements_layer, validate_bundled_wheels
from ..packaging.runtime_asset import runtime_layer
from ..validation.errors import add_warning, build_validation_error
from ..validation.props import Props
from ..validation.values import reject_props, to_known_seconds, validate_integer
from .factories import MAX_TIMEOUT_SECONDS, create_function

_UNSUPPORTED_PROPERTIES = {
    "capacityProviderConfig": "runs on Managed Instances, where a timeout does not stop the code, so it can write late",
    "tenancyConfig": "is tenant-isolated, and a stream record has no tenant to invoke it for",
    "durableConfig": "is durable, so an execution can outlast its timeout and write late",
}
# The props that configure only a function created from `code`.
_CODE_PROPS = ("code", "handler", "requirements", "runtime", "architecture")
_CONFIGURATION_PROPS = ("memory_size", "environment", "layers", "role")
_MAX_LAYERS = 5
_LAMBDA_DEFAULT_TIMEOUT_SECONDS = 3


def resolve_user_function(scope: Construct, props: Props, policy: iam.Policy) -> lambda_.IFunction:
    function = props.function or _create_user_function(scope, props, policy)
    if props.function:
        reason = "with function. Set them on the function, or omit function."
        reject_props(scope, props, *_CODE_PROPS, *_CONFIGURATION_PROPS, reason=reason)
        if definition := find_function_definition(function):
            reject_props(
                scope, props, "timeout", reason="with a function that this app defines. Set it on the function."
            )
            _validate_execution_mode(scope, definition)
            # The app can add the function to a capacity provider later.
            run_at_synthesis(scope, lambda: _validate_execution_mode(scope, definition))
    _add_runtime_layer(scope, function)
    return function


def _create_user_function(scope: Construct, props: Props, policy: iam.Policy) -> lambda_.Function:
    if not (props.code and props.handler):
        raise build_validation_error(scope, "there is no handler. Pass both code and handler, or your own function.")
    runtime, architecture = props.runtime or defaults.RUNTIME, props.architecture or defaults.ARCHITECTURE
    if not _is_supported_python(runtime):
        raise build_validation_error(
            scope,
            f"runtime is {runtime.name}, but code and handler are for Python 3.11 or later. For any other "
            "runtime, create the function yourself and pass it as function.",
        )
    memory_size = defaults.MEMORY_SIZE if props.memory_size is None else props.memory_size
    validate_integer(scope, "memory_size", memory_size, 128, 10_240, f"Omit it to use {defaults.MEMORY_SIZE}.")
    _parse_timeout(scope, props.timeout)
    validate_bundled_wheels(scope, props.code, runtime, architecture)
    layers = list(props.layers or ())
    if props.requirements is not None:
        if len(layers) + 2 > _MAX_LAYERS:
            raise build_validation_error(
                scope, f"layers has {len(layers)} entries, but requirements and the runtime use 2 of 5. Pass fewer."
            )
        layers.append(
            requirements_layer(
                scope, "Requirements", requirements=props.requirements, runtime=runtime, architecture=architecture
            )
        )
    return create_function(
        scope,
        props,
        policy,
        code=props.code,
        handler=props.handler,
        runtime=props.runtime,
        architecture=architecture,
        timeout=props.timeout or defaults.TIMEOUT,
        memory_size=memory_size,
        environment=props.environment,
        layers=layers or None,
        role=props.role,
    )


def _validate_execution_mode(scope: Construct, function: lambda_.Function) -> None:
    for name, problem in _UNSUPPORTED_PROPERTIES.items():
        if resolve_property(get_cfn_resource(function), name):
            raise build_validation_error(scope, f"{function.node.path} {problem}. Pass a standard function.")


def resolve_timeout_seconds(scope: Construct, function: lambda_.IFunction, timeout: Duration | None) -> int:
    """The relay and replay wait this long for `function`, so an unknown timeout counts as the maximum."""
    if definition := find_function_definition(function):
        timeout = definition.timeout or Duration.seconds(_LAMBDA_DEFAULT_TIMEOUT_SECONDS)
    return _parse_timeout(scope, timeout) or MAX_TIMEOUT_SECONDS


def _parse_timeout(scope: Construct, timeout: Duration | None) -> int | None:
    if timeout is None or (seconds := to_known_seconds(timeout)) is None:
        return None
    if seconds > MAX_TIMEOUT_SECONDS:
        raise build_validation_error(
            scope,
            f"the function's timeout is {timeout.to_human_string()}, but its callers can wait at most 15 minutes. "
            "Lower the timeout, and batch_size with it.",
        )
    validate_integer(scope, "timeout in seconds", seconds, 1, MAX_TIMEOUT_SECONDS, "Lambda accepts no other value.")
    return int(seconds)


def find_function_definition(function: lambda_.IFunction) -> lambda_.Function | None:
    """Return the `Function` that `function` is, qualifies or wraps, or None if it is imported."""
    if isinstance(function, lambda_.Function):
        return function
    if isinstance(function, lambda_.Alias):
        return find_function_definition(function.version.lambda_)
    if hasattr(function, "lambda_"):
        return find_function_definition(cast(lambda_.IVersion, function).lambda_)
    resource = function.permissions_node.default_child
    owner = resource.node.scope if resource else None
    return owner if isinstance(owner, lambda_.Function) else None


def find_log_group_name(scope: Construct, function: lambda_.IFunction) -> str:
    """Return "" if `function` is imported, or if the name would need another cross-stack export."""
    definition = find_function_definition(function)
    if definition is None:
        return ""
    if not resolve_property(get_cfn_resource(definition), "loggingConfig"):
        return f"/aws/lambda/{definition.function_name}"
    logging_config = get_cfn_resource(definition)._cfn_properties["loggingConfig"]
    if not isinstance(logging_config, Mapping) or not is_in_same_stack(scope, definition):
        return ""
    return str(logging_config.get("logGroup") or f"/aws/lambda/{definition.function_name}")


def _is_supported_python(runtime: lambda_.Runtime) -> bool:
    return (parse_python_version(runtime) or (0, 0)) >= (3, 11)


def attach_function_policy(scope: Construct, function: lambda_.IFunction, policy: iam.Policy) -> None:
    """An empty policy cannot be deployed. It is attached at synthesis if the app has added statements by then."""
    if policy.document.is_empty:
        acknowledge_rules(policy, "AwsSolutions-IAM5")
        run_at_synthesis(scope, lambda: _attach_or_warn(scope, function, policy, is_synthesizing=True))
    else:
        _attach_or_warn(scope, function, policy, is_synthesizing=False)


def _attach_or_warn(
    scope: Construct, function: lambda_.IFunction, policy: iam.Policy, *, is_synthesizing: bool
) -> None:
    """If the role is unknown or immutable, `policy` is omitted from the template, with a warning."""
    if policy.document.is_empty:
        return
    if role := function.role:
        if is_synthesizing:
            role.attach_inline_policy(policy)
        else:
            attach_policy(policy, role)
        if is_precreated(role):
            return
    if not resolve_property(get_cfn_resource(policy), "roles"):
        statements = Stack.of(policy).resolve(policy.document)["Statement"]
        actions = sorted(set(re.findall(r'"(\w+:\w+)"', json.dumps([entry["Action"] for entry in statements]))))
        add_warning(
            scope,
            "roleNotGranted",
            f"The role of {function.node.path} is unknown or immutable, so it was granted nothing. Import the "
            "function with Function.from_function_attributes(..., role=...) and a mutable role, or grant it the "
            f"statements of function_policy yourself: {', '.join(actions)}.",
        )


def _add_runtime_layer(scope: Construct, target: lambda_.IFunction) -> None:
    """Add the layer with the decorators, if the app defines `target` and its runtime is a supported Python."""
    function = find_function_definition(target)
    if function is None or not _is_supported_python(function.runtime):
        return
    layer = runtime_layer(function)
    layer_arns = resolve_property(get_cfn_resource(function), "layers") or []
    if Stack.of(function).resolve(layer.layer_version_arn) in layer_arns:
        return
    if len(layer_arns) < _MAX_LAYERS:
        function.add_layers(layer)
    else:
        add_warning(
            scope,
            "noRoomForLayer",
            f"{function.node.path} has {_MAX_LAYERS} layers, so the runtime layer was not added. If the handler "
            "imports resilient_stream_runtime, bundle that package with it.",
        )
