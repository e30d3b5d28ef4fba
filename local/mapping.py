"""Runs a deployed event source mapping on the emulator, with the poller model in the role of Lambda's poller."""

from __future__ import annotations

import base64
import json
import time
from collections.abc import Callable, Iterator
from datetime import datetime
from typing import Any

from botocore.exceptions import ClientError

from local.emulator import Emulator
from resilient_stream_tools.testing import (
    Assumptions,
    DestinationUnavailable,
    Driver,
    Failure,
    MappingSettings,
    Metrics,
    ModelStream,
    Outcome,
    Poller,
    VirtualClock,
)

Record = dict[str, Any]


class DeployedMapping:
    """Reads the emulator's stream, invokes the mapped function and writes to the failure destination.

    It reads and writes with the function's role. The emulator's stream has one shard, so the model distributes records
    over `shards` model shards: by `select_shard`, or by key if that returns None. Invocations take real time, and
    the poller's delays take virtual time.
    """

    def __init__(
        self,
        emulator: Emulator,
        uuid: str,
        *,
        shards: int = 1,
        select_shard: Callable[[Record], int | None] = lambda _: None,
        assumptions: Assumptions | None = None,
        metrics: Metrics | None = None,
    ) -> None:
        self.emulator = emulator
        self._lambda = emulator.get_client("lambda")
        mapping = self._read_mapping(uuid)
        self.clock = VirtualClock(time.time())
        self.stream = ModelStream(self.clock, shards=shards, arn=str(mapping.stream_arn))
        description = self._get_role_client("dynamodbstreams").describe_stream(StreamArn=self.stream.arn)[
            "StreamDescription"
        ]
        [self._shard_id] = (shard["ShardId"] for shard in description["Shards"])
        for model_shard in self.stream.shards:
            model_shard.id = self._shard_id  # Failure records must reference the emulator's shard.
        self.poller = Poller(
            self.stream, mapping, assumptions=assumptions, on_failure=self._send_failure, metrics=metrics
        )
        self._driver = Driver(self.poller, self._invoke_mapped_function, self.clock)
        self._select_shard = select_shard
        self._iterator_position = {"ShardIteratorType": "TRIM_HORIZON"}

    def poll(self, seconds: float | None = None) -> None:
        """Deliver the records written since the last call, for `seconds` of virtual time or, if None, until idle."""
        self.poller.settings = self._read_mapping(self.poller.settings.uuid)
        self.poller.enabled = self.poller.settings.enabled
        for record in self._read_new_records():
            self.clock.advance_to(record["dynamodb"]["ApproximateCreationDateTime"])
            self.stream.append(record, shard=self._select_shard(record))
        self.clock.advance_to(time.time())
        self._driver.run(seconds)

    def skip_stream(self) -> None:
        """Skip the records written since the last call, without delivering them."""
        for _ in self._read_new_records():
            pass

    def invoke(self, function: str, event: object) -> Outcome:
        """Invoke `function`, and add the embedded metrics in the last 4 KB of its log to `poller.metrics`."""
        try:
            response = self._lambda.invoke(FunctionName=function, Payload=json.dumps(event), LogType="Tail")
        except self._lambda.exceptions.TooManyRequestsException:
            return Outcome("throttled")
        for line in base64.b64decode(response.get("LogResult", "")).decode(errors="replace").splitlines():
            self.poller.metrics.put_embedded(line)
        return Outcome(
            "error" if "FunctionError" in response else "returned", json.loads(response["Payload"].read() or "null")
        )

    def _read_mapping(self, uuid: str) -> MappingSettings:
        """Read the mapping's settings and refresh `role`, because a deployment can change the mapped function."""
        mapping = MappingSettings.from_api(self._lambda.get_event_source_mapping(UUID=uuid))
        self.role: str = self._lambda.get_function_configuration(FunctionName=mapping.function_arn)["Role"]
        return mapping

    def _invoke_mapped_function(self, event: object) -> Outcome:
        start_time = time.monotonic()
        outcome = self.invoke(self.poller.settings.function_arn, event)
        self.clock.sleep(time.monotonic() - start_time)
        return outcome

    def _read_new_records(self) -> Iterator[Record]:
        streams = self._get_role_client("dynamodbstreams")
        iterator_response = streams.get_shard_iterator(
            StreamArn=self.stream.arn, ShardId=self._shard_id, **self._iterator_position
        )
        page = streams.get_records(ShardIterator=iterator_response["ShardIterator"])
        while page["Records"]:
            for record in json.loads(json.dumps(page["Records"], default=_to_event_json_value)):
                sequence_number = record["dynamodb"]["SequenceNumber"]
                self._iterator_position = {
                    "ShardIteratorType": "AFTER_SEQUENCE_NUMBER",
                    "SequenceNumber": sequence_number,
                }
                yield record | {"eventSourceARN": self.stream.arn}
            page = streams.get_records(ShardIterator=page["NextShardIterator"])

    def _send_failure(self, failure: Failure) -> None:
        _, _, service, _, account, name = failure.destination.split(":")
        client, body = self._get_role_client(service), json.dumps(failure.document)
        try:
            if service == "s3":
                client.put_object(Bucket=name, Key=failure.key, Body=body)
            elif service == "sqs":
                client.send_message(QueueUrl=f"{self.emulator.url}/{account}/{name}", MessageBody=body)
            else:
                client.publish(TopicArn=failure.destination, Message=body)
        except ClientError as error:
            raise DestinationUnavailable from error

    def _get_role_client(self, service: str) -> Any:
        return self.emulator.get_client(service, role=self.role)


def _to_event_json_value(value: bytes | datetime) -> str | float:
    return base64.b64encode(value).decode() if isinstance(value, bytes) else float(int(value.timestamp()))
