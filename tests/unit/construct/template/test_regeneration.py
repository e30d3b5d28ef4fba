"""Running the generator again: elsewhere, with a later version, and over an existing file."""

import json
import os
import shlex
import shutil
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest

import resilient_stream_runtime
from tests.support.generated_templates import FRAGMENT_OPTIONS, generate_template, run_generator, select_properties

pytestmark = pytest.mark.xdist_group("regenerated_templates")

COMMAND = Path(sys.executable).with_name("resilient-stream")
OPTIONS = f"{FRAGMENT_OPTIONS} --code-bucket code-bucket --no-enabled --max-record-age 2h"


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


@pytest.fixture(scope="module")
def original_path(tmp_path_factory):
    path, filters_path = (tmp_path_factory.mktemp("original") / name for name in ("consumer.json", "filters.json"))
    filters_path.write_text('{"dynamodb": {"Keys": {"id": {"S": ["it\'s $HOME é"]}}}}', "utf-8")
    run_generator(path, f"{OPTIONS} --filters {filters_path}")
    return path


@pytest.fixture
def path(original_path, tmp_path):
    """A copy of the original files."""
    return shutil.copytree(original_path.parent, tmp_path / "copy") / original_path.name


def test_the_recorded_command_writes_the_same_bytes_in_another_environment(original_path, tmp_path):
    metadata = json.loads(original_path.read_text())["Metadata"]["ResilientStreamConsumer"]
    assert metadata["Version"] == version("resilient-stream-consumer")
    cdk_context = json.dumps({"aws:cdk:enable-path-metadata": True, "@aws-cdk/aws-iam:minimizePolicies": True})
    environment = os.environ | {"TZ": "Asia/Tokyo", "PYTHONHASHSEED": "7", "CDK_CONTEXT_JSON": cdk_context}

    arguments = shlex.split(metadata["Command"])[1:]
    subprocess.run([COMMAND, *arguments], cwd=tmp_path, env=environment, umask=0o077, check=True)

    assert read_files(tmp_path) == read_files(original_path.parent)


def test_a_later_runtime_changes_only_the_code(path, tmp_path, monkeypatch):
    before = json.loads(path.read_text())
    package = shutil.copytree(Path(resilient_stream_runtime.__file__).parent, tmp_path / "resilient_stream_runtime")
    (package / "new_module.py").write_text("VERSION = 2\n")
    monkeypatch.setattr(resilient_stream_runtime, "__file__", str(package / "__init__.py"))
    _, _, options = before["Metadata"]["ResilientStreamConsumer"]["Command"].partition("consumer.json")

    after = generate_template(path, options)

    old_code, new_code = (
        [function.pop("Code") for function in select_properties(template, "AWS::Lambda::Function").values()]
        for template in (before, after)
    )
    assert all(old["S3Key"] != new["S3Key"] for old, new in zip(old_code, new_code, strict=True))
    assert after == before
    assert b"new_module.py" in path.with_name("consumer.runtime.zip").read_bytes()


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("--id Other", "would replace or remove ConsumerDeadLettersBucket"),
        ("--starting-position LATEST", "would replace or remove ConsumerMapping"),
        ("--start-time 2025-01-01T00:00Z", "would skip unread records"),
    ],
)
def test_options_that_would_lose_data_do_not_overwrite_the_template(original_path, path, options, expected):
    assert expected in run_generator(path, f"{OPTIONS} {options}", exit_code=2)
    assert read_files(path.parent) == read_files(original_path.parent)


def test_a_template_into_which_the_fragment_was_merged_is_not_overwritten(path):
    template = json.loads(path.read_text())
    template["Resources"]["Pager"] = {"Type": "AWS::SNS::Topic"}
    path.write_text(json.dumps(template))
    assert "is not a generated template" in run_generator(path, OPTIONS, exit_code=2)
    assert json.loads(path.read_text()) == template


def test_without_node_the_command_says_what_to_install(tmp_path):
    environment = {"PATH": str(tmp_path), "PYTHONPATH": os.pathsep.join(sys.path)}
    result = subprocess.run([COMMAND, "template", "--help"], env=environment, capture_output=True, text=True)
    assert result.returncode == 2
    assert "needs Node.js" in result.stderr


def test_the_main_help_lists_the_command_without_importing_the_cdk():
    environment = os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}
    result = subprocess.run([COMMAND, "--help"], env=environment, capture_output=True, text=True, check=True)
    assert "CloudFormation template" in result.stdout
    assert "commands.template" in result.stderr
    assert "jsii" not in result.stderr
