"""What to do about each of a consumer's alarms. The alarm's description and `status` both show it."""

ALARM_ADVICE = {
    "ResyncFailed": 'A resync gave up. Fix the error that its execution shows, then start one with {"run": "<its '
    'name>"}.',
    "IteratorAgeWarning": "The consumer is falling behind. Look for a pause, a redelivery, an outage, a slow sink, "
    "throttling, or more writes than max_records_per_second or the function allows.",
    "IteratorAgeCritical": "The consumer is far behind, and records that near the age limit will become dead letters "
    "untried. End any pause, restore the sink, lift any rate or concurrency limit, or raise concurrency or fan_out.",
    "Outage": "Every record is failing. Restore the sink, or roll back the function. Do not discard the dead letters: "
    "replay delivers them as soon as one record succeeds.",
    "FailedRecords": "Records keep failing and being retried. Run the saved query, or read the logs, for the cause.",
    "FunctionErrors": "The function threw, crashed or timed out. Read its log. After a timeout, check that no write "
    "of that invocation reached the sink late.",
    "Throttled": "The function keeps being throttled. Raise its reserved concurrency or the account's limit.",
    "Backlog": "There are dead letters. List their causes; those of an outage or a redelivery need no action.",
    "BacklogAge": "A dead letter is not healing. End any pause, and let a redelivery finish. Otherwise remove its "
    "cause, or discard it.",
    "QueueAge": "A failed batch, or a request to start replay, is waiting in the queue. Read the replay function's "
    "log.",
    "DroppedRecords": "Lambda dropped records without saving them. Repair the failure destination. Then read the "
    "records from the stream within 24 hours of their write, or under LATEST_STATE resync the table.",
    "DestinationFailures": "Lambda cannot write to the failure destination. Check the mapped role, the destination's "
    "policy and the encryption key.",
    "ReplayFailing": "The replay function keeps failing, so nothing heals. Read its log. In a VPC, check the "
    "endpoints.",
    "PollingStopped": "The mapping is not polling, and the stream keeps changes for 24 hours only. Check that the "
    "mapping is enabled, that it reads the table's current stream, and that the role may read it.",
    "ReplayStopped": "The replay function has stopped reporting, so the backlog alarms are blind. Check its schedule,"
    " its throttles and its log.",
    "RelayFailing": "The relay failed, and the stream waits for it. Read its log. It needs the dead-letter store and "
    "spare concurrency in the account. If it crashed, a write of the function may have reached the sink late.",
    "RelayThrottled": "The relay keeps being throttled. Raise the account's concurrency limit: a busy shard takes two"
    " units.",
    "PauseAge": "Live delivery has been stopped for an hour, by a pause or by a redelivery that is still reading the "
    "stream. Nothing is lost. Resume when the handler is ready; for a redelivery, read the replay function's log.",
}


def format_alarm_description(name: str, consumer: str, stack: str) -> str:
    return f"{name} of {consumer}: {ALARM_ADVICE[name]} Start with: resilient-stream status --stack {stack}"


def parse_alarm_description(description: str) -> tuple[str, str]:
    """Return the alarm's name and its consumer. For any other alarm, the second is not the name of a consumer."""
    name, _, consumer = description.partition(": ")[0].partition(" of ")
    return name, consumer
