"""Ships the runtime package as Lambda code, without Docker, pip or the network."""

import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import cast

from aws_cdk import Stack, Stage
from aws_cdk import aws_lambda as lambda_
from constructs import Construct

import resilient_stream_runtime

from ..cdk_support.shared_state import get_shared_state
from .asset_code import ReadableAssetCode

_LAYER_ID = "ResilientStreamRuntime"

# What a user's function can import: the decorators, `request_resync`, and what those need.
_LAYER_PATHS = ("__init__.py", "aws/__init__.py", "aws/clients.py", "handler", "model", "resync.py")


def runtime_layer(scope: Construct) -> lambda_.ILayerVersion:
    """Return the stack's layer with the decorators of `resilient_stream_runtime`, for Python 3.11 or later."""
    stack = Stack.of(scope)
    if existing := stack.node.try_find_child(_LAYER_ID):
        return cast(lambda_.ILayerVersion, existing)
    directory = _get_staging_directory(scope) / "layer"
    _copy_sources(scope, directory / "python", included_paths=_LAYER_PATHS)
    return lambda_.LayerVersion(
        stack,
        _LAYER_ID,
        code=ReadableAssetCode(str(directory)),
        description="The resilient_stream_runtime package",
        license="MIT",
    )


def build_runtime_code(scope: Construct) -> lambda_.Code:
    """Return the whole runtime package, as the code of the relay or the replay function."""
    directory = _get_staging_directory(scope) / "functions"
    _copy_sources(scope, directory)
    return ReadableAssetCode(str(directory))


def _get_staging_directory(scope: Construct) -> Path:
    return Path(cast(Stage, Stage.of(scope)).outdir) / "resilient-stream-runtime"


def _copy_sources(scope: Construct, directory: Path, included_paths: Sequence[str] | None = None) -> None:
    """Copy only `.py` files, so that the asset hash depends on nothing else. An app's consumers share the copy."""
    copied_directories = get_shared_state(scope.node.root, "runtime copies")
    if directory in copied_directories:
        return
    copied_directories.append(directory)
    package = Path(resilient_stream_runtime.__file__).parent
    if directory.exists():
        shutil.rmtree(directory)
    for source_path in package.rglob("*.py"):
        relative_path = source_path.relative_to(package)
        if included_paths is None or any(map(relative_path.is_relative_to, included_paths)):
            target_path = directory / package.name / relative_path
            target_path.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source_path, target_path)
