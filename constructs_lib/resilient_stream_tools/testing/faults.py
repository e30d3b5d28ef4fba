"""Fault injection flags for a `ModelConsumer`. Set and clear them between runs."""

from dataclasses import dataclass


@dataclass(slots=True)
class Faults:
    store_down: bool = False
    destination_down: bool = False
    intake_stalled: bool = False
    replay_failing: bool = False
    schedule_stopped: bool = False
    relay_bypassed: bool = False
    """The mapping invokes the handler function, as after a manual update."""
    redelivering: bool = False
    """Lambda sends every batch twice, as it occasionally does in production."""
