"""Fixtures for handler tests. pytest loads this module in every project, so it imports the kit only on use."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from .testing import ModelConsumer, ModelSink, VirtualClock

_CONSUMERS = pytest.StashKey["list[ModelConsumer]"]()
_MAX_LOG_LINES = 50


@pytest.fixture
def stream_clock() -> VirtualClock:
    """The clock of this test's sink and consumers. A fake can sleep on it to simulate latency or a hang."""
    from .testing import VirtualClock

    return VirtualClock()


@pytest.fixture
def stream_sink(stream_clock: VirtualClock) -> ModelSink:
    """A fake sink for the handler, which can reject items and simulate outages."""
    from .testing import ModelSink

    return ModelSink(stream_clock)


@pytest.fixture
def stream_consumer(
    stream_clock: VirtualClock, request: pytest.FixtureRequest
) -> Iterator[Callable[..., ModelConsumer]]:
    """`stream_consumer(handler, template)` creates a `ModelConsumer`, whose logs are shown if the test fails."""
    from .testing import ModelConsumer

    consumers = request.node.stash[_CONSUMERS] = []

    def create_consumer(*arguments: Any, **options: Any) -> ModelConsumer:
        consumers.append(ModelConsumer(*arguments, **{"clock": stream_clock, **options}))
        return consumers[-1]

    yield create_consumer
    while consumers:
        consumers.pop().close()


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_makereport(item: pytest.Item, call: pytest.CallInfo[None]) -> None:
    if call.when != "call" or call.excinfo is None:
        return
    for consumer in item.stash.get(_CONSUMERS, []):
        for name in ("function", "relay_function", "replay_function"):
            function = getattr(consumer, name)
            lines = [line for line in function.logs if '"_aws"' not in line] if function else []
            if lines:
                item.add_report_section("call", f"log tail of consumer.{name} in", "\n".join(lines[-_MAX_LOG_LINES:]))
