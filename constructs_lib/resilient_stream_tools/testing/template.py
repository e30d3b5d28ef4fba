"""A synthesized template, with its references resolved to synthetic names and ARNs."""

import json
import re
from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any, Protocol

from .records import ACCOUNT, REGION, build_stream_arn

_PSEUDO_PARAMETERS = {"AWS::Partition": "aws", "AWS::Region": REGION, "AWS::AccountId": ACCOUNT}


class HasJson(Protocol):
    def to_json(self) -> Mapping[str, Any]: ...


TemplateLike = Mapping[str, Any] | HasJson | str | PathLike[str]


def load_template(template: TemplateLike) -> Mapping[str, Any]:
    """Load a dict, a CDK `assertions.Template`, or the path of a synthesized or generated JSON file."""
    document: Any = template
    if isinstance(template, str | PathLike):
        try:
            document = json.loads(Path(template).read_bytes())
        except ValueError as error:
            raise ValueError(
                f"{template} is not JSON ({error}). Pass a .template.json file in cdk.out, or the output of "
                "`resilient-stream template`."
            ) from error
    elif not isinstance(template, Mapping) and hasattr(template, "to_json"):
        document = template.to_json()
    if not isinstance(document, Mapping) or "Resources" not in document:
        raise ValueError("The template has no Resources. Pass Template.from_stack(stack), or a template's JSON.")
    return document


def get_resources(template: TemplateLike, *types: str) -> dict[str, dict[str, Any]]:
    """Return the properties of the resources of `types`, by logical id. A resource's name is its logical id."""
    document = load_template(template)
    resolver = _Resolver(document)
    return {
        logical_id: resolver.resolve(resource.get("Properties", {}))
        for logical_id, resource in document["Resources"].items()
        if resource["Type"] in types
    }


def build_function_arn(name: str) -> str:
    return name if name.startswith("arn:") else f"arn:aws:lambda:{REGION}:{ACCOUNT}:function:{name}"


def parse_function_name(name_or_arn: str) -> str:
    """Return the name without an alias or version."""
    return build_function_arn(name_or_arn).split(":")[6]


class _Resolver:
    def __init__(self, document: Mapping[str, Any]) -> None:
        self._resources = document["Resources"]
        self._parameters = document.get("Parameters", {})

    def resolve(self, value: Any) -> Any:
        match value:
            case {"Ref": str(name)}:
                return self._resolve_ref(name)
            case {"Fn::GetAtt": [name, attribute]}:
                return self._resolve_attribute(name, attribute)
            case {"Fn::Join": [separator, list(parts)]}:
                return separator.join(str(part) for part in self.resolve(parts))
            case {"Fn::Split": [separator, text]}:
                return str(self.resolve(text)).split(separator)
            case {"Fn::Select": [index, options]}:
                # An ARN from another stack resolves to a single name, so it has fewer parts than `index` expects.
                options = self.resolve(options)
                return options[min(int(index), len(options) - 1)] if isinstance(options, list) else options
            case {"Fn::ImportValue": name} | {"Fn::GetStackOutput": {"OutputName": name}}:
                return _resolve_import(str(self.resolve(name)))
            case Mapping():
                return {key: self.resolve(part) for key, part in value.items()}
            case list():
                return [self.resolve(part) for part in value]
        return value

    def _resolve_ref(self, name: str) -> Any:
        match self._parameters.get(name):
            case {"Type": "Number", "Default": default}:
                return json.loads(str(default))
            case {"Type": "String", "Default": default}:
                return default
        match self._resources.get(name):
            case {"Type": "AWS::Lambda::Alias" | "AWS::Lambda::Version", "Properties": properties}:
                return f"{build_function_arn(self.resolve(properties['FunctionName']))}:{properties.get('Name', 1)}"
            case {"Type": "AWS::SNS::Topic"}:
                return f"arn:aws:sns:{REGION}:{ACCOUNT}:{name}"
        return _PSEUDO_PARAMETERS.get(name) or _resolve_import(name)

    def _resolve_attribute(self, name: str, attribute: str) -> str:
        if attribute == "StreamArn":
            return build_stream_arn(name)
        if name not in self._resources:  # A fragment refers to resources of the template that includes it.
            return name
        service = self._resources[name]["Type"].split("::")[1].lower()
        if attribute != "Arn":
            return _resolve_import(f"{name}.{attribute}") if attribute.startswith("Outputs.") else name
        if service == "lambda":
            return build_function_arn(name)
        return f"arn:aws:s3:::{name}" if service == "s3" else f"arn:aws:{service}:{REGION}:{ACCOUNT}:{name}"


def _resolve_import(name: str) -> str:
    """Resolve a value from another stack. The CDK includes the attribute in `name`, which identifies a stream ARN."""
    name = re.sub(r"\W", "", name)
    return build_stream_arn(name) if re.search(r"StreamArn([0-9A-F]{8})?$", name) else name
