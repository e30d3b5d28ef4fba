"""Copies the reference app out of the checkout, with the commands in docs/reference-app.md."""

import os

from local.install import PROJECT_ROOT, run_subprocess
from tests.support.manual import read_example


def copy_reference_app(parent, install_with=None):
    """Copy the app under `parent`. `pip` installs into the interpreter `install_with`, and is a no-op without it."""
    pip = f"uv pip $@ --python '{install_with}' --constraints requirements-dev.txt" if install_with else ":"
    commands = read_example("copy-reference-app")
    # The commands run with `parent` as HOME, except uv, which needs the real HOME for its settings and cache.
    script = f"pip() {{ HOME='{os.environ['HOME']}' {pip}; }}\nHOME='{parent}'\n{commands}"
    run_subprocess("sh", "-ec", script, cwd=PROJECT_ROOT)
    return parent / "my-sync"
