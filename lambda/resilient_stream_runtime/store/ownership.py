"""The row that names the one consumer of a store, and records whether a relay has guarded the store without a gap.

A second consumer would replay the dead letters to the wrong function. And while no relay blocks their keys, newer
changes overtake the ordered entries.
"""

import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

from .backend import ABSENT, Row, StorageBackend, Write, WriteConflictError, create_token, read_row
from .blocked_keys import read_indexed_relay
from .documents import PARTITION
from .serialization import OWNER, deserialize_fields, dump_data, serialize_fields
from .state import SequenceState

_OWNER_KEY = PARTITION, "owner"
_MAX_CONFLICTS = 3


class Owner(NamedTuple):
    consumer: str
    mapping_id: str
    relay: str = ""
    stream_arn: str = ""
    """Names the source table for the command line, once the consumer no longer exists."""
    guarded_at: float = 0
    """When the schedule last saw the mapping invoke a relay, while the store had dead letters."""
    unguarded_until: float = 0
    """The last time at which changes may have reached the function without passing a relay."""


class StoreInUse(Exception):
    def __init__(self, owner: Owner) -> None:
        super().__init__(
            f"The dead-letter table belongs to the consumer {owner.consumer}, until its event source mapping "
            f"{owner.mapping_id} is deleted. Remove that consumer, or leave dead_letter_table out of this one."
        )


@dataclass
class Ownership:
    _backend: StorageBackend

    def read(self) -> Owner:
        """Every field is empty until the first claim."""
        return self._read_owner_and_revision()[0]

    def check(self, consumer: str) -> None:
        """Raise `StoreInUse` if a consumer other than `consumer` owns the store."""
        if (owner := self.read()).consumer not in ("", consumer):
            raise StoreInUse(owner)

    def claim(
        self, claimant: Owner, may_replace: Callable[[Owner], bool], read_relay_update_time: Callable[[], float]
    ) -> None:
        """Make `claimant` the owner, or raise `StoreInUse`. A consumer that keeps its name or mapping is the same.

        A new relay continues the guard only if the previous one was seen to guard the store after the new one existed.
        """

        def replace_owner(owner: Owner) -> Owner:
            successor = claimant._replace(guarded_at=owner.guarded_at, unguarded_until=owner.unguarded_until)
            if owner == successor:
                return owner
            is_same = owner.consumer in ("", claimant.consumer) or owner.mapping_id == claimant.mapping_id
            if not is_same and not may_replace(owner):
                raise StoreInUse(owner)
            # Earlier releases recorded the relay only in the blocked-key index.
            previous_relay = owner.relay or read_indexed_relay(self._backend)
            is_new_relay = previous_relay and claimant.relay not in ("", previous_relay)
            if is_new_relay and owner.guarded_at <= (updated_at := read_relay_update_time()):
                return successor._replace(unguarded_until=max(owner.unguarded_until, updated_at))
            return successor

        self._update(replace_owner)

    def record_guarded(self, now: float) -> None:
        self._update(lambda owner: owner._replace(guarded_at=now))

    def record_bypass(self, now: float) -> None:
        self._update(lambda owner: owner._replace(unguarded_until=max(owner.unguarded_until, now)))

    def select_guarded(self, states: Iterable[SequenceState], relay: str, *, is_store_external: bool) -> list[str]:
        """Return the ids of those `states` whose ordered entries `relay` may send."""
        owner = self.read()
        if is_store_external and owner.relay != relay:  # Replay has yet to claim the store, and to record any gap.
            return []
        return [state.sequence_id for state in states if not state.may_be_overtaken(owner.unguarded_until)]

    def _update(self, update: Callable[[Owner], Owner]) -> None:
        for _ in range(_MAX_CONFLICTS):
            owner, revision = self._read_owner_and_revision()
            if (updated := update(owner)) == owner:
                return
            fields = serialize_fields(updated, OWNER)
            data = {name: value for name, value in fields.items() if value or name not in Owner._field_defaults}
            row = Row(_OWNER_KEY, dump_data(data), revision=create_token())
            if self._backend.commit([Write(_OWNER_KEY, row, revision)]):
                return
        raise WriteConflictError("the store's owner")

    def _read_owner_and_revision(self) -> tuple[Owner, str]:
        if row := read_row(self._backend, _OWNER_KEY):
            return Owner(**deserialize_fields(json.loads(row.data), OWNER)), row.revision
        return Owner("", ""), ABSENT
