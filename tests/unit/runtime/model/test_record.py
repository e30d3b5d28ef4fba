"""Conversions of a stream record."""

import pytest

from resilient_stream_runtime.model.record import StreamRecord, build_filter_input
from resilient_stream_tools.testing import stream_record

KEYS = {"id": {"S": "p"}}
OLD_IMAGE, NEW_IMAGE = KEYS | {"n": {"N": "1"}}, KEYS | {"n": {"N": "2"}}


@pytest.mark.parametrize(
    ("convert", "expected"),
    [(StreamRecord.to_insert, ("INSERT", None, NEW_IMAGE)), (StreamRecord.to_remove, ("REMOVE", OLD_IMAGE, None))],
)
def test_a_conversion_keeps_only_the_image_of_its_event_name(convert, expected):
    record = convert(StreamRecord(stream_record({"id": "p"}, old={"n": 1}, new={"n": 2})))
    assert (record.event_name, record.old_image, record.new_image) == expected


def test_the_filter_input_has_a_new_image_only_if_one_is_passed():
    assert build_filter_input(KEYS) == {"dynamodb": {"Keys": KEYS}}
    assert build_filter_input(KEYS, NEW_IMAGE) == {"dynamodb": {"Keys": KEYS, "NewImage": NEW_IMAGE}}
