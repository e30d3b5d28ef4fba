"""A test harness for a deployed consumer, with access to its table and its sink."""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from local.consumer import DeployedConsumer
from local.server import wait_until
from resilient_stream_runtime.model.values import encode_image

# Of the messages in a consumer's queue, only the relay's replay trigger has an `action`.
NO_TRIGGER_FILTER = {"Pattern": json.dumps({"body": {"action": [{"exists": False}]}})}


class DeployedConsumerHarness(DeployedConsumer):
    """The handler fails on a string `price` until the file `fixed` exists in the sink directory."""

    def __init__(self, *args, **options):
        super().__init__(*args, **options)
        self._dynamodb = self.emulator.get_client("dynamodb")
        function = self.emulator.get_client("lambda").get_function_configuration(
            FunctionName=self.settings.function_arn
        )
        self.sink_directory = Path(function["Environment"]["Variables"]["SINK"])

    def put(self, item_id, price, **attributes):
        item = encode_image({"id": item_id, "price": price, **attributes})
        self._dynamodb.put_item(TableName=self.settings.table, Item=item)

    def delete(self, item_id):
        self._dynamodb.delete_item(TableName=self.settings.table, Key={"id": {"S": item_id}})

    def apply_fix(self):
        (self.sink_directory / "fixed").touch()

    def set_triggered_replay(self, *, is_enabled):
        """While it is disabled, the queue's mapping drops the relay's triggers, so only the test starts replay."""
        client = self.emulator.get_client("lambda")
        [mapping] = client.list_event_source_mappings(FunctionName=self.replay_function)["EventSourceMappings"]
        filters = [] if is_enabled else [NO_TRIGGER_FILTER]
        client.update_event_source_mapping(UUID=mapping["UUID"], FilterCriteria={"Filters": filters})

    @contextmanager
    def poll_with_fault(self, fault):
        """Poll in the background with `fault` active: "down" (sink outage) or "unloadable" (import error).

        The block runs after the function has failed at least once. The fault is cleared when the block exits.
        """
        flag_file = self.sink_directory / fault
        flag_file.touch()
        with ThreadPoolExecutor(1) as pool:
            delivery = pool.submit(self.poll)
            try:
                wait_until((self.sink_directory / "failed").exists, f"the function to fail with {fault!r}", timeout=30)
                yield
            finally:
                flag_file.unlink()
            delivery.result()

    def redeploy(self):
        """Update the function's configuration, which replaces its warm processes."""
        update_configuration = self.emulator.get_client("lambda").update_function_configuration
        variables = {"SINK": str(self.sink_directory), "DEPLOYED": str(time.time())}
        update_configuration(FunctionName=self.settings.function_arn, Environment={"Variables": variables})

    def abandon(self):
        """Make Lambda abandon the records written since the last poll, as it does when the relay cannot run."""
        for record in self._read_new_records():
            self.stream.append(record)
        self.clock.sleep(21 * 3600)
        self.poll()

    def read_applied_writes(self):
        """Return each (id, price) written to the sink, in order. A delete has the price None."""
        return [tuple(json.loads(line)) for line in (self.sink_directory / "applied").read_text().splitlines()]

    def list_applied_prices(self, item_id):
        return [price for applied_id, price in self.read_applied_writes() if applied_id == item_id]

    def read_attempt_times(self, item_id):
        """Return when `handle_record_slowly` received each change of `item_id`."""
        attempts = map(json.loads, (self.sink_directory / "attempts").read_text().splitlines())
        return [timestamp for attempted_id, timestamp in attempts if attempted_id == item_id]

    def read_prices(self):
        """Return the current price of each item in the sink."""
        return {item_id: price for item_id, price in dict(self.read_applied_writes()).items() if price is not None}

    def list_parked_ids(self):
        return [summary.item_id for summary in self.list_summaries()]

    def clear_sink(self):
        (self.sink_directory / "applied").write_text("")

    def reset(self):
        """Empty the table, the store and the sink, skip pending stream records, and remove any fix or fault.

        Triggered replay is disabled, because it would change dead letters while a test inspects them.
        """
        if self.settings.relay:
            self.set_triggered_replay(is_enabled=False)
            self.wait_for_intake()
        for table, key_names in (
            (self.settings.table, self.operations.table.get_key_types()),
            (self.settings.store, ["pk", "sk"]),
        ):
            for item in list(self._dynamodb.get_paginator("scan").paginate(TableName=table).search("Items")):
                self._dynamodb.delete_item(TableName=table, Key={key: item[key] for key in key_names})
        self.skip_stream()
        for file in self.sink_directory.iterdir():
            if file.suffix != ".db":
                file.unlink()
        self.clear_sink()
