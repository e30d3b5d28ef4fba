"""Run `resilient-stream` as a subprocess."""

import json
import shlex
import subprocess
import sys
from pathlib import Path

COMMAND = str(Path(sys.executable).with_name("resilient-stream"))


def run_command(environment, directory, line, *, exit_code=0, env=None, **options):
    """Return the output of `line`, parsed if it has --json. A variable whose value in `env` is None is unset."""
    variables = {name: value for name, value in (environment | (env or {})).items() if value is not None}
    options = {"stdin": subprocess.DEVNULL, **options}
    result = subprocess.run(
        [COMMAND, *shlex.split(line)], env=variables, cwd=directory, capture_output=True, text=True, **options
    )
    assert result.returncode == exit_code, result.stdout + result.stderr
    assert "Traceback" not in result.stderr
    return json.loads(result.stdout) if "--json" in line and result.stdout else result.stdout + result.stderr
