"""The relay's Lambda entry point."""

import gc
import os
from functools import cache, partial
from typing import Any

from ..aws.replay_trigger import send_replay_trigger
from ..settings import RELAY_VARIABLE, RelaySettings, parse_settings
from ..wiring import build_aws_dependencies
from .garbage_collection import GarbageCollector
from .processor import RelayProcessor

_collector = GarbageCollector()


def handler(event: Any, context: Any) -> dict[str, Any]:
    processor = _get_processor(context.function_name)
    with _collector.collect_afterwards():
        return processor.process_batch(event, context.get_remaining_time_in_millis() / 1000)


@cache
def _get_processor(relay_name: str) -> RelayProcessor:
    gc.disable()
    settings = parse_settings(RelaySettings, os.environ[RELAY_VARIABLE])
    return RelayProcessor(
        settings, build_aws_dependencies(settings), partial(send_replay_trigger, settings.queue_url), relay_name
    )
