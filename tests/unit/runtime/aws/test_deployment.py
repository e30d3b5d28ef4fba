"""Counting the batches that a mapping can process at once, with stubbed clients."""

import pytest
from botocore.stub import Stubber

from resilient_stream_runtime.aws.clients import get_client
from resilient_stream_runtime.aws.deployment import AwsDeployment
from tests.support.simulator import Simulator

SETTINGS = Simulator("EVERY_CHANGE").settings._replace(mapping_id="0b1c2d3e-0000-0000-0000-000000000000")
OPEN_SHARD = {"SequenceNumberRange": {"StartingSequenceNumber": "1" * 21}}
CLOSED_SHARD = {"SequenceNumberRange": {"StartingSequenceNumber": "1" * 21, "EndingSequenceNumber": "2" * 21}}


@pytest.mark.parametrize(
    ("pages", "mapping", "expected_count"),
    [
        ([[CLOSED_SHARD, OPEN_SHARD, OPEN_SHARD]], {}, 2),
        ([[OPEN_SHARD, CLOSED_SHARD], [], [OPEN_SHARD, OPEN_SHARD]], {"ParallelizationFactor": 4}, 12),
        ([[CLOSED_SHARD]], {"ParallelizationFactor": 4}, 0),
    ],
)
def test_the_count_is_the_open_shards_of_every_page_times_the_parallelization_factor(pages, mapping, expected_count):
    with Stubber(get_client("dynamodbstreams", attempts=1)) as streams, Stubber(get_client("lambda")) as lambda_:
        request = {"StreamArn": SETTINGS.stream_arn}
        for page_number, shards in enumerate(pages, 1):
            shard_id = f"shardId-{page_number:020}"
            continuation = {"LastEvaluatedShardId": shard_id} if page_number < len(pages) else {}
            streams.add_response("describe_stream", {"StreamDescription": {"Shards": shards, **continuation}}, request)
            request = request | {"ExclusiveStartShardId": shard_id}
        lambda_.add_response("get_event_source_mapping", mapping, {"UUID": SETTINGS.mapping_id})

        assert AwsDeployment(SETTINGS).count_concurrent_batches() == expected_count
        streams.assert_no_pending_responses()
