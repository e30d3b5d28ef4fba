"""Third-party packages are bundled for the function's own platform, without Docker."""

import os
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from aws_cdk import aws_lambda as lambda_
from aws_cdk.assertions import Annotations, Match

from resilient_stream_consumer import requirements_layer
from tests.support import apps
from tests.unit.construct.package_index import build_wheel

PINS = "pydantic==2.14.4\nidna==3.22\n"


@pytest.fixture(autouse=True)
def isolated_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("UV_CACHE_DIR", str(Path.home() / ".cache/uv"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture
def bundle_layer(tmp_path):
    """A function that returns the layer's directory, whose name has the asset hash."""

    def bundle_requirements(content, **props):
        (tmp_path / "requirements.txt").write_bytes(content.encode() if isinstance(content, str) else content)
        stack = apps.create_stack()
        consumer = apps.create_consumer(stack, requirements=tmp_path / "requirements.txt", **props)
        assert len(apps.SynthesizedStack(stack)[consumer.function]["Layers"]) == 2
        [pins] = Path(stack.node.root.outdir).glob("asset.*/requirements.installed.txt")
        return pins.parent

    return bundle_requirements


@pytest.mark.parametrize(
    ("props", "suffix"),
    [
        ({}, "cpython-314-aarch64-linux-gnu.so"),
        (
            {"runtime": lambda_.Runtime.PYTHON_3_11, "architecture": lambda_.Architecture.X86_64},
            "cpython-311-x86_64-linux-gnu.so",
        ),
    ],
)
def test_compiled_packages_are_those_of_the_functions_platform(bundle_layer, props, suffix):
    [library] = bundle_layer(PINS, **props).glob("python/pydantic_core/*.so")
    assert library.name.endswith(suffix)


def test_the_hash_depends_on_the_packages_alone_and_a_second_synthesis_works_offline(
    bundle_layer, monkeypatch, tmp_path
):
    first = bundle_layer(PINS).name
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "another machine"))
    assert bundle_layer(PINS.encode("utf-16")).name == bundle_layer(PINS).name == first
    assert bundle_layer("idna==3.22").name != first
    monkeypatch.setenv("UV_OFFLINE", "1")
    assert bundle_layer("\ufeff# pinned\r\n\r\n" + PINS.replace("\n", "  # why\r\n")).name == first


def test_layer_bytecode_is_used_regardless_of_file_timestamps(bundle_layer):
    runtime = getattr(lambda_.Runtime, "PYTHON_{}_{}".format(*sys.version_info))
    packages = bundle_layer("idna==3.22", runtime=runtime) / "python"
    for file in packages.rglob("*.py"):
        os.utime(file, (0, 0))

    result = subprocess.run([sys.executable, "-SBvc", "import idna"], cwd=packages, capture_output=True, text=True)
    loaded = re.findall(r"code object from '?(.*idna/.*?)'?$", result.stderr, re.MULTILINE)

    assert loaded
    assert all(name.endswith(".pyc") for name in loaded)
    assert not any(b"resilient-stream-consumer" in Path(name).read_bytes() for name in loaded)


def test_without_an_interpreter_the_layer_has_no_bytecode_and_synthesis_reports_it(tmp_path):
    (tmp_path / "requirements.txt").write_text("idna==3.22")
    stack, runtime = apps.create_stack(), lambda_.Runtime("python3.99", lambda_.RuntimeFamily.PYTHON)

    requirements_layer(stack, "Layer", requirements=tmp_path / "requirements.txt", runtime=runtime)

    Annotations.from_stack(stack).has_info("*", Match.string_like_regexp("no bytecode.*uv python install 3.99"))
    assert not list(Path(stack.node.root.outdir).rglob("*.pyc"))


def test_a_package_with_no_wheel_for_the_platform_is_named(bundle_layer, tmp_path):
    build_wheel(tmp_path, name="native", tag="cp314-cp314-win_amd64")
    with pytest.raises(ValueError, match=r"(?s)Python 3.14 on aarch64.*needs a wheel.*native"):
        bundle_layer("--no-index\n--find-links .\nnative==1.0")


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        ("# none", "names no package"),
        ("-e ./project", "is a directory. Build a wheel"),
        ("./project", "needs a wheel.*Build a wheel"),
        ("-r gone.txt", "cannot read.*gone.txt"),
    ],
)
def test_an_invalid_requirements_file_is_rejected_with_the_cause(bundle_layer, tmp_path, content, expected_message):
    (tmp_path / "project").mkdir()
    (tmp_path / "project/pyproject.toml").write_text(
        '[project]\nname = "native"\nversion = "1.0"\n[build-system]\nrequires = []\nbuild-backend = "backend"\n'
        'backend-path = ["."]'
    )
    wheel = build_wheel(tmp_path, name="native")
    (tmp_path / "project/backend.py").write_text(
        "import shutil\n"
        "def build_editable(directory, *args, **kwargs):\n"
        f"    shutil.copy({str(wheel)!r}, directory)\n"
        f"    return {wheel.name!r}"
    )
    with pytest.raises(ValueError, match=f"(?s)^Shop/Sync: requirements is .*{expected_message}"):
        bundle_layer(content)


@pytest.mark.parametrize(
    ("tag", "is_compatible"),
    [
        ("cp311-cp311-manylinux_2_17_aarch64", False),
        ("cp314-cp314-manylinux_2_17_x86_64", False),
        ("cp314-cp314-macosx_11_0_arm64", False),
        ("cp314-cp314-manylinux2014_aarch64", True),
        ("cp39-abi3-manylinux_2_28_aarch64", True),
        ("py3-none-any", True),
    ],
)
def test_code_with_packages_for_another_platform_is_rejected(tmp_path, tag, is_compatible):
    zipfile.ZipFile(build_wheel(tmp_path, name="native", tag=tag)).extractall(tmp_path / "code")
    stack, code = apps.create_stack(), lambda_.Code.from_asset(str(tmp_path / "code"))
    if is_compatible:
        assert apps.create_consumer(stack, code=code).function
    else:
        with pytest.raises(ValueError, match=f"native-1.0, which was built for {tag}.*pass as requirements"):
            apps.create_consumer(stack, code=code)
