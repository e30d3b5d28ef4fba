"""The public packages' exports, with the parameters and members that the manual or the examples mention.

UPDATE_SNAPSHOTS selects the names from the current manual. Otherwise the snapshot itself selects them, so that an edit
of the manual cannot fail this test.
"""

import dis
import importlib
import inspect
import re
from enum import Enum
from functools import cache
from pathlib import Path

from .snapshot_files import SHOULD_UPDATE, assert_matches_snapshot, read_snapshot

PROJECT_DIRECTORY = Path(__file__).parents[2]
PUBLIC_PACKAGES = (
    "resilient_stream_consumer",
    "resilient_stream_runtime",
    "resilient_stream_tools.operations",
    "resilient_stream_tools.testing",
)
OTHER_EXPORTS = {
    "resilient_stream_consumer.nag": ["StreamResilienceChecks"],
    "resilient_stream_runtime.resync": ["request_resync"],
}


@cache
def read_documentation():
    paths = [PROJECT_DIRECTORY / "README.md"]
    for pattern in ("docs/**/*.md", "examples/**/*.md", "examples/*/*.py"):
        paths += PROJECT_DIRECTORY.glob(pattern)
    return "\n".join(path.read_text() for path in paths)


def is_documented(label, name):
    """Return True if the documentation has the member or parameter `name` of `label`, as `describe_export` yields them.

    This is a text search, so it also matches an unrelated use of the same name.
    """
    word, owner = name.rstrip("="), label.removesuffix("()").rpartition(".")[2]
    as_inline_code, as_keyword = rf"`{word}[`(.]", rf"[`(, ]{word}="
    if not label.endswith("()"):
        is_in_reference_table = has_match(rf"\b{owner}[`(.]") and has_match(f"{as_inline_code}|{as_keyword}")
        return is_in_reference_table or has_match(rf"\.{word}\b")
    if name.endswith("="):
        return has_match(rf"\b{owner}[`(.]|@{owner}") and has_match(f"{as_inline_code}|{as_keyword}")
    return has_match(rf"`[\w.]*\b{owner}\([^`]*\b{word}\b|\b{owner}\([^()]*\b{word}=")


def has_match(pattern):
    return re.search(pattern, read_documentation()) is not None


def list_parameters(function):
    """Return the parameter names in order. A keyword-only parameter ends with "=", and those are sorted."""
    parameters = inspect.signature(function).parameters.values()
    positional = [parameter.name for parameter in parameters if parameter.kind <= parameter.POSITIONAL_OR_KEYWORD]
    keyword_only = [f"{parameter.name}=" for parameter in parameters if parameter.kind == parameter.KEYWORD_ONLY]
    return positional + sorted(keyword_only)


def list_members(cls):
    """Return the class attributes, annotated fields and instance attributes that the library's classes define."""
    if issubclass(cls, Enum):
        return sorted(cls.__members__)
    names = set()
    for base in cls.__mro__:
        if base.__module__.startswith("resilient_stream"):
            names.update(vars(base), inspect.get_annotations(base))
            if inspect.isfunction(constructor := vars(base).get("__init__")):
                instructions = dis.get_instructions(constructor)
                names.update(instruction.argval for instruction in instructions if instruction.opname == "STORE_ATTR")
    return sorted(name for name in names if not name.startswith("_"))


def describe_export(name, value):
    """Yield `(label, names)` for the members of `value`, and for the parameters of each of its callables."""
    if not inspect.isclass(value):
        yield f"{name}()", list_parameters(value)
        return
    members = list_members(value)
    yield name, members
    if inspect.isfunction(value.__init__) and not issubclass(value, Enum):
        yield f"{name}()", list_parameters(value.__init__)
    for member_name in members:
        member = getattr(value, member_name, None)
        if inspect.isfunction(member) or inspect.ismethod(member):
            yield f"{name}.{member_name}()", list_parameters(member)


def test_the_public_names_match_their_snapshot():
    exports = {name: importlib.import_module(name).__all__ for name in PUBLIC_PACKAGES} | OTHER_EXPORTS
    snapshot = {}
    for module_name, export_names in exports.items():
        module = importlib.import_module(module_name)
        descriptions = dict(entry for name in export_names for entry in describe_export(name, getattr(module, name)))
        if SHOULD_UPDATE:
            selected = {
                label: [name for name in names if is_documented(label, name)] for label, names in descriptions.items()
            }
        else:
            selected = {
                label: [name for name in descriptions[label] if name in expected_names]
                for label, expected_names in read_snapshot("public_names")[module_name].items()
                if label in descriptions
            }
        snapshot[module_name] = {label: names for label, names in selected.items() if names}
        snapshot[module_name]["__all__"] = sorted(export_names)
    assert_matches_snapshot("public_names", snapshot)
