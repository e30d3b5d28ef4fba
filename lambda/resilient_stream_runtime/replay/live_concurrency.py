"""How many batches live delivery can process at once. Replay matches that, so it catches up as fast."""

import math
from dataclasses import dataclass

from ..clock import Clock
from ..ports import Deployment
from ..telemetry import Telemetry

_CACHE_SECONDS = 600


@dataclass
class LiveConcurrency:
    _deployment: Deployment
    _clock: Clock
    _telemetry: Telemetry
    _batch_count: int = 1
    _read_at: float = -math.inf

    def get_batch_count(self) -> int:
        if self._clock.now() - self._read_at >= _CACHE_SECONDS:
            self._read_at = self._clock.now()
            try:
                self.read_batch_count()
            except Exception as error:  # Replay is then only slower.
                self._telemetry.log_error("counting the stream's shards", error)
        return self._batch_count

    def read_batch_count(self) -> int:
        """Bypass the cache, and raise if the request fails."""
        self._batch_count = max(1, self._deployment.count_concurrent_batches())
        return self._batch_count
