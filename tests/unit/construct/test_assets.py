"""The runtime's assets depend on its source and nothing else."""

import os
import shutil
import stat
import subprocess
import sys
from pathlib import Path

import pytest

import resilient_stream_runtime
from local.install import PROJECT_ROOT
from tests.support import apps
from tests.unit.construct.package_index import build_wheel


@pytest.fixture
def install_package(tmp_path, monkeypatch):
    """A function that installs a clean copy of the runtime in the directory `name`."""
    original = Path(resilient_stream_runtime.__file__).parent

    def install(name):
        copy = shutil.copytree(original, tmp_path / name / original.name, ignore=shutil.ignore_patterns("__pycache__"))
        monkeypatch.setattr(resilient_stream_runtime, "__file__", str(copy / "__init__.py"))
        return copy

    return install


def synthesize_assets():
    """The directories of the layer and of the replay function's code."""
    stack = apps.create_stack()
    consumer = apps.create_consumer(stack)
    synthesized = apps.SynthesizedStack(stack)
    [layer] = synthesized.find_by_type("Lambda::LayerVersion").values()
    keys = layer["Content"]["S3Key"], synthesized[consumer.replay_function]["Code"]["S3Key"]
    return [Path(stack.node.root.outdir) / f"asset.{key.removesuffix('.zip')}" for key in keys]


def test_asset_hashes_depend_on_the_source_but_not_on_its_path_or_other_files(install_package):
    install_package("clean")
    clean = [asset.name for asset in synthesize_assets()]
    cluttered = install_package("cluttered")
    (cluttered / "__pycache__").mkdir()
    for name in "__pycache__/clock.cpython-311.pyc", ".DS_Store", "clock.py.orig":
        (cluttered / name).write_text("not source")
    os.utime(cluttered / "clock.py", (0, 0))
    assert [asset.name for asset in synthesize_assets()] == clean
    with (install_package("edited") / "model" / "values.py").open("a") as source:
        source.write("# edited\n")
    assert not {asset.name for asset in synthesize_assets()} & set(clean)


def test_assets_contain_the_package_with_files_that_any_user_can_read(install_package):
    for source in install_package("private").rglob("*.py"):
        source.chmod(0o600)
    layer, code = synthesize_assets()
    for root in layer / "python", code:
        assert (root / "resilient_stream_runtime" / "handler" / "change.py").stat().st_mode & 0o444 == 0o444
    assert (code / "resilient_stream_runtime" / "replay" / "intake" / "ingester.py").exists()


def test_under_umask_077_every_asset_has_the_modes_644_and_755(tmp_path):
    """In a new process, because the Node.js process that stages assets inherits its umask when it starts."""
    wheel = build_wheel(tmp_path, executable="tool")
    (tmp_path / "requirements.txt").write_text(f"--no-index\n{wheel}")
    script = (
        "from aws_cdk import App, Stack, aws_lambda\n"
        "from tests.support import apps\n"
        f"stack = Stack(App(outdir={str(tmp_path / 'out')!r}), 'Shop')\n"
        f"runtime = aws_lambda.Runtime.PYTHON_3_{sys.version_info.minor}\n"
        f"apps.create_consumer(stack, runtime=runtime, requirements={str(tmp_path / 'requirements.txt')!r})"
    )
    environment = os.environ | {"XDG_CACHE_HOME": str(tmp_path / "cache")}

    subprocess.run([sys.executable, "-B", "-c", script], cwd=PROJECT_ROOT, env=environment, umask=0o077, check=True)

    directories = [path for path in (tmp_path / "out").glob("asset.*") if path.is_dir()]
    paths = [path for directory in directories for path in (directory, *directory.rglob("*"))]
    assert len(directories) == 3
    assert {"tool", "__pycache__", "ingester.py"} <= {path.name for path in paths}
    expected_modes = {path: 0o755 if path.is_dir() or path.name == "tool" else 0o644 for path in paths}
    assert {path: stat.S_IMODE(path.stat().st_mode) for path in paths} == expected_modes


def test_the_layer_imports_its_public_modules_and_excludes_the_store():
    layer, _ = synthesize_assets()
    script = "import resilient_stream_runtime.resync, resilient_stream_runtime.aws.clients as c; print(c.__file__)"
    module_path = subprocess.check_output([sys.executable, "-B", "-c", script], cwd=layer / "python", text=True)
    assert module_path.startswith(str(layer))
    assert {path.name for path in layer.glob("python/*/*") if path.is_dir()} == {"aws", "handler", "model"}
    assert {path.name for path in layer.glob("python/*/aws/*")} == {"__init__.py", "clients.py"}
