import gc
import os
from pathlib import Path

import pytest

from local.environment import isolate_from_aws
from local.install import PROJECT_ROOT

# Set at import time, so that these also apply to test collection and to the Node.js process that aws_cdk starts.
isolate_from_aws()
os.environ["NODE_OPTIONS"] = f'--v8-pool-size=1 --require="{PROJECT_ROOT / "tests/support/quick_start.cjs"}"'
os.environ["NODE_COMPILE_CACHE"] = str(PROJECT_ROOT / ".build/node-cache")

SLOWEST_GROUP = "reference_app"
# Tests in these directories share few fixtures, so xdist can use them to balance the workers' load at the end.
UNGROUPED_DIRECTORIES = [
    Path(__file__).parent / name for name in ("behavior", "simulation", "unit/runtime", "unit/tools")
]


@pytest.fixture(scope="session")
def emulator():
    from local.emulator import Emulator  # It imports aws_cdk, which must start after the environment is set.

    with Emulator() as server:
        yield server


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Run each file's tests in one worker, because they share fixtures. Files that share servers declare a group."""
    for item in items:
        is_ungrouped = any(map(item.path.is_relative_to, UNGROUPED_DIRECTORIES))
        if not is_ungrouped and not item.get_closest_marker("xdist_group"):
            item.add_marker(pytest.mark.xdist_group(item.path.stem))
    items.sort(key=lambda item: SLOWEST_GROUP not in [mark.args[0] for mark in item.iter_markers("xdist_group")])


def pytest_collection_finish():
    """Exclude the millions of objects from imported libraries from every full garbage collection."""
    gc.freeze()
