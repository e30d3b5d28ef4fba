"""Reads the settings that `pip install` would use. uv ignores them, and pip itself may not be installed."""

import configparser
import os
import sys
from pathlib import Path

from .uv_command import BundlingError

_UNIX_SYSTEM_PATH = Path("/etc/pip.conf")


def read_pip_settings() -> dict[str, str]:
    """Return the values by option name. `PIP_*` variables override `[install]`, which overrides `[global]`."""
    sections: dict[str, dict[str, str]] = {"global": {}, "install": {}}
    for path in _list_config_paths():
        parser = _parse_config_file(path)
        for section in sections.keys() & parser.sections():
            sections[section] |= {_normalize_name(name): value for name, value in parser.items(section)}
    variables = {_normalize_name(name[4:]): value for name, value in os.environ.items() if name.startswith("PIP_")}
    sources = (sections["global"], sections["install"], variables)
    return {name: value for source in sources for name, value in source.items() if value}


def _normalize_name(name: str) -> str:
    return name.lower().replace("_", "-").removeprefix("--")


def _parse_config_file(path: Path) -> configparser.RawConfigParser:
    parser = configparser.RawConfigParser()
    try:
        parser.read(path, encoding="locale")
    except (configparser.Error, UnicodeDecodeError) as error:
        # The error's own message quotes the line, which can hold credentials.
        raise BundlingError(
            f"but pip's configuration file {path} cannot be parsed ({type(error).__name__}). "
            "Run `pip config list` for details."
        ) from None
    return parser


def _list_config_paths() -> list[Path]:
    """In ascending order of precedence: system, user, virtual environment, `PIP_CONFIG_FILE`."""
    explicit_path = os.environ.get("PIP_CONFIG_FILE")
    if explicit_path == os.devnull:
        return []
    system_paths, user_paths = _list_platform_paths()
    site_path = Path(sys.prefix, "pip.ini" if sys.platform == "win32" else "pip.conf")
    if explicit_path and Path(explicit_path).exists():
        return [*system_paths, site_path, Path(explicit_path)]
    return [*system_paths, *user_paths, site_path]


def _list_platform_paths() -> tuple[list[Path], list[Path]]:
    """Return the system's configuration files and the user's."""
    home = Path.home()
    if sys.platform == "win32":
        system_path, user_path = (Path(os.environ[name], "pip/pip.ini") for name in ("PROGRAMDATA", "APPDATA"))
        return [system_path], [home / "pip/pip.ini", user_path]
    legacy_path = home / ".pip/pip.conf"
    if sys.platform == "darwin":
        support_directory = home / "Library/Application Support/pip"
        user_directory = support_directory if support_directory.is_dir() else home / ".config/pip"
        return [Path("/Library/Application Support/pip/pip.conf")], [legacy_path, user_directory / "pip.conf"]
    system_directories = (os.environ.get("XDG_CONFIG_DIRS") or "/etc/xdg").split(os.pathsep)
    system_paths = [Path(directory, "pip/pip.conf") for directory in system_directories]
    user_path = Path(os.environ.get("XDG_CONFIG_HOME") or home / ".config", "pip/pip.conf")
    return [*system_paths, _UNIX_SYSTEM_PATH], [legacy_path, user_path]
