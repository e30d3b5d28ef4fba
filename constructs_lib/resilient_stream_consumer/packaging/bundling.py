"""Installs a requirements file for Lambda's platform, without Docker."""

import csv
import functools
import hashlib
import json
import os
import re
import shutil
import stat
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from .package_sources import find_package_sources, normalize_package_name, validate_explicit_indexes
from .uv_command import BundlingError, run_uv_pip

# In a bundle: the packages that it has, at their versions.
PINS_FILE = "requirements.installed.txt"
# Beside a bundle in the cloud assembly: a file with the path of its requirements file.
SOURCE_PATH_SUFFIX = ".requirements-path"

_MAX_FILE_BYTES = 5_000_000
_MAX_UNZIPPED_BYTES = 250 * 1024 * 1024
# Bytecode can double a layer, and the function and its other layers count towards Lambda's limit too.
_MAX_BYTES_TO_COMPILE = 100 * 1024 * 1024

# These describe the installing machine and the source URL, which can hold credentials.
_INSTALLER_FILES = ("INSTALLER", "REQUESTED", "direct_url.json", "uv_cache.json")


def bundle_requirements(requirements: Path, *, python: str, platform: str, constraints: Path | None = None) -> Path:
    """Return a directory with a layer's content. Its name is a hash of that content.

    The packages are installed on every call, because a wheel or an index can change while the file does not. Only the
    bytecode is cached.
    """
    if not requirements.is_file():
        raise BundlingError(
            f"but there is no file {requirements.resolve()}. A relative path starts where the app is run."
        )
    if requirements.stat().st_size > _MAX_FILE_BYTES:
        raise BundlingError(f"but {requirements} has over {_MAX_FILE_BYTES:,} bytes. Name a requirements file.")
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "resilient-stream-consumer")
    cache.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=cache) as temporary_directory:
        layer = Path(temporary_directory, "layer")
        content_hashes = _install_requirements(requirements.resolve(), layer / "python", python, platform, constraints)
        if (size := _measure_size(layer)) > _MAX_UNZIPPED_BYTES:
            raise BundlingError(f"which installs {size // 2**20} MB, but Lambda allows 250. Use a container image.")
        compiler = find_interpreter(python) if size <= _MAX_BYTES_TO_COMPILE else None
        key = json.dumps([python, platform, bool(compiler), content_hashes], sort_keys=True)
        directory = cache / hashlib.sha256(key.encode()).hexdigest()[:32]
        if not directory.exists():
            pins = sorted("==".join(path.stem.split("-")) for path in layer.glob("python/*.dist-info"))
            (layer / PINS_FILE).write_text("\n".join(pins) + "\n")
            if compiler:
                _compile_bytecode(layer, compiler)
            with suppress(OSError):  # Another synthesis has finished the same bundle first.
                layer.rename(directory)
    return directory


@functools.cache
def find_interpreter(python: str) -> str | None:
    """Return the path of an installed CPython of version `python`. No other version can write its bytecode."""
    from uv import find_uv_bin

    if python == "{}.{}".format(*sys.version_info):
        return sys.executable
    command = [find_uv_bin(), "python", "find", "--no-project", "--no-python-downloads", f"cpython@{python}"]
    return subprocess.run(command, capture_output=True, text=True).stdout.strip() or None


def _compile_bytecode(layer: Path, interpreter: str) -> None:
    """Lambda cannot save bytecode, so without this every cold start compiles all that it imports."""
    # A zip file loses the timestamps that bytecode is usually checked against. Lambda unpacks a layer at /opt.
    options = ["-qq", "-j0", "--invalidation-mode=unchecked-hash", "-s", str(layer), "-p", "/opt"]
    # Some wheels have files that are not valid Python, such as templates. Those stay as they are.
    subprocess.run([interpreter, "-I", "-m", "compileall", *options, layer], capture_output=True)


def _measure_size(directory: Path) -> int:
    return sum(file.stat().st_size for file in directory.rglob("*"))


def _install_requirements(
    requirements: Path, target: Path, python: str, platform: str, constraints: Path | None
) -> dict[str, str]:
    """Install into `target`, and return the content's hashes. Every index order must give the same."""
    sources = find_package_sources(requirements)
    # --reinstall revalidates uv's cache. Unlike --refresh, it is allowed with UV_OFFLINE.
    arguments = ["install", "--quiet", "--reinstall", "--link-mode=copy", "--no-compile-bytecode", f"--target={target}"]
    arguments += [f"--python-version={python}", f"--python-platform={platform}"]
    arguments += [f"--constraints={constraints}"] if constraints else []
    results = []
    for option_lines in sources.list_search_orders():
        shutil.rmtree(target, ignore_errors=True)
        run_uv_pip(
            # The first file's indexes are searched first.
            [*arguments, *(["--requirements=-"] if option_lines else []), f"--requirements={requirements.name}"],
            directory=requirements.parent,
            environment=sources.environment | {"UV_NO_INSTALLER_METADATA": "0"},  # It shows editable installs.
            input_lines=option_lines,
            failure_message=f"which cannot be installed for Python {python} on {platform}. Each package needs a wheel "
            "for that. Build a wheel of one that has none, choose another version, runtime or architecture, or pass a "
            "layer of your own.",
        )
        _remove_machine_specific_files(target)
        results.append(_hash_entries(target))
    _validate_identical_results(results)
    package_names = {normalize_package_name(path.name.partition("-")[0]) for path in target.glob("*.dist-info")}
    if not package_names:
        raise BundlingError("which names no package. Add some, or omit requirements.")
    validate_explicit_indexes(requirements, package_names, sources)
    return results[0]


def _validate_identical_results(results: Sequence[dict[str, str]]) -> None:
    names = {name for result in results for name in result}
    if conflicts := sorted(name for name in names if len({result.get(name) for result in results}) > 1):
        raise BundlingError(
            f"but the configured indexes have different files for {', '.join(conflicts)}. Pin a version that is the "
            "same on all of them, name the wheel by its URL, or configure only one index."
        )


def _remove_machine_specific_files(target: Path) -> None:
    shutil.rmtree(target / "bin", ignore_errors=True)  # Its scripts name this machine's Python.
    (target / ".lock").unlink(missing_ok=True)
    for metadata in target.glob("*.dist-info"):
        origin = metadata / "direct_url.json"
        if origin.exists() and "dir_info" in json.loads(origin.read_bytes()):
            raise BundlingError(f"but {metadata.stem} is a directory. Build a wheel of it, or put it with the code.")
        for name in _INSTALLER_FILES:
            (metadata / name).unlink(missing_ok=True)
        record = metadata / "RECORD"
        rows = sorted(csv.reader(record.read_text(encoding="utf-8").splitlines()))
        with record.open("w", encoding="utf-8", newline="") as file:
            csv.writer(file, lineterminator="\n").writerows(row for row in rows if (target / row[0]).is_file())


def _hash_entries(target: Path) -> dict[str, str]:
    """Return a hash for each top-level name. It covers the files themselves, because uv does not verify RECORD."""
    digests: dict[str, Any] = defaultdict(hashlib.sha256)
    for path in sorted(filter(Path.is_file, target.rglob("*"))):
        relative_path = path.relative_to(target)
        is_executable = bool(path.stat().st_mode & stat.S_IXUSR)
        description = f"{relative_path.as_posix()} {is_executable} {hashlib.sha256(path.read_bytes()).hexdigest()}\n"
        digests[re.split(r"[-.]", relative_path.parts[0])[0]].update(description.encode())
    return {name: digest.hexdigest() for name, digest in digests.items()}
