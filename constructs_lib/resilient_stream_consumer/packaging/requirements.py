"""A function's third-party packages: a layer of them, and a check on those that were installed into its code."""

import re
from os import PathLike
from pathlib import Path

from aws_cdk import Annotations
from aws_cdk import aws_lambda as lambda_
from constructs import Construct

from .. import defaults
from ..validation.errors import build_validation_error
from .asset_code import ReadableAssetCode
from .bundling import SOURCE_PATH_SUFFIX, bundle_requirements, find_interpreter
from .uv_command import BundlingError

_MACHINE_NAMES = {"arm64": "aarch64", "x86_64": "x86_64"}


def requirements_layer(
    scope: Construct,
    id: str,
    *,
    requirements: str | PathLike[str],
    runtime: lambda_.Runtime = defaults.RUNTIME,
    architecture: lambda_.Architecture = defaults.ARCHITECTURE,
) -> lambda_.LayerVersion:
    """Create a layer with the packages of a requirements file, for a function of your own.

    :param requirements: the file's path. Every package needs a wheel, since nothing can be built for another platform.
    :param runtime: the function's runtime. Default: Python 3.14.
    :param architecture: the function's architecture. Default: arm64.
    """
    if (version := parse_python_version(runtime)) is None:
        raise build_validation_error(scope, f"runtime is {runtime.name}, but requirements are for Python.")
    # Python 3.11 runs on Amazon Linux 2, and later ones on 2023.
    platform = f"{_MACHINE_NAMES[architecture.name]}-manylinux_2_{34 if version >= (3, 12) else 17}"
    python = "{}.{}".format(*version)
    try:
        directory = bundle_requirements(Path(requirements), python=python, platform=platform)
    except BundlingError as error:
        raise build_validation_error(scope, f"requirements is {str(requirements)!r}, {error}") from None
    if not find_interpreter(python):
        Annotations.of(scope).add_info(
            f"The requirements layer has no bytecode, so cold starts are slower: there is no Python {python} here to "
            f"compile it. Put one on PATH, or run `uv python install {python}`."
        )
    code = ReadableAssetCode(str(directory), asset_hash=directory.name)
    layer = lambda_.LayerVersion(
        scope, id, code=code, compatible_runtimes=[runtime], compatible_architectures=[architecture]
    )
    # The pins alone do not identify a package's source, which a tool needs to install it for another platform.
    Path(f"{code.staged_directory}{SOURCE_PATH_SUFFIX}").write_bytes(bytes(Path(requirements).resolve()))
    return layer


def parse_python_version(runtime: lambda_.Runtime) -> tuple[int, int] | None:
    version = re.fullmatch(r"python3\.(\d+)", runtime.name)
    return (3, int(version[1])) if version else None


def validate_bundled_wheels(
    scope: Construct, code: lambda_.Code, runtime: lambda_.Runtime, architecture: lambda_.Architecture
) -> None:
    """Compiled packages that were installed for another platform would pass synthesis, and fail to import."""
    if not isinstance(code, lambda_.AssetCode) or (version := parse_python_version(runtime)) is None:
        return
    for wheel_file in sorted(Path(code.path).glob("*.dist-info/WHEEL")):
        tags = re.findall(r"^Tag: (\S+)", wheel_file.read_text(), re.MULTILINE)
        if tags and not any(_is_compatible_tag(tag, version, _MACHINE_NAMES[architecture.name]) for tag in tags):
            raise build_validation_error(
                scope,
                f"code has {wheel_file.parent.stem}, which was built for {tags[0]} and cannot be imported on "
                f"{runtime.name} and {architecture.name}. Remove the installed packages from the directory, and "
                "list them in a file that you pass as requirements.",
            )


def _is_compatible_tag(tag: str, version: tuple[int, int], machine: str) -> bool:
    python, abi, platform = tag.split("-")
    if abi == "abi3":
        is_compatible_python = int(python.removeprefix("cp3")) <= version[1]
    else:
        is_compatible_python = abi in ("none", "cp{}{}".format(*version))
    return is_compatible_python and (platform == "any" or bool(re.fullmatch(rf"(many)?linux\w*_{machine}", platform)))
