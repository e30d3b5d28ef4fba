"""The requests that the replay function accepts, and their events."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ..model.values import JsonObject
from ..ports import REPLAY_TRIGGER_MESSAGE


class IngestMessages(NamedTuple):
    """From the dead-letter queue."""

    messages: Sequence[Mapping[str, Any]]
    starts_replay: bool = False
    """Whether the event also had a message from a relay."""


class Scheduled(NamedTuple):
    """Every minute."""


class ReplayNow(NamedTuple):
    sequence_ids: Sequence[str]
    rate: float | None = None
    overtaken: bool = False


class Discard(NamedTuple):
    etags: Mapping[str, str]
    """By sequence id, the `etag` that the operator saw."""
    erase: bool = False
    """Drop all entries, and not only the failing one."""
    only_items: Mapping[str, Sequence[str]] = {}
    """By sequence id, for collections: the ids of the items whose entries may be dropped."""
    caller: str = ""
    force: bool = False
    """Also drop a dead letter that the handler has not been seen to fail on, or whose failure an outage explains."""


class DiscardWhileFailing(NamedTuple):
    causes: Mapping[str, str]
    """By sequence id, the label of the cause that the operator saw."""
    only_items: Mapping[str, Sequence[str]] = {}
    caller: str = ""
    force: bool = False


class ReplaceRecord(NamedTuple):
    """Replace the failing record of a sequence with an edited one, and replay the sequence."""

    sequence_id: str
    etag: str
    record: JsonObject
    rate: float | None = None
    overtaken: bool = False
    caller: str = ""


class SupplyRecords(NamedTuple):
    records: Sequence[tuple[str, JsonObject]]
    """Pairs of the condition on which Lambda abandoned a record, and the raw record."""
    finished_batches: Sequence[str]
    """The names of the batches that have no further records."""
    caller: str = ""


class DescribeFunction(NamedTuple):
    """For `status`. An operator may not read the function's configuration, whose variables can contain secrets."""


class Pause(NamedTuple):
    """Stop automatic replay. With `live`, also stop live delivery and resync."""

    live: bool = False
    caller: str = ""
    concurrency_limit: int = 0
    """The account's unreserved concurrency, which only the operator may read. Zero if it is unknown."""


class Resume(NamedTuple):
    """End any pause."""


class PreviewRedelivery(NamedTuple):
    since: float
    sequence_ids: Sequence[str] = ()
    scan: JsonObject | None = None
    """From the previous response."""


class StartRedelivery(NamedTuple):
    since: float
    sequence_ids: Sequence[str] = ()
    new_event_ids: bool = False
    expected_count: int = 0
    caller: str = ""
    concurrency_limit: int = 0


class ContinueRedelivery(NamedTuple):
    """The schedule continues it too, but only once a minute."""


class PlanResync(NamedTuple):
    execution: str
    input: Any
    """The execution's input, not yet validated."""
    segments: int
    concurrency: int
    items_per_second: float


class ResyncStep(NamedTuple):
    run: str
    segment: int
    segments: int
    rate: float | None = None
    done: bool = False
    wait_seconds: int = 0
    """The delay before the next step. The state machine waits, because a function would use a unit of concurrency."""


class FinishResync(NamedTuple):
    run: str


Command = ReplayNow | ReplaceRecord | Discard | DiscardWhileFailing
SupplyRequest = SupplyRecords | ReplaceRecord
"""These carry records, and need the supply qualifier."""
RedeliveryRequest = PreviewRedelivery | StartRedelivery | ContinueRedelivery
_Task = (
    Scheduled | RedeliveryRequest | Command | SupplyRecords | Pause | Resume | PlanResync | ResyncStep | FinishResync
)
Action = _Task | DescribeFunction
Work = _Task | IngestMessages

