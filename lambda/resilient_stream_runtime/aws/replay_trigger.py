"""Starts the replay function through its queue. Naming the function in the relay would be a CloudFormation cycle."""

from ..ports import REPLAY_TRIGGER_MESSAGE, REPLAY_TRIGGER_SECONDS
from .clients import get_client


def send_replay_trigger(queue_url: str) -> None:
    # The stream waits for this call, and the schedule starts replay anyway, so it is not retried.
    get_client("sqs", read_timeout=2, attempts=1).send_message(
        QueueUrl=queue_url, MessageBody=REPLAY_TRIGGER_MESSAGE, DelaySeconds=REPLAY_TRIGGER_SECONDS
    )
