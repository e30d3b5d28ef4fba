"""Installs the programs of the local deployment under .build/, each on first use."""

from __future__ import annotations

import asyncio
import fcntl
import hashlib
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Callable, Mapping
from pathlib import Path

PROJECT_ROOT = Path(__file__).resolve().parents[1]
_TOOLS_DIRECTORY = PROJECT_ROOT / ".build" / "tools"
VENV_BIN = Path(sys.executable).parent

_CDK_CLI_SPEC = "aws-cdk@2.1152.0"
_UNMARSHALL_SPEC = "@aws-sdk/util-dynamodb@3.996.10"
_POWERTOOLS_BATCH_SPEC = "@aws-lambda-powertools/batch@2.35.0"
_OPENSEARCH_SPEC = "opensearch==2.19.1"
# OpenSearch 2 needs the security manager, which Java 24 removed.
_OPENSEARCH_JAVA_VERSIONS = range(11, 24)
_EMULATOR_REQUIREMENTS = Path(__file__).with_name("emulator-requirements.txt")
_SAM_CLI_REQUIREMENTS = Path(__file__).with_name("sam-requirements.txt")


class LocalError(Exception):
    """A local installation, server or deployment failed. The message is sufficient without a traceback."""


def build_search_path() -> str:
    """Return PATH prefixed with `VENV_BIN`, which contains Python and a current Node.js."""
    return f"{VENV_BIN}{os.pathsep}{os.environ['PATH']}"