_ACTIONS: dict[type[Action], str] = {
    Scheduled: "scheduled",
    ReplayNow: "replay",
    ReplaceRecord: "replace_record",
    Discard: "discard",
    DiscardWhileFailing: "discard_while_failing",
    SupplyRecords: "rescued",
    DescribeFunction: "describe_function",
    Pause: "pause",
    Resume: "resume",
    PreviewRedelivery: "preview_redelivery",
    StartRedelivery: "start_redelivery",
    ContinueRedelivery: "continue_redelivery",
    PlanResync: "plan_resync",
    ResyncStep: "resync_step",
    FinishResync: "finish_resync",
}
_EVENT_KEYS = {"sequence_ids": "refs", "etags": "marks", "erase": "everything", "caller": "by"}


def to_event(request: Action) -> dict[str, Any]:
    fields = {_EVENT_KEYS.get(name, name): value for name, value in request._asdict().items()}
    return {"action": _ACTIONS[type(request)], **fields}


def parse_request(event: Any) -> Action | IngestMessages:
    for parse in (_parse_simple_request, _parse_operator_request, _parse_redelivery_request, _parse_resync_request):
        if (request := parse(event)) is not None:
            return request
    raise ValueError(
        "The replay function does not accept this event. Invoke it with the `resilient-stream` command "
        "of the release that is deployed."
    )


def _parse_simple_request(event: Any) -> IngestMessages | Scheduled | DescribeFunction | Pause | Resume | None:
    match event:
        case {"Records": [{"eventSource": "aws:sqs"}, *_] as messages}:
            failures = [message for message in messages if message.get("body") != REPLAY_TRIGGER_MESSAGE]
            return IngestMessages(failures, starts_replay=len(failures) < len(messages))
        case {"action": "scheduled"}:
            return Scheduled()
        case {"action": "describe_function"}:
            return DescribeFunction()
        case {"action": "pause"}:
            return Pause(event.get("live") is True, event.get("by", ""), event.get("concurrency_limit", 0))
        case {"action": "resume"}:
            return Resume()
    return None


def _parse_operator_request(event: Any) -> Command | SupplyRecords | None:
    match event:
        case {"action": "replay", "refs": list(sequence_ids)}:
            return ReplayNow(sequence_ids, event.get("rate"), overtaken=event.get("overtaken") is True)
        case {"action": "replace_record", "sequence_id": str(sequence_id), "etag": str(etag), "record": dict(record)}:
            overtaken = event.get("overtaken") is True
            return ReplaceRecord(sequence_id, etag, record, event.get("rate"), overtaken, event.get("by", ""))
        case {"action": "discard", "marks": dict(etags)}:
            erase, force = event.get("everything") is True, event.get("force") is True
            return Discard(etags, erase, event.get("only_items") or {}, event.get("by", ""), force)
        case {"action": "discard_while_failing", "causes": dict(causes)}:
            return DiscardWhileFailing(
                causes, event.get("only_items") or {}, event.get("by", ""), event.get("force") is True
            )
        case {"action": "rescued", "records": list(records), "finished_batches": list(batches)}:
            return SupplyRecords(records, batches, event.get("by", ""))
    return None


def _parse_redelivery_request(event: Any) -> RedeliveryRequest | None:
    match event:
        case {"action": "preview_redelivery", "since": int(since) | float(since), "refs": [*sequence_ids]}:
            return PreviewRedelivery(since, sequence_ids, event.get("scan"))
        case {"action": "start_redelivery", "since": int(since) | float(since), "refs": [*sequence_ids]}:
            new_event_ids = event.get("new_event_ids") is True
            return StartRedelivery(
                since,
                sequence_ids,
                new_event_ids,
                event.get("expected_count", 0),
                event.get("by", ""),
                event.get("concurrency_limit", 0),
            )
        case {"action": "continue_redelivery"}:
            return ContinueRedelivery()
    return None


def _parse_resync_request(event: Any) -> PlanResync | ResyncStep | FinishResync | None:
    match event:
        case {"action": "plan_resync"} if event.keys() >= set(PlanResync._fields):
            return PlanResync(*(event[name] for name in PlanResync._fields))
        case {"action": "resync_step", "run": str(run), "segment": int(segment), "segments": int(segments)}:
            return ResyncStep(run, segment, segments, event.get("rate"))
        case {"action": "finish_resync", "run": str(run)}:
            return FinishResync(run)
    return None
