"""An item filter on a stream whose view type has no new images."""

import json

import pytest

from resilient_stream_runtime.model.item_filter import ItemFilter
from resilient_stream_runtime.model.record import StreamRecord


@pytest.mark.parametrize("event_name", ["INSERT", "MODIFY", "REMOVE"])
def test_a_record_with_only_keys_is_delivered_unchanged(event_name):
    item_filter = ItemFilter(json.dumps([{"dynamodb": {"NewImage": {"type": {"S": ["product"]}}}}]))
    raw = {"eventName": event_name, "dynamodb": {"Keys": {"id": {"S": "p"}}}}
    assert [record.raw for record in item_filter.filter_records([StreamRecord(raw)])] == [raw]
