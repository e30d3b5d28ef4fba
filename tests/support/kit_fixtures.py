"""Fixtures for tests that run a `ModelConsumer`. The `conftest.py` of each such directory imports them."""

import json
from functools import partial
from pathlib import Path

import pytest

from resilient_stream_runtime import record_handler

from .handler_styles import create_batch_handler, create_raising_handler, create_reporting_handler

# `make mutants` writes this file, so that the CDK does not have to start for each mutant.
SAVED_TEMPLATE = Path(__file__).with_name("template.json")

HANDLER_FACTORIES = {
    "raising": create_raising_handler,
    "reporting": create_reporting_handler,
    "record": record_handler,
    "batch": create_batch_handler,
}


@pytest.fixture
def template():
    """A template with one consumer for each configuration. `name` selects one of them."""
    if SAVED_TEMPLATE.exists():
        return json.loads(SAVED_TEMPLATE.read_text())
    from .stacks import synthesize_templates  # Imported here, because it starts the CDK.

    return synthesize_templates()[0]


@pytest.fixture(params=HANDLER_FACTORIES.values(), ids=HANDLER_FACTORIES)
def create_handler(request):
    """Each function that wraps `apply_change(change)` in a Lambda handler."""
    return request.param


@pytest.fixture
def create_consumer(stream_consumer, template):
    """`stream_consumer` for `template`. The default `name` is that of the consumer with default settings."""
    return partial(stream_consumer, template=template, name="Every")
