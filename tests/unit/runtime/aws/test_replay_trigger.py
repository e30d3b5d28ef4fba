"""The queue message with which a relay starts replay, and the client that sends it."""

import pytest
from botocore.exceptions import ClientError
from botocore.stub import Stubber

from resilient_stream_runtime.aws import replay_trigger
from resilient_stream_runtime.aws.clients import get_client
from resilient_stream_runtime.replay.intake.failure_records import parse_message
from resilient_stream_runtime.replay.requests import IngestMessages, parse_request

QUEUE_URL = "http://127.0.0.1/123456789012/queue"
# A relay and a replay function of different releases exchange this message during a deployment.
MESSAGE_BODY = '{"Event": "s3:TestEvent", "action": "replay_due"}'


@pytest.fixture
def stub():
    """A client with any other timeout or number of attempts is not stubbed."""
    with Stubber(get_client("sqs", read_timeout=2, attempts=1)) as stubber:
        yield stubber
        stubber.assert_no_pending_responses()


def test_the_trigger_is_delayed_until_the_index_shows_what_was_parked(stub):
    stub.add_response("send_message", {}, {"QueueUrl": QUEUE_URL, "MessageBody": MESSAGE_BODY, "DelaySeconds": 2})
    replay_trigger.send_replay_trigger(QUEUE_URL)


def test_a_failed_trigger_raises_to_the_relay(stub):
    stub.add_client_error("send_message", "AccessDenied")
    with pytest.raises(ClientError, match="AccessDenied"):
        replay_trigger.send_replay_trigger(QUEUE_URL)


def test_the_message_starts_replay_and_is_no_failure_record():
    event = {"Records": [{"eventSource": "aws:sqs", "body": MESSAGE_BODY}]}
    assert (parse_request(event), parse_message(MESSAGE_BODY)) == (IngestMessages([], starts_replay=True), ([], None))
