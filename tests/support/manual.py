"""Extract the manual's examples and tables, so that tests can run and check them.

An example has a name after its language, as in ```python name=first-handler, which is not rendered.
"""

import os
import re
import shlex
import subprocess
import sys

from local.install import PROJECT_ROOT

PAGES = [
    *sorted(PROJECT_ROOT.glob("*.md")),
    PROJECT_ROOT / "examples/README.md",
    *sorted(PROJECT_ROOT.glob("docs/**/*.md")),
]


def iter_code_blocks():
    """Yield the page, the words of the info string, and the text of each fenced code block."""
    for page in PAGES:
        for info_string, text in re.findall(r"^ *```(.+?)\n(.*?)^ *```", page.read_text(), re.MULTILINE | re.DOTALL):
            yield page, info_string.split(), text


def read_example(name):
    (text,) = (text for _, info_string, text in iter_code_blocks() if f"name={name}" in info_string)
    return text


def find_example_line(name, substring):
    (line,) = (line for line in read_example(name).splitlines() if substring in line)
    return line


def resolve_make_command(line):
    """Return the command that the `make` command `line` runs, so that a test can control its pipes and signal it."""
    make, *arguments = shlex.split(line, comments=True)
    environment = {"PATH": os.environ["PATH"]}  # Without the flags of a make that runs these tests.
    recipe = subprocess.check_output([make, "--dry-run", *arguments], cwd=PROJECT_ROOT, env=environment, text=True)
    python, *python_arguments = shlex.split(recipe.splitlines()[-1])
    assert python.endswith("python")
    return [sys.executable, "-u", *python_arguments]


def read_table_cells(page, heading):
    """Return the first two cells of each table row in the section `heading` of `page`."""
    text = (PROJECT_ROOT / page).read_text()
    section = re.search(rf"^#+ {heading}\n(.*?)(?=^#+ |\Z)", text, re.MULTILINE | re.DOTALL)[1]
    rows = [line.split("|")[1:3] for line in section.splitlines() if line.startswith("| ")]
    return [(first.strip(), second.strip()) for first, second in rows]
