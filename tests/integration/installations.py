"""Builds the package from the working tree, installs it outside the checkout, and extracts an earlier release."""

import io
import shutil
import subprocess
import sys
import tarfile
import tomllib

import pytest

from local.install import PROJECT_ROOT, run_subprocess

RELEASE_COMMIT = "ac28632"  # 0.7.1

METADATA = tomllib.loads((PROJECT_ROOT / "pyproject.toml").read_text())["project"]


def get_minimum_version(name):
    """Return the minimum version of the dependency `name` that pyproject.toml allows."""
    requirements = [*METADATA["dependencies"], *METADATA["optional-dependencies"]["nag"]]
    [specifier] = [requirement for requirement in requirements if requirement.startswith(f"{name}>=")]
    return specifier.removeprefix(f"{name}>=").split(",")[0]


def create_virtual_environment(directory):
    """Create a virtual environment in `directory`, and return the path of its interpreter."""
    run_subprocess("uv", "venv", "--python", sys.executable, directory)
    return directory / "bin" / "python"


def install_in_virtual_environment(directory, *arguments):
    """Run `uv pip install` with `arguments` in a new virtual environment, and return the path of its interpreter."""
    python = create_virtual_environment(directory)
    run_subprocess("uv", "pip", "install", "--python", directory, *arguments, cwd=directory)
    return python


@pytest.fixture(scope="session")
def repository(tmp_path_factory):
    """A git repository with one commit, which has the working tree's current files."""
    directory = tmp_path_factory.mktemp("repository")
    for name in run_subprocess(
        "git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=PROJECT_ROOT
    ).split("\0"):
        if (PROJECT_ROOT / name).is_file():
            (directory / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(PROJECT_ROOT / name, directory / name)
    git = ("git", "-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false")
    for command in ("init",), ("add", "--all"), ("commit", "--no-verify", "--message=Snapshot"):
        run_subprocess(*git, *command, cwd=directory)
    return directory


@pytest.fixture(scope="session")
def distributions(repository, tmp_path_factory):
    """The sdist, and the wheel that is built from it."""
    directory = tmp_path_factory.mktemp("dist")
    run_subprocess(
        "uv", "build", "--no-build-isolation", "--python", sys.executable, "--out-dir", directory, cwd=repository
    )
    return next(directory.glob("*.tar.gz")), next(directory.glob("*.whl"))


@pytest.fixture(scope="session")
def wheel_python(distributions, tmp_path_factory):
    """The interpreter of an environment with the wheel, the minimum CDK version and the examples' test dependencies."""
    requirements = [f"{name}=={get_minimum_version(name)}" for name in ("aws-cdk-lib", "constructs", "cdk-nag")]
    requirements += ["pytest", "--requirements", PROJECT_ROOT / "examples/async_webhooks/requirements.txt"]
    return install_in_virtual_environment(tmp_path_factory.mktemp("wheel"), f"{distributions[1]}[nag]", *requirements)


@pytest.fixture
def release_directory(tmp_path):
    """A directory with the project's files at `RELEASE_COMMIT`."""
    archive = subprocess.run(["git", "archive", RELEASE_COMMIT], cwd=PROJECT_ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip(f"This clone does not have the commit {RELEASE_COMMIT}. Run `git fetch --unshallow`.")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as tar_file:
        tar_file.extractall(tmp_path / "release", filter="data")
    return tmp_path / "release"
