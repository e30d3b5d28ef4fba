"""Combines the package sources of a requirements file, of pip's settings and of uv's into options for uv."""

import os
import re
import tomllib
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit
from urllib.request import url2pathname

from .pip_config import read_pip_settings
from .uv_command import BundlingError, redact_credentials, run_uv_pip

_PIP_TRUE_VALUES = ("y", "yes", "t", "true", "on", "1")
_UV_VARIABLES_BY_PIP_OPTION = {
    "cert": "SSL_CERT_FILE",
    "client-cert": "SSL_CLIENT_CERT",
    "trusted-host": "UV_INSECURE_HOST",
}


class _Indexes(NamedTuple):
    default: str | None
    extras: list[str]


@dataclass(frozen=True)
class PackageSources:
    """`index_groups` have no priority among them. `option_lines` are in the format of a requirements file."""

    index_groups: list[list[str]]
    option_lines: list[str]
    environment: dict[str, str]

    @property
    def index_urls(self) -> list[str]:
        return [url for group in self.index_groups for url in group]

    def list_search_orders(self) -> list[list[str]]:
        """Return one list of option lines for each group of indexes, with that group first.

        uv takes a package from the first index that has it, and no setting identifies the private index.
        """
        orders = [dict.fromkeys([*group, *self.index_urls]) for group in self.index_groups] or [{}]
        return [[*(f"--extra-index-url {url}" for url in order), *self.option_lines] for order in orders]


def find_package_sources(requirements: Path) -> PackageSources:
    pip_settings = read_pip_settings()
    environment = dict(os.environ)
    for option, variable in _UV_VARIABLES_BY_PIP_OPTION.items():
        if value := pip_settings.get(option):
            environment.setdefault(variable, " ".join(value.splitlines()).strip())
    if requirements.match("pylock*.toml"):  # It has the URL of each wheel, and uv accepts no options beside it.
        return PackageSources([], [], environment)
    find_links = _parse_locations(pip_settings, "find-links")
    _validate_local_sources(find_links)
    option_lines = [f"--find-links {url}" for url in find_links]
    if pip_settings.get("no-index", "").lower() in _PIP_TRUE_VALUES:
        return PackageSources([], [*option_lines, "--no-index"], environment)

    file_indexes, uv_indexes = _read_file_and_uv_indexes(requirements, environment)
    pip_indexes = _Indexes(None, [])
    if not file_indexes.default:  # In pip, a file's --index-url replaces every configured index.
        default_urls = _parse_locations(pip_settings, "index-url")
        pip_indexes = _Indexes(next(iter(default_urls), None), _parse_locations(pip_settings, "extra-index-url"))
    if pip_indexes.default and not uv_indexes.default:
        environment["UV_DEFAULT_INDEX"] = pip_indexes.default

    default_urls = [indexes.default for indexes in (file_indexes, pip_indexes, uv_indexes) if indexes.default]
    index_urls = list(dict.fromkeys([*default_urls, *file_indexes.extras, *pip_indexes.extras]))
    _validate_local_sources([*index_urls, *uv_indexes.extras])

    # pip's additional local directories are wheel caches, searched in their configured order.
    directories = [url for url in pip_indexes.extras if not _is_remote(url)]
    index_groups = [[url] for url in index_urls if url not in directories] + ([directories] if directories else [])
    # With no default index configured, uv also searches the public one.
    remote_count = sum(map(_is_remote, {*index_urls, *uv_indexes.extras})) + (not default_urls)
    if directories and remote_count <= 1:
        # As in pip, a directory that lacks a version does not hide the only remote index.
        environment.setdefault("UV_INDEX_STRATEGY", "unsafe-first-match")
    return PackageSources(index_groups, option_lines, environment)


