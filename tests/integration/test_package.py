"""The package works when it is installed outside the checkout, on the oldest and the pinned dependencies."""

import json
import sys
import tarfile
import zipfile

import pytest

from local.consumer import DeployedConsumer
from local.install import PROJECT_ROOT, install_cdk_cli, run_subprocess
from tests.integration.app_copy import copy_reference_app
from tests.integration.installations import (
    create_virtual_environment,
    get_minimum_version,
    install_in_virtual_environment,
)
from tests.support.manual import read_example

pytestmark = pytest.mark.xdist_group("installed_package")

PACKAGES = {"resilient_stream_consumer", "resilient_stream_rules", "resilient_stream_runtime", "resilient_stream_tools"}

APP_SOURCE = """
import sys

import aws_cdk as cdk
from aws_cdk import aws_dynamodb as dynamodb, aws_lambda as lambda_

import resilient_stream_consumer as library

assert library.__file__.startswith(sys.prefix), library.__file__
app = cdk.App()
library.ResilientStreamConsumer(
    cdk.Stack(app, sys.argv[1]),
    "Sync",
    partition_key=dynamodb.Attribute(name="id", type=dynamodb.AttributeType.STRING),
    code=lambda_.Code.from_asset("handlers"),
    handler="sync.handler",
    delivery=library.Delivery.LATEST_STATE,
)
app.synth()
"""

HANDLER_SOURCE = """
from resilient_stream_runtime import PoisonRecord, record_handler

@record_handler
def handler(change):
    if "price" not in change.new:
        raise PoisonRecord("no price")
"""

SYNTHESIZE_ALL_SCRIPT = """
from importlib.metadata import version

from aws_cdk import App, Stack

from tests.support.configurations import CONFIGURATIONS
from tests.support.nag_findings import list_consumer_findings

for name, build in CONFIGURATIONS.items():
    app = App()
    build(Stack(app, "Shop"))
    app.synth()
    assert not (findings := list_consumer_findings(app)), (name, findings)
print("aws-cdk-lib", version("aws-cdk-lib"))
"""


@pytest.fixture(scope="module")
def from_git(repository, tmp_path_factory):
    """An installation without the `nag` extra, and so without cdk-nag."""
    pins = PROJECT_ROOT / "requirements-dev.txt"
    return install_in_virtual_environment(
        tmp_path_factory.mktemp("git"), f"git+{repository.as_uri()}", "--constraints", pins
    )


@pytest.fixture
def project_directory(tmp_path):
    (tmp_path / "app.py").write_text(APP_SOURCE)
    (tmp_path / "handlers").mkdir()
    (tmp_path / "handlers" / "sync.py").write_text(HANDLER_SOURCE)
    return tmp_path


def test_the_distributions_contain_the_typed_library_and_not_the_reference_app(distributions):
    sdist, wheel = distributions
    with zipfile.ZipFile(wheel) as archive:
        names = archive.namelist()
    assert {name.split("/")[0] for name in names if ".dist-info/" not in name} == PACKAGES
    assert {f"{package}/py.typed" for package in PACKAGES} <= set(names)
    with tarfile.open(sdist) as archive:
        names += archive.getnames()
    assert not [name for name in names if "search_sync" in name or "__pycache__" in name]


@pytest.mark.parametrize(("installation", "stack"), [("wheel_python", "FromWheel"), ("from_git", "FromGit")])
def test_a_new_app_deploys_parks_a_bad_item_and_replays_it(request, emulator, project_directory, installation, stack):
    python = request.getfixturevalue(installation)
    emulator.deploy(f"'{python}' app.py {stack}", cwd=project_directory)
    consumer = DeployedConsumer(emulator, stack)

    def put_item(item_id, **attributes):
        item = {"id": {"S": item_id}, **attributes}
        emulator.get_client("dynamodb").put_item(TableName=consumer.settings.table, Item=item)

    put_item("bad")
    put_item("good", price={"N": "1"})
    consumer.poll()
    assert [summary.item_id for summary in consumer.list_summaries()] == ["bad"]
    put_item("bad", price={"N": "2"})
    assert consumer.replay_all() == []
    assert "replay" in run_subprocess(python.with_name("resilient-stream"), "--help", cwd=project_directory)


