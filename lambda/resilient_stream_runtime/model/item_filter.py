"""Under LATEST_STATE, filters on attributes select the items of the sink. Any other item is treated as deleted."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator, Mapping

from .filters import compile_filters
from .record import StreamRecord, build_filter_input
from .values import Image

ITEM_FILTER_VARIABLE = "RESILIENT_STREAM_ITEMS"


class ItemFilter:
    def __init__(self, patterns: str) -> None:
        """`patterns` is a JSON list of filter patterns, on `dynamodb.Keys` and `dynamodb.NewImage`."""
        self._matches = compile_filters([json.dumps(pattern) for pattern in json.loads(patterns)])

    @staticmethod
    def from_environment(variables: Mapping[str, str]) -> ItemFilter | None:
        return ItemFilter(variables[ITEM_FILTER_VARIABLE]) if ITEM_FILTER_VARIABLE in variables else None

    def matches(self, keys: Image, image: Image) -> bool:
        return self._matches(build_filter_input(keys, image))

    def filter_records(self, records: Iterable[StreamRecord]) -> Iterator[StreamRecord]:
        """Yield an INSERT when an item starts to match, and a REMOVE when it stops."""
        for record in records:
            if record.new_image is None and record.event_name != "REMOVE":
                yield record  # The stream's view type has no new image. As a REMOVE, it would delete a live item.
            elif record.new_image is not None and self.matches(record.keys, record.new_image):
                yield from self._convert_matching(record)
            elif self._may_have_matched(record):
                yield record.to_remove()

    def _convert_matching(self, record: StreamRecord) -> list[StreamRecord]:
        if record.event_name == "INSERT":
            return [record]
        if record.old_image is None:  # It may or may not have matched before.
            return [record.to_insert(), record]
        return [record if self._may_have_matched(record) else record.to_insert()]

    def _may_have_matched(self, record: StreamRecord) -> bool:
        if record.old_image is None:
            return record.event_name != "INSERT"
        return self.matches(record.keys, record.old_image)