def validate_explicit_indexes(requirements: Path, package_names: Collection[str], sources: PackageSources) -> None:
    """Reject a package that the project assigns to an index which `uv pip install` does not search."""
    candidates = (directory / "pyproject.toml" for directory in requirements.parents)
    project_path = next(filter(Path.is_file, candidates), None)
    if project_path is None or project_path == requirements:
        return
    try:
        settings = tomllib.loads(project_path.read_text(encoding="utf-8-sig")).get("tool", {}).get("uv", {})
    except ValueError as error:
        raise BundlingError(f"but {project_path}, which can name an index, cannot be parsed: {error}") from None
    searched_locations = set(map(_strip_credentials, sources.index_urls))
    skipped_indexes = {
        index.get("name")
        for index in settings.get("index", [])
        if index.get("explicit") and _strip_credentials(index["url"]) not in searched_locations
    }
    for name, assigned in settings.get("sources", {}).items():
        for source in assigned if isinstance(assigned, list) else [assigned]:
            if normalize_package_name(name) in package_names and source.get("index", "") in skipped_indexes:
                raise BundlingError(
                    f"but {project_path} assigns {name} to the explicit index {source['index']!r}, which uv does not "
                    "search for a requirements file. Add that index's URL to the file with --extra-index-url."
                )


def normalize_package_name(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()


def _read_file_and_uv_indexes(requirements: Path, environment: Mapping[str, str]) -> tuple[_Indexes, _Indexes]:
    """Return the indexes that the file names, and those that uv's settings name. `default` is never the public one."""
    isolated = {name: value for name, value in environment.items() if not re.match(r"UV_(\w*INDEX|CONFIG_FILE)", name)}
    isolated["UV_NO_CONFIG"] = "1"
    public_url = _query_indexes(requirements.parent, isolated).default
    # As overrides, the file and its includes are parsed but nothing is resolved. That option accepts no TOML file.
    file_arguments = [] if requirements.suffix == ".toml" else [f"--overrides={requirements.name}"]
    file_indexes, uv_indexes = (
        indexes._replace(default=None) if indexes.default == public_url else indexes
        for indexes in (
            _query_indexes(requirements.parent, isolated, *file_arguments),
            _query_indexes(requirements.parent, environment),
        )
    )
    return file_indexes, uv_indexes


def _query_indexes(directory: Path, environment: Mapping[str, str], *arguments: str) -> _Indexes:
    """Query uv, so that its own parser interprets the settings."""
    output = run_uv_pip(
        ["compile", "-", "--emit-index-url", "--no-header", *arguments],
        directory=directory,
        environment=environment,
        failure_message="which uv cannot read.",
    )
    default_urls = re.findall(r"^--index-url (.+)", output, re.MULTILINE)
    return _Indexes(next(iter(default_urls), None), re.findall(r"^--extra-index-url (.+)", output, re.MULTILINE))


def _parse_locations(pip_settings: Mapping[str, str], option: str) -> list[str]:
    """Return the option's values as URLs, because uv runs in another directory than the app."""
    return [
        location if _is_remote(location) else _parse_path(location).expanduser().resolve().as_uri()
        for location in pip_settings.get(option, "").split()
    ]


def _parse_path(location: str) -> Path:
    return Path(url2pathname(urlsplit(location).path) if location.startswith("file:") else location)


def _validate_local_sources(locations: Iterable[str]) -> None:
    """uv would skip a missing index, and take a public package of the same name."""
    for location in locations:
        path = _parse_path(os.path.expandvars(location))
        if path.is_absolute() and not path.exists():
            raise BundlingError(
                f"but a package index or find-links setting names {redact_credentials(str(path))}, which does not "
                "exist. Correct or remove it in the file, in pip's settings or in uv's."
            )


def _is_remote(url: str) -> bool:
    """uv reports an index as it was written, so a variable in it counts as remote."""
    return url.lower().startswith(("http://", "https://", "${"))


def _strip_credentials(url: str) -> str:
    return re.sub(r"://.*@", "://", url).rstrip("/")
