"""Mutation testing of the relay, the dispatcher, the store and replay: `make mutants`.

mutmut mutates a copy in .build/mutants, where the survivors are listed too. To run a subset, pass patterns of
mutant names, as in `make mutants ARGS="'*.store.*'"`.
"""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

from tests.mutant_runner import RESULTS_FILE
from tests.support.stacks import synthesize_templates

PROJECT_DIRECTORY = Path(__file__).parents[1]
WORK_DIRECTORY = PROJECT_DIRECTORY / ".build" / "mutants"
MUTANTS_DIRECTORY = WORK_DIRECTORY / "mutants"
MIN_SCORE = 0.9

PYTEST_OPTIONS = [
    "-m",
    "not slow",
    "--tb=no",
    *(f"-pno:{name}" for name in ("cacheprovider", "anyio", "hypothesispytest")),
]
TEST_PATHS = [
    "tests/simulation/test_races.py",
    "tests/simulation/test_operator_races.py",
    "tests/simulation/test_seeds.py",
    "tests/unit/runtime",
    "--ignore=tests/unit/runtime/handler/test_decorators.py",
    "--ignore=tests/unit/runtime/handler/test_powertools.py",
    "tests/behavior/test_synthetic_records.py",
    "tests/behavior/test_ordering.py",
]

CONFIGURATION = f"""
[tool.mutmut]
source_paths = ["src"]
only_mutate = [
    "*/relay/*",
    "*/dispatch/*",
    "*/store/*",
    "*/replay/*",
    "*/model/record.py",
    "*/aws/dynamodb.py",
    "*/aws/function.py",
    "*/aws/streams.py",
]
# The entry points and the other AWS adapters are tested as deployed functions, where mutmut cannot enable a mutant.
do_not_mutate = ["*/relay/entry.py", "*/replay/entry.py"]
# A mutated field name is always detected, and the text of a message does not have to be.
disable_mutation_types = ["string.wrap", "string.lower", "string.upper"]
pytest_add_cli_args = {json.dumps(PYTEST_OPTIONS)}
pytest_add_cli_args_test_selection = {json.dumps(TEST_PATHS)}
track_dependencies = false
use_git_change_detection = false

[tool.pytest.ini_options]
pythonpath = ["."]
markers = ["slow", "xdist_group"]
"""


def prepare_work_directory():
    shutil.rmtree(WORK_DIRECTORY, ignore_errors=True)
    for name, source in (("src/resilient_stream_runtime", "lambda/resilient_stream_runtime"), ("tests", "tests")):
        shutil.copytree(PROJECT_DIRECTORY / source, WORK_DIRECTORY / name, ignore=shutil.ignore_patterns("__pycache__"))
    (WORK_DIRECTORY / "tests/support/template.json").write_text(json.dumps(synthesize_templates()[0]))
    (WORK_DIRECTORY / "pyproject.toml").write_text(CONFIGURATION)


def run_module(directory, *arguments):
    import_paths = [directory / "src", directory, PROJECT_DIRECTORY]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, import_paths))}
    subprocess.run([sys.executable, "-m", *arguments], cwd=directory, env=environment, check=True)


def main():
    prepare_work_directory()
    # To run one mutant, mutmut generates all of them, and records which tests cover each function.
    run_module(WORK_DIRECTORY, "mutmut", "run", "*.x_create_token__mutmut_1")
    patterns = [f"--mutants={pattern}" for pattern in sys.argv[1:]]
    run_module(MUTANTS_DIRECTORY, "pytest", "-q", "-p", "tests.mutant_runner", *patterns, *PYTEST_OPTIONS, *TEST_PATHS)
    killers = dict(map(json.loads, (MUTANTS_DIRECTORY / RESULTS_FILE).read_text().splitlines()))
    survivors = sorted(name for name, killer in killers.items() if killer is None)
    (WORK_DIRECTORY / "survivors.txt").write_text("".join(f"{name}\n" for name in survivors))
    score = 1 - len(survivors) / len(killers)
    print(f"{len(killers):,} mutants, {len(survivors):,} survivors, {score:.1%} detected.")
    print("The survivors are in .build/mutants/survivors.txt. In that directory, `mutmut show NAME` prints one.")
    return score < MIN_SCORE


if __name__ == "__main__":
    sys.exit(main())