def run_subprocess(*command: str | Path, cwd: Path | None = None, env: Mapping[str, str] | None = None) -> str:
    """Run `command` and return its stdout and stderr. On a nonzero exit code, raise `LocalError` with that output."""
    result = subprocess.run(
        command,
        cwd=cwd,
        env={**(os.environ if env is None else env), "PATH": build_search_path()},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    if result.returncode:
        raise LocalError(f"`{' '.join(map(str, command))}` failed with exit code {result.returncode}:\n{result.stdout}")
    return result.stdout


def install_emulator() -> Path:
    """Install ministack and return its interpreter. It needs a separate environment because it pins botocore."""
    return _install_python_packages("ministack", _EMULATOR_REQUIREMENTS) / "python"


def install_sam_cli() -> Path:
    return _install_python_packages("sam", _SAM_CLI_REQUIREMENTS) / "sam"


def install_npm_project(package_json: Path) -> Path:
    """Install the dependencies in `package_json`. Return the directory that has node_modules and the lock file."""

    def install(prefix: Path) -> None:
        shutil.copy(package_json, prefix)
        run_subprocess("npm", "install", "--no-audit", "--no-update-notifier", "--include=dev", cwd=prefix)

    return _install_once(package_json.parent.name, package_json.read_text(), install)


def install_cdk_cli() -> Path:
    return _install_npm_package("cdk", _CDK_CLI_SPEC) / ".bin" / "cdk"


def install_unmarshall() -> Path:
    """Return a node_modules directory with the AWS SDK's `unmarshall`, which Lambda's Node.js runtime includes."""
    return _install_npm_package("unmarshall", _UNMARSHALL_SPEC, "--legacy-peer-deps")


def install_powertools_batch() -> Path:
    """Return a node_modules directory with the batch utility of Powertools for TypeScript, which the tests run."""
    return _install_npm_package("powertools-batch", _POWERTOOLS_BATCH_SPEC)


def install_opensearch() -> Path:
    prefix = _install_once(
        "opensearch",
        _OPENSEARCH_SPEC,
        lambda prefix: _install_conda_package(prefix, _OPENSEARCH_SPEC, with_dependencies=False),
    )
    return prefix / "libexec" / "opensearch"


def find_or_install_java() -> Path:
    """Return the home of the Java on PATH if OpenSearch supports its version, or else install conda-forge's."""
    if java := shutil.which("java"):
        # The exit code is ignored: macOS has a `java` stub that fails when no JDK is installed.
        result = subprocess.run([java, "-XshowSettings:properties", "-version"], capture_output=True, text=True)
        properties = dict(re.findall(r"java\.(home|specification\.version) = (.+)", result.stderr))
        if properties and float(properties["specification.version"]) in _OPENSEARCH_JAVA_VERSIONS:
            return Path(properties["home"])
    return _install_once("java", "21", lambda prefix: _install_conda_package(prefix, "openjdk=21")) / "lib" / "jvm"


def find_or_install_cache_server() -> Path:
    """Return the Valkey or Redis on PATH, or else install conda-forge's Valkey or the distribution's Redis."""
    if executable := shutil.which("valkey-server") or shutil.which("redis-server"):
        return Path(executable)

    def install(prefix: Path) -> None:
        try:
            _install_conda_package(prefix, "valkey-server")
        except LocalError:
            if not shutil.which("apt-get"):
                raise
            _unpack_debian_redis(prefix)

    return _install_once("cache", "", install) / "bin" / "valkey-server"


def install_python(version: str) -> Path:
    """Install Python `version`, such as "3.14", and return its interpreter."""
    prefix = _install_once(f"python{version}", "", lambda prefix: _install_conda_package(prefix, f"python={version}"))
    return prefix / "bin" / "python"


def _install_once(name: str, version: str, install: Callable[[Path], object]) -> Path:
    """Run `install` once per `name` and `version`, and return the installation directory.

    A file lock serializes concurrent processes. An interrupted installation is repeated.
    """
    prefix = _TOOLS_DIRECTORY / f"{name}-{hashlib.sha256(version.encode()).hexdigest()[:8]}"
    marker_file = prefix / ".installed"
    _TOOLS_DIRECTORY.mkdir(parents=True, exist_ok=True)
    with (_TOOLS_DIRECTORY / f"{name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not marker_file.exists():
            print(f"Installing {name} in {_TOOLS_DIRECTORY.relative_to(PROJECT_ROOT)}", file=sys.stderr)
            shutil.rmtree(prefix, ignore_errors=True)
            prefix.mkdir()
            install(prefix)
            marker_file.touch()
    return prefix


def _install_python_packages(name: str, requirements: Path) -> Path:
    """Install `requirements` in a new virtual environment and return its bin directory."""

    def install(prefix: Path) -> None:
        run_subprocess("uv", "venv", "--python", sys.executable, prefix)
        run_subprocess("uv", "pip", "install", "--python", prefix, "-r", requirements)

    return _install_once(name, sys.version + requirements.read_text(), install) / "bin"


def _install_npm_package(name: str, spec: str, *options: str) -> Path:
    """Install `spec` and return its node_modules directory."""

    def install(prefix: Path) -> None:
        run_subprocess("npm", "install", "--no-audit", *options, "--prefix", prefix, spec)

    return _install_once(name, spec, install) / "node_modules"


def _install_conda_package(prefix: Path, spec: str, *, with_dependencies: bool = True) -> None:
    import rattler
    from rattler.exceptions import GatewayError, SolverError

    async def install() -> None:
        if with_dependencies:
            records = await rattler.solve(["conda-forge"], [spec], virtual_packages=rattler.VirtualPackage.detect())
        else:
            [builds] = await rattler.Gateway().query(["conda-forge"], ["noarch"], [spec], recursive=False)
            records = [max(builds)]
        await rattler.install(records, prefix, show_progress=False)

    try:
        asyncio.run(install())
    except (GatewayError, SolverError) as error:
        raise LocalError(f"Cannot install {spec} from conda-forge; install it and put it on PATH. {error}") from error


def _unpack_debian_redis(prefix: Path) -> None:
    # Unpack with private package lists, because installing would require root and start a system service.
    apt = ("apt-get", "-o", f"Dir::State::Lists={prefix / 'lists'}", "-o", f"Dir::Cache={prefix / 'cache'}")
    for directory in ("lists/partial", "cache", "bin"):
        (prefix / directory).mkdir(parents=True)
    run_subprocess(*apt, "update")
    run_subprocess(*apt, "download", "redis-server", "redis-tools", "libatomic1", "libjemalloc2", "liblzf1", cwd=prefix)
    for package in prefix.glob("*.deb"):
        run_subprocess("dpkg", "--extract", package, prefix)
    shutil.rmtree(prefix / "lists")
    [library] = prefix.glob("usr/lib/*/libjemalloc.so.2")
    launcher = prefix / "bin" / "valkey-server"
    launcher.write_text(
        '#!/bin/sh\nprefix=$(dirname "$0")/..\n'
        f'LD_LIBRARY_PATH="$prefix/{library.parent.relative_to(prefix)}" exec "$prefix/usr/bin/redis-server" "$@"\n'
    )
    launcher.chmod(0o755)
