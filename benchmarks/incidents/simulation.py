"""Runs an incident against our consumer or a peer mapping, and checks per-key order and that we lose nothing."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from resilient_stream_tools.testing import (
    Driver,
    MappingSettings,
    ModelConsumer,
    ModelFunction,
    ModelStream,
    ModelTable,
    Poller,
    VirtualClock,
)
from resilient_stream_tools.testing.function import Concurrency

from ..harness import require
from ..pricing import HANDLER_MEMORY_MB, compute_consumer_cost, compute_function_cost
from .incident import Incident
from .load import LoadGenerator
from .sink import FaultySink, Invocation

# Without `partial_responses`, Lambda would acknowledge the failures that two of the handler kinds return.
PLAIN_MAPPING = MappingSettings(partial_responses=True)
BISECTING_MAPPING = replace(PLAIN_MAPPING, bisect=True, retry_attempts=2, destination="arn:aws:s3:::failures")

# The time after the last application in which replay must have deleted the dead letters that it delivered.
_CLEANUP_SECONDS = 5


class Deployment(NamedTuple):
    """A template, and the name of its consumer that has the incident's `configuration`."""

    template: Mapping[str, Any]
    name: str = ""


@dataclass(frozen=True, kw_only=True)
class Result:
    incident: Incident
    end_time: float
    first_applied_at: Mapping[int, float]
    """By the index of the write."""
    invocations: list[Invocation]
    duplicate_count: int
    abandoned_count: int
    """The records that Lambda gave up on."""
    usd: float
    parked_count: int = 0
    failed_replay_count: int = 0
    """The dead letters with at least one failed replay attempt."""
    write_units: float = 0
    store_empty_at: float = -math.inf
    """The last time at which a record was applied after it had left the stream, so from the store."""

    def compute_delays(self) -> list[float]:
        """Return each healthy record's seconds from its write to its first application, or else to `end_time`."""
        writes, indexes = self.incident.writes, self.incident.find_healthy_indexes()
        return [self.first_applied_at.get(index, self.end_time) - writes[index].time for index in indexes]

    def count_unapplied(self) -> int:
        """Count the healthy records that were never applied."""
        return sum(index not in self.first_applied_at for index in self.incident.find_healthy_indexes())


def simulate_consumer(incident: Incident, handler_kind: str, deployment: Deployment) -> Result:
    consumer, sink, load = start_consumer(incident, handler_kind, deployment)
    for replay_time in incident.manual_replay_times:
        consumer.run(max(0, replay_time - sink.get_elapsed_seconds()))
        consumer.replay()
    load.run_until_applied(consumer.run, lambda: not consumer.parked)
    consumer.run(_CLEANUP_SECONDS)

    incident = load.incident
    settled_at = _get_settle_times(consumer, sink)
    _require_order(incident, sink, allows_gaps=False)
    _require_no_loss(incident, sink, consumer, settled_at)
    stored_record_times = [time for index, time in sink.first_applied_at.items() if time > settled_at.get(index, time)]
    return replace(
        _build_result(incident, sink, consumer.poller, compute_consumer_cost(consumer)),
        parked_count=int(consumer.metrics.total("Parked") + consumer.metrics.total("Held")),
        failed_replay_count=len(sink.failed_replay_indexes),
        write_units=consumer.units["write"],
        store_empty_at=max(stored_record_times, default=-math.inf),
    )


def start_consumer(
    incident: Incident, handler_kind: str, deployment: Deployment
) -> tuple[ModelConsumer, FaultySink, LoadGenerator]:
    """Return a consumer with the writes of `incident` scheduled."""
    clock = VirtualClock(seed=incident.seed)
    sink = FaultySink(incident, clock)
    consumer = ModelConsumer(
        sink.create_handler(handler_kind),
        deployment.template,
        name=deployment.name,
        keys=_get_key_names(incident),
        shards=incident.shard_count,
        concurrency_limit=incident.concurrency_limit,
        clock=clock,
    )
    timeout = incident.configuration.timeout
    require(consumer.function.timeout == timeout, f"the template's timeout is not the incident's {timeout} s")
    return consumer, sink, LoadGenerator(incident, sink, consumer.table, consumer.driver)


def simulate_mapping(incident: Incident, handler_kind: str, settings: MappingSettings) -> Result:
    clock = VirtualClock(seed=incident.seed)
    sink = FaultySink(incident, clock)
    poller = Poller(ModelStream(clock, shards=incident.shard_count), settings)
    function = ModelFunction(
        sink.create_handler(handler_kind),
        clock,
        timeout=incident.configuration.timeout,
        concurrency=Concurrency(incident.concurrency_limit or math.inf),
    )
    driver = Driver(poller, function, clock)
    load = LoadGenerator(incident, sink, ModelTable(poller.stream, keys=_get_key_names(incident)), driver)
    load.run_until_applied(driver.run, lambda: True)
    _require_order(load.incident, sink, allows_gaps=True)
    return _build_result(load.incident, sink, poller, compute_function_cost(function, HANDLER_MEMORY_MB))


def _get_key_names(incident: Incident) -> list[str]:
    return ["id", "line"] if incident.configuration.has_sort_key else ["id"]


def _get_settle_times(consumer: ModelConsumer, sink: FaultySink) -> dict[int, float]:
    """Return when each record left the stream, by its index. Sequence numbers rise in the order of the writes."""
    history = sorted(consumer.poller.history, key=lambda record: int(record.entry.sequence_number))
    return {
        index: record.settled_at - sink.start_time
        for index, record in enumerate(history)
        if record.settled_at is not None
    }


def _require_order(incident: Incident, sink: FaultySink, *, allows_gaps: bool) -> None:
    """Each key's records are first applied in write order. A peer that abandons a record leaves a gap."""
    written, applied = defaultdict(list), defaultdict(list)
    for index, write in enumerate(incident.writes):
        written[write.key].append(index)
    for index in sink.first_applied_at:
        applied[incident.writes[index].key].append(index)
    for key, indexes in applied.items():
        expected = sorted(indexes) if allows_gaps else written[key][: len(indexes)]
        require(indexes == expected, f"the changes of the key {key} were applied out of order")


def _require_no_loss(
    incident: Incident, sink: FaultySink, consumer: ModelConsumer, settled_at: Mapping[int, float]
) -> None:
    """Each record is applied, in the stream or in the store. A store with nothing left to deliver is empty."""
    unapplied = [index for index in range(len(incident.writes)) if index not in sink.first_applied_at]
    stored_counts = Counter({key: summary.letters for key, summary in consumer.parked.items()})
    lost_counts = Counter(incident.writes[index].key for index in unapplied if index in settled_at) - stored_counts
    require(not lost_counts, f"{lost_counts.total()} records are neither applied nor in the stream or the store")
    require(unapplied or not stored_counts, f"all records are applied, but {stored_counts.total()} are still stored")


def _build_result(incident: Incident, sink: FaultySink, poller: Poller, usd: float) -> Result:
    return Result(
        incident=incident,
        end_time=sink.get_elapsed_seconds(),
        first_applied_at=sink.first_applied_at,
        invocations=sink.invocations,
        duplicate_count=len(sink.applied_indexes) - len(sink.first_applied_at),
        abandoned_count=sum(record.fate in ("abandoned", "dropped", "trimmed") for record in poller.history),
        usd=usd,
    )
