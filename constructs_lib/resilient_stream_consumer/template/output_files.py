"""Writes the output files, and refuses to overwrite one if that could lose data."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

METADATA_PREFIX = "ResilientStream"

_STATEFUL_TYPES = ("AWS::DynamoDB::Table", "AWS::S3::Bucket", "AWS::SQS::Queue")


def validate_overwrite(path: Path, template: Mapping[str, Any]) -> None:
    """The file at `path` is probably deployed, so `template` must keep its dead letters and its stream position."""
    if not path.exists():
        return
    try:
        previous = json.loads(path.read_bytes())
        command = _get_recorded_command(previous)
    except (ValueError, LookupError, TypeError, AttributeError):
        raise ValueError(
            f"{path} exists and is not a generated template. Pass another --output, or delete the file."
        ) from None
    fix = f"Delete the file if you intend that. It was written by: {command}"
    if replaced := _list_stateful_resources(previous) - _list_stateful_resources(template):
        logical_ids = ", ".join(sorted(logical_id for logical_id, _ in replaced))
        raise ValueError(f"Compared with {path}, these options would replace or remove {logical_ids}. {fix}")
    if _find_start_time(template) > _find_start_time(previous):
        raise ValueError(f"--start-time is later than in {path}, so the mapping would skip unread records. {fix}")


def _get_recorded_command(template: Mapping[str, Any]) -> str:
    """Raise unless `template` is generated. One into which a fragment was merged has the same metadata."""
    ((key, metadata),) = (entry for entry in template["Metadata"].items() if entry[0].startswith(METADATA_PREFIX))
    for logical_id, resource in template["Resources"].items():
        is_mapping = resource["Type"] == "AWS::Lambda::EventSourceMapping"  # An adopted one has the user's id.
        if not is_mapping and not (METADATA_PREFIX + logical_id).startswith(key):
            raise ValueError(f"{logical_id} is not a generated resource.")
    return str(metadata["Command"])


def _find_start_time(template: Mapping[str, Any]) -> int:
    """Return the replay function's `start_time` setting, which is 0 if there is none."""
    match = re.search(r'"start_time\\": ?(\d+)', json.dumps(template["Resources"]))
    return int(match[1]) if match else 0


def _list_stateful_resources(template: Mapping[str, Any]) -> set[tuple[str, str | None]]:
    """Return logical ids, with the `StartingPosition` of a stream mapping, because a change of it replaces that."""
    return {
        (logical_id, position)
        for logical_id, resource in template["Resources"].items()
        if (position := resource.get("Properties", {}).get("StartingPosition")) or resource["Type"] in _STATEFUL_TYPES
    }


def write_files(directory: Path, contents: Mapping[str, bytes]) -> None:
    """Replace no file until all of `contents` are on disk."""
    directory.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=directory) as staging_directory:
        for name, content in contents.items():
            Path(staging_directory, name).write_bytes(content)
        for name in contents:
            Path(staging_directory, name).replace(directory / name)
