"""The runtime as a reproducible zip, and the three ways in which a template refers to it."""

import base64
import hashlib
import io
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

_UNIX_SYSTEM = 3
_READABLE_FILE_ATTRIBUTES = 0o100644 << 16

# CloudFormation stores inline code as one file, index.py. /tmp outlives a process, so the zip has a fixed path.
_LOADER_SOURCE = """\
import base64, os, sys, tempfile, zlib

archive_path = os.path.join(tempfile.gettempdir(), "resilient-stream-{digest}.zip")
with tempfile.NamedTemporaryFile(delete=False) as archive:
    archive.write(zlib.decompress(base64.b64decode("{content}")))
os.replace(archive.name, archive_path)
sys.path.insert(0, archive_path)

from {module} import {function} as handler
"""


def build_archive(directory: Path) -> bytes:
    """The result depends only on the names and contents of the files in `directory`.

    It is not compressed: builds of zlib differ in their output, and inline code is smaller if compressed as a whole.
    """
    paths = {path.relative_to(directory).as_posix(): path for path in directory.rglob("*") if path.is_file()}
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name in sorted(paths):
            entry = zipfile.ZipInfo(name)  # Its timestamp is in 1980.
            entry.create_system, entry.external_attr = _UNIX_SYSTEM, _READABLE_FILE_ATTRIBUTES
            archive.writestr(entry, paths[name].read_bytes())
    return buffer.getvalue()


def format_archive_key(archive: bytes) -> str:
    """CloudFormation updates a function only if its key changes, so the key is the hash of `archive`."""
    return f"resilient-stream/{hashlib.sha256(archive).hexdigest()}.zip"


def list_functions(template: Mapping[str, Any]) -> list[dict[str, Any]]:
    return [resource for resource in template["Resources"].values() if resource["Type"] == "AWS::Lambda::Function"]


def set_local_code(function: dict[str, Any], archive_name: str) -> None:
    function["Properties"]["Code"] = archive_name
    # W3002 says only that the template must be packaged. `sam build` has nothing to build.
    metadata = {"cfn-lint": {"config": {"ignore_checks": ["W3002"]}}, "SkipBuild": True}
    function["Metadata"] = function.get("Metadata", {}) | metadata


def set_bucket_code(function: dict[str, Any], archive: bytes, bucket: Any) -> None:
    function["Properties"]["Code"] = {"S3Bucket": bucket, "S3Key": format_archive_key(archive)}


def set_inline_code(function: dict[str, Any], archive: bytes) -> None:
    properties = function["Properties"]
    module, _, function_name = properties["Handler"].rpartition(".")
    source = _LOADER_SOURCE.format(
        digest=hashlib.sha256(archive).hexdigest(),
        content=base64.b64encode(zlib.compress(archive, level=9)).decode(),
        module=module,
        function=function_name,
    )
    properties.update(Code={"ZipFile": source}, Handler="index.handler")
