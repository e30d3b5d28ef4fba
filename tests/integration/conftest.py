"""Fixtures for the local deployment. Each server is started once, by the first test that needs it."""

from functools import partial

import pytest

from local.sinks import CacheServer, SearchServer
from tests.integration.command_line import run_command
from tests.integration.installations import distributions, release_directory, repository, wheel_python  # noqa: F401
from tests.integration.library import STACK, DeployedConsumerHarness
from tests.integration.library.stack import synthesize_stack
from tests.integration.search_sync_support import SinksHarness, create_table


@pytest.fixture
def default_emulator(emulator, monkeypatch):
    """The emulator, set as the default endpoint of `boto3.client(...)` for this test."""
    for name, value in emulator.get_aws_variables().items():
        monkeypatch.setenv(name, value)
    return emulator


@pytest.fixture(scope="session")
def search_server():
    with SearchServer() as server:
        yield server


@pytest.fixture(scope="session")
def cache_server():
    """In cluster mode, like ElastiCache Serverless."""
    with CacheServer(cluster=True) as server:
        yield server


@pytest.fixture
def sinks(search_server, cache_server, monkeypatch):
    """The reference app's sinks for a new table, which the handlers in this process use."""
    sinks = SinksHarness(search_server, cache_server).patch_clients(monkeypatch)
    yield sinks
    search_server.start()
    cache_server.start()
    sinks.delete_owned_indexes()


@pytest.fixture
def table(default_emulator, sinks, monkeypatch):
    return create_table(sinks.name, monkeypatch)


@pytest.fixture(scope="session")
def library_outputs(emulator, tmp_path_factory):
    """The outputs of the library's test stack."""
    return emulator.deploy(synthesize_stack(tmp_path_factory.mktemp("library")))[STACK]


@pytest.fixture(scope="session")
def operator_role_arn(library_outputs):
    """The ARN of a role with only `grant_operate` on each consumer of the test stack."""
    return library_outputs["OperatorRole"]


@pytest.fixture
def environment(emulator, operator_role_arn):
    """The environment variables of an operator of the test stack."""
    variables = {"RESILIENT_STREAM_STACK": STACK, "COLUMNS": "160", "TZ": "UTC"}
    return emulator.build_environment(role=operator_role_arn) | variables


@pytest.fixture
def cli(environment, tmp_path):
    return partial(run_command, environment, tmp_path)


@pytest.fixture
def harness_factory(emulator, library_outputs):
    """A factory that returns the harness of a test stack consumer by name, with an empty table, store and sink."""

    def create_harness(name, **options):
        consumer = DeployedConsumerHarness(emulator, STACK, name, **options)
        consumer.reset()
        return consumer

    return create_harness
