import json
import time

import pytest

from local.emulator import Emulator


@pytest.fixture(scope="session")
def emulator():
    with Emulator() as server:
        yield server


@pytest.fixture
def tool_environment(emulator, tmp_path):
    """The environment in which the deployment tools call only the emulator, with no telemetry or update check."""
    home_directory = tmp_path / "home"
    (home_directory / ".aws-sam").mkdir(parents=True)
    # The SAM CLI has no switch for its update check, but skips it for a week after `lastVersionCheck`.
    (home_directory / ".aws-sam/metadata.json").write_text(json.dumps({"lastVersionCheck": time.time()}))
    # The CDK CLI would otherwise download its notices, and prompt for approval.
    (home_directory / ".cdk.json").write_text(json.dumps({"notices": False, "requireApproval": "never"}))
    return emulator.build_environment() | {
        "HOME": str(home_directory),
        "DOCKER_HOST": f"unix://{home_directory}/no-docker",
        "SAM_CLI_TELEMETRY": "0",
        "npm_config_offline": "true",
        "npm_config_update_notifier": "false",
    }
