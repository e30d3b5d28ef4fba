"""Statistics of the whole store, and the flag that pauses automatic replay."""

from __future__ import annotations

import json
from bisect import insort
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ..model.item_ids import compute_digest
from .backend import StorageBackend
from .documents import PAUSED, read_documents, write_document
from .serialization import BACKLOG, CAUSE_GROUP, deserialize_fields, deserialize_state, serialize_fields
from .state import SequenceState

_BACKLOG, _OLDEST, _OPERATED = "backlog", "oldest", "operated"

OTHER_CAUSES = "(other causes)"
MAX_LIVE_COUNT = 500  # For more sequences than this, the command line uses the count that the schedule saves.
_MAX_GROUPS = 50
_GROUP_ID_LENGTH = 12
_MAX_OLDEST_COUNT = 200


class CauseGroup(NamedTuple):
    label: str
    kind: str
    item_count: int
    dead_letter_count: int
    oldest: float
    newest: float
    # From `SequenceState.last_attempt_error`, if that is set.
    last_error_label: str = ""
    last_error_kind: str = ""
    failed_at: float = 0  # The most recent park or attempt.
    min_attempt_count: int = 0
    never_replayed_count: int = 0  # items
    leased_count: int = 0  # items
    is_unverified: bool = False

    @property
    def id(self) -> str:
        """Identifies the group on a command line. A label can be part of another label."""
        identity = self.label, self.kind, self.last_error_label, self.last_error_kind, self.is_unverified
        return compute_digest(json.dumps(identity))[:_GROUP_ID_LENGTH]

    @property
    def last_label(self) -> str:
        return self.last_error_label or self.label

    @property
    def last_kind(self) -> str:
        return self.last_error_kind or self.kind

    def merge(self, other: CauseGroup) -> CauseGroup:
        return self._replace(
            item_count=self.item_count + other.item_count,
            dead_letter_count=self.dead_letter_count + other.dead_letter_count,
            oldest=min(self.oldest, other.oldest),
            newest=max(self.newest, other.newest),
            failed_at=max(self.failed_at, other.failed_at),
            min_attempt_count=min(self.min_attempt_count, other.min_attempt_count),
            never_replayed_count=self.never_replayed_count + other.never_replayed_count,
            leased_count=self.leased_count + other.leased_count,
        )


def build_cause_group(state: SequenceState, now: float) -> CauseGroup:
    last_error = state.last_attempt_error
    return CauseGroup(
        state.cause.label,
        state.cause.kind,
        item_count=1,
        dead_letter_count=state.dead_letter_count,
        oldest=state.created_at,
        newest=state.created_at,
        last_error_label=last_error.label if last_error else "",
        last_error_kind=last_error.kind if last_error else "",
        failed_at=max(state.created_at, state.retry.last_attempt_at),
        min_attempt_count=state.retry.attempt_count,
        never_replayed_count=int(not state.retry.last_attempt_at),
        leased_count=int(state.is_leased(now)),
        is_unverified=state.is_unverified,
    )


class Backlog(NamedTuple):
    groups: list[CauseGroup]  # Largest first, then one for all causes past the limit.
    counted_at: float
    is_complete: bool
    oldest_ids: Sequence[str] = ()  # Set by `count`. For a large backlog, `save` stores them for `read_oldest`.

    @property
    def item_count(self) -> int:
        return sum(group.item_count for group in self.groups)

    @property
    def dead_letter_count(self) -> int:
        return sum(group.dead_letter_count for group in self.groups)

    def compute_age(self, now: float) -> float:
        return max([0, *(now - group.oldest for group in self.groups)])


class BacklogStatus(NamedTuple):
    is_paused: bool
    saved: Backlog | None  # The schedule's last count.
    is_outdated: bool  # Another invocation has changed the backlog since that count.


@dataclass
class BacklogRepository:
    _backend: StorageBackend

    def scan_states(self) -> Iterator[SequenceState]:
        """Yield the sequences that have dead letters. The index is eventually consistent, and has no tracebacks."""
        return (state for state in map(deserialize_state, self._backend.scan_index()) if state.dead_letter_count)

    def count(self, now: float, should_continue: Callable[[int], bool]) -> Backlog:
        """`should_continue` receives the number of sequences counted so far."""
        groups: dict[str, CauseGroup] = {}
        oldest: list[tuple[float, str]] = []
        is_complete = True
        for count, state in enumerate(self.scan_states()):
            if not (is_complete := should_continue(count)):
                break
            insort(oldest, (state.created_at, state.sequence_id))
            del oldest[_MAX_OLDEST_COUNT:]
            group = build_cause_group(state, now)
            key = group.id
            if key not in groups and len(groups) >= _MAX_GROUPS:
                key, group = OTHER_CAUSES, group._replace(label=OTHER_CAUSES, last_error_label="", last_error_kind="")
            groups[key] = groups[key].merge(group) if key in groups else group
        ranked = sorted(groups.values(), key=lambda group: (group.label == OTHER_CAUSES, -group.dead_letter_count))
        return Backlog(ranked, now, is_complete, [sequence_id for _, sequence_id in oldest])

    def read_oldest(self) -> tuple[list[str], float]:
        """Return the oldest sequence ids of a large backlog, and when they were saved."""
        data = read_documents(self._backend, _OLDEST).get(_OLDEST, {})
        return data.get("refs", []), data.get("at", 0)

    def read_status(self) -> BacklogStatus:
        documents = read_documents(self._backend, PAUSED, _BACKLOG)
        if _BACKLOG not in documents:
            return BacklogStatus(PAUSED in documents, None, is_outdated=False)
        fields = deserialize_fields(documents[_BACKLOG], BACKLOG)
        fields["groups"] = [CauseGroup(**deserialize_fields(group, CAUSE_GROUP)) for group in fields["groups"]]
        saved = Backlog(**fields)
        operations = read_documents(self._backend, _OPERATED).values() if saved.item_count else ()
        return BacklogStatus(PAUSED in documents, saved, any(data["at"] > saved.counted_at for data in operations))

    def save(self, backlog: Backlog) -> None:
        if backlog.is_complete and backlog.item_count > MAX_LIVE_COUNT and self.read_oldest()[0] != backlog.oldest_ids:
            write_document(self._backend, _OLDEST, {"refs": backlog.oldest_ids, "at": backlog.counted_at})
        groups = [serialize_fields(group, CAUSE_GROUP) for group in backlog.groups]
        write_document(self._backend, _BACKLOG, serialize_fields(backlog, BACKLOG) | {"groups": groups})

    def mark_outdated(self, now: float) -> None:
        write_document(self._backend, _OPERATED, {"at": now})

    def is_paused(self) -> bool:
        return bool(read_documents(self._backend, PAUSED))

    def set_paused(self, is_paused: bool) -> None:
        write_document(self._backend, PAUSED, {} if is_paused else None)
