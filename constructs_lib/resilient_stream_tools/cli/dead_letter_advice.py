"""The step that `status` recommends for an outage, or for one group of dead letters. No error text is read."""

from __future__ import annotations

from resilient_stream_runtime.model.errors import CauseKind
from resilient_stream_runtime.store import CauseGroup

from ..operations import Health
from ..operations.outage import OutageReport
from ..terminal_text import format_count, format_duration, format_timestamp
from .options import Target
from .step import Action, Step

_MAX_FAILURE_AGE_SECONDS = 120  # An older failure does not indicate the sink's current state.
_PROBE_COMMAND = "replay --limit 100"

_HANG_KINDS = (CauseKind.TIMEOUT, CauseKind.UNEXPLAINED)
_FAILURE_KINDS = (CauseKind.ERROR, CauseKind.TRANSIENT, CauseKind.TIMEOUT)


class DeadLetterAdvisor:
    def __init__(self, health: Health, target: Target) -> None:
        self._health = health
        self._target = target

    def handle_outage(self, outage: OutageReport) -> Step:
        """No command that discards is offered, because the changes may be valid."""
        health = self._health
        sentences = [
            f"Every record has failed since {self._format_time(outage.started_at)}, with {outage.cause_type}.",
            f"The relay has parked {format_count(outage.parked_count, 'record')} since then.",
        ]
        if outage.is_at_parking_limit:
            sentences.append("That is the limit for one outage, so further records wait in the stream.")
        if outage.is_ambiguous:
            sentences.append(
                "On a quiet table, an outage and three or more bad records in a row are indistinguishable. One success "
                "settles it: check the sink, and write to a healthy item. What still fails after that is a bad record."
            )
        else:
            sentences.append("This is an outage. Restore the sink, or roll back the handler.")
        sentences += self._describe_deploy(outage.started_at)
        if health.running_until:
            expiry = format_timestamp(max(health.running_until.values()))
            sentences.append(f"Invocations hang, and their items stay leased until their timeout, at most {expiry}.")
        commands = {"To see the error": "show", "To try now": _PROBE_COMMAND}
        commands = self._format_commands(outage.group, commands) if outage.group else {}
        if health.paused:
            sentences.append("Nothing is lost, but automatic replay is paused.")
            commands["When the sink is ready"] = self._target.format_command("resume")
        else:
            sentences.append("Nothing is lost, and replay starts by itself when a record succeeds.")
        return Step(Action.DECIDE, " ".join(sentences), commands)

    def handle_group(self, group: CauseGroup) -> Step:
        if group.leased_count == group.item_count:
            return self._handle_leased(group)
        match group.last_kind:
            case CauseKind.UNRECOVERABLE | CauseKind.UNREADABLE | CauseKind.KEY_SCHEMA_MISMATCH:
                return self._handle_notices(group)
            case CauseKind.ABANDONED if self._health.delivery == "EVERY_CHANGE":
                return self._handle_abandoned(group)
            case CauseKind.POISON:
                return self._handle_bad_records(group)
            case kind if kind in _FAILURE_KINDS:
                return self._handle_failed(group)
        return self._build_replay_step(group, "may only need another try.")

    def _handle_leased(self, group: CauseGroup) -> Step:
        items = format_count(group.item_count, "item")
        if expires_at := self._health.running_until.get(group.id):
            situation = (
                f"An invocation with the changes of {items} was left running ({group.last_label}), and may still write "
                f"them. They are leased until its timeout has passed, at {format_timestamp(expires_at)}. "
                "Replay then tries them by itself."
            )
        elif group.last_kind in _HANG_KINDS:
            situation = (
                f"Replay is retrying {items} that last failed with {_format_error(group)}. If they hang again, "
                "they stay leased until the function's timeout. Look again then."
            )
        else:
            situation = "A replay is under way. Look again in a minute."
        return Step(Action.WAIT, situation)

    def _handle_failed(self, group: CauseGroup) -> Step:
        """No decision is based on a failure whose cause may have ended."""
        health, age = self._health, self._health.checked_at - group.failed_at
        has_recovered = group.failed_at <= (health.recovered_at or 0)
        if age > _MAX_FAILURE_AGE_SECONDS or (group.last_error_label and has_recovered):
            situation = f"last failed {format_duration(age)} ago, with {_format_error(group)}."
            return self._build_replay_step(group, situation, _PROBE_COMMAND)
        if group.never_replayed_count == group.item_count:
            return self._build_replay_step(group, "may only need another try.")
        if not group.is_unverified:
            return self._handle_bad_records(group)
        if has_recovered or group.last_kind != CauseKind.TRANSIENT:
            return self._build_replay_step(group, "failed in an outage, which has ended.")
        # The attempt followed the last outage and verified nothing, so the handler did not receive the records.
        situation = f"The function could not run: {_format_error(group)}. Restore it. Nothing is lost meanwhile."
        sentences = [situation, *self._describe_deploy(group.oldest)]
        return self._build_decision(group, " ".join(sentences), {"Once it runs": "replay"})

    def _handle_bad_records(self, group: CauseGroup) -> Step:
        health, items = self._health, format_count(group.item_count, "item")
        if group.last_kind in (CauseKind.POISON, CauseKind.ERROR):
            sentences = [f"The handler refuses {items} with {_format_error(group)}.", self._describe_correction()]
            discard = {"To drop the changes that still fail": "discard --while-failing"}
        else:
            failure = f"keep failing with {_format_error(group)}."
            if group.last_error_label:
                failure = f"were refused with {group.label}, and the last attempt failed with {_format_error(group)}."
            remedy = "Deploy a handler that can process them, or discard them."
            sentences = [f"{_describe_group(group)} {failure}", remedy]
            discard = {"To drop each item's failing change": "discard"}

        failing_since = max(group.newest, group.failed_at - _MAX_FAILURE_AGE_SECONDS)
        if group.last_kind != CauseKind.POISON and not health.has_success_since(failing_since):
            sentences.append(
                "No other record is known to have succeeded meanwhile, so an outage would look the same. Check the "
                "sink first: write to a healthy item, and see whether that succeeds."
            )
            if health.relay is None:  # Only a relay reports an outage, so `discard` could not refuse.
                discard = {}
        if deploy_sentences := self._describe_deploy(group.oldest):
            sentences, discard = sentences + deploy_sentences, {}
        return self._build_decision(group, " ".join(sentences), {"After a fix": "replay"} | discard)

    def _describe_correction(self) -> str:
        if self._health.delivery == "EVERY_CHANGE":
            remedy = (
                "A stored change is sent as it was written, so correcting the item does not help. Edit its export and "
                "pass that to `replay --key KEY --record FILE`, or deploy a handler"
            )
        else:
            remedy = "Correct the items, or deploy a handler"
        return f"{remedy} that accepts them, or discard them."

    def _describe_deploy(self, failing_since: float) -> list[str]:
        """Return a sentence if a deployment may have caused the failures, and otherwise none."""
        if not self._health.is_after_deploy(failing_since):
            return []
        deployed_at = self._format_time(self._health.function_updated_at or 0)
        return [f"The function was deployed at {deployed_at}, before these failures. Try rolling it back."]

    def _handle_abandoned(self, group: CauseGroup) -> Step:
        if group.never_replayed_count:
            situation = "were abandoned by Lambda or bypassed, and wait for you. Replay sends those that are safe."
            return self._build_replay_step(group, situation)
        situation = f"{_describe_group(group)} were abandoned or bypassed, and newer changes may have overtaken them."
        commands = {"To send them, though the sink may end older": "replay --overtaken", "To drop them": "discard"}
        return self._build_decision(group, situation, commands)

    def _handle_notices(self, group: CauseGroup) -> Step:
        if group.kind == CauseKind.UNRECOVERABLE:
            situation = "Records left the stream before they were saved. Repair the sink."
            commands = build_resync_commands(self._health, self._target)
        elif group.kind == CauseKind.KEY_SCHEMA_MISMATCH:
            situation = "These dead letters belong to an earlier table, and block nothing."
            commands = self._format_commands(group, {"To keep a copy": "export"})
        else:
            situation = "Intake could not read these."
            commands = self._format_commands(group, {"To see the first": "show"})
        discard_commands = self._format_commands(group, {"Then, to drop the notices": "discard"})
        return Step(Action.DECIDE, situation, commands | discard_commands)

    def _build_replay_step(self, group: CauseGroup, situation: str, command: str = "replay") -> Step:
        commands = self._format_commands(group, {"To try now": command})
        return Step(Action.RUN, f"{_describe_group(group)} {situation}", commands)

    def _build_decision(self, group: CauseGroup, situation: str, commands: dict[str, str]) -> Step:
        return Step(Action.DECIDE, situation, self._format_commands(group, commands | {"To see them": "list"}))

    def _format_commands(self, group: CauseGroup, commands: dict[str, str]) -> dict[str, str]:
        """Expand each value of `commands`, a subcommand and its options, into a command line that selects `group`."""
        lines = {}
        for purpose, command in commands.items():
            name, *options = command.split()
            lines[purpose] = self._target.format_command(name, "--cause", group.label, "--group", group.id, *options)
        return lines

    def _format_time(self, timestamp: float) -> str:
        return f"{format_timestamp(timestamp)} ({format_duration(self._health.checked_at - timestamp)} ago)"


def build_resync_commands(health: Health, target: Target) -> dict[str, str]:
    return {"To send the table again": target.format_command("resync")} if health.has_resync else {}


def _describe_group(group: CauseGroup) -> str:
    return f"The dead letters of {format_count(group.item_count, 'item')}"


def _format_error(group: CauseGroup) -> str:
    """For the end of a sentence."""
    return group.last_label.removesuffix(".")
