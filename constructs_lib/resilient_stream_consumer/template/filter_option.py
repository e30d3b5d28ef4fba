"""Reads filter patterns from an option's value, which is JSON or the path of a JSON file."""

import json
from pathlib import Path
from typing import Any

import click


class FilterPatterns(list[Any]):
    def __str__(self) -> str:
        """The recorded command has the patterns themselves, so that it depends on no file."""
        return json.dumps(self, separators=(",", ":"))


class FilterType(click.types.StringParamType):
    name = "json_or_file"

    def convert(self, value: str, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        try:
            content = value if value.lstrip().startswith(("{", "[")) else Path(value).read_bytes()
            patterns = _list_patterns(json.loads(content))
        except OSError as error:
            self.fail(f"{value!r} is neither JSON nor a readable file ({error.strerror}).")
        except ValueError as error:
            self.fail(f"{value!r} is not valid JSON ({error}).")
        if not patterns or not all(pattern and isinstance(pattern, dict) for pattern in patterns):
            self.fail(f'{value!r} must have one or more patterns, such as {{"eventName": ["INSERT"]}}.')
        return FilterPatterns(patterns)


def _list_patterns(document: Any) -> list[Any]:
    """Accept a pattern, a list of patterns, or the `FilterCriteria` of a mapping."""
    match document:
        case {"FilterCriteria": inner} | {"Filters": inner}:
            return _list_patterns(inner)
        case {"Pattern": str(pattern)}:
            return [json.loads(pattern)]
        case list():
            return [pattern for entry in document for pattern in _list_patterns(entry)]
    return [document]