def test_wheel_and_git_installations_build_identical_assets_with_only_node_on_path(
    wheel_python, from_git, project_directory
):
    bin_directory = project_directory / "bin"
    bin_directory.mkdir()
    (bin_directory / "node").symlink_to(run_subprocess("node", "--print", "process.execPath").strip())

    def get_asset_hashes(python):
        output_directory = project_directory / python.parent.parent.name
        run_subprocess(
            "env",
            f"PATH={bin_directory}",
            f"CDK_OUTDIR={output_directory}",
            python,
            "app.py",
            "Shop",
            cwd=project_directory,
        )
        files = json.loads((output_directory / "Shop.assets.json").read_text())["files"]
        return {key for key, asset in files.items() if asset["source"]["packaging"] == "zip"}

    assert len(wheel_hashes := get_asset_hashes(wheel_python)) == 3
    assert get_asset_hashes(from_git) == wheel_hashes


def test_every_configuration_works_on_the_oldest_declared_cdk(wheel_python):
    assert f"aws-cdk-lib {get_minimum_version('aws-cdk-lib')}" in run_subprocess(
        wheel_python, "-c", SYNTHESIZE_ALL_SCRIPT, cwd=PROJECT_ROOT
    )


def test_the_decorators_work_when_installed_without_dependencies(distributions, project_directory, tmp_path_factory):
    python = install_in_virtual_environment(tmp_path_factory.mktemp("image"), "--no-deps", distributions[1])
    script = "import sync; print(sync.handler({'Records': []}))"
    assert (
        run_subprocess(python, "-c", script, cwd=project_directory / "handlers").strip() == "{'batchItemFailures': []}"
    )


def test_a_copy_of_the_reference_app_synthesizes_outside_the_checkout(tmp_path):
    python = create_virtual_environment(tmp_path / "venv")
    app = copy_reference_app(tmp_path, install_with=python)
    context = json.dumps(json.loads((app / "cdk.json").read_text())["context"])

    run_subprocess("env", "CDK_OUTDIR=cdk.out", f"CDK_CONTEXT_JSON={context}", python, "app.py", cwd=app)

    assert list(app.glob("cdk.out/asset.*/search_sync/sync.py"))
    assert "AWS::OpenSearchService::Domain" in (app / "cdk.out/SearchSync.template.json").read_text()


def test_the_documented_deploy_commands_synthesize_the_reference_app(emulator, tmp_path):
    """The emulator has no managed servers, so the test substitutes `cdk synth` for `cdk deploy`."""
    (tmp_path / "python").write_text(f'#!/bin/sh\nexec "{sys.executable}" "$@"\n')
    (tmp_path / "python").chmod(0o755)
    npx_stub = (
        f'npx() {{ "{install_cdk_cli()}" --no-notices "${{2/deploy/synth}}" --quiet --output="{tmp_path}/cdk.out"; }}'
    )
    # BIN puts the Python link in `tmp_path`, away from other tests. An empty READY keeps make from reinstalling .venv.
    environment = emulator.build_environment() | {"MAKEFLAGS": f"BIN={tmp_path} READY="}

    commands = read_example("deploy-reference-app")

    output = run_subprocess("bash", "-ec", f"{npx_stub}\n{commands}", cwd=PROJECT_ROOT, env=environment)

    assert "bootstrapped" in output
    assert run_subprocess(tmp_path / "python3.14", "--version").startswith("Python 3.14")
    assert "AWS::OpenSearchService::Domain" in (tmp_path / "cdk.out/SearchSync.template.json").read_text()
