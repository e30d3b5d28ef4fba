"""A fake of the system that a handler writes to, with fault injection."""

import asyncio
import math
from typing import Any

from resilient_stream_runtime import Change, PoisonRecord
from resilient_stream_runtime.clock import Clock

_HANG_SECONDS = 3600
_OUTAGE_MESSAGE = "the sink is down"


class ModelSink:
    """Substitute it for the handler's client, or call `check` from your own fake."""

    def __init__(self, clock: Clock, *, latency: float = 0) -> None:
        self.items: dict[str, Any] = {}
        """The current values, by item id."""
        self.applied: list[tuple[str, Any]] = []
        """Every write that it accepted, in order. A delete has the value None."""
        self.latency = latency
        self._clock = clock
        self._versions: dict[str, int] = {}
        self._errors_by_item: dict[str, type[Exception]] = {}
        self._outage_until = -math.inf
        self._outage_error: type[Exception] | None = None

    def upsert(self, item_id: str, value: Any, *, version: int | None = None) -> None:
        """With a `version`, a write that is older than the item's last one is ignored."""
        self.check(item_id)
        self._write_item(item_id, value, version)

    def _write_item(self, item_id: str, value: Any, version: int | None) -> None:
        if version is not None:
            if version < self._versions.get(item_id, version):
                return
            self._versions[item_id] = version
        self.applied.append((item_id, value))
        if value is None:
            self.items.pop(item_id, None)
        else:
            self.items[item_id] = value

    def delete(self, item_id: str, *, version: int | None = None) -> None:
        self.upsert(item_id, None, version=version)

    def apply(self, change: Change[Any]) -> None:
        """A complete handler: `record_handler(sink.apply)`."""
        self.upsert(change.id, change.new)

    async def apply_async(self, change: Change[Any]) -> None:
        """The equivalent of `apply` for an `async def` handler."""
        await asyncio.sleep(self.latency)
        if self._is_hanging:
            await asyncio.sleep(_HANG_SECONDS)
            raise TimeoutError(_OUTAGE_MESSAGE)
        self._raise_injected_error(change.id)
        self._write_item(change.id, change.new, None)

    def check(self, item_id: str) -> None:
        """Sleep for `latency`, and raise if there is an outage or `item_id` is poisoned."""
        self._clock.sleep(self.latency)
        if self._is_hanging:
            self._clock.sleep(_HANG_SECONDS)
            raise TimeoutError(_OUTAGE_MESSAGE)
        self._raise_injected_error(item_id)

    @property
    def _is_hanging(self) -> bool:
        return self._clock.now() < self._outage_until and self._outage_error is None

    def _raise_injected_error(self, item_id: str) -> None:
        if self._clock.now() < self._outage_until and self._outage_error:
            raise self._outage_error(_OUTAGE_MESSAGE)
        if item_id in self._errors_by_item:
            raise self._errors_by_item[item_id]("the sink rejects this item")

    def poison(self, item_id: str, error: type[Exception] = PoisonRecord) -> None:
        """Reject every write of `item_id` with `error`, until `restore`."""
        self._errors_by_item[item_id] = error

    def outage(self, seconds: float = math.inf, error: type[Exception] | None = ConnectionError) -> None:
        """Fail every call from now, for `seconds` or until `restore`. With `error=None`, calls hang."""
        self._outage_until, self._outage_error = self._clock.now() + seconds, error

    def restore(self) -> None:
        """End the outage and accept every item again."""
        self._outage_until = -math.inf
        self._errors_by_item.clear()
