"""A plain event source mapping on the kit's models, and handlers that fail on items with the attribute `bad`."""

from resilient_stream_tools.testing import (
    Driver,
    MappingSettings,
    ModelFunction,
    ModelStream,
    ModelTable,
    Poller,
    VirtualClock,
)

QUEUE_ARN = "arn:aws:sqs:us-east-1:123456789012:failures"
TOPIC_ARN = "arn:aws:sns:us-east-1:123456789012:failures"
BUCKET_ARN = "arn:aws:s3:::failures"


def get_item_id(record):
    return record["dynamodb"]["Keys"]["id"]["S"]


def is_bad(record):
    return "bad" in record["dynamodb"].get("NewImage", {})


def accept_all_records(event, context):
    return None


def raise_on_bad_record(event, context):
    if any(map(is_bad, event["Records"])):
        raise ValueError("bad item")


def report_bad_records(event, context):
    sequence_numbers = [record["dynamodb"]["SequenceNumber"] for record in event["Records"] if is_bad(record)]
    return {"batchItemFailures": [{"itemIdentifier": number} for number in sequence_numbers]}


class PollerHarness:
    """Item ids are single characters, so a string of ids describes a batch. `settings` go to `MappingSettings`."""

    def __init__(
        self,
        handler=accept_all_records,
        *,
        shards=1,
        assumptions=None,
        on_failure=None,
        falling_sequence_numbers=False,
        **settings,
    ):
        self.clock = VirtualClock()
        self.started_at = self.clock.now()
        self.stream = ModelStream(self.clock, shards=shards, falling_sequence_numbers=falling_sequence_numbers)
        self.table = ModelTable(self.stream)
        self.poller = Poller(
            self.stream, MappingSettings(metrics=True, **settings), assumptions=assumptions, on_failure=on_failure
        )
        self.metrics = self.poller.metrics
        self.events = []

        def record_event(event, context):
            self.events.append(event["Records"])
            return handler(event, context)

        self.function = ModelFunction(record_event, self.clock, metrics=self.metrics)
        self.driver = Driver(self.poller, self.function, self.clock)
        self.run = self.driver.run

    def put_items(self, item_ids, shard=None):
        """Put one item for each character of `item_ids`. An uppercase id gets the attribute `bad`."""
        for item_id in item_ids:
            self.table.put({"id": item_id, "bad": True} if item_id.isupper() else {"id": item_id}, shard=shard)
        return self

    @property
    def batches(self):
        return ["".join(map(get_item_id, records)) for records in self.events]

    @property
    def failure_documents(self):
        return [failure.document for failure in self.poller.failures]

    def get_item_ids(self, fate):
        return "".join(get_item_id(record.entry.record) for record in self.poller.history if record.fate == fate)
