"""Choose the next step that `status` recommends. Following it must always make progress on the incident."""

from __future__ import annotations

from collections.abc import Iterator

from resilient_stream_runtime.store import OTHER_CAUSES

from ..operations import Activity, Health
from ..operations.health_checks import MISSING_MAPPING_STATE, RECENT_MINUTES, Bypass
from .dead_letter_advice import DeadLetterAdvisor, build_resync_commands
from .options import Target
from .step import Action, Step


def choose_next_step(health: Health, target: Target) -> Step:
    """A fault that blocks the stream or replay comes first, because it prevents all other progress."""
    advisor = _Advisor(health, target)
    blocking_step = advisor.check_mapping() or advisor.check_gate() or next(advisor.iter_blocking_steps(), None)
    return blocking_step or min(advisor.iter_other_steps(), key=lambda step: list(Action).index(step.action))


class _Advisor:
    def __init__(self, health: Health, target: Target) -> None:
        self._health = health
        self._target = target
        self._alarms = health.alarms_firing
        self._mapping_function = health.relay or health.function
        self._dead_letter_advisor = DeadLetterAdvisor(health, target)

    def check_mapping(self) -> Step | None:
        health, stream = self._health, "the stream, which keeps records for only 24 hours"
        if health.mapping_state == MISSING_MAPPING_STATE:
            return Step(
                Action.DECIDE,
                f"Lambda does not show the mapping {health.mapping_id}. If your role has grant_operate, it was deleted "
                f"and nothing reads {stream}. Create the mapping again.",
            )
        if health.bypass:
            return self._handle_bypass(health.bypass)
        if health.mapping_state.startswith("Disabl"):
            words = ("lambda", "update-event-source-mapping", "--uuid", health.mapping_id, "--enabled")
            return Step(Action.RUN, f"Nothing reads {stream}.", {"To go on": self._target.format_aws_command(*words)})
        if health.polling is False:
            remedy = f"Check the role of {self._mapping_function.name}, and that the stream was not replaced."
            return Step(Action.DECIDE, f"The mapping has stopped polling. {remedy}")
        return None

    def _handle_bypass(self, bypass: Bypass) -> Step:
        health = self._health
        sentences = [f"The mapping invokes {bypass.mapped_function} instead of {bypass.expected_function}."]
        if health.relay:
            sentences.append("Nothing is parked or held, so a bad record blocks its shard.")
        if health.backlog.dead_letter_count:
            sentences.append("Newer changes may have overtaken the dead letters.")
        sentences.append("Unless you are removing or deploying the consumer, point the mapping back.")
        options = ("--uuid", health.mapping_id, "--function-name", bypass.expected_function)
        command = self._target.format_aws_command("lambda", "update-event-source-mapping", *options)
        return Step(Action.DECIDE, " ".join(sentences), {"To point it back": command})

    def check_gate(self) -> Step | None:
        """Resuming is never a RUN step, because only the operator knows whether the reason for the pause has ended."""
        health, sentences, commands = self._health, [], {}
        if health.live_pause:
            sentences.append(f"All delivery is paused {health.live_pause.format_summary(health.checked_at)}.")
            commands["When the handler and the sink are ready"] = self._target.format_command("resume")
        if health.redelivery:
            sentences.append(f"A redelivery is running {health.redelivery.format_summary(health.checked_at)}.")
            suffix = ", and live records wait for it" if health.redelivery.blocks_live_delivery else ""
            sentences.append(f"It continues by itself{suffix}.")
            commands |= self._build_log_commands("If the count stops rising", health.replay)
        action = Action.DECIDE if health.live_pause else Action.WAIT
        return Step(action, " ".join(sentences), commands) if sentences else None

    def iter_blocking_steps(self) -> Iterator[Step]:
        yield from self._iter_live_delivery_steps()
        health = self._health
        for name in ("ReplayStopped", "QueueAge", *(["ReplayFailing"] if health.replay.is_failing else [])):
            if name in self._alarms and (name != "QueueAge" or health.queued_batches):
                yield self._build_log_step(self._alarms[name], health.replay)
        for name in ("DestinationFailures", "DroppedRecords"):
            if name in self._alarms:
                yield Step(Action.DECIDE, self._alarms[name], build_resync_commands(health, self._target))
        if health.paused:
            commands = {"When the sink is ready": self._target.format_command("resume")}
            yield Step(Action.RUN, "Automatic replay is paused.", commands)

    def _iter_live_delivery_steps(self) -> Iterator[Step]:
        health = self._health
        if health.relay and health.relay.is_failing:
            yield self._build_log_step("The relay is failing, and the stream waits for it.", health.relay)
        for activity in filter(None, (health.relay, health.function)):
            if activity.is_throttled and self._alarms.keys() & {"Throttled", "RelayThrottled"}:
                remedy = "Raise its reserved concurrency, or the account's limit."
                yield Step(Action.DECIDE, f"Lambda keeps throttling {activity.name}. {remedy}")
        if health.outage:
            step = self._dead_letter_advisor.handle_outage(health.outage)
            log_commands = self._build_log_commands("For the log", self._mapping_function)
            yield step._replace(commands={**step.commands, **log_commands})
        if health.is_stalled:
            text = "Every live record is failing, and the stream waits. Restore the sink, or roll back the handler."
            yield self._build_log_step(text, self._mapping_function)

    def iter_other_steps(self) -> Iterator[Step]:
        health = self._health
        groups = (group for group in health.backlog.groups if group.label != OTHER_CAUSES)
        yield from map(self._dead_letter_advisor.handle_group, groups)
        if health.queued_batches:
            yield Step(Action.WAIT, "Intake is storing batches that Lambda abandoned. Look again in a minute.")
        yield from map(self._handle_alarm, self._alarms)
        if health.has_mapping_problem:
            situation = f"The mapping's last batch failed ({health.last_result}), and its shard waits."
            commands = self._build_log_commands("For the cause", self._mapping_function)
            yield Step(Action.WAIT, f"{situation} Look again in a minute.", commands)
        if health.needs_attention:
            yield Step(Action.WAIT, f"The relay has recovered. Its errors show for {RECENT_MINUTES} minutes.")
        yield Step(Action.NONE, "Nothing to do.")

    def _handle_alarm(self, name: str) -> Step:
        health, ages = self._health, self._health.iterator_age_seconds
        if name in ("IteratorAgeCritical", "IteratorAgeWarning") and len(ages) > 1 and ages[-1] >= ages[-2] > 60:
            return self._build_log_step(self._alarms[name], self._mapping_function)
        if name == "ResyncFailed" and health.resyncs:
            command = self._target.format_command("resync", "--resume", next(iter(health.resyncs)))
            return Step(Action.DECIDE, "A resync gave up. Fix the error that its execution shows.", {"Then": command})
        situation = f"{name} is firing, but nothing is blocked. Look again in 5 minutes."
        activity = {"FunctionErrors": health.function, "ReplayFailing": health.replay}.get(name, self._mapping_function)
        return Step(Action.WAIT, situation, self._build_log_commands("If it keeps firing", activity))

    def _build_log_step(self, situation: str, activity: Activity) -> Step:
        suffix = "" if activity.log_group else f" The log of {activity.name} says why."
        return Step(Action.DECIDE, situation + suffix, self._build_log_commands("For the cause", activity))

    def _build_log_commands(self, purpose: str, activity: Activity) -> dict[str, str]:
        command = self._target.format_aws_command("logs", "tail", activity.log_group, "--since", "30m")
        return {purpose: command} if activity.log_group else {}
