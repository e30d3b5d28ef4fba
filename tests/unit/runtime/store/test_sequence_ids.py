"""Finding a sequence from the digest in a log line."""

from resilient_stream_runtime.model.item_ids import compute_digest
from resilient_stream_runtime.store import (
    build_collection_sequence_id,
    build_item_sequence_id,
    build_notice_sequence_id,
    list_sequence_ids_for_digest,
)


def test_a_digest_matches_an_item_a_collection_and_a_notice():
    expected_ids = [build_item_sequence_id("p"), build_collection_sequence_id("p"), build_notice_sequence_id("p")]
    assert list_sequence_ids_for_digest(compute_digest("p")) == expected_ids
