"""Runs `uv pip`, and keeps index credentials out of its command line and its errors."""

import re
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path


class BundlingError(Exception):
    """The message continues the sentence "requirements is <path>, "."""


def run_uv_pip(
    arguments: Sequence[str],
    *,
    directory: Path,
    environment: Mapping[str, str],
    failure_message: str,
    input_lines: Sequence[str] = (),
) -> str:
    """Return uv's standard output. A URL can hold credentials, so it belongs in `input_lines` or `environment`."""
    from uv import find_uv_bin

    result = subprocess.run(
        [find_uv_bin(), "pip", *arguments, "--only-binary=:all:", f"--python={sys.executable}", "--color=never"],
        cwd=directory,
        env={**environment, "UV_NO_WRAP": "1"},  # A URL that is split across lines could not be redacted.
        input="\n".join(input_lines),
        capture_output=True,
        encoding="utf-8",
        errors="replace",
    )
    if result.returncode:
        # Warnings come first, and one of them is about the empty standard input.
        report = result.stderr[max(result.stderr.find("error:"), 0) :].strip()
        raise BundlingError(f"{failure_message} uv reported:\n{redact_credentials(report)}")
    return result.stdout


def redact_credentials(text: str) -> str:
    """Keep only the scheme and host of each HTTP URL, because some indexes take a token in the path or the query."""
    text = re.sub(r"(https?://)(?:[^`\n]*@)?([^\s`/?)]*)[^\s`)]*", r"\1\2/***", text)
    return re.sub(r"[^\s`/]+:[^\s`/]+@", "***@", text)
