"""Creating the dead letters that have no stream record."""

from resilient_stream_runtime.store import DeadLetter, EntryType, build_item_sequence_id, build_notice_sequence_id
from tests.support.scenarios import ERROR_CAUSE


def test_a_dirty_item_from_keys_has_no_payload():
    keys = {"id": {"S": "p"}}
    expected = DeadLetter(EntryType.DIRTY, build_item_sequence_id("p"), "p", keys, 7, ERROR_CAUSE, payload={})
    assert DeadLetter.create_dirty_from_keys(keys, 7, ERROR_CAUSE) == expected


def test_a_notice_has_no_keys_and_no_version():
    sequence_id, content = build_notice_sequence_id("subject"), {"message": "body"}
    expected = DeadLetter(EntryType.ABANDONED, sequence_id, "subject", {}, 0, ERROR_CAUSE, content)
    assert DeadLetter.create_notice("subject", content, ERROR_CAUSE) == expected
