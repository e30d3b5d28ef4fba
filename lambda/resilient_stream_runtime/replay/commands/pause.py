"""Pauses and resumes automatic replay and live delivery."""

from typing import Any

from ...store import DeadLetterStore
from ...telemetry import Telemetry
from ..invoker import ReplayInvoker
from ..redelivery.config_migration import DeploymentState
from ..requests import Pause, Resume


class InvalidPause(ValueError):
    """The message is for the operator."""


def set_paused(
    request: Pause | Resume,
    invoker: ReplayInvoker,
    deployment: DeploymentState,
    store: DeadLetterStore,
    telemetry: Telemetry,
) -> dict[str, Any]:
    """The order of the writes keeps replay paused for as long as live delivery is."""
    if isinstance(request, Resume):
        store.gate.resume()
        store.backlog.set_paused(False)
        return {"paused": False}
    if request.live and not deployment.is_relayed():
        raise InvalidPause("Only a relay can pause live delivery, and the mapping invokes the function directly.")
    if request.live and (obstacle := invoker.find_concurrency_shortage(request.concurrency_limit)):
        raise InvalidPause(f"{obstacle} Or disable the mapping, for less than max_record_age.")
    store.backlog.set_paused(True)
    if request.live:
        telemetry.log("WARNING", "pausing live delivery", by=request.caller)
        store.gate.pause(request.caller)
    return {"paused": True}
