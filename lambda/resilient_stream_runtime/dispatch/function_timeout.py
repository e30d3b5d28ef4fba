"""The function's real timeout. The one in the template can be wrong for an imported function, or out of date."""

from ..ports import Function
from ..telemetry import Telemetry

_LAMBDA_MAX_TIMEOUT_SECONDS = 1800
# The part of the caller's timeout that is reserved for starting invocations and for storing their results.
_CALLER_RESERVE_SECONDS = 120


class FunctionTimeout:
    """Read on first use, and again for a detached invocation. Lambda allows an account few such requests a second."""

    def __init__(self, function: Function, configured_seconds: int, telemetry: Telemetry) -> None:
        self._function = function
        self._configured_seconds = configured_seconds
        self._telemetry = telemetry
        self._actual_seconds: int | None = None
        self._has_been_requested = False
        self._has_logged_excess = False

    def get_seconds(self) -> int:
        if not self._has_been_requested:
            self._refresh()
        return self._actual_seconds or self._configured_seconds

    def compute_wait_seconds(self, caller_seconds: float) -> int:
        """Return how long a caller with `caller_seconds` remaining can wait for one invocation."""
        # Rounded, because each distinct value needs an SDK client of its own.
        limit = max(self._configured_seconds, int(round(caller_seconds, -1)) - _CALLER_RESERVE_SECONDS)
        seconds = self.get_seconds()
        if seconds > limit and not self._has_logged_excess:
            self._has_logged_excess = True
            self._telemetry.log("WARNING", describe_excess(seconds, limit))
        return min(seconds, limit)

    def read_upper_bound(self) -> int:
        """Return the longest that an invocation which has already started can run."""
        earlier_seconds = self.get_seconds()
        self._refresh()
        return max(earlier_seconds, self._actual_seconds or _LAMBDA_MAX_TIMEOUT_SECONDS)

    def _refresh(self) -> None:
        self._has_been_requested = True
        try:
            self._actual_seconds = self._function.read_timeout_seconds()
        except Exception as error:
            self._telemetry.log_error("reading the function's timeout", error)


def describe_excess(timeout_seconds: int, wait_seconds: int) -> str:
    return (
        f"The function can run for {timeout_seconds} s, but its caller can wait only {wait_seconds} s, so the records "
        "of a longer invocation are parked. Deploy the consumer with the function's real timeout=, at most 15 minutes."
    )
