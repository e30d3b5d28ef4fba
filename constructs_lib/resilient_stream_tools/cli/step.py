"""A step that `status` recommends."""

from __future__ import annotations

from collections.abc import Mapping
from enum import StrEnum
from typing import NamedTuple


class Action(StrEnum):
    """In descending order of priority."""

    RUN = "run"
    DECIDE = "decide"  # Needs an operator: to restore the sink, change the handler, or discard dead letters.
    WAIT = "wait"
    NONE = "none"


class Step(NamedTuple):
    action: Action
    situation: str
    commands: Mapping[str, str] = {}  # By purpose. A RUN step has exactly one.

    @property
    def lines(self) -> list[str]:
        return [self.situation, *(f"{purpose}, run: {command}" for purpose, command in self.commands.items())]
